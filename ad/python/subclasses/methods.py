"""``ndarray``'s own methods and attributes, on an instance of a subclass."""

from typing import Any

import numpy as np

from flatgrad.ad.core import refuse
from flatgrad.ad.numpy.extents import RunTimeArray
from flatgrad.ad.python.memory.exposure import key
from flatgrad.ad.python.memory.regions import forbid, forbid_irreversible, is_outside
from flatgrad.ad.python.memory.session import allocated, local
from flatgrad.ad.python.memory.views import plain_view
from flatgrad.ad.python.methods import is_staged, resolved
from flatgrad.ad.python.rewriting import HOOKS
from flatgrad.ad.python.subclasses.functions import by_default
from flatgrad.ad.python.subclasses.instances import Function, bare, on_views, overriding, view, viewed_as
from flatgrad.ad.python.subclasses.ufuncs import UFUNCS, operate, ufunc_call

# The methods that return the same class, those that return something plain, and those that NumPy writes in Python.
_KEEP_THE_CLASS = "reshape ravel transpose swapaxes diagonal copy astype flatten repeat take __getitem__"
_PLAIN = "fill item tolist nonzero __setitem__ __float__ __int__ __bool__ __complex__ __index__ __len__ __format__"
_IN_PYTHON = {"max": "_amax", "min": "_amin"} | {n: f"_{n}" for n in "sum prod any all mean var std clip".split()}  # noqa: SIM905
_ACCUMULATE = {"cumsum": np.add, "cumprod": np.multiply}


def _operator(array: Any, name: str, *others: object) -> Any:
    if name in UFUNCS:
        return operate(name, array, *others)
    return operate(name[1:], *others, array) if name[0] == "r" else operate(name[1:], array, *others, in_place=True)


def _trace(array: Any, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None, out: Any = None) -> Any:
    total = ufunc_call(np.add, "reduce", [method(array, "diagonal", offset, axis1, axis2), -1, dtype, out], {})
    return total if np.ndim(total) else HOOKS[is_staged()].item(bare(total), ())


def _ufunc_protocol(array: Any, ufunc: np.ufunc, name: str, *inputs: object, **kwargs: Any) -> Any:
    is_asked = overriding([*inputs, *kwargs.get("out", ())], "__array_ufunc__")
    return NotImplemented if is_asked else ufunc_call(ufunc, name, inputs, kwargs)


def _set_layout(array: np.ndarray, change: Function) -> None:
    """Change the shape or the flags of one array object. Its memory, promoted or not, is unaffected."""
    if is_outside(array):
        forbid("changes the shape or the flags of an array in place")
    if local.transaction and local.transaction.is_shared(array):
        forbid_irreversible("changes the shape or the flags of an outer array")
    change()


def set_shape(array: np.ndarray, shape: object) -> None:
    _set_layout(array, lambda: np.ndarray.shape.__set__(array, key(shape)))  # type: ignore[attr-defined]


_METHODS: dict[str, Function] = {
    "view": view,
    "trace": _trace,
    "conj": lambda x: ufunc_call(np.conjugate, "__call__", [x], {}) if x.dtype.kind == "c" else x,
    "setflags": lambda x, *args, **kwargs: _set_layout(x, lambda: np.ndarray.setflags(x, *args, **kwargs)),
    "__copy__": lambda x: method(x, "copy", "K"),
    "__deepcopy__": lambda x, memo: method(x, "copy", "K"),
    "__array__": lambda x, *args, **kwargs: resolved(np.asarray)(plain_view(x), *args, **kwargs),
    "__array_finalize__": lambda x, source: None,
    "__array_function__": lambda x, function, types, args, kwargs: by_default(function, args, kwargs),
    "__array_ufunc__": _ufunc_protocol,
    "__array_wrap__": lambda x, array, *_: array if type(array) is type(x) else viewed_as(array, type(x), x),
}
_METHODS["conjugate"] = _METHODS["conj"]


def method(array: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    hooks, short = HOOKS[is_staged()], name.strip("_")
    if name.startswith("__") and (short in UFUNCS or (short[0] in "ri" and short[1:] in UFUNCS)):
        return _operator(array, short, *args)
    if name in _METHODS:
        return _METHODS[name](array, *args, **kwargs)
    if name in _IN_PYTHON:
        return by_default(getattr(np._core._methods, _IN_PYTHON[name]), [array, *args], kwargs)  # type: ignore[attr-defined]
    if name in _ACCUMULATE:
        options = {"axis": None, **dict(zip(("axis", "dtype", "out"), args, strict=False)), **kwargs}
        flat = method(array, "ravel") if options["axis"] is None else array
        return ufunc_call(_ACCUMULATE[name], "accumulate", [flat], {**options, "axis": options["axis"] or 0})
    plain = plain_view(array)
    if name not in f"{_KEEP_THE_CLASS} {_PLAIN}".split() or not kwargs.get("subok", True):
        return by_default(getattr(np.ndarray, name), [array, *args], kwargs)
    if name == "__setitem__":
        return hooks.items_of(plain).__setitem__(bare(args[0]), args[1])
    found = hooks.item(plain, *bare(args)) if name == "__getitem__" else on_views(getattr(plain, name), args, kwargs)
    is_number = not isinstance(found, np.ndarray | RunTimeArray) and getattr(found, "scalar", True)
    if found is plain and name == "astype":
        return array
    return found if is_number or name in _PLAIN.split() else viewed_as(found, type(array), array)


def attribute(array: Any, name: str) -> Any:
    """An attribute that ``ndarray`` computes in C."""
    if name in ("T", "mT", "real", "imag"):
        return viewed_as(HOOKS[is_staged()].attribute(plain_view(array), name), type(array), array)
    if name in ("data", "ctypes", "__array_struct__"):
        raise refuse(f"takes .{name} of a {type(array).__name__} that holds traced values")
    found = getattr(np.ndarray, name).__get__(array)
    return allocated(found) if name == "flat" else found
