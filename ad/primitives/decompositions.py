"""Cholesky, QR, pivoted LU and the pseudo-inverse, and the base class of all matrix decompositions."""

from collections.abc import Callable
from typing import Any, cast

import numpy as np

from flatgrad.ad.core import ArrayType, Routine, type_of, zeros
from flatgrad.ad.core.errors import TraceError, user_line
from flatgrad.ad.core.tape import vjp_flat
from flatgrad.ad.core.types import Cotangents, Flags, JvpResults, Shape, Value, Values, VjpResults
from flatgrad.ad.primitives.effects import in_batch, require
from flatgrad.ad.primitives.products import adjoint
from flatgrad.ad.primitives.solves import (
    Stacked,
    diagonal,
    divide_left,
    divide_right,
    lapack_routine,
    lu,
    small_routine,
    triangle,
    triangular_solve,
)
from flatgrad.ad.primitives.ufunc_loops import decomposing

_HALVINGS, _BLOCK = 2, 120  # the recursion depth and least block size of the blocked Cholesky pullback


class NoDerivativeError(np.linalg.LinAlgError, TraceError):
    """The factorisation exists but has no derivative.

    A user's handler for failed factorisations must not catch this.
    """


def require_derivative(ok: Value | np.bool_, reason: str) -> None:
    line = user_line()

    def error(batch_index: Shape) -> Exception:
        return NoDerivativeError(f"{line}: {reason}{in_batch(batch_index)}")

    require(ok, error)


def pull(push: Callable[[Value], Values], a: Value, cotangents: Cotangents) -> list[Value | None]:
    """Apply the transpose of ``push``, a linear map from the tangent of ``a``, to the cotangents."""
    return vjp_flat(push, [zeros(type_of(a))], [True])[1](cotangents)


def mirrored(a: Value, lower: bool) -> Value:
    """The Hermitian matrix that LAPACK reads from one triangle."""
    strict = triangle(a, lower, strict=True)
    return np.where(np.eye(a.shape[-1], dtype=bool), a.real, strict + adjoint(strict))


def completed(q: Value, dq: Value) -> Value:
    """Extend the tangent of the first columns of a unitary ``q`` to the rest, which rotate only enough to stay
    orthogonal."""
    k = dq.shape[-1]
    return dq if k == q.shape[-1] else np.concatenate([dq, -q[..., :k] @ (adjoint(dq) @ q[..., k:])], -1)


def require_unused_completion(q: Value, k: int, g: Value | None, advice: str) -> None:
    """Raise if the columns of ``q`` after the first ``k`` are used.

    They are an arbitrary basis of the complement, unless that is a single real vector. ``g`` is the cotangent of ``q``,
    or None in forward mode.
    """
    if q.shape[-1] > k + (q.dtype.kind == "f"):
        require_derivative(
            np.False_ if g is None else g[..., k:] == 0,
            f"the vectors that complete a rectangular decomposition are arbitrary and have no derivative; {advice}",
        )


class Decomposition(Stacked):
    """``(a, *settings) -> factors``. Both modes are derived from ``push``, and neither factorises again."""

    raises = True
    multiple = True

    def push(self, *args: Any, **params: Any) -> list[Value]:
        """``(a, factors, da)``: the jvp rule, which returns the tangents of the factors."""
        raise NotImplementedError

    def admit(self, *args: Any, **params: Any) -> None:
        """``(a, factors, cotangents)``: raise if the derivative does not exist. Forward mode has no cotangents."""

    def jvp(self, args: Values, tangents: Values, **params: object) -> JvpResults:
        factors = self(*args, **params)
        if tangents[0] is None:
            return factors, [None] * len(factors)
        self.admit(args[0], factors, None, **params)
        return factors, self.push(args[0], factors, tangents[0], **params)

    def vjp(self, args: Values, active: Flags, **params: object) -> VjpResults:
        a, factors = args[0], self(*args, **params)

        def pullback(g: Cotangents) -> list[Value | None]:
            self.admit(a, factors, g, **params)
            return pull(lambda da: self.push(a, factors, da, **params), a, g) + [None] * (len(args) - 1)

        return factors, pullback


