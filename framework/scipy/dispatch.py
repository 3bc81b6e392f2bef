"""The table of overrides, and the dispatch of each call between SciPy's code and ours."""

import functools
import importlib
import inspect
import pkgutil
import traceback
import types
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, NoReturn, TypeAlias, TypeVar

import numpy as np

from flatgrad.ad.core import state
from flatgrad.ad.core.errors import TraceError, user_line
from flatgrad.ad.core.libraries import home, is_library
from flatgrad.ad.core.types import Params
from flatgrad.ad.numpy.functions.creation import asarray
from flatgrad.ad.numpy.values import holds_traced
from flatgrad.ad.python.calls.libraries import module_of
from flatgrad.scipy import namespaces  # noqa: F401
from flatgrad.scipy.inlined import is_listed
from flatgrad.scipy.reach import Opaque, Reached, Watched, holds_traced_data, plain, write_back
from flatgrad.scipy.validation import validate_call

Call: TypeAlias = Callable[..., Any]
Function = TypeVar("Function", bound=Call)

PACKAGES = {found.name for found in pkgutil.iter_modules([str(Path(__file__).parent)]) if found.ispkg}


class Override(NamedTuple):
    """Our implementation of a SciPy callable, the options that it ignores, and a test for the calls that it handles."""

    function: Call
    ignored: frozenset[str]
    when: Callable[..., bool] | None = None


FUNCTIONS: dict[object, Override] = {}
METHODS: dict[tuple[type, str], Override] = {}
# SciPy validates the arguments of these overrides.
_VALIDATED = ("fft", "interpolate.", "linalg.", "spatial.", "special.", "stats.")
_SOLVERS = ("optimize.", "differentiate.", "odr.")  # never inlined: differentiating their steps is wrong


def overrides(*originals: object, ignores: str = "", when: Call | None = None) -> Callable[[Function], Function]:
    """Register a function to run in place of SciPy's functions or classes when a call involves a traced value.

    It gets the user's arguments, under the names in SciPy's signature. An option that it does not take is refused by
    name, unless the option has its default value or is listed in ``ignores``. The override of a class returns a
    ``Proxy``. If ``when(*args, **kwargs)`` is false, the call goes to SciPy's own Python.
    """

    def decorate(function: Function) -> Function:
        FUNCTIONS.update(dict.fromkeys(originals, Override(function, frozenset(ignores.split()), when)))
        return function

    return decorate


def overrides_method(
    cls: type, *names: str, ignores: str = "", when: Call | None = None
) -> Callable[[Function], Function]:
    """Like ``overrides``, for methods of a class and its subclasses.

    The first argument is SciPy's object or a ``Proxy``, so the function may read only the attributes that both have.
    """

    def decorate(function: Function) -> Function:
        METHODS.update({(cls, name): Override(function, frozenset(ignores.split()), when) for name in names})
        return function

    return decorate


def refuse_option(function: str, option: str) -> NoReturn:
    """Raise for an unsupported option, as in ``refuse_option("optimize.root", "method='krylov'")``."""
    raise TraceError(
        f"{user_line()} calls scipy.{function} with {option}, which is not covered for traced values; "
        "docs/scipy.md lists what is"
    )


def _public_name(thing: object) -> str:
    """The name below ``scipy``, as in ``sparse.linalg.cg``."""
    module = (getattr(thing, "__module__", None) or "").partition("._")[0].removeprefix("scipy.")
    return f"{module}.{getattr(thing, '__name__', type(thing).__name__)}"


@functools.lru_cache(1024)
def _signature(function: Call) -> inspect.Signature | None:
    """The function's signature, or None if its arguments cannot all be passed by name."""
    try:
        signature = inspect.signature(function)
    except ValueError:
        return None
    return None if any(p.kind is p.VAR_POSITIONAL for p in signature.parameters.values()) else signature


@functools.cache
def _takes_positions(function: Call) -> bool:
    """Whether an override takes its arguments by position, as those of C functions do, whose names are unreliable."""
    own = inspect.signature(function.func if isinstance(function, functools.partial) else function)
    return any(p.kind is p.POSITIONAL_ONLY for p in own.parameters.values())


def _is_default(value: object, default: Any) -> bool:
    return value is default or (isinstance(value, int | float | str | tuple) and np.array_equal(value, default))


