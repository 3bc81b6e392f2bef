"""Statistics, networks, economics and finance."""

import numpy as np

from .case import driver


@driver("pykalman")
def kalman_filter():
    """Likelihood of a track against the noise levels."""
    from pykalman import KalmanFilter

    seen = np.cumsum(np.random.default_rng(0).normal(size=(100, 2)), axis=0)

    def f(x):
        return KalmanFilter(
            transition_matrices=[[1, x[2]], [0, 1]],
            observation_matrices=np.eye(2),
            transition_covariance=x[0] * np.eye(2),
            observation_covariance=x[1] * np.eye(2),
        ).loglikelihood(seen)

    return f, np.array([0.5, 0.8, 0.1])


@driver("lmfit")
def voigt_peak():
    """Residual of a Voigt peak on a line, through Parameters."""
    from lmfit.models import LinearModel, VoigtModel

    t, model = np.linspace(0, 10, 200), VoigtModel() + LinearModel()

    def curve(x):
        return model.eval(model.make_params(amplitude=x[0], center=x[1], sigma=x[2], slope=x[3], intercept=0.1), x=t)

    seen = curve([3.0, 5.2, 0.5, 0.02])
    return lambda x: np.sum((curve(x) - seen) ** 2), np.array([2.5, 5.0, 0.6, 0.03])


@driver("scikit-learn")
def gaussian_process():
    """Held-out error of a Gaussian process against its hyperparameters."""
    from sklearn.gaussian_process import GaussianProcessRegressor
    from sklearn.gaussian_process.kernels import RBF, WhiteKernel

    rng = np.random.default_rng(0)
    u = rng.uniform(0, 5, (60, 1))
    y = np.sin(u[:, 0]) + 0.1 * rng.normal(size=60)

    def f(x):
        process = GaussianProcessRegressor(x[0] * RBF(x[1]) + WhiteKernel(x[2]), optimizer=None).fit(u[:40], y[:40])
        return np.mean((process.predict(u[40:]) - y[40:]) ** 2)

    return f, np.array([1.2, 0.8, 0.05])


@driver("numpy-financial")
def rental_property():
    """Internal rate of return of a mortgaged property against the interest and the rent."""
    import numpy_financial as npf

    years = np.arange(1, 16)

    def f(x):
        flows = x[1] * (1 + x[2]) ** years + npf.pmt(x[0], 15, 200.0)
        return npf.irr(np.r_[-50.0, flows]) + npf.npv(0.05, flows) / 1e3

    return f, np.array([0.04, 22.0, 0.02])


@driver("quantecon")
def monopolist():
    """Cost of a monopolist's optimal policy against demand and the cost of adjusting output."""
    from quantecon import LQ

    def f(x):
        a = np.array([[x[0], 0, 3 * (1 - x[0])], [0, 1, 0], [0, 0, 1]])
        r = x[1] * np.array([[1.0, -1, 0], [-1, 1, 0], [0, 0, 0]])
        problem = LQ(x[2], r, a, [[0], [1], [0]], C=[[0.15], [0], [0]], beta=0.95)
        p, _, d = problem.stationary_values()
        state = np.array([3.0, 2, 1])
        return state @ p @ state + d

    return f, np.array([0.9, 0.5, 10.0])


@driver("statsmodels")
def claim_counts():
    """Likelihood of a negative binomial regression."""
    import statsmodels.api as sm

    rng = np.random.default_rng(0)
    design = sm.add_constant(rng.normal(size=(200, 2)))
    counts = rng.poisson(np.exp(design @ [1.0, 0.4, -0.3]) * rng.gamma(2, 0.5, 200))
    model = sm.NegativeBinomialP(counts, design)
    return lambda x: -model.loglike(x), np.array([0.8, 0.3, -0.2, 0.6])


@driver("reliability")
def censored_lifetimes():
    """Likelihood of Weibull lifetimes, some of them censored."""
    from reliability.Distributions import Weibull_Distribution

    lives = 50 * np.random.default_rng(0).weibull(2.0, 40)
    failed, running = lives[lives < 60], np.full(np.sum(lives >= 60), 60.0)

    def f(x):
        life = Weibull_Distribution(alpha=x[0], beta=x[1])
        density, survival = life.PDF(xvals=failed, show_plot=False), life.SF(xvals=running, show_plot=False)
        return -np.sum(np.log(density)) - np.sum(np.log(survival))

    return f, np.array([45.0, 1.7])


@driver("networkx", step=1e-4)
def page_rank():
    """PageRank of a club's member against the damping and the weights of two friendships."""
    import networkx as nx

    def f(x):
        club = nx.karate_club_graph()
        club[0][1]["weight"], club[0][31]["weight"] = x[0], x[1]
        return nx.pagerank(club, alpha=x[2], tol=1e-12, max_iter=500)[0]

    return f, np.array([4.0, 2.0, 0.85])
