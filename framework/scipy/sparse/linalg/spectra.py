"""A few eigenpairs of a symmetric sparse matrix, and the action of an exponential."""

import numpy as np
import scipy.sparse
import scipy.sparse.linalg as sl

from flatgrad.ad.core import ArrayType, type_of
from flatgrad.ad.core.dispatch import is_sparse
from flatgrad.ad.core.errors import user_line
from flatgrad.ad.core.graph import Closure, stage
from flatgrad.ad.core.types import Array, ArrayLike, Scalar, Value
from flatgrad.ad.numpy.boundary import to_public, to_value
from flatgrad.ad.numpy.flow import fori_loop, scan
from flatgrad.ad.primitives.control.implicit import solution_of
from flatgrad.ad.primitives.control.loop import TRUE
from flatgrad.ad.primitives.decompositions import require_derivative
from flatgrad.ad.primitives.elementwise import converted, stop_gradient
from flatgrad.ad.scipy.sparse import solvers
from flatgrad.ad.scipy.sparse.array import MatrixLike, SparseArray, lift
from flatgrad.ad.scipy.sparse.constructors import coo_array, from_dense
from flatgrad.ad.scipy.sparse.plans import add_up
from flatgrad.scipy.dispatch import overrides, refuse_option
from flatgrad.scipy.hosting import hosted
from flatgrad.scipy.operands import check, inexact, pick

# This many Taylor terms give the exponential of a matrix of this norm, and its first derivatives, to rounding.
_TERMS, _REACH = 28, 2.0


def _matrix(name: str, A: MatrixLike) -> SparseArray:
    if hasattr(A, "matvec"):
        refuse_option(f"sparse.linalg.{name}", "a LinearOperator")
    own = lift(A) if is_sparse(A) else from_dense(A)
    if own.ndim != 2 or own.shape[0] != own.shape[1]:
        raise ValueError(f"{user_line()}: expected square matrix (shape={own.shape})")
    own = lift(own.tocoo())
    return SparseArray(own.pattern, own.data)


def _eigenpair(A: SparseArray, M: SparseArray, z: Value) -> Value:
    """``z``, a vector and then its eigenvalue, with the derivatives of ``A v = w M v`` and ``v M v = 1``."""
    n, every = A.shape[0], np.arange(A.shape[0])
    rows = np.concatenate([A.row, M.row, every, np.full(n, n)])
    columns = np.concatenate([A.col, M.col, np.full(n, n), every])

    def times(matrix: SparseArray, data: Value, v: Value) -> Value:
        return add_up(data * pick(v, matrix.col), np.asarray(matrix.row, np.int64), n)

    def equations(a: Value, m: Value, z: Value) -> list[Value]:
        weighted = times(M, m, z[:n])
        return [np.concatenate([times(A, a, z[:n]) - z[n] * weighted, (1 - z[:n] @ weighted)[None] / 2])]

    def bordered(function: Closure, x: Value, b: Value, transpose: bool) -> Value:
        """Solve the bordered system. A second right-hand side detects whether its matrix is singular."""
        a, m = function.captured[-2:]
        weighted, probe = times(M, m, x[:n]), np.append(np.cos(every**2), 0).astype(x.dtype)
        data = np.concatenate([a, -x[n] * m, -weighted, -weighted])
        matrix = coo_array((to_public(data), (rows, columns)), (n + 1, n + 1)).tocsr()
        y = to_value(solvers.spsolve(matrix.T if transpose else matrix, to_public(np.stack([b, probe], 1))))
        growth = np.max(np.abs(y[:n, 1])) * np.max(np.abs(data[: len(a) + len(m)]))
        require_derivative(growth < np.finfo(x.dtype).eps ** -0.8, "a repeated eigenvalue has no derivative")
        return y[:, 0]

    operands = [converted(to_value(x.data), z.dtype) for x in (A, M)]
    graph, tables = stage(equations, [*map(type_of, operands), type_of(z)])
    return solution_of(Closure(graph, [*tables, *operands]), z, TRUE, bordered, "eigsh")


