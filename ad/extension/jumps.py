"""Where a recorded function of time and state jumps.

A *switch* is a node whose result is constant in pieces, such as a comparison or ``floor``. Its *mode* says which piece
holds. Each kind can give its result for a mode that is locked, and a residual that is smooth across the jump.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from flatgrad.ad.core import is_inexact
from flatgrad.ad.core.graph import Atom, Graph, Node, Var, flows, prune, select, variables, without_effects
from flatgrad.ad.core.types import Flags, Value
from flatgrad.ad.primitives.control.branch import branch
from flatgrad.ad.primitives.control.loop import loop
from flatgrad.ad.primitives.elementwise import Elementwise, converted
from flatgrad.ad.primitives.indexing import gather

MOST_ELEMENTS = 128  # of one switch that depends on the state; each of them restarts the solver
_PRODUCTS = {"multiply", "strong_multiply"}
_ARITHMETIC = {"add", "subtract", "divide", "negative", *_PRODUCTS}
_SEARCHED = {"loop", "map", "checkpoint"}  # calls in which a jump is reported. One with a rule of its own is trusted


class SwitchKind(NamedTuple):
    """``residual(mode, *operands)``, ``mode(result, *operands)`` and ``result(mode, *operands)``."""

    residual: Callable[..., Value]
    mode: Callable[..., Value] = lambda result, *_: result
    result: Callable[..., Value] = lambda mode, *_: mode


def _between_knots(mode: Value, table: Value, x: Value) -> Value:
    """It vanishes at both ends of the interval."""

    def distance(i: Value) -> Value:
        inside = np.clip(i, 0, table.size - 1)
        knot = gather(table, inside, axes=(0,))
        return np.where((i == inside) & np.isfinite(knot), x - knot, 1)

    position = converted(mode, np.dtype(np.int64))
    return distance(position - 1) * distance(position)


_COMPARISON, _ROUNDING = SwitchKind(lambda _, x, y: x - y), SwitchKind(lambda _, x: x)
_REMAINDER = SwitchKind(lambda _, x, y: x / y, lambda out, x, y: np.rint((x - out) / y), lambda n, x, y: x - n * y)
KINDS = {
    **dict.fromkeys(["less", "less_equal", "greater", "greater_equal", "equal"], _COMPARISON),
    **dict.fromkeys(["sign", "signbit", "floor", "ceil", "trunc", "rint", "cast"], _ROUNDING),
    **dict.fromkeys(["remainder", "fmod"], _REMAINDER),
    "floor_divide": SwitchKind(_REMAINDER.residual),
    "copysign": SwitchKind(lambda _, x, y: y, lambda _, x, y: np.signbit(y), lambda s, x, y: np.abs(x) * (1 - 2 * s)),
    "searchsorted": SwitchKind(_between_knots),
}


class Sources(NamedTuple):
    """Which inputs of a graph vary with the time, with the state, and with anything else that is traced."""

    time: Flags
    state: Flags
    traced: Flags


class Jump(NamedTuple):
    """``path`` leads to the node: its position, and before that the position and side of each enclosing branch."""

    path: tuple[int, ...]
    size: int
    is_watched: bool
    may_move: bool = True  # with the state or with something traced, and not only with the time
    is_kink: bool = False  # only the slope jumps


def _reached(graph: Graph, flags: Flags) -> set[Var]:
    every = [*graph.inputs, *(var for node in graph.nodes for var in node.outputs)]
    return set(select(every, flows(Graph(graph.inputs, graph.nodes, every), flags, True)))


def find_jumps(graph: Graph, sources: Sources, used: Flags) -> Iterator[Jump]:
    """The nodes that make the used outputs or their slopes jump, in the order in which they run."""
    reached = [_reached(graph, flags) for flags in sources]
    needed = prune(without_effects(graph), used)[0]
    live = set(variables([*needed.outputs, *(atom for node in needed.nodes for atom in node.inputs)]))
    users: dict[Var, list[Node]] = {}
    for node in needed.nodes:
        for var in variables(node.inputs):
            users.setdefault(var, []).append(node)

    for position, node in enumerate(graph.nodes):
        marks = Sources(*([type(atom) is Var and atom in found for atom in node.inputs] for found in reached))
        wanted = [var in live for var in node.outputs]
        on_state, on_traced = any(marks.state), any(marks.traced)
        if not any(wanted) or not (on_state or any(marks.time)):
            continue
        if node.primitive is branch:
            inner = Sources(*(flags[1:] for flags in marks))
            for side, nested in enumerate(node.graphs):
                for jump in find_jumps(nested, inner, wanted):
                    yield jump._replace(path=(position, side, *jump.path))
        elif node.primitive.name in _SEARCHED or node.primitive.name in ("argmax", "argmin"):
            if (on_state or on_traced) and _may_jump_inside(node, marks):
                yield Jump((position,), 0, False)
        elif _is_kink(node, users):
            yield Jump((position,), 0, False, on_state or on_traced, is_kink=True)
        elif _is_switch(node, users, on_state or on_traced):
            if _is_continuous(graph, node, users):
                yield Jump((position,), 0, False, on_state or on_traced, is_kink=True)
                continue
            size = int(np.prod(node.outputs[0].shape))
            yield Jump((position,), size, size <= MOST_ELEMENTS or not on_state, on_state or on_traced)


def _may_jump_inside(node: Node, marks: Sources) -> bool:
    if not node.graphs:
        return True
    (graph,) = node.graphs

    def of_body(flags: Flags) -> Flags:
        """Whatever a loop carries may come to depend on anything that it reads."""
        own, carry = node.params["sizes"].operands(flags), node.params["sizes"].operands(node.inputs).carry
        return [*own.constants, False, *(any(flags) and is_inexact(x.dtype) for x in carry), *own.xs]

    sources = Sources(*map(of_body, marks)) if node.primitive is loop else marks
    jumps = find_jumps(graph, sources, [is_inexact(out.dtype) for out in graph.outputs])
    return any(jump.may_move and not jump.is_kink for jump in jumps)


def _is_kink(node: Node, users: dict[Var, list[Node]]) -> bool:
    """A power, as in ``abs(x) ** 2``, is taken to smooth it."""
    if node.primitive.name not in ("maximum", "minimum", "absolute") or node.inputs[0].dtype.kind != "f":
        return False
    return any(user.primitive.name not in ("square", "power") for user in users.get(node.outputs[0], [node]))


def _is_switch(node: Node, users: dict[Var, list[Node]], may_move: bool) -> bool:
    name = node.primitive.name
    if name not in KINDS or node.inputs[0].dtype.kind != "f" or 0 in node.outputs[0].shape:
        return False
    if name == "cast":
        return node.outputs[0].dtype.kind in "iu"
    if name == "equal":  # only as the middle of a sign, as in heaviside
        return any(user.primitive.name == "sign" for var in variables(node.inputs) for user in users[var])
    if name == "searchsorted":  # in fixed data, which may be long and is mostly interpolated
        return may_move and node.inputs[0].shape != (0,)
    return True


def _is_continuous(graph: Graph, node: Node, users: dict[Var, list[Node]]) -> bool:
    """Whether all that reads a comparison or a sign is the same on both sides of it, as in ``where(x > 0, x, 0)``."""
    name, (result,) = node.primitive.name, node.outputs
    if name == "sign":
        operands = [node.inputs[0], node.inputs[0].dtype.type(0)]
    elif KINDS[name] is _COMPARISON:
        operands = list(node.inputs)
    else:
        return False

    def agrees(var: Var, at: _Threshold) -> bool:
        return var not in variables(graph.outputs) and all(agrees_in(user, var, at) for user in users[var])

    def agrees_in(user: Node, var: Var, at: _Threshold) -> bool:
        others = [atom for atom in user.inputs if atom is not var]
        if user.primitive.name in ("cast", "broadcast"):
            return agrees(user.outputs[0], at)
        if user.primitive.name == "where" and user.inputs[0] is var and len(others) == 2:
            return bool(np.isclose(at.value(others[0]), at.value(others[1]), rtol=1e-6, atol=0))
        return user.primitive.name in _PRODUCTS and len(others) == 1 and bool(at.value(others[0]) == 0)

    with np.errstate(all="ignore"):
        return any(agrees(result, _Threshold(graph, x, y)) for x, y in (operands, operands[::-1]) if type(x) is Var)


class _Threshold:
    """The values of variables where ``x`` equals ``y``. What does not follow from that is an arbitrary number."""

    def __init__(self, graph: Graph, x: Var, y: Atom) -> None:
        self._graph, self._generator = graph, np.random.default_rng(0)
        self._values: dict[Var, Atom] = {}
        self._certain: set[Var] = set()
        self._values[x] = self.value(y)
        if self._are_certain([y]):
            self._certain.add(x)

    def _are_certain(self, atoms: Sequence[Atom]) -> bool:
        return self._certain.issuperset(variables(atoms))

    def value(self, atom: Atom, depth: int = 16) -> Atom:
        if type(atom) is not Var:
            return atom
        if atom not in self._values:
            self._values[atom] = self._computed(atom, depth)
        return self._values[atom]

    def _computed(self, var: Var, depth: int) -> Atom:
        node = self._graph.makers.get(var)
        if node and depth and (isinstance(node.primitive, Elementwise) or node.primitive.name == "broadcast"):
            operands = [self.value(atom, depth - 1) for atom in node.inputs]
            if self._are_certain(node.inputs):
                self._certain.add(var)
            if node.primitive.name == "broadcast":
                return operands[0]
            if var in self._certain or node.primitive.name in _ARITHMETIC:
                return node.primitive(*operands, **node.params)
        return np.float64(self._generator.uniform(0.5, 1.5))
