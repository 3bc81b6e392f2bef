"""The elementwise primitives of ``scipy.special``. SciPy is imported when one is first evaluated.

Each derivative is written in terms of other rows of the table, so derivatives of every order exist.
"""

import functools
import math
from collections.abc import Callable

import numpy as np

from flatgrad.ad.core import ArrayType, Routine, or_zeros
from flatgrad.ad.core.dual import jvp_flat
from flatgrad.ad.core.errors import TraceError, user_line
from flatgrad.ad.core.types import Value
from flatgrad.ad.primitives import incomplete, ufunc_loops
from flatgrad.ad.primitives.elementwise import Elementwise, Partial, scale

SPECIAL: dict[str, Elementwise] = {}
PARTS: dict[str, list[Elementwise]] = {}
_GAUSS = 2 / math.sqrt(math.pi)
_ROOT_TAU = math.sqrt(2 * math.pi)
_DEGREE = math.pi / 180
_ROOT_HALF = math.sqrt(0.5)


def scipy_function(name: str) -> np.ufunc:
    import scipy.special

    return getattr(scipy.special, name)


class _Ufunc(Elementwise):
    def routine(self, *types: ArrayType) -> Routine | None:
        return ufunc_loops.special(self.name, types, self.infer(*types))


def _row(name: str, *partials: Partial, **c: str) -> Elementwise:
    row = _Ufunc(lambda *args: scipy_function(name)(*args), *partials, name=name, cost=16, **c)  # type: ignore[arg-type]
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
    is_left = x < 0  # reflect, since zeta would sum one term per unit of -x
    sine = np.sin(np.pi * np.where(is_left, x - np.rint(x), 0.5))
    right = zeta(_like(x, 2), np.where(is_left, 1 - x, x))
    return np.where(is_left, (np.pi / sine) ** 2 - right, right)


def _is_pole(x: Value) -> Value:
    """Where ``x`` is a pole of the gamma function."""
    return (x <= 0) & (x == np.floor(x))


def _over_gamma(out: Value, x: Value, rest: Callable[[Value], Value]) -> Value:
    """The derivative of ``out = c / gamma(x)``.

    At a pole that is 0 times infinity, so the reflection formula is used, with ``rest(1 - x) = c gamma(1 - x)``.
    """
    if x.dtype.kind == "c":
        return -out * psi(x)
    is_pole = _is_pole(x)
    reflected = np.where(is_pole, 1 - x, 1)
    digamma = psi(np.where(is_pole, 1 - x, x))
    return np.where(is_pole, np.cos(np.pi * x) * rest(reflected), 0) - out * digamma


def _psi_difference(x: Value, step: Value) -> Value:
    """``psi(x + step) - psi(x)``, by an asymptotic series for large x, where the terms cancel."""
    is_large = np.minimum(x, x + step) > 1000
    low = np.where(is_large, x, 1)
    share = np.where(is_large, step, 0) / low
    series = np.log1p(share) + share / (low * (1 + share)) * (0.5 + (2 + share) / (12 * low * (1 + share)))
    return np.where(is_large, series, psi(x + step) - psi(x))


def _binom_slope_in_n(out: Value, n: Value, k: Value) -> Value:
    return np.where(n - k > 0, out * _psi_difference(n - k + 1, k), out * psi(n + 1) + _binom_slope(out, n, n - k + 1))


def _binom_slope(out: Value, n: Value, x: Value) -> Value:
    """The derivative of binom through its factor 1 / gamma(x), where x is k + 1 or n - k + 1."""
    return _over_gamma(out, x, lambda reflected: beta(n + 1, reflected))


def _beta_slope(out: Value, a: Value, b: Value) -> Value:
    return out * psi(a) + _over_gamma(out, a + b, lambda reflected: gamma(a) * gamma(b) * gamma(reflected))


def _poch_slope(out: Value, z: Value, m: Value) -> Value:
    """The derivative of poch in z. Where z and z + m are both poles of gamma, poch is a polynomial."""
    both = _is_pole(z) & _is_pole(z + m)
    top = np.where(both, 1 - z - m, z + m)
    below = _over_gamma(out, np.where(both, 1 - z, z), lambda reflected: gamma(top) * gamma(reflected))
    return np.where(z > 0, out * _psi_difference(z, m), out * psi(top) + below)


def _by_formula(name: str, formula: Callable[..., Value], count: int) -> Elementwise:
    """A table row that SciPy evaluates, and whose derivatives come from an equivalent formula in other rows."""

    def partial(position: int, out: Value, *operands: Value) -> Value:
        tangents = [np.ones(x.shape, x.dtype) if i == position else None for i, x in enumerate(operands)]
        return or_zeros(jvp_flat(lambda *own: [formula(*own)], operands, tangents)[1][0], out)

    return _row(name, *(functools.partial(partial, position) for position in range(count)))


