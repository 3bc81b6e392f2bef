"""Numbers and arrays whose type depends on the path taken, as after ``y = 1 if c else 2.5`` and ``np.full(3, y)``.

Such a *mixed* value is stored in one dtype, and its storage lists the types that it could have in Python. That set
propagates to whatever is computed from it. An operation whose result would differ between the types is refused, such as
a write to an array that may be an integer array.
"""

import itertools
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from flatgrad.ad.core import is_weak, refuse
from flatgrad.ad.core.dispatch import implements
from flatgrad.ad.core.errors import TraceError
from flatgrad.ad.numpy.handle import TracedArray
from flatgrad.ad.numpy.values import NUMBERS

_CAST_TO_FIRST = {"full_like", "insert", "pad"}  # these cast their other arguments to the dtype of the first
_INEXACT = {"mean", "average", "median", "std", "var", "linspace", "interp", "linalg.norm", "linalg.solve"}


class ShortFloat(float):
    """A marker type: a Python float that float32 represents exactly."""

    def __new__(cls, number: float) -> Any:
        return float(number)


class PythonFalse:
    """A marker type: Python's False. Unlike True, it adds in the same way as NumPy's bool."""

    def __new__(cls, number: float) -> Any:
        return False


SUPERTYPES: dict[type, type] = {ShortFloat: float, PythonFalse: bool}


def widened(types: Iterable[type]) -> frozenset[type]:
    return frozenset(SUPERTYPES.get(kind, kind) for kind in types)


def held_type(x: Any) -> type:
    """The scalar type in which ``x`` is represented. For a weak traced scalar it is the Python type."""
    if type(x) is not TracedArray:
        return x.dtype.type if hasattr(x, "dtype") else type(x)
    return type(x.dtype.type(0).item()) if x.scalar and is_weak(x.value) else x.dtype.type


def narrow_types(x: object) -> frozenset[type]:
    """The types that ``x`` could have in Python, refined to the marker types where possible."""
    if type(x) is float:
        return frozenset({ShortFloat if not np.isfinite(x) or (abs(x) < 3e38 and float(np.float32(x)) == x) else float})
    return (type(x) is TracedArray and x.storage.types) or frozenset({PythonFalse if x is False else held_type(x)})


def types_of(x: object) -> frozenset[type]:
    return widened(narrow_types(x))


def of_types(x: TracedArray, types: frozenset[type]) -> TracedArray:
    """Record the possible types of ``x``. An array records them only if there are several."""
    types = types if x.scalar else frozenset(np.dtype(kind).type for kind in widened(types))
    x.storage.types = types if x.scalar or len(types) > 1 else None
    return x


def is_mixed(x: object) -> bool:
    return type(x) is TracedArray and x.storage.types is not None and types_of(x) != {held_type(x)}


@implements("refuse mixed")
def refuse_mixed(x: object) -> TraceError:
    names = sorted(kind.__name__ if kind in NUMBERS else f"numpy.{kind.__name__}" for kind in types_of(x))
    return refuse(
        f"depends on the type of a number that is {' or '.join(names)}, depending on traced conditions; give it one "
        "type on every path"
    )


def _probed(function: Callable[..., Any], numbers: Iterable[object]) -> Any:
    try:
        with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
            return function(*numbers)
    except (TypeError, ValueError, ArithmeticError):
        return None


def result_types(function: Callable[..., Any], operands: Sequence[Any]) -> frozenset[type]:
    """The possible result types of an elementwise function. Raises unless all give the same value on a sample input."""
    kinds = {np.dtype(kind).kind for x in filter(is_mixed, operands) for kind in types_of(x)}
    sample = 1 if "b" in kinds else -2 if "c" in kinds and "u" not in kinds else 2
    samples, found = [sample if is_mixed(x) else 1 for x in operands], set()
    for types in itertools.product(*(narrow_types(x) if is_mixed(x) else types_of(x) for x in operands)):
        numbers = [kind(number) for kind, number in zip(types, samples, strict=True)]
        own = _probed(function, numbers)
        held = _probed(function, (held_type(x)(number) for x, number in zip(operands, numbers, strict=True)))
        if own is None or held is None or not np.allclose(own, held, 1e-2, equal_nan=True):
            raise refuse_mixed(next(filter(is_mixed, operands)))
        found.add(type(own[0] if type(own) is tuple else own))
    return frozenset(found)


def _leaves(items: Iterable[object]) -> Iterator[Any]:
    for x in items:
        yield from _leaves(x) if isinstance(x, list | tuple) else [x]


def _promoted_types(operands: Sequence[Any]) -> frozenset[type]:
    """The dtypes that promotion of the operands could give."""
    choices = list(dict.fromkeys(map(types_of, operands)))
    return frozenset(np.result_type(*(kind(0) for kind in types)).type for types in itertools.product(*choices))


@implements("follow mixed")
def follow(name: str, args: Sequence[Any], result: Any) -> Any:
    """Annotate the result of the NumPy function ``name`` with its possible types.

    Python's operators on scalars are left to the hooks.
    """
    given = list(_leaves(args))
    if (first := next(filter(is_mixed, given), None)) is None:
        return result
    operands = [x for x in given if type(x) in NUMBERS or isinstance(x, TracedArray | np.ndarray | np.generic)]
    storages = [x.storage for x in operands if type(x) is TracedArray]
    results = [x for x in _leaves([result]) if type(x) is TracedArray and x.storage not in storages]
    if name == "operator" and all(x.scalar if type(x) is TracedArray else np.isscalar(x) for x in operands):
        return result
    ufunc = getattr(np, args[0] if name == "operator" else name, None)
    if isinstance(ufunc, np.ufunc) and ufunc.signature is None and len(given) - (name == "operator") == ufunc.nin:
        types = result_types(ufunc, operands) if len(operands) == ufunc.nin else frozenset()
    elif name in _CAST_TO_FIRST:
        if is_mixed(args[0]):
            raise refuse_mixed(first)
        return result
    elif name in _INEXACT or any(isinstance(x, type | np.dtype) for x in given):
        return result
    else:
        types = _promoted_types(operands)
        kinds = {np.dtype(kind).kind for kind in types}
        if len(kinds) > 1 and "c" in kinds and name not in ("array", "full", "stack", "sum"):
            raise refuse_mixed(first)
    for x in results if len(types) > 1 else ():
        if x.dtype.type in types:
            of_types(x, types)
    return result
