"""Calls of NumPy's functions and of a plain array's methods. NumPy's own dispatch only notices a traced array."""

import collections
import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Sequence
from types import FunctionType, MethodType
from typing import Any

import numpy as np

from flatgrad.ad.core import heap, refuse, state
from flatgrad.ad.core.device import is_cupy
from flatgrad.ad.core.dispatch import REGISTRY, Implementation, invoke
from flatgrad.ad.core.dtypes import dtype_kind
from flatgrad.ad.core.types import Array, DTypeLike, Shape, UserArray
from flatgrad.ad.numpy.extents import RunTimeArray, functions, subscripts
from flatgrad.ad.numpy.functions.creation import array as traced_array
from flatgrad.ad.numpy.functions.creation import asarray
from flatgrad.ad.numpy.handle import TracedArray, is_handle
from flatgrad.ad.numpy.integers import Integer, integer
from flatgrad.ad.numpy.validation import explain, require_valid
from flatgrad.ad.numpy.values import asvalue, holds_traced
from flatgrad.ad.primitives.effects import in_batch, require
from flatgrad.ad.python import subclasses, tables
from flatgrad.ad.python.attributes import attribute
from flatgrad.ad.python.calls import hosting
from flatgrad.ad.python.calls.table import replaces
from flatgrad.ad.python.control.branches import split
from flatgrad.ad.python.effects import Effects, World, effects_of, with_out_by_name
from flatgrad.ad.python.entry import as_callback
from flatgrad.ad.python.iteration import iterate
from flatgrad.ad.python.memory import lists, promotion
from flatgrad.ad.python.memory.exposure import current, exposed, settled
from flatgrad.ad.python.memory.keys import derived
from flatgrad.ad.python.memory.mutation import is_traced_data
from flatgrad.ad.python.memory.promotion import is_traced_array, is_unknown_array
from flatgrad.ad.python.memory.regions import will_write
from flatgrad.ad.python.memory.scalars import carried
from flatgrad.ad.python.memory.session import allocated, allocated_within, local
from flatgrad.ad.python.memory.slots import ErrorHandling
from flatgrad.ad.python.memory.standins import Digest, TaggedUnion
from flatgrad.ad.python.memory.unhooked import PURE, is_users, reaches_traced, require_current, unhooked
from flatgrad.ad.python.memory.views import is_plain, owner_of
from flatgrad.ad.python.methods import as_array, resolved, special
from flatgrad.ad.python.operators import SIMPLE
from flatgrad.ad.python.rewriting import rewritten
from flatgrad.ad.scipy.sparse.matrix import DenseMatrix

Function = Callable[..., Any]
_VIEWS = {"reshape", "ravel", "transpose", "swapaxes", "squeeze", "view", "diagonal", "asarray", "asanyarray"}
_VIEWS |= {"atleast_1d", "atleast_2d", "atleast_3d", "moveaxis", "expand_dims", "flip", "ascontiguousarray"}
_OF_THE_SHAPE = {"shape", "ndim", "size", "zeros_like", "ones_like", "empty_like", "shares_memory", "may_share_memory"}
_SEQUENCES = {"stack", "vstack", "hstack", "concatenate", "concat", "column_stack", "dstack", "block", "multi_dot"}
_SEQUENCES |= {"select"}
_AS_FUNCTIONS = {"sum", "prod", "mean", "max", "min", "std", "var", "any", "all", "argmax", "argmin", "cumsum"}
_AS_FUNCTIONS |= {"cumprod", "dot", "trace", "clip", "round", "take", "choose"}  # the methods that take an ``out``
_WITH_CALLBACKS = (np.piecewise, np.apply_along_axis)  # their callbacks may close over traced values
_ONE_FOR_EACH_AXIS = (np.histogramdd, np.ravel_multi_index)  # they treat a list of arrays differently from its stack
_PLAIN_PYTHON = (np.apply_over_axes, np.require, np.bartlett, np.blackman, np.hamming, np.hanning, np.kaiser)
_METHOD_NAMES = {getattr(TracedArray, name): name for name in _AS_FUNCTIONS}
_OPTIONS = SIMPLE | {str, type, type(None)}
_OPTIONS_AND_ARRAYS = _OPTIONS | {np.ndarray}


