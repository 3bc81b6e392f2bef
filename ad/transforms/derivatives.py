"""grad, value_and_grad, vjp, jvp, stop_gradient and checkpoint."""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import numpy as np

from flatgrad.ad.core import FlatFunction, is_inexact, or_zeros, state, tree
from flatgrad.ad.core.device import require_one_device
from flatgrad.ad.core.dtypes import dtype_kind
from flatgrad.ad.core.dual import jvp_flat
from flatgrad.ad.core.errors import user_line
from flatgrad.ad.core.graph import select, spread
from flatgrad.ad.core.tape import vjp_flat
from flatgrad.ad.core.types import Cotangents, Params, Tangents, Tree, Value, Values
from flatgrad.ad.labelled import as_inputs, as_outputs, has_labels
from flatgrad.ad.numpy.boundary import Flat, as_data, is_differentiable, is_numeric, to_user, to_value
from flatgrad.ad.primitives import elementwise
from flatgrad.ad.primitives.effects import require
from flatgrad.ad.primitives.special_points.limits import Derivative, widened
from flatgrad.ad.python import as_written
from flatgrad.ad.python.memory.exposure import current
from flatgrad.ad.transforms import subclasses
from flatgrad.ad.transforms.checkpointing import checkpointed_call
from flatgrad.ad.transforms.fallback import Fallback
from flatgrad.ad.transforms.special_points import SpecialPoints
from flatgrad.ad.transforms.subclasses import by_value
from flatgrad.ad.transforms.transformed import picklable

P = ParamSpec("P")
T = TypeVar("T")
Argnums = int | Sequence[int]
_NO_AUX = Flat(None)


