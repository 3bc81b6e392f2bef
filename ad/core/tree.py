"""Walks over trees: dicts, lists, tuples, named tuples, dataclasses, None and registered types."""

import collections
import dataclasses
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from flatgrad.ad.core.types import Tree

# A node's meta is whatever its Kind needs, besides the children, to rebuild it.
_Flatten = Callable[[Any], tuple[Iterable[Any], Hashable]]
_Unflatten = Callable[[Any, Sequence[Any]], Tree]
_Names = Callable[[Any], Sequence[Hashable]]
NodeTest = Callable[[Any], bool]


class Kind(NamedTuple):
    """How to take one type of node apart and put it together again."""

    label: str
    flatten: _Flatten
    unflatten: _Unflatten
    names: _Names | None = None
    keyed: bool = False  # children are matched by name, in any order
    project: Callable[..., Tree] | None = None  # (meta, cotangent): a cotangent of another layout, in this one
    wraps_a_leaf: bool = False  # users see a leaf here, so whatever they pass in its place is projected


class Structure(NamedTuple):
    """A tree without its leaves. It is hashable, and equal for trees of the same layout."""

    kind: Kind | None
    meta: Any
    children: tuple["Structure", ...]

    def unflatten(self, leaves: Iterable[object]) -> Any:
        """Build the tree that has these leaves."""
        return _build(self, iter(leaves))

    def paths(self, prefix: str = "") -> list[str]:
        """The name of each leaf, such as ``layer_1.weight`` or ``points[2]``."""
        if self.kind is None:
            return [prefix]
        return [p for child, name in zip(self.children, self._paths(prefix), strict=True) for p in child.paths(name)]

    def match(self, tree: Any, prefix: str = "", spread: NodeTest | None = None, project: bool = False) -> list[Any]:
        """What ``tree`` holds at each of this structure's leaves; an error names where they differ.

        A node that ``spread`` accepts stands for all the leaves below its place. With ``project``, the tree is a
        cotangent, which a node such as a sparse array takes in other layouts too.
        """
        if self.kind is None:
            return [tree]
        if spread is not None and spread(tree):
            return [tree] * len(self.paths())
        if (project or self.kind.wraps_a_leaf) and self.kind.project:
            tree = self.kind.project(self.meta, tree)
        kind = kind_of(type(tree))
        where = prefix or "the tree"
        if kind is None or not (kind is self.kind or (kind.keyed and self.kind.keyed)):
            raise ValueError(f"{where}: expected {self.kind.label}, found {type(tree).__name__}")
        if kind.keyed:
            keys = self._names()
            if tree.keys() != set(keys):
                raise ValueError(f"{where}: expected the keys {list(keys)}, found {list(tree)}")
            children = [tree[key] for key in keys]
        else:
            parts, meta = kind.flatten(tree)
            children = list(parts)
            if len(children) != len(self.children):
                raise ValueError(f"{where}: expected {len(self.children)} items, found {len(children)}")
            if meta is not self.meta and meta != self.meta:
                raise ValueError(f"{where}: expected a {kind.label} of layout {self.meta}, found {meta}")
        members = zip(self.children, children, self._paths(prefix), strict=True)
        return [leaf for structure, child, name in members for leaf in structure.match(child, name, spread, project)]

    def _names(self) -> Sequence[Hashable]:
        assert self.kind is not None
        return self.kind.names(self.meta) if self.kind.names else range(len(self.children))

    def _paths(self, prefix: str) -> list[str]:
        return [
            ".".join(filter(None, (prefix, name))) if isinstance(name, str) else f"{prefix}[{name!r}]"
            for name in self._names()
        ]


LEAF = Structure(None, None, ())


def _mapping(cls: type) -> Kind:
    return Kind(
        cls.__name__,
        lambda node: (node.values(), tuple(node)),
        lambda keys, values: cls(zip(keys, values, strict=True)),
        lambda keys: keys,
        keyed=True,
    )


def _dataclass(cls: type) -> Kind:
    fields = [field.name for field in dataclasses.fields(cls)]

    def take_apart(node: object) -> tuple[list[Tree], tuple[str, ...]]:
        names = tuple(dict.fromkeys([*fields, *getattr(node, "__dict__", ())]))
        return [getattr(node, name) for name in names], names

    def put_together(names: tuple[str, ...], values: Sequence[Tree]) -> object:
        node: object = object.__new__(cls)  # __post_init__ may validate or convert, which a gradient must escape
        for name, value in zip(names, values, strict=True):
            object.__setattr__(node, name, value)
        return node

    return Kind(cls.__name__, take_apart, put_together, lambda names: names)


_KINDS: dict[type, Kind | None] = {
    type(None): Kind("None", lambda _: ((), None), lambda _, __: None),
    tuple: Kind("tuple", lambda node: (node, None), lambda _, items: tuple(items)),
    list: Kind("list", lambda node: (node, None), lambda _, items: list(items)),
    dict: _mapping(dict),
    collections.OrderedDict: _mapping(collections.OrderedDict),
    collections.defaultdict: Kind(
        "defaultdict",
        lambda node: (node.values(), (tuple(node), node.default_factory)),
        lambda meta, values: collections.defaultdict(meta[1], zip(meta[0], values, strict=True)),
        lambda meta: meta[0],
        keyed=True,
    ),
}

