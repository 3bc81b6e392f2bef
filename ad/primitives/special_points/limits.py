"""A derivative as the limit of the derivatives at nearby points.

The point is approached along unrelated directions with shrinking steps, and the derivatives are extrapolated to a step
of 0 (Richardson extrapolation). Long steps come first, because a special case usually guards a formula that suffers
from cancellation near the point. The function's value is extrapolated too, and must match its value at the point.
Otherwise a kink or a narrow feature lies in between, and shorter steps are needed.
"""

import copy
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from flatgrad.ad.core import concrete
from flatgrad.ad.core.dtypes import finfo
from flatgrad.ad.core.errors import TraceError
from flatgrad.ad.core.history import is_differentiated
from flatgrad.ad.core.shapes import broadcasted
from flatgrad.ad.core.types import Value, Values
from flatgrad.ad.primitives.elementwise import converted
from flatgrad.ad.primitives.special_points.probe import direction

STEPS = [2.0**-k for k in (*range(4, 12), *range(13, 48, 2))]  # relative to each element of the point
_LONGER = (4, 64, 4096)  # multipliers of STEPS, for a function with cancellation even at the longest
_ORDER = 3  # the number of error terms that extrapolation eliminates
_ROUGH, _SETTLED, _EQUAL = 1e-3, 1e-6, 1e-5  # tolerances, relative to the derivative's size nearby
_FIRST = 8  # the number of steps within which a function of ordinary smoothness converges
_CLEAN = range(8, 13)  # steps short enough to reveal a singularity, but too long for rounding to fake one


Sampler = Callable[[float], tuple[Value, Value]]  # maps a step to the value and the derivative there


class Endless(Exception):
    """A loop does not terminate at a nearby point, because it misses the exact value at which it stops."""


class Derivative(NamedTuple):
    """Derivative arrays (``parts``), each paired with the function's value, which broadcasts to it."""

    values: Values
    parts: Values


def widened(x: Value) -> Value:
    return converted(x, np.result_type(x.dtype, np.float64))


def _joined(arrays: Values, like: Values) -> Value:
    parts = [broadcasted(widened(x), own.shape).reshape(-1) for x, own in zip(arrays, like, strict=True)]
    return np.concatenate(parts)


class _Extrapolation:
    """Neville's scheme on the last few terms of a sequence. ``change`` is how far the last term moved the estimate."""

    def __init__(self) -> None:
        self.row: list[Value] = []
        self.change: Any = np.inf

    def add(self, k: int, term: Value) -> Value:
        row = [term]
        for j, earlier in enumerate(self.row[:_ORDER], 1):
            row.append(row[-1] + (row[-1] - earlier) * (STEPS[k] / (STEPS[k - j] - STEPS[k])))
        self.change = np.abs(concrete(row[-1]) - concrete(self.row[-1])) if len(self.row) > _ORDER else np.inf
        self.row = row
        return row[-1]


