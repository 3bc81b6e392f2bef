"""Arrays of run-time length, against NumPy at each length."""

import numpy as np
import pytest
from as_written import check, recorded
from oracles import assert_same
from ways import compiles, falls_back

import flatgrad as fg

A = np.random.default_rng(0).uniform(0.1, 1, (5, 5))


def update(a, i):
    a[i + 1 :, i] /= a[i, i]
    a[i + 1 :, i + 1 :] -= np.outer(a[i + 1 :, i], a[i, i + 1 :])
    return a


def overlap(a, i):
    a[0, 1 : i + 1] = a[0, :i]
    a[1, :i] += np.flip(a[1, :i])
    a[i:, 2] = a[2, i:] = 2.0
    a[:i] *= a[4]
    return a


def temporary(a, i):
    v = a[i:, 0].copy()
    v[0] += np.linalg.norm(v)
    v /= 2
    tail = v[1:]
    tail *= 3
    return v @ a[i:]


def masks(a, i):
    chosen = a[i] > 0.4
    a[0][chosen] = np.sin(a[1][chosen])
    a[a > 0.8] *= 0.5
    (at,) = np.where(chosen)
    rows, columns = np.nonzero(a < 0.3)
    return a[at, 2].sum() + a[chosen].sum(0) + a[:, chosen].var(1) + a[rows, columns].sum() + len(at) + a


def made(a, i):
    y = np.zeros(i + 1)
    y[i] = a[0, 0]
    return (y + np.arange(i + 1)) @ a[: i + 1]


def carried(a, i):
    y = a[0]
    for k in range(i):
        y = y[y > 0.1 * k]
    return y.sum() + y.size


def tables(a, i):
    times, at = np.cumsum(a[0])[: i + 1], np.array([-1, 0.7, 0.93, 1.2, 9])
    inside = np.interp(at, times, a[1, : i + 1]) + np.interp(a[3, 0], times, a[2, : i + 1], left=2.0, right=a[4, 4])
    places = np.searchsorted(times, at) + np.searchsorted(times, times[-1], side="right")
    return inside + places + np.interp(a[2, :i], np.arange(5) / 4, a[3]).sum()


