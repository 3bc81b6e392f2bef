"""Debugging: print and check values under any transform, find where a NaN arises, and run without compiling."""

from flatgrad import exports
from flatgrad.ad.transforms.debug import callback, check, print
from flatgrad.ad.transforms.modes import nans, no_jit

__all__ = ["callback", "check", "nans", "no_jit", "print"]

exports.publish(__name__)
