"""``cupy.random`` of the simulation. As in CuPy, a generator draws arrays on the device, and hides its state."""

import sys

import numpy as np

__name__ = "cupy.random"
_states = [np.random.default_rng()]


class Generator:
    def __init__(self, number):
        self._number = number

    def standard_normal(self, size):
        return sys.modules["cupy"].asarray(_states[self._number].standard_normal(size))

    def random(self, size):
        return sys.modules["cupy"].asarray(_states[self._number].random(size))


def default_rng(seed):
    _states.append(np.random.default_rng(seed))
    return Generator(len(_states) - 1)


def seed(seed):
    _states[0] = np.random.default_rng(seed)


def rand(*size):
    return Generator(0).random(size)
