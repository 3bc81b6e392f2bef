"""L-BFGS and its line search. Both treat the parameters as one vector."""

import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from flatgrad.ad import cond, scan, value_and_grad, while_loop
from flatgrad.ad.core import tree
from flatgrad.ad.core.signatures import signature_of
from flatgrad.ad.core.types import Array, Scalar, Tree
from flatgrad.ad.numpy.boundary import is_differentiable
from flatgrad.ad.python import as_written
from flatgrad.ad.transforms.derivatives import weak
from flatgrad.optim.base import GradientTransformation, Setting, chain
from flatgrad.optim.stateless import scale_by_learning_rate
from flatgrad.optim.walks import aligned, apply_updates, cast, dtype_of, each, filled, is_none, require_untied


def _dot(a: Array, b: Array) -> Array:
    return np.real(np.conj(a) @ b) if a.dtype.kind == "c" else a @ b


class _Vectors:
    """Converts trees shaped like the parameters to vectors and back. None counts as zero."""

    def __init__(self, params: Tree) -> None:
        self.leaves, self.structure = tree.flatten(params)
        self.dtype = np.result_type(np.float32, *(dtype_of(p) for p in self.leaves if is_differentiable(p)))

    def of(self, whole: Tree) -> Array:
        pairs = zip(self.leaves, self.structure.match(whole, spread=is_none), strict=True)
        parts = [np.ravel(np.zeros_like(p) if x is None else x) for p, x in pairs if is_differentiable(p)]
        return np.concatenate(parts, dtype=self.dtype) if parts else np.zeros(0, self.dtype)

    def tree(self, vector: Array) -> Tree:
        leaves, stop = [], 0
        for p in self.leaves:
            start, stop = stop, stop + np.size(p) * is_differentiable(p)
            part = vector[start:stop] if is_differentiable(p) and dtype_of(p).kind == "c" else vector[start:stop].real
            leaves.append(cast(part.reshape(np.shape(p))[()], p) if is_differentiable(p) else None)
        return self.structure.unflatten(leaves)


def _required(params: Tree, updates: Tree) -> _Vectors:
    if params is None:
        raise ValueError("L-BFGS and line searches need the parameters; call update(grads, opt_state, params, ...)")
    aligned(updates, params)
    return _Vectors(params)


class _Curvature:
    """The L-BFGS memory: the last point and gradient, and rows of steps s and gradient changes y, newest first."""

    def __init__(self, size: int, scales: bool) -> None:
        self.size, self.scales = size, scales

    def init(self, params: Tree) -> dict[str, Array]:
        require_untied(params)
        x = _Vectors(params).of(params)
        rows = {name: np.zeros_like(x, shape=(self.size, len(x))) for name in ("s", "y")}
        return {"params": x, "grads": np.zeros_like(x), **rows, "rho": np.zeros_like(x.real, shape=self.size)}

    def update(self, updates: Tree, state: Mapping[str, Array], params: Tree = None, **_: object) -> tuple[Tree, Tree]:
        vectors = _required(params, updates)
        x, g = vectors.of(params), vectors.of(updates)
        memory = self._remembering(state, x - state["params"], g - state["grads"])
        direction = vectors.tree(self._solve(g, **memory))
        return each(lambda _, new: new, updates, direction), {"params": x, "grads": g, **memory}

    @staticmethod
    def _remembering(state: Mapping[str, Array], s: Array, y: Array) -> dict[str, Array]:
        """Add the pair (s, y) if its curvature is positive. A step of zero clears the memory."""
        curvature, limits = _dot(s, y), np.finfo(s.dtype)
        good = curvature > np.maximum(limits.eps * np.sqrt(_dot(s, s)) * np.sqrt(_dot(y, y)), limits.tiny)
        good &= np.any(state["grads"] != 0)  # the first update has no gradient before it
        old = {"s": state["s"], "y": state["y"], "rho": np.where(np.any(s != 0), state["rho"], 0)}

        def with_pair() -> dict[str, Array]:
            new = {"s": s, "y": y, "rho": 1 / curvature}
            return {name: np.concatenate([new[name][None], rows[:-1]]) for name, rows in old.items()}

        return cond(good, with_pair, lambda: old)

    def _solve(self, g: Array, s: Array, y: Array, rho: Array) -> Array:
        """The two-loop recursion (Nocedal, 1980). A row whose ``rho`` is zero has no effect."""

        def first(q: Array, row: tuple[Array, Array, Array]) -> tuple[Array, Array]:
            alpha = row[2] * _dot(row[0], q)
            return q - alpha * row[1], alpha

        def second(r: Array, row: tuple[Array, Array, Array, Array]) -> tuple[Array, None]:
            return r + (row[3] - row[2] * _dot(row[1], r)) * row[0], None

        q, alphas = scan(first, g, (s, y, rho))
        if self.scales:
            q = q / np.where(rho[0] > 0, rho[0] * _dot(y[0], y[0]), np.maximum(np.sqrt(_dot(g, g)), 1))
        return scan(second, q, (s, y, rho, alphas), reverse=True)[0]


