"""The solid earth, water, snow and the air."""

import numpy as np

from .case import driver


@driver("pyet")
def evaporation():
    """Calibrate Penman-Monteith's surface resistance and albedo."""
    import pandas as pd
    import pyet

    index = pd.date_range("2020-05-01", periods=60)
    rng = np.random.default_rng(0)
    t, wind, rs, rh = (
        pd.Series(m + s * rng.uniform(-1, 1, 60), index) for m, s in [(18, 4), (2, 1), (18, 5), (65, 10)]
    )

    def f(x):
        et = pyet.pm(t, wind, rs=rs, rh=rh, tmax=t + 5, tmin=t - 5, elevation=200, lat=0.8, r_s=x[0], albedo=x[1])
        return ((et - 3.5) ** 2).mean()

    return f, np.array([70.0, 0.23])


@driver("superflexpy")
def catchment():
    """Calibrate a two-reservoir catchment model, solved by implicit Euler."""
    from superflexpy.framework.unit import Unit
    from superflexpy.implementation.elements.hbv import PowerReservoir, UnsaturatedReservoir
    from superflexpy.implementation.numerical_approximators.implicit_euler import ImplicitEulerPython
    from superflexpy.implementation.root_finders.pegasus import PegasusPython

    rng = np.random.default_rng(0)
    rain, pet = rng.gamma(0.5, 6, 100), np.full(100, 2.0)

    def f(x):
        scheme = ImplicitEulerPython(root_finder=PegasusPython())
        soil = UnsaturatedReservoir({"Smax": x[0], "Ce": 1.0, "m": 0.01, "beta": x[1]}, {"S0": 25.0}, scheme, "UR")
        fast = PowerReservoir({"k": x[2], "alpha": 2.0}, {"S0": 10.0}, scheme, "FR")
        model = Unit([[soil], [fast]], id="M")
        model.set_timestep(1.0)
        model.set_input([rain, pet])
        return np.mean((model.get_output()[0] - 1.5) ** 2)

    return f, np.array([50.0, 2.0, 0.01])


@driver("bruges")
def angle_gather():
    """Invert an angle gather for the velocities and density under an interface."""
    import bruges

    angles = np.arange(0.0, 36, 3)

    def reflectivity(x):
        return bruges.reflection.zoeppritz_rpp(2400.0, 1100.0, 2250.0, x[0], x[1], x[2], angles).real

    seen = reflectivity([2700.0, 1500.0, 2100.0])
    return lambda x: np.sum((reflectivity(x) - seen) ** 2), np.array([2600.0, 1350.0, 2200.0])


@driver("geographiclib")
def airline_hub():
    """Place a hub by its geodesic distances to four airports."""
    from geographiclib.geodesic import Geodesic

    airports = [(40.6, -73.8), (51.6, -0.5), (64.0, -22.6), (38.8, -9.1)]

    def f(x):
        return sum((Geodesic.WGS84.Inverse(x[0], x[1], *airport)["s12"] / 1e6) ** 2 for airport in airports)

    return f, np.array([47.0, -35.0])


@driver("seawater")
def thermocline():
    """Stratification and sound speed of a cast against the shape of its thermocline."""
    import seawater as sw

    pressure = np.linspace(0, 1000, 41)

    def f(x):
        temperature = 4 + x[0] * np.exp(-pressure / x[1])
        salinity = 34.7 + x[2] * np.exp(-pressure / 200)
        buoyancy = sw.bfrq(salinity, temperature, pressure, lat=30.0)[0]
        return 1e5 * np.mean(buoyancy) + np.std(sw.svel(salinity, temperature, pressure))

    return f, np.array([20.0, 250.0, 0.8])


@driver("metpy", step=1e-4)
def lifted_parcel():
    """Mean temperature of a lifted parcel against the surface temperature and dew point."""
    import metpy.calc as mpcalc
    from metpy.units import units

    pressure = np.linspace(1000, 300, 15) * units.hPa

    def f(x):
        return mpcalc.parcel_profile(pressure, x[0] * units.degC, x[1] * units.degC).to("K").magnitude.mean()

    return f, np.array([28.0, 19.0])


@driver("smrt", step=1e-4)
def snow_brightness():
    """Microwave brightness of a snowpack against its density and grain size."""
    from smrt import make_model, make_snowpack, sensor_list

    model, radiometer = make_model("iba", "dort"), sensor_list.amsre("37V")

    def f(x):
        snow = make_snowpack([100.0], "exponential", density=[x[0]], temperature=[265.0], corr_length=[x[1]])
        return model.run(radiometer, snow, parallel_computation=False).TbV()

    return f, np.array([320.0, 1e-4])


@driver("pedon")
def retention_curve():
    """Fit van Genuchten's retention and conductivity curves."""
    import pedon

    head = np.logspace(0, 4, 25)
    loam = pedon.Genuchten(k_s=25.0, theta_r=0.078, theta_s=0.43, alpha=0.036, n=1.56)

    def f(x):
        soil = pedon.Genuchten(k_s=x[0], theta_r=0.07, theta_s=x[1], alpha=x[2], n=x[3])
        water = np.sum((soil.theta(head) - loam.theta(head)) ** 2)
        return water + 0.01 * np.sum(np.log10(soil.k(head) / loam.k(head)) ** 2)

    return f, np.array([20.0, 0.4, 0.03, 1.7])


@driver("pastas")
def groundwater_heads():
    """Residuals of groundwater heads against a gamma response to recharge."""
    import pandas as pd
    import pastas as ps

    rng = np.random.default_rng(0)
    days = pd.date_range("2015-01-01", "2019-12-31")
    rain = pd.Series(rng.gamma(0.5, 0.005, len(days)), days, name="rain")
    evaporation = pd.Series(0.0015 * (1 - np.cos(2 * np.pi * days.day_of_year / 365)), days, name="evaporation")
    heads = (10 + 400 * (rain - evaporation).ewm(span=150).mean())["2017":].iloc[::14].rename("well")
    model = ps.Model(heads)
    ps.RechargeModel(model, rain, evaporation, rfunc=ps.Gamma())
    model.solve(report=False)
    return lambda x: (model.residuals(x) ** 2).sum(), np.array([350.0, 1.2, 60.0, -0.9, 10.1])


@driver("pykrige")
def variogram():
    """Held-out error of ordinary kriging against the variogram."""
    from pykrige.ok import OrdinaryKriging

    rng = np.random.default_rng(0)
    east, north = rng.uniform(0, 5, (2, 50))
    grade = np.sin(east) * np.cos(north) + 0.1 * rng.normal(size=50)

    def f(x):
        parameters = {"sill": x[0], "range": x[1], "nugget": x[2]}
        kriging = OrdinaryKriging(east[:35], north[:35], grade[:35], "exponential", parameters)
        estimate, variance = kriging.execute("points", east[35:], north[35:])
        return np.mean((estimate - grade[35:]) ** 2 / variance + np.log(variance))

    return f, np.array([0.4, 3.0, 0.02])
