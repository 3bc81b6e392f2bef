"""Compiled code calls LAPACK and NumPy's FFTs and decompositions with no return to Python."""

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


def decomposed(a):
    square = a[..., : min(a.shape[-2:]), : min(a.shape[-2:])]
    eigen = [(np.linalg.eigh(square, side), np.linalg.eigvalsh(square, side)) for side in "LU"]
    singular = np.linalg.svd(a), np.linalg.svd(a, full_matrices=False), np.linalg.svdvals(a)
    return eigen, singular, [np.linalg.qr(a, mode) for mode in ("reduced", "complete", "r")]


@pytest.mark.sampled
@pytest.mark.parametrize("dtype", "fdFD")
@pytest.mark.parametrize("shape", [(1, 1), (5, 3), (2, 3, 2, 6), (1003, 3, 3), (64, 40)])
def test_small_decompositions_are_numpys_bit_for_bit(no_python, shape, dtype):
    parts = np.random.default_rng(0).normal(size=(2, *shape))
    a, jitted = (parts[0] + 1j * parts[1] if dtype in "FD" else parts[0]).astype(dtype), fg.jit(decomposed)
    for found, expected in zip(fg.tree.leaves(jitted(a)), fg.tree.leaves(decomposed(a)), strict=True):
        np.testing.assert_array_equal(found, expected, strict=True)


@pytest.mark.parametrize("f", [np.linalg.svd, np.linalg.svdvals, np.linalg.eigh, np.linalg.eigvalsh])
@pytest.mark.parametrize("count", [1, 3001])
def test_a_decomposition_that_does_not_converge_raises_as_in_numpy(f, count):
    a, jitted = np.ones((count, 4, 4)), fg.jit(f, strict=True)
    a[count // 2] = np.nan
    with pytest.raises(np.linalg.LinAlgError) as expected:
        f(a)
    with pytest.raises(np.linalg.LinAlgError, match=str(expected.value)):
        jitted(a)
    assert np.isfinite(jitted(np.ones_like(a))[0]).all()


def test_a_decomposition_is_not_made_for_a_batch_element_that_skips_it():
    def f(a):
        total = 0.0
        while total < a[0, 0]:
            total += np.linalg.svdvals(a)[0] / 10
        return total

    a = np.random.default_rng(0).uniform(1, 2, (200, 3, 3))
    a[::7] = np.nan
    np.testing.assert_allclose(fg.jit(fg.vmap(f), strict=True)(a), list(map(f, a)))


def test_a_decomposition_that_fails_leaves_the_writes_before_it():
    def f(a, out):
        for i in range(len(a)):
            out[i] = np.linalg.svdvals(a[i])[0]

    a, out = np.ones((400, 3, 3)), np.zeros(400)
    a[350] = np.nan
    with pytest.raises(np.linalg.LinAlgError):
        fg.jit(f)(a, out)
    np.testing.assert_allclose(out, 3 * (np.arange(400) < 350))


@pytest.mark.filterwarnings("ignore:.*(diverg|mix|effective)")
def test_a_sampler_rejects_a_point_at_which_a_decomposition_fails():
    def log_density(x):
        return -np.sum(np.linalg.svdvals(np.eye(3) * np.sqrt(x) + 0.1) ** 2) / 2

    found = fg.sample(log_density, 0.5, key=fg.random.key(0), draws=50, warmup=50, chains=1, progress=False)
    assert np.sum(found.divergences) > 0 and np.all(found.draws >= 0)
