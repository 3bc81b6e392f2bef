"""Sparse linear solves, differentiated implicitly: A x = b gives A dx = db - dA x."""

import math
import warnings
from collections.abc import Callable, Sequence
from typing import NamedTuple, cast

import numpy as np

from flatgrad.ad.core import ArrayType, Flags, Primitive, Shape, state, untraced
from flatgrad.ad.core.dispatch import is_sparse
from flatgrad.ad.core.elementwise import add_values
from flatgrad.ad.core.errors import TraceError, user_line
from flatgrad.ad.core.locks import cached_property
from flatgrad.ad.core.types import Array, ArrayLike, Cotangents, JvpResults, Params, Tangents, Value, Values, VjpResults
from flatgrad.ad.numpy.boundary import Flat, to_public, to_value
from flatgrad.ad.primitives.decompositions import NoDerivativeError
from flatgrad.ad.primitives.effects import in_batch, require
from flatgrad.ad.primitives.elementwise import converted
from flatgrad.ad.scipy.sparse import algebra, plans
from flatgrad.ad.scipy.sparse.array import MatrixLike, lift
from flatgrad.ad.scipy.sparse.constructors import from_dense, is_plain
from flatgrad.ad.scipy.sparse.pattern import SciPyMatrix
from flatgrad.ad.scipy.sparse.products import as_columns, csr, from_columns, product, sampled
from flatgrad.ad.scipy.sparse.unpivoted import Analysis, analyse


class CsrArrays(NamedTuple):
    """The arrays of a square CSR matrix. Building SciPy's object from them costs more than a small solve."""

    data: np.ndarray
    indices: np.ndarray
    indptr: np.ndarray

    def to_scipy(self) -> SciPyMatrix:
        return csr(*self, len(self.indptr) - 1)


class Method:
    """The solver for one call in the user's code, which also solves the systems of its derivatives."""

    def __call__(
        self, matrix: CsrArrays, b: np.ndarray, options: Values, adjoint: bool, derived: bool
    ) -> tuple[np.ndarray, list[int]]:
        """The solution for the columns of ``b``, and SciPy's ``info`` for each."""
        raise NotImplementedError

    def require_solved(self, info: Value) -> None:
        """Raise unless ``info`` reports success, since the implicit derivative holds only at a solution."""


def _same_pattern(a: CsrArrays, b: CsrArrays) -> bool:
    return a.data.dtype == b.data.dtype and all(map(np.array_equal, a[1:], b[1:]))


class _Factors:
    """The factors of one matrix: unpivoted if possible, and pivoted on demand."""

    def __init__(self, matrix: CsrArrays, analysis: Analysis | None, permc_spec: str | None, strict: bool) -> None:
        self.matrix, self.analysis, self.permc_spec, self.strict = matrix, analysis, permc_spec, strict
        self.unpivoted = analysis and analysis.factor(matrix.data)

    @cached_property
    def pivoted(self) -> SciPyMatrix:
        """SuperLU's factors, or None for a singular matrix."""
        import scipy.sparse.linalg

        try:
            return scipy.sparse.linalg.splu(self.matrix.to_scipy().tocsc(), self.permc_spec)
        except RuntimeError as error:
            if self.strict or "singular" not in str(error):
                raise
            return None

    def solve(self, b: np.ndarray, adjoint: bool) -> np.ndarray | None:
        if self.unpivoted and (x := self.unpivoted(b, adjoint)) is not None:
            return x
        return self.pivoted and self.pivoted.solve(b, "H" if adjoint else "N")


