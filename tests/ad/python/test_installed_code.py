"""What installed packages do, and what an error inside one says."""

import functools
import importlib
import itertools
import sys
import time

import numpy as np
import pytest
from ways import LOW, compiles

import flatgrad as fg

SOURCE = """import pickle
def outer(x):
    return inner(x)
def inner(x):
    return pickle.loads(pickle.dumps(x)) ** 2
"""


@pytest.fixture
def package(tmp_path, monkeypatch):
    (folder := tmp_path / "site-packages").mkdir()
    (folder / "furnace.py").write_text(SOURCE)
    monkeypatch.syspath_prepend(folder)
    yield importlib.import_module("furnace")
    del sys.modules["furnace"]


def test_an_error_names_both_lines_and_a_remedy_that_works(package):
    lines = r"furnace.py:5 \(in furnace, from test_installed_code.py:\d+\) "
    with pytest.raises(fg.TraceError, match=lines + ".*To leave furnace as it is.*custom_jvp"):
        fg.grad(lambda x: package.outer(x))(3.0)
    ruled = fg.custom_jvp(package.outer)
    ruled.defjvp(lambda x, t: (ruled(*x), (ruled(x[0] + 1e-6) - ruled(x[0] - 1e-6)) / 2e-6 * t[0]))
    assert fg.grad(ruled)(3.0) == pytest.approx(6) == fg.jit(fg.grad(ruled))(3.0)


def test_clocks_are_read_in_order_on_every_call():
    def f(x):
        start, stamps = time.perf_counter(), []
        for _ in range(50):
            x = np.sin(x)
            stamps.append(time.perf_counter())
        return x, np.array([start, *stamps, time.perf_counter()])

    jitted = fg.jit(f, strict=True)
    for _ in range(3):
        before, (y, stamps), after = time.perf_counter(), jitted(LOW), time.perf_counter()
        assert np.all(np.diff([before, *stamps, after]) >= 0) and stamps[1] < stamps[-1]
        np.testing.assert_allclose(y, f(LOW)[0])


class Registry:
    serial = itertools.count()

    def names(self):
        yield from ("m", "s", "m")


def test_an_iterator_that_is_only_within_reach_is_left_alone():
    registry = Registry()
    compiles(lambda x: x * len(dict.fromkeys(registry.names())) * len(type(registry).mro()))


@functools.lru_cache
def orders(n):
    found = np.arange(1, n + 1) * 2.0
    found.setflags(write=False)
    return found


def series(x):
    total = 0.0
    for k in range(1, 41):
        n = int(x[0] * k) + 2
        terms = np.zeros(n, complex)
        for j in range(n):
            terms[j] = x[1] ** j * 1j
        if x[1] > 0.5:
            terms = terms.conjugate()
        total += np.dot(orders(n), terms.imag)
    return total


@pytest.mark.sampled
def test_a_loop_of_series_whose_lengths_have_no_bound():
    jitted = compiles(series, LOW, np.array([3.1, 0.4]))
    assert jitted.compilations == 1 and "unrolled" not in str(jitted.explain(LOW))
    np.testing.assert_allclose(fg.jit(fg.grad(series), strict=True)(LOW), fg.grad(series)(LOW))
    np.testing.assert_allclose(jitted(long := np.array([9.0, 0.3])), series(long))
