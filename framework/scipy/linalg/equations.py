"""Functions of a matrix, and matrix equations."""

from collections.abc import Callable

import numpy as np
import scipy.linalg as sl

from flatgrad.ad.core import Primitive
from flatgrad.ad.core.errors import user_line
from flatgrad.ad.core.types import ArrayLike, Value
from flatgrad.ad.numpy import factors
from flatgrad.ad.numpy.boundary import to_value
from flatgrad.ad.numpy.functions.linalg import matrices
from flatgrad.ad.primitives import equations
from flatgrad.ad.primitives.products import adjoint
from flatgrad.scipy.operands import alike, inexact, overrides_values


def _each(function: Callable[..., Value], *operands: ArrayLike) -> Value:
    """Apply a function of matrices over the stack that the operands broadcast to."""
    values = [np.atleast_2d(x) for x in alike(*operands)]
    stack = np.broadcast_shapes(*(x.shape[:-2] for x in values))
    if not stack:
        return function(*values)
    values = [np.broadcast_to(x, stack + x.shape[-2:]) for x in values]
    return np.stack([_each(function, *parts) for parts in zip(*values, strict=True)])


@overrides_values(sl.expm)
def expm(A: ArrayLike) -> Value:
    return to_value(factors.expm(np.atleast_2d(inexact(A))))


def _circular(A: ArrayLike, sign: int) -> Value:
    """(exp(iA) + sign exp(-iA)) / 2."""
    a = inexact(A)
    return (expm(1j * a) + sign * expm(-1j * a)) / 2


def _like(A: ArrayLike, result: Value) -> Value:
    return result if inexact(A).dtype.kind == "c" else result.real


overrides_values(sl.cosm)(lambda A: _like(A, _circular(A, 1)))
overrides_values(sl.sinm)(lambda A: _like(A, -1j * _circular(A, -1)))


def _principal(function: Primitive, A: ArrayLike) -> Value:
    return _each(lambda a: function(matrices(a, square=True), line=user_line()), A)


overrides_values(sl.sqrtm, ignores="blocksize")(lambda A: _principal(equations.sqrtm, A))
overrides_values(sl.logm)(lambda A: _principal(equations.logm, A))


def _sylvester(a: Value, b: Value, q: Value) -> Value:
    if q.shape != (len(matrices(a, square=True)), len(matrices(b, square=True))):
        raise ValueError(f"{user_line()}: the shapes {a.shape}, {b.shape} and {q.shape} do not make an equation")
    return equations.sylvester(a, b, q, failure=f"{user_line()}: the equation has no unique solution")


def _stein(a: Value, q: Value) -> Value:
    if matrices(a, square=True).shape != q.shape:
        raise ValueError(f"{user_line()}: the shapes {a.shape} and {q.shape} do not make an equation")
    if len(a) >= 10:
        return equations.discrete_lyapunov(a, q, f"{user_line()}: the equation has no unique solution")
    return np.linalg.solve(np.eye(a.size) - np.kron(a, a.conj()), q.ravel()).reshape(q.shape)


overrides_values(sl.solve_sylvester)(lambda a, b, q: _each(_sylvester, a, b, q))
overrides_values(sl.solve_continuous_lyapunov)(lambda a, q: _each(lambda a, q: _sylvester(a, adjoint(a), q), a, q))
overrides_values(sl.solve_discrete_lyapunov, ignores="method")(lambda a, q: _each(_stein, a, q))


def _override_riccati(original: object, discrete: bool) -> None:
    @overrides_values(original, ignores="balanced")
    def solve(a: ArrayLike, b: ArrayLike, q: ArrayLike, r: ArrayLike) -> Value:
        return _each(lambda *parts: equations.riccati(*parts, discrete=discrete, line=user_line()), a, b, q, r)


_override_riccati(sl.solve_continuous_are, False)
_override_riccati(sl.solve_discrete_are, True)
