"""Text that is made of traced values, and calls such as ``print`` that wait until the compiled code gets there."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from flatgrad.ad.core import refuse, tree, untraced
from flatgrad.ad.core.types import Value, Values
from flatgrad.ad.numpy.boundary import to_value
from flatgrad.ad.numpy.extents import RunTimeArray
from flatgrad.ad.numpy.handle import TracedArray
from flatgrad.ad.primitives.effects import host_effect
from flatgrad.ad.python.memory.forms import Form, Same, rebuilt
from flatgrad.ad.python.memory.joining import opened
from flatgrad.ad.python.memory.promotion import is_awake, is_unknown_array, read
from flatgrad.ad.python.memory.standins import StandIn, rows_of
from flatgrad.ad.python.memory.views import is_plain


def holds_unknown(x: object) -> bool:
    """Whether there is anything in a tree that Python cannot show yet."""
    if is_plain(x) and is_awake(x):
        x = read(x)
    if kind := tree.kind_of(type(x)) if not isinstance(x, StandIn) else None:
        return any(map(holds_unknown, kind.flatten(x)[0]))
    if type(x) is deque:
        return any(map(holds_unknown, x))
    return is_unknown_array(x) or isinstance(x, StandIn | RunTimeArray)


def _form(x: object) -> Form:
    if type(x) is deque:
        raise refuse("makes text of a deque while it is compiled; convert it with list")
    is_container = tree.kind_of(type(x)) is not None
    is_data = is_container or is_plain(x) or isinstance(x, np.ndarray | TracedArray | StandIn | RunTimeArray)
    return (opened(x, _form) if is_data else None) or Same(x)


class Later(NamedTuple):
    """A call, with its arguments taken apart as they are now."""

    function: Callable[..., object]
    form: Form

    @classmethod
    def of(cls, function: Callable[..., object], *args: object, **kwargs: object) -> tuple["Later", Values]:
        form = _form((args, kwargs))
        return cls(function, form), form.taken((args, kwargs)).values

    def __call__(self, *values: object) -> Any:
        with untraced():
            args, kwargs = _plain(rebuilt(self.form, [np.asarray(value) for value in values]))
            return self.function(*args, **kwargs)


def _plain(x: object) -> Any:
    from_rows = rows_of(x)
    if from_rows:
        buffers = from_rows.in_order(int(from_rows.count))
        return [rebuilt(from_rows.item, [b[k] for b in buffers]) for k in range(from_rows.count)]
    kind = tree.kind_of(type(x)) if type(x) in (tuple, list, dict) else None
    parts, meta = kind.flatten(x) if kind else ((), None)
    return kind.unflatten(meta, list(map(_plain, parts))) if kind else x


class Text(StandIn):
    """A string whose characters are not known yet. It can be printed, logged, raised and joined to others."""

    def __init__(self, later: Later, values: Sequence[Value]) -> None:
        self.later, self.parts = later, [TracedArray(value) for value in values]

    def complaint(self) -> str:
        return "needs the characters of a string that is made of traced values; it can only be printed or raised"

    def __repr__(self) -> str:
        return "<text made of traced values>"


def _put_together(later: Later, parts: Sequence[object]) -> Text | str:
    return Text(later, [to_value(part) for part in parts]) if any(map(is_unknown_array, parts)) else later(*parts)


tree.register(Text, lambda text: (text.parts, text.later), _put_together)


def text(function: Callable[..., str], *args: object, **kwargs: object) -> Text | str:
    """The string that a function gives, now if it can be had."""
    if holds_unknown((args, kwargs)):
        return Text(*Later.of(function, *args, **kwargs))
    args, kwargs = tree.map(lambda x: read(x) if is_plain(x) else x, (args, kwargs))
    return function(*args, **kwargs)


def _f_string(*parts: str | tuple[object, int, str]) -> str:
    conversions: dict[int, Callable[[object], object]] = {
        ord("r"): repr,
        ord("s"): str,
        ord("a"): ascii,
        -1: lambda x: x,
    }
    return "".join(part if isinstance(part, str) else format(conversions[part[1]](part[0]), part[2]) for part in parts)


def formatted(*parts: str | tuple[object, int, str]) -> Text | str:
    """An f-string, from its literal parts and a value, a conversion and a format for each of the others."""
    return text(_f_string, *parts)


def when_run(function: Callable[..., object], *args: object, **kwargs: object) -> None:
    """Make a call each time that the compiled code gets here."""
    later, values = Later.of(function, *args, **kwargs)

    def call(*arrays: np.ndarray) -> list[Value]:
        later(*arrays)
        return []

    host_effect(*values, function=call, types=())
