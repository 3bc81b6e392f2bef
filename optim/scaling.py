"""The pieces that keep running averages of the gradient. In the equations, t counts updates from 1."""

from collections.abc import Callable

import numpy as np

from flatgrad.ad.core.types import Array, DTypeLike, Tree
from flatgrad.ad.transforms.derivatives import weak
from flatgrad.optim.base import MomentInit, Piece, Setting, from_piece, piece
from flatgrad.optim.walks import abs_squared, advance, filled


def _average(old: Array, new: Array, decay: float) -> Array:
    return decay * old + (1 - decay) * new


def _debias(decay: float, t: float) -> float:
    """The factor that makes up for an average's start at zero."""
    return 1 / (1 - decay**t)


def _first_moment(b1: float, t: float, nesterov: bool) -> Callable[[Array, Array], Array]:
    """m̂ as a function of the gradient and m. Nesterov's looks one step ahead."""
    if not nesterov:
        factor = _debias(b1, t)
        return lambda g, m: factor * m
    ahead, now = b1 * _debias(b1, t + 1), (1 - b1) * _debias(b1, t)
    return lambda g, m: ahead * m + now * g


def _two_moments(mu_dtype: DTypeLike | None = None) -> dict[str, MomentInit]:
    return {"mu": filled(dtype=mu_dtype), "nu": filled(real=True)}


@from_piece
def trace(decay: Setting, nesterov: bool = False, accumulator_dtype: DTypeLike | None = None) -> Piece:
    """Momentum: v = g + decay v. The update is v, or g + decay v. ``adjust`` knows ``decay`` as ``momentum``."""

    def apply(t: float, updates: Tree, params: Tree, velocity: Tree, momentum: float) -> list[Tree]:
        def rule(g: Array, v: Array) -> tuple[Array, ...]:
            v = g + momentum * v
            return (g + momentum * v if nesterov else v.copy()), v

        return advance(rule, updates, velocity)

    return piece(apply, {"trace": filled(dtype=accumulator_dtype)}, momentum=decay)


@from_piece
def ema(decay: Setting, debias: bool = True, accumulator_dtype: DTypeLike | None = None) -> Piece:
    """The moving average a = decay a + (1 - decay) x, divided by 1 - decay^t with ``debias``.

    In a chain it smooths the updates. Given the parameters in place of a gradient, it averages those.

    >>> average = ema(0.5)
    >>> _, state = average.update(1.0, average.init(0.0))
    >>> float(average.update(4.0, state)[0])
    3.0
    """

    def apply(t: float, updates: Tree, params: Tree, average: Tree, decay: float) -> list[Tree]:
        factor = _debias(decay, t) if debias else 1

        def rule(g: Array, a: Array) -> tuple[Array, ...]:
            a = _average(a, g, decay)
            return factor * a, a

        return advance(rule, updates, average)

    return piece(apply, {"ema": filled(dtype=accumulator_dtype)}, decay=decay)


@from_piece
def scale_by_adam(
    b1: Setting = 0.9,
    b2: Setting = 0.999,
    eps: Setting = 1e-8,
    eps_root: Setting = 0.0,
    mu_dtype: DTypeLike | None = None,
    *,
    nesterov: bool = False,
) -> Piece:
    """m̂ / (sqrt(v̂ + eps_root) + eps), where m̂ and v̂ are the debiased averages of g and |g|²."""

    def apply(
        t: float, updates: Tree, params: Tree, mu: Tree, nu: Tree, b1: float, b2: float, eps: float, eps_root: float
    ) -> list[Tree]:
        first, second = _first_moment(b1, t, nesterov), _debias(b2, t)

        def rule(g: Array, m: Array, v: Array) -> tuple[Array, ...]:
            m, v = _average(m, g, b1), _average(v, abs_squared(g), b2)
            return first(g, m) / (np.sqrt(second * v + eps_root) + eps), m, v

        return advance(rule, updates, mu, nu)

    return piece(apply, _two_moments(mu_dtype), b1=b1, b2=b2, eps=eps, eps_root=eps_root)


