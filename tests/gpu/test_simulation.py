"""The simulated device notices the faults that it is trusted to notice."""

import numpy as np
import pytest

pytestmark = pytest.mark.cuda
NEIGHBOURS = """
#define FG_GLOBAL extern "C" __global__
FG_GLOBAL void pass(float *x, long long distance) {
  __shared__ float row[64];
  unsigned own = threadIdx.x, other = own + distance;
  row[own] = x[own];
  %s;
  x[own] = row[other < 64 ? other : own];
}
"""


def is_passed_on(simulated, monkeypatch, barrier, distance, backwards):
    monkeypatch.setattr(simulated, "backwards", backwards)
    x, own = simulated.asarray(np.arange(64, dtype="f4")), np.arange(64)
    kernel = simulated.RawModule(NEIGHBOURS % barrier, ()).get_function("pass")
    kernel((1,), (64,), (np.uint64(x.data.ptr), np.uint64(distance % 2**64)))
    return np.array_equal(x.get(), np.where(np.isin(own + distance, own), own + distance, own))


@pytest.mark.parametrize("distance", [1, -1])
@pytest.mark.parametrize(("barrier", "sound_orders"), [("__syncthreads()", 2), ("__syncwarp()", 1), ("", 1)])
def test_a_missing_barrier_shows_in_one_order(simulated, monkeypatch, barrier, sound_orders, distance):
    assert sum(is_passed_on(simulated, monkeypatch, barrier, distance, order) for order in (0, 1)) == sound_orders


@pytest.mark.parametrize(
    "barrier",
    ["if (own < 40) __syncthreads()", "if (own != 3) __syncwarp()", "if (own) __syncthreads();\nelse __syncthreads()"],
)
def test_a_barrier_that_not_all_reach_is_an_error(simulated, monkeypatch, barrier):
    with pytest.raises(AssertionError, match="not all threads reach"):
        is_passed_on(simulated, monkeypatch, barrier, 1, True)
    assert is_passed_on(simulated, monkeypatch, "__syncthreads()", 1, True)


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("*x *= *x", "undefined integer arithmetic"),
        ("*x = 1 << *x", "undefined integer arithmetic"),
        ("*(double *)(x + 1) = 1", "a misaligned access"),
    ],
)
def test_what_only_a_cpu_forgives_is_an_error(simulated, statement, message):
    code = f'#define FG_GLOBAL extern "C" __global__\nFG_GLOBAL void f(int *x) {{\n{statement};\n}}'
    x = simulated.empty(4, "i4")
    x.fill(50_000)
    with pytest.raises(AssertionError, match=message):
        simulated.RawModule(code, ()).get_function("f")((1,), (1,), (np.uint64(x.data.ptr),))


REFUSED = {
    "a tuple of indices": lambda x: np.add.at(x, (x.argmax(0),), 1),
    "a keyword": lambda x: np.sum(x, initial=1),
    "a function": lambda x: np.linalg.svdvals(x),
    "a reduction": lambda x: np.maximum.reduce(x),
    "a loop": lambda x: np.sin(x.astype("g")),
    "an array of the host": lambda x: x.__setitem__(0, np.ones(3)),
    "a method": lambda x: x.setflags(write=False),
}


@pytest.mark.parametrize("name", REFUSED)
def test_it_refuses_what_cupy_does(simulated, name):
    with pytest.raises((TypeError, ValueError, NotImplementedError, AttributeError)):
        REFUSED[name](simulated.ones((3, 3)))


@pytest.mark.parametrize(
    "action",
    [
        lambda xp, x: x.get(),
        lambda xp, x: x + 1,
        lambda xp, x: x[[0, 1]],
        lambda xp, x: x.__setitem__(0, 1),
        lambda xp, x: xp.empty(3),
        lambda xp, x: xp.asarray([1.0]),
        lambda xp, x: xp.cuda.get_current_stream().synchronize(),
        lambda xp, x: xp.cuda.get_current_stream().done,
        lambda xp, x: xp.RawModule("", ()),
    ],
)
def test_a_capture_allows_only_launches_and_views(simulated, action):
    x = simulated.ones(3)
    with simulated.cuda.Stream() as stream:
        stream.begin_capture()
        assert x[1:].reshape(2, 1).shape == (2, 1)
        with pytest.raises(AssertionError, match="during a capture"):
            action(simulated, x)
