"""Losses that average over their terms. Each takes ``(prediction, target, where=None)`` and returns a scalar.

The shapes must agree exactly, because broadcasting ``(n, 1)`` against ``(n,)`` gives a wrong loss that still trains.
Only a scalar target is broadcast. ``where`` is a boolean array that selects the terms to average. The other terms may
hold anything, even NaN, and get no gradient. The mean of no terms is 0.
"""

from flatgrad import exports
from flatgrad.training.losses import binary_cross_entropy, cross_entropy, huber, mae, mse

__all__ = ["binary_cross_entropy", "cross_entropy", "huber", "mae", "mse"]

exports.publish(__name__)
