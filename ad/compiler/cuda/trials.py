"""A small program for each way of running that rests on the driver or a library, to try it before its first use.

One whose results are not NumPy's is given up with a warning, and the slower way through the host takes its place.
"""

import warnings
from collections.abc import Callable, Hashable, Iterable

import numpy as np

from flatgrad.ad.core import type_of, untraced
from flatgrad.ad.core.graph import Closure, stage
from flatgrad.ad.core.types import Value, Values
from flatgrad.ad.primitives import fourier, solves
from flatgrad.ad.primitives.control.branch import run_cond
from flatgrad.ad.primitives.control.loop import TRUE, Trip, counter, run_loop
from flatgrad.ad.primitives.convolution import convolution
from flatgrad.ad.primitives.decompositions import cholesky
from flatgrad.ad.primitives.products import matmul, swap

CONTROL, STACKS = "loops and branches", "irregular stacks of products"
TRANSFORMS, FACTORS, CONVOLUTIONS = "Fourier transforms", "factorisations and solves", "convolutions"
_SHAPE = (2, 2, 70, 70)  # too large for one thread


def _control(x: Value) -> Values:
    """The tape of the first loop has to grow, and the second reads it backwards."""

    def forward(i: Value, carry: Values, _: Values) -> Trip:
        return i < 11, [matmul(carry[0], x) / 40], carry

    def backward(i: Value, carry: Values, saved: Values) -> Trip:
        return TRUE, run_cond(i < 5, lambda: [carry[0] + saved[0]], lambda: [carry[0] * saved[0] + i]), []

    first = run_loop(forward, counter(99), [x])
    second = run_loop(backward, first.trips, [x], first.ys, reverse=True)
    return [first.trips, *second.carry]


def _stacks(x: Value) -> Values:
    return [matmul(x.transpose(1, 0, 2, 3), swap(x))]


def _transforms(x: Value) -> Values:
    spectrum = fourier.fft(fourier.rfft(x, n=70, norm="ortho"), n=36, norm="backward")
    return [spectrum, fourier.irfft(fourier.ifft(spectrum * 1j, n=36, norm="backward"), n=70, norm="backward")]


def _factors(x: Value) -> Values:
    results: list[Value] = []
    for b in (x, x.reshape(140, 140)):
        a = matmul(b, swap(b)) + 70 * np.eye(b.shape[-1])
        (low,), shuffled = cholesky(a), a[..., ::-1, :]
        results += [low, solves.divide_left(low, b[..., :1], lower=True)]
        results += [solves.lu_solve(shuffled, b, *solves.lu(shuffled), adjoint=flag) for flag in (False, True)]
    return results


def _convolutions(x: Value) -> Values:
    signal = x.reshape(-1)
    parts = [(3, 0, signal.size + 2), (signal.size - 3, signal.size - 4, 4)]  # many short sums, and few long ones
    return [convolution(signal, signal[:taps], start=start, length=length) for taps, start, length in parts]


_PROGRAMS = {
    CONTROL: _control,
    STACKS: _stacks,
    TRANSFORMS: _transforms,
    FACTORS: _factors,
    CONVOLUTIONS: _convolutions,
}
_verdicts: dict[tuple[Hashable, str], bool] = {}


def unsound(device: Hashable, needed: Iterable[str], run: Callable[[Closure, Value], Values]) -> set[str]:
    """Those of the ``needed`` that fail their trial. ``run`` takes every way on trust, and gives NumPy arrays."""
    for name in needed:
        if (device, name) not in _verdicts:
            fault = _fault(_PROGRAMS[name], run)
            _verdicts[device, name] = fault is None
            if fault:
                message = f"{name} failed their trial on this GPU ({fault}), so they take a slower way through the host"
                warnings.warn(message, stacklevel=1)
    return {name for name in needed if not _verdicts[device, name]}


def _fault(program: Callable[[Value], Values], run: Callable[[Closure, Value], Values]) -> str | None:
    x = np.random.default_rng(0).uniform(size=_SHAPE)
    with untraced():
        closure = stage(program, [type_of(x)])
        try:
            found = run(closure, x)
        except MemoryError:
            raise
        except Exception as error:  # CuPy's, NVRTC's and the loader's have no base in common
            return str(error)
        pairs = zip(found, closure(x), strict=True)
        return None if all(np.abs(a - b).max() <= 1e-9 * np.abs(b).max() for a, b in pairs) else "wrong results"
