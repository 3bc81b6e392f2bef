"""Splitting the arguments of a jitted call into traced and static leaves, and computing its cache key."""

from collections.abc import Callable, Hashable
from types import FunctionType, MethodType
from typing import Any, Protocol

import numpy as np

from flatgrad.ad.core import state, tree
from flatgrad.ad.core.device import is_cupy
from flatgrad.ad.core.errors import user_line
from flatgrad.ad.core.graph import select
from flatgrad.ad.core.signatures import signature_of
from flatgrad.ad.core.types import Params, Shape, Tree
from flatgrad.ad.labelled import has_labels
from flatgrad.ad.numpy.boundary import Flat, as_data, is_numeric, order_of
from flatgrad.ad.numpy.values import require_ordinary
from flatgrad.ad.python import as_written, is_staged
from flatgrad.ad.python.guards.provenance import is_followed, is_number
from flatgrad.ad.python.memory.session import local
from flatgrad.ad.python.memory.views import is_subclass
from flatgrad.ad.scipy.sparse.dynamic import outline
from flatgrad.ad.transforms import subclasses

MAX_NUMBERS = 4096  # separate scalars in one call; compile time grows with the square of their count
Key = int | str  # an argument, by position or by name


class JitOptions(Protocol):
    """The settings of a jitted function that decide how its arguments are treated."""

    @property
    def __wrapped__(self) -> Callable[..., object]: ...

    _static: set[Key]
    _donated: set[Key]
    _by_reference: set[Key]  # containers that the function mutates, so it must get the caller's own objects


def _is_container(argument: object) -> bool:
    return is_subclass(argument) or tree.kind_of(type(argument)) is not None


def _static_key(leaf: Any) -> Hashable:
    """The part of the cache key for an untraced leaf. The guards of each trace check the rest of the object."""
    kind: Any = type(leaf)
    if isinstance(leaf, float | complex | np.inexact):
        return kind, repr(leaf)  # NaN differs from itself, and -0.0 equals 0.0
    if kind is MethodType:
        return _static_key(leaf.__func__)
    if kind is FunctionType:
        return leaf.__code__
    if kind.__hash__ is object.__hash__ and (is_followed(leaf) or hasattr(leaf, "keywords")):
        return kind
    try:
        hash(leaf)
    except TypeError:
        return kind
    return kind, leaf


def _flatten(argument: Tree) -> tuple[list[Any], tree.Structure]:
    leaves, structure = tree.flatten(argument)
    return tree.flatten(subclasses.as_nodes(argument)) if any(map(is_subclass, leaves)) else (leaves, structure)


class JitArguments:
    """The arguments of one call, flattened into traced and untraced leaves.

    A static or by-reference argument counts as a single leaf.
    """

    def __init__(self, jitted: JitOptions, args: tuple[Tree, ...], kwargs: Params) -> None:
        self.jitted, self.fun, self.args, self.kwargs = jitted, jitted.__wrapped__, args, kwargs
        static, donated = (
            {key + len(args) if isinstance(key, int) and key < 0 else key for key in keys}
            for keys in (jitted._static, jitted._donated)
        )
        self.given: dict[Key, Any] = dict([*enumerate(args), *kwargs.items()])
        whole = static | {key for key in jitted._by_reference if _is_container(self.given.get(key))}
        whole -= {key for key in whole - static if self.given.get(key) is None}
        parts = {key: ([x], tree.LEAF) if key in whole else _flatten(x) for key, x in self.given.items()}
        by_position = tree.Structure(tree.kind_of(tuple), None, tuple(parts[k][1] for k in range(len(args))))
        by_name = tree.Structure(tree.kind_of(dict), tuple(kwargs), tuple(parts[key][1] for key in kwargs))
        self.structure = tree.Structure(tree.kind_of(tuple), None, (by_position, by_name))
        self.owners = [key for key, (leaves, _) in parts.items() for _ in leaves]
        self._originals = [leaf for leaves, _ in parts.values() for leaf in leaves]
        pairs = list(zip(self.owners, self._originals, strict=True))
        self.leaves = [leaf if key in whole or has_labels(leaf) else as_data(leaf) for key, leaf in pairs]
        self.traced = [
            key not in whole and type(leaf) is not bool and is_numeric(leaf) and not is_subclass(leaf)
            for key, leaf in zip(self.owners, self.leaves, strict=True)
        ]
        self.is_root = [not (flag or is_number(leaf)) for leaf, flag in zip(self.leaves, self.traced, strict=True)]
        self.donated = [key in donated for key in select(self.owners, self.traced)]
        self.varying = whole - static

    def key(self) -> Hashable:
        """The cache key: structure, shapes, dtypes, devices and static values.

        Aliasing and guards are checked later.
        """
        parts: list[object] = []
        for leaf, traced in zip(self.leaves, self.traced, strict=True):
            if traced and hasattr(leaf, "dtype"):
                parts.append((leaf.shape, leaf.dtype.newbyteorder("="), is_cupy(leaf) and leaf.device.id + 1))
                parts += [] if leaf.shape else [type(leaf) is np.ndarray or not getattr(leaf, "scalar", True)]
            else:
                parts.append(type(leaf) if traced else _static_key(leaf))
        return outline(self.structure), tuple(parts)

    def nested_key(self) -> Hashable:
        """The cache key for a call inside another transform, which also depends on that transform's state."""
        around = state.catching, is_staged(), bool(state.seal), bool(local.now.streams)
        return self.key(), self.structure, *self.inputs().weak, *self.layouts(), *around

    def paths(self) -> list[str]:
        """The path of each leaf, starting with the name of the function's parameter where there is one."""
        try:
            names = [p.name for p in signature_of(self.fun).parameters.values() if p.kind <= p.POSITIONAL_OR_KEYWORD]
        except ValueError:  # a built-in function
            names = []
        names = [*names, *(f"args[{i}]" for i in range(len(names), len(self.args)))][: len(self.args)]
        parts = [part for both in self.structure.children for part in both.children]
        return [path for name, part in zip([*names, *self.kwargs], parts, strict=True) for path in part.paths(name)]

    def require_traceable(self) -> None:
        for leaf in self.arrays():
            if type(leaf) is not np.ndarray:
                require_ordinary(leaf)
        count = sum(not getattr(leaf, "shape", ()) for leaf in self.arrays())
        if count > MAX_NUMBERS:
            raise ValueError(
                f"{user_line()} passes {count} separate numbers to a jitted function, and the limit is {MAX_NUMBERS}. "
                "Each item of a list is an argument of its own: convert the list with np.array"
            )

    def inputs(self) -> Flat:
        return Flat.of(self.leaves, self.structure, self.traced)

    def arrays(self) -> list[Any]:
        """The traced leaves."""
        return select(self.leaves, self.traced)

    def layouts(self) -> list[Shape | None]:
        return list(map(order_of, self.arrays()))

    def roots(self) -> list[object]:
        """The leaves that are arbitrary objects, whose contents the function may read and write."""
        return select(self.leaves, self.is_root)

    def run(self) -> Any:
        """Call the function uncompiled."""
        if all(a is b for a, b in zip(self.leaves, self._originals, strict=True)):
            return as_written(self.fun, keeps_subclasses=True)(*self.args, **self.kwargs)
        args, kwargs = self.structure.unflatten(self.leaves)
        return as_written(self.fun, keeps_subclasses=True)(*args, **kwargs)