@overrides(sl.eigsh)
def eigsh(
    A: MatrixLike,
    k: int = 6,
    M: MatrixLike | None = None,
    sigma: Scalar | None = None,
    which: str = "LM",
    v0: ArrayLike | None = None,
    ncv: int | None = None,
    maxiter: int | None = None,
    tol: float = 0,
    return_eigenvectors: bool = True,
    rng: int | None = None,
) -> Array | tuple[Array, Array]:
    a = _matrix("eigsh", A)
    n, dtype = a.shape[0], inexact(a.data).dtype
    m = _matrix("eigsh", scipy.sparse.eye_array(n, dtype=dtype) if M is None else M)
    if dtype.kind == "c" or m.dtype.kind == "c" or not 0 < k < n:
        refuse_option("sparse.linalg.eigsh", "a complex matrix, or a k that is not between 0 and the size")
    patterns = a.pattern, m.pattern

    def solve(data: list[np.ndarray], **options: object) -> dict[str, np.ndarray]:
        a, m = (pattern.to_scipy(own.astype(dtype)).tocsc() for pattern, own in zip(patterns, data, strict=True))
        w, v = sl.eigsh(a, k, None if M is None else m, **options)
        if not return_eigenvectors:  # SciPy then gives the values in another order
            alone = sl.eigsh(a, k, None if M is None else m, return_eigenvectors=False, **options)
            order = np.argsort(w)[np.argsort(np.argsort(alone))]
            w, v = w[order], v[:, order]
        return {"pairs": np.vstack([v, w]).T}

    given = {
        "data": [a.data, m.data],
        "sigma": sigma,
        "which": which,
        "v0": v0,
        "ncv": ncv,
        "maxiter": maxiter,
        "tol": tol,
    }
    found = hosted(solve, given | ({} if rng is None else {"rng": rng}), {"pairs": ArrayType((k, n + 1), dtype)})
    pairs = np.stack([_eigenpair(a, m, z) for z in found["pairs"]], 1)
    return (to_public(pairs[n]), to_public(pairs[:n])) if return_eigenvectors else to_public(pairs[n])


def _advanced(A: SparseArray, B: Array, time: Value) -> Array:
    """``exp(time * A) @ B`` by Taylor steps. Their number follows from the norm of ``A`` less its mean diagonal."""
    data, rows, columns, n = stop_gradient(inexact(A.data)), A.row, np.asarray(A.col, np.int64), A.shape[0]
    diagonal = add_up(data * (rows == columns), columns, n)
    mean = np.mean(diagonal)
    norm = np.max(add_up(np.abs(data) * (rows != columns), columns, n) + np.abs(diagonal - mean)) * abs(
        stop_gradient(time)
    )
    check(norm < 1e9, "the norm of the matrix is not finite, or too large")
    count = np.maximum(np.ceil(norm / _REACH), 1)
    width, shift, matrix = to_public(converted(time / count, np.finfo(B.dtype).dtype)), to_public(mean), A.tocsr()

    def add_term(j: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        term = (matrix @ state[0] - shift * state[0]) * (width / np.astype(np.add(j, 1), width.dtype))
        return term, state[1] + term

    def step(_: Array, y: Array) -> Array:
        return np.exp(width * shift) * fori_loop(0, _TERMS, add_term, (y, y))[1]

    return fori_loop(0, to_public(count.astype(np.int64)), step, B)


@overrides(sl.expm_multiply, ignores="traceA")
def expm_multiply(
    A: MatrixLike,
    B: ArrayLike,
    start: Scalar | None = None,
    stop: Scalar | None = None,
    num: int | None = None,
    endpoint: bool | None = None,
) -> Array:
    if is_sparse(B):
        refuse_option("sparse.linalg.expm_multiply", "a sparse B")
    matrix, side = _matrix("expm_multiply", A), inexact(B)
    if side.ndim not in (1, 2) or len(side) != matrix.shape[0]:
        raise ValueError(f"{user_line()}: shapes of matrices A {matrix.shape} and B {side.shape} are incompatible")
    y = to_public(converted(side, np.result_type(side.dtype, matrix.dtype, float)))
    if all(x is None for x in (start, stop, num, endpoint)):
        return _advanced(matrix, y, np.ones(()))
    times = to_value(np.linspace(start, stop, 50 if num is None else num, endpoint is None or endpoint))  # type: ignore[arg-type]
    if len(times) < 2:
        raise ValueError(f"{user_line()}: at least two time points are required")
    return scan(lambda y, width: (_advanced(matrix, y, to_value(width)),) * 2, y, to_public(np.diff(times, prepend=0)))[
        1
    ]
