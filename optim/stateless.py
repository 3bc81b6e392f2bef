"""Transformations that keep no moments: learning rates, weight decay and clipping."""

import numpy as np

from flatgrad.ad.core import tree
from flatgrad.ad.core.dtypes import widened
from flatgrad.ad.core.types import Array, Tree
from flatgrad.ad.numpy.boundary import is_numeric
from flatgrad.ad.transforms.derivatives import weak
from flatgrad.optim.base import GradientTransformation, Piece, Schedule, Setting, chain, from_piece, piece
from flatgrad.optim.groups import Mask, MaskSpec, each_component
from flatgrad.optim.walks import abs_squared, dtype_of, each, zeros


def _required(params: Tree, by: str) -> Tree:
    if params is None:
        raise ValueError(f"{by} needs the parameters; call update(grads, opt_state, params)")
    return params


def _squared_norm(x: Array) -> Array:
    return np.sum(abs_squared(widened(x)))


def _shrinking(length: Array, limit: float) -> Array:
    """The factor that reduces ``length`` to ``limit``, or 1 if it is within the limit."""
    return np.where(length > limit, limit / np.where(length > limit, length, 1), 1)


def identity() -> GradientTransformation:
    """Leave the updates unchanged.

    Returns:
        A `GradientTransformation`.

    Examples:
        >>> opt = fg.optim.identity()
        >>> opt.update(np.array([0.5, -2.0]), opt.init(np.zeros(2)))[0].round(3)
        array([ 0.5, -2. ])
    """
    return chain()


@from_piece
def set_to_zero() -> Piece:
    """Replace the updates by zeros.

    Returns:
        A `GradientTransformation`.

    Examples:
        >>> opt = fg.optim.set_to_zero()
        >>> opt.update(np.array([0.5, -2.0]), opt.init(np.zeros(2)))[0].round(3)
        array([0., 0.])
    """
    return piece(lambda t, updates, params: [zeros(updates)])


@from_piece
def zero_nans() -> Piece:
    """Replace each NaN in the updates by zero.

    Returns:
        A `GradientTransformation`.

    Examples:
        >>> opt = fg.optim.zero_nans()
        >>> opt.update(np.array([np.nan, -2.0]), opt.init(np.zeros(2)))[0].round(3)
        array([ 0., -2.])
    """
    return piece(lambda t, updates, params: [each(lambda g: np.where(np.isnan(g), 0, g)[()], updates)])


@from_piece
def scale(step_size: Setting) -> Piece:
    """Multiply the updates by a factor.

    Args:
        step_size: The factor: a number or a schedule.

    Returns:
        A `GradientTransformation`.

    Examples:
        >>> opt = fg.optim.scale(-0.1)
        >>> opt.update(np.array([0.5, -2.0]), opt.init(np.zeros(2)))[0].round(3)
        array([-0.05,  0.2 ])
    """
    return piece(lambda t, updates, params, step_size: [each(lambda g: step_size * g, updates)], step_size=step_size)


def scale_by_schedule(step_size_fn: Schedule) -> GradientTransformation:
    """Multiply the updates by a function of the step.

    Args:
        step_size_fn: A schedule: a function from the step, counted from 0, to the factor.

    Returns:
        A `GradientTransformation`.

    Examples:
        >>> opt = fg.optim.scale_by_schedule(lambda step: 2 / (1 + step))
        >>> opt.update(np.array([0.5, -2.0]), opt.init(np.zeros(2)))[0].round(3)
        array([ 1., -4.])
    """
    return scale(step_size_fn)


@from_piece
def scale_by_learning_rate(learning_rate: Setting, *, flip_sign: bool = True) -> Piece:
    """Multiply the updates by minus the learning rate, which turns a gradient into a descent step.

    Args:
        learning_rate: The step size: a number or a schedule.
        flip_sign: Whether to negate the rate.

    Returns:
        A `GradientTransformation`.

    Examples:
        >>> opt = fg.optim.scale_by_learning_rate(0.1)
        >>> opt.update(np.array([0.5, -2.0]), opt.init(np.zeros(2)))[0].round(3)
        array([-0.05,  0.2 ])
    """

    def apply(t: float, updates: Tree, params: Tree, learning_rate: float) -> list[Tree]:
        factor = -learning_rate if flip_sign else learning_rate
        return [each(lambda g: factor * g, updates)]

    return piece(apply, learning_rate=learning_rate)


