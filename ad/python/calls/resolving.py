"""The hook for calls: from what the user's code is about to call, to what it calls instead."""

import collections
import dataclasses
import enum
import functools
import itertools
import operator
import sys
from collections.abc import Callable
from types import BuiltinFunctionType, FunctionType, MethodType, MethodWrapperType, ModuleType
from typing import Any, ParamSpec, TypeVar

import numpy as np

from flatgrad.ad.core import services, state
from flatgrad.ad.core.dispatch import is_sparse
from flatgrad.ad.core.errors import TraceError
from flatgrad.ad.numpy.handle import TracedArray
from flatgrad.ad.python import access
from flatgrad.ad.python.calls import arrays, builtin, containers, devices, output, sums, vectorizing  # noqa: F401
from flatgrad.ad.python.calls.table import REPLACEMENTS
from flatgrad.ad.python.control import draws, series
from flatgrad.ad.python.control.branches import split
from flatgrad.ad.python.entry import AsIs, Written, as_callback
from flatgrad.ad.python.memory import assembling, lists
from flatgrad.ad.python.memory.exposure import current, exposed, require_nothing_hidden
from flatgrad.ad.python.memory.mutation import is_traced_data, require_carried, require_own_iterators
from flatgrad.ad.python.memory.regions import forbid, is_outside
from flatgrad.ad.python.memory.session import born, local
from flatgrad.ad.python.memory.standins import Choice
from flatgrad.ad.python.memory.views import is_plain
from flatgrad.ad.python.methods import is_users, resolved
from flatgrad.ad.python.rewriting import is_library, missing_source, rewritten
from flatgrad.ad.scipy.sparse.array import SparseArray

P = ParamSpec("P")
T = TypeVar("T")
Function = Callable[..., Any]
# These look at the frame that calls them.
_IN_THE_CALLER = set(map(id, (super, locals, globals, vars, dir, eval, exec, breakpoint, sys._getframe)))
_IMPURE_IN_THE_CALLER = (eval, exec, breakpoint)
# What a region may call besides NumPy, SciPy and flatgrad: these change nothing that was there before.
_PURE_MODULES = {"math", "cmath", "operator", "_operator", "itertools", "fractions", "decimal", "numbers", "statistics"}
_PURE_MODULES |= {"typing", "types", "enum", "re", "string", "textwrap", "bisect", "_bisect", "functools", "_functools"}
_PURE_MODULES |= {"collections", "dataclasses", "posixpath", "ntpath", "inspect"}
_PURE = {"id", "hash", "issubclass", "ord", "chr", "bin", "hex", "oct", "getLogger", "isEnabledFor", "nullcontext"}
_PURE |= {"suppress", "catch_warnings", "simplefilter", "filterwarnings"}
_IMPURE = {"insort", "insort_left", "insort_right", "delitem", "rvs", "save", "load", "fit", "set_state"}
_CONTAINERS: tuple[tuple[type, Function], ...] = (
    (list, containers.list_method),
    (collections.deque, containers.deque_method),
    (dict, containers.dict_method),
    (set, containers.set_method),
    (str, containers.string_method),
)
_UNCHANGING = (int, float, complex, tuple, frozenset, range, slice, bytes, np.generic, np.dtype, enum.Enum)


def _module_of(function: object) -> str:
    function = getattr(function, "__func__", function)
    if type(function) is FunctionType:
        return str(function.__globals__.get("__name__"))
    if type(function).__module__.startswith("flatgrad."):  # a transformed function goes by the name of the user's
        return type(function).__module__
    owner = getattr(function, "__self__", None)
    owner = getattr(function, "__objclass__", None) if owner is None else owner
    return getattr(function, "__module__", None) or getattr(owner, "__module__", None) or type(function).__module__


def _name_of(function: object) -> str:
    return getattr(function, "__qualname__", None) or type(function).__name__


def _splitting(function: Function) -> Function:
    """Call it once for each option of a Choice among the arguments."""

    def call(*args: object, **kwargs: object) -> object:
        for k, arg in enumerate(args if local.now.has_stand_ins else ()):
            if type(arg) is Choice:
                return split(arg, lambda option, k=k: call(*args[:k], option, *args[k + 1 :], **kwargs))  # type: ignore[misc]
        return function(*args, **kwargs)

    return call


