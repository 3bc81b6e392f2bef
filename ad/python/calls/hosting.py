"""The smallest fallback: compiled code calls back into Python for one pure library call that cannot be traced."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from flatgrad.ad import labelled
from flatgrad.ad.core import heap, state, tree, type_of, untraced, zeros
from flatgrad.ad.core.errors import TraceError, here
from flatgrad.ad.core.graph import Staged
from flatgrad.ad.core.types import Value
from flatgrad.ad.numpy.boundary import Flat, is_numeric
from flatgrad.ad.numpy.functions.mixed import is_mixed
from flatgrad.ad.numpy.functions.shapes import has_unknown_layout
from flatgrad.ad.numpy.handle import TracedArray
from flatgrad.ad.primitives.effects import Guard, Miss, host_call, require
from flatgrad.ad.python import paths
from flatgrad.ad.python.effects import Effects, World
from flatgrad.ad.python.memory.exposure import exposed
from flatgrad.ad.python.memory.unhooked import name_of

Function = Callable[..., Any]


def or_on_host(
    ours: Callable[[], object],
    theirs: Function,
    args: Sequence[object],
    kwargs: Mapping[str, object],
    effects: Effects | None,
) -> object:
    """Trace ``ours()``. If that fails, record ``theirs(*args, **kwargs)`` as a host callback where that is safe."""
    try:
        return ours()
    except TraceError as error:
        path = paths.current_path()
        if path is None or path.is_strict or effects is None or effects.writes or effects.world is not World.NONE:
            raise
        if not effects.looks_inside:  # the callback would inspect copies, not the real arguments
            raise
        try:
            found = _called_back(path, theirs, exposed((tuple(args), dict(kwargs))))
        except Exception:
            raise error from None
        state.refusal = None
        path.hosted.setdefault(here(), error)
        return found


def _is_data(flat: Flat) -> bool:
    return all(is_numeric(x) or type(x) in heap.ATOMS or isinstance(x, type | np.dtype) for x in flat.leaves)


def _layout(flat: Flat) -> object:
    return flat.structure, flat.types, flat.weak, [x for x in flat.leaves if not is_numeric(x)]


def _called_back(path: paths.PathStage, function: Function, arguments: object) -> object:
    """Record the callback. Its result types come from the present call, and a guard checks them on later ones."""
    inputs = Flat(arguments, lambda leaf: type(leaf) is TracedArray)
    owner = getattr(function, "__self__", None)
    is_stateless = heap.is_leaf(owner) if owner is not None else hasattr(function, "__name__")
    if not _is_data(inputs) or not is_stateless or any(map(labelled.is_table, tree.leaves(arguments))):
        raise TypeError
    if any(is_mixed(x) or has_unknown_layout(x) for x in inputs.leaves):
        raise TypeError
    if not all(type(value) is Staged or isinstance(value, np.ndarray | np.generic) for value in inputs.values):
        raise TypeError  # it has a derivative, or is part of a batch

    def call(*arrays: Value) -> Flat:
        with untraced():
            args, kwargs = given = inputs.rebuild(arrays)
            outputs = Flat(function(*args, **kwargs))
        ours = [x for x in heap.reach([given]) if isinstance(x, np.ndarray)]
        if not _is_data(outputs) or any(np.may_share_memory(x, own) for x in outputs.leaves for own in ours):
            raise TypeError
        return outputs

    key = here(), id(function), *inputs.types
    samples: list[Any] = [path.peek(value) for value in inputs.values] if key not in path.samples else []
    if any(sample is None for sample in samples):
        raise TypeError
    first = path.samples[key] = path.samples.get(key) or call(*samples)

    def on_host(*arrays: Value) -> list[Any]:
        try:
            outputs = call(*arrays)
            if _layout(outputs) == _layout(first):
                return [np.True_, *outputs.values]
        except Exception:  # the fallback will raise it where a handler can see it
            pass
        return [np.False_, *map(zeros, first.types)]

    ok, *results = host_call(*inputs.values, function=on_host, types=(type_of(np.True_), *first.types))
    error = paths.OtherPath(here(), f"back to Python for {name_of(function)}")
    require(ok, Guard(error, Miss((), is_other_path=True)))
    return first.rebuild(results)
