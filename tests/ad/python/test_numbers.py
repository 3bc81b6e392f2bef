"""Python's own numbers and ``np.vectorize``, against CPython and NumPy: values, types and errors."""

import cmath
import itertools
import math
import operator

import numpy as np
import pytest
from as_written import X, check, compiles_once, recorded
from oracles import assert_same
from ways import HIGH, LOW, compiles, falls_back, traces

import flatgrad as fg

FLOATS = [0.0, -0.0, 1.0, -1.0, 0.5, 2.0, -2.0, 3.0, 2.5, -7.5, 0.1, 710.0, 1e22, 1e308, -1e308, 1e-300]
FLOATS += [math.inf, -math.inf, math.nan]
INTEGERS = [0, 1, -1, 2, -3, 7, 15, 25, -25, -26]
rng = np.random.default_rng(0)


def outcome(f, *args):
    try:
        found = f(*args)
    except (ArithmeticError, ValueError) as error:
        return [type(error)]
    return [np.asarray(x).item() for x in (found if isinstance(found, tuple) else [found])]


def agree(f, *domains, rtol=0):
    """Compiled and differentiated. With no tolerance the signs of zeros count too."""
    runs = [fg.jit(f)] + [lambda x, *rest: fg.vjp(lambda own: f(own, *rest), x)[0]] * (domains[0] is FLOATS)
    for args, run in itertools.product(itertools.product(*domains), runs):
        with np.errstate(all="ignore"):
            found, expected = outcome(run, *args), outcome(f, *args)
        if repr(found) != repr(expected):
            assert rtol, args
            assert found == pytest.approx(expected, rel=rtol, abs=0), args


@pytest.mark.parametrize("name", ["log", "gamma", "lgamma", "modf", "frexp", "atanh", "sin"])
def test_math_of_one_number(name):
    agree(lambda x: getattr(math, name)(x), FLOATS, rtol=0 if name in ("modf", "frexp") else 1e-14)


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("f", "rtol"),
    [
        (lambda x, y: math.remainder(x, y), 0),
        (lambda x, y: math.fmod(x, y), 0),
        (lambda x, y: divmod(x, y), 0),
        (lambda x, y: complex(x, y), 0),
        (lambda x, y: math.isclose(x, 2, rel_tol=y), 0),
        (lambda x, y: math.fsum([x, y, 1e308, -math.inf if x == 3 else 1]), 0),
        (lambda x, y: (math.pow(x, y), math.pow(x, 0.5)), 1e-15),
        (lambda x, y: math.log(x, y), 1e-15),
        (lambda x, y: math.hypot(x, y, x), 1e-15),
    ],
)
def test_math_of_two_numbers(f, rtol):
    agree(f, FLOATS, FLOATS, rtol=rtol)


def test_ldexp():
    agree(lambda x, n: math.ldexp(x, n), FLOATS, [0, -3, 1030, -1074, -2000, 2**40])
    with pytest.raises(TypeError, match="int"):
        fg.jit(lambda x: math.ldexp(x, x))(1.0)


def test_whole_results():
    powers = np.array([(b**k, b) for b in range(2, 40) for k in range(1, 63) if b**k < 2**63], float)
    found = fg.jit(fg.vmap(lambda x, b: (math.log(x, b), math.log(x) / math.log(b))))(*powers.T)
    assert found[0].tolist() == found[1].tolist() == [math.log(x, b) for x, b in powers]
    sides = np.array([(1, 2, 2), (2, 3, 6), (1, 4, 8), (4, 4, 7), (2, 6, 9), (6, 6, 7), (2, 10, 11)], float)
    assert fg.jit(fg.vmap(lambda p: math.hypot(*p)))(sides).tolist() == [3, 7, 9, 9, 11, 11, 15]


def test_derivatives():
    def f(x):
        parts = math.remainder(-9 * x[0], x[1]), math.modf(-7 * x[1])[0], math.ldexp(x[2], 3), math.frexp(x[0])[0]
        return sum(parts) * round(float(x[3]), 1) + (cmath.rect(x[0], x[1]) * cmath.log(x[2], 1j + x[3])).imag

    check(f, order=2)
    assert fg.grad(lambda x: math.remainder(x, 2) + math.modf(x)[0])(0.0) == 2


