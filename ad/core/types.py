"""The names that annotations use. They tell a reader and the type checker what is passed, and do nothing at run time.

Inside the engine the checker tells three kinds of array apart:

- A *plain array*, ``np.ndarray``, has numbers in memory. CuPy's arrays and NumPy's scalars are given this type too.
- A *value*, ``Value``, is what primitives and their rules compute on: a plain array that nobody will write to, or a
  ``Tracer``. ``concrete`` turns one into a plain array.
- A *handle*, ``TracedArray``, is the mutable array that the user's code holds under a transform. It refers to a value
  but is not one. ``UserArray`` is a handle or a plain array. ``to_value`` and ``to_user`` convert each way.

Public signatures say ``Array``, which is ``np.ndarray``, because a user treats a handle as one; ``to_public`` is
``to_user`` with that type. NumPy's own stubs also say ``np.ndarray`` or ``Any`` for the result of a function such as
``np.sin``, even where it is traced.
"""

from collections.abc import Callable, Sequence
from types import EllipsisType
from typing import TYPE_CHECKING, Any, Literal, Protocol, SupportsIndex, TypeAlias, TypeVar

import numpy as np
from numpy.typing import ArrayLike as ArrayLike
from numpy.typing import DTypeLike as DTypeLike

if TYPE_CHECKING:
    from flatgrad.ad.core.tracing import Tracer
    from flatgrad.ad.numpy.handle import TracedArray

    Value: TypeAlias = np.ndarray | Tracer
    UserArray: TypeAlias = np.ndarray | TracedArray
else:  # Those modules import this one, and a forward reference would not resolve in the modules that use the alias.
    Value = UserArray = np.ndarray

# What users hold and pass. ArrayLike is whatever np.asarray reads, and DTypeLike whatever np.dtype does.
Array: TypeAlias = np.ndarray  # plain, traced or on a GPU; it may be written to
Scalar: TypeAlias = float | np.integer | np.floating | Array  # one real number, possibly traced
Key: TypeAlias = Array  # of random numbers
Shape: TypeAlias = tuple[int, ...]
ShapeLike: TypeAlias = SupportsIndex | Sequence[SupportsIndex]
AxisLike: TypeAlias = int | Sequence[int] | None  # None is all of them
Casting: TypeAlias = Literal["no", "equiv", "safe", "same_kind", "unsafe"]
OutOfBounds: TypeAlias = Literal["raise", "wrap", "clip"]
IndexItem: TypeAlias = ArrayLike | SupportsIndex | slice | EllipsisType | None
Index: TypeAlias = IndexItem | tuple[IndexItem, ...]  # what stands between square brackets

# Whatever is not a container is a leaf, so every object is a tree. ``Tree`` suits an argument that is only walked.
# A result has the type of an argument, ``TreeT``, or else depends on run-time data and is spelled ``Any``.
Tree: TypeAlias = object
TreeT = TypeVar("TreeT")

# What the engine computes on.
# For a function that gives a plain array, a value or a handle according to which it is given.
ArrayT = TypeVar("ArrayT", bound="Value | UserArray")
Values: TypeAlias = Sequence[Value]
Operand: TypeAlias = Value | np.generic | complex  # a value, or a number that has yet to be given a dtype
Flags: TypeAlias = Sequence[bool]  # one for each of some values
Tangents: TypeAlias = Sequence[Value | None]  # None is a derivative that is known to be zero
Cotangents: TypeAlias = Sequence[Value | None]
FlatFunction: TypeAlias = Callable[..., Values]  # from values, one to an argument
Params: TypeAlias = dict[str, Any]  # keyword arguments, whose types only the receiver knows

# What a primitive's rules give: its result, with the tangent or the pullback. The plurals are for several results.
JvpResult: TypeAlias = tuple[Value, Value | None]
JvpResults: TypeAlias = tuple[Values, Tangents]
VjpResult: TypeAlias = tuple[Value, Callable[[Value], Cotangents]]
VjpResults: TypeAlias = tuple[Values, Callable[[Cotangents], Cotangents]]
# Of a primitive with nested graphs: flags say which results are batched or active, and the pullback may take sums.
NestedBatchResults: TypeAlias = tuple[Values, Flags]
NestedVjpResults: TypeAlias = tuple[Values, Callable[..., Cotangents], Flags]


class Shaped(Protocol):
    """An array, a value, a variable of a graph, or the type of any of them."""

    @property
    def shape(self) -> Shape: ...

    @property
    def dtype(self) -> np.dtype: ...
