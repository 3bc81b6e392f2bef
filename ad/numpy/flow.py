"""while_loop, fori_loop, scan and cond for pure bodies.

They run as Python control flow unless a graph is being recorded, the condition is batched, or a checkpoint policy
applies.
"""

import operator
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from flatgrad.ad.compiler.graph.loops import optimised
from flatgrad.ad.core import ArrayType, is_concrete, state, tree, zeros
from flatgrad.ad.core.errors import user_line
from flatgrad.ad.core.graph import Closure, stage
from flatgrad.ad.core.tape import Tape
from flatgrad.ad.core.types import Array, ArrayLike, Tree, Value, Values
from flatgrad.ad.numpy.boundary import Flat, as_data, require_no_labels, require_unbatched, to_public, to_value
from flatgrad.ad.numpy.carry import Carry
from flatgrad.ad.numpy.values import truth
from flatgrad.ad.primitives import elementwise
from flatgrad.ad.primitives.control.branch import run_cond
from flatgrad.ad.primitives.control.calls import attempted
from flatgrad.ad.primitives.control.loop import INDEX, TRUE, Body, Iteration, counter, run_loop
from flatgrad.ad.primitives.control.policies import UNBOUNDED, Policy
from flatgrad.ad.primitives.indexing import gather, scatter

State = TypeVar("State")
T = TypeVar("T")


def _predicate(result: ArrayLike, what: str) -> Value:
    value = truth(to_value(result))
    if value.size != 1:
        raise TypeError(f"{user_line()}: {what} must be one truth value, not shape {value.shape}; use np.any or np.all")
    return value.reshape(())


def _bound(bound: ArrayLike) -> Value:
    value = to_value(bound)
    if value.shape or value.dtype.kind not in "iu":
        raise TypeError(
            f"{user_line()}: the bounds of fori_loop must be integers, not {value.dtype} of shape {value.shape}"
        )
    return elementwise.converted(value, INDEX.dtype)


def _runs_in_python(policy: Policy | None) -> bool:
    if policy is not None and not isinstance(policy, Policy):
        raise TypeError(f"checkpoint must be None, Periodic(every) or Binomial(states), not {policy!r}")
    return state.stage is None and (policy is None or not any(isinstance(t, Tape) for t in state.traces))


def _run(body: Body, limit: Value, carry: Values, go: Value, policy: Policy | None) -> list[Value]:
    if policy is not None:
        return policy.run(body, limit, carry, go)
    return list(optimised(lambda: run_loop(body, limit, carry, go=go).carry))


def while_loop(
    cond: Callable[[State], ArrayLike], body: Callable[[State], State], init: State, checkpoint: Policy | None = None
) -> State:
    """Run ``while cond(x): x = body(x)``, as a native loop under ``jit``.

    It is differentiable in both modes, and reverse mode needs no bound on the number of iterations. Under ``vmap``,
    each batch element runs its own number of them. ``jit`` compiles Python's ``while`` too, so this function is needed
    only to choose a checkpoint policy, or in code that flatgrad does not rewrite.

    Args:
        cond: ``cond(carry)`` returns one truth value.
        body: ``body(carry)`` returns the next carry. It may close over traced values and edit the carry in place.
        init: The first carry, a tree whose structure, shapes and dtypes stay fixed. A Python number in it takes the
            dtype that ``body`` gives it.
        checkpoint: ``Periodic`` or ``Binomial``, to bound the memory of reverse mode. It is not applied if ``body``
            prints, draws from an outer generator or changes anything outside itself.

    Returns:
        The last carry.

    Raises:
        TypeError: If ``body`` changes the structure, a shape or a dtype of the carry, or ``cond`` returns several
            values.

    Examples:
        >>> fg.while_loop(lambda y: y < 20, lambda y: y * 3, 3.0)
        27.0
    """
    carry = Carry(init, "carry")
    leaves = carry.renew(carry.start)
    go = _predicate(cond(carry.build(leaves)), "the condition of while_loop")
    while _runs_in_python(checkpoint) and is_concrete(go):
        if not go:
            return carry.build(leaves)
        leaves = carry.renew(carry.accept(body(carry.build(leaves))), leaves)
        go = _predicate(cond(carry.build(leaves)), "the condition of while_loop")

    def iteration(x: State) -> tuple[State, Array]:
        new = carry.from_values(carry.values(carry.accept(body(x))))
        return new, to_public(_predicate(cond(new), "the condition of while_loop"))

    recorded = carry.record(iteration, [], "while_loop")[0]

    def flat(i: Value, values: Values, _: Values) -> Iteration:
        *new, again = recorded(*values)
        return again, new, []

    return carry.from_values(_run(flat, UNBOUNDED, carry.values(leaves), go, checkpoint))


