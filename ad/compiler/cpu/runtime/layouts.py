"""Whether this Python and this NumPy lay out their objects as python.h says."""

import ctypes
from ctypes import c_int, c_long, c_void_p, py_object

import numpy as np


def _knows_array(runtime: ctypes.CDLL, x: np.ndarray) -> bool:
    flags = map(c_int, (x.flags.c_contiguous, x.flags.aligned, x.flags.writeable))
    objects = map(py_object, (x, type(x), x.base, x.dtype))
    return bool(runtime.fg_knows_array(*objects, c_void_p(x.ctypes.data), c_int(x.ndim), x.ctypes.shape, *flags))


def _knows_dtype(runtime: ctypes.CDLL, dtype: np.dtype) -> bool:
    letters = (dtype.kind + dtype.char + dtype.byteorder).encode()
    return bool(runtime.fg_knows_dtype(py_object(dtype), py_object(dtype.type), letters))


def _knows_number(runtime: ctypes.CDLL, number: complex | np.generic) -> bool:
    content = np.asarray(number).tobytes()
    return bool(runtime.fg_knows_number(py_object(number), content, c_long(len(content))))


def are_known(runtime: ctypes.CDLL) -> bool:
    """Have the runtime read the fields of some sample objects, and compare them with what Python reports."""
    plain = np.zeros(30).reshape(2, 3, 5)
    arrays = [plain, plain[:, ::2], np.frombuffer(bytes(8)), np.frombuffer(bytearray(9), offset=1)]
    dtypes = [np.dtype(code) for code in ("?", "<i2", ">f8", "c8")]
    numbers = [0.1, 0.1 + 0.2j, *(np.dtype(code).type(77) for code in "?bhilqBHILQefdFD")]
    return (
        all(_knows_array(runtime, x) for x in arrays)
        and all(_knows_dtype(runtime, dtype) for dtype in dtypes)
        and all(_knows_number(runtime, number) for number in numbers)
    )
