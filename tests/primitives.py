"""The table of primitives that both targets are checked on."""

import numpy as np

from flatgrad.ad.primitives.elementwise import TABLE

rng = np.random.default_rng(0)
A, B, V = rng.uniform(0.2, 0.9, (3, 5)), rng.uniform(0.2, 0.9, (5, 4)), rng.uniform(0.2, 0.9, 5)
Z = A + 1j * A[::-1]
UFUNCS = [row.function for row in TABLE.values() if isinstance(row.function, np.ufunc)]


def edit(x, index, new):
    x = x.copy()
    x[index] = new
    return x


def add_at(x, index, new):
    x = x.copy()
    np.add.at(x, index, new)
    return x


CASES = {
    "reshape": (lambda a: a.T.reshape(3, 5), A),
    "transpose": (lambda a: a.reshape(3, 1, 5).transpose(2, 0, 1), A),
    "broadcast": (lambda v: np.broadcast_to(v[:, None], (2, 5, 3)), V),
    "sum": (lambda a: (a.sum(), a.sum(0), a.sum(1, keepdims=True)), A),
    "max": (lambda a: (a.max(), a.max(0), a.max(1)), A),
    "min": (lambda a: (a.min(), a.min(0), a.min(1)), A),
    "prod": (lambda a: (a.prod(), a.prod(0), a.prod(1)), A),
    "argmax": (lambda a: (a[:, a.argmax(1)], a[a.argmin(0)]), A),
    "concatenate": (lambda a, b: (np.concatenate([a, b.T]), np.concatenate([a, a * a], 1)), A, B),
    "slice": (lambda a: (a[1], a[::-1, 1:4:2], a[2, 3], a[:0]), A),
    "update": (lambda a, v: (edit(a, 1, v), edit(a, (slice(None), slice(4, 1, -1)), v[:3])), A, V),
    "gather": (lambda a, i: (a[i], a[:, i], a[i, i], a[i[0]]), A, np.array([2, -1, 0, 2])),
    "scatter": (lambda a, v, i: (edit(a, (i, i), v[:4]), add_at(a, i, v)), A, V, np.array([2, -1, 0, 2])),
    "matmul": (lambda a, b, v: (a @ b, a @ v, v @ b, v @ v, a.reshape(3, 1, 5) @ a.reshape(3, 5, 1)), A, B, V),
    "where": (lambda a, v: np.where(a > v, a * a, v), A, V),
    "cast": (lambda a: (a.astype(complex), (7 * a).astype(int), a.astype(bool)), A),
    "real and imag": (lambda z: (z.real * z.imag, z.conj()), Z),
    "complex matmul": (lambda z, b: z @ b @ z[:, :4].T, Z, B),
    "complex reductions": (lambda z: (z.sum(0), z.prod(1), z.mean()), Z),
}


def operands(ufunc, x):
    return (x + 1,) if ufunc is np.arccosh else (x, x[0, ::-1] * 0.77)[: ufunc.nin]


def has_loop(ufunc, dtype):
    return any(signature.startswith(np.dtype(dtype).char * ufunc.nin + "-") for signature in ufunc.types)


def awkward(dtype):
    dtype = np.dtype(dtype)
    if dtype.kind in "iu":
        info = np.iinfo(dtype)
        small = np.array([0, 1, 2, 3, 7, 64, 100, -1, -2, -7]).astype(dtype)
        return np.concatenate([small, np.array([info.max, info.min, info.max - 1], dtype)])
    huge = 1e4 if dtype == np.float16 else 1e30
    values = np.array([0, -0.0, 1, -1, 0.5, -0.25, 2, 3, -7.5, 30, 1 / huge, huge, np.inf, -np.inf, np.nan])
    return (values[2:10] * (1 + 0.5j) if dtype.kind == "c" else values).astype(dtype)


DTYPES = ["?", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", "f4", "f8", "c8", "c16"]


def check_awkward_values(dtype, compiled):
    """``compiled(f)`` gives NumPy's result for every ufunc, on every pair of awkward values."""
    x = awkward(dtype)
    ufuncs = [u for u in UFUNCS if has_loop(u, dtype) and not (u is np.power and x.dtype.kind == "i")]

    def apply_all(a, b):
        return [u(*(a, b)[: u.nin]) for u in ufuncs]

    with np.errstate(all="ignore"):
        for ufunc, found, expected in zip(
            ufuncs, compiled(apply_all)(x[:, None], x), apply_all(x[:, None], x), strict=True
        ):
            assert found.dtype == expected.dtype, ufunc
            if ufunc is np.power and dtype == "c8":  # NumPy's own is off by 70 ulp in single precision
                expected = np.power(x[:, None], x, dtype="c16").astype(dtype)
            if expected.dtype.kind in "fc":
                np.testing.assert_allclose(found, expected, rtol=16 * np.finfo(dtype).eps, err_msg=str(ufunc))
            else:
                np.testing.assert_array_equal(found, expected, err_msg=str(ufunc))
