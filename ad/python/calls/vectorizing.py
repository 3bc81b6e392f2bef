"""``np.vectorize(f)``. On traced arrays ``f`` is traced for all elements at once, as under ``vmap``.

Also the pieces of ``np.piecewise`` that need an array of run-time length.
"""

import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from flatgrad.ad.core import is_concrete, refuse
from flatgrad.ad.core.dispatch import implements
from flatgrad.ad.core.errors import user_line
from flatgrad.ad.core.shapes import broadcasted
from flatgrad.ad.core.types import Shape, UserArray, Value, Values
from flatgrad.ad.numpy.boundary import is_numeric, to_user, to_value
from flatgrad.ad.numpy.extents import assign, subscript
from flatgrad.ad.numpy.functions.ufuncs import to_dtype
from flatgrad.ad.numpy.handle import TracedArray, fitted
from flatgrad.ad.primitives.control.batching import batch_flat
from flatgrad.ad.primitives.control.branch import run_cond
from flatgrad.ad.python.calls.maths import as_python
from flatgrad.ad.python.entry import as_written
from flatgrad.ad.python.memory import lists, scalars
from flatgrad.ad.python.memory.exposure import exposed
from flatgrad.ad.python.memory.mutation import is_traced_data
from flatgrad.ad.python.memory.session import allocated
from flatgrad.ad.python.methods import resolved
from flatgrad.ad.python.subclasses.instances import bare, overriding, wrapped, wrapping

Function = Callable[..., Any]


def vectorized(wrapper: np.vectorize) -> Function:
    if not callable(wrapper.pyfunc):  # a decorator that has yet to get its function
        return wrapper

    def call(*args: object, **kwargs: object) -> object:
        given: dict[Any, object] = {**dict(enumerate(args)), **kwargs}
        keys = [key for key in given if key not in wrapper.excluded]

        def function(*elements: object) -> object:
            own = given | dict(zip(keys, elements, strict=True))
            return as_written(wrapper.pyfunc)(*(own[k] for k in range(len(args))), **{key: own[key] for key in kwargs})

        inputs = [given[key] for key in keys]
        like = None if wrapper.signature or overriding(inputs, "__array_ufunc__") else wrapping(inputs)
        operands = exposed(inputs if like is None else bare(inputs), lists.as_array)
        if wrapper.signature:
            results = _over_cores(function, operands, wrapper.signature, wrapper.otypes)
        elif not operands:
            return function()
        else:
            results = _over_elements(function, operands, wrapper.otypes, wrapper.cache)
        if like is not None:
            ufunc = np.frompyfunc(function, len(inputs), len(results))
            results = [wrapped(x, like, (ufunc, tuple(inputs), k), not np.ndim(x)) for k, x in enumerate(results)]
        return results[0] if len(results) == 1 else tuple(results)

    return call


def elementwise(function: Function, operands: Sequence[object]) -> UserArray:
    """Apply a function like a Numba ufunc, whose result has the widest type that any element gives."""
    values = list(map(to_value, exposed(list(operands), lists.as_array)))
    shape = np.broadcast_shapes(*(x.shape for x in values))
    stacks = [broadcasted(x, shape).reshape(-1) for x in values]
    (found,), _ = batch_flat(
        lambda *own: [to_value(as_written(function)(*map(to_user, own)))], stacks, [True] * len(stacks)
    )
    return to_user(found.reshape(shape), writable=bool(shape))


def _outputs(result: object, count: int | None = None) -> tuple[Any, ...]:
    outputs = result if isinstance(result, tuple) else (result,)
    if count is not None and len(outputs) != count:
        raise ValueError(f"{user_line()}: wrong number of outputs from pyfunc: expected {count}, got {len(outputs)}")
    return outputs


def _stored(output: Any, code: str) -> Value:
    """Cast an output for storing in an array of the type ``code``."""
    dtype = np.dtype(code)
    if dtype.kind not in "biufc":
        raise refuse(f"asks np.vectorize for an array of {dtype}, which cannot hold traced values; set otypes=[float]")
    if dtype.kind in "iu" and not np.shape(output):
        output = resolved(int)(output)
        return to_dtype(getattr(output, "value", output), dtype)
    return fitted(value := to_value(output), value.shape, dtype)


