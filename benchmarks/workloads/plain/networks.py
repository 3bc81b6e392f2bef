"""What the three neural networks share."""

import math

import numpy as np


def weights(rng, *shape):
    return (rng.normal(size=shape) / math.sqrt(math.prod(shape[:-1]))).astype(np.float32)
