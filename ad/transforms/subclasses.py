"""Passing instances of ``ndarray`` subclasses into and out of a transform.

Each instance becomes a tree node, which flattens to its data and attributes and unflattens to a new instance.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from flatgrad.ad.core import heap, refuse, state, tree
from flatgrad.ad.core.types import Tree
from flatgrad.ad.numpy import boundary
from flatgrad.ad.numpy.handle import TracedArray
from flatgrad.ad.python.memory import instances, ledger
from flatgrad.ad.python.memory.exposure import exposed
from flatgrad.ad.python.memory.promotion import is_awake, read
from flatgrad.ad.python.memory.views import is_subclass, plain_view
from flatgrad.ad.python.methods import resolved

Function = TypeVar("Function", bound=Callable[..., object])
IsPart = Callable[[Any, np.ndarray], bool]  # whether an attribute of this instance is a child of its node


def _is_same(a: Any, b: Any) -> bool:
    if a is b or type(a) is not type(b) or type(a) is TracedArray:
        return a is b
    (first, one), (second, other) = tree.flatten(a), tree.flatten(b)
    if one != tree.LEAF:
        return one == other and all(map(_is_same, first, second))
    return bool(np.array_equal(a, b) if isinstance(a, np.ndarray) else a == b)


@dataclasses.dataclass(frozen=True, eq=False)
class InstanceLayout:
    """The static part of an instance: its class and its ``fixed`` attributes. The data and the rest are children."""

    cls: type
    names: tuple[str, ...]
    fixed: dict[str, object]

    def __hash__(self) -> int:
        return hash((self.cls, self.names))

    def __eq__(self, other: object) -> bool:
        is_alike = type(other) is InstanceLayout and (self.cls, self.names) == (other.cls, other.names)
        return is_alike and _is_same(self.fixed, other.fixed)  # type: ignore[attr-defined]

    def parts(self) -> list[str]:
        return ["data", *(name for name in self.names if name not in self.fixed)]

    def build(self, parts: Sequence[Any]) -> Any:
        ledger.begin()
        others = iter(parts[1:])
        values = [self.fixed[name] if name in self.fixed else next(others) for name in self.names]
        return instances.put_together(self.cls, self.names, [parts[0], *values])


class InstanceNode:
    def __init__(self, parts: list[Any], layout: InstanceLayout) -> None:
        self.parts, self.layout = parts, layout


def _is_traced_attribute(x: object, instance: np.ndarray) -> bool:
    """Whether an attribute is traced. Flags and counts stay static, as ``np.ma.nomask`` must."""
    return not isinstance(x, int | np.bool_)


def _numbers(x: np.ndarray) -> Any:
    return read(plain) if is_awake(plain := plain_view(x)) else plain


def _node(x: Any, is_part: IsPart = _is_traced_attribute) -> InstanceNode:
    attributes = instances.attributes_of(x)
    attributes = exposed(attributes, keeps_subclasses=True) if state.traces else attributes
    fixed = {name: own for name, own in attributes.items() if not is_part(own, x)}
    parts = [as_nodes(own) for name, own in attributes.items() if name not in fixed]
    return InstanceNode([_numbers(x), *parts], InstanceLayout(type(x), tuple(attributes), fixed))


KIND = tree.Kind("array", lambda node: (node.parts, node.layout), InstanceLayout.build, InstanceLayout.parts)
tree.RESOLVERS.insert(0, lambda cls: KIND if cls is InstanceNode else None)


def kept(function: Function) -> Function:
    """Mark a flatgrad function as accepting subclass instances. Otherwise the hooks pass it only their data."""
    vars(function)["_keeps_subclasses"] = True
    return function


def are_in(whole: Tree) -> bool:
    return any(map(is_subclass, tree.leaves(whole)))


def _replaced(whole: Tree, replace: Callable[[Any], object]) -> Any:
    leaves, structure = tree.flatten(whole)
    if not any(map(is_subclass, leaves)):
        return whole
    return structure.unflatten(replace(x) if is_subclass(x) and x is not np.ma.masked else x for x in leaves)


def as_nodes(whole: Tree) -> Any:
    return _replaced(whole, _node)


def as_numbers(whole: Tree) -> Any:
    """The tree with each subclass instance replaced by its data, as a plain array."""
    return tree.map(lambda x: _numbers(x) if is_subclass(x) else x, whole) if are_in(whole) else whole


@kept
def by_value(argument: Tree) -> Any:
    """The tree with its arrays copied, including the masks of masked arrays."""
    return boundary.by_value(argument if type(argument) is np.ndarray else as_nodes(argument))


def in_classes_of(like: Tree, numbers: Tree) -> Any:
    """The inverse of ``as_numbers``: wrap the arrays of ``numbers`` in the classes and attributes of ``like``."""

    def restored(old: Any, new: Any) -> object:
        if not is_subclass(old) or old is np.ma.masked:
            return old if is_subclass(old) else new
        node = _node(old)
        return node.layout.build([new, *boundary.by_value(node.parts[1:])])

    leaves, structure = tree.flatten(like)
    return structure.unflatten(map(restored, leaves, structure.match(numbers)))


def _is_elementwise(x: Any, instance: np.ndarray) -> bool:
    is_shaped = isinstance(x, np.ndarray | TracedArray) and x.shape == instance.shape
    if is_shaped and (instance.ndim or x.dtype == bool) and not getattr(x, "scalar", False):
        return True
    found = (own for own in heap.reach([x], heap.is_code) if isinstance(own, TracedArray | np.ndarray))
    handles = (read(plain_view(own)) if isinstance(own, np.ndarray) and is_awake(own) else own for own in found)
    if any(type(own) is TracedArray and state.traces[-1].owns(own.value) for own in handles):
        raise refuse(
            f"returns a {type(instance).__name__} with an attribute that differs between the elements of a batch"
        )
    return False


def _with_whole_mask(x: Any) -> Any:
    """Give a masked array a full mask, since otherwise some batch elements may have a mask and others none."""
    if not isinstance(x, np.ma.MaskedArray) or not state.traces:
        return x
    attributes = {**instances.attributes_of(x), "_mask": resolved(np.ma.getmaskarray)(x)}
    return instances.put_together(type(x), list(attributes), [plain_view(x), *attributes.values()])


def as_stackable(result: Tree) -> Any:
    """Prepare the result of one batch element for stacking.

    An attribute of the array's shape, such as a mask, is stacked with it.
    """
    if any(is_subclass(x) and x is np.ma.masked for x in tree.leaves(result)):
        raise refuse("returns np.ma.masked for an element of a batch; return its filled()")
    return _replaced(result, lambda x: _node(_with_whole_mask(x), _is_elementwise))
