"""Printing and checking values where they are computed, under any transform; finding a NaN; running uncompiled."""

from flatgrad import exports
from flatgrad.ad.transforms.debug import callback, check, print
from flatgrad.ad.transforms.modes import nans, no_jit

__all__ = ["callback", "check", "nans", "no_jit", "print"]

exports.publish(__name__)
