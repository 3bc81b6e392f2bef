"""Arithmetic on strides, counted in elements."""

from collections.abc import Sequence

from flatgrad.ad.core.types import Shape


def contiguous(shape: Sequence[int]) -> Shape:
    """The strides of C order."""
    strides, step = [], 1
    for length in reversed(shape):
        strides.append(step)
        step *= length
    return tuple(reversed(strides))


def is_contiguous(shape: Sequence[int], strides: Sequence[int]) -> bool:
    return 0 in shape or all(n == 1 or a == b for n, a, b in zip(shape, strides, contiguous(shape), strict=True))


def dense_like(shape: Sequence[int], strides: Sequence[int]) -> Shape:
    """Strides without gaps that order the axes as ``strides`` does."""
    order = sorted(range(len(shape)), key=lambda axis: -abs(strides[axis]))
    dense = dict(zip(order, contiguous([shape[axis] for axis in order]), strict=True))
    return tuple(dense[axis] for axis in range(len(shape)))


def broadcast(shape: Sequence[int], strides: Sequence[int], target: Sequence[int]) -> Shape:
    return (0,) * (len(target) - len(shape)) + tuple(0 if n == 1 else s for n, s in zip(shape, strides, strict=True))


def reshape(shape: Sequence[int], strides: Sequence[int], target: Sequence[int]) -> Shape | None:
    """The strides of the same memory seen in another shape, or None if that takes a copy."""
    if 0 in shape:
        return contiguous(target)
    runs: list[tuple[int, int]] = []  # the length and stride of each stretch that has one stride
    for length, stride in zip(shape, strides, strict=True):
        if length != 1:
            if runs and runs[-1][1] == length * stride:
                length *= runs.pop()[0]
            runs.append((length, stride))
    result, left, stride = [], 1, 1
    for length in reversed(target):
        if left == 1 and length != 1:
            left, stride = runs.pop()
        if left % length:
            return None
        result.append(stride)
        left, stride = left // length, stride * length
    return tuple(reversed(result))
