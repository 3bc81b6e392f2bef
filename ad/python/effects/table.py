"""Looks up a function's row. Names are resolved once their module is loaded, so the table never imports anything."""

import collections
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from types import BuiltinFunctionType, FunctionType, MethodType, MethodWrapperType, ModuleType
from typing import Any

import numpy as np

from flatgrad.ad.python.effects import numerical, packages, standard
from flatgrad.ad.python.effects.rules import KEEPS, PURE, Effects, Row, Rule

_LIBRARIES = (sys.stdlib_module_names - {"unittest"}) | {"numpy", "scipy", "pandas", "matplotlib"}
_PENDING = standard.ROWS | numerical.ROWS
_LOADING = threading.RLock()
# Keyed by id, since not every callable is hashable. _ROWS keeps the functions alive, so no id is reused.
_ROWS: dict[int, tuple[object, Row | None]] = {}
_RULES: dict[int, Rule] = {}
_PURE, _KEEPS = Rule(None, PURE), Rule(None, KEEPS)
_UFUNCS: dict[tuple[int, int], Rule] = {}
# Each named tuple class has its own function objects, so they are recognised by their shared code.
_Named = collections.namedtuple("_Named", "")
_OF_NAMED_TUPLES = {id(_Named._replace.__code__): _KEEPS, id(_Named._asdict.__code__): _KEEPS}
_OF_NAMED_TUPLES[id(_Named._make.__code__)] = _PURE


def _is_library_function(function: object) -> bool:
    """False for a user's monkeypatch of a library's function."""
    if type(function) is FunctionType:
        home = function.__globals__.get("__name__", "builtins")
    elif isinstance(function, type):
        home = function.__module__
    else:
        return callable(function) and (not _is_instance(function) or _is_library_function(type(function)))
    return str(home).partition(".")[0] in _LIBRARIES


def _is_instance(function: object) -> bool:
    return not isinstance(function, type) and type(type(function).__call__) is FunctionType


def _public(namespace: Mapping[str, Any]) -> list[str]:
    return [name for name in namespace.get("__all__", list(namespace)) if not name.startswith("_")]


def _classes(module: ModuleType, names: str) -> set[type]:
    """The named classes, and their bases from the same library. Other bases, and ndarray, have rows of their own."""
    namespace, home = vars(module), module.__name__.lstrip("_").partition(".")[0]
    named = [x for x in map(namespace.get, list(namespace) if names == "*" else names.split()) if isinstance(x, type)]
    bases = {base for cls in named for base in cls.__mro__} - {object, np.ndarray}
    return {x for x in bases if x.__module__.lstrip("_").startswith(home)}.union([] if names == "*" else named)


def _named(module: ModuleType, names: str) -> Iterator[object]:
    """The functions that a row's string of names refers to."""
    namespace = vars(module)
    if names == "*":
        found = list(map(namespace.get, _public(namespace)))
        if "__all__" not in namespace:  # leave out what it imports
            found = [x for x in found if getattr(x, "__module__", None) == module.__name__]
        # A callable instance uses its class's row for __call__, except in numpy.ma, whose functions are instances.
        yield from (x for x in found if callable(x) and (module.__name__ == "numpy.ma" or not _is_instance(x)))
        return
    owners, _, names = names.rpartition(":")
    if not owners:
        yield from map(namespace.get, names.split())
        return
    for cls in _classes(module, owners):
        members = vars(cls)
        for name in _public(members) if names.strip() == "*" else members.keys() & names.split():
            member = members[name]
            member = member.fget if isinstance(member, property) and names.strip() != "*" else member
            yield member.__func__ if isinstance(member, classmethod | staticmethod) else member


def _load() -> None:
    """Resolve the rows of the modules that have been imported by now."""
    with _LOADING:
        modules = {name: module for name in _PENDING if (module := sys.modules.get(name))}
        ready = [name for name, module in modules.items() if not getattr(module.__spec__, "_initializing", False)]
        general: dict[int, tuple[object, Row | None]] = {}
        special: dict[int, tuple[object, Row | None]] = {}
        for name in ready:
            for row, names in _PENDING[name]:
                found = {id(x): (x, row) for x in _named(modules[name], names) if _is_library_function(x)}
                (general if names.endswith("*") else special).update(found)
        _ROWS.update({key: entry for key, entry in general.items() if key not in _ROWS} | special)
        for key in special:
            _RULES.pop(key, None)
        for name in ready:
            del _PENDING[name]