class Direct(Method):
    """LU factorisation. The last factors are cached for as long as the matrix stays the same.

    Compiled code is likely to see the same pattern again. So it analyses the first pattern and, until that changes,
    pivots only when it must. A singular matrix is an error if ``strict``, and otherwise gives a warning and NaN.
    """

    def __init__(self, permc_spec: str | None, strict: bool = False) -> None:
        self.permc_spec, self.strict, self.line = permc_spec, strict, user_line()
        self.analyses = state.stage is not None and str(permc_spec).upper() != "NATURAL"
        self.last: _Factors | None = None

    def _factors(self, matrix: CsrArrays) -> _Factors:
        last = self.last
        if last and _same_pattern(last.matrix, matrix):
            if np.array_equal(last.matrix.data, matrix.data):
                return last
            own, analysis = last.matrix._replace(data=matrix.data.copy()), last.analysis
        else:
            own = CsrArrays(*map(np.copy, matrix))
            analysis = analyse(own.indices, own.indptr, own.data.dtype) if self.analyses and not last else None
        last = self.last = _Factors(own, analysis, self.permc_spec, self.strict)
        return last

    def __call__(
        self, matrix: CsrArrays, b: np.ndarray, options: Values, adjoint: bool, derived: bool
    ) -> tuple[np.ndarray, list[int]]:
        x = self._factors(matrix).solve(b, adjoint)
        if x is None and not derived:
            from scipy.sparse.linalg import MatrixRankWarning

            warnings.warn(f"{self.line}: the matrix is exactly singular", MatrixRankWarning, stacklevel=1)
        return np.full_like(b, np.nan) if x is None else x, [0] * b.shape[1]


def unit_of(x: np.ndarray) -> float:
    """The largest entry's magnitude, rounded down to a power of two so that dividing by it is exact."""
    size = float(np.max(np.abs(x), initial=0))
    return math.ldexp(0.5, math.frexp(max(size, float(np.finfo(x.dtype).tiny)))[1]) if 0 < size < math.inf else 1.0


def _adjoint_preconditioner(M: SciPyMatrix) -> SciPyMatrix:
    """The adjoint of ``M``, or None if it has none. That costs iterations, not accuracy."""
    import scipy.sparse.linalg

    operator = scipy.sparse.linalg.aslinearoperator(M)
    try:
        operator.rmatvec(np.ones(operator.shape[0], operator.dtype))
    except NotImplementedError:
        return None
    return operator.H


class Krylov(Method):
    """One of SciPy's iterative solvers. They square norms, so the system is first scaled to entries of order one."""

    def __init__(self, name: str, options: Flat) -> None:
        self.name, self.options, self.line = name, options, user_line()

    def _for_derivative(self, given: Params, b: np.ndarray, adjoint: bool) -> Params:
        """The options for a derivative's solve.

        ``x0`` and ``atol`` suit only the user's right-hand side, and are dropped.
        """
        kept = {key: given[key] for key in ("M", "restart") if given.get(key) is not None}
        if adjoint and "M" in kept and self.name != "cg":
            kept["M"] = _adjoint_preconditioner(kept["M"])
        rtol = given.get("rtol", 1e-5) or np.finfo(b.dtype).eps ** 0.5
        return {**kept, "rtol": rtol, "maxiter": max(given.get("maxiter") or 0, 10 * len(b))}

    def _column(self, matrix: SciPyMatrix, size: float, b: np.ndarray, given: Params) -> tuple[np.ndarray, int]:
        import scipy.sparse.linalg

        unit, options = unit_of(b), dict(given)
        options["atol"] = given.get("atol", 0.0) / unit
        if given.get("x0") is not None and not isinstance(given["x0"], str):
            options["x0"] = np.asarray(given["x0"]) * (size / unit)
        if (callback := given.get("callback")) is not None:
            options["callback"] = lambda x: callback(x * (unit / size) if np.ndim(x) else x)
        x, info = getattr(scipy.sparse.linalg, self.name)(matrix, b / unit, **options)
        return x * np.float64(unit / size), info

    def __call__(
        self, matrix: CsrArrays, b: np.ndarray, options: Values, adjoint: bool, derived: bool
    ) -> tuple[np.ndarray, list[int]]:
        with untraced():
            given = self.options.rebuild(options)
        given = self._for_derivative(given, b, adjoint) if derived else given
        size = unit_of(matrix.data) if given.get("M") is None else 1.0
        system = (matrix.to_scipy().T.conj() if adjoint else matrix.to_scipy()) * (1 / size)
        x, info = np.empty_like(b), [0] * b.shape[1]
        for j in range(b.shape[1]):
            x[:, j], info[j] = self._column(system, size, b[:, j], given)
        return x, info

    def require_solved(self, info: Value) -> None:
        require_converged(self.name, self.line, info)


