"""An ordinary use of each third-party package, as a scalar function of a small vector. One file for each field.

A driver imports its package itself, so that a case pays for no other's import.
"""

from . import earth, energy, engineering, geometry, life, physics, statistics, waves
from .case import CASES

__all__ = ["CASES", "earth", "energy", "engineering", "geometry", "life", "physics", "statistics", "waves"]
