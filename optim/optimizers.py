"""The named optimisers, each a chain of pieces, with Optax's arguments and defaults.

A hyperparameter is a number, which ``adjust`` can change, or a schedule. In the equations, g is the gradient, p the
parameter, and t the number of the update, from 1.
"""

from flatgrad.ad.core.types import DTypeLike
from flatgrad.optim import scaling
from flatgrad.optim.base import GradientTransformation, Setting, chain
from flatgrad.optim.groups import MaskSpec
from flatgrad.optim.stateless import add_decayed_weights, identity, scale_by_learning_rate, scale_by_trust_ratio


def _momentum(momentum: Setting | None, nesterov: bool, dtype: DTypeLike | None = None) -> GradientTransformation:
    if momentum is None and (nesterov or dtype is not None):
        raise ValueError("nesterov and accumulator_dtype need a momentum")
    return identity() if momentum is None else scaling.trace(momentum, nesterov, dtype)


def sgd(
    learning_rate: Setting,
    momentum: Setting | None = None,
    nesterov: bool = False,
    accumulator_dtype: DTypeLike | None = None,
) -> GradientTransformation:
    """Stochastic gradient descent, with optional momentum.

    The update is ``p -= learning_rate * g``. With momentum, the velocity ``v = g + momentum * v`` replaces g.

    Args:
        learning_rate: The step size: a number or a schedule.
        momentum: The decay of the velocity, or None for no momentum.
        nesterov: Whether to step along ``g + momentum * v`` instead of v. It needs ``momentum``.
        accumulator_dtype: The dtype of the velocity. It needs ``momentum``.

    Returns:
        A `GradientTransformation`.

    Examples:
        >>> opt, params = fg.optim.sgd(0.1), np.array([1.0, 2.0])
        >>> updates, opt_state = opt.update(np.array([0.5, -2.0]), opt.init(params), params)
        >>> fg.optim.apply_updates(params, updates).round(3)
        array([0.95, 2.2 ])
    """
    return chain(_momentum(momentum, nesterov, accumulator_dtype), scale_by_learning_rate(learning_rate))


def adam(
    learning_rate: Setting,
    b1: Setting = 0.9,
    b2: Setting = 0.999,
    eps: Setting = 1e-8,
    eps_root: Setting = 0.0,
    mu_dtype: DTypeLike | None = None,
    *,
    nesterov: bool = False,
) -> GradientTransformation:
    """Adam (Kingma and Ba, 2015).

    With the gradient g, update number t computes the moments ``m = b1 * m + (1 - b1) * g`` and
    ``v = b2 * v + (1 - b2) * abs(g)**2``, corrects their bias by ``m̂ = m / (1 - b1**t)`` and ``v̂ = v / (1 - b2**t)``,
    and sets ``p -= learning_rate * m̂ / (sqrt(v̂ + eps_root) + eps)``.

    Args:
        learning_rate: The step size: a number or a schedule.
        b1: The decay of m, the moving average of the gradient.
        b2: The decay of v, the moving average of the squared gradient.
        eps: Added to the denominator, outside the square root.
        eps_root: Added inside the square root. A positive value keeps the derivative of the update finite.
        mu_dtype: The dtype in which m is stored. By default it is that of the parameters, and at least float32.
        nesterov: Whether to use Nesterov momentum, as `nadam` does.

    Returns:
        A `GradientTransformation`.

    Examples:
        >>> opt, params = fg.optim.adam(0.1), np.array([1.0, 2.0])
        >>> updates, opt_state = opt.update(np.array([0.5, -2.0]), opt.init(params), params)
        >>> fg.optim.apply_updates(params, updates).round(3)
        array([0.9, 2.1])
    """
    return chain(
        scaling.scale_by_adam(b1, b2, eps, eps_root, mu_dtype, nesterov=nesterov), scale_by_learning_rate(learning_rate)
    )


