"""Optimisers that wrap others: for a subset of the parameters, to accumulate gradients, or to skip bad ones."""

import functools
from collections.abc import Callable, Hashable, Mapping
from typing import Any, TypeAlias

import numpy as np

from flatgrad.ad import cond
from flatgrad.ad.core import tree
from flatgrad.ad.core.dtypes import widened
from flatgrad.ad.core.types import Array, ArrayLike, DTypeLike, Tree
from flatgrad.ad.numpy.boundary import is_differentiable
from flatgrad.ad.python import as_written
from flatgrad.ad.transforms.derivatives import weak
from flatgrad.optim.base import GradientTransformation, Schedule, update_with
from flatgrad.optim.groups import Groups, Mask, MaskSpec
from flatgrad.optim.stateless import global_norm, set_to_zero
from flatgrad.optim.walks import advance, aligned, cast, dtype_of, each, filled, require_untied, zeros

Counters: TypeAlias = Mapping[str, Any]  # a state: some counts, and trees
SkipTest: TypeAlias = Callable[..., tuple[ArrayLike, Tree]]


def _reference(updates: Tree, params: Tree) -> Tree:
    """The tree to label: the parameters if they are given, and otherwise the updates."""
    if params is None:
        return updates
    aligned(updates, params)
    return params


def _update_group(
    inner: GradientTransformation,
    groups: Groups,
    label: Hashable,
    updates: Tree,
    state: Tree,
    params: Tree,
    extras: Mapping[str, Any],
) -> tuple[Tree, Tree]:
    """The update of one group. A line search there sees the loss as a function of that group alone."""

    def value_fn(part: Tree, **options: object) -> object:
        parts = {other: groups.select(params, other) for own in groups.labels for other in own}
        return as_written(extras["value_fn"])(groups.merge(parts | {label: part}), **options)

    own = dict(extras)
    if "grad" in extras:
        own["grad"] = groups.select(extras["grad"], label)
    if "value_fn" in extras:
        own["value_fn"] = functools.wraps(extras["value_fn"])(value_fn)
    return update_with(inner, groups.select(updates, label), state, groups.select(params, label), own)


class _Partition:
    def __init__(self, transforms: Mapping[Hashable, GradientTransformation], labels: MaskSpec) -> None:
        self.transforms, self.labels = transforms, labels

    def _groups(self, params: Tree) -> Groups:
        groups = Groups(params, self.labels, "param_labels")
        groups.require(self.transforms, "param_labels")
        return groups

    def init(self, params: Tree) -> dict[Hashable, Tree]:
        require_untied(params)
        groups = self._groups(params)
        return {label: as_written(inner.init)(groups.select(params, label)) for label, inner in self.transforms.items()}

    def update(
        self, updates: Tree, state: Mapping[Hashable, Tree], params: Tree = None, **extras: object
    ) -> tuple[Tree, Tree]:
        groups, parts, states = self._groups(_reference(updates, params)), {}, {}
        for label, inner in self.transforms.items():
            parts[label], states[label] = _update_group(inner, groups, label, updates, state[label], params, extras)
        return groups.merge(parts), states


def partition(transforms: Mapping[Hashable, GradientTransformation], param_labels: MaskSpec) -> GradientTransformation:
    """Use a different optimiser for each group of parameters.

    Args:
        transforms: A dict from a label to its optimiser.
        param_labels: The label of each array. It is a tree of labels, where one label may stand for a whole subtree; or
            a dict from patterns to labels, such as ``{"head": "fast", "*": "slow"}``, in which the first match counts;
            or a function of the parameters that returns either.

    Returns:
        A `GradientTransformation`, whose state is a dict of the optimisers' states by label.

    Examples:
        >>> rates = {"slow": fg.optim.sgd(0.1), "fast": fg.optim.sgd(1.0)}
        >>> opt = fg.optim.partition(rates, {"body": "slow", "head": "fast"})
        >>> params = {"body": {"w": 1.0}, "head": 1.0}
        >>> opt.update(params, opt.init(params))[0]
        {'body': {'w': -0.1}, 'head': -1.0}
    """
    own = _Partition(transforms, param_labels)
    return GradientTransformation(own.init, own.update)


