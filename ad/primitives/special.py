"""The elementwise primitives of ``scipy.special``, which is imported when one is first evaluated.

The derivative of each row is made of rows again, so every order exists.
"""

import math
from typing import Any

import numpy as np

from flatgrad.ad.core import Value
from flatgrad.ad.core.errors import TraceError, user_line
from flatgrad.ad.primitives.elementwise import Elementwise, Partial, scale

SPECIAL: dict[str, Elementwise] = {}
_GAUSS = 2 / math.sqrt(math.pi)
_ROOT_TAU = math.sqrt(2 * math.pi)
_ROOT_HALF = math.sqrt(0.5)


def scipy_function(name: str) -> Any:
    import scipy.special

    return getattr(scipy.special, name)


def _row(name: str, *partials: Partial, **c: str) -> Elementwise:
    row = Elementwise(lambda *args: scipy_function(name)(*args), *partials, name=name, **c)  # type: ignore[arg-type]
    return SPECIAL.setdefault(name, row)


def _missing(name: str, argument: str) -> Partial:
    def partial(*_: Value) -> Value:
        raise TraceError(
            f"{user_line()} differentiates scipy.special.{name} with respect to {argument}, for which it has no "
            "rule; put that argument behind stop_gradient or give the function a rule with custom_jvp"
        )

    return partial


def _like(x: Value, number: float) -> Value:
    return x.dtype.type(number)


def _trigamma(_: Value, x: Value) -> Value:
    if x.dtype.kind == "c":
        raise TraceError(f"{user_line()} needs the derivative of digamma at a complex number, which SciPy lacks")
    return zeta(_like(x, 2), x)


def _bessel(name: str, below: float, above: float, damping: Any = None) -> Elementwise:
    """A function of order v whose derivative is a sum of its neighbours. ``damping(x)`` is the logarithmic
    derivative of the factor by which it is scaled."""

    def partial(out: Value, v: Value, x: Value) -> Value:
        slope = below * row(v - 1, x) + above * row(v + 1, x)
        return slope + damping(x) * out if damping else slope

    row = _row(name, _missing(name, "the order"), partial)
    return row


def _gamma_density(a: Value, x: Value) -> Value:
    return np.exp(xlogy(a - 1, x) - x - gammaln(a))


def _beta_density(_: Value, a: Value, b: Value, x: Value) -> Value:
    return np.exp(xlogy(a - 1, x) + xlog1py(b - 1, -x) - betaln(a, b))


# fmt: off
erf = _row("erf", lambda _, x: _GAUSS * np.exp(-x * x), f="erf{f}({0})")
_row("erfc", lambda _, x: -_GAUSS * np.exp(-x * x), f="erfc{f}({0})")
erfcx = _row("erfcx", lambda out, x: 2 * x * out - _GAUSS)
_row("erfi", lambda _, x: _GAUSS * np.exp(x * x))
_row("dawsn", lambda out, x: 1 - 2 * x * out)
_row("erfinv", lambda out, x: np.exp(out * out) / _GAUSS)
_row("erfcinv", lambda out, x: -np.exp(out * out) / _GAUSS)
_row("ndtr", lambda _, x: np.exp(-x * x / 2) / _ROOT_TAU, f=f"({{t}})(erfc(-{_ROOT_HALF} * {{0}}) / 2)")
_row("log_ndtr", lambda _, x: 2 / _ROOT_TAU / erfcx(-_ROOT_HALF * x))
_row("ndtri", lambda out, x: _ROOT_TAU * np.exp(out * out / 2))

expit: Elementwise = _row("expit", lambda out, x: out * expit(-x), f="1 / (1 + fg_exp_{t}(-{0}))")
_row("log_expit", lambda _, x: expit(-x), f="({0} < 0 ? {0} : 0) - fg_log1p_{t}(fg_exp_{t}(-fabs{f}({0})))")
_row("logit", lambda _, x: 1 / (x * (1 - x)),
     f="{0} < 0.25f ? fg_log_{t}({0} / (1 - {0})) : fg_log1p_{t}((2 * {0} - 1) / (1 - {0}))")
