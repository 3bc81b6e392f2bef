"""A recorded right-hand side ``f(t, u)``, and the interface through which solvers read and lock its switches."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from flatgrad.ad.core import is_inexact, or_zeros, state, type_of, zeros
from flatgrad.ad.core.dual import jvp_flat
from flatgrad.ad.core.errors import TraceError
from flatgrad.ad.core.graph import Closure, prune, stage, within_rule, without_identity
from flatgrad.ad.core.types import Array, Flags, Shape, Value, Values
from flatgrad.ad.extension.jumps import FIRST_INPUT, STATE, Jump, find_jumps
from flatgrad.ad.extension.locking import HeldModes, LockedRun
from flatgrad.ad.extension.orders import observed
from flatgrad.ad.extension.probing import direction
from flatgrad.ad.extension.rules import ignoring_ties
from flatgrad.ad.numpy.boundary import Flat, to_public, to_value
from flatgrad.ad.primitives.effects import require
from flatgrad.ad.primitives.elementwise import stop_gradient, untied
from flatgrad.ad.python import record_if_pure

JumpErrorMaker = Callable[[str, Shape, float], Exception]  # of the user's line, the batch index and the time


class Reading(NamedTuple):
    """One evaluation: the function's result and, for each switch, the mode that its operands give and its residual."""

    result: Array
    modes: Array
    residuals: Array


def record_field(f: Callable[[Array, Array], Array], t: Array, u: Array) -> "RecordedField | Exception":
    """Record ``f(t, u)``, or return the reason why that fails. Outside a transform ``f`` must also have no effects."""

    def flat(*values: Value) -> Values:
        return [to_value(f(*map(to_public, values)))]

    types = Flat((t, u)).types
    try:
        closure = stage(flat, types, "ode.solve") if state.traces else record_if_pure(flat, types, "ode.solve")
    except Exception as error:  # the solve either raises it again or runs without a recording
        return error
    return RecordedField(closure) if closure else TraceError("it has effects")


class RecordedField:
    """A recorded ``f(t, u)`` with its switches. It can be called in place of the function."""

    def __init__(self, closure: Closure) -> None:
        closure = Closure(without_identity(closure.graph, untied), closure.captured)
        self._closure, self._jumps = closure, find_jumps(closure)
        self._switches: dict[int, Switches | None] = {0: None}

    def __call__(self, t: Array, u: Array) -> Array:
        return to_public(self._closure(to_value(t), to_value(u))[0])

    def switches(self, order: int) -> "Switches | None":
        """The switches that matter to a derivative of this order. Orders with the same switches share one object."""
        jumps = [jump for jump in self._jumps if jump.order <= order]
        if len(jumps) not in self._switches:
            self._switches[len(jumps)] = Switches(self._closure, jumps)
        return self._switches[len(jumps)]

    def has_forward_mode(self) -> bool:
        """Whether forward mode works through every custom rule in the function, as the probe requires."""
        graph, captured = self._closure
        if not any("in_rule" in node.params for node in graph.walk()):
            return True
        closed = [None] * (len(captured) + 1)
        try:
            stage(lambda *x: jvp_flat(within_rule(graph), x, [*closed, x[-1]])[0], list(map(type_of, graph.inputs)))
        except TraceError:
            return False
        return True


