"""Arrays on a GPU. Users hold CuPy arrays; inside the engine each is a ``Resident`` value.

Those belong to a trace that lies below all others (compiler/pipeline.py), so every transform works on them unchanged.
CuPy is imported only by ``to_gpu``.
"""

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeGuard

import numpy as np

from flatgrad.ad.core import tree
from flatgrad.ad.core.errors import user_line
from flatgrad.ad.core.tracing import Trace, Tracer
from flatgrad.ad.core.types import Tree, TreeT, Value


def is_cupy(x: object) -> bool:
    return "cupy" in sys.modules and isinstance(x, getattr(sys.modules["cupy"], "ndarray", ()))


class Resident(Tracer):
    """A CuPy array that nobody will write to."""

    __slots__ = ("array",)

    def __init__(self, device: Trace, array: Any) -> None:
        self.owner, self.array, self.weak = device, array, False
        self.shape, self.dtype = array.shape, array.dtype

    def lower(self) -> Value:
        return self.array.get()[()]


def is_traced(value: object) -> TypeGuard[Tracer]:
    """Whether a value belongs to a transform."""
    return isinstance(value, Tracer) and type(value) is not Resident


def placed_like(value: Value, like: Value) -> Value:
    """The constant ``value``, moved to the GPU if ``like`` is there."""
    while hasattr(like, "primal"):
        like = like.primal
    if type(like) is Resident and not isinstance(value, Tracer):
        return Resident(like.owner, to_gpu(np.asarray(value)))
    return value


def require_one_device(args: Sequence[Tree], kwargs: Mapping[str, Tree], on_gpu: bool = False) -> None:
    """Refuse arguments of which some are on the GPU and others on the host. Scalars may be anywhere."""
    if "cupy" not in sys.modules:
        return
    leaves, structure = tree.flatten((args, kwargs))
    on_gpu = on_gpu or any(map(is_cupy, leaves))
    for position, leaf in enumerate(leaves if on_gpu else ()):
        if is_cupy(leaf) and leaf.device.id != (current := sys.modules["cupy"].cuda.runtime.getDevice()):
            problem = f"is on GPU {leaf.device.id}, but the current device is {current}"
        elif isinstance(leaf, np.ndarray) and leaf.shape and leaf.dtype.kind in "biufc":
            problem = "is on the host, but the call has other arrays on the GPU; move it with to_gpu"
        else:
            continue
        raise TypeError(f"{user_line()}: {tree.argument_name(structure.paths()[position])} {problem}")


def to_gpu(x: TreeT) -> TreeT:
    """The tree ``x`` with each NumPy array copied to the current GPU, as a CuPy array.

    Args:
        x: An array, or a tree of them. Other leaves are left as they are.

    Returns:
        A tree of the same structure. Leaves that were one array are one array in it too.

    Raises:
        RuntimeError: If CuPy is not installed, or finds no GPU.

    Examples:
        >>> params = fg.to_gpu({"w": np.ones(2)})  # doctest: +SKIP
    """
    advice = "to_gpu needs an NVIDIA GPU and CuPy: pip install 'flatgrad[gpu]'"
    try:
        import cupy
    except ImportError as error:
        raise RuntimeError(f"{advice} (CuPy is not installed)") from error
    if not cupy.is_available():
        raise RuntimeError(f"{advice} (CuPy is installed, but finds no device or driver)")

    def move(leaf: object) -> object:
        if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biufc":
            return cupy.asarray(leaf.astype(leaf.dtype.type, "C", copy=False))
        return leaf

    return _moved(x, move)


def to_cpu(x: TreeT) -> TreeT:
    """The tree ``x`` with each CuPy array copied to the host, as a NumPy array.

    Args:
        x: An array, or a tree of them. Other leaves are left as they are.

    Returns:
        A tree of the same structure. Leaves that were one array are one array in it too.

    Examples:
        >>> fg.to_cpu({"w": np.ones(2)})
        {'w': array([1., 1.])}
    """
    return _moved(x, lambda leaf: leaf.get() if is_cupy(leaf) else leaf)


def _moved(whole: TreeT, move: Callable[..., object]) -> TreeT:
    leaves, structure = tree.flatten(whole)
    moved = {key: move(leaf) for key, leaf in {id(leaf): leaf for leaf in leaves}.items()}
    return structure.unflatten([moved[id(leaf)] for leaf in leaves])
