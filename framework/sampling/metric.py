"""The metric (mass matrix) of NUTS: a linear change of coordinates that makes the posterior nearly standard normal.

It is diagonal plus low rank: a scale for each coordinate, and a further factor along each of a few directions. For a
normal distribution, the standard deviation of the gradients is the reciprocal of that of the draws. So the square root
of their ratio gives a scale, long before the draws have covered the distribution. For any other distribution, that
scale minimises the Fisher divergence.
"""

from typing import NamedTuple

import numpy as np

from flatgrad.ad.core.libraries import trace_as_users_code
from flatgrad.ad.core.types import Array

trace_as_users_code(__name__)

DENSE = 64  # up to this many coordinates, the metric may have full rank
# The greatest rank beyond that. From 26 on, OpenBLAS finds eigenvectors on threads that compete with the chains.
DIRECTIONS = 24


class Metric(NamedTuple):
    scale: Array
    directions: Array  # orthonormal rows, of which the first ``rank`` count
    factors: Array
    rank: int


def unit_metric(size: int) -> Metric:
    count = size if size <= DENSE else DIRECTIONS
    return Metric(np.ones(size), np.zeros((count, size)), np.ones(count), 0)


def apply_low_rank(metric: Metric, vector: Array) -> Array:
    """``vector``, scaled along each of the metric's directions by that direction's factor."""
    result = vector.copy()
    for k in range(metric.rank):
        result += (metric.factors[k] - 1) * (metric.directions[k] @ vector) * metric.directions[k]
    return result


def _centred(rows: Array, used: Array) -> Array:
    """The ``used`` rows minus their mean, with zeros for the others. Equal rows give exact zeros."""
    rows = np.where(used[:, None], rows - rows[np.argmax(used)], 0.0)
    return np.where(used[:, None], rows - np.sum(rows, 0) / np.sum(used), 0.0)


def _scales(draws: Array, gradients: Array, used: Array, default: Array | float) -> Array:
    spread, slope = np.sum(_centred(draws, used) ** 2, 0), np.sum(_centred(gradients, used) ** 2, 0)
    variance = spread / np.sum(used)
    # Where the log density is flat or linear the gradients do not vary, so cap the scale by the spread of the draws.
    scale = np.minimum(np.sqrt(np.sqrt(spread / slope)), 100 * np.sqrt(variance))
    return np.where(np.isfinite(scale) & (scale > 0), scale, default)


def _orthonormal(rows: Array) -> Array:
    """Orthonormalise rows by Gram-Schmidt, with zeros for a dependent row. LAPACK's QR would start threads that compete
    with the chains."""
    result = np.zeros_like(rows)
    for k in range(len(rows)):
        row = rows[k] / np.max(np.abs(rows[k]))
        for _ in range(2):  # the second pass removes the rounding errors of the first
            row -= result @ row @ result
        if (length := np.sqrt(row @ row)) > 1e-10:
            result[k] = row / length
    return result


def _directions(draws: Array, gradients: Array, count: int) -> Array:
    """The eigenvectors of cov(draws) - cov(gradients) with the eigenvalues farthest from 0, by subspace iteration."""

    def times(basis: Array) -> Array:
        return basis @ draws.T @ draws - basis @ gradients.T @ gradients

    size = draws.shape[1]
    basis = np.eye(count, size)
    if count < size:
        # A start with a component along every axis.
        basis = np.cos(np.outer(np.arange(count) + 0.5, np.arange(size) + 0.5))
        for _ in range(3):
            basis = _orthonormal(times(basis))
    return np.linalg.eigh(times(basis) @ basis.T)[1].T @ basis


def estimated(old: Metric, draws: Array, gradients: Array, count: int) -> Metric:
    """A metric from the first ``count`` rows. The directions come from the earlier half of them and the factors from
    the later half, so that a direction which stood out by chance gets a factor near 1 and is dropped."""
    rows = np.arange(len(draws))
    early, late = rows < count // 2, (rows >= count // 2) & (rows < count)
    scale = _scales(draws, gradients, early | late, old.scale)
    draws, gradients = draws / scale, gradients * scale
    # Far out in a tail the products could overflow.
    bounded = [np.clip(np.nan_to_num(_centred(part, early)), -1e100, 1e100) for part in (draws, gradients)]
    directions = _directions(bounded[0], bounded[1], len(old.factors))
    factors = _scales(draws @ directions.T, gradients @ directions.T, late, 1.0)
    gains = np.abs(np.log(factors))
    order = np.argsort(-gains)
    least = 1.6 if len(scale) > DIRECTIONS else 1.2  # in high dimensions a direction costs more, and is less certain
    return Metric(scale, directions[order], factors[order], int(np.sum(gains > np.log(least))))
