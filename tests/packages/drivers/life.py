"""Ecology, epidemics, drugs and the brain."""

import numpy as np

from .case import driver


@driver("pyrealm")
def primary_production():
    """A year's gross primary production against warming, carbon dioxide and quantum yield."""
    from pyrealm.pmodel import PModel, PModelEnvironment

    season = np.sin(np.linspace(0.2, 3, 12))

    def f(x):
        site = PModelEnvironment(
            tc=5 + 18 * season + x[0],
            vpd=400 + 800 * season,
            co2=np.full(12, x[1]),
            patm=np.full(12, 101325.0),
            fapar=0.3 + 0.5 * season,
            ppfd=200 + 600 * season,
        )
        return np.sum(PModel(site, reference_kphio=x[2]).gpp)

    return f, np.array([1.5, 420.0, 0.08])


@driver("eon", step=1e-4)
def pairwise_epidemic():
    """Fit the rates of a pairwise SIR model on a contact network."""
    import EoN

    def infected(x):
        return EoN.SIR_homogeneous_pairwise(990, 10, 0, 50, 4900, 5, x[0], x[1], tmax=20, tcount=41)[2]

    seen = infected([0.5, 0.6])
    return lambda x: np.mean((infected(x) - seen) ** 2), np.array([0.4, 0.7])


@driver("synergy")
def drug_pair():
    """Fit Hill curves to the response of two drugs that act independently."""
    from synergy.single import Hill
    from synergy.utils import dose_utils

    first, second = dose_utils.make_dose_grid(1e-2, 10, 1e-2, 10, 8, 8)

    def response(x):
        return Hill(E0=1.0, Emax=x[0], h=x[1], C=x[2]).E(first) * Hill(E0=1.0, Emax=0.3, h=0.8, C=x[3]).E(second)

    seen = response([0.1, 1.5, 0.4, 1.0])
    return lambda x: np.sum((response(x) - seen) ** 2), np.array([0.2, 1.2, 0.6, 0.7])


@driver("fooof")
def neural_spectrum():
    """Fit an aperiodic background and an alpha peak to a neural power spectrum."""
    from fooof.sim.gen import gen_freqs, gen_model

    hertz = gen_freqs([2, 40], 0.5)
    seen = gen_model(hertz, [1.0, 1.4], np.array([10.0, 0.5, 1.2, 21.0, 0.2, 2.0]))

    def f(x):
        return np.mean((gen_model(hertz, x[:2], np.array([x[2], x[3], x[4], 21.0, 0.2, 2.0])) - seen) ** 2)

    return f, np.array([0.8, 1.2, 9.5, 0.4, 1.5])
