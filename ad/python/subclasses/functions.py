"""NumPy functions with a subclass among their arguments.

Most use only the numbers, and wrap the result in the class. To tell whether a call does, it is first probed with
*spies*: sample arrays that detect any use of the class's overrides. If one is used, NumPy's own Python runs with hooks.
"""

import contextlib
import functools
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from flatgrad.ad.core import refuse
from flatgrad.ad.numpy.extents import RunTimeArray
from flatgrad.ad.numpy.handle import TracedArray
from flatgrad.ad.python.effects import World, effects_of
from flatgrad.ad.python.memory.instances import attributes_of
from flatgrad.ad.python.memory.promotion import is_awake
from flatgrad.ad.python.memory.unhooked import unhooked
from flatgrad.ad.python.memory.views import is_subclass
from flatgrad.ad.python.methods import is_staged, resolved
from flatgrad.ad.python.rewriting import HOOKS, rewritten
from flatgrad.ad.python.subclasses.instances import (
    Function,
    has_traced,
    on_views,
    overriding,
    parts_of,
    protocol,
    viewed_as,
    wrapped,
    wrapping,
)
from flatgrad.ad.python.subclasses.ufuncs import ufunc_call

_HARMLESS = """__new__ __init__ __array_finalize__ __array_wrap__ __array_priority__ __doc__ __module__ __hash__
__repr__ __str__ __reduce__ __reduce_ex__ __getstate__ __setstate__ __setattr__ __getattribute__ __delattr__ __dir__
__class__ __init_subclass__ __subclasshook__ __class_getitem__ __len__ shape dtype"""


class _OverrideUsed(BaseException):
    """NumPy has used something that the class overrides."""


class _Spy(np.ndarray):
    cls: type  # the class that it imitates
    origin: Any = None  # the argument from which it takes its attributes
    # The options passed to the class's own __array_wrap__, if that made this spy.
    wrap: tuple[object, ...] | None = None
    calls: list["_Spy"]  # the results of that method, shared by all the spies of one probe

    def __array_finalize__(self, source: object) -> None:
        self.origin, self.calls = getattr(source, "origin", None), getattr(source, "calls", [])

    def __getattr__(self, name: str) -> object:
        if (
            name[:2] != "__"
            and self.origin is not None
            and (hasattr(self.cls, name) or name in attributes_of(self.origin))
        ):
            raise _OverrideUsed
        raise AttributeError(name)

    __class__ = property(lambda self: self.cls)

    def own_wrap(self, array: Any, *options: Any) -> "_Spy":
        if (options and options[0] is not None) or self.origin is None or isinstance(array, _Spy):
            raise _OverrideUsed
        made = np.asarray(array).view(type(self))
        made.origin, made.wrap = self.origin, options
        self.calls.append(made)
        return made


def _use_override(spy: _Spy, /, *_: object, **__: object) -> NoReturn:
    spy.calls.append(np.zeros(()).view(_Spy))  # NumPy's C may swallow the error
    raise _OverrideUsed


@functools.lru_cache(256)
def _spy_class(cls: Any) -> Any:
    names = {name for base in cls.__mro__ if base not in np.ndarray.__mro__ for name in vars(base)}
    own = names.intersection(dir(np.ndarray)).difference(_HARMLESS.split())
    members: dict[str, Any] = {name: _use_override if name[:2] == "__" else property(_use_override) for name in own}
    members |= {"__array_wrap__": _Spy.own_wrap} if "__array_wrap__" in names else {}
    priority = property(lambda spy: 0.0 if spy.origin is None else spy.origin.__array_priority__)
    return type(cls.__name__, (_Spy,), {**members, "cls": cls, "__array_priority__": priority})


def _sample(x: Any, calls: list[_Spy]) -> Any:
    """Replace arrays by plain samples of the same shape and dtype, and subclasses by spies. A matrix is the
    identity."""
    if type(x) in (list, tuple):
        return type(x)(_sample(part, calls) for part in x)
    if not isinstance(x, np.ndarray | TracedArray | RunTimeArray) or x.dtype.kind not in "biufc":
        return x
    if type(x) is np.ndarray and x.dtype.kind in "biu" and not is_awake(x):
        return x.copy()
    numbers = np.zeros(x.shape, x.dtype)
    if x.dtype.kind in "fc":
        numbers += np.eye(*x.shape[-2:]) if x.ndim > 1 else 1
    if not is_subclass(x):
        return numbers[()] if getattr(x, "scalar", False) else numbers
    cls: Any = type(x)
    spy: Any = numbers.view(_spy_class(cls))
    spy.origin, spy.calls = x, calls
    return spy


