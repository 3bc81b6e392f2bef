"""Random numbers that are a function of a key, and so are the same plain, compiled and batched."""

from flatgrad.ad.numpy.random import bernoulli, categorical, fold_in, key, normal, permutation, randint, split, uniform
from flatgrad.random.rejection import gamma

__all__ = [
    "bernoulli",
    "categorical",
    "fold_in",
    "gamma",
    "key",
    "normal",
    "permutation",
    "randint",
    "split",
    "uniform",
]
