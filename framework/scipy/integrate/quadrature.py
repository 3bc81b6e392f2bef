"""Adaptive quadrature: ``quad``, ``quad_vec`` and ``dblquad``."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import scipy.integrate
import scipy.special

from flatgrad.ad.core.errors import user_line
from flatgrad.ad.core.graph import Closure, stage
from flatgrad.ad.core.types import Array, ArrayLike, Scalar, Value
from flatgrad.ad.numpy.boundary import by_value, to_public, to_value
from flatgrad.ad.primitives.control.batching import batch_flat
from flatgrad.ad.primitives.elementwise import converted, make_complex, scale
from flatgrad.ad.python import as_written
from flatgrad.scipy.dispatch import overrides
from flatgrad.scipy.operands import doubles
from flatgrad.solving.quadrature import POINT, Accuracy, integral
from flatgrad.solving.vectors import joined, parted

_INTERVALS = 6  # subintervals for each one that SciPy may use, since SciPy also extrapolates
_MOST_INTERVALS = 600  # memory for all of them is allocated in advance


def _position(t: Value, first: Value, last: Value) -> tuple[Value, Value]:
    """The change of variable from ``t`` in (0, 1) to x between the limits, as ``(x, dx/dt)``.

    It makes the limits parameters of the integrand. Points cluster at both ends, which removes a singularity like 1 /
    sqrt(x).
    """
    u, v, rate = t * t * (3 - 2 * t), (1 - t) ** 2 * (1 + 2 * t), 6 * t * (1 - t)
    from_far, to_far = np.isinf(first), np.isinf(last)
    start = np.where(from_far, np.where(to_far, 0, last), first)
    stop = np.where(to_far, start, last)
    before, after = (np.where(end < 0, -1.0, 1.0) for end in (first, last))
    x = np.where(t < 0.5, start + (stop - start) * u, stop - (stop - start) * v)
    x = x + np.where(to_far, after * u / v, 0) + np.where(from_far, before * v / u, 0)
    return x, rate * (stop - start + np.where(to_far, after / v**2, 0) - np.where(from_far, before / u**2, 0))


def _integrated(f: Closure, a: Scalar, b: Scalar, points: ArrayLike | None, accuracy: Accuracy) -> list[Value]:
    """The integral of a function that gives a vector, and its error."""
    first, last = (converted(to_value(end), POINT.dtype).reshape(()) for end in (a, b))
    if points is not None:
        inner = np.sort(converted(to_value(points), POINT.dtype).reshape(-1))
        rising = first <= last
        low, high = np.where(rising, first, last)[()], np.where(rising, last, first)[()]
        inner = np.where(inner < low, low, np.where(inner > high, high, inner))
        edges = np.concatenate([first[None], np.where(rising, inner, inner[::-1]), last[None]])

    def integrand(t: Value) -> list[Value]:
        def piece(start: Value, stop: Value) -> list[Value]:
            x, rate = _position(t, start, stop)
            return [scale(f(x)[0], np.where((start == stop) & np.isinf(start), 0, rate))]

        if points is None:
            return piece(first, last)
        return [np.sum(batch_flat(piece, [edges[:-1], edges[1:]], [True, True])[0][0], 0)]

    with np.errstate(invalid="ignore"):
        return integral.bind(stage(integrand, [POINT]), POINT.dtype.type(0), accuracy)


@overrides(scipy.integrate.quad)
def quad(
    func: Callable[..., ArrayLike],
    a: Scalar,
    b: Scalar,
    args: object = (),
    epsabs: float = 1.49e-8,
    epsrel: float = 1.49e-8,
    limit: int = 50,
    points: ArrayLike | None = None,
    complex_func: bool = False,
) -> tuple[Scalar, Scalar]:
    extra, line = args if isinstance(args, tuple) else (args,), user_line()

    def recorded(x: Value) -> list[Value]:
        y = to_value(as_written(func)(to_public(x, weak=True), *map(by_value, extra)))
        if y.size != 1 or (y.dtype.kind == "c" and not complex_func):
            raise TypeError(f"{line}: the integrand must give one real number, not {y.dtype} of shape {y.shape}")
        return [joined([converted(y, np.dtype(complex)) if complex_func else y], POINT.dtype)]

    f = stage(recorded, [POINT], "quad")
    accuracy = Accuracy(max(float(epsrel), 0.0), float(epsabs), _INTERVALS * max(int(limit), 1), line)
    total, error = _integrated(f, a, b, points, accuracy)
    value, bound = (make_complex(*x) if complex_func else x[0] for x in (total, error))
    return to_public(value, weak=True), to_public(bound, weak=True)


@overrides(scipy.integrate.quad_vec, ignores="norm cache_size workers quadrature")
def quad_vec(
    f: Callable[..., ArrayLike],
    a: Scalar,
    b: Scalar,
    epsabs: float = 1e-200,
    epsrel: float = 1e-8,
    limit: int = 10000,
    points: ArrayLike | None = None,
    args: object = (),
) -> tuple[Array, Scalar]:
    extra, samples = args if isinstance(args, tuple) else (args,), []

    def recorded(x: Value) -> list[Value]:
        samples.append(doubles(as_written(f)(to_public(x, weak=True), *map(by_value, extra))))
        return [joined(samples[-1:], POINT.dtype)]

    accuracy = Accuracy(float(epsrel), float(epsabs), min(max(int(limit), 2), _MOST_INTERVALS), user_line())
    total, error = _integrated(stage(recorded, [POINT], "quad_vec"), a, b, points, accuracy)
    return to_public(parted(total, samples[-1:])[0][()]), to_public(np.sqrt(np.sum(error**2)), weak=True)


def _nested(
    func: Callable[..., ArrayLike], limits: Sequence[Any], args: Sequence[object], **options: Any
) -> tuple[Scalar, Scalar]:
    """The outermost variable comes first in ``limits``, and last among the arguments of ``func``."""

    def within(*outer: Scalar) -> tuple[Scalar, Scalar]:
        low, high = [as_written(end)(*outer) if callable(end) else end for end in limits[len(outer)]]
        if len(outer) + 1 == len(limits):
            return quad(func, low, high, (*outer[::-1], *args), **options)
        return quad(lambda x: within(*outer, x)[0], low, high, **options)

    return within()


@overrides(scipy.integrate.dblquad)
def dblquad(
    func: Callable[..., ArrayLike],
    a: Scalar,
    b: Scalar,
    gfun: object,
    hfun: object,
    args: Sequence[object] = (),
    **options: float,
) -> tuple[Scalar, Scalar]:
    return _nested(func, [(a, b), (gfun, hfun)], args, **options)
