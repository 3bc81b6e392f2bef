"""Subclasses of ``ndarray`` that hold traced values.

Such an array is a real instance whose memory is promoted, so its type, attributes and Python methods are its own.
What NumPy would do with it in C is done here: on its plain view, with the protocols of subclasses called with hooks.
"""

import functools
import inspect
import operator
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from flatgrad.ad.core import refuse
from flatgrad.ad.core.device import is_traced
from flatgrad.ad.numpy.extents import RunTimeArray
from flatgrad.ad.numpy.handle import TracedArray
from flatgrad.ad.python.memory import promotion
from flatgrad.ad.python.memory.mutation import is_traced_data
from flatgrad.ad.python.memory.session import allocated
from flatgrad.ad.python.memory.views import is_subclass, plain_view
from flatgrad.ad.python.methods import is_staged, resolved, special, takes_hooks
from flatgrad.ad.python.rewriting import HOOKS, rewritten

Function = Callable[..., Any]
UFUNCS = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "truediv": np.true_divide, "floordiv": np.floor_divide,
    "mod": np.remainder, "pow": np.power, "matmul": np.matmul, "lshift": np.left_shift, "rshift": np.right_shift,
    "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "lt": np.less, "le": np.less_equal,
    "gt": np.greater, "ge": np.greater_equal, "eq": np.equal, "ne": np.not_equal, "neg": np.negative,
    "pos": np.positive, "invert": np.invert, "abs": np.absolute,
}  # fmt: skip
# The methods that give an array of the same class, those that give something plain, and those that NumPy has in Python.
_KEEP_THE_CLASS = "reshape ravel transpose swapaxes squeeze diagonal copy astype flatten repeat take __getitem__"
_PLAIN = "fill item tolist nonzero __setitem__ __float__ __int__ __bool__ __complex__ __index__ __len__ __format__"
_IN_PYTHON = {"max": "_amax", "min": "_amin"} | {n: f"_{n}" for n in "sum prod any all mean var std clip".split()}  # noqa: SIM905
_HARMLESS = """__new__ __init__ __array_finalize__ __array_priority__ __doc__ __module__ __hash__ __repr__ __str__
__format__ __reduce__ __reduce_ex__ __getstate__ __setstate__ __copy__ __deepcopy__"""
_ACCUMULATE = {"cumsum": np.add, "cumprod": np.multiply}


def _parts(things: Iterable[Any]) -> list[Any]:
    return [part for x in things for part in (_parts(x) if type(x) in (list, tuple) else [x])]


def holds_traced(x: Any) -> bool:
    return promotion.is_awake(x) if isinstance(x, np.ndarray) and x.dtype != object else is_traced_data(x)


def meet(*things: object) -> bool:
    """Whether a subclass is among these operands, and so is a traced value."""
    parts = _parts(things)
    return any(map(is_subclass, parts)) and any(type(x) is TracedArray or holds_traced(x) for x in parts)


def _bare(x: Any) -> Any:
    return type(x)(map(_bare, x)) if type(x) in (list, tuple) else plain_view(x) if is_subclass(x) else x


def _on_views(function: Function, args: Sequence[object], kwargs: dict[str, Any]) -> Any:
    return resolved(function)(*_bare(list(args)), **{name: _bare(x) for name, x in kwargs.items()})


def _in_memory(x: Any) -> np.ndarray:
    """A plain array that stands for this array or number."""
    if type(x) is RunTimeArray:
        x = x.specialised("makes a subclass of ndarray of")
    if type(x) is not TracedArray:
        return x if type(x) is np.ndarray else allocated(np.asarray(x))
    return promotion.memory_for(x) if is_traced(x.value) or not x.scalar else allocated(np.array(x.value))


def viewed_as(x: Any, cls: Any, template: object = None) -> Any:
    """``x.view(cls)``, with the attributes that it takes from ``template``, which by default is ``x``."""
    if cls is np.ndarray:
        return _bare(x)
    memory = _in_memory(_bare(x))
    made = allocated(np.ndarray.view(memory, cls))
    if takes_hooks(cls.__array_finalize__):
        getattr(made, "__dict__", {}).clear()  # NumPy has called it already, without hooks
        resolved(cls.__array_finalize__)(made, memory if template is None and not is_subclass(x) else _or(template, x))
    return made


def _or(first: object, second: object) -> object:
    return second if first is None else first


def view(x: Any, dtype: Any = None, type: Any = None) -> Any:
    """``ndarray.view``."""
    if inspect.isclass(dtype) and issubclass(dtype, np.ndarray):
        dtype, type = None, dtype
    if dtype is not None and dtype != x.dtype:
        raise refuse("reinterprets the bytes of an array that holds traced values; convert it with astype")
    return viewed_as(x, type or x.__class__) if is_subclass(x) or type not in (None, np.ndarray) else x[...]


