"""Derivatives at points where the chain rule fails although the function is differentiable.

That happens at a *tie*: an exact equality at which the code takes a special case, or a zero that meets the infinite
slope of a root. ``ties.py`` detects ties, using the static analysis in ``facts.py``. ``probe.py`` tests whether a tie
is *moving*, which means that perturbing the inputs breaks it. If so, ``limits.py`` computes the derivative as a limit
from nearby points, and ``primitive.py`` does the same inside compiled code.
"""