def fori_loop(
    lower: ArrayLike,
    upper: ArrayLike,
    body: Callable[[Any, State], State],
    init: State,
    checkpoint: Policy | None = None,
) -> State:
    """Run ``for i in range(lower, upper): x = body(i, x)``, as a native loop under ``jit``.

    It is differentiable in both modes. ``jit`` compiles Python's ``for`` too, so this function is needed only to choose
    a checkpoint policy, or in code that flatgrad does not rewrite.

    Args:
        lower: The first index, an integer that may be traced.
        upper: The index to stop before, an integer that may be traced.
        body: ``body(i, carry)`` returns the next carry. It may close over traced values and edit the carry in place.
        init: The first carry, a tree whose structure, shapes and dtypes stay fixed. A Python number in it takes the
            dtype that ``body`` gives it.
        checkpoint: ``Periodic`` or ``Binomial``, to bound the memory of reverse mode. It is not applied if ``body``
            prints, draws from an outer generator or changes anything outside itself.

    Returns:
        The last carry.

    Raises:
        TypeError: If a bound is not an integer, or ``body`` changes the structure, a shape or a dtype of the carry.

    Examples:
        >>> fg.fori_loop(0, 4, lambda i, total: total + i, 0)
        6
    """
    carry, first, last = Carry(init, "carry"), _bound(lower), _bound(upper)
    if _runs_in_python(checkpoint) and is_concrete(first) and is_concrete(last):
        leaves = carry.renew(carry.start)
        for i in range(first, last):
            leaves = carry.renew(carry.accept(body(i, carry.build(leaves))), leaves)
        return carry.build(leaves)
    recorded = carry.record(lambda x, i: (body(to_public(i, weak=True), x), None), [INDEX], "fori_loop")[0]

    def flat(i: Value, values: Values, _: Values) -> Iteration:
        return TRUE, recorded(*values, first + i), []

    return carry.from_values(_run(flat, last - first, carry.values(carry.start), TRUE, checkpoint))


def scan(
    f: Callable[[State, Any], tuple[State, Any]],
    init: State,
    xs: Tree = None,
    length: int | None = None,
    reverse: bool = False,
    *,
    checkpoint: Policy | None = None,
) -> tuple[State, Any]:
    """Run ``carry, y = f(carry, x)`` for each ``x`` along axis 0 of ``xs``, and stack the ``y``.

    Under ``jit`` it is a native loop. It is differentiable in both modes.

    Args:
        f: ``f(carry, x)`` returns ``(carry, y)``. ``y`` is a tree with the same structure, shapes and dtypes in every
            iteration, or None.
        init: The first carry, a tree whose structure, shapes and dtypes stay fixed. A Python number in it takes the
            dtype that ``f`` gives it.
        xs: A tree of arrays of shape ``(length, ...)``, or None to run ``length`` iterations with ``x = None``.
        length: The number of iterations. It is needed only if ``xs`` holds no array.
        reverse: Whether to run from the last row to the first. Row ``i`` of the stacked results still belongs to row
            ``i`` of ``xs``.
        checkpoint: ``Periodic`` or ``Binomial``, to bound the memory of reverse mode. It is not applied if ``f``
            prints, draws from an outer generator or changes anything outside itself.

    Returns:
        ``(carry, ys)``: the last carry, and a tree like ``y`` whose leaves have the shape ``(length, ...)``.

    Raises:
        ValueError: If the leading axes of ``xs`` differ from each other or from ``length``, or neither gives a length.
        TypeError: If ``f`` does not return a pair, or changes the structure, a shape or a dtype of the carry.

    Examples:
        >>> fg.scan(lambda total, x: (total + x, total), 0.0, np.array([1.0, 2.0, 3.0]))
        (np.float64(6.0), array([0., 1., 3.]))
    """
    carry, (inputs, count) = Carry(init, "carry"), scanned(xs, length)

    def iteration(x: State, *row: Value) -> tuple[State, Tree]:
        result = f(x, inputs.rebuild(row, writable=True))
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise TypeError(f"{user_line()}: the function given to scan must return a pair (carry, y)")
        return result[0], result[1]

    if count and _runs_in_python(checkpoint):
        return _scan_in_python(iteration, carry, inputs.values, range(count)[:: -1 if reverse else 1])
    recorded, outputs = carry.record(iteration, [ArrayType(v.shape[1:], v.dtype) for v in inputs.values], "scan")
    n = len(carry.types)

    def flat(i: Value, values: Values, _: Values) -> Iteration:
        at = count - 1 - i if reverse else i
        results = recorded(*values[:n], *[gather(v, at, axes=(0,)) for v in inputs.values])
        rows = [scatter(ys, y, at, axes=(0,), add=False) for ys, y in zip(values[n:], results[n:], strict=True)]
        return TRUE, results[:n] + rows, []

    end = carry.values(carry.start) + [zeros(ArrayType((count, *y.shape), y.dtype)) for y in outputs.values]
    if count:
        end = _run(flat, counter(count), end, TRUE, checkpoint)
    return carry.from_values(end[:n]), outputs.rebuild(end[n:])