def _keeping(function: Callable[P, T]) -> Callable[P, T]:
    """Something that makes an object out of its arguments without looking inside them."""

    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        require_own_iterators(args)
        return born(function(*args, **kwargs))

    return call


def _of_flatgrad(function: Function) -> Function:
    def call(*args: object, **kwargs: object) -> object:
        if not local.now.has_stand_ins:
            return function(*args, **kwargs)
        owner = getattr(function, "__self__", None)
        own = function if (seen := current(owner)) is owner else getattr(seen, function.__name__)
        return _splitting(lambda *given: own(*exposed(given), **exposed(kwargs)))(*args)

    return call


def _of_scipy(function: Function) -> Function:
    twin = services.scipy_twin(function)

    def call(*args: Any, **kwargs: Any) -> Any:
        owner = getattr(function, "__self__", None)
        if args and getattr(function, "__name__", None) == "setdiag":
            assembling.admit(owner, exposed(args[0]))
            if isinstance(owner, SparseArray):
                return owner.setdiag(*exposed(args), **kwargs)
        if (seen := current(owner)) is not owner:
            return resolved(getattr(seen, function.__name__))(*args, **kwargs)
        if any(
            key.startswith("overwrite") or key in ("out", "output")
            for key, value in kwargs.items()
            if value is not False
        ):
            forbid(f"lets {_name_of(function)} write to an array")
        given, options = exposed((args, kwargs), lists.as_array)
        given = [as_callback(x) for x in given]
        result = (twin or function)(*given, **{key: as_callback(x) for key, x in options.items()})
        is_made = owner is None or (is_sparse(result) and result is not owner)
        return arrays.is_new(result, [*args, *kwargs.values()]) if is_made else result

    return _splitting(call)


def _require_none_swallowed(earlier: object) -> None:
    """Code that catches a refusal and goes on computes something else than it would on plain numbers."""
    caught = state.refusal and state.refusal is not earlier and state.refusal[0].__traceback__
    if state.refusal and caught and not is_library(caught.tb_frame.f_globals.get("__name__")):
        raise state.refusal[0]


def _foreign(function: Function, why: str | None = None, is_pure: bool = False) -> Function:
    """Code that has no hooks and is not ours to know."""

    def call(*args: object, **kwargs: object) -> object:
        if not is_pure:
            forbid(f"calls {_name_of(function)}")
        require_own_iterators(args)
        if local.now.has_stand_ins:
            lists.expand_all()
            args, kwargs = tuple(map(current, args)), {key: current(value) for key, value in kwargs.items()}
            owner = getattr(function, "__self__", None)
            require_nothing_hidden(getattr(function, "__func__", function), (owner, args, kwargs), _name_of(function))
        try:
            earlier, result = state.refusal, function(*args, **kwargs)
            _require_none_swallowed(earlier)
            return result
        except TraceError as error:
            if why and why not in str(error):
                error.args = (f"{error} (Note that {why}, so it runs as it is.)",)
            raise

    return _splitting(call)


def _instance(cls: Any, staged: bool, /, *args: object, **kwargs: object) -> object:
    """What ``type.__call__`` does."""
    new = cls.__new__
    thing = (
        call(new, staged)(cls, *args, **kwargs) if is_users(new) and "<" not in new.__code__.co_filename[:1] else None
    )
    if thing is None:
        thing = born(new(cls) if new is object.__new__ else new(cls, *args, **kwargs))
    if isinstance(thing, cls) and type(thing).__init__ is not object.__init__:
        _initialiser(type(thing).__init__, staged)(thing, *args, **kwargs)
    return thing


def _initialiser(init: Any, staged: bool) -> Function:
    if not is_users(init):
        return init
    if init.__code__.co_filename != "<string>" or init.__name__ != "__init__" or rewritten(init, staged):
        return call(init, staged)

    def generated(thing: Any, *args: object, **kwargs: object) -> None:
        """A dataclass's stores its arguments, and calls ``__post_init__``. That call is made here, with hooks."""
        code = init.__code__
        fields = getattr(thing, "__dataclass_fields__", {})
        if "__post_init__" not in code.co_names or len(fields) != len(dataclasses.fields(thing)):
            (_foreign(init) if "__post_init__" in code.co_names else init)(thing, *args, **kwargs)
            return
        names = tuple("__sizeof__" if name == "__post_init__" else name for name in code.co_names)
        stores = FunctionType(code.replace(co_names=names), init.__globals__, None, init.__defaults__, init.__closure__)
        stores.__kwdefaults__ = init.__kwdefaults__
        stores(thing, *args, **kwargs)
        call(thing.__post_init__, staged)()

    return generated


