"""Printing and checking values where they are computed, under any transform."""

from flatgrad.ad.transforms.debug import callback, check, print

__all__ = ["callback", "check", "print"]
