import numpy as np

from .table import Row

X, Q, COUNTS = np.array([-0.7, 0.35, 0.9, 1.7, 4.2]), np.array([0.02, 0.45, 0.9]), np.array([-1, 0, 1, 2.5, 3, 9])
TAILS = ["cdf", "sf", "logcdf", "logsf"]
WITHOUT_SHAPES = "norm logistic laplace cauchy uniform expon rayleigh gumbel_l gumbel_r halfnorm halfcauchy maxwell"
SHAPES = dict.fromkeys(WITHOUT_SHAPES.split(), ())
SHAPES |= dict.fromkeys(["t", "weibull_min", "pareto", "gamma", "chi2", "chi", "invgamma"], (2.6,))
SHAPES |= {"lognorm": (0.6,), "genpareto": (-0.3,), "genextreme": (0.3,), "beta": (0.8, 2.5), "f": (3.0, 7.0)}
SHAPES |= {"truncnorm": (-0.5, 2.0), "loguniform": (0.4, 2.0)}
DISCRETE = {
    "bernoulli": lambda p: (p,),
    "binom": lambda p: (5, p),
    "poisson": lambda p: (4 * p,),
    "geom": lambda p: (p,),
}
DISCRETE["nbinom"] = lambda p: (7 * p, p)


def continuous(name):
    def f(sp, x, q, loc, scale, *shapes):
        dist = getattr(sp.stats, name)
        frozen = dist(*shapes, loc, scale=scale)
        moments = [] if name in ("genextreme", "f", "truncnorm", "loguniform") else [frozen.mean(), frozen.var()]
        tails = [getattr(frozen, method)(x) for method in TAILS]
        return dist.logpdf(x, *shapes, loc, scale), frozen.pdf(x), tails, frozen.ppf(q), dist.isf(q, *shapes), moments

    return Row(name, f, X, Q, 0.1, 1.2, *SHAPES[name], step=1e-5, slope=3e-6, compiled=name in ("norm", "gamma"))


def discrete(name):
    def f(sp, p):
        dist, shapes = getattr(sp.stats, name), DISCRETE[name](p)
        frozen = dist(*shapes)
        return dist.logpmf(COUNTS, *shapes, loc=1), [getattr(frozen, m)(COUNTS) for m in ["pmf", *TAILS]], frozen.std()

    return Row(name, f, 0.35, compiled=name == "poisson")


def other_methods(sp, loc, scale):
    frozen = sp.stats.t(4, loc=loc, scale=scale)
    draws = frozen.rvs((3, 2), np.random.default_rng(0)), sp.stats.norm.rvs(loc, scale, random_state=1)
    return frozen.interval(0.9), frozen.median(), frozen.entropy(), sp.stats.uniform.support(loc, scale), draws


def constant_distributions(sp, x):
    frozen = sp.stats.gamma(2, scale=3), sp.stats.multivariate_normal([0, 1], [2, 3]), sp.stats.dirichlet([1, 2, 3])
    return [dist.logpdf(x / 2) for dist in frozen], sp.stats.norm.cdf(x=x, scale=2), frozen[0].ppf(q=x)


def ellipsoids(sp, x, mean, a, df):
    cov, normal = a @ a.T + np.eye(2), sp.stats.multivariate_normal
    plain = normal.logpdf(x, mean, cov), normal.pdf(x[0], cov=cov), normal.logpdf(x[:, 0], mean[0], df)
    return plain, normal(mean, np.diag(cov)).logpdf(x), sp.stats.multivariate_t(mean, cov, df).pdf(x)


def simplices(sp, x, alpha):
    p = alpha / alpha.sum()
    counts = sp.stats.multinomial.logpmf([[1, 2, 1], [1, 1, 1]], 4, p), sp.stats.multinomial(4, p).pmf([0, 2, 2])
    return sp.stats.dirichlet.logpdf(x / x.sum(0), alpha), sp.stats.dirichlet(alpha).pdf(x[:2, 0] / 2), counts


def summaries(sp, x):
    names = ["skew", "kurtosis", "zscore", "sem", "gmean", "hmean", "entropy"]
    unbiased = sp.stats.skew(x, 1, False), sp.stats.kurtosis(x, None, False, False)
    return (
        [getattr(sp.stats, name)(x) for name in names],
        unbiased,
        sp.stats.moment(x, 3),
        sp.stats.entropy(x, x[0], 2, 1),
    )


def correlations(sp, x, y):
    fit = sp.stats.linregress(x, y)
    return tuple(sp.stats.pearsonr(x, y)), tuple(fit), fit.intercept_stderr


ROWS = [
    *map(continuous, SHAPES),
    *map(discrete, DISCRETE),
    Row("densities alone", lambda sp, x, a: (sp.stats.skewnorm.logpdf(x, a), sp.stats.vonmises.pdf(x, a)), X, 1.3),
    Row("betabinom", lambda sp, a, b: sp.stats.betabinom.logpmf(COUNTS, 5, a, b), 0.7, 2.0),
    Row("shape of zero", lambda sp, x, c: (sp.stats.genextreme.logpdf(x, c), sp.stats.genpareto.ppf(Q, c)), X, 0.0),
    Row(
        "far tails",
        lambda sp, x, a: (sp.stats.norm.logsf(40 * x), sp.stats.truncnorm.logpdf(a + x, a, np.inf)),
        X,
        30.0,
    ),
    Row(
        "invalid",
        lambda sp, x: (sp.stats.norm.pdf(x, scale=-1), sp.stats.gamma.cdf(x, -1), sp.stats.norm.ppf(x + 2)),
        X,
    ),
    Row("other methods", other_methods, (2,), 1.3),
    Row("constant distributions", constant_distributions, (2,)),
    Row("ellipsoids", ellipsoids, (3, 2), (2,), (2, 2), 3.5, compiled=True),
    Row("simplices", simplices, (3, 2), (3,)),
    Row("summaries", summaries, (5, 4)),
    Row("correlations", correlations, (6,), (6,)),
]
