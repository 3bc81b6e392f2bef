"""The continuous adjoint, one forward step at a time.

The pullback of a step solves λ' = -(df/du)ᵀ λ back across it, together with the gradient of all that f closes over,
and reads the state from the step's dense output. The rest is the engine's reverse mode: the loop keeps or recomputes
the steps, and effects and event times are differentiated like any other code.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from flatgrad.ad import fori_loop
from flatgrad.ad.core import Flags, Value, or_zeros, state, tree
from flatgrad.ad.core.graph import Graph, select, spread, stage, without_effects
from flatgrad.ad.core.tape import Cotangents, vjp_flat
from flatgrad.ad.numpy.boundary import Flat, to_user, to_value
from flatgrad.ad.numpy.handle import unwrap, wrap
from flatgrad.ad.primitives.control.calls import Values
from flatgrad.ad.transforms.derivatives import stop_gradient
from flatgrad.ode.control import Pace
from flatgrad.ode.dense import Array, TimeStep
from flatgrad.ode.errors import NOT_FINITE, RUNNING
from flatgrad.ode.problem import from_reals, to_reals
from flatgrad.ode.rules import Pullback, with_rules
from flatgrad.ode.stepping import Progress, Stepper

_TIGHTER = 0.1  # of the tolerance, so that the forward solution limits the gradient's accuracy
_FLOOR = 1e-3  # λ has no natural scale, so its absolute tolerance is this part of rtol times its largest component


class _Operands(NamedTuple):
    """All that the pullback of a step reads or gives a cotangent to."""

    t: Array
    u: Array
    rows: Array
    stop: Array
    save_times: Array
    filled: Array
    rtol: Array
    dtmax: Array
    max_steps: Array
    direction: Array
    closed: list[Array]


def trip(direction: Array, report: Callable[..., None], stepper: Stepper, now: Progress, stop: Array) -> Progress:
    """One step, whose pullback solves the adjoint equation."""
    if not state.traces:
        return stepper.try_step(now, stop)[0]
    assert now.saved
    types = Flat((now.t, now.u)).types
    field, closed = stage(lambda t, u: [to_value(stepper.f(to_user(t), to_user(u)))], types, "InterpolatingAdjoint")
    control = stepper.controller
    rtol = _TIGHTER * np.max(np.where(control.rtol > 0, control.rtol, control.atol))
    settings = (rtol, control.dtmax, stepper.max_steps, direction)
    known = _Operands(now.t, now.u, now.saved.rows, stop, stepper.save_times, now.saved.filled, *settings, [])
    extra, outputs = [*Flat(known).values, *closed], []

    def flat() -> list[Value]:
        outputs.append(Flat(stepper.try_step(now, stop)))
        return outputs[0].values

    def rule(graph: Graph, args: Values, active: Flags) -> tuple[list[Value], Pullback]:
        outs, structure = graph(*args), outputs[0].structure
        own, flags = _named(args[: len(extra)]), _named(active[: len(extra)])

        def pullback(cotangents: Cotangents) -> Cotangents:
            after, step = structure.unflatten(wrap(outs))
            g = structure.unflatten(wrap(list(map(or_zeros, cotangents, outs))))[0]
            backward = _Backward(stepper, without_effects(field), own, flags, report)
            found = tree.leaves(backward.pull(step, after, g), lambda leaf: leaf is None)
            return [*unwrap(found), *[None] * (len(args) - len(extra))]

        return outs, pullback

    values = with_rules(stage(flat, [], "InterpolatingAdjoint"), [], rule, extra=extra)
    return outputs[0].rebuild(values)[0]


def _named(items: Any) -> _Operands:
    count = len(_Operands._fields) - 1
    return _Operands._make([*wrap(list(items[:count])), list(items[count:])])


class _Backward:
    """The adjoint problem of one step. Its time is -t, and its state is λ followed by the gradient so far."""

    def __init__(self, forward: Stepper, field: Graph, own: _Operands, active: _Operands, report: Any) -> None:
        self.forward, self.field, self.own, self.active, self.report = forward, field, own, active, report
        self.moving = [own.u, *select(own.closed, active.closed)]
        self.dtype = np.finfo(np.result_type(*(x.dtype for x in self.moving))).dtype
        self.edges = list(itertools.accumulate((x.size * (1 + (x.dtype.kind == "c")) for x in self.moving), initial=0))

    def slope(self, step: TimeStep, s: Array, adjoint: Array) -> Array:
        args, flags = [*self.own.closed, to_value(-s), to_value(step.at(-s))], [*self.active.closed, False, True]
        pulled = vjp_flat(self.field, args, flags)[1]([to_value(adjoint.astype(step.u.dtype))])
        *by_closed, by_state = map(or_zeros, select(pulled, flags), select(args, flags))
        return to_user(np.concatenate([to_reals(part).astype(self.dtype) for part in (by_state, *by_closed)]))

    def stepper(self, step: TimeStep, y: Array) -> Stepper:
        rtol, n = self.own.rtol.astype(self.dtype), step.u.size
        atol = _FLOOR * rtol * stop_gradient(np.max(np.abs(y[:n])))
        controller = dataclasses.replace(self.forward.controller, rtol=rtol, atol=atol, dtmax=self.own.dtmax)
        return Stepper(functools.partial(self.slope, step), self.forward.solver, controller, self.own.max_steps, n)

    def solve(self, step: TimeStep, after: Any, g: Any, accepted: Array) -> Array:
        """Go back from the end of the step to its start, and add the cotangent of each saved row on the way."""
        own, n = self.own, step.u.size
        y = np.concatenate([g.u.astype(self.dtype), np.zeros(self.edges[-1] - n, self.dtype)])

        def piece(k: Array, now: Progress) -> Progress:
            i = after.saved.filled - 1 - k
            is_row, row = i >= own.filled, np.maximum(i, 0)
            finite = np.isfinite(now.u).all()  # a NaN cotangent is the loss's fault, and only passes through
            now = now._replace(stale=np.True_, status=np.where(finite, now.status, NOT_FINITE))
            new = self.stepper(step, now.u).advance(now, -np.where(is_row, own.save_times[row], step.t))
            self.report(np.where(finite, new.status, RUNNING), -own.direction * new.t)
            y = np.where(new.status == RUNNING, new.u, np.nan)
            y[:n] += np.where(is_row, g.saved.rows[row], 0)
            return new._replace(u=y)

        pace = Pace(np.maximum(stop_gradient(step.h), 0.0))
        pieces = np.where(accepted, after.saved.filled - own.filled + 1, 0)
        return fori_loop(0, pieces, piece, Progress(-after.t, y, pace, np.zeros_like(y))).u

    def pull(self, step: TimeStep, after: Any, g: Any) -> _Operands:
        """The cotangents. A time inside a stretch is a constant; moving either end moves the state along f."""
        own, active = self.own, self.active
        accepted = after.arrived | (after.t != own.t)
        y = self.solve(step, after, g, accepted)
        parts = zip(self.moving, itertools.pairwise(self.edges), strict=True)
        g_u, *g_closed = [from_reals(y[start:end], x.shape, x.dtype) for x, (start, end) in parts]
        at_stop = after.arrived & ~after.crossing.fired.any() if after.crossing else after.arrived

        def by_save_time(i: Array, total: Array) -> Array:
            total[i] = g.saved.rows[i] @ step.rate(step.fraction(own.save_times[i]))
            return total

        zero, one = step.u.dtype.type(0), step.u.dtype.type(1)
        times = np.zeros_like(own.save_times)
        return _Operands._make([None] * len(own))._replace(
            t=np.where(accepted, -(g_u @ step.rate(zero)), g.t),
            u=g_u,
            rows=g.saved.rows,
            stop=np.where(at_stop, g.t + g.u @ step.rate(one), 0.0),
            save_times=fori_loop(own.filled, after.saved.filled, by_save_time, times) if active.save_times else None,
            closed=spread(g_closed, active.closed),
        )
