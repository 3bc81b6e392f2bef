"""Settings that a library reads without being given them: the decimal context, and NumPy's print options."""

import decimal
from collections.abc import Callable

import numpy as np

Setting = Callable[[], object]  # gives its present value


def decimal_context() -> object:
    context = decimal.getcontext()
    return (
        context.prec,
        context.rounding,
        context.Emin,
        context.Emax,
        context.capitals,
        context.clamp,
        {**context.traps},
    )


_USERS: dict[Setting, tuple[object, ...]] = {
    decimal_context: (decimal.Decimal, decimal.getcontext, decimal.localcontext),
    np.get_printoptions: (np.get_printoptions, np.array2string, np.array_repr, np.array_str),
}
_BY_USER = {id(user): setting for setting, users in _USERS.items() for user in users}


def present() -> dict[Setting, object]:
    return {setting: setting() for setting in _USERS}


def read_by(x: object) -> Setting | None:
    """The setting that this function, or the methods of this object, may read."""
    return _BY_USER.get(id(x)) or _BY_USER.get(id(type(x)))
