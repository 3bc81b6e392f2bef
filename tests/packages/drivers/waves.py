"""Light, radio and sound."""

import numpy as np

from .case import driver


@driver("colour-science")
def colour_difference():
    """Colour difference of a Gaussian reflectance from a target."""
    import colour

    nm = np.arange(380, 781, 5)
    observer, light = colour.MSDS_CMFS["CIE 1931 2 Degree Standard Observer"], colour.SDS_ILLUMINANTS["D65"]

    def f(x):
        sd = colour.SpectralDistribution(x[2] * np.exp(-(((nm - x[0]) / x[1]) ** 2)), nm)
        lab = colour.XYZ_to_Lab(colour.sd_to_XYZ(sd, observer, light, method="Integration") / 100)
        return colour.delta_E(lab, [60.0, -40.0, 30.0])

    return f, np.array([540.0, 50.0, 0.7])


@driver("prysm")
def phase_retrieval():
    """Phase retrieval: a PSF against Zernike coefficients."""
    from prysm import coordinates, geometry, polynomials
    from prysm.propagation import Wavefront

    u, v = coordinates.make_xy_grid(64, diameter=10)
    r, t = coordinates.cart_to_polar(u, v)
    pupil = geometry.circle(5, r)
    modes = list(polynomials.zernike_nm_sequence([(2, 0), (2, 2), (3, 1)], r / 5, t))

    def psf(x):
        phase = polynomials.sum_of_2d_modes(modes, x)
        return Wavefront.from_amp_and_phase(pupil, phase, 0.6328, u[0, 1] - u[0, 0]).focus(100, Q=2).intensity.data

    seen = psf(np.array([40.0, 10.0, -20.0]))
    return lambda x: np.sum((psf(x) - seen) ** 2), np.array([30.0, 20.0, -10.0])


@driver("miepython")
def extinction():
    """Extinction spectrum of a sphere against its index and diameter."""
    import miepython as mie

    nm = np.linspace(400, 800, 20)

    def f(x):
        extinction, _, _, asymmetry = mie.efficiencies(x[0] - 1j * x[1], x[2], nm)
        return np.sum(extinction * asymmetry)

    return f, np.array([1.5, 0.02, 600.0])


@driver("scikit-rf")
def matching_network():
    """Reflection of an LC matching network."""
    import skrf

    line = skrf.media.DefinedGammaZ0(skrf.Frequency(0.9, 1.1, 21, "GHz"), z0=50)

    def f(x):
        network = line.inductor(x[0] * 1e-9) ** line.shunt_capacitor(x[1] * 1e-12) ** line.load(0.6)
        return np.mean(np.abs(network.s[:, 0, 0]) ** 2)

    return f, np.array([10.0, 1.0])


@driver("pyloudnorm")
def loudness():
    """Integrated loudness of a mix against the gains of its two tracks."""
    import pyloudnorm

    t = np.arange(32000) / 16000
    tone, noise = np.sin(2 * np.pi * 220 * t), np.random.default_rng(0).normal(size=len(t))
    meter = pyloudnorm.Meter(16000)
    return lambda x: meter.integrated_loudness(x[0] * tone + x[1] * noise), np.array([0.3, 0.05])


@driver("sfs")
def wave_field():
    """Error of a loudspeaker ring's wave field against the place of the virtual source."""
    import sfs

    omega, ring = 2 * np.pi * 500, sfs.array.circular(32, 1.5)
    grid = sfs.util.xyz_grid([-0.5, 0.5], [-0.5, 0.5], 0, spacing=0.1)
    wanted = sfs.fd.source.point(omega, [-2.0, 1.2, 0], grid)

    def f(x):
        driving, active, speaker = sfs.fd.wfs.point_25d(omega, ring.x, ring.n, [x[0], x[1], 0])
        return np.sum(np.abs(sfs.fd.synthesize(driving, active, ring, speaker, grid=grid) - wanted) ** 2)

    return f, np.array([-2.1, 1.1])


@driver("tmm")
def coating():
    """Mean reflectance of a two-layer coating against its thicknesses and an index."""
    import tmm

    def f(x):
        indices, thicknesses = [1, 1.38, x[2], 1.52], [np.inf, x[0], x[1], np.inf]
        return np.mean([tmm.coh_tmm("s", indices, thicknesses, 0.2, nm)["R"] for nm in np.linspace(400, 700, 16)])

    return f, np.array([95.0, 70.0, 1.7])