def _overriding(operands: Iterable[Any], name: str) -> list[Any]:
    """Those that NumPy would ask, in its order: from left to right, but a class before its bases."""
    found: list[Any] = []
    for x in filter(is_subclass, operands):
        if getattr(type(x), name) is not getattr(np.ndarray, name) and type(x) not in map(type, found):
            found.insert(next((k for k, other in enumerate(found) if isinstance(x, type(other))), len(found)), x)
    return found


def _protocol(x: object, name: str) -> Function:
    if (method := special(x, name)) is None:
        raise refuse(f"passes a traced value to {type(x).__name__}.{name}, which has no source")
    return functools.partial(method, x)


def _wrapped(result: Any, like: Any, context: object) -> Any:
    if type(like).__array_wrap__ is np.ndarray.__array_wrap__:
        return viewed_as(result, type(like), like)
    return _protocol(like, "__array_wrap__")(_in_memory(result), context, not np.ndim(result))


def ufunc_call(ufunc: np.ufunc, method: str, inputs: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if method == "__call__" and len(inputs) > ufunc.nin:
        inputs, kwargs = inputs[: ufunc.nin], {**kwargs, "out": tuple(inputs[ufunc.nin :])}
    elif method in ("reduce", "accumulate"):
        names = ("axis", "dtype", "out", "keepdims", "initial", "where")
        given = {name: x for name, x in zip(names, inputs[1:], strict=False) if x is not np._NoValue}
        inputs, kwargs = inputs[:1], {**kwargs, **given}
    outs = kwargs.pop("out", None)
    outs = outs if type(outs) is tuple else () if outs is None or outs is ... else (outs,)
    kwargs |= {"out": outs} if outs else {}
    if asked := _overriding([*inputs, *outs], "__array_ufunc__"):
        for x in asked:
            if (result := _protocol(x, "__array_ufunc__")(ufunc, method, *inputs, **kwargs)) is not NotImplemented:
                return result
        raise TypeError(f"operand type(s) all returned NotImplemented from __array_ufunc__({ufunc!r}, {method!r})")
    is_plain = not kwargs.pop("subok", True)
    kwargs |= {"out": outs[0]} if len(outs) == 1 else {}
    found = _on_views(ufunc if method == "__call__" else getattr(ufunc, method), inputs, kwargs)
    if method == "at":
        return None
    like = max(filter(is_subclass, inputs), key=operator.attrgetter("__array_priority__"), default=None)
    if like is not None and like.__array_priority__ < 0 and any(type(x) is not np.ndarray for x in _bare(list(inputs))):
        raise refuse(f"passes a traced value beside a {type(like).__name__}, which has a negative priority")
    results = []
    for k, result in enumerate(found if type(found) is tuple else [found]):
        context = (ufunc, (*inputs, *outs), k) if method == "__call__" else None
        if k < len(outs) and (out := outs[k]) is not None:
            is_own = is_subclass(out) and type(out).__array_wrap__ is not np.ndarray.__array_wrap__
            results.append(_protocol(out, "__array_wrap__")(out, context, False) if is_own else out)
        else:
            results.append(result if like is None or is_plain else _wrapped(result, like, context))
    return tuple(results) if type(found) is tuple else results[0]


def _sample(x: Any) -> Any:
    """Plain numbers in an object of the same class, shape and dtype. A matrix is positive definite."""
    if type(x) in (list, tuple):
        return type(x)(map(_sample, x))
    if not (is_subclass(x) or holds_traced(x) or type(x) is TracedArray):
        return x
    numbers = np.zeros(x.shape, x.dtype)
    if x.dtype.kind in "fc":
        numbers += np.eye(*x.shape[-2:]) if x.ndim > 1 else 1
    return np.ndarray.view(numbers, type(x)) if is_subclass(x) else numbers[()]


def _as_on_samples(source: Function, found: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """What has been ``found`` on plain views, in the classes that a call on samples gives."""
    samples, options = _sample(list(args)), {name: _sample(x) for name, x in kwargs.items()}
    pairs = list(zip(_parts([*args, *kwargs.values()]), _parts([*samples, *options.values()]), strict=True))
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        try:
            result = source(*samples, **options)
        except Exception as error:
            raise refuse(f"passes a traced value and a subclass of ndarray to {source.__name__}") from error

    def in_class(own: Any, sample: Any) -> Any:
        if isinstance(sample, list | tuple):
            return getattr(type(own), "_make", type(own))(map(in_class, own, sample))
        if not is_subclass(sample):
            return own
        like, its = next((pair for pair in pairs if pair[1] is sample), None) or next(
            pair for pair in pairs if type(pair[1]) is type(sample)
        )
        return like if its is sample else viewed_as(own, type(like), like)

    return in_class(found, result)


def _overrides(cls: Any) -> bool:
    """Whether NumPy's Python may find that this class does something else than ``ndarray``."""
    names = {name for base in cls.__mro__ if base not in np.ndarray.__mro__ for name in vars(base)}
    return bool(names.intersection(dir(np.ndarray)).difference(_HARMLESS.split()))


def _by_default(function: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """NumPy's Python runs with hooks, if the class may take part in it."""
    source: Any = getattr(function, "_implementation", function)
    takes_part = any(_overrides(type(x)) for x in _parts([*args, *kwargs.values()]) if is_subclass(x))
    is_opened = hasattr(source, "__code__") and (takes_part or source is function)
    if is_opened and (hooked := rewritten(source, is_staged())):
        return hooked(*args, **kwargs)
    if takes_part and isinstance(function, type):
        raise refuse(f"passes a subclass of ndarray that holds traced values to {function.__name__}")
    return _as_on_samples(source, _on_views(function, args, kwargs), args, kwargs)


def function_call(function: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Of one of NumPy's functions."""
    if isinstance(ufunc := getattr(function, "__self__", function), np.ufunc):
        return ufunc_call(ufunc, "__call__" if ufunc is function else function.__name__, args, kwargs)
    operands = _parts([*args, *kwargs.values()])
    if not hasattr(function, "_implementation") or not (asked := _overriding(operands, "__array_function__")):
        return _by_default(function, args, kwargs)
    types = tuple(
        dict.fromkeys(type(x) if is_subclass(x) else np.ndarray for x in operands if np.ndim(x) or is_subclass(x))
    )
    for x in asked:
        if (result := _protocol(x, "__array_function__")(function, types, tuple(args), kwargs)) is not NotImplemented:
            return result
    raise TypeError(
        f"no implementation found for 'numpy.{function.__name__}' on types that implement __array_function__"
    )


def _operator(array: Any, name: str, *others: object) -> Any:
    if name in UFUNCS:
        return ufunc_call(UFUNCS[name], "__call__", (array, *others), {})
    if name[0] == "r":
        return ufunc_call(UFUNCS[name[1:]], "__call__", (*others, array), {})
    return ufunc_call(UFUNCS[name[1:]], "__call__", (array, *others), {"out": (array,)})


def method(array: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    """``ndarray``'s own, on an instance of a subclass."""
    hooks, short = HOOKS[is_staged()], name.strip("_")
    if name.startswith("__") and (short in UFUNCS or (short[0] in "ri" and short[1:] in UFUNCS)):
        return _operator(array, short, *args)
    if name == "view":
        return view(array, *args, **kwargs)
    if name == "__array_ufunc__":
        is_asked = _overriding([*args[2:], *kwargs.get("out", ())], name)
        return NotImplemented if is_asked else ufunc_call(args[0], args[1], args[2:], kwargs)
    if name == "__array_function__":
        return _by_default(args[0], *args[2:])
    if name == "__array_wrap__":
        return args[0] if type(args[0]) is type(array) else viewed_as(args[0], type(array), array)
    if name == "__array_finalize__":
        return None
    if name in _IN_PYTHON and _overrides(type(array)):
        source = getattr(np._core._methods, _IN_PYTHON[name])  # type: ignore[attr-defined]
        return _by_default(source, [array, *args], kwargs)
    if name in _ACCUMULATE:
        options = {"axis": None, **dict(zip(("axis", "dtype", "out"), args, strict=False)), **kwargs}
        flat = method(array, "ravel") if options["axis"] is None else array
        return ufunc_call(_ACCUMULATE[name], "accumulate", [flat], {**options, "axis": options["axis"] or 0})
    if name in ("conj", "conjugate"):
        return ufunc_call(np.conjugate, "__call__", [array], {}) if array.dtype.kind == "c" else array
    plain = plain_view(array)
    if name not in f"{_KEEP_THE_CLASS} {_PLAIN}".split() or not kwargs.get("subok", True):
        if name.startswith("__") or _overriding([array], "__array_ufunc__"):
            raise refuse(f"calls {name} of a {type(array).__name__} with traced values; take its .view(np.ndarray)")
        found = _on_views(getattr(plain, name), args, kwargs)
        return _as_on_samples(getattr(np.ndarray, name), found, [array, *args], kwargs)
    if name == "__setitem__":
        return hooks.items_of(plain).__setitem__(*_bare(args))
    found = hooks.item(plain, *_bare(args)) if name == "__getitem__" else _on_views(getattr(plain, name), args, kwargs)
    is_number = not isinstance(found, np.ndarray | RunTimeArray) and getattr(found, "scalar", True)
    if found is plain and name == "astype":
        return array
    return found if is_number or name in _PLAIN.split() else viewed_as(found, type(array), array)


def attribute(array: Any, name: str) -> Any:
    """One that ``ndarray`` works out in C, of an instance that holds traced values."""
    if name in ("T", "mT", "real", "imag"):
        return viewed_as(HOOKS[is_staged()].attribute(plain_view(array), name), type(array), array)
    if name == "flat" and not _overrides(type(array)):
        return HOOKS[is_staged()].attribute(plain_view(array), name)
    if name in ("data", "ctypes", "flat", "__array_struct__"):
        raise refuse(f"takes .{name} of a {type(array).__name__} that holds traced values")
    return getattr(np.ndarray, name).__get__(array)
