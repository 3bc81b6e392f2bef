"""Graph to graph: float16 and bfloat16 are computed in float32.

Each result is rounded to the nearest number of its own dtype, as NumPy rounds it, and stays in a float32. So a sum or
a matrix product is rounded once, at its end. Only arguments, results and calls to the host have the narrow dtypes.
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from flatgrad.ad.core import ArrayType, Primitive, shapes, type_of
from flatgrad.ad.core.dtypes import FLOAT32, is_half
from flatgrad.ad.core.errors import SourceLine
from flatgrad.ad.core.graph import Atom, Closure, Graph, Node, Var, prune
from flatgrad.ad.primitives.control.loop import TapeDType
from flatgrad.ad.primitives.control.tapes import empty
from flatgrad.ad.primitives.effects import HostCall, barrier
from flatgrad.ad.primitives.elementwise import TABLE, Elementwise, accumulate, c_suffix, cast, strong_multiply
from flatgrad.ad.primitives.indexing import gather, scatter, slice_, update

_PARTS = (slice_, gather, update, scatter)
# The results of these are already representable in the narrow dtype.
_EXACT = {"where", "negative", "positive", "absolute", "maximum", "minimum", "max", "min", "sign", "copysign"}
_EXACT |= {"stop_gradient", "untied", "denoised", "shared_extremum", "concatenate", barrier.name}
# The terms of a derivative, and their sum over a loop's iterations too, keep all the bits of float32.
_EXACT |= {accumulate.name, strong_multiply.name}


def _unlisted(function: Any, name: str, code: str) -> Elementwise:
    """A float32 function that only this pass makes, after all derivatives."""
    return TABLE.pop(Elementwise(function, name=name, result=lambda _: FLOAT32, cost=2, f=code).name)


@functools.cache
def _rounding(dtype: np.dtype) -> Elementwise:
    name = f"round_{c_suffix(dtype)}"
    return _unlisted(lambda x: x.astype(dtype).astype(FLOAT32), name, f"fg_{name}({{0}})")


def _to_odd(x: np.ndarray) -> np.ndarray:
    """float64 cut to float32, with the last bit set if any was lost. Rounding that gives what one rounding would."""
    y = x.astype(FLOAT32)
    return ((y.view(np.uint32) - (abs(y) > abs(x))) | (abs(y) != abs(x))).view(FLOAT32)


_round_to_odd = _unlisted(_to_odd, "round_to_odd", "fg_round_to_odd({0})")


def is_conversion(node: Node) -> bool:
    """Whether this is a cast between half precision and float32, for which there is C."""
    dtypes = [node.inputs[0].dtype, node.outputs[0].dtype] if node.primitive is cast else []
    return any(map(is_half, dtypes)) and FLOAT32 in dtypes


def in_float32(closure: Closure) -> Closure:
    graph = closure.graph
    if not any(map(is_half, {atom.dtype for node in graph.walk() for atom in (*node.inputs, *node.outputs)})):
        return closure
    builder = _Widening()
    builder.stored.update((var, var) for var in graph.inputs if is_half(var.dtype))
    builder.run(graph.nodes)
    outputs = [builder.narrow(atom) for atom in graph.outputs]
    return Closure(prune(Graph(graph.inputs, builder.nodes, outputs))[0], closure.captured)


def _wide_type(of: ArrayType) -> ArrayType:
    if isinstance(of.dtype, TapeDType):
        return ArrayType(of.shape, TapeDType(_wide_type(of.dtype.element)))
    return ArrayType(of.shape, FLOAT32) if is_half(of.dtype) else of


def _wide_graph(graph: Graph) -> Graph:
    builder = _Widening()
    inputs = builder.renamed(graph.inputs)
    builder.run(graph.nodes)
    outputs = [builder.wide(atom) for atom in graph.outputs]
    return Graph(inputs, builder.nodes, outputs)


def _only_moves(node: Node) -> bool:
    return node.primitive.view or (node.primitive in _PARTS and not node.params.get("add"))


class _Widening:
    """Builds the float32 version of one graph. A variable is widened, rounded or narrowed when that form is first
    needed."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.line: SourceLine | None = None
        self.stored: dict[Var, Atom] = {}  # those that begin in their own dtype, such as arguments
        self.unrounded: dict[Var, Atom] = {}
        self.widened: dict[Var, Atom] = {}

    def add(self, primitive: Primitive, *inputs: Atom, **params: object) -> Var:
        result = Var(primitive.infer(*map(type_of, inputs), **params), self.line)
        self.nodes.append(Node(primitive, inputs, params, [result]))
        return result

    def renamed(self, names: Sequence[Var], is_exact: bool = True) -> list[Var]:
        """New variables for the float32 forms of these."""
        new = [var if (own := _wide_type(type_of(var))) == type_of(var) else Var(own, var.line) for var in names]
        for var, wide in zip(names, new, strict=True):
            (self.widened if is_exact or not is_half(var.dtype) else self.unrounded)[var] = wide
        return new

    def wide(self, atom: Atom) -> Atom:
        if type(atom) is not Var:
            return atom.astype(FLOAT32) if is_half(atom.dtype) else atom
        if atom not in self.widened:
            if atom in self.unrounded:
                self.widened[atom] = self.add(_rounding(atom.dtype), self.unrounded[atom])
            elif atom in self.stored:
                self.widened[atom] = self.add(cast, self.stored[atom], dtype=FLOAT32)
        return self.widened.get(atom, atom)

    def narrow(self, atom: Atom) -> Atom:
        if type(atom) is not Var or not is_half(atom.dtype):
            return self.wide(atom) if type(atom) is Var else atom
        if atom in self.stored:
            return self.stored[atom]
        return self.add(cast, (self.unrounded if atom in self.unrounded else self.widened)[atom], dtype=atom.dtype)

    def run(self, nodes: Sequence[Node]) -> None:
        for node in nodes:
            self.line = node.line or self.line
            types = [type_of(atom) for atom in (*node.inputs, *node.outputs)]
            if node.graphs:
                self.in_float32(node.with_graphs(_wide_graph), is_exact=True)
            elif list(map(_wide_type, types)) == types:
                self.in_float32(node, is_exact=True)
            elif node.primitive is cast:
                self.cast(node)
            elif node.primitive is empty:
                self.in_float32(node._replace(params={"dtype": _wide_type(types[0]).dtype}), is_exact=True)
            elif _only_moves(node) and type(node.inputs[0]) is Var and node.inputs[0] in self.stored:
                self.move(node)
            elif node.params.get("add"):
                self.add_to_part(node)
            elif self.can_widen(node):
                self.in_float32(node, _only_moves(node) or node.primitive.name in _EXACT)
            else:
                self.in_own_dtypes(node)

    def can_widen(self, node: Node) -> bool:
        if isinstance(node.primitive, HostCall) or node.primitive.name in ("nextafter", "spacing"):
            return False
        found = node.primitive.infer(*[_wide_type(type_of(atom)) for atom in node.inputs], **node.params)
        return list(found if node.primitive.multiple else [found]) == [_wide_type(type_of(v)) for v in node.outputs]

    def in_float32(self, node: Node, is_exact: bool) -> None:
        inputs = [self.wide(atom) for atom in node.inputs]
        self.nodes.append(node._replace(inputs=inputs, outputs=self.renamed(node.outputs, is_exact)))

    def in_own_dtypes(self, node: Node) -> None:
        self.nodes.append(node._replace(inputs=[self.narrow(atom) for atom in node.inputs]))
        self.stored.update((var, var) for var in node.outputs if is_half(var.dtype))

    def move(self, node: Node) -> None:
        """A part of an argument is read or written without converting the rest. A transpose shares its conversion."""
        self.in_own_dtypes(node)
        if node.primitive in (shapes.transpose, shapes.broadcast):
            self.in_float32(node, is_exact=True)

    def add_to_part(self, node: Node) -> None:
        """Only that part is rounded, so that a loop of such writes stays linear. A sum of cotangents is not rounded."""
        self.in_float32(node, is_exact=True)
        if not (self.line and self.line.backward):
            (result,), (_, _, *indices) = node.outputs, self.nodes[-1].inputs
            total, place = self.widened[result], {k: v for k, v in node.params.items() if k != "add"}
            part = self.add(slice_ if node.primitive is update else gather, total, *indices, **place)
            rounded = self.add(_rounding(result.dtype), part)
            self.widened[result] = self.add(node.primitive, total, rounded, *indices, **place, add=False)

    def cast(self, node: Node) -> None:
        x, (result,) = self.wide(node.inputs[0]), node.outputs
        if self.line and self.line.backward and is_half(dtype := node.inputs[0].dtype):
            x = self.add(_rounding(dtype), x)  # a gradient must overflow and underflow as it does uncompiled
        if not is_half(result.dtype):
            self.widened[result] = x if result.dtype == FLOAT32 else self.add(cast, x, dtype=result.dtype)
        elif x.dtype == np.float64:
            self.unrounded[result] = self.add(_round_to_odd, x)
        else:
            self.unrounded[result] = x if x.dtype == FLOAT32 else self.add(cast, x, dtype=FLOAT32)
