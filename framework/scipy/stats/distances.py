"""Distances between samples."""

import numpy as np
import scipy.stats as ss

from flatgrad.ad.core.types import ArrayLike, Value
from flatgrad.scipy.operands import check, doubles, overrides_values, pick


def _weights(given: ArrayLike | None, values: Value) -> Value:
    weights = np.ones(values.shape) if given is None else doubles(given)
    check(np.logical_not(weights < 0), "All weights must be non-negative.")
    check((np.sum(weights) > 0) & (np.sum(weights) < np.inf), "Weight array-like sum must be positive and finite.")
    return weights


@overrides_values(ss.wasserstein_distance)
def wasserstein_distance(
    u_values: ArrayLike, v_values: ArrayLike, u_weights: ArrayLike | None = None, v_weights: ArrayLike | None = None
) -> Value:
    """SciPy's own code counts equal values together, which gives the empty interval between them the wrong height,
    and so the wrong derivative. Here each is a step of its own."""
    u, v = np.real(doubles(u_values)), np.real(doubles(v_values))
    values, weights = np.concatenate([u, v]), np.concatenate([_weights(u_weights, u), _weights(v_weights, v)])
    order = np.argsort(values, stable=True)
    steps = pick(weights, order)
    of_u, of_v = (np.cumsum(np.where(own, steps, 0)) for own in (order < len(u), order >= len(u)))
    return np.abs(of_u / of_u[-1] - of_v / of_v[-1])[:-1] @ np.diff(pick(values, order))
