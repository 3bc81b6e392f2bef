"""Work on the rows of large arrays, a block at a time, beside the same work uncompiled."""

import os

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import flatgrad as fg
from flatgrad.ad.compiler.graph import tiles

from .inspecting import graph_of, maps, on_numpy

RNG = np.random.default_rng(0)
PROGRAMS = int(os.environ.get("FLATGRAD_PROGRAMS", 500))


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(tiles, "_LARGE", 2**12)
    monkeypatch.setattr(tiles, "_TILE", 2**13)


def normalised(x):
    centred = x - x.mean(-1, keepdims=True)
    return centred / np.sqrt((centred**2).mean(-1, keepdims=True) + 1e-5)


def softmax(x, axis=-1):
    weights = np.exp(x - x.max(axis, keepdims=True))
    return weights / weights.sum(axis, keepdims=True)


def attention(x, w):
    heads = (normalised(x) @ w).reshape(8, 16, 2, 4).transpose(0, 2, 1, 3)
    return np.sum(np.sin(softmax(heads @ heads.transpose(0, 1, 3, 2)) @ heads))


def messages(x, w):
    senders, receivers = np.arange(len(x)) % 8, np.arange(len(x)) ** 2 % 8
    for _ in range(30):
        total, terms = w / 2, np.tanh((w[senders] - w[receivers]) * x) / len(x)
        np.add.at(total, senders, terms)
        np.add.at(total, receivers, -(terms**2))
        w = total + 0.3 * np.cos(w)
    return np.sum(w**2)


ROW_WISE = {
    "messages": messages,
    "rows": lambda x, w: np.mean(softmax(normalised(x) * w[0]) ** 2),
    "both ways": lambda x, w: np.sum(np.sin(softmax(softmax(x * w[0]) * 9, 0) * x)),
    "pairs": lambda x, w: np.mean(1 / np.sqrt((((x[:, None] - x[None]) * w[1]) ** 2).sum(-1) + 0.1)),
    "turned": lambda x, w: np.max(np.tanh(w @ softmax(x).T).sum(0) * x[:, 2]) + np.sum(softmax(x)[::2, 1:] ** 2),
    "joined": lambda x, w: np.sum(softmax(np.concatenate([np.sin(x), x[:, :3] * w[0, :3]], 1)) ** 3),
    "shifted": lambda x, w: np.sum(softmax(np.tanh(x @ w)[:, 1:] * softmax(x)[:, :-1]) ** 2),
    "attention": attention,
}


@pytest.mark.parametrize(
    ("name", "rows"), [*((name, 128) for name in ROW_WISE), *((name, 1031) for name in ("rows", "turned", "messages"))]
)
def test_rows_by_blocks(name, rows):
    both, args = fg.value_and_grad(ROW_WISE[name], (0, 1)), (RNG.normal(size=(rows, 8)), RNG.normal(size=(8, 8)))
    assert maps(graph_of(both, *args))
    for found, expected in zip(*map(fg.tree.leaves, (fg.jit(both)(*args), both(*args))), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-9, atol=1e-12)


def added(total, places, terms):
    total = total.copy()
    np.add.at(total, places, terms)
    return total


def test_a_total_that_each_block_computes_again_is_added_once():
    def f(x, w, places):
        density = 2 * x
        return added(density, places, (density / density.sum())[:, None] * w)

    args = RNG.random(1024), RNG.normal(size=(1024, 8)), RNG.integers(1024, size=(1024, 8))
    assert maps(graph_of(f, *args))
    np.testing.assert_allclose(fg.jit(f)(*args), f(*args), rtol=1e-12)


def with_column(m, v):
    m = m.copy()
    m[:, 2] = v
    return m


# From a vector along the rows, a matrix, one row and a table of indices to a new vector, matrix or row.
STEPS = [
    (0, lambda v, m, r, at: 2 * v),
    (0, lambda v, m, r, at: v / (1 + np.mean(v**2))),
    (0, lambda v, m, r, at: v + m.mean(1)),
    (0, lambda v, m, r, at: np.max(m * r, 1)),
    (0, lambda v, m, r, at: m @ r / 4),
    (0, lambda v, m, r, at: v + np.tanh(v[at].mean(1))),
    (0, lambda v, m, r, at: added(v, at, m / 4)),
    (0, lambda v, m, r, at: added(v, at[:, ::-1], np.sin(v[:, None] * m))),
    (1, lambda v, m, r, at: np.tanh(v)[:, None] * m),
    (1, lambda v, m, r, at: m - m.mean(0) + r),
    (1, lambda v, m, r, at: m + np.tanh(m[at[:, :4]].mean(1))),
    (1, lambda v, m, r, at: v[at] - m),
    (1, lambda v, m, r, at: np.roll(m, 1, 1) + np.roll(m, 1, 0)),
    (1, lambda v, m, r, at: np.concatenate([m[:, 1:], v[:, None]], 1)),
    (1, lambda v, m, r, at: np.tanh(m @ np.outer(r, r) / 8)),
    (1, lambda v, m, r, at: sliding_window_view(np.pad(m, ((0, 0), (1, 1))), 3, 1) @ r[:3]),
    (1, lambda v, m, r, at: with_column(m, v)),
    (2, lambda v, m, r, at: np.var(m, 0) + r),
    (2, lambda v, m, r, at: v @ m / len(v)),
    (2, lambda v, m, r, at: added(r, at % 8, m / len(v))),
]


def blocks_agree(seed):
    """Says whether any work went by blocks."""
    rng = np.random.default_rng(seed)
    steps = [(*STEPS[rng.integers(len(STEPS))], rng.integers(2, size=3)) for _ in range(rng.integers(3, 9))]
    rows = rng.choice([1024, 1031])
    at, args = rng.integers(rows, size=(rows, 8)), [rng.normal(size=shape) for shape in (rows, (rows, 8), 8)]

    def f(*start):
        made = [[x, x] for x in start]
        for kind, step, ages in steps:
            made[kind].append(step(*(own[-1 - age] for own, age in zip(made, ages.tolist(), strict=True)), at))
        return sum(np.sum(np.sin(own[-1])) for own in made)

    both = fg.value_and_grad(f, (0, 1, 2))
    value, slopes = both(*args)
    rounding = 64 * np.finfo(float).eps * max(np.abs(slope).max() for slope in slopes)
    for found, expected in zip(on_numpy(both, *args), [value, *slopes], strict=True):
        if max(np.abs(found).max(), np.abs(expected).max()) < rounding:
            continue  # its terms cancel, as in the mean of m - m.mean(0), and each way leaves its own rounding
        np.testing.assert_allclose(found, expected, rtol=0, atol=1e-10 * np.abs(expected).max(), err_msg=f"seed {seed}")
    return bool(maps(graph_of(both, *args)))


def test_random_programs_by_blocks():
    assert np.mean([blocks_agree(seed) for seed in range(25)]) >= 0.5


@pytest.mark.slow
def test_many_random_programs_by_blocks():
    assert np.mean([blocks_agree(seed) for seed in range(100, 100 + PROGRAMS)]) >= 0.5
