"""Running a function again at nearby points, for a derivative that has met a moving tie.

Each such run starts from the state that the first one found, and leaves no trace. Compiled code only checks for the
tie at first. After a miss it is traced again, with a branch that takes the limit.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable
from typing import NoReturn

from flatgrad.ad.compiler.pipeline import Compiled
from flatgrad.ad.core import FlatFunction, Trace, Tracer, state, type_of
from flatgrad.ad.core.device import Resident
from flatgrad.ad.core.errors import SourceLine, TraceError
from flatgrad.ad.core.graph import Closure, Graph, Node, Var
from flatgrad.ad.core.history import Numbered
from flatgrad.ad.core.replay import without_output
from flatgrad.ad.core.scoping import setting
from flatgrad.ad.core.types import Value, Values
from flatgrad.ad.primitives.control.branch import run_cond
from flatgrad.ad.primitives.control.loop import TRUE, counter, loop
from flatgrad.ad.primitives.control.policies import UNBOUNDED
from flatgrad.ad.primitives.effects import Guard, Miss, check, require
from flatgrad.ad.primitives.elementwise import TABLE, converted
from flatgrad.ad.primitives.special_points.limits import Derivative, Endless, limit_at, widened
from flatgrad.ad.primitives.special_points.primitive import Nearby, limit
from flatgrad.ad.primitives.special_points.ties import TieWatch, known
from flatgrad.ad.python import EffectBailout, Transaction, paths
from flatgrad.ad.python.memory import ledger
from flatgrad.ad.python.memory.regions import Region
from flatgrad.ad.python.memory.rewinding import Changes
from flatgrad.ad.python.memory.session import local
from flatgrad.ad.transforms.fallback import FAILURES

Derive = Callable[[Values], Derivative]
_MOST = counter(2**24)  # iterations of a loop at a nearby point
_NAMED = 3  # lines in a message


class _Aside(Trace):
    """It stands around a recording, which needs a transform to belong to."""

    name, concrete = "a derivative", False


class SpecialPoints:
    """What a derivative's run of the function ``root`` has met."""

    def __init__(self, root: object) -> None:
        self.root, self.changes = root, Changes()
        self.moves: Value | None = None
        self.lines: list[SourceLine] = []
        self.slots = 0  # how many values it has made

    def watching(self, f: FlatFunction, count: Callable[[], int | None] = lambda: None) -> FlatFunction:
        """``f``, to be run under the derivative's trace. ``count`` tells how many of its results are differentiated."""

        def run(*args: Value) -> Values:
            trace = state.traces[-1]
            watch = trace.watch = TieWatch(trace, [x for x in args if isinstance(x, Numbered) and x.owner is trace])  # type: ignore[attr-defined, arg-type]
            try:
                outs = f(*args)
            finally:
                trace.watch = None  # type: ignore[attr-defined]
            self.moves, self.lines = watch.has_moving_tie(outs[: count()]), [line for line, _ in watch.lines]
            self.slots = trace.slots  # type: ignore[attr-defined]
            if self.moves is not None and (own := local.now.ledger) and own.trace is trace:
                self.changes = own.changes
            return outs

        return run

    @property
    def where(self) -> str:
        others = "".join(f" or {line}" for line in list(dict.fromkeys(map(str, self.lines)))[1:_NAMED])
        return f"{self.lines[0]}{others}"

    def refusal(self, cause: object) -> TraceError:
        return TraceError(
            f"{self.where} finds two numbers exactly equal, where the chain rule may not give the derivative, and the "
            f"function cannot run again at nearby points: {cause}. Start a little away from this point, "
            "or compare flatgrad.stop_gradient of them if that is no shortcut"
        )

    def _wants_limit(self) -> bool:
        """Under jit, only after a miss."""
        return bool(known(self.moves)) or paths.current_path() is None or paths.is_pinned(self._line)

    @property
    def _line(self) -> SourceLine:
        """It stands for the tie among the lines of a miss, and is none of a branch or a loop."""
        return self.lines[0]._replace(backward=True)

    def held(self, f: FlatFunction, point: Values) -> FlatFunction:
        """``f`` at nearby points as it is now, for a pullback that may be called when its surroundings have changed."""
        try:
            recording = self._recorded(f, list(map(widened, point))) if self._wants_limit() else f
        except FAILURES as error:
            return functools.partial(_refuse, str(error))
        self.changes = Changes()
        return recording

    def corrected(self, derive: Derive, point: Values, usual: Derivative) -> Values:
        """The derivative at this point. ``derive`` gives it elsewhere, by running the function again."""
        assert self.moves is not None
        if state.stage is None and all(map(_has_numbers, [self.moves, *point, *usual.values, *usual.parts])):
            return limit_at(functools.partial(self._undone, derive), point, usual, self.where)
        cause = "this code was compiled for other points"
        if self._wants_limit():
            try:
                return self._branch(derive, point, usual)
            except FAILURES as error:
                cause = str(error)
        refusal = self.refusal(cause)
        require(~self.moves, Guard(lambda batch_index: refusal, Miss((self._line,))))
        return usual.parts

    def _undone(self, derive: Derive, point: Values) -> Derivative:
        transaction, outer = Transaction([self.root]), Trace()
        try:
            with self.changes.rewound(), without_output(), transaction.open(), _at_most(100 * self.slots + 10_000):
                with outer if state.traces else contextlib.nullcontext():
                    found = derive(point)
                self.changes.require_enough(transaction.has_changes())
                transaction.undo()
                return found
        except (TraceError, EffectBailout) as error:
            raise self.refusal(error) from None
        finally:
            for storage, value in outer.written.items():
                storage.replace(value)

    def _recorded(self, f: FlatFunction, point: Values) -> Closure:
        """It keeps only the checks among its effects."""
        with self.changes.rewound(), _Aside():
            ledger.begin()
            region = Region(None)
            region.runs_once = True
            with region.recording():
                graph, captured = region.closure(region.inputs, f(*[region.input(type_of(x), False) for x in point]))
        self.changes.require_enough(bool(region.journal))
        return Closure(_bounded(paths.only_checked(graph)), captured)

    def _branch(self, derive: Derive, point: Values, usual: Derivative) -> Values:
        point = list(map(widened, point))
        closure = self._recorded(lambda *near: list(itertools.chain(*derive(near))), point)
        like = Nearby(closure.graph, len(point), self.where, _compiled)

        def from_nearby() -> Values:
            parts = limit.of(closure, like, point, [*usual.values, *usual.parts])
            return [converted(x, own.dtype) for x, own in zip(parts, usual.parts, strict=True)]

        assert self.moves is not None
        return run_cond(self.moves, from_nearby, lambda: usual.parts)


