"""Native code that a CPU program calls: SciPy's BLAS, LAPACK and special functions, NumPy's FFTs and draws,
and our vector maths."""

import ctypes
import functools
import re
from collections.abc import Iterable

import numpy as np

from flatgrad.ad.compiler.cpu.runtime import toolchain
from flatgrad.ad.compiler.render.text import Source, c_type
from flatgrad.ad.core import Routine
from flatgrad.ad.primitives import draws, fourier, scipy_routines

_CALLS_VECTOR_MATHS = re.compile(r"fg_(sin|cos|tan|power|power_below|fmod|remainder|floor_divide)_f(\d+)")


def _from_scipy(name: str) -> int:
    from scipy.linalg import cython_blas, cython_lapack

    return scipy_routines.address_of((cython_blas.__pyx_capi__ | cython_lapack.__pyx_capi__)[name])


@functools.cache
def blas() -> np.ndarray:
    """context.h's table."""
    return np.array([_from_scipy("sgemm"), _from_scipy("dgemm")], np.uint64)


def _lapack(dtype: np.dtype) -> list[int]:
    return [_from_scipy("sdcz"["fdFD".index(dtype.char)] + name) for name in ("potrf", "getrf", "trsm")]


def _fourier(dtype: np.dtype) -> list[int]:
    words = []
    for ufunc in fourier.numpys_loops():
        position = [types[1] for types in ufunc.types].index(dtype.char)  # the second operand is the real factor
        fields = fourier.UfuncObject.from_address(id(ufunc))
        words += [fields.functions[position], (fields.data and fields.data[position]) or 0]
    return words


def _draws(dtype: np.dtype) -> list[int]:
    return draws.numpys_functions() or []


def _special(dtype: np.dtype) -> list[int]:
    return scipy_routines.table()


def bind(library: ctypes.CDLL, routines: Iterable[Routine]) -> None:
    """Fill in the table of each header that these routines come from."""
    for header, dtype in {(routine.header, routine.dtype) for routine in routines if routine.is_foreign}:
        name = header.removesuffix(".h")
        words = {"lapack": _lapack, "fourier": _fourier, "draws": _draws, "special": _special}[name](dtype)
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
