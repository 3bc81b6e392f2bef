"""The distributions in their standard form, before ``loc`` and ``scale``. Each formula takes ``(x, *shapes)``.

``cdf`` and ``sf`` each keep their relative accuracy in their own tail. Formulas need only hold inside the support.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy import arctan, exp, expm1, inf, log, log1p, pi, sqrt, tan, where
from scipy import special as sp

from flatgrad.ad.core.types import Value
from flatgrad.ad.primitives.elementwise import scale
from flatgrad.ad.primitives.special import student_logpdf

Formula = Callable[..., Value]
Pair = Callable[..., tuple[Value | float, Value | float]]
_LOG_ROOT_TAU = float(log(2 * pi) / 2)


def _positive(*shapes: Value) -> Value:
    return np.all(np.stack(np.broadcast_arrays(*shapes)) > 0, 0) if shapes else np.ones((), bool)


class Family(NamedTuple):
    """The formulas of one distribution.

    ``moments`` gives the mean and variance; it and ``support`` take only the shapes.
    """

    log_density: Formula
    support: Pair
    moments: Pair | None = None
    cdf: Formula | None = None
    sf: Formula | None = None
    ppf: Formula | None = None
    isf: Formula | None = None
    logcdf: Formula | None = None
    logsf: Formula | None = None
    valid: Formula = _positive
    is_open: bool = False  # the density is zero at the ends of the support


def whole_line(*_: Value) -> tuple[float, float]:
    return -inf, inf


def _half_line(*_: Value) -> tuple[float, float]:
    return 0, inf


def _unit(*_: Value) -> tuple[float, float]:
    return 0, 1


def _symmetric(density: Formula, moments: Pair, cdf: Formula, ppf: Formula, logcdf: Formula | None = None) -> Family:
    def mirrored(formula: Formula) -> Formula:
        return lambda x, *shapes: formula(-x, *shapes)

    tails = cdf, mirrored(cdf), ppf, lambda q, *shapes: -ppf(q, *shapes)
    return Family(density, whole_line, moments, *tails, logcdf, mirrored(logcdf) if logcdf else None)


def _log1mexp(x: Value) -> Value:
    return where(x > -0.7, log(-expm1(x)), log1p(-exp(x)))


def _log1p_square(x: Value) -> Value:
    """``log(1 + x * x)``. Above 1e150 the square could overflow, and the 1 is negligible."""
    is_huge = np.abs(x) > 1e150
    return log1p(where(is_huge, np.abs(x), x * x)) * where(is_huge, 2, 1)


def _by_hazard(density: Formula, support: Pair, moments: Pair, hazard: Formula, inverse: Formula) -> Family:
    """A family from its cumulative hazard, ``-log(sf)``, and the inverse of that."""
    return Family(
        density,
        support,
        moments,
        cdf=lambda x, *shapes: -expm1(-hazard(x, *shapes)),
        sf=lambda x, *shapes: exp(-hazard(x, *shapes)),
        ppf=lambda q, *shapes: inverse(-log1p(-q), *shapes),
        isf=lambda q, *shapes: inverse(-log(q), *shapes),
        logcdf=lambda x, *shapes: _log1mexp(-hazard(x, *shapes)),
        logsf=lambda x, *shapes: -hazard(x, *shapes),
    )


def _reflected(other: Family) -> Family:
    """The distribution of -x, for one on the whole line."""

    def at_minus(formula: Formula | None) -> Formula | None:
        return (lambda x, *shapes: formula(-x, *shapes)) if formula else None

    def negated(formula: Formula | None) -> Formula | None:
        return (lambda q, *shapes: -formula(q, *shapes)) if formula else None

    tails = at_minus(other.sf), at_minus(other.cdf), negated(other.isf), negated(other.ppf)
    logs = at_minus(other.logsf), at_minus(other.logcdf)
    return Family(lambda x, *shapes: other.log_density(-x, *shapes), whole_line, None, *tails, *logs)


def _by_gamma(
    density: Formula, moments: Pair, shape: Formula, to: Formula, back: Formula, falls: bool = False
) -> Family:
    """The family of an x for which ``to(x)`` has a gamma distribution. ``falls`` says that ``to`` is decreasing."""
    lower, upper = (sp.gammainc, sp.gammaincinv), (sp.gammaincc, sp.gammainccinv)
    (cdf, ppf), (sf, isf) = (upper, lower) if falls else (lower, upper)
    return Family(
        density,
        _half_line,
        moments,
        cdf=lambda x, *shapes: cdf(shape(*shapes), to(x)),
        sf=lambda x, *shapes: sf(shape(*shapes), to(x)),
        ppf=lambda q, *shapes: back(ppf(shape(*shapes), q)),
        isf=lambda q, *shapes: back(isf(shape(*shapes), q)),
        is_open=falls,
    )


def _gamma(x: Value, a: Value) -> Value:
    return sp.xlogy(a - 1, x) - x - sp.gammaln(a)


def _chi_moments(df: Value) -> tuple[Value, Value]:
    mean = 2**0.5 * sp.poch(df / 2, 0.5)
    return mean, df - mean**2


def _student_moments(df: Value) -> tuple[Value, Value]:
    return where(df > 1, 0, inf), where(df > 2, 1 + 2 / (df - 2), where(df > 1, inf, np.nan))


def _log_mass(a: Value, b: Value) -> Value:
    """The log probability that a standard normal lies between a and b, computed from the nearer tail."""
    low, high = where(a > 0, -b, a), where(a > 0, -a, b)
    return sp.log_ndtr(high) + _log1mexp(sp.log_ndtr(low) - sp.log_ndtr(high))


def _truncated_ppf(q: Value, a: Value, b: Value) -> Value:
    share = log(q) + _log_mass(a, b)
    rest = log1p(-q) + _log_mass(a, b)
    return where(
        a < 0, sp.ndtri_exp(np.logaddexp(sp.log_ndtr(a), share)), -sp.ndtri_exp(np.logaddexp(sp.log_ndtr(-b), rest))
    )


def _reduced(x: Value, c: Value) -> Value:
    """log(1 + c x) / c, with its derivatives at c = 0."""
    z = c * x
    small = np.abs(z) < 1e-3
    series = x * sum((-z) ** k / (k + 1) for k in range(8))
    return where(small, series, log1p(where(small, 0, z)) / where(small, 1, c))


def _expanded(y: Value, c: Value) -> Value:
    return y * sp.exprel(c * y)


def _extreme(x: Value, c: Value) -> Value:
    y = _reduced(x, -c)
    return -(1 - c) * y - exp(-y)


def _probability(*shapes: Value) -> Value:
    return (shapes[-1] >= 0) & (shapes[-1] <= 1)


def _any(*shapes: Value) -> Value:
    return np.isfinite(shapes[0])


def _log_choose(n: Value, k: Value) -> Value:
    return -log1p(n) - sp.betaln(n - k + 1, k + 1)


def _is_count(n: Value) -> Value:
    return (n >= 0) & (n == np.floor(n))


_GUMBEL = _by_hazard(lambda x: x - exp(x), whole_line, lambda: (-np.euler_gamma, pi**2 / 6), exp, log)

# fmt: off
FAMILIES = {
    "norm": _symmetric(lambda x: -x * x / 2 - _LOG_ROOT_TAU, lambda: (0, 1), sp.ndtr, sp.ndtri, sp.log_ndtr),
    "logistic": _symmetric(lambda x: sp.log_expit(x) + sp.log_expit(-x), lambda: (0, pi**2 / 3), sp.expit, sp.logit,
                           sp.log_expit),
    "laplace": _symmetric(lambda x: -np.abs(x) - log(2), lambda: (0, 2),
                          lambda x: where(x > 0, 1 - exp(-x) / 2, exp(x) / 2),
                          lambda q: where(q > 0.5, -log(2 * (1 - q)), log(2 * q)),
                          lambda x: where(x > 0, log1p(-exp(-x) / 2), x - log(2))),
    "cauchy": _symmetric(lambda x: -log(pi) - _log1p_square(x), lambda: (np.nan, np.nan),
                         lambda x: np.arctan2(1, -x) / pi,
                         lambda q: where(np.abs(q - 0.5) < 0.25, tan(pi * (q - 0.5)), -1 / tan(pi * (q - np.rint(q))))),
    "t": _symmetric(lambda x, df: student_logpdf(df, x), _student_moments, lambda x, df: sp.stdtr(df, x),
                    lambda q, df: sp.stdtrit(df, q)),
    "uniform": Family(np.zeros_like, _unit, lambda: (0.5, 1 / 12), np.positive, lambda x: 1 - x, np.positive,
                      lambda q: 1 - q),
    "loguniform": Family(lambda x, a, b: -log(x) - log(log(b) - log(a)), lambda a, b: (a, b), None,
                         lambda x, a, b: (log(x) - log(a)) / (log(b) - log(a)),
                         lambda x, a, b: (log(b) - log(x)) / (log(b) - log(a)),
                         lambda q, a, b: a ** (1 - q) * b**q, lambda q, a, b: b ** (1 - q) * a**q,
                         valid=lambda a, b: (a > 0) & (b > a)),
    "expon": _by_hazard(np.negative, _half_line, lambda: (1, 1), np.positive, np.positive),
    "rayleigh": _by_hazard(lambda x: log(x) - x * x / 2, _half_line, lambda: (sqrt(pi / 2), 2 - pi / 2),
                           lambda x: x * x / 2, lambda h: sqrt(2 * h))._replace(is_open=True),
    "weibull_min": _by_hazard(lambda x, c: log(c) + sp.xlogy(c - 1, x) - x**c, _half_line,
                              lambda c: (sp.gamma(1 + 1 / c), sp.gamma(1 + 2 / c) - sp.gamma(1 + 1 / c) ** 2),
                              np.power, lambda h, c: h ** (1 / c)),
    "pareto": _by_hazard(lambda x, b: log(b) - (b + 1) * log(x), lambda b: (1, inf),
                         lambda b: (where(b > 1, b / (b - 1), inf), where(b > 2, b / (b - 2) / (b - 1) ** 2, inf)),
                         lambda x, b: b * log(x), lambda h, b: exp(h / b)),
    "genpareto": _by_hazard(lambda x, c: where(x == inf, -inf, -scale(1 + c, _reduced(x, c))),
                            lambda c: (0, where(c < 0, -1 / c, inf)),
                            lambda c: (where(c < 1, 1 / (1 - c), inf),
                                       where(c < 0.5, 1 / (1 - c) ** 2 / (1 - 2 * c), np.nan)),
                            _reduced, _expanded)._replace(valid=_any),
    "gumbel_l": _GUMBEL,
    "gumbel_r": _reflected(_GUMBEL)._replace(moments=lambda: (np.euler_gamma, pi**2 / 6)),
    "genextreme": Family(_extreme, lambda c: (where(c < 0, 1 / c, -inf), where(c > 0, 1 / c, inf)), None,
                         lambda x, c: exp(-exp(-_reduced(x, -c))), lambda x, c: -expm1(-exp(-_reduced(x, -c))),
                         lambda q, c: _expanded(-log(-log(q)), -c), lambda q, c: _expanded(-log(-log1p(-q)), -c),
                         lambda x, c: -exp(-_reduced(x, -c)), valid=_any, is_open=True),
    "lognorm": Family(lambda x, s: -((log(x) / s) ** 2) / 2 - log(s * x) - _LOG_ROOT_TAU, _half_line,
                      lambda s: (exp(s * s / 2), exp(s * s) * expm1(s * s)),
                      lambda x, s: sp.ndtr(log(x) / s), lambda x, s: sp.ndtr(-log(x) / s),
                      lambda q, s: exp(s * sp.ndtri(q)), lambda q, s: exp(-s * sp.ndtri(q)),
                      lambda x, s: sp.log_ndtr(log(x) / s), lambda x, s: sp.log_ndtr(-log(x) / s), is_open=True),
    "halfnorm": Family(lambda x: log(2) - x * x / 2 - _LOG_ROOT_TAU, _half_line, lambda: (sqrt(2 / pi), 1 - 2 / pi),
                       lambda x: sp.erf(x / 2**0.5), lambda x: 2 * sp.ndtr(-x), lambda q: 2**0.5 * sp.erfinv(q),
                       lambda q: -sp.ndtri(q / 2)),
    "halfcauchy": Family(lambda x: log(2 / pi) - log1p(x * x), _half_line, lambda: (inf, inf),
                         lambda x: 2 / pi * arctan(x), lambda x: 2 / pi * np.arctan2(1, x), lambda q: tan(pi / 2 * q),
                         lambda q: 1 / tan(pi / 2 * q)),
    "truncnorm": Family(lambda x, a, b: -x * x / 2 - _LOG_ROOT_TAU - _log_mass(a, b), lambda a, b: (a, b), None,
                        lambda x, a, b: exp(_log_mass(a, x) - _log_mass(a, b)),
                        lambda x, a, b: exp(_log_mass(x, b) - _log_mass(a, b)),
                        _truncated_ppf, lambda q, a, b: -_truncated_ppf(q, -b, -a),
                        lambda x, a, b: _log_mass(a, x) - _log_mass(a, b),
                        lambda x, a, b: _log_mass(x, b) - _log_mass(a, b), valid=np.less),
    "skewnorm": Family(lambda x, a: log(2) - x * x / 2 - _LOG_ROOT_TAU + sp.log_ndtr(scale(a, x)),
                       whole_line, lambda a: (a * sqrt(2 / pi / (1 + a * a)), 1 - 2 / pi * a * a / (1 + a * a)),
                       valid=_any),
    "vonmises": Family(lambda x, kappa: kappa * sp.cosm1(x) - log(2 * pi * sp.i0e(kappa)), whole_line,
                       valid=lambda kappa: kappa >= 0),
    "gamma": _by_gamma(_gamma, lambda a: (a, a), np.positive, np.positive, np.positive),
    "chi2": _by_gamma(lambda x, df: _gamma(x / 2, df / 2) - log(2), lambda df: (df, 2 * df), lambda df: df / 2,
                      lambda x: x / 2, lambda y: 2 * y),
    "chi": _by_gamma(lambda x, df: sp.xlogy(df - 1, x) - x * x / 2 - (df / 2 - 1) * log(2) - sp.gammaln(df / 2),
                     _chi_moments, lambda df: df / 2, lambda x: x * x / 2, lambda y: sqrt(2 * y)),
    "maxwell": _by_gamma(lambda x: 2 * log(x) - x * x / 2 + log(2 / pi) / 2, lambda: (sqrt(8 / pi), 3 - 8 / pi),
                         lambda: np.array(1.5), lambda x: x * x / 2, lambda y: sqrt(2 * y)),
    "invgamma": _by_gamma(lambda x, a: -(a + 1) * log(x) - 1 / x - sp.gammaln(a),
                          lambda a: (where(a > 1, 1 / (a - 1), inf), where(a > 2, 1 / (a - 1) ** 2 / (a - 2), inf)),
                          np.positive, np.reciprocal, np.reciprocal, falls=True),
    "beta": Family(lambda x, a, b: sp.xlogy(a - 1, x) + sp.xlog1py(b - 1, -x) - sp.betaln(a, b), _unit,
                   lambda a, b: (a / (a + b), a * b / (a + b) ** 2 / (a + b + 1)),
                   lambda x, a, b: sp.betainc(a, b, x), lambda x, a, b: sp.betaincc(a, b, x),
                   lambda q, a, b: sp.betaincinv(a, b, q), lambda q, a, b: sp.betainccinv(a, b, q)),
    "f": Family(lambda x, n, d: n / 2 * log(n / d) + sp.xlogy(n / 2 - 1, x) - (n + d) / 2 * log1p(n * x / d)
                - sp.betaln(n / 2, d / 2), _half_line, None,
                lambda x, n, d: sp.betainc(n / 2, d / 2, n * x / (n * x + d)),
                lambda x, n, d: sp.betainc(d / 2, n / 2, d / (n * x + d)),
                lambda q, n, d: d / n * sp.betaincinv(n / 2, d / 2, q) / sp.betainccinv(d / 2, n / 2, q),
                lambda q, n, d: d / n * sp.betainccinv(n / 2, d / 2, q) / sp.betaincinv(d / 2, n / 2, q)),
    # Discrete distributions, whose formulas are given whole numbers.
    "bernoulli": Family(lambda k, p: sp.xlogy(k, p) + sp.xlog1py(1 - k, -p), _unit, lambda p: (p, p * (1 - p)),
                        lambda k, p: 1 - p, lambda k, p: p, valid=_probability),
    "binom": Family(lambda k, n, p: _log_choose(n, k) + sp.xlogy(k, p) + sp.xlog1py(n - k, -p), lambda n, p: (0, n),
                    lambda n, p: (n * p, n * p * (1 - p)), lambda k, n, p: sp.betaincc(k + 1, n - k, p),
                    lambda k, n, p: sp.betainc(k + 1, n - k, p), valid=lambda n, p: _is_count(n) & _probability(p)),
    "poisson": Family(lambda k, mu: sp.xlogy(k, mu) - mu - sp.gammaln(k + 1), _half_line, lambda mu: (mu, mu),
                      lambda k, mu: sp.gammaincc(k + 1, mu), lambda k, mu: sp.gammainc(k + 1, mu),
                      valid=lambda mu: mu >= 0),
    "geom": Family(lambda k, p: sp.xlog1py(k - 1, -p) + log(p), lambda p: (1, inf), lambda p: (1 / p, (1 - p) / p**2),
                   lambda k, p: -expm1(k * log1p(-p)), lambda k, p: exp(k * log1p(-p)),
                   logsf=lambda k, p: k * log1p(-p), valid=lambda p: (p > 0) & (p <= 1)),
    "nbinom": Family(lambda k, n, p: _log_choose(n + k - 1, k) + n * log(p) + sp.xlog1py(k, -p), _half_line,
                     lambda n, p: (n * (1 - p) / p, n * (1 - p) / p**2), lambda k, n, p: sp.betainc(n, k + 1, p),
                     lambda k, n, p: sp.betaincc(n, k + 1, p), valid=lambda n, p: _positive(n, p) & (p <= 1)),
    "betabinom": Family(lambda k, n, a, b: _log_choose(n, k) + sp.betaln(k + a, n - k + b) - sp.betaln(a, b),
                        lambda n, a, b: (0, n), valid=lambda n, a, b: _is_count(n) & _positive(a, b)),
}
# fmt: on
