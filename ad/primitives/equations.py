"""Sylvester and Riccati equations, sqrtm and logm. SciPy evaluates them, one matrix at a time."""

import numpy as np

from flatgrad.ad.core import ArrayType, Primitive, or_zeros
from flatgrad.ad.core.elementwise import add_values
from flatgrad.ad.core.errors import TraceError
from flatgrad.ad.core.types import Cotangents, Flags, JvpResult, Tangents, Value, Values, VjpResult
from flatgrad.ad.primitives.effects import Guard, Miss
from flatgrad.ad.primitives.elementwise import stop_gradient
from flatgrad.ad.primitives.products import adjoint


class Sylvester(Primitive):
    """``(a, b, q)``, of one dtype: the X with ``a X + X b = q``.

    ``failure`` is the error message if X is not unique.
    """

    name = "sylvester"

    def evaluate(self, a: np.ndarray, b: np.ndarray, q: np.ndarray, failure: str) -> Value:
        import scipy.linalg

        if not q.size or not (np.isfinite(a).all() and np.isfinite(b).all()):
            return np.full_like(q, np.nan)
        (r, u), (s, v) = scipy.linalg.schur(a), scipy.linalg.schur(b)
        y, scale, info = scipy.linalg.get_lapack_funcs("trsyl", dtype=q.dtype)(r, s, adjoint(u) @ q @ v)
        if info:
            raise np.linalg.LinAlgError(failure)
        return (u @ y @ adjoint(v) / scale).astype(q.dtype)

    def infer(self, a: ArrayType, b: ArrayType, q: ArrayType, failure: str) -> ArrayType:
        return q

    def jvp(self, args: Values, tangents: Tangents, failure: str) -> JvpResult:
        (a, b, _), (da, db, dq) = args, tangents
        x = self(*args, failure=failure)
        dq = add_values(dq, None if da is None else -(da @ x))
        dq = add_values(dq, None if db is None else -(x @ db))
        return x, None if dq is None else self(a, b, dq, failure=failure)

    def vjp(self, args: Values, active: Flags, failure: str) -> VjpResult:
        (a, b, _), x = args, self(*args, failure=failure)

        def pullback(g: Value) -> Cotangents:
            y = self(adjoint(a), adjoint(b), g, failure=failure)
            return [-y @ adjoint(x) if active[0] else None, -adjoint(x) @ y if active[1] else None, y]

        return x, pullback


class ComplexResultError(np.linalg.LinAlgError, TraceError):
    """A function of a real matrix has turned out complex."""


class _MatrixFunction(Primitive):
    """The SciPy function of this name, on the principal branch. ``line`` is the user's line, for error messages."""

    def evaluate(self, a: np.ndarray, line: str) -> Value:
        import scipy.linalg

        result = getattr(scipy.linalg, self.name)(a) if np.isfinite(a).all() else np.full_like(a, np.nan)
        if a.dtype.kind != "c" and result.dtype.kind == "c":
            if np.max(np.abs(result.imag)) > np.finfo(a.dtype).eps ** 0.5 * np.max(np.abs(result.real)):
                error = ComplexResultError(
                    f"{line}: {self.name} of this real matrix is complex, but the dtype of a traced result cannot "
                    "depend on values; pass a complex matrix"
                )
                raise Guard(lambda: error, Miss(()))()
            result = result.real
        return result.astype(a.dtype)

    def infer(self, a: ArrayType, line: str) -> ArrayType:
        return a

    def rate(self, a: Value, result: Value, da: Value, line: str) -> Value:
        """The Fréchet derivative. Its adjoint is the derivative at the adjoint matrix."""
        raise NotImplementedError

    def jvp(self, args: Values, tangents: Values, line: str) -> JvpResult:
        result = self(*args, line=line)
        return result, self.rate(args[0], result, tangents[0], line)

    def vjp(self, args: Values, active: Flags, line: str) -> VjpResult:
        result = self(*args, line=line)
        return result, lambda g: [adjoint(self.rate(args[0], result, adjoint(g), line))]


class Sqrtm(_MatrixFunction):
    name = "sqrtm"

    def rate(self, a: Value, result: Value, da: Value, line: str) -> Value:
        return sylvester(result, result, da, failure=f"{line}: sqrtm has no derivative at a singular matrix")


class Logm(_MatrixFunction):
    name = "logm"

    def rate(self, a: Value, result: Value, da: Value, line: str) -> Value:
        """The upper right block of the logarithm of [[A, dA], [0, A]], with dA scaled to the size of A."""
        size, step = (np.max(np.abs(stop_gradient(x)), initial=0) for x in (a, da))
        ratio = np.where(step == 0, size, step) / size
        rows = [np.concatenate([a, da / ratio], 1), np.concatenate([np.zeros(a.shape, a.dtype), a], 1)]
        return self(np.concatenate(rows), line=line)[: len(a), len(a) :] * ratio


def discrete_lyapunov(a: Value, q: Value, failure: str) -> Value:
    """The X with ``X = a X aᴴ + q``, by Cayley's transform."""
    identity = np.eye(len(a), dtype=a.dtype)
    inverse = np.linalg.inv(a + identity)
    b = inverse @ (a - identity)
    return sylvester(b, adjoint(b), -2 * inverse @ q @ adjoint(inverse), failure=failure)


class Riccati(Primitive):
    """``(a, b, q, r)``: the stabilising solution. It is stationary in the gain K, so its tangent solves Lyapunov's
    equation for the closed loop ``a - b K``."""

    name = "riccati"

    def evaluate(self, *args: np.ndarray, discrete: bool, line: str) -> Value:
        import scipy.linalg

        solve = scipy.linalg.solve_discrete_are if discrete else scipy.linalg.solve_continuous_are
        return solve(*args).astype(args[0].dtype)

    def infer(self, a: ArrayType, *others: ArrayType, discrete: bool, line: str) -> ArrayType:
        return a

    def jvp(self, args: Values, tangents: Tangents, discrete: bool, line: str) -> JvpResult:
        (a, b, _, r), x = args, self(*args, discrete=discrete, line=line)
        da, db, dq, dr = map(or_zeros, tangents, args)
        weighted = adjoint(b) @ x
        gain = np.linalg.solve(r + weighted @ b, weighted @ a) if discrete else np.linalg.solve(r, weighted)
        closed = a - b @ gain
        half = (adjoint(closed) @ x if discrete else x) @ (da - db @ gain) + (dq + adjoint(gain) @ dr @ gain) / 2
        failure = f"{line}: the solution of Riccati's equation has no derivative at the edge of stability"
        if discrete:
            return x, discrete_lyapunov(adjoint(closed), half + adjoint(half), failure)
        return x, sylvester(adjoint(closed), closed, -half - adjoint(half), failure=failure)


sylvester, sqrtm, logm, riccati = Sylvester(), Sqrtm(), Logm(), Riccati()
