"""The IR's data. Nothing in it is changed once it is made: a pass builds new statements."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np

from flatgrad.ad.core.errors import SourceLine
from flatgrad.ad.primitives.elementwise import Elementwise

INT, BOOL = np.dtype(np.int64), np.dtype(bool)


class Handle(enum.Enum):
    """Types that only the runtime looks into."""

    TAPE_VIEW = "tape_view"
    TAPE = "tape"
    MARK = "mark"
    BYTE = "byte"


Type: TypeAlias = np.dtype | Handle


def type_in_ir(dtype: object) -> Type:
    return dtype if isinstance(dtype, np.dtype) else Handle.TAPE_VIEW


class Builtin(enum.Enum):
    """Operations that are no primitive's."""

    WITHIN = "within"  # (index, length): the index if it is in bounds, and else 0. A check elsewhere reports that
    LENGTH = "length"  # (tape)
    ELEMENT = "element"  # (tape, i, blank): the address of element i, or the blank one past the end
    RECORD = "record"  # (tape, offset in bytes): an address on a tape
    TAPE_VIEW = "tape_view"  # (tape, offset, stride, length)
    NEW_TAPE = "new_tape"
    MARK = "mark"  # how far the tapes have come
    ARGUMENT = "argument"  # (number): an address that the caller has given
    LANE = "lane"  # (width): this thread's number in its group
    THREAD_GROUP = "group"  # (width): that group's number in its block
    FROM_LANE = "from_lane"  # (value, bits, width): that of the lane whose number differs in these bits
    LARGEST = "largest"  # (integer): the largest among the lanes that happen to be here together
    SHARED_MEMORY = "shared"  # (size, offset): an address in shared memory of that size, of which a block has one
    # These are statements.
    INTERLEAVE = "interleave"  # from here on the tapes of a warp's threads lie side by side
    SPREAD = "spread"  # (count, elements, words): to such a tape
    COLLECT = "collect"  # (count, elements, words, blank): from one
    GROW = "grow"  # (tape, record size, least, most)
    RELEASE = "release"  # (mark)
    PREFETCH = "prefetch"  # (address, tape, records, bytes): the same element, so many records further on
    POLL = "poll"  # (work): look for Ctrl-C now and then
    HOST = "host"  # (number, *addresses): run a primitive in Python
    DEFER = "defer"  # (number, address, size, ...): leave such a call for later
    BARRIER = "barrier"  # (width): among the threads of a warp, or of a wider group that is a whole block


@dataclass(eq=False, slots=True)
class Scalar:
    """A name. Only a ``mutable`` one may be assigned again."""

    dtype: Type
    mutable: bool = False


@dataclass(eq=False, slots=True)
class Pointer:
    dtype: Type


@dataclass(eq=False, slots=True)
class Const:
    value: np.generic | None  # None is the empty tape

    @property
    def dtype(self) -> Type:
        return Handle.TAPE_VIEW if self.value is None else self.value.dtype


@dataclass(eq=False, slots=True)
class Apply:
    operator: Elementwise | Builtin
    args: Sequence["Expr"]
    dtype: Type


@dataclass(eq=False, slots=True)
class Affine:
    """``offset`` plus the sum of each term times its factor. An index is gathered if a term was loaded."""

    terms: Sequence[tuple["Expr", int]] = ()
    offset: int = 0
    dtype = INT


@dataclass(eq=False, slots=True)
class Load:
    pointer: Pointer
    index: "Expr"

    @property
    def dtype(self) -> Type:
        return self.pointer.dtype


@dataclass(eq=False, slots=True)
class Address:
    pointer: Pointer
    index: "Expr"
    dtype = Handle.BYTE


Expr: TypeAlias = Scalar | Const | Apply | Affine | Load | Address


class LoopKind(enum.Enum):
    """How the iterations of a loop run. In all but the first two kinds they must be independent."""

    SERIAL = "serial"
    UNROLLED = "unrolled"
    LANES = "lanes"  # of a vector
    BATCH = "batch_elements"  # a map run serially; a failure reports its batch index
    THREADS = "threads"  # the same, shared out to the CPU's threads or one to each ``group_size`` of the GPU's
    BLOCK = "block"  # among a group of ``width`` threads of the GPU
    GRID = "grid"  # among all such groups


