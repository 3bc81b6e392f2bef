"""Dynamic loss scaling, which keeps the small gradients of a float16 model from underflowing."""

import functools
import math

import numpy as np

from flatgrad.ad.core import tree
from flatgrad.ad.core.dtypes import widened
from flatgrad.ad.core.types import Scalar, Tree
from flatgrad.ad.python import as_written
from flatgrad.ad.transforms.derivatives import weak
from flatgrad.optim.base import GradientTransformation
from flatgrad.optim.walks import each
from flatgrad.optim.wrappers import Counters, all_finite, update_if

_LARGEST = 2.0**64  # caps the scale, so that it stays finite in float32 even if no gradient ever overflows


class _Scaled:
    def __init__(self, inner: GradientTransformation, start: float, period: int, factor: float, least: float) -> None:
        self.inner, self.start, self.period, self.factor, self.least = inner, start, period, factor, least

    def init(self, params: Tree) -> Counters:
        counts = {"loss_scale": np.float32(self.start), "finite_count": np.int64(0), "total_notfinite": np.int64(0)}
        return counts | {"inner_state": as_written(self.inner.init)(params)}

    def update(self, updates: Tree, state: Counters, params: Tree = None, **extras: object) -> tuple[Tree, Counters]:
        scale = state["loss_scale"]
        unscaled = functools.partial(each, lambda g: widened(g) / weak(scale))
        updates, extras = unscaled(updates), {k: unscaled(x) if k == "grad" else x for k, x in extras.items()}
        finite = all_finite(updates)
        go = finite | (scale <= self.least)
        updates, inner = update_if(go, self.inner, updates, state["inner_state"], params, extras)
        count = (state["finite_count"] + 1) * finite
        grows = (count >= self.period) & (scale < _LARGEST)
        lowered = np.maximum(scale / self.factor, self.least)
        scale = np.where(grows, scale * self.factor, np.where(finite, scale, lowered))
        counts = {"finite_count": count * ~grows, "total_notfinite": state["total_notfinite"] + ~finite}
        return updates, {"loss_scale": scale[()], **counts, "inner_state": inner}


def with_loss_scaling(
    inner: GradientTransformation,
    initial_scale: float = 2.0**15,
    *,
    growth_interval: int = 2000,
    factor: float = 2.0,
    min_scale: float = 1.0,
) -> GradientTransformation:
    """Wrap an optimiser for dynamic loss scaling (Micikevicius et al., 2018).

    Pass it gradients of the loss times ``loss_scale(opt_state)``; `fit` does that multiplication itself. Each gradient
    is divided by the scale, in at least float32. One that is not finite is skipped, and the scale is lowered.

    Args:
        inner: The optimiser that gets the unscaled gradients.
        initial_scale: The first scale, at most 2**64.
        growth_interval: The number of finite gradients in a row after which the scale is raised.
        factor: The factor by which the scale is raised or lowered. With 1 it is fixed.
        min_scale: The lowest scale. At this scale a gradient that is not finite is applied, so that a run that has
            diverged does not stall unnoticed.

    Returns:
        A `GradientTransformation`. Its state has ``loss_scale``, ``finite_count`` (in a row), ``total_notfinite`` and
        ``inner_state``.

    Examples:
        >>> opt = fg.optim.with_loss_scaling(fg.optim.sgd(1.0), 1024)
        >>> updates, opt_state = opt.update(np.float16([256]), opt.init(np.zeros(1)))
        >>> updates
        array([-0.25], dtype=float32)
        >>> fg.optim.loss_scale(opt.update(np.float16([np.inf]), opt_state)[1])
        np.float32(512.0)
    """
    if not hasattr(inner, "init") or not hasattr(inner, "update"):
        raise TypeError(f"with_loss_scaling takes an optimiser such as optim.adam(1e-3), not {inner!r}")
    if not 0 < min_scale <= initial_scale <= _LARGEST:
        raise ValueError(f"expected 0 < min_scale <= initial_scale <= 2**64, found {min_scale} and {initial_scale}")
    if not 1 <= factor < math.inf or not isinstance(growth_interval, int | np.integer) or growth_interval < 1:
        raise ValueError(f"factor must be at least 1 and growth_interval a count, not {factor} and {growth_interval}")
    own = _Scaled(inner, float(initial_scale), int(growth_interval), float(factor), float(min_scale))
    return GradientTransformation(own.init, own.update)


def _is_scaled(node: object) -> bool:
    return isinstance(node, dict) and node.keys() >= {"loss_scale", "finite_count", "inner_state"}


def loss_scale(opt_state: Tree) -> Scalar:
    """Read the factor by which the loss is to be multiplied before it is differentiated.

    Args:
        opt_state: The state of an optimiser.

    Returns:
        The current scale of `with_loss_scaling`, or 1 for any other optimiser.

    Raises:
        ValueError: If `with_loss_scaling` is inside another optimiser instead of outermost.

    Examples:
        >>> fg.optim.loss_scale(fg.optim.with_loss_scaling(fg.optim.adam(1e-3)).init(0.0))
        np.float32(32768.0)
        >>> fg.optim.loss_scale(fg.optim.adam(1e-3).init(0.0))
        1
    """
    if _is_scaled(opt_state):
        return opt_state["loss_scale"]  # type: ignore[index]
    if any(map(_is_scaled, tree.leaves(opt_state, _is_scaled))):
        raise ValueError("with_loss_scaling must enclose the whole optimiser, or the rest would see scaled gradients")
    return 1
