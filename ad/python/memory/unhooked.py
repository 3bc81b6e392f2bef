"""The single entry point to unhooked code. It checks that the code sees nothing stale, and accounts for its writes."""

import collections
import operator
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import FunctionType
from typing import Any

from flatgrad.ad.core import heap, refuse, state
from flatgrad.ad.core.errors import OuterEffect, user_line
from flatgrad.ad.core.libraries import Author, author, is_library, is_of_a_package
from flatgrad.ad.numpy.conversions import NUMERALS
from flatgrad.ad.numpy.extents import RunTimeArray
from flatgrad.ad.python.effects import Effects, World, is_labelled
from flatgrad.ad.python.memory import external_calls, ledger, lists, streams
from flatgrad.ad.python.memory.aliases import has_lost_identity, refuse_identity
from flatgrad.ad.python.memory.mutation import whole, will_advance, will_change
from flatgrad.ad.python.memory.promotion import is_awake, is_traced_array
from flatgrad.ad.python.memory.regions import forbid, forbid_irreversible, is_outside
from flatgrad.ad.python.memory.session import allocated_within, is_older, local
from flatgrad.ad.python.memory.slots import GENERATORS, Location, inherits, locations
from flatgrad.ad.python.memory.stale import HiddenArrayError
from flatgrad.ad.python.memory.standins import GROWING, Digest, Poison, StandIn, TaggedUnion
from flatgrad.ad.python.memory.views import is_any_plain

PURE = Effects((), World.NONE, True)
LOCKS = (type(threading.Lock()), type(threading.RLock()))
_NEVER_IMPLIED = {"__init__", "__post_init__", "__new__", "__setattr__", "__delattr__", "__enter__", "__exit__"}
_PARSERS = {"numpy", "json", "ast", "decimal", "fractions"}
_ADDRESSES = {"ctypes", "__array_interface__", "from_buffer"}
_LARGE = 4096  # an array with more elements is saved once, and not compared after each call


def name_of(function: object) -> str:
    return getattr(function, "__qualname__", None) or getattr(function, "__name__", None) or type(function).__name__


def is_users(function: object) -> bool:
    return type(function) is FunctionType and not is_library(function.__globals__.get("__name__"))


def _has_protocols(cls: type) -> bool:
    """Whether a library may run the user's code through an instance, as it does to compare, iterate or convert."""
    return any(
        name.startswith("__") and name not in _NEVER_IMPLIED and is_users(own)
        for base in cls.__mro__
        if not is_library(base.__module__)
        for name, own in vars(base).items()
    )


def _has_hooks(x: object) -> bool:
    """Whether this is one of our objects that tracks its own state, and runs the functions it holds with hooks."""
    kind = type(x)
    is_ours = author(kind.__module__) is Author.FLATGRAD
    return is_ours and (
        kind is RunTimeArray or not getattr(kind, "_wraps_arrays", getattr(kind, "_is_unhooked", False))
    )


def _ends_a_known_call(x: object) -> bool:
    return _has_hooks(x) or (isinstance(x, type) and not _has_protocols(x))


def has_outer_promotions() -> bool:
    """Whether an outer array may have stale memory. Other promoted arrays are protected by the marked NaN."""
    return any(is_older(own.owner, 1) for own in local.now.promotions.values())


def _end_of_known_calls() -> Callable[[object], bool]:
    """Where to stop the walk over the arguments of a call with known effects.

    A package's class leads to the whole package. Following it matters only if there are writes to undo or stale memory.
    """
    if local.transaction or local.now.regions or has_outer_promotions():
        return _ends_a_known_call
    return lambda x: (isinstance(x, type) and is_of_a_package(x.__module__)) or _ends_a_known_call(x)


def is_traced(x: object) -> bool:
    """Whether ``x`` is a traced array, a stand-in or a promoted array: not what plain Python would have here."""
    return is_traced_array(x) or isinstance(x, StandIn | RunTimeArray) or (is_any_plain(x) and is_awake(x))


def reaches_traced(things: Iterable[object]) -> bool:
    return any(map(is_traced, heap.reach(things, is_traced)))


def _hidden(name: str) -> HiddenArrayError:
    return HiddenArrayError(
        f"{user_line()} calls {name}, which could reach, inside an object or a closure, a plain array that has taken "
        "traced values. Pass that array as an argument, or make it with np.zeros(n, like=x)"
    )


