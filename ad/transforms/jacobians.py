"""Full Jacobians and Hessians, by one batched jvp or vjp over the standard basis."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, Literal, ParamSpec

import numpy as np

from flatgrad.ad.core import is_concrete, is_inexact, or_zeros, state, tree, type_of
from flatgrad.ad.core.dual import jvp_flat
from flatgrad.ad.core.errors import OuterEffect, user_line
from flatgrad.ad.core.graph import select, spread, stage
from flatgrad.ad.core.tape import vjp_flat
from flatgrad.ad.core.types import Cotangents, FlatFunction, Tree, Value, Values
from flatgrad.ad.numpy.boundary import Flat, to_user
from flatgrad.ad.primitives.control.batching import Batched, batch_flat
from flatgrad.ad.primitives.elementwise import converted, make_complex
from flatgrad.ad.primitives.indexing import gather
from flatgrad.ad.primitives.special_points.limits import Derivative
from flatgrad.ad.python import Transaction
from flatgrad.ad.scipy.sparse.algebra import Sparse
from flatgrad.ad.scipy.sparse.array import build
from flatgrad.ad.scipy.sparse.pattern import pattern_of
from flatgrad.ad.transforms.custom import ForwardModeError
from flatgrad.ad.transforms.derivatives import Argnums, Differentiated, positions, restrict
from flatgrad.ad.transforms.sparsity.colouring import ColouredJacobian
from flatgrad.ad.transforms.transformed import picklable

P = ParamSpec("P")
Blocks = list[list[Value]]  # by output, then by input


def _apply_to_basis(linear: FlatFunction, sources: Values, split_complex: bool) -> Blocks:
    """Apply a linear function to every unit vector of ``sources``. Gives a block per source and result, with the
    source's axes first. With ``split_complex``, a complex source's block is f(1) + i f(i)."""
    units = [
        (k, unit)
        for k, s in enumerate(sources)
        for unit in ((1, 1j) if s.dtype.kind == "c" and split_complex else (1,))
    ]
    edges = list(itertools.accumulate((sources[k].size for k, _ in units), initial=0))
    basis = [np.zeros((edges[-1], s.size), s.dtype) for s in sources]
    for (k, unit), start in zip(units, edges, strict=False):
        np.fill_diagonal(basis[k][start : start + sources[k].size], unit)
    stacked = [b.reshape(edges[-1], *s.shape) for b, s in zip(basis, sources, strict=True)]
    results = batch_flat(linear, stacked, [True] * len(stacked), size=edges[-1])[0]
    blocks: Blocks = []
    for (k, unit), start, stop in zip(units, edges, edges[1:], strict=False):
        row: list[Value] = [r[start:stop].reshape(sources[k].shape + r.shape[1:]) for r in results]
        blocks.append(row if unit == 1 else list(map(make_complex, blocks.pop(), row)))
    return blocks


def _require_defined(inputs: Values, outputs: Values, holomorphic: bool) -> None:
    if not holomorphic and all(any(v.dtype.kind == "c" for v in side) for side in (inputs, outputs)):
        raise TypeError(
            f"{user_line()}: a function from complex to complex numbers has one Jacobian only if it is holomorphic; "
            "say so with holomorphic=True, or differentiate with respect to the real and imaginary parts"
        )
    if holomorphic and not all(v.dtype.kind == "c" for v in [*inputs, *outputs]):
        raise TypeError(f"{user_line()}: holomorphic=True needs complex inputs and outputs")


def _differentiable(function: Differentiated) -> list[bool]:
    return [is_inexact(v.dtype) for v in function.outputs.values] + [False] * len(function.aux.values)


def _forward(function: Differentiated, flat: FlatFunction, holomorphic: bool) -> tuple[list[Value], Blocks]:
    inputs, values = function.inputs.values, list[Value]()

    def push(*tangents: Value) -> list[Value]:
        outs, dots = jvp_flat(function.watched(flat), inputs, tangents)
        # A loop that becomes a map over the basis makes its values batched too, though they are the same throughout.
        basis = state.traces[-1]
        values.extend(y.batch_elements[0] if type(y) is Batched and y.owner is basis else y for y in outs)
        flags = _differentiable(function)
        _require_defined(inputs, select(outs, flags), holomorphic)
        return list(map(or_zeros, select(dots, flags), select(outs, flags)))

    columns = _apply_to_basis(push, inputs, not holomorphic)
    rows = zip(*columns, strict=True)
    return values, [
        [np.moveaxis(b, range(x.ndim), range(-x.ndim, 0)) for b, x in zip(row, inputs, strict=True)] for row in rows
    ]


def _reverse(
    function: Differentiated, values: list[Value], pullback: Callable[[Cotangents], Cotangents], holomorphic: bool
) -> Blocks:
    inputs, flags = function.inputs.values, _differentiable(function)
    _require_defined(inputs, select(values, flags), holomorphic)
    blocks = _apply_to_basis(
        lambda *g: list(map(or_zeros, pullback(spread(g, flags)), inputs)), select(values, flags), not holomorphic
    )
    return [[b.conj() for b in row] for row in blocks] if holomorphic else blocks


def _blocks(function: Differentiated, mode: str, holomorphic: bool) -> tuple[list[Value], Blocks]:
    inputs = function.inputs.values
    if mode == "forward":
        return _forward(function, function, holomorphic)
    # To choose a mode we need the size of the output. Recording the function gives that without running it.
    recorded = mode == "auto" and not all(map(is_concrete, inputs))
    run: FlatFunction = function
    try:
        with Transaction([function.f], is_sealed=True).open() if mode == "auto" else contextlib.nullcontext():
            run = stage(function, function.inputs.types, "jacobian") if recorded else function
            taped = None if recorded else vjp_flat(function.watched(run), inputs, [True] * len(inputs))
    except OuterEffect:  # the function has side effects, so it must run exactly once
        mode, taped = "reverse", None
    if mode == "auto" and sum(x.size for x in inputs) < sum(y.size for y in function.outputs.values):
        try:
            return _forward(function, run, holomorphic)
        except ForwardModeError:
            pass
    values, pullback = taped or vjp_flat(function.watched(run), inputs, [True] * len(inputs))
    return values, _reverse(function, values, pullback, holomorphic)


def _corrected(function: Differentiated, mode: str, holomorphic: bool, values: Values, blocks: Blocks) -> Blocks:
    def joined(own: Differentiated, outs: Values, rows: Blocks) -> Derivative:
        pairs = [(y, block) for y, row in zip(select(outs, _differentiable(own)), rows, strict=True) for block in row]
        return Derivative([y.reshape(y.shape + (1,) * (b.ndim - y.ndim)) for y, b in pairs], [b for _, b in pairs])

    def derive(near: Differentiated) -> Derivative:
        return joined(near, *_blocks(near, mode, holomorphic))

    parts = iter(function.corrected(derive, joined(function, values, blocks)))
    return [[next(parts) for _ in row] for row in blocks]


@picklable
def jacobian(
    fun: Callable[P, Tree],
    argnums: Argnums = 0,
    mode: Literal["auto", "forward", "reverse"] = "auto",
    *,
    has_aux: bool = False,
    holomorphic: bool = False,
    sparse: bool = False,
) -> Callable[P, Any]:
    """Return a function that computes the Jacobian of ``fun``.

    All columns (forward mode) or rows (reverse mode) are computed in one batch, so the memory is their number times
    that of one pass. For a real output and a complex input, the entries are ``d/dRe + i d/dIm``.

    Args:
        fun: A function that returns an array, a number or a tree of them.
        argnums: The position of the argument to differentiate with respect to, or a sequence of positions.
        mode: ``"forward"``, ``"reverse"`` or ``"auto"``. For a dense Jacobian, ``"auto"`` picks forward mode if there
            are fewer input elements than output elements. Outside ``jit`` and ``vmap``, finding that out costs an extra
            run of ``fun``.
        has_aux: Whether ``fun`` returns a pair ``(value, aux)``. ``aux`` is not differentiated.
        holomorphic: Declares that ``fun`` is holomorphic, which is not checked. It is required for a function from
            complex to complex numbers, and all inputs and outputs must then be complex.
        sparse: Whether to return each block as a CSR array of shape ``(output.size, input.size)``. ``fun`` must be
            real. It is recorded as under ``jit``, and the sparsity pattern is read from its graph.

    Returns:
        A function with the arguments of ``fun``. It returns the Jacobian, or ``(jacobian, aux)`` with ``has_aux``. For
        one input array and one output array, the Jacobian has the shape ``(*output.shape, *input.shape)``. In general
        it has the structure of the output, with each leaf replaced by a tree of such blocks that has the structure of
        the argument, or by a tuple of those trees if ``argnums`` is a sequence.

    Raises:
        ValueError: If ``mode`` is unknown.
        TypeError: When called, if complex inputs or outputs do not agree with ``holomorphic`` or ``sparse``.

    Examples:
        >>> fg.jacobian(lambda x: x[0] * x)(np.array([2.0, 3.0]))
        array([[4., 0.],
               [3., 2.]])
    """
    if mode not in ("auto", "forward", "reverse"):
        raise ValueError(f"mode must be 'auto', 'forward' or 'reverse', not {mode!r}")

    positions(argnums)

    @functools.wraps(fun)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> Tree:
        function = restrict(fun, argnums, args, kwargs, has_aux)
        if sparse:
            return _sparse(function, mode, isinstance(argnums, Sequence))
        values, blocks = _blocks(function, mode, holomorphic)
        if function.is_at_a_tie and blocks:
            blocks = _corrected(function, mode, holomorphic, values, blocks)
        inputs = function.inputs
        trees = [
            inputs.derivative([_in_dtype_of(b, x) for b, x in zip(row, inputs.values, strict=True)]) for row in blocks
        ]
        result = _by_output(function.outputs, trees if isinstance(argnums, Sequence) else [t[0] for t in trees])
        return (result, function.results(values)[1]) if has_aux else result

    return wrapper


def _by_output(outputs: Flat, rows: Sequence[Tree]) -> Tree:
    inexact = [is_inexact(value.dtype) for value in outputs.values]
    return without_row_names(outputs.structure).unflatten(spread(spread(rows, inexact), outputs.traced))


def _vector(values: Values, dtype: np.dtype) -> Value:
    if any(v.dtype.kind == "c" for v in values):
        raise TypeError(
            f"{user_line()}: sparse=True needs real inputs and outputs; pass the real and imaginary parts separately"
        )
    parts = [converted(v, dtype).reshape(-1) for v in values]
    return parts[0] if len(parts) == 1 else np.concatenate([np.zeros(0, dtype), *parts])


def _spans(values: Values) -> list[slice]:
    return [slice(*ends) for ends in itertools.pairwise(itertools.accumulate((v.size for v in values), initial=0))]


def _sparse(function: Differentiated, mode: str, several: bool) -> Tree:
    inputs = function.inputs.values
    point = _vector(inputs, np.result_type(*(x.dtype for x in inputs)))

    def on_vectors(x: Value) -> list[Value]:
        parts = [converted(x[span].reshape(v.shape), v.dtype) for span, v in zip(_spans(inputs), inputs, strict=True)]
        values = function(*parts)
        return [_vector(select(values, _differentiable(function)), x.dtype), *values]

    recorded = stage(on_vectors, [type_of(point)], "jacobian")
    values = recorded(point)[1:] if function.has_aux or recorded.graph.has_effect else []
    whole, rows = ColouredJacobian(recorded, mode)(point), []
    for span in _spans([y for y in function.outputs.values if is_inexact(y.dtype)]):
        blocks = [_block(whole, span, columns, x) for columns, x in zip(_spans(inputs), inputs, strict=True)]
        row = without_row_names(function.inputs.structure).unflatten(spread(blocks, function.inputs.traced))
        rows.append(row if several else row[0])
    result = _by_output(function.outputs, rows)
    return (result, function.results(values)[1]) if function.has_aux else result


def _block(whole: Sparse, rows: slice, columns: slice, x: Value) -> Tree:
    pattern, data = whole
    if (rows.stop - rows.start, columns.stop - columns.start) != pattern.shape:
        numbered = pattern.to_scipy(np.arange(pattern.nnz))[rows, columns]
        pattern, data = pattern_of(numbered), gather(data, numbered.data, axes=(0,))
    return build(pattern, to_user(converted(data, x.dtype)))


def without_row_names(structure: tree.Structure) -> tree.Structure:
    """Replace each ComponentArray in a structure by a plain leaf.

    Its names describe the last axis, which in a Jacobian belongs to the input.
    """
    if hasattr(structure.meta, "spans"):
        return tree.LEAF
    return structure._replace(children=tuple(map(without_row_names, structure.children)))


def _in_dtype_of(block: Value, x: Value) -> Value:
    """Cast a block to the precision of its input, whichever mode computed it."""
    return converted(block, np.result_type(x.dtype, 1j) if block.dtype.kind == "c" else x.dtype)


@picklable
def hessian(
    fun: Callable[P, Tree],
    argnums: Argnums = 0,
    has_aux: bool = False,
    *,
    holomorphic: bool = False,
    sparse: bool = False,
) -> Callable[P, Any]:
    """Return a function that computes the second derivatives of ``fun``.

    The Hessian is the forward-mode Jacobian of the reverse-mode Jacobian. For a product with a vector,
    ``jvp(grad(fun), (x,), (v,))`` avoids forming the matrix.

    Args:
        fun: A function that returns a scalar, an array or a tree of them.
        argnums: The position of the argument to differentiate with respect to, or a sequence of positions.
        has_aux: Whether ``fun`` returns a pair ``(value, aux)``. ``aux`` is not differentiated.
        holomorphic: Declares that ``fun`` is holomorphic, as for ``jacobian``.
        sparse: Whether to return each block as a CSR array, as for ``jacobian``.

    Returns:
        A function with the arguments of ``fun``. It returns the Hessian, or ``(hessian, aux)`` with ``has_aux``. For
        one input array and one output array, the Hessian has the shape ``(*output.shape, *input.shape, *input.shape)``.
        For a tree argument it is a tree of trees, so that ``h["a"]["b"]`` holds the derivatives with respect to ``a``
        and ``b``.

    Examples:
        >>> fg.hessian(lambda x: np.sum(x**3))(np.array([1.0, 2.0]))
        array([[ 6.,  0.],
               [ 0., 12.]])
    """
    first = jacobian(fun, argnums, "reverse", has_aux=has_aux, holomorphic=holomorphic)
    return jacobian(first, argnums, "forward", has_aux=has_aux, holomorphic=holomorphic, sparse=sparse)
