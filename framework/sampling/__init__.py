"""Markov chain Monte Carlo. ``nuts``, ``metric`` and ``chain`` are plain Python, which jit compiles as it would a
user's; ``running`` feeds them, and ``diagnostics`` and ``posterior`` judge and hold their draws."""

from flatgrad.sampling.posterior import Posterior
from flatgrad.sampling.running import sample

__all__ = ["Posterior", "sample"]