class Differentiated:
    """A user's function of trees, flattened to a function of their floating-point leaves."""

    def __init__(
        self, f: Callable[..., Tree], primals: Sequence[Tree], has_aux: bool, names: Sequence[int] = ()
    ) -> None:
        self.f, self.has_aux = f, has_aux
        self.ties: SpecialPoints | None = SpecialPoints(f)  # None when re-evaluating at a nearby point
        self.recording: FlatFunction | None = None  # a recording of the function, for evaluations at nearby points
        self.classes = tuple(primals) if subclasses.are_in(primals) else None  # ndarray subclasses to restore
        primals = primals if self.classes is None else subclasses.as_numbers(self.classes)
        self.inputs = Flat(tuple(primals), is_differentiable)
        if not all(self.inputs.traced):
            primals = as_inputs(tree.map(lambda x: x if has_labels(x) else as_data(x), tuple(primals)))
            self.inputs = Flat(primals, is_differentiable)
        for name, primal in zip(names, primals, strict=False):
            if not self.inputs.values or (len(primals) > 1 and not any(map(is_differentiable, tree.leaves(primal)))):
                raise TypeError(
                    f"{user_line()}: argument {name} ({_describe(primal)}) holds no floating-point or complex value "
                    "to differentiate; convert integers to float, or choose another with argnums"
                )

    def __call__(self, *values: Value) -> list[Value]:
        arguments = self.inputs.arguments(values)
        out, aux = (
            self.f(*arguments if self.classes is None else subclasses.in_classes_of(self.classes, arguments)),
            None,
        )
        if self.has_aux:
            if not isinstance(out, tuple | list) or len(out) != 2:
                raise TypeError(f"{user_line()}: with has_aux=True the function must return a pair (value, aux)")
            out, aux = out
        whole = out if subclasses.are_in(out) else None  # a subclass instance; its attributes have no derivatives
        self.outputs = Flat(as_outputs(out if whole is None else subclasses.as_numbers(out), current))
        self.aux = _NO_AUX if aux is whole is None else Flat(subclasses.as_nodes(as_outputs((whole, aux), current)))
        return self.outputs.values + self.aux.values

    def results(self, values: Values) -> tuple[Tree, Tree]:
        """The output and the auxiliary tree."""
        count = len(self.outputs.values)
        whole, aux = (None, None) if self.aux is _NO_AUX else self.aux.rebuild(values[count:])
        return self.outputs.rebuild(values[:count]) if whole is None else whole, aux

    def watched(self, flat: FlatFunction | None = None) -> FlatFunction:
        """Wrap this function, or a recording of it, so that it detects ties when run under a derivative's trace."""
        run = flat or self.recording or self
        run = self.ties.watching(run, lambda: len(self.outputs.values)) if self.ties else run

        def with_floats(*values: Value) -> Values:
            """At a tie, a special case may return an integer where the function is a float at all nearby points."""
            outs = run(*values)
            if (self.is_at_a_tie or not self.ties) and len(self.outputs.values) == 1 and outs[0].dtype.kind == "i":
                outs = [widened(outs[0]), *outs[1:]]
                self.outputs.values = list(outs[:1])
            return outs

        return with_floats

    def at(self, point: Values) -> "Differentiated":
        """The same function, to be differentiated at another point."""
        clone = copy.copy(self)
        clone.inputs, clone.ties = copy.copy(self.inputs), None
        clone.inputs.values = list(point)
        return clone

    def corrected(self, derive: Callable[["Differentiated"], Derivative], usual: Derivative) -> Values:
        """Return the ``usual`` derivative or, if the function hit a moving tie, the limit of ``derive`` at nearby
        points."""
        assert self.ties
        return self.ties.corrected(lambda point: derive(self.at(point)), self.inputs.values, usual)

    def record_for_later(self) -> None:
        """At a tie, record the function now, because the pullback may be called after its closure has changed."""
        if self.ties and self.is_at_a_tie:
            self.recording = self.ties.recorded_for_later(lambda *point: self.at(point)(*point), self.inputs.values)

    @property
    def is_at_a_tie(self) -> bool:
        return self.ties is not None and self.ties.moves is not None

    def reverse(self) -> tuple[list[Value], Callable[[Cotangents], Cotangents]]:
        inputs = self.inputs.values
        values, pullback = vjp_flat(self.watched(), inputs, [True] * len(inputs))

        def pulled(cotangents: Cotangents) -> Cotangents:
            parts = pullback([*cotangents, *[None] * len(self.aux.values)])
            if not self.is_at_a_tie:
                return parts

            def derive(near: Differentiated) -> Derivative:
                outs, own = near.reverse()
                return _pulled(near, outs, cotangents, own(_cast_like(cotangents, outs)))

            return self.corrected(derive, _pulled(self, values, cotangents, parts))

        return values, pulled

    def forward(self, tangents: Tangents) -> tuple[list[Value], Tangents]:
        """Run forward mode. Returns all the values, and the tangents of the outputs other than ``aux``."""
        values, dots = jvp_flat(self.watched(), self.inputs.values, tangents)
        dots = dots[: len(self.outputs.values)]
        if not self.is_at_a_tie or not (flags := [is_inexact(y.dtype) for y in self.outputs.values]).count(True):
            return values, dots

        def pushed(outs: Values, own: Tangents) -> Derivative:
            outs = select(outs[: len(flags)], flags)
            return Derivative(outs, list(map(or_zeros, select(own, flags), outs)))

        def derive(near: Differentiated) -> Derivative:
            return pushed(*near.forward(_cast_like(tangents, near.inputs.values)))

        return values, spread(self.corrected(derive, pushed(values, dots)), flags)


def _cast_like(derivatives: Tangents, values: Values) -> Tangents:
    """Cast derivatives to the dtypes of the values, which are double precision at a nearby point."""
    return [d if d is None else elementwise.converted(d, x.dtype) for d, x in zip(derivatives, values, strict=False)]


def _pulled(function: Differentiated, outs: Values, cotangents: Cotangents, parts: Cotangents) -> Derivative:
    """Pair a pullback's result with the scalar whose gradient it is: the inner product of outputs and cotangents."""
    pairs = [(y, g) for y, g in zip(outs, _cast_like(cotangents, outs), strict=False) if g is not None]
    value = sum((np.sum(elementwise.scale(g.conj(), y).real) for y, g in pairs), np.float16(0))
    return Derivative([value] * len(parts), list(map(or_zeros, parts, function.inputs.values)))  # type: ignore[list-item]


def _describe(x: object) -> str:
    return f"{x.dtype} of shape {x.shape}" if hasattr(x, "dtype") and hasattr(x, "shape") else type(x).__name__