def _of_class(cls: type, staged: bool) -> Function:
    maker = type(cls).__call__
    if is_users(maker):
        return MethodType(call(maker, staged), cls)
    if issubclass(cls, enum.Enum):
        return cls
    is_users_class = not is_library(cls.__module__) and maker is type.__call__
    if is_users_class and (is_users(cls.__init__) or not issubclass(cls, BaseException | tuple)):
        return functools.partial(_instance, cls, staged)
    if is_users_class or cls.__module__ in ("builtins", "collections", "types", "functools"):
        return _keeping(cls)
    return _by_module(cls)


def _by_module(function: Function) -> Function:
    module, name = _module_of(function), getattr(function, "__name__", "")
    top = module.partition(".")[0]
    if isinstance(function, np.ufunc) or (top == "numpy" and not module.startswith("numpy.testing")):
        found = arrays.numpy_call(function)
    elif name in _IMPURE and top == "scipy":
        return _forbidden(_of_scipy(function), name)
    elif name in _IMPURE and not hasattr(function, "__wrapped__"):
        return _foreign(function) if top != "flatgrad" else _forbidden(_of_flatgrad(function), name)
    elif top == "flatgrad":
        found = _of_flatgrad(function)
    elif top == "scipy":
        return _of_scipy(function)
    elif top.startswith("cupy") and (twin := devices.twin(function)):
        found = devices.function_call(function, twin)
    elif function is dataclasses.replace:
        found = _replace
    else:
        return _foreign(function, is_pure=top in _PURE_MODULES or (name in _PURE and is_library(module)))
    if getattr(sys.modules.get(module), name, None) is function:  # it is there for good
        REPLACEMENTS[id(function)] = function, found
    return found


def _forbidden(function: Function, name: str) -> Function:
    forbid(f"calls {name}")
    return function


def _replace(thing: Any, /, **changes: object) -> object:
    kept = {field.name: getattr(thing, field.name) for field in dataclasses.fields(thing) if field.init}
    return resolved(type(thing))(**kept | changes)


def _of_method(method: Any, owner: Any) -> Function:
    name, kind = method.__name__, type(owner)
    operation = REPLACEMENTS.get(id(getattr(operator, name, None))) if name.startswith("__") else None
    if operation and (kind in (np.flatiter, list, dict) or is_plain(owner)):
        return functools.partial(operation[1], owner)
    if is_plain(owner):
        return (arrays.array_method if kind is np.ndarray else devices.method_call)(owner, name)
    if kind.__module__.startswith("cupy") and (twin := devices.twin(method)):
        return devices.function_call(method, twin)
    if isinstance(owner, draws.GENERATORS):
        return functools.partial(draws.draw, owner, name)
    if name == "__setattr__" and type(method) is MethodWrapperType:
        return functools.partial(access.store_attribute, owner, plainly=True)
    if name == "__init__" and not is_outside(owner):
        return method
    for cls, replacement in _CONTAINERS:
        if isinstance(owner, cls):
            return (
                _splitting(replacement(owner, name, method)) if name != "append" else replacement(owner, name, method)
            )
    if found := output.method_of(owner, name, method):
        return found
    module = _module_of(method)
    if isinstance(owner, _UNCHANGING) or name in ("_replace", "_asdict"):
        return _keeping(method)
    if isinstance(owner, np.ufunc | type) or module.startswith(("flatgrad", "scipy")):
        if name in ("fill", "sort", "setdiag", "resize", "eliminate_zeros", "__setitem__"):
            require_carried(owner, f"calls {_name_of(method)}")
        return arrays.numpy_call(method) if isinstance(owner, np.ufunc) else _by_module(method)
    return _foreign(method, is_pure=(not is_outside(owner) and module in _PURE_MODULES) or name in _PURE)


