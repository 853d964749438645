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
LOW_RANK_SEGMENT = 512
# Each build of the kernels, as setup.py names it and as users are told. The fastest come first.
BUILDS = {
    "amx_bf16": "AVX-512 AMX",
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


class Paging(Structure):
    _fields_ = (("slots", c_void_p), ("tables", c_void_p))


class Batch(Structure):
    _fields_ = (
        ("tokens", c_int64),
        ("sequences", c_int64),
        ("starts", c_void_p),
        ("states", c_void_p),
        ("positions", c_void_p),
        ("reaches", c_void_p),
        ("whole", Paging),
        ("windowed", Paging),
        ("table_width", c_int64),
    )


class Groups(Structure):
    _fields_ = (
        ("experts", c_int64),
        ("chosen", c_int64),
        ("bounds", c_void_p),
        ("order", c_void_p),
        ("places", c_void_p),
        ("shares", c_void_p),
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
        ("groups", POINTER(Groups)),
        ("gathers", c_int64),
        ("copied", c_int64),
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
    _fields_ = (("heads", Matrix), ("cos", Matrix), ("sin", Matrix), ("head_size", c_int64))


class Activation(Structure):
    _fields_ = (
        ("input", Matrix),
        ("factor", Matrix),
        ("output", Matrix),
        ("function", c_int64),
        ("steepness", c_double),
        ("limit", c_double),
        ("rows_per_token", c_int64),
    )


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
        ("causal", c_int64),
    )


class Route(Structure):
    _fields_ = (
        ("logits", Matrix),
        ("groups", POINTER(Groups)),
        ("bias", c_void_p),
        ("scales", c_void_p),
        ("sigmoid", c_int64),
        ("normalize", c_int64),
    )


class Combine(Structure):
    _fields_ = (
        ("results", Matrix),
        ("output", Matrix),
        ("groups", POINTER(Groups)),
        ("add", c_int64),
    )


class Convolution(Structure):
    _fields_ = (
        ("input", Matrix),
        ("output", Matrix),
        ("weights", c_void_p),
        ("bias", c_void_p),
        ("states", c_void_p),
        ("taps", c_int64),
        ("silu", c_int64),
    )


class Recurrence(Structure):
    _fields_ = (
        ("queries", Matrix),
        ("keys", Matrix),
        ("values", Matrix),
        ("steps", Matrix),
        ("rates", Matrix),
        ("output", Matrix),
        ("decays", c_void_p),
        ("step_bias", c_void_p),
        ("skip", c_void_p),
        ("states", c_void_p),
        ("key_size", c_int64),
        ("least_step", c_double),
        ("most_step", c_double),
    )


class LowRank(Structure):
    _fields_ = (("shrink", c_void_p), ("expand", c_void_p), ("rank", c_int64))


class Adapt(Structure):
    _fields_ = (
        ("input", Matrix),
        ("outputs", POINTER(Matrix)),
        ("matrices", POINTER(LowRank)),
        ("adapters", c_void_p),
        ("scratch", c_void_p),
        ("projections", c_int64),
        ("most_rank", c_int64),
        ("format", c_int64),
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


KINDS: tuple[type[Structure], ...] = (
    Linear, RmsNorm, Rotary, Activation, Add, Attention, Route, Combine, Convolution, Recurrence,
    Adapt,
)  # fmt: skip


def usable_builds() -> Iterator[str]:
    """Those that were compiled and that this CPU can run, the fastest first."""
    portable = _open("portable")
    for build in sorted(BUILDS, key=lambda name: portable.tokenlane_is_slow(name.encode())):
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