@dataclass(eq=False, slots=True)
class Statement:
    line: SourceLine | None = field(default=None, kw_only=True)


Body: TypeAlias = Sequence[Statement]


@dataclass(eq=False, slots=True)
class Let(Statement):
    name: Scalar
    value: Expr


@dataclass(eq=False, slots=True)
class Assign(Statement):
    name: Scalar
    value: Expr


@dataclass(eq=False, slots=True)
class Alloc(Statement):
    """Memory that lasts to the end of the body that it stands in. A ``shared`` one belongs to a block of threads."""

    pointer: Pointer
    size: int
    shared: bool = False


@dataclass(eq=False, slots=True)
class Point(Statement):
    pointer: Pointer
    address: Expr


@dataclass(eq=False, slots=True)
class Rotate(Statement):
    """Each pointer takes over the memory of the next, and the last that of the first."""

    pointers: Sequence[Pointer]


@dataclass(eq=False, slots=True)
class Restore(Statement):
    """After rotations: move ``size`` elements back to where each pointer pointed at first, and it with them."""

    pointers: Sequence[Pointer]
    homes: Sequence[Pointer]
    size: int


@dataclass(eq=False, slots=True)
class Store(Statement):
    """With ``atomic``, the value is combined with the element while other threads may do the same."""

    pointer: Pointer
    index: Expr
    value: Expr
    atomic: Elementwise | None = None


@dataclass(eq=False, slots=True)
class Scratch:
    """The arena of each iteration of a loop over batch elements: ``size`` bytes, the first of them at ``address``."""

    pointer: Pointer
    address: Expr
    size: int


@dataclass(eq=False, slots=True)
class For(Statement):
    """``most`` bounds a number of iterations that is a run-time value. The lanes may add to ``sums`` in any order."""

    counter: Scalar
    start: Expr
    stop: Expr
    body: Body
    kind: LoopKind = LoopKind.SERIAL
    most: int | None = None
    sums: Sequence[Scalar] = ()
    width: int = 1
    group_size: int = 1
    scratch: Scratch | None = None
    has_vectors: bool = False  # whether most of the work of a batch element is in lanes


@dataclass(eq=False, slots=True)
class While(Statement):
    condition: Expr
    body: Body


@dataclass(eq=False, slots=True)
class If(Statement):
    condition: Expr
    then: Body
    otherwise: Body = ()


@dataclass(eq=False, slots=True)
class Outlined(Statement):
    """Statements that become a separate function. The names that they define stay visible after them."""

    body: Body


@dataclass(eq=False, slots=True)
class Fail(Statement):
    """End the program with the error of a check, at this position among its elements."""

    check: int
    position: Expr
    values: Sequence[Expr]


class Style(enum.Enum):
    INLINE = "inline"
    KERNEL = "kernel"
    ENTRY = "entry"  # what the host calls or launches


@dataclass(eq=False, slots=True)
class Procedure:
    """Its pointers never overlap. Only those in ``written`` are written through. A launch has ``block`` threads in a
    block, if that matters to it. With ``is_cooperative``, it reads what other threads write."""

    parameters: Sequence[Scalar | Pointer]
    body: Body
    style: Style
    written: frozenset[Pointer] = frozenset()
    may_fail: bool = False
    block: int | None = None
    is_cooperative: bool = False


@dataclass(eq=False, slots=True)
class Library:
    """Code that is not IR, such as a sort or a product: a step says which, and a renderer supplies it."""

    name: str
    step: object


@dataclass(eq=False, slots=True)
class Invoke(Statement):
    callee: Procedure | Library | Builtin
    args: Sequence[Expr]


def integer(n: int) -> Const:
    return Const(np.int64(n))


def affine(*terms: tuple[Expr, int], offset: int = 0) -> Expr:
    kept = [(term, factor) for term, factor in terms if factor and type(term) is not Const]
    offset += sum((known(term) or 0) * factor for term, factor in terms)
    if not kept:
        return integer(offset)
    return kept[0][0] if len(kept) == 1 and kept[0][1] == 1 and not offset else Affine(kept, offset)


def known(expr: Expr) -> int | None:
    """The value of an integer or a truth value that is a constant."""
    return int(expr.value) if type(expr) is Const and expr.value is not None else None