@pytest.mark.parametrize(
    ("f", "x", "error"),
    [
        (lambda z: cmath.log(z), 0j, ValueError),
        (lambda z: cmath.log(2, z), 0j, ValueError),
        (lambda z: cmath.exp(z), 800 + 1j, OverflowError),
        (lambda z: cmath.atanh(z), 1 + 0j, ValueError),
        (lambda z: cmath.rect(1, z), math.inf, ValueError),
        (lambda z: round(z, -308), 1.7e308, OverflowError),
        (lambda z: int(z), 1j, TypeError),
    ],
)
def test_errors(f, x, error):
    for run in (f, fg.jit(f), lambda x: fg.vjp(f, x)):
        with pytest.raises(error):
            run(x)


@pytest.mark.parametrize("digits", [0, 1, 2, 9, 16, 22, 23, -1, -3, -22, 400, -400])
def test_round_to_digits(digits):
    unit = 10.0 ** -np.clip(digits, -30, 30)
    ties = (np.floor(2 ** rng.uniform(-1, 54, 500)) + 0.5) * unit
    x = np.concatenate([ties, -np.nextafter(ties, 0), np.nextafter(ties, np.inf), np.arange(200) * 0.05, FLOATS])
    rounded = fg.vmap(lambda x: round(float(x), digits))
    for run in (rounded, fg.jit(rounded)):
        assert repr(run(x).tolist()) == repr([round(number, digits) for number in x.tolist()])


def test_numpys_scalars_round_as_numpy_does():
    assert fg.jit(lambda x: (round(x, 2), round(float(x), 2)))(np.float64(2.675)) == (2.68, 2.67)


def test_integers_and_truth_values():
    def f(a, b):
        rounded = [round(a, digits) for digits in (1, -1, -18, -19, -30)]
        return *rounded, ~(a < b), -(a < b), abs(a < b), (a < b) & (a > 0), (a < b) ^ a, (a < b) + True, round(a < b, 1)

    for g in (f, operator.lshift, operator.rshift, divmod):
        agree(lambda a, b, g=g: g(a, b), INTEGERS, INTEGERS)
    compiles_once(lambda x, n: sum(~(i < 7) * x[0] * round(0.05 * i, 1) for i in range(n)))


@pytest.mark.parametrize(
    "f", [lambda x: (x > 0) << 70, lambda x: divmod(int(x), 2)[0] * 2**62, lambda x: int(np.uint64(x * 1e18))]
)
def test_integers_do_not_wrap(f):
    with pytest.raises(OverflowError):
        recorded(f)(10.0)


def test_a_long_integer_is_refused():
    with pytest.raises(fg.TraceError, match="64 bits"):
        recorded(lambda n: n * 2**70)(3)


def cancelling(rows, n):
    x = rng.normal(size=(rows, n)) * 2.0 ** (rng.integers(-9, 9, (rows, n)) * rng.choice([0, 3, 100], (rows, 1)))
    return rng.permuted(np.hstack([x, -x[:, 2:], np.spacing(x[:, :1]) / 2]), axis=1)


@pytest.mark.sampled
@pytest.mark.parametrize(
    "f",
    [
        lambda x: math.fsum(x),
        lambda x: math.fsum([x[0], 1e16, *x[1:9], 3, -1e16]),
        lambda x: math.fsum(x[np.abs(x) > 1e-200]),
        lambda x: math.fsum(y * 0.5 for y in x),
        lambda x: math.fsum([x[i] for i in range(79) if x[i] != x[0]]),
        lambda x: math.fsum(np.clip(x, -1e30, 1e30).astype(np.float32)),
    ],
)
def test_fsum_is_exact(f):
    x = cancelling(60, 40)
    assert fg.jit(fg.vmap(f))(x).tolist() == list(map(f, x))
    assert fg.vmap(f)(x[:3]).tolist() == list(map(f, x[:3]))
    assert fg.jit(f)(x[0]) == fg.vjp(f, x[0])[0] == f(x[0])


