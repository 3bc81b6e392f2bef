"""The hooks for attributes. They follow Python's look-up, and run descriptors and special methods with hooks."""

import contextlib
import functools
import itertools
import threading
import weakref
from types import (
    FunctionType,
    GetSetDescriptorType,
    MemberDescriptorType,
    MethodDescriptorType,
    ModuleType,
    SimpleNamespace,
    WrapperDescriptorType,
)
from typing import Any, NoReturn

import numpy as np

from flatgrad.ad import labelled
from flatgrad.ad.core import heap, refuse, state
from flatgrad.ad.core.dispatch import is_sparse
from flatgrad.ad.core.libraries import Author, author, is_library, is_traceable
from flatgrad.ad.numpy.extents import RunTimeArray
from flatgrad.ad.numpy.functions.shapes import require_known_layout
from flatgrad.ad.numpy.handle import ArrayFlags, TracedArray
from flatgrad.ad.python import subclasses, tables
from flatgrad.ad.python.access import as_data, if_bound, item, store_in_object, store_item, store_natively
from flatgrad.ad.python.control.branches import split
from flatgrad.ad.python.control.failures import raised
from flatgrad.ad.python.control.handlers import catching
from flatgrad.ad.python.control.spaces import TracedRange
from flatgrad.ad.python.control.statements import truth
from flatgrad.ad.python.memory import keys, promotion, scalars
from flatgrad.ad.python.memory.exposure import current
from flatgrad.ad.python.memory.mutation import will_change
from flatgrad.ad.python.memory.regions import forbid, will_write
from flatgrad.ad.python.memory.session import allocated, local
from flatgrad.ad.python.memory.slots import GENERATORS, UNBOUND, Attribute, static_attribute
from flatgrad.ad.python.memory.standins import Digest, StandIn, TaggedUnion
from flatgrad.ad.python.memory.unhooked import require_current
from flatgrad.ad.python.memory.views import is_any_plain, is_plain, is_subclass, owner_of
from flatgrad.ad.python.methods import resolved, special, takes_hooks

_NO_HOOKS = {int, float, str, list, dict, tuple}
_OF_THE_MEMORY = {"data", "ctypes", "__array_interface__", "__array_struct__"}
_OF_THE_SHAPE = ("shape", "ndim", "size", "dtype")
_READING_NOTHING = (
    FunctionType,
    MethodDescriptorType,
    WrapperDescriptorType,
    MemberDescriptorType,
    classmethod,
    staticmethod,
)
_PLAIN_SETTERS = tuple(cls.__setattr__ for cls in (object, type, ModuleType, SimpleNamespace, BaseException))


def _as_plain(array: Any, context: object = None, return_scalar: bool = False) -> Any:
    """``ndarray.__array_wrap__``."""
    plain = resolved(np.asarray)(array)
    return item(plain, ()) if return_scalar and not plain.ndim else plain


def _of_traced(owner: TracedArray, name: str) -> Any:
    """An attribute of a handle. A traced Python number has those of NumPy's scalars, unless a handler would notice."""
    state.layout_uses += name in ("flags", "strides")
    if name in ("flags", "strides"):
        require_known_layout(owner)
    if name == "__class__":
        return scalars.agreed(type, owner)
    if name in ("dtype", "itemsize", "nbytes") and scalars.is_mixed(owner):
        scalars.agreed(lambda x: np.asarray(x).dtype, owner)
    is_noticed = state.catching and issubclass(AttributeError, state.catching)
    if (is_noticed or not hasattr(TracedArray, name)) and not scalars.agreed(lambda x: hasattr(x, name), owner):
        try:
            return getattr(scalars.like(owner), name)
        except AttributeError as error:
            error.obj = None if owner.scalar else error.obj
            raise
    if name == "is_integer" and owner.scalar:
        return lambda: truth(owner % 1 == 0)
    if name == "__array_namespace__":
        return np.zeros(()).__array_namespace__
    if name == "__array_wrap__":
        return _as_plain
    if name == "ctypes" and type(owner.storage.value) is np.ndarray and not owner.steps and owner.stride is None:
        owner.storage.replace(own := owner.storage.value.copy())  # C may write to it
        return own.ctypes
    if not hasattr(TracedArray, name):
        raise refuse(f"takes .{name} of a traced value, which has none")
    return allocated(owner.flat) if name == "flat" else getattr(owner, name)


