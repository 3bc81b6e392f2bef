"""Encoding a tree as a JSON description plus named arrays, and decoding it. docs/saving.md defines the format."""

import math
from collections.abc import Hashable
from typing import Any, TypeAlias

import numpy as np
from numpy.lib.array_utils import byte_bounds

from flatgrad.ad.core import tree
from flatgrad.ad.core.device import to_cpu
from flatgrad.ad.core.dispatch import is_sparse
from flatgrad.ad.core.types import Array, Tree
from flatgrad.ad.numpy.boundary import arrays_in, is_array
from flatgrad.ad.numpy.handle import TracedArray
from flatgrad.ad.numpy.sharing import overlapping_groups
from flatgrad.ad.scipy.sparse.array import build
from flatgrad.ad.scipy.sparse.pattern import intern
from flatgrad.optim.base import Names, State
from flatgrad.parameters.axes import Axes, Constant, Slot
from flatgrad.parameters.components import ComponentArray
from flatgrad.parameters.packing import checked

Tensors: TypeAlias = dict[str, np.ndarray]
Entry: TypeAlias = dict[str, Any]  # a JSON object, whose fields depend on its type


class SavedFunction:
    """The placeholder for a function, which a file cannot hold."""


def below(path: str, name: Hashable) -> str:
    """The path of a child, as tree.Structure.paths writes it."""
    return ".".join(filter(None, (path, name))) if isinstance(name, str) else f"{path}[{name!r}]"


def take_apart(node: Tree) -> tuple[tree.Kind, Any, dict[Hashable, Tree]]:
    """A node's kind, its metadata, and its children by name or position."""
    kind = tree.kind_of(type(node))
    assert kind is not None
    found, meta = kind.flatten(node)
    children = list(found)
    return kind, meta, dict(zip(kind.names(meta) if kind.names else range(len(children)), children, strict=True))


class Encoder:
    """Describes trees, and collects their arrays in ``tensors``."""

    def __init__(self) -> None:
        self.tensors: Tensors = {}
        self._seen: dict[int, tuple[Array, Entry]] = {}  # keeps the array alive, so that its id is not reused

    def describe(self, whole: Tree) -> Entry | int | str | None:
        """Encode a whole tree. Overlapping arrays are each stored in full, with their place in the shared memory."""
        root, seen = self.encode(whole), list(self._seen.values())
        arrays = [array if array.dtype.isnative else None for array, _ in seen]
        for number, group in enumerate(overlapping_groups(arrays)):
            starts, ends = zip(*(byte_bounds(seen[k][0]) for k in group), strict=True)
            for array, entry in (seen[k] for k in group):
                place = {"offset": array.ctypes.data - min(starts), "strides": array.strides}
                entry["view"] = {"memory": number, "bytes": max(ends) - min(starts), **place}
        return root

    def encode(self, node: Any, path: str = "") -> Entry | int | str | None:
        if node is None or type(node) in (bool, int, str):
            return node
        if type(node) in (float, complex):
            return {"type": type(node).__name__, "value": repr(node)}
        if type(node) is Slot:
            return {"type": "slot", "start": node.start, "shape": node.shape} | ({"real": True} if node.real else {})
        if type(node) is Constant:
            return {"type": "constant", "value": self.encode(node.value, path)}
        if tree.kind_of(type(node)) is not None:
            return self._node(node, path)
        if is_array(node) and type(node) is not TracedArray and not isinstance(node, np.ma.MaskedArray):
            return self._array(node, path)
        if callable(node):
            if arrays_in(node):
                raise TypeError(
                    f"{path or 'the tree'}: cannot save a {type(node).__name__}, which holds arrays but is no tree; "
                    "make it a dataclass, or use flatgrad.tree.register"
                )
            return {"type": "function"}
        what = f"an array of {node.dtype}" if type(node) is np.ndarray else f"a {type(node).__name__}"
        raise TypeError(
            f"{path or 'the tree'}: cannot save {what}; a file holds trees of numeric arrays, numbers and strings"
        )

    def _node(self, node: Tree, path: str) -> Entry:
        if isinstance(node, ComponentArray):
            places = node.axes.structure.unflatten(node.axes.places)
            return {
                "type": "components",
                "data": self.encode(node.data, below(path, "data")),
                "axes": self.encode(places, path),
            }
        kind, meta, children = take_apart(node)
        items = [self.encode(child, below(path, name)) for name, child in children.items()]
        if type(node) is State:
            return {"type": "optimizer", **meta._asdict(), "items": items}
        if is_sparse(node):
            pattern, indices = meta.pattern, self.encode(meta.pattern.arrays, below(path, "indices"))
            layout = {"format": pattern.format, "shape": pattern.shape, "matrix": meta.legacy, "indices": indices}
            return {"type": "sparse", **layout, "items": items}
        if kind.names:
            return {"type": "dict", "keys": [self.encode(name, path) for name in children], "items": items}
        return {"type": "tuple" if type(node) is tuple else "list", "items": items}

    def _array(self, leaf: Array, path: str) -> Entry:
        if id(leaf) in self._seen:
            return self._seen[id(leaf)][1]
        array = np.asarray(to_cpu(leaf), leaf.dtype.newbyteorder("="), order="C")
        if array.dtype.char in "gGO":
            raise TypeError(f"{path or 'the tree'}: cannot save an array of {array.dtype}")
        name = path or "value"
        while name in self.tensors or name == "__metadata__":
            name += "_"
        entry: Entry = {"type": "scalar" if isinstance(leaf, np.generic) else "array", "tensor": name}
        if array.dtype.kind == "c":
            entry["complex"], array = True, array[..., None].view(array.real.dtype)
        self.tensors[name], self._seen[id(leaf)] = array, (leaf, entry)
        return entry


