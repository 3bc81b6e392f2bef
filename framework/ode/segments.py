"""The outer loop of a solve: integrate one segment up to the next event, apply the event, and restart."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from flatgrad.ad import Periodic, cond, stop_gradient, while_loop
from flatgrad.ad.extension import MANY_SWITCHES, Array, RecordedField, Switches, ignoring_ties, is_constant, is_tracing
from flatgrad.ode.control import smallest_step
from flatgrad.ode.crossings import (
    ContinuousCallback,
    Crossing,
    CrossingFinder,
    approach,
    blind_fraction,
    mean_rate,
    moving_with,
    through_switches,
)
from flatgrad.ode.dense import FALSE, TRUE, ZERO, scalar, some
from flatgrad.ode.errors import ACCUMULATION, JUMP_DETECTED, RUNNING
from flatgrad.ode.problem import Problem
from flatgrad.ode.schedule import Schedule, TimeWindow
from flatgrad.ode.stepping import Progress, Stepper
from flatgrad.ode.switching import Flip, JumpMonitor, Locks, Modes, first_modes
from flatgrad.ode.system import Field, System

_ACCUMULATION_GAP = 1e-6  # two events of one callback accumulate if this close, relative to t - t0
_EVENTS_KEPT = 64  # the checkpoint interval, in events, if each element of a large state may have its own


class EventState(NamedTuple):
    """The carry of the loop over segments."""

    progress: Progress
    before: Array  # the state before the last effect of a ContinuousCallback
    fired_at: Array  # for each ContinuousCallback, as is ``ignored_until``
    ignored_until: Array
    modes: Modes | None = None
    position: Array = ZERO  # of the next stop in the schedule
    earliest: Array = scalar(-np.inf)  # the lower end of the TimeWindow
    events: Array = ZERO
    terminated: Array = FALSE
    finished: Array = FALSE

    def moved(self, t: Array, u: Array) -> "EventState":
        return self._replace(progress=self.progress._replace(t=t, u=u))


def _goes_on(state: EventState) -> Array:
    return ~state.finished & (state.progress.status == RUNNING)


@dataclass(frozen=True)
class Segments:
    """The loop over segments, and everything that stays the same between them."""

    problem: Problem
    stepper: Stepper
    advance: Callable[[Stepper, Progress, Array], Progress]
    schedule: Schedule
    continuous: Sequence[ContinuousCallback]
    switches: Switches | None = None
    # Makes the error for a derivative that misses a jump. None turns jump detection off.
    make_error: Callable[..., Exception] | None = None
    recorded: Mapping[int, RecordedField] = field(default_factory=dict)  # recorded conditions, by callback index
    # Finds the switches again, if an effect may change Python state that f reads..
    find_again: Callable[[Array, Array], Switches | None] | None = None

    def run(self, start: Progress) -> tuple[EventState, dict[str, Array]]:
        """The final state, and for each source line with a switch whether that switch was released for chattering."""
        never = np.full(len(self.continuous), -np.inf)
        if self.continuous:
            start = start._replace(crossing=Crossing(np.zeros(len(never), bool), *stop_gradient((start.t, start.u))))
        state, own = self._restarted(EventState(start, start.u, never, never), start.t), self
        if not (self.continuous or self.schedule or self.switches):
            return state._replace(progress=self.advance(self.stepper, start, self.problem.t1)), {}
        while self.find_again and _goes_on(state):
            events, state = state.events, own._segment(state)
            if state.events != events:
                t = self._window(state).confine(state.progress.t)
                own = dataclasses.replace(self, switches=self.find_again(t, state.progress.u))
                state = own._consistent(own._restarted(state, t))
        has_many = self.switches and np.sum(self.switches.on_state & self.switches.lockable) > MANY_SWITCHES
        with ignoring_ties():
            state = while_loop(_goes_on, own._segment, state, Periodic(_EVENTS_KEPT) if has_many else None)
        places = own.switches.places if own.switches else {}
        return state, {line: some(mask & state.modes.released) for line, mask in places.items() if state.modes}

    def _restarted(self, state: EventState, t: Array) -> EventState:
        """Reset the modes to those that the switches have at time ``t``, and forget their history."""
        switches, system = self.switches, self.stepper.system
        progress = state.progress._replace(flip=None, is_unlocked=None, missed=None)
        if switches is None:
            return state._replace(progress=progress, modes=None)
        point, on_state = stop_gradient((t, progress.u)), np.sum(switches.on_state & switches.lockable)
        may_slide = 0 < on_state <= MANY_SWITCHES and system.mass is None and not system.may_have_sparse_factors
        modes = first_modes(switches, *point, may_slide)
        if switches.lockable.any():
            progress = progress._replace(flip=Flip(FALSE, modes.values, *point), is_unlocked=FALSE)
        if self._monitors_jumps:
            progress = progress._replace(missed=np.zeros(switches.size, bool))
        return state._replace(progress=progress, modes=modes)

    @property
    def _monitors_jumps(self) -> bool:
        return bool(self.make_error and self.switches and self.switches.movable.any())

    @property
    def has_fixed_times(self) -> bool:
        times = (self.problem.t0, self.problem.t1, self.schedule.times, self.stepper.save_times)
        return not self.continuous and not self.switches and all(map(is_constant, times))

    @property
    def _conditions(self) -> list[Field]:
        given = [functools.partial(self.problem.condition, callback.condition) for callback in self.continuous]
        return [self.recorded.get(i, condition) for i, condition in enumerate(given)]

    def _window(self, state: EventState) -> TimeWindow:
        stop, pending = self._next_stop(state)
        latest = np.maximum(stop - self.schedule.margin(stop), self.problem.t0)
        return TimeWindow(state.earliest, np.where(pending | (state.earliest > stop), latest, np.inf))

    def _window_of_switches(self, state: EventState) -> TimeWindow:
        """The window, shortened so that a switch at the very end of the span never flips: f may be undefined beyond."""
        t0, t1, window = self.problem.t0, self.problem.t1, self._window(state)
        end = np.where(t1 < np.inf, np.maximum(t1 - smallest_step(t1), t0), t1)
        return window._replace(latest=np.minimum(window.latest, end))

    def _locks(self, state: EventState) -> Locks | None:
        if self.switches is None or state.modes is None or not self.switches.lockable.any():
            return None
        return Locks(self.switches, state.modes, self._window_of_switches(state))

    def _monitor(self, state: EventState) -> JumpMonitor | None:
        if not self._monitors_jumps:
            return None
        assert self.switches and state.modes and self.make_error
        control = self.stepper.controller
        window, span = self._window_of_switches(state), self.problem.t1 - self.problem.t0
        return JumpMonitor(self.switches, state.modes, window, control, span, self.make_error, self.problem.direction)

    def _next_stop(self, state: EventState) -> tuple[Array, Array]:
        """The time of the next stop, and whether it comes from the schedule and is not just the end of the span."""
        if not self.schedule:
            return self.problem.t1, FALSE
        time = self.schedule.times[state.position]
        return np.where(time < np.inf, time, self.problem.t1), time < np.inf

    def _system(self, state: EventState) -> System:
        """The equations for the segment that starts at ``state``."""
        system, locks = self.stepper.system, self._locks(state)
        if locks:
            return dataclasses.replace(system, f=locks.field)
        if not self.schedule:
            return system
        window = self._window(state)
        return dataclasses.replace(system, f=lambda t, u: system.f(window.confine(t), u))

    def _segment(self, state: EventState) -> EventState:
        stop, pending = self._next_stop(state)
        directions = np.array([callback.direction for callback in self.continuous], float)
        at_start = np.array([callback.fires_at_start for callback in self.continuous], bool)
        finder = (
            CrossingFinder(self._conditions, directions, state.ignored_until, at_start) if self.continuous else None
        )
        system, locks, monitor = self._system(state), self._locks(state), self._monitor(state)
        stepper = dataclasses.replace(self.stepper, system=system, finder=finder, locks=locks, monitor=monitor)
        progress = self.advance(stepper, state.progress, stop)
        state = state._replace(progress=progress._replace(stale=TRUE))
        is_running = progress.status == RUNNING
        if self.continuous:
            state = self._updated(state, is_running & progress.has_crossed, self._cross)
        if locks:
            state = self._updated(state, is_running & progress.has_flipped, self._flip)
        if locks and monitor and (locks.switches.lockable & ~locks.switches.initially_active).any():
            state = self._updated(state, progress.status == JUMP_DETECTED, self._activate)
        if self.schedule:
            state = self._updated(state, is_running & progress.is_at_stop & pending, self._pass_stop)
        return state._replace(finished=(progress.is_at_stop & ~pending) | state.terminated)

    def _updated(self, state: EventState, due: Array, event: Callable[[EventState], EventState]) -> EventState:
        """Apply ``event`` if it is due. The output buffers bypass the branch, which would copy them."""
        progress = state.progress
        light = state._replace(progress=progress._replace(saved=None, pieces=None))
        new = cond(due, event, lambda same: same, light)
        return new._replace(progress=new.progress._replace(saved=progress.saved, pieces=progress.pieces))

    def _activate(self, state: EventState) -> EventState:
        progress, locks = state.progress, self._locks(state)
        assert locks
        modes = locks.activated(*stop_gradient((progress.t, progress.u)))
        return state._replace(progress=progress._replace(status=RUNNING), modes=modes)

    def _consistent(self, state: EventState) -> EventState:
        """Solve again for the algebraic variables of a DAE."""
        progress, control = state.progress, self.stepper.controller
        if self.stepper.system.mass is None:
            return state
        u, status = self._system(state).consistent(progress.t, progress.u, control.rtol, control.atol)
        status = np.where(progress.status == RUNNING, status, progress.status)
        return state._replace(progress=progress._replace(u=u, status=status))

    def _after_effect(self, state: EventState, u: Array) -> EventState:
        t, locks = state.progress.t, self._locks(state)
        modes = locks.after_effect(t, *stop_gradient((state.progress.u, u))) if locks else state.modes
        return self._with_modes_following(state.moved(t, u)._replace(modes=modes))

    def _with_modes_following(self, state: EventState) -> EventState:
        """Make the state consistent. The algebraic variables jump then, so update the modes that depend on them."""
        new, locks = self._consistent(state), self._locks(state)
        if locks is None or new is state:
            return new
        modes = locks.after_effect(new.progress.t, state.progress.u, new.progress.u)
        return self._consistent(new._replace(modes=modes))

    def _pass_stop(self, state: EventState) -> EventState:
        t, position = state.progress.t, state.position
        state = state._replace(
            position=position + 1,
            earliest=stop_gradient(t) + self.schedule.margin(t),
            events=state.events + self.schedule.is_event(position),
        )
        return self._after_effect(state, self.schedule.apply(position, t, state.progress.u))

    def _cross(self, state: EventState) -> EventState:
        """Apply the ContinuousCallbacks that have fired."""
        progress = state.progress
        assert progress.crossing
        t, u, (fired, t_before, u_before) = progress.t, progress.u, progress.crossing
        conditions = self._conditions
        for i, recorded in self.recorded.items():
            if (switches := recorded.switches(1)) and self.make_error:
                conditions[i], missed = through_switches(conditions[i], switches, progress.crossing, t, u)
                u = switches.guard_derivative(self.problem.direction * t, u, missed & fired[i], self.make_error)

        def condition(t: Array, u: Array) -> Array:
            return np.stack([g(t, u) for g in conditions])[np.argmax(fired)]

        if is_tracing():
            delay, slope = approach(self._system(state).rate, condition, t_before, moving_with(u_before, u))
            t, u = t + delay, u + delay.astype(u.dtype) * slope
        before = u
        for callback, own in zip(self.continuous, fired, strict=True):
            if callback.affect:
                u = cond(own, functools.partial(self.problem.effect, callback.affect, t), lambda u: u, u)
        now, elapsed = stop_gradient((t, t - self.problem.t0))
        interval = now - state.fired_at
        blind = blind_fraction(u.dtype) * np.minimum(interval, np.minimum(progress.controller_state.dt, elapsed))
        status = np.where(np.any(fired & (interval < _ACCUMULATION_GAP * elapsed)), ACCUMULATION, RUNNING)
        state = state._replace(
            progress=progress._replace(t=t, u=before, status=status),
            before=before,
            fired_at=np.where(fired, now, state.fired_at),
            ignored_until=np.where(fired, now + blind + smallest_step(t), state.ignored_until),
            events=state.events + fired.sum(),
            terminated=some(fired & np.array([bool(callback.terminate) for callback in self.continuous])),
        )
        return self._after_effect(state, u)

    def _flip(self, state: EventState) -> EventState:
        """Change the modes at a switch. A step of zero length to the switch in the old modes, and one back in the new
        modes, give the state the derivative that comes from the time of the switch."""
        progress, locks, old = state.progress, self._locks(state), self._system(state)
        assert progress.flip and locks
        t, u, flip = progress.t, progress.u, progress.flip

        def residual(t: Array, u: Array) -> Array:
            return locks.residuals(t, u)[np.argmax(locks.differs(flip.requested))]

        delay, slope = approach(old.rate, residual, flip.t, moving_with(flip.u, u))
        length, elapsed = delay.astype(u.dtype), np.maximum(t - self.problem.t0, progress.controller_state.dt)
        modes = locks.after_flip(flip, *stop_gradient((t, u, slope, elapsed)))
        there = self._with_modes_following(state.moved(t + delay, u + length * slope)._replace(modes=modes))
        if not is_tracing():
            return there
        new = self._system(there)
        back = mean_rate(new.rate, t + delay, there.progress.u, -delay)
        if old.mass is not None:
            return there.moved(t, there.progress.u - length * back)
        return there.moved(t, u + length * _sharpened(slope - back, slope, new.f(flip.t, flip.u)))


def _sharpened(jump: Array, old: Array, new: Array) -> Array:
    """The ``jump`` of f, with its value recomputed as ``old - new``, both at one point, wherever ``new`` is finite.

    A difference at the level of rounding becomes zero. A grazing crossing would magnify either error, and a continuous
    f must give no jump at all.
    """
    exact = np.where(np.abs(old - new) <= 16 * np.finfo(old.dtype).eps * np.abs(old), 0, old - new)
    return np.where(np.isfinite(new), jump - stop_gradient(jump) + stop_gradient(exact), jump)
