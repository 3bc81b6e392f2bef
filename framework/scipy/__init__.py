"""SciPy itself, except that the functions in docs/scipy.md also take traced values.

>>> import flatgrad as fg
>>> from flatgrad.scipy.special import logsumexp
>>> fg.grad(logsumexp)(np.zeros(2))
array([0.5, 0.5])

Each subpackage wraps SciPy's of the same name. Its files register overrides, with the decorators of dispatch.py.
"""

import importlib
from types import ModuleType

import scipy

from flatgrad.scipy.dispatch import PACKAGES

__all__ = list(scipy.submodules)


def __getattr__(name: str) -> ModuleType:
    if name.startswith("_") and name != "__version__":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.{name}") if name in PACKAGES else getattr(scipy, name)


def __dir__() -> list[str]:
    return __all__
