"""Step size control. Nothing here has a derivative."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from flatgrad.ad import stop_gradient
from flatgrad.ad.extension import Array, ignoring_ties, measure_probe
from flatgrad.ode.dense import scalar
from flatgrad.ode.system import Field

_SAFETY, _SHRINK, _GROW, _LEAST_LOG_ERROR = 0.9, 0.2, 10.0, scalar(np.log(1e-4))
_TINY = 1e-100
_FALLBACK = 1e-6  # the first step size, if the state gives no scale
_LEVELS_PER_OCTAVE = 64  # the probe's error is quantised, so that its rounding cannot change the steps
_FLOOR = 1e-3  # a component of the probe counts as at least this fraction of the largest

Combine = Callable[[Sequence[Array]], Array]  # merges the norms of a step's error estimates


class ControllerState(NamedTuple):
    """The size of the next step, and the logarithm of the error of the last accepted one."""

    dt: Array
    log_error: Array = _LEAST_LOG_ERROR


class _Measured(NamedTuple):
    errors: Sequence[Array]
    old: Array
    new: Array
    rtol: Array
    atol: Array


def smallest_step(t: Array) -> Array:
    return 4 * np.finfo(np.float64).eps * np.abs(stop_gradient(t)) + _TINY


def _rms(x: Array) -> Array:
    return np.sqrt(np.mean(x * x)).astype(np.float64)


@dataclass(frozen=True)
class Controller:
    """Proportional-integral control of the local error, for a method of the given order."""

    order: int
    combine: Combine
    rtol: Array
    atol: Array
    dtmax: Array

    def _scale(self, size: Array) -> Array:
        return self.atol + self.rtol * size + np.finfo(size.dtype).tiny

    @ignoring_ties()
    def norm(self, errors: Sequence[Array], old: Array, new: Array, driving: int) -> Array:
        """The error relative to the tolerance, or NaN if the new state is not finite. The quadrature components, which
        follow the first ``driving`` ones, get a separate norm, so that their number cannot dilute the error."""

        def of(error: Array) -> Array:
            ratio = error / self._scale(np.maximum(np.abs(old), np.abs(new))) + 0 * new
            return _rms(ratio) if driving == ratio.size else np.maximum(_rms(ratio[:driving]), _rms(ratio[driving:]))

        return stop_gradient(self.combine(list(map(of, errors))))

    def probe_norm(self, errors: Sequence[Array], old: Array, new: Array) -> Array:
        """``norm`` for the probe. It is 0 if there is no probe, or if the probe is NaN, which no shorter step cures."""
        combine = self.combine

        def measure(state: _Measured, probe: _Measured) -> Array:
            size, limits = np.maximum(np.abs(probe.old), np.abs(probe.new)), np.finfo(state.new.dtype)
            noise = limits.eps * (np.abs(state.new) + 16 * size) + limits.tiny
            scale = state.atol + state.rtol * np.maximum(size, _FLOOR * np.max(size)) + noise
            norm = combine([_rms(error / scale) for error in probe.errors])
            rounded = np.exp2(np.ceil(_LEVELS_PER_OCTAVE * np.log2(norm)) / _LEVELS_PER_OCTAVE)
            return np.where(norm == norm, rounded, 0.0)

        return measure_probe(measure, _Measured(errors, old, new, self.rtol, self.atol))

    def after(self, controller_state: ControllerState, h: Array, error: Array) -> ControllerState:
        """The controller's state after a step of size ``h``, which was accepted if ``error`` is at most 1."""
        h, accepted, log_error = stop_gradient(h), error <= 1, np.log(error + _TINY)
        factor = _SAFETY * np.exp(
            (np.where(accepted, 0.4 * controller_state.log_error, 0.0) - 0.7 * log_error) / self.order
        )
        dt = h * np.where(factor > _SHRINK, np.minimum(factor, _GROW), _SHRINK)
        cut_short = accepted & (h < 0.99 * controller_state.dt)  # by a stop, which is no reason to shorten later steps
        dt = np.minimum(np.where(cut_short, np.maximum(dt, controller_state.dt), dt), self.dtmax)
        return ControllerState(
            dt, np.where(accepted, np.maximum(log_error, _LEAST_LOG_ERROR), controller_state.log_error)
        )

    @ignoring_ties()
    def first_step(self, f: Field, t: Array, u: Array, span: Array) -> Array:
        """Hairer, Nørsett and Wanner's estimate, from the slope and from its change over an Euler step."""
        scale, slope = self._scale(np.abs(u)), f(t, u)
        size, speed = _rms(u / scale), _rms(slope / scale)
        trial = np.minimum(np.where((size >= 1e-5) & (speed >= 1e-5), 0.01 * size / speed, _FALLBACK), span / 2)
        change = f(t + trial, u + trial.astype(u.dtype) * slope) - slope
        largest = np.maximum(speed, _rms(change / scale) / trial)
        dt = np.where(largest <= 1e-15, np.maximum(_FALLBACK, 1e-3 * trial), (0.01 / largest) ** (1 / self.order))
        dt = np.minimum(100 * trial, dt)
        return stop_gradient(np.where(dt > 0, dt, _FALLBACK))


class FixedSteps(Controller):
    """Keeps the first step size. There is no error estimate, so ``norm`` only tells whether the state is finite."""

    def after(self, controller_state: ControllerState, h: Array, error: Array) -> ControllerState:
        return controller_state
