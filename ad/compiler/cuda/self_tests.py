"""Self-tests: a small program for each feature that depends on the device or a library, run before its first use.

A feature whose results differ from NumPy's is disabled with a warning, and a slower method replaces it.
"""

import functools
import sys
import warnings
from collections.abc import Callable, Collection, Hashable

import numpy as np

from flatgrad.ad.core import type_of, untraced
from flatgrad.ad.core.graph import Closure, stage
from flatgrad.ad.core.shapes import broadcasted, reduce_sum
from flatgrad.ad.core.types import Value, Values
from flatgrad.ad.primitives import fourier, solves
from flatgrad.ad.primitives.control.branch import run_cond
from flatgrad.ad.primitives.control.loop import TRUE, Iteration, counter, run_loop
from flatgrad.ad.primitives.control.mapping import run_map
from flatgrad.ad.primitives.convolution import convolution
from flatgrad.ad.primitives.decompositions import cholesky
from flatgrad.ad.primitives.products import matmul, swap
from flatgrad.ad.primitives.reductions import reduce_max
from flatgrad.ad.primitives.spectra import eigh

CONTROL, PRODUCTS, STACKS = "loops and branches", "products by cuBLAS", "irregular stacks of products"
TRANSFORMS, FACTORS, CONVOLUTIONS = "Fourier transforms", "factorisations and solves", "convolutions"
SPECTRA = "eigenvectors"
GROUPS, ROWS, TAPES = "kernels whose threads work together", "joined reductions", "interleaved tapes"
_SHAPE = (2, 2, 70, 70)  # too large for one thread

SelfTestRun = Callable[[set[str], Closure, Value], list[Values]]


def _control(x: Value) -> Values:
    """The tape of the first loop has to grow, and the second reads it backwards."""

    def forward(i: Value, carry: Values, _: Values) -> Iteration:
        return i < 11, [matmul(carry[0], x) / 40], carry

    def backward(i: Value, carry: Values, saved: Values) -> Iteration:
        return TRUE, run_cond(i < 5, lambda: [carry[0] + saved[0]], lambda: [carry[0] * saved[0] + i]), []

    first = run_loop(forward, counter(99), [x])
    second = run_loop(backward, first.iterations, [x], first.ys, reverse=True)
    return [first.iterations, *second.carry]


def _products(x: Value) -> Values:
    """Products with and without transposed operands, and with one matrix broadcast over a stack."""
    a, b, stack = x.reshape(140, 140)[:, :100], x.reshape(196, 100)[:120], x.reshape(4, 70, 70)
    return [matmul(a, swap(b)), matmul(swap(a), a), matmul(stack, broadcasted(x[0, 1, :, :50], (4, 70, 50)))]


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


def _spectra(x: Value) -> Values:
    """An eigenvector's sign is arbitrary, so each is multiplied by the one of its elements that is real."""
    results: list[Value] = []
    for a, lower in [(x[0, 0, :20, :20], True), (x[0, :, :9, :9] + 1j * x[1, :, :9, :9], False)]:
        values, vectors = eigh(a, lower=lower)
        results += [values, vectors * (vectors[..., :1, :] if lower else vectors[..., -1:, :])]
    return results


def _convolutions(x: Value) -> Values:
    signal = x.reshape(-1)
    parts = [(3, 0, signal.size + 2), (signal.size - 3, signal.size - 4, 4)]  # many short sums, and few long ones
    return [convolution(signal, signal[:taps], start=start, length=length) for taps, start, length in parts]


def _halved(weights: Value, start: Value) -> Values:
    """A loop of data-dependent length, whose tape has to grow and is read backwards."""

    def forward(i: Value, carry: Values, _: Values) -> Iteration:
        mixed = matmul(weights, carry[0]) / len(weights) if weights.shape else weights * carry[0]
        return i < 30 * reduce_max(start, axes=(0, 1)), [mixed + start], carry

    def backward(i: Value, carry: Values, saved: Values) -> Iteration:
        return TRUE, [carry[0] / 2 + saved[0]], []

    first = run_loop(forward, counter(99), [start])
    return run_loop(backward, first.iterations, [start], first.ys, reverse=True).carry


def _groups(x: Value) -> Values:
    """Uses a whole block for one loop, a warp for each of many loops, and blocks for reductions."""
    one = _halved(x[0, 0, :40, :40], x[0, 1, :40, :20])
    many = run_map(lambda start: _halved(x[0, 0, :20, :20], start), [x.reshape(980, 20, 1)], 980)
    return [*one, *many, reduce_sum(x.reshape(280, 70), axes=(0,)), reduce_sum(x[:, ::-1], axes=(1, 2, 3))]


def _rows(x: Value) -> Values:
    results = []
    for rows in (x.reshape(280, 70), x.reshape(1960, 10)):
        scaled = rows / reduce_max(rows, axes=(1,)).reshape(-1, 1)
        results += [scaled - reduce_sum(scaled, axes=(1,)).reshape(-1, 1), reduce_sum(scaled, axes=(0,))]
    return results


def _tapes(x: Value) -> Values:
    return run_map(lambda start: _halved(x[0, 0, 0, 0] / 2, start), [x[0, 0, :, :2].reshape(140, 1, 1)], 140)


_PROGRAMS = {
    GROUPS: _groups,
    ROWS: _rows,
    TAPES: _tapes,
    CONTROL: _control,
    PRODUCTS: _products,
    STACKS: _stacks,
    TRANSFORMS: _transforms,
    FACTORS: _factors,
    SPECTRA: _spectra,
    CONVOLUTIONS: _convolutions,
}
_BUILT_ON = {ROWS: GROUPS, STACKS: PRODUCTS, CONTROL: PRODUCTS}
_passed: dict[tuple[Hashable, str], bool] = {}


def failing(device: Hashable, needed: Collection[str], run: SelfTestRun) -> set[str]:
    """The features among ``needed`` that fail their self-test on this device.

    ``run`` compiles with the given features disabled and the others untested, and returns the results of several runs
    as NumPy arrays.
    """
    for name in needed:
        if (device, name) not in _passed:
            base = {_BUILT_ON[name]} if name in _BUILT_ON else set()
            others = {GROUPS, ROWS, TAPES, PRODUCTS} - {name} - (base - failing(device, base, run))
            fault = _fault(_PROGRAMS[name], functools.partial(run, others))
            _passed[device, name] = fault is None
            if fault:
                message = f"{name} failed their self-test on this GPU ({fault}), so a slower method is used"
                warnings.warn(message, stacklevel=1)
    return {name for name in needed if not _passed[device, name]}


def _fault(program: Callable[[Value], Values], run: Callable[[Closure, Value], list[Values]]) -> str | None:
    x = np.random.default_rng(0).uniform(size=_SHAPE)
    with untraced():
        closure = stage(program, [type_of(x)])
        try:
            runs = run(closure, x)
        except MemoryError:
            raise
        except Exception as error:  # CuPy's, NVRTC's and the loader's have no base in common
            # Raises after a device fault, which is unrecoverable.
            sys.modules["cupy"].cuda.get_current_stream().synchronize()
            return str(error)
        pairs = [pair for found in runs for pair in zip(found, closure(x), strict=True)]
        return None if all(np.abs(a - b).max() <= 1e-9 * np.abs(b).max() for a, b in pairs) else "wrong results"
