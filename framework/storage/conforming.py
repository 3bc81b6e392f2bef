"""Checking a loaded tree against a template, and giving it the template's types, order and device."""

from collections.abc import Collection, Hashable
from typing import Any

import numpy as np

from flatgrad.ad.core import tree
from flatgrad.ad.core.device import to_cpu
from flatgrad.ad.core.dispatch import is_sparse
from flatgrad.ad.core.dtypes import is_bfloat16
from flatgrad.ad.core.patterns import chosen
from flatgrad.ad.core.types import Array, Tree, TreeT
from flatgrad.ad.numpy.boundary import by_value, is_array, is_numeric
from flatgrad.optim.base import State
from flatgrad.parameters.axes import Axes, Constant, Slot
from flatgrad.parameters.components import ComponentArray
from flatgrad.parameters.packing import named_tree, read, write
from flatgrad.storage.encoding import SavedFunction, Tensors, below, take_apart


def _mismatch(path: str, expected: object, found: object) -> ValueError:
    return ValueError(f"{path or 'the tree'}: expected {expected}, found {found}")


def _describe(node: Any) -> str:
    return f"{node.dtype} of shape {node.shape}" if is_array(node) else type(node).__name__


def _require_names(expected: Collection[Hashable], found: Collection[Hashable], path: str) -> None:
    for name in expected:
        if name not in found:
            raise ValueError(f"{below(path, name)}: missing from the file, which has {list(found)}")
    for name in found:
        if name not in expected:
            raise ValueError(f"{below(path, name)}: in the file, but not among the expected {list(expected)}")


def by_paths(tensors: Tensors, like: Tree) -> Tree:
    """Build a tree like ``like`` from arrays that are named by its paths, such as ``layer_1.weight``."""
    leaves, structure = tree.flatten(named_tree(like))
    paths = structure.paths()
    _require_names({path: None for path, leaf in zip(paths, leaves, strict=True) if is_array(leaf)}, tensors, "")
    pairs = zip(paths, leaves, strict=True)
    return structure.unflatten([_narrowed(tensors[path], leaf) if path in tensors else leaf for path, leaf in pairs])


def skipping(found: Tree, like: Tree, skip: str | Collection[str], is_by_paths: bool) -> Tree:
    """Build a tree like ``like`` from the leaves of ``found``, but copy those of ``like`` where ``skip`` matches."""
    is_unit = None if is_by_paths else is_sparse  # a sparse array's values belong with its pattern
    (theirs, layout), (own, structure) = (tree.flatten(named_tree(x), is_unit) for x in (found, to_cpu(like)))
    saved, paths = dict(zip(layout.paths(), theirs, strict=True)), structure.paths()
    skipped = chosen(skip, list(dict.fromkeys([*paths, *saved])), "skip")
    leaves = dict(zip(paths, own, strict=True))
    wanted = [path for path in paths if path not in skipped and (is_array(leaves[path]) or not is_by_paths)]
    _require_names(dict.fromkeys(wanted), {path: None for path in saved if path not in skipped}, "")
    loaded = {path: _narrowed(saved[path], leaves[path]) if is_by_paths else saved[path] for path in wanted}
    tied = {id(leaves[path]): leaf for path, leaf in loaded.items() if np.ndim(leaves[path]) and is_array(leaf)}
    kept = {path: tied.setdefault(id(leaf), by_value(leaf)) for path, leaf in leaves.items() if path not in loaded}
    return structure.unflatten([loaded[path] if path in loaded else kept[path] for path in paths])


def _narrowed(array: np.ndarray, like: Array) -> np.ndarray:
    """Undo the widening of another program's bfloat16 to float32, if the template has bfloat16."""
    if is_bfloat16(like.dtype) and array.dtype == np.float32 and not np.any(array.view(np.uint32) & 0xFFFF):
        return array.astype(like.dtype)
    return array


