"""The hook for calls: it maps each callee of the user's code to the callable that runs in its place."""

import collections
import functools
import itertools
import operator
import sys
from collections.abc import Callable
from types import (
    BuiltinFunctionType,
    CellType,
    CodeType,
    FunctionType,
    GeneratorType,
    MethodDescriptorType,
    MethodType,
    MethodWrapperType,
    ModuleType,
    WrapperDescriptorType,
)
from typing import Any

import numpy as np

from flatgrad.ad.core import heap
from flatgrad.ad.core.libraries import Author, author, is_inlined, is_library
from flatgrad.ad.numpy.extents import RunTimeArray
from flatgrad.ad.numpy.handle import TracedArray
from flatgrad.ad.python import subclasses
from flatgrad.ad.python.calls import (  # noqa: F401
    arrays,
    builtin,
    caches,
    clocks,
    containers,
    devices,
    digests,
    draws,
    folds,
    introspection,
    libraries,
    output,
    sourceless,
    sums,
    vectorizing,
)
from flatgrad.ad.python.calls.libraries import foreign, splitting
from flatgrad.ad.python.calls.table import REPLACEMENTS, replaces
from flatgrad.ad.python.control import generators, spaces
from flatgrad.ad.python.control.branches import split
from flatgrad.ad.python.entry import AsIs, HookedFunction
from flatgrad.ad.python.iteration import iterate
from flatgrad.ad.python.memory import scalars
from flatgrad.ad.python.memory.exposure import key
from flatgrad.ad.python.memory.mutation import will_advance
from flatgrad.ad.python.memory.regions import forbid_irreversible, is_outside
from flatgrad.ad.python.memory.session import allocated, allocated_within, local, new_object
from flatgrad.ad.python.memory.standins import StandIn, TaggedUnion
from flatgrad.ad.python.memory.unhooked import PURE, is_users, name_of, reaches_traced, require_no_numerals, unhooked
from flatgrad.ad.python.memory.views import is_plain, is_subclass
from flatgrad.ad.python.methods import resolved, takes_hooks
from flatgrad.ad.python.rewriting import HOOKS, missing_source, rewritten
from flatgrad.ad.python.rewriting.generators import CONSUMER

Function = Callable[..., Any]
# These look at the frame that calls them.
IN_THE_CALLER = set(map(id, (super, locals, globals, vars, dir, eval, exec, breakpoint, sys._getframe)))
_CONTAINERS: tuple[tuple[type, Function], ...] = (
    (list, containers.list_method),
    (collections.deque, containers.deque_method),
    (dict, containers.dict_method),
    (set, containers.set_method),
    (str, containers.string_method),
)
_WRAPPERS = (AsIs, functools.partial, type(functools.cache(len)))
_IS_GENERATOR = 0x20  # in the flags of code


def _with_hooks(function: FunctionType, staged: bool) -> Function | None:
    copy = rewritten(function, staged)
    if copy is not None and local.reads:
        copy.__defaults__ = local.reads.enter(function)
    if copy is None or not function.__code__.co_flags & _IS_GENERATOR:
        return copy

    def producer(args: tuple[object, ...], kwargs: dict[str, object]) -> generators.Producer | None:
        if (pushing := rewritten(function, True, pushes=True)) is None:
            return None
        pushing.__defaults__ = copy.__defaults__
        return lambda consumer: pushing(*args, **kwargs, **{CONSUMER: consumer})

    return lambda *args, **kwargs: generators.offer(copy(*args, **kwargs), functools.partial(producer, args, kwargs))


def _without_source(function: FunctionType, staged: bool) -> Function:
    def call(*args: object, **kwargs: object) -> object:
        if initialise and initialise(*args, **kwargs) is None:
            return None
        sourceless.require_no_type_queries(function, (args, kwargs))
        return foreign(sourceless.copy_of(function), function, missing_source(function, staged))(*args, **kwargs)

    initialise = sourceless.dataclass_initialiser(function)
    return call


def _generated(function: FunctionType, staged: bool) -> Function | None:
    """The hooked equivalent of a library's sourceless function, if it is a dataclass's generated ``__init__``."""
    return _without_source(function, staged) if sourceless.dataclass_initialiser(function) else None