# Asked once about each new type. They cover libraries that are imported lazily, such as scipy.sparse.
RESOLVERS: list[Callable[[type], Kind | None]] = []
known_kind = _KINDS.get  # faster than ``kind_of``, for a class that has been seen before


def kind_of(cls: type) -> Kind | None:
    """How instances of ``cls`` come apart, or None if they are leaves."""
    try:
        return _KINDS[cls]
    except KeyError:
        return _KINDS.setdefault(cls, _discover(cls))


def _discover(cls: Any) -> Kind | None:
    if issubclass(cls, tuple) and hasattr(cls, "_fields"):
        return Kind(cls.__name__, lambda node: (node, None), lambda _, items: cls(*items), lambda _: cls._fields)
    if dataclasses.is_dataclass(cls):
        return _dataclass(cls)  # type: ignore[arg-type]
    return next(filter(None, (resolve(cls) for resolve in RESOLVERS)), None)


def register(cls: type, flatten: _Flatten, unflatten: _Unflatten, names: _Names | None = None) -> None:
    """Make a class a node of trees, so that transforms and optimisers look inside its instances.

    Args:
        cls: The class. Dataclasses and named tuples need no registration.
        flatten: Maps an instance to ``(children, meta)``, where ``meta`` is hashable and holds everything else.
        unflatten: Rebuilds an instance from ``(meta, children)``.
        names: Maps ``meta`` to a name for each child, for paths and messages. By default they are numbered.

    Examples:
        >>> class Box:
        ...     def __init__(self, content):
        ...         self.content = content
        >>> fg.tree.register(Box, lambda box: ([box.content], None), lambda _, children: Box(*children))
        >>> fg.tree.leaves([Box(1.0), 2.0])
        [1.0, 2.0]
    """
    _KINDS[cls] = Kind(cls.__name__, flatten, unflatten, names)


def flatten(tree: Tree, is_leaf: NodeTest | None = None) -> tuple[list[Any], Structure]:
    """Take a tree apart into its leaves and its structure.

    Args:
        tree: Nested dicts, lists, tuples, dataclasses and registered classes. None has no leaves.
        is_leaf: Says which nodes to treat as leaves, without looking inside them.

    Returns:
        The leaves in order, and a hashable structure whose ``unflatten(leaves)`` builds such a tree again.

    Examples:
        >>> leaves, structure = fg.tree.flatten({"a": 1.0, "b": (2.0, 3.0)})
        >>> structure.unflatten([10 * x for x in leaves])
        {'a': 10.0, 'b': (20.0, 30.0)}
    """
    found: list[object] = []
    return found, _walk(tree, is_leaf, found)


def _walk(node: Tree, is_leaf: NodeTest | None, found: list[object]) -> Structure:
    kind = kind_of(type(node))
    if kind is None or (is_leaf is not None and is_leaf(node)):
        found.append(node)
        return LEAF
    children, meta = kind.flatten(node)
    return Structure(kind, meta, tuple([_walk(child, is_leaf, found) for child in children]))


def _build(structure: Structure, leaves: Iterator[object]) -> Tree:
    kind, meta, children = structure
    if kind is None:
        return next(leaves)
    return kind.unflatten(meta, [next(leaves) if child is LEAF else _build(child, leaves) for child in children])


def argument_name(path: str) -> str:
    """A path into ``(args, kwargs)`` as a user would write it."""
    return f"args{path[3:]}" if path.startswith("[0]") else path[4:]


def leaves(tree: Tree, is_leaf: NodeTest | None = None) -> list[Any]:
    """The leaves of a tree.

    Args:
        tree: Nested dicts, lists, tuples, dataclasses and registered classes. None has no leaves.
        is_leaf: Says which nodes to treat as leaves, without looking inside them.

    Returns:
        A list, in the tree's own order. A dict's order is that of its keys' insertion.

    Examples:
        >>> fg.tree.leaves({"a": 1.0, "b": (2.0, None)})
        [1.0, 2.0]
    """
    return flatten(tree, is_leaf)[0]


def map(f: Callable[..., object], tree: Tree, *rest: Tree, is_leaf: NodeTest | None = None) -> Any:
    """Apply a function to each leaf of a tree.

    Args:
        f: Takes a leaf of ``tree``, followed by what each of ``rest`` holds in the same place.
        tree: The tree whose structure the result has.
        *rest: More trees with at least that structure. Dicts are matched by key.
        is_leaf: Says which nodes to treat as leaves, without looking inside them.

    Returns:
        The tree of the results.

    Raises:
        ValueError: If the structures differ. The message gives the path.

    Examples:
        >>> fg.tree.map(lambda x, y: x + y, {"a": 1, "b": 2}, {"b": 20, "a": 10})
        {'a': 11, 'b': 22}
    """
    first, structure = flatten(tree, is_leaf)
    others = [structure.match(other) for other in rest]
    return structure.unflatten([f(*group) for group in zip(first, *others, strict=True)])
