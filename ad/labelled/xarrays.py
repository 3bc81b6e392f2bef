"""Support for xarray. It is plain Python that can hold any array, so it runs with hooks on traced arrays.

This file only handles a DataArray that enters or leaves a transform.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from flatgrad.ad.core import tree


@dataclasses.dataclass(frozen=True, eq=False)
class DataArrayLabels:
    """A DataArray's static part: everything but its values."""

    like: Any

    def __hash__(self) -> int:
        return hash(self.like.shape)

    def __eq__(self, other: object) -> bool:
        return type(other) is DataArrayLabels and self.like.identical(other.like)

    def __repr__(self) -> str:
        return str(dict(self.like.sizes))

    def build(self, parts: Sequence[Any]) -> Any:
        """Rebuild the DataArray. An array of another shape, as in a Jacobian, gets no labels."""
        (data,) = parts
        return self.like.copy(data=data) if getattr(data, "shape", None) == self.like.shape else data


class DataArrayNode:
    """A DataArray as a tree node, which unflattens to a DataArray."""

    def __init__(self, data: Any, labels: DataArrayLabels) -> None:
        self.parts = [data], labels


def as_node(array: Any, data: Any) -> DataArrayNode:
    return DataArrayNode(data, DataArrayLabels(array.copy(data=np.broadcast_to(0.0, array.shape))))


def _projected(labels: DataArrayLabels, given: Any) -> Any:
    """Convert a tangent or cotangent to a node. It may be an array, or a DataArray with the same axes and labels."""
    like = labels.like
    if not hasattr(given, "dims"):
        return DataArrayNode(given, labels)
    is_alike = given.dims == like.dims and all(given.get_index(dim).equals(like.get_index(dim)) for dim in like.dims)
    return DataArrayNode(given.data, labels) if is_alike else given


_KIND = tree.Kind(
    "DataArray", lambda node: node.parts, DataArrayLabels.build, lambda _: ["data"], False, _projected, True
)
tree.RESOLVERS.insert(0, lambda cls: _KIND if cls is DataArrayNode else None)
