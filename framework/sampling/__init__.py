"""Markov chain Monte Carlo.

nuts.py, metric.py and chain.py are plain Python, which jit compiles as it would a user's code. running.py drives the
chains, diagnostics.py measures their convergence, and posterior.py holds the result.
"""

from flatgrad.sampling.posterior import Posterior
from flatgrad.sampling.running import sample

__all__ = ["Posterior", "sample"]
