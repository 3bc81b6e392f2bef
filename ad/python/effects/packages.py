"""Rows that hold for a whole package, for what no list of its functions could cover."""

import fnmatch
import functools
from types import FunctionType
from typing import NamedTuple

from flatgrad.ad.core import heap
from flatgrad.ad.core.libraries import is_within
from flatgrad.ad.python.effects.rules import MUTATES, Effects, Given, Row, Rule, World


class Package(NamedTuple):
    name: str
    # Rows for the bound methods that have none of their own, by patterns of their names. The first match applies.
    methods: tuple[tuple[Row | None, str], ...] = ()
    # Whether it would silently take a traced value for a generic object. Its own calls then go through ad/labelled,
    # and unhooked code that can reach it gets no traced value.
    is_labelled: bool = False
    # The attribute in which its objects hold NumPy's global generator. That does not count as a part of them, and is
    # instead checked for draws after unhooked code has had one.
    generator_attribute: str | None = None


def _if_in_place(effects: Effects, given: Given) -> Effects:
    return effects.plus([given[0]]) if given.get("inplace") else effects


def _if_unseeded(effects: Effects, given: Given) -> Effects:
    return effects.plus(world=World.WRITES) if given.get("random_state") is None else effects


_PACKAGES = (
    Package(
        "pandas",
        methods=(
            (None, "plot*"),
            (Row((_if_unseeded,)), "sample"),
            (MUTATES, "insert pop update"),
            (Row((_if_in_place,)), "*"),
        ),
        is_labelled=True,
    ),
    Package("scipy.stats", generator_attribute="_random_state"),
)
_NONE = Package("")

heap.GENERATOR_ATTRIBUTES.update({x.name: x.generator_attribute for x in _PACKAGES if x.generator_attribute})


@functools.cache
def package_named(module: str) -> Package:
    """The row of the package that contains this module, or an empty one."""
    return next((package for package in _PACKAGES if is_within(module, package.name)), _NONE)


@functools.lru_cache(1024)
def _of_class(cls: type) -> tuple[Package, ...]:
    """The rows of the packages that define this class or its bases."""
    found = dict.fromkeys(package_named(str(base.__module__)) for base in cls.__mro__)
    return tuple(package for package in found if package is not _NONE)


def is_labelled(x: object) -> bool:
    """Whether ``x`` is a function or a class of a labelled package, or an instance of a class that derives from one."""
    cls: type = type(x)
    is_defined_there = isinstance(x, FunctionType | type) and package_named(str(x.__module__)).is_labelled
    return is_defined_there or any(package.is_labelled for package in _of_class(cls))


@functools.lru_cache(1024)
def method_rule(cls: type, name: str) -> Rule | None:
    """The package's rule for the method of this name, bound to an instance of ``cls``."""
    for row, patterns in (pair for package in _of_class(cls) for pair in package.methods):
        if any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns.split()):
            return None if row is None else Rule(None, row)
    return None
