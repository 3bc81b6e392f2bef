"""Local graph analysis around a switch: it proves the function continuous there, or finds that a kink becomes a
jump."""

import math
from collections.abc import Callable, Container, Iterator, Sequence

import numpy as np

from flatgrad.ad.core.graph import Atom, Graph, Node, Var, backward_slice, variables
from flatgrad.ad.extension.kinds import COMPARISON, kind_of
from flatgrad.ad.primitives.elementwise import Elementwise

_PRODUCTS = {"multiply", "strong_multiply"}
_ARITHMETIC = {"add", "subtract", "divide", "negative", "square", *_PRODUCTS}
_MOVES = {"broadcast", "reshape", "transpose", "slice", "copy", "gather", "concatenate", "update"}
_LOGIC = {"bitwise_and", "bitwise_or", "bitwise_xor", "invert", "cast"}
_EXTREMA = {"maximum", "minimum", "max", "min"}
_FEW_VECTORS = 8


class DefUse:
    """Def-use queries on a graph that has no dead code."""

    def __init__(self, graph: Graph) -> None:
        self._graph, self._outputs = graph, set(variables(graph.outputs))
        self._users: dict[Var, list[Node]] = {}
        for node in graph.nodes:
            for var in variables(node.inputs):
                self._users.setdefault(var, []).append(node)

    def readers(self, var: Var, through: Container[str] = ()) -> Iterator[tuple[Node, Var]]:
        """The users of ``var``, looking past the primitives in ``through``. Each comes with the variable that it
        reads."""
        pending, seen = [var], {var}
        while pending:
            for user in self._users.get(own := pending.pop(), []):
                if user.primitive.name not in through:
                    yield user, own
                elif user.outputs[0] not in seen:
                    seen.add(user.outputs[0])
                    pending.append(user.outputs[0])

    def is_made_by(self, atom: Atom, *names: str) -> bool:
        """Whether one of the named primitives defines ``atom``, apart from changes of shape or dtype."""
        node = self._graph.makers.get(self._origin(atom, {"broadcast", "reshape", "transpose", "cast"}))
        return node is not None and node.primitive.name in names

    def makers(self, atom: Atom, through: Container[str] | None = None) -> Iterator[Node]:
        """The backward slice of ``atom``. With ``through``, it is followed only across those primitives."""
        found = backward_slice(
            self._graph.nodes, [atom], lambda node: through is None or node.primitive.name in through
        )
        return reversed(found)

    def is_smoothed(self, node: Node) -> bool:
        """Whether a kink feeds only powers of at least 2, as in ``abs(x) ** 2``, which have a continuous slope."""

        def is_power(user: Node) -> bool:
            exponent = user.inputs[1] if user.primitive.name == "power" else 2
            return user.primitive.name in ("square", "power") and type(exponent) is not Var and exponent >= 2

        is_zero_there = node.primitive.name == "absolute" or any(_is_same(x, 0) for x in node.inputs)
        result = node.outputs[0]
        return is_zero_there and result not in self._outputs and all(map(is_power, self._users[result]))

    def is_divisor(self, node: Node, varies: Callable[[Atom], bool]) -> bool:
        """Whether the node's result is part of a quotient such as ``x / abs(x)`` or ``abs(x) / x``."""
        readers = self.readers(node.outputs[0], {*_MOVES, *_PRODUCTS, "negative"})
        divisions = [user for user, _ in readers if user.primitive.name in ("divide", "reciprocal")]
        return any(varies(user.inputs[-1]) for user in divisions)

    def has_equal_operands(self, node: Node) -> bool:
        """Whether both operands are the same array, as in ``x @ x``."""
        first, second = (self._origin(x, {"reshape", "transpose"}) for x in node.inputs)
        return first is second

    def is_in_unit_vector(self, node: Node, varies: Callable[[Atom], bool]) -> bool:
        """Whether a square or a ``hypot`` feeds a quotient such as ``x / norm(x)``, which jumps where x passes through
        zero. Large batches of vectors are left out: their signs change so often that monitoring them would cost more
        than the solve."""
        readers = self.readers(node.outputs[0], {"sum", "add", "reshape"})
        roots = [user for user, _ in readers if user.primitive.name in ("sqrt", "length_from_square")]
        return any(
            self.is_divisor(root, varies)
            for root in ([node] if node.primitive.name == "hypot" else roots)
            if root.inputs[0] is node.outputs[0] or math.prod(root.outputs[0].shape) <= _FEW_VECTORS
        )

    def is_compared_with_level(self, result: Var, levels: Sequence[Atom]) -> bool:
        """Whether ``result``, which equals one of the ``levels`` on whole regions, is compared with that level, as in
        ``maximum(x, 0) > 0`` or ``x == max(x)``. The comparison jumps where ``result`` has its kink."""
        for user, own in self.readers(result, {*_MOVES, *_EXTREMA, "shared_extremum"}):
            name = user.primitive.name
            if name == "sign" or (name == "cast" and user.outputs[0].dtype.kind == "b"):
                others: list[Atom] = [0]
            else:
                others = [x for x in user.inputs if x is not own] if kind_of(user) is COMPARISON else []
            if any(self._may_equal(x, level) for x in others for level in levels):
                return True
        return False

    def _may_equal(self, x: Atom, y: Atom) -> bool:
        return _is_same(x, y) or _is_same(self._origin(x), self._origin(y))

    def _origin(self, atom: Atom, through: Container[str] = _MOVES) -> Atom:
        node = self._graph.makers.get(atom) if type(atom) is Var else None
        return self._origin(node.inputs[0], through) if node and node.primitive.name in through else atom

    def picks_constants(self, node: Node, varies: Callable[[Atom], bool]) -> bool:
        """Whether a comparison selects between values that depend on neither time nor state, so that it surely
        jumps."""
        for user, own in self.readers(node.outputs[0], _MOVES | _LOGIC):
            others = [x for x in user.inputs if x is not own]
            if user.primitive.name in ("where", *_PRODUCTS) and not any(map(varies, others)):
                return True
        return False

    def is_continuous(self, node: Node) -> bool:
        """Whether every user of a comparison or a sign has the same value on both sides of the threshold, as in
        ``where(x > 0, x, 0)``."""
        if node.primitive.name == "sign":
            operands = [node.inputs[0], node.inputs[0].dtype.type(0)]
        elif kind_of(node) is COMPARISON:
            operands = list(node.inputs)
        else:
            return False
        with np.errstate(all="ignore"):
            sides = [(x, y) for x, y in (operands, operands[::-1]) if type(x) is Var]
            return any(self._agrees(node.outputs[0], _Threshold(self._graph, x, y)) for x, y in sides)

    def _agrees(self, var: Var, at: "_Threshold") -> bool:
        return var not in self._outputs and all(self._agrees_in(user, var, at) for user in self._users[var])

    def _agrees_in(self, user: Node, var: Var, at: "_Threshold") -> bool:
        others, (result, *_) = [atom for atom in user.inputs if atom is not var], user.outputs
        if user.primitive.name in ("cast", "broadcast", "invert"):
            return self._agrees(result, at)
        if user.primitive.name == "where" and user.inputs[0] is var and len(others) == 2:
            rounding = 16 * np.finfo(result.dtype).eps if result.dtype.kind in "fc" else 0
            is_same = np.isclose(at.value(others[0]), at.value(others[1]), rtol=rounding, atol=0)
            return bool(is_same) and not self.is_compared_with_level(result, others)
        is_zero = user.primitive.name in _PRODUCTS and len(others) == 1 and bool(at.value(others[0]) == 0)
        return is_zero and not self.is_compared_with_level(result, [0])


def _is_same(x: Atom, y: Atom) -> bool:
    return x is y if type(x) is Var or type(y) is Var else bool(x == y)


class _Threshold:
    """Evaluates variables under the assumption ``x == y``. A variable that this does not determine gets a random value,
    so two expressions agree only if they are identical at the threshold."""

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
                found = node.primitive.evaluate(*operands, **node.params)[()]
                # An exact zero from random values holds for any values.
                self._certain.update([var] if found == 0 else [])
                return found
        return np.float64(self._generator.uniform(0.5, 1.5))
