import collections
import gc
import os
import signal
import zlib
from pathlib import Path

import pytest

os.environ.setdefault("MPLBACKEND", "Agg")
os.environ.setdefault("JAX_PLATFORMS", "cpu")


def pytest_configure():
    from flatgrad.ad.compiler.ir import verifier

    verifier.ENABLED = True
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with Ctrl-C ignored


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Which third of a sampled test's cases is quick changes with the source, so that in time each has its turn. On a
    real device every case runs."""
    root = Path(__file__).parent.parent
    sources = sorted(
        path for folder in ("ad", "framework", "layers", "optim") for path in root.glob(f"{folder}/**/*.py")
    )
    turn, seen = zlib.crc32(b"".join(map(Path.read_bytes, sources))), collections.Counter()
    for item in items:
        if item.get_closest_marker("sampled") and not any(map(item.get_closest_marker, ("slow", "gpu", "download"))):
            if (seen[item.function] + zlib.crc32(item.originalname.encode()) + turn) % 3:
                item.add_marker(pytest.mark.slow)
            seen[item.function] += 1


def pytest_collection_finish():
    """With thousands of tests in memory, the collector would take a quarter of the time."""
    gc.freeze()
    gc.set_threshold(50_000)
