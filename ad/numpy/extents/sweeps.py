"""All the elements along run-time lengths, put in a buffer or reduced to one."""

from collections.abc import Sequence

import numpy as np

from flatgrad.ad.core import ArrayType, zeros
from flatgrad.ad.core.types import Value, Values
from flatgrad.ad.numpy.extents.chunks import Chunk, Chunked, wants_chunks
from flatgrad.ad.numpy.extents.lengths import Element, as_value, over
from flatgrad.ad.numpy.integers import Integer
from flatgrad.ad.primitives.elementwise import accumulate, identity
from flatgrad.ad.primitives.indexing import scatter


def tabulated(element: Element, lengths: Sequence[Integer], sizes: Sequence[int], of: ArrayType) -> Value:
    """The elements in a buffer whose leading axes have these sizes, and zeros past the lengths."""
    axes, blank = tuple(range(len(lengths))), zeros(ArrayType((*sizes, *of.shape), of.dtype))

    def body(indices: Values, carry: Values) -> Values:
        return [scatter(carry[0], element(*indices), *indices, axes=axes, add=False)]

    if not blank.size:
        return np.zeros(blank.shape, of.dtype)
    if wants_chunks(lengths):
        elements = Chunked(lambda *at: [element(*at)], lengths)
        return elements.fold(lambda chunk, whole, value: chunk.written(whole, value, chunk.indices), blank)
    return over(lengths, body, [blank])[0]


def folded(element: Element, lengths: Sequence[Integer], ufunc: np.ufunc, of: ArrayType) -> Value:
    """A ufunc with no identity must be one that a repeated element does not change."""
    if not lengths:
        return element()
    combine = accumulate if ufunc is np.add and of.dtype.kind == "f" else ufunc  # whose terms may be reordered
    has_blank = ufunc.identity is not None or (ufunc in (np.maximum, np.minimum) and of.dtype.kind != "c")
    blank = identity(ufunc, of.dtype) if has_blank else None
    start = element(*[as_value(0)] * len(lengths)) if blank is None else np.full(of.shape, blank)[()]

    def step(chunk: Chunk, total: Value, value: Value) -> Value:
        return combine(total, ufunc.reduce(value if blank is None else chunk.or_else(value, blank), 0, of.dtype))

    if wants_chunks(lengths):
        return Chunked(lambda *at: [element(*at)], lengths).fold(step, start)
    return over(lengths, lambda at, carry: [combine(carry[0], element(*at))], [start])[0]
