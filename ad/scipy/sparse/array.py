"""The traced counterpart of SciPy's sparse arrays."""

import functools
import math
import operator
import sys
from collections.abc import Callable
from typing import Any, NoReturn, TypeAlias

import numpy as np

from flatgrad.ad.core import Shape, concrete, is_concrete
from flatgrad.ad.core.dispatch import REGISTRY, is_sparse
from flatgrad.ad.core.errors import TraceError, missing_attribute, user_line
from flatgrad.ad.core.types import Array, ArrayLike, Casting, DTypeLike, Index, Scalar, ShapeLike, Value
from flatgrad.ad.numpy.boundary import fresh, is_array, to_public, to_value
from flatgrad.ad.numpy.handle import TracedArray
from flatgrad.ad.scipy.sparse import algebra, plans
from flatgrad.ad.scipy.sparse.algebra import Sparse
from flatgrad.ad.scipy.sparse.drafts import Draft
from flatgrad.ad.scipy.sparse.matrix import DenseMatrix, as_array, as_matrix, is_matrix
from flatgrad.ad.scipy.sparse.pattern import FORMATS, Pattern, SciPyMatrix, pattern_of

# Functions with f(0) = 0. SciPy's arrays have each as a method, which is how np.sqrt(A) works on them.
_KEEP_ZERO = (
    "arcsin arcsinh arctan arctanh ceil deg2rad expm1 floor log1p rad2deg rint sign sin sinh sqrt tan tanh trunc"
)


def _operator(name: str, reflected: bool = False) -> Callable[..., "SparseArray | Array"]:
    return lambda self, other: operate(name, other, self) if reflected else operate(name, self, other)


def _inplace(name: str) -> Callable[..., "SparseArray | Array"]:
    def method(self: "SparseArray", other: object) -> "SparseArray":
        if not _is_scalar(other):
            return NotImplemented
        self.data = getattr(operator, name)(self.data, other)
        return self

    return method


def _accumulating(name: str) -> Callable[..., "SparseArray"]:
    """As in SciPy, only a ``lil_array`` adds in place."""

    def method(self: "SparseArray", other: object) -> "SparseArray":
        if not self.is_listed:
            return NotImplemented
        total = operate(name, self, other)
        if is_sparse(total):
            vars(self).update(vars(lift(total).astype(self.dtype).tolil()))
        else:
            self[:, :] = total
        return self

    return method


def _index_array(formats: tuple[str, ...], position: int) -> property:
    def get(self: "SparseArray") -> np.ndarray:
        if self.format not in formats:
            raise AttributeError
        return self.pattern.arrays[position]

    return property(get)


