"""The hooks for control flow. Each behaves like Python, unless it meets a traced condition or a long loop."""

import functools
import importlib.util
import sys
from collections.abc import Callable, Sized
from types import FunctionType
from typing import Any, cast

import numpy as np

from flatgrad.ad.core import heap, is_concrete, with_weak
from flatgrad.ad.core.libraries import Author, author
from flatgrad.ad.core.types import Value
from flatgrad.ad.numpy.boundary import to_user
from flatgrad.ad.numpy.handle import TracedArray
from flatgrad.ad.numpy.values import truth as truth_of
from flatgrad.ad.python.control import generators, loops, narrowing
from flatgrad.ad.python.control.branches import branch, choose, split
from flatgrad.ad.python.control.exits import GO_ON, Block, Exit
from flatgrad.ad.python.control.spaces import counting, space_of
from flatgrad.ad.python.memory import lists
from flatgrad.ad.python.memory.carrying import variables
from flatgrad.ad.python.memory.exposure import chosen, current
from flatgrad.ad.python.memory.mutation import viewed, whole
from flatgrad.ad.python.memory.promotion import read
from flatgrad.ad.python.memory.regions import will_write
from flatgrad.ad.python.memory.scalars import types_of
from flatgrad.ad.python.memory.session import allocated, local, look
from flatgrad.ad.python.memory.slots import UNBOUND, Entry, Location, Variable
from flatgrad.ad.python.memory.standins import GROWING, TaggedUnion
from flatgrad.ad.python.memory.unhooked import PURE, unhooked
from flatgrad.ad.python.memory.views import is_plain, is_subclass, plain_view
from flatgrad.ad.python.methods import special
from flatgrad.ad.python.rewriting import Ending, Site

Truth = bool | TracedArray  # a traced one is a weak scalar
_CONTAINERS = (*GROWING, dict, set, bytearray)
_DONE = Exit.of(Ending.DONE)


def truth(x: Any) -> Truth:
    kind: type = type(x)
    if kind is bool:
        return x
    if is_plain(x) or (is_subclass(x) and not special(x, "__bool__")):
        kind = type(x := read(x if is_plain(x) else plain_view(x)))
    if kind is TracedArray and x.size == 1 and not is_concrete(x.value):
        return TracedArray(with_weak(truth_of(x.value).reshape(()), True))
    if kind is TaggedUnion:
        return split(x, truth)
    if local.reads and isinstance(x, _CONTAINERS) and (found := local.reads.length(x, bool)) is not None:
        return truth(found)
    if lists.usable_rows(x):
        return lists.length(x) > 0
    if kind in heap.ATOMS or kind is TracedArray or kind is list or kind is tuple:
        return bool(x)
    if method := special(x, "__bool__") or (None if hasattr(kind, "__bool__") else special(x, "__len__")):
        return truth(method(x))
    if isinstance(x, Sized):
        whole(viewed(x))
    return unhooked(bool, [x], {}, PURE) if hasattr(kind, "__bool__") else bool(x)


def _condition(x: TracedArray) -> Value:
    return with_weak(x.value, False)


def decided(x: object) -> bool:
    """A concrete truth value, for a branch that Python itself takes."""
    return x if type(x) is bool else bool(truth(x))


def testable(x: object) -> object:
    """Prepare an operand of a native ``and`` or ``or``, which Python tests and may return."""
    look(x := chosen(x) if type(x) is TaggedUnion else x)
    return whole(lists.expand(x) if isinstance(x, GROWING) else current(x))


def negation(x: object) -> Truth:
    found = truth(x)
    return (
        not found if isinstance(found, bool) else cast(Truth, to_user(narrowing.negated(_condition(found)), weak=True))
    )


def select(test: Truth, if_true: Callable[[], object], if_false: Callable[[], object]) -> Any:
    if isinstance(test, bool):
        return if_true() if test else if_false()
    return choose(_condition(test), if_true, if_false)


def both(first: object, *rest: Callable[[], object]) -> object:
    """``and``."""
    if not rest:
        return first
    test = truth(first)
    return select(test, lambda: both(rest[0](), *rest[1:]), lambda: _known_as(first, test, False))


def either(first: object, *rest: Callable[[], object]) -> object:
    """``or``."""
    if not rest:
        return first
    test = truth(first)
    return select(test, lambda: _known_as(first, test, True), lambda: either(rest[0](), *rest[1:]))


def _known_as(x: object, test: Truth, is_true: bool) -> object:
    """Narrow ``x`` on one side of a test of itself: a false bool is False, and a true tagged union is not None."""
    if type(x) is TracedArray and not is_true and x.scalar and types_of(x) == {bool}:
        return False
    if type(x) is TaggedUnion and is_true and type(test) is not bool:
        return split(x, lambda option: option if option is not None else _unreachable())
    return x


def _unreachable() -> None:
    raise AssertionError("None is not true")


def if_(test: Truth, site: Site, if_true: Block, if_false: Block) -> Exit | None:
    if isinstance(test, bool):
        return if_true() if test else if_false()
    return branch(_condition(test), if_true, if_false, site, variables(site, if_true, if_false))


def then(ending: Exit | None, site: Site, rest: Block) -> Exit | None:
    return rest() if ending is None else loops.then(ending, rest, site, variables(site, rest))


def returning(value: object) -> Exit:
    return Exit.of(Ending.RETURN, value)


def jumping(name: str) -> Exit:
    return Exit.of(Ending[name])


