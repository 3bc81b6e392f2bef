"""Optimisers made from others: for a part of the parameters, for several batches, for finite gradients only."""

import functools
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from flatgrad.ad import cond
from flatgrad.ad.core import tree
from flatgrad.ad.core.tree import Tree
from flatgrad.ad.numpy.boundary import is_differentiable
from flatgrad.ad.transforms.derivatives import weak
from flatgrad.optim.base import GradientTransformation, Schedule
from flatgrad.optim.names import Groups, Mask, MaskSpec
from flatgrad.optim.stateless import set_to_zero
from flatgrad.optim.walks import advance, aligned, cast, each, filled


def _zeros(updates: Tree) -> Tree:
    return each(lambda g: np.zeros_like(g)[()], updates)


def _reference(updates: Tree, params: Tree) -> Tree:
    """The tree whose arrays get labels."""
    if params is None:
        return updates
    aligned(updates, params)
    return params


def partition(transforms: Mapping[Hashable, GradientTransformation], param_labels: MaskSpec) -> GradientTransformation:
    """An optimiser for each group of parameters. The state is a dict of their states, by label.

    ``param_labels`` is a tree of labels that may stop above the arrays, or a function of the parameters that
    gives one.

    >>> from flatgrad import optim
    >>> opt = partition({"slow": optim.sgd(0.1), "fast": optim.sgd(1.0)}, {"body": "slow", "head": "fast"})
    >>> params = {"body": {"w": 1.0}, "head": 1.0}
    >>> opt.update(params, opt.init(params))[0]
    {'body': {'w': -0.1}, 'head': -1.0}
    """

    def grouped(params: Tree) -> Groups:
        groups = Groups(params, param_labels, "param_labels")
        groups.require(transforms, "param_labels")
        return groups

    def init(params: Tree) -> dict[Hashable, Any]:
        groups = grouped(params)
        return {label: inner.init(groups.select(params, label)) for label, inner in transforms.items()}

    def update(updates: Tree, state: Mapping[Hashable, Any], params: Tree = None) -> tuple[Tree, Any]:
        groups, parts, states = grouped(_reference(updates, params)), {}, {}
        for label, inner in transforms.items():
            own = groups.select(updates, label), state[label], groups.select(params, label)
            parts[label], states[label] = inner.update(*own)
        return groups.merge(parts), states

    return GradientTransformation(init, update)


def _on_one_side(inner: GradientTransformation, mask: MaskSpec, side: bool, rest: Any) -> GradientTransformation:
    def update(updates: Tree, state: Any, params: Tree = None) -> tuple[Tree, Any]:
        groups = Mask(_reference(updates, params), mask)
        own, state = inner.update(groups.select(updates, side), state, groups.select(params, side))
        return groups.merge({side: own, not side: rest(groups.select(updates, not side))}), state

    return GradientTransformation(lambda params: inner.init(Mask(params, mask).select(params, side)), update)


def masked(inner: GradientTransformation, mask: MaskSpec) -> GradientTransformation:
    """Apply ``inner`` where the mask is True. The other updates pass through unchanged, so this does not freeze.

    A mask is a tree of booleans that may stop above the arrays, a list of names such as ``"layer_1.bias"``, or a
    function of the parameters that gives either.
    """
    return _on_one_side(inner, mask, True, lambda updates: updates)


def freeze(mask: MaskSpec) -> GradientTransformation:
    """Set the updates to zero where the mask is True. It belongs at the end of a chain."""
    return masked(set_to_zero(), mask)


def selective_transform(optimizer: GradientTransformation, *, freeze_mask: MaskSpec) -> GradientTransformation:
    """``optimizer``, with the parameters frozen where the mask is True: they have no decay and no moments.

    >>> from flatgrad import optim
    >>> opt = selective_transform(optim.sgd(0.1), freeze_mask=["body"])
    >>> params = {"body": np.ones(2), "head": np.ones(1)}
    >>> opt.update(params, opt.init(params))[0]
    {'body': array([0., 0.]), 'head': array([-0.1])}
    """
    return _on_one_side(optimizer, freeze_mask, False, _zeros)