class SparseArray:
    """A fixed ``pattern`` and the stored values ``data``, with the methods of SciPy's sparse arrays.

    With ``legacy`` it behaves like ``csr_matrix`` and the other matrix classes, whose ``*`` is the matrix product. With
    ``is_listed`` it behaves like a ``lil_array``, but reports the format CSR. It can also hold data that SciPy's
    classes cannot, such as the stacked values that ``vmap`` and ``jacobian`` return.
    """

    __hash__ = None  # type: ignore[assignment]

    def __init__(self, pattern: Pattern, data: Array, legacy: bool = False, is_listed: bool = False) -> None:
        self._pattern, self._data, self.legacy = pattern, data, legacy
        self._draft = Draft(Sparse(pattern, to_value(data)), legacy) if is_listed else None

    def __setstate__(self, state: dict[str, object]) -> None:
        """Pickles of version 0.1 name the pattern and the data without underscores."""
        vars(self).update({f"_{key}" if key in ("pattern", "data") else key: x for key, x in state.items()})
        vars(self).setdefault("_draft", None)

    is_listed = property(lambda self: self._draft is not None)

    @property
    def pattern(self) -> Pattern:
        return self._pattern if self._draft is None else self._draft.finished().pattern

    @property
    def data(self) -> Array:
        return self._data if self._draft is None else to_public(self._draft.finished().data, writable=True)

    @data.setter
    def data(self, new: Array) -> None:
        vars(self).update(vars(SparseArray(self.pattern, new, self.legacy, self.is_listed)))

    @property
    def value(self) -> Sparse:
        """The current contents, as an immutable value."""
        data = to_value(self.data)
        if data.shape != (self.nnz,):
            raise ValueError(
                f"{user_line()}: a sparse array with {self.nnz} stored values has data of shape {data.shape}; "
                "a stack of values, as vmap or jacobian gives, is read through .data or mapped with vmap"
            )
        return Sparse(self.pattern, data)

    def _result(self, result: Sparse | Value) -> Any:
        if isinstance(result, Sparse):
            return build(result.pattern, to_public(result.data), self.legacy)
        return to_public(result)

    def _with_data(self, data: Array) -> "SparseArray":
        return build(self.pattern, data, self.legacy)

    def _map(self, function: Callable[[Array], Array]) -> "SparseArray":
        """Apply a function that need not be linear, so duplicates are added first."""
        pattern, data = algebra.canonical(self.value)
        return build(pattern, function(to_public(data)), self.legacy)

    def _dense(self, array: Array) -> "Array | DenseMatrix":
        return as_matrix(array) if self.legacy else array

    shape = property(lambda self: self._pattern.shape)
    ndim = property(lambda self: len(self.shape))
    format = property(lambda self: self._pattern.format)
    nnz = size = property(lambda self: self.pattern.nnz)
    dtype = property(lambda self: self._data.dtype)
    indices, indptr = _index_array(("csr", "csc"), 0), _index_array(("csr", "csc"), 1)
    row, col = _index_array(("coo",), -2), _index_array(("coo",), -1)
    coords = property(lambda self: (self.row, self.col) if self.ndim == 2 else (self.col,))
    T = property(lambda self: self.transpose())
    real = property(lambda self: self._with_data(self.data.real))
    imag = property(lambda self: self._with_data(self.data.imag))

    def example(self) -> SciPyMatrix:
        """An empty array of the SciPy class that this one imitates."""
        import scipy.sparse

        name = f"{'lil' if self.is_listed else self.format}_{'matrix' if self.legacy else 'array'}"
        return getattr(scipy.sparse, name)((1,) * self.ndim)

    def copy(self) -> "SparseArray":
        return self.tolil(copy=True) if self.is_listed else self._with_data(fresh(self.data))

    def eliminate_zeros(self) -> None:
        """Do nothing: the pattern cannot depend on values, so zeros stay stored and keep their derivatives."""

    def asformat(self, format: str | None, copy: bool = False) -> "SparseArray":
        if format == "lil":
            return self.tolil(copy)
        if format is None or (format == self.format and not self.is_listed):
            return self.copy() if copy else self
        if format not in FORMATS or (format == "csc" and self.ndim == 1):
            raise TraceError(f"{user_line()}: a traced sparse array is coo, csr or, with two axes, csc; not {format!r}")
        if self.is_listed:
            return self._with_data(fresh(self.data)).asformat(format)
        if format == "coo":
            return build(plans.listed(self.pattern), fresh(self.data) if copy else self.data, self.legacy)
        return self._result(algebra.canonical(self.value, format))

    tocoo = functools.partialmethod(asformat, "coo")
    tocsr = functools.partialmethod(asformat, "csr")
    tocsc = functools.partialmethod(asformat, "csc")

    def tolil(self, copy: bool = False) -> "SparseArray":
        if self.is_listed and not copy:
            return self
        pattern, data = algebra.canonical(self.value, "csr")
        return SparseArray(pattern, to_public(data, writable=True), self.legacy, is_listed=True)

    def getnnz(self, axis: int | None = None) -> int:
        return self.nnz if axis is None else _unsupported("getnnz along an axis")

    def toarray(self, order: str | None = None, out: object = None) -> Array:
        if out is not None:
            _unsupported("toarray with out=")
        dense = to_public(algebra.dense(self.value))
        return dense.copy("F") if order == "F" else dense

    def todense(self) -> "Array | DenseMatrix":
        return self._dense(self.toarray())

    def sum_duplicates(self) -> None:
        self._pattern, data = algebra.canonical(self.value)
        self._data = to_public(data)

    def astype(self, dtype: DTypeLike, casting: Casting = "unsafe", copy: bool = True) -> "SparseArray":
        if self.dtype == dtype:
            return self.copy() if copy else self
        return self._result(algebra.canonical(Sparse(self.pattern, to_value(self.data.astype(dtype, casting=casting)))))

    def conj(self) -> "SparseArray":
        return self._with_data(np.conjugate(self.data))

    conjugate = conj

    def transpose(self, axes: Shape | None = None, copy: bool = False) -> "SparseArray":
        if axes is not None and tuple(axes) == tuple(range(self.ndim)) and self.format == "coo" and not self.legacy:
            return self.copy()
        if axes is not None and tuple(axes) != tuple(range(self.ndim))[::-1]:
            raise ValueError(f"{user_line()}: a sparse array's transpose reverses its axes; found axes={axes}")
        pattern = plans.transposed(self.pattern) if self.ndim == 2 else self.pattern
        return build(pattern, fresh(self.data) if copy else self.data, self.legacy)

    def _rearranged(self, operation: Callable[[SciPyMatrix], SciPyMatrix]) -> Any:
        return self._result(algebra.rearranged(self.value, operation, self.legacy))

    def reshape(self, *shape: ShapeLike, order: str = "C", copy: bool = False) -> "SparseArray":
        return self._rearranged(lambda numbers: numbers.reshape(*shape, order=order))

    def diagonal(self, k: int = 0) -> Array:
        return to_public(algebra.diagonal(self.value, operator.index(k)))

    def trace(self, offset: int = 0) -> Array:
        return self.diagonal(offset).sum()

    def __getitem__(self, index: Index) -> Any:
        fixed = _constant_index(index)
        if self._draft is not None:
            selection = self._result(self._draft.read(fixed))
            return lift(selection).tolil() if is_sparse(selection) else selection
        selection = self._rearranged(lambda numbers: numbers[fixed])
        return selection if is_sparse(selection) or not selection.ndim else self._dense(selection)

    def __setitem__(self, index: Index, new: object) -> None:
        if self.ndim != 2 or self.format == "coo":
            _unsupported("assignment into the format coo, or into a vector,")
        value = algebra.dense(lift(new).value) if is_sparse(new) else to_value(as_array(new))
        if self._draft is not None:
            self._draft.write(_constant_index(index), value)
        elif (places := algebra.places(self.pattern, _constant_index(index))) is not None:
            self.data[places] = to_public(value.reshape(places.shape) if value.size == places.size else value)
        else:
            draft = Draft(self.value, self.legacy)
            draft.write(_constant_index(index), value)
            self._pattern, self._data = draft.finished().pattern, to_public(draft.finished().data, writable=True)

    def setdiag(self, values: ArrayLike, k: int = 0) -> None:
        if not -self.shape[0] < k < self.shape[1]:
            raise ValueError(f"{user_line()}: k exceeds array dimensions")
        new = to_value(values)
        steps = np.arange(min(self.shape[0] + min(k, 0), self.shape[1] - max(k, 0), *new.shape))
        self[steps - min(k, 0), steps + max(k, 0)] = to_public(new[: len(steps)] if new.ndim else new)

    def _axes(self, axis: int | Shape | None) -> Shape:
        return np.lib.array_utils.normalize_axis_tuple(range(self.ndim) if axis is None else axis, self.ndim)

    def sum(
        self, axis: int | Shape | None = None, dtype: DTypeLike | None = None, out: None = None
    ) -> "Array | DenseMatrix":
        if out is not None:
            raise TraceError(f"{user_line()}: a traced sparse array's sum and mean do not take out=")
        pattern, data = self.value
        data, axes = data.astype(np.zeros(0, data.dtype).sum(dtype=dtype).dtype), self._axes(axis)
        if len(axes) == self.ndim:
            return to_public(data.sum(dtype=data.dtype))
        kept = 1 - axes[0]
        sums = to_public(plans.add_up(data, plans.along(pattern, kept), self.shape[kept]))
        return as_matrix(np.expand_dims(sums, axes[0])) if self.legacy else sums

    def mean(
        self, axis: int | Shape | None = None, dtype: DTypeLike | None = None, out: None = None
    ) -> "Array | DenseMatrix":
        mean = self.sum(axis, out=out) / math.prod(self.shape[i] for i in self._axes(axis))
        return mean if dtype is None else mean.astype(dtype)

    def multiply(self, other: object) -> "SparseArray":
        if _is_scalar(other):
            return self._with_data(self.data * other)
        if is_sparse(other):
            return self._result(algebra.multiply(self.value, lift(other).value))
        return self._result(algebra.multiply_dense(self.value, to_value(as_array(other))))

    def dot(self, other: object) -> Any:
        return self.multiply(other) if _is_scalar(other) else self @ other

    def power(self, n: Scalar, dtype: DTypeLike | None = None) -> "SparseArray":
        if not _is_scalar(n) or _is_zero(n):
            raise NotImplementedError(f"{user_line()}: the power of a sparse array must be a scalar other than 0")
        own = self if dtype is None else lift(self.astype(dtype))
        if isinstance(n, int | float) and n > 0:
            return own._map(lambda data: data**n)
        return own._map(lambda data: np.where(data == 0, 0, np.where(data == 0, 1, data) ** n))  # SciPy stores no zero

    def __pow__(self, n: int) -> "SparseArray":
        if not self.legacy:
            return self.power(n)
        if self.shape[0] != self.shape[1]:
            raise TypeError(f"{user_line()}: sparse matrix is not square")
        if np.ndim(n) or np.iscomplexobj(n) or n != int(n) or n < 0:
            raise ValueError(f"{user_line()}: exponent must be an integer >= 0")
        if not n:
            _unsupported("the power 0")
        return functools.reduce(operator.matmul, [self] * (int(n) - 1), self.copy())

    def __neg__(self) -> "SparseArray":
        return self._with_data(-self.data)

    def __abs__(self) -> "SparseArray":
        return self._map(abs)

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", True)
    __matmul__, __rmatmul__ = _operator("matmul"), _operator("matmul", True)
    __lt__ = __le__ = __gt__ = __ge__ = __eq__ = __ne__ = __bool__ = lambda *_: _unsupported("a comparison")
    __iadd__, __isub__ = _accumulating("add"), _accumulating("subtract")
    __imul__, __itruediv__ = _inplace("imul"), _inplace("itruediv")

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: object, **kwargs: object) -> object:
        name = ufunc.__name__
        if method == "__call__" and not kwargs:
            if ufunc.nin == 2:
                return operate(name, *inputs)
            if name in ("absolute", "conjugate", "negative", *_KEEP_ZERO.split()):
                return self._map(ufunc)
        return _unsupported(f"np.{name}{' in place' * ('out' in kwargs)}")

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        caller = sys._getframe(1)
        if caller.f_globals.get("__name__", "").startswith("scipy.sparse."):
            return REGISTRY["sparse conversion"].function(self, caller)
        raise TraceError(f"{user_line()} passes a sparse array where a dense one is needed; call its .toarray()")

    def __getattr__(self, name: str) -> Callable[[], "SparseArray"]:
        if name in _KEEP_ZERO.split():
            return lambda: self._map(getattr(np, name))
        models = (getattr(sys.modules.get("scipy.sparse"), f"{own}_matrix", object) for own in ("csr", "coo", "lil"))
        is_absent = name in ("indices", "indptr", "row", "col")  # in this format
        model = object if is_absent else next((cls for cls in models if hasattr(cls, name)), object)
        raise missing_attribute(
            model, name, f"a traced sparse array has no attribute {name!r}; docs/sparse.md lists what it has"
        )

    def __repr__(self) -> str:
        return f"<sparse {self.pattern}: {self.data!r}>"


