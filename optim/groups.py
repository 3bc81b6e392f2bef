"""Splitting parameters into labelled groups, in trees and inside flat vectors.

A flat vector is a ComponentArray. This package cannot import that class, so it recognises one by the attribute
``_names_last_axis`` and uses it through the ``FlatVector`` protocol.
"""

import itertools
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any, Protocol, Self, TypeAlias, TypeGuard

import numpy as np

from flatgrad.ad.core import tree
from flatgrad.ad.core.patterns import chosen, is_pattern_list, is_table, looked_up
from flatgrad.ad.core.types import Array, Tree
from flatgrad.ad.numpy.parts import parts_of
from flatgrad.ad.python import as_written
from flatgrad.optim.walks import Rule, aligned, each, is_none, ties_are_kept

LabelledSpan = tuple[Hashable, int, int]  # a label, and the start and stop of the elements that have it


class FlatLayout(Protocol):
    structure: tree.Structure
    spans: list[tuple[int, int] | None]  # of each leaf; None for a constant


class FlatVector(Protocol):
    data: Array
    axes: FlatLayout

    def like(self, flat: Array) -> Self: ...
    def to_tree(self) -> Tree: ...
    def _only(self, keep: Sequence[bool], data: Array) -> Self: ...


def _is_flat(node: object) -> TypeGuard[FlatVector]:
    return hasattr(type(node), "_names_last_axis")


def _is_unit(node: object) -> bool:
    """Whether a walk treats this node as a leaf: a *unit* is a leaf, None or a whole flat vector."""
    return node is None or _is_flat(node)


def _is_label(node: object) -> bool:
    return node is None or isinstance(node, str | int | np.bool_)


def _concatenated(parts: list[Array]) -> Array:
    return parts[0] if len(parts) == 1 else np.concatenate(parts, axis=-1)


def _require_one_label(first: tuple[Hashable, str], label: Hashable, path: str) -> None:
    """Check that a tied array has the same label here as at its ``first`` occurrence."""
    if first[0] != label:
        raise ValueError(f"{first[1]} and {path} are one array, but have the labels {first[0]!r} and {label!r}")


def each_component(rule: Rule, updates: Tree, *others: Tree) -> Tree:
    """Like ``each``, but apply the rule to each component of a flat vector separately."""
    aligned(updates, *others)

    def apply(node: Tree, *rest: FlatVector) -> Tree:
        if not _is_flat(node):
            return each(rule, node, *rest)
        spans = [span for span in dict.fromkeys(node.axes.spans) if span]
        parts = [rule(*(x.data[..., start:stop] for x in (node, *rest))) for start, stop in spans]
        return node.like(_concatenated(parts)) if parts else node

    return tree.map(apply, updates, *others, is_leaf=_is_unit)