def _instance(cls: Any, staged: bool, /, *args: object, **kwargs: object) -> object:
    """``type.__call__``, with hooks in ``__new__`` and ``__init__``."""
    new = cls.__new__
    if local.reads:
        local.reads.lookup_in(cls.__mro__, "__init__")
    if new is object.__new__:
        thing = new_object(cls)
    elif takes_hooks(new) and not new.__code__.co_filename.startswith("<string"):
        thing = call(new, staged)(cls, *args, **kwargs)
    elif issubclass(cls, tuple) and not hasattr(cls, "_fields") and args:
        thing = allocated(new(cls, resolved(tuple)(*args)))
    elif issubclass(cls, float | int | str | frozenset | np.ndarray):
        thing = foreign(new, effects=PURE)(cls, *args, **kwargs)
    else:
        thing = allocated_within([new(cls, *args, **kwargs)])
    if isinstance(thing, cls) and type(thing).__init__ is not object.__init__:
        call(type(thing).__init__, staged)(thing, *args, **kwargs)
    return thing


def _of_class(cls: Any, staged: bool) -> Function:
    maker = type(cls).__call__
    if is_users(maker):
        return MethodType(call(maker, staged), cls)
    if maker is not type.__call__:
        return libraries.standard(cls, None)
    if not is_library(cls.__module__):
        is_extension = cls.__new__ is not object.__new__ and not is_library(_maker_of(cls).__module__)
        is_extension &= type(cls.__new__) is BuiltinFunctionType
        return foreign(cls) if is_extension else functools.partial(_instance, cls, staged)
    if author(cls.__module__) is Author.STANDARD or is_inlined(cls.__module__):
        is_python = takes_hooks(cls.__init__) or takes_hooks(cls.__new__)
        return libraries.with_source(cls, (lambda: functools.partial(_instance, cls, staged)) if is_python else None)
    return libraries.library_call(cls)


def _maker_of(cls: type) -> type:
    return next(base for base in cls.__mro__ if "__new__" in vars(base))


def _of_c_method(method: Any, owner: Any) -> Function | None:
    """The replacement for a C method of an array, a container or a generator, or None."""
    name, kind = method.__name__, type(owner)
    operation = REPLACEMENTS.get(id(getattr(operator, name, None))) if name.startswith("__") else None
    if operation and (kind in (np.flatiter, list, dict) or is_plain(owner)) and name != "__contains__":
        return functools.partial(operation[1], owner)
    if owner is np.ndarray.shape and name == "__set__":
        return subclasses.set_shape
    if owner is itertools.chain:
        return builtin.chained
    if name == "fromkeys" and owner in (dict, collections.OrderedDict):
        return lambda keys, value=None: allocated(method(list(map(key, iterate(keys))), value))
    if kind is np.ndarray:
        return arrays.array_method(owner, name)
    if is_subclass(owner) and name in vars(np.ndarray) and method == vars(np.ndarray)[name].__get__(owner):
        return functools.partial(_of_subclass, method, owner)
    if kind in digests.HASHERS:
        return digests.method_of(owner, method)
    if kind is GeneratorType:
        will_advance(owner)
        return method
    if getattr(method, "__objclass__", None) in (object, type) and name in (
        "__setattr__",
        "__delattr__",
        "__getattribute__",
    ):
        return functools.partial(REPLACEMENTS[id(getattr(object, name))][1], owner)
    if name == "__init__" and not is_outside(owner):
        return functools.partial(_initialise_container, method, owner) if isinstance(owner, list | dict) else method
    for cls, replacement in _CONTAINERS:
        if isinstance(owner, cls) and (found := replacement(owner, name, method)):
            return found if name in ("append", "__setitem__") else splitting(found)
    return None


def _of_subclass(method: Any, array: np.ndarray, /, *args: object, **kwargs: object) -> object:
    if subclasses.needs_tracing(array, *args, *kwargs.values()):
        return subclasses.method(array, method.__name__, *args, **kwargs)
    return libraries.library_call(method)(*args, **kwargs)


def _initialise_container(method: Function, owner: object, *args: object, **kwargs: object) -> None:
    if isinstance(owner, collections.defaultdict):
        method(*args[:1], builtin.pairs_of(*args[1:], **kwargs))
    else:
        method(builtin.pairs_of(*args, **kwargs) if isinstance(owner, dict) else iterate(*args or [()]))


