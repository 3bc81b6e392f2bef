"""A device or library that misbehaves gives an error or a slower fallback, and never a hang or a wrong result."""

import ctypes
import warnings

import numpy as np
import pytest
from oracles import assert_same

import flatgrad as fg
from flatgrad.ad.compiler.cuda import libraries, self_tests

pytestmark = pytest.mark.cuda
A = np.random.default_rng(0).normal(size=(300, 300)) / 17


@pytest.fixture
def untried(monkeypatch):
    """No feature has been self-tested yet."""
    monkeypatch.setattr(self_tests, "_passed", {})


def layer(a):
    return np.tanh(a @ a) @ a


def layers(a, n):
    return fg.fori_loop(0, n, lambda i, y: np.tanh(y @ a), a)


@pytest.mark.parametrize("size", [3, 5000], ids=["in a kernel", "in a graph"])
def test_a_fault_in_a_loop_is_raised(simulated, monkeypatch, size):
    f, x = fg.jit(lambda x, n: fg.fori_loop(0, n, lambda i, y: np.cos(y), x)), fg.to_gpu(np.ones(size))
    f(x, 1)
    monkeypatch.setattr(simulated, "fault", 700)
    with pytest.raises(RuntimeError, match="cudaErrorIllegalAddress"):
        f(x, 2)


def test_a_fault_in_a_self_test_is_raised(simulated, monkeypatch, untried):
    f, x = fg.jit(layers), fg.to_gpu(A)
    monkeypatch.setattr(simulated, "fault", 700)
    with pytest.raises(RuntimeError, match="cudaErrorIllegalAddress"):
        f(x, 2)


@pytest.mark.parametrize(("f", "args", "count"), [(layer, (), 1), (layers, (3,), 2)], ids=["straight", "in a loop"])
def test_a_library_that_cannot_be_captured_is_launched_by_the_host(simulated, monkeypatch, f, args, count):
    fg.jit(lambda *own: f(*own))(fg.to_gpu(A), *args)  # the self-tests are passed
    monkeypatch.setattr(libraries.load("cublas"), "refuses_capture", True)
    jitted, x = fg.jit(f), fg.to_gpu(A)
    with pytest.warns(UserWarning, match=r"cublasDgemm\w+ failed with status 13\), so the host launches") as caught:
        for _ in range(6):
            assert_same(jitted(x, *args).get(), f(A, *args))
    assert len(caught) <= count


@pytest.mark.parametrize(
    ("f", "library", "function", "feature"),
    [
        (np.fft.rfft, "cufft", "cufftExecD2Z", self_tests.TRANSFORMS),
        (layer, "cublas", "cublasDgemmStridedBatched", self_tests.PRODUCTS),
    ],
)
@pytest.mark.parametrize("is_only_in_graphs", [False, True])
def test_a_library_that_gives_wrong_results_is_given_up(
    simulated, monkeypatch, untried, f, library, function, feature, is_only_in_graphs
):
    sound = getattr(libraries.load(library), function)

    def broken(*arguments):
        return sound(*arguments) if is_only_in_graphs and simulated.get_current_stream().captured is None else 0

    monkeypatch.setitem(vars(libraries.load(library)), function, broken)
    jitted = fg.jit(lambda a: f(a))
    with warnings.catch_warnings(record=True, action="always") as caught:
        for _ in range(3):
            assert_same(jitted(fg.to_gpu(A)).get(), f(A))
    assert f"{feature} failed their self-test on this GPU (wrong results)" in str(caught[0].message)


def test_a_size_that_a_library_would_cut_is_refused(simulated):
    with pytest.raises(libraries.LibraryError, match="cufftPlanMany takes sizes of 32 bits, which 2147483648 exceeds"):
        libraries.call("cufft", "PlanMany", ctypes.byref(ctypes.c_int()), 1, None, None, 1, 0, None, 1, 0, 0x69, 2**31)
