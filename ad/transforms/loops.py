"""The public loop functions: wrappers of ``numpy/flow.py`` that run the user's body with the hooks.

A body that draws, prints or mutates outer state cannot be recorded as a pure graph, and a pure loop cannot carry a
subclass of ``ndarray``. In those cases the equivalent Python loop runs instead, and the hooks compile it together with
all the state that it carries.
"""

import functools
import inspect
from collections.abc import Callable
from types import FunctionType
from typing import Any, TypeVar, cast

import numpy as np

from flatgrad.ad.core import state, tree
from flatgrad.ad.core.errors import OuterEffect
from flatgrad.ad.core.types import Tree
from flatgrad.ad.numpy import flow
from flatgrad.ad.numpy.boundary import is_numeric
from flatgrad.ad.primitives.control.policies import Policy
from flatgrad.ad.python import Transaction, as_written, is_staged
from flatgrad.ad.python.memory import ledger
from flatgrad.ad.python.memory.exposure import exposed
from flatgrad.ad.python.memory.session import allocated
from flatgrad.ad.python.rewriting import rewritten
from flatgrad.ad.transforms import subclasses
from flatgrad.ad.transforms.subclasses import by_value

Function = TypeVar("Function", bound=Callable[..., object])
Body = Callable[..., Any]


def with_hooks(function: Callable[..., Any], *args: object, **kwargs: object) -> Any:
    """Run one of flatgrad's own functions with the hooks, as if it were user code."""
    if not state.traces:
        return function(*args, **kwargs)
    ledger.begin()
    return exposed(
        (rewritten(cast(FunctionType, function), is_staged()) or function)(*args, **kwargs), keeps_subclasses=True
    )


def _while(cond: Body, body: Body, init: Tree, checkpoint: object = None) -> Tree:
    carry = by_value(init)
    while cond(carry):
        carry = body(carry)
    return carry


def _fori(lower: int, upper: int, body: Body, init: Tree, checkpoint: object = None) -> Tree:
    carry = by_value(init)
    for i in range(lower, upper):
        carry = body(i, carry)
    return carry


def _cond(pred: object, true_fun: Body, false_fun: Body, *operands: Tree) -> Tree:
    return true_fun(*by_value(operands)) if pred else false_fun(*by_value(operands))


def sequential_scan(
    f: Body, init: Tree, xs: Tree = None, length: int | None = None, reverse: bool = False, checkpoint: object = None
) -> tuple[Tree, Tree]:
    inputs, count = flow.scanned(xs, length)
    if not count:
        raise ValueError("scan needs at least one iteration to find the results of a function with effects")
    rows = inputs.rebuild(inputs.values, writable=True)
    carry, y = f(by_value(init), _row(rows, count - 1 if reverse else 0))
    leaves, structure = tree.flatten(y)
    columns = list(map(_column, leaves))
    for i in range(1, count):
        carry, y = f(carry, _row(rows, count - 1 - i if reverse else i))
        leaves = structure.match(y, "y")
        for k in _unrolled_range(len(columns)):
            columns[k].append(by_value(leaves[k]))
    stacks = list(map(np.array, columns))
    return carry, structure.unflatten([stack[::-1] for stack in stacks] if reverse else stacks)


def _column(first: object) -> list[object]:
    return allocated([by_value(first)])


def _row(xs: Tree, i: Any) -> Tree:
    return tree.map(lambda x: by_value(x[i]) if hasattr(x, "shape") else x, xs)


def _unrolled_range(count: int) -> Any:
    """``range(count)`` as an iterator, so that a loop over it is unrolled and not compiled."""
    return allocated(iter(range(count)))


def _public(function: Function, sequential: Callable[..., object], *names: str) -> Function:
    places = [list(inspect.signature(function).parameters).index(name) for name in names]

    @functools.wraps(function, ("__name__", "__qualname__", "__doc__"))
    def call(*args: Any, **kwargs: Any) -> object:
        if subclasses.are_in((args, kwargs)):
            return with_hooks(sequential, *args, **kwargs)
        given = [as_written(x) if place in places else x for place, x in enumerate(args)]
        named = {name: as_written(x) if name in names else x for name, x in kwargs.items()}
        if not state.traces or not (is_staged() or any(isinstance(x, Policy) for x in [*args, *kwargs.values()])):
            return function(*given, **named)
        try:
            with Transaction(objects_in(args, kwargs), is_sealed=True).open():
                return function(*given, **named)
        except OuterEffect:
            pass
        return with_hooks(sequential, *args, **kwargs)

    return cast(Function, subclasses.kept(call))


def objects_in(*trees: Tree) -> list[object]:
    """The non-numeric leaves, which are passed by reference."""
    return [leaf for leaf in tree.leaves(trees) if not is_numeric(leaf)]


while_loop = _public(flow.while_loop, _while, "cond", "body")
fori_loop = _public(flow.fori_loop, _fori, "body")
scan = _public(flow.scan, sequential_scan, "f")
cond = _public(flow.cond, _cond, "true_fun", "false_fun")
