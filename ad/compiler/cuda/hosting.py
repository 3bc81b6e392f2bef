"""The nodes of a GPU program that have no kernel: CuPy computes some, and the others visit the host."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from flatgrad.ad.compiler.program import CallStep
from flatgrad.ad.compiler.reports import evaluate
from flatgrad.ad.core.device import to_cpu
from flatgrad.ad.primitives.effects import HostCall
from flatgrad.ad.primitives.elementwise import Elementwise

# Those whose ``evaluate`` uses only functions that NumPy hands on to CuPy.
_ON_CUPY = {
    "argmax", "argmin", "argsort", "searchsorted", "running_add", "sum", "prod", "max", "min", "cast", "matmul",
    "update", "convolution", "fft", "ifft", "rfft", "irfft", "det", "slogdet", "qr", "eigh", "svd", "pinv",
}  # fmt: skip


def _compute(call: CallStep, operands: Sequence[Any]) -> Sequence[Any]:
    primitive = call.node.primitive
    is_ufunc = isinstance(primitive, Elementwise) and isinstance(primitive.function, np.ufunc)
    if is_ufunc or primitive.name in _ON_CUPY:
        return evaluate(call.node, operands)
    if not isinstance(primitive, HostCall) and not primitive.effect:
        warnings.warn(f"{primitive.name} has no GPU form at this size, so it is computed on the host", stacklevel=1)
    return evaluate(call.node, [array[()] for array in to_cpu(list(operands))])


def logged_operands(call: CallStep, fetch: Callable[[int], np.ndarray]) -> list[np.ndarray]:
    """The operands of a deferred call, which lie one after another in what ``fetch(nbytes)`` gives."""
    edges = np.cumsum([0, *(view.size * view.dtype.itemsize for view in call.operands)])
    content = fetch(int(edges[-1])) if edges[-1] else np.zeros(0, np.uint8)
    spans = zip(call.operands, edges, edges[1:], strict=False)
    return [content[start:stop].copy().view(view.dtype).reshape(view.shape) for view, start, stop in spans]


class Effects:
    """Makes the calls of one run. When the run starts again, what has been printed or sent is not repeated."""

    def __init__(self) -> None:
        self._done: list[Sequence[Any]] = []
        self._count = 0

    def rewind(self) -> None:
        self._count = 0

    def run(self, call: CallStep, operands: Sequence[Any]) -> Sequence[Any]:
        if not call.node.primitive.effect:
            return _compute(call, operands)
        if self._count == len(self._done):
            self._done.append(_compute(call, operands))
        self._count += 1
        return self._done[self._count - 1]