def adamw(
    learning_rate: Setting,
    b1: Setting = 0.9,
    b2: Setting = 0.999,
    eps: Setting = 1e-8,
    eps_root: Setting = 0.0,
    mu_dtype: DTypeLike | None = None,
    weight_decay: Setting = 1e-4,
    mask: MaskSpec = None,
    *,
    nesterov: bool = False,
) -> GradientTransformation:
    """Adam with decoupled weight decay (Loshchilov and Hutter, 2019).

    The update is ``p -= learning_rate * (m̂ / (sqrt(v̂ + eps_root) + eps) + weight_decay * p)``, where m̂ and v̂ are
    the bias-corrected moments of `adam`. ``update`` needs the parameters.

    Args:
        learning_rate: The step size: a number or a schedule.
        b1: The decay of m, the moving average of the gradient.
        b2: The decay of v, the moving average of the squared gradient.
        eps: Added to the denominator, outside the square root.
        eps_root: Added inside the square root. A positive value keeps the derivative of the update finite.
        mu_dtype: The dtype in which m is stored. By default it is that of the parameters, and at least float32.
        weight_decay: The rate of decoupled weight decay. It is multiplied by the learning rate.
        mask: The parameters to decay, by default all: a tree of booleans, a list of names or patterns, or a function of
            the parameters; see `masked`.
        nesterov: Whether to use Nesterov momentum.

    Returns:
        A `GradientTransformation`.

    Examples:
        >>> opt, params = fg.optim.adamw(0.1, weight_decay=0.5), np.array([1.0, 2.0])
        >>> updates, opt_state = opt.update(np.array([0.5, -2.0]), opt.init(params), params)
        >>> fg.optim.apply_updates(params, updates).round(3)
        array([0.85, 2.  ])
    """
    return chain(
        scaling.scale_by_adam(b1, b2, eps, eps_root, mu_dtype, nesterov=nesterov),
        add_decayed_weights(weight_decay, mask),
        scale_by_learning_rate(learning_rate),
    )


def nadam(
    learning_rate: Setting,
    b1: Setting = 0.9,
    b2: Setting = 0.999,
    eps: Setting = 1e-8,
    eps_root: Setting = 0.0,
    mu_dtype: DTypeLike | None = None,
) -> GradientTransformation:
    """Adam with Nesterov momentum (Dozat, 2016).

    It is `adam` with ``m̂ = b1 * m / (1 - b1**(t + 1)) + (1 - b1) * g / (1 - b1**t)``.

    Args:
        learning_rate: The step size: a number or a schedule.
        b1: The decay of m, the moving average of the gradient.
        b2: The decay of v, the moving average of the squared gradient.
        eps: Added to the denominator, outside the square root.
        eps_root: Added inside the square root. A positive value keeps the derivative of the update finite.
        mu_dtype: The dtype in which m is stored. By default it is that of the parameters, and at least float32.

    Returns:
        A `GradientTransformation`.

    Examples:
        >>> opt, params = fg.optim.nadam(0.1), np.array([1.0, 2.0])
        >>> updates, opt_state = opt.update(np.array([0.5, -2.0]), opt.init(params), params)
        >>> fg.optim.apply_updates(params, updates).round(3)
        array([0.853, 2.147])
    """
    return adam(learning_rate, b1, b2, eps, eps_root, mu_dtype, nesterov=True)


def radam(
    learning_rate: Setting,
    b1: Setting = 0.9,
    b2: Setting = 0.999,
    eps: Setting = 1e-8,
    eps_root: Setting = 0.0,
    threshold: float = 5.0,
    *,
    nesterov: bool = False,
) -> GradientTransformation:
    """Rectified Adam (Liu et al., 2020).

    The first updates are ``p -= learning_rate * m̂``. Once v averages enough samples, the step is that of `adam` times
    a factor that corrects its variance and rises to 1.

    Args:
        learning_rate: The step size: a number or a schedule.
        b1: The decay of m, the moving average of the gradient.
        b2: The decay of v, the moving average of the squared gradient.
        eps: Added to the denominator, outside the square root.
        eps_root: Added inside the square root. A positive value keeps the derivative of the update finite.
        threshold: The smallest effective number of samples in v for which the adaptive step is used.
        nesterov: Whether to use Nesterov momentum.

    Returns:
        A `GradientTransformation`.

    Examples:
        >>> opt, params = fg.optim.radam(0.1), np.array([1.0, 2.0])
        >>> updates, opt_state = opt.update(np.array([0.5, -2.0]), opt.init(params), params)
        >>> fg.optim.apply_updates(params, updates).round(3)
        array([0.95, 2.2 ])
    """
    return chain(
        scaling.scale_by_radam(b1, b2, eps, eps_root, threshold, nesterov=nesterov),
        scale_by_learning_rate(learning_rate),
    )


def adamax(
    learning_rate: Setting, b1: Setting = 0.9, b2: Setting = 0.999, eps: Setting = 1e-8
) -> GradientTransformation:
    """AdaMax, the infinity-norm variant of Adam (Kingma and Ba, 2015).

    The update is ``p -= learning_rate * m̂ / v``, with m̂ as in `adam` and ``v = max(abs(g) + eps, b2 * v)``.

    Args:
        learning_rate: The step size: a number or a schedule.
        b1: The decay of m, the moving average of the gradient.
        b2: The decay of v, the running maximum of the gradient's magnitude.
        eps: Added to keep the denominator away from zero.

    Returns:
        A `GradientTransformation`.

    Examples:
        >>> opt, params = fg.optim.adamax(0.1), np.array([1.0, 2.0])
        >>> updates, opt_state = opt.update(np.array([0.5, -2.0]), opt.init(params), params)
        >>> fg.optim.apply_updates(params, updates).round(3)
        array([0.9, 2.1])
    """
    return chain(scaling.scale_by_adamax(b1, b2, eps), scale_by_learning_rate(learning_rate))