def _by_name(override: Override, name: str, theirs: inspect.Signature, given: Params) -> Params:
    """The arguments that our function takes, out of those bound to SciPy's signature."""
    defaults = {key: p.default for key, p in theirs.parameters.items()}
    rest = [key for key, p in theirs.parameters.items() if p.kind is p.VAR_KEYWORD]
    given = {key: value for key, value in given.items() if key not in rest} | (given.get(rest[0], {}) if rest else {})
    ours = inspect.signature(override.function).parameters
    if any(p.kind is p.VAR_KEYWORD for p in ours.values()):
        return {key: value for key, value in given.items() if key not in override.ignored}
    for key, value in given.items():
        if key not in ours and key not in override.ignored and not _is_default(value, defaults.get(key, Override)):
            refuse_option(name, f"the option {key}")
    return {key: value for key, value in given.items() if key in ours}


def _run_ours(
    override: Override, name: str, original: Call, owner: tuple[object, ...], args: Sequence[object], kwargs: Params
) -> object:
    theirs = _signature(original)
    if theirs is None or _takes_positions(override.function):
        return override.function(*owner, *args, **kwargs)
    given = dict(list(theirs.bind(*owner, *args, **kwargs).arguments.items())[len(owner) :])
    return override.function(*owner, **_by_name(override, name, theirs, given))


class UnsupportedError(TraceError):
    """A SciPy function, ``name``, does not support traced values."""

    name = ""


def unsupported(name: str, reason: str = "") -> TraceError:
    error = UnsupportedError(
        f"{user_line()} passes a traced value to scipy.{name}, which flatgrad does not cover{reason}; docs/scipy.md "
        "lists what it does. Write it with those functions, or give it a rule with custom_vjp"
    )
    error.name = name
    return error


def _has_function(args: Sequence[object], kwargs: Params) -> bool:
    return any(callable(x) and not isinstance(x, type) for x in (*args, *kwargs.values()))


class Dispatcher:
    """Sends each call of a SciPy callable, under a transform, to SciPy or to its override.

    ``owner`` holds a method's object.
    """

    def __init__(self, original: Call, override: Override | None, name: str, owner: tuple[object, ...] = ()) -> None:
        self.__wrapped__, self._override, self._name, self._owner = original, override, name, owner
        self.is_overridden = override is not None

    def is_inlined(self, args: Sequence[object], kwargs: Params, is_inner: bool) -> bool:
        """Whether SciPy's own Python may run on traced values.

        ``is_inner`` means that the caller is itself inlined SciPy code.
        """
        if self._override:
            return (
                self._override.when is not None
                and not self._override.when(*self._owner, *args, **kwargs)
                and (is_inner or self._is_listed())
            )
        if self._name.startswith("sparse."):
            return str(self.__wrapped__.__module__).endswith("._interface")  # LinearOperator's module
        is_solver = self._name.startswith(_SOLVERS) or (
            self._name.startswith("integrate.") and _has_function(args, kwargs)
        )
        return self._is_listed() or (is_inner and not is_solver)

    def _is_listed(self) -> bool:
        """Whether inlined.py lists the callable. A listed class includes its methods, and the user's subclasses."""
        if not self._owner:
            return is_listed(self.__wrapped__)
        cls = self._owner[0] if isinstance(self._owner[0], type) else type(self._owner[0])
        return is_listed(self.__wrapped__) or is_listed(
            next(base for base in cls.__mro__ if is_library(base.__module__))
        )

    def refusal(self, error: Exception) -> TraceError | None:
        """The error to raise when tracing SciPy's Python fails. None if the original error should propagate."""
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        if type(error) is not UnsupportedError and isinstance(error, TraceError):
            if "SciPy's" not in str(error) and all(is_library(frame.f_globals.get("__name__")) for frame in frames):
                error.args = (f"{error} (That is inside scipy.{self._name}.)",)
            return None
        cause = (
            f"it leads to scipy.{error.name}" if type(error) is UnsupportedError else f"{type(error).__name__}: {error}"
        )
        return unsupported(self._name, f" ({cause})")

    def __call__(self, *args: object, **kwargs: object) -> object:
        original, override, refusal = self.__wrapped__, self._override, state.refusal
        watch = Watched if state.traces and (override or not isinstance(original, type)) else lambda f: f
        try:
            given, options, owner = plain((args, kwargs, self._owner), watch)
        except Reached:
            if override is None:
                return self._try_anyway(args, kwargs)
        else:
            try:
                result = original(*owner, *given, **options)
            except Exception as error:
                if not isinstance(error, TraceError) and state.refusal is refusal:
                    raise
                if override is None:
                    raise unsupported(self._name) from error
                state.refusal = refusal
            else:
                write_back([*args, *kwargs.values()], [*given, *options.values()])
                return result
        if self._name.startswith(_VALIDATED) and not self._name.endswith("rvs") and not holds_traced_data(self._owner):
            validate_call(original, self._owner, args, kwargs)
        return _run_ours(override, self._name, original, self._owner, args, kwargs)

    def _try_anyway(self, args: Sequence[object], kwargs: Params) -> object:
        """Call a constructor or a sparse function that has no override: some only store a traced value or inspect it.

        Anything else is refused, since C code may silently misread one.
        """
        original, is_sparse = (
            self.__wrapped__,
            self._name.rpartition(".")[0].startswith("sparse") and "linalg" not in self._name,
        )
        if not (isinstance(original, type) or (is_sparse and type(original) is types.FunctionType)) or _has_function(
            args, kwargs
        ):
            raise unsupported(self._name) from None
        try:
            return self.__wrapped__(*self._owner, *args, **kwargs)
        except Exception as error:
            raise unsupported(self._name) from error

    def __repr__(self) -> str:
        return f"<flatgrad.scipy.{self._name}>"


