"""Turning what users pass (their own arrays, numbers, nested lists, object arrays) into immutable values."""

import array as arrays
from collections.abc import Iterable
from typing import Any

import numpy as np

from flatgrad.ad.compiler.pipeline import resident
from flatgrad.ad.core import Tracer, state, with_weak
from flatgrad.ad.core.device import is_cupy
from flatgrad.ad.core.dispatch import REGISTRY, ArrayMethods, is_of_pandas, is_of_xarray
from flatgrad.ad.core.dtypes import dtype_kind
from flatgrad.ad.core.errors import TraceError, user_line
from flatgrad.ad.core.types import Value
from flatgrad.ad.primitives.elementwise import converted

NUMBERS = (float, int, bool, complex)
_BUFFERS = (arrays.array, memoryview)
_ARITHMETIC = [f"__{name}__" for name in ("array_ufunc", "add", "sub", "mul", "truediv", "pow", "matmul")]
_SHARED_FROM = 4096  # bytes from which an unchanged array shares its earlier snapshot


def has_own_arithmetic(array: object) -> bool:
    kind = type(array)
    return issubclass(kind, np.ndarray) and any(
        getattr(kind, own) is not getattr(np.ndarray, own) for own in _ARITHMETIC
    )


def require_ordinary(array: object) -> None:
    if has_own_arithmetic(array):
        raise TraceError(
            f"{user_line()} passes a {type(array).__name__}, whose arithmetic flatgrad does not follow; "
            "convert it with np.asarray, and apply a mask with np.where"
        )


def snapshot(array: np.ndarray) -> np.ndarray:
    """A private copy of an array that the user may edit later. Broadcast axes are not materialised."""
    if type(array) is not np.ndarray:
        require_ordinary(array)
        array = np.asarray(array)
    if 0 in array.strides and array.size > 1:
        core = array[tuple(slice(None if step else 1) for step in array.strides)]
        if core.size < array.size:
            return np.broadcast_to(snapshot(core), array.shape)
    native = array.dtype if array.dtype.isnative else np.dtype(array.dtype.type)
    if array.nbytes < _SHARED_FROM or not state.traces or not array.dtype.isnative or array.itemsize > 8:
        return array.astype(native)
    key = (array.__array_interface__["data"][0], array.shape, array.strides, array.dtype)
    earlier, bits = state.snapshots.get(key), f"u{array.itemsize}"
    if earlier is None or not np.array_equal(earlier.view(bits), array.view(bits)):
        earlier = state.snapshots[key] = array.astype(native)
    return earlier


def is_foreign(x: object) -> bool:
    """Whether this is another library's array, such as a PyTorch tensor, or an ``array.array``."""
    if isinstance(x, np.ndarray | np.generic | ArrayMethods) or getattr(type(x), "_wraps_arrays", False) or is_cupy(x):
        return False
    return hasattr(type(x), "__array__") or hasattr(type(x), "__array_interface__") or isinstance(x, _BUFFERS)


def without_labels(x: object) -> Any:
    """The traced array in a table of pandas or a DataArray, if it holds one. Anything else stays as it is."""
    return REGISTRY["labelled numbers"].function(x) if is_of_pandas(x) or is_of_xarray(x) else x


def asvalue(x: object) -> Value:
    """``x`` as ``np.asarray`` would read it, so a Python number becomes a NumPy scalar."""
    if isinstance(x, Tracer):
        return with_weak(x, False)
    if isinstance(x, ArrayMethods):
        return asvalue(x.value)  # type: ignore[attr-defined]
    if is_cupy(x):
        return resident(x)
    if isinstance(x, list | tuple) and holds_traced(x):
        return np.stack([asvalue(item) for item in x])
    if (numbers := without_labels(x)) is not x:
        return asvalue(numbers)
    array: Any = x if isinstance(x, np.ndarray | np.generic) else np.asarray(x)[()]
    if isinstance(array, np.ndarray) and array.dtype == object:
        items = array.ravel().tolist()
        array = (asvalue(items) if holds_traced(items) else np.array(items)).reshape(array.shape)
        if isinstance(array, Tracer):
            return array
    if not isinstance(array, np.ndarray | np.generic) or dtype_kind(array.dtype) not in "biufc":
        raise TraceError(f"{user_line()} passes a {type(x).__name__} that does not hold numbers to a traced operation")
    return array  # type: ignore[return-value]


def asoperand(x: Any) -> Value:
    """Like ``asvalue``, but a Python number or a weak scalar stays weak, to follow NumPy 2's promotion rules."""
    return x if isinstance(x, Tracer) or type(x) in NUMBERS else asvalue(x)


def dtype_from(dtype: Any) -> np.dtype:
    """Like ``np.dtype``, which however would map a class such as ``np.dtypes.Float64DType`` to the object dtype."""
    return dtype() if isinstance(dtype, type) and issubclass(dtype, np.dtype) else np.dtype(dtype)  # type: ignore[call-overload]


def truth(x: object) -> Value:
    return converted(asvalue(x), np.dtype(bool))


def holds_traced(items: Iterable[object]) -> bool:
    """Whether a list has a traced value in it, at any depth."""
    return any(
        isinstance(item, ArrayMethods)
        or (isinstance(item, list | tuple) and holds_traced(item))
        or (isinstance(item, np.ndarray) and item.dtype == object and holds_traced(item.flat))
        or (is_of_pandas(item) and REGISTRY["labelled and traced"].function(item))
        or (is_of_xarray(item) and without_labels(item) is not item)
        for item in items
    )
