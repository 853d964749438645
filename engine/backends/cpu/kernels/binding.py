"""The structs of kernels.h in ctypes, and the loading of the library."""

import ctypes
from collections.abc import Iterator
from contextlib import suppress
from ctypes import POINTER, Structure, c_double, c_int, c_int64, c_uint8, c_void_p
from enum import IntEnum
from importlib.util import find_spec

PANEL = 16
DEPTH_UNIT = 32
MAX_HEAD_SIZE = 512
# Each build of the kernels, as setup.py names it and as users are told. The fastest come first.
BUILDS = {
    "avx512_bf16": "AVX-512 VNNI BF16",
    "avx512_vnni": "AVX-512 VNNI",
    "avx512": "AVX-512",
    "avx2_vnni": "AVX2 VNNI",
    "avx2": "AVX2",
    "arm_dot": "Arm dot product",
    "portable": "portable",
}


class Unavailable(Exception):
    """Says why the kernels cannot run here."""


class Format(IntEnum):
    ABSENT, BF16, FP16, FP32, BF12, FP8, INT8, INT6, INT5, INT4, TABLE4 = range(11)


class Layout(Structure):
    _fields_ = (
        ("format", c_int64),
        ("group", c_int64),
        ("fine", c_int64),
        ("coarse", c_int64),
        ("has_offsets", c_int64),
        ("superblock_bytes", c_int64),
        ("panel_bytes", c_int64),
        ("table", c_uint8 * 16),
        ("exceptions", c_void_p),
    )


class Matrix(Structure):
    _fields_ = (("data", c_void_p), ("width", c_int64), ("stride", c_int64))


class Batch(Structure):
    _fields_ = (
        ("tokens", c_int64),
        ("sequences", c_int64),
        ("starts", c_void_p),
        ("positions", c_void_p),
        ("reaches", c_void_p),
        ("slots", c_void_p),
        ("block_tables", c_void_p),
        ("table_width", c_int64),
    )


class Linear(Structure):
    _fields_ = (
        ("input", Matrix),
        ("output", Matrix),
        ("panels", c_void_p),
        ("layout", POINTER(Layout)),
        ("bias", c_void_p),
        ("order", c_void_p),
        ("scratch", c_void_p),
        ("narrow", c_int64),
        ("add", c_int64),
    )


class RmsNorm(Structure):
    _fields_ = (
        ("input", Matrix),
        ("output", Matrix),
        ("weight", c_void_p),
        ("size", c_int64),
        ("epsilon", c_double),
    )


class Rotary(Structure):
    _fields_ = (("heads", Matrix), ("cos", Matrix), ("sin", Matrix))


class GatedSilu(Structure):
    _fields_ = (("gate", Matrix), ("up", Matrix), ("output", Matrix))


class Add(Structure):
    _fields_ = (("input", Matrix), ("output", Matrix), ("scale", c_double))


class Attention(Structure):
    _fields_ = (
        ("queries", Matrix),
        ("keys", Matrix),
        ("values", Matrix),
        ("output", Matrix),
        ("key_cache", c_void_p),
        ("value_cache", c_void_p),
        ("sinks", c_void_p),
        ("kv_heads", c_int64),
        ("window", c_int64),
        ("scale", c_double),
        ("soft_cap", c_double),
    )


class Choice(Structure):
    _fields_ = (
        ("row", c_int64),
        ("temperature", c_double),
        ("top_k", c_int64),
        ("top_p", c_double),
        ("min_p", c_double),
        ("share", c_double),
        ("token", c_int64),
    )


class Operation(Structure):
    _fields_ = (("kind", c_int64), ("arguments", c_void_p))


KINDS: tuple[type[Structure], ...] = (Linear, RmsNorm, Rotary, GatedSilu, Add, Attention)


def usable_builds() -> Iterator[str]:
    """Those that were compiled and that this CPU can run, the fastest first."""
    portable = _open("portable")
    for build in BUILDS:
        if build == "portable" or portable.tokenlane_can_run(build.encode()):
            with suppress(Unavailable):  # An old compiler knows no new instructions.
                _open(build)
                yield build


def load_library(build: str) -> ctypes.CDLL:
    """ctypes releases the GIL during each call."""
    if build not in usable_builds():
        raise Unavailable(f"this CPU or the compiler that built them has no {BUILDS[build]}")
    library = _open(build)
    for function, arguments in (
        (library.tokenlane_run, (POINTER(Operation), c_int64, POINTER(Batch), c_int)),
        (library.tokenlane_lookup, (c_void_p, POINTER(Layout), c_void_p, c_int64, POINTER(Matrix))),
        (library.tokenlane_sample, (POINTER(Matrix), POINTER(Choice), c_int64, c_void_p, c_int)),
    ):
        function.argtypes, function.restype = arguments, None
    return library


def _open(build: str) -> ctypes.CDLL:
    spec = find_spec(f"tokenlane.engine.backends.cpu.kernels._{build}")
    if spec is None or spec.origin is None:
        raise Unavailable(
            "building them needs a C compiler with OpenMP; install one, then reinstall Tokenlane"
        )
    try:
        return ctypes.CDLL(spec.origin)
    except OSError as error:
        raise Unavailable(f"they cannot be loaded: {error}") from error