def _admit(x: Any, name: str) -> None:
    """Make one object safe for unhooked code to see, or raise."""
    now = local.now
    if is_any_plain(x):
        if is_awake(x):
            raise _hidden(name)
    elif isinstance(x, GENERATORS):
        if streams.find(x):
            raise refuse(f"gives {name} access to a random generator whose draws are compiled")
    elif isinstance(x, GROWING):
        lists.expand(x)
    elif type(x) in (TaggedUnion, Poison, Digest):
        x.refuse()
    elif id(x) in now.hashers:
        raise refuse(f"gives {name} access to a hash of differentiated numbers")
    elif inherits(x, "__eq__") and has_lost_identity(x):
        raise refuse_identity(x)
    elif heap.is_opaque(x):
        if any(own.is_awake and (key in now.escaped or is_older(own.owner, 1)) for key, own in now.promotions.items()):
            raise _hidden(name)
    elif (now.unordered or now.differentiated_keys) and not heap.is_code(x) and not heap.is_leaf(x):
        whole(vars(x) if type(x).__dictoffset__ else None)
        whole(x)


def _reach(things: Iterable[object], name: str, stop: Callable[[Any], bool]) -> list[Any]:
    reached = []
    for x in heap.reach(things, stop):
        reached.append(x)
        if local.now.has_stand_ins:
            _admit(x, name)
    return reached


def require_current(things: Iterable[object], name: str) -> None:
    """Prepare for unhooked code, called ``name`` in errors, to read these objects without changing them."""
    if local.reads:
        local.reads.look(things := list(things), opens=True)
    if local.now.has_stand_ins:
        _reach(things, name, _end_of_known_calls())


def require_hashable(key: object) -> None:
    """Prepare for Python to hash and compare a key. Only its data is walked, since its class may reach a whole
    package."""
    if local.reads:
        local.reads.look([key], opens=True)
    if local.now.has_stand_ins:
        _reach([key], "hash", lambda x: heap.is_code(x) or _has_hooks(x))


def _declare(effects: Effects, name: str) -> None:
    if effects.world is World.WRITES:
        forbid_irreversible(f"calls {name}")
    if effects.world is World.READS:
        forbid(f"calls {name}")
    for target in effects.writes:
        will_change(target, f"lets {name} change a {type(target).__name__}")


def _leads_to_c(x: Any) -> bool:
    return heap.is_c_function(x) or (is_users(x) and not _ADDRESSES.isdisjoint(heap.names(x.__code__)))


def require_accepts_traced(function: object, reached: Sequence[Any], name: str) -> None:
    """Refuse to pass traced values to code that would treat them as generic objects, and be silently wrong."""
    if any(map(is_traced, reached)):
        if any(map(_leads_to_c, reached)):
            raise refuse(f"passes a traced value to {name}, which leads to C code; give it a rule with custom_vjp")
        if any(map(is_labelled, (function, *reached))):
            raise refuse(f"passes a traced value to {name}, which leads to pandas; use .to_numpy() before they meet")


def _watch(reached: Sequence[Any]) -> list[tuple[Location, object]]:
    """Snapshot the slots in which a change by unhooked code would matter."""
    now, transaction, watched = local.now, local.transaction, []
    for x in reached:
        matters = is_outside(x) or has_lost_identity(x)
        for slot in locations(x) if matters or (transaction and is_older(x, transaction.level)) else ():
            if matters or (transaction and not transaction.is_saved(slot)):
                watched.append((slot, slot.get()))
                if transaction and not (now.regions or state.seal) and is_any_plain(x) and x.size > _LARGE:
                    transaction.save(*watched[-1])
    return watched


def _account(watched: Sequence[tuple[Location, object]], name: str) -> None:
    """Compare the snapshots after the call, and process each change as the write barrier would have."""
    now, transaction = local.now, local.transaction
    changed = [(slot, before) for slot, before in watched if not slot.holds(before)]
    if any(is_outside(slot.owner) for slot, _ in changed):
        for slot, before in changed:
            slot.put(before)
        forbid(f"calls {name}, which changes {changed[0][0]}")
    try:
        for slot, _ in changed:
            if transaction and is_older(slot.root, transaction.level):
                transaction.require_unsealed(slot)
    except OuterEffect:
        for slot, before in changed:
            slot.put(before)
        raise
    for slot, before in changed:
        if local.reads:
            local.reads.was_written(slot, before)
        if transaction and not transaction.is_saved(slot):
            transaction.save(slot, before)
        if promotion := now.promotions.get(id(slot.owner)):
            promotion.refresh()
        elif token := now.tokens.get(id(slot.owner)):
            token.poison_aliases()


