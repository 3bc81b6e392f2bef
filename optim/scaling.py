"""Transformations that keep moving averages of the gradient g. In the equations, t counts updates from 1."""

from collections.abc import Callable

import numpy as np

from flatgrad.ad.core.types import Array, DTypeLike, Tree
from flatgrad.ad.transforms.derivatives import weak
from flatgrad.optim.base import MomentInit, Piece, Setting, from_piece, piece
from flatgrad.optim.walks import abs_squared, advance, filled


def _average(old: Array, new: Array, decay: float) -> Array:
    return decay * old + (1 - decay) * new


def _debias(decay: float, t: float) -> float:
    """The bias correction of a moving average that starts at zero."""
    return 1 / (1 - decay**t)


def _first_moment(b1: float, t: float, nesterov: bool) -> Callable[[Array, Array], Array]:
    """m̂ as a function of the gradient and m. With Nesterov momentum it looks one step ahead."""
    if not nesterov:
        factor = _debias(b1, t)
        return lambda g, m: factor * m
    ahead, now = b1 * _debias(b1, t + 1), (1 - b1) * _debias(b1, t)
    return lambda g, m: ahead * m + now * g


def _two_moments(mu_dtype: DTypeLike | None = None) -> dict[str, MomentInit]:
    return {"mu": filled(dtype=mu_dtype), "nu": filled(real=True)}


@from_piece
def trace(decay: Setting, nesterov: bool = False, accumulator_dtype: DTypeLike | None = None) -> Piece:
    """Add momentum: ``v = g + decay * v``, and the update is v.

    Args:
        decay: The decay of v. `adjust` and `hyperparameters` call it ``momentum``.
        nesterov: Whether the update is ``g + decay * v`` instead of v.
        accumulator_dtype: The dtype of the accumulator. By default it is that of the parameters, and at least float32.

    Returns:
        A `GradientTransformation`.

    Examples:
        >>> opt = fg.optim.trace(0.9, nesterov=True)
        >>> opt.update(np.array([0.5, -2.0]), opt.init(np.zeros(2)))[0].round(3)
        array([ 0.95, -3.8 ])
    """

    def apply(t: float, updates: Tree, params: Tree, velocity: Tree, momentum: float) -> list[Tree]:
        def rule(g: Array, v: Array) -> tuple[Array, ...]:
            v = g + momentum * v
            return (g + momentum * v if nesterov else v.copy()), v

        return advance(rule, updates, velocity)

    return piece(apply, {"trace": filled(dtype=accumulator_dtype)}, momentum=decay)


