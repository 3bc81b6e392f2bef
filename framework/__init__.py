"""Differentiate and compile the NumPy you already write."""

import importlib
from types import ModuleType

from flatgrad.ad import (
    Binomial,
    Periodic,
    TraceError,
    asarray,
    check_grads,
    checkpoint,
    cond,
    custom_jvp,
    custom_vjp,
    debug,
    fori_loop,
    grad,
    hessian,
    jacobian,
    jit,
    jvp,
    scan,
    stop_gradient,
    to_cpu,
    to_gpu,
    tree,
    value_and_grad,
    vjp,
    vmap,
    while_loop,
)
from flatgrad.batching import batches
from flatgrad.components import ComponentArray
from flatgrad.flattening import destructure
from flatgrad.minimizing import minimize
from flatgrad.saving import load, save
from flatgrad.training import fit

__all__ = [
    "Binomial",
    "ComponentArray",
    "Periodic",
    "TraceError",
    "asarray",
    "batches",
    "check_grads",
    "checkpoint",
    "cond",
    "custom_jvp",
    "custom_vjp",
    "debug",
    "destructure",
    "fit",
    "fori_loop",
    "grad",
    "hessian",
    "jacobian",
    "jit",
    "jvp",
    "load",
    "minimize",
    "save",
    "scan",
    "stop_gradient",
    "to_cpu",
    "to_gpu",
    "tree",
    "value_and_grad",
    "vjp",
    "vmap",
    "while_loop",
]

_MODULES = ("layers", "linalg", "losses", "mpi", "numpy", "ode", "optim", "random", "sparse", "special")


def __getattr__(name: str) -> ModuleType:
    """Import a submodule when it is first used, so that importing flatgrad stays quick."""
    if name in _MODULES:
        return importlib.import_module(f"flatgrad.{name}")
    raise AttributeError(f"module 'flatgrad' has no attribute {name!r}")
