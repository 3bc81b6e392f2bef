"""What the hooks remember while the outermost transform runs."""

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
    """``epochs`` has, by id, the level of the trace in which an object was made. It keeps nothing alive: an id that
    comes up again belongs to a still younger object, and an older object never shares one with a younger."""

    def __init__(self) -> None:
        self.level = 0  # of the innermost trace that runs the user's code
        self.ledger_level = 0  # the same, regions aside
        self.epochs: dict[int, int] = {}
        self.regions: list[Region] = []
        self.ledger: Ledger | None = None
        self.promotions: dict[int, Promotion] = {}  # by the id of the array that owns the memory
        self.streams: dict[int, Stream] = {}  # by the id of a generator's bits
        self.cached: dict[object, tuple[object, object]] = {}  # of cached calls on traced values
        self.defaulted: dict[int, object] = {}  # objects to which a join may have given their class's attribute
        self.memos: dict[int, tuple[object, dict[object, object]]] = {}  # in place of caches, by the id of each
        self.tokens: dict[int, Storage] = {}  # by the id of a container that may be another one
        self.lists: dict[int, Growing] = {}  # those that may hold Rows
        self.at_end: list[Callable[[], None]] = []
        self.has_stand_ins = False  # whether foreign code may find something that it must not see
        self.has_stale_memory = False  # whether a promoted array has been filled with the NaN that shows a stale read
        self.unordered: dict[int, object] = {}  # the dicts whose keys, or their order, depend on traced conditions
        self.moving_keys: dict[int, tuple[Any, dict[object, Any]]] = {}  # dicts, with the values that make up keys
        self.hashers: dict[int, tuple[object, list[Any]]] = {}  # of hashlib, with the values that each has been given
        self.copies: dict[int, object] = {}  # the immutable objects that a join has built in place of others
        self.escaped: set[int] = set()  # the arrays whose address unknown code may have kept
        self.tests: dict[object, Any] = {}  # the conditions that ask for the option of a tagged union
        self.contended: dict[int, bool] = {}  # whether another thread can reach an object
        self.filters = warnings.filters  # as they were outside the transform
        self.weight = 1  # how many times the loops being unrolled run the present code
        self.bailouts: dict[Hashable, str | None] | None = None  # within those: the loops to unroll, and why

    @functools.cached_property
    def memories(self) -> WeakKeyDictionary["Storage", int]:
        """The key of the promotion that has been made for a traced array."""
        return WeakKeyDictionary()

    @functools.cached_property
    def producers(self) -> WeakKeyDictionary[Any, Any]:
        """By generator, as in control/generators.py. None for one that a compiled loop may have left early."""
        return WeakKeyDictionary()


class _Local(threading.local):
    def __init__(self) -> None:
        self.now = Session()
        self.is_as_is = False  # whether every function runs without hooks
        self.is_inlining = False  # whether SciPy's Python is running with hooks
        self.transaction: Transaction | None = None  # of the trace that may have to be undone whole
        self.reads: Reads | None = None  # of the jitted function that is being traced
        self.solver: Trace | None = None  # which needs the function that it runs to be deterministic
        self.raised: object = None  # by the latest ``raise`` statement
        self.suspect: BaseException | None = None  # the latest error of code without hooks that was given traced values


local = _Local()


def look(*things: object) -> None:
    """Python is about to look at all that these objects hold, and jit must check that on every call."""
    if local.reads:
        local.reads.look(things)


def allocated(thing: T) -> T:
    """Note that this object is new."""
    now = local.now
    if now.level:
        now.epochs[id(thing)] = now.level
    return thing


def new_object(cls: type[T]) -> T:
    """``object.__new__``. Its namespace is as new as it is."""
    thing = allocated(object.__new__(cls))
    if cls.__dictoffset__:
        allocated(object.__getattribute__(thing, "__dict__"))
    return thing


def allocated_within(holder: list[T]) -> T:
    """The one item of a list, with all that is in it noted as new unless something else refers to it too."""
    if local.now.level:
        for thing in heap.owned_by(holder):  # type: ignore[arg-type]
            allocated(thing)
    return holder.pop()


def is_older(thing: object, level: int) -> bool:
    """Whether an object may have been there before the trace of this level began."""
    return local.now.epochs.get(id(thing), 0) < level
