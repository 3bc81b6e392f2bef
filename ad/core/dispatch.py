# mypy: disable-error-code="override, assignment"
"""How operators, array methods and NumPy's functions find their traceable implementations."""

import functools
import inspect
import sys
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, Literal, NamedTuple, Protocol, Self, TypeVar, cast

import numpy as np

from flatgrad.ad.core.errors import TraceError, user_line
from flatgrad.ad.core.types import Array, ArrayLike, AxisLike, DTypeLike, Index, Params, ShapeLike, Value

Function = TypeVar("Function", bound=Callable[..., object])
Traced = TypeVar("Traced", bound="ArrayMethods")
Role = Literal["value", "creates", "handles"]


class Implementation(NamedTuple):
    """A traceable stand-in for one of NumPy's functions.

    ``role`` says what it is given and what becomes of its result:

    - ``"value"``: immutable values in, new arrays out.
    - ``"creates"``: the same, and the result accepts traced writes even if it holds no traced value yet.
    - ``"handles"``: the user's own arrays in, so that it can return views of them or write into them.
    """

    name: str
    function: Callable[..., Any]
    role: Role = "value"
    on_floats: Callable[..., Value] | None = None  # the same ufunc, for operands that already have one float dtype


# Keyed by NumPy's function; ufuncs by name, as in "add" and "add.reduce", so SciPy's need no import.
# A method that a ufunc has no entry for falls to one such as "ufunc.reduce", which takes the ufunc first.
REGISTRY: dict[Hashable, Implementation] = {}


def implements(*targets: Callable[..., object] | str, role: Role = "value") -> Callable[[Function], Function]:
    """Register the decorated function for NumPy functions, ufuncs, or names such as ``"add.at"``.

    Leave out a keyword that it cannot honour: the call is then refused. ``out=`` is handled for it.
    """

    def decorate(function: Function) -> Function:
        for target in targets:
            key = target.__name__ if isinstance(target, np.ufunc) else target
            REGISTRY[key] = Implementation(key if isinstance(key, str) else _name(key), function, role)
        return function

    return decorate


def _name(function: Callable[..., object]) -> str:
    module = function.__module__.replace("._scimath_impl", ".scimath")  # as NumPy 2.1 has it
    return f"{module}.{function.__name__}".removeprefix("numpy.")


def invoke(implementation: Implementation, args: Sequence[object], kwargs: Params) -> Any:
    """Call an implementation; arguments that it does not take are refused by name."""
    try:
        return implementation.function(*args, **kwargs)
    except TypeError as error:
        if error.__traceback__ and error.__traceback__.tb_next is None:
            signature = inspect.signature(implementation.function)
            raise TraceError(
                f"{user_line()} calls {implementation.name} in a way that traced arrays do not support "
                f"({str(error).partition('() ')[2]}); it takes {', '.join(signature.parameters)}"
            ) from None
        raise


def _is_known(ufunc: np.ufunc) -> bool:
    """Whether this is NumPy's or SciPy's ufunc of that name, and not a namesake."""
    homes = (np._core.umath, sys.modules.get("scipy.special"))  # type: ignore[attr-defined]
    return any(getattr(home, ufunc.__name__, None) is ufunc for home in homes)


@functools.lru_cache(256)
def defers_to(kind: type) -> bool:
    """Whether our operators return NotImplemented for this class, so that its own run. Containers of traced arrays,
    such as ComponentArray, set ``_wraps_arrays`` for that. Other classes ask through NumPy's protocols, which we honour
    unless they convert to arrays."""
    if getattr(kind, "_wraps_arrays", False):
        return True
    asks = hasattr(kind, "__array_ufunc__") or hasattr(kind, "__array_priority__")
    opts_out = getattr(kind, "__array_ufunc__", False) is None
    is_xarray = _is_from("xarray", kind)  # it can hold any array
    return not hasattr(kind, "nnz") and (opts_out or (asks and (is_xarray or not hasattr(kind, "__array__"))))


def is_sparse(other: object) -> bool:
    """Whether this is one of SciPy's sparse arrays or a traced one, without importing either."""
    return hasattr(type(other), "nnz")


@functools.lru_cache(1024)
def _is_from(package: str, kind: type) -> bool:
    return any(str(base.__module__).partition(".")[0] == package for base in kind.__mro__)


