"""Training: fit, batches, losses, minimize and MPI."""

from flatgrad.training.fitting import fit
from flatgrad.training.running import Run

__all__ = ["Run", "fit"]
