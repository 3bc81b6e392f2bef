"""The special functions that SciPy exports for C callers. Compiled code calls these without going back to Python."""

import ctypes
import functools
import math
import re
from ctypes import c_char_p, c_void_p, py_object

import numpy as np

from flatgrad.ad.core import ArrayType, Routine
from flatgrad.ad.primitives.elementwise import Elementwise

_COST = 100  # of one element, for the choice of threads
_C_TYPES = {"f": "double", "d": "double", "D": "__pyx_t_double_complex", "l": "(long|Py_ssize_t)"}
_signature_of = ctypes.PYFUNCTYPE(c_char_p, py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_pointer_in = ctypes.PYFUNCTYPE(c_void_p, py_object, c_char_p)(("PyCapsule_GetPointer", ctypes.pythonapi))


def address_of(capsule: object) -> int:
    """The address of a C function that a Cython module exports."""
    return _pointer_in(capsule, _signature_of(capsule))


@functools.cache
def _exported() -> list[tuple[str, str, object]]:
    """The name, the C signature and the capsule of each function, once for each combination of types."""
    from scipy.special import cython_special

    capsules = sorted(cython_special.__pyx_capi__.items())
    return [(re.sub(r"^__pyx_fuse_[\d_]+", "", key), _signature_of(own).decode(), own) for key, own in capsules]


def table() -> list[int]:
    """special.h's table."""
    return [address_of(capsule) for _, _, capsule in _exported()]


class SpecialFunction(Elementwise):
    """A ufunc of ``scipy.special``."""

    def routine(self, *types: ArrayType) -> Routine | None:
        dtype, letters = types[-1].dtype, "".join(own.dtype.char for own in types)
        if not re.fullmatch("l?(f+|d+)|D", letters):
            return None
        wanted = rf"{_C_TYPES[dtype.char]} \({', '.join(map(_C_TYPES.__getitem__, letters))}, int __pyx_skip_dispatch\)"
        rows = (k for k, (name, form, _) in enumerate(_exported()) if name == self.name and re.fullmatch(wanted, form))
        if (row := next(rows, None)) is None:
            return None
        count = math.prod(np.broadcast_shapes(*(own.shape for own in types)))
        operands = "".join("n" if letter == "l" else "x" for letter in letters)
        return Routine("special.h", f"special_{operands}", dtype, (count, row), cost_of_item=_COST)