def returned(ending: Exit | None) -> object:
    if ending is None or Ending.RETURN not in ending.kinds:
        return None
    if len(ending.kinds) == 1:
        return ending.value
    return choose(ending.is_(Ending.RETURN), lambda: ending.value, lambda: None)


def for_(site: Site, iterable: object, body: Callable[[object], Exit | None]) -> Exit:
    def iteration(item: object) -> Exit:
        ending = body(item)
        return GO_ON if ending is None else ending.renamed(Ending.CONTINUE, Ending.NEXT)

    if type(iterable) is TaggedUnion:
        return _for_options(site, iterable, body)
    if producer := generators.producer_of(iterable):
        return _for_generator(iterable, producer, variables(site, body), iteration)
    return loops.LoopRunner(site, variables(site, body), space_of(iterable), iteration, GO_ON).run()


def _for_generator(
    generator: object, producer: generators.Producer, own: list[Variable], iteration: Callable[[object], Exit]
) -> Exit:
    kinds = {Ending.NEXT}

    def step(_: object, item: object) -> tuple[object, object]:
        generators.will_assign(own)
        ending = iteration(item)
        kinds.update(ending.kinds)
        return (ending.kind, returned(ending)), ending.kind == int(Ending.NEXT)

    kind, value = generators.folded(producer, step, (int(Ending.NEXT), None))
    if len(kinds) > 1:
        local.now.producers[generator] = None
    return Exit(kind, frozenset(kinds), value).among(kinds).renamed(Ending.NEXT, Ending.DONE)


def _for_options(site: Site, union: TaggedUnion, body: Callable[[object], Exit | None], first: int = 0) -> Exit:
    block = functools.partial(for_, site, union.options[first], body)
    if first == len(union.options) - 1:
        return block()
    others = functools.partial(_for_options, site, union, body, first + 1)
    return branch(
        np.equal(union.index, first), block, others, site, variables(site, body), union.options[first] is None
    )


def while_(site: Site, test: Callable[[], Truth], body: Block) -> Exit:
    """A rotated ``while`` loop: each iteration is the body, followed by the test for the next one."""
    own = variables(site, test, body)

    def tested() -> Exit:
        go = test()
        if isinstance(go, bool):
            return GO_ON if go else _DONE
        kind = to_user(np.where(_condition(go), int(Ending.NEXT), int(Ending.DONE)), weak=True)
        return Exit(kind, GO_ON.kinds | _DONE.kinds)

    def iteration(_: object) -> Exit:
        return loops.then((body() or GO_ON).renamed(Ending.CONTINUE, Ending.NEXT), tested, site, own)

    return loops.LoopRunner(site, own, counting(), iteration, tested()).run()


def after_loop(ending: Exit, site: Site | None = None, orelse: Block | None = None) -> Exit | None:
    """Run a loop's ``else`` clause where it applies, and return how the whole statement ended."""
    if site is None or orelse is None or Ending.DONE not in ending.kinds:
        ending = ending.renamed(Ending.BREAK, Ending.NEXT).renamed(Ending.DONE, Ending.NEXT)
        return None if ending.kinds == {Ending.NEXT} else ending
    if len(ending.kinds) == 1:
        return orelse()
    left = ending.among(ending.kinds - {Ending.DONE}).renamed(Ending.BREAK, Ending.NEXT)
    return branch(ending.is_(Ending.DONE), orelse, lambda: left, site, variables(site, orelse))


def _cells(closing: FunctionType) -> list[Variable]:
    return list(map(Variable, closing.__closure__ or (), closing.__code__.co_freevars))


def cells_allocated(closing: FunctionType) -> None:
    for variable in _cells(closing):
        allocated(variable.owner)


def touch_cells(closing: FunctionType, is_next: bool) -> None:
    for variable in _cells(closing):
        _touch(variable, is_next)


def global_value(value: object, name: str) -> object:
    """The hook for loading a global."""
    if not local.reads:
        return value
    scope = sys._getframe(1).f_globals
    is_fixed = author(scope.get("__name__")) in (Author.FLATGRAD, Author.NUMERICAL)
    return value if is_fixed else _outer(value, Entry(scope, name))


def outer_value(value: object, naming: FunctionType) -> object:
    """The hook for loading a global or a closure variable. ``naming`` is a lambda that refers to just that name."""
    if not local.reads:
        return value
    cells = _cells(naming)
    return _outer(value, cells[0] if cells else Entry(naming.__globals__, naming.__code__.co_names[0]))


def _outer(value: object, slot: Location) -> object:
    found = local.reads.read(slot)  # type: ignore[union-attr]
    return value if found is UNBOUND else found


def imported(value: object, module: str, level: int, name: str) -> object:
    """What ``from module import name`` binds."""
    if not local.reads:
        return value
    home = sys.modules[importlib.util.resolve_name("." * level + module, sys._getframe(1).f_globals.get("__package__"))]
    return value if (found := local.reads.read_global(vars(home), name)) is UNBOUND else found


def defining(naming: FunctionType) -> Callable[[object], object]:
    """The decorator added to a class statement. Its body runs unhooked, and reads the names that ``naming`` does."""
    unhooked(tuple, (), {}, None, naming)
    return allocated


def touch_global(naming: FunctionType, is_next: bool) -> None:
    _touch(Entry(naming.__globals__, naming()), is_next)


def _touch(slot: Location, is_next: bool) -> None:
    """Announce a store to an outer slot. Unless the store comes next, the old value may still be read."""
    if local.reads and not is_next:
        local.reads.read(slot)
    will_write(slot)