def positions(argnums: Argnums) -> list[int]:
    numbers = list(argnums) if isinstance(argnums, Sequence) else [argnums]
    if not all(isinstance(n, int | np.integer) and type(n) is not bool for n in numbers):
        raise TypeError(
            f"{user_line()}: argnums must be a position or a tuple of positions, not {_describe(argnums)}; "
            "the arguments go to the function that a transform gives, as in grad(f)(x)"
        )
    return numbers


def restrict(
    f: Callable[..., Tree], argnums: Argnums, args: Sequence[Tree], kwargs: Params, has_aux: bool
) -> Differentiated:
    """``f`` as a function of the arguments in ``argnums`` alone."""
    numbers = positions(argnums)
    if not all(-len(args) <= n < len(args) for n in numbers):
        raise TypeError(f"{user_line()}: argnums={argnums}, but the call has {len(args)} positional arguments")
    numbers = [n % len(args) for n in numbers]
    if len(set(numbers)) < len(numbers) or not numbers:
        raise ValueError(f"argnums={argnums} must name at least one argument, and none twice")

    require_one_device(args, kwargs)

    def restricted(*chosen: Tree) -> Tree:
        given = dict(zip(numbers, chosen, strict=True))
        full = [given[i] if i in given else by_value(a) for i, a in enumerate(args)]
        return as_written(f, keeps_subclasses=True)(*full, **{name: by_value(a) for name, a in kwargs.items()})

    return Differentiated(restricted, [args[n] for n in numbers], has_aux, numbers)


@picklable
def value_and_grad(fun: Callable[P, Tree], argnums: Argnums = 0, has_aux: bool = False) -> Callable[P, tuple[Any, Any]]:
    """Return a function that computes both the value and the gradient of ``fun``, in one pass.

    The gradient follows the conventions of ``grad``.

    Args:
        fun: A function of arrays, numbers or trees that returns a real floating-point scalar.
        argnums: The position of the argument to differentiate with respect to, or a sequence of positions.
        has_aux: Whether ``fun`` returns a pair ``(value, aux)``. ``aux`` is any tree, and is not differentiated.

    Returns:
        A function with the arguments of ``fun``. It returns ``(value, gradient)``, or ``((value, aux), gradient)`` with
        ``has_aux``. If ``argnums`` is a sequence, ``gradient`` is a tuple with one entry for each.

    Examples:
        >>> fg.value_and_grad(lambda x: np.sum(x**3))(np.array([1.0, 2.0]))
        (np.float64(9.0), array([ 3., 12.]))
    """
    if not callable(fun):
        raise TypeError(f"{user_line()}: grad needs a function, as in grad(f)(x), but got {_describe(fun)}")
    positions(argnums)

    @functools.wraps(fun)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> tuple[Tree, Tree]:
        function = restrict(fun, argnums, args, kwargs, has_aux)
        values, pullback = function.reverse()
        value, aux = function.results(values)
        outputs = function.outputs
        is_one_array = outputs.structure == tree.LEAF and outputs.values
        if not is_one_array or values[0].shape or dtype_kind(values[0].dtype) != "f":
            name = getattr(fun, "__name__", "the function")
            raise TypeError(
                f"{user_line()}: grad needs a real floating-point scalar, but {name} returned {_describe(value)}; "
                "reduce it with np.sum or np.real, or use has_aux, vjp or jacobian"
            )
        gradients = function.inputs.derivative(pullback([values[0].dtype.type(1)]))
        return (value, aux) if has_aux else value, gradients if isinstance(argnums, Sequence) else gradients[0]

    return wrapper


