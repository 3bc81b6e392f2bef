"""The hooks for Python's operators."""

import decimal
import fractions
import functools
import numbers
import operator
from collections import deque
from collections.abc import Callable, Iterator
from types import UnionType
from typing import Any, cast

import numpy as np

from flatgrad.ad.core import heap, refuse, state, with_weak
from flatgrad.ad.core.device import is_cupy, is_traced
from flatgrad.ad.core.dispatch import is_of_pandas, is_sparse
from flatgrad.ad.core.dtypes import dtype_kind
from flatgrad.ad.core.errors import user_line
from flatgrad.ad.numpy.boundary import is_numeric, is_weak_leaf, to_user, to_value
from flatgrad.ad.numpy.extents import RunTimeArray
from flatgrad.ad.numpy.functions.creation import asarray
from flatgrad.ad.numpy.handle import TracedArray, identity
from flatgrad.ad.numpy.integers import within
from flatgrad.ad.numpy.values import NUMBERS, holds_traced
from flatgrad.ad.primitives.effects import Guard, require
from flatgrad.ad.primitives.elementwise import untied
from flatgrad.ad.python import paths, subclasses, tables
from flatgrad.ad.python.control import narrowing
from flatgrad.ad.python.control.branches import split
from flatgrad.ad.python.control.spaces import TracedRange
from flatgrad.ad.python.control.statements import Truth, both, either, negation, truth
from flatgrad.ad.python.effects import effects_of
from flatgrad.ad.python.memory import lists, promotion, sparse_writes
from flatgrad.ad.python.memory.abstract import Leaf
from flatgrad.ad.python.memory.aliases import has_lost_identity, may_be_same, refuse_identity
from flatgrad.ad.python.memory.exposure import current, exposed, key
from flatgrad.ad.python.memory.keys import are_equal, derived, is_derived, key_in
from flatgrad.ad.python.memory.mutation import is_traced_data, viewed, whole, will_change
from flatgrad.ad.python.memory.promotion import is_unknown_array, read
from flatgrad.ad.python.memory.regions import is_known
from flatgrad.ad.python.memory.scalars import carried, held_type, is_mixed, require_allowed, types_of
from flatgrad.ad.python.memory.session import allocated, allocated_within, is_older, local, look
from flatgrad.ad.python.memory.slots import UNBOUND, Entry, inherits
from flatgrad.ad.python.memory.standins import GROWING, Digest, Poison, TaggedUnion
from flatgrad.ad.python.memory.text import Text, holds_unknown, text
from flatgrad.ad.python.memory.unhooked import PURE, require_current, require_hashable, unhooked
from flatgrad.ad.python.memory.views import is_plain, is_subclass
from flatgrad.ad.python.methods import as_array, resolved, special
from flatgrad.ad.python.rewriting import HOOKS as REWRITTEN

Binary = Callable[[Any, Any], Any]
# Operations among these types need no help from the hooks.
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
REFLECTED = {"lt": "gt", "le": "ge", "gt": "lt", "ge": "le", "eq": "eq", "ne": "ne"}
_ARRAYS = (np.ndarray, np.generic, TracedArray, RunTimeArray)
_CONTAINERS = (list, tuple, deque, set, frozenset, dict)
_KEYS: type = type({}.keys())
_STAND_INS = (TaggedUnion, Poison)
_OF_KEYS = {Digest, bytes, str, int, type(None)}
_FEW = 64  # the most members that a traced number is compared with one by one


def _as_operand(x: object, other: object) -> object:
    """Prepare one operand. A list that is combined with an array is converted to an array."""
    look(x)
    x = as_array(x, "__array_priority__") if isinstance(other, _ARRAYS) and not is_weak_leaf(other) else x
    if type(x) in (*GROWING, tuple) and isinstance(other, _ARRAYS) and not is_weak_leaf(other):
        x = exposed(x, lists.as_array)
        return asarray(x) if type(x) in (list, tuple) and holds_traced(x) else x
    return lists.expand(x) if isinstance(x, GROWING) else x.specialised() if type(x) is TracedRange else current(x)


def _method(x: object, name: str) -> Binary | None:
    """The user's special method, with hooks. The default ``__ne__`` negates ``__eq__``."""
    if name == "__ne__" and inherits(x, name) and (equal := special(x, "__eq__")):
        return lambda a, b: found if (found := equal(a, b)) is NotImplemented else negation(found)
    return special(x, name)


