"""The pieces that remember nothing: rates, weight decay and clipping."""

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
    """The factor that brings ``length`` down to ``limit``, or 1."""
    return np.where(length > limit, limit / np.where(length > limit, length, 1), 1)


def identity() -> GradientTransformation:
    """Leave the updates as they are."""
    return chain()


@from_piece
def set_to_zero() -> Piece:
    """Replace the updates by zeros."""
    return piece(lambda t, updates, params: [zeros(updates)])


@from_piece
def zero_nans() -> Piece:
    """Replace each NaN by zero."""
    return piece(lambda t, updates, params: [each(lambda g: np.where(np.isnan(g), 0, g)[()], updates)])


@from_piece
def scale(step_size: Setting) -> Piece:
    """Multiply the updates by ``step_size``."""
    return piece(lambda t, updates, params, step_size: [each(lambda g: step_size * g, updates)], step_size=step_size)


def scale_by_schedule(step_size_fn: Schedule) -> GradientTransformation:
    """Multiply the updates by a function of the step."""
    return scale(step_size_fn)


@from_piece
def scale_by_learning_rate(learning_rate: Setting, *, flip_sign: bool = True) -> Piece:
    """Multiply the updates by minus the rate, a number or a schedule."""

    def apply(t: float, updates: Tree, params: Tree, learning_rate: float) -> list[Tree]:
        factor = -learning_rate if flip_sign else learning_rate
        return [each(lambda g: factor * g, updates)]

    return piece(apply, learning_rate=learning_rate)


@from_piece
def add_decayed_weights(weight_decay: Setting = 0.0, mask: MaskSpec = None) -> Piece:
    """Add ``weight_decay`` times the parameters to the updates, where the mask is True."""

    def apply(t: float, updates: Tree, params: Tree, weight_decay: float) -> list[Tree]:
        decayed = each(lambda g, p: g + weight_decay * p, updates, _required(params, "weight decay"))
        return [decayed if mask is None else Mask(params, mask).where(decayed, updates)]

    return piece(apply, weight_decay=weight_decay)


@from_piece
def scale_by_trust_ratio(min_norm: float = 0.0, trust_coefficient: float = 1.0, eps: float = 0.0) -> Piece:
    """Multiply each array's update by trust_coefficient ‖p‖ / (‖u‖ + eps), or by 1 if either norm is zero."""

    def apply(t: float, updates: Tree, params: Tree) -> list[Tree]:
        def rule(u: Array, p: Array) -> Array:
            size, step = (np.maximum(np.sqrt(_squared_norm(x)), min_norm) for x in (p, u))
            zero = (size == 0) | (step == 0)
            return u * weak(np.where(zero, 1, trust_coefficient * size / np.where(zero, 1, step + eps)))

        return [each_component(rule, updates, _required(params, "the trust ratio"))]

    return piece(apply)


def global_norm(updates: Tree) -> Array:
    """The Euclidean norm of all the elements of a tree.

    >>> float(global_norm({"a": np.array([3.0]), "b": 4j}))
    5.0
    """
    return np.sqrt(sum(_squared_norm(leaf) for leaf in tree.leaves(updates) if is_numeric(leaf)))


@from_piece
def clip(max_delta: Setting) -> Piece:
    """Limit the magnitude of each element to ``max_delta``. A complex one keeps its phase."""

    def apply(t: float, updates: Tree, params: Tree, max_delta: float) -> list[Tree]:
        def rule(g: Array) -> Array:
            return g * _shrinking(abs(g), max_delta) if dtype_of(g).kind == "c" else np.clip(g, -max_delta, max_delta)

        return [each(rule, updates)]

    return piece(apply, max_delta=max_delta)


@from_piece
def clip_by_global_norm(max_norm: Setting) -> Piece:
    """Shrink all updates by one factor so that their ``global_norm`` is at most ``max_norm``."""

    def apply(t: float, updates: Tree, params: Tree, max_norm: float) -> list[Tree]:
        factor = weak(_shrinking(global_norm(updates), max_norm))
        return [each(lambda g: factor * g, updates)]

    return piece(apply, max_norm=max_norm)


@from_piece
def clip_by_block_rms(threshold: Setting) -> Piece:
    """Shrink each array's update so that its root mean square is at most ``threshold``."""

    def apply(t: float, updates: Tree, params: Tree, threshold: float) -> list[Tree]:
        def rule(g: Array) -> Array:
            return g * weak(_shrinking(np.sqrt(_squared_norm(g) / max(np.size(g), 1)), threshold))

        return [each_component(rule, updates)]

    return piece(apply, threshold=threshold)
