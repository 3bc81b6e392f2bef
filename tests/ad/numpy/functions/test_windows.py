"""Sliding windows, which are views whose elements overlap. The oracles are NumPy and finite differences."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view as windows
from oracles import assert_same, check_compiled, check_derivatives, check_everything

import flatgrad as fg

RNG = np.random.default_rng(0)
X = RNG.normal(size=(5, 24, 3))


def copy_written(x):
    own = windows(x * 2, 3, 1).copy()
    own[:, 1] = 0
    own[:, :, :, 0] *= x[0, 0, 0]
    return own


def base_written(x):
    y = x * 2
    view = windows(y, 3, 1)
    before = view * 1
    y[:, 1:-1] = view.sum(-1)
    return before + view


def carried(x):
    w = windows(x * 1, 2, 1)[:, :, :, ::1] + 0
    for i in range(300):
        w[0, i % 20] += np.sin(w[1, i % 20]) / 100
    return w


def one_at_a_time(x):
    total = 0.0
    for w in windows(np.tile(x.ravel(), 2), 4):
        total = 0.5 * total + w[0] * w[3]
    return total


CASES = {
    "two axes": lambda x: windows(x, (2, 5), (0, 1)),
    "axes out of order": lambda x: windows(x, (2, 3), (2, 0)),
    "one axis twice": lambda x: windows(x, (2, 2, 3), (1, 0, 1))[1:, ::2],
    "strided and dilated": lambda x: windows(x, (3, 5), (0, 1))[::2, 1::3, 1:, :, ::2][:, 1:],
    "wide": lambda x: windows(x, 20, 1)[:, ::2].mean(-1),
    "backwards": lambda x: windows(x[:, ::-1], 4, 1)[:, ::-2, :, ::-1],
    "picked": lambda x: (windows(x, 4, 1)[1, :, :, 2], windows(x, 4, 1)[:, [3, 3, 0]]),
    "empty": lambda x: (windows(x, 0, 1).sum(-1), windows(x, 3, 1)[:, 5:2].sum(1)),
    "a product of rows that overlap": lambda x: windows(x.ravel(), 40) @ x.ravel()[:40],
    "einsum": lambda x: np.einsum("nwcj,jco->nwo", windows(x, 5, 1), x[:, :3]),
    "tensordot": lambda x: np.tensordot(x[:, :3], windows(x, 5, 1), ([1, 0], [2, 3])),
    "a copy is written": copy_written,
    "the base is written": base_written,
    "carried": carried,
    "one at a time": one_at_a_time,
}


@pytest.mark.sampled
@pytest.mark.parametrize("name", CASES)
def test_windows(name):
    if name in ("carried", "one at a time"):
        check_compiled(CASES[name], (X,))
    else:
        check_everything(CASES[name], X, order=1)


def test_second_derivatives():
    check_derivatives(lambda x: windows(x, (2, 17), (0, 1))[:, ::2] ** 3, (X,), order=2)


def test_in_lanes():
    def settle(x, limit):
        while x.sum() < limit:
            x = x + 0.1 + np.pad(windows(x, 3).prod(-1) ** 2 / 10, 1)
        return x.sum()

    xs, limits = RNG.uniform(0, 0.3, (70, 6)), RNG.uniform(2, 4, 70)
    assert_same(fg.jit(fg.vmap(fg.grad(settle)))(xs, limits), np.array([*map(fg.grad(settle), xs, limits)]))


@pytest.mark.parametrize("stride", [1, 2])
def test_a_large_convolution_never_holds_all_its_patches(stride):
    def loss(x, w):
        patches = windows(x, (5, 5), (1, 2))[:, ::stride, ::stride]
        return np.sum(np.tanh(np.einsum("nhwcij,ijco->nhwo", patches, w, optimize=True)))

    x, w = RNG.normal(size=(32, 36, 36, 8)), RNG.normal(size=(5, 5, 8, 16)) / 20
    both = fg.jit(fg.value_and_grad(loss, (0, 1)))
    assert_same(both(x, w), fg.value_and_grad(loss, (0, 1))(x, w), rtol=1e-9)
    assert both.explain(x, w).memory < windows(x, (5, 5), (1, 2))[:, ::stride, ::stride].nbytes / 2
