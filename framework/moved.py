"""Lets ``pickle.load`` find the classes and functions that earlier releases pickled under other module names.

Rename or move a private name that a pickle holds, and ``tests/released`` fails until it has a row here.
"""

import functools
import importlib
import sys
from types import ModuleType

# The module that a pickle names, today's module, and the names in it. A renamed one is written ``old=new``.
_MOVES = [
    ("ad.control.flow", "", "cond fori_loop scan while_loop"),
    ("ad.control.policies", "", "Binomial Periodic"),
    ("ad.debug", "debug", "callback check print"),
    ("ad.device", "", "to_cpu to_gpu"),
    ("ad.errors", "", "TraceError"),
    ("ad.linalg", "linalg", "cho_solve expm solve_triangular"),
    ("ad.random", "random", "bernoulli key normal split uniform"),
    ("ad.scipy.linalg", "linalg", "cho_solve expm solve_triangular"),
    ("ad.scipy.special", "special", "log_softmax logsumexp softmax"),
    ("ad.sparse.array", "ad.scipy.sparse.array", "SparseArray"),
    ("ad.sparse.constructors", "sparse", "coo_array csc_array csr_array diags_array"),
    ("ad.sparse.pattern", "ad.scipy.sparse.pattern", "intern"),
    ("ad.sparse.solvers", "sparse", "cg spsolve"),
    ("ad.special", "special", "log_softmax logsumexp softmax"),
    ("ad.surface.creation", "", "asarray"),
    ("ad.tree", "ad.core.tree", "Structure flatten leaves map register"),
    ("axes", "parameters.axes", "Axes Constant Slot"),
    ("batching", "", "batches"),
    ("components", "parameters.components", "ComponentArray _assemble"),
    ("flattening", "parameters.flattening", "Restructure destructure"),
    ("layers.base", "layers", "testmode trainmode"),
    ("minimizing", "", "minimize"),
    ("saving", "", "load save"),
    ("scipy.mirrors", "scipy.wrappers", "Mirrored=Wrapper"),
]


def _find(module: str, name: str) -> object:
    for old, new, names in _MOVES:
        renamed = {entry.partition("=")[0]: entry.rpartition("=")[2] for entry in names.split()}
        if old == module and name in renamed:
            return getattr(importlib.import_module(f"flatgrad.{new}".rstrip(".")), renamed[name])
    raise AttributeError(f"module 'flatgrad.{module}' has no attribute {name!r}")


def install() -> None:
    """Give each old module a ``__getattr__`` that reads the table. One that is not imported gets an empty stand-in,
    so a row must not name a module that still exists and that ``import flatgrad`` leaves for later."""
    for old, _, _ in _MOVES:
        module = sys.modules.setdefault(f"flatgrad.{old}", ModuleType(f"flatgrad.{old}"))
        vars(module)["__getattr__"] = functools.partial(_find, old)
