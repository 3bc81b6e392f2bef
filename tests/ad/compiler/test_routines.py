"""The hand-written transforms, sorts and searches, at the sizes where they change their method."""

import numpy as np
import pytest
import scipy.fft

import flatgrad as fg

rng = np.random.default_rng(0)
ROWS = [(1, 1), (3, 2), (1, 6), (17, 7), (33, 30), (16, 64), (7, 210), (1, 128), (2, 686), (1, 945), (6, 4096), (2, 22)]
COLUMNS = [(1, 6), (2, 35, 9), (12, 3, 11), (64, 33)]


def noise(shape, dtype):
    parts = rng.standard_normal((2, *shape))
    return (parts[0] + 1j * parts[1] if np.dtype(dtype).kind == "c" else parts[0]).astype(dtype)


def transforms(module, signals, norm):
    rows, columns = signals
    found = [f(z, norm=norm) for z in rows for f in (module.fft, module.ifft)]
    found += [module.rfft(z.real, norm=norm) for z in rows]
    found += [module.irfft(z, z.shape[-1], norm=norm) for z in rows]
    return found + [f(z, axis=-2, norm=norm) for z in columns for f in (module.fft, module.ifft)]


@pytest.mark.parametrize(("dtype", "norm"), [("F", "backward"), ("D", "ortho")])
def test_transforms_are_right_to_rounding(dtype, norm):
    signals = [[noise(shape, dtype) for shape in shapes] for shapes in (ROWS, COLUMNS)]
    found = fg.jit(lambda signals: transforms(np.fft, signals, norm), strict=True)(signals)
    expected = transforms(scipy.fft, fg.tree.map(np.clongdouble, signals), norm)
    for ours, exact in zip(found, expected, strict=True):
        assert ours.shape == exact.shape
        assert np.linalg.norm(ours - exact) <= 2.5 * np.finfo(dtype).eps * np.linalg.norm(exact)


def test_a_signal_that_is_not_finite_leaves_its_neighbours_alone():
    x = noise((9, 9), float)[:, :8].copy()
    x[4, 1] = np.nan
    np.testing.assert_allclose(np.delete(fg.jit(np.fft.rfft)(x), 4, 0), np.fft.rfft(np.delete(x, 4, 0)), atol=1e-14)


def test_derivatives_of_a_transform_along_columns():
    weights = noise((10, 7), complex)
    fg.check_grads(
        fg.jit(lambda x: np.abs(np.fft.ifft(np.fft.fft(x, 10, 0) * weights, axis=0)) ** 2), (noise((8, 7), float),)
    )


def awkward(shape, dtype):
    """Rows with many ties, with every special value, and with numbers that differ only in their last bits."""
    if np.dtype(dtype).kind == "b":
        return rng.random((3, *shape)) < 0.5
    if np.dtype(dtype).kind != "f":
        limits = np.iinfo(dtype)
        specials = np.array([limits.min, limits.min + 1, 0, 1, limits.max - 1, limits.max], dtype)
        return np.stack([rng.choice(specials, shape), *rng.integers(limits.min, limits.max, (2, *shape), dtype)])
    specials = [np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, 1.0, -1.0, np.finfo(dtype).smallest_subnormal]
    close = rng.choice([-3, 1], shape) * (1 + np.finfo(dtype).eps * rng.integers(200, size=shape))
    return np.stack([rng.choice(specials, shape), close, rng.standard_normal(shape)]).astype(dtype)


DTYPES = pytest.mark.parametrize("dtype", ["d", "f", "q", "Q", "b", "?"])


@pytest.mark.sampled
@DTYPES
def test_sorts_are_stable(dtype):
    arrays = [awkward((n,), dtype) for n in (1, 5, 16, 17, 64, 300, 9000)]
    found = fg.jit(lambda arrays: [np.argsort(x) for x in arrays], strict=True)(arrays)
    for x, order in zip(arrays, found, strict=True):
        np.testing.assert_array_equal(order, np.argsort(x, kind="stable"))


def test_a_long_uncompiled_sort_is_stable():
    x = awkward((5000,), float)
    np.testing.assert_array_equal(fg.vmap(np.argsort)(x), np.argsort(x, kind="stable"))


@DTYPES
def test_extremes_are_the_first(dtype):
    arrays = [awkward((20, n), dtype) for n in (1, 9, 128, 700)]
    for x in arrays if dtype in "fd" else ():
        x[2, np.arange(10), rng.integers(x.shape[-1], size=10)] = np.nan

    def positions(arrays):
        return [f(x, -1) for x in arrays for f in (np.argmax, np.argmin)]

    np.testing.assert_array_equal(fg.jit(positions, strict=True)(arrays), positions(arrays))


@DTYPES
def test_searches(dtype):
    even = np.linspace(0, 100, 51).astype(dtype)
    tables = [np.sort(row) for n in (0, 1, 40) for row in awkward((n,), dtype)] + [even]
    values = np.concatenate([rng.uniform(0, 110, 301).astype(dtype), even, awkward((50,), dtype).ravel()])

    def positions(tables, values):
        return [np.searchsorted(table, values, side) for table in tables for side in ("left", "right")]

    compiled = fg.jit(positions, strict=True)
    for given in (values, np.sort(values), values[::-1]):
        np.testing.assert_array_equal(compiled(tables, given), positions(tables, given))


@pytest.mark.sampled
@pytest.mark.parametrize("dtype", [float, complex])
def test_the_pullback_of_a_large_cholesky_factor_is_the_transpose_of_its_tangent(dtype):
    root, tangent, cotangent = noise((3, 490, 490), dtype)
    a = root @ root.conj().T + 490 * np.eye(490)
    pushed, pulled = fg.jvp(np.linalg.cholesky, (a,), (tangent,))[1], fg.vjp(np.linalg.cholesky, a)[1](cotangent)[0]
    np.testing.assert_allclose(np.vdot(pulled, tangent).real, np.vdot(cotangent, pushed).real, rtol=1e-11)