def _by_methods(name: str, a: object, b: object) -> object:
    """Python's operator dispatch, where either operand has a user's method. NotImplemented leaves it to Python."""
    reflected = f"__{REFLECTED[name]}__" if name in REFLECTED else f"__r{name}__"
    left, right = _method(a, f"__{name}__"), _method(b, reflected)
    is_array_like = hasattr(type(b), "__array__") or hasattr(type(b), "__len__")
    defers = not isinstance(a, _ARRAYS) or is_weak_leaf(a) or not (is_array_like or np.ndim(a))
    defers |= getattr(type(b), "__array_ufunc__", 0) is None or hasattr(type(b), "__array_priority__")
    if is_subclass(b) and b.__array_ufunc__ is not None and isinstance(a, np.generic | TracedArray):  # type: ignore[attr-defined]
        defers = is_weak_leaf(a) or not getattr(a, "scalar", True)  # NumPy's scalars never defer to a subclass
    attempts = [(left, a, b), (right if left or (defers and type(a) in SIMPLE | {np.ndarray}) else None, b, a)]
    if left and right and type(b) is not type(a) and isinstance(b, type(a)):
        attempts.reverse()
    for method, own, other in attempts:
        if method and (result := method(own, other)) is not NotImplemented:
            return result
    return NotImplemented


def _compared_exactly(name: str, a: Any, b: Any) -> object:
    """Compare a traced float exactly with a Fraction or Decimal, whose own method would need a concrete float."""
    name, traced, other = (name, a, b) if type(a) is TracedArray else (REFLECTED[name], b, a)
    is_exact = isinstance(other, numbers.Rational | decimal.Decimal) and not isinstance(other, int | np.generic)
    if not is_exact or traced.dtype != np.float64:
        return NotImplemented
    look(other)
    near = float(other)
    exact = other if isinstance(other, decimal.Decimal) else fractions.Fraction(other.numerator, other.denominator)
    if near != exact and name in ("eq", "ne"):
        near = np.nan
    elif near != exact:  # no float lies between the two
        name = name[0] + ("e" if (name[0] == "l") == (near < exact) else "t")
    return HOOKS[name](traced, near)


def _general(name: str, function: Binary, a: Any, b: Any) -> object:
    if type(a) is TaggedUnion:
        return split(a, lambda option: HOOKS[name](option, b))
    if type(b) is TaggedUnion:
        return split(b, lambda option: HOOKS[name](a, option))
    if Digest in (type(a), type(b)) and {type(a), type(b)} <= _OF_KEYS:
        if name in ("eq", "ne"):
            return are_equal(a, b) == (name == "eq")
        if name in ("add", "mul", "xor"):
            return derived(function, a, b)
    if state.shown and name in ("eq", "ne") and type(a) is type(b) and type(a) in (str, bytes):
        return are_equal(a, b) == (name == "eq")
    if TracedArray in (kinds := {type(a), type(b)}) and name != "mod":
        if not kinds.isdisjoint((str, type(None))):
            require_allowed(function, a, b)
        elif name in REFLECTED and (found := _compared_exactly(name, a, b)) is not NotImplemented:
            return found
    if type(a) in (str, Text) and name in ("add", "mod") and (name == "mod" or holds_unknown((a, b))):
        return text(function, a, b)
    if (result := _by_methods(name, a, b)) is not NotImplemented:
        return result
    look(a, b)
    if (is_subclass(a) or is_subclass(b)) and subclasses.needs_tracing(a, b):
        return subclasses.operate(name, a, b)
    if name in ("eq", "ne") and inherits(a, "__eq__") and inherits(b, "__eq__"):
        return same(a, b) if name == "eq" else negation(same(a, b))
    if name in ("eq", "ne") and type(a) is type(b) is tuple and len(a) == len(b) and holds_unknown((a, b)):
        equal = both(True, *(functools.partial(matches, x, y) for x, y in zip(a, b, strict=True)))
        return truth(equal) if name == "eq" else negation(equal)
    if name == "mul" and (isinstance(a, list | tuple | str) or isinstance(b, list | tuple | str)):
        a, b = (operator.index(x) if type(x) is TracedArray and is_weak_leaf(x) else x for x in (a, b))
    return _natively(function, _as_operand(a, b), _as_operand(b, a), is_shallow=name not in (*REFLECTED, "mod"))


