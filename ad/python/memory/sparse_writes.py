"""Traced writes to SciPy's sparse arrays. The object's class is changed in place, so that every reference sees it."""

import abc

from flatgrad.ad.core.dispatch import is_sparse
from flatgrad.ad.core.errors import TraceError, user_line
from flatgrad.ad.numpy.boundary import to_public, to_value
from flatgrad.ad.python.memory.exposure import current
from flatgrad.ad.python.memory.mutation import is_traced_data
from flatgrad.ad.python.memory.session import is_older, local
from flatgrad.ad.scipy.sparse.array import SparseArray, lift


class _Abstract(abc.ABC):  # noqa: B024
    """Gives the memory layout of SciPy's array classes. Python allows ``__class__`` to be set only within a layout."""


class _FormerArray(_Abstract, SparseArray):
    pass


def admit(thing: object, value: object) -> None:
    """Before ``value`` is stored in ``thing``: if that is a plain sparse array and the value is traced, convert it."""
    if not is_sparse(thing) or isinstance(thing, SparseArray):
        return
    if not isinstance(value, SparseArray) and not is_traced_data(value):
        return
    if isinstance(thing, dict) or is_older(thing, max(local.now.ledger_level, 1)):
        raise TraceError(
            f"{user_line()} assigns a traced value into a {type(thing).__name__} that cannot hold one; assign into "
            "a lil_array that this function has made, such as lil_array(shape) or A.tolil(copy=True)"
        )
    own, is_listed = lift(current(thing)), getattr(thing, "format", None) == "lil"
    traced = SparseArray(own.pattern, to_public(to_value(own.data), writable=True), own.legacy, is_listed)
    thing.__class__ = SparseArray if own.legacy else _FormerArray
    vars(thing).clear()
    vars(thing).update(vars(traced))
