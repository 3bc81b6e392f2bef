"""The inner loops of NumPy's and SciPy's ufuncs. Compiled code calls these without going back to Python."""

import ctypes
import functools
import math
from collections.abc import Sequence
from ctypes import POINTER, c_char, c_int, c_void_p

import numpy as np

from flatgrad.ad.core import ArrayType, Routine

_LARGEST = (
    64  # rows or columns, beyond which a call of Python costs nothing to speak of, and LAPACK has its own threads
)
_SPECIAL_ROWS = 2048  # of special.h's table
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


def _row(ufunc: np.ufunc, position: int) -> tuple[int, int]:
    """The address of a loop, and of its data."""
    fields = _UfuncObject.from_address(id(ufunc))
    return fields.functions[position], (fields.data and fields.data[position]) or 0


def table(ufuncs: list[np.ufunc], operand: int, dtype: np.dtype) -> list[int]:
    """For each ufunc, the row of the loop in which this operand has this dtype."""
    return [word for u in ufuncs for word in _row(u, [types[operand] for types in u.types].index(dtype.char))]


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


@functools.cache
def special_loops() -> dict[tuple[str, str], tuple[int, int]]:
    """The rows of special.h's table, by the ufunc's name and the loop's types, such as ``("jv", "dd->d")``."""
    import scipy.special

    ufuncs = {**vars(scipy.special), "zeta": getattr(scipy.special._ufuncs, "_zeta", None)}
    known = [(name, u) for name, u in sorted(ufuncs.items()) if isinstance(u, np.ufunc) and not u.signature]
    rows = [((name, types), _row(u, k)) for name, u in known if has_loops(u) for k, types in enumerate(u.types)]
    return dict(rows[:_SPECIAL_ROWS])


def special(name: str, operands: Sequence[ArrayType], result: ArrayType) -> Routine | None:
    """The routine for a ufunc of ``scipy.special``. Its operands must be broadcast to the result's shape."""
    key = name, f"{''.join(own.dtype.char for own in operands)}->{result.dtype.char}"
    if key not in special_loops():
        return None
    integers = result.size, [*special_loops()].index(key), *(own.dtype.itemsize for own in [*operands, result])
    return Routine("special.h", f"special_{len(operands)}", np.dtype(np.float64), integers, cost_of_item=100)
