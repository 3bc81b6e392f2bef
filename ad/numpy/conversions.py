# mypy: disable-error-code="override, assignment"
"""Converting a traced array to plain Python or NumPy values, or refusing to where that would lose a derivative."""

import math
import operator
import re
import sys
import weakref
from collections.abc import Callable
from typing import Any, NoReturn, Self, cast

import numpy as np

from flatgrad.ad.core import (
    TO_BRANCH,
    TO_COUNT,
    Tracer,
    concrete,
    escaped,
    is_concrete,
    is_inexact,
    is_weak,
    refuse,
    state,
)
from flatgrad.ad.core.device import is_traced
from flatgrad.ad.core.dispatch import REGISTRY, ArrayMethods
from flatgrad.ad.core.dtypes import dtype_kind
from flatgrad.ad.core.errors import TraceError, user_line
from flatgrad.ad.core.history import is_differentiating
from flatgrad.ad.core.types import DTypeLike, Value

NUMERALS = re.compile(r"\d+\.\d+(?:e[-+]?\d+)?|\d+e[-+]?\d+")
_MAX_SHOWN = 100_000


def complex_in_object_array() -> TraceError:
    return TraceError(
        f"{user_line()} makes complex numbers from traced values that went through np.array or np.asarray. Those "
        "give an object array, whose real and imaginary parts NumPy gets wrong; use np.stack, flatgrad.asarray "
        "or 'import flatgrad.numpy as np'"
    )


def _loses_derivative(what: str) -> Callable[..., object]:
    def method(self: "Conversions", *args: object) -> object:
        value = self._alive()
        if not is_traced(value):
            return getattr(concrete(value).copy(), what)(*args)
        if not is_inexact(value.dtype):
            return getattr(concrete(value, TO_COUNT), what)(*args)
        raise refuse(
            "turns a traced value into a plain number, which would lose its derivative. In code without hooks "
            "(see docs/python.md), float(x), x.item(), math.sin(x) and a write into a plain array all do this. Use "
            "NumPy's functions, and create arrays with np.zeros(n, like=x) or flatgrad.numpy. To log or plot a value, "
            "use has_aux=True or flatgrad.debug.callback"
        )

    return method


class Conversions(ArrayMethods):
    """The methods of TracedArray that return untraced values, such as ``__bool__``, ``__int__`` and ``__array__``."""

    __slots__ = ()
    scalar: bool
    storage: Any  # a handle.Storage

    @property
    def value(self) -> Value:
        raise NotImplementedError

    def _alive(self) -> Value:
        value = self.value
        if isinstance(value, Tracer) and not value.owner.alive:
            raise escaped(value.owner)
        return value

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        """Convert to an object array of traced scalars, for calls that NumPy does not dispatch, such as
        ``np.array([a, b])``.

        That becomes a traced array again when it is combined with one or returned from the function.
        """
        caller = sys._getframe(1)
        if caller.f_globals.get("__name__", "").startswith("scipy.sparse."):
            stand_in = REGISTRY["sparse conversion"].function(self, caller)
            if stand_in is not None:
                return stand_in
        value = self._alive()
        if caller.f_globals.get("__name__", "").startswith("pandas.") and is_traced(value) and not self.scalar:
            raise refuse("gives pandas a traced array in code without hooks, where it would become an object array")
        array = self._object_array(value, dtype) if isinstance(value, Tracer) else np.array(value, dtype)
        if not copy and not self.scalar:
            array.flags.writeable = False
            self.storage.exposed = weakref.ref(array)
        return array

    def _object_array(self, value: Value, dtype: DTypeLike | None) -> np.ndarray:
        error = refuse(
            "converts a traced value to a plain array, which would lose its derivative or need its numbers. "
            "Use np.stack, flatgrad.asarray or 'import flatgrad.numpy as np'; create arrays to write into "
            "with np.zeros(n, like=x); index a plain array with flatgrad.asarray(table)[i]"
        )
        if self.dtype.kind == "c" or (dtype is not None and np.dtype(dtype) != object):
            raise error
        array = np.empty(self.size, object)
        for i, element in enumerate(value.reshape(-1) if self.shape else [value]):
            array[i] = cast("Callable[[Value], Conversions]", type(self))(element)
            array[i].storage.boxed = True
        self.storage.boxed |= self.scalar  # NumPy stores a scalar from a list as it is, without copying
        return array.reshape(self.shape).copy()

    def __bool__(self) -> bool:
        value = self._alive()
        return bool(concrete(value if value.size != 1 or value.dtype == bool else value != 0, TO_BRANCH))

    def _concrete_rounded(self, rounding: Callable[[Value], Value]) -> Any:
        """The concrete value after rounding. jit then specialises on the rounded number, which far more calls share."""
        value = self._alive()
        return concrete(value if is_concrete(value) or dtype_kind(value.dtype) != "f" else rounding(value), TO_COUNT)

    def __int__(self) -> int:
        return int(self._concrete_rounded(np.trunc))

    def __index__(self) -> int:
        if self.dtype.kind not in "iub" or self.shape:
            return operator.index(np.zeros(self.shape, self.dtype)[()])
        return operator.index(concrete(self._alive(), TO_COUNT))

    def __hash__(self) -> int:
        if not self.scalar:
            raise TypeError("unhashable type: 'numpy.ndarray'")
        if is_inexact(self.dtype) and is_traced(self.value) and is_differentiating():
            if not self.storage.is_key:
                raise refuse("uses a differentiated number as a key in code without hooks, which may keep it")
            if not is_concrete(self.value):
                raise refuse("uses a differentiated number as a key, which compiled code cannot do")
        return hash(concrete(self._alive(), TO_COUNT))

    def __floor__(self) -> int:
        return math.floor(self._concrete_rounded(np.floor))

    def __ceil__(self) -> int:
        return math.ceil(self._concrete_rounded(np.ceil))

    def __round__(self, digits: int | None = None) -> int | Self:
        return round(self._concrete_rounded(np.rint)) if digits is None else self.round(digits)

    def __contains__(self, item: object) -> bool:
        return bool((self == item).any())

    def __format__(self, spec: str) -> str:
        if not is_concrete(self.value):
            return repr(self)
        numbers = concrete(self.value)
        return self._shown(format(numbers.item() if self.scalar and is_weak(self.value) else numbers, spec))

    def _shown(self, text: str) -> str:
        """Remember the numerals in this text, so that parsing one back, which would lose its derivative, is
        detected."""
        if is_inexact(self.dtype) and is_traced(self.value) and len(state.shown) < _MAX_SHOWN:
            state.shown.update(dict.fromkeys(NUMERALS.findall(text), self.value))
        return text

    def __str__(self) -> str:
        return format(self)

    def __repr__(self) -> str:
        return self._shown(f"Traced({concrete(self.value)!r})") if is_concrete(self.value) else repr(self.value)

    def __reduce__(self) -> NoReturn:
        raise TraceError(f"{user_line()} pickles a traced value; return it from the function first")

    __trunc__ = __int__
    __float__, __complex__ = _loses_derivative("__float__"), _loses_derivative("__complex__")
    item, tolist, tobytes = _loses_derivative("item"), _loses_derivative("tolist"), _loses_derivative("tobytes")
