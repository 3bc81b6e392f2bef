"""Structures, aircraft, control and chemical engineering."""

import numpy as np

from .case import driver


@driver("chemicals")
def flash():
    """Vapour fraction and composition of a four-component flash."""
    from chemicals.flash_basic import flash_wilson

    tc, pc, w = [190.6, 305.3, 369.8, 540.2], [4.6e6, 4.87e6, 4.25e6, 2.74e6], [0.011, 0.098, 0.152, 0.35]

    def f(x):
        _, _, vapour, liquid, _ = flash_wilson([0.2, 0.2, 0.3, 0.3], tc, pc, w, T=x[0], P=x[1])
        return vapour + liquid[2]

    return f, np.array([310.0, 1.2e6])


@driver("control")
def step_response():
    """Tune a PI controller on the step response."""
    import control as ct

    t = np.linspace(0, 10, 200)

    def f(x):
        loop = ct.feedback(ct.tf([x[0], x[1]], [1, 0]) * ct.tf([1], [1, 2, 1]), 1)
        return np.mean((ct.step_response(loop, t).outputs - 1) ** 2)

    return f, np.array([2.0, 1.0])


@driver("scikit-fem")
def conduction():
    """Poisson's equation with a varying conductivity."""
    import skfem
    from skfem.helpers import dot, grad

    basis = skfem.Basis(skfem.MeshTri().refined(4), skfem.ElementTriP1())

    def f(x):
        a = skfem.BilinearForm(lambda u, v, w: (x[0] + x[1] * w.x[0]) * dot(grad(u), grad(v))).assemble(basis)
        b = skfem.LinearForm(lambda v, w: np.sin(x[2] * w.x[1]) * v).assemble(basis)
        return np.sum(skfem.solve(*skfem.condense(a, b, D=basis.get_dofs())) ** 2)

    return f, np.array([1.0, 0.5, 3.0])


@driver("pint")
def pumping_power():
    """Pumping power of a pipe, with units."""
    import pint

    u = pint.UnitRegistry()

    def f(x):
        bore, flow = x[0] * u.inch, x[1] * u.liter / u.second
        speed = flow / (np.pi * bore**2 / 4)
        reynolds = (speed * bore / (1e-6 * u.m**2 / u.s)).to("dimensionless")
        drop = 0.316 / reynolds**0.25 * (100 * u.m / bore) * 0.5 * 998 * u.kg / u.m**3 * speed**2
        return (drop * flow).to("W").magnitude

    return f, np.array([2.0, 3.0])


@driver("anastruct", step=1e-2, tolerance=1e-3)  # the package keeps coordinates in single precision
def portal_frame():
    """Sway of a portal frame against its height and the stiffness of its members."""
    from anastruct import SystemElements

    def f(x):
        frame = SystemElements(EA=15000)
        frame.add_element([[0, 0], [0, x[0]]], EI=x[1])
        frame.add_element([[0, x[0]], [5, x[0]]], EI=x[2])
        frame.add_element([[5, x[0]], [5, 0]], EI=x[1])
        frame.add_support_fixed(1)
        frame.add_support_hinged(4)
        frame.point_load(2, Fx=30)
        frame.q_load(-10, 2)
        frame.solve()
        return frame.get_node_displacements(2)["ux"]

    return f, np.array([4.0, 5000.0, 8000.0])


@driver("groundhog")
def bearing_capacity():
    """Drained bearing capacity of a footing against the friction angle, its width and its depth."""
    from groundhog.shallowfoundations.capacity import verticalcapacity_drained_api

    def f(x):
        capacity = verticalcapacity_drained_api(
            vertical_effective_stress=9.0 * x[2],
            effective_friction_angle=x[0],
            effective_unit_weight=9.0,
            effective_length=10.0,
            effective_width=x[1],
            base_depth=x[2],
        )
        return capacity["vertical_capacity [kN]"]

    return f, np.array([33.0, 5.0, 1.5])


@driver("openap")
def cruise_fuel():
    """Fuel burnt over a cruise against the mass, speed and altitude."""
    from openap import FuelFlow

    airliner = FuelFlow("A320")

    def f(x):
        mass, seconds = x[0], 100 / x[1] * 3600
        for _ in range(10):
            mass = mass - airliner.enroute(mass=mass, tas=x[1], alt=x[2]) * seconds
        return x[0] - mass

    return f, np.array([66000.0, 440.0, 33000.0])
