"""The one assignment in which NumPy does not read the whole right side first.

It is between overlapping one-dimensional views whose strides differ but have the same sign. NumPy may then read
elements that it has just written, and this module reproduces that.
"""

from typing import cast

import numpy as np

from flatgrad.ad.core.types import Value
from flatgrad.ad.numpy.handle import TracedArray, ViewStep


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
