import gc
import os
import signal

os.environ.setdefault("MPLBACKEND", "Agg")
os.environ.setdefault("JAX_PLATFORMS", "cpu")


def pytest_configure():
    from flatgrad.ad.compiler.ir import verifier

    verifier.ENABLED = True
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with Ctrl-C ignored


def pytest_collection_finish():
    """With thousands of tests in memory, the collector would take a quarter of the time."""
    gc.freeze()
    gc.set_threshold(50_000)