def _natively(function: Callable[..., Any], *operands: object, is_shallow: bool = True) -> Any:
    """Apply Python's own operator. ``is_shallow`` says that it does not read the items of lists, tuples and dicts."""
    ours = _NUMERIC | {str, type(None)} | ({list, tuple, dict, deque} if is_shallow else set())
    if all(type(x) in ours or getattr(type(x), "_wraps_arrays", False) for x in map(whole, operands)):
        return allocated_within([function(*operands)])
    if all(isinstance(x, type | UnionType | None) for x in operands):
        return function(*operands)
    if any(map(is_of_pandas, operands)) and tables.needs_tracing(operands):
        return tables.operate(function, operands)
    return unhooked(function, operands, {}, PURE)


def _moves_only(name: str, a: object, b: object) -> bool:
    """Whether the operator only moves its operands' items into a new container, as ``+`` does for lists."""
    effects = effects_of(getattr(type(a), f"__{name}__", None), (a, b), {})
    return effects is not None and effects.moves_only


def _binary(name: str) -> Binary:
    function = getattr(operator, f"__{name}__")

    def hook(a: object, b: object) -> object:
        if type(a) in SIMPLE and type(b) in SIMPLE:
            return carried(function, (a, b), function(a, b)) if local.now.has_stand_ins else function(a, b)
        if type(a) in _NUMERIC and type(b) in _NUMERIC:
            if local.reads and (is_unknown_array(a) or is_unknown_array(b)):
                a, b = local.reads.as_traced_operand(a), local.reads.as_traced_operand(b)
            result = function(read(a) if type(a) is np.ndarray else a, read(b) if type(b) is np.ndarray else b)
            return allocated(result) if type(result) is np.ndarray else result
        if local.reads and type(a) is type(b) and type(a) in _CONTAINERS and _moves_only(name, a, b):
            local.reads.look([a, b], moves_only=True)
            return _natively(function, lists.expand(a), lists.expand(b))  # type: ignore[type-var]
        return _general(name, function, a, b)

    return hook


def _is_python(x: object) -> bool:
    return is_weak_leaf(x) or (is_mixed(x) and not types_of(x).isdisjoint(NUMBERS))


def _is_checked(value: Any) -> bool:
    """Whether a value is an integer or a bool with Python's semantics."""
    return getattr(getattr(value, "fact", None), "checked", False) or getattr(value, "dtype", None) == np.bool_


def _as_python(name: str, hook: Binary) -> Binary:
    """Add Python's arithmetic errors to a hook: Python's numbers raise where NumPy's give infinity.

    They are checked where the operands would be constants if every loop were unrolled, or a handler would catch them.
    """

    def checked(a: Any, b: Any) -> object:
        if not (state.catching or state.stage) or TracedArray not in (type(a), type(b)):
            return hook(a, b)
        is_seen = any(issubclass(kind, state.catching) for kind in (ZeroDivisionError, OverflowError))
        if not (all(map(_is_python, (a, b))) if is_seen else state.stage and is_weak_leaf(a) and is_weak_leaf(b)):
            return hook(a, b)
        x, y = (operand.value if type(operand) is TracedArray else operand for operand in (a, b))
        if not (is_seen or (is_known(x) and is_known(y)) or _is_checked(y)):
            return hook(a, b)
        line, is_sure = user_line(), is_weak_leaf(a) and is_weak_leaf(b)

        def require_else(ok: object, error: Exception, is_real: bool = is_sure) -> None:
            require(to_value(ok), (lambda batch_index: error) if is_real else Guard(lambda batch_index: error))

        if name != "pow" and not within(y, 1, np.inf):
            require_else(b != 0, ZeroDivisionError(f"{line}: division by zero"))
        if name != "pow" or "c" in (to_value(a).dtype.kind, to_value(b).dtype.kind):
            return hook(a, b)
        if dtype_kind(to_value(b).dtype) == "f" and not within(x, 0, np.inf):
            is_real = np.logical_not(a < 0) | (b % 1 == 0)
            require_else(is_real, ValueError(f"{line}: a fractional power of a negative number is complex"), False)
        if not is_seen:
            return hook(a, b)
        require_else((a != 0) | (b >= 0), ZeroDivisionError(f"{line}: zero cannot be raised to a negative power"))
        with np.errstate(over="ignore"):
            result = hook(a, b)
        require_else(~np.isinf(result) | np.isinf(a) | np.isinf(b), OverflowError(f"{line}: the power is out of range"))
        return result

    return checked


