"""SciPy's minimisers on a tree of parameters."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from flatgrad import ad
from flatgrad.ad.core.device import to_cpu
from flatgrad.ad.core.types import Array, Scalar, Tree
from flatgrad.ad.numpy.boundary import by_value
from flatgrad.ad.python import as_written
from flatgrad.ad.python.memory.streams import deterministic
from flatgrad.solving.failures import is_numerical, note_nan_origin
from flatgrad.training import scipy_constraints
from flatgrad.training.coordinates import Coordinates, as_parameters, cached_per_function
from flatgrad.training.fitting import require_trainable
from flatgrad.training.running import asks_to_stop
from flatgrad.training.stepping import one_number

if TYPE_CHECKING:
    from scipy.optimize import OptimizeResult

_WITHOUT_GRADIENT = {"nelder-mead", "powell", "cobyla", "cobyqa"}
_WITH_PRODUCTS = {"newton-cg", "trust-ncg", "trust-krylov", "trust-constr"}
_WITH_HESSIAN = {"dogleg", "trust-exact"}
_WITH_BOUNDS = _WITHOUT_GRADIENT | {"l-bfgs-b", "tnc", "slsqp", "trust-constr"}
_WITH_CONSTRAINTS = {"cobyla", "cobyqa", "slsqp", "trust-constr"}
_METHODS = _WITH_BOUNDS | _WITH_PRODUCTS | _WITH_HESSIAN | {"bfgs", "cg"}
_Point = tuple[float, np.ndarray, np.ndarray]  # the value, the position and the gradient
_FLAT = 1e-5  # SciPy's default gtol


class _Stopped(Exception):
    """The callback has asked to stop. Only some of SciPy's methods heed StopIteration."""


class _Objective:
    """The loss as SciPy sees it.

    SciPy's line searches mistake NaN or infinity for convergence. So at such a point, or where a solve fails, they get
    a finite value above that of the last iterate, and back off. ``best`` is the lowest point so far among those with
    the least ``violation`` of the constraints.
    """

    def __init__(
        self,
        evaluate: Callable[[np.ndarray], tuple[float, np.ndarray]],
        smooth: bool,
        violation: Callable[[np.ndarray], float] | None,
        explain: Callable[[np.ndarray, bool], str],
    ) -> None:
        self.evaluate, self.smooth, self.violation, self.explain = evaluate, smooth, violation, explain
        self.least_violation = math.inf
        self.latest: _Point | None = None
        self.best: _Point | None = None
        self.origin: _Point | None = None  # where the present line search began
        self.iteration, self.failed_in = 0, -math.inf
        self.failed_at = np.array(math.inf)
        self.error: Exception | None = None  # of the last solve that failed

    def __call__(self, x: np.ndarray) -> Any:
        try:
            with np.errstate(all="ignore"):
                value, gradient = self.evaluate(x)
        except Exception as error:
            if self.best is None or not is_numerical(error):
                note_nan_origin(error, lambda: self.explain(x, self.smooth))
                raise
            value, gradient, self.error = math.nan, x, error
        value = float(value)
        if math.isfinite(value) and np.isfinite(gradient).all():
            self.latest, violation = (value, x.copy(), gradient), self.violation(x) if self.violation else 0.0
            if self.best is None or (violation, value) < (self.least_violation, self.best[0]):
                self.best, self.least_violation = self.latest, violation
                self.origin = self.origin or self.best
            return (value, gradient) if self.smooth else value
        if self.origin is None:
            where = self.explain(x, self.smooth)
            raise ValueError(f"the loss ({value}) or its gradient is not finite at the starting point{where}")
        self.failed_in, self.failed_at = self.iteration, x.copy()
        if not self.smooth:
            return math.inf
        lowest, origin, slope = self.origin
        rise, step = max(abs(lowest), 1e-3), x - origin
        # Return the value and slope of a parabola that starts at the last iterate with its true slope.
        return lowest + rise, step * (2 * rise - slope @ step) / (step @ step)

    def begin_iteration(self) -> None:
        self.iteration, self.origin = self.iteration + 1, self.latest if self.violation else self.best

    def so_far(self) -> dict[str, object]:
        assert self.best is not None
        return {"fun": self.best[0], "x": self.best[1], "nit": self.iteration}

    def verify_success(
        self, result: "OptimizeResult", kkt_residual: Callable[[np.ndarray, np.ndarray], np.ndarray]
    ) -> None:
        """Withdraw a success that a non-finite point may have caused, and never end on such a point. ``kkt_residual(x,
        gradient)`` is the part of the gradient that no active constraint cancels."""
        assert self.best is not None
        recent, self.failed_in = self.failed_in >= self.iteration - 1, -math.inf
        # Nelder-Mead's simplex may go on shrinking beside such a point for many iterations.
        if recent or (not self.smooth and np.allclose(result.x, self.failed_at, 1e-3, 1e-3)):
            outcome = self(result.x)
            has_slope = self.failed_in != self.iteration and self.smooth
            if has_slope and np.max(np.abs(kkt_residual(result.x, outcome[1]))) <= _FLAT:
                return
            result.fun, result.x = self.best[:2]
            if self.smooth:
                result.jac = self.best[2]
            result.success = False
            result.message = f"stopped beside a point where the loss or its gradient is not finite ({result.message})"
            if self.error:
                result.message += f"; the last failure was {self.error!r}"
            else:
                result.message += self.explain(self.failed_at, self.smooth)


