"""The gradient at repeated eigenvalues or singular values, for a result that does not depend on the choice of basis.

The usual rule gives 0/0 there. Instead, the forward slice of the decomposition (the operations that depend on it) is
rerun with the repeated values slightly separated, and the gradient is extrapolated to zero separation. That is done in
two unrelated bases, whose results must agree. They must also agree for an arbitrary cotangent, since the actual one may
be insensitive to the basis by chance.
"""

from collections.abc import Callable

import numpy as np

from flatgrad.ad.core import concrete, is_concrete, or_zeros, type_of, untraced, zeros
from flatgrad.ad.core.forward_slice import SliceCotangents
from flatgrad.ad.core.graph import Graph, stage
from flatgrad.ad.core.shapes import broadcasted
from flatgrad.ad.core.tape import vjp_flat
from flatgrad.ad.core.types import Cotangents, Flags, NestedBatchResults, Value, Values
from flatgrad.ad.primitives.control.branch import run_cond
from flatgrad.ad.primitives.control.calls import Call
from flatgrad.ad.primitives.control.loop import TRUE, Iteration, counter, run_loop
from flatgrad.ad.primitives.effects import host_call
from flatgrad.ad.primitives.elementwise import converted, scale, stop_gradient
from flatgrad.ad.primitives.products import adjoint
from flatgrad.ad.primitives.solves import lu, lu_solve


class InAnyBatchElement(Call):
    """The identity on a flag, except that vmap reduces it with ``any``. A branch on it is therefore never batched."""

    name = "in_any_batch_element"
    differentiable = False

    def of(self, flag: Value) -> Value:
        if is_concrete(flag):
            return concrete(flag)
        return self(flag, graphs=(stage(lambda same: [same], [type_of(flag)]).graph,))[0]

    def batch(self, args: Values, batched: Flags, graphs: tuple[Graph]) -> NestedBatchResults:
        return [self.of(np.any(args[0], 0))], [False]


in_any_batch_element = InAnyBatchElement()


def cotangents_at(after: SliceCotangents, factors: Values, seeds: Values) -> Cotangents:
    """Rerun the forward slice on these factors, and return the cotangents that they receive."""
    return vjp_flat(
        lambda *own: after.forward_slice.run(own, after.ends, stop_gradient), factors, [True] * len(factors)
    )[1](seeds)


def unread(after: SliceCotangents, factors: Values, position: int) -> Value:
    """The elements of a factor that no cotangent can reach, found by pulling back NaN, which only a zero derivative
    stops."""
    seeds = [broadcasted(g.dtype.type(np.nan), g.shape) for g in after.cotangents]
    return or_zeros(cotangents_at(after, factors, seeds)[position], factors[position]) == 0


def arbitrary(like: Value) -> Value:
    """A fixed pseudo-random cotangent."""
    phases = 1 + 1.7 * np.arange(like.size).reshape(like.shape) ** 1.5
    return np.asarray(np.exp(1j * phases) if like.dtype.kind == "c" else np.sin(phases), like.dtype)[()]


def turn(together: Value, dtype: np.dtype, second: Value) -> Value:
    """One of two arbitrary unitary matrices, which mix only the columns marked ``together`` (by the Cayley
    transform)."""
    k = together.shape[-1]
    i, j = np.indices((k, k))
    angles = np.sin(1 + 2.3 * i + 3.7 * j * (i + 1)) + (1j * np.cos(0.7 * i * j + j) if dtype.kind == "c" else 0)
    upper = np.where(together, np.triu(angles, 1).astype(dtype), 0) * np.where(second, -0.6, 0.35).astype(dtype)
    skew, identity = upper - adjoint(upper), np.eye(k, dtype=dtype)
    return lu_solve(identity - skew, identity + skew, *lu(identity - skew), adjoint=False)


def limit(gradient: Callable[[Value, Value], Value], like: Value, floor: Value) -> tuple[Value, Value]:
    """Extrapolate ``gradient(step, second)`` to a relative step of 0, and report for each matrix whether both bases
    agree.

    The tolerance is relative to the size of the result plus ``floor``.
    """
    real = np.finfo(like.dtype).dtype
    epsilon = float(np.finfo(real).eps)

    def sample(i: Value, sums: Values, _: Values) -> Iteration:
        second, far = i >= 2, i % 2 == 1
        step = converted(np.where(far, 2, 1) * np.where(second, 0.7, 0.5) * epsilon ** (1 / 3), real)
        term = gradient(step, second) * converted(np.where(far, -1, 2), real)
        return TRUE, [sums[0] + np.where(second, 0, term), sums[1] + np.where(second, term, 0)], []

    one, other = run_loop(sample, counter(4), [zeros(type_of(like))] * 2).carry
    size = np.max(np.abs(one), (-2, -1)) + floor
    return one, np.max(np.abs(one - other), (-2, -1)) <= epsilon**0.4 * size


def with_fallback(
    regular: Value, plain: Value, fallback: Callable[[], tuple[Value, Value]], sources: Values
) -> list[Value]:
    """For each matrix, the gradient and whether it exists: ``plain`` where ``regular``, and otherwise from
    ``fallback``.

    ``fallback`` runs only if it is needed. Its result cannot be differentiated again: derivatives in ``sources`` are
    NaN.
    """
    needed = in_any_batch_element.of(np.any(regular.reshape(-1) == 0, 0))
    if is_concrete(needed) and not needed:
        return [plain, regular]

    def on_host() -> list[Value]:
        """Interpret ``fallback`` on the host. It seldom runs, and compiling it would slow every first call."""
        with np.errstate(all="ignore"):
            graph, captured = stage(fallback, [])

        def run(*arrays: Value) -> Values:
            with untraced(), np.errstate(all="ignore"):
                return graph(*arrays)

        return host_call(*map(stop_gradient, captured), function=run, types=(type_of(plain), type_of(regular)))

    found, exists = run_cond(needed, on_host, lambda: [zeros(type_of(plain)), regular])
    nothing = sum(np.sum(np.real(x - stop_gradient(x)), axis=None) for x in sources)
    poison = scale(converted(np.where(nothing == 0, nothing, 0), found.dtype), found.dtype.type(np.nan))
    return [np.where(regular[..., None, None], plain, stop_gradient(found) + poison), regular | exists]
