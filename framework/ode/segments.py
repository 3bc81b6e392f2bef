"""The loop over events: step to the next one, apply it, and start again."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from flatgrad.ad import Periodic, cond, stop_gradient, while_loop
from flatgrad.ad.extension import MANY, Array, RecordedField, Switches, ignoring_ties, is_constant, is_tracing
from flatgrad.ode.control import smallest_step
from flatgrad.ode.crossings import (
    ContinuousCallback,
    Crossing,
    Watch,
    approach,
    blind_fraction,
    mean_rate,
    moving_with,
    through_switches,
)
from flatgrad.ode.dense import FALSE, TRUE, ZERO, scalar, some
from flatgrad.ode.errors import ACCUMULATION, ALARMED, RUNNING
from flatgrad.ode.problem import Problem
from flatgrad.ode.schedule import Schedule, TimeWindow
from flatgrad.ode.stepping import Progress, Stepper
from flatgrad.ode.switching import Flip, Locks, Lookout, Modes, first_modes
from flatgrad.ode.system import Field, System

_CROWDED = 1e-6  # events of one callback accumulate if they are this close, relative to the time since t0
_EVENTS_KEPT = 64  # for the backward pass at one time, where each element of a large state may have one


class Course(NamedTuple):
    """All that one stretch between events hands to the next."""

    progress: Progress
    before: Array  # the state before the last effect of a ContinuousCallback
    fired_at: Array  # per ContinuousCallback, as is ``quiet``
    quiet: Array
    modes: Modes | None = None
    position: Array = ZERO  # in the schedule
    earliest: Array = scalar(-np.inf)  # the least time that f may see
    events: Array = ZERO
    terminated: Array = FALSE
    finished: Array = FALSE

    def moved(self, t: Array, u: Array) -> "Course":
        return self._replace(progress=self.progress._replace(t=t, u=u))


def _goes_on(course: Course) -> Array:
    return ~course.finished & (course.progress.status == RUNNING)


@dataclass(frozen=True)
class Segments:
    problem: Problem
    stepper: Stepper
    advance: Callable[[Stepper, Progress, Array], Progress]
    schedule: Schedule
    watched: Sequence[ContinuousCallback]
    switches: Switches | None = None
    refusal: Callable[..., Exception] | None = None  # of a derivative that misses a jump. None: nobody looks for those
    recorded: Mapping[int, RecordedField] = field(default_factory=dict)  # conditions, by their position
    find_again: Callable[[Array, Array], Switches | None] | None = None  # if an effect may change what f reads

    def run(self, start: Progress) -> tuple[Course, dict[str, Array]]:
        """The end, and for each line with a switch whether that was let go."""
        never = np.full(len(self.watched), -np.inf)
        if self.watched:
            start = start._replace(crossing=Crossing(np.zeros(len(never), bool), *stop_gradient((start.t, start.u))))
        course, own = self._restarted(Course(start, start.u, never, never), start.t), self
        if not (self.watched or self.schedule or self.switches):
            return course._replace(progress=self.advance(self.stepper, start, self.problem.t1)), {}
        while self.find_again and _goes_on(course):
            events, course = course.events, own._stretch(course)
            if course.events != events:
                t = self._window(course).confine(course.progress.t)
                own = dataclasses.replace(self, switches=self.find_again(t, course.progress.u))
                course = own._consistent(own._restarted(course, t))
        has_many = self.switches and np.sum(self.switches.on_state & self.switches.lockable) > MANY
        with ignoring_ties():
            course = while_loop(_goes_on, own._stretch, course, Periodic(_EVENTS_KEPT) if has_many else None)
        places = own.switches.places if own.switches else {}
        return course, {line: some(mask & course.modes.let_go) for line, mask in places.items() if course.modes}

    def _restarted(self, course: Course, t: Array) -> Course:
        """With the modes that the switches have at this time, as if nothing had come before."""
        switches, system = self.switches, self.stepper.system
        progress = course.progress._replace(flip=None, is_loose=None, missed=None)
        if switches is None:
            return course._replace(progress=progress, modes=None)
        point, on_state = stop_gradient((t, progress.u)), np.sum(switches.on_state & switches.lockable)
        may_slide = 0 < on_state <= MANY and system.mass is None and not system.may_have_sparse_factors
        modes = first_modes(switches, *point, may_slide)
        if switches.lockable.any():
            progress = progress._replace(flip=Flip(FALSE, modes.values, *point), is_loose=FALSE)
        if self._is_on_the_lookout:
            progress = progress._replace(missed=np.zeros(switches.size, bool))
        return course._replace(progress=progress, modes=modes)

    @property
    def _is_on_the_lookout(self) -> bool:
        return bool(self.refusal and self.switches and self.switches.movable.any())

    @property
    def has_fixed_times(self) -> bool:
        times = (self.problem.t0, self.problem.t1, self.schedule.times, self.stepper.save_times)
        return not self.watched and not self.switches and all(map(is_constant, times))

    @property
    def _conditions(self) -> list[Field]:
        given = [functools.partial(self.problem.condition, callback.condition) for callback in self.watched]
        return [self.recorded.get(i, condition) for i, condition in enumerate(given)]

    def _window(self, course: Course) -> TimeWindow:
        stop, pending = self._next_stop(course)
        latest = np.maximum(stop - self.schedule.margin(stop), self.problem.t0)
        return TimeWindow(course.earliest, np.where(pending | (course.earliest > stop), latest, np.inf))

    def _window_of_switches(self, course: Course) -> TimeWindow:
        """A switch at the very end of the span is never reached, for f may be undefined beyond it."""
        t0, t1, window = self.problem.t0, self.problem.t1, self._window(course)
        end = np.where(t1 < np.inf, np.maximum(t1 - smallest_step(t1), t0), t1)
        return window._replace(latest=np.minimum(window.latest, end))

    def _locks(self, course: Course) -> Locks | None:
        if self.switches is None or course.modes is None or not self.switches.lockable.any():
            return None
        return Locks(self.switches, course.modes, self._window_of_switches(course))

    def _lookout(self, course: Course) -> Lookout | None:
        if not self._is_on_the_lookout:
            return None
        assert self.switches and course.modes and self.refusal
        control = self.stepper.controller
        window, span = self._window_of_switches(course), self.problem.t1 - self.problem.t0
        return Lookout(self.switches, course.modes, window, control, span, self.refusal, self.problem.direction)

    def _next_stop(self, course: Course) -> tuple[Array, Array]:
        """Its time, and whether it is one of the schedule and not the end of the span."""
        if not self.schedule:
            return self.problem.t1, FALSE
        time = self.schedule.times[course.position]
        return np.where(time < np.inf, time, self.problem.t1), time < np.inf

    def _system(self, course: Course) -> System:
        """The equations for the stretch that starts here."""
        system, locks = self.stepper.system, self._locks(course)
        if locks:
            return dataclasses.replace(system, f=locks.field)
        if not self.schedule:
            return system
        window = self._window(course)
        return dataclasses.replace(system, f=lambda t, u: system.f(window.confine(t), u))

    def _stretch(self, course: Course) -> Course:
        stop, pending = self._next_stop(course)
        directions = np.array([callback.direction for callback in self.watched], float)
        at_start = np.array([callback.fires_at_start for callback in self.watched], bool)
        watch = Watch(self._conditions, directions, course.quiet, at_start) if self.watched else None
        system, locks, lookout = self._system(course), self._locks(course), self._lookout(course)
        stepper = dataclasses.replace(self.stepper, system=system, watch=watch, locks=locks, lookout=lookout)
        progress = self.advance(stepper, course.progress, stop)
        course = course._replace(progress=progress._replace(stale=TRUE))
        is_running = progress.status == RUNNING
        if self.watched:
            course = self._updated(course, is_running & progress.has_crossed, self._cross)
        if locks:
            course = self._updated(course, is_running & progress.has_flipped, self._flip)
        if locks and lookout and (locks.switches.lockable & ~locks.switches.alert).any():
            course = self._updated(course, progress.status == ALARMED, self._awaken)
        if self.schedule:
            course = self._updated(course, is_running & progress.is_at_stop & pending, self._pass_stop)
        return course._replace(finished=(progress.is_at_stop & ~pending) | course.terminated)

    def _updated(self, course: Course, due: Array, event: Callable[[Course], Course]) -> Course:
        """The course after an event, if it is due. What is saved stays out of the branch, which would copy it."""
        progress = course.progress
        light = course._replace(progress=progress._replace(saved=None, pieces=None))
        new = cond(due, event, lambda same: same, light)
        return new._replace(progress=new.progress._replace(saved=progress.saved, pieces=progress.pieces))

    def _awaken(self, course: Course) -> Course:
        progress, locks = course.progress, self._locks(course)
        assert locks
        modes = locks.awakened(*stop_gradient((progress.t, progress.u)))
        return course._replace(progress=progress._replace(status=RUNNING), modes=modes)

    def _consistent(self, course: Course) -> Course:
        """The course with its algebraic variables moved to where the equations now put them."""
        progress, control = course.progress, self.stepper.controller
        if self.stepper.system.mass is None:
            return course
        u, status = self._system(course).consistent(progress.t, progress.u, control.rtol, control.atol)
        status = np.where(progress.status == RUNNING, status, progress.status)
        return course._replace(progress=progress._replace(u=u, status=status))

    def _after_effect(self, course: Course, u: Array) -> Course:
        t, locks = course.progress.t, self._locks(course)
        modes = locks.after_effect(t, *stop_gradient((course.progress.u, u))) if locks else course.modes
        return self._with_modes_following(course.moved(t, u)._replace(modes=modes))

    def _with_modes_following(self, course: Course) -> Course:
        """Made consistent. The algebraic variables jump in that, and so may the switches that read them."""
        new, locks = self._consistent(course), self._locks(course)
        if locks is None or new is course:
            return new
        modes = locks.after_effect(new.progress.t, course.progress.u, new.progress.u)
        return self._consistent(new._replace(modes=modes))

    def _pass_stop(self, course: Course) -> Course:
        t, position = course.progress.t, course.position
        course = course._replace(
            position=position + 1,
            earliest=stop_gradient(t) + self.schedule.margin(t),
            events=course.events + self.schedule.is_event(position),
        )
        return self._after_effect(course, self.schedule.apply(position, t, course.progress.u))

    def _cross(self, course: Course) -> Course:
        progress = course.progress
        assert progress.crossing
        t, u, (fired, t_before, u_before) = progress.t, progress.u, progress.crossing
        conditions = self._conditions
        for i, recorded in self.recorded.items():
            if (switches := recorded.switches(1)) and self.refusal:
                conditions[i], missed = through_switches(conditions[i], switches, progress.crossing, t, u)
                u = switches.refusing(self.problem.direction * t, u, missed & fired[i], self.refusal)

        def condition(t: Array, u: Array) -> Array:
            return np.stack([g(t, u) for g in conditions])[np.argmax(fired)]

        if is_tracing():
            delay, slope = approach(self._system(course).rate, condition, t_before, moving_with(u_before, u))
            t, u = t + delay, u + delay.astype(u.dtype) * slope
        before = u
        for callback, own in zip(self.watched, fired, strict=True):
            if callback.affect:
                u = cond(own, functools.partial(self.problem.effect, callback.affect, t), lambda u: u, u)
        now, elapsed = stop_gradient((t, t - self.problem.t0))
        interval = now - course.fired_at
        blind = blind_fraction(u.dtype) * np.minimum(interval, np.minimum(progress.pace.dt, elapsed))
        status = np.where(np.any(fired & (interval < _CROWDED * elapsed)), ACCUMULATION, RUNNING)
        course = course._replace(
            progress=progress._replace(t=t, u=before, status=status),
            before=before,
            fired_at=np.where(fired, now, course.fired_at),
            quiet=np.where(fired, now + blind + smallest_step(t), course.quiet),
            events=course.events + fired.sum(),
            terminated=some(fired & np.array([bool(callback.terminate) for callback in self.watched])),
        )
        return self._after_effect(course, u)

    def _flip(self, course: Course) -> Course:
        """Go on to the switch under the old modes, and back to the present time under the new ones."""
        progress, locks, old = course.progress, self._locks(course), self._system(course)
        assert progress.flip and locks
        t, u, flip = progress.t, progress.u, progress.flip

        def residual(t: Array, u: Array) -> Array:
            return locks.residuals(t, u)[np.argmax(locks.differs(flip.called))]

        delay, slope = approach(old.rate, residual, flip.t, moving_with(flip.u, u))
        length, elapsed = delay.astype(u.dtype), np.maximum(t - self.problem.t0, progress.pace.dt)
        modes = locks.after_flip(flip, *stop_gradient((t, u, slope, elapsed)))
        there = self._with_modes_following(course.moved(t + delay, u + length * slope)._replace(modes=modes))
        if not is_tracing():
            return there
        new = self._system(there)
        back = mean_rate(new.rate, t + delay, there.progress.u, -delay)
        if old.mass is not None:
            return there.moved(t, there.progress.u - length * back)
        return there.moved(t, u + length * _sharpened(slope - back, slope, new.f(flip.t, flip.u)))


def _sharpened(jump: Array, old: Array, new: Array) -> Array:
    """The jump of f, with the value ``new`` taken at the same point as ``old`` where it exists there. Its rounding
    errors go too. A flip that grazes would magnify either, and where f is continuous there must be none."""
    exact = np.where(np.abs(old - new) <= 16 * np.finfo(old.dtype).eps * np.abs(old), 0, old - new)
    return np.where(np.isfinite(new), jump - stop_gradient(jump) + stop_gradient(exact), jump)