def _is_written_in_c(a: Any, name: str) -> bool:
    """Whether ``ndarray``'s own operator writes to this array in place."""
    return not a.scalar if type(a) is TracedArray else isinstance(a, np.ndarray) and not special(a, f"__i{name}__")


def _in_place(name: str) -> Binary:
    function = getattr(operator, f"__i{name}__")

    def hook(a: Any, b: object) -> object:
        kind = type(a)
        is_table = type(b) not in _NUMERIC and is_of_pandas(b)
        if is_table and (is_plain(a) or (kind is TracedArray and not a.scalar)) and tables.needs_tracing(a, b):
            return tables.into_array(hook, a, b)
        is_special = not (kind in _NUMERIC and type(b) in _NUMERIC) and (is_subclass(a) or is_subclass(b))
        if is_special and _is_written_in_c(a, name) and subclasses.needs_tracing(a, b):
            return subclasses.operate(name, a, b, in_place=True)
        if kind is TracedArray and not a.scalar:
            b = b if type(b) in SIMPLE else _as_operand(local.reads.as_traced_operand(b) if local.reads else b, a)
            require_current([] if type(b) in _NUMERIC or type(b) is TaggedUnion else [b], f"an array's __i{name}__")
            return split(b, lambda option: hook(a, option)) if type(b) is TaggedUnion else function(a, b)
        if kind in SIMPLE or (is_cupy(a) and not a.ndim):  # CuPy has 0-d arrays where NumPy has scalars
            return HOOKS[name](a, b)
        if kind is TaggedUnion:
            return split(a, lambda option: hook(option, b))
        if type(b) is TaggedUnion:
            return split(b, lambda option: hook(a, option))
        if is_plain(a):
            b = _as_operand(b, a)
            promotion.read(a)
            target = promotion.written(a, is_traced_data(b) or (kind is not np.ndarray and holds_traced([b])))
            require_current([] if type(b) in _NUMERIC else [b], f"an array's __i{name}__")
            result = function(target, b)
            if target is not a:
                promotion.rest(a)
            return result if is_of_pandas(result) else a
        if kind in GROWING and name == "add":
            resolved(a.extend)(b)
            return a
        if (method := special(a, f"__i{name}__")) and (result := method(a, b)) is not NotImplemented:
            return result
        if method or not hasattr(kind, f"__i{name}__") or kind is Text:
            return HOOKS[name](a, b)
        if isinstance(a, dict) and name == "or":
            resolved(dict.update)(a, b)
            return a
        if kind is set and type(b) in (set, frozenset):  # sets cache their members' hashes
            will_change(a, "changes a set in place")
            look(b)
            return function(a, b)
        if is_of_pandas(a) and tables.needs_tracing(a, b):
            tables.will_write_to(a)
        else:
            will_change(lists.expand(a), f"changes a {kind.__name__} in place")
        if is_sparse(a) and a.format == "lil":  # the one format whose sums are in place
            sparse_writes.admit(a, _as_operand(b, a))
            return function(a, _as_operand(b, a))
        return _natively(function, current(a), _as_operand(b, a))

    return hook


def _unary(name: str) -> Callable[[object], object]:
    function = getattr(operator, name)

    def hook(a: object) -> object:
        if type(a) in SIMPLE:
            return carried(function, (a,), function(a))
        if type(a) is np.ndarray:
            return allocated(function(read(a)))
        if type(a) is TaggedUnion:
            return split(a, hook)
        method = special(a, f"__{name}__")
        look(None if method else a)
        if not method and subclasses.needs_tracing(a):
            return subclasses.operate(name, a)
        return method(a) if method else _natively(function, current(a))

    return hook


def _is_argument(x: object) -> bool:
    """Whether ``x`` is an array argument of a jitted function that runs under no other transform."""
    is_whole = type(x) is TracedArray and not x.scalar and not x.steps and x.storage.tie is not None
    return is_whole and paths.current_path() is not None and len(state.traces) == 1 + len(local.now.regions)


