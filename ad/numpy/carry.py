"""Type checking for a loop's carry and a branch's results, which must keep one structure and one type per leaf."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from flatgrad.ad.core import ArrayType, state, tree
from flatgrad.ad.core.errors import user_line
from flatgrad.ad.core.graph import Closure, select, stage
from flatgrad.ad.core.types import ArrayLike, Shape, Tree, Value, Values
from flatgrad.ad.numpy.boundary import (
    Flat,
    as_data,
    fresh,
    is_numeric,
    is_weak_leaf,
    require_no_labels,
    to_user,
    to_value,
)
from flatgrad.ad.numpy.handle import TracedArray
from flatgrad.ad.primitives.elementwise import converted


class LeafType(NamedTuple):
    shape: Shape
    dtype: np.dtype
    weak: bool

    @classmethod
    def of(cls, leaf: Any) -> "LeafType":
        described = leaf if hasattr(leaf, "dtype") and leaf.dtype != object else to_value(leaf)
        dtype = described.dtype if described.dtype.isnative else np.dtype(described.dtype.type)
        return cls(described.shape, dtype, is_weak_leaf(leaf))

    def join(self, other: "LeafType") -> "LeafType | None":
        """The common type of two leaves, or None. Only a weak type, that of a Python number, is promoted."""
        if self == other or self.shape != other.shape:
            return self if self == other else None
        dtype = np.result_type(*(t.dtype.type(0).item() if t.weak else t.dtype for t in (self, other)))
        fits = all(t.weak or t.dtype == dtype for t in (self, other))
        return LeafType(self.shape, dtype, self.weak and other.weak) if fits else None

    def __str__(self) -> str:
        return f"{self.dtype} of shape {self.shape}"


def _advice(expected: object, found: object) -> str:
    if found is None:
        return "; the function must return it, even after editing it in place"
    same_shape = isinstance(expected, LeafType) and isinstance(found, LeafType) and expected.shape == found.shape
    return "; cast it with astype, or use one dtype from the start" if same_shape else ""


class Carry:
    """The structure and types that a tree must keep. ``what`` names the tree in messages."""

    def __init__(self, start: Tree, what: str) -> None:
        leaves, self.structure = tree.flatten(start)
        require_no_labels([] if what == "y" else leaves, what)  # scan's stacked outputs keep no labels anyway
        self.leaves = list(map(as_data, leaves))
        self.numeric = [is_numeric(leaf) for leaf in self.leaves]
        self.types = [LeafType.of(leaf) for leaf in select(self.leaves, self.numeric)]
        self.what = what

    def accept(self, other: Tree) -> list[ArrayLike]:
        """Check another tree against this one, and return its numeric leaves.

        Weak types may be promoted as a result.
        """
        try:
            found = list(map(as_data, self.structure.match(other, self.what)))
        except ValueError as error:
            raise TypeError(f"{user_line()}: {error}") from None
        types: list[LeafType] = []
        for position, (leaf, old, numeric) in enumerate(zip(found, self.leaves, self.numeric, strict=True)):
            expected = self.types[len(types)] if numeric else old
            new = LeafType.of(leaf) if is_numeric(leaf) else leaf
            joined = expected.join(new) if numeric and isinstance(new, LeafType) else None
            if joined is not None:
                types.append(joined)
            elif numeric or (new is not expected and new != expected):
                path = self.structure.paths(self.what)[position]
                raise TypeError(f"{user_line()}: {path}: expected {expected}, found {new}{_advice(expected, new)}")
        self.types = types
        return select(found, self.numeric)

    def values(self, leaves: Sequence[ArrayLike]) -> list[Value]:
        return self.fit([to_value(leaf) for leaf in leaves])

    def fit(self, values: Values) -> list[Value]:
        return [converted(value, t.dtype) for value, t in zip(values, self.types, strict=True)]

    def build(self, leaves: Sequence[ArrayLike]) -> Any:
        remaining = iter(leaves)
        pairs = zip(self.leaves, self.numeric, strict=True)
        return self.structure.unflatten([next(remaining) if numeric else old for old, numeric in pairs])

    def from_values(self, values: Values) -> Any:
        return self.build([to_user(v, t.weak, writable=True) for v, t in zip(values, self.types, strict=True)])

    @property
    def start(self) -> list[ArrayLike]:
        return select(self.leaves, self.numeric)

    def renew(self, leaves: Sequence[ArrayLike], previous: Sequence[ArrayLike] | None = None) -> list[ArrayLike]:
        """The leaves for the next iteration of a Python loop, each copied and cast to the carry's type."""
        renewed = []
        for position, (leaf, t) in enumerate(zip(leaves, self.types, strict=True)):
            if previous is None or leaf is not previous[position]:
                if LeafType.of(leaf) != t or (state.traces and type(leaf) is not TracedArray):
                    leaf = to_user(converted(to_value(leaf), t.dtype), t.weak, writable=True)
                else:
                    leaf = fresh(leaf)
            renewed.append(leaf)
        return renewed

    def record(
        self, f: Callable[..., tuple[Tree, Tree]], extra: Sequence[ArrayType], name: str
    ) -> tuple[Closure, Flat]:
        """Record ``f(carry, *extra) -> (carry, output)``, repeatedly until the carry's types reach a fixed point."""
        outputs = []

        def flat(*values: Value) -> list[Value]:
            new, output = f(self.from_values(values[: len(self.types)]), *values[len(self.types) :])
            outputs.append(Flat(output))
            return self.values(self.accept(new)) + outputs[-1].values

        while True:
            before = self.types
            closure = stage(flat, [*(ArrayType(t.shape, t.dtype) for t in before), *extra], name)
            if self.types == before:
                return closure, outputs[-1]
