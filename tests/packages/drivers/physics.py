"""Atoms, magnets, mechanics and the sky."""

import numpy as np

from .case import driver


@driver("sgp4")
def orbit():
    """Fit orbital elements to positions, with the pure-Python propagator."""
    from sgp4.model import WGS72, Satrec

    def track(x):
        sat = Satrec()
        sat.sgp4init(WGS72, "i", 5, 25545.69, x[0], 0.0, 0.0, x[1], 0.3, x[2], 0.7, x[3], 3.6)
        return np.array([sat.sgp4_tsince(t)[1] for t in np.linspace(0, 1440, 25)])

    seen = track([3e-4, 0.0101, 0.9, 0.06001])
    return lambda x: np.mean((track(x) - seen) ** 2), np.array([2e-4, 0.01, 0.901, 0.06])


@driver("galpy")
def rotation_curve():
    """Fit a disc and halo to a rotation curve."""
    from galpy.potential import MiyamotoNagaiPotential, NFWPotential, calcRotcurve

    radii = np.linspace(0.2, 3, 30)

    def f(x):
        galaxy = MiyamotoNagaiPotential(a=x[0], b=0.035, normalize=x[1]) + NFWPotential(a=x[2], normalize=0.35)
        return np.sum((calcRotcurve(galaxy, radii) - 1) ** 2)

    return f, np.array([0.4, 0.6, 2.0])


@driver("astropy")
def supernovae():
    """Supernova chi-squared for a flat cosmology."""
    from astropy.cosmology import FlatLambdaCDM

    z = np.linspace(0.05, 1.5, 40)
    seen = FlatLambdaCDM(H0=68, Om0=0.32).distmod(z).value
    return lambda x: np.sum((FlatLambdaCDM(H0=x[0], Om0=x[1]).distmod(z).value - seen) ** 2), np.array([70.0, 0.3])


@driver("ase")
def argon_cluster():
    """Fit Lennard-Jones parameters to a cluster's energy and forces."""
    from ase.calculators.lj import LennardJones
    from ase.cluster import Icosahedron

    cluster = Icosahedron("Ar", 2, latticeconstant=5.3)
    cluster.rattle(0.05, seed=0)

    def f(x):
        atoms = cluster.copy()
        atoms.calc = LennardJones(epsilon=x[0], sigma=x[1], rc=10.0)
        return (atoms.get_potential_energy() + 0.4) ** 2 + np.sum(atoms.get_forces() ** 2)

    return f, np.array([0.0104, 3.4])


@driver("sympy", step=1e-4)
def double_pendulum():
    """A double pendulum from Lagrange's equations, lambdified and integrated."""
    import sympy as sp
    from scipy.integrate import odeint

    a, b, u, v, r, m = sp.symbols("a b u v r m")
    mass = sp.Matrix([[1 + m, m * r * sp.cos(a - b)], [sp.cos(a - b), r]])
    force = sp.Matrix(
        [-m * r * v**2 * sp.sin(a - b) - (1 + m) * 9.81 * sp.sin(a), u**2 * sp.sin(a - b) - 9.81 * sp.sin(b)]
    )
    both = sp.lambdify([a, b, u, v, r, m], [mass, force])

    def f(x):
        def rhs(y, t):
            left, right = both(*y, *x)
            return np.r_[y[2:], np.linalg.solve(left, right).ravel()]

        return np.mean(odeint(rhs, [0.4, 0.2, 0, 0], np.linspace(0, 2, 21), rtol=1e-9, atol=1e-9) ** 2)

    return f, np.array([0.8, 0.5])


@driver("ase/cache")
def cached_energy():
    """Energy against positions, of atoms whose energy was already asked for."""
    from ase import Atoms
    from ase.calculators.lj import LennardJones

    atoms = Atoms("Ar2", positions=np.eye(2, 3), calculator=LennardJones(rc=5.0))

    def f(x):
        atoms.set_positions(x.reshape(2, 3))
        return atoms.get_potential_energy()

    return f, np.array([0.1, 0.2, 0.1, 0.3, 0.1, 1.4])


@driver("periodictable")
def contrast_match():
    """Neutron contrast of silica in a mixture of light and heavy water."""
    import periodictable as pt

    def f(x):
        solvent = pt.mix_by_volume("D2O@1.107", x[0], "H2O@0.998", 1 - x[0])
        return (
            pt.neutron_sld("SiO2", density=x[1], wavelength=4.75)[0] - pt.neutron_sld(solvent, wavelength=4.75)[0]
        ) ** 2

    return f, np.array([0.4, 2.2])


@driver("magpylib")
def magnet_field():
    """Field of a cuboid magnet along a line against its size and place."""
    import magpylib as magpy

    line = np.linspace([-0.02, 0.002, 0.015], [0.02, 0.002, 0.015], 20)

    def f(x):
        magnet = magpy.magnet.Cuboid(polarization=(0, 0, 1.2), dimension=(x[0], 0.01, x[1]), position=(x[2], 0, 0))
        return np.sum((magnet.getB(line)[:, 2] - 0.03) ** 2)

    return f, np.array([0.012, 0.006, 0.003])


@driver("pythtb")
def band_energy():
    """Energy of boron nitride's filled band against the hopping and the site energy."""
    from pythtb import tb_model

    def f(x):
        model = tb_model(2, 2, [[1, 0], [0.5, np.sqrt(3) / 2]], [[1 / 3, 1 / 3], [2 / 3, 2 / 3]])
        model.set_onsite([-x[0], x[0]])
        for start, end, cell in [(0, 1, [0, 0]), (1, 0, [1, 0]), (1, 0, [0, 1])]:
            model.set_hop(x[1], start, end, cell)
        return np.mean(model.solve_all(model.k_uniform_mesh([6, 6]))[0])

    return f, np.array([0.4, -1.0])


@driver("radioactivedecay")
def generator_activity():
    """Activity of technetium-99m in a generator against its load and its age."""
    import radioactivedecay as rd

    def f(x):
        return rd.Inventory({"Mo-99": x[0], "Tc-99m": x[1]}, "Bq").decay(x[2], "h").activities("Bq")["Tc-99m"]

    return f, np.array([2.0, 0.3, 12.0])