def require_converged(name: str, line: str, info: Value) -> None:
    def error(batch_index: Shape, iterations: int) -> Exception:
        how = f"did not converge in {iterations} iterations" if iterations > 0 else "broke down"
        check = "positive definite" if name == "cg" else "not singular"
        return NoDerivativeError(
            f"{line}: {name} {how}{in_batch(batch_index)}, so it has no derivative; check that the matrix is {check}, "
            "raise maxiter or give a preconditioner M"
        )

    require(info == 0, error, info)


class Solve(Primitive):
    """``(data, b, indices, indptr, *options) -> [x, info]`` for a square CSR matrix or, with ``adjoint``, its
    conjugate transpose. The solution does not depend on the options. A ``derived`` solve is part of a derivative."""

    name = "sparse_solve"
    multiple = True

    def evaluate(
        self,
        data: np.ndarray,
        b: np.ndarray,
        indices: np.ndarray,
        indptr: np.ndarray,
        *options: np.ndarray,
        method: Method,
        **how: bool,
    ) -> list[np.ndarray]:
        x, info = method(CsrArrays(data, indices, indptr), b, options, **how)
        return [x, np.array(info, np.int64, like=b)]

    def infer(self, data: ArrayType, b: ArrayType, *rest: ArrayType, **params: object) -> list[ArrayType]:
        return [b, ArrayType(b.shape[1:], np.dtype(np.int64))]

    def _derived_solve(self, args: Sequence[Value], b: Value, info: Value, method: Method, adjoint: bool) -> Value:
        x, own = self(args[0], b, *args[2:], method=method, adjoint=adjoint, derived=True)
        method.require_solved(np.where(info == 0, own, info))
        return x

    def jvp(
        self, args: Sequence[Value], tangents: Tangents, method: Method, adjoint: bool, derived: bool
    ) -> JvpResults:
        x, info = self(*args, method=method, adjoint=adjoint, derived=derived)
        dA, b = tangents[:2]
        if dA is not None:
            dA = dA.conj() if adjoint else dA
            b = add_values(b, -product(dA, x, *args[2:4], columns=len(x), transpose=adjoint))
        return [x, info], [None if b is None else self._derived_solve(args, b, info, method, adjoint), None]

    def vjp(self, args: Sequence[Value], active: Flags, method: Method, adjoint: bool, derived: bool) -> VjpResults:
        x, info = self(*args, method=method, adjoint=adjoint, derived=derived)

        def pullback(cotangents: Cotangents) -> Cotangents:
            assert cotangents[0] is not None
            y = self._derived_solve(args, cotangents[0], info, method, not adjoint)
            u, v = (x, y) if adjoint else (y, x)
            return [sampled(-u, v.conj(), *args[2:4]) if active[0] else None, y, *[None] * len(args[2:])]

        return [x, info], pullback

    def batch(self, args: Sequence[Value], batched: Flags, **params: object) -> Values:
        if sum(batched) > batched[1]:
            return NotImplemented
        size, _, k = args[1].shape
        x, info = self(args[0], as_columns(args[1]), *args[2:], **params)
        return [from_columns(x, size, k), info.reshape(size, k)]


solve = Solve()


def solve_by(
    name: str, A: MatrixLike, b: ArrayLike, method: Method, options: Sequence[Value] = (), adjoint: bool = False
) -> list[Value]:
    if is_sparse(b) or hasattr(A, "matvec"):
        raise TraceError(f"{user_line()}: under a transform {name} takes a sparse matrix and a dense right-hand side")
    pattern, data = algebra.canonical((lift(A) if is_sparse(A) else from_dense(A)).value, "csr")
    b, n = to_value(b), pattern.shape[0]
    if pattern.shape != (n, n) or b.shape[:1] != (n,) or b.ndim > 2 or (isinstance(method, Krylov) and b.size != n):
        raise ValueError(
            f"{user_line()}: {name} needs a square matrix and a right-hand side with as many rows, "
            f"not the shapes {pattern.shape} and {b.shape}"
        )
    dtype = np.result_type(data.dtype, b.dtype, np.float32)
    operands = converted(data, dtype), converted(b if b.ndim == 2 else b[:, None], dtype), *plans.operands(pattern)
    x, info = solve(*operands, *options, method=method, adjoint=adjoint, derived=False)
    return [x[:, 0] if x.shape[1] == 1 else x, info]


