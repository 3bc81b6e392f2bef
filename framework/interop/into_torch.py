"""The bridge to PyTorch: an autograd function around a custom operator, which is opaque to ``torch.compile``."""

import contextlib
import functools
import uuid
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from flatgrad.ad.core import ArrayType, tree
from flatgrad.ad.core.dtypes import is_bfloat16
from flatgrad.ad.core.graph import select
from flatgrad.ad.core.types import Tree
from flatgrad.interop.operations import Bridge, BridgedCall, BridgedOperation, JvpStep, VjpStep, VmapStep, merged

Tensor = Any

# A PyTorch operator cannot take a Python object, so it gets the operation's name in this table. Names are random,
# because PyTorch caches compiled graphs between processes.
_NAMED: weakref.WeakValueDictionary[str, BridgedOperation] = weakref.WeakValueDictionary()


def to_torch(f: Callable[..., Tree]) -> Callable[..., Any]:
    """Wrap a function of NumPy arrays as a PyTorch function with flatgrad's derivatives.

    The result works with ``backward`` to any order, in forward mode, under the transforms of ``torch.func`` and under
    ``torch.compile``. It holds the compiled code, so make it once.

    Args:
        f: A function from trees to a tree of numbers. Tensors reach it as NumPy arrays, and other leaves unchanged. It
            is compiled and runs on the CPU, and runs again for each derivative, so it must be deterministic.

    Returns:
        A function with the arguments of ``f``, which takes and returns tensors.

    Examples:
        >>> import torch  # doctest: +SKIP
        >>> cubes = fg.interop.to_torch(lambda x: np.sum(x**3))  # doctest: +SKIP
        >>> x = torch.tensor([1.0, 2.0], requires_grad=True)  # doctest: +SKIP
        >>> torch.autograd.grad(cubes(x), x)  # doctest: +SKIP
        (tensor([ 3., 12.]),)
    """
    import torch
    from torch._dynamo import nonstrict_trace

    bridge, function = Bridge(f, "to_torch"), _function()

    @functools.wraps(f, updated=())
    def in_torch(*args: object, **kwargs: object) -> Any:
        arguments = tree.map(_plain, (args, kwargs))
        call = BridgedCall(bridge, arguments, torch.is_tensor)
        return call.result(function.apply(BridgedOperation(call), *call.arrays_in(arguments)))

    return nonstrict_trace(in_torch)  # allow_in_graph does not accept a dict as a result


def _plain(leaf: Any) -> Any:
    """Convert PyTorch's own containers and symbolic numbers to Python's. Such a number becomes a constant of the
    graph."""
    import torch
    from torch.fx.immutable_collections import immutable_dict, immutable_list

    kinds = {torch.SymInt: int, torch.SymFloat: float, immutable_dict: dict, immutable_list: list}
    kind = (kinds | {torch.nn.ParameterDict: dict, torch.nn.ParameterList: list}).get(type(leaf))
    return leaf if kind is None else tree.map(_plain, kind(leaf))


def _to_numpy(tensor: Tensor) -> np.ndarray:
    import torch

    if tensor.dtype != torch.bfloat16:
        return tensor.numpy(force=True)
    import ml_dtypes

    return tensor.view(torch.int16).numpy(force=True).view(ml_dtypes.bfloat16)


def _from_numpy(array: np.ndarray) -> Tensor:
    import torch

    array = np.require(array, requirements=["C", "W"])
    if is_bfloat16(array.dtype):
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


@contextlib.contextmanager
def _no_hidden_gradients() -> Iterator[None]:
    """Raise if the function reads a tensor that requires a gradient but is not an argument, and so would get none. With
    gradients enabled, PyTorch refuses to convert such a tensor to NumPy."""
    import torch

    try:
        with torch.enable_grad():
            yield
    except RuntimeError as error:
        if "requires grad" not in str(error):
            raise
        raise TypeError(
            "the function given to to_torch reads a tensor that requires a gradient from outside, or from an object "
            "that is not a tree; pass it as an argument, alone or in a dict, list or tuple, or detach it"
        ) from error


