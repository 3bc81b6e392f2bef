"""Functions without source. Each runs as a copy whose globals and cells are proxies that give its callees hooks."""

import builtins
import dataclasses
import dis
import functools
import inspect
import itertools
import re
import sys
from collections.abc import Callable, Container, Iterator
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from flatgrad.ad.core import heap, refuse, state
from flatgrad.ad.core.libraries import is_library
from flatgrad.ad.core.signatures import signature_of
from flatgrad.ad.python.attributes import store_attribute
from flatgrad.ad.python.entry import HookedFunction
from flatgrad.ad.python.memory.exposure import exposed
from flatgrad.ad.python.memory.session import local
from flatgrad.ad.python.memory.unhooked import is_traced, is_users, name_of, require_current
from flatgrad.ad.python.methods import resolved

Function = Callable[..., Any]
_QUESTIONS = (isinstance, hasattr, getattr, callable, np.isscalar, np.iterable)
_ASKING = {"isinstance", "hasattr", "isscalar", "type", "__class__"}
_FORWARDING = re.compile(
    "RESUME|PUSH_NULL|PRECALL|KW_NAMES|RETURN_VALUE|LOAD_(FAST.*|GLOBAL|CONST)|BUILD_(LIST|TUPLE|MAP|CONST_KEY_MAP)"
    "|DICT_MERGE|DICT_UPDATE|MAP_ADD|LIST_APPEND|LIST_TO_TUPLE|CALL_INTRINSIC_1"
)
_REBINDING = {"STORE_GLOBAL", "DELETE_GLOBAL", "IMPORT_NAME"}


class _Callee(HookedFunction[..., Any]):
    """A hooked callee of unhooked code. After the call, it checks that its caller can see nothing stale."""

    __slots__ = ()

    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        result = super().__call__(*args, **kwargs)
        if state.traces and local.now.has_stand_ins and not _is_library_function(self.__wrapped__):
            caller = sys._getframe(1)
            require_current(
                [result := exposed(result), *caller.f_locals.values(), *_named(caller)], caller.f_code.co_name
            )
        return result

    def __eq__(self, other: object) -> bool:
        return bool(self.__wrapped__ == getattr(other, "__wrapped__", other))

    def __hash__(self) -> int:
        return hash(self.__wrapped__)


def _is_library_function(function: object) -> bool:
    return is_library(getattr(function, "__module__", None))


def _named(frame: Any) -> list[object]:
    scope = getattr(frame.f_globals, "real", frame.f_globals)
    return [x for name in frame.f_code.co_names if not callable(x := scope.get(name))]


class _AskingType(type):
    """The metaclass of the proxy for ``type``, which must work both as a function and as a class."""

    def __call__(cls, *args: object, **kwargs: object) -> object:
        return (resolved(type) if state.traces else type)(*args, **kwargs)

    def __instancecheck__(cls, thing: object) -> bool:
        return isinstance(thing, type)


class _Module:
    def __init__(self, module: ModuleType) -> None:
        object.__setattr__(self, "_module", module)

    def __getattr__(self, name: str) -> object:
        return _handed_out(getattr(self._module, name))

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._module, name, value)


_TYPE = _AskingType("type", (), {})


def _handed_out(x: Any, is_only_called: bool = False) -> object:
    """The proxy for a global or a cell's contents. A user's object or class gets one only if it is just called."""
    if is_only_called and callable(x) and is_users(x.__init__ if isinstance(x, type) else type(x).__call__):  # type: ignore[misc]
        return _Callee(x)
    if type(x) is ModuleType:
        return _Module(x) if x.__name__ in ("numpy", "math", "cmath") or not is_library(x.__name__) else x
    is_function = is_users(getattr(x, "__func__", x) if type(x) is MethodType else x) or type(x) is functools.partial
    is_maths = type(x) is type(len) and x.__module__ in ("math", "cmath")
    return _TYPE if x is type else _Callee(x) if is_function or is_maths or any(x is own for own in _QUESTIONS) else x


class _Globals(dict[str, object]):
    def __init__(self, real: dict[str, object], callees: Container[str]) -> None:
        super().__init__(__name__=real.get("__name__"), __builtins__=real.get("__builtins__", builtins))
        self.real, self.callees = real, callees

    def __missing__(self, name: str) -> object:
        own = self["__builtins__"]
        x = self.real[name] if name in self.real else (own if type(own) is dict else vars(own))[name]
        return _handed_out(x, name in self.callees)


