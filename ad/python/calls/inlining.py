"""Calls into SciPy.

With nothing traced in reach, SciPy itself runs. Otherwise our override does, if there is one. Failing that, SciPy's own
Python is inlined: it runs with hooks, down to the C functions that we override.
"""

from collections.abc import Callable, Mapping, Sequence
from types import FunctionType
from typing import Any

from flatgrad.ad.core import heap
from flatgrad.ad.core.libraries import is_inlined
from flatgrad.ad.core.scoping import setting
from flatgrad.ad.numpy.extents import RunTimeArray
from flatgrad.ad.python import subclasses, tables
from flatgrad.ad.python.calls import draws, hosting
from flatgrad.ad.python.control.handlers import is_from_tracing
from flatgrad.ad.python.effects import Effects, World, effects_of
from flatgrad.ad.python.entry import as_callback
from flatgrad.ad.python.memory import lists, sparse_writes
from flatgrad.ad.python.memory.exposure import current, exposed
from flatgrad.ad.python.memory.mutation import is_traced_data, will_change
from flatgrad.ad.python.memory.session import is_older, local
from flatgrad.ad.python.memory.unhooked import PURE, reaches_traced, unhooked
from flatgrad.ad.python.memory.views import is_plain
from flatgrad.ad.python.methods import is_staged, resolved
from flatgrad.ad.python.rewriting import rewritten
from flatgrad.ad.scipy.sparse.array import SparseArray

Function = Callable[..., Any]
Hooked = Callable[[], Function | None]

_find_override: Callable[[Function], Any]


def register_overrides(find: Callable[[Function], Any]) -> None:
    """``find(function)`` gives what to call in place of one of SciPy's. The overrides are clients of the engine: they
    are written with its transforms and with flatgrad's solvers."""
    global _find_override
    _find_override = find


def _is_helper(function: object) -> bool:
    """Whether the caller is SciPy itself, or Python for a property or an operator.

    Such functions have no rows in the effects table, so the hooks discover their effects.
    """
    return local.is_inlining or (type(function) is FunctionType and "." in function.__qualname__)


def _argument(x: object) -> object:
    return x.specialised("gives SciPy") if type(x) is RunTimeArray else as_callback(x)


def _handed_out(result: Any, given: Sequence[object]) -> object:
    """Replace the arrays that SciPy has filled by their handles, since unhooked code may read them."""

    def own(x: Any) -> object:
        if type(x) in (tuple, list) and any(map(is_plain, x)):
            return type(x)(map(own, x))
        return current(x) if is_plain(x) and all(x is not other for other in given) else x

    for x in list(heap.reach([result], heap.is_code)) if local.now.promotions else ():
        if is_inlined(type(x).__module__) and hasattr(x, "__dict__") and not is_older(x, local.now.level):
            vars(x).update({name: own(held) for name, held in vars(x).items()})
    return own(result)


def _inlined(hooked: Function, override: Any, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
    if local.is_inlining:
        return hooked(*args, **kwargs)
    try:
        with setting(local, "is_inlining", True):
            result = hooked(*map(_argument, args), **{key: _argument(x) for key, x in kwargs.items()})
    except Exception as error:
        if is_from_tracing(error) and (refusal := override.refusal(error)):
            raise refusal from error
        raise
    return _handed_out(result, [*args, *kwargs.values()])


def inlined(function: Any) -> Function:
    """A SciPy function that runs with hooks, even if it has an override."""
    hooked = rewritten(function, is_staged()) or function
    return lambda *args, **kwargs: _inlined(hooked, _find_override(function), args, kwargs)


def _effects(function: Function, override: Any, args: Sequence[object], kwargs: Mapping[str, object]) -> Effects | None:
    effects = effects_of(function, args, kwargs)
    if not (override.is_overridden and is_traced_data([*args, *kwargs.values()])):
        return effects
    return (effects or PURE)._replace(world=World.NONE, writes=())  # ours neither prints, draws nor overwrites


def _without_hooks(function: Function, override: Any, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
    owner = getattr(function, "__self__", None)
    if args and getattr(function, "__name__", None) == "setdiag":
        will_change(owner, "calls setdiag")
        sparse_writes.admit(owner, exposed(args[0]))
        if isinstance(owner, SparseArray):
            owner.setdiag(*exposed(args), **exposed(kwargs))
            return None
    if (seen := current(owner)) is not owner:
        return resolved(getattr(seen, function.__name__))(*args, **kwargs)
    given, options = exposed((args, kwargs), lists.as_array)
    given, options = list(map(_argument, given)), {key: _argument(x) for key, x in options.items()}
    if (drawn := draws.through_library(function, given, options)) is not NotImplemented:
        return drawn
    effects = _effects(function, override, given, options)
    return hosting.or_on_host(
        lambda: unhooked(override, given, options, effects, function), function, given, options, effects
    )


def call(function: Function, with_hooks: Hooked | None, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
    override = _find_override(function)
    # A callback may expect a pandas object, so keep the labels.
    has_callback = any(map(callable, [*args, *kwargs.values()]))
    if not has_callback and tables.are_among(args, kwargs) and tables.needs_tracing(args, kwargs):
        args, kwargs = tables.without_labels((args, kwargs))
    given = [*args, *kwargs.values()]
    has_subclass = type(function) is FunctionType and subclasses.needs_tracing(*given) and subclasses.has_traced(given)
    if has_subclass and (result := subclasses.on_numbers(function, args, dict(kwargs))) is not NotImplemented:
        return result
    if with_hooks and override.is_inlined(args, kwargs, _is_helper(function)):
        effects = effects_of(function, args, kwargs)
        is_needed = (effects is None and _is_helper(function)) or reaches_traced([function, args, kwargs])
        if is_needed and (hooked := with_hooks()):
            effects = None if local.is_inlining else effects  # only the user's own call goes back to the host
            return hosting.or_on_host(lambda: _inlined(hooked, override, args, kwargs), function, args, kwargs, effects)
    with setting(local, "is_inlining", False):
        return _without_hooks(function, override, args, kwargs)