def conform(found: Tree, like: TreeT, path: str = "", dtypes: bool = True) -> TreeT:
    """Rebuild ``found`` with the containers of ``like``, on its device.

    A mismatch is a ValueError that names the leaf. With ``dtypes=False``, the arrays' dtypes may differ.
    """
    moved: dict[int, tuple[Array, Array]] = {}  # keeps tied arrays tied

    def to_device(array: Array, template: Array) -> Array:
        if not is_array(array) or not is_array(template) or isinstance(template, np.ndarray | np.generic):
            return array
        if id(array) not in moved:
            moved[id(array)] = array, np.asarray(array, like=template)
        return moved[id(array)][1]

    return tree.map(to_device, _conform(found, like, path, dtypes), like)


def _conform(found: Tree, like: Tree, path: str, dtypes: bool = True) -> Tree:
    if isinstance(like, ComponentArray):
        return _components(found, like, path)
    if isinstance(found, ComponentArray):
        found = found.to_tree()
    if like is None or tree.kind_of(type(like)) is None:
        return _leaf(found, like, path, dtypes)
    if tree.kind_of(type(found)) is None or found is None or is_sparse(found) != is_sparse(like):
        raise _mismatch(path, _describe(like), _describe(found))
    if type(like) is State and (type(found) is not State or not found.names.suits(like.names)):
        raise _mismatch(path, like, found if type(found) is State else _describe(found))
    (kind, meta, expected), (_, saved, given) = take_apart(like), take_apart(found)
    if is_sparse(like) and saved.pattern != meta.pattern:
        raise _mismatch(path, meta.pattern, f"another sparsity pattern, {saved.pattern}")
    _require_names(expected, given, path)
    children = [_conform(given[name], own, below(path, name), dtypes) for name, own in expected.items()]
    return kind.unflatten(meta, children)


def _leaf(found: Any, like: Any, path: str, dtypes: bool) -> Tree:
    if callable(like) and (isinstance(found, SavedFunction) or found is like):
        return like
    if is_array(like) and is_array(found):
        fits = found.shape == like.shape and (not dtypes or found.dtype == like.dtype.newbyteorder("="))
    else:  # a Python number matches a scalar of any dtype
        fits = type(found) is type(like) or all(is_numeric(x) and not np.ndim(x) for x in (found, like))
    if not fits:
        raise _mismatch(path, _describe(like), _describe(found))
    return found


def _with_real_components(found: ComponentArray, axes: Axes) -> Tree:
    """Format 1 stored the real components of a complex vector as complex. Make them real if they still are."""
    real = {path for path, place in zip(axes.structure.paths(), axes.places, strict=True) if getattr(place, "real", 0)}
    leaves, structure = tree.flatten(found.to_tree())
    pairs = zip(structure.paths(), leaves, strict=True)
    return structure.unflatten(
        [x.real if path in real and is_array(x) and not x.imag.any() else x for path, x in pairs]
    )


def _components(found: Tree, like: ComponentArray, path: str) -> ComponentArray:
    axes = like.axes
    if isinstance(found, ComponentArray) and (found.axes, found.shape, found.dtype) == (axes, like.shape, like.dtype):
        return found
    if isinstance(found, ComponentArray) and found.axes.real_elements is None and axes.real_elements is not None:
        found = _with_real_components(found, axes)
    leaves = axes.structure.match(_conform(found, like.to_tree(), path))
    data, written = np.empty(like.shape, like.dtype), dict[Slot, str]()
    for place, leaf, name in zip(axes.places, leaves, axes.structure.paths(path), strict=True):
        if isinstance(place, Constant):
            if Constant(to_cpu(leaf)) != place:
                raise _mismatch(name, f"the constant {place.value!r}", repr(leaf))
        elif written.setdefault(place, name) == name:
            write(data, place, leaf, name)
        elif not np.array_equal(read(data, place), leaf, equal_nan=True):
            raise _mismatch(name, f"the same array as {written[place]}", "other values")
    return like.like(data)
