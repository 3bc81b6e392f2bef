import os

os.environ.setdefault("MPLBACKEND", "Agg")
os.environ.setdefault("JAX_PLATFORMS", "cpu")


def pytest_configure():
    from flatgrad.ad.compiler.ir import verifier

    verifier.ENABLED = True
