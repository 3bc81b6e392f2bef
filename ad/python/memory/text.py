"""Strings formatted from traced values, and calls such as ``print`` that are deferred until the compiled code runs."""

import functools
import operator
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from flatgrad.ad.core import concrete, heap, is_weak, refuse, state, tree, untraced, with_weak
from flatgrad.ad.core.libraries import is_library
from flatgrad.ad.core.types import Value, Values
from flatgrad.ad.numpy.boundary import to_value
from flatgrad.ad.numpy.conversions import NUMERALS
from flatgrad.ad.numpy.extents import RunTimeArray
from flatgrad.ad.numpy.handle import TracedArray
from flatgrad.ad.primitives.effects import host_effect
from flatgrad.ad.python.memory.abstract import AbstractType, ConstantType, rebuilt
from flatgrad.ad.python.memory.exposure import exposed
from flatgrad.ad.python.memory.instances import take_apart
from flatgrad.ad.python.memory.joining import structural_type
from flatgrad.ad.python.memory.mutation import is_traced_data, whole
from flatgrad.ad.python.memory.promotion import is_awake, is_unknown_array, read
from flatgrad.ad.python.memory.session import local
from flatgrad.ad.python.memory.slots import inherits
from flatgrad.ad.python.memory.standins import StandIn, rows_of
from flatgrad.ad.python.memory.unhooked import PURE, is_users, reaches_traced, unhooked
from flatgrad.ad.python.memory.views import is_plain, is_subclass
from flatgrad.ad.python.rewriting import HOOKS

_CONVERSIONS = {ord("r"): repr, ord("s"): str, ord("a"): ascii}
_METHODS: dict[object, str] = {repr: "__repr__", str: "__str__", format: "__format__"}


def _is_unknown(x: Any) -> bool:
    if is_subclass(x):
        return any(map(_is_unknown, take_apart(x)[0]))
    x = read(x) if is_plain(x) and is_awake(x) else x
    return is_unknown_array(x) or isinstance(x, StandIn | RunTimeArray)


def _is_whole(x: object) -> bool:
    return isinstance(x, StandIn) or not (type(x) is deque or tree.kind_of(type(x))) or heap.is_code(x)


def _is_shown(x: object) -> bool:
    """Whether an object's ``str`` or ``repr`` may include its contents."""
    return not isinstance(x, StandIn) and not callable(x)


def holds_unknown(x: object) -> bool:
    """Whether a tree holds anything without a concrete value."""
    return any(map(_is_unknown, heap.reach([x], _is_whole)))


def _aval(x: object) -> AbstractType:
    whole(x)
    if type(x) is deque:
        raise refuse("formats a deque in compiled code; convert it with list")
    is_container = tree.kind_of(type(x)) is not None
    is_data = is_container or is_plain(x) or isinstance(x, np.ndarray | TracedArray | StandIn | RunTimeArray)
    return (structural_type(x, _aval) if is_data else None) or ConstantType(x)


def _with_print_options(options: Any, function: Callable[..., object], /, *args: object, **kwargs: object) -> object:
    with np.printoptions(**options):
        return function(*args, **kwargs)


class DeferredCall(NamedTuple):
    """A deferred call. Its arguments are flattened now, and rebuilt from concrete values when it runs."""

    function: Callable[..., object]
    aval: AbstractType

    @classmethod
    def of(cls, function: Callable[..., object], *args: object, **kwargs: object) -> tuple["DeferredCall", Values]:
        aval = _aval((args, kwargs))
        if local.reads and local.reads.has_changed(np.get_printoptions):
            local.reads.read_setting(np.get_printoptions)
            function = functools.partial(_with_print_options, np.get_printoptions(), function)
        return cls(function, aval), aval.taken((args, kwargs)).values

    def __call__(self, *values: object) -> Any:
        with untraced():
            args, kwargs = _plain(rebuilt(self.aval, [np.asarray(value) for value in values]))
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

    def __init__(self, later: DeferredCall, values: Sequence[Value]) -> None:
        self.later, self.parts = later, [TracedArray(value) for value in values]

    def complaint(self) -> str:
        return "needs the characters of a string that is made of traced values; it can only be printed or raised"

    def __repr__(self) -> str:
        return "<text made of traced values>"