def _past_wrapper(
    wrapper: Function, source: Function, staged: bool, is_pure: bool, /, *args: object, **kwargs: object
) -> object:
    """Numba's and ``lru_cache``'s wrappers take no traced values, but what they wrap does."""
    needs_hooks = is_traced_data(exposed([*args, *kwargs.values()])) or (local.now.regions and not is_pure)
    return (call(source, staged) if needs_hooks else wrapper)(*args, **kwargs)


def _of_object(function: Any, staged: bool) -> Function:
    kind = type(function)
    if kind is functools.partial:
        return functools.partial(call(function.func, staged), *function.args, **function.keywords)
    if kind is Written:
        return call(function.__wrapped__, staged)
    if kind is AsIs:
        return _foreign(function.__wrapped__)
    if kind is Choice:
        return lambda *args, **kwargs: split(function, lambda option: call(option, staged)(*args, **kwargs))
    if kind is np.vectorize:
        return vectorizing.vectorized(function)
    if is_users(kind.__call__):
        return MethodType(call(kind.__call__, staged), function)
    is_cached = hasattr(function, "cache_info")
    source: Any = function.__wrapped__ if is_cached else getattr(function, "py_func", None)
    if is_users(source):
        return functools.partial(_past_wrapper, _foreign(function, is_pure=is_cached), source, staged, is_cached)
    return _by_module(function) if callable(function) else function


def call(function: Any, staged: bool) -> Function:
    if found := REPLACEMENTS.get(id(function)):
        return found[1]
    kind = type(function)
    if kind is FunctionType:
        if not is_library(function.__globals__.get("__name__")):
            return rewritten(function, staged) or _without_source(function, staged)
        if dispatch := getattr(function, "dispatch", None):  # functools.singledispatch
            return lambda x, *rest, **named: call(dispatch(type(builtin.stand_in(x))), staged)(x, *rest, **named)
        return _by_module(function)
    if kind is MethodType and type(function.__self__) is TracedArray:
        return builtin.array_method(function.__self__, function) or _of_flatgrad(function)
    if kind is MethodType and is_users(function.__func__):
        is_generated = function.__name__ == "__init__"
        return MethodType((_initialiser if is_generated else call)(function.__func__, staged), function.__self__)
    if kind is MethodType and type(function.__func__) in (AsIs, functools.partial):
        return MethodType(call(function.__func__, staged), function.__self__)
    if id(function) in _IN_THE_CALLER:
        if function in _IMPURE_IN_THE_CALLER:
            forbid(f"calls {function.__name__}")
        return function
    if isinstance(function, type):
        return _of_class(function, staged)
    owner = (
        getattr(function, "__self__", None) if kind in (MethodType, BuiltinFunctionType, MethodWrapperType) else None
    )
    if owner is not None and not isinstance(owner, ModuleType):
        return _of_method(function, owner)
    return _of_object(function, staged)


def call_hook(staged: bool) -> Callable[[object], Function]:
    def hook(function: object) -> Function:
        found = REPLACEMENTS.get(id(function))
        return found[1] if found else call(function, staged)

    return hook


def _without_source(function: FunctionType, staged: bool) -> Function:
    return _foreign(function, missing_source(function, staged))


_SERIES: dict[object, Function] = {
    zip: series.zipped,
    enumerate: series.enumerated,
    reversed: series.backwards,
    itertools.count: series.counting,
    itertools.product: series.product,
    np.ndindex: series.indices,
}


def call_in_loop(function: Any) -> Function:
    """The same for a call that gives what a loop runs over."""
    if isinstance(function, type) and function in _SERIES:
        return _SERIES[function]
    if _module_of(function).startswith("tqdm") and _name_of(function) in (
        "tqdm",
        "trange",
        "tqdm_asyncio",
        "tqdm_notebook",
    ):
        return functools.partial(_with_bar, function)
    if _name_of(function) == "prange" and _module_of(function).startswith("numba"):
        function = range
    found = call(function, True)
    return lambda *args, **kwargs: found(*(born(iter(x)) if type(x) is series.Series else x for x in args), **kwargs)


def _with_bar(bar: Function, *args: object, **kwargs: object) -> series.Series:
    is_range = _name_of(bar) == "trange"
    items = series.series_of(resolved(range)(*args) if is_range else args[0] if args else kwargs["iterable"])
    return series.with_bar(items, lambda: bar(*args, **kwargs))