class Cholesky(Decomposition):
    """The lower factor, from the lower triangle. A failure leaves a zero on the diagonal."""

    name = "cholesky"

    def evaluate(self, a: np.ndarray) -> list[Value]:
        try:
            return [np.linalg.cholesky(a)]
        except np.linalg.LinAlgError:
            return [np.stack([self.evaluate(own)[0] for own in a]) if a.ndim > 2 else np.zeros(a.shape, a.dtype)]

    def infer(self, a: ArrayType) -> list[ArrayType]:
        return [a]

    def routine(self, a: ArrayType) -> Routine | None:
        return small_routine(self.name, a) or lapack_routine(self.name, a)

    def push(self, a: Value, factors: Values, da: Value) -> list[Value]:
        (low,), n = factors, a.shape[-1]
        whitened = divide_right(divide_left(low, mirrored(da, lower=True), lower=True), adjoint(low), lower=False)
        return [low @ (whitened * _lower_half(n, a.dtype))]

    def vjp(self, args: Values, active: Flags, **params: object) -> VjpResults:
        (low,) = self(*args)
        return [low], lambda g: [None if g[0] is None else _cholesky_pullback(low, g[0], _HALVINGS)]


def _lower_half(n: int, dtype: np.dtype) -> np.ndarray:
    return (np.tri(n) - np.eye(n) / 2).astype(dtype)


def _cholesky_pullback(low: Value, g: Value, halvings: int) -> Value:
    """The cotangent of the input's lower triangle. Only the lower triangle of ``g`` is read.

    The blocked form takes a quarter of the arithmetic (Murray, 2016). It reverses L₁₁ = chol(A₁₁), L₂₁ = A₂₁ L₁₁⁻ᴴ, L₂₂
    = chol(A₂₂ - L₂₁ L₂₁ᴴ).
    """
    n = low.shape[-1]
    if not halvings or n < 2 * _BLOCK:
        half = _lower_half(n, low.dtype)
        whitened = (adjoint(low) @ triangle(g, lower=True)) * half
        whole = divide_right(triangular_solve(low, whitened, adjoint=True, lower=True, unit=False), low, lower=True)
        return triangle((whole + adjoint(whole)) * half, lower=True)
    k = n // 16 * 8
    first, across = low[..., :k, :k], low[..., k:, :k]
    g_last = _cholesky_pullback(low[..., k:, k:], g[..., k:, k:], halvings - 1)
    g_across = divide_right(g[..., k:, :k] - (g_last + adjoint(g_last)) @ across, first, lower=True)
    g_first = _cholesky_pullback(first, g[..., :k, :k] - adjoint(g_across) @ across, halvings - 1)
    top = np.concatenate([g_first, zeros(type_of(adjoint(across)))], -1)
    return np.concatenate([top, np.concatenate([g_across, g_last], -1)], -2)


class QR(Decomposition):
    """LAPACK's factors, in which the diagonal of R is real."""

    name = "qr"

    def evaluate(self, a: np.ndarray, complete: bool) -> list[Value]:
        return list(np.linalg.qr(a, "complete" if complete else "reduced"))

    def routine(self, a: ArrayType, complete: bool) -> Routine | None:
        return decomposing("qr", "qr_r_raw", a, int(complete))

    def infer(self, a: ArrayType, complete: bool) -> list[ArrayType]:
        *stack, m, n = a.shape
        k = m if complete else min(m, n)
        return [ArrayType((*stack, m, k), a.dtype), ArrayType((*stack, k, n), a.dtype)]

    def admit(self, a: Value, factors: Values, g: Cotangents | None, complete: bool) -> None:
        (q, r), k = factors, min(a.shape[-2:])
        noise = 4 * max(a.shape[-2:]) * np.finfo(a.dtype).eps * np.max(np.abs(r[..., :k]), -2, initial=0)
        require_derivative(
            np.logical_not(np.abs(diagonal(r)) <= noise), "qr has no derivative where its first columns are dependent"
        )
        if g is None or g[0] is not None:
            require_unused_completion(q, k, None if g is None else g[0], "use mode='reduced'")

    def push(self, a: Value, factors: Values, da: Value, complete: bool) -> list[Value]:
        k = min(a.shape[-2:])
        q, r = factors[0][..., :k], factors[1][..., :k, :]
        moved = divide_right(da[..., :k], r[..., :k], lower=False)
        inside = adjoint(q) @ moved
        below = inside * _lower_half(k, a.dtype)
        turn = below - adjoint(below)  # Qᴴ dQ
        dr = triangle(adjoint(q) @ da - turn @ r, lower=False)
        if factors[1].shape != r.shape:
            dr = np.concatenate([dr, zeros(type_of(factors[1][..., k:, :]))], -2)
        return [completed(factors[0], moved + q @ (turn - inside)), dr]


