"""Finds the switches (see kinds.py) at which a recorded function of time and state, or its slope, may jump.

The search is conservative: an operation counts unless it is known to be smooth.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, cast

import numpy as np

from flatgrad.ad.core import Tracer, concrete, is_concrete, is_inexact, type_of
from flatgrad.ad.core.graph import Atom, Closure, Graph, HigherOrder, Node, Var, flows, prune, stage, without_effects
from flatgrad.ad.core.types import Flags, Shape, Value
from flatgrad.ad.extension.continuity import DefUse
from flatgrad.ad.extension.kinds import SwitchKind, digest, kind_of
from flatgrad.ad.extension.rules import ruled
from flatgrad.ad.primitives.control.branch import branch
from flatgrad.ad.primitives.control.calls import attempted
from flatgrad.ad.primitives.control.implicit import implicit
from flatgrad.ad.primitives.control.loop import loop, settled
from flatgrad.ad.primitives.control.mapping import mapped
from flatgrad.ad.primitives.elementwise import stop_gradient
from flatgrad.ad.python.paths import specialised

# A value's dependencies are a bit mask. TIME, STATE and the bit of each traced input propagate as derivatives do.
TIME, STATE, CARRY, FIRST_INPUT = 1, 2, 4, 8  # CARRY: any dependence on earlier iterations of a loop
_VARYING = TIME | STATE
MANY_SWITCHES = 128  # elements of a state-dependent switch above which events cost more than step control
_MOST_MODES = 2**22  # for one switch, summed over the iterations of the loops around it
_PARTIAL = ("sqrt", "log", "log1p", "log2", "log10", "power", "arcsin", "arccos", "arccosh", "arctanh")
_SCALINGS = ("multiply", "divide", "negative", "add", "subtract", "cast", "broadcast", "reshape")
_DIRECTION = SwitchKind(None, lambda _, *xs: np.stack([digest(x < 0) for x in xs]))
Path = tuple[int, ...]


class Jump(NamedTuple):
    """A switch in a graph. ``path`` locates it: a node index and a subgraph index for each enclosing node, then its own
    index."""

    path: Path
    line: str
    kind: SwitchKind
    shape: Shape  # of its modes: an axis for each enclosing loop or map, then one for its elements
    sources: int  # the dependency mask of its operands
    order: int  # the lowest derivative order that needs it as an event; 0 if the solution itself benefits
    is_lockable: bool  # if false, its modes can only be read, as one hash
    is_certain: bool = False  # whether the function is known to jump there

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def may_move(self) -> bool:
        """Whether the position of the jump depends on the state or on a traced input, and not only on the time."""
        return bool(self.sources & ~(TIME | CARRY))


class _Nesting(NamedTuple):
    path: Path = ()
    rows: Shape = ()
    is_lockable: bool = True


def _rows(node: Node, masks: Sequence[int]) -> int | None:
    """The most iterations that a loop or a map can run. None if a loop has no bound, or if its exit depends on a carry
    that varies with time or state, as in an iteration to convergence."""
    if node.primitive is mapped:
        return node.params["size"]
    (body,), sizes = node.graphs, node.params["sizes"]
    constants, _, carry, xs = sizes.inputs(masks)
    flags = [*[False] * len(constants), False, *(bool(mask & _VARYING) for mask in carry), *[False] * len(xs)]
    return None if flows(body, flags, False)[0] else node.params["most"]


def equation_of(node: Node) -> Closure:
    """The residual of an ``implicit`` node, as a function of its operands."""
    return stage(node.params["equation"].residual, [type_of(x) for x in node.inputs])


def _searched(node: Node) -> Sequence[Graph]:
    """The subgraphs of a node in which to look for switches. Those of a nested solve are skipped, since it handles its
    own."""
    if node.primitive is implicit:
        return [equation_of(node).graph]
    return () if node.primitive in (ruled, attempted) else node.graphs


def _propagate_bits(masks: Sequence[int], count: int, reach: Callable[[list[bool]], Flags]) -> list[int]:
    """The dependency masks of ``count`` results. ``reach`` maps flags on the operands to flags on the results, and is
    run once for each bit."""
    found, every = [0] * count, functools.reduce(operator.or_, masks, 0) & ~CARRY
    for bit in (1 << i for i in range(every.bit_length()) if every >> i & 1):
        found = [old | bit * flag for old, flag in zip(found, reach([bool(m & bit) for m in masks]), strict=True)]
    return found


def _output_masks(node: Node, masks: Sequence[int]) -> list[int]:
    """The dependency masks of a node's results, from those of its operands."""
    primitive, every = node.primitive, functools.reduce(operator.or_, masks, 0)
    if isinstance(primitive, HigherOrder):
        found = _propagate_bits(masks, len(node.outputs), lambda flags: primitive.flows(flags, True, **node.params))
    else:
        found = [every if primitive.differentiable else 0] * len(node.outputs)
    return [mask * is_inexact(var.dtype) | every & CARRY for var, mask in zip(node.outputs, found, strict=True)]


