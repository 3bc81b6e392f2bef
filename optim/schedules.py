"""Functions of a step that starts at 0. The step may be traced, or an array of steps."""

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
    """Work in float64, and let the value at one step promote as a Python number does."""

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
    """``value`` at every step."""
    return _schedule(lambda step: value + 0 * step)


@picklable
def polynomial_schedule(
    init_value: float, end_value: float, power: float, transition_steps: int, transition_begin: int = 0
) -> Schedule:
    """end + (init - end) (1 - x)^power, as x goes from 0 to 1 over ``transition_steps``; constant if those are 0."""
    if transition_steps == 0:
        return constant_schedule(init_value)
    _require_positive(transition_steps=transition_steps)

    def schedule(step: Array) -> Array:
        remaining = 1 - np.clip((step - transition_begin) / transition_steps, 0, 1)
        return end_value + (init_value - end_value) * remaining**power

    return _schedule(schedule)


@picklable
def linear_schedule(init_value: float, end_value: float, transition_steps: int, transition_begin: int = 0) -> Schedule:
    """A straight line from ``init_value`` to ``end_value``, where it stays.

    >>> linear_schedule(1.0, 0.0, 4)(np.arange(6))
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
    """init decay_rate^(step / transition_steps), in whole powers if ``staircase``, as far as ``end_value``."""
    _require_positive(transition_steps=transition_steps, decay_rate=decay_rate)

    def schedule(step: Array) -> Array:
        power = np.maximum(step - transition_begin, 0) / transition_steps
        value = init_value * decay_rate ** (np.floor(power) if staircase else power)
        return value if end_value is None else (np.maximum if decay_rate < 1 else np.minimum)(value, end_value)

    return _schedule(schedule)


@picklable
def cosine_decay_schedule(init_value: float, decay_steps: int, alpha: float = 0.0, exponent: float = 1.0) -> Schedule:
    """Half a cosine wave, raised to ``exponent``, from ``init_value`` down to ``alpha`` times that.

    >>> cosine_decay_schedule(0.2, 6)(3)
    0.1
    """
    _require_positive(decay_steps=decay_steps)
    return _schedule(
        lambda step: init_value * (alpha + (1 - alpha) * _half_cosine(np.minimum(step / decay_steps, 1)) ** exponent)
    )


@picklable
def join_schedules(schedules: Sequence[Schedule], boundaries: Sequence[int]) -> Schedule:
    """Each schedule in turn. The next takes over at each boundary, and counts its steps from there."""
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
    """A line up to ``peak_value``, then half a cosine wave down. ``decay_steps`` includes the warm-up."""
    if decay_steps <= warmup_steps:
        raise ValueError(f"decay_steps ({decay_steps}) includes warmup_steps ({warmup_steps}), so it must be larger")
    decay = cosine_decay_schedule(
        peak_value, decay_steps - warmup_steps, peak_value and end_value / peak_value, exponent
    )
    return join_schedules([linear_schedule(init_value, peak_value, warmup_steps), decay], [warmup_steps])


def _corners(init_value: float, boundaries_and_scales: Mapping[int, float] | None) -> tuple[list[int], list[float]]:
    pairs = sorted((boundaries_and_scales or {}).items())
    if any(scale < 0 for _, scale in pairs):
        raise ValueError(f"the scales must not be negative: {boundaries_and_scales}")
    values = itertools.accumulate((scale for _, scale in pairs), lambda value, scale: value * scale, initial=init_value)
    return [boundary for boundary, _ in pairs], list(values)


@picklable
def piecewise_constant_schedule(
    init_value: float, boundaries_and_scales: Mapping[int, float] | None = None
) -> Schedule:
    """``init_value``, multiplied by each scale from its step on.

    >>> piecewise_constant_schedule(1.0, {2: 0.5})(np.arange(4))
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
    """Lines or half cosine waves through the corners of ``piecewise_constant_schedule``."""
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
    """Cosine waves from peak / div_factor up to the peak, and down to the start over ``final_div_factor``."""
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
    """Lines from peak / div_factor up to the peak, back to the start, and down to that over ``final_div_factor``."""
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
    """low + (high - low) |sin(π step / period)|."""
    return _cycle(low, high, period, _arch, lambda step: 1)


@picklable
def sin_decay2(low: float, high: float, period: float) -> Schedule:
    """``sin`` with its range halved after each period."""
    return _cycle(low, high, period, _arch, lambda step: 0.5 ** (step // period))


@picklable
def sin_exp(low: float, high: float, period: float, decay: float) -> Schedule:
    """``sin`` with its range multiplied by ``decay`` at every step.

    >>> round(sin_exp(1e-5, 1e-3, period=20, decay=0.975)(10), 8)
    0.00077857
    """
    return _cycle(low, high, period, _arch, lambda step: decay**step)


@picklable
def triangle(low: float, high: float, period: float) -> Schedule:
    """Straight lines from ``low`` up to ``high`` and back in each period."""
    return _cycle(low, high, period, _tent, lambda step: 1)


@picklable
def triangle_decay2(low: float, high: float, period: float) -> Schedule:
    """``triangle`` with its range halved after each period."""
    return _cycle(low, high, period, _tent, lambda step: 0.5 ** (step // period))


@picklable
def triangle_exp(low: float, high: float, period: float, decay: float) -> Schedule:
    """``triangle`` with its range multiplied by ``decay`` at every step."""
    return _cycle(low, high, period, _tent, lambda step: decay**step)


@picklable
def cosine_restarts(low: float, high: float, period: float) -> Schedule:
    """Half a cosine wave from ``high`` down to ``low`` in each period."""
    return _cycle(low, high, period, _half_cosine, lambda step: 1)
