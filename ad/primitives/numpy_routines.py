"""The loops of NumPy's generalised ufuncs. Compiled code calls these without going back to Python."""

import ctypes
import functools
import math
from ctypes import POINTER, c_char, c_int, c_void_p

import numpy as np

from flatgrad.ad.core import ArrayType, Routine

_LARGEST = (
    64  # rows or columns, beyond which a call of Python costs nothing to speak of, and LAPACK has its own threads
)
_LINALG = {  # in the order of spectra.h's table
    "eigvalsh_lo": "(m,m)->(m)",
    "eigvalsh_up": "(m,m)->(m)",
    "eigh_lo": "(m,m)->(m),(m,m)",
    "eigh_up": "(m,m)->(m),(m,m)",
    "svd": "(m,n)->(p)",
    "svd_s": "(m,n)->(m,p),(p),(p,n)",
    "svd_f": "(m,n)->(m,m),(p),(n,n)",
    "qr_r_raw": "(m,n)->(p)",
    "qr_reduced": "(m,n),(k)->(m,k)",
    "qr_complete": "(m,n),(n)->(m,m)",
}


class _UfuncObject(ctypes.Structure):
    """The start of NumPy's PyUFuncObject."""

    _fields_ = (
        ("header", c_char * object.__basicsize__),
        ("counts", c_int * 3),
        ("identity", c_int),
        ("functions", POINTER(c_void_p)),
        ("data", POINTER(c_void_p)),
        ("ntypes", c_int),
    )


def has_loops(ufunc: np.ufunc) -> bool:
    """Whether the fields around its loop pointers have the expected layout."""
    fields = _UfuncObject.from_address(id(ufunc))
    is_laid_out = (*fields.counts, fields.ntypes) == (ufunc.nin, ufunc.nout, ufunc.nargs, ufunc.ntypes)
    return is_laid_out and bool(fields.functions)


def table(ufuncs: list[np.ufunc], operand: int, dtype: np.dtype) -> list[int]:
    """For each ufunc, the address of the loop in which this operand has this dtype, and then the loop's data."""
    words = []
    for ufunc in ufuncs:
        position = [types[operand] for types in ufunc.types].index(dtype.char)
        fields = _UfuncObject.from_address(id(ufunc))
        words += [fields.functions[position], (fields.data and fields.data[position]) or 0]
    return words


@functools.cache
def linalg_ufuncs() -> list[np.ufunc]:
    """The private ufuncs behind ``np.linalg``. The list is empty if this NumPy's differ from what is expected."""
    found = [getattr(getattr(np.linalg, "_umath_linalg", None), name, None) for name in _LINALG]
    pairs = zip(found, _LINALG.values(), strict=True)
    known = [u for u, signature in pairs if isinstance(u, np.ufunc) and u.signature == signature and has_loops(u)]
    return known if len(known) == len(found) else []


def decomposing(name: str, ufunc: str, a: ArrayType, *options: int) -> Routine | None:
    """The routine ``name`` of spectra.h for a stack of small matrices."""
    *stack, m, n = a.shape
    if not (a.size and max(m, n) <= _LARGEST and a.dtype.char in "fdFD" and linalg_ufuncs()):
        return None
    dtype, integers = np.promote_types(a.dtype, np.float64), (math.prod(stack), m, n, [*_LINALG].index(ufunc), *options)
    routine = Routine("spectra.h", name, dtype, integers, cost_of_item=3000 + 20 * m * n * min(m, n), is_widened=True)
    if name == "qr":
        return routine._replace(scratch=(m + 1) * n * dtype.itemsize)
    return routine._replace(failure=f"{'SVD' if name.startswith('svd') else 'Eigenvalues'} did not converge")