def _body_masks(node: Node, masks: Sequence[int]) -> list[int]:
    """The dependency masks of the inputs of a loop's body, at the fixed point of its carries."""
    (body,), sizes = node.graphs, node.params["sizes"]
    own = sizes.operands(masks)
    carry = _propagate_bits(masks, sizes.carry, lambda flags: settled(body, sizes, sizes.operands(flags), True)[1])
    varies = settled(body, sizes, sizes.operands([bool(mask & (_VARYING | CARRY)) for mask in masks]), False)[1]
    return [*own.constants, 0, *(mask | CARRY * flag for mask, flag in zip(carry, varies, strict=True)), *own.xs]


def find_jumps(closure: Closure) -> list[Jump]:
    """The switches that the results of ``f(t, u)`` depend on, in execution order."""
    graph, captured = closure
    masks = [FIRST_INPUT << i if isinstance(x, Tracer) and is_inexact(x.dtype) else 0 for i, x in enumerate(captured)]
    search = _JumpSearch(graph, [*masks, TIME, STATE], [True] * len(graph.outputs), _Nesting())
    search.given = {var: functools.partial(stop_gradient, x) for var, x in zip(graph.inputs, captured, strict=False)}
    return [jump for jump in search if jump.may_move or not jump.order]


class _JumpSearch:
    """Iterates over the switches of one graph and its subgraphs. ``given`` maps each input that depends on neither time
    nor state to a function that computes its value."""

    def __init__(self, graph: Graph, masks: Sequence[int], used: Flags, place: _Nesting) -> None:
        needed = prune(without_effects(graph), used)[0]
        self.graph, self.place, self.around = graph, place, DefUse(needed)
        self.live, self.masks = needed.makers, dict(zip(graph.inputs, masks, strict=True))
        self.given: dict[Var, Callable[[], Value | None]] = {}
        self.known = functools.cache(self._known)
        for node in needed.nodes:
            self.masks.update(zip(node.outputs, _output_masks(node, self._masks(node)), strict=True))

    def _masks(self, node: Node) -> list[int]:
        return [self.masks.get(atom, 0) if type(atom) is Var else 0 for atom in node.inputs]

    def _varies(self, atom: Atom) -> bool:
        return type(atom) is Var and bool(self.masks[atom] & _VARYING)

    def _is_seamless(self, atom: Atom) -> bool:
        return self.around.is_made_by(atom, "seamless")

    def _known(self, atom: Atom) -> Value | None:
        if type(atom) is not Var or atom in self.given:
            return self.given[atom]() if type(atom) is Var else atom
        node = self.graph.makers.get(atom)
        if node is None or node.primitive.multiple or (self.place.path and not node.primitive.total):
            return None
        operands = [self.known(x) if type(x) is Var else x for x in node.inputs]
        found = [x for x in operands if x is not None]
        return node.primitive(*found, **node.params) if len(found) == len(operands) else None

    def __iter__(self) -> Iterator[Jump]:
        for position, node in enumerate(self.graph.nodes):
            masks, used = self._masks(node), [var in self.live for var in node.outputs]
            sources = functools.reduce(operator.or_, masks, 0)
            if not any(used) or not sources & _VARYING:
                continue
            if node.graphs:
                for side, graph in enumerate(_searched(node)):
                    yield from self._inside(node, graph, masks, used, (*self.place.path, position, side))
            elif (kind := self._kind(node)) and (order := self._order(node, kind, sources)) is not None:
                yield self._jump(node, kind, sources, order, (*self.place.path, position))

    def _inside(self, node: Node, graph: Graph, masks: list[int], used: list[bool], path: Path) -> "_JumpSearch":
        primitive, place, same = node.primitive, self.place._replace(path=path), node.inputs
        if primitive is branch:
            masks, same = masks[1:], same[1:]
        elif primitive is loop:
            masks, used, same = (
                _body_masks(node, masks),
                [True, *used[1:]],
                node.params["sizes"].operands(same).constants,
            )
        elif primitive is mapped:
            same = same[: node.params["constants"]]
        elif primitive is implicit:
            masks[-1], same = functools.reduce(operator.or_, masks), []
            masks = [0] * (len(graph.inputs) - len(masks)) + masks
        if primitive in (loop, mapped):
            rows = _rows(node, masks) if place.is_lockable else None
            place = place._replace(rows=(*place.rows, rows)) if rows is not None else place._replace(is_lockable=False)
        elif has_own_rule(node):
            place = place._replace(is_lockable=False)
        inner = _JumpSearch(graph, masks, used, place)
        inner.given = {var: functools.partial(self._known, x) for var, x in zip(graph.inputs, same, strict=False)}
        return inner

    def _kind(self, node: Node) -> SwitchKind | None:
        name, x, around = node.primitive.name, node.inputs[0], self.around
        if name in ("isnan", "isinf", "isfinite"):  # these change only where a function leaves its domain
            return kind_of(node) if any(own.primitive.name in _PARTIAL for own in around.makers(x)) else None
        # True only at single points, so they matter only beside a sign, as its zero case.
        if name in ("equal", "not_equal"):
            readers = (user for var in node.inputs if type(var) is Var for user, _ in around.readers(var))
            return kind_of(node) if any(user.primitive.name == "sign" for user in readers) else None
        if name in ("arctan", "tanh") and x.dtype.kind == "f":  # a pole of the operand makes the result jump
            return _DIRECTION if any(map(self._has_pole, around.makers(x, _SCALINGS))) else None
        exponent = node.inputs[1] if name == "power" and type(node.inputs[1]) is not Var else np.nan
        is_square = (
            name == "square" or exponent == 2 or (name in ("multiply", "matmul") and around.has_equal_operands(node))
        )
        if x.dtype.kind == "f" and (is_square or name == "hypot"):
            return _DIRECTION if around.is_in_unit_vector(node, self._varies) else None
        return None if exponent.real % 1 == 0 else kind_of(node)

    def _has_pole(self, node: Node) -> bool:
        return node.primitive.name in ("divide", "reciprocal", "tan") and self._varies(node.inputs[-1])

    def _order(self, node: Node, kind: SwitchKind, sources: int) -> int | None:
        """The lowest derivative order that needs this switch as an event, or None if none does."""
        around = self.around
        if kind.is_kink:
            if node.primitive.name != "absolute" and around.is_compared_with_level(node.outputs[0], node.inputs):
                return 0
            if node.primitive.name == "absolute" and around.is_divisor(node, self._varies):
                return 1
            return None if around.is_smoothed(node) else 2
        if any(map(self._is_seamless, node.inputs)):
            return 1 if self._has_steps else 2
        if around.is_continuous(node):
            return 2
        # A long table, usually interpolated.
        is_in_fixed_data = node.primitive.name == "searchsorted" and sources == TIME
        return int(kind.is_usually_continuous or is_in_fixed_data)

    @functools.cached_property
    def _has_steps(self) -> bool:
        """Whether an interpolation table may have two equal knots, which makes a step."""
        searches = [node.inputs for node in self.live.values() if node.primitive.name == "searchsorted"]
        tables = [a for a, x in searches if self._is_seamless(x) and not self._is_seamless(a)]
        return not all(_increases(self._known(table)) for table in tables)

    def _jump(self, node: Node, kind: SwitchKind, sources: int, order: int, path: Path) -> Jump:
        shape = (*self.place.rows, math.prod(kind.shape(node.outputs[0].shape)))
        is_lockable = self.place.is_lockable and kind.residual is not None and math.prod(shape) <= _MOST_MODES
        # If only a solver's equation reads the condition, its iteration has a separate copy that a lock would miss.
        is_lockable &= {user.primitive for user, _ in self.around.readers(node.outputs[0])} != {implicit}
        is_costly = sources & CARRY or (sources & STATE and math.prod(shape) > MANY_SWITCHES)
        order = max(order, 1) if is_costly or not is_lockable else order
        is_certain = order == 1 and not sources & CARRY and self.around.picks_constants(node, self._varies)
        shape = shape if is_lockable else (*self.place.rows, 1)
        return Jump(path, str(node.line), kind, shape, sources, order, is_lockable, is_certain)


def _increases(table: Value | None) -> bool:
    """Whether the table is strictly increasing. If it is an input of compiled code, this adds a guard on the answer."""
    if table is None:
        return False
    is_so = cast(Value, np.all(table[1:] > table[:-1]))
    return bool(concrete(is_so) if is_concrete(is_so) else specialised(is_so))


def has_own_rule(node: Node) -> bool:
    """Whether a node has a custom derivative. It must run unchanged, so its switches can be read but not locked."""
    return node.primitive is implicit or "rule" in node.params
