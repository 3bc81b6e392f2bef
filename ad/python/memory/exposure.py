"""Making objects fit for code that has no hooks, which would read a promoted array's old memory or meet a stand-in."""

from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np

from flatgrad.ad.core import refuse, tree
from flatgrad.ad.core.errors import TraceError, user_line
from flatgrad.ad.numpy.boundary import is_numeric, to_user
from flatgrad.ad.numpy.contents import Contents
from flatgrad.ad.numpy.extents import RunTimeArray
from flatgrad.ad.primitives.effects import require
from flatgrad.ad.python.memory import lists
from flatgrad.ad.python.memory.forms import Leaf, Taken, take_any
from flatgrad.ad.python.memory.promotion import is_awake, read
from flatgrad.ad.python.memory.session import local
from flatgrad.ad.python.memory.slots import UNBOUND
from flatgrad.ad.python.memory.standins import Choice, StandIn, summary
from flatgrad.ad.python.memory.views import is_any_plain, is_plain

_ATOMS = {int, float, bool, complex, str, type(None), np.float64}


class HiddenArrayError(TraceError):
    """Code without hooks could read the old memory of a promoted array."""


def settled(choice: Choice) -> object:
    """The one option that is an array, or the most like one. Taking another is an error at run time."""
    options: list[tuple[int, Any]] = [
        (number, option) for number, option in enumerate(choice.options) if option is not UNBOUND
    ]
    numeric = [(number, option) for number, option in options if is_numeric(option)]
    if numeric:
        shape = max((np.shape(option) for _, option in numeric), key=len)
        options = [(number, option) for number, option in numeric if np.shape(option) == shape]
    elif len(options) > 1:
        options = [(number, option) for number, option in options if tree.leaves(option)]
        if len(options) != 1 or not any(map(is_numeric, tree.leaves(options[0][1]))):
            choice.refuse()
    message = (
        f"{user_line()} gets {choice!r}, depending on traced conditions, and only {summary(options[0][1])} can be "
        "passed on; give every path the same type and shape"
    )
    require(np.isin(choice.index, [number for number, _ in options]), lambda member: TraceError(message))
    if len(options) == 1:
        return options[0][1]
    leaves = [Leaf.of(option) for _, option in options]
    dtype = np.result_type(*(leaf.type.dtype for leaf in leaves))
    take_any(Leaf(leaves[0].type._replace(dtype=dtype, weak=False), False), choice.index, options, out := Taken())
    return to_user(out.values[0])


def current(x: Any) -> Any:
    """The object, or what stands for it if it is a promoted array or one of our containers with one inside."""
    kind = type(x)
    if kind in _ATOMS:
        return x
    if is_plain(x):
        return read(x)
    if not local.now.promotions:
        return x
    if isinstance(x, np.ndarray):
        return read(x) if is_awake(x) else x
    return (
        exposed(x)
        if kind.__module__.startswith(("flatgrad", "scipy")) and tree.kind_of(kind) and not isinstance(x, StandIn)
        else x
    )


def exposed(x: Any, rows: Callable[[list[object]], object] = lists.expand, depth: int = 0) -> Any:
    """The same at any depth of a tree, with no stand-ins left. Containers are copied only where they must be."""
    cls = type(x)
    if cls in _ATOMS:
        return x
    if isinstance(x, np.ndarray):
        return read(x) if cls is np.ndarray or is_awake(x) else x
    if is_plain(x):
        return read(x)
    if cls is Choice:
        return exposed(settled(x), rows, depth)
    if isinstance(x, StandIn):
        x.refuse()
    if lists.usable_rows(x) and type(x := rows(x)) is not cls:
        return x
    if cls is deque:
        items = [exposed(item, rows, depth + 1) for item in x]
        is_same = all(a is b for a, b in zip(x, items, strict=True))
        return items if rows is lists.as_array else x if is_same else deque(items, x.maxlen)
    if (kind := tree.kind_of(cls)) is None or depth > 32:
        return x
    given, meta = kind.flatten(x)
    parts = list(given)
    new = [exposed(part, rows, depth + 1) for part in parts]
    return x if all(a is b for a, b in zip(parts, new, strict=True)) else kind.unflatten(meta, new)


def exported(result: object) -> Any:
    """What a function gives to the transform that called it."""
    result = exposed(result)
    if any(type(leaf) is RunTimeArray for leaf in tree.leaves(result)):
        raise refuse(
            "returns an array whose length is traced, but results need a fixed shape. Reduce it, keep its shape "
            "with np.where(mask, x, 0), or name the argument in jit's static_argnums"
        )
    return result


def require_nothing_hidden(function: object, arguments: object, name: str) -> None:
    """Foreign code is about to run. It must not be able to reach a promoted array."""
    if any(promotion.is_awake and not promotion.is_spent for promotion in local.now.promotions.values()):
        found = Contents([function, arguments], [function] if hasattr(function, "__code__") else (), closures=True)
        if any(is_any_plain(kept.array) and is_awake(kept.array) for kept in found.arrays):
            raise HiddenArrayError(
                f"{user_line()} calls {name}, which could reach, inside an object or a closure, a plain array that "
                "has taken traced values. Pass that array as an argument, or make it with np.zeros(n, like=x)"
            )