def scale_by_lbfgs(memory_size: int = 10, scale_init_precond: bool = True) -> GradientTransformation:
    """Multiply the gradient by the L-BFGS estimate of the inverse Hessian. ``update`` needs the parameters.

    Args:
        memory_size: The number of past steps from which the inverse Hessian is estimated.
        scale_init_precond: Whether to scale the initial inverse Hessian by the last step's curvature. The first update
            then has a length of at most 1.

    Returns:
        A `GradientTransformation`.

    Examples:
        >>> opt, params = fg.optim.scale_by_lbfgs(), np.zeros(2)
        >>> opt.update(np.array([3.0, 4.0]), opt.init(params), params)[0]
        array([0.6, 0.8])
    """
    if operator.index(memory_size) < 1:
        raise ValueError(f"memory_size must be positive, not {memory_size}")
    own = _Curvature(memory_size, scale_init_precond)
    return GradientTransformation(own.init, own.update)


class _Probe(NamedTuple):
    """The loss and its directional derivative at one step length."""

    step: Array
    value: Array
    slope: Array


class _Zoom(NamedTuple):
    """The state of the line search. ``best`` is the lowest point so far with sufficient decrease.

    Once ``bracketed``, a minimum lies between ``best`` and ``other``. Until then, ``other`` is the previous best point.
    """

    best: _Probe
    grad: Array  # at best
    other: _Probe
    bracketed: Array
    step: Array  # to try next
    trials: Array
    done: Array


def _either(condition: Array, first: _Probe, second: _Probe) -> _Probe:
    return _Probe(*(np.where(condition, a, b)[()] for a, b in zip(first, second, strict=True)))


def _next_step(best: _Probe, other: _Probe, bracketed: Array) -> Array:
    """The minimiser of the cubic that interpolates both points, clipped so that it keeps away from them.

    ``share`` is its position as a fraction of the way from ``best`` to ``other``. A negative one extrapolates.
    """
    width = other.step - best.step
    with np.errstate(all="ignore"):  # a loss that is not finite, or a cubic with no minimum, gives NaN
        d1 = best.slope + other.slope - 3 * (other.value - best.value) / width
        d2 = np.sign(width) * np.sqrt(d1 * d1 - best.slope * other.slope)
        share = 1 - (other.slope + d2 - d1) / (other.slope - best.slope + 2 * d2)
        inside = np.where(np.isfinite(share), np.clip(share, 0.01, 0.9), 0.25)
        beyond = np.where(share < 0, np.clip(share, -4, -1.1), -4)
    return best.step + width * np.where(bracketed, inside, beyond)


