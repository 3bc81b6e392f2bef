"""The operations that follow a decomposition on a tape. Its pullback replays them on other factors when eigenvalues
repeat."""

from collections.abc import Sequence
from typing import NamedTuple

from flatgrad.ad.core.shapes import copy
from flatgrad.ad.core.tracing import Primitive
from flatgrad.ad.core.types import Params, Value, Values

_LONGEST = 32  # operations


class _Use(NamedTuple):
    primitive: Primitive
    operands: Sequence[int | Value]  # a slot of the forward slice, or a constant
    params: Params
    result: int


class ForwardSlice:
    """The operations that depend on a decomposition's factors, up to a matrix product of eigenvectors with
    eigenvectors, where the choice of basis cancels.

    ``ends`` are the values in it that the rest of the tape reads.
    """

    def __init__(self, slots: Sequence[int], factors: Values) -> None:
        least = min(factor.ndim for factor in factors)
        self.start, self.slots = slots, set(slots)
        self.of_vectors = {slot for slot, factor in zip(slots, factors, strict=True) if factor.ndim > least}
        self.uses: list[_Use] = []
        self.ends: set[int] = set()

    def prepare(self, slots: Sequence[int | None], args: Values, params: Params) -> list[int | Value]:
        """The operands of the next operation, with a copy of one that it would overwrite."""
        inplace = params.get("inplace")
        found = [slot if slot is not None and slot in self.slots else x for slot, x in zip(slots, args, strict=True)]
        if inplace and not isinstance(found[0], int) and len(self.uses) < _LONGEST:
            found[0] = copy(found[0])
        return found

    def extend(self, primitive: Primitive, operands: Sequence[int | Value], params: Params, result: int | None) -> bool:
        """Add an operation, and return whether to follow its result further. ``result`` is None if it has several."""
        own = [operand for operand in operands if isinstance(operand, int)]
        if result is None or primitive.name == "barrier" or len(self.uses) == _LONGEST:
            self.ends.update(own)
            return False
        self.uses.append(_Use(primitive, operands, {k: v for k, v in params.items() if k != "inplace"}, result))
        vectors = sum(slot in self.of_vectors for slot in own)
        if primitive.name == "matmul" and vectors == 2:
            self.ends.add(result)
            return False
        self.slots.add(result)
        self.of_vectors.update([result] if vectors else [])
        return True

    def run(self, factors: Values, ends: Sequence[int], cut: Primitive) -> list[Value]:
        """Replay the slice on these factors, and return the ``ends``. Their cotangents already include their later
        uses, so those uses read them through ``cut``, which stops the derivative."""
        found = dict(zip(self.start, factors, strict=True))

        def read(operand: int | Value) -> Value:
            if not isinstance(operand, int):
                return operand
            return cut(found[operand]) if operand in ends else found[operand]

        for primitive, operands, params, result in self.uses:
            found[result] = primitive(*map(read, operands), **params)
        return [found[slot] for slot in ends]


class SliceCotangents(NamedTuple):
    """A forward slice in one backward pass: the ends that got a cotangent, and those cotangents."""

    forward_slice: ForwardSlice
    ends: Sequence[int]
    cotangents: Values
