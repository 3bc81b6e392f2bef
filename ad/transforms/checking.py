"""Comparing derivatives with finite differences."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from flatgrad.ad import tree
from flatgrad.ad.boundary import Flat, by_value, is_differentiable
from flatgrad.ad.transforms.custom import ForwardModeError
from flatgrad.ad.transforms.derivatives import jvp, vjp


def check_grads(f: Callable[..., Any], args: Sequence[Any], order: int = 1, *, rtol: float | None = None) -> None:
    """Raise AssertionError unless the derivatives of ``f(*args)``, up to this order, match finite differences.

    Each floating-point leaf is moved in a fixed random direction, and the error names the leaf that fails. Forward
    mode is checked too where it exists. ``rtol`` is 1e-5 in float64 and 1e-2 in float32 unless given.

    >>> check_grads(lambda x: np.sin(x) * x[0], (np.array([1.0, 2.0]),), order=2)
    """
    if not isinstance(args, tuple | list) or order < 1:
        raise TypeError("check_grads takes the arguments as a tuple, and an order of at least 1")
    _check(f, tuple(args), order, rtol, np.random.default_rng(0), "")


def _noise(like: Any, rng: np.random.Generator) -> Any:
    parts = rng.standard_normal((2, *like.shape))
    return np.asarray(parts[0] + 1j * parts[1] if like.dtype.kind == "c" else parts[0], like.dtype)[()]


def _inner(a: Sequence[Any], b: tree.Tree) -> float:
    return sum(float(np.vdot(x, y).real) for x, y in zip(a, Flat(b, is_differentiable).values, strict=True))


def _check(
    f: Callable[..., Any], args: tuple[Any, ...], order: int, rtol: float | None, rng: np.random.Generator, inner: str
) -> None:
    value, pullback = vjp(f, *args)
    inputs, outputs = Flat(args, is_differentiable), Flat(value, is_differentiable)
    weights = [_noise(y, rng) for y in outputs.values]
    cotangent = outputs.derivative(weights)
    gradient = pullback(cotangent)
    rounding = max(float(np.finfo(v.dtype).eps) for v in inputs.values + outputs.values)
    tolerance = rtol or (1e-5 if rounding < 1e-10 else 1e-2)
    magnitude = sum(float(np.vdot(abs(w), abs(y))) for w, y in zip(weights, outputs.values, strict=True))
    for moved, path in enumerate(inputs.paths("args")):
        size = float(np.max(abs(inputs.values[moved]), initial=0)) or 1.0
        direction = [_noise(x, rng) * (size if i == moved else 0) for i, x in enumerate(inputs.values)]
        step = rounding ** (1 / 3)
        ahead, behind = (
            inputs.rebuild([x + h * d for x, d in zip(inputs.values, direction, strict=True)], share=False)
            for h in (step, -step)
        )
        # SciPy orders the stored values of a plain sparse result in its own way, and drops zeros.
        ahead, behind = (outputs.conform(f(*by_value(x)), "the result", True) for x in (ahead, behind))
        expected = (_inner(weights, ahead) - _inner(weights, behind)) / (2 * step)
        found = {"reverse": _inner(direction, gradient)}
        with contextlib.suppress(ForwardModeError):
            found["forward"] = _inner(weights, jvp(f, args, inputs.derivative(direction))[1])
        for mode, slope in found.items():
            if not abs(slope - expected) <= tolerance * abs(expected) + 10 * rounding * magnitude / step:
                raise AssertionError(
                    f"{path}: {mode} mode{inner} gives the slope {slope:.8g}, and finite differences {expected:.8g}"
                )
    if order > 1:
        _check(lambda *a: vjp(f, *a)[1](cotangent), args, order - 1, rtol, rng, f" over reverse mode{inner}")
