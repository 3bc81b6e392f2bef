"""The array of run-time length: a strided view, with one Dim per axis, of an ordinary array or a lazy formula."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn, TypeAlias, cast

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from flatgrad.ad.core import ArrayType, refuse, state, tree, type_of
from flatgrad.ad.core.errors import AbsentAttributeError
from flatgrad.ad.core.graph import Closure, stage
from flatgrad.ad.core.shapes import inverse, moveaxis, reshaped, transposed
from flatgrad.ad.core.types import Params, Shape, UserArray, Value, Values
from flatgrad.ad.numpy.boundary import to_user, to_value
from flatgrad.ad.numpy.extents.lengths import (
    Element,
    as_value,
    bound,
    counter_of,
    has_bound,
    is_traced,
    require_equal,
    sweep,
)
from flatgrad.ad.numpy.functions.indexing import Selection
from flatgrad.ad.numpy.handle import Storage, TracedArray
from flatgrad.ad.numpy.integers import Integer, least, same
from flatgrad.ad.primitives.control.loop import INDEX
from flatgrad.ad.primitives.indexing import as_index

# The implementations, keyed by NumPy's function, or by name for ufuncs and subscripts. The other modules of this
# package fill it.
TABLE: dict[object, Callable[..., Any]] = {}
_MAX_FORMULA_NODES = 200  # operations per element, beyond which the array is materialised
_METHODS = "sum prod mean var std max min any all argmax argmin cumsum dot clip nonzero ravel swapaxes round"

SourceIndex = Sequence[Integer | slice]


class Formula:
    """A lazy array, whose elements are computed where they are read. A write materialises it."""

    def __init__(self, lengths: Sequence[Integer], element: Closure, reads: frozenset[Storage]) -> None:
        self.lengths, self.element, self.reads = lengths, element, reads
        self.home = state.stage
        self.buffer: TracedArray | None = None

    def stored(self) -> TracedArray:
        """Materialise the elements.

        The buffer is created where the formula was, not inside a loop that writes to it.
        """
        if self.buffer is None:
            moving = [axis for axis, n in enumerate(self.lengths) if is_traced(n)]
            order = moving + [axis for axis in range(len(self.lengths)) if axis not in moving]
            lengths = [self.lengths[axis] for axis in moving]
            current, state.stage = state.stage, self.home
            try:
                of = type_of(self.element.graph.outputs[0])
                value = sweep(lengths).tabulated(lambda *i: self.element(*i)[0], list(map(bound, lengths)), of)
                self.buffer = TracedArray(transposed(value, inverse(order)))
            finally:
                state.stage = current
        return self.buffer

    def read(self, index: SourceIndex) -> Value:
        pairs = list(zip(index, self.lengths, strict=True))
        (value,) = self.element(*[as_value(i) for i, n in pairs if is_traced(n)])  # type: ignore[arg-type]
        return _part(value, [i for i, n in pairs if not is_traced(n)])


def _part(value: Value, index: SourceIndex) -> Value:
    return Selection(value.shape, tuple(index), checked=True).get(value)


class Dim(NamedTuple):
    """One axis of a view. Its element k is at ``start + step * k`` on an axis of the source, or on none."""

    axis: int | None
    start: Integer
    step: int
    length: Integer

    def at(self, k: Integer) -> Integer:
        moved = k if self.step == 1 else self.step * k
        return moved if type(self.start) is int and not self.start else self.start + moved


class RunTimeArray(NDArrayOperatorsMixin):
    """What a transformed function sees in place of an array whose shape is traced.

    ``fixed`` gives the index on each source axis that no Dim covers: a number, or a function of the run-time indices.
    """

    _wraps_arrays = True
    __array_priority__ = 6000.0
    __hash__ = None  # type: ignore[assignment]

    def __init__(
        self, source: TracedArray | Formula, dims: Iterable[Dim], fixed: dict[int, Integer | Element] | None = None
    ) -> None:
        self.source, self.dims, self.fixed = source, tuple(dims), fixed or {}

    @classmethod
    def of(cls, x: object, lengths: Sequence[Integer] | None = None) -> "RunTimeArray":
        """View any array as a RunTimeArray: the whole of it, or its first ``lengths`` elements along each axis."""
        if isinstance(x, RunTimeArray):
            return x
        source = x if isinstance(x, TracedArray | Formula) else TracedArray(to_value(x))
        lengths = lengths or (source.lengths if isinstance(source, Formula) else source.shape)
        return cls(source, [Dim(axis, 0, 1, n) for axis, n in enumerate(lengths)])

    @property
    def lengths(self) -> list[Integer]:
        return [dim.length for dim in self.dims]

    @property
    def moving(self) -> list[Integer]:
        """The lengths that are traced."""
        return [n for n in self.lengths if is_traced(n)]

    @property
    def element_type(self) -> ArrayType:
        return ArrayType(tuple(int(n) for n in self.lengths if not is_traced(n)), self.dtype)

    @property
    def memory(self) -> TracedArray | None:
        return self.source.buffer if isinstance(self.source, Formula) else self.source

    def writable(self) -> TracedArray:
        return self.source.stored() if isinstance(self.source, Formula) else self.source

    @property
    def reads(self) -> frozenset[Storage]:
        memory = self.memory
        return frozenset({memory.storage}) if memory is not None else self.source.reads  # type: ignore[union-attr]

    def locate(self, indices: Values) -> SourceIndex:
        """The index into the source of the element at these run-time indices."""
        found: dict[int, Integer | slice] = {a: at(*indices) if callable(at) else at for a, at in self.fixed.items()}
        remaining = iter(indices)
        for dim in self.dims:
            k = next(remaining) if is_traced(dim.length) else None
            if dim.axis is not None and k is not None:
                found[dim.axis] = dim.at(k)
            elif dim.axis is not None:
                found[dim.axis] = as_index((range(dim.start, dim.at(dim.length), dim.step) or range(0),))[0]
        return [found[axis] for axis in range(len(found))]

    def static_order(self) -> Shape:
        """The permutation from the source's order of the static axes to this view's."""
        axes = [dim.axis for dim in self.dims if dim.axis is not None and not is_traced(dim.length)]
        return tuple(sorted(axes).index(axis) for axis in axes)

    def frozen(self) -> Element:
        """A function from run-time indices to the current elements, unaffected by later writes."""
        memory = self.memory
        read = functools.partial(_part, memory.value) if memory is not None else self.source.read
        order, shape = self.static_order(), self.element_type.shape
        if memory is not None and not memory.size:  # an empty source is never read at run time
            return lambda *indices: np.zeros(shape, self.dtype)[()]
        return lambda *indices: reshaped(transposed(read(self.locate(indices)), order), shape)  # type: ignore[arg-type]

    def with_dims(self, dims: Iterable[Dim]) -> "RunTimeArray":
        return RunTimeArray(self.source, dims, self.fixed)

    def pinned(self, axis: int, size: int) -> "RunTimeArray":
        """Make a run-time axis static, with a run-time check that its length is ``size`` or 1."""
        length, element, of = self.lengths[axis], self.frozen(), self.element_type
        require_equal(length, size, or_one=True)
        moving_before = sum(map(is_traced, self.lengths[:axis]))

        def along(*rest: Value) -> Value:
            def one(k: Value) -> Value:
                return element(*rest[:moving_before], as_value(least(k, length - 1)), *rest[moving_before:])

            return moveaxis(sweep([size]).tabulated(one, [size], of), 0, axis - moving_before)

        return RunTimeArray.of(computed([*self.lengths[:axis], size, *self.lengths[axis + 1 :]], along, [self]))

    def aligned(self, lengths: Sequence[Integer]) -> Element:
        """The element function of the array broadcast to these lengths. Static axes of length 1 are not expanded."""
        array = self.with_dims([Dim(None, 0, 1, 1)] * (len(lengths) - self.ndim) + list(self.dims))
        for axis, wanted in enumerate(lengths):
            if is_traced(array.lengths[axis]) and not is_traced(wanted):
                array = array.pinned(axis, int(wanted))
        dims, fixed, limits = [], dict(array.fixed), []
        for dim, wanted in zip(array.dims, lengths, strict=True):
            if is_traced(wanted):
                is_one = not is_traced(dim.length) and dim.length == 1
                agrees = is_one or same(dim.length, wanted)
                if not agrees:
                    require_equal(dim.length, wanted, or_one=True)
                if is_one and dim.axis is not None:
                    fixed[dim.axis] = dim.start
                limits.append(dim.length if is_traced(dim.length) and not agrees else None)
                dim = dim._replace(axis=None if is_one else dim.axis, length=wanted)
            dims.append(dim)
        element = RunTimeArray(array.source, dims, fixed).frozen()
        return lambda *at: element(*[k if n is None else least(k, n - 1) for k, n in zip(at, limits, strict=True)])

    def leading_part_of(self) -> Value | None:
        """The underlying buffer, if this array is a prefix of it along every axis, and otherwise None."""
        is_start = all(type(dim.start) is int and dim[:3] == (axis, 0, 1) for axis, dim in enumerate(self.dims))
        return self.memory.value if is_start and self.memory is not None and not self.fixed else None

    def padded(self, sizes: Shape) -> Value:
        """Copy the elements into the start of a buffer of shape ``sizes``."""
        moving = [axis for axis, n in enumerate(self.lengths) if is_traced(n)]
        order = moving + [axis for axis in range(self.ndim) if axis not in moving]
        value = sweep(self.moving).tabulated(self.frozen(), [sizes[axis] for axis in moving], self.element_type)
        return transposed(value, inverse(order))

    def specialised(self, does: str) -> TracedArray:
        """Specialise the trace on the current lengths, and return an ordinary array of that shape.

        The result is a copy of what may have been a view, so it is marked as a possible alias of the source.
        """
        sizes = [state.traces[0].specialise(as_value(n)) if is_traced(n) else n for n in self.lengths]
        if any(size is None for size in sizes):
            unsupported(does)
        array = TracedArray(self.padded(tuple(map(int, sizes))))  # type: ignore[arg-type]
        if all(map(has_bound, self.moving)) or self.memory is not None:
            array.storage.pair(self.writable().storage)
        return array

    @property
    def dtype(self) -> np.dtype:
        source = self.source
        return source.element.graph.outputs[0].dtype if isinstance(source, Formula) else source.dtype

    @property
    def ndim(self) -> int:
        return len(self.dims)

    @property
    def shape(self) -> tuple[int | UserArray, ...]:
        return tuple(to_user(n, weak=True) if is_traced(n) else int(n) for n in self.lengths)

    @property
    def size(self) -> int | UserArray:
        return math.prod(cast(Shape, self.shape))

    T = property(lambda self: np.transpose(self))
    real = property(lambda self: np.real(self))
    imag = property(lambda self: np.imag(self))

    def copy(self, order: str = "C") -> "RunTimeArray":
        return computed(self.lengths, self.frozen(), [self])

    def astype(self, dtype: np.dtype, copy: bool = True) -> "RunTimeArray":
        return TABLE["elementwise"](lambda x: x.astype(dtype), self)

    def conj(self) -> "RunTimeArray":
        return np.conjugate(self)  # type: ignore[return-value]

    conjugate = conj

    def setflags(self, write: bool | None = None) -> None:
        self.writable().setflags(write)

    def item(self, *index: Any) -> object:
        return self.specialised("takes .item of").item(*index)

    def fill(self, value: object) -> None:
        self[...] = value

    def __getitem__(self, index: object) -> Any:
        return TABLE["getitem"](self, index)

    def __setitem__(self, index: object, new: object) -> None:
        TABLE["setitem"](self, index, new)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: object, **kwargs: object) -> object:
        return TABLE["ufunc"](ufunc, method, *inputs, **kwargs)

    def __array_function__(self, function: Callable[..., object], _: object, args: Values, kwargs: Params) -> object:
        if function not in TABLE:
            does = f"calls {function.__name__} on"
            args, kwargs = tree.map(lambda x: x.specialised(does) if type(x) is RunTimeArray else x, (args, kwargs))
            return function(*args, **kwargs)
        return TABLE[function](*args, **kwargs)

    def __getattr__(self, name: str) -> object:
        if name in _METHODS.split():
            return functools.partial(getattr(np, name), self)
        if not name.startswith("_") and hasattr(np.ndarray, name):
            return getattr(self.specialised(f"takes .{name} of"), name)
        raise AbsentAttributeError(f"'numpy.ndarray' object has no attribute {name!r}")

    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        unsupported("needs the length of")

    def __len__(self) -> int:
        return len(self.specialised("needs the length of"))

    def __iter__(self) -> Iterator[Any]:
        return (self[k] for k in range(len(self)))

    __array__ = __bool__ = __float__ = _refuse
    __copy__ = __deepcopy__ = copy

    def __repr__(self) -> str:
        return f"<{self.dtype}[{', '.join('?' if is_traced(n) else str(n) for n in self.lengths)}] of traced length>"


AnyArray: TypeAlias = RunTimeArray | UserArray


def unsupported(does: str) -> NoReturn:
    raise refuse(
        f"{does} an array whose length is traced, which needs a fixed shape. Keep it fixed with np.where(mask, x, 0), "
        "or name the argument in jit's static_argnums. docs/python.md lists what such arrays support"
    )


def computed(lengths: Sequence[Integer], element: Element, operands: Sequence[RunTimeArray], keep: bool = False) -> Any:
    """A new array with this element function, lazy unless all its lengths are static.

    ``keep`` materialises it at once, for elements that are expensive.
    """
    moving = [n for n in lengths if is_traced(n)]
    if not moving:
        return to_user(element(), writable=True)
    closure = stage(lambda *at: [element(*map(counter_of, at, moving))], [INDEX] * len(moving))
    formula = Formula(lengths, closure, frozenset().union(*(operand.reads for operand in operands)))
    if (keep or len(closure.graph.nodes) > _MAX_FORMULA_NODES) and all(map(has_bound, moving)):
        formula.stored()
    return RunTimeArray.of(formula)
