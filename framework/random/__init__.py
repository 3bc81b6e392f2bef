"""Random numbers as pure functions of a key. A key gives the same numbers uncompiled, compiled and batched."""

from flatgrad import exports
from flatgrad.ad.numpy.random import bernoulli, categorical, fold_in, key, normal, permutation, randint, split, uniform
from flatgrad.random.continuous import beta, dirichlet, exponential, multivariate_normal, truncated_normal
from flatgrad.random.discrete import binomial, choice, poisson
from flatgrad.random.rejection import gamma

__all__ = [
    "bernoulli",
    "beta",
    "binomial",
    "categorical",
    "choice",
    "dirichlet",
    "exponential",
    "fold_in",
    "gamma",
    "key",
    "multivariate_normal",
    "normal",
    "permutation",
    "poisson",
    "randint",
    "split",
    "truncated_normal",
    "uniform",
]

exports.publish(__name__)
