"""Applying a rule that is written for one array to every array of a tree."""

import contextvars
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from flatgrad.ad.core import tree
from flatgrad.ad.core.dtypes import finfo, widened
from flatgrad.ad.core.types import Array, DTypeLike, Tree, TreeT
from flatgrad.ad.numpy.boundary import is_differentiable, is_numeric, is_weak_leaf
from flatgrad.ad.numpy.handle import identity
from flatgrad.ad.numpy.sharing import require_no_views
from flatgrad.ad.transforms.derivatives import weak

Rule = Callable[..., Array]  # for one array

# fit sets this around init, because it keeps tied arrays tied itself. It cannot be a parameter: a user's optimiser may
# lie between fit and ours, and init takes only the parameters.
ties_are_kept = contextvars.ContextVar("ties_are_kept", default=False)


def is_none(node: object) -> bool:
    return node is None


def dtype_of(leaf: object) -> np.dtype:
    return leaf.dtype if hasattr(leaf, "dtype") else np.dtype(type(leaf))


def cast(x: Array, like: Array) -> Array:
    """Cast ``x`` to the dtype of ``like``. The result is weakly typed if ``like`` is, as a Python number is."""
    if dtype_of(x) != dtype_of(like):
        x = np.multiply(x, 1, dtype=dtype_of(like))
    return weak(x) if is_weak_leaf(like) else x


def abs_squared(x: Array) -> Array:
    return x.real * x.real + x.imag * x.imag if dtype_of(x).kind == "c" else x * x


def filled(value: float = 0, dtype: DTypeLike | None = None, real: bool = False) -> Callable[[Tree], Tree]:
    """Make a moment's initialiser: ``value`` for each floating-point element, and None for the other leaves."""

    def start(leaf: Array) -> Array | None:
        if not is_differentiable(leaf):
            return None
        own = np.result_type(dtype_of(leaf), np.float32)
        own = own if dtype is None else np.result_type(dtype, 1j if own.kind == "c" else 1.0)
        array = np.full_like(leaf, value, finfo(own).dtype if real else own)
        return array if array.shape else array[()]

    return lambda params: tree.map(start, params)


def require_untied(params: Tree) -> None:
    """Refuse tied parameters. An optimiser updates each leaf separately, so they would drift apart."""
    if ties_are_kept.get():
        return
    require_no_views(params, "params")
    leaves, structure = tree.flatten(params)
    first: dict[int, int] = {}
    for position, leaf in enumerate(leaves):
        is_weights = is_differentiable(leaf) and np.ndim(leaf) and np.size(leaf)
        if is_weights and (owner := first.setdefault(id(identity(leaf)), position)) != position:
            paths = structure.paths("params")
            raise ValueError(
                f"{paths[owner]} and {paths[position]} are one array, which an optimiser would update as two. To keep "
                "them tied, train a ComponentArray of the tree, or use fit; to untie them, copy one"
            )


def aligned(updates: Tree, *others: Tree) -> tuple[list[tuple[Any, ...]], list[bool], tree.Structure]:
    """Zip the leaves of ``updates`` with those of the other trees, and check their shapes.

    It returns the rows, a flag for each that says whether it is to be updated (None is not), and the tree structure.
    """
    leaves, structure = tree.flatten(updates, is_none)
    try:
        rows = list(zip(leaves, *(structure.match(other, spread=is_none) for other in others), strict=True))
    except ValueError as error:
        pair = type(updates) is tuple and len(updates) == 2
        advice = "; unpack the pair that value_and_grad, has_aux or update gives" if pair else ""
        raise ValueError(f"the parameters or the optimiser's state differ from the gradient: {error}{advice}") from None
    active = [is_differentiable(g) or (is_numeric(g) and all(map(is_differentiable, rest))) for g, *rest in rows]
    for position, (g, *rest) in enumerate(rows):
        if not is_numeric(g) and g is not None and any(map(is_differentiable, tree.leaves(rest))):
            path = structure.paths()[position] or "the gradient"
            found = "function" if callable(g) else type(g).__name__
            raise TypeError(f"{path}: expected numbers, found {found}; a gradient is grad(loss)(params)")
        for other in rest if active[position] else ():
            if not is_differentiable(other) or np.shape(other) != np.shape(g):
                expected = f"shape {np.shape(other)}" if is_differentiable(other) else "no gradient"
                path = structure.paths()[position] or "the gradient"
                raise ValueError(f"{path}: expected {expected}, found shape {np.shape(g)}")
    return rows, active, structure


def each(rule: Rule, updates: Tree, *others: Tree) -> Tree:
    """Map ``rule(update, *others)`` over the leaves. Those that are not to be updated pass through."""
    rows, active, structure = aligned(updates, *others)
    return structure.unflatten([rule(*row) if flag else row[0] for row, flag in zip(rows, active, strict=True)])


def zeros(updates: Tree) -> Tree:
    return each(lambda g: np.zeros_like(g)[()], updates)


def advance(rule: Callable[..., Sequence[Array]], updates: Tree, *moments: Tree) -> list[Tree]:
    """Map ``update, *moments = rule(update, *moments)`` over the leaves. The moments keep their dtypes."""
    rows, active, structure = aligned(updates, *moments)
    for position, (g, *old) in enumerate(rows):
        if active[position]:
            update, *new = rule(widened(g), *old)
            rows[position] = (update, *map(cast, new, old))
    return [structure.unflatten([row[column] for row in rows]) for column in range(1 + len(moments))]


def apply_updates(params: TreeT, updates: Tree) -> TreeT:
    """Add updates to the parameters.

    Args:
        params: A tree of parameters, or a ComponentArray.
        updates: A tree of the same structure and shapes. An update of None leaves its parameter unchanged.

    Returns:
        ``params + updates``, as a new tree with the dtypes of ``params``.

    Examples:
        >>> fg.optim.apply_updates({"w": np.float32([1, 2]), "depth": 3}, {"w": np.array([0.5, 0.5]), "depth": None})
        {'w': array([1.5, 2.5], dtype=float32), 'depth': 3}
    """
    rows, active, structure = aligned(updates, params)
    new = structure.unflatten([cast(p + u, p) if flag else p for (u, p), flag in zip(rows, active, strict=True)])
    return keeping_real(tree.map(lambda _, leaf: leaf, params, new))  # dicts keep the parameters' order


def keeping_real(whole: TreeT) -> TreeT:
    """Zero the imaginary parts of the real components of each complex ComponentArray in a tree."""

    def is_flat(node: object) -> bool:
        return hasattr(type(node), "_names_last_axis")

    return tree.map(lambda node: node._keeping_real() if is_flat(node) else node, whole, is_leaf=is_flat)
