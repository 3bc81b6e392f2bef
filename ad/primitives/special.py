"""The elementwise primitives of ``scipy.special``, which is imported when one is first evaluated.

The derivative of each row is made of rows again, so every order exists.
"""

import functools
import math
from collections.abc import Callable

import numpy as np

from flatgrad.ad.core import or_zeros
from flatgrad.ad.core.errors import TraceError, user_line
from flatgrad.ad.core.tape import vjp_flat
from flatgrad.ad.core.types import Value
from flatgrad.ad.primitives import incomplete
from flatgrad.ad.primitives.elementwise import Elementwise, Partial, scale

SPECIAL: dict[str, Elementwise] = {}
PARTS: dict[str, list[Elementwise]] = {}
_GAUSS = 2 / math.sqrt(math.pi)
_ROOT_TAU = math.sqrt(2 * math.pi)
_ROOT_HALF = math.sqrt(0.5)


def scipy_function(name: str) -> np.ufunc:
    import scipy.special

    return getattr(scipy.special, name)


def _row(name: str, *partials: Partial, **c: str) -> Elementwise:
    row = Elementwise(lambda *args: scipy_function(name)(*args), *partials, name=name, cost=16, **c)  # type: ignore[arg-type]
    return SPECIAL.setdefault(name, row)


def _missing(name: str, argument: str) -> Partial:
    def partial(*_: Value) -> Value:
        raise TraceError(
            f"{user_line()} differentiates scipy.special.{name} with respect to {argument}, for which it has no "
            "rule; put that argument behind stop_gradient or give the function a rule with custom_jvp"
        )

    return partial


def _like(x: Value, number: float) -> Value:
    return np.finfo(x.dtype).dtype.type(number)


def _trigamma(_: Value, x: Value) -> Value:
    if x.dtype.kind == "c":
        raise TraceError(f"{user_line()} needs the derivative of digamma at a complex number, which SciPy lacks")
    return zeta(_like(x, 2), x)


def _bessel(
    name: str, below: float, above: float, damping: Callable[[Value], Value | int] | None = None
) -> Elementwise:
    """A function of order v whose derivative is a sum of its neighbours. ``damping(x)`` is the logarithmic
    derivative of the factor by which it is scaled."""

    def partial(out: Value, v: Value, x: Value) -> Value:
        slope = below * row(v - 1, x) + above * row(v + 1, x)
        return slope + damping(x) * out if damping else slope

    row = _row(name, _missing(name, "the order"), partial)
    return row


def _gamma_density(a: Value, x: Value) -> Value:
    return np.exp(xlogy(a - 1, x) - x - gammaln(a))


def _beta_density(a: Value, b: Value, x: Value) -> Value:
    return np.exp(xlogy(a - 1, x) + xlog1py(b - 1, -x) - betaln(a, b))


def polygamma(n: int, x: Value) -> Value:
    return (-1) ** (n + 1) * math.factorial(n) * zeta(_like(x, n + 1), x) if n else psi(x)


def _distribution(names: str, density: Callable[..., Value], count: int) -> None:
    """A regularised integral with ``count`` parameters, its complement, and the inverse of each."""

    def slope(i: int, sign: int, _: Value, *operands: Value) -> Value:
        orders = tuple(int(i == j) for j in range(count))
        return sign * (incomplete.derivative(orders, density, polygamma) if i < count else density)(*operands)

    def inverse_slope(i: int, sign: int, out: Value, *operands: Value) -> Value:
        at = (*operands[:-1], out)
        return (slope(i, -1, out, *at) if i < count else sign) / density(*at)

    kinds = [(slope, 1), (slope, -1), (inverse_slope, 1), (inverse_slope, -1)]
    for name, (partial, sign) in zip(names.split(), kinds, strict=True):
        _row(name, *(functools.partial(partial, i, sign) for i in range(count + 1)))