def _lifted(x: object) -> Any:
    return asarray(x) if isinstance(x, list | tuple | np.ndarray) and is_traced_data(x) else x


def _rows_joined(name: str, rows: Array, axis: int = 0) -> Array | None:
    """The result of stacking or concatenating an array's rows, computed without splitting it. None if unsupported."""
    if name == "stack" or (name == "vstack" and rows.ndim == 2) or (rows.ndim == 1 and name == "hstack"):
        return (np.moveaxis(rows, 0, axis) if axis else rows).copy()
    if name == "column_stack" and rows.ndim == 2:
        return rows.T.copy()
    if name == "vstack" and rows.ndim == 1:
        return rows[:, None].copy()
    if (name in ("vstack", "concatenate") and not axis) or (name == "hstack" and rows.ndim == 2):
        return rows.reshape(-1, *rows.shape[2:]).copy()
    return None


def _is_rewritten(function: Function) -> bool:
    """Whether a NumPy function runs with hooks: it is Python on top of supported functions, or a helper of such a
    one."""
    source = getattr(function, "_implementation", function)
    return type(source) is FunctionType and (
        source.__module__.startswith("numpy.polynomial.") or function in _PLAIN_PYTHON or source.__name__[0] == "_"
    )


def _dispatched(function: Any, name: str, /, *given: Any, **kwargs: object) -> object:
    """Dispatch a call to our implementation, wherever among its arguments the traced values are."""
    args = list(given)
    if _is_rewritten(function):
        return (rewritten(getattr(function, "_implementation", function), True) or function)(*args, **kwargs)
    if type(function).__hash__ is None:  # a poly1d
        return function(*args, **kwargs)
    if name in _SEQUENCES and args and isinstance(args[0], list | tuple):
        args[0] = list(map(_lifted, args[0])) if name != "block" else args[0]
    elif isinstance(function, np.ufunc) or isinstance(getattr(function, "__self__", None), np.ufunc):
        args = [x if name == "at" and k == 1 and type(x) is tuple else _lifted(x) for k, x in enumerate(args)]
    elif function in REGISTRY and args and function not in _ONE_FOR_EACH_AXIS:
        args[0] = _lifted(args[0])
    everything = [*args, *kwargs.values(), *(args[0] if args and isinstance(args[0], list) else ())]
    if any(getattr(type(x), "_wraps_arrays", False) for x in everything) or function not in REGISTRY:
        try:
            return function(*args, **kwargs)
        except Exception as error:  # a function that does not dispatch may have failed on a traced array
            if not state.refusal and _is_harmless(effects_of(function, args, kwargs)):
                explain(error, function, args, kwargs)
            raise
    if REGISTRY[function].role == "handles" and args and is_plain(args[0]):
        args[0] = asarray(args[0])
    kwargs.pop("like", None)
    return TracedArray(np.zeros(())).__array_function__(function, (), args, kwargs)