MatrixLike: TypeAlias = SparseArray | ArrayLike  # SciPy's own sparse arrays too


def _unsupported(what: str) -> NoReturn:
    raise TraceError(f"{user_line()}: {what} is not supported on a traced sparse array; use its .data or .toarray()")


def _is_scalar(x: object) -> bool:
    return np.isscalar(x) or getattr(x, "shape", None) == ()


def _is_zero(scalar: object) -> bool:
    """Whether a scalar is a zero that has no derivative."""
    value = to_value(scalar)
    return isinstance(value, np.ndarray | np.generic) and bool(value == 0)


def constant(index: Any) -> Any:
    """The concrete value of an index. It determines a pattern, so it must be known while tracing."""
    if isinstance(index, list) and TracedArray in set(map(type, index)):
        return [constant(item) for item in index]
    if type(index) is not TracedArray:
        return index
    if not is_concrete(index.value):
        raise TraceError(
            f"{user_line()} gives a sparse array indices that are traced by jit or vmap, but its pattern is fixed "
            "when the function is traced; close over the indices, or pass the sparse array itself"
        )
    return concrete(index.value)


def _constant_index(index: Index) -> Index:
    return tuple(map(constant, index)) if isinstance(index, tuple) else constant(index)


def build(pattern: Pattern, data: Any, legacy: bool = False) -> SparseArray:
    """SciPy's own array if it can hold ``data``, else a SparseArray."""
    if isinstance(data, np.ndarray) and data.dtype == object and is_array(data):
        data = to_public(to_value(data))
    plain = type(data) is np.ndarray and data.shape == (pattern.nnz,) and data.dtype.char in "?bBhHiIlLqQfdgFDG"
    return pattern.to_scipy(data, legacy) if plain else SparseArray(pattern, data, legacy)


