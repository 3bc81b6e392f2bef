"""Prepares objects for unhooked code, which must neither read a promoted array's stale memory nor meet a stand-in."""

from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np

from flatgrad.ad.core import concrete, heap, is_concrete, is_inexact, tree
from flatgrad.ad.core.errors import TraceError, here, user_line
from flatgrad.ad.core.history import is_differentiated
from flatgrad.ad.core.libraries import is_traceable
from flatgrad.ad.numpy.boundary import is_numeric, to_user
from flatgrad.ad.numpy.extents import RunTimeArray
from flatgrad.ad.numpy.handle import TracedArray
from flatgrad.ad.primitives.effects import Guard, enclosing, require
from flatgrad.ad.python import paths
from flatgrad.ad.python.memory import hashing, lists, stale
from flatgrad.ad.python.memory.abstract import Flattened, Leaf, take_any
from flatgrad.ad.python.memory.aliases import has_lost_identity, refuse_identity
from flatgrad.ad.python.memory.mutation import whole
from flatgrad.ad.python.memory.promotion import is_awake, read
from flatgrad.ad.python.memory.scalars import agreed
from flatgrad.ad.python.memory.session import local
from flatgrad.ad.python.memory.slots import UNBOUND, inherits
from flatgrad.ad.python.memory.standins import StandIn, TaggedUnion, summary
from flatgrad.ad.python.memory.views import is_plain, is_subclass

_ATOMS = {int, float, bool, complex, str, type(None), np.float64}


def chosen(union: TaggedUnion) -> object:
    """Specialise a tagged union on the option that the present call takes. Raises if jit cannot."""
    number = paths.specialised(union.index)
    if number is None or union.options[int(number)] is UNBOUND:
        union.refuse()
    return union.options[int(number)]


def settled(union: TaggedUnion) -> object:
    """Narrow a tagged union to its array option, or the closest to one, under a guard that fails for the others."""
    if paths.is_pinned(here()) and (number := paths.specialised(union.index)) is not None:
        return union.options[int(number)] if union.options[int(number)] is not UNBOUND else union.refuse()
    options: list[tuple[int, Any]] = [
        (number, option) for number, option in enumerate(union.options) if option is not UNBOUND
    ]
    numeric = [(number, option) for number, option in options if is_numeric(option) and not is_subclass(option)]
    if numeric:
        shape = max((np.shape(option) for _, option in numeric), key=len)
        options = [(number, option) for number, option in numeric if np.shape(option) == shape]
    elif len(options) > 1:
        options = [(number, option) for number, option in options if tree.leaves(option)]
        if len(options) != 1 or not any(map(is_numeric, tree.leaves(options[0][1]))):
            return chosen(union)
    message = (
        f"{user_line()} gets {union!r}, depending on traced conditions, and only {summary(options[0][1])} can be "
        "passed on; give every path the same type and shape"
    )
    is_passed = np.isin(union.index, [number for number, _ in options])
    if not local.now.regions and (found := paths.peek(is_passed)) is not None and not found:
        return chosen(union)
    require(is_passed, Guard(lambda batch_index: TraceError(message), enclosing(here())))
    if len(options) == 1:
        return options[0][1]
    leaves = [Leaf.of(option) for _, option in options]
    dtype = np.result_type(*(t.dtype.type(0).item() if t.weak else t.dtype for t in (leaf.type for leaf in leaves)))
    take_any(Leaf(leaves[0].type._replace(dtype=dtype, weak=False), False), union.index, options, out := Flattened())
    return to_user(out.values[0])


def current(x: Any) -> Any:
    """The up-to-date form of ``x``: a promoted array, or one inside a container of ours, is replaced by its handle."""
    kind = type(x)
    if kind in _ATOMS:
        return x
    if is_plain(x):
        return read(x)
    if not local.now.promotions:
        return x
    if isinstance(x, np.ndarray):
        return read(x) if is_awake(x) else x
    return exposed(x) if is_traceable(kind) and tree.kind_of(kind) and not isinstance(x, StandIn) else x


def exposed(
    x: Any, rows: Callable[[list[object]], object] = lists.expand, depth: int = 0, keeps_subclasses: bool = False
) -> Any:
    """``current`` applied throughout a tree, with every stand-in resolved. Containers are copied only if they change.

    ``keeps_subclasses`` leaves instances of ``ndarray`` subclasses alone, for callers that flatten those themselves.
    """
    cls = type(x)
    if cls in _ATOMS:
        return x
    if isinstance(x, np.ndarray):
        is_kept = cls is not np.ndarray and (not is_awake(x) or (keeps_subclasses and is_subclass(x)))
        return x if is_kept else read(x)
    if is_plain(x):
        return read(x)
    if cls is TaggedUnion:
        return exposed(settled(x), rows, depth, keeps_subclasses)
    if isinstance(x, StandIn):
        x.refuse()
    if lists.usable_rows(x) and type(x := rows(x)) is not cls:
        return x
    if cls is deque:
        items = [exposed(item, rows, depth + 1, keeps_subclasses) for item in x]
        is_same = all(a is b for a, b in zip(x, items, strict=True))
        return items if rows is lists.as_array else x if is_same else deque(items, x.maxlen)
    if (kind := tree.kind_of(cls)) is None or depth > 32:
        return x
    given, meta = kind.flatten(whole(x))
    parts = list(given)
    new = [exposed(part, rows, depth + 1, keeps_subclasses) for part in parts]
    return x if all(a is b for a, b in zip(parts, new, strict=True)) else kind.unflatten(meta, new)


def key(x: Any) -> Any:
    """The object to use in place of ``x`` as a dict's key or a set's member.

    A differentiated number stays traced. A look-up that hits then compares traced values, so the derivative sees the
    tie.
    """
    kind = type(x)
    if kind in heap.ATOMS:
        return x
    if kind is TracedArray and x.scalar:
        x.storage.is_key = True
        hash(x)
        return x if is_inexact(x.dtype) and is_differentiated(x.value) else agreed(type, x)(concrete(x.value))
    if kind is TaggedUnion:
        return key(chosen(x))
    if kind is tuple:
        return tuple(map(key, x))
    if local.reads:
        local.reads.pin(x)
    if inherits(x, "__hash__") and has_lost_identity(x):
        raise refuse_identity(x)
    if not inherits(x, "__hash__"):
        hashing.admit(x)
    return x


def exported(result: object, keeps_subclasses: bool = False) -> Any:
    """Prepare a function's result for the transform that called it."""
    result = exposed(result, keeps_subclasses=keeps_subclasses)
    leaves = tree.leaves(result)
    if local.now.has_stale_memory:
        values = [
            leaf.value if type(leaf) is TracedArray else leaf
            for leaf in leaves
            if not (is_subclass(leaf) and is_awake(leaf))
        ]
        stale.require_fresh(concrete(value) for value in values if is_concrete(value))
    if RunTimeArray in map(type, leaves):
        return tree.map(lambda leaf: leaf.specialised("returns") if type(leaf) is RunTimeArray else leaf, result)
    return result
