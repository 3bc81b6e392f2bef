"""Functions on trees: nested dicts, lists, tuples, named tuples, dataclasses, None and registered types."""

from flatgrad import exports
from flatgrad.ad.core.tree import flatten, leaves, map, register
from flatgrad.parameters.paths import map_with_path

__all__ = ["flatten", "leaves", "map", "map_with_path", "register"]

exports.publish(__name__)
