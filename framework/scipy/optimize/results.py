"""SciPy's results as trees, so that a transformed function can return them."""

from collections.abc import Sequence

import scipy.optimize

from flatgrad.ad.core import tree


def _register(cls: type[dict[str, object]]) -> None:
    def put_together(keys: Sequence[str], values: Sequence[object]) -> object:
        result = cls.__new__(cls)
        result.update(zip(keys, values, strict=True))
        return result

    tree.register(cls, lambda result: (result.values(), tuple(result)), put_together, lambda keys: keys)


_register(scipy.optimize.OptimizeResult)
_register(scipy.optimize.RootResults)