def _polynomial(name: str, slope: Callable[..., Value], *parameters: str) -> Elementwise:
    """``slope(n, ...)`` is the derivative for a degree other than 0."""

    def partial(_: Value, n: Value, *rest: Value) -> Value:
        return np.where(n == 0, 0, slope(np.where(n == 0, 1, n), *rest))

    return _row(name, *(_missing(name, argument) for argument in ("the degree", *parameters)), partial)


def _part(name: str, position: int, partial: Partial) -> Elementwise:
    """One result of a function that has several."""
    row = Elementwise(lambda x: scipy_function(name)(x)[position], partial, name=f"{name}_{position}")
    PARTS.setdefault(name, []).append(row)
    return row


def _student_density(df: Value, t: Value) -> Value:
    return np.exp(-(df + 1) / 2 * np.log1p(t * t / df) - betaln(df / 2, _like(df, 0.5))) / np.sqrt(df)


def student_cdf(df: Value, t: Value) -> Value:
    """Near 0 the incomplete beta function has a square root's corner, so a series takes over there."""
    is_central, half = t * t < 1e-3 * np.minimum(df, 1), _like(df, 0.5)
    far, near = np.where(is_central, 1, t), np.where(is_central, t, 0)
    tail = SPECIAL["betainc"](df / 2, half, df / (df + far * far)) / 2
    term = series = near
    for k in range(1, 8):
        term = -term * near * near / df * ((df - 1) / 2 + k) / k
        series = series + term / (2 * k + 1)
    middle = 0.5 + series * np.exp(-betaln(df / 2, half)) / np.sqrt(df)
    return np.where(is_central, middle, np.where(t < 0, tail, 1 - tail))


def _student_quantile_slope(t: Value, df: Value, p: Value) -> Value:
    """In the degrees of freedom."""
    _, pullback = vjp_flat(lambda df: [student_cdf(df, t)], [np.broadcast_to(df, t.shape)], [True])
    (rate,) = pullback([np.ones(t.shape, t.dtype)])
    return -or_zeros(rate, t) / _student_density(df, t)


def _spherical(name: str) -> Elementwise:
    def partial(_: Value, n: Value, x: Value) -> Value:
        return (n * row(np.abs(n - 1), x) - (n + 1) * row(n + 1, x)) / (2 * n + 1)

    row = Elementwise(lambda n, x: scipy_function(name)(n.astype(int), x), _missing(name, "n"), partial, name=name)
    return row


def _lambert(k: Value, z: Value) -> Value:
    return scipy_function("lambertw")(z, k).astype(z.dtype)


def _exprel_slope(out: Value, x: Value) -> Value:
    return hyp1f1(_like(x, 2), _like(x, 3), x) / 2


def _elliptic_slope(m: Value, a: float, c: float) -> Value:
    """K and E are π/2 times 2F1(±1/2, 1/2; 1; m), whose derivative has no trouble at m = 0."""
    return c * hyp2f1(_like(m, a), _like(m, 1.5), _like(m, 2), m)


# fmt: off
erf = _row("erf", lambda _, x: _GAUSS * np.exp(-x * x), f="fg_erf_{t}({0})")
_row("erfc", lambda _, x: -_GAUSS * np.exp(-x * x), f="fg_erfc_{t}({0})")
erfcx = _row("erfcx", lambda out, x: 2 * x * out - _GAUSS)
_row("erfi", lambda _, x: _GAUSS * np.exp(x * x))
_row("dawsn", lambda out, x: 1 - 2 * x * out)
_row("erfinv", lambda out, x: np.exp(out * out) / _GAUSS)
_row("erfcinv", lambda out, x: -np.exp(out * out) / _GAUSS)
_row("ndtr", lambda _, x: np.exp(-x * x / 2) / _ROOT_TAU, f="fg_ndtr_{t}({0})")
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
_row("poch", lambda out, z, m: out * (psi(z + m) - psi(z)), lambda out, z, m: out * psi(z + m))
_row("binom", lambda out, n, k: out * (psi(n + 1) - psi(n - k + 1)),
     lambda out, n, k: out * (psi(n - k + 1) - psi(k + 1)))
