"""The engine: tracing, the primitives, NumPy's API on traced values, the transforms and the compiler."""

from flatgrad.ad.core.device import to_cpu, to_gpu
from flatgrad.ad.core.errors import FallbackWarning, TraceError
from flatgrad.ad.numpy import functions  # noqa: F401
from flatgrad.ad.numpy.functions.creation import asarray
from flatgrad.ad.primitives import kinks  # noqa: F401
from flatgrad.ad.primitives.control.policies import Binomial, Periodic
from flatgrad.ad.python import as_is, constant
from flatgrad.ad.scipy import sparse  # noqa: F401
from flatgrad.ad.transforms.checking import check_grads
from flatgrad.ad.transforms.compiled import jit
from flatgrad.ad.transforms.custom import custom_jvp, custom_vjp
from flatgrad.ad.transforms.derivatives import checkpoint, grad, jvp, stop_gradient, value_and_grad, vjp
from flatgrad.ad.transforms.jacobians import hessian, jacobian
from flatgrad.ad.transforms.loops import cond, fori_loop, scan, while_loop
from flatgrad.ad.transforms.vectorize import vmap

__all__ = [
    "Binomial",
    "FallbackWarning",
    "Periodic",
    "TraceError",
    "as_is",
    "asarray",
    "check_grads",
    "checkpoint",
    "cond",
    "constant",
    "custom_jvp",
    "custom_vjp",
    "fori_loop",
    "grad",
    "hessian",
    "jacobian",
    "jit",
    "jvp",
    "scan",
    "stop_gradient",
    "to_cpu",
    "to_gpu",
    "value_and_grad",
    "vjp",
    "vmap",
    "while_loop",
]