@picklable
def grad(fun: Callable[P, Tree], argnums: Argnums = 0, has_aux: bool = False) -> Callable[P, Any]:
    """Return a function that computes the gradient of ``fun``, in reverse mode.

    ``fun`` is ordinary NumPy code, and may branch, loop and write in place. The gradient has the tree structure, shapes
    and dtypes of its argument, with None for integer and non-numeric leaves. For a complex leaf it is
    ``dL/dRe + i dL/dIm``, so gradient descent needs no conjugate. The array arguments are passed by value: writes by
    ``fun`` do not reach the caller's arrays.

    Transforms nest, as in ``grad(grad(f))`` and ``jit(grad(f))``. The returned function pickles if ``fun`` does.

    Args:
        fun: A function that returns a real floating-point scalar. Its arguments may be arrays, numbers or trees of
            them, such as dicts, lists, tuples and dataclasses.
        argnums: The position of the argument to differentiate with respect to, or a sequence of positions. The other
            arguments and all keyword arguments are treated as constants.
        has_aux: Whether ``fun`` returns a pair ``(value, aux)``. ``aux`` is any tree, and is not differentiated.

    Returns:
        A function with the arguments of ``fun``. It returns the gradient, or a tuple of gradients if ``argnums`` is a
        sequence. With ``has_aux`` it returns ``(gradient, aux)``.

    Raises:
        TypeError: When called, if the result is not a real scalar, or an argument in ``argnums`` holds no
            floating-point or complex value.
        TraceError: When called, if ``fun`` does something that would lose a derivative.

    Examples:
        >>> def loss(params, x):
        ...     return np.sum((params["w"] * x) ** 2)
        >>> fg.grad(loss)({"w": np.array([1.0, 2.0])}, 3.0)
        {'w': array([18., 36.])}
    """
    both = value_and_grad(fun, argnums, has_aux)

    @functools.wraps(fun)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> Tree:
        value, gradient = both(*args, **kwargs)
        return (gradient, value[1]) if has_aux else gradient

    return wrapper


@subclasses.kept
def vjp(fun: Callable[..., Tree], *primals: Tree, has_aux: bool = False) -> tuple[Any, ...]:
    """Evaluate ``fun`` and return a pullback that computes vector-Jacobian products (reverse mode).

    The pullback maps a cotangent ``v`` to ``vᵀ J``, where ``J`` is the Jacobian of ``fun`` at ``primals``. For a
    holomorphic function it multiplies by the conjugate of the derivative, in line with ``grad``.

    Args:
        fun: A function that returns an array, a number or a tree of them.
        *primals: The arguments of ``fun``, each an array, a number or a tree.
        has_aux: Whether ``fun`` returns a pair ``(value, aux)``. ``aux`` is not differentiated.

    Returns:
        ``(value, pullback)``, or ``(value, pullback, aux)`` with ``has_aux``. ``pullback(cotangent)`` takes a tree with
        the structure and shapes of ``value``, in which None means zero. It returns a tuple with one gradient for each
        primal, and may be called many times.

    Raises:
        TypeError: If no primal holds a floating-point or complex value.

    Examples:
        >>> value, pullback = fg.vjp(lambda x: x**2, np.array([1.0, 3.0]))
        >>> pullback(np.array([1.0, 10.0]))
        (array([ 2., 60.]),)
    """
    require_one_device(primals, {})
    function = Differentiated(as_written(fun, keeps_subclasses=True), primals, has_aux)
    if not function.inputs.values:
        raise TypeError(f"{user_line()}: vjp got no floating-point or complex value to differentiate")
    values, flat_pullback = function.reverse()
    function.record_for_later()
    value, aux = function.results(values)

    def pullback(cotangent: Tree) -> Tree:
        return function.inputs.derivative(flat_pullback(function.outputs.conform(cotangent, "cotangent", True)))

    return (value, pullback, aux) if has_aux else (value, pullback)