def _of_method(method: Any, owner: Any, staged: bool) -> Function:
    function: Any = getattr(method, "__func__", None)
    if function is None and (found := _of_c_method(method, owner)):
        return found
    if is_plain(owner):
        return devices.method_call(owner, method.__name__)
    if isinstance(owner, draws.GENERATORS) and is_library(type(owner).__module__):
        return functools.partial(draws.draw, owner, method.__name__)
    if found := output.method_of(owner, method.__name__, method):
        return found
    if takes_hooks(function):
        return libraries.with_source(method, lambda: (own := _with_hooks(function, staged)) and MethodType(own, owner))
    return libraries.library_call(method)


def _call_numba(wrapper: Function, source: Function, staged: bool, /, *args: object, **kwargs: object) -> object:
    """Call a Numba function. Its wrapper accepts no traced values, so those go to the Python function inside."""
    if local.now.regions or reaches_traced([source, args, kwargs]):
        return call(source, staged)(*args, **kwargs)
    return foreign(wrapper, source)(*args, **kwargs)


def _call_numba_ufunc(ufunc: Function, source: Function, /, *args: object, **kwargs: object) -> object:
    if kwargs or len(args) != source.__code__.co_argcount or not reaches_traced([args]):
        return foreign(ufunc, source)(*args, **kwargs)
    return vectorizing.elementwise(source, args)


def _of_object(function: Any, staged: bool) -> Function:
    kind = type(function)
    if kind is functools.partial:
        return functools.partial(call(function.func, staged), *function.args, **function.keywords)
    if isinstance(function, HookedFunction):
        return call(function.__wrapped__, staged)
    if kind is TracedArray:
        scalars.require_allowed(operator.call, function)
    if kind is AsIs:
        return foreign(function.__wrapped__)
    if kind is TaggedUnion:
        return lambda *args, **kwargs: split(function, lambda option: call(option, staged)(*args, **kwargs))
    if kind is np.vectorize:
        return vectorizing.vectorized(function)
    if kind in (MethodDescriptorType, WrapperDescriptorType):
        return lambda owner, *args, **kwargs: _through(function, owner, staged)(*args, **kwargs)
    if type(kind.__call__) is FunctionType and author(libraries.module_of(kind.__call__)) is Author.FLATGRAD:
        return libraries.of_flatgrad(function)  # this includes a user's subclass that inherits it
    if takes_hooks(kind.__call__):
        if local.reads:
            local.reads.lookup_in(kind.__mro__, "__call__")
        return call(MethodType(kind.__call__, function), staged)
    source: Any = function.__wrapped__ if hasattr(function, "cache_info") else getattr(function, "py_func", None)
    if hasattr(function, "cache_info") and (is_users(source) or type(function) is functools._lru_cache_wrapper):
        return functools.partial(caches.through, function, lambda: call(source, staged))
    if is_users(source):
        return functools.partial(_call_numba, function, source, staged)
    if kind.__name__ == "DUFunc" and is_users(source := heap.python_of(function)):  # numba.vectorize
        return functools.partial(_call_numba_ufunc, function, source)
    return introspection.getter(function) or (libraries.library_call(function) if callable(function) else function)


def _through(descriptor: Any, owner: object, staged: bool) -> Function:
    """Bind an unbound C method, such as ``list.append``, to ``owner`` and resolve it."""
    is_stand_in = type(owner) is TracedArray and resolved(isinstance)(owner, descriptor.__objclass__)
    return call(resolved(getattr)(owner, descriptor.__name__) if is_stand_in else descriptor.__get__(owner), staged)


def _attributes(function: Function, *things: object) -> object:
    """``vars`` or ``dir``."""
    if not things:
        own = dict(sys._getframe(1).f_locals)
        return own if function is vars else sorted(own)
    if local.reads:
        if function is vars:
            local.reads.lookup(things[0], "__dict__")
        else:
            local.reads.open(things[0])
    return function(*things)


