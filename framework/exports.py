"""Makes a public module the home of the names that it exports, wherever they are defined."""

import inspect
import sys
from collections.abc import Sequence


def publish(name: str, submodules: Sequence[str] = ()) -> None:
    """Set ``__module__`` of everything in ``__all__`` of the module ``name``, and limit ``dir`` to those names.

    Pickles, tracebacks and ``help`` then say ``flatgrad.layers.Dense``, so private files can move freely. The engine
    asks of ``__module__`` only whether it is within ``flatgrad``. ``inspect.getsource`` still finds functions and
    methods, but no longer a whole class.
    """
    module = sys.modules[name]
    for key in module.__all__:
        thing = getattr(module, key)
        if inspect.isclass(thing) or inspect.isroutine(thing):  # so that doctest still finds it, with its methods
            vars(sys.modules[thing.__module__]).setdefault("__test__", {})[key] = thing
        thing.__module__ = name
    vars(module)["__dir__"] = lambda: [*module.__all__, *submodules]
