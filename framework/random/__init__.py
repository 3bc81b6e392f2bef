"""Random numbers that are a function of a key, and so are the same plain, compiled and batched."""

from flatgrad.ad.numpy.random import bernoulli, key, normal, split, uniform

__all__ = ["bernoulli", "key", "normal", "split", "uniform"]