class _Approach:
    """The approach to the point along one direction.

    Each element of the derivative ends with a ``limit`` and its ``error``, or as ``is_singular`` if it diverges or the
    function jumps, or as ``is_outside`` if the nearby points are outside the domain.

    An element is finished at the first step that does not improve it. Shorter steps would be dominated by rounding,
    which can look like convergence: where ``cos(x)`` rounds to 1, ``(1 - cos(x)) / x`` has a steady but wrong
    derivative.
    """

    def __init__(self, at: Sampler, value: Any, usual: Any, rounding: float) -> None:
        self._at, self._value, self._usual, self._rounding = at, value, usual, rounding
        self.limit: Value = np.zeros_like(usual)
        self.error, self.size = np.full(usual.shape, np.inf), np.zeros(usual.shape)
        self.is_outside, self.is_singular = np.ones(usual.shape, bool), np.zeros(usual.shape, bool)
        self.is_done = ~np.isfinite(value) | self.is_singular
        self._has_jumped: Any = False
        self._has_stalled: Any = np.False_  # whether the value has stopped converging
        walk = self._walk(1)
        if not any(self.is_done.all() for _ in itertools.islice(walk, _FIRST)):
            self._lengthen(self._has_stalled & ~(self.is_done | self._has_jumped | self.is_outside))
            any(self.is_done.all() for _ in ([] if self.is_done.all() else walk))
        self._lengthen(np.isfinite(self.error) & (self.error > _SETTLED * self.scale) & ~self.reaches(usual))

    @property
    def scale(self) -> Any:
        return np.maximum(self.size, np.abs(concrete(self.limit)))

    def _lengthen(self, wanted: Any) -> None:
        """Try longer steps for these elements."""
        for factor in _LONGER:
            if not wanted.any():
                return
            other = copy.copy(self)
            other.error, other.size, other.is_done = np.full_like(self.error, np.inf), 0 * self.size, ~wanted
            any(other.is_done.all() for _ in itertools.islice(other._walk(factor), _FIRST))
            is_better = wanted & other.is_done & self.agrees(other) & (other.error < self.error)
            for name in ("limit", "error", "size", "is_done"):
                setattr(self, name, np.where(is_better, getattr(other, name), getattr(self, name)))
            wanted = wanted & ~(self.is_done & (self.error <= _SETTLED * self.scale))

    def _walk(self, factor: float) -> Iterator[None]:
        """Take the steps in turn, scaled by ``factor``, and yield after each."""
        value, usual, values, parts = self._value, self._usual, _Extrapolation(), _Extrapolation()
        history, span, diverges, jumps = list[Value](), np.abs(value), np.True_, np.True_
        for k, step in enumerate(STEPS):
            (near, part), before = self._at(step * factor), values.change
            gap, estimate = np.abs(values.add(k, near) - value), parts.add(k, part)
            history = [*history[-2:], numbers := concrete(part)]
            is_inside = np.isfinite(near) & np.isfinite(numbers)
            self.is_outside = self.is_outside & ~is_inside
            if k <= _ORDER + 1 or not self.size.all():
                is_early = is_inside & ((k <= _ORDER + 1) | (self.size == 0))
                self.size = np.where(is_early, np.maximum(self.size, np.abs(numbers)), self.size)
            span = np.fmax(span, np.abs(near - value)) if k <= _ORDER + 1 else span
            if k > _ORDER:
                self._has_jumped = has_jumped = gap > 30 * (values.change + self._rounding * span)
                is_better = ~self.is_done & np.isfinite(values.change) & (parts.change < self.error)
                is_close = np.abs(concrete(estimate) - concrete(self.limit)) <= 10 * self.error
                is_better &= is_close | (self.error > _ROUGH * self.scale) | ~self._has_stalled
                self.limit = np.where(is_better, estimate, self.limit)
                self.error = np.where(has_jumped & ~self.is_done, np.inf, np.where(is_better, parts.change, self.error))
                self._has_stalled = self._has_stalled | (has_stalled := values.change >= before / 2)
                is_noise = has_stalled & (values.change <= 1e-6 * span)
                is_continuous, scale = ~has_jumped & (is_noise | (values.change <= 1e-13 * span)), self.scale
                has_ended = (self.error <= _SETTLED * scale) | (~is_better & (self.error <= _ROUGH * scale))
                self.is_done = self.is_done | (is_continuous & (has_ended | self.reaches(usual)))
                if k == _FIRST - 1:
                    early = estimate, parts.change
            if k in _CLEAN:
                diverges = diverges & (np.real((history[2] - history[1]) / (history[1] - history[0])) > 0.9)
            if k == _CLEAN[-1]:
                jumps, self.is_singular = self._has_jumped, diverges & ~self.is_done
                self.error = np.where(self.is_singular, np.inf, self.error)
                self.is_done = self.is_done | self.is_singular
            if k == len(STEPS) - 1:
                self._finish(jumps & self._has_jumped & ~self.is_done, gap <= _ROUGH * 2 * span, early, history)
            yield

    def _finish(self, jumps: Any, is_slight: Any, early: tuple[Value, Any], history: Values) -> None:
        """Settle the remaining elements.

        A slight jump is put down to a solver's tolerance, and a derivative that slowly nears the chain rule's, as a
        small power of the step does, is taken to reach it.
        """
        self.is_singular = self.is_singular | (jumps & ~is_slight)
        self.limit = np.where(jumps & is_slight, early[0], self.limit)
        self.error = np.where(jumps & is_slight, early[1], self.error)
        distances = [np.abs(own - self._usual) for own in history]
        creeps = (distances[-1] < 0.9 * distances[-2]) & (distances[-1] < 0.1 * self.size) & ~self.has_limit
        self.limit, self.error = np.where(creeps, self._usual, self.limit), np.where(creeps, 0, self.error)

    @property
    def has_limit(self) -> Any:
        return self.error <= _EQUAL * self.scale

    def reaches(self, other: Any) -> Any:
        """Whether the limit equals ``other`` within its error, provided that the error is small relative to this
        element or the others."""
        scale = self.scale
        is_known = self.error <= np.maximum(_ROUGH * scale, 1e-9 * self.size.max(initial=0))
        return is_known & (np.abs(concrete(self.limit) - other) <= _EQUAL * scale + 3 * self.error)

    def agrees(self, other: "_Approach") -> Any:
        """Whether two limits agree. The test is loose, because rounding can fake a small error estimate."""
        gap = np.abs(concrete(other.limit) - concrete(self.limit))
        return gap <= 10 * self.error + other.error + _ROUGH * self.scale

    def complete(self, other: "_Approach") -> None:
        """Use ``other`` where this approach is outside the domain.

        At the domain's edge, both directions lie on one side.
        """
        outside = self.is_outside
        for name in ("limit", "error", "size", "is_outside", "is_singular"):
            setattr(self, name, np.where(outside, getattr(other, name), getattr(self, name)))


