"""The loop over events: step to the next one, apply it, and start again."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from flatgrad.ad import cond, stop_gradient, while_loop
from flatgrad.ad.core import state
from flatgrad.ode.control import smallest_step
from flatgrad.ode.crossings import ContinuousCallback, Crossing, Watch, blind_fraction, land
from flatgrad.ode.dense import Array
from flatgrad.ode.errors import ACCUMULATION, RUNNING
from flatgrad.ode.problem import Problem
from flatgrad.ode.schedule import Schedule
from flatgrad.ode.solvers import Field
from flatgrad.ode.stepping import Progress, Stepper

_CROWDED = 1e-6  # events of one callback accumulate if they are this close, relative to the time since t0


class Course(NamedTuple):
    """All that one stretch between events hands to the next."""

    progress: Progress
    before: Array  # the state before the last effect of a ContinuousCallback
    fired_at: Array  # per ContinuousCallback, as is ``quiet``
    quiet: Array
    position: Array = np.int64(0)  # in the schedule
    earliest: Array = np.float64(-np.inf)  # the least time that f may see
    events: Array = np.int64(0)
    terminated: Array = np.False_
    finished: Array = np.False_


def _confined(f: Field, earliest: Array, latest: Array) -> Field:
    """``f``, kept on one side of each stop, where it may jump, and inside the span."""

    def confined(t: Array, u: Array) -> Array:
        return f(t + stop_gradient(np.minimum(np.maximum(t, earliest), latest) - t), u)

    return confined


@dataclass(frozen=True)
class Segments:
    problem: Problem
    stepper: Stepper
    advance: Callable[[Stepper, Progress, Array], Progress]
    schedule: Schedule
    watched: Sequence[ContinuousCallback]

    def run(self, start: Progress) -> Course:
        never = np.full(len(self.watched), -np.inf)
        course = Course(start, start.u, never, never)
        if self.watched:
            crossing = Crossing(np.zeros(len(never), bool), *stop_gradient((start.t, start.u)))
            course = course._replace(progress=start._replace(crossing=crossing))
        elif not self.schedule:
            return course._replace(progress=self.advance(self.stepper, start, self.problem.t1))
        return while_loop(lambda now: ~now.finished & (now.progress.status == RUNNING), self._stretch, course)

    @property
    def _conditions(self) -> list[Field]:
        return [functools.partial(self.problem.condition, callback.condition) for callback in self.watched]

    def _stretch(self, course: Course) -> Course:
        stop, f = self.problem.t1, self.stepper.f
        if self.schedule:
            time = self.schedule.times[course.position]
            pending = time < np.inf
            stop = np.where(pending, time, stop)
            latest = np.maximum(stop - self.schedule.margin(stop), self.problem.t0)
            f = _confined(f, course.earliest, np.where(pending | (course.earliest > stop), latest, np.inf))
        watch = Watch(self._conditions, course.quiet) if self.watched else None
        progress = self.advance(dataclasses.replace(self.stepper, f=f, watch=watch), course.progress, stop)
        course = course._replace(progress=progress._replace(stale=np.True_))
        at_stop = progress.status == RUNNING
        if progress.crossing:
            crossed = at_stop & progress.crossing.fired.any()
            at_stop = at_stop & ~crossed
            course = self._updated(course, crossed, functools.partial(self._cross, f))
        if self.schedule:
            due = at_stop & pending
            at_stop = at_stop & ~pending
            course = self._updated(course, due, self._pass_stop)
        return course._replace(finished=at_stop | course.terminated)

    def _updated(self, course: Course, due: Array, event: Callable[[Course], Course]) -> Course:
        """The course after an event, if it is due. The saved rows stay out of the branch, which would copy them."""
        progress = course.progress
        light = course._replace(progress=progress._replace(saved=None))
        new = cond(due, event, lambda same: same, light)
        return new._replace(progress=new.progress._replace(saved=progress.saved))

    def _pass_stop(self, course: Course) -> Course:
        t, position = course.progress.t, course.position
        return course._replace(
            progress=course.progress._replace(u=self.schedule.apply(position, t, course.progress.u)),
            position=position + 1,
            earliest=stop_gradient(t) + self.schedule.margin(t),
            events=course.events + self.schedule.is_event(position),
        )

    def _cross(self, f: Field, course: Course) -> Course:
        progress = course.progress
        assert progress.crossing
        t, u, fired = progress.t, progress.u, progress.crossing.fired
        if state.traces:
            t, u = land(f, self._conditions, progress.crossing, t, u)
        before = u
        for callback, own in zip(self.watched, fired, strict=True):
            if callback.affect:
                u = cond(own, functools.partial(self.problem.effect, callback.affect, t), lambda u: u, u)
        now, elapsed = stop_gradient((t, t - self.problem.t0))
        interval = now - course.fired_at
        blind = blind_fraction(u.dtype) * np.minimum(interval, np.minimum(progress.pace.dt, elapsed))
        status = np.where(np.any(fired & (interval < _CROWDED * elapsed)), ACCUMULATION, RUNNING)
        return course._replace(
            progress=progress._replace(t=t, u=u, status=status),
            before=before,
            fired_at=np.where(fired, now, course.fired_at),
            quiet=np.where(fired, now + blind + smallest_step(t), course.quiet),
            events=course.events + fired.sum(),
            terminated=np.any(fired & np.array([bool(callback.terminate) for callback in self.watched])),
        )