@from_piece
def scale_by_amsgrad(
    b1: Setting = 0.9,
    b2: Setting = 0.999,
    eps: Setting = 1e-8,
    eps_root: Setting = 0.0,
    mu_dtype: DTypeLike | None = None,
    bias_correction_mu: bool = True,
    bias_correction_nu: bool = True,
) -> Piece:
    """As ``scale_by_adam``, with the largest v̂ so far in place of v̂."""

    def apply(
        t: float, updates: Tree, params: Tree, *moments: Tree, b1: float, b2: float, eps: float, eps_root: float
    ) -> list[Tree]:
        first, second = _debias(b1, t) if bias_correction_mu else 1, _debias(b2, t) if bias_correction_nu else 1

        def rule(g: Array, m: Array, v: Array, peak: Array) -> tuple[Array, ...]:
            m, v = _average(m, g, b1), _average(v, abs_squared(g), b2)
            peak = np.maximum(peak, second * v)
            return first * m / (np.sqrt(peak + eps_root) + eps), m, v, peak

        return advance(rule, updates, *moments)

    return piece(
        apply, _two_moments(mu_dtype) | {"nu_max": filled(real=True)}, b1=b1, b2=b2, eps=eps, eps_root=eps_root
    )


@from_piece
def scale_by_adamax(b1: Setting = 0.9, b2: Setting = 0.999, eps: Setting = 1e-8) -> Piece:
    """m̂ / v, where v = max(|g| + eps, b2 v)."""

    def apply(
        t: float, updates: Tree, params: Tree, mu: Tree, nu: Tree, b1: float, b2: float, eps: float
    ) -> list[Tree]:
        first = _debias(b1, t)

        def rule(g: Array, m: Array, v: Array) -> tuple[Array, ...]:
            m, v = _average(m, g, b1), np.maximum(abs(g) + eps, b2 * v)
            return first * m / v, m, v

        return advance(rule, updates, mu, nu)

    return piece(apply, _two_moments(), b1=b1, b2=b2, eps=eps)


@from_piece
def scale_by_belief(
    b1: Setting = 0.9, b2: Setting = 0.999, eps: Setting = 1e-16, eps_root: Setting = 1e-16, *, nesterov: bool = False
) -> Piece:
    """m̂ / (sqrt(v̂) + eps), where v averages |g - m|² and gains eps_root at each update."""

    def apply(
        t: float, updates: Tree, params: Tree, mu: Tree, nu: Tree, b1: float, b2: float, eps: float, eps_root: float
    ) -> list[Tree]:
        first, second = _first_moment(b1, t, nesterov), _debias(b2, t)

        def rule(g: Array, m: Array, v: Array) -> tuple[Array, ...]:
            m = _average(m, g, b1)
            v = _average(v, abs_squared(g - m), b2) + eps_root
            return first(g, m) / (np.sqrt(second * v) + eps), m, v

        return advance(rule, updates, mu, nu)

    return piece(apply, _two_moments(), b1=b1, b2=b2, eps=eps, eps_root=eps_root)


@from_piece
def scale_by_radam(
    b1: Setting = 0.9,
    b2: Setting = 0.999,
    eps: Setting = 1e-8,
    eps_root: Setting = 0.0,
    threshold: float = 5.0,
    *,
    nesterov: bool = False,
) -> Piece:
    """Adam's update times a factor that rectifies its variance; plain m̂ until v̂ averages ``threshold`` samples."""

    def apply(
        t: float, updates: Tree, params: Tree, mu: Tree, nu: Tree, b1: float, b2: float, eps: float, eps_root: float
    ) -> list[Tree]:
        first, second = _first_moment(b1, t, nesterov), _debias(b2, t)
        limit = 2 / (1 - b2) - 1
        samples = limit - 2 * t * b2**t * second
        ready = samples >= threshold
        above, below = (samples - 4) * (samples - 2) * limit, (limit - 4) * (limit - 2) * samples
        rectifier = weak(np.sqrt(np.where(ready, above, 1.0) / np.where(ready, below, 1.0)))

        def rule(g: Array, m: Array, v: Array) -> tuple[Array, ...]:
            m, v = _average(m, g, b1), _average(v, abs_squared(g), b2)
            return first(g, m) * np.where(ready, rectifier / (np.sqrt(second * v + eps_root) + eps), 1), m, v

        return advance(rule, updates, mu, nu)

    return piece(apply, _two_moments(), b1=b1, b2=b2, eps=eps, eps_root=eps_root)