class _Neighbourhood:
    """Evaluates the derivative around a point, with all its parts concatenated into one vector."""

    def __init__(self, derive: Callable[[Values], Derivative], point: Values, usual: Derivative) -> None:
        self.derive, self.point, self.like = derive, list(map(widened, point)), usual.parts
        self.is_scalar = all(x is usual.values[0] and not x.shape for x in usual.values)
        self.whole, self.value = _joined(usual.parts, self.like), self._value(usual)
        self.numbers = concrete(self.whole)
        self.rounding = 8 * max(finfo(x.dtype).eps for x in [*point, *usual.values])
        self.failures: list[Exception] = []

    def _value(self, found: Derivative) -> Any:
        return concrete(widened(found.values[0]) if self.is_scalar else _joined(found.values, self.like))

    def approach(self, number: int, *signs: int) -> _Approach:
        """Approach along direction ``number``, with ``signs`` repeated cyclically over the elements of the point."""
        starts = list(itertools.accumulate((x.size for x in self.point), initial=0))
        turns = np.tile(signs, starts[-1])
        steps = [
            turns[start : start + x.size].reshape(x.shape) * direction(concrete(x), 2 * start + 7 * number)
            for x, start in zip(self.point, starts, strict=False)
        ]

        def at(step: float) -> tuple[Value, Value]:
            try:
                near = self.derive([x + step * own for x, own in zip(self.point, steps, strict=True)])
                return self._value(near), _joined(near.parts, self.like)
            except (TraceError, MemoryError, Endless):
                raise
            except Exception as error:  # the function raises at this point
                self.failures.append(error)
                return np.full_like(self.value, np.nan), np.full_like(self.numbers, np.nan)

        return _Approach(at, self.value, self.numbers, self.rounding)

    def limit(self, is_nested: bool, where: str) -> Value:
        numbers, first = self.numbers, self.approach(0, 1)
        keeps = ~np.isfinite(self.value) | first.is_singular | (first.reaches(numbers) & (not is_nested))
        if keeps.all():
            return self.whole
        second = self.approach(1, -1)
        if (second.is_outside & ~first.is_outside & ~keeps).any():
            second.complete(self.approach(1, 1))
        if (first.is_outside & ~second.is_outside & ~keeps).any():
            first.complete(self.approach(0, -1))
        both = first.has_limit & second.has_limit
        is_found = both & first.agrees(second) & ~keeps
        if is_found.any() and sum(x.size for x in self.point) > 1:
            third = self.approach(2, 1, -1)
            is_found &= ~third.has_limit | third.agrees(first)
        # If the comparison only guards an error, the function is undefined at all nearby points.
        is_alone = first.is_outside & second.is_outside & (len(self.failures) >= 2 * len(STEPS))
        has_none = first.is_singular | second.is_singular | is_alone | (both & ~first.agrees(second))
        has_none |= first.is_outside & second.is_outside & np.isnan(numbers)  # the NaN is warning enough
        if not (keeps | both | first.reaches(numbers) | second.reaches(numbers)).all() and not has_none.any():
            cause = f"the function raises {self.failures[-1]!r} there" if self.failures else "they do not converge"
            raise TraceError(
                f"{where} finds two numbers exactly equal, where the chain rule may not give the derivative. Nor do "
                f"nearby points: {cause}. Start a little away from this point, or give the function a rule with "
                "custom_jvp"
            )
        return np.where(is_found, (first.limit + second.limit) / 2, self.whole)


def limit_at(derive: Callable[[Values], Derivative], point: Values, usual: Derivative, where: str) -> list[Value]:
    """The derivative at a point with a tie.

    Where the function is not differentiable, the chain rule's ``usual`` is kept.
    """
    # The chain rule's value may be right at this point alone, so its own derivative may be wrong. An outer derivative
    # with respect to the whole point detects that itself.
    is_nested = any(map(is_differentiated, [*usual.values, *usual.parts])) and not all(map(is_differentiated, point))
    try:
        with np.errstate(all="ignore"):
            whole = _Neighbourhood(derive, point, usual).limit(is_nested, where)
    except Endless:
        return list(usual.parts)
    edges = list(itertools.accumulate((x.size for x in usual.parts), initial=0))
    pieces = zip(usual.parts, edges, edges[1:], strict=False)
    return [converted(whole[start:stop].reshape(x.shape)[()], x.dtype) for x, start, stop in pieces]
