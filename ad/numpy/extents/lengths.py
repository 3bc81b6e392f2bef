"""Slice and index arithmetic on one axis, where any of the numbers may be traced, and loops over such axes."""

import math
from collections.abc import Callable, Sequence
from typing import TypeGuard

import numpy as np

from flatgrad.ad.compiler.graph import sweeps
from flatgrad.ad.core import Tracer, concrete, refuse, state, with_weak
from flatgrad.ad.core.errors import user_line
from flatgrad.ad.core.types import Shape, Value
from flatgrad.ad.numpy.integers import Fact, Integer, fact_of, greatest, integer, least, with_fact, within
from flatgrad.ad.primitives.effects import Guard, Miss, in_batch, require
from flatgrad.ad.primitives.elementwise import where

Element = Callable[..., Value]  # maps one index per run-time axis to the subarray over the static axes
_MIN_CAPACITY = 64  # the least capacity for a length with no known bound
_GUESSED_CAPACITY = 256
_UNBOUNDED = 2**30


def is_traced(length: Integer) -> TypeGuard[Value]:
    return isinstance(length, Tracer)


def as_value(n: Integer) -> Value:
    return with_weak(n, False)


def bound(length: Integer) -> int:
    """The capacity of a buffer for this length.

    If the length has no known bound, jit specialises on the next power of two. Inside a compiled loop or branch it
    guesses a capacity under a guard, and if that fails Python runs the loop or branch.
    """
    high = fact_of(length).high
    if high >= _UNBOUNDED and isinstance(length, Tracer):
        digits = np.ceil(np.log2(np.maximum(as_value(length), _MIN_CAPACITY))).astype(np.int64)
        if (found := state.traces[0].specialise(digits)) is not None and 2 ** int(found) < _UNBOUNDED:
            return 2 ** int(found)
        error = refuse(
            "needs a buffer for an array whose length is traced and has no bound. Take it as a slice of an array of "
            "fixed length, or name the length in jit's static_argnums"
        )
        if not state.traces[0].observes or found is not None:
            raise error
        state.refusal = None
        lines = tuple(own.line for own in state.traces if own.line and own.level <= length.owner.level)
        require(as_value(length) <= _GUESSED_CAPACITY, Guard(lambda batch_index: error, Miss(lines)))
        if length.owner is state.stage:  # so the guard comes before every further use
            length.fact = fact_of(length)._replace(high=_GUESSED_CAPACITY)
        return _GUESSED_CAPACITY
    return max(int(high), 0)


def has_bound(length: Integer) -> bool:
    return fact_of(length).high < _UNBOUNDED


def counter_of(i: Value, length: Integer) -> Value:
    return with_fact(i, Fact.between(0, max(fact_of(length).high - 1, 0)))


def _from_start(position: Integer, length: Integer) -> Integer:
    if within(position, 0, math.inf):
        return position
    if within(position, -math.inf, -1):
        return position + length
    return where(position < 0, position + length, position)


def step_of(part: slice) -> int:
    step = 1 if part.step is None else int(concrete(as_value(integer(part.step))))
    if not step:
        raise ValueError("slice step cannot be zero")
    return step


def count_of(start: Integer, stop: Integer, step: int) -> Integer:
    """``len(range(start, stop, step))``."""
    span = greatest(stop - start if step > 0 else start - stop, 0)
    return span if abs(step) == 1 else (span + (abs(step) - 1)) // abs(step)


def sliced(part: slice, length: Integer) -> tuple[Integer, int, Integer]:
    """The start, step and length of a slice, clipped as Python does."""
    step = step_of(part)
    low, high = (0, length) if step > 0 else (-1, length - 1)

    def end(given: object, default: Integer) -> Integer:
        return default if given is None else least(greatest(_from_start(integer(given), length), low), high)

    start = end(part.start, low if step > 0 else high)
    return start, step, count_of(start, end(part.stop, high if step > 0 else low), step)


def position(index: Integer, length: Integer, axis: int) -> Integer:
    """Check an index against the bounds, and convert a negative one to count from the start."""
    if within(index, 0, math.inf) and fact_of(length).minus(fact_of(index)).low > 0:
        return index
    line = user_line()

    def error(batch_index: Shape, found: int, size: int) -> IndexError:
        return IndexError(
            f"{line}: index {found} is out of bounds for axis {axis} with size {size}{in_batch(batch_index)}"
        )

    if not is_traced(index) and not is_traced(length) and not -length <= index < length:
        raise error((), int(index), int(length))
    require(as_value((index >= -length) & (index < length)), error, as_value(index), as_value(length))
    found = _from_start(index, length)
    return with_fact(found, Fact.between(0, fact_of(length).high - 1)) if is_traced(found) else found


def require_equal(found: Integer, wanted: Integer, or_one: bool = False) -> None:
    line = user_line()

    def error(batch_index: Shape, a: int, b: int) -> ValueError:
        return ValueError(f"{line}: operands have the lengths {a} and {b}, which do not match{in_batch(batch_index)}")

    ok = (found == wanted) | (found == 1) if or_one else found == wanted
    require(as_value(ok), error, as_value(found), as_value(wanted))


def sweep(lengths: Sequence[Integer], sizes: Sequence[int] | None = None) -> sweeps.SerialSweep:
    """A loop nest over all indices below ``lengths``, which the compiler generates.

    ``sizes`` are their upper bounds.
    """
    return sweeps.planned(lengths, sizes or [bound(n) if has_bound(n) else None for n in lengths], counter_of)