def _steps(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for inner in code.co_consts:
        yield from _steps(inner) if isinstance(inner, CodeType) else ()


@functools.lru_cache(256)
def _can_be_copied(code: CodeType) -> bool:
    """False if the code assigns to globals or cells, which a copy would not share."""
    rebinds = any(
        step.opname in _REBINDING or (step.opname == "STORE_DEREF" and step.argval in code.co_freevars)
        for step in _steps(code)
    )
    return not rebinds and "globals" not in heap.names(code)


@functools.lru_cache(256)
def _only_called(code: CodeType) -> set[str]:
    """The globals that are loaded only to be called, as the lowest bit of LOAD_GLOBAL's argument shows."""
    steps = (step for step in _steps(code) if step.opname != "EXTENDED_ARG")
    uses = [
        (step.argval, (step.arg or 0) & 1 and after.opname not in ("LOAD_ATTR", "LOAD_METHOD"))
        for step, after in itertools.pairwise(steps)
        if step.opname == "LOAD_GLOBAL"
    ]
    return {name for name, _ in uses} - {name for name, is_call in uses if not is_call}


def _cell(cell: CellType) -> CellType:
    try:
        return cell if (own := _handed_out(cell.cell_contents)) is cell.cell_contents else CellType(own)
    except ValueError:
        return cell


def copy_of(function: FunctionType) -> FunctionType:
    if not _can_be_copied(function.__code__) or type(function.__globals__) is _Globals:
        return function
    cells = tuple(map(_cell, function.__closure__ or ()))
    scope = _Globals(function.__globals__, _only_called(function.__code__))
    made = FunctionType(function.__code__, scope, None, function.__defaults__, cells)
    made.__kwdefaults__ = function.__kwdefaults__
    return made


def require_no_type_queries(function: FunctionType, args: object) -> None:
    """Refuse traced arguments if unhooked code may query their types.

    The copy's own queries go through proxies, but the methods that it calls would get wrong answers.
    """
    reached = list(heap.reach([function, args], lambda x: x is not function and type(x) is FunctionType))
    if not any(map(is_traced, reached)):
        return
    names = heap.names(function.__code__)
    asking = [function] if names & (_ASKING if not _can_be_copied(function.__code__) else set()) else []
    methods = [(name, x) for cls in reached if isinstance(cls, type) for name, x in vars(cls).items() if is_users(x)]
    while called := [x for name, x in methods if name in names]:
        methods = [(name, x) for name, x in methods if name not in names]
        names = names.union(*(heap.names(x.__code__) for x in called))
        asking += [x for x in called if heap.names(x.__code__) & _ASKING]
    if asking:
        raise refuse(f"passes a traced value to {name_of(asking[0])}, which asks about types and runs without hooks")


def forwarding(function: FunctionType) -> Function | None:
    """For a function that only forwards its arguments to another, a copy that calls the other with hooks. Else None.

    Libraries generate such functions to get a particular signature.
    """
    code = function.__code__
    steps = [step.opname for step in dis.get_instructions(code) if not _FORWARDING.fullmatch(step.opname)]
    steps = [step for step in steps if step != "LIST_EXTEND" or not code.co_flags & inspect.CO_VARARGS]
    if len(steps) != 1 or steps[0] not in ("CALL", "CALL_KW", "CALL_FUNCTION_EX") or len(code.co_names) != 1:
        return None
    (name,), reads = code.co_names, local.reads
    if name not in function.__globals__:
        return None
    target = reads.read_global(function.__globals__, name) if reads else function.__globals__[name]
    copy = FunctionType(code, {name: resolved(target)}, None, reads.enter(function) if reads else function.__defaults__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def dataclass_initialiser(init: FunctionType) -> Function | None:
    """The hooked equivalent of a dataclass's generated ``__init__``. None for any other function."""
    if init.__name__ != "__init__" or not init.__code__.co_filename.startswith("<string"):
        return None

    def initialise(thing: Any, /, *args: object, **kwargs: object) -> object:
        cls: Any = next((base for base in type(thing).__mro__ if vars(base).get("__init__") is init), None)
        if cls is None or "__dataclass_fields__" not in vars(cls):
            return NotImplemented
        bound = _signature(init).bind(thing, *args, **kwargs)
        bound.apply_defaults()
        given, stored, passed = bound.arguments, dataclasses.fields(cls), []
        for field in cls.__dataclass_fields__.values():
            value = given.get(field.name, dataclasses.MISSING)
            is_made = field.default_factory is not dataclasses.MISSING
            if is_made and value is (_signature(init).parameters[field.name].default if field.init else value):
                value = resolved(field.default_factory)()
            elif not field.init and "__slots__" in vars(cls):
                value = field.default
            if field not in stored:
                passed += [value] if field.name in given else []
            elif value is not dataclasses.MISSING:
                store_attribute(thing, field.name, value, plainly=cls.__dataclass_params__.frozen)
        if "__post_init__" in init.__code__.co_names:
            resolved(thing.__post_init__)(*passed)
        return None

    return initialise


_signature = functools.lru_cache(256)(signature_of)
