"""Differences, integrals, convolutions and polynomials."""

import operator
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from flatgrad.ad.core.dispatch import implements
from flatgrad.ad.core.shapes import broadcasted, moveaxis
from flatgrad.ad.core.types import ArrayLike, AxisLike, Scalar, Value
from flatgrad.ad.numpy.functions.indexing import along
from flatgrad.ad.numpy.functions.joining import with_rank
from flatgrad.ad.numpy.functions.shapes import implements_or_keeps
from flatgrad.ad.numpy.functions.ufuncs import promoted
from flatgrad.ad.numpy.observing import leading_zeros
from flatgrad.ad.numpy.values import asoperand, asvalue
from flatgrad.ad.primitives.convolution import convolution
from flatgrad.ad.primitives.elementwise import stop_gradient


def _neighbours(a: Value, axis: int) -> tuple[Value, Value]:
    return a[along(axis, slice(1, None))], a[along(axis, slice(-1))]


@implements_or_keeps(np.diff, lambda a, n, *_: n == 0)
def diff(
    a: ArrayLike, n: int = 1, axis: int = -1, prepend: ArrayLike | None = None, append: ArrayLike | None = None
) -> Value:
    a = asvalue(a)
    if n < 0:
        raise ValueError(f"order must be non-negative but got {n}")
    if n:
        axis = normalize_axis_index(axis, a.ndim)
        edge = (*a.shape[:axis], 1, *a.shape[axis + 1 :])
        given: list[Any] = [prepend, a, append]
        parts = [asvalue(part) for part in given if part is not None and part is not np._NoValue]
        a = np.concatenate([part if part.ndim else broadcasted(part, edge) for part in parts], axis)
    for _ in range(n):
        a = (np.not_equal if a.dtype == bool else np.subtract)(*_neighbours(a, axis))
    return a


@implements(np.ediff1d)
def ediff1d(ary: ArrayLike, to_end: ArrayLike | None = None, to_begin: ArrayLike | None = None) -> Value:
    steps = diff(asvalue(ary).ravel())
    return np.concatenate([part for part in (to_begin, steps, to_end) if part is not None], None, dtype=steps.dtype)


def _slope(f: Value, spacing: Value, edge_order: int) -> Value:
    """The derivative along axis 0 of the parabola through each point and its neighbours."""
    if len(f) <= edge_order:
        raise ValueError(f"a numerical gradient needs at least {edge_order + 1} elements along each axis")
    if not np.ndim(spacing):
        inner, first, last = (f[2:] - f[:-2]) / (2 * spacing), (f[1] - f[0]) / spacing, (f[-1] - f[-2]) / spacing
    elif spacing.shape == f.shape[:1]:
        h = diff(spacing * 1.0).reshape((-1,) + (1,) * (f.ndim - 1))
        chords = diff(f, axis=0) / h
        inner, first, last = (h[1:] * chords[:-1] + h[:-1] * chords[1:]) / (h[1:] + h[:-1]), chords[0], chords[-1]
    else:
        raise ValueError(f"distances must be scalars, or vectors that match the axis, not of shape {spacing.shape}")
    if edge_order == 2:  # a chord's slope is the mean of the parabola's slopes at its ends
        first, last = 2 * first - inner[0], 2 * last - inner[-1]
    return np.concatenate([first[None], inner, last[None]], dtype=f.dtype, casting="unsafe")


@implements(np.gradient)
def gradient(
    f: ArrayLike, *varargs: ArrayLike, axis: AxisLike = None, edge_order: int = 1
) -> Value | tuple[Value, ...]:
    f = asvalue(f) * 1.0
    axes = range(f.ndim) if axis is None else normalize_axis_tuple(axis, f.ndim)
    spacings = [asoperand(spacing) for spacing in varargs or (1.0,)]
    if len(spacings) == 1 and not np.ndim(spacings[0]):
        spacings *= len(axes)
    if len(spacings) != len(axes):
        raise TypeError("gradient takes one spacing, or one for each axis")
    if edge_order not in (1, 2):
        raise ValueError("edge_order must be 1 or 2")
    pairs = zip(axes, spacings, strict=True)
    slopes = tuple(moveaxis(_slope(moveaxis(f, i, 0), spacing, edge_order), 0, i) for i, spacing in pairs)
    return slopes[0] if len(slopes) == 1 else slopes


