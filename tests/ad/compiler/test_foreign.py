"""Compiled code calls LAPACK and NumPy's FFTs with no return to Python."""

import numpy as np
import pytest
from oracles import assert_same, check_compiled

import flatgrad as fg
from flatgrad.ad.compiler.cpu.runtime import executable
from flatgrad.ad.primitives import fourier

rng = np.random.default_rng(0)


@pytest.fixture
def no_python(monkeypatch):
    monkeypatch.setattr(executable, "evaluate", lambda node, _: pytest.fail(f"{node.primitive} was called in Python"))


def noise(dtype, *shape):
    return (rng.normal(size=shape) + (1j * rng.normal(size=shape) if np.dtype(dtype).kind == "c" else 0)).astype(dtype)


def transforms(x, z):
    kinds = [(np.fft.rfft, x), (np.fft.fft, z), (np.fft.ifft, z), (np.fft.irfft, z)]
    normed = [transform(a, norm=norm) for transform, a in kinds for norm in ("backward", "ortho", "forward")]
    return normed, np.fft.irfft(z, 13), np.fft.rfft(x[0], 101), np.fft.irfft(z, 1), np.fft.rfft2(x)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_fourier_transforms(no_python, dtype):
    check_compiled(transforms, (noise(dtype, 9, 10), noise(np.result_type(dtype, 1j), 5, 7)))


def test_a_numpy_with_other_loops_is_called_through_python(monkeypatch):
    monkeypatch.setattr(fourier, "numpys_loops", list)
    x = noise("f8", 6)
    assert_same(fg.jit(lambda x: np.fft.rfft(x))(x), np.fft.rfft(x))


@pytest.mark.sampled
@pytest.mark.parametrize(("dtype", "shape"), [("f8", (2, 131, 131)), ("c16", (3, 5, 5)), ("c16", (1, 1))])
def test_factorisations_and_solves(no_python, dtype, shape):
    n = shape[-1]

    def f(a, b):
        low = np.linalg.cholesky(a @ np.conj(a.mT) + n * np.eye(n))
        shuffled = (a + n * np.eye(n))[..., np.roll(np.arange(n), 2), :]
        return low, np.linalg.solve(shuffled, b), fg.linalg.solve_triangular(low, b, lower=True, unit_diagonal=n < 9)

    check_compiled(f, (noise("f8", *shape).astype(dtype) * (1 + 1j if dtype == "c16" else 1), noise(dtype, *shape)))


def test_a_failed_factorisation_is_an_error(no_python):
    for f, message in [(np.linalg.cholesky, "not positive definite"), (np.linalg.inv, "Singular")]:
        with pytest.raises(np.linalg.LinAlgError, match=message):
            fg.jit(lambda a, f=f: f(a))(np.ones((150, 150)))
