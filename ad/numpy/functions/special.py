"""The ufuncs of ``scipy.special`` on traced arrays. They are registered by name, so SciPy is not imported."""

from typing import Any

import numpy as np

from flatgrad.ad.core import Value
from flatgrad.ad.core.dispatch import implements
from flatgrad.ad.core.errors import TraceError, user_line
from flatgrad.ad.numpy.functions.ufuncs import loop_operands
from flatgrad.ad.primitives.elementwise import converted
from flatgrad.ad.primitives.special import HOLOMORPHIC, SPECIAL, scipy_function


def _register(name: str) -> None:
    @implements(name)
    def call(*operands: Any, dtype: Any = None, casting: str = "same_kind") -> Value:
        values = loop_operands(scipy_function(name), operands, dtype, casting)
        if name not in HOLOMORPHIC and any(value.dtype.kind == "c" for value in values):
            raise TraceError(f"{user_line()} calls scipy.special.{name} on complex values, but only real ones trace")
        return SPECIAL[name](*values)


for _name in SPECIAL:
    if _name != "zeta":  # SciPy's is a Python function, which does not dispatch
        _register(_name)


@implements(np.i0)
def i0(x: Value) -> Value:
    if x.dtype.kind == "c":
        raise TypeError("i0 not supported for complex values")
    dtype = x.dtype if x.dtype.kind == "f" else np.dtype(np.float64)
    return converted(SPECIAL["i0"](converted(x, np.promote_types(dtype, np.float32))), dtype)