@implements(np.trapezoid)
def trapezoid(y: ArrayLike, x: ArrayLike | None = None, dx: ArrayLike = 1.0, axis: int = -1) -> Value:
    y = asvalue(y)
    own_axis = normalize_axis_index(axis, y.ndim)
    if x is None:
        widths = asoperand(dx)
    elif asvalue(x).ndim == 1:
        widths = diff(x).reshape((-1,) + (1,) * (y.ndim - 1 - own_axis))
    else:
        widths = diff(x, axis=axis)
    return (widths * np.add(*_neighbours(y, own_axis)) / 2.0).sum(axis)


@implements(np.unwrap)
def unwrap_phase(p: Value, discont: ArrayLike | None = None, axis: int = -1, *, period: Scalar = 2 * np.pi) -> Value:
    if p.dtype.kind in "iub" and np.unwrap(np.array([1, 0], np.uint8))[1] == 0:  # the newest NumPy converts first
        p = p.astype(np.result_type(p, period))
    steps = diff(p, axis=axis)
    whole = np.result_type(steps, period).kind in "iu"
    half = period // 2 if whole else period / 2
    wrapped = (steps + half) % period - half
    wrapped = np.where((wrapped == -half) & (steps > 0) & (2 * half == period), half, wrapped)
    jumps = np.where(np.abs(steps) < (period / 2 if discont is None else discont), 0, wrapped - steps)
    widths = [(int(i == axis % p.ndim), 0) for i in range(p.ndim)]
    return p + np.pad(np.cumsum(jumps, axis, jumps.dtype), widths)


def _vectors(a: ArrayLike, v: ArrayLike) -> list[Value]:
    pair = promoted(with_rank(asvalue(a), 1), with_rank(asvalue(v), 1))
    if any(x.ndim > 1 or not x.size for x in pair):
        raise ValueError(f"expected two vectors that are not empty, found the shapes {[x.shape for x in pair]}")
    return pair