class PivotedLU(Decomposition):
    """``a -> (lu, order)`` as in solves.py, for code that uses the factors themselves."""

    name = "pivoted_lu"

    def evaluate(self, a: np.ndarray) -> list[Value]:
        return lu.evaluate(a)

    def infer(self, a: ArrayType) -> list[ArrayType]:
        return lu.infer(a)

    def routine(self, a: ArrayType) -> Routine | None:
        return lu.routine(a)

    def admit(self, a: Value, factors: Values, g: Cotangents | None) -> None:
        require_derivative(diagonal(factors[0]) != 0, "the LU factors of a singular matrix have no derivative")

    def push(self, a: Value, factors: Values, da: Value) -> list[Value]:
        packed, order = factors
        low, up = triangle(packed, True, strict=True) + np.eye(a.shape[-1], dtype=a.dtype), triangle(packed, False)
        rates = divide_right(
            divide_left(low, np.take_along_axis(da, cast(np.ndarray, order)[..., None], -2), True), up, False
        )
        return [low @ triangle(rates, True, strict=True) + triangle(rates, False) @ up, order]


class PseudoInverse(Decomposition):
    """``(a, cutoff) -> (pinv, rank, truncated)``, for a matrix that is not wide and a relative cutoff per matrix.
    ``truncated`` says that more than rounding noise was cut off."""

    name = "pinv"

    def evaluate(self, a: np.ndarray, cutoff: np.ndarray) -> list[Value]:
        u, s, vh = np.linalg.svd(a, full_matrices=False)
        kept = s > cutoff[..., None] * s[..., :1]
        noise = 4 * a.shape[-2] * np.finfo(a.dtype).eps * s[..., :1]
        inverse = adjoint(vh) @ (adjoint(u) / np.where(kept, s, np.inf)[..., None])
        return [inverse, kept.sum(-1), (~kept & (s > noise)).any(-1)]

    def infer(self, a: ArrayType, cutoff: ArrayType) -> list[ArrayType]:
        *stack, m, n = a.shape
        return [ArrayType((*stack, n, m), a.dtype), *(ArrayType(cutoff.shape, np.dtype(t)) for t in (np.int64, bool))]

    def admit(self, a: Value, factors: Values, g: Cotangents | None) -> None:
        require_derivative(
            np.logical_not(factors[2]),
            "pinv and lstsq have no derivative rule where rcond cuts off singular values that are not zero; "
            "truncate the result of np.linalg.svd instead",
        )

    def push(self, a: Value, factors: Values, da: Value) -> list[Value]:
        """Golub and Pereyra's formula for constant rank, with products ordered so that no m by m matrix is formed."""
        p, rank, truncated = factors
        left, right = (p @ adjoint(p)) @ adjoint(da), adjoint(p @ da) @ p
        dp = left - (left @ a + p @ da) @ p + right - (p @ a) @ right
        return [dp, rank, truncated]


cholesky, qr, pivoted_lu, pseudo_inverse = Cholesky(), QR(), PivotedLU(), PseudoInverse()
