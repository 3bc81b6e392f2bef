"""The table of what is covered, and the one way in which a call chooses between SciPy's code and ours."""

import functools
import importlib
import inspect
import pkgutil
import types
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, NoReturn, TypeAlias, TypeVar

import numpy as np

from flatgrad.ad.core import state
from flatgrad.ad.core.errors import TraceError, user_line
from flatgrad.ad.core.types import Params
from flatgrad.ad.numpy.functions.creation import asarray
from flatgrad.ad.numpy.values import holds_traced
from flatgrad.scipy.reach import Opaque, Reached, Watched, plain

Call: TypeAlias = Callable[..., Any]
Function = TypeVar("Function", bound=Call)

PACKAGES = {found.name for found in pkgutil.iter_modules([str(Path(__file__).parent)]) if found.ispkg}


class Cover(NamedTuple):
    """Our code for one of SciPy's callables, and the options that cannot change its result."""

    function: Call
    ignored: frozenset[str]


FUNCTIONS: dict[object, Cover] = {}
METHODS: dict[tuple[type, str], Cover] = {}


def covers(*originals: object, ignores: str = "") -> Callable[[Function], Function]:
    """Declare what runs in place of SciPy's functions or classes when a traced value is in reach.

    It gets the user's own arguments, by the names of SciPy's signature. An option that it leaves out is refused by
    name, unless that has its default or is among ``ignores``. For a class it returns a ``Likeness``.
    """

    def decorate(function: Function) -> Function:
        FUNCTIONS.update(dict.fromkeys(originals, Cover(function, frozenset(ignores.split()))))
        return function

    return decorate


def covers_method(cls: type, *names: str, ignores: str = "") -> Callable[[Function], Function]:
    """The same for methods of a class and its subclasses. The first argument is SciPy's object or a ``Likeness``,
    so the function reads only the attributes that both have."""

    def decorate(function: Function) -> Function:
        METHODS.update({(cls, name): Cover(function, frozenset(ignores.split())) for name in names})
        return function

    return decorate


def refuse_option(function: str, option: str) -> NoReturn:
    """For a value of an option that is not covered, as in ``refuse_option("optimize.root", "method='krylov'")``."""
    raise TraceError(
        f"{user_line()} calls scipy.{function} with {option}, which is not covered for traced values; "
        "docs/scipy.md lists what is"
    )


def _public_name(thing: object) -> str:
    """As in ``sparse.linalg.cg``."""
    module = (getattr(thing, "__module__", None) or "").partition("._")[0].removeprefix("scipy.")
    return f"{module}.{getattr(thing, '__name__', type(thing).__name__)}"


@functools.lru_cache(1024)
def _signature(function: Call) -> inspect.Signature | None:
    """None where arguments cannot all be passed by name."""
    try:
        signature = inspect.signature(function)
    except ValueError:
        return None
    return None if any(p.kind is p.VAR_POSITIONAL for p in signature.parameters.values()) else signature


def _is_default(value: object, default: Any) -> bool:
    return value is default or (isinstance(value, int | float | str | tuple) and np.array_equal(value, default))


def _by_name(cover: Cover, name: str, theirs: inspect.Signature, given: Params) -> Params:
    """The arguments that our function takes, out of those bound to SciPy's signature."""
    defaults = {key: p.default for key, p in theirs.parameters.items()}
    rest = [key for key, p in theirs.parameters.items() if p.kind is p.VAR_KEYWORD]
    given = {key: value for key, value in given.items() if key not in rest} | (given.get(rest[0], {}) if rest else {})
    ours = inspect.signature(cover.function).parameters
    if any(p.kind is p.VAR_KEYWORD for p in ours.values()):
        return {key: value for key, value in given.items() if key not in cover.ignored}
    for key, value in given.items():
        if key not in ours and key not in cover.ignored and not _is_default(value, defaults.get(key, Cover)):
            refuse_option(name, f"the option {key}")
    return {key: value for key, value in given.items() if key in ours}


def _run_ours(
    cover: Cover, name: str, original: Call, owner: tuple[object, ...], args: Sequence[object], kwargs: Params
) -> object:
    theirs = _signature(original)
    if theirs is None:
        return cover.function(*owner, *args, **kwargs)
    given = dict(list(theirs.bind(*owner, *args, **kwargs).arguments.items())[len(owner) :])
    return cover.function(*owner, **_by_name(cover, name, theirs, given))


def not_covered(name: str) -> TraceError:
    return TraceError(
        f"{user_line()} passes a traced value to scipy.{name}, which flatgrad does not cover; docs/scipy.md lists "
        "what it does. Write it with those functions, or give it a rule with custom_vjp"
    )


