"""Slicing a flat vector so that each slice depends only on the operations that produced its own elements.

The gradient of a flat vector is recorded as a chain of writes, one per component, and a plain slice depends on the
whole chain. Rebuilding the slice from the writes that overlap it lets the compiler drop the others as dead code.
"""

from collections.abc import Sequence

from flatgrad.ad.core import shapes
from flatgrad.ad.core.graph import Atom, Node, Stage, Staged, Var
from flatgrad.ad.core.types import Array, Value
from flatgrad.ad.numpy.boundary import to_public
from flatgrad.ad.numpy.handle import is_handle
from flatgrad.ad.primitives.elementwise import Elementwise, accumulate, add
from flatgrad.ad.primitives.indexing import slice_, update

_MAX_DEPTH = 32  # operations to look through, besides writes


def parts_of(vector: Array, spans: Sequence[tuple[int, int]]) -> list[Array]:
    """``vector[..., start:stop]`` for each span, to be read only."""
    if not is_handle(vector) or vector.ndim != 1 or not isinstance(vector.value, Staged):
        return [vector[..., start:stop] for start, stop in spans]
    slicer = _Slicer()
    return [to_public(slicer.cut(vector.value, range(*span))) for span in spans]


def _value(stage: Stage, atom: Atom) -> Value:
    return stage.captured.get(atom, Staged(stage, atom)) if type(atom) is Var else atom


def _overlap(a: range, b: range) -> range:
    return range(max(a.start, b.start), min(a.stop, b.stop))


def _within(part: range, whole: range) -> range:
    return range(part.start - whole.start, part.stop - whole.start)


def _place(node: Node) -> range | None:
    """The elements that a write changes, if they are consecutive."""
    (place,) = node.params["region"] if node.primitive is update else (None,)
    if isinstance(place, range):
        return place if place.step == 1 and node.inputs[1].shape == (len(place),) else None
    return None if place is None else range(place, place + 1)


class _Slicer:
    def __init__(self) -> None:
        self._producers: dict[Stage, dict[Var, Node]] = {}
        self._made: dict[tuple[Var, range], Value] = {}

    def producer(self, x: Value) -> tuple[Node, list[Value]] | None:
        """The node that produced a value, and its operands."""
        if not isinstance(x, Staged):
            return None
        if x.owner not in self._producers:
            self._producers[x.owner] = {var: node for node in x.owner.nodes for var in node.outputs}
        node = self._producers[x.owner].get(x.variable)
        return node and (node, [_value(x.owner, atom) for atom in node.inputs])

    def cut(self, x: Value, span: range, depth: int = 0) -> Value:
        if len(span) == x.size:
            return shapes.reshaped(x, (x.size,))
        if not isinstance(x, Staged) or depth > _MAX_DEPTH:
            return slice_(x, region=(span,))
        if (key := (x.variable, span)) not in self._made:
            self._made[key] = self._through_writes(x, span, depth + 1)
        return self._made[key]

    def _through_writes(self, x: Value, span: range, depth: int) -> Value:
        writes = []
        while (made := self.producer(x)) and (place := _place(made[0])) is not None:
            node, (x, new) = made
            if common := _overlap(place, span):
                writes.append((self.cut(new, _within(common, place), depth), _within(common, span), node.params["add"]))
        part = self._through(*made, span, depth) if made else None
        part = slice_(x, region=(span,)) if part is None else part
        for new, place, is_sum in reversed(writes):
            if len(place) < len(span):
                part = update(part, new, region=(place,), add=is_sum)
            else:
                part = accumulate(part, new) if is_sum else new
        return part

    def _through(self, node: Node, operands: list[Value], span: range, depth: int) -> Value | None:
        """Push a slice through one node, or return None.

        It stops at most arithmetic on several whole vectors, where it would duplicate work.
        """
        primitive, sizes = node.primitive, [x.size for x in operands]
        if primitive is shapes.broadcast and sizes == [1]:
            return primitive(operands[0], shape=(len(span),))
        if primitive is shapes.copy:
            return self.cut(operands[0], span, depth)
        if primitive is shapes.concatenate:
            places = [range(sum(sizes[:k]), sum(sizes[: k + 1])) for k in range(len(sizes))]
            pieces = [(x, _overlap(place, span), place) for x, place in zip(operands, places, strict=True)]
            return primitive(*[self.cut(x, _within(own, place), depth) for x, own, place in pieces if own], axis=0)
        if isinstance(primitive, Elementwise) and (sum(n > 1 for n in sizes) == 1 or primitive in (add, accumulate)):
            return primitive(*[self.cut(x, span, depth) if x.size > 1 else x for x in operands], **node.params)
        return None
