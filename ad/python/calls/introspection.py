"""Introspection: the built-in functions that query an object's type or identity, or access attributes by name."""

import functools
import inspect
import operator
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from flatgrad.ad.numpy.extents import RunTimeArray
from flatgrad.ad.numpy.handle import TracedArray
from flatgrad.ad.python import access, attributes
from flatgrad.ad.python.calls.table import replaces
from flatgrad.ad.python.control.branches import split
from flatgrad.ad.python.control.handlers import catching, must_pass
from flatgrad.ad.python.control.spaces import TracedRange
from flatgrad.ad.python.control.statements import Truth
from flatgrad.ad.python.memory import keys, scalars
from flatgrad.ad.python.memory.aliases import has_lost_identity, refuse_identity
from flatgrad.ad.python.memory.exposure import chosen, key
from flatgrad.ad.python.memory.session import allocated, local, new_object
from flatgrad.ad.python.memory.slots import UNBOUND
from flatgrad.ad.python.memory.standins import Digest, Poison, TaggedUnion
from flatgrad.ad.python.memory.text import Text
from flatgrad.ad.python.memory.unhooked import PURE, unhooked
from flatgrad.ad.python.methods import is_staged, resolved, special
from flatgrad.ad.python.operators import is_bound
from flatgrad.ad.python.rewriting import rewritten
from flatgrad.ad.scipy.sparse.array import SparseArray
from flatgrad.ad.scipy.sparse.matrix import DenseMatrix

T = TypeVar("T")
_MISSING: object = object()


def _stand_in(x: Any) -> object:
    """A sample of the type that ``x`` would have in plain Python."""
    kind = type(x)
    if kind is RunTimeArray:
        return np.zeros((1,) * x.ndim, x.dtype)
    if kind is Poison:
        x.refuse()
    if kind is DenseMatrix or isinstance(x, SparseArray):
        return x.example()
    if kind is Digest:
        return x.plain
    return "" if kind is Text else range(0) if kind is TracedRange else x


def question(function: Callable[..., T]) -> Callable[..., T]:
    """Adapt a function that depends only on the type of its first argument, so that it sees the plain Python type."""

    def ask(x: object, *rest: object) -> T:
        if type(x) is TracedArray:
            return scalars.agreed(lambda like: function(like, *rest), x)
        return split(x, lambda option: ask(option, *rest)) if type(x) is TaggedUnion else function(_stand_in(x), *rest)

    return ask


replaces(callable)(question(callable))
replaces(type)(lambda *args, **kwargs: question(type)(*args) if len(args) == 1 else allocated(type(*args, **kwargs)))
for _function in (np.isscalar, np.iterable, np.isrealobj, np.iscomplexobj):
    replaces(_function)(question(_function))


@replaces(isinstance)
def _isinstance(x: object, kinds: Any) -> Truth:
    if type(kinds) is TaggedUnion:
        return split(kinds, functools.partial(_isinstance, x))
    return (type(x) is kinds) or question(isinstance)(x, kinds)


@replaces(getattr)
def _getattr(owner: object, name: Any, default: object = _MISSING) -> object:
    if type(owner) is TaggedUnion:
        return split(owner, lambda option: _getattr(option, name, default))
    if type(name) is TaggedUnion:
        return split(name, lambda option: _getattr(owner, option, default))
    if default is _MISSING:
        return attributes.attribute(owner, name)
    if (type(owner) is TracedArray and not _hasattr(owner, name)) or (
        type(owner) is np.ndarray and not hasattr(owner, name)
    ):
        return default
    if type(held := attributes.stored(owner, name)) is TaggedUnion:
        return access.if_bound(held, lambda: default)
    try:
        with catching(lambda: (AttributeError,)):
            return attributes.attribute(owner, name)
    except AttributeError as error:
        if must_pass(error):
            raise
        return default


@replaces(hasattr)
def _hasattr(owner: object, name: str) -> Truth:
    if type(owner) is TaggedUnion:
        return split(owner, lambda option: _hasattr(option, name))
    if type(owner) is TracedArray or _stand_in(owner) is not owner:
        return question(hasattr)(owner, name)
    if type(held := attributes.stored(owner, name)) is TaggedUnion:
        return is_bound(held)
    return _getattr(owner, name, UNBOUND) is not UNBOUND


@replaces(id)
def _id(x: object) -> int:
    x = chosen(x) if type(x) is TaggedUnion else x
    if has_lost_identity(x):
        raise refuse_identity(x)
    if local.reads:
        local.reads.pin(x)
    return id(x)


@replaces(hash)
def _hash(x: object) -> Digest | int:
    if type(x) is tuple or keys.is_differentiated_key(x):
        return keys.hash_of(x, _hash)
    method = special(x, "__hash__")
    if method and rewritten(inspect.unwrap(type(x).__hash__), is_staged()):
        found = found if type(found := method(x)) is Digest else key(found)
        return keys.derived(lambda number: hash(keys.FixedHash(number)), found)
    return keys.digest(unhooked(hash, [key(x)], {}, PURE), keys.hashed_in(x))


def getter(function: Any) -> Callable[..., object] | None:
    """What an ``attrgetter``, an ``itemgetter`` or a ``methodcaller`` does, with hooks."""
    kind = type(function)
    if kind not in (operator.attrgetter, operator.itemgetter, operator.methodcaller):
        return None
    make, parts = function.__reduce__()[:2]
    if kind is operator.methodcaller:
        given = [*getattr(make, "args", []), *parts]
        return lambda x: resolved(_getattr(x, given[0]))(*given[1:], **getattr(make, "keywords", {}))

    def one(x: object, part: Any) -> object:
        return access.item(x, part) if kind is operator.itemgetter else functools.reduce(_getattr, part.split("."), x)

    return lambda x: one(x, parts[0]) if len(parts) == 1 else tuple(one(x, part) for part in parts)


replaces(setattr)(attributes.store_attribute)
replaces(delattr)(attributes.delete_attribute)
replaces(object.__getattribute__)(attributes.plain_attribute)
replaces(object.__setattr__, type.__setattr__)(functools.partial(attributes.store_attribute, plainly=True))
replaces(object.__delattr__)(functools.partial(attributes.delete_attribute, plainly=True))
replaces(object.__new__)(new_object)