def iterate(name: str, A: MatrixLike, b: ArrayLike, options: Params) -> tuple[Array, int]:
    """``(x, info)`` from SciPy's iterative solver of this name."""
    if is_sparse(options.get("M")):
        lift(options["M"]).pattern.fixed()  # specialise on it, since it is rebuilt at run time
    flat = Flat(options)
    x, info = solve_by(name, A, b, Krylov(name, flat), flat.values)
    return to_public(x), cast(int, to_public(info[0], weak=True))


def spsolve(A: SciPyMatrix, b: ArrayLike, permc_spec: str | None = None, use_umfpack: bool = True) -> Array:
    """Solve the sparse linear system ``A @ x = b`` by LU factorisation.

    The derivative is implicit, ``A @ dx = db - dA @ x``, and reuses the factors. As in SciPy, a singular matrix gives a
    ``MatrixRankWarning`` and NaN.

    Args:
        A: A sparse array of shape (n, n).
        b: The right-hand side, of shape (n,) or (n, k). It must be dense if anything is traced.
        permc_spec: SuperLU's column ordering, as in SciPy.
        use_umfpack: Whether SciPy may use UMFPACK. It has no effect if anything is traced.

    Returns:
        The solution, of shape (n,), or (n, k) if k > 1.

    Raises:
        ValueError: If ``A`` is not square, or ``b`` has a different number of rows.

    Examples:
        >>> def total(d):
        ...     return fg.sparse.spsolve(fg.sparse.diags_array(d), np.ones(2)).sum()
        >>> fg.grad(total)(np.array([1.0, 2.0]))
        array([-1.  , -0.25])
    """
    if is_plain((A, b)):
        import scipy.sparse.linalg

        A = A.tocsc() if is_sparse(A) and A.format != "csr" else A
        return scipy.sparse.linalg.spsolve(A, b if is_sparse(b) else np.asarray(b), permc_spec, use_umfpack)
    return to_public(solve_by("spsolve", A, b, Direct(permc_spec))[0])


def cg(
    A: MatrixLike,
    b: ArrayLike,
    x0: ArrayLike | None = None,
    *,
    rtol: float = 1e-5,
    atol: float = 0.0,
    maxiter: int | None = None,
    M: MatrixLike | None = None,
    callback: Callable[[np.ndarray], object] | None = None,
) -> tuple[Array, int]:
    """Solve ``A @ x = b`` by conjugate gradients (Hestenes and Stiefel, 1952).

    The iteration stops when ``norm(b - A @ x) <= max(rtol * norm(b), atol)``. The derivative is implicit, and takes one
    more solve to the same ``rtol``.

    Args:
        A: A Hermitian positive definite array of shape (n, n), sparse or dense.
        b: The right-hand side, of shape (n,).
        x0: The initial guess, of shape (n,). By default, zeros.
        rtol: The relative tolerance on the residual.
        atol: The absolute tolerance on the residual.
        maxiter: The most iterations. By default, ``10 * n``.
        M: A preconditioner, which approximates the inverse of ``A``.
        callback: Called after each iteration with the current solution, as a plain array.

    Returns:
        ``(x, info)``: the solution, of shape (n,), and 0 on convergence or otherwise the number of iterations.

    Raises:
        numpy.linalg.LinAlgError: If a derivative is taken and a solve has not converged.

    Examples:
        >>> def total(d):
        ...     x, info = fg.sparse.cg(fg.sparse.diags_array(d), np.ones(2))
        ...     return x.sum()
        >>> fg.grad(total)(np.array([1.0, 2.0])).round(6)
        array([-1.  , -0.25])
    """
    options = {"x0": x0, "rtol": rtol, "atol": atol, "maxiter": maxiter, "M": M, "callback": callback}
    if is_plain((A, b, options)):
        import scipy.sparse.linalg

        return scipy.sparse.linalg.cg(A, b, **options)
    return iterate("cg", A, b, options)
