"""The user's problem in the one form that the solvers know: a real vector that moves forwards in float64 time."""

from collections.abc import Callable
from typing import Any

import numpy as np

from flatgrad.ad import asarray, stop_gradient
from flatgrad.ad.core import tree
from flatgrad.ad.numpy.boundary import is_array
from flatgrad.ad.python import as_written
from flatgrad.ad.transforms import debug
from flatgrad.ad.transforms.derivatives import weak
from flatgrad.ode.dense import Array
from flatgrad.parameters.components import ComponentArray


def as_real(x: Any, name: str) -> Array:
    array = asarray(x)
    if array.dtype.kind not in "fiu":
        raise TypeError(f"{name}: expected real numbers, found {array.dtype}")
    return array if array.dtype.kind == "f" else array.astype(np.float64)


def as_scalar(x: Any, name: str) -> Array:
    array = as_real(x, name)
    if array.shape:
        raise ValueError(f"{name}: expected a scalar, found shape {array.shape}; solve a batch with vmap")
    return array.astype(np.float64)[()]


def as_times(x: Any, name: str) -> Array:
    array = as_real(x, name)
    if array.ndim > 1:
        raise ValueError(f"{name}: expected a vector of times, found shape {array.shape}; solve a batch with vmap")
    return array.reshape(-1)


def rounding(times: Array) -> float:
    return float(np.finfo(times.dtype).eps)


def to_reals(x: Array) -> Array:
    """A real vector: the elements of ``x``, or their real parts followed by their imaginary parts."""
    x = x.reshape(-1)
    return np.concatenate([x.real, x.imag]) if x.dtype.kind == "c" else x


def from_reals(reals: Array, shape: tuple[int, ...], dtype: np.dtype) -> Array:
    """The inverse of ``to_reals`` along the last axis, as a new array."""
    if dtype.kind == "c":
        half = reals.shape[-1] // 2
        reals = reals[..., :half] + 1j * reals[..., half:]
    return reals.astype(dtype).reshape(reals.shape[:-1] + shape)[()]


def _read_only(leaf: Any) -> Any:
    return np.broadcast_to(leaf, leaf.shape) if is_array(leaf) and leaf.shape else leaf


