"""Answers SciPy's array API queries, so that it treats a traced array as a NumPy array."""

import importlib

import numpy as np
from scipy._lib import _array_api

from flatgrad.ad.python.calls.introspection import question
from flatgrad.ad.python.calls.table import replaces

_COMPAT = importlib.import_module(_array_api.is_numpy.__module__)
replaces(_array_api.array_namespace, _COMPAT.array_namespace)(lambda *arrays, **options: np)
replaces(_COMPAT.device)(lambda x: "cpu")
for _name, _function in vars(_COMPAT).items():
    if _name.startswith("is_"):
        replaces(_function)(question(_function))