def _bessel(
    name: str, below: float, above: float, damping: Callable[[Value], Value | int] | None = None
) -> Elementwise:
    """A Bessel function of order v, whose derivative is ``below * f(v - 1) + above * f(v + 1)``.

    For a scaled function, ``damping(x)`` is the logarithmic derivative of the scale factor.
    """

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
    """Register a regularised incomplete integral with ``count`` parameters, its complement, and the inverse of each."""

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
    """Register an orthogonal polynomial. ``slope(n, ...)`` is its derivative for a degree other than 0."""

    def partial(_: Value, n: Value, *rest: Value) -> Value:
        return np.where(n == 0, 0, slope(np.where(n == 0, 1, n), *rest))

    return _row(name, *(_missing(name, argument) for argument in ("the degree", *parameters)), partial)


def _part(name: str, position: int, *partials: Partial) -> Elementwise:
    """Register one result of a function that has several."""
    row = Elementwise(lambda *args: scipy_function(name)(*args)[position], *partials, name=f"{name}_{position}")
    PARTS.setdefault(name, []).append(row)
    return row


def student_logpdf(df: Value, t: Value) -> Value:
    finite = np.where(np.isinf(df), 1, df)
    heavy = -(finite + 1) / 2 * np.log1p(t * t / finite) - betaln(finite / 2, _like(df, 0.5)) - np.log(finite) / 2
    return np.where(np.isinf(df), -t * t / 2 - math.log(_ROOT_TAU), heavy)


def _student_cdf_slope(_: Value, df: Value, t: Value) -> Value:
    """The derivative of stdtr in the degrees of freedom.

    Near t = 0 the incomplete beta form has a square-root singularity, so a series is used.
    """
    is_central, half = t * t < 1e-3 * np.minimum(df, 1), _like(df, 0.5)
    far, near = np.where(is_central, 1, t), np.where(is_central, t, 0)

    def cdf(df: Value) -> list[Value]:
        tail = SPECIAL["betainc"](df / 2, half, df / (df + far * far)) / 2
        term = series = near
        for k in range(1, 8):
            term = -term * near * near / df * ((df - 1) / 2 + k) / k
            series = series + term / (2 * k + 1)
        middle = series * np.exp(-betaln(df / 2, half)) / np.sqrt(df)
        return [np.where(is_central, middle, np.where(t < 0, tail, -tail))]

    (slope,) = jvp_flat(cdf, [np.where(np.isinf(df), 1, df)], [np.ones(df.shape, df.dtype)])[1]
    limit = t * (1 + t * t) * np.exp(-t * t / 2) / (4 * _ROOT_TAU * df * df)
    return np.where(df > 1e6 * (1 + t**4), limit, or_zeros(slope, df))


def _voigt(x: Value, sigma: Value, gamma: Value) -> Value:
    """The Voigt profile.

    Far from a narrow Gaussian the derivatives of wofz cancel, so its asymptotic series is used.
    """
    place = x + 1j * gamma
    is_sharp = 30 * sigma <= np.abs(place)
    width, far = np.where(is_sharp, 1, sigma) * 2**0.5, np.where(is_sharp, place, 1)
    term = series = 1j / far
    for k in range(1, 8):
        term = term * (2 * k - 1) * (sigma / far) ** 2
        series = series + term
    return np.where(is_sharp, series.real / np.pi, SPECIAL["wofz"](place / width).real / (width * np.pi**0.5))


def _legendre_slope(out: Value, m: Value, v: Value, x: Value) -> Value:
    """The derivative of lpmv in x.

    For an integer degree, lpmv is a power of 1 - x² times a polynomial, a form that is valid at x = ±1 too.
    """
    order, n = np.abs(m), np.where(v < 0, -v - 1, v)
    is_whole = (n == np.floor(n)) & (order <= n)
    factor = (-2) ** order * poch(_like(x, 0.5), order)
    factor = np.where(m < 0, factor * (-1) ** order / poch(n - order + 1, 2 * order), factor)
    degree, square = np.where(is_whole, n - order, 0), 1 - x * x
    inner = np.where(degree == 0, 0, (2 * order + 1) * gegenbauer(np.maximum(degree - 1, 0), order + 1.5, x))
    outer = order * x * square ** np.where(order == 0, 0, order / 2 - 1) * gegenbauer(degree, order + 0.5, x)
    general = ((v - m + 1) * lpmv(m, v + 1, x) - (v + 1) * x * out) / -square
    return np.where(is_whole, factor * (square ** (order / 2) * inner - outer), general)


