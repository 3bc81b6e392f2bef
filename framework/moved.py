"""A pickle names each class and function by its module. These modules of earlier releases lead to today's."""

import importlib
import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

# A package of the first release: where its modules went, and which they were.
_MOVES = [
    ("", "parameters", "axes components flattening packing"),
    ("", "storage", "conforming encoding saving"),
    ("", "training", "batching history minimizing stepping"),
    (".ad", "ad.core", "device errors tree"),
    (".ad", "ad.numpy", "random"),
    (".ad", "ad.scipy", "sparse"),
    (".ad", "ad.transforms", "debug"),
    (".ad.control", "ad.primitives.control", "policies"),
    (".ad.sparse", "ad.scipy.sparse", "array constructors pattern solvers"),
    (".ad.surface", "ad.numpy.functions", "creation"),
]
_HOMES = {
    "flatgrad.ad.control": "flatgrad.ad.primitives.control",
    "flatgrad.ad.control.flow": "flatgrad.ad.transforms.loops",
    "flatgrad.ad.linalg": "flatgrad.ad.numpy.factors",
    "flatgrad.ad.special": "flatgrad.ad.numpy.exponentials",
    "flatgrad.ad.surface": "flatgrad.ad.numpy.functions",
    **{f"flatgrad{old}.{name}": f"flatgrad.{new}.{name}" for old, new, names in _MOVES for name in names.split()},
}


class _Forwarder(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self, is_package=True) if name in _HOMES else None

    def exec_module(self, module: ModuleType) -> None:
        home = importlib.import_module(_HOMES[module.__name__])
        vars(module).update({name: thing for name, thing in vars(home).items() if not name.startswith("__")})


sys.meta_path.append(_Forwarder())