def _evaluated(function: Function, source: Any, *scopes: Any, **options: Any) -> object:
    """``eval`` or ``exec``: code without hooks, which reads the names in its text."""
    if isinstance(source, StandIn):
        source.refuse()
    require_no_numerals(compile, [source])
    frame = sys._getframe(1)
    given = [
        scope for scope in (*scopes, options.pop("globals", None), options.pop("locals", None)) if scope is not None
    ]
    outer, own = (given[0], given[-1]) if given else (frame.f_globals, frame.f_locals)
    code = (
        source
        if type(source) is CodeType
        else compile(
            source.lstrip(" \t") if function is eval and type(source) is str else source, "<string>", function.__name__
        )
    )
    names = [own[name] for name in heap.names(code) if name in own]
    like = FunctionType(code, outer, function.__name__, None, tuple(CellType() for _ in code.co_freevars))
    return unhooked(lambda *_: function(code, outer, own, **options), [*names, *given], {}, None, like)


def _in_the_caller(function: Function) -> Function:
    if (function is vars or function is dir) and local.reads:
        return functools.partial(_attributes, function)
    if function is breakpoint:
        forbid_irreversible("calls breakpoint")
    if function is eval or function is exec:
        return functools.partial(_evaluated, function)
    return function


def call(function: Any, staged: bool) -> Function:
    if found := REPLACEMENTS.get(id(function)):
        return found[1]
    kind = type(function)
    if kind is FunctionType:
        if is_users(function):
            return _with_hooks(function, staged) or sourceless.forwarding(function) or _without_source(function, staged)
        if dispatch := getattr(function, "dispatch", None):  # functools.singledispatch
            choose = introspection.question(lambda like: dispatch(like.__class__))
            return lambda x, *rest, **named: call(choose(x), staged)(x, *rest, **named)
        if takes_hooks(function):
            return libraries.with_source(
                function, lambda: _with_hooks(function, staged) or _generated(function, staged)
            )
        return libraries.library_call(function)
    if kind is MethodType and type(function.__self__) is TracedArray:
        if function.__func__ is TracedArray.view:
            return functools.partial(subclasses.view, function.__self__)
        own = builtin.array_method(function.__self__, function)
        return own or arrays.traced_method(function, libraries.of_flatgrad(function))
    if kind is MethodType and function.__func__ is RunTimeArray.item:
        return MethodType(builtin.item_of, function.__self__)
    if kind is MethodType and (is_users(function.__func__) or type(function.__func__) in _WRAPPERS):
        return MethodType(call(function.__func__, staged), function.__self__)
    if id(function) in IN_THE_CALLER:
        return _in_the_caller(function)
    if isinstance(function, type):
        return _of_class(function, staged)
    owner = function.__self__ if issubclass(kind, MethodType | BuiltinFunctionType | MethodWrapperType) else None
    if owner is not None and not isinstance(owner, ModuleType):
        return _of_method(function, owner, staged)
    return _of_object(function, staged)


for _name, _method in (("seed", "seed"), ("ranf", "random"), ("sample", "random")):
    replaces(getattr(np.random, _name))(functools.partial(draws.draw, np.random.normal.__self__, _method))  # type: ignore[attr-defined]


def call_hook(staged: bool) -> Callable[[object], Function]:
    def hook(function: object) -> Function:
        found = REPLACEMENTS.get(id(function))
        return found[1] if found else call(function, staged)

    return hook


_SPACES: dict[object, Function] = {
    zip: spaces.zipped,
    enumerate: spaces.enumerated,
    reversed: spaces.backwards,
    itertools.count: spaces.counting,
    itertools.product: spaces.product,
    np.ndindex: spaces.indices,
}


def call_in_loop(function: Any) -> Function:
    """The call hook for a loop's iterable, where ``zip`` and the like return iteration spaces."""
    if isinstance(function, type) and function in _SPACES:
        return _SPACES[function]
    is_bar = spaces.is_bar(function) if isinstance(function, type) else name_of(function) == "trange"
    if is_bar and libraries.module_of(function).partition(".")[0] == "tqdm":
        return functools.partial(_with_bar, function)
    if function is getattr(sys.modules.get("numba"), "prange", range):
        function = range
    found = HOOKS[True].call(function)
    return lambda *args, **kwargs: found(
        *(allocated(iter(x)) if type(x) is spaces.IterationSpace else x for x in args), **kwargs
    )


def _with_bar(bar: Function, *args: object, **kwargs: object) -> spaces.IterationSpace:
    is_range = name_of(bar) == "trange"
    items = spaces.space_of(resolved(range)(*args) if is_range else args[0] if args else kwargs["iterable"])
    return spaces.with_bar(items, lambda: bar(*args, **kwargs))
