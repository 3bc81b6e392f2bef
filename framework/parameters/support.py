"""The ``support=`` argument: converts a tree of constrained parameters to a tree of free numbers, and back."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import numpy as np

from flatgrad.ad.core import tree
from flatgrad.ad.core.patterns import is_table, looked_up, matches
from flatgrad.ad.core.shapes import broadcasts
from flatgrad.ad.core.types import Array, Scalar, Tree
from flatgrad.ad.numpy.boundary import is_differentiable, is_numeric, is_weak_leaf
from flatgrad.ad.numpy.handle import identity
from flatgrad.ad.transforms.derivatives import weak
from flatgrad.parameters.axes import Axes, Slot
from flatgrad.parameters.components import ComponentArray
from flatgrad.parameters.constraints import Constraint
from flatgrad.parameters.packing import as_array, is_flat, joined, list_shape, named_tree

Change = Callable[[Constraint, Any, int], Array]  # takes a leaf's constraint, its value and its position


def _entries(support: Tree) -> Iterator[tuple[str, Constraint]]:
    leaves, structure = tree.flatten(support)
    for name, leaf in zip(structure.paths(), leaves, strict=True):
        if not isinstance(leaf, Constraint):
            where = f"support.{name}" if name else "support"
            raise TypeError(f"{where}: expected a constraint such as constraints.positive, found {leaf!r}")
        yield name, leaf


def _covers(name: str, path: str) -> bool:
    """Whether a name or a pattern matches this leaf, or a subtree that holds it."""
    return not name or matches(name, path)


def _assigned(support: Tree, paths: Sequence[str], leaves: Sequence[Any]) -> list[Constraint | None]:
    found: dict[Hashable, Constraint] = {}
    keys = [
        id(identity(x)) if getattr(x, "shape", ()) else (k,) for k, x in enumerate(leaves)
    ]  # tied arrays share a key
    for name, constraint in _entries(support):
        if not (chosen := [k for k, path in enumerate(paths) if _covers(name, path) and is_numeric(leaves[k])]):
            raise ValueError(
                f"support names {name!r}, which is no parameter; there are {[p or 'params' for p in paths]}"
            )
        for k in chosen:
            if not is_differentiable(leaves[k]) and paths[k] != name:
                continue
            if not is_differentiable(leaves[k]) or as_array(leaves[k]).dtype.kind == "c":
                found_type = as_array(leaves[k]).dtype
                raise TypeError(f"{_named(paths[k])} is to be {constraint}, so it must hold floats, not {found_type}")
            if (other := found.setdefault(keys[k], constraint)) != constraint:
                raise ValueError(f"support gives {_named(paths[k])} two constraints, {other} and {constraint}")
    return [found.get(key) for key in keys]


def _named(path: str) -> str:
    return f"params{'' if path[:1] in '[' else '.'}{path}"


def _with_vectors(params: Tree, support: Tree) -> Tree:
    """Convert to an array each list of numbers that has a vector or matrix constraint. Other lists stay trees."""
    names = [name for name, constraint in _entries(support) if constraint.rank]
    leaves, structure = tree.flatten(params, lambda node: is_flat(node) or bool(list_shape(node)))
    return structure.unflatten(
        1.0 * as_array(leaf) if type(leaf) is list and any(_covers(name, path) for name in names) else leaf
        for leaf, path in zip(leaves, structure.paths(), strict=True)
    )


def _completed(bound: Tree, params: Tree) -> Tree:
    """``bound`` with None for each name that it leaves out."""
    if not isinstance(bound, dict) or not isinstance(params, dict):
        return bound
    return dict.fromkeys(params) | {key: _completed(part, params.get(key)) for key, part in bound.items()}


def _packed(like: ComponentArray, leaves: Sequence[Any]) -> ComponentArray:
    """A ComponentArray with the names of ``like`` and these leaves, whose shapes may differ."""
    pairs = list(zip(like.axes.places, leaves, strict=True))
    places = [place._replace(shape=np.shape(leaf)) if type(place) is Slot else place for place, leaf in pairs]
    parts = {place: leaf for place, leaf in pairs if type(place) is Slot}
    return ComponentArray._of(Axes.packed(like.axes.structure, places), joined(parts.values(), like.dtype))


class Support:
    """The constraint of each leaf of the parameters.

    The free tree has the same containers and ties as the parameters, so that masks and bounds name the same leaves in
    both. ``params`` is the given tree, after ``_with_vectors``.
    """

    _is_fixed = True

    def __init__(self, params: Tree, support: Tree) -> None:
        self.params = params if support is None else _with_vectors(params, support)
        leaves, structure = tree.flatten(None if support is None else named_tree(self.params))
        self.names = [_named(path) for path in structure.paths()]
        self.constraints = tuple(_assigned(support, structure.paths(), leaves))

    def __bool__(self) -> bool:
        return any(self.constraints)

    def _changed(self, whole: Tree, change: Change) -> Tree:
        if not self:
            return whole
        leaves, made = tree.leaves(named_tree(whole)), dict[Hashable, Array]()
        new = list(leaves)
        for k, (leaf, constraint) in enumerate(zip(leaves, self.constraints, strict=True)):
            if constraint is not None:
                if (key := id(identity(leaf)) if np.ndim(leaf) else (k,)) not in made:
                    made[key] = change(constraint, leaf, k)
                new[k] = weak(made[key]) if is_weak_leaf(leaf) else made[key]
        remaining, packed = iter(new), dict[int, ComponentArray]()

        def closed(node: Any) -> Any:
            if not is_flat(node):
                return next(remaining)
            return packed.setdefault(id(node), _packed(node, [next(remaining) for _ in node.axes.places]))

        return tree.map(closed, whole, is_leaf=is_flat)

    def free(self, params: Tree, known: Tree = None) -> Tree:
        """Map ``params`` to the free tree. A leaf of the free tree ``known`` that maps to its parameter is reused.

        This avoids the rounding of a round trip, so that a resumed run continues exactly.
        """
        hints = tree.leaves(named_tree(known))

        def change(constraint: Constraint, value: Array, k: int) -> Array:
            if hints and np.array_equal(constraint(hints[k]), value):
                return hints[k]
            return constraint.inverse(value, self.names[k])

        return self._changed(params, change)

    def constrained(self, free: Tree) -> Tree:
        return self._changed(free, lambda constraint, leaf, _: constraint(leaf))

    def log_jacobian(self, free: Tree) -> Scalar:
        leaves = tree.leaves(named_tree(free)) if self else []
        pairs = zip(leaves, self.constraints[: len(leaves)], strict=True)
        once = {id(identity(x)) if np.ndim(x) else (k,): (x, c) for k, (x, c) in enumerate(pairs) if c is not None}
        return sum((constraint.log_jacobian(leaf) for leaf, constraint in once.values()), 0.0)

    def limits(self, bound: Tree, name: str) -> list[Any]:
        """Expand a lower or upper bound to one entry for each leaf of the free tree.

        A number or None may stand for a whole subtree. A dict may leave names out, or have patterns as its keys.
        """
        params = named_tree(self.params)
        leaves, structure = tree.flatten(params)
        if is_table(bound, params):
            found = looked_up(bound, structure.paths(), name)
            bound = structure.unflatten(found[path] for path in structure.paths())
        bound = _completed(named_tree(bound), params)
        limits = structure.match(bound, name, lambda x: x is None or (is_numeric(x) and not np.ndim(x)))
        for path, limit, leaf in zip(structure.paths(name), limits, leaves, strict=True):
            if is_numeric(leaf) and not broadcasts(np.shape(limit), np.shape(leaf)):
                raise ValueError(f"{path}: expected a number or shape {np.shape(leaf)}, found {np.shape(limit)}")
        for k, constraint in enumerate(self.constraints):
            if constraint is not None and limits[k] is not None:
                raise ValueError(f"{self.names[k]} has both a support and a bound; give it constraints.interval alone")
        return limits
