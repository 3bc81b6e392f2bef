"""Compiled code calls LAPACK, NumPy's FFTs and the vector maths with no return to Python."""

import numpy as np
import pytest
from oracles import assert_same, check_compiled

import flatgrad as fg
from flatgrad.ad.compiler.runtime import executable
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


def worst_error(found, exact):
    """In units of the last place."""
    rounded = exact.astype(found.dtype)
    finite = np.isfinite(rounded)
    np.testing.assert_array_equal(found[~finite], rounded[~finite])
    return np.max(np.abs(found - exact)[finite] / np.spacing(np.abs(rounded))[finite])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_sines_are_within_two_ulp_at_any_size(dtype):
    info = np.finfo(dtype)
    sizes = np.exp(rng.uniform(np.log(info.smallest_subnormal), np.log(info.max) - 1, 50_000))
    zeros = np.pi / 2 * np.concatenate([np.arange(50_000), rng.integers(2**31, size=50_000)])
    x = np.concatenate([sizes, -sizes, zeros, rng.uniform(-9, 9, 200_000), [np.inf, np.nan, -0.0]]).astype(dtype)
    sines, cosines = fg.jit(lambda x: (np.sin(x), np.cos(x)))(x)
    with np.errstate(all="ignore"):
        assert worst_error(sines, np.sin(x.astype(np.longdouble))) < 2
        assert worst_error(cosines, np.cos(x.astype(np.longdouble))) < 2
    assert np.signbit(sines[-1])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_powers_are_within_four_ulp(dtype):
    x = np.exp(rng.normal(size=300_000) * rng.choice([1e-5, 0.3, 3, 15], 300_000)).astype(dtype)
    with np.errstate(all="ignore"):
        y = (rng.uniform(-40, 40, x.size) / np.where(rng.random(x.size) < 0.7, np.log(x), 10)).astype(dtype)
        x[::97], y[::194] = -x[::97], 3
        assert worst_error(fg.jit(lambda x, y: x**y)(x, y), x.astype(np.longdouble) ** y) < 4
