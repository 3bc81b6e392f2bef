"""The ufuncs of ``scipy.special`` on traced arrays. They are registered by name, so SciPy is not imported."""

from collections.abc import Callable

import numpy as np

from flatgrad.ad.core.dispatch import implements
from flatgrad.ad.core.errors import TraceError, user_line
from flatgrad.ad.core.types import Casting, DTypeLike, Operand, Value
from flatgrad.ad.numpy.functions.ufuncs import loop_operands
from flatgrad.ad.primitives.elementwise import converted
from flatgrad.ad.primitives.special import HOLOMORPHIC, PARTS, SPECIAL, scipy_function


def _register(name: str) -> None:
    @implements(name)
    def call(*operands: Operand, dtype: DTypeLike | None = None, casting: Casting = "same_kind") -> Value:
        values = loop_operands(scipy_function(name), operands, dtype, casting)
        if name not in HOLOMORPHIC and any(value.dtype.kind == "c" for value in values):
            raise TraceError(f"{user_line()} calls scipy.special.{name} on complex values, but only real ones trace")
        return SPECIAL[name](*values)


def _register_parts(name: str) -> None:
    @implements(name)
    def call(*operands: Operand) -> tuple[Value, ...]:
        values = loop_operands(scipy_function(name), operands)
        return tuple(part(*values) for part in PARTS[name])


def _composed(name: str) -> Callable[[Callable[..., Value]], None]:
    """Register a SciPy ufunc that is written as a formula of other ufuncs."""

    def decorate(formula: Callable[..., Value]) -> None:
        @implements(name)
        def call(*operands: Operand) -> Value:
            with np.errstate(all="ignore"):
                return formula(*loop_operands(scipy_function(name), operands))

    return decorate


@_composed("huber")
def _huber(delta: Value, r: Value) -> Value:
    return np.where(delta < 0, np.inf, np.where(np.abs(r) <= delta, r * r / 2, delta * (np.abs(r) - delta / 2)))


@_composed("pseudo_huber")
def _pseudo_huber(delta: Value, r: Value) -> Value:
    return np.where(delta < 0, np.inf, np.where(delta == 0, 0, r * r / (1 + np.sqrt(1 + (r / delta) ** 2))))


def _box_cox(logarithm: Value, power: Value) -> Value:
    is_far = np.isinf(logarithm) | (np.abs(power * logarithm) > np.log(np.finfo(power.dtype).max) / 2)
    near, exponent = np.where(is_far, 0, logarithm), power * logarithm
    grown = np.where(exponent > 0, np.sign(power) * np.exp(exponent - np.log(np.abs(power))), 0)
    return np.where(is_far, np.where(power == 0, logarithm, grown - 1 / power), near * SPECIAL["exprel"](power * near))


_composed("boxcox")(lambda x, power: _box_cox(np.log(x), power))
_composed("boxcox1p")(lambda x, power: _box_cox(np.log1p(x), power))
_composed("exp10")(lambda x: 10**x)
_composed("cosm1")(lambda x: -2 * np.sin(x / 2) ** 2)

for _name in PARTS:
    _register_parts(_name)
for _name in SPECIAL:
    if _name != "zeta":  # SciPy's is a Python function, which does not dispatch
        _register(_name)


@implements(np.i0)
def i0(x: Value) -> Value:
    if x.dtype.kind == "c":
        raise TypeError("i0 not supported for complex values")
    dtype = x.dtype if x.dtype.kind == "f" else np.dtype(np.float64)
    return converted(SPECIAL["i0"](converted(x, np.promote_types(dtype, np.float32))), dtype)
