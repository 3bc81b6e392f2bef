"""Mapping over a tree with the path of each leaf, including the leaves inside a ComponentArray."""

from collections.abc import Callable
from typing import Any

import numpy as np

from flatgrad.ad.core import tree as trees
from flatgrad.ad.core.types import Shape, Tree
from flatgrad.ad.numpy.boundary import is_differentiable, is_weak_leaf
from flatgrad.ad.python import as_written
from flatgrad.parameters.axes import Slot
from flatgrad.parameters.components import ComponentArray
from flatgrad.parameters.packing import as_array, is_flat


def map_with_path(f: Callable[..., Tree], tree: Tree, *rest: Tree, is_leaf: trees.NodeTest | None = None) -> Any:
    """Like `map`, but also pass each leaf's path, such as ``"blocks[0].mlp.weight"``.

    ``f`` gets the components of a ComponentArray one by one, and a tied component once, under its first name. If the
    results are floating-point arrays of the same shapes, they form a ComponentArray again. Otherwise they form a plain
    tree, such as a mask or labels.

    Args:
        f: A function ``f(path, leaf, *others)``.
        tree: The tree to map over.
        *rest: Further trees of the same structure, which give ``others``.
        is_leaf: A predicate for the nodes that are to be treated as leaves.

    Returns:
        A tree of the results.

    Examples:
        >>> params = {"layer": {"weight": 2.0, "bias": 1.0}}
        >>> fg.tree.map_with_path(lambda path, x: 0.0 if path.endswith(".bias") else x, params)
        {'layer': {'weight': 2.0, 'bias': 0.0}}
        >>> fg.tree.map_with_path(lambda path, x: path, fg.ComponentArray(params))
        {'layer': {'weight': 'layer.weight', 'bias': 'layer.bias'}}
    """
    f, is_end = as_written(f), as_written(is_leaf) if is_leaf else lambda node: False
    units, structure = trees.flatten(tree, lambda node: is_flat(node) or is_end(node))
    others = [structure.match(_opened(other) if structure.kind else other) for other in rest]
    rows = zip(structure.paths(), units, *others, strict=True)
    return structure.unflatten(
        [(_inside(f, *row) if is_flat(row[1]) and not is_end(row[1]) else f(*row)) for row in rows]
    )


def _opened(node: Any) -> Tree:
    return node.to_tree() if is_flat(node) else node


def _fits(x: Any, slot: Slot, batch: Shape) -> bool:
    return is_differentiable(x) and np.shape(x) == batch + slot.shape and not (slot.real and np.iscomplexobj(x))


def _inside(f: Callable[..., object], prefix: str, vector: ComponentArray, *rest: Any) -> Tree:
    structure, places = vector.axes.structure, vector.axes.places
    columns = [structure.match(_opened(x), prefix) for x in (vector, *rest)]
    results: dict[object, Any] = {}
    keys = [place if type(place) is Slot else position for position, place in enumerate(places)]
    for key, *row in zip(keys, structure.paths(prefix), *columns, strict=True):
        if key not in results:
            results[key] = f(*row)
    batch, slots = vector.shape[:-1], {key: x for key, x in results.items() if type(key) is Slot}
    is_same = all(results[key] is x for key, x in zip(keys, columns[0], strict=True) if key not in slots)
    if not (slots and is_same and all(_fits(x, slot, batch) for slot, x in slots.items())):
        return structure.unflatten([results[key] for key in keys])
    dtype = np.result_type(*{vector.dtype if is_weak_leaf(x) else x.dtype for x in slots.values()})
    parts = [as_array(x).reshape(*batch, key.stop - key.start) for key, x in slots.items()]
    return vector.like(np.concatenate(parts, axis=-1, dtype=dtype))