def _is_made_here(instance: np.ndarray) -> bool:
    """Whether an instance of a subclass was certainly created inside the transform."""
    return not is_older(instance, 1) and not (local.reads and id(instance) in local.reads.passed)


def _same_number(traced: TracedArray, other: Any) -> Truth:
    """``is`` for a traced number. Only True and False are certain to be identical whenever they are equal."""
    kinds = types_of(traced) & types_of(other)
    if not kinds or not (is_unknown_array(traced) or has_lost_identity(traced)):
        return False
    if kinds <= {bool, np.bool_} and not is_mixed(traced) and not is_mixed(other):
        return truth(traced == other)
    if type(other) is TracedArray and not has_lost_identity(traced) and not has_lost_identity(other):
        return False
    raise refuse_identity(traced)


def _is_array(x: object) -> bool:
    return not x.scalar if type(x) is TracedArray else isinstance(x, np.ndarray)


def _same_option(union: TaggedUnion, other: object) -> Truth:
    """``is`` for a tagged union. A sentinel, such as None or ``np.ma.nomask``, is tested by the tag alone."""
    answers = [option is other for option in union.options]
    rest = [option for option in union.options if option is not other]
    if other is None:
        is_sure = not any(x is UNBOUND or type(x) in _STAND_INS for x in rest)
    else:  # no array is np.False_, and no number is np.ma.masked
        is_sure = all(type(x) in (*SIMPLE, np.ndarray) and _is_array(x) != _is_array(other) for x in rest)
    if is_sure and any(answers) and (other is None or type(other) is np.bool_ or is_subclass(other)):
        return cast(Truth, to_user(narrowing.test_of(union, answers), weak=True))
    return split(union, functools.partial(same, other))


def same(a: Any, b: Any) -> Truth:
    """``is``."""
    if local.reads and type(a) is type(b) and not (is_subclass(a) and (_is_made_here(a) or _is_made_here(b))):
        local.reads.identity_types.add(type(a))
    if a is b:
        return True
    if (a is None and type(b) not in _STAND_INS) or (b is None and type(a) not in _STAND_INS):
        return False
    for one, other in ((a, b), (b, a)):
        if type(one) is TaggedUnion:
            return _same_option(one, other)
        if type(one) is Poison:
            one.refuse()
    for one, other in ((a, b), (b, a)):
        if type(one) is TracedArray and one.scalar:
            if type(other) is held_type(one) in (bool, np.bool_) and not is_mixed(one):
                return truth(one) if other else negation(one)
            if not isinstance(other, np.ndarray) and (found := _same_number(one, other)) is not False:
                return found
        elif _is_argument(one) and _is_argument(other):
            return identity(one) is identity(other)
        elif _is_argument(one) and is_plain(other) and is_older(other, 1) and one.shape == other.shape:
            raise refuse("asks whether an argument is one particular array, which compiled code does not know")
    if may_be_same(a, b):
        raise refuse_identity(a)
    if local.now.promotions and TracedArray in (type(a), type(b)) and (is_plain(a) or is_plain(b)):
        return current(a) is current(b)
    return False


def matches(member: object, item: object) -> Truth:
    """The equality that containers use: identical, or equal."""
    if member is item:
        return True
    for one, other in ((member, item), (item, member)):
        if isinstance(one, float) and one != one and type(other) is TracedArray and has_lost_identity(other):
            raise refuse_identity(other)
    is_number = all(type(x) in SIMPLE for x in (member, item))
    return truth(
        HOOKS["eq"](member, item) if is_number else either(same(member, item), lambda: HOOKS["eq"](member, item))
    )


def among(item: Any, container: Any) -> Truth:
    """``in``."""
    if type(container) is TaggedUnion:
        return split(container, functools.partial(among, item))
    if type(item) is TaggedUnion:
        return split(item, lambda option: among(option, container))
    if method := special(container, "__contains__"):
        return truth(method(container, item))
    return natively_among(item, container.specialised() if type(container) is TracedRange else container)