def _of_plain(owner: np.ndarray, name: str) -> Any:
    if name in _OF_THE_MEMORY:
        local.now.escaped.add(id(owner_of(owner)))
        return attribute(held, name) if (held := promotion.read(owner)) is not owner else getattr(owner, name)
    if name == "base" and local.reads and is_any_plain(owner.base) and local.reads.is_outer_array(owner):
        local.reads.pin_array(owner)
        local.reads.older.setdefault(id(owner.base), owner.base)
    if name == "flat" and type(owner) is not np.ndarray:  # CuPy's flatiter does not refer back to the array
        return owner.reshape(-1) if owner.flags.c_contiguous else promotion.read(owner).flat
    return getattr(owner, name)


def attribute(owner: Any, name: str) -> Any:
    """``owner.name``."""
    kind = type(owner)
    if kind in _NO_HOOKS:
        return getattr(owner, name)
    if kind is ModuleType:
        held = getattr(owner, name)
        found = local.reads.read_global(vars(owner), name) if local.reads else held
        return _if_assigned(owner, name, held if found is UNBOUND else found)
    if kind is TracedArray:
        return _of_traced(owner, name)
    if is_plain(owner):
        return _of_plain(owner, name)
    if kind is TaggedUnion:
        return split(owner, lambda option: attribute(option, name))
    if kind is Digest and name in ("hex", "encode", "tobytes"):
        return lambda *args, **kwargs: keys.derived(getattr(type(owner.plain), name), owner, *args, **kwargs)
    if isinstance(owner, StandIn):
        return getattr(owner.specialised(), name) if isinstance(owner, TracedRange) else owner.refuse()
    has_second_way = state.stage is not None and takes_hooks(static_attribute(kind, "__getattr__"))
    try:
        with catching(lambda: (AttributeError,)) if has_second_way else contextlib.nullcontext():
            method = special(owner, "__getattribute__")
            found = method(owner, name) if method else plain_attribute(owner, name)
        return local.reads.ask_again(owner, name, found) if local.reads and _is_computed_in_c(kind, name) else found
    except AttributeError:
        if method := special(owner, "__getattr__"):
            return method(owner, name)
        if static_attribute(kind, "__getattr__") is None:
            raise
    return _of_library(owner, name)


def _is_computed_in_c(kind: type, name: str) -> bool:
    """Whether C computes the attribute from hidden state, as for weak proxies, thread-locals and ctypes' numbers."""
    if issubclass(kind, (threading.local, *weakref.ProxyTypes)):
        return True
    return (
        type(static_attribute(kind, name)) is GetSetDescriptorType and is_library(kind.__module__) and name[:2] != "__"
    )


def stored(owner: object, name: str) -> object:
    """The stored attribute, read without running code, if any attribute may be assigned on some paths only."""
    return Attribute(owner, name).get() if local.now.unordered else None


def _if_assigned(owner: object, name: str, held: object) -> Any:
    def missing() -> NoReturn:
        raise AttributeError(f"{type(owner).__name__!r} object has no attribute {name!r}")

    return if_bound(held, missing) if type(held) is TaggedUnion else held