def _update_if(go: Any, inner: GradientTransformation, updates: Tree, state: Any, params: Tree) -> tuple[Tree, Any]:
    """The inner update, or zeros and the same state."""

    def run() -> tuple[Tree, Any]:
        new, after = inner.update(updates, state, params)
        return each(cast, new, updates), after

    return cond(go, run, lambda: (_zeros(updates), state))


def MultiSteps(
    opt: GradientTransformation, every_k_schedule: int | Schedule, use_grad_mean: bool = True
) -> GradientTransformation:
    """Accumulate gradients, and give ``opt`` their mean or sum on every k-th call. The other updates are zero.

    ``every_k_schedule`` is k, or a function of the number of inner updates so far.

    >>> from flatgrad import optim
    >>> opt = MultiSteps(optim.sgd(1.0), 2)
    >>> first, state = opt.update(np.array([1.0]), opt.init(np.zeros(1)))
    >>> first, opt.update(np.array([3.0]), state)[0]
    (array([0.]), array([-2.]))
    """
    if not callable(every_k_schedule) and not (isinstance(every_k_schedule, int | np.integer) and every_k_schedule > 0):
        raise ValueError(f"every_k_schedule must be a positive integer or a schedule, not {every_k_schedule!r}")

    def init(params: Tree) -> dict[str, Any]:
        counts = {"mini_step": np.int64(0), "gradient_step": np.int64(0)}
        return counts | {"inner_opt_state": opt.init(params), "acc_grads": filled()(params)}

    def update(updates: Tree, state: Mapping[str, Any], params: Tree = None) -> tuple[Tree, Any]:
        seen, done = state["mini_step"] + 1, state["gradient_step"]
        due = seen >= (every_k_schedule(weak(done)) if callable(every_k_schedule) else every_k_schedule)
        _, total = advance(lambda g, s: (g, s + g), updates, state["acc_grads"])
        share = 1 / weak(seen) if use_grad_mean else 1
        updates, inner = _update_if(due, opt, each(lambda s: share * s, total), state["inner_opt_state"], params)
        total = each(lambda s: np.where(due, 0, s)[()], total)
        counts = {"mini_step": seen * np.logical_not(due), "gradient_step": done + due}
        return updates, counts | {"inner_opt_state": inner, "acc_grads": total}

    return GradientTransformation(init, update)


def apply_if_finite(inner: GradientTransformation, max_consecutive_errors: int) -> GradientTransformation:
    """Skip a gradient that holds NaN or infinity: the update is zero and the inner state stays. After
    ``max_consecutive_errors`` in a row, the next is applied, so that a run that has diverged shows it.

    The state has ``notfinite_count`` (in a row), ``last_finite`` and ``total_notfinite``.
    """

    def state_of(in_a_row: Any, finite: Any, total: Any, inner_state: Any) -> dict[str, Any]:
        return {
            "notfinite_count": in_a_row,
            "last_finite": finite,
            "total_notfinite": total,
            "inner_state": inner_state,
        }

    def update(updates: Tree, state: Mapping[str, Any], params: Tree = None) -> tuple[Tree, Any]:
        checks = [np.all(np.isfinite(g)) for g in tree.leaves(updates) if is_differentiable(g)]
        finite = functools.reduce(np.logical_and, checks, np.True_)
        failed = np.logical_not(finite)
        in_a_row = (state["notfinite_count"] + 1) * failed
        go = finite | (in_a_row > max_consecutive_errors)
        updates, inner_state = _update_if(go, inner, updates, state["inner_state"], params)
        return updates, state_of(in_a_row, finite, state["total_notfinite"] + failed, inner_state)

    return GradientTransformation(
        lambda params: state_of(np.int64(0), np.True_, np.int64(0), inner.init(params)), update
    )