class Problem:
    """Translates between the user's times and states and the solver's. Backwards in time, the solver's is -t."""

    def __init__(self, f: Callable[..., Any], u0: Any, tspan: Any, p: Any) -> None:
        self.f, self.p = f, p
        self.names = u0 if isinstance(u0, ComponentArray) else None
        start = self._array(u0, "u0")
        if not start.size:
            raise ValueError(f"u0: expected at least one component, found shape {start.shape}")
        self.shape, self.dtype = start.shape, start.dtype if start.dtype.kind in "fc" else np.dtype(np.float64)
        if self.dtype == np.float16:
            raise TypeError("u0: float16 is too coarse for error control; use float32 or float64")
        self.u0 = self.flatten(start, "u0")
        if not hasattr(tspan, "__len__") or len(tspan) != 2:
            raise ValueError(
                f"tspan: expected the pair (t0, t1), found {tspan!r}; output times go in saveat, and the order is "
                "solve(f, u0, tspan, p)"
            )
        t0, t1 = as_scalar(tspan[0], "t0"), as_scalar(tspan[1], "t1")
        debug.check(np.isfinite(t0) & (t1 == t1), "tspan is ({}, {}), but t0 must be finite and t1 not NaN", t0, t1)
        self.rounding = max(rounding(as_real(t, "tspan")) for t in tspan)
        self.direction = np.where(t1 < t0, -1.0, 1.0)[()]
        self.t0, self.t1 = self.direction * t0, self.direction * t1

    def _array(self, x: Any, name: str) -> Array:
        if isinstance(x, ComponentArray):
            if self.names is not None and x.axes != self.names.axes:
                raise ValueError(f"{name}: expected the components {self.names.axes}, found {x.axes}")
            return asarray(x.data)
        if isinstance(x, dict) and self.names is not None and x.keys() == self.names.keys():
            return self._array(ComponentArray({key: x[key] for key in self.names.keys()}), name)  # noqa: SIM118
        if isinstance(x, dict) and name == "u0":
            raise TypeError("u0: expected an array or a ComponentArray, found dict; pass flatgrad.ComponentArray(u0)")
        if isinstance(x, tuple) and len(x) == 2 and isinstance(x[1], dict):
            raise TypeError(f"{name} looks like a layer's (y, state); take y, as in model(u, params, state)[0]")
        if x is None or isinstance(x, dict) or (array := asarray(x)).dtype.kind not in "biufc":
            raise TypeError(f"{name}: expected an array or a ComponentArray, found {type(x).__name__}")
        return array

    def flatten(self, state: Any, name: str) -> Array:
        array = self._array(state, name)
        if array.shape != self.shape:
            raise ValueError(f"{name}: expected the state's shape {self.shape}, found {array.shape}")
        if array.dtype.kind == "c" and self.dtype.kind != "c":
            raise TypeError(f"{name} is complex, but the state is {self.dtype}; make u0 complex")
        return to_reals(array.astype(self.dtype))

    def restore(self, u: Array) -> Any:
        """The user's form of a state, or of a stack of them."""
        array = from_reals(u, self.shape, self.dtype)
        return array if self.names is None else self.names.like(array)

    def tolerance(self, given: Any, name: str) -> Array:
        """A scalar, or one entry per component of the solver's state."""
        array = as_real(given.data if isinstance(given, ComponentArray) else given, name)
        debug.check(array >= 0, f"{name} must be zero or positive, not {{}}", array)
        if array.shape not in ((), self.shape):
            raise ValueError(f"{name}: expected a scalar or the state's shape {self.shape}, found {array.shape}")
        if array.shape:
            array = np.concatenate([array.reshape(-1)] * (self.u0.size // array.size))
        return stop_gradient(array.astype(self.u0.dtype))

    def snapped(self, times: Array) -> Array:
        """The user's times as the solver's. One that misses the span only by rounding moves to its nearer end."""
        own = self.direction * times.astype(np.float64)
        gap = stop_gradient(np.clip(own, self.t0, self.t1) - own)
        near = np.abs(gap) < 4 * max(self.rounding, rounding(times)) * np.abs(own)
        return own + np.where(near, gap, 0.0)

    def _call(self, function: Callable[..., Any], form: str, t: Array, *rest: Any) -> Any:
        """Other libraries order these arguments otherwise, which shows as an obscure error in the user's code."""
        time = weak(self.direction * t)
        try:
            return as_written(function)(time, *rest)
        except (TypeError, IndexError) as error:
            error.add_note(f"ode.solve calls {form}")
            raise

    def field(self, t: Array, u: Array) -> Array:
        slope = self._call(self.f, "f(t, u, p)", t, self.restore(u), self.p)
        return self.direction.astype(u.dtype) * self.flatten(slope, "the result of f")

    def condition(self, condition: Callable[..., Any], t: Array, u: Array) -> Array:
        value = asarray(self._call(condition, "condition(t, u, p)", t, self.restore(u), self.p))
        if value.size != 1 or value.dtype.kind != "f":
            raise TypeError(
                f"a condition must return one real number that passes through zero, such as u[0] - level; "
                f"found {value.dtype} of shape {value.shape}"
            )
        return value.reshape(()).astype(np.float64)[()]

    def effect(self, affect: Callable[..., Any], t: Array, u: Array, *values: Any) -> Array:
        """The state after ``affect``. It cannot change ``p``, here or compiled: what changes belongs in the state."""
        state = self.restore(u) if self.shape else asarray(self.restore(u))
        form = "affect(t, u, p), with a fourth argument if the callback has values"
        result = self._call(affect, form, t, state, tree.map(_read_only, self.p), *values)
        return self.flatten(state if result is None else result, "the result of affect")