def natively_among(item: Any, container: Any) -> Truth:
    if type(container) is str or (type(container) is TracedArray and container.scalar):
        require_allowed(operator.contains, container, item)
    elif type(item) is TracedArray and not item.scalar and isinstance(container, set | frozenset | dict):
        require_allowed(hash, item)
    if isinstance(container, dict) and (id(container) in local.now.differentiated_keys or is_derived(item)):
        item = key_in(container, item)
        return is_bound(dict.get(container, item, UNBOUND))
    if local.reads and isinstance(container, dict) and type(item) in heap.ATOMS:
        return is_bound(local.reads.presence(Entry(container, item)))
    look(item, container)
    if type(item) is TracedArray and item.scalar and (labels := tables.labels_of(container)) is not None:
        container = [label for label in labels if is_numeric(label)]
    if (
        (rows := lists.usable_rows(container))
        and type(rows.item) is Leaf
        and rows.item.is_scalar
        and type(item) in SIMPLE
    ):
        container = lists.as_array(container)
    if isinstance(container, _ARRAYS) or is_plain(container):
        return truth(np.any(HOOKS["eq"](container, item)))
    if type(container) is range and is_unknown_array(item) and item.dtype.kind == "i":
        k = (item - container.start) // container.step
        return truth((k >= 0) & (k < len(container)) & (container.start + k * container.step == item))
    container = viewed(container) if type(container) is _KEYS else container
    is_hashed = isinstance(container, set | frozenset | dict)
    is_traced = holds_unknown(item) or (is_hashed and is_traced_data(item))
    is_long = is_traced and isinstance(container, _CONTAINERS) and len(container) > _FEW
    if is_long and all(map(is_numeric, whole(container))) and is_numeric(item):
        return truth(np.any(np.array(list(container)) == item))
    if is_hashed and not is_traced:
        if not inherits(item := key(item), "__hash__"):
            require_hashable(item)
        if isinstance(container, dict):
            return is_bound(dict.get(container, item, UNBOUND))
        return (set if isinstance(container, set) else frozenset).__contains__(container, item)
    if not isinstance(container, _CONTAINERS) and hasattr(type(container), "__contains__"):
        return unhooked(operator.contains, (current(container), current(item)), {}, PURE)
    if type(container) in (list, tuple) and heap.ATOMS.issuperset(map(type, (item, *container))) and not state.shown:
        return item in container
    found: Truth = False
    for member in REWRITTEN[False].iterate(container):
        found = truth(either(found, functools.partial(matches, member, item)))
        found = bool(found) if isinstance(container, Iterator) else found  # an iterator must not advance past the match
        if found is True:
            break
    return found


def is_bound(held: object) -> Truth:
    """Whether an entry or an attribute exists. That is traced if it was assigned on some paths only."""
    if held is UNBOUND:
        return False
    options = held.options if type(held) is TaggedUnion else ()
    unbound = [number for number, option in enumerate(options) if option is UNBOUND]
    return truth(TracedArray(held.index != unbound[0])) if unbound else True  # type: ignore[attr-defined]


def without_ties(x: Any) -> object:
    """Mark an operand of a comparison, so that the derivative does not treat a tie there as a special-case branch."""
    if type(x) is not TracedArray or dtype_kind(x.dtype) not in "fc" or not is_traced(value := x.value):
        return x
    clone = to_user(untied(with_weak(value, False)), is_weak_leaf(x))
    if type(clone) is TracedArray:
        clone.storage.types = x.storage.types
    return clone


def chain(left: object, names: tuple[str, ...], *operands: Callable[[], object]) -> object:
    """``a < b < c``."""
    right = operands[0]()
    result = HOOKS[names[0]](left, right)
    return both(result, lambda: chain(right, names[1:], *operands[1:])) if len(names) > 1 else result


HOOKS: dict[str, Callable[..., Any]] = {name: _binary(name) for name in (*ARITHMETIC, *REFLECTED)}
HOOKS |= {f"i{name}": _in_place(name) for name in ARITHMETIC}
HOOKS |= {name: _unary(name) for name in ("neg", "pos", "invert", "abs")}
HOOKS |= {"same": same, "among": among, "chain": chain}
HOOKS |= {"not_same": lambda a, b: negation(same(a, b)), "not_among": lambda a, b: negation(among(a, b))}
HOOKS |= {name: _as_python(name, HOOKS[name]) for name in ("truediv", "floordiv", "mod", "pow")}