def is_of_pandas(other: object) -> bool:
    """Whether this is an instance of one of pandas' classes, without importing them."""
    return _is_from("pandas", type(other))  # type: ignore[arg-type]


def is_of_xarray(other: object) -> bool:
    return _is_from("xarray", type(other))  # type: ignore[arg-type]


class _ArrayMethod(Protocol):
    """A method that gives a tracer on a tracer, and a handle on a handle."""

    def __get__(self, instance: Traced, owner: type | None = None, /) -> Callable[..., Traced]: ...


def _operator(name: str, reflected: bool = False) -> _ArrayMethod:
    def method(self: "ArrayMethods", other: object) -> object:
        if (result := self._on_floats(name, (other, self) if reflected else (self, other))) is not None:
            return result
        if defers_to(type(other)) or other is None or isinstance(other, str):  # type: ignore[arg-type]
            return NotImplemented
        if is_of_pandas(other):
            operands = (other, self) if reflected else (self, other)
            return REGISTRY["labelled ufunc"].function(getattr(np, name), *operands)
        if is_sparse(other):
            return REGISTRY["sparse operator"].function(name, *((other, self) if reflected else (self, other)))
        return self._apply(REGISTRY["operator"], (name, other, self) if reflected else (name, self, other), {})

    return cast(_ArrayMethod, method)


def _unary(name: str) -> _ArrayMethod:
    return cast(_ArrayMethod, lambda self: self._apply(REGISTRY["operator"], (name, self), {}))


def _method(function: Callable[..., object]) -> _ArrayMethod:
    return cast(
        _ArrayMethod, lambda self, *args, **kwargs: self.__array_function__(function, (), (self, *args), kwargs)
    )


def _one_or_many(args: tuple[object, ...]) -> object:
    return args[0] if len(args) == 1 else args


