"""Schedules: functions of a step that counts from 0. The step may be traced, or an array of steps."""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Literal

import numpy as np

from flatgrad.ad.core.types import Array, Scalar
from flatgrad.ad.python import as_written
from flatgrad.ad.transforms.derivatives import weak
from flatgrad.ad.transforms.transformed import picklable
from flatgrad.optim.base import Schedule


def _schedule(function: Schedule) -> Schedule:
    """Evaluate in float64. A scalar result is weakly typed, so it does not promote the updates."""

    @functools.wraps(function)
    def schedule(step: Scalar) -> Scalar:
        value = function(np.multiply(step, 1.0, dtype=np.float64))
        return value if np.ndim(value) else weak(value)

    return schedule


def _require_positive(**values: float) -> None:
    for name, value in values.items():
        if not value > 0:
            raise ValueError(f"{name} must be positive, not {value}")


def _half_cosine(fraction: Array) -> Array:
    """From 1 down to 0 as the fraction goes from 0 to 1."""
    return (1 + np.cos(np.pi * fraction)) / 2


@picklable
def constant_schedule(value: float) -> Schedule:
    """Make a schedule that has the same value at every step.

    Args:
        value: That value.

    Returns:
        A schedule: a function from the step, counted from 0, to the value.

    Examples:
        >>> fg.optim.constant_schedule(0.1)(np.arange(3)).round(3)
        array([0.1, 0.1, 0.1])
    """
    return _schedule(lambda step: value + 0 * step)


@picklable
def polynomial_schedule(
    init_value: float, end_value: float, power: float, transition_steps: int, transition_begin: int = 0
) -> Schedule:
    """Make a polynomial transition from one value to another.

    The value is ``end_value + (init_value - end_value) * (1 - x)**power``, where x goes from 0 to 1.

    Args:
        init_value: The value at step 0.
        end_value: The final value.
        power: The degree of the polynomial.
        transition_steps: The length of the transition, in steps. With 0, the value stays at ``init_value``.
        transition_begin: The step at which the transition starts. Until then the value is ``init_value``.

    Returns:
        A schedule: a function from the step, counted from 0, to the value.

    Examples:
        >>> fg.optim.polynomial_schedule(1.0, 0.0, 2, 4)(np.arange(5)).round(3)
        array([1.   , 0.562, 0.25 , 0.062, 0.   ])
    """
    if transition_steps == 0:
        return constant_schedule(init_value)
    _require_positive(transition_steps=transition_steps)

    def schedule(step: Array) -> Array:
        remaining = 1 - np.clip((step - transition_begin) / transition_steps, 0, 1)
        return end_value + (init_value - end_value) * remaining**power

    return _schedule(schedule)


@picklable
def linear_schedule(init_value: float, end_value: float, transition_steps: int, transition_begin: int = 0) -> Schedule:
    """Make a straight line from ``init_value`` to ``end_value``, after which the value is constant.

    Args:
        init_value: The value at step 0.
        end_value: The final value.
        transition_steps: The length of the transition, in steps. With 0, the value stays at ``init_value``.
        transition_begin: The step at which the transition starts. Until then the value is ``init_value``.

    Returns:
        A schedule: a function from the step, counted from 0, to the value.

    Examples:
        >>> fg.optim.linear_schedule(1.0, 0.0, 4)(np.arange(6)).round(3)
        array([1.  , 0.75, 0.5 , 0.25, 0.  , 0.  ])
    """
    return polynomial_schedule(init_value, end_value, 1, transition_steps, transition_begin)


@picklable
def exponential_decay(
    init_value: float,
    transition_steps: int,
    decay_rate: float,
    transition_begin: int = 0,
    staircase: bool = False,
    end_value: float | None = None,
) -> Schedule:
    """Make the schedule ``init_value * decay_rate ** (step / transition_steps)``.

    Args:
        init_value: The value at step 0.
        transition_steps: The number of steps over which the value is multiplied by ``decay_rate``.
        decay_rate: That factor, which must be positive. Above 1, the value grows.
        transition_begin: The step at which the decay starts, and from which ``step`` is counted.
        staircase: Whether to round the exponent down, so that the value changes in jumps.
        end_value: A bound at which the decay or the growth stops, or None.

    Returns:
        A schedule: a function from the step, counted from 0, to the value.

    Examples:
        >>> fg.optim.exponential_decay(1.0, 2, 0.5)(np.arange(5)).round(3)
        array([1.   , 0.707, 0.5  , 0.354, 0.25 ])
    """
    _require_positive(transition_steps=transition_steps, decay_rate=decay_rate)

    def schedule(step: Array) -> Array:
        power = np.maximum(step - transition_begin, 0) / transition_steps
        value = init_value * decay_rate ** (np.floor(power) if staircase else power)
        return value if end_value is None else (np.maximum if decay_rate < 1 else np.minimum)(value, end_value)

    return _schedule(schedule)


