"""A flat vector whose parts have names."""

import operator
import sys
from collections.abc import Callable, Hashable, Iterator, KeysView, Sequence
from typing import Any, TypeAlias

import numpy as np

from flatgrad.ad.core import concrete, is_concrete, tree
from flatgrad.ad.core.dispatch import REGISTRY, is_sparse
from flatgrad.ad.core.types import Array, ArrayLike, DTypeLike, Params, Tree
from flatgrad.ad.numpy.boundary import is_array, is_numeric
from flatgrad.ad.numpy.handle import is_handle
from flatgrad.parameters.axes import Axes, Constant, Member, Place, Slot
from flatgrad.parameters.packing import as_array, checked, list_shape, named_tree, pack, read, write

# NumPy functions that return a ComponentArray: elementwise ones always, and reductions if they act on a batch axis.
_ELEMENTWISE = {np.zeros_like, np.ones_like, np.empty_like, np.full_like, np.copy, np.astype, np.where, np.clip}
_ELEMENTWISE |= {np.real, np.imag, np.angle, np.round, np.nan_to_num, np.isclose, np.broadcast_to}
_REDUCTIONS = {np.sum, np.prod, np.mean, np.std, np.var, np.median, np.max, np.min, np.any, np.all, np.cumsum}
_METHODS: dict[str, Any] = {f.__name__: f for f in (*_REDUCTIONS, np.clip, np.round)} | {"conj": np.conj}


Operator: TypeAlias = Callable[["ComponentArray", object], "ComponentArray"]


def _binary(function: Callable[..., object]) -> tuple[Operator, Operator]:
    def forward(self: "ComponentArray", other: object) -> Any:
        if other is None or isinstance(other, str):
            return NotImplemented
        return self._named(function(self.data, self._operand(other)))

    return forward, lambda self, other: self._named(function(other, self.data))


def _arithmetic(name: str) -> tuple[Operator, Operator, Operator]:
    update = getattr(operator, f"i{name}")

    def inplace(self: "ComponentArray", other: object) -> "ComponentArray":
        self.data = update(self.data, self._operand(other))
        return self

    return (*_binary(getattr(operator, f"__{name}__")), inplace)