class ArrayMethods:
    """The interface of an ndarray, shared by the immutable traced value and the array that users hold."""

    __slots__ = ()
    __array_priority__ = 5000.0
    __pandas_priority__ = 5000
    __hash__ = None
    shape: tuple[int, ...]
    dtype: np.dtype

    def _apply(self, implementation: Implementation, args: Sequence[object], kwargs: Params) -> Any:
        return invoke(implementation, args, kwargs)

    def _on_floats(self, name: str, operands: Sequence[object]) -> Self | None:
        """A fast path for ufuncs on floats. None if these operands need the general path."""

    def _unsupported(
        self, name: str, function: Callable[..., object], args: Sequence[object], kwargs: Params
    ) -> object:
        raise TraceError(
            f"{user_line()} calls {name}, which flatgrad cannot trace; write it with the functions in "
            "docs/numpy.md, or give it a rule with custom_vjp"
        )

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: object, **kwargs: object) -> Any:
        if any(map(defers_to, map(type, inputs))):
            return NotImplemented
        if method == "__call__" and any(map(is_of_pandas, inputs)):
            return REGISTRY["labelled ufunc"].function(ufunc, *inputs, **kwargs)
        name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
        if ufunc.__name__ not in REGISTRY or not _is_known(ufunc):
            return self._unsupported(name, getattr(ufunc, method), inputs, kwargs)
        if name not in REGISTRY:
            return self._apply(REGISTRY[f"ufunc.{method}"], (ufunc, *inputs), kwargs)
        return self._apply(REGISTRY[name], inputs, kwargs)

    def __cupy_override_elementwise_kernel__(self, kernel: Any, *inputs: object, **kwargs: object) -> object:
        """CuPy's own ufuncs, such as ``cupy.sin``, come here. Its in-place operators add their target to the inputs."""
        ufunc = getattr(np, kernel.name.removeprefix("cupy_"), None)
        if not isinstance(ufunc, np.ufunc) or len(inputs) != ufunc.nin:
            raise TraceError(
                f"{user_line()} passes a traced value to {kernel.name}, or writes one into a plain CuPy array; "
                "use NumPy's functions, and create arrays with np.zeros(n, like=x)"
            )
        return self.__array_ufunc__(ufunc, "__call__", *inputs, **kwargs)

    def __array_function__(
        self, function: Callable[..., object], types: Iterable[type], args: Sequence[object], kwargs: Params
    ) -> Any:
        if any(getattr(cls, "_wraps_arrays", False) for cls in types):
            return NotImplemented
        if function not in REGISTRY:
            return self._unsupported(_name(function), function, args, kwargs)
        return self._apply(REGISTRY[function], args, kwargs)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        size = 1
        for length in self.shape:
            size *= length
        return size

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def T(self) -> Self:
        return self.transpose()

    @property
    def mT(self) -> Self:
        return self.swapaxes(-1, -2)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len() of unsized object")
        return self.shape[0]

    def __iter__(self) -> Iterator[Self]:
        return (self[i] for i in range(len(self)))

    def __getitem__(self, index: Index) -> Self:
        return self._apply(REGISTRY["getitem"], (self, index), {})

    def reshape(self, *shape: ShapeLike, **kwargs: object) -> Self:
        return self._apply(REGISTRY[np.reshape], (self, _one_or_many(shape)), kwargs)

    def transpose(self, *axes: AxisLike | np.ndarray) -> Self:
        return self._apply(REGISTRY[np.transpose], (self, _one_or_many(axes) if axes else None), {})

    def astype(self, dtype: DTypeLike, **kwargs: object) -> Self:
        return self._apply(REGISTRY[np.astype], (self, dtype), kwargs)

    def copy(self, order: str = "C") -> Self:
        return self._apply(REGISTRY[np.copy], (self, order), {})

    def flatten(self, order: str = "C") -> Self:
        return self.ravel(order).copy()

    def conj(self, out: Array | None = None) -> Self:
        return np.conjugate(self, out) if self.dtype.kind == "c" or out is not None else self

    def compress(self, condition: ArrayLike, *args: object, **kwargs: object) -> Self:
        return self.__array_function__(np.compress, (), (condition, self, *args), kwargs)

    def clip(self, min: ArrayLike | None = None, max: ArrayLike | None = None, *out: Array, **kwargs: object) -> Self:
        return self.__array_function__(np.clip, (), (self, min, max, *out), kwargs)

    conjugate = conj
    real = property(lambda self: self.__array_function__(np.real, (), (self,), {}))
    imag = property(lambda self: self.__array_function__(np.imag, (), (self,), {}))
    ravel, swapaxes, squeeze = _method(np.ravel), _method(np.swapaxes), _method(np.squeeze)
    sum, prod, mean = _method(np.sum), _method(np.prod), _method(np.mean)
    max, min, std, var = _method(np.max), _method(np.min), _method(np.std), _method(np.var)
    any, all = _method(np.any), _method(np.all)
    argmax, argmin, argsort = _method(np.argmax), _method(np.argmin), _method(np.argsort)
    argpartition = _method(np.argpartition)
    cumsum, cumprod, nonzero = _method(np.cumsum), _method(np.cumprod), _method(np.nonzero)
    dot, trace, diagonal = _method(np.dot), _method(np.trace), _method(np.diagonal)
    round, repeat = _method(np.round), _method(np.repeat)
    take, choose, searchsorted = _method(np.take), _method(np.choose), _method(np.searchsorted)

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", True)
    __floordiv__, __rfloordiv__ = _operator("floor_divide"), _operator("floor_divide", True)
    __mod__, __rmod__ = _operator("remainder"), _operator("remainder", True)
    __divmod__, __rdivmod__ = _operator("divmod"), _operator("divmod", True)
    __pow__, __rpow__ = _operator("power"), _operator("power", True)
    __matmul__, __rmatmul__ = _operator("matmul"), _operator("matmul", True)
    __and__, __rand__ = _operator("bitwise_and"), _operator("bitwise_and", True)
    __or__, __ror__ = _operator("bitwise_or"), _operator("bitwise_or", True)
    __xor__, __rxor__ = _operator("bitwise_xor"), _operator("bitwise_xor", True)
    __lshift__, __rlshift__ = _operator("left_shift"), _operator("left_shift", True)
    __rshift__, __rrshift__ = _operator("right_shift"), _operator("right_shift", True)
    __lt__, __le__ = _operator("less"), _operator("less_equal")
    __gt__, __ge__ = _operator("greater"), _operator("greater_equal")
    __eq__, __ne__ = _operator("equal"), _operator("not_equal")
    __neg__, __pos__ = _unary("negative"), _unary("positive")
    __abs__, __invert__ = _unary("absolute"), _unary("invert")