class _OneSide:
    """Applies ``inner`` where the mask equals ``side``. Other updates pass through if ``side``, and else are zeroed."""

    def __init__(self, inner: GradientTransformation, mask: MaskSpec, side: bool) -> None:
        self.inner, self.mask, self.side = inner, mask, side

    def init(self, params: Tree) -> Tree:
        require_untied(params)
        return as_written(self.inner.init)(Mask(params, self.mask).select(params, self.side))

    def update(self, updates: Tree, state: Tree, params: Tree = None, **extras: object) -> tuple[Tree, Tree]:
        groups, side = Mask(_reference(updates, params), self.mask), self.side
        own, state = _update_group(self.inner, groups, side, updates, state, params, extras)
        rest = groups.select(updates, not side)
        return groups.merge({side: own, not side: rest if side else zeros(rest)}), state


def masked(inner: GradientTransformation, mask: MaskSpec) -> GradientTransformation:
    """Apply a transformation to some of the parameters only.

    The other updates pass through unchanged, so this does not freeze them; `selective_transform` does.

    Args:
        inner: The transformation to apply where the mask is True.
        mask: A tree of booleans, where one may stand for a whole subtree; or a list of names or patterns, such as
            ``"layer_1"`` and ``"*.bias"``; or a function of the parameters that returns either.

    Returns:
        A `GradientTransformation`.

    Examples:
        >>> opt, grads = fg.optim.masked(fg.optim.scale(10.0), ["w"]), {"w": 1.0, "b": 1.0}
        >>> opt.update(grads, opt.init(grads))[0]
        {'w': 10.0, 'b': 1.0}
    """
    own = _OneSide(inner, mask, True)
    return GradientTransformation(own.init, own.update)


def freeze(mask: MaskSpec) -> GradientTransformation:
    """Set some of the updates to zero. Put it at the end of a chain, so that no later stage moves them.

    Args:
        mask: True for the parameters to freeze, in any form that `masked` takes.

    Returns:
        A `GradientTransformation`.

    Examples:
        >>> opt = fg.optim.chain(fg.optim.sgd(0.1), fg.optim.freeze(["body"]))
        >>> grads = {"body": np.ones(2), "head": np.ones(1)}
        >>> opt.update(grads, opt.init(grads))[0]
        {'body': array([0., 0.]), 'head': array([-0.1])}
    """
    return masked(set_to_zero(), mask)


def selective_transform(optimizer: GradientTransformation, *, freeze_mask: MaskSpec) -> GradientTransformation:
    """Freeze some parameters and optimise the others. Frozen ones get no weight decay and no moments.

    Args:
        optimizer: The optimiser for the parameters that are not frozen.
        freeze_mask: True for the parameters to freeze, in any form that `masked` takes.

    Returns:
        A `GradientTransformation`.

    Examples:
        >>> opt = fg.optim.selective_transform(fg.optim.sgd(0.1), freeze_mask=["body"])
        >>> grads = {"body": np.ones(2), "head": np.ones(1)}
        >>> opt.update(grads, opt.init(grads))[0]
        {'body': array([0., 0.]), 'head': array([-0.1])}
    """
    own = _OneSide(optimizer, freeze_mask, False)
    return GradientTransformation(own.init, own.update)


def _chosen(condition: Array, first: ArrayLike, second: Array) -> Array:
    return np.where(condition, first, second)[()]


def update_if(
    go: ArrayLike, inner: GradientTransformation, updates: Tree, state: Tree, params: Tree, extras: Mapping[str, object]
) -> tuple[Tree, Tree]:
    """Run the inner optimiser if ``go``. Otherwise return zero updates and the unchanged state."""

    def run() -> tuple[Tree, Tree]:
        new, after = update_with(inner, updates, state, params, extras)
        return each(cast, new, updates), after

    return cond(go, run, lambda: (zeros(updates), state))


