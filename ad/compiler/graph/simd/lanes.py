"""SIMD rules for primitives. A value that differs between batch elements has one more axis, the last, for the lanes."""

from collections.abc import Sequence

import numpy as np

from flatgrad.ad.compiler.graph.rewriting import UnsuitedError
from flatgrad.ad.compiler.graph.simplify import COMBINERS
from flatgrad.ad.core import Shape, shapes, type_of
from flatgrad.ad.core.graph import Atom, Graph, Node, Var
from flatgrad.ad.core.shapes import broadcasted, reduce_sum, reshaped, transposed
from flatgrad.ad.core.types import Value, Values
from flatgrad.ad.primitives import cost
from flatgrad.ad.primitives.control.batching import batch_flat
from flatgrad.ad.primitives.control.loop import TapeDType
from flatgrad.ad.primitives.elementwise import Elementwise, multiply, where
from flatgrad.ad.primitives.indexing import gather, scatter, slice_, update
from flatgrad.ad.primitives.products import matmul
from flatgrad.ad.primitives.windows import unfold


def has_lanes(value: Value, atom: Atom) -> bool:
    """Whether the value of this atom differs between batch elements. In a tape, the elements have the lanes."""
    return len(value.shape) > len(atom.shape) or value.dtype != atom.dtype


def lanes_first(value: Value) -> Value:
    return transposed(value, [value.ndim - 1, *range(value.ndim - 1)])


def lanes_last(value: Value) -> Value:
    return transposed(value, [*range(1, value.ndim), 0])


def only(mask: Value | None, value: Value) -> Value:
    """The value with zeros in the inactive lanes."""
    return value if mask is None else where(mask, value, value.dtype.type(0))