def _method_override(cls: type, name: str) -> Override | None:
    return next((METHODS[base, name] for base in cls.__mro__ if (base, name) in METHODS), None)


def _method(owner: Any, cls: type, name: str, function: Call) -> Dispatcher:
    is_named = cls.__name__.endswith("_gen") and hasattr(owner, "name")  # a distribution
    label = (f"stats.{owner.name}" if is_named else _public_name(cls)) + ("" if name == "__call__" else f".{name}")
    return Dispatcher(function, _method_override(cls, name), label, (owner,))


class Proxy(Opaque):
    """Stands in for an object of SciPy's class ``cls`` whose ``attributes`` are traced.

    It has the overridden methods of that class, and passes ``isinstance`` for it.
    """

    def __init__(self, cls: type, /, **attributes: object) -> None:
        vars(self).update(attributes, _cls=cls)

    __class__ = property(lambda self: self._cls)

    def as_scipy(self) -> object:
        raise Reached

    def __getattr__(self, name: str) -> Any:
        cls = object.__getattribute__(self, "_cls")
        if name.startswith("_") and inspect.isroutine(getattr(cls, name, None)) and not name.startswith("__"):
            raise unsupported(f"{_public_name(cls)}.{name}")
        if name.startswith("_") or not hasattr(cls, name):
            raise AttributeError(f"a traced {cls.__name__} has no attribute {name!r}")
        if not inspect.isroutine(getattr(cls, name)):
            raise unsupported(f"{_public_name(cls)}.{name}")
        return _method(self, cls, name, getattr(cls, name))

    def __call__(self, *args: object, **kwargs: object) -> Any:
        if not any("__call__" in vars(base) for base in self._cls.__mro__):
            raise TypeError(f"{self._cls.__name__!r} object is not callable")
        return _method(self, self._cls, "__call__", self._cls.__call__)(*args, **kwargs)

    def __repr__(self) -> str:
        return f"<traced {self._cls.__name__}>"


@functools.cache
def _load(module: str) -> bool:
    """Import the overrides for this module's package. Returns whether the module is SciPy's."""
    top, package, *_ = [*module.split("."), ""]
    if top == "scipy" and package in PACKAGES:
        importlib.import_module(f"flatgrad.scipy.{package}")
    return top == "scipy"


def _on_lists(ufunc: np.ufunc, *args: object, **kwargs: object) -> object:
    """Call a ufunc. It dispatches on traced arrays by itself, but not on those inside a list."""
    return ufunc(
        *(asarray(x) if isinstance(x, list | tuple | np.ndarray) and holds_traced([x]) else x for x in args), **kwargs
    )


def dispatcher(callee: Any) -> Call | None:
    """What to call, under a transform, in place of one of SciPy's functions, classes, ufuncs, bound methods or
    callable objects. None for anything else."""
    kind = type(callee)
    if kind is np.ufunc:
        return functools.partial(_on_lists, callee) if _load("scipy.special") else None
    if isinstance(callee, Opaque):
        return None
    owner = getattr(callee, "__self__", None) if kind in (types.MethodType, types.BuiltinMethodType) else None
    if (
        owner is not None
        and not isinstance(owner, types.ModuleType)
        and (hasattr(callee, "__func__") or not isinstance(owner, type))
    ):
        cls, name = owner if isinstance(owner, type) else type(owner), callee.__name__
        function = getattr(callee, "__func__", None) or getattr(cls, name)
        _load(home(cls))
        if not _load(module_of(function) if hasattr(callee, "__func__") else home(cls)):
            return None
        return _method(owner, cls, name, function)
    _load(str(getattr(callee, "__module__", None)))  # the code of a decorated function is its decorator's
    if not _load(module_of(callee)):
        return None
    if hasattr(callee, "__name__"):
        return Dispatcher(callee, FUNCTIONS.get(callee), _public_name(callee))
    return _method(callee, kind, "__call__", kind.__call__)