def skip_not_finite(updates: Tree, gradient_step: ArrayLike, params: Tree) -> tuple[Array, dict[str, Array]]:
    """A ``should_skip_update_fn`` for `MultiSteps` that skips a gradient with a NaN or an infinity.

    Args:
        updates: The gradient.
        gradient_step: The number of inner updates so far; not used.
        params: The parameters; not used.

    Returns:
        Whether to skip, and a dict with ``should_skip`` and ``num_not_finite``.

    Examples:
        >>> skip, report = fg.optim.skip_not_finite(np.array([1.0, np.nan]), 0, None)
        >>> bool(skip), int(report["num_not_finite"])
        (True, 1)
    """
    counts = [np.sum(np.logical_not(np.isfinite(g))) for g in tree.leaves(updates) if is_differentiable(g)]
    count = np.add(sum(counts), 0)
    return count > 0, {"should_skip": count > 0, "num_not_finite": count}


def skip_large_updates(
    updates: Tree, gradient_step: ArrayLike, params: Tree, max_squared_norm: float
) -> tuple[Array, dict[str, Array]]:
    """A ``should_skip_update_fn`` for `MultiSteps` that skips a gradient whose norm is too large or NaN.

    Args:
        updates: The gradient.
        gradient_step: The number of inner updates so far; not used.
        params: The parameters; not used.
        max_squared_norm: The gradient is kept only if its squared `global_norm` is below this. Bind it with
            ``functools.partial``.

    Returns:
        Whether to skip, and a dict with ``should_skip`` and ``norm_squared``.

    Examples:
        >>> skip, report = fg.optim.skip_large_updates(np.array([3.0, 4.0]), 0, None, max_squared_norm=10.0)
        >>> bool(skip), float(report["norm_squared"])
        (True, 25.0)
    """
    squared = global_norm(updates) ** 2
    skip = np.logical_not(squared < max_squared_norm)
    return skip, {"should_skip": skip, "norm_squared": squared}


class _Accumulator:
    def __init__(
        self,
        inner: GradientTransformation,
        every: int | Schedule,
        mean: bool,
        skips: SkipTest | None,
        dtype: DTypeLike | None,
    ) -> None:
        self.inner, self.every, self.mean, self.skips, self.dtype = inner, every, mean, skips, dtype

    def init(self, params: Tree) -> Counters:
        state: dict[str, Tree] = {"mini_step": np.int64(0), "gradient_step": np.int64(0)}
        state["inner_opt_state"] = as_written(self.inner.init)(params)
        state["acc_grads"] = filled(dtype=self.dtype)(params)
        if self.skips:
            blank = tree.map(lambda p: np.zeros_like(p)[()] if is_differentiable(p) else None, params)
            state["skip_state"] = as_written(self.skips)(blank, np.int64(0), params)[1]
        return state

    def update(self, updates: Tree, state: Counters, params: Tree = None, **extras: object) -> tuple[Tree, Counters]:
        _, total = advance(lambda g, s: (g, s + g), updates, state["acc_grads"])
        seen, done = state["mini_step"] + 1, state["gradient_step"]
        due = seen >= (as_written(self.every)(weak(done)) if callable(self.every) else self.every)
        report = {}
        if self.skips:
            skip, report["skip_state"] = as_written(self.skips)(updates, done, params)
            if np.shape(skip) or dtype_of(skip).kind != "b":
                raise TypeError(f"should_skip_update_fn must give one boolean and a report, not {skip!r}")
            skipped: Array = np.logical_and(skip, True)
            due, seen = due & ~skipped, seen - skipped
            total = each(functools.partial(_chosen, skipped), state["acc_grads"], total)
        share = 1 / weak(np.maximum(seen, 1)) if self.mean else 1
        gradient = each(lambda s: share * s, total)
        if self.dtype is not None:
            gradient = each(lambda g, s: cast(s, widened(g)), updates, gradient)
        updates, inner = update_if(due, self.inner, gradient, state["inner_opt_state"], params, extras)
        total = each(functools.partial(_chosen, due, 0), total)
        counts = {"mini_step": seen * np.logical_not(due), "gradient_step": done + due}
        return updates, counts | {"inner_opt_state": inner, "acc_grads": total} | report


class Accumulating(GradientTransformation):
    """The optimiser that ``MultiSteps`` returns. It has the extra attributes of Optax's class of that name."""

    __slots__ = ()

    @property
    def inner_opt(self) -> GradientTransformation:
        return self.update.__self__.inner  # type: ignore[attr-defined]

    def has_updated(self, state: Counters) -> Array:
        """Whether the inner optimiser has been updated, and no gradient has been accumulated since."""
        return np.logical_and(state["mini_step"] == 0, state["gradient_step"] > 0)

    def gradient_transformation(self) -> GradientTransformation:
        return GradientTransformation(*self)


