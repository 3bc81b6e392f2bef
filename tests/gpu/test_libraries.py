"""Products, factorisations and Fourier transforms through NVIDIA's libraries. A visit to the host would warn."""

import numpy as np
import pytest
from oracles import assert_same, with_gradient

import flatgrad as fg
from flatgrad.ad.compiler.cuda import cusolver

pytestmark = pytest.mark.filterwarnings("error:.*computed on the host")
rng = np.random.default_rng(0)


def noise(dtype, *shape):
    return (rng.normal(size=shape) + (1j * rng.normal(size=shape) if np.dtype(dtype).kind == "c" else 0)).astype(dtype)


def check(f, *args):
    g = with_gradient(f, args)
    assert_same(fg.to_cpu(fg.jit(g)(*fg.to_gpu(args))), g(*args))


def by_heads(x):
    heads = x.reshape(3, 40, 4, -1).transpose(0, 2, 1, 3)
    return heads @ heads.transpose(0, 1, 3, 2)


@pytest.mark.parametrize("depth", [16, 15], ids=["aligned", "unaligned"])
def test_products_of_an_irregular_stack(cupy, depth):
    check(by_heads, noise("f4", 3, 40, 4 * depth))


@pytest.mark.cuda
def test_an_irregular_stack_is_one_call(simulated):
    f, x = fg.jit(by_heads), fg.to_gpu(noise("f4", 3, 40, 64))
    f(x)
    simulated.counts.clear()
    f(x)
    assert simulated.counts["cublas"] == 1


@pytest.mark.sampled
@pytest.mark.parametrize(("dtype", "stack"), [("f8", ()), ("c16", ()), ("f8", (150,)), ("c16", (2, 2))])
def test_factorisations_and_solves(cupy, dtype, stack):
    n = 12 if stack else 150

    def f(a, b):
        low = np.linalg.cholesky(a @ np.conj(a.mT) + n * np.eye(n))
        shuffled = (a + n * np.eye(n))[..., ::-1, :]
        return low, np.linalg.solve(shuffled, b), fg.linalg.solve_triangular(low, b[..., :1], lower=True)

    check(f, noise(dtype, *stack, n, n), noise(dtype, *stack, n, 3))


@pytest.mark.sampled
@pytest.mark.parametrize(("dtype", "shape", "part"), [("f4", (), "L"), ("f8", (3,), "U"), ("c16", (2, 2), "L")])
def test_eigenvectors(cupy, monkeypatch, dtype, shape, part):
    monkeypatch.setattr(cusolver, "_MOST_AT_ONCE", 3)

    def f(a):
        w, v = np.linalg.eigh(a, part)
        return w, v * v[..., :1, :] if part == "L" else np.abs(v), (v * np.tanh(w[..., None, :])) @ np.conj(v.mT)

    a = noise(dtype, *shape, 6, 6)
    check(f, a)
    assert not hasattr(cupy, "counts") or cupy.counts["cusolverDn"]
    assert np.isnan(fg.to_cpu(fg.jit(np.linalg.eigvalsh)(fg.to_gpu(a * np.nan)))).all()


def test_eigenvectors_inside_loops(cupy):
    def f(a):
        def body(i, y):
            w, v = np.linalg.eigh(y)
            return (v * np.sin(w)) @ v.T + a

        return fg.fori_loop(0, 3, body, a), fg.fori_loop(0, (a[0, 0] > -9) * 2, body, a)

    check(f, noise("f8", 7, 7))


def test_a_failure_before_a_loop_of_eigenvectors_comes_first(cupy):
    def f(a):
        a = np.sin(a) @ a
        assert a.sum() < 0, "the first"
        for _ in range(100):
            assert a[0, 0] < 0, "the second"
            a = a * np.linalg.eigvalsh(a)[0]
        return a

    with pytest.raises(AssertionError, match="the first"):
        fg.jit(f)(fg.to_gpu(np.ones((70, 70))))


def test_a_failed_factorisation_is_an_error(cupy):
    for f, message in [(np.linalg.cholesky, "not positive definite"), (np.linalg.inv, "Singular")]:
        with pytest.raises(np.linalg.LinAlgError, match=message):
            fg.jit(lambda a, f=f: f(a))(fg.to_gpu(-np.ones((150, 150))))


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_fourier_transforms(cupy, dtype):
    def f(x, z):
        kinds = [(np.fft.rfft, x[1:].reshape(3, 10)), (np.fft.fft, z), (np.fft.ifft, z), (np.fft.irfft, z)]
        normed = [transform(a, norm=norm) for transform, a in kinds for norm in ("backward", "ortho", "forward")]
        return normed, np.fft.irfft(z, 13), np.fft.rfft(x), np.fft.irfft(z, 1), z

    check(f, noise(dtype, 31), noise(np.result_type(dtype, 1j), 3, 7))


def test_libraries_inside_a_loop(cupy):
    def f(x, w, n):
        def body(i, y):
            y = np.fft.irfft2(np.fft.rfft2(np.tanh(y @ w))[:, :20], y.shape)
            return np.linalg.solve(w + np.eye(80) * (i + 3), y) + np.linalg.cholesky(y @ y.T + np.eye(80))

        return fg.fori_loop(0, n, body, fg.fori_loop(0, 2, body, x))

    check(f, noise("f8", 80, 80), noise("f8", 80, 80) / 9, np.int64(2))


@pytest.mark.parametrize(("dtype", "taps"), [("f4", 5), ("f8", 40)])
def test_a_nan_stays_local_in_a_long_convolution(cupy, dtype, taps):
    a, v = noise(dtype, 20_000 if taps < 32 else 8200), noise(dtype, taps)
    check(lambda a, v: np.convolve(a, v, "same"), a, v)
    a[4000] = np.nan
    assert np.isnan(fg.to_cpu(fg.jit(np.convolve)(*fg.to_gpu((a, v))))).sum() == taps


@pytest.mark.cuda
def test_eigenvectors_go_in_batches_that_32_bits_can_count(simulated, monkeypatch):
    from gpu.libraries import Cusolver

    a = noise("f8", 7, 6, 6)
    fg.jit(np.linalg.eigvalsh)(fg.to_gpu(a))  # the self-test is passed
    monkeypatch.setattr(cusolver, "_MOST_BYTES", 3 * a[0].nbytes)
    monkeypatch.setattr(Cusolver, "most_bytes", 3 * a[0].nbytes)
    simulated.counts.clear()
    assert_same(fg.jit(lambda a: np.linalg.eigvalsh(a))(fg.to_gpu(a)).get(), np.linalg.eigvalsh(a))
    assert simulated.counts["cusolverDn"] == 3


def test_what_is_left_to_cupy(cupy):
    def f(a):
        q, r = np.linalg.qr(a)
        u, s, vh = np.linalg.svd(a, full_matrices=False)
        square = a.T @ a / 90
        found = q @ r, (u * s) @ vh, np.linalg.svdvals(a), np.linalg.pinv(a), np.sort(a.ravel())
        return *found, np.linalg.det(square), np.linalg.slogdet(square)[1]

    a = noise("f8", 90, 70)
    assert_same(fg.to_cpu(fg.jit(f)(fg.to_gpu(a))), f(a), rtol=1e-9, atol=1e-11)