def _polar_slope(_: Value, n: Value, m: Value, theta: Value) -> Value:
    up, down = (np.sqrt(np.maximum((n - k) * (n + k + 1), 0)) for k in (m, -m))
    slope = (up * sph_legendre_p(n, m + 1, theta) - down * sph_legendre_p(n, m - 1, theta)) / 2
    return np.where(np.abs(m) > n, 0, np.where(np.sin(theta) < 0, -slope, slope))


def _sine_series(phi: Value, m: Value, power: float) -> Value:
    """The derivative in m of the integral of (1 - m sin²)^power from 0 to phi, as a series for small m."""
    integral, total, coefficient = phi, np.zeros((), phi.dtype), 1.0
    for k in range(1, 9):
        integral = ((2 * k - 1) * integral - np.sin(phi) ** (2 * k - 1) * np.cos(phi)) / (2 * k)
        coefficient *= (k - 1 - power) / k
        total = total + k * coefficient * m ** (k - 1) * integral
    return total


def _second_kind_slope(e: Value, phi: Value, m: Value) -> Value:
    is_small = np.abs(m) < 0.01
    return np.where(is_small, _sine_series(phi, m, 0.5), (e - ellipkinc(phi, m)) / np.where(is_small, 1, 2 * m))


def _first_kind_slope(f: Value, phi: Value, m: Value) -> Value:
    is_small, edge = np.abs(m) < 0.01, np.sin(2 * phi) / (4 * _delta(phi, m))
    wide = np.where(is_small, 0.5, m)
    return np.where(
        is_small, _sine_series(phi, m, -0.5), (ellipeinc(phi, m) / (2 * wide) - edge) / (1 - wide) - f / (2 * wide)
    )


def _delta(phi: Value, m: Value) -> Value:
    return np.sqrt(1 - m * np.sin(phi) ** 2)


def _jacobi(position: int, per_amplitude: Callable[[Value, Value], Value | int], direct: Partial = None) -> Elementwise:
    """Register one result of ellipj, as a function of the amplitude and of m.

    The amplitude is the inverse of ellipkinc.
    """

    def in_u(_: Value, u: Value, m: Value) -> Value:
        return per_amplitude(u, m) * _dn(u, m)

    def in_m(out: Value, u: Value, m: Value) -> Value:
        through = -in_u(out, u, m) * _first_kind_slope(u, _am(u, m), m)
        return through + direct(out, u, m) if callable(direct) else through

    return _part("ellipj", position, in_u, in_m)


def _spherical(name: str) -> Elementwise:
    def partial(_: Value, n: Value, x: Value) -> Value:
        return (n * row(np.abs(n - 1), x) - (n + 1) * row(n + 1, x)) / (2 * n + 1)

    row = Elementwise(lambda n, x: scipy_function(name)(n.astype(int), x), _missing(name, "n"), partial, name=name)
    return row


def _lambert(k: Value, z: Value) -> Value:
    return scipy_function("lambertw")(z, k).astype(z.dtype)


def _exprel_slope(out: Value, x: Value) -> Value:
    is_near = np.abs(x) < 1
    series = hyp1f1(_like(x, 2), _like(x, 3), np.where(is_near, x, 0)) / 2
    return np.where(is_near, series, (np.exp(x) - out) / np.where(is_near, 1, x))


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
_row("ndtri_exp", lambda out, y: _ROOT_TAU / 2 * erfcx(-_ROOT_HALF * out))
sindg: Elementwise = _row("sindg", lambda _, x: _DEGREE * cosdg(x))
cosdg: Elementwise = _row("cosdg", lambda _, x: -_DEGREE * sindg(x))
_row("tandg", lambda out, x: _DEGREE * (1 + out * out))

expit: Elementwise = _row("expit", lambda out, x: out * expit(-x), f="1 / (1 + fg_exp_{t}(-{0}))")
_row("log_expit", lambda _, x: expit(-x), f="({0} < 0 ? {0} : 0) - fg_log1p_{t}(fg_exp_{t}(-fabs{f}({0})))")
_row("logit", lambda _, x: 1 / (x * (1 - x)),
     f="{0} < 0.25f ? fg_log_{t}({0} / (1 - {0})) : fg_log1p_{t}((2 * {0} - 1) / (1 - {0}))")
xlogy = _row("xlogy", lambda _, x, y: np.log(y), lambda _, x, y: scale(x, 1 / y),
             f="({0} == 0) & ({1} == {1}) ? 0 : {0} * fg_log_{t}({1})")
xlog1py = _row("xlog1py", lambda _, x, y: np.log1p(y), lambda _, x, y: scale(x, 1 / (1 + y)),
               f="({0} == 0) & ({1} == {1}) ? 0 : {0} * fg_log1p_{t}({1})")