CASES = {
    "tables": tables,
    "order": lambda a, i: np.sort(a[0, i:]) @ a[1, i:] + np.median(a[2, : i + 1]) + np.median(a[2:][a[2:] > i / 9]),
    "reductions": lambda a, i: [f(a[: i + 1]) for f in (np.sum, np.prod, np.mean, np.std, np.max, np.min)],
    "other reductions": lambda a, i: [
        np.bitwise_and.reduce((a[0] * 9 + 240).astype("u1")[:i]) * a[0, 0],
        *(ufunc.reduce(a[1, : i + 1]) for ufunc in (np.fmin, np.logaddexp, np.hypot)),
    ],
    "along axes": lambda a, i: a[:i].sum(0) + a[i:, : i + 1].mean(1).sum() + a[:, i:].max(1, keepdims=True),
    "slices": lambda a, i: [a[0, s].sum() for s in (slice(-i), slice(i, 1, -1), slice(None, i, 2), slice(i - 3, 9))],
    "elementwise": lambda a, i: np.where(a[0, :i] > 0.5, np.exp(a[1, :i]), 1 - a[:i, 2].clip(0, 0.5)).sum(),
    "broadcasts": lambda a, i: (
        (a[:i, None, 0] * a[0, i:] + a[1, 4 : 5 + i]).sum() + (a[0, i : i + i * 0 + 1] * a).sum()
    ),
    "products": lambda a, i: a[:, :i] @ a[:i] + np.dot(a[0, :i], a[:i, 1]) + (a[:i, :i].T @ a[:i, 0]).sum(),
    "elements": lambda a, i: a[0, i:][0] + a[: i + 1][-1] + a[1, i:][a[1, i:].argmax()] + sum(y for y in a[2, :i]),
    "others": lambda a, i: np.cumsum(a[0, i:]) @ a[1, i:] + np.diff(a[0, :i]).sum() + np.trapezoid(a[1, i:]),
    "joined": lambda a, i: np.concatenate([a[0, :i], [1.0], a[1, i + 1 :]]) * a[2],
    "questions": lambda a, i: a[0, 0] * (len(a[:i]) + a[i:].shape[0] + (a[0, :i] > 0.5).any() + a[:i, :i].size),
    "window": lambda a, i: np.sort(a[i // 2 : i // 2 + 3, 1]),
    **{f.__name__: f for f in (update, overlap, temporary, masks, made, carried)},
}


@pytest.mark.sampled
@pytest.mark.parametrize("name", CASES)
def test_each_length(name):
    def f(a, i):
        return CASES[name](a * 1.0, i % 5)

    for i in range(5):
        assert_same(recorded(f)(A, i), f(A, i), rtol=1e-12)
    assert_same(fg.jit(f)(A, 3), f(A, 3), rtol=1e-12)
    check(lambda a: f(a, int(a[0, 0] * 0 + 2)), A, order=1 + (name in ("update", "overlap")))


@pytest.mark.parametrize(
    ("f", "error", "message"),
    [
        (lambda a, i: (a[0, :i] + a[0, i:]).sum(), ValueError, "lengths"),
        (lambda a, i: a[0, :i] @ a[0, :1], ValueError, "lengths"),
        (lambda a, i: a[0, :i][2], IndexError, "index 2 is out of bounds"),
        (lambda a, i: a[0, : i - 2].max(), ValueError, "zero-size"),
    ],
)
def test_errors_name_the_line(f, error, message):
    with pytest.raises(error, match=rf"test_extents.py:\d+.*{message}"):
        fg.jit(f)(A, 2)


def test_a_window_that_does_not_fit_is_cut_short_in_python():
    falls_back(lambda a, i: a[0, i + 1 : i + 4], A, 2, match=r"test_extents.py:\d+.*window")


def test_a_function_that_cannot_be_traced_at_any_length_falls_back():
    falls_back(lambda a, i: np.subtract.reduce(a[0, :i]), A, 2, match=r"test_extents.py:\d+.*calls subtract.reduce on")


@pytest.mark.parametrize(
    ("f", "message"),
    [
        (lambda a, i: a[:i], "returns an array whose length is traced, which needs a fixed shape"),
        (lambda a, i: np.linalg.det(a[:i, :i]), r"test_extents.py:\d+ calls det on an array whose length is traced"),
    ],
)
def test_what_needs_a_fixed_shape_is_specialised_on_the_length(f, message):
    with pytest.raises(fg.TraceError, match=message):
        recorded(f)(A, 2)
    assert compiles(f, (A, 2), (A, 3), (A, 2)).compilations == (1 if "returns" in message else 2)


@pytest.mark.parametrize("shape", [(256,), (333,), (3, 300)])
def test_long_masks(shape):
    def f(x, level):
        return np.cumsum(x[x > level]).sum() + np.nonzero(x > level)[-1] @ x[x > level]

    x, both = np.random.default_rng(0).uniform(size=shape), fg.jit(fg.value_and_grad(f))
    for level in (-1.0, 0.5, 0.99, 2.0):
        assert_same(both(x, level), (f(x, level), fg.grad(f)(x, level)), rtol=1e-11)


def test_a_vector_times_rows_of_traced_length():
    def f(a, i):
        products = a[:, 0] @ a[:, i:], a[:i, 1] @ a[:i, i:], a[i:, i:].T @ a[i:, 2], np.arange(19) @ a[:, : i + 1]
        return sum(np.sum(np.sin(y)) for y in products)

    a, both = np.random.default_rng(0).uniform(size=(19, 21)), fg.jit(fg.value_and_grad(f))
    for i in (0, 3, 8, 17, 19):
        assert_same(both(a, i), (f(a, i), fg.grad(f)(a, i)), rtol=1e-11)
