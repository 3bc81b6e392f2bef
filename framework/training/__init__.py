"""Training: fit, batches, losses, minimize and MPI."""

from flatgrad.training.fitting import Run, fit

__all__ = ["Run", "fit"]