def amsgrad(
    learning_rate: Setting,
    b1: Setting = 0.9,
    b2: Setting = 0.999,
    eps: Setting = 1e-8,
    eps_root: Setting = 0.0,
    mu_dtype: DTypeLike | None = None,
    bias_correction_mu: bool = True,
    bias_correction_nu: bool = True,
) -> GradientTransformation:
    """AMSGrad (Reddi et al., 2018).

    It is `adam` with the running maximum of v̂ in place of v̂, so the denominator never shrinks.

    Args:
        learning_rate: The step size: a number or a schedule.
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
        >>> opt, params = fg.optim.amsgrad(0.1), np.array([1.0, 2.0])
        >>> updates, opt_state = opt.update(np.array([0.5, -2.0]), opt.init(params), params)
        >>> fg.optim.apply_updates(params, updates).round(3)
        array([0.9, 2.1])
    """
    return chain(
        scaling.scale_by_amsgrad(b1, b2, eps, eps_root, mu_dtype, bias_correction_mu, bias_correction_nu),
        scale_by_learning_rate(learning_rate),
    )


def adabelief(
    learning_rate: Setting,
    b1: Setting = 0.9,
    b2: Setting = 0.999,
    eps: Setting = 1e-16,
    eps_root: Setting = 1e-16,
    weight_decay: Setting | None = None,
    weight_decay_mask: MaskSpec = None,
    *,
    nesterov: bool = False,
) -> GradientTransformation:
    """AdaBelief (Zhuang et al., 2020).

    It is `adam` in which v averages ``abs(g - m)**2``, the squared deviation of the gradient from its average.

    Args:
        learning_rate: The step size: a number or a schedule.
        b1: The decay of m, the moving average of the gradient.
        b2: The decay of v.
        eps: Added to the denominator, outside the square root.
        eps_root: Added to v at each update.
        weight_decay: The rate of decoupled weight decay, or None for no decay.
        weight_decay_mask: The parameters to decay, by default all: a tree of booleans, a list of names or patterns, or
            a function of the parameters; see `masked`.
        nesterov: Whether to use Nesterov momentum.

    Returns:
        A `GradientTransformation`.

    Examples:
        >>> opt, params = fg.optim.adabelief(0.1), np.array([1.0, 2.0])
        >>> updates, opt_state = opt.update(np.array([0.5, -2.0]), opt.init(params), params)
        >>> fg.optim.apply_updates(params, updates).round(3)
        array([0.889, 2.111])
    """
    if weight_decay is None and weight_decay_mask is not None:
        raise ValueError("weight_decay_mask needs a weight_decay")
    return chain(
        scaling.scale_by_belief(b1, b2, eps, eps_root, nesterov=nesterov),
        identity() if weight_decay is None else add_decayed_weights(weight_decay, weight_decay_mask),
        scale_by_learning_rate(learning_rate),
    )


def adagrad(
    learning_rate: Setting, initial_accumulator_value: float = 0.1, eps: Setting = 1e-7
) -> GradientTransformation:
    """AdaGrad (Duchi et al., 2011).

    The update is ``p -= learning_rate * g / sqrt(s + eps)``, where s is the running sum of ``abs(g)**2``.

    Args:
        learning_rate: The step size: a number or a schedule.
        initial_accumulator_value: The initial value of s.
        eps: Added to keep the denominator away from zero.

    Returns:
        A `GradientTransformation`.

    Examples:
        >>> opt, params = fg.optim.adagrad(0.1), np.array([1.0, 2.0])
        >>> updates, opt_state = opt.update(np.array([0.5, -2.0]), opt.init(params), params)
        >>> fg.optim.apply_updates(params, updates).round(3)
        array([0.915, 2.099])
    """
    return chain(scaling.scale_by_rss(initial_accumulator_value, eps), scale_by_learning_rate(learning_rate))