def MultiSteps(
    opt: GradientTransformation,
    every_k_schedule: int | Schedule,
    use_grad_mean: bool = True,
    should_skip_update_fn: SkipTest | None = None,
    accumulator_dtype: DTypeLike | None = None,
) -> Accumulating:
    """Accumulate gradients, and pass them to an optimiser on every k-th call. The other calls give zero updates.

    Args:
        opt: The inner optimiser.
        every_k_schedule: k, or a function from the number of inner updates so far to k.
        use_grad_mean: Whether to pass on the mean of the gradients, or else their sum.
        should_skip_update_fn: A function ``(grads, gradient_step, params)`` that returns ``(skip, report)``, such as
            `skip_not_finite`. A skipped gradient does not count towards k. The report is kept as
            ``state["skip_state"]``.
        accumulator_dtype: The dtype of the accumulator. By default it is that of the parameters, and at least float32.

    Returns:
        A `GradientTransformation` that also has ``has_updated(state)`` and ``inner_opt``.

    Examples:
        >>> opt = fg.optim.MultiSteps(fg.optim.sgd(1.0), 2)
        >>> first, state = opt.update(np.array([1.0]), opt.init(np.zeros(1)))
        >>> first, opt.update(np.array([3.0]), state)[0]
        (array([0.]), array([-2.]))
    """
    if not callable(every_k_schedule) and not (isinstance(every_k_schedule, int | np.integer) and every_k_schedule > 0):
        raise ValueError(f"every_k_schedule must be a positive integer or a schedule, not {every_k_schedule!r}")
    own = _Accumulator(opt, every_k_schedule, use_grad_mean, should_skip_update_fn, accumulator_dtype)
    return Accumulating(own.init, own.update)


def all_finite(updates: Tree) -> np.bool_:
    checks = [np.all(np.isfinite(g)) for g in tree.leaves(updates) if is_differentiable(g)]
    return functools.reduce(np.logical_and, checks, np.True_)


class _FiniteOnly:
    def __init__(self, inner: GradientTransformation, patience: int) -> None:
        self.inner, self.patience = inner, patience

    def init(self, params: Tree) -> Counters:
        counts = {"notfinite_count": np.int64(0), "last_finite": np.True_, "total_notfinite": np.int64(0)}
        return counts | {"inner_state": as_written(self.inner.init)(params)}

    def update(self, updates: Tree, state: Counters, params: Tree = None, **extras: object) -> tuple[Tree, Counters]:
        finite = all_finite(updates)
        failed = np.logical_not(finite)
        in_a_row = (state["notfinite_count"] + 1) * failed
        go = finite | (in_a_row > self.patience)
        updates, inner = update_if(go, self.inner, updates, state["inner_state"], params, extras)
        total = state["total_notfinite"] + failed
        counts = {"notfinite_count": in_a_row, "last_finite": finite, "total_notfinite": total}
        return updates, counts | {"inner_state": inner}


def apply_if_finite(inner: GradientTransformation, max_consecutive_errors: int) -> GradientTransformation:
    """Skip any gradient that holds a NaN or an infinity: the update is zero and the inner state is unchanged.

    Args:
        inner: The optimiser to protect.
        max_consecutive_errors: How many gradients in a row may be skipped. Further ones are applied, so that a run that
            has diverged does not stall unnoticed.

    Returns:
        A `GradientTransformation`. Its state has ``notfinite_count`` (in a row), ``last_finite``, ``total_notfinite``
        and ``inner_state``.

    Examples:
        >>> opt = fg.optim.apply_if_finite(fg.optim.sgd(0.1), 3)
        >>> updates, state = opt.update(np.array([1.0, np.nan]), opt.init(np.zeros(2)))
        >>> updates, int(state["total_notfinite"])
        (array([0., 0.]), 1)
    """
    own = _FiniteOnly(inner, max_consecutive_errors)
    return GradientTransformation(own.init, own.update)
