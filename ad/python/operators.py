"""The hooks for Python's operators."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from flatgrad.ad.core import state
from flatgrad.ad.core.device import is_cupy
from flatgrad.ad.core.dispatch import is_sparse
from flatgrad.ad.core.errors import user_line
from flatgrad.ad.numpy.boundary import is_numeric, is_weak_leaf, to_value
from flatgrad.ad.numpy.extents import RunTimeArray
from flatgrad.ad.numpy.functions.creation import asarray
from flatgrad.ad.numpy.handle import TracedArray
from flatgrad.ad.numpy.integers import within
from flatgrad.ad.numpy.values import holds_traced
from flatgrad.ad.primitives.effects import Doubt, require
from flatgrad.ad.python.control.branches import split
from flatgrad.ad.python.control.statements import Truth, both, either, negation, truth
from flatgrad.ad.python.memory import assembling, lists, promotion
from flatgrad.ad.python.memory.exposure import current, exposed
from flatgrad.ad.python.memory.mutation import is_traced_data, require_carried
from flatgrad.ad.python.memory.promotion import is_unknown_array, read
from flatgrad.ad.python.memory.regions import is_known
from flatgrad.ad.python.memory.session import born, local
from flatgrad.ad.python.memory.slots import UNBOUND
from flatgrad.ad.python.memory.standins import GROWING, Choice, Spoiled
from flatgrad.ad.python.memory.text import Text, holds_unknown, text
from flatgrad.ad.python.memory.views import is_plain
from flatgrad.ad.python.methods import resolved, special

Binary = Callable[[Any, Any], Any]
# No hook has anything to add to what these do among themselves.
SIMPLE = frozenset({int, float, bool, complex, TracedArray, np.float64, np.float32, np.int64, np.int32, np.bool_})
_NUMERIC = SIMPLE | {np.ndarray, RunTimeArray}
ARITHMETIC = (
    "add",
    "sub",
    "mul",
    "truediv",
    "floordiv",
    "mod",
    "pow",
    "matmul",
    "lshift",
    "rshift",
    "and",
    "or",
    "xor",
)
MIRRORED = {"lt": "gt", "le": "ge", "gt": "lt", "ge": "le", "eq": "eq", "ne": "ne"}
_ARRAYS = (np.ndarray, np.generic, TracedArray, RunTimeArray)
_FEW = 64  # members that a traced number is compared with one by one


def _as_operand(x: object, other: object) -> object:
    """A list that meets an array is an array."""
    if type(x) in (*GROWING, tuple) and isinstance(other, _ARRAYS) and not is_weak_leaf(other):
        x = exposed(x, lists.as_array)
        return asarray(x) if type(x) in (list, tuple) and holds_traced(x) else x
    return lists.expand(x) if isinstance(x, GROWING) else current(x)


def _by_methods(name: str, a: object, b: object) -> object:
    """Python's protocol, where either side's method is the user's. NotImplemented leaves it to Python."""
    reflected = f"__{MIRRORED[name]}__" if name in MIRRORED else f"__r{name}__"
    left, right = special(a, f"__{name}__"), special(b, reflected)
    is_array_like = hasattr(type(b), "__array__") or hasattr(type(b), "__len__")
    defers = not isinstance(a, _ARRAYS) or is_weak_leaf(a) or not (is_array_like or np.ndim(a))
    defers |= getattr(type(b), "__array_ufunc__", 0) is None or hasattr(type(b), "__array_priority__")
    attempts = [(left, a, b), (right if left or (defers and type(a) in SIMPLE | {np.ndarray}) else None, b, a)]
    if left and right and type(b) is not type(a) and isinstance(b, type(a)):
        attempts.reverse()
    for method, own, other in attempts:
        if method and (result := method(own, other)) is not NotImplemented:
            return result
    return NotImplemented


def _general(name: str, function: Binary, a: Any, b: Any) -> object:
    if type(a) is Choice:
        return split(a, lambda option: HOOKS[name](option, b))
    if type(b) is Choice:
        return split(b, lambda option: HOOKS[name](a, option))
    if type(a) in (str, Text) and name in ("add", "mod") and holds_unknown((a, b)):
        return text(function, a, b)
    if (result := _by_methods(name, a, b)) is not NotImplemented:
        return result
    if name in ("eq", "ne") and type(a) is type(b) is tuple and len(a) == len(b) and holds_unknown((a, b)):
        equal = both(True, *(functools.partial(HOOKS["eq"], x, y) for x, y in zip(a, b, strict=True)))
        return truth(equal) if name == "eq" else negation(equal)
    if name == "mul" and (isinstance(a, list | tuple | str) or isinstance(b, list | tuple | str)):
        a, b = (operator.index(x) if type(x) is TracedArray and is_weak_leaf(x) else x for x in (a, b))
    result = function(_as_operand(a, b), _as_operand(b, a))
    return born(result) if type(result) in (list, dict, set) or is_plain(result) else result


def _binary(name: str) -> Binary:
    function = getattr(operator, f"__{name}__")

    def hook(a: object, b: object) -> object:
        if type(a) in SIMPLE and type(b) in SIMPLE:
            return function(a, b)
        if type(a) in _NUMERIC and type(b) in _NUMERIC:
            result = function(read(a) if type(a) is np.ndarray else a, read(b) if type(b) is np.ndarray else b)
            return born(result) if type(result) is np.ndarray else result
        return _general(name, function, a, b)

    return hook


