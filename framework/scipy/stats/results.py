"""Registers the result classes of ``scipy.stats`` as trees.

They are tuples with extra attributes, and their generated constructors have no source to rewrite.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import scipy.stats  # noqa: F401

from flatgrad.ad.core import tree
from flatgrad.ad.python.attributes import store_attribute
from flatgrad.ad.python.calls.table import replaces


def _descendants(cls: Any) -> Iterator[type]:
    for child in cls.__subclasses__():
        yield from (child, *_descendants(child))


def _register(cls: Any) -> None:
    def put_together(names: Sequence[str], values: Sequence[object]) -> object:
        result = tuple.__new__(cls, values[: len(cls._fields)])
        vars(result).update(zip(names, values[len(cls._fields) :], strict=True))
        return result

    def take_apart(result: Any) -> tuple[list[object], tuple[str, ...]]:
        return [*result, *vars(result).values()], tuple(vars(result))

    tree.register(cls, take_apart, put_together, lambda names: (*cls._fields, *names))
    if "_extra_fields" in vars(cls):
        replaces(cls.__init__)(cls.__init__)  # it only fills in the new object
        replaces(cls.__setattr__)(functools.partial(store_attribute, plainly=True))


for _cls in _descendants(tuple):
    if hasattr(_cls, "_extra_fields") and _cls.__module__.startswith("scipy."):
        _register(_cls)