class ComponentArray:
    """A flat vector with named views, made from a tree or from keywords.

    The attribute ``data`` is the vector, of shape ``(size,)``, or ``(..., size)`` for a batch. ``p.a.b`` and
    ``p["a"]["b"]`` are views of it, and assigning to them writes into it. Arithmetic and ufuncs keep the names. The
    transforms see a tree with one leaf.

    Floating-point and complex arrays, Python numbers and lists of numbers are copied into ``data``, in their widest
    dtype. A real array among complex ones still reads as real. An array that appears twice is stored once. Integer
    arrays and other leaves are kept as constants in the layout, ``axes``.

    Args:
        whole: A tree of the components, or a ComponentArray to copy.
        **components: The components by name, instead of ``whole``. Each may be a tree.

    Examples:
        >>> p = fg.ComponentArray(rate=0.5, layer={"weight": np.ones((2, 2)), "bias": [0.0, 0.0]})
        >>> p.layer.bias += 3
        >>> 2 * p
        ComponentArray of 7 float64
          rate          ()      1.
          layer.weight  (2, 2)  [2., 2., 2., 2.]
          layer.bias    (2,)    [6., 6.]
    """

    __slots__ = ("axes", "data")
    __hash__ = None  # type: ignore[assignment]
    __array_priority__ = 2000.0
    _wraps_arrays = True
    _names_last_axis = True
    axes: Axes
    data: Array

    def __init__(self, whole: Tree = None, /, **components: Tree) -> None:
        if whole is not None and components:
            raise TypeError("ComponentArray takes a tree or keywords, not both")
        if is_numeric(whole) or list_shape(whole):
            raise TypeError(
                "ComponentArray needs names, as in ComponentArray(x=array); p.like(array) reuses those of p"
            )
        if isinstance(whole, ComponentArray):
            self.axes, self.data = whole.axes, whole.data.copy()
        else:
            self.axes, self.data = pack(components if whole is None else whole)

    def like(self, flat: ArrayLike) -> "ComponentArray":
        """Put this layout on another flat array, without copying it.

        Args:
            flat: An array of shape ``(..., size)``.

        Returns:
            A ComponentArray whose ``data`` is ``flat``.
        """
        return _assemble(self.axes, [checked(self.axes, as_array(self._operand(flat)))])

    def labels(self) -> list[str]:
        """Return the name of each element of the vector, such as ``layer.weight[0,1]``."""
        return self.axes.labels()

    def to_tree(self) -> Any:
        """Return the tree that this was made from, with views of ``data`` as its arrays."""
        whole, places = self._source()
        views = {place: read(whole, place) for place in dict.fromkeys(places)}
        return self.axes.structure.unflatten([views[place] for place in places])

    def keys(self) -> KeysView[Hashable]:
        """Return the names of the top-level components."""
        return self.axes.members.keys()

    def values(self) -> list[Any]:
        """Return the top-level components, as views."""
        return [self[name] for name in self.axes.members]

    def items(self) -> list[tuple[Hashable, Any]]:
        """Return the pairs ``(name, component)`` of the top level."""
        return [(name, self[name]) for name in self.axes.members]

    def get(self, name: Hashable, default: Tree = None) -> Any:
        """Look up a top-level component that may be missing.

        Args:
            name: The component's name.
            default: What to return if there is none of that name.

        Returns:
            A view of the component, or ``default``.
        """
        return self[name] if name in self.axes.members else default

    def copy(self) -> "ComponentArray":
        """Return a ComponentArray with the same layout and a copy of the data."""
        return self._named(self.data.copy())

    def astype(self, dtype: DTypeLike, **options: Any) -> "ComponentArray":
        """Cast the vector to another dtype.

        Args:
            dtype: The new dtype.
            **options: Passed to ``ndarray.astype``.

        Returns:
            A ComponentArray with the same layout.

        Raises:
            TypeError: If the cast would drop imaginary parts.
        """
        if self.dtype.kind == "c" and np.dtype(dtype).kind in "fiu":
            raise TypeError(
                f"astype({np.dtype(dtype)}) would lose the imaginary parts; give a complex dtype, or take .real"
            )
        return self._named(self.data.astype(dtype, **options))

    shape = property(lambda self: self.data.shape)
    dtype = property(lambda self: self.data.dtype)
    ndim = property(lambda self: self.data.ndim)
    size = property(lambda self: self.data.size)

    @classmethod
    def _of(cls, axes: Axes, data: Array) -> "ComponentArray":
        """The unchecked constructor. Pickles call it by this name."""
        return _assemble(axes, [data])

    def _source(self) -> tuple[Array, Sequence[Place]]:
        """The array that holds the components, and their places in it."""
        return checked(self.axes, self.data), self.axes.places

    def _only(self, keep: Sequence[bool], data: Array) -> "ComponentArray":
        """Wrap ``data``, which holds only the leaves that ``keep`` selects. The other leaves read as None."""
        places = [place if flag else Constant(None) for place, flag in zip(self.axes.places, keep, strict=True)]
        return _assemble(Axes.packed(self.axes.structure, places), [data])

    def _keeping_real(self) -> "ComponentArray":
        """Zero the imaginary parts that arithmetic on the whole vector may have given its real components."""
        real = self.axes.real_elements
        if real is None or not is_array(self.data) or self.dtype.kind != "c":
            return self
        return self._named(np.where(np.asarray(real, like=self.data), self.data.real, self.data))

    def _read(self, member: Member) -> Any:
        whole, places = self._source()
        return _component(whole, places[member.leaves], member.axes, member.offset)

    def _write(self, name: Hashable, value: Any) -> None:
        axes, leaves, _ = self.axes.member(name)
        whole, places = self._source()
        if axes.structure.kind is None:
            return write(whole, places[leaves.start], value, str(name))
        if is_array(value) and value.shape:
            value = _assemble(axes, [value])
        new = axes.structure.match(
            named_tree(value), str(name), spread=lambda node: is_numeric(node) and not np.ndim(node)
        )
        for place, leaf, path in zip(places[leaves], new, axes.structure.paths(str(name)), strict=True):
            if type(place) is Slot:
                write(whole, place, leaf, path)

    def _is_name(self, index: object) -> bool:
        return isinstance(index, str) or (type(index) is int and index in self.axes.members)

    def __getitem__(self, index: Any) -> Any:
        if self._is_name(index):
            return self._read(self.axes.member(index))
        part = self.data[_plain(index)]
        return self._named(part) if _spares_last_axis(index, self.data.ndim) else part

    def __setitem__(self, index: Any, value: Tree) -> None:
        if self._is_name(index):
            self._write(index, value)
        elif self.dtype.kind != "c" and getattr(getattr(value, "dtype", None), "kind", "") == "c":
            raise TypeError("the vector is real, so it cannot take a complex value; build it from a complex one")
        else:
            self.data[_plain(index)] = self._operand(value) if _spares_last_axis(index, self.ndim) else _plain(value)

    def __getattr__(self, name: str) -> Any:
        """Look up a component first and an array attribute second, so a component may be named ``T`` or ``mean``."""
        if name.startswith("__") or name in ComponentArray.__slots__:
            raise AttributeError(name)
        if name in self.axes.members:
            return self._read(self.axes.members[name])
        if name in ("real", "imag"):
            return getattr(np, name)(self)
        if name in _METHODS:
            return lambda *args, **kwargs: _METHODS[name](self, *args, **kwargs)
        if not name.startswith("_") and hasattr(np.ndarray, name):
            return getattr(self.data, name)
        raise AttributeError(f"no component is named {name!r}; there are {list(self.axes.members)}")

    def __setattr__(self, name: str, value: Tree) -> None:
        if name in ComponentArray.__slots__:
            object.__setattr__(self, name, value)
        elif name in self.axes.members:
            self._write(name, value)
        else:
            raise AttributeError(f"no component is named {name!r}; there are {list(self.axes.members)}")

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *(name for name in self.axes.members if isinstance(name, str))]

    def __contains__(self, item: object) -> bool:
        return item in self.axes.members if isinstance(item, str) else item in self.data

    def __len__(self) -> int:
        return len(self.data)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.data) if self.ndim == 1 else map(self._named, self.data)

    def __bool__(self) -> bool:
        return bool(self.data)

    def _operand(self, other: object) -> Any:
        """Unwrap the other operand of an elementwise operation. A ComponentArray must have the same layout."""
        if not isinstance(other, ComponentArray):
            return other
        if other.axes is not self.axes:
            raise ValueError(f"cannot combine ComponentArrays of different layouts: {self.axes} and {other.axes}")
        return other.data

    def _named(self, result: object) -> Any:
        if isinstance(result, tuple):
            return tuple(map(self._named, result))
        fits = getattr(result, "shape", ())[-1:] == (self.axes.size,) and not is_sparse(result)
        return _assemble(self.axes, [result]) if fits else result

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        caller = sys._getframe(1)
        if is_handle(self.data) and caller.f_globals.get("__name__", "").startswith("scipy.sparse."):
            stand_in = REGISTRY["sparse conversion"].function(self.data, caller)  # makes matrix @ self defer to us
            if stand_in is not None:
                return stand_in
        return np.array(self.data, dtype, copy=copy)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: object, **kwargs: object) -> Any:
        if method == "at":
            return ufunc.at(*_plain(inputs))
        elementwise = method == "__call__" and ufunc.signature is None
        return self._call(getattr(ufunc, method), inputs, kwargs, elementwise)

    def __array_function__(
        self, function: Callable[..., object], types: object, args: Sequence[Any], kwargs: Params
    ) -> object:
        if function in (np.zeros, np.ones, np.empty, np.full, np.array, np.asarray, np.eye, np.arange):
            return function(*_plain(args), **kwargs, like=self.data)
        named = function in _ELEMENTWISE and not (function is np.where and len(args) == 1)
        if function in _REDUCTIONS or function in (np.stack, np.concatenate):
            axis = args[1] if len(args) > 1 else kwargs.get("axis", None if function in _REDUCTIONS else 0)
            rank = self.ndim + (function is np.stack)
            named = axis is not None and rank - 1 not in np.ravel(axis) % rank
        return self._call(function, args, kwargs, named)

    def _call(self, function: Callable[..., object], args: Sequence[object], kwargs: Params, named: bool) -> object:
        strip = self._operand if named else _data
        result = function(*_plain(args, strip), **{key: _plain(value, strip) for key, value in kwargs.items()})
        out = kwargs.get("out")
        out = out[0] if isinstance(out, tuple) and len(out) == 1 else out
        if out is not None and not isinstance(out, tuple):
            return out
        return self._named(result) if named else result

    def __reduce__(self) -> tuple[object, ...]:
        return ComponentArray._of, (self.axes, self.data)

    def __repr__(self) -> str:
        if not is_array(self.data) or self.shape[-1:] != (self.axes.size,):
            return f"ComponentArray({self.data!r}, {self.axes})"
        data: Any = self.data.value if is_handle(self.data) else self.data
        data, first, rows = concrete(data) if is_concrete(data) else None, dict[Place, str](), []
        for path, place in zip(self.axes.structure.paths(), self.axes.places, strict=True):
            if isinstance(place, Constant):
                rows.append((path, "", f"constant {' '.join(repr(place.value).split())}"))
            else:
                tied = first.setdefault(place, path) != path
                text = f"tied to {first[place]}" if tied else "traced" if data is None else _summary(read(data, place))
                rows.append((path, str(self.shape[:-1] + place.shape), text))
        left, middle = (max((len(row[i]) for row in rows), default=0) for i in (0, 1))
        lines = [f"  {path:{left}}  {shape:{middle}}  {text}" for path, shape, text in rows]
        return "\n".join([f"ComponentArray of {' x '.join(map(str, self.shape))} {self.dtype}", *lines])

    __copy__ = copy
    __add__, __radd__, __iadd__ = _arithmetic("add")
    __sub__, __rsub__, __isub__ = _arithmetic("sub")
    __mul__, __rmul__, __imul__ = _arithmetic("mul")
    __truediv__, __rtruediv__, __itruediv__ = _arithmetic("truediv")
    __floordiv__, __rfloordiv__, __ifloordiv__ = _arithmetic("floordiv")
    __mod__, __rmod__, __imod__ = _arithmetic("mod")
    __pow__, __rpow__, __ipow__ = _arithmetic("pow")
    __and__, __rand__, __iand__ = _arithmetic("and")
    __or__, __ror__, __ior__ = _arithmetic("or")
    __xor__, __rxor__, __ixor__ = _arithmetic("xor")
    __lt__, __le__, __eq__ = (_binary(f)[0] for f in (operator.lt, operator.le, operator.eq))  # type: ignore[assignment]
    __gt__, __ge__, __ne__ = (_binary(f)[0] for f in (operator.gt, operator.ge, operator.ne))  # type: ignore[assignment]

    def __matmul__(self, other: ArrayLike) -> Array:
        return self.data @ _data(other)

    def __rmatmul__(self, other: ArrayLike) -> Array:
        return other @ self.data

    def __neg__(self) -> "ComponentArray":
        return self._named(-self.data)

    def __pos__(self) -> "ComponentArray":
        return self._named(+self.data)

    def __abs__(self) -> "ComponentArray":
        return self._named(abs(self.data))

    def __invert__(self) -> "ComponentArray":
        return self._named(~self.data)