@picklable
def cosine_decay_schedule(init_value: float, decay_steps: int, alpha: float = 0.0, exponent: float = 1.0) -> Schedule:
    """Make a cosine decay from ``init_value`` to ``alpha * init_value``.

    The value is ``init_value * (alpha + (1 - alpha) * c**exponent)``, where
    ``c = (1 + cos(π * min(step / decay_steps, 1))) / 2``.

    Args:
        init_value: The value at step 0.
        decay_steps: The length of the decay, in steps.
        alpha: The final value, as a fraction of ``init_value``.
        exponent: The power to which the half cosine is raised.

    Returns:
        A schedule: a function from the step, counted from 0, to the value.

    Examples:
        >>> fg.optim.cosine_decay_schedule(1.0, 4)(np.arange(5)).round(3)
        array([1.   , 0.854, 0.5  , 0.146, 0.   ])
    """
    _require_positive(decay_steps=decay_steps)
    return _schedule(
        lambda step: init_value * (alpha + (1 - alpha) * _half_cosine(np.minimum(step / decay_steps, 1)) ** exponent)
    )


@picklable
def join_schedules(schedules: Sequence[Schedule], boundaries: Sequence[int]) -> Schedule:
    """Run several schedules one after another.

    Args:
        schedules: The schedules. Each counts its steps from the boundary at which it takes over.
        boundaries: The steps at which the next schedule takes over, in ascending order; one fewer than the schedules.

    Returns:
        A schedule: a function from the step, counted from 0, to the value.

    Examples:
        >>> parts = [fg.optim.constant_schedule(1.0), fg.optim.linear_schedule(0.5, 0.0, 2)]
        >>> fg.optim.join_schedules(parts, [2])(np.arange(5))
        array([1.  , 1.  , 0.5 , 0.25, 0.  ])
    """
    if len(schedules) != len(boundaries) + 1 or list(boundaries) != sorted(boundaries):
        raise ValueError(f"{len(schedules)} schedules need {len(schedules) - 1} rising boundaries, not {boundaries}")

    def schedule(step: Array) -> Scalar:
        value = as_written(schedules[0])(step)
        for boundary, later in zip(boundaries, schedules[1:], strict=True):
            value = np.where(step < boundary, value, as_written(later)(np.maximum(step - boundary, 0)))
        return value

    return _schedule(schedule)


@picklable
def warmup_cosine_decay_schedule(
    init_value: float,
    peak_value: float,
    warmup_steps: int,
    decay_steps: int,
    end_value: float = 0.0,
    exponent: float = 1.0,
) -> Schedule:
    """Make a linear warm-up to ``peak_value``, followed by a cosine decay.

    Args:
        init_value: The value at step 0.
        peak_value: The largest value.
        warmup_steps: The length of the warm-up, in steps.
        decay_steps: The length of the whole schedule, including the warm-up.
        end_value: The final value.
        exponent: The power to which the half cosine is raised.

    Returns:
        A schedule: a function from the step, counted from 0, to the value.

    Examples:
        >>> fg.optim.warmup_cosine_decay_schedule(0.0, 1.0, 2, 6)(np.arange(7)).round(3)
        array([0.   , 0.5  , 1.   , 0.854, 0.5  , 0.146, 0.   ])
    """
    if decay_steps <= warmup_steps:
        raise ValueError(f"decay_steps ({decay_steps}) includes warmup_steps ({warmup_steps}), so it must be larger")
    decay = cosine_decay_schedule(
        peak_value, decay_steps - warmup_steps, peak_value and end_value / peak_value, exponent
    )
    return join_schedules([linear_schedule(init_value, peak_value, warmup_steps), decay], [warmup_steps])


def _corners(init_value: float, boundaries_and_scales: Mapping[int, float] | None) -> tuple[list[int], list[float]]:
    """The sorted boundaries, and the initial value followed by the value at each boundary."""
    pairs = sorted((boundaries_and_scales or {}).items())
    if any(scale < 0 for _, scale in pairs):
        raise ValueError(f"the scales must not be negative: {boundaries_and_scales}")
    values = itertools.accumulate((scale for _, scale in pairs), lambda value, scale: value * scale, initial=init_value)
    return [boundary for boundary, _ in pairs], list(values)


