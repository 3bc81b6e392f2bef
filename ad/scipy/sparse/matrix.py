"""The traced counterpart of ``np.matrix``, the type of the dense results of ``csr_matrix`` and similar classes."""

import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from flatgrad.ad.core import concrete, is_concrete, tree
from flatgrad.ad.core.dispatch import REGISTRY, is_sparse
from flatgrad.ad.core.errors import TraceError, missing_attribute, user_line
from flatgrad.ad.core.types import Array, DTypeLike, Index, Params, Tree
from flatgrad.ad.numpy.handle import TracedArray

_METHODS = {"all", "any", "argmax", "argmin", "astype", "conj", "conjugate", "copy", "cumsum", "diagonal", "dot"}
_METHODS |= {"flatten", "max", "mean", "min", "prod", "ravel", "reshape", "squeeze", "std", "sum", "trace"}
_METHODS |= {"transpose", "var"}


def as_array(x: object) -> Any:
    """A matrix, traced or plain, as an array. Anything else stays as it is."""
    return x.data if type(x) is DenseMatrix else np.asarray(x) if isinstance(x, np.matrix) else x


def is_matrix(x: object) -> bool:
    return isinstance(x, DenseMatrix | np.matrix)


def as_matrix(array: Array) -> "DenseMatrix | np.matrix":
    array = np.atleast_2d(array)
    return DenseMatrix(array) if isinstance(array, TracedArray) else array.view(np.matrix)


def _sample(x: object) -> object:
    """A plain sample array in place of a traced one. Square samples are positive definite."""
    if type(x) is DenseMatrix:
        return np.asarray(_sample(x.data)).view(np.matrix)
    if not isinstance(x, TracedArray):
        return x
    if is_concrete(x.value):
        return np.array(concrete(x.value))
    return (np.eye(*x.shape) + 0.5 if x.ndim == 2 else np.zeros(x.shape)).astype(x.dtype)


def _like_numpy(function: Callable[..., Tree], *args: object, **kwargs: object) -> Any:
    """Apply a function to the underlying arrays.

    A run on samples shows which results NumPy makes matrices, and their shapes.
    """

    def mapped(change: Callable[[object], object]) -> Tree:
        given, options = tree.map(change, (args, kwargs), is_leaf=is_matrix)
        return function(*given, **options)

    with np.errstate(all="ignore"):
        expected = mapped(_sample)
    return tree.map(lambda e, y: as_matrix(y.reshape(e.shape)) if is_matrix(e) else y, expected, mapped(as_array))


def _operators(name: str) -> tuple[Callable[..., "DenseMatrix"], Callable[..., "DenseMatrix"]]:
    function = getattr(operator, name)

    def apply(a: object, b: object) -> "DenseMatrix":
        if is_sparse(a) or is_sparse(b):
            operation = {"sub": "subtract", "mul": "matmul", "truediv": "divide"}.get(name, name)
            return REGISTRY["sparse operator"].function(operation, a, b)
        x, y = as_array(a), as_array(b)
        if name == "mul" and np.ndim(x) and np.ndim(y):
            return as_matrix(np.atleast_2d(x) @ np.atleast_2d(y))  # type: ignore[return-value]
        return as_matrix(function(x, y))  # type: ignore[return-value]

    return apply, lambda self, other: apply(other, self)


class DenseMatrix:
    """Wraps the traced array ``data``, so that ``*`` is the matrix product and slices keep two axes."""

    __array_priority__ = 2000.0
    __hash__ = None  # type: ignore[assignment]
    _wraps_arrays = True

    def __init__(self, data: Array) -> None:
        self.data = data

    A = property(lambda self: self.data)
    A1 = property(lambda self: self.data.ravel())
    T = property(lambda self: DenseMatrix(self.data.T))
    H = property(lambda self: DenseMatrix(self.data.T.conj()))
    I = property(lambda self: DenseMatrix(np.linalg.pinv(self.data)))  # noqa: E741

    def example(self) -> np.matrix:
        return np.zeros((1, 1), self.data.dtype).view(np.matrix)

    def __getattr__(self, name: str) -> Any:
        if name in ("shape", "ndim", "size", "dtype"):
            return getattr(self.data, name)
        if name not in _METHODS:
            raise missing_attribute(
                np.matrix, name, f"a traced np.matrix has no attribute {name!r}; its .A is an array"
            )
        return lambda *args, **kwargs: _like_numpy(operator.methodcaller(name, *args, **kwargs), self)

    def dot(self, other: object) -> "DenseMatrix":
        return self @ other

    def __getitem__(self, index: Index) -> "DenseMatrix | Array":
        return _like_numpy(operator.getitem, self, index)

    def __setitem__(self, index: Index, new: object) -> None:
        self.data[index] = as_array(new)  # type: ignore[index]

    def __len__(self) -> int:
        return len(self.data)

    def __pow__(self, n: int) -> "DenseMatrix":
        return DenseMatrix(np.linalg.matrix_power(self.data, n))

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: object, **kwargs: object) -> Tree:
        if ufunc is np.multiply and type(inputs[0]) is np.ndarray and inputs[0].ndim:
            raise TraceError(
                f"{user_line()} multiplies a plain array by a traced np.matrix, where * and np.multiply look alike "
                "but differ; write a @ m for the matrix product, or a * m.A for the elementwise one"
            )
        return _like_numpy(getattr(ufunc, method), *inputs, **kwargs)

    def __array_function__(
        self, function: Callable[..., Tree], _: object, args: Sequence[object], kwargs: Params
    ) -> Tree:
        return _like_numpy(function, *args, **kwargs)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        caller = sys._getframe(1)
        if caller.f_globals.get("__name__", "").startswith("scipy.sparse."):
            stand_in = REGISTRY["sparse conversion"].function(self.data, caller)  # makes its operators defer to ours
            if stand_in is not None:
                return stand_in
        return np.array(self.data, dtype, copy=copy)

    def __repr__(self) -> str:
        return f"<matrix {self.data!r}>"

    __add__, __radd__ = _operators("add")
    __sub__, __rsub__ = _operators("sub")
    __mul__, __rmul__ = _operators("mul")
    __truediv__, __rtruediv__ = _operators("truediv")
    __matmul__, __rmatmul__ = _operators("matmul")
    __lt__, __gt__ = _operators("lt")
    __le__, __ge__ = _operators("le")
    __eq__, __ne__ = _operators("eq")[0], _operators("ne")[0]  # type: ignore[assignment]
    __neg__, __abs__ = (lambda self: DenseMatrix(-self.data)), (lambda self: DenseMatrix(abs(self.data)))


tree.register(DenseMatrix, lambda m: ([m.data], None), lambda _, parts: as_matrix(parts[0]))
