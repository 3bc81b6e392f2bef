"""The engine's interface for the differential equation solvers, beyond the public transforms.

Its functions take and return user-level arrays, so the solvers never handle graphs, tapes or primitives.
"""

from flatgrad.ad.core import tree
from flatgrad.ad.core.errors import user_frame, user_line
from flatgrad.ad.core.types import Array, ArrayLike, Shape, Tree
from flatgrad.ad.extension.jumps import MANY_SWITCHES
from flatgrad.ad.extension.locking import UNREACHED
from flatgrad.ad.extension.orders import by_order, on_derivative, without_decisions
from flatgrad.ad.extension.probing import detach_probe, measure_probe, probed, unprobed
from flatgrad.ad.extension.recording import (
    Recorded,
    is_constant,
    is_known,
    is_tracing,
    is_worth_unrolling,
    known_numbers,
    seamless,
    selected,
    strong_product,
    with_pullback,
)
from flatgrad.ad.extension.rules import ignoring_ties
from flatgrad.ad.extension.sparsity import Entries, sparse_jacobian, sparse_solver
from flatgrad.ad.extension.switches import Reading, RecordedField, Switches, record_field
from flatgrad.ad.numpy import random
from flatgrad.ad.numpy.boundary import is_array, on_any_device
from flatgrad.ad.numpy.factors import lu_factor, lu_solve
from flatgrad.ad.numpy.flow import attempt
from flatgrad.ad.numpy.random import normal_at
from flatgrad.ad.primitives.control.implicit import ConvergenceError
from flatgrad.ad.primitives.control.policies import Policy
from flatgrad.ad.primitives.effects import in_batch
from flatgrad.ad.python import as_written
from flatgrad.ad.transforms.debug import check, check_with, notify
from flatgrad.ad.transforms.derivatives import weak

__all__ = [
    "MANY_SWITCHES",
    "UNREACHED",
    "Array",
    "ArrayLike",
    "ConvergenceError",
    "Entries",
    "Policy",
    "Reading",
    "Recorded",
    "RecordedField",
    "Shape",
    "Switches",
    "Tree",
    "as_written",
    "attempt",
    "by_order",
    "check",
    "check_with",
    "detach_probe",
    "ignoring_ties",
    "in_batch",
    "is_array",
    "is_constant",
    "is_known",
    "is_tracing",
    "is_worth_unrolling",
    "known_numbers",
    "lu_factor",
    "lu_solve",
    "measure_probe",
    "normal_at",
    "notify",
    "on_any_device",
    "on_derivative",
    "probed",
    "random",
    "record_field",
    "seamless",
    "selected",
    "sparse_jacobian",
    "sparse_solver",
    "strong_product",
    "tree",
    "unprobed",
    "user_frame",
    "user_line",
    "weak",
    "with_pullback",
    "without_decisions",
]