def plain_attribute(owner: Any, name: str) -> Any:
    """``object.__getattribute__``."""
    kind: Any = type(owner)
    found: Any
    if local.reads and (held := local.reads.lookup(owner, name)) is not UNBOUND:
        return _if_assigned(owner, name, held)
    if kind is super:
        found, owner, plainly = _in_super(owner, name), owner.__self__, functools.partial(getattr, owner, name)
    else:
        found, base = static_attribute(kind, name), type if isinstance(owner, type) else object
        getter = base.__getattribute__ if takes_hooks(kind.__getattribute__) else kind.__getattribute__
        plainly = functools.partial(getter, owner, name)
    descriptor = type(found)
    is_method = callable(found) and (
        descriptor.__name__ == "cython_function_or_method" or author(descriptor.__module__) is Author.FLATGRAD
    )
    if found is None or is_method or descriptor in _READING_NOTHING or not hasattr(descriptor, "__get__"):
        return _if_assigned(owner, name, plainly())
    if not hasattr(descriptor, "__set__") and kind is not super and name in getattr(owner, "__dict__", ()):
        return _if_assigned(owner, name, plainly())
    if isinstance(found, property) and takes_hooks(found.fget) and descriptor.__get__ is property.__get__:
        return resolved(found.fget)(owner)
    if descriptor is functools.cached_property and takes_hooks(found.func):
        store_attribute(owner, name, value := resolved(found.func)(owner), plainly=True)
        return value
    if method := special(found, "__get__"):
        return method(found, owner, type(owner))
    if descriptor is GetSetDescriptorType and is_subclass(owner) and subclasses.holds_traced(owner):
        return subclasses.attribute(owner, name) if found.__objclass__ is np.ndarray else plainly()
    is_stored = descriptor is GetSetDescriptorType and not is_any_plain(owner)
    if isinstance(owner, GENERATORS):
        require_current([owner], f"{kind.__name__}.{name}")
    if is_stored and local.reads and name not in ("__dict__", "__class__", "__name__"):
        local.reads.look([owner], opens=True)
    return plainly() if kind is super or is_stored else _of_library(owner, name)


def _of_library(owner: Any, name: str) -> Any:
    """An attribute that unhooked code computes. Unless it is simply a stored part, the object must not be stale."""
    if local.reads and name in _OF_THE_SHAPE and is_sparse(owner):
        local.reads.pin(owner)
    elif local.reads and not (name in _OF_THE_SHAPE and is_traceable(type(owner))):
        local.reads.look([owner], opens=True)
    if labelled.holds_traced(owner) and hasattr(type(owner), name):
        return tables.attribute(owner, name)
    if not local.now.has_stand_ins or type(owner) is RunTimeArray or isinstance(owner, tuple | type):
        return getattr(owner, name)
    found = getattr(own := current(owner), name)
    is_held = any(x is (owner_of(found) if is_any_plain(found) else found) for x in heap.reach([own], heap.is_code))
    if not is_held and name not in _OF_THE_SHAPE:
        require_current([own], f"{type(owner).__name__}.{name}")
    return found


def _in_super(proxy: Any, name: str) -> object:
    later = itertools.dropwhile(lambda cls: cls is not proxy.__thisclass__, proxy.__self_class__.__mro__)
    found = next((vars(cls)[name] for cls in list(later)[1:] if name in vars(cls)), None)
    return None if proxy.__self__ is proxy.__self_class__ else found


def _is_plain_store(kind: Any, found: object, plainly: bool) -> bool:
    """Whether a store only puts the value into the object's dict or slot."""
    is_frozen = getattr(getattr(kind, "__dataclass_params__", None), "frozen", False)
    is_plain_setter = plainly or is_frozen or kind.__setattr__ in _PLAIN_SETTERS
    return is_plain_setter and (type(found) is MemberDescriptorType or not hasattr(type(found), "__set__"))