xlogy = _row("xlogy", lambda _, x, y: np.log(y), lambda _, x, y: scale(x, 1 / y),
             f="({0} == 0) & ({1} == {1}) ? 0 : {0} * fg_log_{t}({1})")
xlog1py = _row("xlog1py", lambda _, x, y: np.log1p(y), lambda _, x, y: scale(x, 1 / (1 + y)),
               f="({0} == 0) & ({1} == {1}) ? 0 : {0} * fg_log1p_{t}({1})")
_row("entr", lambda _, x: -1 - np.log(x), f="{0} == 0 ? 0 : {0} < 0 ? fg_log_{t}(0) : -{0} * fg_log_{t}({0})")
_row("rel_entr", lambda _, x, y: np.log(x / y) + 1, lambda _, x, y: -scale(x, 1 / y))
_row("kl_div", lambda _, x, y: np.log(x / y), lambda _, x, y: 1 - scale(x, 1 / y))

zeta: Elementwise = _row("zeta", _missing("zeta", "x"), lambda _, s, q: -s * zeta(s + 1, q))
psi = _row("psi", _trigamma)
_row("gamma", lambda out, x: out * psi(x), f="tgamma{f}({0})")
gammaln = _row("gammaln", lambda _, x: psi(x), f="fg_isinf({0}) ? {0} : lgamma{f}({0})")
_row("loggamma", lambda _, x: psi(x))
_row("gammasgn")
betaln = _row("betaln", lambda _, a, b: psi(a) - psi(a + b), lambda _, a, b: psi(b) - psi(a + b))
_row("beta", lambda out, a, b: out * (psi(a) - psi(a + b)), lambda out, a, b: out * (psi(b) - psi(a + b)))
_row("gammainc", _missing("gammainc", "a"), lambda _, a, x: _gamma_density(a, x))
_row("gammaincc", _missing("gammaincc", "a"), lambda _, a, x: -_gamma_density(a, x))
_row("betainc", _missing("betainc", "a"), _missing("betainc", "b"), _beta_density)
_row("exp1", lambda _, x: -np.exp(-x) / x)
_row("expi", lambda _, x: np.exp(x) / x)

jv, yv = _bessel("jv", 0.5, -0.5), _bessel("yv", 0.5, -0.5)
iv, kv = _bessel("iv", 0.5, 0.5), _bessel("kv", -0.5, -0.5)
ive, kve = _bessel("ive", 0.5, 0.5, lambda x: -np.sign(x)), _bessel("kve", -0.5, -0.5, lambda x: 1)
j0: Elementwise = _row("j0", lambda _, x: -j1(x))
j1: Elementwise = _row("j1", lambda _, x: (j0(x) - jv(_like(x, 2), x)) / 2)
y0: Elementwise = _row("y0", lambda _, x: -y1(x))
y1: Elementwise = _row("y1", lambda out, x: y0(x) - out / x)
i0: Elementwise = _row("i0", lambda _, x: i1(x))
i1: Elementwise = _row("i1", lambda _, x: (i0(x) + iv(_like(x, 2), x)) / 2)
i0e: Elementwise = _row("i0e", lambda out, x: i1e(x) - np.sign(x) * out)
i1e: Elementwise = _row("i1e", lambda out, x: (i0e(x) + ive(_like(x, 2), x)) / 2 - np.sign(x) * out)
k0: Elementwise = _row("k0", lambda _, x: -k1(x))
k1: Elementwise = _row("k1", lambda out, x: -k0(x) - out / x)
k0e: Elementwise = _row("k0e", lambda out, x: out - k1e(x))
k1e: Elementwise = _row("k1e", lambda out, x: out - k0e(x) - out / x)
# fmt: on

# The rows whose formulas hold for complex operands too.
HOLOMORPHIC = {"erf", "erfc", "erfcx", "erfi", "dawsn", "ndtr", "gamma", "loggamma", "psi", "exp1", "xlogy", "xlog1py"}
