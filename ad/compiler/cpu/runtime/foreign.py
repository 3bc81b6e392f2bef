"""Native code that a CPU program calls: SciPy's BLAS, LAPACK and special functions, NumPy's FFTs,
decompositions and draws, and our vector maths."""

import ctypes
import functools
import re
from collections.abc import Callable, Iterable
from ctypes import c_char_p, c_void_p, py_object

import numpy as np

from flatgrad.ad.compiler.cpu.runtime import toolchain
from flatgrad.ad.compiler.render.text import Source, c_type
from flatgrad.ad.core import Routine
from flatgrad.ad.primitives import draws, fourier, ufunc_loops

_CALLS_VECTOR_MATHS = re.compile(r"fg_(sin|cos|tan|power|power_below|fmod|remainder|floor_divide)_f(\d+)")


def _from_scipy(name: str) -> int:
    from scipy.linalg import cython_blas, cython_lapack

    capsule = (cython_blas.__pyx_capi__ | cython_lapack.__pyx_capi__)[name]
    name_of = ctypes.PYFUNCTYPE(c_char_p, py_object)(("PyCapsule_GetName", ctypes.pythonapi))
    pointer_in = ctypes.PYFUNCTYPE(c_void_p, py_object, c_char_p)(("PyCapsule_GetPointer", ctypes.pythonapi))
    return pointer_in(capsule, name_of(capsule))


@functools.cache
def blas() -> np.ndarray:
    """context.h's table."""
    return np.array([_from_scipy("sgemm"), _from_scipy("dgemm")], np.uint64)


def _lapack(dtype: np.dtype) -> list[int]:
    return [_from_scipy("sdcz"["fdFD".index(dtype.char)] + name) for name in ("potrf", "getrf", "trsm")]


_TABLES: dict[str, Callable[[np.dtype], list[int]]] = {
    "lapack": _lapack,
    "special": lambda dtype: [word for row in ufunc_loops.special_loops().values() for word in row],
    "fourier": lambda dtype: ufunc_loops.table(fourier.numpys_loops(), 1, dtype),  # its real factor
    "spectra": lambda dtype: ufunc_loops.table(ufunc_loops.linalg_ufuncs(), 0, dtype),
    "draws": lambda dtype: draws.numpys_functions() or [],
}


def bind(library: ctypes.CDLL, routines: Iterable[Routine]) -> None:
    """Fill in the table of each header that these routines come from."""
    for name, dtype in {(own.header.removesuffix(".h"), own.dtype) for own in routines if own.is_foreign}:
        words = _TABLES[name](dtype)
        (ctypes.c_size_t * len(words)).in_dll(library, f"fg_{name}_{c_type(dtype)}")[:] = [*words]


def provide_vector_maths(program: str, compiler: list[str]) -> None:
    """Before a program is loaded: make the functions of vectors.h visible to it, if it calls any."""
    for name, bits in set(_CALLS_VECTOR_MATHS.findall(program)):
        name = "fmod" if name in ("remainder", "floor_divide") else name
        _vector_maths(name, np.dtype(f"float{bits}"), tuple(compiler), tuple(toolchain.user_flags()))


@functools.cache
def _vector_maths(name: str, dtype: np.dtype, compiler: tuple[str, ...], flags: tuple[str, ...]) -> ctypes.CDLL:
    source = Source("cpu.h", "base.h")
    source.include_arithmetic(dtype)
    source.include("vectors.h", dtype)
    visible = functools.partial(ctypes.CDLL, mode=ctypes.RTLD_GLOBAL)
    return toolchain.load(f"#define FG_SIMD_FUNCTION\n#define WANTED {name}\n{source}", list(compiler), visible)