def _require_none_swallowed(earlier: object) -> None:
    """Re-raise a tracing error that the callee has caught, since it then computed something other than plain Python."""
    caught = state.refusal and state.refusal is not earlier and state.refusal[0].__traceback__
    if state.refusal and caught and author(caught.tb_frame.f_globals.get("__name__")) in (Author.USER, Author.STANDARD):
        raise state.refusal[0]


def require_no_numerals(function: object, args: Sequence[Any]) -> None:
    """Refuse to parse text that was formatted from a differentiated number, which would lose its derivative."""
    module = str(getattr(function, "__module__", None)).partition(".")[0]
    if function is float or function is complex or function is compile or module in _PARSERS:
        texts = [x for arg in args for x in (arg if type(arg) in (list, tuple) else [arg]) if isinstance(x, str)]
        if any(not state.shown.keys().isdisjoint(NUMERALS.findall(text)) for text in texts):
            raise refuse(
                "reads a number from text that was made of a differentiated one, which loses its derivative; pass the "
                "number itself, or to eval its name"
            )


def unhooked(
    function: Callable[..., Any],
    args: Sequence[object],
    kwargs: Mapping[str, object],
    effects: Effects | None,
    original: object = None,
) -> Any:
    """Call ``function(*args, **kwargs)`` without hooks.

    ``effects`` is None if they are unknown. ``original`` is the user's callee, if ``function`` is a substitute for it.
    """
    now, transaction, original = local.now, local.transaction, function if original is None else original
    if state.shown:
        require_no_numerals(original, args)
    if effects is not None and not (now.has_stand_ins or transaction):
        if effects.writes:
            ledger.expose(list(effects.writes))
        return allocated_within([function(*args, **kwargs)])
    name = name_of(original)
    if effects is None:
        forbid(f"calls {name}")
        if now.ledger:
            now.ledger.changes.is_partial = True
    else:
        _declare(effects, name)
    if transaction and (effects is None or effects.world is World.READS):
        found = external_calls.call(function, args, kwargs, effects, original)
        if found is not NotImplemented:
            return found
    if effects is not None and not effects.looks_inside:
        return allocated_within([function(*args, **kwargs)])
    if local.reads:
        if effects is None:
            local.reads.watch_global_generators()
        local.reads.look([original, *args, *kwargs.values()], effects is not None, opens=True)
    reached = _reach(
        [original, *args, *kwargs.values()], name, _has_hooks if effects is None else _end_of_known_calls()
    )
    if local.reads and any(is_users(x) or heap.generator_attribute(type(x).__module__) for x in reached):
        local.reads.watch_global_generators()
    for x in reached:
        if isinstance(x, Iterator) or (
            effects is None and isinstance(x, LOCKS) and x is not _owner(original) and not is_single_threaded()
        ):
            will_advance(x)
        elif isinstance(x, GENERATORS) and is_outside(x):
            forbid(f"passes a generator of random numbers to {name}")
        elif transaction and is_users(x):
            external_calls.require_no_external_effects(x)
    if effects is None or (original is operator.getitem and function is original):
        require_accepts_traced(original, reached, name)
    if effects is None:
        now.escaped.update(id(x) for x in reached if is_any_plain(x))
    is_open = effects is None or any(is_users(x) or type(x) is collections.defaultdict for x in reached)
    watched = _watch(reached) if is_open else []
    earlier, has_traced = state.refusal, any(map(is_traced, reached))
    if is_open and has_traced:
        ledger.expose(reached)
    del reached
    try:
        result = [function(*args, **kwargs)]
    except Exception as error:
        local.suspect = error if has_traced and effects is None else local.suspect
        raise
    finally:
        _account(watched, name)
    _require_none_swallowed(earlier)
    return allocated_within(result)


def is_single_threaded() -> bool:
    """Whether this is the only thread, so that compiled code may omit locks. If so, a guard checks it on every call."""
    if is_so := local.reads is not None and threading.active_count() == 1:
        local.reads.require(f"{local.reads.script.constant(threading.active_count)}() == 1")
    return is_so


def _owner(method: object) -> object:
    return getattr(method, "__self__", None)
