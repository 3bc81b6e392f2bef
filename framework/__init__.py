"""Differentiate and compile the NumPy you already write."""

import importlib
from collections.abc import Callable
from typing import TYPE_CHECKING

from flatgrad import exports, moved
from flatgrad.ad import (
    Binomial,
    FallbackWarning,
    Periodic,
    TraceError,
    as_is,
    asarray,
    check_grads,
    checkpoint,
    cond,
    constant,
    custom_jvp,
    custom_vjp,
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
    value_and_grad,
    vjp,
    vmap,
    while_loop,
)
from flatgrad.ad.primitives.control.implicit import ConvergenceError
from flatgrad.ad.python.calls.inlining import register_overrides as _register_overrides
from flatgrad.parameters.components import ComponentArray
from flatgrad.parameters.flattening import destructure
from flatgrad.sampling import Posterior, sample
from flatgrad.solving.fitting import LeastSquaresFit, least_squares
from flatgrad.solving.roots import fixed_point, root
from flatgrad.storage.saving import load, save
from flatgrad.training import Run, fit
from flatgrad.training.batching import batches
from flatgrad.training.minimizing import minimize

__all__ = [
    "Binomial",
    "ComponentArray",
    "ConvergenceError",
    "FallbackWarning",
    "LeastSquaresFit",
    "Periodic",
    "Posterior",
    "Run",
    "TraceError",
    "as_is",
    "asarray",
    "batches",
    "check_grads",
    "checkpoint",
    "cond",
    "constant",
    "custom_jvp",
    "custom_vjp",
    "destructure",
    "fit",
    "fixed_point",
    "fori_loop",
    "grad",
    "hessian",
    "jacobian",
    "jit",
    "jvp",
    "least_squares",
    "load",
    "minimize",
    "root",
    "sample",
    "save",
    "scan",
    "stop_gradient",
    "to_cpu",
    "to_gpu",
    "value_and_grad",
    "vjp",
    "vmap",
    "while_loop",
]

__version__ = "0.2.0"

_MODULES = (
    "constraints",
    "debug",
    "interop",
    "layers",
    "linalg",
    "losses",
    "mpi",
    "numpy",
    "ode",
    "optim",
    "random",
    "scipy",
    "sde",
    "sparse",
    "special",
    "tree",
)

exports.publish(__name__, _MODULES)
moved.install()

if TYPE_CHECKING:
    from flatgrad import constraints as constraints
    from flatgrad import debug as debug
    from flatgrad import interop as interop
    from flatgrad import layers as layers
    from flatgrad import linalg as linalg
    from flatgrad import losses as losses
    from flatgrad import mpi as mpi
    from flatgrad import numpy as numpy
    from flatgrad import ode as ode
    from flatgrad import optim as optim
    from flatgrad import random as random
    from flatgrad import scipy as scipy
    from flatgrad import sde as sde
    from flatgrad import sparse as sparse
    from flatgrad import special as special
    from flatgrad import tree as tree
else:

    def __getattr__(name):
        """Import a submodule when it is first used, so that importing flatgrad stays quick."""
        if name in _MODULES:
            return importlib.import_module(f"flatgrad.{name}")
        raise AttributeError(f"module 'flatgrad' has no attribute {name!r}")


def _scipy_override(callee: object) -> Callable[..., object] | None:
    """SciPy is imported by then, since the user's code calls it."""
    return importlib.import_module("flatgrad.scipy.dispatch").dispatcher(callee)


_register_overrides(_scipy_override)
