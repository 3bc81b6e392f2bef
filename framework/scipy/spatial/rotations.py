"""``Rotation`` and ``RigidTransform``. From 1.17 on, SciPy has each of their C functions in Python too."""

import functools
import sys

import scipy.spatial.transform  # noqa: F401

from flatgrad.ad.python.calls.inlining import inlined
from flatgrad.scipy.dispatch import overrides


def _in_python(function: object, /, *args: object, **kwargs: object) -> object:
    return inlined(function)(*args, **kwargs)


for _name in ("_rotation", "_rigid_transform"):
    _compiled, _python = (sys.modules.get(f"scipy.spatial.transform.{_name}_{kind}") for kind in ("cy", "xp"))
    for _key, _function in vars(_python).items() if _python else ():
        if getattr(getattr(_compiled, _key, None), "__module__", None) == _compiled.__name__:  # type: ignore[union-attr]
            overrides(getattr(_compiled, _key))(functools.partial(_in_python, _function))
