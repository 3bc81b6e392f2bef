"""What is recorded for a GPU, with chunks so small that these arrays take several of each width. NumPy runs it."""

import numpy as np
import pytest
from as_written import recorded
from oracles import assert_same

import flatgrad as fg
from flatgrad.ad.compiler import target
from flatgrad.ad.compiler.graph.sweeps import chunks
from flatgrad.ad.numpy.boundary import to_user
from flatgrad.ad.numpy.extents.lengths import sweep

from .test_extents import CASES, A


def repeated(a, i):
    a[0][(a[1, : i + 1] * 3).astype(int)] = np.sin(a[2, : i + 1])
    a[::-2, :i] = a[:3, :i] ** 2
    return a


def other_dtypes(a, i):
    flags, counts = a > 0.5, (a * 100).astype(np.int8)
    flags[:i] = ~flags[5 - i :]
    counts[i:, :i] += 3
    z = a * (1 + 2j)
    z[a > 0.1 * i] *= 1j
    return flags * counts + z.imag + flags[:i].any() + flags[i:].all() + counts[: i + 1].max()


def zeros(a, i):
    a[0, :i] = -0.0 * a[1, :i]
    return np.signbit(a) * a[2]


ALL = CASES | {f.__name__: f for f in (repeated, other_dtypes, zeros)}


@pytest.fixture(autouse=True, params=[(2, 7, 2), (1, 2**10, 2)], ids=["several wide", "one wide"])
def small_chunks(request, monkeypatch):
    for name, size in zip(("_NARROW", "_WIDE", "_EMPTIEST"), request.param, strict=True):
        monkeypatch.setattr(chunks, name, size)
    monkeypatch.setattr(chunks, "FEWEST", 2)
    monkeypatch.setattr(chunks, "SMALL_IN_LOOP", 1)


def for_gpu(f):
    def call(*args):
        with target.aiming_at(target.GPU):
            return recorded(f)(*args)

    return call


@pytest.mark.parametrize("name", ALL)
@pytest.mark.sampled
def test_each_length(name):
    def f(a, i):
        return ALL[name](a * 1.0, i % 5)

    both = fg.value_and_grad(lambda a, i: sum(np.sum(np.sin(y)) for y in fg.tree.leaves(f(a, i))))
    for i in (0, 2, 4):
        assert_same(for_gpu(f)(A, i), f(A, i), rtol=1e-12)
    assert_same(for_gpu(both)(A, 3), both(A, 3), rtol=1e-10, atol=1e-12)


@pytest.mark.parametrize("name", ["update", "masks", "repeated"])
def test_second_derivatives_and_batches(name):
    def f(a, i):
        return np.sum(np.sin(ALL[name](a * 1.0, i % 5)))

    def curvature(a, i):
        return fg.jvp(lambda a: fg.grad(f)(a, i), (a,), (A.T,))[1]

    assert_same(for_gpu(curvature)(A, 2), curvature(A, 2), rtol=1e-10, atol=1e-12)
    batch = for_gpu(lambda a, i: fg.vmap(fg.grad(f))(a, i))(np.stack([A, A.T]), np.array([1, 3]))
    assert_same(batch, np.stack([fg.grad(f)(A, 1), fg.grad(f)(A.T, 3)]), rtol=1e-10, atol=1e-12)


def test_spare_lanes_add_no_nan_to_a_gradient():
    x = np.array([-1.0, 4.0, 0.0, np.nan, 1.0, -np.inf, 16.0])
    found = for_gpu(fg.grad(lambda x: np.sqrt(x[x > 0]).sum()))(x)
    np.testing.assert_array_equal(found, [0, 0.25, 0, 0, 0.5, 0, 0.125])


def test_tied_maxima_of_a_chunk_share_the_gradient(monkeypatch):
    monkeypatch.setattr(chunks, "_NARROW", 128)
    x = np.array([1.0, 0, 1, 0, 1, 0, 2])
    np.testing.assert_allclose(for_gpu(fg.grad(lambda x, i: x[:i].max()))(x, 5), [1 / 3, 0] * 3 + [0])


@pytest.mark.parametrize("count", [0, 1, 200, 2000, 6250, 6251, 50_000])
def test_the_lanes_follow_the_true_length(monkeypatch, count):
    def lanes(x, i):
        runs = chunks.Chunked(lambda k: [k], sweep(x[:i].lengths)).runs()
        return to_user(sum(run.iterations * run.width for run in runs))

    monkeypatch.undo()
    assert count <= for_gpu(lanes)(np.ones(50_000), count) <= max(8 * count, 128)


def test_a_bad_index_names_the_first_and_no_batch_element():
    with pytest.raises(IndexError, match=r"index 7 is out of bounds for axis 0 with size 5$"):
        for_gpu(lambda a, at: a[0][at[at > 0]].sum())(A, np.array([0, 1, 7, 0, 9, 2]))
