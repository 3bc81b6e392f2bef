"""The stops that are known before a solve starts, preset events and ``tstops``, sorted by time."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from flatgrad.ad import asarray, cond, stop_gradient
from flatgrad.ad.extension import Array, ArrayLike, Tree, check, tree
from flatgrad.ode.problem import Problem, UserFunction, as_times, rounding


@dataclass(frozen=True, eq=False)
class PresetTimeCallback:
    """An event at each of some given times.

    Equal times all fire, in the order given. Times outside the span never fire, so infinity can pad a batch. A save at
    the time of an event records the state before the effect.

    Args:
        times: The times, of shape ``(events,)``, in any order.
        affect: ``affect(t, u, p)``, which returns the new state or edits ``u`` in place.
        values: An array, or a dict of arrays, with the events on axis 0. If it is given, ``affect`` gets the entry for
            its event as a fourth argument.

    Examples:
        >>> doses = fg.ode.PresetTimeCallback([1.0, 2.0], lambda t, u, p, dose: u + dose, values=[10.0, 5.0])
        >>> fg.ode.solve(lambda t, u, p: 0 * u, 0.0, (0, 3), saveat=[1, 2, 3], callbacks=[doses]).u
        array([ 0., 10., 15.])
    """

    times: ArrayLike
    affect: UserFunction
    values: Tree = None

    def __post_init__(self) -> None:
        if not callable(self.affect):
            raise TypeError("PresetTimeCallback takes the times, then the function affect(t, u, p)")


def _columns(values: Tree, count: int) -> Tree:
    """The values of a callback as a tree of arrays with one row per event."""

    def column(leaf: Tree) -> Array:
        array = asarray(leaf)
        if array.shape[:1] != (count,) and (array.shape or count != 1):
            raise ValueError(f"values: expected one entry for each of the {count} times, found shape {array.shape}")
        return array if array.shape else array[None]

    def is_column(node: Tree) -> bool:
        return type(node) in (list, tuple)

    return tree.map(column, values, is_leaf=is_column)


class TimeWindow(NamedTuple):
    """The interval to which the times passed to f are clamped. f may jump at a stop, so it must see only one side."""

    earliest: Array
    latest: Array

    def confine(self, t: Array) -> Array:
        return t + stop_gradient(np.minimum(np.maximum(t, self.earliest), self.latest) - t)


class Schedule:
    """The stops of a solve. A ``position`` indexes them in order of time. Those outside the span come last, at
    infinity."""

    def __init__(self, problem: Problem, callbacks: Sequence[PresetTimeCallback], tstops: ArrayLike) -> None:
        given = [*(as_times(c.times, "times") for c in callbacks), as_times(tstops, "tstops")]
        self.problem, self.callbacks = problem, callbacks
        self.edges = list(itertools.accumulate((len(times) for times in given), initial=0))
        self.values = [_columns(c.values, len(times)) for c, times in zip(callbacks, given, strict=False)]
        self.rounding = max(map(rounding, given))
        times = np.concatenate([*(problem.snapped(times) for times in given), [np.inf]])
        check(times == times, "an event time or a time in tstops is NaN; pad with infinity instead")
        times = np.where((times >= problem.t0) & (times <= problem.t1), times, np.inf)
        self.order = asarray(np.argsort(times, kind="stable"))
        self.times = asarray(times)[self.order]

    def __len__(self) -> int:
        return self.edges[-1]

    def margin(self, t: Array) -> Array:
        """How far from a stop a time must be for f to tell on which side it is."""
        return self.rounding * np.abs(stop_gradient(t)) + np.finfo(np.float32).tiny

    def is_event(self, position: Array) -> Array:
        return self.order[position] < self.edges[-2]

    def apply(self, position: Array, t: Array, u: Array) -> Array:
        """The state after the stop at this position."""
        index = self.order[position]
        for callback, values, (start, end) in zip(
            self.callbacks, self.values, itertools.pairwise(self.edges), strict=False
        ):
            if start < end:
                effect = functools.partial(self._effect, callback, values, index - start, t)
                u = cond((start <= index) & (index < end), effect, lambda u: u, u)
        return u

    def _effect(self, callback: PresetTimeCallback, values: Tree, i: Array, t: Array, u: Array) -> Array:
        extra = [] if values is None else [tree.map(lambda column: column[i].copy(), values)]
        return self.problem.effect(callback.affect, t, u, *extra)