def rmsprop(
    learning_rate: Setting,
    decay: Setting = 0.9,
    eps: Setting = 1e-8,
    initial_scale: float = 0.0,
    eps_in_sqrt: bool = True,
    centered: bool = False,
    momentum: Setting | None = None,
    nesterov: bool = False,
    bias_correction: bool = False,
) -> GradientTransformation:
    """RMSProp (Tieleman and Hinton, 2012).

    The update is ``p -= learning_rate * g / sqrt(v + eps)``, where v is a moving average of ``abs(g)**2``.

    Args:
        learning_rate: The step size: a number or a schedule.
        decay: The decay of the moving averages.
        eps: Added to keep the denominator away from zero.
        initial_scale: The initial value of v.
        eps_in_sqrt: Whether ``eps`` goes inside the square root. PyTorch's RMSProp corresponds to False.
        centered: Whether to subtract the squared moving average of g from v, which estimates the variance.
        momentum: The decay of a momentum on the updates, or None for no momentum.
        nesterov: Whether that momentum is Nesterov's.
        bias_correction: Whether to divide the moving averages by 1 - decay^t.

    Returns:
        A `GradientTransformation`.

    Examples:
        >>> opt, params = fg.optim.rmsprop(0.1), np.array([1.0, 2.0])
        >>> updates, opt_state = opt.update(np.array([0.5, -2.0]), opt.init(params), params)
        >>> fg.optim.apply_updates(params, updates).round(3)
        array([0.684, 2.316])
    """
    scale = scaling.scale_by_stddev if centered else scaling.scale_by_rms
    return chain(
        scale(decay, eps, initial_scale, eps_in_sqrt, bias_correction),
        scale_by_learning_rate(learning_rate),
        _momentum(momentum, nesterov),
    )


def lion(
    learning_rate: Setting,
    b1: Setting = 0.9,
    b2: Setting = 0.99,
    mu_dtype: DTypeLike | None = None,
    weight_decay: Setting = 1e-3,
    mask: MaskSpec = None,
) -> GradientTransformation:
    """Lion, which steps along the sign of the momentum (Chen et al., 2023).

    The update is ``p -= learning_rate * (sign(b1 * m + (1 - b1) * g) + weight_decay * p)``, followed by
    ``m = b2 * m + (1 - b2) * g``. ``update`` needs the parameters.

    Args:
        learning_rate: The step size: a number or a schedule.
        b1: The weight of m inside the sign.
        b2: The decay of m, the moving average of the gradient.
        mu_dtype: The dtype in which m is stored. By default it is that of the parameters, and at least float32.
        weight_decay: The rate of decoupled weight decay. It is multiplied by the learning rate.
        mask: The parameters to decay, by default all: a tree of booleans, a list of names or patterns, or a function of
            the parameters; see `masked`.

    Returns:
        A `GradientTransformation`.

    Examples:
        >>> opt, params = fg.optim.lion(0.1), np.array([1.0, 2.0])
        >>> updates, opt_state = opt.update(np.array([0.5, -2.0]), opt.init(params), params)
        >>> fg.optim.apply_updates(params, updates).round(3)
        array([0.9, 2.1])
    """
    return chain(
        scaling.scale_by_lion(b1, b2, mu_dtype),
        add_decayed_weights(weight_decay, mask),
        scale_by_learning_rate(learning_rate),
    )


def lamb(
    learning_rate: Setting,
    b1: Setting = 0.9,
    b2: Setting = 0.999,
    eps: Setting = 1e-6,
    eps_root: Setting = 0.0,
    weight_decay: Setting = 0.0,
    mask: MaskSpec = None,
) -> GradientTransformation:
    """LAMB, AdamW with a trust ratio for each array (You et al., 2020).

    The update of each array is ``p -= learning_rate * u * norm(p) / norm(u)``, where u is the direction of `adamw`.
    ``update`` needs the parameters.

    Args:
        learning_rate: The step size: a number or a schedule.
        b1: The decay of m, the moving average of the gradient.
        b2: The decay of v, the moving average of the squared gradient.
        eps: Added to the denominator, outside the square root.
        eps_root: Added inside the square root. A positive value keeps the derivative of the update finite.
        weight_decay: The rate of decoupled weight decay. It is multiplied by the learning rate.
        mask: The parameters to decay, by default all: a tree of booleans, a list of names or patterns, or a function of
            the parameters; see `masked`.

    Returns:
        A `GradientTransformation`.

    Examples:
        >>> opt, params = fg.optim.lamb(0.1), np.array([1.0, 2.0])
        >>> updates, opt_state = opt.update(np.array([0.5, -2.0]), opt.init(params), params)
        >>> fg.optim.apply_updates(params, updates).round(3)
        array([0.842, 2.158])
    """
    return chain(
        scaling.scale_by_adam(b1, b2, eps, eps_root),
        add_decayed_weights(weight_decay, mask),
        scale_by_trust_ratio(),
        scale_by_learning_rate(learning_rate),
    )
