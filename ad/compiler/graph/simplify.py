"""Graph to graph: inline calls, fold constants, merge repeated work, pick cheaper forms, drop dead code."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from flatgrad.ad.compiler.graph.gathers import gathered_again
from flatgrad.ad.compiler.graph.stencils import gather_sums
from flatgrad.ad.core import Primitive, Shape, shapes, type_of
from flatgrad.ad.core.errors import SourceLine
from flatgrad.ad.core.graph import Atom, Graph, Node, Var, prune, stage
from flatgrad.ad.core.types import Value
from flatgrad.ad.primitives import elementwise
from flatgrad.ad.primitives.control.branch import branch
from flatgrad.ad.primitives.control.loop import loop
from flatgrad.ad.primitives.control.mapping import mapped
from flatgrad.ad.primitives.effects import check, is_anonymous
from flatgrad.ad.primitives.elementwise import Elementwise, multiply
from flatgrad.ad.primitives.indexing import Region, scatter, slice_, update
from flatgrad.ad.primitives.products import matmul
from flatgrad.ad.primitives.reductions import reduce_max, reduce_min, reduce_prod
from flatgrad.ad.primitives.sorting import seamless
from flatgrad.ad.primitives.special_points.probe import with_tangent

# The elementwise operation by which each reduction combines two elements.
COMBINERS: dict[Primitive, Elementwise] = {
    shapes.reduce_sum: elementwise.add,
    reduce_prod: multiply,
    reduce_max: elementwise.maximum,
    reduce_min: elementwise.minimum,
}
LONGEST_REDUCTION = 4096  # a longer one goes in stages, which bounds its rounding error and gives threads work
_SHORTEST_STAGE = 64
_MOST_PARTS = 16
_EQUAL = elementwise.TABLE["equal"]
_TINY_PRODUCT = 32  # multiplications up to which any product is a fused loop
_SMALL_PRODUCT = 2**15  # multiplications up to which an integer product, or a complex one on a GPU, is a fused loop
_LARGE_PRODUCT = 2**19  # multiplications from which a thin complex product is worth a call to NumPy
_WIDE_PRODUCT = 8  # the shortest side from which a complex product is four real ones


def simplify(graph: Graph, gpu: bool = False) -> Graph:
    """On a GPU, long reductions are staged by the scheduler, and here only inside a map."""
    longest = math.inf if gpu else LONGEST_REDUCTION
    return gathered_again(prune(gather_sums(prune(_rewritten(graph, gpu, longest))[0]))[0])


def inlined(graph: Graph) -> Graph:
    """As ``simplify``, but every reduction stays whole."""
    return prune(_rewritten(graph, False, math.inf))[0]


def _rewritten(graph: Graph, gpu: bool, longest: float = LONGEST_REDUCTION, fillings: Sequence[Atom] = ()) -> Graph:
    """An input whose entry in ``fillings`` is a constant is known to be filled with that number."""
    builder, args = Builder(gpu, longest), list(graph.inputs)
    for k, filling in enumerate(fillings):
        args[k] = builder(shapes.broadcast, filling, shape=args[k].shape) if _is_constant(filling) else args[k]
    outputs = builder.inline(graph, args)
    return Graph(graph.inputs, builder.nodes, outputs)


def _is_constant(atom: Atom) -> bool:
    return type(atom) is not Var


def _are_equal(a: Atom, b: Atom) -> bool:
    return a.tobytes() == b.tobytes() if _is_constant(a) and _is_constant(b) else a is b


def _has_exact_reciprocal(x: Any) -> bool:
    return x.dtype.char in "fd" and abs(math.frexp(x)[0]) == 0.5 and abs(math.frexp(x)[1]) < 100


def _by_real_products(a: Value, b: Value) -> list[Value]:
    (p, q), (r, s) = ((elementwise.real(z), elementwise.imag(z)) for z in (a, b))
    return [elementwise.make_complex(matmul(p, r) - matmul(q, s), matmul(p, s) + matmul(q, r))]


class Builder:
    """Collects the nodes of the new graph. Each goes through the rules as it is added."""

    def __init__(self, gpu: bool, longest: float) -> None:
        self.gpu, self.longest = gpu, longest
        self.line: SourceLine | None = None
        self.nodes: list[Node] = []
        self.makers: dict[Var, Node] = {}
        self.checked: set[Var] = set()
        self.known: dict[Hashable, Sequence[Atom]] = {}

    def inline(self, graph: Graph, args: Sequence[Atom]) -> list[Atom]:
        atoms = dict(zip(graph.inputs, args, strict=True))
        for node in graph.nodes:
            inputs = [atoms[a] if type(a) is Var else a for a in node.inputs]
            self.line = node.line or self.line
            if not node.graphs:
                results = self.add(node.primitive, inputs, node.params)
            elif node.primitive is branch and _is_constant(inputs[0]):
                results = self.inline(node.graphs[0 if inputs[0] else 1], inputs[1:])
            elif node.primitive in (loop, branch, mapped):
                longest = LONGEST_REDUCTION if self.gpu and node.primitive is mapped else self.longest
                # Pass constant fillings in: a side that added to outer zeros would traverse the whole array.
                fillings = [self.before(shapes.broadcast, a) for a in inputs[1:] if node.primitive is branch]
                graphs = tuple(_rewritten(inner, self.gpu, longest, fillings) for inner in node.graphs)
                results = self.append(node.primitive, inputs, {**node.params, "graphs": graphs})
            else:
                results = self.inline(node.graphs[0], inputs)
            atoms.update(zip(node.outputs, results, strict=True))
        return [atoms[a] if type(a) is Var else a for a in graph.outputs]

    def append(self, primitive: Primitive, inputs: Sequence[Atom], params: dict[str, Any]) -> list[Var]:
        inferred = primitive.infer(*map(type_of, inputs), **params)
        node = Node(
            primitive, inputs, params, [Var(t, self.line) for t in (inferred if primitive.multiple else [inferred])]
        )
        self.nodes.append(node)
        self.makers.update(dict.fromkeys(node.outputs, node))
        return list(node.outputs)

    def add(self, primitive: Primitive, inputs: Sequence[Atom], params: dict[str, Any]) -> Sequence[Atom]:
        if primitive is check and _is_constant(inputs[0]) and inputs[0]:
            return []
        if primitive is check and type(inputs[0]) is Var:
            if inputs[0] in self.checked:
                return []
            self.checked.add(inputs[0])
        if primitive is check and inputs[0].shape and is_anonymous(params):
            everywhere = self(reduce_min, inputs[0], axes=tuple(range(len(inputs[0].shape))))
            return self.add(check, [everywhere], {**params, "batch_axes": 0})
        if primitive.effect:
            return self.append(primitive, inputs, params)
        key = (primitive, *[(a.dtype, a.tobytes()) if _is_constant(a) else a for a in inputs], *params.items())
        if key not in self.known:
            simpler = self.simpler(primitive, inputs, params)
            self.known[key] = self.append(primitive, inputs, params) if simpler is None else [simpler]
        return self.known[key]

    def __call__(self, primitive: Primitive, *inputs: Atom, **params: Any) -> Atom:
        return self.add(primitive, inputs, params)[0]

    def before(self, primitive: Primitive, atom: Atom) -> Atom:
        """The operand of ``primitive`` if that made the atom, and otherwise the atom."""
        node = self.makers.get(atom) if type(atom) is Var else None
        return node.inputs[0] if node and node.primitive is primitive else atom

    def simpler(self, primitive: Primitive, inputs: Sequence[Atom], params: dict[str, Any]) -> Atom | None:
        if primitive in (shapes.copy, elementwise.stop_gradient, elementwise.untied, elementwise.denoised, seamless):
            return inputs[0]
        if primitive is with_tangent and inputs[0].shape == inputs[1].shape:
            return inputs[0]
        if primitive is elementwise.shared and len({x.shape for x in inputs}) == 1:
            return inputs[-1]
        if isinstance(primitive, Elementwise):
            return self.elementwise(primitive, inputs, params)
        if primitive in (shapes.reshape, shapes.broadcast, shapes.transpose):
            return self.rearranged(primitive, inputs[0], params)
        is_replacement = primitive is update and not params["add"] and inputs[1].shape == inputs[0].shape
        if (is_replacement or primitive is slice_) and params["region"] == tuple(map(range, inputs[0].shape)):
            return inputs[-1]
        if primitive is update and params["add"] and (whole := self.put_back(params["region"], *inputs)) is not None:
            return whole
        if self.gpu and primitive.is_better_in_parallel(*map(type_of, inputs)):
            closure = stage(lambda *values: [primitive.in_parallel(*values, **params)], [type_of(a) for a in inputs])
            return self.inline(closure.graph, [*map(self.spelled_out, closure.captured), *inputs])[0]
        if primitive in COMBINERS:
            return self.reduction(primitive, inputs[0], params["axes"])
        return self.product(*inputs) if primitive is matmul else None

    def spelled_out(self, array: Value) -> Atom:
        """Build a short or uniform constant array from scalars, the only constants that a graph holds."""
        flat = array.ravel()
        if (flat == flat[0]).all():
            return self(shapes.broadcast, flat[0], shape=array.shape)
        parts = [self(shapes.broadcast, number, shape=(1,)) for number in flat]
        return self(shapes.reshape, self(shapes.concatenate, *parts, axis=0), shape=array.shape)

    def rearranged(self, primitive: Primitive, x: Atom, params: dict[str, Any]) -> Atom | None:
        if primitive is shapes.transpose:
            moved = [axis for axis in params["axes"] if x.shape[axis] != 1]
            shape = tuple(x.shape[axis] for axis in params["axes"])
            return self(shapes.reshape, x, shape=shape) if moved == sorted(moved) else None
        shape, source = params["shape"], self.before(shapes.broadcast, x)
        if shape == x.shape:
            return x
        if source is not x and (primitive is shapes.broadcast or not source.shape):
            return self(shapes.broadcast, source, shape=shape)
        if primitive is shapes.broadcast:
            return self(shapes.reshape, x, shape=shape) if x.shape and math.prod(shape) == math.prod(x.shape) else None
        if _is_constant(x):
            return self(shapes.broadcast, x, shape=shape)
        source = self.before(shapes.reshape, x)
        return None if source is x else self(shapes.reshape, source, shape=shape)

    def elementwise(self, primitive: Elementwise, inputs: Sequence[Atom], params: dict[str, Any]) -> Atom | None:
        if all(map(_is_constant, inputs)):
            with np.errstate(all="ignore"):
                return np.asarray(primitive.evaluate(*inputs, **params))[()]
        sources = [self.before(shapes.broadcast, a) for a in inputs]
        if any(source is not a for source, a in zip(sources, inputs, strict=True)):
            shape = np.broadcast_shapes(*(a.shape for a in inputs))
            return self(shapes.broadcast, self(primitive, *sources, **params), shape=shape)
        if primitive.name == "power" and _is_constant(inputs[1]) and inputs[0].dtype.kind == "f":
            return self.power(*inputs[:2])
        if primitive is elementwise.divide and _is_constant(inputs[1]) and _has_exact_reciprocal(inputs[1]):
            return self(multiply, inputs[0], 1 / inputs[1])
        if primitive is elementwise.where and inputs[1].shape == inputs[2].shape and _is_constant(inputs[0]):
            return inputs[1 if inputs[0] else 2]
        if primitive is elementwise.where and _are_equal(*inputs[1:]):
            return self(shapes.broadcast, inputs[1], shape=np.broadcast_shapes(*(a.shape for a in inputs)))
        if primitive is elementwise.accumulate:
            if (joined := self.both_sides(*inputs)) is not None:
                return joined
            return next((self.added(a, b) for a, b in (inputs, inputs[::-1]) if self.is_sparse(b, a)), None)
        if primitive in (multiply, elementwise.strong_multiply):
            for factor, other in (inputs, inputs[::-1]):
                if _is_constant(factor) and factor == 1 and factor.dtype.kind != "c":
                    return other
                if _is_constant(factor) and primitive is not multiply and factor == 0:
                    return self(shapes.broadcast, factor.dtype.type(0), shape=other.shape)
                if _is_constant(factor) and primitive is not multiply and factor != 0 and np.isfinite(factor):
                    return self(multiply, factor, other)
        return None

    def one_side(self, term: Atom) -> tuple[Atom, int, Callable[[], Atom]] | None:
        """For a term that is zero on one side of a ``where``: the condition, the other side, and the value there."""
        node = self.makers.get(term) if type(term) is Var else None
        if node and node.primitive is elementwise.where:
            condition, *sides = node.inputs
            zero = next((k for k, side in enumerate(sides) if _is_constant(side) and side == 0), None)
            return None if zero is None else (condition, 1 - zero, lambda: sides[1 - zero])
        if node and node.primitive is multiply:
            factor, other = node.inputs if _is_constant(node.inputs[0]) else node.inputs[::-1]
            if _is_constant(factor) and np.isfinite(factor) and self.before(elementwise.where, other) is not other:
                found = self.one_side(other)
                return found and (found[0], found[1], lambda: self(multiply, factor, found[2]()))
        return None

    def both_sides(self, a: Atom, b: Atom) -> Atom | None:
        """Merge the sum of a ``where``'s two cotangents into one select, which shortens a loop's critical path."""
        first, second = self.one_side(a), self.one_side(b)
        if not first or not second or first[0] is not second[0] or first[1] == second[1]:
            return None
        if_true, if_false = (second, first) if first[1] else (first, second)
        return self(elementwise.where, first[0], if_true[2](), if_false[2]())

    def put_back(self, region: Region, total: Atom, part: Atom) -> Atom | None:
        """Cancel the adjoint pattern of ``x[region] += y``, which slices a part out, zeroes it, and adds it back
        later."""
        taken, later = self.makers.get(part) if type(part) is Var else None, list[Node]()
        if not taken or taken.primitive is not slice_ or taken.params["region"] != region:
            return None
        while type(total) is Var and (node := self.makers.get(total)) and node.primitive is update:
            if not node.params["add"] or len(later) == _MOST_PARTS:
                total, filling = node.inputs[0], self.before(shapes.broadcast, node.inputs[1])
                is_cleared = not node.params["add"] and _is_constant(filling) and filling == 0
                if not is_cleared or total is not taken.inputs[0] or node.params["region"] != region:
                    return None
                for addition in reversed(later):
                    total = self(update, total, addition.inputs[1], **addition.params)
                return total
            later.append(node)
            total = node.inputs[0]
        return None

    def is_sparse(self, term: Atom, total: Atom) -> bool:
        """Whether a term of a sum is zero but for a few added parts, as the cotangent of a read through a view is."""
        if term.shape not in ((), total.shape):
            return False
        for _ in range(_MOST_PARTS):
            if _is_constant(filling := self.before(shapes.broadcast, term)):
                return bool(filling == 0)
            node = self.makers.get(term)
            if not node or not term.shape:
                return False
            if node.primitive not in (shapes.reshape, shapes.transpose) and not (
                node.primitive in (update, scatter) and node.params["add"]
            ):
                return False
            term = node.inputs[0]
        return False

    def added(self, total: Atom, term: Atom) -> Atom:
        """``total`` with the parts of a sparse term added where they belong."""
        if _is_constant(self.before(shapes.broadcast, term)):
            return total
        primitive, (source, *rest), params, _ = self.makers[term]
        if primitive is shapes.reshape:
            total = self(primitive, total, shape=source.shape)
        elif primitive is shapes.transpose:
            total = self(primitive, total, axes=shapes.inverse(params["axes"]))
        return self(primitive, self.added(total, source), *rest, **params)

    def power(self, x: Atom, exponent: Any) -> Atom | None:
        """Small powers by products and roots, which vectorise, stay within 3 ulp and keep NumPy's special values."""
        number = x.dtype.type
        if exponent == 0.5:  # NumPy takes the root too
            return self(elementwise.sqrt, x)
        if exponent in (-1.5, -0.5, 1.5):  # unlike the root, these see no sign in -0 or -inf
            unsigned = self(elementwise.where, self(_EQUAL, x, number(-np.inf)), number(np.inf), x)
            base = self(elementwise.add, unsigned, number(0))
            root = self(elementwise.sqrt, base)
            if exponent > 0:
                return self(multiply, base, root)
            inverse = self(elementwise.divide, number(1), root)
            return inverse if exponent == -0.5 else self(elementwise.divide, inverse, base)
        if exponent in (-1, -2):  # the square comes last, or it would overflow where the result does not
            return self.power(self(elementwise.divide, number(1), x), -exponent)
        if exponent in (2, 3, 4):
            return self(multiply, self.power(x, exponent // 2), self.power(x, exponent - exponent // 2))
        return x if exponent == 1 else self(shapes.broadcast, number(1), shape=x.shape) if exponent == 0 else None

    def product(self, a: Atom, b: Atom) -> Atom | None:
        if a.shape[-1] == 1:
            return self(multiply, a, b)
        each = math.prod(a.shape[-2:]) * b.shape[-1]
        is_large = math.prod(a.shape[:-2]) * each > _SMALL_PRODUCT
        if a.dtype.kind == "c" and not self.gpu:
            if min(*a.shape[-2:], b.shape[-1]) >= _WIDE_PRODUCT:
                closure = stage(_by_real_products, [type_of(a), type_of(b)])
                return self.inline(closure.graph, [a, b])[0]
            if each > _LARGE_PRODUCT and a.shape[-1] >= _WIDE_PRODUCT:
                return None
        elif is_large or (a.dtype.kind == "f" and each > _TINY_PRODUCT):
            return None
        rows = self(shapes.reshape, a, shape=(*a.shape, 1))
        columns = self(shapes.reshape, b, shape=(*b.shape[:-2], 1, *b.shape[-2:]))
        return self(shapes.reduce_sum, self(multiply, rows, columns), axes=(len(a.shape) - 1,))

    def reduction(self, primitive: Primitive, x: Atom, axes: Shape) -> Atom | None:
        count = math.prod(x.shape[axis] for axis in axes)
        if count == 1:
            return self(shapes.reshape, x, shape=primitive.infer(type_of(x), axes=axes).shape)
        if count <= self.longest:
            return None
        split, inner = len(axes) - 1, 1  # the axes after ``split`` fit in one stage, of ``inner`` elements
        while inner * x.shape[axes[split]] <= LONGEST_REDUCTION:
            split, inner = split - 1, inner * x.shape[axes[split]]
        outer, rest = axes[: split + 1], axes[split + 1 :]
        if inner >= _SHORTEST_STAGE:
            return self(primitive, self(primitive, x, axes=rest), axes=outer)
        axis, most = outer[-1], LONGEST_REDUCTION // inner
        length = x.shape[axis]
        block = next(d for d in range(most, 0, -1) if length % d == 0)
        if block * inner < _SHORTEST_STAGE:
            cut = length - length % most
            regions = [
                tuple(part if i == axis else range(n) for i, n in enumerate(x.shape))
                for part in (range(cut), range(cut, length))
            ]
            return self(COMBINERS[primitive], *[self(primitive, self(slice_, x, region=r), axes=axes) for r in regions])
        blocks = self(shapes.reshape, x, shape=(*x.shape[:axis], length // block, block, *x.shape[axis + 1 :]))
        return self(primitive, self(primitive, blocks, axes=shapes.shifted((axis, *rest))), axes=outer)