class Switches:
    """Some of the switches of a function. Their modes form one vector of ``size`` numbers.

    Attributes:
        lockable: A mask over the modes, of those that can be locked.
        initially_active: A mask of those that are events from the start of a solve.
        movable: A mask of those that depend on more than the time.
        on_state: A mask of those that depend on the state.
        places: A mask for each source line with a switch that is an event even without a derivative.
    """

    def __init__(self, closure: Closure, jumps: Sequence[Jump]) -> None:
        graph, captured = closure
        self._closure, self._jumps = Closure(within_rule(graph), captured), jumps
        self._effects = prune(graph, [False])[0]
        self.size, self.has_kinks = sum(jump.size for jump in jumps), any(jump.order > 1 for jump in jumps)
        self.lockable = self._mask(lambda jump: jump.is_lockable)
        self.initially_active = self._mask(lambda jump: jump.is_lockable and (jump.is_certain or not jump.order))
        self.movable = self._mask(lambda jump: jump.may_move)
        self.on_state = self._mask(lambda jump: bool(jump.sources & STATE))
        self.places = self._places(lambda jump: not jump.order)

    def _mask(self, holds: Callable[[Jump], bool], line: str | None = None) -> np.ndarray:
        flags = [line in (None, jump.line) and holds(jump) for jump in self._jumps]
        return np.repeat(flags, [jump.size for jump in self._jumps])

    def _places(self, holds: Callable[[Jump], bool]) -> dict[str, np.ndarray]:
        lines = dict.fromkeys(jump.line for jump in self._jumps if holds(jump))
        return {line: self._mask(holds, line) for line in lines}

    def __call__(self, t: Array, u: Array, modes: Array, held: Array) -> Array:
        """The function, with the ``held`` switches locked in ``modes``. Its checks and prints run without locks."""
        self._effects(*self._closure.captured, to_value(t), to_value(u))
        return self.read(t, u, modes, held).result

    def free(self, t: Array, u: Array) -> Reading:
        """Evaluate with no switch locked."""
        return self.read(t, u, np.zeros(self.size), np.zeros(self.size, bool))

    def read(self, t: Array, u: Array, modes: Array, held: Array, seen: Array | None = None) -> Reading:
        """Evaluate with the ``held`` switches locked in ``modes``. With ``seen``, a switch stays locked only while the
        mode that its operands give equals ``seen``."""
        args = [*self._closure.captured, to_value(t), to_value(u)]
        return Reading(*map(to_public, self._read(args, modes, held, seen)))

    def frozen(self, t: Array, u: Array, modes: Array, held: Array) -> Reading:
        """``read`` without derivatives. If there are kinks, a directional derivative is appended to the result, so that
        a jump of the slope shows too."""
        args = self._constants(t, u)
        if not self.has_kinks:
            return Reading(*map(to_public, self._read(args, modes, held, None)))
        moves = [*[None] * len(self._closure.captured), *(direction(zeros(type_of(x)), 0) for x in args[-2:])]
        (result, *rest), dots = jvp_flat(lambda *values: self._read(values, modes, held, None), args, moves)
        return Reading(*map(to_public, [np.concatenate([result, or_zeros(dots[0], result)]), *rest]))

    def surfaces(self, t: Array, u: Array, rate: Array, modes: Array, held: Array) -> Array:
        """A fingerprint of the surface of each switch that is at its jump: the shift of its crossing time under one
        pseudo-random perturbation. Switches with equal fingerprints jump together, however the state and the captured
        values change."""
        args = self._constants(t, u)

        def change(tangents: Sequence[Value | None]) -> Value:
            residuals, dots = jvp_flat(lambda *values: self._read(values, modes, held, None)[2:], args, tangents)
            return or_zeros(dots[0], residuals[0])

        moves = [direction(x, seed) if is_inexact(x.dtype) else None for seed, x in enumerate(args)]
        along = [*[None] * len(self._closure.captured), np.ones(())[()], to_value(rate)]
        return to_public(stop_gradient(change(moves) / change(along)))

    def guard_derivative(self, t: Array, u: Array, missed: Array, make_error: JumpErrorMaker) -> Array:
        """``u``, whose derivative raises an error if it is with respect to an input that moves a ``missed`` jump."""
        captured = self._closure.captured
        inputs = [i for i in range(len(captured)) if any(jump.sources & FIRST_INPUT << i for jump in self._jumps)]
        bits = [STATE, 0, *(FIRST_INPUT << i for i in inputs)]

        def act(values: Values, active: Flags) -> None:
            moving = sum(itertools.compress(bits, active))
            for line, mask in self._places(lambda jump: bool(jump.sources & moving)).items():
                require(np.isnan(values[1]) | ~mask, functools.partial(make_error, line), values[1])

        when = to_value(np.where(missed, to_public(stop_gradient(to_value(t))), np.nan))
        values = [to_value(u), when, *(captured[i] for i in inputs)]
        return to_public(observed(values, act, lambda flags: [any(flags), *flags[1:]])[0])

    def _constants(self, t: Array, u: Array) -> list[Value]:
        return [stop_gradient(x) if is_inexact(x.dtype) else x for x in [*self._closure.captured, *Flat((t, u)).values]]

    @ignoring_ties()
    def _read(self, args: Values, modes: Array, held: Array, seen: Array | None) -> list[Value]:
        whole = HeldModes(to_value(modes), to_value(held), None if seen is None else to_value(seen))
        ends = itertools.accumulate(jump.size for jump in self._jumps)

        def own(jump: Jump, end: int) -> HeldModes:
            return whole.part(lambda x: x[end - jump.size : end].reshape(jump.shape))

        locks = {jump.path: own(jump, end) for jump, end in zip(self._jumps, ends, strict=True)}
        result, *found = LockedRun(self._jumps, locks).graph(self._closure.graph, args, ())
        found = [x.reshape(-1) for x in found]
        return [result, np.concatenate(found[::2]), np.concatenate(found[1::2])]