def store_attribute(owner: Any, name: str, value: object, plainly: bool = False) -> None:
    """``owner.name = value``. With ``plainly``, as ``object.__setattr__`` does it."""
    kind: Any = type(owner)
    found, setter = static_attribute(kind, name), type.__setattr__ if isinstance(owner, type) else object.__setattr__
    store = setter if plainly else setattr
    is_frozen = getattr(getattr(kind, "__dataclass_params__", None), "frozen", False)
    if kind is TaggedUnion:
        split(owner, lambda option: store_attribute(option, name, value, plainly))
    elif type(value) is TaggedUnion and kind is TracedArray:
        split(value, functools.partial(store_attribute, owner, name))
    elif not plainly and not is_frozen and (method := special(owner, "__setattr__")):
        method(owner, name, value)
    elif isinstance(found, property) and takes_hooks(found.fset) and type(found).__set__ is property.__set__:
        resolved(found.fset)(owner, value)
    elif method := special(found, "__set__"):
        method(found, owner, value)
    elif is_plain(owner) and name in ("real", "imag", "flat"):
        store_item(getattr(owner, name), slice(None) if name == "flat" else ..., value)
    elif (
        name == "shape"
        and isinstance(owner, np.ndarray | TracedArray)
        and type(value) is tuple
        and value == owner.shape
    ):
        pass  # numpy.ma does this to every mask
    elif name == "shape" and isinstance(owner, np.ndarray) and found is np.ndarray.shape:
        subclasses.set_shape(owner, value)
    elif is_subclass(owner) and name in ("dtype", "strides") and promotion.is_awake(owner):
        raise refuse(f"sets the {name} of a {kind.__name__} that holds traced values; use astype")
    elif kind is ArrayFlags and name == "writeable":
        if owner.array.storage.stage is not state.stage:
            forbid("changes the flags of an array")
        owner.array.setflags(write=bool(value))
    elif kind in (TracedArray, RunTimeArray) and not hasattr(np.ndarray, name):
        raise raised(AttributeError(f"{resolved(type)(owner).__name__!r} object has no attribute {name!r}"))
    elif kind is TracedArray:
        if owner.scalar:
            scalars.require_allowed(lambda x: setattr(x, name, getattr(x, name)), owner)
        if name in ("dtype", "strides") and value != getattr(owner, name):
            raise refuse(f"sets the {name} of a traced array, which reinterprets its bytes; use astype or reshape")
        if name == "shape" and owner.storage.stage is not state.stage:
            forbid("changes the shape of an array in place")
        if name not in ("dtype", "strides"):
            setattr(owner, name, as_data(value))
    elif getattr(kind, "_wraps_arrays", False):
        store_in_object(owner, lambda own: setattr(own, name, as_data(value)), value)
    elif not plainly and labelled.is_table(owner) and tables.needs_tracing(owner, value):
        tables.store_attribute(owner, name, value)
    elif _is_plain_store(kind, found, plainly):
        will_write(Attribute(owner, name))
        store(owner, name, value)
    elif not plainly and isinstance(owner, dict) and static_attribute(kind, "__setattr__") is dict.__setitem__:
        store_natively(owner, name, value)
    else:
        store_in_object(owner, lambda own: store(own, name, value), value)


def delete_attribute(owner: Any, name: str, plainly: bool = False) -> None:
    found = static_attribute(type(owner), name)
    if type(owner) is TracedArray:
        scalars.require_allowed(delattr, owner, name)
    if not plainly and (method := special(owner, "__delattr__")):
        method(owner, name)
    elif isinstance(found, property) and takes_hooks(found.fdel):
        resolved(found.fdel)(owner)
    else:
        if _is_plain_store(type(owner), found, plainly):
            will_write(Attribute(owner, name))
        else:
            will_change(owner, "deletes an attribute")
        (object.__delattr__ if plainly else delattr)(owner, name)


class AttributesOf:
    """A proxy for stores and deletions. ``attributes_of(x).name = v`` keeps Python's order of evaluation."""

    __slots__ = ("_owner",)
    _owner: object

    def __init__(self, owner: object) -> None:
        object.__setattr__(self, "_owner", owner)

    def __setattr__(self, name: str, value: object) -> None:
        store_attribute(self._owner, name, value)

    def __delattr__(self, name: str) -> None:
        delete_attribute(self._owner, name)
