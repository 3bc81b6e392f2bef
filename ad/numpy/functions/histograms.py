"""Histograms in several dimensions. Their counts have derivatives with respect to the weights."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from flatgrad.ad.core.dispatch import implements
from flatgrad.ad.core.types import ArrayLike, Scalar, Value
from flatgrad.ad.numpy.functions.indexing import replaced
from flatgrad.ad.numpy.functions.statistics import any_edges, bin_slots
from flatgrad.ad.numpy.values import asvalue

Ranges = Sequence[tuple[Scalar, Scalar] | None] | None


@implements(np.histogramdd)
def histogramdd(
    sample: ArrayLike, bins: Any = 10, range: Ranges = None, density: bool = False, weights: ArrayLike | None = None
) -> tuple[Value, list[Value]]:
    columns = np.atleast_2d(asvalue(sample) if isinstance(sample, list | tuple) else asvalue(sample).T)
    each = bins if np.iterable(bins) else [bins] * len(columns)
    spans = [None] * len(columns) if range is None else range
    axes = zip(columns, each, spans, strict=True)
    edges = [any_edges(x if span is None else np.zeros(0), own, span) for x, own, span in axes]
    shape = [len(own) + 1 for own in edges]
    slots = sum(
        bin_slots(own, x) * math.prod(shape[i + 1 :]) for i, (own, x) in enumerate(zip(edges, columns, strict=True))
    )
    counts = replaced(np.zeros(math.prod(shape)), slots, 1 if weights is None else asvalue(weights), add=True)
    counts = counts.reshape(shape)[(slice(1, -1),) * len(shape)]
    if density:
        counts = counts / counts.sum() / functools.reduce(np.multiply.outer, map(np.diff, edges))
    return counts, edges


@implements(np.histogram2d)
def histogram2d(
    x: ArrayLike,
    y: ArrayLike,
    bins: Any = 10,
    range: Ranges = None,
    density: bool = False,
    weights: ArrayLike | None = None,
) -> tuple[Value, ...]:
    each = [bins, bins] if np.iterable(bins) and len(list(bins)) != 2 else bins
    counts, edges = histogramdd([asvalue(x), asvalue(y)], each, range, density, weights)
    return counts, *edges
