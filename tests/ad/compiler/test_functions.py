"""The accuracy of the vectorised functions, against NumPy in long double and the C library."""

import math
import platform

import numpy as np
import pytest
from scipy import special

import flatgrad as fg

rng = np.random.default_rng(0)
NAMES = "exp exp2 expm1 log log2 log10 log1p cbrt tan sinh cosh tanh arcsin arccos arctan arcsinh arccosh arctanh"
SPECIAL = [0, -0.0, 1, -1, 0.5, 2, -3, np.inf, -np.inf, np.nan]


def numbers(dtype, count=20_000):
    """Of every size, and near where functions overflow or change their formula."""
    info = np.finfo(dtype)
    sizes = np.exp(rng.uniform(np.log(info.smallest_subnormal), np.log(info.max) - 1, count))
    wide = rng.uniform(0, 1.6, count) * np.log(info.max)
    edges = [info.max, info.smallest_subnormal, *np.log(info.max) + np.linspace(-1, 1, 99), *SPECIAL]
    x = np.concatenate([sizes, wide, rng.uniform(0, 3, 3 * count), 1 + rng.normal(size=1000) * 1e-4, edges])
    return np.concatenate([x, -x]).astype(dtype)


def worst_error(found, exact):
    """In units of the last place."""
    rounded = exact.astype(found.dtype)
    finite = np.isfinite(rounded)
    np.testing.assert_array_equal(found[~finite], rounded[~finite])
    np.testing.assert_array_equal(np.signbit(found[exact == 0]), np.signbit(exact[exact == 0]))
    return np.max(np.abs(found - exact)[finite] / np.spacing(np.abs(rounded))[finite])


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("dtype", "flags"), [(np.float32, ""), (np.float64, ""), (np.float32, "-mno-fma -mno-avx512f")]
)
def test_functions_of_one_number_are_within_four_ulp(dtype, flags, monkeypatch):
    if flags and platform.machine() != "x86_64":
        pytest.skip("the flags are x86's")
    monkeypatch.setenv("FLATGRAD_CFLAGS", flags)
    x, functions = numbers(dtype), [getattr(np, name) for name in NAMES.split()]
    with np.errstate(all="ignore"):
        for function, found in zip(functions, fg.jit(lambda x: [f(x) for f in functions])(x), strict=True):
            assert worst_error(found, function(x.astype(np.longdouble))) < 4, function


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_functions_of_two_numbers(dtype):
    x, pairs = numbers(dtype, 5000), np.meshgrid(SPECIAL, SPECIAL)
    near = x * rng.uniform(-1, 1, x.size).astype(dtype)
    x, y = (np.r_[parts].astype(dtype) for parts in [(x, x, near, x, *pairs[0]), (x[::-1], near, x, x / 7, *pairs[1])])
    exact, close = [np.fmod, np.remainder, np.floor_divide], [np.hypot, np.arctan2]
    with np.errstate(all="ignore"):
        for f, found in zip(exact + close, fg.jit(lambda x, y: [g(x, y) for g in exact + close])(x, y), strict=True):
            assert worst_error(found, f(x if f in exact else x.astype(np.longdouble), y)) <= 4 * (f in close), f


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_whole_results_are_exact(dtype):
    n = np.arange(-99, 100, dtype=dtype)
    tens = np.array([f"1e{k}" for k in range(-37, 38)], dtype)
    found = fg.jit(
        lambda n, tens: (np.exp2(n), np.log2(np.exp2(n)), np.cbrt(n * n * n), np.hypot(3 * n, 4 * n), np.log10(tens))
    )
    for a, b in zip(
        found(n, tens), (np.ldexp(1.0, n.astype(int)), n, n, np.abs(5 * n), np.arange(-37, 38)), strict=True
    ):
        np.testing.assert_array_equal(a, b)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_error_function(dtype):
    x = np.concatenate([numbers(dtype, 3000), rng.uniform(-40, 40, 10_000).astype(dtype)])
    erf, erfc, ndtr = fg.jit(lambda x: (special.erf(x), special.erfc(x), special.ndtr(x)))(x)
    with np.errstate(all="ignore"):
        assert worst_error(erf, np.array(list(map(math.erf, x)))) < 4
        assert worst_error(erfc, np.array(list(map(math.erfc, x)))) < 6
    # SciPy first rounds x / sqrt(2), and the tail magnifies that by x squared.
    np.testing.assert_allclose(ndtr, special.ndtr(x.astype(float)), 1e-6 if dtype == np.float32 else 1e-12, 1e-44)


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
def test_powers_are_within_one_ulp(dtype):
    x = np.exp(rng.normal(size=300_000) * rng.choice([1e-5, 0.3, 3, 15], 300_000)).astype(dtype)
    with np.errstate(all="ignore"):
        y = (rng.uniform(-40, 40, x.size) / np.where(rng.random(x.size) < 0.7, np.log(x), 10)).astype(dtype)
        x[::97], y[::194] = -x[::97], 3
        assert worst_error(fg.jit(lambda x, y: x**y)(x, y), x.astype(np.longdouble) ** y) < 1


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_powers_that_are_floats_are_exact(dtype):
    most = 2 ** (np.finfo(dtype).nmant + 1)
    roots = [(r, n, d) for r in range(2, 300) for n in range(1, 54) for d in (1, 2, 4) if r ** max(n, d) <= most]
    cases = [(r**d, n / d, r**n) for r, n, d in roots] + [
        ((r / 4) ** d, n / d, (r / 4) ** n) for r, n, d in roots[-999:]
    ]
    cases += [(2, k, 2.0**k) for k in range(-149, 128)] + [(k, 2, k * k) for k in range(4096)]
    x, y, expected = np.array(cases, dtype).T
    power = fg.jit(lambda x, y: x**y)
    np.testing.assert_array_equal(power(x, y), expected)
    np.testing.assert_array_equal(list(map(power, x[::29], y[::29])), expected[::29])


