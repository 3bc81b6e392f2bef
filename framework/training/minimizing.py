"""SciPy's minimisers on a tree of parameters."""

import math
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from flatgrad import ad
from flatgrad.ad.core import tree
from flatgrad.ad.core.device import to_cpu
from flatgrad.ad.core.types import Array, Tree
from flatgrad.ad.numpy.boundary import is_differentiable, is_numeric
from flatgrad.ad.python import as_written
from flatgrad.ad.python.memory.streams import deterministic
from flatgrad.ad.transforms.derivatives import weak
from flatgrad.optim.walks import keeping_real
from flatgrad.parameters.flattening import destructure
from flatgrad.parameters.packing import list_shape, named_tree, slots_for, with_own_arrays
from flatgrad.solving.trials import is_numerical
from flatgrad.training.fitting import require_trainable
from flatgrad.training.running import asks_to_stop
from flatgrad.training.stepping import one_number

if TYPE_CHECKING:
    from scipy.optimize import OptimizeResult

_WITHOUT_GRADIENT = {"nelder-mead", "powell", "cobyla", "cobyqa"}
_WITH_PRODUCTS = {"newton-cg", "trust-ncg", "trust-krylov", "trust-constr"}
_WITH_HESSIAN = {"dogleg", "trust-exact"}
_WITH_BOUNDS = _WITHOUT_GRADIENT | {"l-bfgs-b", "tnc", "slsqp", "trust-constr"}
_METHODS = _WITH_BOUNDS | _WITH_PRODUCTS | _WITH_HESSIAN | {"bfgs", "cg"}
_Point = tuple[float, np.ndarray, np.ndarray]  # the value, the place and the gradient
_FLAT = 1e-5  # SciPy's default gtol


class _Stopped(Exception):
    """The callback has asked to stop. Only some of SciPy's methods heed StopIteration."""


def _completed(bound: Tree, params: Tree) -> Tree:
    """``bound`` with None for each name that it leaves out."""
    if not isinstance(bound, dict) or not isinstance(params, dict):
        return bound
    return dict.fromkeys(params) | {key: _completed(part, params.get(key)) for key, part in bound.items()}


class _Coordinates:
    """A tree as a real float64 vector: the real parts, then the imaginary parts of the complex leaves."""

    def __init__(self, params: Tree) -> None:
        self.params = params
        flat, self._restructure = destructure(
            tree.map(lambda x: np.array(x)[()] if type(x) in (float, complex) else x, params)
        )
        self._like, flat = flat, to_cpu(flat)
        probe = np.full(flat.size, 1j) if flat.dtype.kind == "c" else flat
        self.complex = np.flatnonzero(to_cpu(destructure(keeping_real(self._restructure(probe)))[0]).imag)
        self.start = np.concatenate([flat.real, flat.imag[self.complex]], dtype=np.float64)

    def on_device(self, x: np.ndarray) -> Array:
        return np.array(x, like=self._like)

    def tree(self, x: Array) -> Tree:
        flat = x[: self._like.size]
        if self.complex.size:
            flat = flat.astype(np.complex128)
            flat[self.complex] += 1j * x[self._like.size :]
        numbers = self._restructure(flat)
        return tree.map(lambda old, new: weak(new) if type(old) in (float, complex) else new, self.params, numbers)

    def limit(self, bound: Tree, default: float, name: str) -> np.ndarray:
        """A bound for each coordinate, from a tree in which a number or None may stand for a whole subtree."""
        if self.complex.size:
            raise TypeError("complex parameters cannot have bounds")
        params = named_tree(self.params)
        leaves, structure = tree.flatten(params)
        bound = _completed(named_tree(bound), params)
        given = structure.match(bound, name, lambda node: node is None or (is_numeric(node) and not np.ndim(node)))
        limits, slots = np.full(self.start.size, default), slots_for(leaves, list(map(is_differentiable, leaves)))
        for slot, value, path in zip(slots, given, structure.paths(name), strict=True):
            if slot and value is not None:
                if np.shape(value) not in (slot.shape, ()):
                    raise ValueError(f"{path}: expected a number or shape {slot.shape}, found {np.shape(value)}")
                if np.isnan(value).any():
                    raise ValueError(f"{path} is NaN; None or an infinity stands for no bound")
                own = limits[slot.start : slot.stop]  # a tied array must keep the bounds of all its places
                own[:] = (np.maximum if default < 0 else np.minimum)(own, np.ravel(value))
        return limits


class _Objective:
    """The loss as SciPy sees it. SciPy's line searches take NaN or infinity for convergence, so at such a point,
    or where a solve fails, they get a finite value above that of the last iterate, from which they back off."""

    def __init__(self, evaluate: Callable[[np.ndarray], tuple[float, np.ndarray]], smooth: bool) -> None:
        self.evaluate, self.smooth = evaluate, smooth
        self.best: _Point | None = None
        self.origin: _Point | None = None  # where the present line search began
        self.iteration, self.failed_in = 0, -math.inf
        self.failed_at: float | np.ndarray = math.inf
        self.error: Exception | None = None  # of the last solve that failed

    def __call__(self, x: np.ndarray) -> Any:
        try:
            with np.errstate(all="ignore"):
                value, gradient = self.evaluate(x)
        except Exception as error:
            if self.best is None or not is_numerical(error):
                raise
            value, gradient, self.error = math.nan, x, error
        value = float(value)
        if math.isfinite(value) and np.isfinite(gradient).all():
            if self.best is None or value < self.best[0]:
                self.best = value, x.copy(), gradient
                self.origin = self.origin or self.best
            return (value, gradient) if self.smooth else value
        if self.origin is None:
            raise ValueError(f"the loss ({value}) or its gradient is not finite at the starting point")
        self.failed_in, self.failed_at = self.iteration, x.copy()
        if not self.smooth:
            return math.inf
        lowest, origin, slope = self.origin
        rise, step = max(abs(lowest), 1e-3), x - origin
        # The end of a parabola that leaves that iterate with its true slope.
        return lowest + rise, step * (2 * rise - slope @ step) / (step @ step)

    def so_far(self) -> dict[str, object]:
        assert self.best is not None
        return {"fun": self.best[0], "x": self.best[1], "nit": self.iteration}

    def audit(self, result: "OptimizeResult") -> None:
        """Withdraw a success that a non-finite point may have caused, and never end on such a point."""
        assert self.best is not None
        recent, self.failed_in = self.failed_in >= self.iteration - 1, -math.inf
        # A simplex may go on shrinking beside such a point for many iterations.
        if recent or (not self.smooth and np.allclose(result.x, self.failed_at, 1e-3, 1e-3)):
            outcome = self(result.x)
            if self.failed_in != self.iteration and self.smooth and np.max(np.abs(outcome[1])) <= _FLAT:
                return
            result.fun, result.x = self.best[:2]
            if self.smooth:
                result.jac = self.best[2]
            result.success = False
            result.message = f"stopped beside a point where the loss or its gradient is not finite ({result.message})"
            if self.error:
                result.message += f"; the last failure was {self.error!r}"