def _of_ufunc(ufunc: np.ufunc) -> Rule | None:
    if ufunc.ntypes == 1 and set(ufunc.types[0]) <= set("O->"):  # np.frompyfunc hides what it calls
        return None
    if (key := (ufunc.nin, ufunc.nout)) not in _UFUNCS:
        _UFUNCS[key] = Rule(None, numerical.ufunc_row(*key))
        _UFUNCS[key].free = ufunc.nin
    return _UFUNCS[key]


def _rule(function: Any) -> Rule | None:
    """The rule for this exact object, without unwrapping bound methods."""
    if rule := _RULES.get(id(function)):
        return rule
    if not sys.modules.keys().isdisjoint(tuple(_PENDING)):
        _load()
    row = _ROWS.get(id(function), (None, None))[1]
    if type(function) is np.ufunc:
        rule = _of_ufunc(function)
    elif row is numerical.MASKED and (plain := numerical.unmasked(function)):
        rule = _rule(plain)
    elif row is not None:
        rule = Rule(function, row)
    if rule and row is not None:
        _RULES[id(function)] = rule
    return rule


def _unbound(method: Any, owner: Any) -> object:
    """The descriptor from which this bound C method came. A subclass may override the name, so it is compared."""
    name = method.__name__
    for cls in type(owner).__mro__:
        member = vars(cls).get(name)
        is_own = getattr(member, "__objclass__", None) is cls and callable(member)
        if is_own and member.__get__(owner, type(owner)) == method:  # type: ignore[union-attr]
            return member
    if isinstance(owner, type):  # a class method
        return next((vars(cls)[name] for cls in owner.__mro__ if name in vars(cls)), None)
    return None


def _is_plain_exception(cls: type) -> bool:
    makers = (type(cls).__call__, cls.__new__, cls.__init__)  # type: ignore[misc]
    return issubclass(cls, BaseException) and FunctionType not in map(type, makers)


def _find(function: Any) -> tuple[Rule | None, tuple[object, ...]]:
    """The rule for a callable, and for a bound method the object to put before the arguments."""
    kind = type(function)
    if kind is MethodType:
        rule, owners = _find(function.__func__)
        return rule, (*owners, function.__self__)
    if kind is MethodWrapperType or issubclass(kind, BuiltinFunctionType):
        owner = function.__self__
        if kind is MethodWrapperType and function.__name__ == "__call__" and type(owner) is np.ufunc:
            return _rule(owner), ()
        if owner is not None and type(owner) is not ModuleType and function.__name__ != "__new__":
            if type(owner) is np.ufunc and _rule(owner) is None:
                return None, ()
            if (member := _unbound(function, owner)) is not None:
                return _rule(member), (owner,)
    if issubclass(kind, type) and _is_plain_exception(function):
        return _KEEPS, ()
    if (rule := _rule(function)) or id(function) in _ROWS or not callable(function):
        return rule, ()
    if kind is FunctionType:
        return _OF_NAMED_TUPLES.get(id(function.__code__)), ()
    return _rule(kind.__call__), (function,)


def _by_package(function: object, args: Sequence[object], kwargs: Mapping[str, object]) -> Effects | None:
    """The effects of a bound method, by the row of its object's package."""
    owner = getattr(function, "__self__", None)
    cls: type = type(owner)
    rule = packages.method_rule(cls, str(getattr(function, "__name__", "")))
    return rule.apply((owner, *args), kwargs) if rule else None


def effects_of(function: object, args: Sequence[object], kwargs: Mapping[str, object]) -> Effects | None:
    """What ``function(*args, **kwargs)`` may change, or None if that is not known."""
    if rule := _RULES.get(id(function)):
        return rule.apply(args, kwargs)
    rule, owners = _find(function)
    effects = rule.apply((*owners, *args), kwargs) if rule else None
    return effects or _by_package(function, args, kwargs)


def with_out_by_name(
    function: object, args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Rewrite a call's arguments so that a positional ``out``, and all after it, are passed by keyword."""
    args = tuple(args)
    rule, owners = (found, ()) if (found := _RULES.get(id(function))) else _find(function)
    if rule is None or "out" not in rule.names:
        return args, kwargs
    names = rule.names[len(owners) :]
    first = names.index("out")
    if not first < len(args) <= len(names) or not kwargs.keys().isdisjoint(names[first : len(args)]):
        return args, kwargs  # nothing to move, or a call that NumPy will refuse
    if (count := names.count("out")) > 1:  # a ufunc with several results
        return args[:first], {**kwargs, "out": (*args[first:], *[None] * count)[:count]}
    return args[:first], kwargs | dict(zip(names[first:], args[first:], strict=False))
