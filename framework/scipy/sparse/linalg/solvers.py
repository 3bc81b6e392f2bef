"""Sparse solves, factors and norms."""

from collections.abc import Callable

import numpy as np
import scipy.sparse
import scipy.sparse.linalg as sl

from flatgrad.ad.core.dispatch import is_sparse
from flatgrad.ad.core.errors import user_line
from flatgrad.ad.core.types import Array, ArrayLike, Scalar, Values
from flatgrad.ad.numpy.boundary import to_public, to_value
from flatgrad.ad.scipy.sparse import solvers
from flatgrad.ad.scipy.sparse.array import MatrixLike, SparseArray, lift
from flatgrad.ad.scipy.sparse.constructors import from_dense
from flatgrad.ad.scipy.sparse.pattern import SciPyMatrix
from flatgrad.ad.scipy.sparse.solvers import CsrArrays, Direct, Method
from flatgrad.scipy.dispatch import Proxy, overrides, overrides_method, refuse_option
from flatgrad.scipy.operands import check
from flatgrad.scipy.sparse.assembly import triangle
from flatgrad.scipy.sparse.linalg import operators

overrides(sl.spsolve)(solvers.spsolve)


def _override_iterative(name: str) -> None:
    @overrides(getattr(sl, name))
    def iterate(A: MatrixLike, b: ArrayLike, **options: object) -> tuple[Array, int]:
        if isinstance(options.get("atol", 0), str | None):
            raise ValueError(f"{user_line()}: if set, `atol` must be a real, non-negative number.")
        return (operators if hasattr(A, "matvec") else solvers).iterate(name, A, b, options)


for _name in ("cg", "gmres", "bicgstab"):
    _override_iterative(_name)


class _Factored(Method):
    """Solves with the factors of a constant matrix that SciPy has already computed."""

    def __init__(self, factors: SciPyMatrix) -> None:
        self.factors = factors

    def __call__(
        self, matrix: CsrArrays, b: np.ndarray, options: Values, adjoint: bool, derived: bool
    ) -> tuple[np.ndarray, list[int]]:
        return self.factors.solve(b, "H" if adjoint else "N"), [0] * b.shape[1]


@overrides(sl.splu, ignores="diag_pivot_thresh relax panel_size options")
def splu(A: MatrixLike, permc_spec: str | None = None) -> Proxy:
    own = (lift(A) if is_sparse(A) else from_dense(A)).copy().tocsr()
    if own.shape[0] != own.shape[-1]:
        raise ValueError(f"{user_line()}: can only factor square matrices")
    return Proxy(sl.SuperLU, shape=own.shape, _matrix=own, _method=Direct(permc_spec, strict=True))


@overrides_method(sl.SuperLU, "solve")
def solve(self: SciPyMatrix, rhs: ArrayLike, trans: str = "N") -> Array:
    if trans not in ("N", "T", "H"):
        raise ValueError(f"{user_line()}: trans must be N, T, or H")
    if type(self) is Proxy:
        matrix, method = self._matrix, self._method
    else:  # this matrix only supplies the size and the dtype
        matrix, method = scipy.sparse.eye_array(self.shape[0], dtype=self.L.dtype, format="csr"), _Factored(self)
    side = to_value(rhs).conj() if trans == "T" else to_value(rhs)
    x = solvers.solve_by("splu", matrix, side, method, adjoint=trans != "N")[0].reshape(side.shape)
    return to_public(x.conj() if trans == "T" else x)


@overrides(sl.factorized)
def factorized(A: MatrixLike) -> Callable[..., Array]:
    return splu(A).solve


@overrides(sl.spsolve_triangular, ignores="overwrite_A overwrite_b")
def spsolve_triangular(A: MatrixLike, b: ArrayLike, lower: bool = True, unit_diagonal: bool = False) -> Array:
    own = triangle(scipy.sparse.tril if lower else scipy.sparse.triu, A, unit_diagonal * (-1 if lower else 1))
    own = own + scipy.sparse.eye_array(own.shape[0], dtype=own.dtype) if unit_diagonal else own
    check(to_value(own.diagonal()) != 0, "A is singular: zero entry on diagonal.", np.linalg.LinAlgError)
    return solve(splu(own, "NATURAL"), b)


@overrides(sl.norm)
def norm(x: SparseArray, ord: float | str | None = None) -> Scalar:
    own = lift(x)
    sizes = abs(SparseArray(own.pattern, own.data))
    if ord in (None, "fro", "f"):
        return np.linalg.norm(sizes.data)
    if ord not in (1, np.inf):
        refuse_option("sparse.linalg.norm", f"ord={ord!r}")
    return sizes.sum(0 if ord == 1 else 1).max()