@picklable
def piecewise_constant_schedule(
    init_value: float, boundaries_and_scales: Mapping[int, float] | None = None
) -> Schedule:
    """Make a step function that is multiplied by a factor at each of the given steps.

    Args:
        init_value: The value at step 0.
        boundaries_and_scales: A dict from a step to the factor by which the value is multiplied there.

    Returns:
        A schedule: a function from the step, counted from 0, to the value.

    Examples:
        >>> fg.optim.piecewise_constant_schedule(1.0, {2: 0.5})(np.arange(4)).round(3)
        array([1. , 1. , 0.5, 0.5])
    """
    boundaries, values = _corners(init_value, boundaries_and_scales)
    return join_schedules([constant_schedule(value) for value in values], boundaries)


@picklable
def piecewise_interpolate_schedule(
    interpolate_type: Literal["linear", "cosine"],
    init_value: float,
    boundaries_and_scales: Mapping[int, float] | None = None,
) -> Schedule:
    """Interpolate between the values that `piecewise_constant_schedule` takes at its boundaries.

    Args:
        interpolate_type: ``"linear"`` for straight lines, or ``"cosine"`` for half cosine waves.
        init_value: The value at step 0.
        boundaries_and_scales: A dict from a step to the factor by which the value is multiplied there.

    Returns:
        A schedule: a function from the step, counted from 0, to the value.

    Examples:
        >>> fg.optim.piecewise_interpolate_schedule("linear", 1.0, {2: 0.5})(np.arange(4)).round(3)
        array([1.  , 0.75, 0.5 , 0.5 ])
    """
    if interpolate_type not in ("linear", "cosine"):
        raise ValueError(f"interpolate_type must be 'linear' or 'cosine', not {interpolate_type!r}")
    shape = _half_cosine if interpolate_type == "cosine" else lambda fraction: 1 - fraction
    boundaries, values = _corners(init_value, boundaries_and_scales)

    def segment(start: float, end: float, steps: int) -> Schedule:
        return lambda step: end + (start - end) * shape(step / max(steps, 1))

    lengths = [b - a for a, b in itertools.pairwise([0, *boundaries])]
    return join_schedules([*map(segment, values, values[1:], lengths), constant_schedule(values[-1])], boundaries)


@picklable
def cosine_onecycle_schedule(
    transition_steps: int,
    peak_value: float,
    pct_start: float = 0.3,
    div_factor: float = 25.0,
    final_div_factor: float = 1e4,
) -> Schedule:
    """Make a one-cycle schedule of two half cosine waves: up to the peak, and down to the final value.

    Args:
        transition_steps: The length of the cycle, in steps.
        peak_value: The largest value.
        pct_start: The fraction of the cycle at which the peak lies.
        div_factor: The peak over the initial value.
        final_div_factor: The initial value over the final value.

    Returns:
        A schedule: a function from the step, counted from 0, to the value.

    Examples:
        >>> fg.optim.cosine_onecycle_schedule(5, 1.0, pct_start=0.4)(np.arange(6)).round(3)
        array([0.04, 0.52, 1.  , 0.75, 0.25, 0.  ])
    """
    _require_positive(transition_steps=transition_steps)
    scales = {int(pct_start * transition_steps): div_factor, transition_steps: 1 / (div_factor * final_div_factor)}
    return piecewise_interpolate_schedule("cosine", peak_value / div_factor, scales)


@picklable
def linear_onecycle_schedule(
    transition_steps: int,
    peak_value: float,
    pct_start: float = 0.3,
    pct_final: float = 0.85,
    div_factor: float = 25.0,
    final_div_factor: float = 1e4,
) -> Schedule:
    """Make a one-cycle schedule of three lines: up to the peak, back to the start, and down to the final value.

    Args:
        transition_steps: The length of the cycle, in steps.
        peak_value: The largest value.
        pct_start: The fraction of the cycle at which the peak lies.
        pct_final: The fraction of the cycle at which the value is back at its start.
        div_factor: The peak over the initial value.
        final_div_factor: The initial value over the final value.

    Returns:
        A schedule: a function from the step, counted from 0, to the value.

    Examples:
        >>> fg.optim.linear_onecycle_schedule(5, 1.0, pct_start=0.4)(np.arange(6)).round(3)
        array([0.04, 0.52, 1.  , 0.52, 0.04, 0.  ])
    """
    _require_positive(transition_steps=transition_steps)
    up, down = int(pct_start * transition_steps), int(pct_final * transition_steps)
    scales = {up: div_factor, down: 1 / div_factor, transition_steps: 1 / final_div_factor}
    return piecewise_interpolate_schedule("linear", peak_value / div_factor, scales)


def _cycle(
    low: float, high: float, period: float, wave: Callable[[Array], Scalar], amplitude: Callable[[Array], Scalar]
) -> Schedule:
    """low + (high - low) amplitude(step) wave(phase), with the phase in [0, 1)."""
    _require_positive(period=period)
    return _schedule(lambda step: low + (high - low) * amplitude(step) * wave(step % period / period))