def _curvature(function: Callable[..., np.ndarray], identity: Callable[..., np.ndarray]) -> Callable[..., np.ndarray]:
    """A Hessian or its product, with a stand-in where there is none: SciPy may ask before it rejects the point."""

    def evaluate(*vectors: np.ndarray) -> np.ndarray:
        try:
            with np.errstate(all="ignore"):
                result = function(*vectors)
        except Exception as error:
            if not is_numerical(error):
                raise
            return identity(*vectors)
        return result if np.isfinite(result).all() else identity(*vectors)

    return evaluate


def minimize(
    loss: Callable[..., object],
    params: Tree,
    method: str = "L-BFGS-B",
    *,
    lower: Tree = None,
    upper: Tree = None,
    tol: float | None = None,
    options: Mapping[str, object] | None = None,
    callback: Callable[..., bool | None] | None = None,
    jit: bool = True,
    strict: bool = False,
) -> "OptimizeResult":
    """Minimise ``loss(params)`` with ``scipy.optimize.minimize``, which gets the derivatives that ``method`` uses.

    The result is SciPy's, with ``params`` added: the tree at the minimum. The bounds ``lower`` and ``upper`` are each
    a number, None, or a tree of those and arrays. ``callback(params)`` follows each iteration, and returns True to
    stop. ``jit=False`` runs the loss uncompiled, and ``strict`` is that of ``jit``. The search backs off from a failed
    solve or a non-finite loss, and has ``success`` False if it ends because of one. An exception, Ctrl-C too, has the
    best point so far as its attribute ``result``.

    >>> result = minimize(lambda p: (p["x"] - 3) ** 2, {"x": 0.0})
    >>> round(result.params["x"], 6), result.success
    (3.0, True)
    """
    import scipy.optimize

    if list_shape(params):  # SciPy's usual x0
        params = 1.0 * np.array(params)
    params = with_own_arrays(params)
    require_trainable(params)
    if not isinstance(method, str) or method.lower() not in _METHODS:
        raise ValueError(f"method must be one of {sorted(_METHODS)}, not {method!r}")
    space, name = _Coordinates(params), method.lower()
    smooth = name not in _WITHOUT_GRADIENT

    def of_vector(x: Array) -> Array:
        return one_number(as_written(loss)(space.tree(x)))

    def prepared(function: Callable[..., object]) -> Callable[..., Any]:
        function = deterministic("minimize")(ad.jit(function, strict=strict) if jit else function)
        return lambda *vectors: to_cpu(function(*map(space.on_device, vectors)))

    objective = _Objective(prepared(ad.value_and_grad(of_vector) if smooth else lambda x: (of_vector(x), 0.0)), smooth)
    extras: dict[str, object] = {"jac": True} if smooth else {}
    if name in _WITH_PRODUCTS:
        extras["hessp"] = _curvature(prepared(lambda x, v: ad.jvp(ad.grad(of_vector), (x,), (v,))[1]), lambda x, v: v)
    if name in _WITH_HESSIAN:
        extras["hess"] = _curvature(prepared(ad.hessian(of_vector)), lambda x: np.eye(len(x)))
    if lower is not None or upper is not None:
        if name not in _WITH_BOUNDS:
            raise ValueError(f"{method} takes no bounds; make the method one of {sorted(_WITH_BOUNDS)}")
        limits = space.limit(lower, -np.inf, "lower"), space.limit(upper, np.inf, "upper")
        extras["bounds"] = scipy.optimize.Bounds(*limits)

    def after_iteration(x: np.ndarray, *_: object) -> None:
        objective.iteration, objective.origin = objective.iteration + 1, objective.best
        if callback is not None and asks_to_stop(callback(space.tree(space.on_device(x)))):
            raise _Stopped

    extras |= {"tol": tol, "options": options and dict(options), "callback": after_iteration}
    try:
        result = scipy.optimize.minimize(objective, space.start, method=method, **extras)
        objective.audit(result)
    except _Stopped:
        result = scipy.optimize.OptimizeResult(objective.so_far(), success=False, message="stopped by the callback")
    except BaseException as error:
        if objective.best is not None:
            result = scipy.optimize.OptimizeResult(objective.so_far(), success=False, message=f"stopped by {error!r}")
            result.params, vars(error)["result"] = space.tree(space.on_device(result.x)), result
            error.add_note("this exception's attribute result has the best point that minimize had found")
        raise
    result.params = space.tree(space.on_device(result.x))
    return result