def with_limits(derive: Callable[[FlatFunction, Values], Derivative], f: FlatFunction, point: Values) -> Values:
    """What ``derive(f, point)`` gives for a recorded function, or at a moving tie its limit."""
    ties = SpecialPoints(f)
    usual = derive(ties.watching(f), point)

    def nearby(near: Values) -> Derivative:
        return derive(f, [converted(x, own.dtype) for x, own in zip(near, point, strict=True)])

    return usual.parts if ties.moves is None else ties.corrected(nearby, point, usual)


def _at_most(slots: int) -> contextlib.AbstractContextManager[None]:
    """A derivative that makes more values is Endless."""

    def stop(count: int) -> None:
        if count > slots:
            raise Endless

    return setting(state, "on_growth", stop)


def _endless(batch_element: object) -> Endless:
    return Endless()


def _bounded(graph: Graph) -> Graph:
    """The same for the iterations of each loop that has no limit."""
    nodes = []
    for node in graph.nodes:
        is_free = node.primitive is loop and type(node.inputs[0]) is not Var and node.inputs[0] == UNBOUNDED
        nodes.append(node.with_graphs(_bounded)._replace(inputs=[_MOST, *node.inputs[1:]] if is_free else node.inputs))
        if is_free:
            nodes.append(Node(TABLE["less"], [node.outputs[0], _MOST], {}, [has_ended := Var(type_of(TRUE))]))
            nodes.append(Node(check, [has_ended], {"error": _endless, "batch_axes": 0}, []))
    return Graph(graph.inputs, nodes, graph.outputs)


def _refuse(cause: str, *args: Value) -> NoReturn:
    raise TraceError(cause)


def _has_numbers(x: Value) -> bool:
    return not isinstance(x, Tracer) or (x.owner.concrete and (type(x) is Resident or _has_numbers(x.lower())))


def _compiled(graph: Graph) -> Compiled:
    return Compiled(Closure(graph, []), [False] * len(graph.inputs), {})