def _curvature(function: Callable[..., np.ndarray], identity: Callable[..., np.ndarray]) -> Callable[..., np.ndarray]:
    """Wrap a Hessian or a Hessian-vector product to return ``identity`` where it fails or is not finite. SciPy may ask
    for it at a point that it then rejects."""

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


class _Derivatives(NamedTuple):
    """A function's value and derivatives, each called as ``(function, args, x, ...)``. For a function with several
    values, the Hessian is that of their sum weighted by ``weights``."""

    value: Callable[..., Any]
    value_and_gradient: Callable[..., Any]
    jacobian: Callable[..., Any]
    product: Callable[..., Any]
    hessian: Callable[..., Any]
    origin: Callable[..., str]  # text for a message: where the value or the gradient stops being finite


@cached_per_function
def _derivatives(space: Coordinates, checked: Callable[[Any], Array], jit: bool, strict: bool) -> _Derivatives:
    def value(function: Callable[..., object], args: Sequence[Tree], x: Array, weights: Array | None = None) -> Array:
        values = checked(as_written(function)(space.tree(x), *by_value(args)))
        return values if weights is None else weights @ values

    def product(function: Callable[..., object], args: Sequence[Tree], x: Array, v: Array) -> Array:
        return ad.jvp(lambda x: ad.grad(value, 2)(function, args, x), (x,), (v,))[1]

    def prepared(derivative: Callable[..., object]) -> Callable[..., Any]:
        run = deterministic("minimize")(derivative)
        return lambda function, args, *vectors: to_cpu(run(function, args, *map(space.on_device, vectors)))

    def origin(function: Callable[..., object], args: Sequence[Tree], x: Array, smooth: bool) -> str:
        return ad.jit(forms[smooth], 0)._origin_of_non_finite(function, args, space.on_device(x))

    value.__name__ = product.__name__ = "minimize's function"  # as a FallbackWarning names them
    forms: list[Callable[..., object]] = [
        value,
        ad.value_and_grad(value, 2),
        ad.jacobian(value, 2),
        product,
        ad.hessian(value, 2),
    ]
    compiled = [ad.jit(form, 0, strict=strict) for form in forms]
    return _Derivatives._make([*map(prepared, compiled if jit else forms), origin])


def _bound_to(function: Callable[..., object], args: Sequence[Tree], *options: object) -> _Derivatives:
    """The derivatives as functions of vectors alone."""
    return _Derivatives(*(functools.partial(own, function, args) for own in _derivatives(function, *options)))


def _method(method: str, has_bounds: bool, has_constraints: bool) -> str:
    if method == "L-BFGS-B" and has_constraints:  # SciPy's default changes in the same way
        return "slsqp"
    if not isinstance(method, str) or method.lower() not in _METHODS:
        raise ValueError(f"method must be one of {sorted(_METHODS)}, not {method!r}")
    needs = (has_bounds, "bounds", _WITH_BOUNDS), (has_constraints, "constraints", _WITH_CONSTRAINTS)
    for is_given, what, able in needs:
        if is_given and method.lower() not in able:
            raise ValueError(f"{method} takes no {what}; make the method one of {sorted(able)}")
    return method.lower()