class Lanes:
    def __init__(self, width: int) -> None:
        self.width = width

    def aligned(self, value: Value, atom: Atom) -> Value:
        return value if has_lanes(value, atom) or not atom.shape else reshaped(value, (*atom.shape, 1))

    def widened(self, value: Value, atom: Atom) -> Value:
        if isinstance(atom.dtype, TapeDType):
            raise UnsuitedError
        return broadcasted(self.aligned(value, atom), (*atom.shape, self.width))

    def apply(self, node: Node, args: Values) -> Sequence[Value]:
        """Apply a node that has no graphs or effects to operands of which some have lanes."""
        if any(isinstance(atom.dtype, TapeDType) for atom in node.inputs):
            raise UnsuitedError
        if (result := self._by_rule(node, args)) is not None:
            return [result]
        flags = list(map(has_lanes, args, node.inputs))
        routine = node.primitive.routine(*map(type_of, node.inputs), **node.params)
        if routine is None or routine.failure:
            raise UnsuitedError  # it might raise on the contents of inactive lanes
        inputs = [Var(type_of(atom)) for atom in node.inputs]
        stacks = [lanes_first(arg) if flag else arg for arg, flag in zip(args, flags, strict=True)]
        graph = Graph(inputs, [node._replace(inputs=inputs)], node.outputs)
        return list(map(lanes_last, batch_flat(graph, stacks, flags, [True] * len(node.outputs), self.width)[0]))

    def _by_rule(self, node: Node, args: Values) -> Value | None:
        primitive, params, x = node.primitive, node.params, args[0]
        if isinstance(primitive, Elementwise):
            return primitive(*map(self.aligned, args, node.inputs), **params)
        if primitive in (shapes.reshape, shapes.broadcast):
            return primitive(x, shape=(*params["shape"], self.width))
        if primitive is shapes.transpose:
            return primitive(x, axes=(*params["axes"], x.ndim - 1))
        if primitive is slice_:
            return primitive(x, region=(*params["region"], range(self.width)))
        if primitive is shapes.concatenate:
            return primitive(*map(self.widened, args, node.inputs), **params)
        if primitive in COMBINERS or primitive is unfold or primitive.name == "barrier":
            return primitive(x, **params)
        if primitive is gather:
            indices, axes = self._places(node, args, 1)
            return gather(x, *indices, axes=axes)
        if primitive in (update, scatter):
            return self.write(node, args, None)
        return self._product(node, *args) if primitive is matmul else None

    def _places(self, node: Node, args: Values, first: int) -> tuple[Values, Shape]:
        """The indices and axes of a gather or scatter. If an index differs between lanes, every axis gets one, so that
        the lanes come out last."""
        indices, atoms, axes = args[first:], node.inputs[first:], node.params["axes"]
        if not any(map(has_lanes, indices, atoms)):
            return indices, axes
        others = [axis for axis in range(len(node.inputs[0].shape)) if axis not in axes]
        lead, rest = atoms[0].shape, (*(args[0].shape[axis] for axis in others), self.width)
        others += [args[0].ndim - 1] * has_lanes(args[0], node.inputs[0])
        given = [reshaped(i, (*lead, *[1] * (len(rest) - 1), self.width)) for i in map(self.widened, indices, atoms)]
        counted = np.indices(rest, np.int64, sparse=True)[: len(others)]
        return [broadcasted(index, (*lead, *rest)) for index in [*given, *counted]], (*axes, *others)

    def write(self, node: Node, args: Values, mask: Value | None) -> Value:
        """An update or a scatter that leaves the lanes outside ``mask`` as they are."""
        x, new = map(self.widened, args[:2], node.inputs)
        indices: Values = ()
        if node.primitive is update:
            place, read = {"region": (*node.params["region"], range(self.width))}, slice_
        else:
            indices, axes = self._places(node, [x, *args[1:]], 2)
            place, read = {"axes": axes}, gather  # type: ignore[assignment]
        if mask is not None:
            new = where(mask, new, np.negative(x.dtype.type(0)) if node.params["add"] else read(x, *indices, **place))
        return node.primitive(x, new, *indices, add=node.params["add"], **place)

    def _product(self, node: Node, a: Value, b: Value) -> Value:
        """A matrix product. If one operand is shared by all lanes, it is a single product."""
        (left, right), out = node.inputs, node.outputs[0]
        *stack, rows, columns = out.shape
        if not has_lanes(a, left):
            both = matmul(a, reshaped(b, (*right.shape[:-1], columns * self.width)))
            return reshaped(both, (*out.shape, self.width))
        if not has_lanes(b, right):
            turned = transposed(b, [*range(len(stack)), b.ndim - 1, b.ndim - 2])
            turned = reshaped(turned, (*stack, 1, *turned.shape[-2:]))
            return matmul(broadcasted(turned, (*stack, rows, *turned.shape[-2:])), a)
        terms = multiply(
            reshaped(a, (*left.shape, 1, self.width)), reshaped(b, (*stack, 1, *right.shape[-2:], self.width))
        )
        return reduce_sum(terms, axes=(len(stack) + 1,))

    def summed(self, graph: Graph, atom: Atom, values: dict[Var, Value], mask: Value | None) -> Value:
        """The sum of a value over the active lanes. A sum of outer products becomes a matrix product."""

        def running(of: Atom) -> Value:
            return only(mask, self.widened(values[of] if type(of) is Var else of, of))

        node = graph.makers.get(atom) if type(atom) is Var else None
        if node and node.primitive is shapes.reshape:
            return reshaped(self.summed(graph, node.inputs[0], values, mask), atom.shape)
        if node and node.primitive is shapes.transpose:
            return transposed(self.summed(graph, node.inputs[0], values, mask), node.params["axes"])
        if node and node.primitive in (multiply, matmul) and len(atom.shape) == 2 and cost.size(atom) > 1:
            a, b = node.inputs
            if node.primitive is matmul or (a.shape, b.shape) == ((atom.shape[0], 1), (1, atom.shape[1])):
                depth = a.shape[1] * self.width
                right = reshaped(transposed(running(b), [1, 0, 2]), (atom.shape[1], depth))
                return matmul(reshaped(running(a), (atom.shape[0], depth)), transposed(right, [1, 0]))
        return reduce_sum(running(atom), axes=(len(atom.shape),))

    def add_scattered(self, node: Node, args: Values, mask: Value | None) -> Value:
        """A scatter of every running lane into one total."""
        total, new, *indices = args
        rank, new = len(node.inputs[2].shape), only(mask, self.widened(new, node.inputs[1]))
        new = transposed(new, [*range(rank), new.ndim - 1, *range(rank, new.ndim - 1)])
        return scatter(total, new, *map(self.widened, indices, node.inputs[2:]), **node.params)
