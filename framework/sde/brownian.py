"""A Brownian path as a function of a key and a time, so that steps of any size sample the same path.

In the Lévy-Ciesielski construction, W on [0, 1] is a line plus tent functions of ever smaller width, each with a normal
coefficient. A time lies under one tent of each level, and the counter-based generator computes that tent's coefficient
from its index.
"""

import numpy as np

from flatgrad.ad.extension import Array, normal_at

LEVELS = 31  # below 2 ** -LEVELS of the span the path is linear
_TENTS = 2.0 ** np.arange(LEVELS)  # the number of tents in each level


def brownian(key: Array, fraction: Array, size: int, dtype: np.dtype) -> Array:
    """``size`` independent standard Brownian motions, at a float64 time in [0, 1]."""
    scaled = fraction * _TENTS
    tent = np.minimum(np.floor(scaled), _TENTS - 1)
    heights = np.minimum(scaled - tent, tent + 1 - scaled) / np.sqrt(_TENTS)
    numbers = np.concatenate([[0], _TENTS + tent]).astype(np.int64).astype(np.uint32)
    weights = np.concatenate([fraction[None], heights]).astype(dtype)
    return np.sum(weights * normal_at(key, numbers, np.arange(size, dtype=np.uint32)[:, None]), axis=-1)
