"""The one assignment in which NumPy does not read the whole right side first.

It is between overlapping one-dimensional views whose strides differ but have the same sign. NumPy may then read
elements that it has just written, and this module reproduces that. At a traced position it guards against it.
"""

from typing import cast

import numpy as np

from flatgrad.ad.core import Tracer
from flatgrad.ad.core.errors import TraceError, user_line
from flatgrad.ad.core.types import Value
from flatgrad.ad.numpy.handle import TracedArray, ViewStep
from flatgrad.ad.primitives.effects import Guard, require


def _views(memory: np.ndarray, paths: list[tuple[ViewStep, ...]]) -> list[np.ndarray]:
    views = []
    for path in paths:
        view = memory
        for step in path:
            view = cast(np.ndarray, step.get(view))
        views.append(view)
    return views


def _places(view: np.ndarray) -> np.ndarray:
    return view.ctypes.data + view.strides[0] * np.arange(len(view))


def _require_no_reread(written: Value, read: Value, step: int, other: int) -> None:
    """Guard that NumPy would read no element that it has written, given the traced addresses of both views."""
    is_laid_out = (written[1] - written[0] == step) & (read[1] - read[0] == other)
    written, read, count = written[:: np.sign(step)], read[:: np.sign(step)], len(written)  # as NumPy orders them
    writer, rest = np.divmod(read - written[0], abs(step))
    is_backwards = (read[0] < written[0]) & (read[0] + count * abs(other) > written[0])
    reader = np.arange(count)
    is_earlier = np.where(is_backwards, (reader < writer) & (writer < count), (writer >= 0) & (writer < reader))
    message = f"{user_line()} assigns between overlapping views at a traced position; copy the right side"
    require(~(is_laid_out & np.any(is_earlier & (rest == 0))), Guard(lambda batch_index: TraceError(message)))


def as_numpy_reads(target: object, source: TracedArray) -> Value | None:
    """The values that NumPy would assign from a view of the same memory, or None if they are just the view's
    contents."""
    if type(target) is not TracedArray or target.storage is not source.storage or target.shape != source.shape:
        return None
    (step,), (other,) = target.element_strides, source.element_strides
    if step == other or step * other < 0:
        return None
    shape, paths = target.storage.value.shape, [target.steps, source.steps]
    for order in ("C", "F"):
        written, read = _views(memory := np.empty(shape, np.uint8, order), paths)  # only addresses are used
        if (isinstance(written, Tracer) or isinstance(read, Tracer)) and len(written) > 1:
            places = _views(np.arange(memory.size).reshape(shape, order=order), paths)
            _require_no_reread(places[0], places[1], step, other)
        if not all(type(view) is np.ndarray and (view is memory or view.base is memory) for view in (written, read)):
            continue
        if (*written.strides, *read.strides) != (step, other):
            continue
        _, first, second = np.intersect1d(_places(written), _places(read), True, True)
        if np.array_equal(first, second):
            return None
        written, read = _views(np.arange(memory.size).reshape(shape).copy(order), paths)
        written[...] = read
        return target.storage.value.reshape(-1)[written.copy()]
    return None