def _as_python(name: str, hook: Binary) -> Binary:
    """Where Python's numbers do not behave as NumPy's, a compiled loop must not change what they do."""

    def checked(a: Any, b: Any) -> object:
        if state.stage is None or not (is_weak_leaf(a) and is_weak_leaf(b)) or TracedArray not in (type(a), type(b)):
            return hook(a, b)
        x, y = (operand.value if type(operand) is TracedArray else operand for operand in (a, b))
        is_exact = (is_known(x) and is_known(y)) or getattr(getattr(y, "fact", None), "checked", False)
        line = user_line()
        if is_exact and name != "pow" and not within(y, 1, np.inf):
            require(to_value(b != 0), lambda member: ZeroDivisionError(f"{line}: division by zero"))
        elif is_exact and name == "pow" and to_value(b).dtype.kind == "f" and not within(x, 0, np.inf):
            error = ValueError(f"{line}: a fractional power of a negative number is complex")
            require(to_value((a >= 0) | (b % 1 == 0)), Doubt(lambda member: error))
        return hook(a, b)

    return checked


def _in_place(name: str) -> Binary:
    function = getattr(operator, f"__i{name}__")

    def hook(a: Any, b: object) -> object:
        kind = type(a)
        if kind is TracedArray and not a.scalar:
            b = b if type(b) in SIMPLE else _as_operand(b, a)
            return split(b, lambda option: hook(a, option)) if type(b) is Choice else function(a, b)
        if kind in SIMPLE or (is_cupy(a) and not a.ndim):  # CuPy has that where NumPy has a scalar
            return HOOKS[name](a, b)
        if kind is Choice:
            return split(a, lambda option: hook(option, b))
        if type(b) is Choice:
            return split(b, lambda option: hook(a, option))
        if is_plain(a):
            b = _as_operand(b, a)
            promotion.read(a)
            target = promotion.written(a, is_traced_data(b) or (kind is not np.ndarray and holds_traced([b])))
            function(target, b)
            if target is not a:
                promotion.rest(a)
            return a
        if kind in GROWING and name == "add":
            resolved(a.extend)(b)
            return a
        if (method := special(a, f"__i{name}__")) and (result := method(a, b)) is not NotImplemented:
            return result
        if method or not hasattr(kind, f"__i{name}__") or kind is Text:
            return HOOKS[name](a, b)
        require_carried(a, f"changes a {kind.__name__} in place")
        if is_sparse(a) and a.format == "lil":  # the one format whose sums are in place
            assembling.admit(a, _as_operand(b, a))
            return function(a, _as_operand(b, a))
        return function(current(a), _as_operand(b, a))

    return hook


def _unary(name: str) -> Callable[[object], object]:
    function = getattr(operator, name)

    def hook(a: object) -> object:
        if type(a) in SIMPLE:
            return function(a)
        if type(a) is np.ndarray:
            return born(function(read(a)))
        if type(a) is Choice:
            return split(a, hook)
        method = special(a, f"__{name}__")
        return method(a) if method else born(function(current(a)))

    return hook


def same(a: object, b: object) -> Truth:
    """``is``."""
    if a is b:
        return True
    for one, other in ((a, b), (b, a)):
        if type(one) is Choice:
            return split(one, functools.partial(same, other))
        if type(one) is Spoiled:
            one.refuse()
        if type(other) is bool and type(one) is TracedArray and one.dtype == bool and is_weak_leaf(one):
            return truth(one) if other else negation(one)
    if local.now.promotions and TracedArray in (type(a), type(b)) and (is_plain(a) or is_plain(b)):
        return current(a) is current(b)
    return False


def among(item: Any, container: Any) -> Truth:
    """``in``."""
    if type(container) is Choice:
        return split(container, functools.partial(among, item))
    if type(item) is Choice:
        return split(item, lambda option: among(option, container))
    if method := special(container, "__contains__"):
        return truth(method(container, item))
    if lists.usable_rows(container):
        container = lists.as_array(container)
    if isinstance(container, _ARRAYS) or is_plain(container):
        return truth(np.any(HOOKS["eq"](container, item)))
    if type(container) is range and is_unknown_array(item) and item.dtype.kind == "i":
        k = (item - container.start) // container.step
        return truth((k >= 0) & (k < len(container)) & (container.start + k * container.step == item))
    if isinstance(container, list | tuple | set | frozenset | dict) and holds_unknown(item):
        if len(container) > _FEW and all(map(is_numeric, container)) and is_numeric(item):
            return truth(np.any(np.array(list(container)) == item))
        return truth(either(False, *(functools.partial(HOOKS["eq"], item, member) for member in container)))
    return item in container and (not isinstance(container, dict) or is_bound(container[item]))


def is_bound(held: object) -> Truth:
    """Whether an entry or an attribute is there. It may have been assigned on some paths only."""
    options = held.options if type(held) is Choice else ()
    unbound = [number for number, option in enumerate(options) if option is UNBOUND]
    return truth(TracedArray(held.index != unbound[0])) if unbound else True  # type: ignore[attr-defined]


def chain(left: object, names: tuple[str, ...], *operands: Callable[[], object]) -> object:
    """``a < b < c``."""
    right = operands[0]()
    result = HOOKS[names[0]](left, right)
    return both(result, lambda: chain(right, names[1:], *operands[1:])) if len(names) > 1 else result


HOOKS: dict[str, Callable[..., Any]] = {name: _binary(name) for name in (*ARITHMETIC, *MIRRORED)}
HOOKS |= {f"i{name}": _in_place(name) for name in ARITHMETIC}
HOOKS |= {name: _unary(name) for name in ("neg", "pos", "invert", "abs")}
HOOKS |= {"same": same, "among": among, "chain": chain}
HOOKS |= {"not_same": lambda a, b: negation(same(a, b)), "not_among": lambda a, b: negation(among(a, b))}
PLAIN_HOOKS = dict(HOOKS)  # for code whose numbers are never traced in place of Python's
HOOKS |= {name: _as_python(name, HOOKS[name]) for name in ("truediv", "floordiv", "mod", "pow")}