def test_fsum_breaks_ties_by_its_last_bit():
    for f in (lambda x: math.fsum(x), lambda x: math.fsum(x[x != 0])):
        found = fg.jit(fg.vmap(f))(np.array([[1, 2**-53, last] for last in (1e-300, 0, -1e-300)]))
        assert found.tolist() == [1 + 2**-52, 1, 1]


def test_fsum_has_the_derivative_of_a_sum():
    check(lambda x: math.fsum(x**3) * math.fsum(np.sin(x[x > 0.2])), order=2)


def test_fsum_of_a_length_with_no_bound():
    f = fg.jit(lambda n: math.fsum(1 / np.arange(1, n)))
    assert f(1000) == math.fsum(1 / np.arange(1, 1000))


def scaled(v, k=1.0, name="sin"):
    return getattr(math, name)(v) * np.sum(k)


VECTORIZED = {
    "otypes": lambda x: np.vectorize(lambda v: 7 * v, otypes=[int])(x) * x,
    "several otypes": lambda x: np.vectorize(lambda v: (v, 7 * v, v > 0.4), "dhd")(x),
    "keywords": lambda x: np.vectorize(scaled)(x, k=np.array([[1.0], [2.0]]), name="cos"),
    "traced keyword": lambda x: np.vectorize(scaled)(v=2, k=x),
    "excluded": lambda x: np.vectorize(scaled, excluded={1})(x, x) + np.vectorize(scaled, excluded={"k"})(X, k=x),
    "closure": lambda x: (
        np.vectorize(lambda v: v * x[0], otypes=[float])(X) + np.vectorize(lambda v: x[v])([1, 0, 2, 2])
    ),
    "python's numbers": lambda x: x * np.vectorize(lambda v: ~v, [int])(x > 0.4),
    "signature": lambda x: np.vectorize(lambda a, b: (a @ b, a * b), signature="(n),(n)->(),(n)")(
        x.reshape(2, 2), x[1:3]
    ),
    "plain": lambda x: x * np.vectorize(lambda v, s: 1 if v < 0.4 else v * len(s), cache=True)(X, ["a", "bc"] * 2),
    "decorator": lambda x: np.vectorize(otypes=[float])(scaled)(x),
}


@pytest.mark.parametrize("name", VECTORIZED)
def test_vectorize(name):
    check(VECTORIZED[name])


def test_vectorize_takes_its_type_from_the_first_output():
    def f(x):
        return np.vectorize(lambda v: 0 if v < 0.4 else 5 * v)(x)

    for x in (X, X[1:], X[1:].astype(np.float32)):
        assert_same(fg.vjp(f, x)[0], f(x))
    compiles(f, X[:3], X[1:], X[1:].astype(np.float32))
    with pytest.raises(ValueError, match="size 0"):
        recorded(f)(X[:0])


@pytest.mark.parametrize("negate", [abs, operator.neg, lambda n: n // -1])
def test_the_least_integer_has_no_negative(negate):
    def f(x):
        return (negate(-(2**63) if x[0] < 0.5 else -1) > 0) * x[1]

    compiles(f, HIGH)
    falls_back(f, LOW, match="64 bits")


@pytest.mark.parametrize("compare", [operator.eq, operator.lt, operator.ge])
def test_an_integer_is_compared_with_a_float_exactly(compare):
    for n, y in itertools.product([3, 2**53 + 1, -(2**53) - 1, 2**63 - 1], [3.0, 2.0**53, -(2.0**53), 2.0**63]):

        def f(x, n=n, y=y):
            whole, real = (n, y) if x[0] < 0.5 else (0, math.nan)
            return compare(whole, real), compare(real, whole), compare(n, real), compare(whole, y)

        traces(f)


def test_a_quotient_of_wide_integers_is_rounded_once():
    def f(x):
        return ((3**38 + 193 if x[0] < 0.5 else 7) / 3) % 1000

    compiles(f, HIGH)
    falls_back(f, LOW, match="no float can hold")


def test_max_calls_its_key_item_by_item():
    def f(x):
        seen = []

        def items():
            for _ in range(3):
                yield x[0] * len(seen)

        return max(items(), key=lambda v: seen.append(v) or v)

    traces(f)