def lift(matrix: SciPyMatrix) -> SparseArray:
    """Any sparse array as a SparseArray. SciPy's other formats become CSR."""
    if isinstance(matrix, SparseArray):
        return matrix
    import scipy.sparse

    legacy = scipy.sparse.isspmatrix(matrix)
    if matrix.format == "dia":  # whose own conversion drops zeros, which would tie the pattern to the values
        numbers = np.arange(1, matrix.data.size + 1).reshape(matrix.data.shape)
        numbers = type(matrix)((numbers, matrix.offsets), shape=matrix.shape).tocsr()
        return SparseArray(pattern_of(numbers), matrix.data.ravel()[numbers.data - 1], legacy)
    matrix = matrix if matrix.format in FORMATS else matrix.tocsr()
    return SparseArray(pattern_of(matrix, keep=True), matrix.data, legacy)


def operate(name: str, a: Any, b: Any) -> Any:
    """Apply the operator that NumPy calls ``name`` to two operands, of which at least one is sparse."""
    a, b = (lift(x) if is_sparse(x) else x for x in (a, b))
    own, other = (a, b) if isinstance(a, SparseArray) else (b, a)
    if name == "matmul" or (name == "multiply" and (own.legacy or is_matrix(a)) and not _is_scalar(other)):
        result = own._result(algebra.matmul(*(x.value if is_sparse(x) else to_value(as_array(x)) for x in (a, b))))
        return as_matrix(result) if is_matrix(other) and (own.legacy or other is a) else result
    if name == "multiply":
        return own.multiply(other)
    if name in ("add", "subtract"):
        return _add(a, b, name == "subtract")
    if name == "divide" and not is_sparse(b):
        if _is_scalar(b):  # SciPy divides by a scalar in double precision
            return a._with_data(a.data.astype(np.result_type(a.dtype, np.float64)) / b)
        return _divide(a, as_array(b))
    return _unsupported("division by a sparse array" if name == "divide" else name)


def _divide(a: SparseArray, dense: ArrayLike) -> SparseArray:
    with np.errstate(divide="ignore"):  # a divisor may be 0 where nothing is stored, as for an empty row's sum
        return a.multiply(np.divide(1, dense))


def _add(a: Any, b: Any, subtract: bool) -> object:
    own, other = (a, b) if isinstance(a, SparseArray) else (b, a)
    if is_sparse(other):
        return own._result(algebra.add(a.value, lift(-b).value if subtract else b.value))
    if _is_scalar(other):
        if not _is_zero(other):
            raise NotImplementedError(f"{user_line()}: adding a scalar would make a sparse array dense; use .toarray()")
        return -own if subtract and own is b else own.copy()
    x, y = (algebra.dense(x.value) if x is own else np.broadcast_to(to_value(as_array(x)), own.shape) for x in (a, b))
    return own._dense(to_public(x - y if subtract else x + y))
