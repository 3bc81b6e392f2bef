"""Helpers that overrides use to read their arguments and to raise SciPy's errors."""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from flatgrad.ad.core.errors import TraceError, user_line
from flatgrad.ad.core.types import Array, Shape, Value
from flatgrad.ad.numpy.boundary import to_user, to_value
from flatgrad.ad.numpy.handle import on_values
from flatgrad.ad.primitives.effects import Guard, in_batch, require
from flatgrad.ad.primitives.elementwise import converted
from flatgrad.ad.primitives.indexing import gather
from flatgrad.ad.python.access import store_item
from flatgrad.ad.scipy.sparse.matrix import as_array
from flatgrad.scipy.dispatch import overrides

Function = TypeVar("Function", bound=Callable[..., object])


def overrides_values(
    *originals: object, ignores: str = "", when: Callable[..., bool] | None = None
) -> Callable[[Function], Function]:
    """Like ``overrides``, for a function that takes and returns immutable values.

    Other overrides can call it directly.
    """

    def decorate(function: Function) -> Function:
        overrides(*originals, ignores=ignores, when=when)(on_values(function))
        return function

    return decorate


def inexact(x: object, least: type[np.floating] = np.float32) -> Value:
    """``x`` as a real or complex value of at least this precision. Integers become float64."""
    value = to_value(as_array(x))
    return converted(value, np.promote_types(value.dtype, least if value.dtype.kind in "fc" else np.float64))


def shape_of(x: Any) -> Shape:
    """``np.shape``, also for a list with traced items."""
    return to_value(x).shape if isinstance(x, list | tuple) else np.shape(x)


def doubles(x: object) -> Value:
    return inexact(x, np.float64)


def alike(*operands: object) -> list[Value]:
    """The operands in their common real or complex dtype."""
    values = [inexact(x) for x in operands]
    return [converted(value, np.result_type(*(other.dtype for other in values))) for value in values]


def together(*operands: object) -> list[Value]:
    """The operands in the dtype that NumPy finds for them as arrays."""
    values = [to_value(as_array(x)) for x in operands]
    return [converted(value, np.result_type(*(other.dtype for other in values))) for value in values]


def pick(a: Value, *indices: Value) -> Value:
    """``a[indices]`` for indices within bounds. Either may be traced while the other is plain."""
    spread = np.broadcast_arrays(*(converted(to_value(index), np.dtype(np.int64)) for index in indices))
    return gather(a, *spread, axes=tuple(range(len(indices))))


def check(ok: Value | np.bool_, message: str, kind: type[Exception] = ValueError) -> None:
    """Raise where ``ok`` is false, now or when the compiled code runs."""
    line = user_line()
    require(to_value(ok), lambda batch_index: kind(f"{line}: {message}{in_batch(batch_index)}"))


def assume(ok: Value | np.bool_, what: str) -> None:
    """Guard a case that SciPy handles and we do not.

    Where ``ok`` is false, a derivative raises and ``jit`` falls back.
    """
    message = f"{user_line()} {what}, which is not covered for traced values"
    require(to_value(ok), Guard(lambda batch_index: TraceError(message + in_batch(batch_index))))


def fill(output: Array, value: Value) -> None:
    """Write a result into ``output``, as the overridden C function would."""
    store_item(output, ..., to_user(value))


def trailing(x: Value, count: int) -> Value:
    """``x`` with more axes of length one at its end."""
    return x.reshape(x.shape + (1,) * count)
