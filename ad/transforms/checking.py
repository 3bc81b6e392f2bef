"""Comparing derivatives with finite differences."""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np

from flatgrad.ad.core import or_zeros
from flatgrad.ad.core.dtypes import finfo
from flatgrad.ad.core.types import Tree, Value, Values
from flatgrad.ad.numpy.boundary import Flat, by_value, is_differentiable
from flatgrad.ad.python.memory import ledger
from flatgrad.ad.transforms.custom import ForwardModeError
from flatgrad.ad.transforms.derivatives import jvp, vjp

Difference = Callable[[float], tuple[float, float]]  # maps a step size to a difference quotient and its rounding error


def check_grads(f: Callable[..., Tree], args: Sequence[Tree], order: int = 1, *, rtol: float | None = None) -> None:
    """Check the derivatives of ``f`` against central finite differences.

    Each floating-point or complex leaf of ``args`` is perturbed along one fixed random direction. Reverse mode is
    always checked, and forward mode wherever it is available. Check in float64 and away from kinks: where rounding
    swamps the differences, any derivative passes.

    Args:
        f: A function that returns an array, a number or a tree of them.
        args: The arguments of ``f``, as a tuple or list.
        order: The highest order of derivative to check.
        rtol: The relative tolerance, by default 1e-5 in float64 and 1e-2 in lower precision. The estimated error of the
            finite differences is added to it.

    Raises:
        AssertionError: If a derivative disagrees. The message names the leaf and the mode, and gives both values.
        TypeError: If ``args`` is not a tuple or list, ``order`` is below 1, or ``f`` has no floating-point or complex
            result.
        ValueError: If ``f`` is not deterministic, as when it draws from a generator outside it.

    Examples:
        >>> fg.check_grads(lambda x: np.sin(x) * x[0], (np.array([1.0, 2.0]),), order=2)
    """
    if not isinstance(args, tuple | list) or order < 1:
        raise TypeError("check_grads takes the arguments as a tuple, and an order of at least 1")
    args, rng, over = tuple(args), np.random.default_rng(0), ""
    for _ in range(order):
        check = _DirectionalCheck(f, args, rng)
        for position in range(len(check.inputs.values)):
            check.leaf(position, rtol, over)
        f, over = check.gradient_function, f" over reverse mode{over}"


def _random_like(like: Value, rng: np.random.Generator) -> Value:
    parts = rng.standard_normal((2, *like.shape))
    return np.asarray(parts[0] + 1j * parts[1] if like.dtype.kind == "c" else parts[0], like.dtype)[()]


def _inner(a: Values, b: Tree) -> float:
    """The real inner product, summed in double precision."""
    pairs = zip(a, Flat(b, is_differentiable).values, strict=True)
    return sum(float(np.vdot(x.astype(np.promote_types(x.dtype, np.float64)), y).real) for x, y in pairs)


def _best_difference(difference: Difference, largest: float, smallest: float) -> tuple[float, float]:
    """Scan the step sizes, and return the difference quotient with the least estimated error, and that error."""
    steps = np.geomspace(largest, smallest, 1 + math.ceil(math.log(largest / smallest, 4))).tolist()
    pairs = zip(steps[1:], itertools.pairwise(map(difference, steps)), strict=True)
    rows = [(h, fine, abs(coarse - fine), rounding) for h, ((coarse, _), (fine, rounding)) in pairs]
    rows = [row for row in rows if math.isfinite(row[2])]
    noise = max((h * change for h, _, change, _ in rows[-3:]), default=0)  # includes cancellation inside f
    estimates = [(slope, change + max(rounding, noise / h)) for h, slope, change, rounding in rows]
    clear = [(slope, error) for slope, error in estimates if error < abs(slope) / 4]
    if clear:
        return min(clear, key=lambda estimate: estimate[1] / abs(estimate[0]))
    return min(estimates, key=lambda estimate: estimate[1], default=(math.nan, 0.0))


class _DirectionalCheck:
    """Directional derivatives of one random linear combination of the results of ``f``."""

    def __init__(self, f: Callable[..., Tree], args: tuple[Tree, ...], rng: np.random.Generator) -> None:
        value, pullback = vjp(f, *args)
        self.f, self.args, self.rng = f, args, rng
        self.inputs, self.outputs = Flat(args, is_differentiable), Flat(value, is_differentiable)
        if not self.outputs.values:
            raise TypeError("check_grads needs a function with a floating-point or complex result")
        self.weights = [_random_like(y, rng) for y in self.outputs.values]
        self.cotangent = self.outputs.derivative(self.weights)
        self.gradient = Flat(pullback(self.cotangent), is_differentiable).values
        self.eps = max(float(finfo(v.dtype).eps) for v in self.inputs.values + self.outputs.values)

    def gradient_function(self, *args: Tree) -> Tree:
        ledger.begin()  # so that arrays written under the inner derivative keep their outer derivative
        return vjp(self.f, *args)[1](self.cotangent)

    def difference(self, position: int, direction: Value, size: float, step: float) -> tuple[float, float]:
        sides: list[Values] = []
        for h in (step, -step):
            moved = [x + h * direction if i == position else x for i, x in enumerate(self.inputs.values)]
            with np.errstate(all="ignore"):
                result = self.f(*by_value(self.inputs.rebuild(moved, share=False)))
            # SciPy orders the stored values of a plain sparse result in its own way, and drops zeros.
            sides.append(list(map(or_zeros, self.outputs.conform(result, "the result", True), self.outputs.values)))
        # The rounding error has two sources: the results, and the perturbed point at which they are evaluated.
        blur = [np.abs(y) + np.abs(y - y0) * (size / step) for y, y0 in zip(sides[0], self.outputs.values, strict=True)]
        rounding = self.eps * _inner([np.abs(w) for w in self.weights], blur) / step
        return (_inner(self.weights, sides[0]) - _inner(self.weights, sides[1])) / (2 * step), rounding

    def leaf(self, position: int, rtol: float | None, over: str) -> None:
        x = self.inputs.values[position]
        direction = _random_like(x, self.rng)
        slopes = {"reverse": _inner([direction], self.gradient[position])}
        with contextlib.suppress(ForwardModeError):
            tangents = [direction if i == position else None for i in range(len(self.inputs.values))]
            slopes["forward"] = _inner(self.weights, jvp(self.f, self.args, self.inputs.derivative(tangents))[1])
        rtol = (1e-5 if self.eps < 1e-10 else 1e-2) if rtol is None else rtol
        size, step = float(np.max(np.abs(x), initial=0, where=np.isfinite(x))) or 1.0, self.eps ** (1 / 3)
        difference = functools.partial(self.difference, position, direction, size)
        (expected, rounding), error = difference(size * step), 0.0
        if not all(abs(slope - expected) <= rtol * abs(expected) for slope in slopes.values()):
            # Random results would pass as noise in the differences, which excuses any slope.
            if abs(difference(size * step)[0] - expected) > rtol * abs(expected) + 100 * rounding:
                raise ValueError(
                    "check_grads needs a deterministic function, but this one gives other results for the same "
                    "arguments. Create any generator inside it with a fixed seed, and reset any state that it changes"
                )
            expected, error = _best_difference(difference, 4 * max(size, 1) * step, size * step**2)
        for mode, slope in slopes.items():
            if not abs(slope - expected) <= rtol * abs(expected) + 4 * error:
                raise AssertionError(
                    f"{self.inputs.paths('args')[position]}: {mode} mode{over} gives the slope {slope:.8g}, "
                    f"but finite differences give {expected:.8g}"
                )