class Twin:
    """One of SciPy's callables, as a call under a transform needs it. A method has its object in ``owner``."""

    def __init__(self, original: Call, cover: Cover | None, name: str, owner: tuple[object, ...] = ()) -> None:
        self.__wrapped__, self._cover, self._name, self._owner = original, cover, name, owner
        self.is_covered = cover is not None

    def __call__(self, *args: object, **kwargs: object) -> object:
        original, cover, refusal = self.__wrapped__, self._cover, state.refusal
        watch = Watched if state.traces and (cover or not isinstance(original, type)) else lambda f: f
        try:
            given, options = plain(((*self._owner, *args), kwargs), watch)
        except Reached:
            if cover is None:
                return self._try_anyway(args, kwargs)
        else:
            try:
                return original(*given, **options)
            except Exception as error:
                if not isinstance(error, TraceError) and state.refusal is refusal:
                    raise
                if cover is None:
                    raise not_covered(self._name) from error
                state.refusal = refusal
        return _run_ours(cover, self._name, original, self._owner, args, kwargs)

    def _try_anyway(self, args: Sequence[object], kwargs: Params) -> object:
        """Some of SciPy's functions are NumPy code that traces as it is. None of them solves for a user's function."""
        solves = any(callable(x) and not isinstance(x, type) for x in (*args, *kwargs.values()))
        if solves or any(type(x) is Likeness for x in self._owner):
            raise not_covered(self._name) from None
        try:
            return self.__wrapped__(*self._owner, *args, **kwargs)
        except Exception as error:
            raise not_covered(self._name) from error

    def __repr__(self) -> str:
        return f"<flatgrad.scipy.{self._name}>"


def _method_cover(cls: type, name: str) -> Cover | None:
    return next((METHODS[base, name] for base in cls.__mro__ if (base, name) in METHODS), None)


def _method(owner: object, cls: type, name: str, function: Call) -> Twin:
    label = _public_name(cls) + ("" if name == "__call__" else f".{name}")
    return Twin(function, _method_cover(cls, name), label, (owner,))


class Likeness(Opaque):
    """What stands for an object of SciPy's class ``cls`` whose ``attributes`` are traced. It has the covered
    methods of that class, and is an instance of it to ``isinstance``."""

    def __init__(self, cls: type, /, **attributes: object) -> None:
        vars(self).update(attributes, _cls=cls)

    __class__ = property(lambda self: self._cls)

    def as_scipy(self) -> object:
        raise Reached

    def __getattr__(self, name: str) -> Any:
        cls = object.__getattribute__(self, "_cls")
        if name.startswith("_") or not hasattr(cls, name):
            raise AttributeError(f"a traced {cls.__name__} has no attribute {name!r}")
        if not inspect.isroutine(getattr(cls, name)):
            raise not_covered(f"{_public_name(cls)}.{name}")
        return _method(self, cls, name, getattr(cls, name))

    def __call__(self, *args: object, **kwargs: object) -> Any:
        if not any("__call__" in vars(base) for base in self._cls.__mro__):
            raise TypeError(f"{self._cls.__name__!r} object is not callable")
        return _method(self, self._cls, "__call__", self._cls.__call__)(*args, **kwargs)

    def __repr__(self) -> str:
        return f"<traced {self._cls.__name__}>"


@functools.cache
def _load(module: str) -> bool:
    """Import what covers this module's package. Whether it is SciPy's at all."""
    top, package, *_ = [*module.split("."), ""]
    if top == "scipy" and package in PACKAGES:
        importlib.import_module(f"flatgrad.scipy.{package}")
    return top == "scipy"


def home(cls: type) -> str:
    """The module of a class. SuperLU does not state its own."""
    return "scipy.sparse.linalg" if cls.__name__ == "SuperLU" else cls.__module__


def _on_lists(ufunc: np.ufunc, *args: object, **kwargs: object) -> object:
    """A ufunc finds traced arrays by itself, but not those in a list."""
    return ufunc(
        *(asarray(x) if isinstance(x, list | tuple | np.ndarray) and holds_traced([x]) else x for x in args), **kwargs
    )


def twin(callee: Any) -> Call | None:
    """What to call, under a transform, in place of one of SciPy's functions, classes, ufuncs, bound methods or
    callable objects. None for anything else."""
    kind = type(callee)
    if kind is np.ufunc:
        return functools.partial(_on_lists, callee) if _load("scipy.special") else None
    if isinstance(callee, Opaque):
        return None
    owner = getattr(callee, "__self__", None) if kind in (types.MethodType, types.BuiltinMethodType) else None
    if owner is not None and not isinstance(owner, type | types.ModuleType):
        cls, name = type(owner), callee.__name__
        function = getattr(callee, "__func__", None) or getattr(cls, name)
        if not _load(getattr(function, "__module__", None) or home(cls)):
            return None
        return _method(owner, cls, name, function)
    if not _load(getattr(callee, "__module__", None) or ""):
        return None
    if hasattr(callee, "__name__"):
        return Twin(callee, FUNCTIONS.get(callee), _public_name(callee))
    return _method(callee, kind, "__call__", kind.__call__)