@from_piece
def scale_by_lion(b1: Setting = 0.9, b2: Setting = 0.99, mu_dtype: DTypeLike | None = None) -> Piece:
    """sign(b1 m + (1 - b1) g), after which m = b2 m + (1 - b2) g."""

    def apply(t: float, updates: Tree, params: Tree, mu: Tree, b1: float, b2: float) -> list[Tree]:
        return advance(lambda g, m: (np.sign(_average(m, g, b1)), _average(m, g, b2)), updates, mu)

    return piece(apply, {"mu": filled(dtype=mu_dtype)}, b1=b1, b2=b2)


@from_piece
def scale_by_rss(initial_accumulator_value: float = 0.1, eps: Setting = 1e-7) -> Piece:
    """g / sqrt(s + eps), where s sums |g|²; zero where s is."""

    def apply(t: float, updates: Tree, params: Tree, sums: Tree, eps: float) -> list[Tree]:
        def rule(g: Array, s: Array) -> tuple[Array, ...]:
            s = s + abs_squared(g)
            return g / np.sqrt(np.where(s == 0, 1, s + eps)), s

        return advance(rule, updates, sums)

    return piece(apply, {"sum_of_squares": filled(initial_accumulator_value, real=True)}, eps=eps)


def _scale_by_spread(
    decay: Setting, eps: Setting, initial_scale: float, eps_in_sqrt: bool, bias_correction: bool, centered: bool
) -> Piece:
    def apply(t: float, updates: Tree, params: Tree, *moments: Tree, decay: float, eps: float) -> list[Tree]:
        factor = _debias(decay, t) if bias_correction else 1

        def rule(g: Array, v: Array, *mean: Array) -> tuple[Array, ...]:
            v, mean = _average(v, abs_squared(g), decay), tuple(_average(m, g, decay) for m in mean)
            # Rounding can take the difference below zero when the gradient is constant.
            spread = np.maximum(factor * v - abs_squared(factor * mean[0]), 0) if centered else factor * v
            return g / (np.sqrt(spread + eps) if eps_in_sqrt else np.sqrt(spread) + eps), v, *mean

        return advance(rule, updates, *moments)

    moments = {"nu": filled(initial_scale, real=True)} | ({"mu": filled()} if centered else {})
    return piece(apply, moments, decay=decay, eps=eps)


@from_piece
def scale_by_rms(
    decay: Setting = 0.9,
    eps: Setting = 1e-8,
    initial_scale: float = 0.0,
    eps_in_sqrt: bool = True,
    bias_correction: bool = False,
) -> Piece:
    """g / sqrt(v + eps), where v averages |g|²."""
    return _scale_by_spread(decay, eps, initial_scale, eps_in_sqrt, bias_correction, centered=False)


@from_piece
def scale_by_stddev(
    decay: Setting = 0.9,
    eps: Setting = 1e-8,
    initial_scale: float = 0.0,
    eps_in_sqrt: bool = True,
    bias_correction: bool = False,
) -> Piece:
    """g / sqrt(v - |m|² + eps), where m and v average g and |g|²."""
    return _scale_by_spread(decay, eps, initial_scale, eps_in_sqrt, bias_correction, centered=True)