_distribution("gammainc gammaincc gammaincinv gammainccinv", _gamma_density, 1)
_distribution("betainc betaincc betaincinv betainccinv", _beta_density, 2)
expn: Elementwise = _row("expn", _missing("expn", "n"),
                         lambda out, n, x: np.where(n == 0, -out * (1 + 1 / x), -expn(np.maximum(n - 1, 0), x)))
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
_bessel("yn", 0.5, -0.5), _bessel("kn", -0.5, -0.5)
_bessel("hankel1", 0.5, -0.5), _bessel("hankel2", 0.5, -0.5)
SPHERICAL = {kind: _spherical(f"spherical_{kind}n") for kind in "jy"}
_ai = _part("airy", 0, lambda _, x: _aip(x))
_aip: Elementwise = _part("airy", 1, lambda _, x: x * _ai(x))
_bi = _part("airy", 2, lambda _, x: _bip(x))
_bip: Elementwise = _part("airy", 3, lambda _, x: x * _bi(x))
_part("sici", 0, lambda _, x: np.sinc(x / np.pi)), _part("sici", 1, lambda _, x: np.cos(x) / x)
_part("fresnel", 0, lambda _, x: np.sin(np.pi / 2 * x * x)), _part("fresnel", 1, lambda _, x: np.cos(np.pi / 2 * x * x))
_row("wofz", lambda out, z: 1j * _GAUSS - 2 * z * out)

hyp1f1: Elementwise = _row("hyp1f1", *(_missing("hyp1f1", p) for p in "ab"),
                           lambda _, a, b, x: a / b * hyp1f1(a + 1, b + 1, x))
hyp2f1: Elementwise = _row("hyp2f1", *(_missing("hyp2f1", p) for p in "abc"),
                           lambda _, a, b, c, x: a * b / c * hyp2f1(a + 1, b + 1, c + 1, x))
_row("exprel", _exprel_slope, f="{0} == 0 ? 1 : {0} == INFINITY ? {0} : fg_expm1_{t}({0}) / {0}")
_row("ellipk", lambda _, m: _elliptic_slope(m, 1.5, np.pi / 8))
_row("ellipe", lambda _, m: _elliptic_slope(m, 0.5, -np.pi / 8))

stdtrit = _row("stdtrit", _student_quantile_slope, lambda out, df, p: 1 / _student_density(df, out))
lambertw = Elementwise(_lambert, None, lambda out, k, z: np.exp(-out) / (1 + out), name="lambertw")

gegenbauer: Elementwise = _polynomial("eval_gegenbauer", lambda n, a, x: 2 * a * gegenbauer(n - 1, a + 1, x), "alpha")
chebyu = _polynomial("eval_chebyu", lambda n, x: 2 * gegenbauer(n - 1, _like(x, 2), x))
_polynomial("eval_chebyt", lambda n, x: n * chebyu(n - 1, x))
_polynomial("eval_legendre", lambda n, x: gegenbauer(n - 1, _like(x, 1.5), x))
laguerre: Elementwise = _polynomial("eval_genlaguerre", lambda n, a, x: -laguerre(n - 1, a + 1, x), "alpha")
_polynomial("eval_laguerre", lambda n, x: -laguerre(n - 1, _like(x, 1), x))
hermite: Elementwise = _polynomial("eval_hermite", lambda n, x: 2 * n * hermite(n - 1, x))
hermitenorm: Elementwise = _polynomial("eval_hermitenorm", lambda n, x: n * hermitenorm(n - 1, x))
jacobi: Elementwise = _polynomial(
    "eval_jacobi", lambda n, a, b, x: (n + a + b + 1) / 2 * jacobi(n - 1, a + 1, b + 1, x), "alpha", "beta")
# fmt: on

# The rows whose formulas hold for complex operands too.
HOLOMORPHIC = {"erf", "erfc", "erfcx", "erfi", "dawsn", "ndtr", "gamma", "loggamma", "psi", "exp1", "xlogy", "xlog1py"}
HOLOMORPHIC |= {"wofz", "jv", "yv", "iv", "kv", "hankel1", "hankel2", "expi"}
