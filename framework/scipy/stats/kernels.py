"""Overrides for the C parts of ``gaussian_kde``."""

import numpy as np
import scipy.stats as ss

from flatgrad.ad.core.errors import user_line
from flatgrad.ad.core.types import ArrayLike, Value
from flatgrad.ad.numpy.boundary import to_user, to_value
from flatgrad.ad.numpy.exponentials import logsumexp
from flatgrad.ad.primitives.solves import divide_left
from flatgrad.ad.python.attributes import attribute
from flatgrad.scipy.dispatch import overrides_method
from flatgrad.scipy.operands import doubles


def _exponents(self: ss.gaussian_kde, points: ArrayLike) -> tuple[Value, Value]:
    """The logarithm of each kernel at each point, and the kernels' weights."""
    data, weights, low = (doubles(attribute(self, name)) for name in ("dataset", "weights", "cho_cov"))
    at = np.atleast_2d(doubles(points))
    at = at.T if at.shape == (1, len(data)) else at
    if at.ndim != 2 or len(at) != len(data):
        raise ValueError(f"{user_line()}: points have dimension {len(at)}, dataset has dimension {len(data)}")
    squares = np.sum((divide_left(low, at, True)[:, :, None] - divide_left(low, data, True)[:, None]) ** 2, 0)
    return -squares / 2 - np.sum(np.log(np.diagonal(low) * (2 * np.pi) ** 0.5)), weights


@overrides_method(ss.gaussian_kde, "evaluate", "__call__")
def evaluate(self: ss.gaussian_kde, points: ArrayLike) -> ArrayLike:
    exponents, weights = _exponents(self, points)
    return to_user(np.exp(exponents) @ weights)


@overrides_method(ss.gaussian_kde, "logpdf")
def logpdf(self: ss.gaussian_kde, x: ArrayLike) -> ArrayLike:
    exponents, weights = _exponents(self, x)
    return to_user(to_value(logsumexp(exponents, 1, weights)))
