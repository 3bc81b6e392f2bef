"""Walks over trees: dicts, lists, tuples, named tuples, dataclasses, None and registered types."""

from flatgrad.ad.core.tree import flatten, leaves, map, register

__all__ = ["flatten", "leaves", "map", "register"]