def test_powers_of_ten_are_pythons():
    assert fg.jit(lambda k: 10.0**k)(np.arange(-22.0, 23)).tolist() == [10.0**k for k in range(-22, 23)]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_ldexp_rounds_once(dtype):
    x = numbers(dtype, 5000)
    n = (rng.uniform(-2.2, 2.2, x.size) * np.finfo(dtype).maxexp).astype(int) * rng.choice([1, 1, 1, 2**40], x.size)
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(fg.jit(lambda x, n: np.ldexp(x, n))(x, n), np.ldexp(x, n))


def one_by_one(f, *arrays):
    """``f`` in a loop that carries a dependence, so that its code is scalar."""

    def run(*arrays):
        out, i = np.zeros_like(arrays[0]), 0
        while i < len(out):
            out[i] = f(*(x[i] for x in arrays))
            i += 1 + (out[i] < -np.inf)
        return out

    compiled = fg.jit(run, strict=True)
    assert "= fg_scalar_" in compiled.source(*arrays)
    return compiled(*arrays)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("f", [np.exp, np.log])
def test_scalar_code_has_the_bits_of_vector_code(f, dtype):
    x = numbers(dtype)
    with np.errstate(all="ignore"):
        found = one_by_one(f, x)
        assert worst_error(found, f(x.astype(np.longdouble))) < 1.1
    np.testing.assert_array_equal(found, fg.jit(lambda x: f(x))(x))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_slope_of_a_power_where_the_power_leaves_the_range(dtype):
    bases, exponents = np.meshgrid([*numbers(dtype, 40)[::5], *SPECIAL], [0, 1, 2, 3, -1, -2, 0.5, 1.25, -0.75, 7.5])
    x, y = bases.ravel().astype(dtype), exponents.ravel().astype(dtype)
    with np.errstate(all="ignore"):
        below = (x.astype(np.longdouble) ** (y - 1)).astype(dtype)
        expected = np.where((y == 0) | (below == 0), 0, y * below)
        away = (x != 0) & np.isfinite(x) | (y >= 1)  # the others are ties, with limits of their own
        x, y, expected = x[away], y[away], expected[away]
        slopes = fg.jit(fg.grad(lambda x, y: np.sum(x**y)))
        assert "fg_power_below" in slopes.source(x, y).rpartition("#undef")[2]
        scalar = fg.jit(fg.grad(lambda x, y: x**y))
        for found in slopes(x, y), np.array(list(map(scalar, x, y))):
            np.testing.assert_allclose(found, expected, 4 * np.finfo(dtype).eps, 8 * np.finfo(dtype).smallest_subnormal)


def test_higher_derivatives_of_a_power_in_a_loop():
    def f(x, p):
        return fg.fori_loop(0, 3, lambda i, y: y**p, x)

    x, p = 1.3, 1.1
    n = p**3
    found = fg.jit(lambda x, p: (fg.grad(fg.grad(f))(x, p), fg.grad(fg.grad(f), 1)(x, p)))(x, p)
    expected = n * (n - 1) * x ** (n - 2), 3 * p**2 * x ** (n - 1) * (1 + n * np.log(x))
    np.testing.assert_allclose(found, expected, 1e-13)


def test_the_largest_of_some_powers_keeps_its_derivative_under_a_branch():
    """The maximum of five is scalar code, and the comparison with it need not be."""
    slope = fg.jit(fg.grad(lambda x, p: fg.cond(p > 0, lambda: np.max(x**p, axis=1).sum(), lambda: p)))
    x = rng.uniform(1, 9, (4000, 5))
    expected = np.where(x == x.max(axis=1, keepdims=True), 1.7 * x**0.7, 0)
    np.testing.assert_allclose(slope(x, 1.7), expected, 1e-14)
