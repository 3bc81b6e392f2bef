"""SciPy's sparse arrays as nodes of trees, and as operands beside traced arrays."""

import sys
from types import FrameType
from typing import Any, NamedTuple

import numpy as np

from flatgrad.ad.core import Tracer, refuse, tree
from flatgrad.ad.core.dispatch import implements, is_sparse
from flatgrad.ad.core.errors import TraceError, user_line
from flatgrad.ad.core.types import Array
from flatgrad.ad.numpy.boundary import is_array, to_public, to_value
from flatgrad.ad.scipy.sparse import algebra
from flatgrad.ad.scipy.sparse.array import SparseArray, build, lift, operate
from flatgrad.ad.scipy.sparse.pattern import Pattern


class Layout(NamedTuple):
    pattern: Pattern
    legacy: bool

    def __repr__(self) -> str:
        return f"{self.pattern}{' (a matrix class)' * self.legacy}"


def _flatten(matrix: object) -> tuple[list[Array], Layout]:
    own = lift(matrix)
    return [own.data], Layout(own.pattern, own.legacy)


def _project(layout: Layout, cotangent: Any) -> object:
    """Project a cotangent that is dense, or has another pattern, onto the array's stored entries."""
    pattern, legacy = layout
    if not (is_sparse(cotangent) or is_array(cotangent)) or cotangent.shape != pattern.shape:
        return cotangent
    if not is_sparse(cotangent):
        return SparseArray(pattern, to_public(algebra.sample(to_value(cotangent), pattern)), legacy)
    given = lift(cotangent)
    data = given.data if given.pattern == pattern else to_public(algebra.restricted(given.value, pattern))
    return SparseArray(pattern, data, legacy)


# All classes share one kind, so that a traced array has the same tree structure as the plain one.
_KIND = tree.Kind(
    "sparse array",
    _flatten,
    lambda layout, children: build(layout.pattern, children[0], layout.legacy),
    lambda _: ("data",),
    project=_project,
)


def _resolve(cls: type) -> tree.Kind | None:
    scipy = sys.modules.get("scipy.sparse")  # it is already imported if one of its arrays exists
    return (
        _KIND if issubclass(cls, SparseArray) or (scipy and issubclass(cls, scipy.sparray | scipy.spmatrix)) else None
    )


tree.RESOLVERS.append(_resolve)
implements("sparse operator", role="handles")(operate)


@implements("sparse conversion", role="handles")
def _conversion(array: Any, caller: FrameType) -> np.ndarray | None:
    """Handle ``np.asarray`` called on a traced value from inside ``scipy.sparse``.

    SciPy's operators defer to the other operand if it converts to a 0-d object array, so they get one. Any other use
    would lose the derivative, and is an error. None lets a constant array convert as usual.
    """
    entry = caller  # the function that the user called
    while entry.f_back and entry.f_back.f_globals.get("__name__", "").startswith("scipy.sparse."):
        entry = entry.f_back
    name = entry.f_code.co_name
    if name in ("__matmul__", "__mul__", "__truediv__", "dot") and ".linalg." not in entry.f_globals["__name__"]:
        # COO's dot rejects a 0-d object array, but otherwise ignores the result and goes on to @.
        return np.empty((0,) if caller.f_code.co_name == "dot" else (), object)
    if not isinstance(array, SparseArray) and not isinstance(array.value, Tracer):
        return None
    if name == "multiply":
        raise TraceError(
            f"{user_line()} passes a traced value to the multiply method of a plain SciPy array; write A * x, "
            "which is elementwise for csr_array and the other array classes"
        )
    raise refuse(
        f"passes a traced value to SciPy's own {name.strip('_')}, which would lose its derivative; "
        "flatgrad.sparse has coo_array, csr_array, csc_array, diags_array, spsolve and cg"
    )