class _Scattered(ComponentArray):
    """A component that is not one slice, because it shares a tied array with an earlier component.

    Its leaves are still views, but its ``data`` is a read-only copy.
    """

    __slots__ = ("_places", "_whole")

    def __init__(self, whole: Array, places: Sequence[Place], axes: Axes) -> None:
        for name, value in {"_whole": whole, "_places": places, "axes": axes}.items():
            object.__setattr__(self, name, value)

    @property
    def data(self) -> Array:  # type: ignore[override]
        parts = [self._whole[..., p.start : p.stop] for p in dict.fromkeys(self._places) if type(p) is Slot]
        data = np.concatenate(parts, axis=-1)
        return np.broadcast_to(data, data.shape)

    def _source(self) -> tuple[Array, Sequence[Place]]:
        return self._whole, self._places

    def _read(self, member: Member) -> Any:
        return super()._read(member._replace(offset=member.axes.offset_in(self._places[member.leaves])))

    def _by_assignment(self, other: object) -> Any:
        """``p.part *= 2`` becomes ``p.part = p.part * 2``, which writes each array by name."""
        return NotImplemented

    __iadd__ = __isub__ = __imul__ = __itruediv__ = __ifloordiv__ = __imod__ = __ipow__ = _by_assignment


_new = object.__new__
_set_axes, _set_data = (vars(ComponentArray)[name].__set__ for name in ("axes", "data"))