class _SpiedCall(NamedTuple):
    result: Any
    arguments: list[Any]

    @classmethod
    def of(cls, function: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> "_SpiedCall | None":
        """Run the function on spies. None if it uses the class's overrides, or fails."""
        calls: list[_Spy] = []
        samples, options = _sample(list(args), calls), {name: _sample(x, calls) for name, x in kwargs.items()}
        with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
            try:
                result = function(*samples, **options)
            except (_OverrideUsed, Exception):
                return None
        results = parts_of([list(result) if isinstance(result, tuple) else result])
        is_wrapped_last = all(any(made is x for x in results) for made in calls)
        return cls(result, parts_of([*samples, *options.values()])) if is_wrapped_last else None

    def in_class(self, found: Any, sample: Any) -> Any:
        """Wrap a result computed on base views in the same way as the probe's result ``sample`` was wrapped."""
        if isinstance(sample, list | tuple):
            return getattr(type(found), "_make", type(found))(map(self.in_class, found, sample))
        if not isinstance(sample, _Spy):
            return found
        if sample.wrap is not None:
            return wrapped(found, sample.origin, *sample.wrap)
        is_argument = any(sample is x for x in self.arguments)
        return sample.origin if is_argument else viewed_as(found, sample.cls, sample.origin)


def _is_callback(x: object) -> bool:
    return callable(x) and not isinstance(x, type | np.ufunc)


def on_numbers(function: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Call a library's function on base views. NotImplemented if it may use more of a subclass than its numbers."""
    effects = effects_of(function, args, kwargs)
    if (
        effects is None
        or effects.world is not World.NONE
        or any(map(_is_callback, parts_of([*args, *kwargs.values()])))
    ):
        return NotImplemented
    probe = _SpiedCall.of(getattr(function, "_implementation", function), args, kwargs)
    return probe.in_class(on_views(function, args, kwargs), probe.result) if probe else NotImplemented


def as_floats(items: Any) -> Any:
    """Call ``float`` with hooks on 0-d instances, as NumPy does for the items of a list or an element to store."""
    if type(items) in (list, tuple):
        return list(map(as_floats, items))
    return resolved(float)(items) if is_subclass(items) and not items.ndim and items.dtype.kind == "f" else items


def by_default(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """NumPy's implementation of a function, as it runs when no ``__array_function__`` overrides it."""
    source, operands = getattr(function, "_implementation", function), parts_of([*args, *kwargs.values()])
    if not any(map(is_subclass, operands)):
        return resolved(function)(*args, **kwargs)
    has_code = hasattr(source, "__code__")
    effects = effects_of(function, args, kwargs)
    is_opened = has_code and source is function
    is_contained = effects is None or effects.world is World.NONE
    if not is_opened and (result := on_numbers(function, args, kwargs)) is not NotImplemented:
        return result
    if has_code and is_contained and (hooked := rewritten(source, is_staged())):
        return hooked(*args, **kwargs)
    is_list = function in (np.array, np.asarray, np.asanyarray) and type(args[0]) in (list, tuple)
    if function is np.float64 and not is_subclass(number := as_floats(args[0])):
        return resolved(function)(number)
    if is_list and not any(map(is_subclass, parts_of(floats := as_floats(args[0])))):
        return resolved(function)(floats, *args[1:], **kwargs)
    if not has_traced(operands) or not is_contained:
        return unhooked(function, args, kwargs, effects)
    on_views(function, args, kwargs)  # lets NumPy raise its own error first
    name = type(next(filter(is_subclass, operands))).__name__
    raise refuse(f"passes a traced value and a {name} to {source.__name__}; take the {name}'s .view(np.ndarray)")


class _Converter(tuple[Any, ...]):
    """Replaces NumPy's ``_array_converter``, which unwraps subclass arguments and wraps the result in their class."""

    _keeps_subclasses = True

    def as_arrays(self, subok: bool = True, pyscalars: str = "convert_if_no_array") -> tuple[Any, ...]:
        convert = resolved(np.asanyarray if subok else np.asarray)
        return tuple(x if type(x) in (int, float, complex) and pyscalars != "convert" else convert(x) for x in self)

    def result_type(self, extra_dtype: Any = None, ensure_inexact: bool = False) -> np.dtype:
        more = [*([] if extra_dtype is None else [extra_dtype]), *[1.0] * ensure_inexact]
        return np.result_type(*(getattr(x, "dtype", x) for x in self.as_arrays()), *more)

    def wrap(self, arr: Any, /, to_scalar: bool | None = None) -> Any:
        like = wrapping(self)
        return arr if like is None or type(arr) is type(like) else wrapped(arr, like, None, bool(to_scalar))


def _by_method(x: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    """Replaces ``_wrapfunc``, through which ``np.clip`` and others call a method, where NumPy has it in C."""
    hooks, converter = HOOKS[is_staged()], _Converter([x])
    if is_subclass(x):
        with contextlib.suppress(TypeError):  # its method has other parameters than ndarray's
            return hooks.call(hooks.attribute(x, name))(*args, **kwargs)
    return converter.wrap(hooks.call(hooks.attribute(*converter.as_arrays(False, "convert"), name))(*args, **kwargs))


def function_call(function: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if isinstance(ufunc := getattr(function, "__self__", function), np.ufunc):
        return ufunc_call(ufunc, "__call__" if ufunc is function else function.__name__, args, kwargs)
    if getattr(function, "__name__", None) == "__call__":
        return resolved(ufunc)(*args, **kwargs)
    if getattr(function, "__name__", None) == "_array_converter":
        return _Converter(args)
    if getattr(function, "__name__", None) == "_wrapfunc" and not hasattr(function, "__code__"):
        return _by_method(*args, **kwargs)
    operands = parts_of([*args, *kwargs.values()])
    if not hasattr(function, "_implementation") or not (asked := overriding(operands, "__array_function__")):
        return by_default(function, args, kwargs)
    arrays = [x for x in operands if isinstance(x, np.ndarray) or not getattr(x, "scalar", True)]
    types = tuple(dict.fromkeys(type(x) if is_subclass(x) else np.ndarray for x in arrays))
    for x in asked:
        if (result := protocol(x, "__array_function__")(function, types, tuple(args), kwargs)) is not NotImplemented:
            return result
    if np.ndarray in types:
        return by_default(function, args, kwargs)
    raise TypeError(
        f"no implementation found for 'numpy.{function.__name__}' on types that implement __array_function__"
    )