def _over_elements(function: Function, operands: Sequence[Any], otypes: str | None, cache: bool) -> Sequence[UserArray]:
    """As in NumPy, the function gets Python numbers.

    Without ``otypes``, it is first called on the first elements as NumPy scalars, which determines the output types.
    """
    is_traced, cached = is_traced_data(operands), []
    if otypes is None:
        arrays = [to_user(to_value(x), writable=True) if is_traced_data(x) else np.asarray(x) for x in operands]
        if not all(array.size for array in arrays):
            raise ValueError(f"{user_line()}: cannot call `vectorize` on size 0 inputs unless `otypes` is set")
        first = function(*(array[(0,) * array.ndim] for array in arrays))
        for y in filter(scalars.is_mixed, _outputs(first)):
            scalars.agreed(lambda like: np.asarray(like).dtype, y)
        otypes = "".join((to_value(y) if is_traced_data(y) else np.asarray(y)).dtype.char for y in _outputs(first))
        cached = [first] if cache else []
    codes = otypes
    if not is_traced:  # but the function may close over traced values
        each = np.frompyfunc(lambda *own: [cached.pop() if cached else function(*own)], len(operands), 1)
        return _gathered(each, operands, codes)

    moving = {k: to_value(x) for k, x in enumerate(operands) if is_traced_data(x) or np.ndim(x)}
    fixed = {k: np.asarray(x, object)[()] for k, x in enumerate(operands) if k not in moving}
    shape = np.broadcast_shapes(*(value.shape for value in moving.values()))

    def flat(*values: Value) -> Values:
        own = fixed | {k: as_python(value) for k, value in zip(moving, values, strict=True)}
        outputs = _outputs(function(*(own[k] for k in range(len(operands)))), len(codes))
        if not all(is_numeric(y) and not np.ndim(y) for y in outputs):
            raise refuse("calls np.vectorize on traced values, with a function that gives something other than numbers")
        return list(map(_stored, outputs, codes))

    found, _ = batch_flat(flat, [broadcasted(x, shape).reshape(-1) for x in moving.values()], [True] * len(moving))
    return [to_user(value.reshape(shape), writable=True) for value in found]


def _gathered(each: np.ufunc, operands: Sequence[Any], codes: str) -> Sequence[UserArray]:
    """The outputs for plain operands. ``each`` boxes its result in a list, so that NumPy does not convert it."""
    arrays = [np.asarray(x, object) for x in operands]
    boxes = each(*arrays, out=np.empty(np.broadcast_shapes(*(array.shape for array in arrays)), object))
    rows = [box if len(codes) == 1 else _outputs(box[0], len(codes)) for box in boxes.flat]
    results = []
    for k, code in enumerate(codes):
        column = np.fromiter((row[k] for row in rows), object, len(rows))
        if code != "O" and is_traced_data(column):
            results.append(to_user(np.stack([_stored(y, code) for y in column]).reshape(boxes.shape), writable=True))
        else:
            results.append(allocated(column.reshape(boxes.shape).astype(code)))
    return results


def _over_cores(function: Function, operands: Sequence[Any], signature: str, otypes: str | None) -> Sequence[UserArray]:
    """With a signature such as ``(m,n),(n)->(m)``, the function gets the last axes of each operand."""
    given = [x if is_traced_data(x) else np.asarray(x) for x in operands]
    if not all(is_traced_data(x) or (is_numeric(x) and x.size) for x in given):
        return _outputs(np.vectorize(function, otypes, signature=signature)(*operands))
    inputs, outputs = (
        [re.findall(r"\w+", core) for core in re.findall(r"\((.*?)\)", side)] for side in signature.split("->")
    )
    if len(inputs) != len(operands):
        raise TypeError(
            f"{user_line()}: wrong number of positional arguments: expected {len(inputs)}, got {len(operands)}"
        )
    sizes: dict[str, int] = {}

    def core_of(value: Value, names: Sequence[str]) -> Shape:
        core = value.shape[value.ndim - len(names) :]
        if value.ndim < len(names) or core != tuple(map(sizes.setdefault, names, core)):
            raise ValueError(f"{user_line()}: the shape {value.shape} does not fit the core dimensions of {signature}")
        return core

    values = list(map(to_value, given))
    cores = list(map(core_of, values, inputs))
    shape = np.broadcast_shapes(*(x.shape[: x.ndim - len(core)] for x, core in zip(values, cores, strict=True)))
    count, codes = math.prod(shape), list(otypes or ())
    stacks = [broadcasted(x, shape + core).reshape(count, *core) for x, core in zip(values, cores, strict=True)]

    def flat(*parts: Value) -> Values:
        found = _outputs(function(*map(to_user, parts)), len(outputs))
        codes[:] = codes or [to_value(y).dtype.char for y in found]
        stored = list(map(_stored, found, codes))
        return [fitted(y, core_of(y, names), y.dtype) for y, names in zip(stored, outputs, strict=True)]

    if count and all(map(is_concrete, stacks)):  # the function may need the numbers
        found: Values = [np.stack(column) for column in zip(*map(flat, *stacks), strict=True)]
    else:
        found = batch_flat(flat, stacks, [True] * len(stacks))[0]
    return [to_user(value.reshape(shape + value.shape[1:]), writable=True) for value in found]


@implements("masked piece")
def _masked_piece(result: Value, rows: Value, mask: Value, piece: Function | Value) -> Value:
    """``result[mask] = piece(rows[mask])``. A function is called only if something is selected."""

    def assigned() -> Values:
        target, chosen = TracedArray(result), TracedArray(mask)
        assign(target, chosen, piece(subscript(TracedArray(rows), chosen)) if callable(piece) else TracedArray(piece))
        return [target.value]

    return (run_cond(to_value(mask.any()), assigned, lambda: [result]) if callable(piece) else assigned())[0]
