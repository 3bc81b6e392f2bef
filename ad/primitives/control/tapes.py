"""Tapes: the residuals that a loop saves for its backward pass, one element per iteration.

A tape is a scalar whose dtype is a ``TapeDType`` (loop.py), so a batch of tapes is an array, and tapes can nest. Only
loops write and read them. Past its end a tape reads as zeros, so the empty tape is the zero tangent.
"""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from flatgrad.ad.core import ArrayType, Primitive, zeros
from flatgrad.ad.core.types import Index, Shape, Shaped, Value

if TYPE_CHECKING:
    from flatgrad.ad.primitives.control.loop import TapeDType


class TapeArray:
    """An array of tapes outside compiled code."""

    def __init__(self, dtype: "TapeDType", lists: np.ndarray) -> None:
        self.dtype, self.lists, self.shape, self.ndim = dtype, lists, lists.shape, lists.ndim

    @classmethod
    def of(cls, dtype: "TapeDType", elements: list[Value]) -> "TapeArray":
        lists = np.empty((), object)
        lists[()] = elements
        return cls(dtype, lists)

    def element(self, i: int) -> Value:
        elements = self.lists[()]
        return elements[i] if i < len(elements) else zeros(self.dtype.element)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Index) -> "TapeArray":
        return TapeArray(self.dtype, self.lists[*(index if isinstance(index, tuple) else (index,)), ...])

    def reshape(self, shape: Shape) -> "TapeArray":
        return TapeArray(self.dtype, self.lists.reshape(shape))

    def transpose(self, axes: Shape) -> "TapeArray":
        return TapeArray(self.dtype, self.lists.transpose(axes))

    def copy(self) -> "TapeArray":
        return self

    def __array_function__(
        self, function: Callable[..., np.ndarray], types: object, args: Sequence[Any], kwargs: object
    ) -> "TapeArray":
        if function is np.stack:
            return TapeArray(self.dtype, np.stack([batch_element.lists for batch_element in args[0]]))
        return TapeArray(self.dtype, function(self.lists, *args[1:])) if function is np.broadcast_to else NotImplemented


def element_type(tape: Shaped) -> ArrayType:
    return tape.dtype.element  # type: ignore[attr-defined]


class Empty(Primitive):
    name = "empty_tape"
    always_staged = total = cheap = True

    def evaluate(self, dtype: "TapeDType") -> TapeArray:
        return TapeArray.of(dtype, [])

    def infer(self, dtype: "TapeDType") -> ArrayType:
        return dtype.scalar


class Length(Primitive):
    name = "length"
    differentiable = False
    total = cheap = True

    def evaluate(self, tape: TapeArray) -> np.int64:
        return np.int64(len(tape.lists[()]))

    def infer(self, tape: ArrayType) -> ArrayType:
        return ArrayType((), np.dtype(np.int64))


empty, length = Empty(), Length()
