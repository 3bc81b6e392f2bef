"""Re-evaluating a function at nearby points, when its derivative has hit a moving tie.

``primitives/special_points/`` defines ties. Each re-evaluation starts from the state that the first run saw, and its
side effects are undone. At first, compiled code only guards against the tie. When that guard fails, the function is
retraced with a branch that takes the limit.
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
_MAX_ITERATIONS = counter(2**24)  # the iteration limit for a loop at a nearby point
_MAX_NAMED_LINES = 3  # source lines named in an error message


class _PlaceholderTrace(Trace):
    """A placeholder trace, because a region can only be recorded inside some transform."""

    name, concrete = "a derivative", False


class SpecialPoints:
    """The ties found while differentiating the function ``root``, and the means to correct the derivative there."""

    def __init__(self, root: object) -> None:
        self.root, self.changes = root, Changes()
        self.moves: Value | None = None
        self.lines: list[SourceLine] = []
        self.slots = 0  # the number of values that the derivative's trace created

    def watching(self, f: FlatFunction, count: Callable[[], int | None] = lambda: None) -> FlatFunction:
        """Wrap ``f`` so that it detects ties under the derivative's trace. ``count()`` results are differentiated."""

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
        others = "".join(f" or {line}" for line in list(dict.fromkeys(map(str, self.lines)))[1:_MAX_NAMED_LINES])
        return f"{self.lines[0]}{others}"

    def refusal(self, cause: object) -> TraceError:
        return TraceError(
            f"{self.where} finds two numbers exactly equal, where the chain rule may not give the derivative, and the "
            f"function cannot run again at nearby points: {cause}. Start a little away from this point, "
            "or, if the comparison does not select a special case, apply flatgrad.stop_gradient to its operands"
        )

    def _wants_limit(self) -> bool:
        """Whether to compute the limit. Under jit, that happens only after the guard against the tie has failed."""
        return bool(known(self.moves)) or paths.current_path() is None or paths.is_pinned(self._line)

    @property
    def _line(self) -> SourceLine:
        """The marker for this tie among the lines of a miss. ``backward`` keeps it distinct from a branch or a loop."""
        return self.lines[0]._replace(backward=True)

    def recorded_for_later(self, f: FlatFunction, point: Values) -> FlatFunction:
        """Record ``f`` now for use at nearby points, because a pullback may be called after its closure has changed."""
        try:
            recording = self._recorded(f, list(map(widened, point))) if self._wants_limit() else f
        except FAILURES as error:
            return functools.partial(_refuse, str(error))
        self.changes = Changes()
        return recording

    def corrected(self, derive: Derive, point: Values, usual: Derivative) -> Values:
        """Return the derivative at ``point``: ``usual``, or at a moving tie the limit of ``derive`` at nearby
        points."""
        assert self.moves is not None
        if state.stage is None and all(map(_is_concrete, [self.moves, *point, *usual.values, *usual.parts])):
            return limit_at(functools.partial(self._without_side_effects, derive), point, usual, self.where)
        cause = "this code was compiled for other points"
        if self._wants_limit():
            try:
                return self._branch(derive, point, usual)
            except FAILURES as error:
                cause = str(error)
        refusal = self.refusal(cause)
        require(~self.moves, Guard(lambda batch_index: refusal, Miss((self._line,))))
        return usual.parts

    def _without_side_effects(self, derive: Derive, point: Values) -> Derivative:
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
        """Record ``f`` from the state that the first run saw, dropping all its effects except checks."""
        with self.changes.rewound(), _PlaceholderTrace():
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
    """``derive(f, point)`` for a recorded function ``f``, replaced by its limit at a moving tie."""
    ties = SpecialPoints(f)
    usual = derive(ties.watching(f), point)

    def nearby(near: Values) -> Derivative:
        return derive(f, [converted(x, own.dtype) for x, own in zip(near, point, strict=True)])

    return usual.parts if ties.moves is None else ties.corrected(nearby, point, usual)


def _at_most(slots: int) -> contextlib.AbstractContextManager[None]:
    """A context in which a derivative that creates more than ``slots`` values raises Endless."""

    def stop(count: int) -> None:
        if count > slots:
            raise Endless

    return setting(state, "on_growth", stop)


def _endless(batch_element: object) -> Endless:
    return Endless()


def _bounded(graph: Graph) -> Graph:
    """Give each unbounded loop an iteration limit, at which it raises Endless."""
    nodes = []
    for node in graph.nodes:
        is_free = node.primitive is loop and type(node.inputs[0]) is not Var and node.inputs[0] == UNBOUNDED
        nodes.append(
            node.with_graphs(_bounded)._replace(inputs=[_MAX_ITERATIONS, *node.inputs[1:]] if is_free else node.inputs)
        )
        if is_free:
            nodes.append(Node(TABLE["less"], [node.outputs[0], _MAX_ITERATIONS], {}, [has_ended := Var(type_of(TRUE))]))
            nodes.append(Node(check, [has_ended], {"error": _endless, "batch_axes": 0}, []))
    return Graph(graph.inputs, nodes, graph.outputs)


def _refuse(cause: str, *args: Value) -> NoReturn:
    raise TraceError(cause)


def _is_concrete(x: Value) -> bool:
    return not isinstance(x, Tracer) or (x.owner.concrete and (type(x) is Resident or _is_concrete(x.lower())))


def _compiled(graph: Graph) -> Compiled:
    return Compiled(Closure(graph, []), [False] * len(graph.inputs), {})
