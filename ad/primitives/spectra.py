"""Hermitian eigendecompositions and singular value decompositions.

Repeated values share their derivative equally, as ties in ``max`` do, which is exact for symmetric functions of them.
Their vectors have no derivative, but a function such as ``V f(w) Vᴴ`` has one, which reverse mode finds as a limit
(degenerate.py). Complex vectors keep LAPACK's phase convention, which makes one entry, the *anchor*, real.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from flatgrad.ad.core import ArrayType, Routine, or_zeros
from flatgrad.ad.core.forward_slice import SliceCotangents
from flatgrad.ad.core.types import Cotangents, Flags, JvpResult, Value, Values, VjpResult
from flatgrad.ad.primitives import degenerate
from flatgrad.ad.primitives.decompositions import (
    Decomposition,
    completed,
    mirrored,
    pull,
    require_derivative,
    require_unused_completion,
)
from flatgrad.ad.primitives.effects import barrier
from flatgrad.ad.primitives.products import adjoint
from flatgrad.ad.primitives.solves import Stacked, diagonal, triangle
from flatgrad.ad.primitives.ufunc_loops import decomposing

Part = TypeVar("Part", Value, Value | None)
Mask = Value | np.bool_


def _size(w: Value) -> Value:
    return np.max(np.abs(w), -1, keepdims=True, initial=0)


def _noise(w: Value) -> Value:
    """The gap below which dividing by it would leave less than a quarter of the digits."""
    return float(np.finfo(w.dtype).eps) ** 0.75 * _size(w)


def _gaps(w: Value) -> tuple[Value, Value]:
    """``w[j] - w[i]`` at ``[i, j]``, and where that is too small to divide by."""
    gaps = w[..., None, :] - w[..., :, None]
    return gaps, np.abs(gaps) <= _noise(w)[..., None]


def _inverse_unless(x: Value, small: Value) -> Value:
    return np.where(small, 0, 1 / np.where(small, 1, x))


def _repeated(w: Value) -> Value:
    return np.sum(_gaps(w)[1], -1) > 1


def _shared(w: Value, rates: Value) -> Value:
    """Average the tangents over each run of sorted values that differ only in their last bits."""
    steps = np.abs(w[..., 1:] - w[..., :-1]) > 16 * np.finfo(w.dtype).eps * np.abs(w[..., 1:])
    runs = np.cumsum(np.concatenate([np.ones(w[..., :1].shape, bool), steps], -1), -1)
    same = (runs[..., None, :] == runs[..., :, None]).astype(w.dtype)
    return np.sum(same * rates[..., None, :], -1) / np.sum(same, -1)


def _unused(g: Value | None) -> Mask:
    """Which columns have a cotangent of zero."""
    return np.True_ if g is None else np.all(g == 0, -2)


def _unused_values(w: Value, g: Value | None, unread: Mask) -> Mask:
    """Which values have no cotangent.

    Exactly equal ones must be ``unread``, not just get a zero: if f vanished there, ``V f(w) Vᴴ`` could give zero
    cotangents and still depend on them.
    """
    return np.True_ if g is None else unread | ((g == 0) & (np.sum(_gaps(w)[0] == 0, -1) == 1))


def _free_phase(anchor: Value) -> Value:
    """The vectors whose phase is not fixed, because the entry that LAPACK makes real is zero."""
    small = float(np.finfo(anchor.dtype).eps) ** 0.5
    return (np.abs(anchor.real) <= small) | (np.abs(anchor.imag) > small * np.abs(anchor.real))


def _phase_rate(anchor: Value, moved: Value) -> Value:
    """The multiple of each vector to add to its tangent so that its anchor stays real."""
    return (-1j * moved.imag * _inverse_unless(anchor.real, _free_phase(anchor)))[..., None, :]


def _require_phase(name: str, anchor: Value, vectors: Value, g: Value | None) -> None:
    ok = np.logical_not(_free_phase(anchor))
    if g is not None:
        tolerance = float(np.finfo(g.dtype).eps) ** 0.5 * np.max(np.abs(g), (-2, -1), initial=0)[..., None]
        ok = ok | np.logical_not(np.abs(np.sum(vectors.conj() * g, -2).imag) > tolerance)
    require_derivative(
        ok,
        f"the phase of a complex vector from {name} has no derivative at this matrix; use reverse mode, on a "
        "function that does not depend on that phase",
    )


class _Spectral(Decomposition):
    """The base of eigh and svd.

    ``inner`` marks a decomposition made by the derivative rule of Spectrum. The phases of the vectors then cancel, and
    its own derivative is a second derivative of the values.
    """

    values_at: int  # the position of the values among the factors
    needs_forward_slice = True
    refusal: str
    inner_refusal: str

    def admit(self, a: Value, factors: Values, g: Cotangents | None, inner: bool = False, **params: bool) -> None:
        if inner:
            require_derivative(self.regular(a, factors, None, np.False_), self.inner_refusal)
        elif a.size and (g is None or self._uses_vectors(g)):
            self.admit_vectors(a, factors, g, **params)
            if g is None:
                require_derivative(self.regular(a, factors, None, np.False_), self.refusal)

    def _uses_vectors(self, g: Cotangents) -> bool:
        return any(part is not None for i, part in enumerate(g) if i != self.values_at)

    def vjp(self, args: Values, active: Flags, **params: Any) -> tuple[Values, Callable[..., Cotangents]]:
        (a,), factors = args, self(*args, **params)

        def pulled(at: Values, g: Cotangents) -> Value:
            return or_zeros(pull(lambda da: self.push(a, at, da, **params), a, g)[0], a)

        def pullback(g: Cotangents, after: SliceCotangents) -> Cotangents:
            self.admit(a, factors, g, **params)
            # The rule below is exact only at these very values, so a second derivative must not move them apart.
            fixed = [barrier(x, token=None) if i == self.values_at else x for i, x in enumerate(factors)]
            plain = pulled(fixed, g)
            if params.get("inner") or not a.size or not self._uses_vectors(g):
                return [plain]
            regular = np.all(self.regular(a, factors, g, np.bool_(g[self.values_at] is None)), -1)
            given = [part for part in g if part is not None]
            gradient, exists = degenerate.with_fallback(
                regular, plain, lambda: self._limit(a, factors, g, after, pulled), [a, *given]
            )
            require_derivative(exists, self.refusal)
            return [gradient]

        return factors, pullback

    def _limit(
        self,
        a: Value,
        factors: Values,
        g: Cotangents,
        after: SliceCotangents,
        pulled: Callable[[Values, Cotangents], Value],
    ) -> tuple[Value, Value]:
        """The gradient at repeated values, and whether it exists.

        If nothing reads those values, the usual rule is exact.
        """
        exact = np.all(self.regular(a, factors, g, degenerate.unread(after, factors, self.values_at)), -1)
        size = _size(factors[self.values_at])
        size = np.where(size == 0, 1, size)

        def limit(seeds: Values) -> tuple[Value, Value]:
            def nearby(step: Value, second: Value) -> Value:
                moved = self.apart(a, factors, step * size, second)
                return pulled(moved, degenerate.cotangents_at(after, moved, seeds))

            parts = list(map(or_zeros, degenerate.cotangents_at(after, factors, seeds), factors))
            floors = [_size(p) if i == self.values_at else _size(_size(p)[..., 0]) / size for i, p in enumerate(parts)]
            return degenerate.limit(nearby, a, sum(floors[1:], floors[0])[..., 0])

        found, agreed = limit(after.cotangents)
        agreed = agreed & limit([degenerate.arbitrary(seed) for seed in after.cotangents])[1]
        return np.where(exact[..., None, None], pulled(factors, g), found), exact | agreed

    def regular(self, a: Value, factors: Values, g: Cotangents | None, unread: Mask) -> Value:
        """For each value, whether the usual rule is valid for the cotangents ``g``, or for all cotangents if ``g`` is
        None."""
        raise NotImplementedError

    def admit_vectors(self, *args: Any, **params: Any) -> None:
        """``(a, factors, cotangents)``: raise if a vector is used that is arbitrary even when the values are
        distinct."""

    def apart(self, a: Value, factors: Values, step: Value, second: Value) -> Values:
        """The factors of a nearby matrix, whose repeated values are ``step`` apart, in the first or the ``second`` test
        basis."""
        raise NotImplementedError

    def rates(self, *args: Any, **params: Any) -> Value:
        """``(factors, da)``: the tangent of the values."""
        raise NotImplementedError


class Eigh(_Spectral):
    name = "eigh"
    values_at = 0
    inner_refusal = "repeated eigenvalues have no second derivative"
    refusal = (
        "the eigenvectors of repeated eigenvalues have no derivative; use eigvalsh for the values alone, reverse mode "
        "on a result that does not depend on their basis, or custom_jvp for a function of the whole matrix"
    )

    def evaluate(self, a: np.ndarray, lower: bool, inner: bool = False) -> list[Value]:
        return list(np.linalg.eigh(a, "L" if lower else "U"))

    def routine(self, a: ArrayType, lower: bool, inner: bool = False) -> Routine | None:
        return decomposing("eigh", "eigh_lo" if lower else "eigh_up", a)

    def infer(self, a: ArrayType, lower: bool, inner: bool = False) -> list[ArrayType]:
        return [ArrayType(a.shape[:-1], np.finfo(a.dtype).dtype), a]

    def regular(self, a: Value, factors: Values, g: Cotangents | None, unread: Mask) -> Value:
        simple = np.logical_not(_repeated(factors[0]))
        return simple if g is None else simple | (_unused_values(factors[0], g[0], unread) & _unused(g[1]))

    def admit_vectors(self, a: Value, factors: Values, g: Cotangents | None, lower: bool) -> None:
        if a.dtype.kind == "c":
            v = factors[1]
            _require_phase(self.name, v[..., 0 if lower else -1, :], v, None if g is None else g[1])

    def apart(self, a: Value, factors: Values, step: Value, second: Value) -> Values:
        (w, v), together = factors, _gaps(factors[0])[1]
        places = np.sum(triangle(together, lower=True, strict=True), -1).astype(w.dtype)
        return [w + step * places, v @ degenerate.turn(together, v.dtype, second)]

    def rates(self, factors: Values, da: Value, lower: bool) -> Value:
        w, v = factors
        return _shared(w, np.sum(v.conj() * (mirrored(da, lower) @ v), -2).real)

    def push(self, a: Value, factors: Values, da: Value, lower: bool, inner: bool = False) -> list[Value]:
        (w, v), row = factors, 0 if lower else -1
        coupling = adjoint(v) @ mirrored(da, lower) @ v
        dv = v @ (_inverse_unless(*_gaps(w)) * coupling)
        if a.dtype.kind == "c" and a.size and not inner:
            dv = dv + v * _phase_rate(v[..., row, :], dv[..., row, :])
        return [_shared(w, diagonal(coupling).real), dv]


def _upright(a: Value, factors: Sequence[Part]) -> list[Part]:
    """The factors ``(u, s, v)`` of ``a``, or of its adjoint if it is wide. It applies to their cotangents too."""
    u, s, vh = factors
    v = vh if vh is None else adjoint(vh)
    return [u, s, v] if a.shape[-2] >= a.shape[-1] else [v, s, u]


class SVD(_Spectral):
    """A singular value of zero has the derivative 0, as ``abs`` does."""

    name = "svd"
    values_at = 1
    inner_refusal = "repeated or zero singular values have no second derivative"
    refusal = (
        "the singular vectors of repeated or zero singular values have no derivative; use svdvals for the values "
        "alone, reverse mode on a result that does not depend on their basis, or custom_jvp for a function of the "
        "whole matrix"
    )

    def evaluate(self, a: np.ndarray, full: bool = False, inner: bool = False) -> list[Value]:
        return list(np.linalg.svd(a, full))

    def routine(self, a: ArrayType, full: bool = False, inner: bool = False) -> Routine | None:
        return decomposing("svd", "svd_f" if full else "svd_s", a, int(full))

    def infer(self, a: ArrayType, full: bool = False, inner: bool = False) -> list[ArrayType]:
        *stack, m, n = a.shape
        k = min(m, n)
        u, vh = ((m, m), (n, n)) if full else ((m, k), (k, n))
        s = ArrayType((*stack, k), np.finfo(a.dtype).dtype)
        return [ArrayType((*stack, *u), a.dtype), s, ArrayType((*stack, *vh), a.dtype)]

    def regular(self, a: Value, factors: Values, g: Cotangents | None, unread: Mask) -> Value:
        u, s, _ = _upright(a, factors)
        k, simple, positive = s.shape[-1], np.logical_not(_repeated(s)), np.logical_not(s <= _noise(s))
        if g is None:
            return simple & positive
        gu, gs, gv = _upright(a, g)
        idle = _unused_values(s, gs, unread)
        if gu is not None:
            idle = idle & _unused(gu[..., :k]) & ((s != 0) | unread)
        ok = (simple & positive) | (idle & (simple | _unused(gv)))
        if gu is not None and u.shape[-1] > k:  # a zero value's vector mixes with the one that completes u
            ok = ok & (positive | _unused(gu[..., k:]).all(-1, keepdims=True))
        return ok

    def admit_vectors(self, a: Value, factors: Values, g: Cotangents | None, full: bool = False) -> None:
        (u, s, v), (gu, _, gv) = _upright(a, factors), _upright(a, g or [None] * 3)
        k = s.shape[-1]
        if g is None or gu is not None:
            require_unused_completion(u, k, gu, "pass full_matrices=False")
        if a.dtype.kind == "c":
            both = None if g is None else np.concatenate([or_zeros(gu, u)[..., :k], or_zeros(gv, v)], -2)
            _require_phase(self.name, v[..., 0, :], np.concatenate([u[..., :k], v], -2), both)

    def apart(self, a: Value, factors: Values, step: Value, second: Value) -> Values:
        """For a zero singular value the relative sign of its two vectors is arbitrary, so the second basis flips it."""
        u, s, v = _upright(a, factors)
        k, together, zero = s.shape[-1], _gaps(s)[1], s <= _noise(s)
        places = np.sum(triangle(together, lower=False, strict=True), -1).astype(s.dtype) + zero
        turn, signs = degenerate.turn(together, a.dtype, second), np.where(zero & second, -1, 1).astype(a.dtype)
        u = np.concatenate([u[..., :k] @ turn * signs[..., None, :], u[..., k:]], -1)
        s, v = s + step * places, v @ turn
        return [u, s, adjoint(v)] if a.shape[-2] >= a.shape[-1] else [v, s, adjoint(u)]

    def rates(self, factors: Values, da: Value) -> Value:
        u, s, vh = factors
        return _away_from_zero(s, np.sum(u.conj() * (da @ adjoint(vh)), -2).real)

    def push(self, a: Value, factors: Values, da: Value, full: bool = False, inner: bool = False) -> list[Value]:
        (whole, s, v), tall = _upright(a, factors), a.shape[-2] >= a.shape[-1]
        u, moved = whole[..., : s.shape[-1]], (da if tall else adjoint(da)) @ v
        coupling, (gaps, close) = adjoint(u) @ moved, _gaps(s)
        # The Hermitian part of the coupling rotates u and v the same way, and the skew-Hermitian part in opposite ways.
        sums, inverse = s[..., None, :] + s[..., :, None], _inverse_unless(s, s <= _noise(s))[..., None, :]
        together = _inverse_unless(gaps, close) * (coupling + adjoint(coupling)) / 2
        apart = _inverse_unless(sums, sums <= _noise(s)[..., None]) * (coupling - adjoint(coupling)) / 2
        du, dv = u @ (together + apart), v @ (together - apart)
        if a.shape[-2] != a.shape[-1]:
            du = du + (moved - u @ coupling) * inverse
        if a.dtype.kind == "c" and a.size and not inner:
            phase = _phase_rate(v[..., 0, :], dv[..., 0, :])
            du, dv = du + u * phase, dv + v * phase
        du, ds = completed(whole, du), _away_from_zero(s, diagonal(coupling).real)
        return [du, ds, adjoint(dv)] if tall else [dv, ds, adjoint(du)]


def _away_from_zero(s: Value, rates: Value) -> Value:
    return np.where(s == 0, 0, _shared(s, rates))


class Spectrum(Stacked):
    """The eigenvalues or singular values alone. The vectors are computed only for a derivative."""

    raises = True

    def __init__(self, name: str, whole: _Spectral, function: Callable[..., Value]) -> None:
        self.name, self.whole, self.function = name, whole, function

    def evaluate(self, a: np.ndarray, **params: object) -> Value:
        return self.function(a, **params)

    def routine(self, a: ArrayType, lower: bool | None = None) -> Routine | None:
        return decomposing(self.name, "svd" if lower is None else "eigvalsh_lo" if lower else "eigvalsh_up", a)

    def infer(self, a: ArrayType, **params: object) -> ArrayType:
        return self.whole.infer(a, **params)[self.whole.values_at]

    def jvp(self, args: Values, tangents: Values, **params: object) -> JvpResult:
        factors = self.whole(*args, inner=True, **params)
        return factors[self.whole.values_at], self.whole.rates(factors, *tangents, **params)

    def vjp(self, args: Values, active: Flags, **params: object) -> VjpResult:
        def pullback(g: Value) -> list[Value | None]:
            factors = self.whole(*args, inner=True, **params)
            return pull(lambda da: [self.whole.rates(factors, da, **params)], args[0], [g])

        return self(*args, **params), pullback


eigh, svd = Eigh(), SVD()
eigvalsh = Spectrum("eigvalsh", eigh, lambda a, lower: np.linalg.eigvalsh(a, "L" if lower else "U"))
svdvals = Spectrum("svdvals", svd, lambda a: np.linalg.svd(a, compute_uv=False))