def _put_together(later: DeferredCall, parts: Sequence[object]) -> Text | str:
    return Text(later, [to_value(part) for part in parts]) if any(map(is_unknown_array, parts)) else later(*parts)


tree.register(Text, lambda text: (text.parts, text.later), _put_together)


def text(function: Callable[..., str], *args: object, **kwargs: object) -> Text | str:
    """Call a formatting function: now if the arguments are concrete, and otherwise deferred, as a ``Text``."""
    if heap.ATOMS.issuperset(map(type, args)) and not kwargs:
        return function(*args)
    if local.reads:
        local.reads.look([args, kwargs], opens=True)
    if holds_unknown((args, kwargs)):
        return Text(*DeferredCall.of(function, *args, **kwargs))
    if local.reads and any(isinstance(x, np.ndarray) for x in heap.reach([args, kwargs], heap.is_code)):
        local.reads.read_setting(np.get_printoptions)
    if any(map(_is_unknown, heap.reach([args, kwargs], lambda x: heap.is_code(x) or not _is_shown(x)))):
        raise refuse("formats an object that holds traced values; format its attributes one by one")
    if any(is_subclass(x) and reaches_traced([x]) for x in tree.leaves(args)):
        later, values = DeferredCall.of(function, *args, **kwargs)
        found = later(*map(concrete, values))
        state.shown.update(dict.fromkeys(NUMERALS.findall(found), np.concatenate([x.ravel() for x in values])))
        return found
    if args and not kwargs and not is_subclass(args[0]) and (method := _own_way(function, args[0])):
        return method(*(args[1:] or [""])) if function is format else method()
    if function is operator.mod and is_traced_data(given := exposed(args[1])):  # ``%`` would call ``float`` on handles
        found = function(args[0], tree.map(_numbers, given))
        values = [x.value.ravel() for x in tree.leaves(given) if type(x) is TracedArray]
        state.shown.update(dict.fromkeys(NUMERALS.findall(found), np.concatenate(values)))
        return found
    return unhooked(function, exposed(args), exposed(kwargs), PURE)


def _own_way(function: Callable[..., str], x: object) -> Callable[..., str] | None:
    """The user's ``__str__``, ``__repr__`` or ``__format__`` that ``function`` would call, bound and with hooks."""
    name = "__repr__" if function is str and inherits(x, "__str__") else _METHODS.get(function)
    if name is None or not is_users(getattr(type(x), name)):
        return None
    hooks = HOOKS[not all(trace.concrete for trace in state.traces)]
    return functools.partial(hooks.call(hooks.attribute(type(x), name)), x)


def _numbers(x: Any) -> object:
    return with_weak(concrete(x.value), is_weak(x.value)) if type(x) is TracedArray else x


def _formatted(value: object, conversion: int, spec: str) -> str:
    return format(_CONVERSIONS[conversion](value) if conversion > 0 else value, spec)


def field(value: object, conversion: int, spec: str | Text) -> Text | str:
    """One replacement field of an f-string."""
    if type(value) not in heap.ATOMS and not is_library(type(value).__module__):
        return text(format, text(_CONVERSIONS[conversion], value) if conversion > 0 else value, spec)
    return text(_formatted, value, conversion, spec)


def formatted(*parts: str | Text) -> Text | str:
    """An f-string, from its parts."""
    return text("".join, parts) if Text in map(type, parts) else "".join(parts)  # type: ignore[arg-type]


def when_run(function: Callable[..., object], *args: object, **kwargs: object) -> None:
    """Defer a call, so that it is made each time the compiled code reaches this point."""
    later, values = DeferredCall.of(function, *args, **kwargs)

    def call(*arrays: np.ndarray) -> list[Value]:
        later(*arrays)
        return []

    host_effect(*values, function=call, types=())
