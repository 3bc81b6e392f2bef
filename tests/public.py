"""The public names of flatgrad, as its reference lists them."""

import dataclasses
import importlib
import inspect
import operator
import runpy
from pathlib import Path

import flatgrad

DOCS = Path(__file__).parents[1] / "docs"
MODULES = ["flatgrad", *(f"flatgrad.{name}" for name in flatgrad._MODULES if name not in ("numpy", "scipy"))]
METHODS = runpy.run_path(str(DOCS / "conf.py"))["autosummary_context"]["public_methods"]


def public_names(module_name):
    """Each public name of a module and each public method, as in ``Layer.init``, with its object."""
    module = importlib.import_module(module_name)
    methods = [f"{name}.{method}" for name in module.__all__ if name in METHODS for method in METHODS[name].split(", ")]
    return {name: operator.attrgetter(name)(module) for name in [*module.__all__, *methods]}


class _Source(str):
    """A default value that prints as a user would write it."""

    __repr__ = str.__str__


def _default(value):
    if dataclasses.is_dataclass(value):
        return _Source(f"{type(value).__name__}()")
    return _Source(getattr(value, "__name__", "...")) if callable(value) or hasattr(value, "init") else value


def signature(thing):
    """The parameters as text, with defaults and without annotations. An exception has none."""
    if inspect.isclass(thing) and issubclass(thing, Exception):
        return ""
    parameters = [
        p.replace(annotation=p.empty, default=p.default if p.default is p.empty else _default(p.default))
        for p in inspect.signature(thing).parameters.values()
        if p.name != "self"
    ]
    return str(inspect.Signature(parameters))
