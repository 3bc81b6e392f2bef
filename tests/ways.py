"""Which way jit takes with a function: it compiles every path, specialises, or falls back. Each gives Python's result.

The suite makes an error of any ``FallbackWarning`` that is not asked for here.
"""

import numpy as np
import pytest
from as_written import recorded
from oracles import assert_same, check_derivatives, copied

import flatgrad as fg

LOW, HIGH = np.array([0.3, 0.7]), np.array([0.9, 0.4])


def filled(x):
    """A plain array that has taken traced values."""
    a = np.zeros(len(x))
    a[:] = x
    return a


def traces(f):
    """It needs neither a guard nor Python."""
    for x in (LOW, HIGH):
        assert_same(recorded(f)(x), f(x.copy()), rtol=1e-11)


def compiles(f, *calls):
    """One jitted function serves these calls in turn, with guards if need be. Each is an argument or a tuple."""
    jitted = fg.jit(f, strict=True)
    for args in calls or (LOW, HIGH, LOW):
        args = args if type(args) is tuple else (args,)
        assert_same(jitted(*copied(args)), f(*copied(args)))
    return jitted


def falls_back(f, *args, match, python=None):
    """The same reason is an error with ``strict``, and one warning without. The oracle is ``python``, or ``f``."""
    with pytest.raises(fg.TraceError, match=match):
        fg.jit(f, strict=True)(*copied(args))
    with pytest.warns(fg.FallbackWarning, match=match) as caught:
        found = fg.jit(f)(*copied(args))
    assert [warning.category for warning in caught].count(fg.FallbackWarning) == 1
    assert_same(found, (python or f)(*copied(args)))


def loops(f, batch, *, match):
    """vmap warns, and gives what a loop over the batch gives."""
    with pytest.warns(fg.FallbackWarning, match=f"once for each element.*{match}"):
        found = fg.vmap(f)(batch)
    assert_same(found, fg.tree.map(lambda *members: np.stack(members), *map(f, batch.copy())))


def differentiates(f):
    """The derivatives are right, and the gradient needs neither a guard nor Python."""
    check_derivatives(f, (LOW,))
    traces(fg.value_and_grad(f))


def has_no_gradient(f, match):
    """It is refused, also after jit has fallen back."""
    with pytest.raises(fg.TraceError, match=match):
        fg.grad(f)(LOW)
    with pytest.warns(fg.FallbackWarning), pytest.raises(fg.TraceError, match=match):
        fg.jit(fg.grad(f))(LOW)


def compile_every_loop(patch):
    """However short it is."""
    for name in ("commits.BUDGET", "loops.FEW_ITERATIONS", "loops.LAST_ITERATIONS"):
        patch.setattr(f"flatgrad.ad.python.control.{name}", 0)
