"""Runs one primitive on the GPU, outside ``jit``.

Common primitives use a shape-independent kernel, ours or CuPy's. Any other is compiled as a program of one node.
"""

import functools
import math
import sys
from collections.abc import Iterable, Sequence
from typing import Any, cast

import numpy as np

from flatgrad.ad.compiler.cuda import elementwise, hosting
from flatgrad.ad.compiler.cuda.executable import CompiledForGpu, as_cupy
from flatgrad.ad.compiler.cuda.render import may_overflow, wrapping
from flatgrad.ad.core import ArrayType, Primitive, Trace, Value, concrete, type_of
from flatgrad.ad.core.device import Resident
from flatgrad.ad.core.graph import Closure, stage
from flatgrad.ad.core.types import Array, Params
from flatgrad.ad.primitives.effects import barrier, check
from flatgrad.ad.primitives.elementwise import Elementwise, has_arithmetic, stop_gradient, untied
from flatgrad.ad.primitives.indexing import scatter
from flatgrad.ad.primitives.windows import unfold

_Items = Iterable[tuple[str, object]]


def apply(device: Trace, primitive: Primitive, args: Sequence[Value], params: Params) -> Any:
    is_view = primitive.view and primitive is not unfold  # CuPy's sliding windows synchronise the device
    if is_view or primitive in (barrier, stop_gradient, untied):
        view = primitive.evaluate(cast(Resident, args[0]).array, **params)
        # In-place writes assume that a single element is a copy, as in NumPy. In CuPy it is a view.
        return Resident(device, view.copy() if args[0].shape and not view.shape else view)
    if primitive is check and concrete(np.all(args[0])):
        return []
    if (results := _for_any_shape(primitive, args, params)) is not None:
        return [Resident(device, result) for result in results] if primitive.multiple else Resident(device, results)
    inplace, types = params.pop("inplace", False), tuple(map(type_of, args))
    if "graphs" in params:
        saved = [*types, *primitive.infer(*types, **params)]
        if not all(isinstance(t.dtype, np.dtype) for t in saved):  # tapes exist only in Python or in one run
            return primitive.evaluate(*args, **params)
    once = "graphs" in params or primitive.effect  # such parameters never recur, so do not cache
    build = _compiled.__wrapped__ if once else _compiled
    cupy = sys.modules["cupy"]
    outputs = build((cupy, cupy.cuda.runtime.getDevice()), primitive, types, tuple(params.items()), inplace)(*args)
    return [Resident(device, result) for result in outputs] if primitive.multiple else Resident(device, outputs[0])


def _for_any_shape(primitive: Primitive, args: Sequence[Value], params: Params) -> Array | None:
    if isinstance(primitive, Elementwise):
        result, dtypes = primitive.infer(*map(type_of, args), **params), [arg.dtype for arg in args]
        operands = [f"x{k}" for k in range(len(args))]
        expression = primitive.code(operands, dtypes, **params)
        if expression is not None and all(map(has_arithmetic, [result.dtype, *dtypes])):
            if may_overflow(primitive, dtypes[0]):
                expression = wrapping(primitive, operands, result.dtype)
            return elementwise.apply(expression, list(map(as_cupy, args)), result)
    if not all(math.prod(arg.shape) for arg in args):
        return None
    if primitive is scatter and params["add"] and args[0].dtype.char in "fd":
        return _added_at(*map(as_cupy, args), **params)
    return primitive.evaluate(*map(as_cupy, args), **params) if primitive.name in hosting.ON_CUPY else None


def _added_at(x: Array, new: Array, *indices: Array, axes: Sequence[int], add: bool, inplace: bool = False) -> Array:
    """Scatter-add. It calls CuPy's ``add.at`` directly, since NumPy's does not dispatch a tuple of indices to it."""
    x = x if inplace else x.copy()
    sys.modules["cupy"].add.at(np.moveaxis(x, axes, range(len(axes))), indices, new)
    return x


@functools.lru_cache(1024)
def _compiled(
    device: object, primitive: Primitive, types: Sequence[ArrayType], params: _Items, inplace: bool
) -> CompiledForGpu:
    def node(*values: Value) -> Sequence[Value]:
        result = primitive(*values, **dict(params))
        return result if primitive.multiple else [result]

    closure: Closure = stage(node, types)
    return CompiledForGpu(closure, [False] * len(types), {0: 0} if inplace and types[0].shape else {})
