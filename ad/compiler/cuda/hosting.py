"""Fallbacks for the nodes of a GPU program that have no kernel: CuPy computes some, and the rest run on the host."""

import sys
import warnings

import numpy as np

from flatgrad.ad.compiler.kernels.program import CallStep
from flatgrad.ad.compiler.kernels.reports import evaluate
from flatgrad.ad.core import Primitive
from flatgrad.ad.core.device import to_cpu
from flatgrad.ad.core.types import Values
from flatgrad.ad.primitives.draws import draw
from flatgrad.ad.primitives.effects import HostCall
from flatgrad.ad.primitives.elementwise import Elementwise

# Primitives whose ``evaluate`` uses only functions that NumPy dispatches to CuPy.
ON_CUPY = {
    "argmax", "argmin", "argsort", "searchsorted", "running_add", "sum", "prod", "max", "min", "cast", "matmul",
    "update", "gather", "concatenate", "copy", "det", "slogdet", "qr", "eigh", "eigvalsh", "svd", "svdvals", "pinv",
}  # fmt: skip


def _is_cupys_ufunc(primitive: Primitive, operands: Values) -> bool:
    if not isinstance(primitive, Elementwise) or not isinstance(primitive.function, np.ufunc):
        return False
    if primitive.function is np.reciprocal and operands[0].dtype.kind in "iu":  # CuPy's differs from NumPy's at 0
        return False
    loops = getattr(getattr(sys.modules["cupy"], primitive.function.__name__, None), "types", ())
    return any(loop.startswith("".join(operand.dtype.char for operand in operands) + "-") for loop in loops)


def _compute(call: CallStep, operands: Values) -> Values:
    primitive = call.node.primitive
    if primitive.name in ON_CUPY or _is_cupys_ufunc(primitive, operands):
        return evaluate(call.node, operands)
    belongs_there = isinstance(primitive, HostCall) or primitive.effect or primitive is draw
    if not belongs_there and any(array.size for array in operands):
        warnings.warn(
            f"{primitive.name} has no GPU implementation at this size, so it is computed on the host", stacklevel=1
        )
    return evaluate(call.node, [array[()] for array in to_cpu(list(operands))])


class HostCalls:
    """Makes the host calls of one run. If the run restarts, effects such as prints and messages are not repeated."""

    def __init__(self) -> None:
        self._done: list[Values] = []
        self._count = 0

    def rewind(self) -> None:
        self._count = 0

    def run(self, call: CallStep, operands: Values) -> Values:
        if not call.node.primitive.effect:
            return _compute(call, operands)
        if self._count == len(self._done):
            self._done.append(_compute(call, operands))
        self._count += 1
        return self._done[self._count - 1]
