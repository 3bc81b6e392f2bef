"""One primitive on the GPU outside jit: a program of one node, built once for its operands' types."""

import functools
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from flatgrad.ad.compiler.cuda.executable import CompiledForGpu
from flatgrad.ad.core import ArrayType, Primitive, Value, concrete, type_of
from flatgrad.ad.core.device import Resident
from flatgrad.ad.core.graph import Closure, stage
from flatgrad.ad.primitives.effects import barrier, check
from flatgrad.ad.primitives.elementwise import stop_gradient


def apply(primitive: Primitive, args: Sequence[Value], params: dict[str, Any]) -> Any:
    if primitive.view or primitive in (barrier, stop_gradient):
        return Resident(primitive.evaluate(args[0].array, **params))
    if primitive is check and concrete(np.all(args[0])):
        return []
    inplace, types = params.pop("inplace", False), tuple(map(type_of, args))
    if "graphs" in params:
        saved = [*types, *primitive.infer(*types, **params)]
        if not all(isinstance(t.dtype, np.dtype) for t in saved):  # sequences exist only in Python or in one run
            return primitive.evaluate(*args, **params)
    once = "graphs" in params or primitive.effect  # such parameters never come up again
    build = _compiled.__wrapped__ if once else _compiled
    cupy = sys.modules["cupy"]
    results = build((cupy, cupy.cuda.runtime.getDevice()), primitive, types, tuple(params.items()), inplace)(*args)
    return [Resident(result) for result in results] if primitive.multiple else Resident(results[0])


@functools.lru_cache(1024)
def _compiled(
    device: Any, primitive: Primitive, types: Sequence[ArrayType], params: Any, inplace: bool
) -> CompiledForGpu:
    def node(*values: Value) -> Sequence[Value]:
        result = primitive(*values, **dict(params))
        return result if primitive.multiple else [result]

    closure: Closure = stage(node, types)
    return CompiledForGpu(closure, [False] * len(types), {0: 0} if inplace and types[0].shape else {})
