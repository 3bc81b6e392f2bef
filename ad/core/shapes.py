"""Linear primitives that rearrange, repeat, join or sum elements. The interpreters themselves need them."""

import functools
import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Protocol, cast

import numpy as np

from flatgrad.ad.core.dtypes import FLOAT32, is_half
from flatgrad.ad.core.tracing import ArrayType, Primitive, or_zeros, repeated, type_of
from flatgrad.ad.core.types import (
    ArrayT,
    Cotangents,
    Flags,
    JvpResult,
    Operand,
    Shape,
    Tangents,
    Value,
    Values,
    VjpResult,
)


class _MoveAxis(Protocol):
    def __call__(self, a: ArrayT, source: int | Sequence[int], destination: int | Sequence[int], /) -> ArrayT: ...


moveaxis = cast(_MoveAxis, np.moveaxis)  # NumPy's stub admits only an ndarray


def batch_size(args: Values, batched: Flags) -> int:
    return next(a.shape[0] for a, flag in zip(args, batched, strict=True) if flag)


def with_batch(value: Value, batched: bool, size: int) -> Value:
    """The value with a batch axis, repeated along it if it had none."""
    return value if batched else broadcast(value, shape=(size, *value.shape))


def reshaped(x: Value, shape: Shape) -> Value:
    return x if x.shape == shape else reshape(x, shape=shape)


def broadcasts(shape: Shape, to: Shape) -> bool:
    return len(shape) <= len(to) and all(a in (1, b) for a, b in zip(shape[::-1], to[::-1], strict=False))


def broadcasted(x: Value, shape: Shape) -> Value:
    return x if x.shape == shape else broadcast(x, shape=shape)


def transposed(x: Value, axes: Sequence[int]) -> Value:
    return x if list(axes) == sorted(axes) else transpose(x, axes=tuple(axes))


def with_element_rank(x: Value, rank: int) -> Value:
    """A batched value with axes of length 1 inserted after the batch axis, so that each element has this rank."""
    return reshaped(x, (x.shape[0], *(1,) * (rank + 1 - x.ndim), *x.shape[1:]))


@functools.lru_cache(1024)
def _broadcast_axes(shape: Shape, target: Shape) -> Shape:
    padded = (1,) * (len(target) - len(shape)) + shape
    return tuple(i for i, (a, b) in enumerate(zip(target, padded, strict=True)) if a != b)


def sum_to(g: Value, shape: Shape) -> Value:
    """Undo broadcasting from ``shape`` by summing."""
    if g.shape == shape:
        return g
    if not isinstance(g.dtype, np.dtype):
        return g.dtype.sum(g)
    axes = _broadcast_axes(shape, g.shape)
    return reshaped(reduce_sum(g, axes=axes) if axes else g, shape)


def inverse(permutation: Sequence[int]) -> tuple[int, ...]:
    return tuple(sorted(range(len(permutation)), key=permutation.__getitem__))


def shifted(axes: Sequence[int]) -> tuple[int, ...]:
    """The same axes, after a batch axis has been put in front."""
    return tuple(axis + 1 for axis in axes)


class Linear(Primitive):
    """A primitive that is linear in its one operand. It gives its ``transpose`` in place of derivatives."""

    total = True

    if TYPE_CHECKING:  # it has one result

        def __call__(self, *args: Operand, **params: object) -> Value: ...

    def transpose(self, *args: Any, **params: Any) -> Any:
        """``(g, operand_type)``: the operand's cotangent. For complex maps this is the conjugate transpose."""
        raise NotImplementedError

    def jvp(self, args: Values, tangents: Values, **params: object) -> JvpResult:
        return self(*args, **params), self(*tangents, **params)

    def vjp(self, args: Values, active: Flags, **params: object) -> VjpResult:
        operand = type_of(args[0])
        return self(*args, **params), lambda g: [self.transpose(g, operand, **params)]


class Reshape(Linear):
    name = "reshape"
    cheap = view = True

    def evaluate(self, x: np.ndarray, shape: Shape) -> Value:
        return x.reshape(shape)

    def infer(self, x: ArrayType, shape: Shape) -> ArrayType:
        return ArrayType(shape, x.dtype)

    def transpose(self, g: Value, x: ArrayType, shape: Shape) -> Value:
        return self(g, shape=x.shape)

    def batch(self, args: Values, batched: Flags, shape: Shape) -> Value:
        return self(args[0], shape=(args[0].shape[0], *shape))


