"""The options that all of ``scipy.linalg`` shares."""

import functools
import inspect
from collections.abc import Callable

import numpy as np

from flatgrad.ad.core import Tracer, tree
from flatgrad.ad.scipy.sparse.matrix import as_array
from flatgrad.scipy.operands import Function, check, overrides_values

_HINTS = "overwrite_a overwrite_b overwrite_ab lwork "
_SETTINGS = ("ord", "atol", "rtol", "cond")  # which may be infinite


def overrides_checked(*originals: object, ignores: str = "") -> Callable[[Function], Function]:
    """Override functions that take ``check_finite``, and hints that cannot change a result."""

    def decorate(function: Function) -> Function:
        @functools.wraps(function)
        def checked(check_finite: bool = True, **given: object) -> object:
            for leaf in tree.leaves([x for name, x in given.items() if name not in _SETTINGS]) if check_finite else ():
                if isinstance(leaf, Tracer | np.ndarray) and leaf.dtype.kind in "fc":
                    check(np.all(np.isfinite(leaf)), "array must not contain infs or NaNs")
            return function(**{name: as_array(x) for name, x in given.items()})

        own = inspect.signature(function)
        option = inspect.Parameter("check_finite", inspect.Parameter.KEYWORD_ONLY, default=True)
        vars(checked)["__signature__"] = own.replace(parameters=[*own.parameters.values(), option])
        overrides_values(*originals, ignores=_HINTS + ignores)(checked)
        return function

    return decorate