class _WolfeSearch:
    def __init__(self, trials: int, longest: float, decrease: float, curvature: float) -> None:
        self.trials, self.longest, self.decrease, self.curvature = trials, longest, decrease, curvature

    def init(self, params: Tree) -> dict[str, Tree]:
        numbers = {"learning_rate": np.float64(1), "value": np.float64(np.inf), "num_linesearch_steps": np.int64(0)}
        return numbers | {"grad": each(cast, filled()(params), params)}

    def update(
        self,
        updates: Tree,
        state: Tree,
        params: Tree = None,
        *,
        value: Scalar | None = None,
        grad: Tree = None,
        value_fn: Callable[..., Scalar] | None = None,
        **options: object,
    ) -> tuple[Tree, Tree]:
        vectors = _required(params, updates)
        if value is None or grad is None or value_fn is None:
            raise TypeError("a line search needs update(grads, opt_state, params, value=, grad=, value_fn=)")
        loss, direction = _with_options(value_fn, options), vectors.of(updates)

        def scaled(step: Array) -> Tree:
            return each(lambda u: weak(step) * u, updates)

        def probe(step: Array, value: Scalar, grad: Tree) -> tuple[_Probe, Array]:
            g = vectors.of(grad)
            return _Probe(step, _double(value), _double(_dot(g, direction))), g

        def evaluate(step: Array) -> tuple[_Probe, Array]:
            return probe(step, *value_and_grad(loss)(apply_updates(params, scaled(step))))

        found = self._search(evaluate, *probe(_double(0), value, grad), noise=10 * np.finfo(vectors.dtype).eps)
        step, lowest, _ = found.best
        numbers = {"learning_rate": step, "value": lowest, "num_linesearch_steps": found.trials}
        new = each(lambda u: np.where(step == 0, 0, u)[()], scaled(step))  # zero, even if the direction is not finite
        return new, numbers | {"grad": each(cast, vectors.tree(found.grad), state_of(state)["grad"])}

    def _search(
        self, evaluate: Callable[[Array], tuple[_Probe, Array]], start: _Probe, grad: Array, noise: float
    ) -> _Zoom:
        """Bracket and zoom (Nocedal and Wright, 2006) in one loop, so that the loss is compiled once."""

        def iteration(old: _Zoom) -> _Zoom:
            new, grad = evaluate(old.step)
            lower = (new.value <= start.value + self.decrease * new.step * start.slope) & (new.value < old.best.value)
            flat = abs(new.slope) <= -self.curvature * start.slope
            level = new.value <= start.value + noise * abs(start.value)  # rounding hides the decrease near a minimum
            kept = (lower | (flat & level)) & np.isfinite(new.value) & np.isfinite(new.slope)
            turned = kept & (new.slope * (new.step - old.best.step) >= 0)
            best = _either(kept, new, old.best)
            other = _either(kept, _either(turned | ~old.bracketed, old.best, old.other), new)
            bracketed = old.bracketed | turned | ~kept
            step = np.minimum(_next_step(best, other, bracketed), self.longest)
            done = (kept & flat) | (step == best.step) | (step == other.step)
            return _Zoom(best, np.where(kept, grad, old.grad), other, bracketed, step, old.trials + 1, done)

        uphill = np.logical_not(start.slope < 0)
        first = _Zoom(start, grad, start, uphill, _double(min(1, self.longest)), np.add(0, 0), uphill)
        return while_loop(lambda own: ~own.done & (own.trials < self.trials), iteration, first)


def _double(x: Scalar) -> Array:
    return np.multiply(x, 1, dtype=np.float64)


def _with_options(function: Callable[..., Scalar], options: Mapping[str, object]) -> Callable[[Tree], Scalar]:
    """Bind those of the keyword ``options`` that the loss accepts."""
    takes = signature_of(function).parameters if options else {}
    everything = any(parameter.kind is parameter.VAR_KEYWORD for parameter in takes.values())
    own = {name: value for name, value in options.items() if everything or name in takes}
    return lambda params: as_written(function)(params, **own)


def scale_by_zoom_linesearch(
    max_linesearch_steps: int,
    max_learning_rate: float | None = None,
    *,
    slope_rtol: float = 1e-4,
    curv_rtol: float = 0.9,
) -> GradientTransformation:
    """Scale a descent direction by a step length that meets the strong Wolfe conditions.

    Call ``update(updates, state, params, value=, grad=, value_fn=)`` with the loss, its gradient at ``params``, and the
    loss function. Other keywords go to ``value_fn``. The search tries a length of 1 first, and then brackets and zooms
    (Nocedal and Wright, 2006).

    Args:
        max_linesearch_steps: The largest number of evaluations. If they run out, the best step so far is taken, which
            may be zero.
        max_learning_rate: An upper bound on the step length, or None.
        slope_rtol: The constant of the sufficient-decrease condition.
        curv_rtol: The constant of the curvature condition, between ``slope_rtol`` and 1.

    Returns:
        A `GradientTransformation`. Its state has ``learning_rate``, ``num_linesearch_steps``, and the ``value`` and
        ``grad`` after the step.

    Examples:
        >>> loss = lambda p: np.sum(p**2)
        >>> opt, params = fg.optim.scale_by_zoom_linesearch(10), np.array([1.0])
        >>> value, grads = fg.value_and_grad(loss)(params)
        >>> opt.update(-grads, opt.init(params), params, value=value, grad=grads, value_fn=loss)[0]
        array([-1.])
    """
    longest = np.inf if max_learning_rate is None else max_learning_rate
    if operator.index(max_linesearch_steps) < 1 or not longest > 0:
        raise ValueError("max_linesearch_steps and max_learning_rate must be positive")
    if not 0 < slope_rtol < curv_rtol < 1:
        raise ValueError(f"expected 0 < slope_rtol < curv_rtol < 1, found {slope_rtol} and {curv_rtol}")
    own = _WolfeSearch(max_linesearch_steps, longest, slope_rtol, curv_rtol)
    return GradientTransformation(own.init, own.update)


