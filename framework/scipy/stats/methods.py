"""The methods of univariate distributions, plain and frozen: arguments, ``loc`` and ``scale``, and the support."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
import scipy.stats as ss
from scipy.stats._distn_infrastructure import rv_continuous_frozen, rv_discrete_frozen, rv_frozen, rv_generic

from flatgrad.ad.core import Tracer
from flatgrad.ad.core.types import ArrayLike, Params, Value
from flatgrad.ad.numpy.handle import wrap
from flatgrad.ad.python.calls.inlining import inlined
from flatgrad.ad.python.methods import resolved
from flatgrad.scipy.dispatch import Proxy, overrides_method, unsupported
from flatgrad.scipy.operands import check, doubles
from flatgrad.scipy.stats.families import FAMILIES, Family, Formula, whole_line

Distribution: TypeAlias = Any  # SciPy's object, or the Proxy of a frozen one


@functools.cache
def _signature(shapes: str | None, has_scale: bool) -> inspect.Signature:
    defaults = dict.fromkeys((shapes or "").replace(",", " ").split(), inspect.Parameter.empty)
    rest = {"loc": 0.0, "scale": 1.0, "size": None} if has_scale else {"loc": 0.0, "size": None}
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    return inspect.Signature([inspect.Parameter(name, kind, default=d) for name, d in {**defaults, **rest}.items()])


class _Bound:
    """A distribution with its parameters, for the call of one ``method``."""

    def __init__(self, dist: Distribution, method: str, args: Sequence[ArrayLike], kwds: Params) -> None:
        self.dist, self.label = dist, f"stats.{dist.name}.{method}"
        self.is_discrete = isinstance(dist, ss.rv_discrete)
        bound = _signature(dist.shapes, not self.is_discrete).bind(*args, **kwds)
        bound.apply_defaults()
        given = dict(bound.arguments)
        self.size, self.loc, self.scale = given.pop("size"), doubles(given.pop("loc")), doubles(given.pop("scale", 1))
        self.shapes = [doubles(shape) for shape in given.values()]

    @property
    def family(self) -> Family:
        if self.dist.name not in FAMILIES or type(self.dist) is not type(getattr(ss, self.dist.name)):
            raise unsupported(self.label)
        return FAMILIES[self.dist.name]

    def _formula(self, name: str) -> Formula:
        if (formula := getattr(self.family, name)) is None:
            raise unsupported(self.label)
        return lambda x: formula(x, *self.shapes)

    def _if_valid(self, y: Value, x: Value | None = None) -> Value:
        valid = self.family.valid(*self.shapes) & (self.scale > 0)
        y = np.where(valid if x is None else valid & (x == x), y, np.nan)
        return np.broadcast_to(y, np.broadcast_shapes(y.shape, self.loc.shape, *(s.shape for s in self.shapes)))

    def _standard(self, x: ArrayLike) -> tuple[Value, Value | float, Value | float]:
        return (doubles(x) - self.loc) / self.scale, *self.family.support(*self.shapes)

    def logpdf(self, x: ArrayLike) -> Value:
        z, low, high = self._standard(x)
        y = self._formula("log_density")(z) - np.log(self.scale)
        if self.family.support is not whole_line:
            inside = (z > low) & (z < high) if self.family.is_open else (z >= low) & (z <= high)
            y = np.where(inside & (z == np.floor(z)) if self.is_discrete else inside, y, -np.inf)
        return self._if_valid(y, z)

    def pdf(self, x: ArrayLike) -> Value:
        return np.exp(self.logpdf(x))

    def _tail(self, x: ArrayLike, formula: Formula, below: float, above: float) -> Value:
        z, low, high = self._standard(x)
        y = formula(np.floor(z) if self.is_discrete else z)
        return self._if_valid(
            np.where(z < low if self.is_discrete else z <= low, below, np.where(z >= high, above, y)), z
        )

    def _logarithm(self, own: str, other: str) -> Formula:
        if getattr(self.family, f"log{own}"):
            return self._formula(f"log{own}")

        def formula(z: Value) -> Value:
            p = self._formula(own)(z)
            return np.where(p < 0.5, np.log(p), np.log1p(-self._formula(other)(z)))

        return formula

    def cdf(self, x: ArrayLike) -> Value:
        return self._tail(x, self._formula("cdf"), 0, 1)

    def sf(self, x: ArrayLike) -> Value:
        return self._tail(x, self._formula("sf"), 1, 0)

    def logcdf(self, x: ArrayLike) -> Value:
        return self._tail(x, self._logarithm("cdf", "sf"), -np.inf, 0)

    def logsf(self, x: ArrayLike) -> Value:
        return self._tail(x, self._logarithm("sf", "cdf"), 0, -np.inf)

    def _quantile(self, q: ArrayLike, name: str) -> Value:
        p, ends = doubles(q), self.family.support(*self.shapes)[:: 1 if name == "ppf" else -1]
        z = np.where((p > 0) & (p < 1), self._formula(name)(p), np.nan)
        return self._if_valid(np.where(p == 0, ends[0], np.where(p == 1, ends[1], z)) * self.scale + self.loc)

    def ppf(self, q: ArrayLike) -> Value:
        return self._quantile(q, "ppf")

    def isf(self, q: ArrayLike) -> Value:
        return self._quantile(q, "isf")

    def interval(self, confidence: ArrayLike) -> tuple[Value, Value]:
        level = doubles(confidence)
        check(np.logical_not((level < 0) | (level > 1)), "alpha must be between 0 and 1 inclusive")
        return self.ppf((1 - level) / 2), self.ppf((1 + level) / 2)

    def median(self) -> Value:
        return self.ppf(0.5)

    def _of_constants(self, method: str, **options: object) -> Value:
        """SciPy's own result for the standard form."""
        if any(isinstance(shape, Tracer) for shape in self.shapes):
            raise unsupported(f"{self.label} in a shape parameter")
        return getattr(self.dist, method)(*self.shapes, **options)

    def _moments(self) -> Sequence[Value | float]:
        moments = self.family.moments
        return moments(*self.shapes) if moments else list(map(doubles, resolved(self.dist.stats)(*wrap(self.shapes))))

    def mean(self) -> Value:
        return self._if_valid(self._moments()[0] * self.scale + self.loc)

    def var(self) -> Value:
        return self._if_valid(self._moments()[1] * self.scale**2)

    def std(self) -> Value:
        return np.sqrt(self.var())

    def entropy(self) -> Value:
        return self._if_valid(self._of_constants("entropy") + np.log(self.scale))

    def support(self) -> tuple[Value, ...]:
        return tuple(self._if_valid(end * self.scale + self.loc) for end in self.family.support(*self.shapes))

    def rvs(self, random_state: object) -> Value:
        """SciPy's draws of the standard form, shifted and scaled."""
        if self.is_discrete or type(self.dist).rvs is not ss.rv_continuous.rvs:  # as for draws on a circle
            raise unsupported(self.label)
        shapes = (x.shape for x in (self.loc, self.scale, *self.shapes))
        size = np.broadcast_shapes(*shapes, () if self.size is None else self.size)
        if self.size is not None and size != np.broadcast_shapes(self.size):
            raise ValueError(f"size does not match the broadcast shape of the parameters. {self.size}, {size}")
        return self._of_constants("rvs", size=size, random_state=random_state) * self.scale + self.loc

    pmf, logpmf = pdf, logpdf