_row("entr", lambda _, x: -1 - np.log(x), f="{0} == 0 ? 0 : {0} < 0 ? fg_log_{t}(0) : -{0} * fg_log_{t}({0})")
_row("rel_entr", lambda _, x, y: np.log(x) - np.log(y) + 1, lambda _, x, y: -scale(x, 1 / y))
_row("kl_div", lambda _, x, y: np.log(x / y), lambda _, x, y: 1 - scale(x, 1 / y))

zeta: Elementwise = _row("zeta", _missing("zeta", "x"), lambda _, s, q: -s * zeta(s + 1, q))
psi = _row("psi", _trigamma)
gamma = _row("gamma", lambda out, x: out * psi(x), f="tgamma{f}({0})")
gammaln = _row("gammaln", lambda _, x: psi(x), f="fg_isinf({0}) ? {0} : lgamma{f}({0})")
_row("loggamma", lambda _, x: psi(x))
_row("gammasgn")
betaln = _row("betaln", lambda _, a, b: -_psi_difference(a, b), lambda _, a, b: -_psi_difference(b, a))
_row("rgamma", lambda out, x: _over_gamma(out, x, gamma))
beta = _row("beta", _beta_slope, lambda out, a, b: _beta_slope(out, b, a))
poch = _row("poch", _poch_slope, lambda out, z, m: out * psi(z + m))
_row("binom", _binom_slope_in_n,
     lambda out, n, k: _binom_slope(out, n, k + 1) - _binom_slope(out, n, n - k + 1))
_distribution("gammainc gammaincc gammaincinv gammainccinv", _gamma_density, 1)
_distribution("betainc betaincc betaincinv betainccinv", _beta_density, 2)
_by_formula("chdtr", lambda df, x: SPECIAL["gammainc"](df / 2, x / 2), 2)
_by_formula("chdtrc", lambda df, x: SPECIAL["gammaincc"](df / 2, x / 2), 2)
_by_formula("fdtr", lambda n, d, x: SPECIAL["betainc"](n / 2, d / 2, n * x / (n * x + d)), 3)
_by_formula("fdtrc", lambda n, d, x: SPECIAL["betainc"](d / 2, n / 2, d / (n * x + d)), 3)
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
_by_formula("voigt_profile", _voigt, 3)

hyp1f1: Elementwise = _row("hyp1f1", *(_missing("hyp1f1", p) for p in "ab"),
                           lambda _, a, b, x: a / b * hyp1f1(a + 1, b + 1, x))
hyp2f1: Elementwise = _row("hyp2f1", *(_missing("hyp2f1", p) for p in "abc"),
                           lambda _, a, b, c, x: a * b / c * hyp2f1(a + 1, b + 1, c + 1, x))
_row("exprel", _exprel_slope, f="{0} == 0 ? 1 : {0} == INFINITY ? {0} : fg_expm1_{t}({0}) / {0}")
_row("ellipk", lambda _, m: _elliptic_slope(m, 1.5, np.pi / 8))
_row("ellipe", lambda _, m: _elliptic_slope(m, 0.5, -np.pi / 8))
ellipkinc = _row("ellipkinc", lambda _, phi, m: 1 / _delta(phi, m), _first_kind_slope)
ellipeinc = _row("ellipeinc", lambda _, phi, m: _delta(phi, m), _second_kind_slope)
_sn: Elementwise = _jacobi(0, lambda u, m: _cn(u, m))
_cn: Elementwise = _jacobi(1, lambda u, m: -_sn(u, m))
_dn: Elementwise = _jacobi(2, lambda u, m: -m * _sn(u, m) * _cn(u, m) / _dn(u, m),
                           lambda out, u, m: -_sn(u, m) ** 2 / (2 * out))
_am = _jacobi(3, lambda u, m: 1)

_row("stdtr", _student_cdf_slope, lambda _, df, t: np.exp(student_logpdf(df, t)))
_row("stdtrit", lambda t, df, p: -_student_cdf_slope(p, df, t) / np.exp(student_logpdf(df, t)),
     lambda t, df, p: np.exp(-student_logpdf(df, t)))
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
lpmv = _row("lpmv", _missing("lpmv", "the order"), _missing("lpmv", "the degree"), _legendre_slope)
sph_legendre_p = Elementwise(
    lambda n, m, theta: scipy_function("sph_legendre_p")(n.astype(int), m.astype(int), theta)[0].astype(theta.dtype),
    None, None, _polar_slope, name="sph_legendre_p")
# fmt: on

# The rows whose formulas hold for complex operands too.
HOLOMORPHIC = {"erf", "erfc", "erfcx", "erfi", "dawsn", "ndtr", "gamma", "loggamma", "psi", "exp1", "xlogy", "xlog1py"}
HOLOMORPHIC |= {"wofz", "jv", "yv", "iv", "kv", "hankel1", "hankel2", "expi"}
