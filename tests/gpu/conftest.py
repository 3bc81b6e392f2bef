"""Each test here runs twice: on a real device (``-m gpu``) and on the simulated one (``-m cuda``)."""

import sys

import pytest

from flatgrad.ad.compiler.cuda import libraries

_GIVING_UP = "failed their self-test|cannot stay on the GPU|cannot be a CUDA graph"


def pytest_collection_modifyitems(items):
    """A disabled feature would let a test pass on the slower fallback, so its warning is an error unless expected."""
    for item in items:
        if item.path.parent.name == "gpu":
            item.add_marker(pytest.mark.filterwarnings(f"error:.*({_GIVING_UP})"))


@pytest.fixture(
    params=[pytest.param("device", marks=pytest.mark.gpu), pytest.param("simulated", marks=pytest.mark.cuda)]
)
def cupy(request, monkeypatch):
    if request.param == "simulated":
        return request.getfixturevalue("simulated")
    real = pytest.importorskip("cupy", reason="CuPy is not installed")
    if not real.is_available():
        pytest.skip("CuPy finds no CUDA device")
    return real


@pytest.fixture
def in_each_order(cupy, monkeypatch):
    """Calls a function with the simulated threads running forwards, and then backwards."""

    def run(f, *args):
        for backwards in (False, True):
            monkeypatch.setattr(cupy, "backwards", backwards, raising=False)
            yield f(*args)

    return run


@pytest.fixture
def simulated(monkeypatch):
    from gpu import libraries as stand_ins
    from gpu import simulation

    monkeypatch.setitem(sys.modules, "cupy", simulation)
    monkeypatch.setattr(libraries, "load", stand_ins.load)
    simulation.reset()
    return simulation


@pytest.fixture
def compiled_for_gpu():
    """What jit makes of a function for the GPU, without running it."""
    from benchmarks.counting import compiled_for_gpu

    return compiled_for_gpu