def _override(method: str, takes_point: bool) -> None:
    def run(dist: Distribution, args: Sequence[ArrayLike], kwds: Params, *point: object) -> object:
        with np.errstate(all="ignore"):
            return wrap(getattr(_Bound(dist, method, args, kwds), method)(*point))

    def split(args: Sequence[ArrayLike], kwds: Params) -> tuple[Sequence[ArrayLike], Params, Sequence[ArrayLike]]:
        """Separate the distribution's parameters from the evaluation point."""
        named = [key for key in kwds if key in ("x", "k", "q", "confidence")][: takes_point and not args]
        point = [kwds[key] for key in named] or args[:takes_point]
        return args[takes_point:], {key: value for key, value in kwds.items() if key not in named}, point

    def plain(self: Distribution, *args: ArrayLike, **kwds: ArrayLike) -> object:
        if method == "support" and isinstance(self, ss.rv_discrete):  # whose ends are integers
            return inlined(ss.rv_discrete.support)(self, *args, **kwds)
        rest, options, point = split(args, kwds)
        return run(self, rest, options, *point)

    def frozen(self: Distribution, *args: ArrayLike, **kwds: ArrayLike) -> object:
        return resolved(getattr(self.dist, method))(*split(args, kwds)[2], *self.args, **self.kwds)

    _on_both(method, plain, lambda dist, *args, **kwds: _has_formula(dist, method))
    overrides_method(rv_frozen, method)(frozen)


def _has_formula(dist: Distribution, method: str) -> bool:
    """Whether families.py has a formula for this method. If not, SciPy's own Python runs."""
    if dist.name not in FAMILIES or type(dist) is not type(getattr(ss, dist.name)):
        return False
    needed = {"median": "ppf", "interval": "ppf", "logcdf": "cdf", "logsf": "sf"}.get(method, method)
    return getattr(FAMILIES[dist.name], needed, True) is not None


def _on_both(method: str, function: Callable[..., object], when: Callable[..., bool] | None = None) -> None:
    for cls in (ss.rv_continuous, ss.rv_discrete):
        overrides_method(cls, method, when=when)(function)


def _freeze(self: Distribution, *args: ArrayLike, **kwds: ArrayLike) -> Proxy:
    """Freeze a distribution. The parameters are read now, so later writes to them do not affect it."""
    cls = rv_discrete_frozen if isinstance(self, ss.rv_discrete) else rv_continuous_frozen
    named = {key: wrap(doubles(value)) for key, value in kwds.items()}
    return Proxy(cls, dist=self, args=tuple(wrap(doubles(x)) for x in args), kwds=named)


def _rvs(self: Distribution, *args: ArrayLike, random_state: object = None, **kwds: object) -> object:
    return wrap(_Bound(self, "rvs", args, kwds).rvs(random_state))


def _inline(method: str) -> None:
    """Override a method by tracing SciPy's own Python for it."""

    def plain(self: Distribution, *args: object, **kwds: object) -> object:
        return inlined(getattr(rv_generic, method))(self, *args, **kwds)

    _on_both(method, plain, lambda dist, *args, **kwds: _has_formula(dist, method))


_inline("stats")
_inline("moment")
overrides_method(rv_frozen, "stats")(
    lambda self, moments="mv": resolved(self.dist.stats)(*self.args, **self.kwds, moments=moments)
)
overrides_method(rv_frozen, "moment")(lambda self, order: resolved(self.dist.moment)(order, *self.args, **self.kwds))
for _name in ("pdf", "logpdf", "pmf", "logpmf", "cdf", "logcdf", "sf", "logsf", "ppf", "isf", "interval"):
    _override(_name, True)
for _name in ("mean", "var", "std", "median", "entropy", "support"):
    _override(_name, False)
_on_both("__call__", _freeze)
_on_both("freeze", _freeze)
_on_both("rvs", _rvs)
overrides_method(rv_frozen, "rvs")(
    lambda self, size=None, random_state=None: _rvs(
        self.dist, *self.args, size=size, random_state=random_state, **self.kwds
    )
)
