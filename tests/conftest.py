import collections
import gc
import os
import signal

import pytest

os.environ.setdefault("MPLBACKEND", "Agg")
os.environ.setdefault("JAX_PLATFORMS", "cpu")


def pytest_configure():
    from flatgrad.ad.compiler.ir import verifier

    verifier.ENABLED = True
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with Ctrl-C ignored


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """On a real device every case runs."""
    seen = collections.Counter()
    for item in items:
        if item.get_closest_marker("sampled") and not any(map(item.get_closest_marker, ("slow", "gpu"))):
            if seen[item.function] % 3:
                item.add_marker(pytest.mark.slow)
            seen[item.function] += 1


def pytest_collection_finish():
    """With thousands of tests in memory, the collector would take a quarter of the time."""
    gc.freeze()
    gc.set_threshold(50_000)
