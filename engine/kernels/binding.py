"""The structs of kernels.h in ctypes, and the loading of the library."""

import ctypes
from ctypes import POINTER, Structure, c_double, c_int, c_int64, c_void_p
from importlib.util import find_spec

PANEL = 16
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


class Operation(Structure):
    _fields_ = (("kind", c_int64), ("arguments", c_void_p))


KINDS: tuple[type[Structure], ...] = (Linear, RmsNorm, Rotary, GatedSilu, Attention)


def load_library() -> ctypes.CDLL:
    """ctypes releases the GIL during each call."""
    spec = find_spec("tokenlane.engine.kernels._native")
    if spec is None or spec.origin is None:
        raise Unavailable(
            "they were not built at installation, which needs x86-64 and a C compiler with OpenMP"
        )
    try:
        library = ctypes.CDLL(spec.origin)
    except OSError as error:
        raise Unavailable(f"they cannot be loaded: {error}") from error
    if not library.tokenlane_supported():
        raise Unavailable("this CPU lacks AVX2 or FMA")
    library.tokenlane_run.argtypes = (POINTER(Operation), c_int64, POINTER(Batch), c_int)
    library.tokenlane_run.restype = None
    return library
