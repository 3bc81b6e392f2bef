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