class Transpose(Linear):
    name = "transpose"
    cheap = view = True

    def evaluate(self, x: np.ndarray, axes: Shape) -> Value:
        return x.transpose(axes)

    def infer(self, x: ArrayType, axes: Shape) -> ArrayType:
        return ArrayType(tuple(x.shape[axis] for axis in axes), x.dtype)

    def transpose(self, g: Value, x: ArrayType, axes: Shape) -> Value:
        return self(g, axes=inverse(axes))

    def batch(self, args: Values, batched: Flags, axes: Shape) -> Value:
        return self(args[0], axes=(0, *shifted(axes)))


class Broadcast(Linear):
    name = "broadcast"
    cheap = view = True

    def evaluate(self, x: np.ndarray, shape: Shape) -> Value:
        return repeated(x, shape) if isinstance(x, np.generic) else np.broadcast_to(x, shape)

    def infer(self, x: ArrayType, shape: Shape) -> ArrayType:
        return ArrayType(shape, x.dtype)

    def transpose(self, g: Value, x: ArrayType, shape: Shape) -> Value:
        return sum_to(g, x.shape)

    def batch(self, args: Values, batched: Flags, shape: Shape) -> Value:
        return self(with_element_rank(args[0], len(shape)), shape=(args[0].shape[0], *shape))


class Copy(Linear):
    """The identity, as a copy. It protects a value from a later write in place to its source."""

    name = "copy"
    cheap = view = True

    def evaluate(self, x: np.ndarray) -> Value:
        return x.copy()

    def infer(self, x: ArrayType) -> ArrayType:
        return x

    def transpose(self, g: Value, x: ArrayType) -> Value:
        return g

    def batch(self, args: Values, batched: Flags) -> Value:
        return self(args[0])


class Sum(Linear):
    name = "sum"

    def evaluate(self, x: np.ndarray, axes: Shape) -> Value:
        return x.sum(axes, FLOAT32).astype(x.dtype) if is_half(x.dtype) else x.sum(axes, x.dtype)

    def infer(self, x: ArrayType, axes: Shape) -> ArrayType:
        return ArrayType(tuple(n for i, n in enumerate(x.shape) if i not in axes), x.dtype)

    def transpose(self, g: Value, x: ArrayType, axes: Shape) -> Value:
        return broadcasted(keep_axes(g, x.shape, axes) if g.shape else g, x.shape)

    def batch(self, args: Values, batched: Flags, axes: Shape) -> Value:
        return self(args[0], axes=shifted(axes))


def keep_axes(reduced: Value, shape: Shape, axes: Sequence[int]) -> Value:
    """A reduction's result with the reduced axes put back, at length one."""
    return reshaped(reduced, tuple(1 if i in axes else n for i, n in enumerate(shape)))


class Concatenate(Primitive):
    name = "concatenate"
    total = True

    def evaluate(self, *parts: np.ndarray, axis: int) -> Value:
        return np.concatenate(parts, axis)

    def infer(self, *parts: ArrayType, axis: int) -> ArrayType:
        shape, dtype = parts[0]
        return ArrayType((*shape[:axis], sum(p.shape[axis] for p in parts), *shape[axis + 1 :]), dtype)

    def jvp(self, args: Values, tangents: Tangents, axis: int) -> JvpResult:
        return self(*args, axis=axis), self(*map(or_zeros, tangents, args), axis=axis)

    def vjp(self, args: Values, active: Flags, axis: int) -> VjpResult:
        edges = list(itertools.accumulate((a.shape[axis] for a in args), initial=0))

        def pullback(g: Value) -> Cotangents:
            spans = zip(active, edges, edges[1:], strict=False)
            return [g[(slice(None),) * axis + (slice(a, b),)] if flag else None for flag, a, b in spans]

        return self(*args, axis=axis), pullback

    def batch(self, args: Values, batched: Flags, axis: int) -> Value:
        size = batch_size(args, batched)
        return self(*[with_batch(a, flag, size) for a, flag in zip(args, batched, strict=True)], axis=axis + 1)


reshape, transpose, broadcast, copy = Reshape(), Transpose(), Broadcast(), Copy()
reduce_sum, concatenate = Sum(), Concatenate()
