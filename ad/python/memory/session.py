"""The state that the hooks share while the outermost transform runs."""

import functools
import threading
import warnings
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any, TypeVar
from weakref import WeakKeyDictionary

from flatgrad.ad.core import Trace, heap

if TYPE_CHECKING:
    from flatgrad.ad.numpy.handle import Storage
    from flatgrad.ad.python.guards.reads import Reads
    from flatgrad.ad.python.memory.ledger import Ledger
    from flatgrad.ad.python.memory.promotion import Promotion
    from flatgrad.ad.python.memory.regions import Region
    from flatgrad.ad.python.memory.standins import Growing
    from flatgrad.ad.python.memory.streams import Stream
    from flatgrad.ad.python.memory.transaction import Transaction

T = TypeVar("T")


class Session:
    """The state of one outermost transform. Most dicts are keyed by the ``id`` of an object.

    ``epochs`` has each object's allocation epoch: the level of the trace in which it was created. It keeps nothing
    alive. That is safe because an id is only ever reused by a younger object.
    """

    def __init__(self) -> None:
        self.level = 0  # of the innermost trace that runs the user's code
        self.ledger_level = 0  # likewise, but not counting regions
        self.epochs: dict[int, int] = {}
        self.regions: list[Region] = []
        self.ledger: Ledger | None = None
        self.promotions: dict[int, Promotion] = {}  # by the id of the array that owns the memory
        self.streams: dict[int, Stream] = {}  # by the id of a generator's bit generator
        self.cached: dict[object, tuple[object, object]] = {}  # the results of ``lru_cache`` calls on traced values
        self.defaulted: dict[int, object] = {}  # objects to which a join may have copied a class attribute
        self.memos: dict[int, tuple[object, dict[object, object]]] = {}  # substitutes for ``lru_cache`` caches
        self.tokens: dict[int, Storage] = {}  # for the containers that may have aliases
        self.lists: dict[int, Growing] = {}  # the lists that may hold Rows
        self.at_end: list[Callable[[], None]] = []
        self.has_stand_ins = False  # whether any stand-in or promotion exists, which unhooked code must not see
        self.has_stale_memory = False  # whether a promoted array has been filled with the marked NaN
        self.unordered: dict[int, object] = {}  # the dicts whose keys, or their order, depend on traced conditions
        # Dicts, with the differentiated values behind each key.
        self.differentiated_keys: dict[int, tuple[Any, dict[object, Any]]] = {}
        # Hashlib objects, with the differentiated values fed to each.
        self.hashers: dict[int, tuple[object, list[Any]]] = {}
        self.copies: dict[int, object] = {}  # the immutable objects that a join has built as copies
        self.escaped: set[int] = set()  # the arrays whose address unhooked code may have kept
        self.tests: dict[object, Any] = {}  # the conditions that test the tag of a tagged union
        self.contended: dict[int, bool] = {}  # whether another thread can reach an object
        self.filters = warnings.filters  # as they were outside the transform
        self.weight = 1  # how many times the enclosing unrolled loops repeat the present code
        # The inner loops that have bailed out, with the reasons.
        self.bailouts: dict[Hashable, str | None] | None = None

    @functools.cached_property
    def memories(self) -> WeakKeyDictionary["Storage", int]:
        """For a handle's storage, the key of the promotion that ``memory_for`` has made."""
        return WeakKeyDictionary()

    @functools.cached_property
    def producers(self) -> WeakKeyDictionary[Any, Any]:
        """For each generator, how to make its producer (control/generators.py). None if a loop may have left it
        early."""
        return WeakKeyDictionary()


class _Local(threading.local):
    def __init__(self) -> None:
        self.now = Session()
        self.is_as_is = False  # whether every function runs without hooks
        self.is_inlining = False  # whether SciPy's Python is running with hooks
        self.transaction: Transaction | None = None  # the undo log of the trace that may have to be abandoned
        self.reads: Reads | None = None  # the guard set of the jitted function that is being traced
        self.solver: Trace | None = None  # the running solver, which needs its function to be deterministic
        self.raised: object = None  # the exception of the latest ``raise`` statement
        self.suspect: BaseException | None = None  # the latest error from unhooked code that was given traced values


local = _Local()


def look(*things: object) -> None:
    """Record that all the contents of these objects are read, so that jit guards them on every call."""
    if local.reads:
        local.reads.look(things)


def allocated(thing: T) -> T:
    """Record the allocation epoch of a new object, and return it."""
    now = local.now
    if now.level:
        now.epochs[id(thing)] = now.level
    return thing


def new_object(cls: type[T]) -> T:
    """``object.__new__``, which records the allocation epoch of the object and of its ``__dict__``."""
    thing = allocated(object.__new__(cls))
    if cls.__dictoffset__:
        allocated(object.__getattribute__(thing, "__dict__"))
    return thing


def allocated_within(holder: list[T]) -> T:
    """Pop a new object from a one-item list, and record the allocation epoch of all that only it refers to.

    The list holds the caller's only reference, so reference counts show which parts are new.
    """
    if local.now.level:
        for thing in heap.owned_by(holder):  # type: ignore[arg-type]
            allocated(thing)
    return holder.pop()


def is_older(thing: object, level: int) -> bool:
    """Whether an object may have existed before the trace of this level began."""
    return local.now.epochs.get(id(thing), 0) < level
