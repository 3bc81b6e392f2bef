"""The named optimisers, each a chain of pieces. Their arguments and defaults are Optax's.

A hyperparameter is a number, which ``adjust`` can change, or a schedule. In the equations g is the gradient, p the
parameter, and m̂ and v̂ the averages of g and |g|² with decays b1 and b2, divided by 1 - b1^t and 1 - b2^t.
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
    """Gradient descent: p -= rate g. With momentum, v = g + momentum v takes the place of g.

    >>> opt = sgd(0.1)
    >>> opt.update({"x": 2.0}, opt.init({"x": 0.0}))[0]
    {'x': -0.2}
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
    """Adam (Kingma and Ba, 2015): p -= rate m̂ / (sqrt(v̂ + eps_root) + eps).

    >>> import numpy as np
    >>> opt = adam(0.1)
    >>> opt.update(np.array([3 + 4j]), opt.init(np.array([1 + 1j])))[0]
    array([-0.06-0.08j])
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
    """AdamW (Loshchilov and Hutter, 2019): p -= rate (m̂ / (sqrt(v̂ + eps_root) + eps) + weight_decay p), with the
    decay only where ``mask`` is True.

    >>> opt = adamw(0.1, weight_decay=0.5, mask=["w"])
    >>> params = {"w": 2.0, "b": 3.0}
    >>> updates, _ = opt.update({"w": 0.0, "b": 0.0}, opt.init(params), params)
    >>> float(updates["w"]), bool(updates["b"])
    (-0.1, False)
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
    """Adam with Nesterov's momentum (Dozat, 2016): m̂ is b1 m / (1 - b1^(t+1)) + (1 - b1) g / (1 - b1^t)."""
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
    """Rectified Adam (Liu et al., 2020): p -= rate m̂ at first, then Adam's step times a factor that rises to 1."""
    return chain(
        scaling.scale_by_radam(b1, b2, eps, eps_root, threshold, nesterov=nesterov),
        scale_by_learning_rate(learning_rate),
    )


def adamax(
    learning_rate: Setting, b1: Setting = 0.9, b2: Setting = 0.999, eps: Setting = 1e-8
) -> GradientTransformation:
    """AdaMax (Kingma and Ba, 2015): p -= rate m̂ / v, where v = max(|g| + eps, b2 v)."""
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
    """AMSGrad (Reddi et al., 2018): Adam with the largest v̂ so far in place of v̂."""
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
    """AdaBelief (Zhuang et al., 2020): Adam in which v averages |g - m|²."""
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
    """AdaGrad (Duchi et al., 2011): p -= rate g / sqrt(s + eps), where s sums |g|²."""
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
    """RMSProp (Tieleman and Hinton, 2012): p -= rate g / sqrt(v + eps), where v averages |g|² or, if ``centered``,
    estimates the variance of g. PyTorch's is ``eps_in_sqrt=False``."""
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
    """Lion (Chen et al., 2023): p -= rate (sign(b1 m + (1 - b1) g) + weight_decay p), where m has decay b2."""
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
    """LAMB (You et al., 2020): p -= rate u ‖p‖ / ‖u‖ for each array, where u is AdamW's direction."""
    return chain(
        scaling.scale_by_adam(b1, b2, eps, eps_root),
        add_decayed_weights(weight_decay, mask),
        scale_by_trust_ratio(),
        scale_by_learning_rate(learning_rate),
    )
