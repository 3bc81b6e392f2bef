"""The choice of residuals, against a search through every subset."""

import itertools

import numpy as np

from flatgrad.ad.core import ArrayType
from flatgrad.ad.core.graph import Var
from flatgrad.ad.primitives.control.min_cut import recomputed


def saved(reads, operands, again):
    todo, needed = list(reads), set()
    while todo:
        needed.add(var := todo.pop())
        todo += operands[var] if var in again else []
    return needed - again


def size(var):
    return var.shape[0]


def test_the_cut_is_the_smallest_and_recomputes_least():
    rng = np.random.default_rng(0)
    for _ in range(200):
        names = [Var(ArrayType((int(n),), np.dtype(bool))) for n in rng.choice([1, 8, 8, 24], 10)]
        operands = {names[k]: [names[j] for j in rng.integers(0, k, rng.integers(1, 3))] for k in range(3, 10)}
        operands = {var: own for var, own in operands.items() if rng.random() < 0.85}
        reads = [var for var in names if rng.random() < 0.5]
        choices = (set(own) for n in range(len(operands) + 1) for own in itertools.combinations(operands, n))
        best = min((sum(map(size, saved(reads, operands, own))), len(own)) for own in choices)
        found = recomputed(reads, operands.get, size)
        assert (sum(map(size, saved(reads, operands, found))), len(found)) == best
