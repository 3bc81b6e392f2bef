"""Constructors that NumPy dispatches: the ``_like`` family, and those given ``like=x``."""

from typing import Any

import numpy as np

from flatgrad.ad.core import Tracer, Value, state
from flatgrad.ad.dispatch import implements
from flatgrad.ad.handle import TracedArray, fitted, unwrap, wrap
from flatgrad.ad.surface.shapes import as_shape, astype, laid_out
from flatgrad.ad.surface.ufuncs import as_dtype
from flatgrad.ad.values import asvalue


@implements(np.full, role="creates")
def full(shape: Any, fill_value: Any, dtype: Any = None) -> Value:
    return fitted(fill_value, as_shape(shape), asvalue(fill_value).dtype if dtype is None else np.dtype(dtype))


implements(np.zeros, np.empty, role="creates")(lambda shape, dtype=None: full(shape, 0, np.dtype(dtype)))
implements(np.ones, role="creates")(lambda shape, dtype=None: full(shape, 1, np.dtype(dtype)))


@implements(np.full_like, role="handles")
def full_like(a: Any, fill_value: Any, dtype: Any = None, order: str = "K", *, shape: Any = None) -> Any:
    value = full(a.shape if shape is None else shape, unwrap(fill_value), a.dtype if dtype is None else dtype)
    return value if isinstance(a, Tracer) else laid_out(_new_array(value), a, order)


def _filled_like(fill_value: int) -> Any:
    return lambda a, dtype=None, order="K", *, shape=None: full_like(a, fill_value, dtype, order, shape=shape)


implements(np.zeros_like, np.empty_like, role="handles")(_filled_like(0))
implements(np.ones_like, role="handles")(_filled_like(1))


def _new_array(value: Value) -> Any:
    array = wrap(value, always=True)
    if type(array) is TracedArray:
        array.scalar = False
    return array


@implements(np.array, role="handles")
def array(object: Any, dtype: Any = None, *, copy: bool | None = True, order: str = "K", ndmin: int = 0) -> Any:
    if type(object) is TracedArray and not object.scalar:
        result = astype(object, object.dtype if dtype is None else dtype, order=order, copy=bool(copy))
        if copy is False and result is not object:
            raise ValueError("Unable to avoid copy while creating an array as requested.")
    else:
        value = asvalue(unwrap(object))
        result = laid_out(_new_array(value if dtype is None else as_dtype(value, dtype)), None, order)
    return result.reshape((1,) * (ndmin - result.ndim) + result.shape) if ndmin > result.ndim else result


@implements(np.asarray, np.asanyarray, role="handles")
def asarray(a: Any, dtype: Any = None) -> Any:
    """``a`` as an array that can hold, and be indexed by, traced values. Outside a transform it is NumPy's.

    >>> from flatgrad import jit
    >>> table = np.array([10.0, 20.0, 30.0])
    >>> float(jit(lambda i: asarray(table)[i])(2))
    30.0
    """
    return array(a, dtype, copy=None) if state.traces else np.asarray(a, dtype)
