"""Puts the user's problem in the solvers' canonical form: a real state vector, and float64 time that increases."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeGuard, cast

import numpy as np

from flatgrad.ad import asarray, stop_gradient
from flatgrad.ad.extension import Array, ArrayLike, Tree, as_written, check, is_array, tree, weak
from flatgrad.ode.layout import StateLayout, unmasked

UserFunction: TypeAlias = Callable[..., Any]  # takes a time, a state in the user's form, and the parameters
Span: TypeAlias = Sequence[ArrayLike] | Array


def as_real(x: Tree, name: str) -> Array:
    array = unmasked(x, name)
    if array.dtype.kind not in "fiu":
        raise TypeError(f"{name}: expected real numbers, found {array.dtype}")
    return array if array.dtype.kind == "f" else array.astype(np.float64)


def as_scalar(x: Tree, name: str) -> Array:
    array = as_real(x, name)
    if array.shape:
        raise ValueError(f"{name}: expected a scalar, found shape {array.shape}; solve a batch with vmap")
    return array.astype(np.float64)[()]


def as_positive(given: Tree, name: str) -> Array:
    value = as_scalar(given, name)
    check(value > 0, f"{name} must be positive, whichever way time runs, not {{}}", value)
    return value


def as_times(x: Tree, name: str) -> Array:
    array = as_real(x, name)
    if array.ndim > 1:
        raise ValueError(f"{name}: expected a vector of times, found shape {array.shape}; solve a batch with vmap")
    return array.reshape(-1)


def rounding(times: Array) -> float:
    return float(np.finfo(times.dtype).eps)


def _read_only(leaf: Array) -> Array:
    return np.broadcast_to(leaf, leaf.shape) if is_array(leaf) and leaf.shape else leaf


def _is_stack(u0: Tree) -> TypeGuard[tuple[Array, ...]]:
    """Whether ``u0`` is a tuple of arrays of one shape, which could be a tree or the rows of one array."""
    shapes = {getattr(item, "shape", None) for item in u0} if type(u0) is tuple else set()
    return len(shapes) == 1 and all(shapes) and all(map(is_array, cast(tuple[Tree], u0)))


class Problem:
    """Translates between the user's times and states and the solver's. In a backward solve, the solver's time is -t."""

    def __init__(self, f: UserFunction, u0: Tree, tspan: Span, p: Tree, caller: str = "ode.solve") -> None:
        self.f, self.p, self.caller = f, p, caller
        if _is_stack(u0) and not self._gives_a_tuple(list(u0), tspan):
            u0 = list(u0)
        self.layout = StateLayout(u0)
        self.u0 = self.layout.flatten(u0, "u0")
        if not hasattr(tspan, "__len__") or len(tspan) != 2:
            raise ValueError(
                f"tspan: expected the pair (t0, t1), found {tspan!r}; output times go in saveat, and the order is "
                "solve(f, u0, tspan, p)"
            )
        t0, t1 = as_scalar(tspan[0], "t0"), as_scalar(tspan[1], "t1")
        check(np.isfinite(t0) & (t1 == t1), "tspan is ({}, {}), but t0 must be finite and t1 not NaN", t0, t1)
        self.rounding = max(rounding(as_real(t, "tspan")) for t in tspan)
        self.direction: Array = np.where(t1 < t0, -1.0, 1.0)[()]
        self.t0, self.t1 = self.direction * t0, self.direction * t1

    def _gives_a_tuple(self, rows: list[Array], tspan: Span) -> bool:
        """Whether f returns a tuple for this state, and so treats it as a tree."""
        try:
            return type(as_written(self.f)(weak(as_scalar(tspan[0], "t0")), np.stack(rows), self.p)) is tuple
        except (TypeError, ValueError, IndexError):
            return True

    def tolerance(self, given: Tree, name: str) -> Array:
        """A scalar, or one entry per component of the solver's state."""
        is_scalar = tree.kind_of(type(given)) is None and not getattr(given, "shape", ())
        array = as_real(given, name) if is_scalar else self.layout.weights(given, name)
        check(array >= 0, f"{name} must be zero or positive, not {{}}", array)
        return stop_gradient(array.astype(self.u0.dtype))

    def snapped(self, times: Array) -> Array:
        """Convert the user's times to the solver's. A time that is outside the span only by rounding moves to its
        nearer end."""
        own = self.direction * times.astype(np.float64)
        gap = stop_gradient(np.clip(own, self.t0, self.t1) - own)
        near = np.abs(gap) < 4 * max(self.rounding, rounding(times)) * np.abs(own)
        return own + np.where(near, gap, 0.0)

    def asked_times(self, saveat: ArrayLike | None) -> Array:
        if saveat is None:
            return (self.direction * self.t1)[None]
        if not asarray(saveat).shape:
            raise ValueError("saveat: expected a vector of times, found one number; write [t], or np.arange for a grid")
        return as_times(saveat, "saveat")

    def save_times(self, asked: Array) -> Array:
        """The save times in the solver's time, checked. There is always at least one."""
        times = self.snapped(asked)
        span = (self.direction * self.t0, self.direction * self.t1)
        inside = (times >= self.t0) & (times <= self.t1)
        padding = "; to pad a batch, repeat the span's end and mask those rows"
        check(inside, "saveat holds {}, which is outside the span ({}, {})" + padding, asked, *span)
        message = "saveat must be sorted in the direction of the solve, but {} comes after {}" + padding
        check(times[1:] >= times[:-1], message, asked[1:], asked[:-1])
        return asarray(times if times.size else self.t1[None])

    def call(self, function: UserFunction, form: str, t: Array, *rest: Tree) -> Tree:
        """Call a function of the user's. Other libraries order its arguments differently, which causes obscure errors,
        so those get a note with the expected signature ``form``."""
        time = weak(self.direction * t)
        try:
            return as_written(function)(time, *rest)
        except (TypeError, IndexError) as error:
            error.add_note(f"{self.caller} calls {form}")
            raise

    def field(self, t: Array, u: Array) -> Array:
        slope = self.call(self.f, "f(t, u, p)", t, self.layout.restore(u), self.p)
        return self.direction.astype(u.dtype) * self.layout.flatten(slope, "the result of f")

    def condition(self, condition: UserFunction, t: Array, u: Array) -> Array:
        value = asarray(self.call(condition, "condition(t, u, p)", t, self.layout.restore(u), self.p))
        if value.size != 1 or value.dtype.kind != "f":
            raise TypeError(
                f"a condition must return one real number that passes through zero, such as u[0] - level; "
                f"found {value.dtype} of shape {value.shape}"
            )
        return value.reshape(()).astype(np.float64)[()]

    def effect(self, affect: UserFunction, t: Array, u: Array, *values: Tree) -> Array:
        """The state after ``affect``. ``p`` is read-only, as it is in compiled code: what changes belongs in the
        state."""
        state = tree.map(asarray, self.layout.restore(u))
        form = "affect(t, u, p), with a fourth argument if the callback has values"
        result = self.call(affect, form, t, state, tree.map(_read_only, self.p), *values)
        return self.layout.flatten(state if result is None else result, "the result of affect")
