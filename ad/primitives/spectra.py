"""Eigenvalues of Hermitian matrices, singular values, and their vectors.

Repeated values share their derivative equally, as ties in ``max`` do, which is exact for symmetric functions of
them. Their vectors have no derivative, and what a function such as ``V f(w) Vᴴ`` needs there never reaches a
rule, so using them is an error. Complex vectors keep LAPACK's phase, which makes one of their entries real.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from flatgrad.ad.core import ArrayType, or_zeros
from flatgrad.ad.core.types import Cotangents, Flags, JvpResult, Value, Values, VjpResult
from flatgrad.ad.primitives.decompositions import (
    Decomposition,
    completed,
    mirrored,
    pull,
    require_derivative,
    require_unused_completion,
)
from flatgrad.ad.primitives.products import adjoint
from flatgrad.ad.primitives.solves import Stacked, diagonal

Part = TypeVar("Part", Value, Value | None)
Mask = Value | np.bool_
Used = Callable[[int], Value]  # see Primitive.probes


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
    """The mean rate of each run of sorted values that differ only in their last bits."""
    steps = np.abs(w[..., 1:] - w[..., :-1]) > 16 * np.finfo(w.dtype).eps * np.abs(w[..., 1:])
    runs = np.cumsum(np.concatenate([np.ones(w[..., :1].shape, bool), steps], -1), -1)
    same = (runs[..., None, :] == runs[..., :, None]).astype(w.dtype)
    return np.sum(same * rates[..., None, :], -1) / np.sum(same, -1)


def _unused(g: Value | None) -> Mask:
    """Which columns have a cotangent of zero."""
    return np.True_ if g is None else np.all(g == 0, -2)


def _unused_values(w: Value, g: Value | None, unread: Mask) -> Mask:
    """Exactly equal values must be unread: were f zero there, ``V f(w) Vᴴ`` could leave no trace in any cotangent."""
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
    """With ``inner``, it serves the rule of the values alone: phases cancel, and a derivative is a second one."""

    values_at: int  # the position of the values among the factors
    probes = True

    def unread(self, g: Cotangents, used: Used | None) -> Mask:
        """The values that the result would not depend on at any other matrix either."""
        return np.True_ if used is None or g[self.values_at] is None else np.logical_not(used(self.values_at))

    def rates(self, *args: Any, **params: Any) -> Value:
        """``(factors, da)``: the tangent of the values."""
        raise NotImplementedError


class Eigh(_Spectral):
    name = "eigh"
    values_at = 0

    def evaluate(self, a: Value, lower: bool, inner: bool = False) -> list[Value]:
        return list(np.linalg.eigh(a, "L" if lower else "U"))

    def infer(self, a: ArrayType, lower: bool, inner: bool = False) -> list[ArrayType]:
        return [ArrayType(a.shape[:-1], np.finfo(a.dtype).dtype), a]

    def admit(
        self,
        a: Value,
        factors: Values,
        g: Cotangents | None,
        used: Used | None = None,
        *,
        lower: bool,
        inner: bool = False,
    ) -> None:
        w, v = factors
        simple = np.logical_not(_repeated(w))
        if inner:
            require_derivative(simple, "repeated eigenvalues have no second derivative")
        elif (g is None or g[1] is not None) and a.size:
            require_derivative(
                simple if g is None else simple | (_unused_values(w, g[0], self.unread(g, used)) & _unused(g[1])),
                "the eigenvectors of repeated eigenvalues have no derivative; use eigvalsh for the values alone, "
                "reverse mode if only other vectors matter, or custom_jvp for a function of the whole matrix",
            )
            if a.dtype.kind == "c":
                _require_phase(self.name, v[..., 0 if lower else -1, :], v, None if g is None else g[1])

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
    """``(u, s, v)`` of ``a`` or, if it is wide, of its adjoint; and likewise for cotangents."""
    u, s, vh = factors
    v = vh if vh is None else adjoint(vh)
    return [u, s, v] if a.shape[-2] >= a.shape[-1] else [v, s, u]


class SVD(_Spectral):
    """A singular value of zero has the derivative 0, as ``abs`` does."""

    name = "svd"
    values_at = 1

    def evaluate(self, a: Value, full: bool = False, inner: bool = False) -> list[Value]:
        return list(np.linalg.svd(a, full))

    def infer(self, a: ArrayType, full: bool = False, inner: bool = False) -> list[ArrayType]:
        *stack, m, n = a.shape
        k = min(m, n)
        u, vh = ((m, m), (n, n)) if full else ((m, k), (k, n))
        s = ArrayType((*stack, k), np.finfo(a.dtype).dtype)
        return [ArrayType((*stack, *u), a.dtype), s, ArrayType((*stack, *vh), a.dtype)]

    def admit(
        self,
        a: Value,
        factors: Values,
        g: Cotangents | None,
        used: Used | None = None,
        *,
        full: bool = False,
        inner: bool = False,
    ) -> None:
        u, s, v = _upright(a, factors)
        k, simple, positive = s.shape[-1], np.logical_not(_repeated(s)), np.logical_not(s <= _noise(s))
        if inner:
            require_derivative(simple & positive, "repeated or zero singular values have no second derivative")
        if inner or not a.size or (g is not None and g[0] is None and g[2] is None):
            return
        gu, gs, gv = _upright(a, g) if g else (None, None, None)
        if g is None or gu is not None:
            require_unused_completion(u, k, gu, "pass full_matrices=False")
        ok = simple & positive
        if g is not None:
            unread = self.unread(g, used)
            idle = _unused_values(s, gs, unread)
            if gu is not None:
                idle = idle & _unused(gu[..., :k]) & ((s != 0) | unread)
            ok = ok | (idle & (simple | _unused(gv)))
            if gu is not None and u.shape[-1] > k:  # a zero value's vector mixes with the one that completes u
                ok = ok & (positive | _unused(gu[..., k:]).all(-1, keepdims=True))
        require_derivative(
            ok,
            "the singular vectors of repeated or zero singular values have no derivative; use svdvals for the values "
            "alone, reverse mode if only other vectors matter, or custom_jvp for a function of the whole matrix",
        )
        if a.dtype.kind == "c":
            both = None if g is None else np.concatenate([or_zeros(gu, u)[..., :k], or_zeros(gv, v)], -2)
            _require_phase(self.name, v[..., 0, :], np.concatenate([u[..., :k], v], -2), both)

    def rates(self, factors: Values, da: Value) -> Value:
        u, s, vh = factors
        return _away_from_zero(s, np.sum(u.conj() * (da @ adjoint(vh)), -2).real)

    def push(self, a: Value, factors: Values, da: Value, full: bool = False, inner: bool = False) -> list[Value]:
        (whole, s, v), tall = _upright(a, factors), a.shape[-2] >= a.shape[-1]
        u, moved = whole[..., : s.shape[-1]], (da if tall else adjoint(da)) @ v
        coupling, (gaps, close) = adjoint(u) @ moved, _gaps(s)
        # The Hermitian part of the coupling turns u and v together, and the other part turns them apart.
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
    """The values of a decomposition alone. Only a derivative computes the vectors."""

    def __init__(self, name: str, whole: _Spectral, function: Callable[..., Value]) -> None:
        self.name, self.whole, self.function = name, whole, function

    def evaluate(self, a: Value, **params: object) -> Value:
        return self.function(a, **params)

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