class Groups:
    """A label for each array of ``params``, including those inside flat vectors.

    ``labels`` is a tree prefix of the parameters, a dict of patterns, or a function that returns either. The function
    gets the parameters with their flat vectors converted to trees. ``runs`` holds, for each unit, its maximal spans of
    elements that have one label.
    """

    def __init__(self, params: Tree, labels: Tree, what: str) -> None:
        self.units, self.structure = tree.flatten(params, _is_unit)
        self.paths = [
            unit.axes.structure.paths(path) if _is_flat(unit) else [path]
            for unit, path in zip(self.units, self.structure.paths(), strict=True)
        ]
        self.params, self.names = params, [path for paths in self.paths for path in paths]
        if callable(labels):
            labels = as_written(labels)(
                self.structure.unflatten([u.to_tree() if _is_flat(u) else u for u in self.units])
            )
        self.labels = self._read(labels, what)
        self.runs = [self._runs(*row) for row in zip(self.units, self.labels, self.paths, strict=True)]
        first: dict[int, tuple[Hashable, str]] = {}
        for unit, own, paths in zip(self.units, self.labels, self.paths, strict=True):
            if ties_are_kept.get() and not _is_flat(unit) and getattr(unit, "ndim", 0) > 0:
                _require_one_label(first.setdefault(id(unit), (own[0], paths[0])), own[0], paths[0])

    def _read(self, labels: Tree, what: str) -> list[list[Hashable]]:
        if is_table(labels, self.params):
            return self._by_patterns(labels, what)
        found = []
        given = self.structure.match(labels, what, _is_label)
        for unit, own, path in zip(self.units, given, self.structure.paths(what), strict=True):
            own = own.data if _is_flat(own) else own
            leaves = (
                unit.axes.structure.match(own, path, _is_label) if _is_flat(unit) and not hasattr(own, "ndim") else None
            )
            found.append(leaves or [own] * (len(unit.axes.spans) if _is_flat(unit) else 1))
            if unit is not None and not all(map(_is_label, found[-1])):
                raise TypeError(f"{path}: expected one boolean, string or integer for each array, found {own!r}")
        return found

    def _by_patterns(self, table: dict[str, Any], what: str) -> list[list[Hashable]]:
        for pattern, label in table.items():
            if not _is_label(label):
                raise TypeError(f"{what}[{pattern!r}]: expected one boolean, string or integer, found {label!r}")
        found = looked_up(table, self.names, what)
        return [[found[path] for path in paths] for paths in self.paths]

    @staticmethod
    def _runs(unit: Tree, labels: list[Hashable], paths: list[str]) -> list[LabelledSpan]:
        if not _is_flat(unit):
            return [] if unit is None else [(labels[0], 0, 0)]
        first: dict[tuple[int, int], tuple[Hashable, str]] = {}
        for span, label, path in zip(unit.axes.spans, labels, paths, strict=True):
            if span and span[0] < span[1]:
                _require_one_label(first.setdefault(span, (label, path)), label, path)
        groups = [(label, list(spans)) for label, spans in itertools.groupby(first, lambda span: first[span][0])]
        return [(label, spans[0][0], spans[-1][1]) for label, spans in groups]

    def require(self, known: Collection[Hashable], what: str) -> None:
        """Refuse labels that are not among the known ones."""
        for runs, labels, paths in zip(self.runs, self.labels, self.paths, strict=True):
            for label, _, _ in runs:
                if label not in known:
                    raise ValueError(
                        f"{what}: {paths[labels.index(label)]} has the label {label!r}; expected one of {list(known)}"
                    )

    def _units_of(self, other: Tree) -> list[Any]:
        return self.structure.match(other, spread=is_none)

    def select(self, other: Tree, label: Hashable) -> Tree:
        """The part of ``other`` that has this label. Other leaves become None, and flat vectors get shorter."""
        if other is None:
            return None
        units = []
        for unit, runs, labels in zip(self._units_of(other), self.runs, self.labels, strict=True):
            own = [(start, stop) for found, start, stop in runs if found == label]
            if unit is not None and 0 < len(own) < len(runs):
                data = _concatenated(parts_of(unit.data, own))
                unit = unit._only([found == label for found in labels], data)
            units.append(unit if own else None)
        return self.structure.unflatten(units)

    def merge(self, groups: Mapping[Hashable, Tree]) -> Tree:
        """The inverse of ``select``, given its result for every label."""
        columns = {label: self._units_of(group) for label, group in groups.items()}
        units = []
        for position, (unit, runs) in enumerate(zip(self.units, self.runs, strict=True)):
            if len(runs) > 1 and columns[runs[0][0]][position] is not None:
                parts, used = [], dict.fromkeys(columns, 0)
                for label, start, stop in runs:
                    parts.append(columns[label][position].data[..., used[label] : used[label] + stop - start])
                    used[label] += stop - start
                units.append(unit.like(_concatenated(parts)))
            else:
                units.append(columns[runs[0][0]][position] if runs else unit)
        return self.structure.unflatten(units)


class Mask(Groups):
    """Groups labelled True and False. The mask may also be a list of the names or patterns that are True."""

    def __init__(self, params: Tree, mask: Tree) -> None:
        super().__init__(params, mask, "mask")
        self.require((True, False), "mask")

    def _read(self, labels: Tree, what: str) -> list[list[Hashable]]:
        if not is_pattern_list(labels):
            return super()._read(labels, what)
        found = chosen(labels, self.names, what)
        return [[path in found for path in paths] for paths in self.paths]

    def where(self, first: Tree, otherwise: Tree) -> Tree:
        """Take ``first`` where the mask is True. A flat vector is not split, so that its update stays one kernel."""
        units = []
        for a, b, runs in zip(self._units_of(first), self._units_of(otherwise), self.runs, strict=True):
            if len(runs) > 1 and a is not None:
                flags = np.concatenate([np.full(stop - start, bool(on), like=a.data) for on, start, stop in runs])
                units.append(a.like(np.where(flags, a.data, b.data)))
            else:
                units.append(a if runs and runs[0][0] else b)
        return self.structure.unflatten(units)


MaskSpec: TypeAlias = Tree | Callable[..., Tree]
