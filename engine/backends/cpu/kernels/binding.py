"""The structs of kernels.h in ctypes, and the loading of the library."""

import ctypes
from contextlib import suppress
from ctypes import POINTER, Structure, c_double, c_int, c_int64, c_void_p
from importlib.util import find_spec

PANEL = 16
GROUP = 32
MAX_HEAD_SIZE = 512


class Unavailable(Exception):
    """Says why the kernels cannot run here."""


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
        ("bias", c_void_p),
        ("format", c_int64),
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


def load_library(*, portable: bool = False) -> tuple[ctypes.CDLL, str]:
    """The fastest that this CPU can run, and its name. ctypes releases the GIL during each call."""
    library, name = _open("_portable"), "portable"
    if not portable and library.tokenlane_has_avx2():
        with suppress(Unavailable):
            library, name = _open("_avx2"), "AVX2"
    for function, arguments in (
        (library.tokenlane_run, (POINTER(Operation), c_int64, POINTER(Batch), c_int)),
        (library.tokenlane_lookup, (POINTER(Linear), c_void_p, c_int64)),
        (library.tokenlane_sample, (POINTER(Matrix), POINTER(Choice), c_int64, c_void_p, c_int)),
    ):
        function.argtypes, function.restype = arguments, None
    return library, name


def _open(module: str) -> ctypes.CDLL:
    spec = find_spec(f"tokenlane.engine.backends.cpu.kernels.{module}")
    if spec is None or spec.origin is None:
        raise Unavailable(
            "building them needs a C compiler with OpenMP; install one, then reinstall Tokenlane"
        )
    try:
        return ctypes.CDLL(spec.origin)
    except OSError as error:
        raise Unavailable(f"they cannot be loaded: {error}") from error