def scanned(xs: Tree, length: int | None) -> tuple[Flat, int]:
    """Flatten the inputs of a scan, and find its number of iterations."""
    inputs = Flat(tree.map(_sequence, xs))
    return inputs, _scan_length(inputs, length)


def _sequence(leaf: object) -> object:
    return np.array(leaf, int) if type(leaf) is range else as_data(leaf)


def _scan_length(inputs: Flat, length: int | None) -> int:
    count = None if length is None else operator.index(length)
    for path, value in zip(inputs.paths("xs"), inputs.values, strict=True):
        if not value.shape or (count is not None and value.shape[0] != count):
            expected = "a leading axis" + ("" if count is None else f" of length {count}")
            raise ValueError(f"{path}: expected {expected}, found shape {value.shape}; xs is a tree of arrays")
        count = value.shape[0]
    if count is None or count < 0:
        raise ValueError("scan needs xs with an array in it, or a length that is not negative")
    for path, leaf, traced in zip(inputs.structure.paths("xs"), inputs.leaves, inputs.traced, strict=True):
        if not traced:
            require_unbatched(leaf, 0, count, path, "close over it if the iterations share it")
    return count


def _scan_in_python(
    iteration: Callable[..., tuple[State, Tree]], carry: Carry, xs: Values, order: range
) -> tuple[State, Tree]:
    leaves, rows, outputs = carry.renew(carry.start), {}, None
    for i in order:
        new, y = iteration(carry.build(leaves), *[x[i] for x in xs])
        outputs = outputs or Carry(y, "y")
        rows[i] = [to_value(leaf) for leaf in outputs.accept(y)]
        leaves = carry.renew(carry.accept(new), leaves)
    assert outputs is not None
    columns = zip(*(outputs.fit(rows[i]) for i in sorted(rows)), strict=True)
    return carry.build(leaves), outputs.build([to_public(np.stack(column)) for column in columns])


def _record(f: Callable[..., Tree], operands: Tree, name: str, results: Callable[[Tree], Values]) -> Closure:
    require_no_labels(operands, "operands")
    inputs = Flat(operands)
    return stage(lambda: results(f(*inputs.rebuild(inputs.values, writable=True, share=False))), [], name)


def cond(pred: ArrayLike, true_fun: Callable[..., T], false_fun: Callable[..., T], *operands: Tree) -> T:
    """Return ``true_fun(*operands) if pred else false_fun(*operands)``, where ``pred`` may be traced.

    Under ``jit`` and ``vmap`` both functions are traced, but only the chosen one runs. Those transforms handle Python's
    ``if`` too, so this function is needed only in code that flatgrad does not rewrite.

    Args:
        pred: One truth value.
        true_fun: The function to call if ``pred`` is true. It may edit its operands in place, which are copies.
        false_fun: The function to call otherwise. Its result has the same structure, shapes and dtypes.
        *operands: The arguments of the chosen function: arrays, numbers or trees.

    Returns:
        The result of the chosen function.

    Raises:
        TypeError: If ``pred`` has several elements, or both functions are traced and their results differ in type.

    Examples:
        >>> fg.cond(2 > 1, lambda x: x + 1, lambda x: x - 1, 10)
        11
    """
    choice = _predicate(pred, "the condition of cond")
    if is_concrete(choice):
        own = Carry(operands, "operands")
        result = Carry((true_fun if choice else false_fun)(*own.build(own.renew(own.start))), "the result of cond")
        return result.build(result.renew(result.start))
    agreed: list[Carry] = []

    def results(out: Tree) -> Values:
        agreed.append(agreed[0] if agreed else Carry(out, "the result of cond"))
        return [to_value(leaf) for leaf in agreed[0].accept(out)]

    first, second = (_record(f, operands, "cond", results) for f in (true_fun, false_fun))
    return agreed[0].from_values(run_cond(choice, lambda: agreed[0].fit(first()), lambda: agreed[0].fit(second())))


def attempt(f: Callable[[], tuple[ArrayLike, State]]) -> tuple[Array, State]:
    """Evaluate ``ok, result = f()``, and block the derivative of ``result`` unless ``ok`` is true.

    Nothing from a failed attempt reaches a gradient, not even a NaN inside a matrix product. Adaptive solvers use this
    to reject a step.
    """
    outputs: list[Flat] = []

    def flat() -> Values:
        ok, result = f()
        outputs.append(Flat(result))
        return [_predicate(ok, "the first result of an attempt"), *outputs[0].values]

    if all(trace.concrete for trace in state.traces):
        ok, *values = flat()
        values = values if ok else [elementwise.stop_gradient(value) for value in values]
    else:
        ok, *values = attempted.bind(stage(flat, [], "jit"))
    return to_public(ok), outputs[0].rebuild(values)