def _arch(phase: Array) -> Array:
    return np.sin(np.pi * phase)


def _tent(phase: Array) -> Array:
    return 1 - abs(2 * phase - 1)


@picklable
def sin(low: float, high: float, period: float) -> Schedule:
    """Make a cyclic schedule of sine arches: ``low + (high - low) * abs(sin(π * step / period))``.

    Args:
        low: The smallest value.
        high: The largest value.
        period: The length of one cycle, in steps.

    Returns:
        A schedule: a function from the step, counted from 0, to the value.

    Examples:
        >>> fg.optim.sin(0.0, 1.0, 4)(np.arange(5)).round(3)
        array([0.   , 0.707, 1.   , 0.707, 0.   ])
    """
    return _cycle(low, high, period, _arch, lambda step: 1)


@picklable
def sin_decay2(low: float, high: float, period: float) -> Schedule:
    """Make a `sin` schedule whose range is halved after each period.

    Args:
        low: The smallest value.
        high: The top of the range, before any decay.
        period: The length of one cycle, in steps.

    Returns:
        A schedule: a function from the step, counted from 0, to the value.

    Examples:
        >>> fg.optim.sin_decay2(0.0, 1.0, 2)(np.arange(6)).round(3)
        array([0.  , 1.  , 0.  , 0.5 , 0.  , 0.25])
    """
    return _cycle(low, high, period, _arch, lambda step: 0.5 ** (step // period))


@picklable
def sin_exp(low: float, high: float, period: float, decay: float) -> Schedule:
    """Make a `sin` schedule whose range is multiplied by ``decay`` at every step.

    Args:
        low: The smallest value.
        high: The top of the range, before any decay.
        period: The length of one cycle, in steps.
        decay: The factor for each step.

    Returns:
        A schedule: a function from the step, counted from 0, to the value.

    Examples:
        >>> fg.optim.sin_exp(0.0, 1.0, 2, 0.9)(np.arange(6)).round(3)
        array([0.   , 0.9  , 0.   , 0.729, 0.   , 0.59 ])
    """
    return _cycle(low, high, period, _arch, lambda step: decay**step)


@picklable
def triangle(low: float, high: float, period: float) -> Schedule:
    """Make a cyclic schedule that goes linearly from ``low`` up to ``high`` and back in each period.

    Args:
        low: The smallest value.
        high: The largest value.
        period: The length of one cycle, in steps.

    Returns:
        A schedule: a function from the step, counted from 0, to the value.

    Examples:
        >>> fg.optim.triangle(0.0, 1.0, 4)(np.arange(5)).round(3)
        array([0. , 0.5, 1. , 0.5, 0. ])
    """
    return _cycle(low, high, period, _tent, lambda step: 1)


@picklable
def triangle_decay2(low: float, high: float, period: float) -> Schedule:
    """Make a `triangle` schedule whose range is halved after each period.

    Args:
        low: The smallest value.
        high: The top of the range, before any decay.
        period: The length of one cycle, in steps.

    Returns:
        A schedule: a function from the step, counted from 0, to the value.

    Examples:
        >>> fg.optim.triangle_decay2(0.0, 1.0, 2)(np.arange(6)).round(3)
        array([0.  , 1.  , 0.  , 0.5 , 0.  , 0.25])
    """
    return _cycle(low, high, period, _tent, lambda step: 0.5 ** (step // period))


@picklable
def triangle_exp(low: float, high: float, period: float, decay: float) -> Schedule:
    """Make a `triangle` schedule whose range is multiplied by ``decay`` at every step.

    Args:
        low: The smallest value.
        high: The top of the range, before any decay.
        period: The length of one cycle, in steps.
        decay: The factor for each step.

    Returns:
        A schedule: a function from the step, counted from 0, to the value.

    Examples:
        >>> fg.optim.triangle_exp(0.0, 1.0, 2, 0.9)(np.arange(6)).round(3)
        array([0.   , 0.9  , 0.   , 0.729, 0.   , 0.59 ])
    """
    return _cycle(low, high, period, _tent, lambda step: decay**step)


@picklable
def cosine_restarts(low: float, high: float, period: float) -> Schedule:
    """Make a cosine decay from ``high`` towards ``low`` that restarts after each period.

    Args:
        low: The smallest value.
        high: The largest value.
        period: The length of one cycle, in steps.

    Returns:
        A schedule: a function from the step, counted from 0, to the value.

    Examples:
        >>> fg.optim.cosine_restarts(0.0, 1.0, 3)(np.arange(6)).round(3)
        array([1.  , 0.75, 0.25, 1.  , 0.75, 0.25])
    """
    return _cycle(low, high, period, _half_cosine, lambda step: 1)