def _with_targets(function: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> object:
    """The general case of a NumPy call. Plain arrays that it writes to are replaced by their promotions."""
    name = getattr(function, "__name__", "")
    args, kwargs = with_out_by_name(function, args, kwargs)
    if (effects := effects_of(function, args, kwargs) or (PURE if _is_rewritten(function) else None)) is None:
        return unhooked(function, exposed(args), exposed(kwargs), None)
    targets = {id(x): x for x in effects.writes if is_plain(x)}
    rows = lists.as_array if name not in _SEQUENCES else lists.expand
    if name in _SEQUENCES and args and lists.usable_rows(args[0]) and not targets:
        stack = lists.as_array(args[0])
        if type(stack) is not list and (joined := _rows_joined(name, stack, *args[1:], **kwargs)) is not None:
            return joined

    def each(change: Callable[[Any], object]) -> tuple[list[Any], dict[str, Any]]:
        options = {
            key: tuple(map(change, x)) if key == "out" and type(x) is tuple else change(x) for key, x in kwargs.items()
        }
        return list(map(change, args)), options

    args, kwargs = each(lambda x: x if id(x) in targets else as_callback(exposed(as_array(x, name), rows)))
    given = [*args, *kwargs.values()]
    traced = is_traced_data(given) or (any(map(is_cupy, targets.values())) and holds_traced(given))
    if any(function is own for own in _WITH_CALLBACKS) and not traced and reaches_traced(given):
        traced, args = True, [asarray(x) if is_plain(x) else x for x in args]
    homes = {key: promotion.written(x, traced) for key, x in targets.items()}
    args, kwargs = each(lambda x: homes.get(id(x), x))
    effects = effects._replace(writes=tuple(x for x in effects.writes if id(x) not in targets))
    if traced or any(map(is_handle, homes.values())):
        ours = functools.partial(
            unhooked, functools.partial(_dispatched, function, name), args, kwargs, effects, function
        )
        result = ours() if targets else hosting.or_on_host(ours, function, args, kwargs, effects)
    else:
        result = unhooked(function, args, kwargs, effects)
    for key, target in targets.items():
        promotion.rest(target)
        result = target if result is homes[key] else result
    return result


def _is_harmless(effects: Effects | None) -> bool:
    return effects is not None and not effects.writes and effects.world is World.NONE


def reads_nothing(name: str) -> bool:
    """Whether the NumPy function of this name may not need its array's elements: it makes a view, or reads the
    shape."""
    return name in _VIEWS or name in _OF_THE_SHAPE


def numpy_call(function: Function) -> Function:
    name = getattr(function, "__name__", "")
    is_ufunc = isinstance(function, np.ufunc)
    owner = getattr(function, "__self__", None)
    is_stateless = bool(name) and (owner is None or heap.is_leaf(owner) or isinstance(owner, type))
    reads = not reads_nothing(name)
    dispatches = (
        function.__name__ in REGISTRY if is_ufunc else hasattr(function, "_implementation") and function in REGISTRY
    )

    def call(*args: object, **kwargs: object) -> object:
        kinds = {*map(type, args), *map(type, kwargs.values())} if kwargs else set(map(type, args))
        if is_stateless and kinds <= _OPTIONS_AND_ARRAYS and _is_harmless(effects_of(function, args, kwargs)):
            if kinds <= _OPTIONS and dispatches and args and type(args[0]) is TracedArray:
                return carried(function, args, function(*args, **kwargs)) if is_ufunc else function(*args, **kwargs)
            if reads and not kwargs and (is_ufunc or TracedArray not in kinds) and str not in kinds:
                seen = [promotion.read(x) if type(x) is np.ndarray else x for x in args]
                if all(x.dtype != object for x in args if type(x) is np.ndarray):
                    if is_ufunc and (dispatches or TracedArray not in map(type, seen)):
                        return carried(function, args, allocated_within([function(*seen)]))
                    if TracedArray not in map(type, seen):
                        return allocated_within([function(*seen)])
        for k, arg in enumerate(args):
            if type(arg) is TaggedUnion:
                return split(arg, lambda option, k=k: call(*args[:k], option, *args[k + 1 :], **kwargs))  # type: ignore[misc]
        parts = args[0] if name in _SEQUENCES and args and isinstance(args[0], list | tuple) else ()
        for k, part in enumerate(parts):
            if type(part) is TaggedUnion:
                return split(part, lambda one, k=k: call([*parts[:k], one, *parts[k + 1 :]], *args[1:], **kwargs))  # type: ignore[misc]
        if tables.are_among(args, kwargs) and tables.needs_tracing(args, kwargs):
            is_pure = _is_harmless(effects_of(function, args, kwargs))
            if (result := tables.numpy_call(function, is_pure, args, kwargs)) is not NotImplemented:
                return result
            args, kwargs = tables.without_labels((args, kwargs))
        if subclasses.needs_tracing(*args, *kwargs.values()):
            return subclasses.function_call(function, args, kwargs)
        if (result := _overridden(function, [*args[:1], *parts], args, kwargs)) is not NotImplemented:
            return result
        may_not_read = args and is_plain(args[0]) and not reads
        if may_not_read and (result := _without_reading(function, name, args, kwargs)) is not NotImplemented:
            return result
        return _with_targets(function, args, kwargs)

    return call


def _overridden(function: Any, first: list[Any], args: Sequence[Any], kwargs: dict[str, Any]) -> object:
    """Call the ``__array_ufunc__`` or ``__array_function__`` of the one user's class that overrides a call, with hooks.

    NumPy would call it without. A function dispatches on its ``first`` arrays, and a ufunc on all of them.
    """
    is_ufunc = isinstance(function, np.ufunc)
    protocol = "__array_ufunc__" if is_ufunc else "__array_function__"
    is_dispatched = len(args) == function.nin if is_ufunc else hasattr(function, "_implementation")
    is_dispatched &= "out" not in kwargs
    everything = [x for x in (*first, *args, *kwargs.values()) if hasattr(type(x), protocol)] if is_dispatched else []
    kinds = tuple(dict.fromkeys(np.ndarray if type(x) in (TracedArray, RunTimeArray) else type(x) for x in everything))
    if len(others := [kind for kind in kinds if kind is not np.ndarray]) != 1 or issubclass(others[0], np.ndarray):
        return NotImplemented
    own = next((x for x in (args if is_ufunc else first) if type(x) is others[0]), None)
    if not is_users(getattr(type(own), protocol, None)) or not (method := special(own, protocol)):
        return NotImplemented
    return (
        method(own, function, "__call__", *args, **kwargs) if is_ufunc else method(own, function, kinds, args, kwargs)
    )


def _without_reading(function: Function, name: str, args: Sequence[Any], kwargs: dict[str, object]) -> object:
    """Call a view or shape function on the plain array, even if promoted. NotImplemented if it needs the elements."""
    if holds_traced([*args[1:], *kwargs.values()]):
        return NotImplemented
    with np.errstate(invalid="ignore"):  # a copy of stale memory is discarded below
        result = allocated_within([function(*args, **kwargs)])
    is_view = is_plain(result) and owner_of(result) is owner_of(args[0])
    is_view |= name == "view"
    return result if is_view or name in _OF_THE_SHAPE else NotImplemented


def _is_class_of_arrays(x: object) -> bool:
    return isinstance(x, type) and issubclass(x, np.ndarray) and x is not np.ndarray


def array_method(array: np.ndarray, name: str) -> Function:
    def call(*args: object, **kwargs: object) -> object:
        method = getattr(np.ndarray, name)
        if name == "view" and promotion.is_awake(array) and any(map(_is_class_of_arrays, [*args, *kwargs.values()])):
            return subclasses.view(array, *args, **kwargs)
        if name in _VIEWS and (view := _without_reading(method, name, (array, *args), kwargs)) is not NotImplemented:
            return view
        if any(type(arg) is TaggedUnion for arg in args):
            args = tuple(settled(arg) if type(arg) is TaggedUnion else arg for arg in args)
        (_, *given), kwargs = with_out_by_name(method, (array, *args), kwargs)
        effects = effects_of(method, (array, *given), kwargs)
        if effects is None or not hasattr(TracedArray, name):
            if (held := promotion.read(array)) is not array:
                return resolved(attribute(held, name))(*given, **kwargs)
            return unhooked(getattr(array, name), exposed(given), exposed(kwargs), effects)
        if is_plain(kwargs.get("out")) and name in _AS_FUNCTIONS:
            return numpy_call(getattr(np, name))(array, *given, **kwargs)
        traced = is_traced_data(exposed([*given, *kwargs.values()], lists.as_array))
        held = promotion.read(array) if name != "fill" else array
        if any(x is array for x in effects.writes) and kwargs.get("out") is not array:
            held = promotion.written(array, traced)
            effects = effects._replace(writes=tuple(x for x in effects.writes if x is not array))
        elif traced and held is array and dtype_kind(array.dtype) in "biufc":
            held = asarray(array)
        if held is not array:
            result = resolved(getattr(held, name))(*given, **kwargs)
            promotion.rest(array)
            return result
        return unhooked(getattr(array, name), exposed(given, lists.as_array), exposed(kwargs), effects)

    return call


def traced_method(method: MethodType, plainly: Function) -> Function:
    """Wrap a handle's method so that its ``out`` may be a plain array."""
    if (name := _METHOD_NAMES.get(method.__func__)) is None:
        return plainly

    def call(*args: object, **kwargs: object) -> object:
        if is_plain(kwargs.get("out")) or any(map(is_plain, args[1:])):
            return numpy_call(getattr(np, name))(method.__self__, *args, **kwargs)
        return plainly(*args, **kwargs)

    return call


def unless(original: Function, applies: Callable[..., bool]) -> Callable[[Function], Function]:
    """A decorator that replaces a NumPy function for the calls whose arguments satisfy ``applies``."""
    general = numpy_call(original)

    def register(function: Function) -> Function:
        ours = Implementation(original.__name__, function)

        def call(*args: object, **kwargs: object) -> object:
            args = (as_array(args[0]), *args[1:]) if args else args
            if original is np.array and args and type(args[0]) is list and Digest in map(type, args[0]):
                return derived(lambda *items: original(items, *args[1:], **kwargs), *args[0])  # type: ignore[call-overload]
            if subclasses.needs_tracing(*args[:1]):
                return general(*args, **kwargs)
            is_plain = not local.now.has_stand_ins and collections.deque not in map(type, args)
            seen = args if is_plain or any(type(x) is TaggedUnion for x in args) else [_seen(x) for x in args]
            if not args or not applies(*seen, **kwargs):
                return general(*args, **kwargs)
            result = invoke(ours, seen, kwargs)
            if kwargs:
                require_valid(original, seen, kwargs, result)
            return result

        replaces(original)(call)
        return function

    return register


def _seen(x: Any) -> object:
    x = lists.as_array(x) if lists.usable_rows(x) else x
    if type(x) is collections.deque:
        return list(x)
    return current(x) if is_plain(x) and promotion.is_awake(x) else x


def _is_data(x: object, dtype: DTypeLike | None = None, *args: object, **kwargs: object) -> bool:
    is_array = type(x) in (TracedArray, RunTimeArray, DenseMatrix) or (
        isinstance(x, list | tuple) and is_traced_data(exposed(x))
    )
    return is_array and (dtype is None or np.dtype(dtype) != object)


def _is_traced_array(x: object, *args: object, **kwargs: object) -> bool:
    return type(x) is TracedArray


def _converter(original: Function, copy: bool | None, ndmin: int = 0, order: str = "K") -> None:
    @unless(original, _is_data)
    def convert(
        x: Any,
        dtype: Any = None,
        *rest: str,
        subok: bool = False,
        like: object = None,
        device: object = None,
        **options: Any,
    ) -> object:
        options = {"copy": copy, "ndmin": ndmin, "order": order, **dict(zip(["order"], rest, strict=False)), **options}
        if type(x) is DenseMatrix:
            array = convert(x.data, dtype, **options)
            return DenseMatrix(array) if subok or original is np.asanyarray else array
        if type(x) is RunTimeArray:
            return x.astype(dtype) if dtype is not None and dtype != x.dtype else x.copy() if options["copy"] else x
        if options["copy"] is True and type(x) is TracedArray and not is_traced_array(x):
            return allocated(original(x, dtype, **options))
        require_current([x := exposed(x)] * (type(x) is not TracedArray), original.__name__)
        return traced_array(x, dtype, **{**options, "order": options["order"] or "K"})


_converter(np.array, True)
_converter(np.asarray, None)
_converter(np.asanyarray, None)
_converter(np.ascontiguousarray, None, 1, "C")
_converter(np.asfortranarray, None, 1, "F")


@unless(np.asarray_chkfinite, _is_data)
def _finite_array(a: object, dtype: DTypeLike | None = None, order: str | None = None) -> Array:
    array = resolved(np.asarray)(a, dtype, order)
    message = "array must not contain infs or NaNs"
    require(asvalue(np.isfinite(array).all()), lambda batch_index: ValueError(message + in_batch(batch_index)))
    return array


@unless(np.lib.stride_tricks.as_strided, _is_traced_array)
def _as_strided(x: Array, shape: Shape | None = None, strides: Shape | None = None, **_: object) -> Array:
    """Return a read-only copy, since a traced array has no memory to share."""
    shape, steps = x.shape if shape is None else shape, x.strides if strides is None else strides
    places = sum(index * step for index, step in zip(np.indices(shape), steps, strict=True)) + np.zeros(shape, int)
    if not x.flags.c_contiguous or np.any((places % x.itemsize != 0) | (places < 0) | (places >= x.nbytes)):
        raise refuse("calls as_strided beyond the elements of a contiguous traced array; use sliding_window_view")
    view: Any = np.broadcast_to(x.ravel()[places // x.itemsize], shape)
    view.storage.pair(x.storage)  # type: ignore[attr-defined]
    return view


def _has_traced_shape(shape: object, *args: object, **kwargs: object) -> bool:
    return any(map(is_unknown_array, shape if isinstance(shape, list | tuple) else [shape]))


def _full(shape: Integer | Sequence[Integer], fill_value: object, dtype: DTypeLike | None = None) -> RunTimeArray:
    return functions.filled(shape if isinstance(shape, list | tuple) else [shape], fill_value, dtype)


unless(np.full, _has_traced_shape)(_full)
for _function, _number in ((np.zeros, 0), (np.empty, 0), (np.ones, 1)):
    unless(_function, _has_traced_shape)(lambda shape, dtype=float, number=_number: _full(shape, number, dtype))


@unless(np.arange, lambda *args, **kwargs: any(is_unknown_array(x) and x.dtype.kind in "iu" for x in args[:2]))
def _arange(*args: Integer | None, dtype: DTypeLike | None = None) -> RunTimeArray:
    part = slice(*args)
    start = 0 if part.start is None else integer(part.start)
    return functions.arange(start, integer(part.stop), operator.index(1 if part.step is None else part.step), dtype)


def _is_mask(x: Any, *others: object) -> bool:
    return not others and is_unknown_array(x) and bool(x.ndim)


unless(np.nonzero, _is_mask)(subscripts.nonzero)
unless(np.where, _is_mask)(subscripts.nonzero)
unless(np.flatnonzero, _is_mask)(lambda a: subscripts.nonzero(a.ravel())[0])
unless(np.extract, lambda condition, arr: _is_mask(condition))(
    lambda condition, arr: subscripts.subscript(asarray(current(arr)).ravel(), condition.ravel() != 0)  # type: ignore[arg-type]
)
for _type in {np.dtype(code).type for code in "?bhilqBHILQefdFD"}:
    unless(_type, lambda *parts: is_traced_data(parts))(
        lambda x, *, dtype=_type: asarray(x, dtype)[()] if not np.ndim(x) else traced_array(x, dtype)
    )


@replaces(np.ndarray.__new__)
def _new_array(cls: Any, shape: Any, dtype: Any = float, buffer: Any = None, *rest: Any, **options: Any) -> Array:
    """``ndarray.__new__``. With a traced array as its buffer, the result is a view of that."""
    if not subclasses.has_traced([buffer]):
        return unhooked(np.ndarray.__new__, [cls, shape, dtype, buffer, *rest], options, PURE)
    if rest or options or np.dtype(dtype) != buffer.dtype or not buffer.flags.c_contiguous:
        raise refuse("reinterprets the bytes of an array that holds traced values; use view or astype")
    flat = resolved(np.reshape)(resolved(np.asarray)(buffer), -1)
    return subclasses.viewed_as(flat[: np.prod(shape, dtype=int)].reshape(shape), cls, None)


@replaces(np.seterr)
def _set_error_handling(*args: Any, **kwargs: Any) -> object:
    will_write(ErrorHandling())
    return allocated(np.seterr(*args, **kwargs))


unless(np.from_dlpack, lambda x, **options: not options and (is_plain(x) or type(x) is TracedArray))(lambda x: x[...])


@replaces(np.fromiter)
def _from_iterable(iter: Iterable[object], dtype: DTypeLike, count: int = -1, *, like: object = None) -> UserArray:
    items = list(itertools.islice(iterate(iter), None if count < 0 else count))
    if len(items) < count:
        raise ValueError(f"iterator too short: Expected {count} but iterator had only {len(items)} items.")
    return traced_array(items, dtype) if is_traced_data(items) else allocated(np.fromiter(items, dtype, count))
