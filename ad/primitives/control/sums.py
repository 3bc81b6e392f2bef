"""Sums of tapes, which arise when a loop's pullback is differentiated. They are loops and maps themselves."""

import numpy as np

from flatgrad.ad.core import ArrayType, services, zeros
from flatgrad.ad.core.shapes import add_values
from flatgrad.ad.core.types import Value, Values
from flatgrad.ad.primitives.control.loop import TRUE, Iteration, counter, run_loop
from flatgrad.ad.primitives.control.mapping import run_map
from flatgrad.ad.primitives.control.tapes import length
from flatgrad.ad.primitives.indexing import gather


def add_tapes(a: Value, b: Value) -> Value:
    if a.shape:
        return run_map(lambda x, y: [add_tapes(x, y)], [a, b], len(a))[0]
    iterations = np.maximum(length(a), length(b))
    return run_loop(lambda i, _, pair: (TRUE, [], [add_values(*pair)]), iterations, [], [a, b]).ys[0]


def sum_tapes(a: Value) -> Value:
    """The sum over axis 0."""

    def body(i: Value, total: Values, _: Values) -> Iteration:
        return TRUE, [add_tapes(total[0], gather(a, i, axes=(0,)))], []

    return run_loop(body, counter(a.shape[0]), [zeros(ArrayType(a.shape[1:], a.dtype))]).carry[0]


services.add_tapes, services.sum_tapes = add_tapes, sum_tapes