@from_piece
def ema(decay: Setting, debias: bool = True, accumulator_dtype: DTypeLike | None = None) -> Piece:
    """Take an exponential moving average: ``a = decay * a + (1 - decay) * x``.

    In a chain it smooths the updates. Given the parameters in place of a gradient, it averages those.

    Args:
        decay: The weight of the old average, in [0, 1).
        debias: Whether to divide the result by 1 - decay^t, which corrects for the start at zero.
        accumulator_dtype: The dtype of the accumulator. By default it is that of the parameters, and at least float32.

    Returns:
        A `GradientTransformation`.

    Examples:
        >>> average = fg.optim.ema(0.5)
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
    """Rescale the updates as `adam` does: ``m̂ / (sqrt(v̂ + eps_root) + eps)``.

    m̂ and v̂ are the bias-corrected moving averages of g and ``abs(g)**2``.

    Args:
        b1: The decay of m, the moving average of the gradient.
        b2: The decay of v, the moving average of the squared gradient.
        eps: Added to the denominator, outside the square root.
        eps_root: Added inside the square root. A positive value keeps the derivative of the update finite.
        mu_dtype: The dtype in which m is stored. By default it is that of the parameters, and at least float32.
        nesterov: Whether to use Nesterov momentum.

    Returns:
        A `GradientTransformation`.

    Examples:
        >>> opt = fg.optim.scale_by_adam()
        >>> opt.update(np.array([0.5, -2.0]), opt.init(np.zeros(2)))[0].round(3)
        array([ 1., -1.])
    """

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
    """Rescale the updates as `amsgrad` does: `scale_by_adam` with the running maximum of v̂.

    Args:
        b1: The decay of m, the moving average of the gradient.
        b2: The decay of v, the moving average of the squared gradient.
        eps: Added to the denominator, outside the square root.
        eps_root: Added inside the square root. A positive value keeps the derivative of the update finite.
        mu_dtype: The dtype in which m is stored. By default it is that of the parameters, and at least float32.
        bias_correction_mu: Whether to divide m by 1 - b1^t.
        bias_correction_nu: Whether to divide v by 1 - b2^t.

    Returns:
        A `GradientTransformation`.

    Examples:
        >>> opt = fg.optim.scale_by_amsgrad()
        >>> opt.update(np.array([0.5, -2.0]), opt.init(np.zeros(2)))[0].round(3)
        array([ 1., -1.])
    """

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
    """Rescale the updates as `adamax` does: ``m̂ / v``, where ``v = max(abs(g) + eps, b2 * v)``.

    Args:
        b1: The decay of m, the moving average of the gradient.
        b2: The decay of v, the running maximum of the gradient's magnitude.
        eps: Added to keep the denominator away from zero.

    Returns:
        A `GradientTransformation`.

    Examples:
        >>> opt = fg.optim.scale_by_adamax()
        >>> opt.update(np.array([0.5, -2.0]), opt.init(np.zeros(2)))[0].round(3)
        array([ 1., -1.])
    """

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
    """Rescale the updates as `adabelief` does: ``m̂ / (sqrt(v̂) + eps)``, where v averages ``abs(g - m)**2``.

    Args:
        b1: The decay of m, the moving average of the gradient.
        b2: The decay of v.
        eps: Added to the denominator, outside the square root.
        eps_root: Added to v at each update.
        nesterov: Whether to use Nesterov momentum.

    Returns:
        A `GradientTransformation`.

    Examples:
        >>> opt = fg.optim.scale_by_belief()
        >>> opt.update(np.array([0.5, -2.0]), opt.init(np.zeros(2)))[0].round(3)
        array([ 1.111, -1.111])
    """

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
    """Rescale the updates as `radam` does.

    The result is m̂ until v averages ``threshold`` samples, and then that of `scale_by_adam` times a factor that
    rectifies its variance.

    Args:
        b1: The decay of m, the moving average of the gradient.
        b2: The decay of v, the moving average of the squared gradient.
        eps: Added to the denominator, outside the square root.
        eps_root: Added inside the square root. A positive value keeps the derivative of the update finite.
        threshold: The smallest effective number of samples in v for which the adaptive step is used.
        nesterov: Whether to use Nesterov momentum.

    Returns:
        A `GradientTransformation`.

    Examples:
        >>> opt = fg.optim.scale_by_radam()
        >>> opt.update(np.array([0.5, -2.0]), opt.init(np.zeros(2)))[0].round(3)
        array([ 0.5, -2. ])
    """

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
    """Replace the updates as `lion` does: ``sign(b1 * m + (1 - b1) * g)``.

    Afterwards, ``m = b2 * m + (1 - b2) * g``.

    Args:
        b1: The weight of m inside the sign.
        b2: The decay of m, the moving average of the gradient.
        mu_dtype: The dtype in which m is stored. By default it is that of the parameters, and at least float32.

    Returns:
        A `GradientTransformation`.

    Examples:
        >>> opt = fg.optim.scale_by_lion()
        >>> opt.update(np.array([0.5, -2.0]), opt.init(np.zeros(2)))[0].round(3)
        array([ 1., -1.])
    """

    def apply(t: float, updates: Tree, params: Tree, mu: Tree, b1: float, b2: float) -> list[Tree]:
        return advance(lambda g, m: (np.sign(_average(m, g, b1)), _average(m, g, b2)), updates, mu)

    return piece(apply, {"mu": filled(dtype=mu_dtype)}, b1=b1, b2=b2)


@from_piece
def scale_by_rss(initial_accumulator_value: float = 0.1, eps: Setting = 1e-7) -> Piece:
    """Divide the updates by the root of their summed squares, as `adagrad` does.

    The result is ``g / sqrt(s + eps)``, where s is the running sum of ``abs(g)**2``. It is zero where s is zero.

    Args:
        initial_accumulator_value: The initial value of s.
        eps: Added to keep the denominator away from zero.

    Returns:
        A `GradientTransformation`.

    Examples:
        >>> opt = fg.optim.scale_by_rss()
        >>> opt.update(np.array([0.5, -2.0]), opt.init(np.zeros(2)))[0].round(3)
        array([ 0.845, -0.988])
    """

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
    """Divide the updates by their root mean square: ``g / sqrt(v + eps)``, where v averages ``abs(g)**2``.

    Args:
        decay: The decay of the moving averages.
        eps: Added to keep the denominator away from zero.
        initial_scale: The initial value of v.
        eps_in_sqrt: Whether ``eps`` goes inside the square root. PyTorch's RMSProp corresponds to False.
        bias_correction: Whether to divide the moving averages by 1 - decay^t.

    Returns:
        A `GradientTransformation`.

    Examples:
        >>> opt = fg.optim.scale_by_rms()
        >>> opt.update(np.array([0.5, -2.0]), opt.init(np.zeros(2)))[0].round(3)
        array([ 3.162, -3.162])
    """
    return _scale_by_spread(decay, eps, initial_scale, eps_in_sqrt, bias_correction, centered=False)


@from_piece
def scale_by_stddev(
    decay: Setting = 0.9,
    eps: Setting = 1e-8,
    initial_scale: float = 0.0,
    eps_in_sqrt: bool = True,
    bias_correction: bool = False,
) -> Piece:
    """Divide the updates by their standard deviation, as centred `rmsprop` does.

    The result is ``g / sqrt(v - abs(m)**2 + eps)``, where m and v are moving averages of g and ``abs(g)**2``.

    Args:
        decay: The decay of the moving averages.
        eps: Added to keep the denominator away from zero.
        initial_scale: The initial value of v.
        eps_in_sqrt: Whether ``eps`` goes inside the square root. PyTorch's RMSProp corresponds to False.
        bias_correction: Whether to divide the moving averages by 1 - decay^t.

    Returns:
        A `GradientTransformation`.

    Examples:
        >>> opt = fg.optim.scale_by_stddev()
        >>> opt.update(np.array([0.5, -2.0]), opt.init(np.zeros(2)))[0].round(3)
        array([ 3.333, -3.333])
    """
    return _scale_by_spread(decay, eps, initial_scale, eps_in_sqrt, bias_correction, centered=True)