_WOLFE = scale_by_zoom_linesearch(20)


def lbfgs(
    learning_rate: Setting | None = None,
    memory_size: int = 10,
    scale_init_precond: bool = True,
    linesearch: GradientTransformation | None = _WOLFE,
) -> GradientTransformation:
    """L-BFGS with a Wolfe line search, for a smooth loss on a fixed batch (Liu and Nocedal, 1989).

    Call ``update(grads, state, params, value=, grad=, value_fn=)``, as `fit` does. Under `jit` the line search is part
    of the compiled step.

    Args:
        learning_rate: A factor for the direction, applied before the line search. None means 1.
        memory_size: The number of past steps from which the inverse Hessian is estimated.
        scale_init_precond: Whether to scale the initial inverse Hessian by the last step's curvature. The first update
            then has a length of at most 1.
        linesearch: The line search, or None to take the whole step. The default is ``scale_by_zoom_linesearch(20)``.

    Returns:
        A `GradientTransformation`.

    Examples:
        >>> loss = lambda p: np.sum((p - 3) ** 2)
        >>> opt, params = fg.optim.lbfgs(), np.zeros(2)
        >>> state = opt.init(params)
        >>> for _ in range(2):
        ...     value, grads = fg.optim.value_and_grad_from_state(loss)(params, state=state)
        ...     updates, state = opt.update(grads, state, params, value=value, grad=grads, value_fn=loss)
        ...     params = fg.optim.apply_updates(params, updates)
        >>> params
        array([3., 3.])
    """
    rate = scale_by_learning_rate(1.0 if learning_rate is None else learning_rate)
    return chain(scale_by_lbfgs(memory_size, scale_init_precond), rate, *([] if linesearch is None else [linesearch]))


def _is_search(node: object) -> bool:
    return isinstance(node, dict) and "num_linesearch_steps" in node


def state_of(opt_state: Tree) -> Mapping[str, Any]:
    """Find the line search's state inside an optimiser's state."""
    found = [node for node in tree.leaves(opt_state, _is_search) if _is_search(node)]
    if len(found) != 1:
        raise ValueError(f"expected the state of an optimiser with one line search, found {len(found)}")
    return found[0]


def value_and_grad_from_state(value_fn: Callable[..., Scalar]) -> Callable[..., tuple[Array, Any]]:
    """Like `value_and_grad`, but reuse the value and the gradient that the last line search computed.

    The loss must be the same from step to step, and only the line search's update may change the parameters.

    Args:
        value_fn: The loss, ``value_fn(params, *args, **kwargs)``.

    Returns:
        A function ``(params, *args, state, **kwargs)`` that returns ``(value, grads)``. ``state`` is the optimiser's
        state. Before the first search, the function evaluates the loss.

    Examples:
        >>> params = np.array([1.0, 2.0])
        >>> both = fg.optim.value_and_grad_from_state(lambda p: np.sum(p**2))
        >>> value, grads = both(params, state=fg.optim.lbfgs().init(params))
        >>> float(value), grads
        (5.0, array([2., 4.]))
    """

    @functools.wraps(value_fn)
    def both(params: Tree, *args: object, state: Tree, **kwargs: object) -> tuple[Array, Any]:
        search = state_of(state)
        known = each(cast, tree.map(lambda _, g: g, params, search["grad"]), params)

        def compute() -> tuple[Array, Tree]:
            value, grads = value_and_grad(value_fn)(params, *args, **kwargs)
            return _double(value), grads

        return cond(np.isfinite(search["value"]), lambda: (search["value"], known), compute)

    return both