@subclasses.kept
def jvp(
    fun: Callable[..., Tree], primals: Sequence[Tree], tangents: Sequence[Tree], has_aux: bool = False
) -> tuple[Any, ...]:
    """Evaluate ``fun`` and a Jacobian-vector product (forward mode).

    The product ``J v`` is the directional derivative of ``fun`` at ``primals`` along the tangents ``v``.

    Args:
        fun: A function that returns an array, a number or a tree of them.
        primals: The arguments of ``fun``, as a tuple or list.
        tangents: One tangent for each primal, with its structure and shapes. None means zero. The tangent of an integer
            must be None or zero.
        has_aux: Whether ``fun`` returns a pair ``(value, aux)``. ``aux`` is not differentiated.

    Returns:
        ``(value, tangent)``, or ``(value, tangent, aux)`` with ``has_aux``. ``tangent`` has the structure of ``value``,
        with None for integer and non-numeric leaves.

    Raises:
        TypeError: If no primal holds a floating-point or complex value, or an integer has a non-zero tangent.
        TraceError: If ``fun`` differentiates through a function that has only a ``custom_vjp`` rule.

    Examples:
        >>> fg.jvp(lambda x: x**2, (np.array([1.0, 3.0]),), (np.array([1.0, 10.0]),))
        (array([1., 9.]), array([ 2., 60.]))
    """
    if not isinstance(primals, tuple | list) or not isinstance(tangents, tuple | list):
        raise TypeError(f"{user_line()}: jvp takes the primals and the tangents as tuples, one entry per argument")
    require_one_device(primals, {})
    function = Differentiated(as_written(fun, keeps_subclasses=True), primals, has_aux)
    if not function.inputs.values:
        raise TypeError(f"{user_line()}: jvp got no floating-point or complex value to differentiate")
    directions = function.inputs.conform(tuple(tangents), "tangents")
    _require_no_integer_tangents(function.inputs, tuple(tangents))
    values, dots = function.forward(directions)
    value, aux = function.results(values)
    tangent = function.outputs.derivative(dots)
    return (value, tangent, aux) if has_aux else (value, tangent)


def _require_no_integer_tangents(inputs: Flat, tangents: Tree) -> None:
    """The tangent of an integer would be dropped, so it must be None or zero."""
    found = inputs.structure.match(tangents, spread=lambda node: node is None)
    for position, (leaf, moves, tangent) in enumerate(zip(inputs.leaves, inputs.traced, found, strict=True)):
        if not moves and is_numeric(leaf) and is_numeric(tangent):
            path = inputs.structure.paths("tangents")[position]
            error = TypeError(f"{user_line()}: {path} must be None or zero, since its primal is an integer")
            require(to_value(tangent) == 0, lambda batch_index, error=error: error)


@subclasses.kept
def stop_gradient(x: T) -> T:
    """Return a copy of ``x`` that derivatives treat as a constant.

    Args:
        x: An array, a number or a tree of them.

    Returns:
        A tree with the same structure and values, whose derivatives of every order are zero in both modes.

    Examples:
        >>> fg.grad(lambda x: x * fg.stop_gradient(x))(3.0)
        np.float64(3.0)
    """
    flat = Flat(subclasses.as_nodes(as_outputs(x, current)), is_differentiable)
    return flat.rebuild([elementwise.stop_gradient(value) for value in flat.values])


def weak(x: Any) -> Any:
    """The scalar ``x``, made to promote as a Python number does: float32 times it stays float32."""
    return x.item() if isinstance(x, np.generic) else to_user(Flat(x).values[0], weak=True)


@picklable
def checkpoint(fun: Callable[P, T]) -> Callable[P, T]:
    """Make reverse mode recompute ``fun`` instead of storing its intermediate values.

    Only the inputs of ``fun`` are kept for the backward pass, which runs it a second time. That trades time for memory
    and leaves the gradient unchanged. Prints and writes happen once, and the second run sees the same random draws. To
    checkpoint the iterations of a loop, see ``Periodic`` and ``Binomial``.

    Under a transform, ``fun`` is recorded as under ``jit``. If that fails outside ``jit``, it runs without
    checkpointing and gives one ``FallbackWarning``.

    Args:
        fun: The function to recompute, such as one block of a deep network.

    Returns:
        A function with the arguments and results of ``fun``.

    Examples:
        >>> block = fg.checkpoint(lambda x: np.sin(np.sin(x)))
        >>> fg.grad(lambda x: block(block(x)))(0.0)
        np.float64(1.0)
    """
    fallback = Fallback(fun, "keeps all its values for the backward pass", strict=False)

    @functools.wraps(fun)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> T:
        if not state.traces:
            return fun(*args, **kwargs)
        return checkpointed_call(
            functools.partial(as_written(fun, keeps_subclasses=True), *args, **kwargs), [fun, args, kwargs], fallback
        )

    return wrapper