class Decoder:
    """Builds trees from descriptions. Entries that name one tensor give one array."""

    def __init__(self, tensors: Tensors) -> None:
        self.tensors = tensors
        self._made: Tensors = {}
        self._memories: dict[int, np.ndarray] = {}

    def decode(self, entry: object) -> Any:
        if not isinstance(entry, dict):
            return entry
        items = [self.decode(item) for item in entry.get("items", ())]
        match entry["type"]:
            case "array" | "scalar":
                return self._array(entry)
            case "float":
                return float(entry["value"])
            case "complex":
                return complex(entry["value"])
            case "list":
                return items
            case "tuple":
                return tuple(items)
            case "dict":
                return dict(zip(map(self.decode, entry["keys"]), items, strict=True))
            case "function":
                return SavedFunction()
            case "optimizer":
                rules = None if entry.get("rules") is None else tuple(entry["rules"])
                return State(
                    Names(tuple(entry["settings"]), tuple(entry["scheduled"]), tuple(entry["moments"]), rules), items
                )
            case "sparse":
                pattern = intern(entry["format"], entry["shape"], self.decode(entry["indices"]))
                return build(pattern, items[0], entry["matrix"])
            case "slot":
                start, shape = entry["start"], tuple(entry["shape"])
                return Slot(start, start + math.prod(shape), shape, entry.get("real", False))
            case "constant":
                return Constant(self.decode(entry["value"]))
            case "components":
                axes = Axes.from_tree(self.decode(entry["axes"]))
                return ComponentArray._of(axes, checked(axes, self.decode(entry["data"])))
        raise ValueError(f"unknown type {entry['type']!r}")

    def _array(self, entry: Entry) -> Array:
        name = entry["tensor"]
        if name not in self._made:
            array = self.tensors[name]
            array = array.view(np.result_type(array.dtype, 1j))[..., 0] if entry.get("complex") else array
            self._made[name] = self._as_view(array, entry["view"]) if "view" in entry else array
        return self._made[name][()] if entry["type"] == "scalar" else self._made[name]

    def _as_view(self, array: np.ndarray, place: Entry) -> np.ndarray:
        """Copy an array into its place in a shared buffer. NumPy checks that the view lies within the buffer."""
        if place["memory"] not in self._memories:
            self._memories[place["memory"]] = np.zeros(max(place["bytes"], 1), np.uint8)
        view = np.ndarray(array.shape, array.dtype, self._memories[place["memory"]], place["offset"], place["strides"])
        view[...] = array
        view.flags.writeable = all(step or n < 2 for n, step in zip(view.shape, view.strides, strict=True))
        return view
