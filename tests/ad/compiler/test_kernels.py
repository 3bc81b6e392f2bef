"""Generated loops against NumPy: products and reductions of awkward shapes."""

import itertools
import platform

import numpy as np
import pytest
from oracles import assert_same, check_compiled

import flatgrad as fg
from flatgrad.ad.compiler.cpu.runtime import toolchain

rng = np.random.default_rng(0)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    "sizes",
    [
        [(1, 4, 16), (1, 16, 4), (16, 16, 1), (1, 37, 1), (2, 3, 2), (3, 0, 2)],
        [(7, 5, 31), (13, 33, 10), (32, 32, 2)],
        [(70, 600, 27), (1, 20_000, 1), (5, 9000, 1)],
        [(300, 90, 110), (9, 900, 301)],
        [(700, 600, 650), (170, 160, 190)],
    ],
)
@pytest.mark.sampled
def test_products_in_every_layout(sizes, dtype):
    def f(pairs):
        turned = [
            (lambda x: x),
            (lambda x: np.stack([x, x], axis=-1)[..., 1]),
            (lambda x: x.T.ravel().reshape(x.shape[::-1]).T),
        ]
        layouts = [(0, 0), (0, 2), (2, 0), (1, 1)]
        return [turned[i](a) @ turned[j](b) for (a, b), (i, j) in itertools.product(pairs, layouts)]

    pairs = [(rng.uniform(size=(m, k)).astype(dtype), rng.uniform(size=(k, n)).astype(dtype)) for m, k, n in sizes]
    check_compiled(f, (pairs,), differentiable=False)


@pytest.mark.parametrize(("width", "flags"), [(16, "-mno-fma"), (64, "")])
def test_code_for_other_processors(width, flags, monkeypatch):
    if flags and platform.machine() != "x86_64":
        pytest.skip("the flag is x86's")
    monkeypatch.setattr(toolchain, "vector_bytes", lambda: width)
    monkeypatch.setenv("FLATGRAD_CFLAGS", flags)
    test_products_in_every_layout([(13, 70, 55), (1, 300, 1)], np.float32)


def test_products_that_write_into_another_array():
    def f(flat, x):
        w = flat[3:63].reshape(6, 10)
        return np.tanh(x @ w) @ w.T, np.concatenate([(x @ w).T, w.T], axis=1), x.reshape(2, 4, 6) @ np.stack([w, -w])

    check_compiled(f, (rng.normal(size=70), rng.normal(size=(8, 6))))


@pytest.mark.sampled
@pytest.mark.parametrize("shape", [(3, 40, 2), (17, 3, 131), (2, 5003, 3), (90, 80, 70)])
def test_reductions_along_any_axes(shape):
    def f(x):
        choices = [0, 1, 2, (0, 2), (1, 2), None]
        return [(np.sin(x).sum(axes), x.max(axes)) for axes in choices], x.T.min(0), (x > 0.999).any((0, 1))

    x = rng.uniform(size=shape)
    check_compiled(f, (x,), differentiable=False)
    x[-1, -1, -1] = np.nan
    check_compiled(f, (x,), differentiable=False)


@pytest.mark.parametrize("length", [1_000_003, 2**22])
def test_long_float32_sums_are_as_accurate_as_numpys(length):
    x = np.full(length, 0.1, np.float32)
    np.testing.assert_allclose(fg.jit(np.sum)(x), x.sum(dtype=np.float64), rtol=2e-6)


@pytest.mark.parametrize("rows", [1, 9])
def test_thin_products_of_a_matrix_that_outgrows_the_cache(rows):
    w, x = rng.normal(size=(1003, 2101)), rng.normal(size=(rows, 1003))
    check_compiled(lambda x, w: (x @ w, w.T @ x.T), (x, w))


def test_a_large_kernel_shared_between_threads():
    x, row = rng.normal(size=(1001, 777)), rng.normal(size=777)
    check_compiled(lambda x, row: (np.tanh(x * row).sum(0), np.exp(x).sum(1), np.log1p(x * x)), (x, row))


def test_overlapping_writes_read_the_old_values():
    def f(x):
        y, z, w = x * 2, x + 1, np.exp(x)
        y[1:] = y[:-1]
        z[::-1] += z
        first = w[:2].copy()
        w[:] = w[::-1]
        square = np.stack([x, y, z, w])[:, :4]
        square += square.T
        return y, z, w, first, square

    x = rng.normal(size=50)
    assert_same(fg.jit(f, donate_argnums=0)(x.copy()), f(x))
    check_compiled(f, (x,))


def test_a_scatter_beside_a_reduction():
    def f(tokens, places, i):
        return np.sin(tokens[i] + places)

    check_compiled(f, (rng.normal(size=(11, 8)), rng.normal(size=(5, 8)), rng.integers(11, size=(2, 5))))


def test_strides_of_either_sign_meet():
    def f(x):
        steps = itertools.permutations([-3, -2, -1, 1, 2], 2)
        return x[::-2] - x[:499:-1], [x[::a][:300] - x[::b][:300] for a, b in steps]

    x = np.arange(1000.0)
    assert_same(fg.jit(f)(x), f(x))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_constant_powers_at_special_values(dtype):
    info, exponents = np.finfo(dtype), [-2, -1.5, -1, -0.5, 0, 0.5, 1, 1.5, 2, 3, 4]
    sizes = [0, info.smallest_subnormal, info.tiny**0.51, 0.3, 1, 7, info.max**0.51, info.max, np.inf, np.nan]
    x = np.array([*sizes, *np.negative(sizes)], dtype)
    with np.errstate(all="ignore"):
        for exponent, found in zip(exponents, fg.jit(lambda x: [x**e for e in exponents])(x), strict=True):
            expected = x**exponent
            np.testing.assert_allclose(found, expected, 3 * info.eps, info.smallest_subnormal, err_msg=str(exponent))
            assert (np.signbit(found) == np.signbit(expected))[~np.isnan(found)].all(), exponent


@pytest.mark.parametrize(("m", "k", "n"), [(9, 8, 33), (70, 50, 40), (300, 200, 1), (200, 3, 200)])
def test_complex_products_stay_in_compiled_code(m, k, n):
    a, b = (np.random.default_rng(0).normal(size=(2, *shape, 2)) @ [1, 1j] for shape in ((m, k), (k, n)))
    product = fg.jit(lambda a, b: a @ b.conj())
    np.testing.assert_allclose(product(a, b), a @ b.conj(), atol=1e-11)
    assert "Python" not in str(product.explain(a, b))


def test_the_size_of_a_complex_number_at_the_ends_of_the_range():
    parts = [0, 5e-324, 1e-310, 3e-170, 1e-140, 2e-139, 1, -7.3, 1e150, 3e154, 1e308, np.inf, np.nan]
    z = np.array([complex(re, im) for re in parts for im in parts])
    np.testing.assert_allclose(fg.jit(np.abs)(z), np.hypot(z.real, z.imag), rtol=3e-16)