def _assemble(axes: Axes, children: Sequence[Any]) -> ComponentArray:
    """Unflatten a ComponentArray. Nothing is checked: a tree map may put None, an axis or anything in the leaf."""
    node = _new(ComponentArray)
    _set_axes(node, axes)
    _set_data(node, children[0])
    return node


tree.register(ComponentArray, lambda node: ((node.data,), node.axes), _assemble, lambda axes: ("data",))
tree.RESOLVERS.append(lambda cls: tree.kind_of(ComponentArray) if issubclass(cls, ComponentArray) else None)


def _component(whole: Array, places: Sequence[Place], axes: Axes, offset: int | None) -> Any:
    """Read a node: a view for a leaf, a ComponentArray for a dict or dataclass, and else the node with views in it."""
    kind, meta, _ = axes.structure
    if kind is None:
        return read(whole, places[0])
    if kind.keyed or (kind.names and kind.names(meta) is meta):
        if axes.real_elements is None and any(type(place) is Slot and place.real for place in places):
            whole = whole.real
        if offset is None:
            return _Scattered(whole, places, axes)
        return _assemble(axes, [whole[..., offset : offset + axes.size]])
    children = [_component(whole, places[at], own, own.offset_in(places[at])) for own, at, _ in axes.children]
    node = kind.unflatten(meta, children)
    return tuple(node) if type(node) is list else node  # an assignment to a new list would be lost


def _data(x: object) -> Any:
    return x.data if isinstance(x, ComponentArray) else x


def _plain(x: Any, strip: Callable[[object], object] = _data) -> Any:
    return type(x)(_plain(item, strip) for item in x) if type(x) in (tuple, list) else strip(x)


def _spares_last_axis(index: object, rank: int) -> bool:
    """Whether this index leaves the last axis whole and in last place, so that the names still apply."""
    entries = index if isinstance(index, tuple) else (index,)
    if not entries or (isinstance(entries[-1], slice) and entries[-1] == slice(None)):
        return True
    counted = [entry for entry in entries if entry is not None and entry is not Ellipsis]
    used = sum(np.ndim(entry) if getattr(entry, "dtype", None) == "?" else 1 for entry in counted)
    return used < rank and not any(entry is Ellipsis for entry in entries[:-1])


def _summary(array: Array) -> str:
    text = np.array2string(array.ravel(), 1000, precision=4, separator=", ", threshold=6, edgeitems=2)
    return text if array.shape else text[1:-1]