@from_piece
def add_decayed_weights(weight_decay: Setting = 0.0, mask: MaskSpec = None) -> Piece:
    """Add ``weight_decay * params`` to the updates. ``update`` needs the parameters.

    Args:
        weight_decay: The rate of decay: a number or a schedule.
        mask: The parameters to decay, by default all: a tree of booleans, a list of names or patterns, or a function of
            the parameters; see `masked`.

    Returns:
        A `GradientTransformation`.

    Examples:
        >>> opt, params = fg.optim.add_decayed_weights(0.1), np.array([3.0, 4.0])
        >>> opt.update(np.array([0.5, -2.0]), opt.init(params), params)[0].round(3)
        array([ 0.8, -1.6])
    """

    def apply(t: float, updates: Tree, params: Tree, weight_decay: float) -> list[Tree]:
        decayed = each(lambda g, p: g + weight_decay * p, updates, _required(params, "weight decay"))
        return [decayed if mask is None else Mask(params, mask).where(decayed, updates)]

    return piece(apply, weight_decay=weight_decay)


@from_piece
def scale_by_trust_ratio(min_norm: float = 0.0, trust_coefficient: float = 1.0, eps: float = 0.0) -> Piece:
    """Multiply each array's update u by ``trust_coefficient * norm(p) / (norm(u) + eps)``.

    The factor is 1 if either norm is zero. Each component of a ComponentArray counts as one array. ``update`` needs the
    parameters p.

    Args:
        min_norm: A lower bound on both norms.
        trust_coefficient: A factor for the ratio.
        eps: Added to the norm of the update.

    Returns:
        A `GradientTransformation`.

    Examples:
        >>> opt, params = fg.optim.scale_by_trust_ratio(), np.array([3.0, 4.0])
        >>> opt.update(np.array([0.0, 0.1]), opt.init(params), params)[0].round(3)
        array([0., 5.])
    """

    def apply(t: float, updates: Tree, params: Tree) -> list[Tree]:
        def rule(u: Array, p: Array) -> Array:
            size, step = (np.maximum(np.sqrt(_squared_norm(x)), min_norm) for x in (p, u))
            zero = (size == 0) | (step == 0)
            return u * weak(np.where(zero, 1, trust_coefficient * size / np.where(zero, 1, step + eps)))

        return [each_component(rule, updates, _required(params, "the trust ratio"))]

    return piece(apply)


def global_norm(updates: Tree) -> Array:
    """Compute the Euclidean norm of all the elements of a tree.

    Args:
        updates: A tree of arrays. Leaves that are not numeric are ignored.

    Returns:
        The norm, a real scalar.

    Examples:
        >>> float(fg.optim.global_norm({"a": np.array([3.0]), "b": 4j}))
        5.0
    """
    return np.sqrt(sum(_squared_norm(leaf) for leaf in tree.leaves(updates) if is_numeric(leaf)))


@from_piece
def clip(max_delta: Setting) -> Piece:
    """Clip the magnitude of each element of the updates. A complex element keeps its phase.

    Args:
        max_delta: The largest magnitude: a number or a schedule.

    Returns:
        A `GradientTransformation`.

    Examples:
        >>> opt = fg.optim.clip(1.0)
        >>> opt.update(np.array([0.5, -2.0]), opt.init(np.zeros(2)))[0].round(3)
        array([ 0.5, -1. ])
    """

    def apply(t: float, updates: Tree, params: Tree, max_delta: float) -> list[Tree]:
        def rule(g: Array) -> Array:
            return g * _shrinking(abs(g), max_delta) if dtype_of(g).kind == "c" else np.clip(g, -max_delta, max_delta)

        return [each(rule, updates)]

    return piece(apply, max_delta=max_delta)


@from_piece
def clip_by_global_norm(max_norm: Setting) -> Piece:
    """Scale all the updates by one factor, so that their `global_norm` is at most ``max_norm``.

    Args:
        max_norm: The largest norm: a number or a schedule.

    Returns:
        A `GradientTransformation`.

    Examples:
        >>> opt = fg.optim.clip_by_global_norm(1.0)
        >>> opt.update(np.array([3.0, 4.0]), opt.init(np.zeros(2)))[0].round(3)
        array([0.6, 0.8])
    """

    def apply(t: float, updates: Tree, params: Tree, max_norm: float) -> list[Tree]:
        factor = weak(_shrinking(global_norm(updates), max_norm))
        return [each(lambda g: factor * g, updates)]

    return piece(apply, max_norm=max_norm)


@from_piece
def clip_by_block_rms(threshold: Setting) -> Piece:
    """Scale each array's update so that its root mean square is at most ``threshold``.

    Each component of a ComponentArray counts as one array.

    Args:
        threshold: The largest root mean square: a number or a schedule.

    Returns:
        A `GradientTransformation`.

    Examples:
        >>> opt = fg.optim.clip_by_block_rms(1.0)
        >>> opt.update(np.array([1.0, 7.0]), opt.init(np.zeros(2)))[0].round(3)
        array([0.2, 1.4])
    """

    def apply(t: float, updates: Tree, params: Tree, threshold: float) -> list[Tree]:
        def rule(g: Array) -> Array:
            return g * weak(_shrinking(np.sqrt(_squared_norm(g) / max(np.size(g), 1)), threshold))

        return [each_component(rule, updates)]

    return piece(apply, threshold=threshold)
