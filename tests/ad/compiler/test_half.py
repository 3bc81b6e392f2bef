"""float16 and bfloat16 in compiled code, against NumPy's and ml_dtypes' own arithmetic."""

import ml_dtypes
import numpy as np
import pytest

import flatgrad as fg
from flatgrad import tree

each_dtype = pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])


def natively(f, *args):
    """The compiled result, with no call back to Python."""
    jitted = fg.jit(f, strict=True)
    assert "Python" not in str(jitted.explain(*args))
    return jitted(*args)


def assert_same_bits(found, expected):
    for a, b in zip(tree.leaves(found), tree.leaves(expected), strict=True):
        assert a.dtype == b.dtype
        with np.errstate(invalid="ignore"):
            a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
        np.testing.assert_array_equal(a, b)
        np.testing.assert_array_equal(np.signbit(a) | np.isnan(a), np.signbit(b) | np.isnan(b))


def assert_close(found, expected, dtype, steps=4):
    tolerance = steps * float(ml_dtypes.finfo(dtype).eps) * np.max(np.abs(expected))
    assert found.dtype == dtype
    np.testing.assert_allclose(np.asarray(found, np.float64), expected, rtol=0, atol=tolerance)


def every_number(dtype):
    return np.arange(2**16, dtype=np.uint16).view(dtype)


@each_dtype
def test_conversions_of_every_number_and_of_those_at_and_beside_each_tie(dtype):
    def f(half, single, double):
        return half.astype(np.float32), single.astype(dtype), single.astype(dtype).astype("f8"), double.astype(dtype)

    with np.errstate(all="ignore"):
        exact = every_number(dtype).astype(np.float64)
        ties = np.append((exact[1:] + exact[:-1]) / 2, [65520, -65520, 1e300, 1e-300, 3.4e38])
        single, double = (
            np.concatenate([exact.astype(own), x := ties.astype(own), np.nextafter(x, 0), np.nextafter(x, 2 * x)])
            for own in (np.float32, np.float64)
        )
        expected = f(every_number(dtype), single, double)
    assert_same_bits(natively(f, every_number(dtype), single, double), expected)


@each_dtype
def test_each_operation_is_rounded_as_numpy_rounds_it(dtype):
    def f(x, y, rate):
        z = (x * y + 0.1) / (y - rate) - np.sqrt(abs(x))
        return z, np.where(x > y, -z, 2), z.astype(np.float32) + 1, (x + 1) - x, np.nextafter(x, y).astype("f4") * 2

    x = every_number(dtype)
    y = np.random.default_rng(0).permutation(x)
    with np.errstate(all="ignore"):
        assert_same_bits(fg.jit(f, strict=True)(x, y, 0.3), f(x, y, 0.3))


@each_dtype
def test_sums_are_taken_in_float32(dtype):
    def f(x):
        table = np.zeros(2, dtype)
        np.add.at(table, np.zeros(len(x), int), x[:, 0])
        return np.sum(x, 0), 4096 * np.mean(x), np.cumsum(x, 0)[-1], np.dot(x.T, x), table[0]

    x = np.ones((4096, 2), dtype)
    for results in (natively(f, x), fg.vjp(f, x)[0]):
        assert all(y.dtype == dtype and np.all(y == 4096) for y in results)


@each_dtype
def test_a_loop_with_a_branch_and_writes_has_pythons_values_and_a_close_gradient(dtype):
    def f(w, x):
        h, out = x[0], np.zeros(x.shape, x.dtype)
        for i in range(len(x)):
            h = np.dot(w, h) * 0.5 + x[i] if x[i, 0] > 0 else h * h
            out[i] = h
        return np.sum(out[-1] * out[2]), out

    rng = np.random.default_rng(0)
    w, x = (rng.uniform(-0.5, 0.5, shape).astype(dtype) for shape in ((3, 3), (12, 3)))
    differentiated = fg.grad(f, (0, 1), has_aux=True)
    exact, _ = differentiated(w.astype(float), x.astype(float))
    for gradients, out in (natively(differentiated, w, x), differentiated(w, x)):
        assert_same_bits(out, f(w, x)[1])
        for found, expected in zip(gradients, exact, strict=True):
            assert_close(found, expected, dtype)


@each_dtype
def test_vmap_jvp_checkpoint_and_closed_over_arrays(dtype):
    table = np.linspace(0.5, 1, 5).astype(dtype)

    def halvings(x):
        while np.max(x) > 0.25:
            x = x * 0.5
        return fg.checkpoint(lambda y: np.sum(np.tanh(y * table.astype(x.dtype))))(x)

    def f(xs):
        return fg.vmap(fg.grad(halvings))(xs), fg.jvp(halvings, (xs[0],), (xs[1],))[1]

    xs = np.random.default_rng(0).uniform(0, 3, (4, 5)).astype(dtype)
    compiled = fg.jit(f, strict=True)
    for _ in range(2):
        for found, expected in zip(compiled(xs), f(xs.astype(float)), strict=True):
            assert_close(found, expected, dtype)
        table[0] = 2


@each_dtype
def test_scalars_checks_and_callbacks_keep_the_dtype(dtype):
    seen = []

    @fg.jit(strict=True)
    def f(x):
        fg.debug.check(x < 2, "{} is too large", x)
        fg.debug.callback(seen.append, x * 3)
        return x + 1

    assert_same_bits([f(dtype(0.1)), f(dtype(0.5)), seen], [dtype(0.1) + 1, dtype(1.5), dtype(0.1) * 3, dtype(1.5)])
    with pytest.raises(ValueError, match=r"2\.5 is too large"):
        f(dtype(2.5))


def test_products_of_bfloat16_have_numpys_dtypes():
    def f(x):
        return x @ x, np.dot(x, x), np.tensordot(x, x), np.vecdot(x, x), np.clip(x, 0, 1), x + x.astype(np.float16)

    x = np.array([[1, 2], [3, -1]], ml_dtypes.bfloat16)
    assert_same_bits(natively(f, x), f(x))


def test_a_gradient_underflows_in_float16_whether_compiled_or_not():
    slope = fg.grad(lambda x, scale: np.sum((x.astype(np.float16) * 1e-4).astype(np.float32)) * 1e-4 * scale)
    for f in (slope, fg.jit(slope)):
        assert f(np.ones(1, np.float32), 1.0) == 0
        np.testing.assert_allclose(f(np.ones(1, np.float32), 2.0**14) / 2**14, 1e-8, rtol=2e-3)


@each_dtype
def test_sums_into_a_part_are_rounded_each_time(dtype):
    def f(x, places):
        total = np.zeros(3, dtype)
        for i in range(len(x)):
            total[1:] += x[i]
            np.add.at(total, places[i], x[i])
        return total

    x, places = np.random.default_rng(0).uniform(0, 9, 50).astype(dtype), np.arange(50) % 3
    assert_same_bits(natively(f, x, places), f(x, places))