@implements(np.convolve)
def convolve(a: ArrayLike, v: ArrayLike, mode: str = "full") -> Value:
    a, v = _vectors(a, v)
    short, long = sorted([len(a), len(v)])
    parts = {"full": (0, long + short - 1), "same": ((short - 1) // 2, long), "valid": (short - 1, long - short + 1)}
    mode = {0: "valid", 1: "same", 2: "full"}.get(mode, mode)  # type: ignore[call-overload]
    if mode not in parts:
        raise ValueError(f"mode must be one of 'valid', 'same', or 'full' (got {mode!r})")
    return convolution(a, v, start=parts[mode][0], length=parts[mode][1])


@implements(np.correlate)
def correlate(a: ArrayLike, v: ArrayLike, mode: str = "valid") -> Value:
    a, v = _vectors(a, v)
    return convolve(a, v[::-1].conj(), mode) if len(a) >= len(v) else convolve(a[::-1], v.conj(), mode)[::-1]


@implements(np.polyval)
def polyval(p: ArrayLike, x: ArrayLike) -> Value:
    x = asvalue(x)
    y = np.zeros_like(x)
    for coefficient in asvalue(p):
        y = y * x + coefficient
    return y


@implements(np.vander)
def vander(x: Value, N: int | None = None, increasing: bool = False) -> Value:
    if x.ndim != 1:
        raise ValueError("x must be a one-dimensional array or sequence.")
    x, count = promoted(x, np.int64(0))[0], len(x) if N is None else operator.index(N)
    powers = np.cumprod(np.where(np.arange(count) == 0, 1, x[:, None]), 1)
    return powers if increasing else powers[:, ::-1]


def _aligned(a1: ArrayLike, a2: ArrayLike) -> tuple[Value, Value]:
    pair = _vectors(a1, a2)
    first, second = (np.pad(p, (max(map(len, pair)) - len(p), 0)) for p in pair)
    return first, second


implements(np.polyadd)(lambda a1, a2: np.add(*_aligned(a1, a2)))
implements(np.polysub)(lambda a1, a2: np.subtract(*_aligned(a1, a2)))


def _trimmed(p: Value, tolerance: float = 0) -> Value:
    """A polynomial without its leading zeros, keeping at least one coefficient."""
    return p[leading_zeros(p[:-1], tolerance) :] if len(p) else np.zeros(1, p.dtype)


@implements(np.polymul)
def polymul(a1: ArrayLike, a2: ArrayLike) -> Value:
    first, second = (_trimmed(with_rank(asvalue(p), 1)) for p in (a1, a2))
    return convolve(first, second)


@implements(np.polydiv)
def polydiv(u: ArrayLike, v: ArrayLike) -> tuple[Value, Value]:
    rest, divisor = (p + 0.0 for p in _vectors(u, v))
    quotient = []
    while len(rest) >= len(divisor):
        quotient.append(rest[0] / divisor[0])
        rest = (rest - quotient[-1] * np.pad(divisor, (0, len(rest) - len(divisor))))[1:]
    return np.stack(quotient) if quotient else np.zeros(1, rest.dtype), _trimmed(rest, 1e-8)  # np.allclose's atol


@implements_or_keeps(np.polyder, lambda p, m: m == 0)
def polyder(p: Value, m: int = 1) -> Value:
    if m < 0:
        raise ValueError("Order of derivative must be positive (see polyint)")
    for _ in range(m):
        p = p[:-1] * np.arange(len(p) - 1, 0, -1)
    return p


@implements_or_keeps(np.polyint, lambda p, m, k: m == 0)
def polyint(p: Value, m: int = 1, k: ArrayLike = 0) -> Value:
    if m < 0:
        raise ValueError("Order of integral must be positive (see polyder)")
    constants = asvalue(0 if k is None else k).ravel()
    if 1 != len(constants) < m:
        raise ValueError("k must be a scalar or a rank-1 array of length 1 or >m.")
    for i in range(m):
        p = np.append(p / np.arange(len(p), 0, -1), constants[i % len(constants)])
    return p


@implements(np.polyfit)
def polyfit(
    x: ArrayLike,
    y: ArrayLike,
    deg: int,
    rcond: float | None = None,
    full: bool = False,
    w: ArrayLike | None = None,
    cov: bool | str = False,
) -> Value | tuple[Value | float, ...]:
    x, y = asvalue(x) + 0.0, asvalue(y) + 0.0
    if deg < 0 or x.ndim != 1 or y.ndim not in (1, 2) or not 0 < len(x) == len(y):
        raise ValueError(f"polyfit cannot fit the degree {deg} to x of shape {x.shape} and y of shape {y.shape}")
    design = vander(x, deg + 1)
    if w is not None:
        design, y = design * asvalue(w)[:, None], (y.T * asvalue(w)).T
    scales = np.sqrt(np.sum(np.abs(design) ** 2, axis=0))
    scales = scales if full else stop_gradient(scales)  # only the singular values depend on them
    design, cutoff = design / scales, len(x) * np.finfo(x.dtype).eps if rcond is None else rcond
    fit, residuals, rank, singular_values = np.linalg.lstsq(design, y, cutoff)
    fit = (fit.T / scales).T
    if full or not cov:
        return (fit, residuals, rank, singular_values, cutoff) if full else fit
    if cov != "unscaled" and len(x) <= deg + 1:
        raise ValueError("the number of data points must exceed order to scale the covariance matrix")
    spread = np.linalg.inv(design.T @ design) / np.outer(scales, scales)
    spread = spread if y.ndim == 1 else spread[..., None]
    return fit, spread if cov == "unscaled" else spread * residuals / (len(x) - deg - 1)