def _register(operation: BridgedOperation) -> str:
    """A new name for the operation. If PyTorch is recording a graph, which will hold only that name, the bridge keeps
    the operation alive. ``torch.compile`` in turn keeps the bridge alive for as long as it caches the graph."""
    from torch.fx.experimental.proxy_tensor import get_proxy_mode

    _NAMED[name := uuid.uuid4().hex] = operation
    if get_proxy_mode() is not None:
        operation.call.bridge.in_graphs.append(operation)
    return name


def _look_up(name: str) -> BridgedOperation:
    if (operation := _NAMED.get(name)) is None:
        raise RuntimeError(
            "this PyTorch graph calls a function from to_torch that no longer exists; keep a reference to the result "
            "of to_torch for as long as the graph is used, and trace the graph again in a new process"
        )
    return operation


def _evaluate(name: str, tensors: Sequence[Tensor]) -> list[Tensor]:
    operation, arrays = _look_up(name), list(map(_to_numpy, tensors))
    with _no_hidden_gradients():
        results = operation.run(arrays)
    return [_from_numpy(y).to(tensors[0].device if tensors else "cpu") for y in results]


def _infer(name: str, tensors: Sequence[Tensor]) -> list[Tensor]:
    import torch

    operation = _look_up(name)
    dtypes = [np.dtype(str(x.dtype).removeprefix("torch.")) for x in tensors]
    types = operation.types([ArrayType(tuple(map(int, x.shape)), own) for x, own in zip(tensors, dtypes, strict=True)])
    return [tensors[0].new_empty(own.shape, dtype=getattr(torch, own.dtype.name)) for own in types]


def _is_float(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


@functools.cache
def _function() -> Any:
    import torch

    schema = "(str name, Tensor[] tensors) -> Tensor[]"
    operator = torch.library.custom_op("flatgrad::run", _evaluate, mutates_args=(), schema=schema)
    operator.register_fake(_infer)

    class Flatgrad(torch.autograd.Function):  # type: ignore[misc]
        @staticmethod
        def forward(operation: BridgedOperation, *tensors: Tensor) -> tuple[Tensor, ...]:
            name = _register(operation)
            return tuple(operator(name, list(tensors)) if tensors else _evaluate(name, tensors))

        @staticmethod
        def setup_context(context: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
            context.operation, context.floats = inputs[0], tuple(map(_is_float, output))
            context.mark_non_differentiable(*[y for y in output if not _is_float(y)])
            context.save_for_backward(*inputs[1:])
            context.save_for_forward(*inputs[1:])

        @staticmethod
        def backward(context: Any, *cotangents: Tensor) -> tuple[Tensor, ...]:
            active = tuple(context.needs_input_grad[1:])
            pullback = context.operation.then(VjpStep(active))
            gradients = Flatgrad.apply(pullback, *context.saved_tensors, *select(cotangents, context.floats))
            return None, *merged(active, gradients, [None] * len(active))

        @staticmethod
        def jvp(context: Any, _: None, *tangents: Tensor) -> tuple[Tensor, ...]:
            point = context.saved_tensors
            active = tuple(_is_float(x) and dot is not None for x, dot in zip(point, tangents, strict=True))
            dots = Flatgrad.apply(context.operation.then(JvpStep(active)), *point, *select(tangents, active))
            return tuple(merged(context.floats, dots, [None] * len(context.floats)))

        @staticmethod
        def vmap(_: object, axes: Sequence[int | None], operation: BridgedOperation, *tensors: Tensor) -> Any:
            moved = [x if axis is None else x.movedim(axis, 0) for x, axis in zip(tensors, axes[1:], strict=True)]
            results = Flatgrad.apply(operation.then(VmapStep(tuple(axis is not None for axis in axes[1:]))), *moved)
            return results, (0,) * len(results)

    return Flatgrad
