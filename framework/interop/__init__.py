"""Wraps a function of NumPy arrays as a differentiable function of PyTorch or JAX, which is imported on first use."""

from flatgrad import exports
from flatgrad.interop.into_jax import to_jax
from flatgrad.interop.into_torch import to_torch

__all__ = ["to_jax", "to_torch"]

exports.publish(__name__)