def minimize(
    loss: Callable[..., Scalar],
    params: Tree,
    method: str = "L-BFGS-B",
    *,
    args: Tree = (),
    lower: Tree = None,
    upper: Tree = None,
    support: Tree = None,
    constraints: Any = (),
    tol: float | None = None,
    options: Mapping[str, object] | None = None,
    callback: Callable[..., bool | None] | None = None,
    jit: bool = True,
    strict: bool = False,
) -> "OptimizeResult":
    """Minimise ``loss(params, *args)`` over a tree with ``scipy.optimize.minimize``, using exact derivatives.

    The search backs off from a failed solve or a non-finite loss, and ``success`` is false if it ends because of one.
    Any exception, including Ctrl-C, has the best point so far as its attribute ``result``. A further call with the same
    loss, and with ``params`` and ``args`` of the same shapes, compiles nothing.

    Args:
        loss: ``loss(params, *args)``, which returns a real scalar. It must be deterministic.
        params: The initial guess: any tree or a ComponentArray. Integer leaves stay fixed.
        method: The name of one of SciPy's methods. It gets the gradient, Hessian or Hessian-vector product that it
            uses. With ``constraints``, SLSQP replaces the default.
        args: A tuple of further arguments of ``loss``.
        lower: Lower bounds: a number, None, or a tree of those and arrays. A number may stand for a whole subtree.
        upper: Upper bounds, in the same forms.
        support: Constraints from ``flatgrad.constraints``, by the name of the leaf. The loss and the result's
            ``params`` see the constrained values.
        constraints: SciPy's dicts, ``NonlinearConstraint`` or ``LinearConstraint``, alone or in a list. Their functions
            take the tree.
        tol: The tolerance, as in SciPy.
        options: The method's options, as in SciPy.
        callback: ``callback(params)``, which is called after each iteration, and returns True to stop.
        jit: Whether to compile the loss and its derivatives.
        strict: Whether a loss that cannot be compiled is an error, as for ``jit``.

    Returns:
        SciPy's ``OptimizeResult``, with the tree at the minimum added as ``params``.

    Raises:
        ValueError: If the loss or its gradient is not finite at the starting point.

    Examples:
        >>> result = fg.minimize(lambda p, goal: (p["x"] - goal) ** 2, {"x": 0.0}, args=(3.0,), jit=False)
        >>> round(result.params["x"], 6), result.success
        (3.0, True)
    """
    import scipy.optimize

    params, given = as_parameters(params), scipy_constraints.listed(constraints)
    require_trainable(params)
    name = _method(method, has_bounds := lower is not None or upper is not None, bool(given))
    space, smooth = Coordinates(params, support), name not in _WITHOUT_GRADIENT
    of_loss = _bound_to(loss, args if isinstance(args, tuple) else (args,), space, one_number, jit, strict)
    extras: dict[str, object] = {"jac": True} if smooth else {}
    if name in _WITH_PRODUCTS:
        extras["hessp"] = _curvature(of_loss.product, lambda x, v: v)
    if name in _WITH_HESSIAN:
        extras["hess"] = _curvature(of_loss.hessian, lambda x: np.eye(len(x)))
    limits = np.full(space.start.size, -np.inf), np.full(space.start.size, np.inf)
    if has_bounds:
        limits = space.limit(lower, -np.inf, "lower"), space.limit(upper, np.inf, "upper")
        extras["bounds"] = scipy.optimize.Bounds(*limits)

    def derivatives(function: Callable[..., object], own: Sequence[Tree]) -> scipy_constraints.Functions:
        found = _bound_to(function, own, space, scipy_constraints.one_vector, jit, strict)
        return found.value, found.jacobian, _curvature(found.hessian, lambda x, _: np.zeros((len(x), len(x))))

    required = scipy_constraints.ScipyConstraints(given, derivatives, np.clip(space.start, *limits), limits)
    evaluate: Callable[..., Any] = of_loss.value_and_gradient if smooth else lambda x: (of_loss.value(x), 0.0)
    objective = _Objective(evaluate, smooth, required.violation if given else None, of_loss.origin)

    def after_iteration(x: np.ndarray, *_: object) -> None:
        objective.begin_iteration()
        if callback is not None and asks_to_stop(callback(space.tree(space.on_device(x)))):
            raise _Stopped

    extras |= {"constraints": required.for_scipy(name)} if given else {}
    extras |= {"tol": tol, "options": options and dict(options), "callback": after_iteration}
    try:
        result = scipy.optimize.minimize(objective, space.start, method=name, **extras)
        objective.verify_success(result, required.kkt_residual)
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
