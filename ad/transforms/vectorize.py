"""vmap, and its fallbacks for functions that have side effects or cannot be batched."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from flatgrad.ad.core import tree
from flatgrad.ad.core.device import is_traced, require_one_device
from flatgrad.ad.core.errors import OuterEffect, TraceError, user_line
from flatgrad.ad.core.graph import select
from flatgrad.ad.core.replay import EffectLog
from flatgrad.ad.core.shapes import moveaxis, with_batch
from flatgrad.ad.core.types import Tree, Value
from flatgrad.ad.numpy.boundary import Flat, as_data, by_value, is_numeric, require_unbatched, to_user
from flatgrad.ad.primitives.control.batching import batch_flat
from flatgrad.ad.primitives.effects import miss_of
from flatgrad.ad.python import Transaction, as_written, is_staged
from flatgrad.ad.python.access import item
from flatgrad.ad.python.control.handlers import is_of_a_check
from flatgrad.ad.python.memory.session import local
from flatgrad.ad.python.memory.views import is_subclass
from flatgrad.ad.transforms import subclasses
from flatgrad.ad.transforms.compiled import Jitted
from flatgrad.ad.transforms.fallback import FAILURES, Fallback, is_final
from flatgrad.ad.transforms.loops import objects_in, sequential_scan, with_hooks
from flatgrad.ad.transforms.transformed import picklable

P = ParamSpec("P")


def _axes(structure: tree.Structure, axes: Tree, what: str) -> list[int | None]:
    """Expand a tree prefix of axes, in which an axis or None may cover a whole subtree, to one axis per leaf."""
    found = structure.match(axes, what, spread=lambda node: node is None or isinstance(node, int | np.integer))
    if not all(axis is None or isinstance(axis, int | np.integer) for axis in found):
        raise TypeError(f"{what} must hold an integer or None for each array, not {axes!r}")
    return found


def _mapped(arguments: Tree, axes: list[int | None]) -> Flat:
    leaves, structure = tree.flatten(arguments)
    data = [leaf if axis is None else as_data(leaf) for leaf, axis in zip(leaves, axes, strict=True)]
    remaining = iter(axes)
    return Flat(structure.unflatten(data), lambda leaf: next(remaining) is not None and is_numeric(leaf))


@subclasses.kept
def _with_items(
    fun: Callable[..., Tree], instances: list[Any], axes: list[int | None], /, *args: Tree, **kwargs: Tree
) -> Tree:
    leaves, structure = tree.flatten((args, kwargs))
    for k, (instance, axis) in enumerate(zip(instances, axes, strict=True)):
        if instance is not None and axis is not None:
            instance = item(instance, (*[slice(None)] * (axis % instance.ndim), leaves[k].ravel()[0]))
        leaves[k] = leaves[k] if instance is None else subclasses.by_value(instance)
    args, kwargs = structure.unflatten(leaves)
    return as_written(fun, keeps_subclasses=True)(*args, **kwargs)


def _by_position(fun: Callable[..., Tree], arguments: Tree, axes: list[int | None]) -> tuple[Callable[..., Tree], Tree]:
    """Map over indices instead of over instances of ``ndarray`` subclasses, so that their own ``__getitem__`` runs."""
    leaves, structure = tree.flatten(arguments)
    instances = [x if is_subclass(x) else None for x in leaves]
    if all(x is None for x in instances):
        return fun, arguments
    for k, (x, axis) in enumerate(zip(instances, axes, strict=True)):
        if x is not None:
            leaves[k] = 0 if axis is None else np.indices(x.shape, sparse=True)[normalize_axis_index(axis, x.ndim)]
    return functools.partial(_with_items, fun, instances, axes), structure.unflatten(leaves)


def _require_shared(inputs: Flat, axes: list[int | None], size: int) -> None:
    for position, (leaf, traced, axis) in enumerate(zip(inputs.leaves, inputs.traced, axes, strict=True)):
        if axis is not None and not traced:
            path = tree.argument_name(inputs.structure.paths()[position])
            require_unbatched(leaf, axis, size, path, "give None in in_axes if the batch elements share it")


def _batch_size(inputs: Flat, axes: list[int | None], size: int | None) -> int:
    source = "axis_size"
    for path, value, axis in zip(inputs.paths(), inputs.values, axes, strict=True):
        assert axis is not None
        name = f"{user_line()}: {tree.argument_name(path)}"
        if not -value.ndim <= axis < value.ndim:
            raise ValueError(
                f"{name}: vmap cannot map axis {axis} of shape {value.shape}; a list is a tree of separate "
                "arguments, so pass an array, or give None in in_axes for what the batch elements share"
            )
        if size is not None and value.shape[axis] != size:
            raise ValueError(
                f"{name}: expected {size} batch elements on axis {axis}, as in {source}, found shape {value.shape}; "
                "give None in in_axes for what they share, and pad elements of unequal lengths into one array"
            )
        if size is None:
            size, source = value.shape[axis], tree.argument_name(path)
    if size is None or size < 0:
        raise ValueError(f"{user_line()}: vmap needs an argument to map over, or an axis_size that is not negative")
    return size


def _stacked(
    rows: list[list[Value]], outputs: list[Flat], failure: BaseException | None
) -> tuple[list[Value], list[bool]]:
    """Stack the results of a Python loop over the batch, and report which of them vary between batch elements."""
    layouts = {(out.structure, tuple(out.traced), tuple(value.shape for value in out.values)) for out in outputs}
    if len(layouts) > 1:
        raise TraceError(f"{user_line()}: the results of vmap's function differ in shape or structure") from failure
    columns = list(zip(*rows, strict=True))
    varies = [any(is_traced(x) or not np.array_equal(x, own[0]) for x in own) for own in columns]
    return [np.stack(own) if flag else own[0] for own, flag in zip(columns, varies, strict=True)], varies


def _filled(shared: Tree, rows: list[Tree]) -> Any:
    remaining = iter(rows)
    return tree.map(lambda leaf: next(remaining) if leaf is ... else by_value(leaf), shared)


def _run(fun: Callable[..., Tree], shared: Tree, _: None, rows: list[Tree]) -> tuple[None, Tree]:
    args, kwargs = _filled(shared, rows)
    return None, subclasses.as_stackable(as_written(fun, keeps_subclasses=True)(*args, **kwargs))


def _sequentially(fun: Callable[..., Tree], shared: Tree, size: int, stacks: list[Tree]) -> Tree:
    """Run a function with side effects on one batch element at a time.

    In ``shared``, ``...`` marks each mapped leaf.
    """
    return with_hooks(sequential_scan, functools.partial(_run, fun, shared), None, stacks, size)[1]


@picklable
def vmap(
    fun: Callable[P, Tree], in_axes: Tree = 0, out_axes: Tree = 0, *, axis_size: int | None = None
) -> Callable[P, Any]:
    """Vectorise ``fun``: return a function that applies it to every element of a batch, in one pass.

    The result equals that of a Python loop over the batch axis followed by ``np.stack``. Each batch element may take
    its own branches and its own number of loop iterations. Array arguments are passed by value. Other writes, prints
    and random draws happen once for each batch element, in order. If ``fun`` cannot be batched, as when it calls
    ``np.unique``, it runs in a Python loop with one ``FallbackWarning``.

    Args:
        fun: A function written for one batch element.
        in_axes: The batch axis of each positional argument, or None for an argument that all elements share. Give one
            axis for all arguments, or a tuple with an entry for each. An entry may be a tree prefix of its argument, in
            which an axis or None applies to a whole subtree. Keyword arguments are mapped over axis 0.
        out_axes: Where to put the batch axis in the result: an axis or a tree prefix of the result. None is for a
            result that does not depend on the batch element.
        axis_size: The size of the batch. It is needed only if no argument is mapped.

    Returns:
        A function that takes the arguments of ``fun`` with batch axes added, and returns its results stacked along
        ``out_axes``.

    Raises:
        ValueError: When called, if the batch sizes differ, an argument lacks its batch axis, or a result whose axis is
            None depends on the batch element.

    Examples:
        >>> fg.vmap(np.dot, in_axes=(0, None))(np.eye(2), np.array([3.0, 4.0]))
        array([3., 4.])
    """

    fallback = Fallback(fun, "runs once for each element of the batch, and so much more slowly", strict=False)
    sequential = Jitted(_sequentially, (0, 1, 2), (), ())
    sequential._fallback = fallback

    @functools.wraps(fun)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> Tree:
        require_one_device(args, kwargs)
        if isinstance(in_axes, tuple | list) and len(in_axes) != len(args):
            raise ValueError(f"{user_line()}: in_axes has {len(in_axes)} entries for {len(args)} positional arguments")
        structure = tree.flatten(args)[1]
        axes = _axes(structure, tuple(in_axes) if isinstance(in_axes, list) else in_axes, "in_axes")
        axes += [0] * len(tree.leaves(kwargs))
        own_fun, arguments = _by_position(fun, (args, kwargs), axes)
        inputs = _mapped(arguments, axes)
        size, outputs = _batch_size(inputs, select(axes, inputs.traced), axis_size), []
        _require_shared(inputs, axes, size)
        axes = select(axes, inputs.traced)

        def flat(*values: Value) -> list[Value]:
            own_args, own_kwargs = inputs.arguments(values, axes, lift=True)
            outputs.append(
                Flat(subclasses.as_stackable(as_written(own_fun, keeps_subclasses=True)(*own_args, **own_kwargs)))
            )
            return outputs[-1].values

        stacks = [moveaxis(v, axis, 0) if axis else v for v, axis in zip(inputs.values, axes, strict=True)]

        def one_by_one() -> tuple[list[Value], list[bool]]:
            outputs.clear()
            return _stacked([flat(*(stack[k] for stack in stacks)) for k in range(size)], outputs, failure)

        whole = functools.partial(batch_flat, flat, stacks, [True] * len(stacks), False, size)
        log, failure, has_effects = EffectLog(), None, False
        try:
            with log.attempt(), Transaction([fun, *objects_in(args, kwargs)], is_sealed=bool(size)).open():
                values, batched = whole()
        except OuterEffect:
            has_effects = True
        except FAILURES as error:
            if (
                is_staged()
                or not size
                or is_final(error)
                or (is_of_a_check(error) and not miss_of(error) and error is not local.suspect)
            ):
                raise  # the transform around it falls back, if anything does
            failure = error
        if has_effects:
            shared = inputs.structure.unflatten(
                ... if flag else x for x, flag in zip(inputs.leaves, inputs.traced, strict=True)
            )
            result = (_sequentially if is_staged() else sequential)(own_fun, shared, size, list(map(to_user, stacks)))
            outputs[:] = [Flat(subclasses.as_stackable(result))]
            values, batched = outputs[0].values, [True] * len(outputs[0].values)
        elif failure:
            values, batched = fallback.run(one_by_one, failure, log)
        out = outputs[0]
        places = select(_axes(out.structure, out_axes, "out_axes"), out.traced)
        for position, (flag, axis) in enumerate(zip(batched, places, strict=True)):
            if axis is not None:
                stacked = with_batch(values[position], flag, size)
                values[position] = (
                    moveaxis(stacked, 0, normalize_axis_index(axis, stacked.ndim, "out_axes")) if axis else stacked
                )
            elif flag:
                raise ValueError(
                    f"{out.paths('result')[position]}: out_axes is None, but it differs between batch elements"
                )
        return out.rebuild(values, share=len(set(places)) <= 1)

    return wrapper
