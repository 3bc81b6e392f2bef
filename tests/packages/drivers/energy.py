"""Sun, wind, batteries, steam and heat."""

import numpy as np

from .case import driver


@driver("pvlib")
def array_yield():
    """Two days' energy of a tilted array, from irradiance to the inverter."""
    import pandas as pd
    import pvlib

    site = pvlib.location.Location(32.2, -111.0, "Etc/GMT+7", 700)
    times = pd.date_range("2021-03-20", periods=48, freq="h", tz=site.tz)
    sun = site.get_solarposition(times)
    sky = site.get_clearsky(times, model="simplified_solis")
    extra = pvlib.irradiance.get_extra_radiation(times)

    def f(x):
        poa = pvlib.irradiance.get_total_irradiance(
            x[0],
            x[1],
            sun["apparent_zenith"],
            sun["azimuth"],
            sky["dni"],
            sky["ghi"],
            sky["dhi"],
            dni_extra=extra,
            model="haydavies",
        )
        cell = pvlib.temperature.sapm_cell(poa["poa_global"], 20.0, 2.0, -3.47, -0.0594, 3.0)
        dc = pvlib.pvsystem.pvwatts_dc(poa["poa_global"], cell, 250.0, x[2])
        return pvlib.inverter.pvwatts(dc, 300.0).sum()

    return f, np.array([25.0, 170.0, -0.004])


@driver("psychrolib", step=2e-2, tolerance=1e-2)  # the package iterates to 0.001 K
def evaporative_cooler():
    """Outlet enthalpy of an evaporative cooler, by the wet-bulb temperature."""
    import psychrolib as ps

    ps.SetUnitSystem(ps.SI)

    def f(x):
        wet = ps.GetTWetBulbFromRelHum(x[0], x[1], 101325.0)
        out = x[0] - 0.8 * (x[0] - wet)
        return ps.GetMoistAirEnthalpy(out, ps.GetHumRatioFromTWetBulb(out, wet, 101325.0)) / 1e3

    return f, np.array([35.0, 0.3])


@driver("ht")
def heat_exchanger():
    """Duty of a counterflow exchanger against tube diameter, length and flow."""
    import ht

    def f(x):
        re = 4 * x[2] / (np.pi * x[0] * 1e-3)
        h = ht.Nu_conv_internal(Re=re, Pr=5.0, eD=1e-4, Di=x[0], x=x[1]) * 0.6 / x[0]
        ua = 1 / (1 / (h * np.pi * x[0] * x[1]) + ht.R_cylinder(x[0], x[0] + 0.004, 16.0, x[1]))
        return ht.effectiveness_NTU_method(
            mh=0.5, mc=x[2], Cph=1860.0, Cpc=4180.0, subtype="counterflow", Tci=290.0, Thi=400.0, UA=ua
        )["Q"]

    return f, np.array([0.025, 6.0, 0.6])


@driver("pvlib/series")
def modifier_spread():
    """Spread of an incidence modifier. pvlib returns a Series if it is given one."""
    import pandas as pd
    import pvlib

    angles = pd.Series([10.0, 40, 60, 75])
    return lambda x: pvlib.iam.ashrae(angles + x[0]).std(), np.array([2.0])


@driver("windpowerlib")
def turbine_yield():
    """A turbine's yield against its hub height and the roughness of the ground."""
    import pandas as pd
    from windpowerlib import ModelChain, WindTurbine

    hours = pd.date_range("2020-01-01", periods=72, freq="h")
    wind = 5 * np.random.default_rng(0).weibull(2.0, 72)

    def f(x):
        columns = {
            ("wind_speed", 10): wind,
            ("temperature", 2): 278.0,
            ("pressure", 0): 99000.0,
            ("roughness_length", 0): x[1],
        }
        turbine = WindTurbine(turbine_type="E-126/4200", hub_height=x[0])
        return ModelChain(turbine).run_model(pd.DataFrame(columns, hours)).power_output.sum() / 1e6

    return f, np.array([135.0, 0.15])


@driver("impedance")
def randles_circuit():
    """Fit an equivalent circuit to a battery's impedance spectrum."""
    from impedance.models.circuits import CustomCircuit

    hertz = np.logspace(-2, 4, 40)

    def spectrum(x):
        return CustomCircuit("R0-p(R1-Wo1,C1)", initial_guess=list(x)).predict(hertz, use_initial=True)

    seen = spectrum([0.016, 0.009, 0.06, 200.0, 3.0])
    return lambda x: np.sum(np.abs(spectrum(x) - seen) ** 2), np.array([0.01, 0.012, 0.05, 100.0, 2.0])


@driver("iapws")
def rankine_cycle():
    """Efficiency of a Rankine cycle against the state of the live steam and the condenser's pressure."""
    from iapws import IAPWS97

    def f(x):
        steam, condensate = IAPWS97(P=x[0], T=x[1]), IAPWS97(P=x[2], x=0)
        exhaust, feed = IAPWS97(P=x[2], s=steam.s), IAPWS97(P=x[0], s=condensate.s)
        return (steam.h - exhaust.h - feed.h + condensate.h) / (steam.h - feed.h)

    return f, np.array([12.0, 800.0, 0.008])


@driver("pvlib/arrays")
def sunlight_on_a_panel():
    """Given arrays, pvlib tries to name its results as if they were Series, and handles the error."""
    import pvlib

    zenith, azimuth = np.array([60.0, 35, 50]), np.array([100.0, 170, 250])

    def f(x):
        return pvlib.irradiance.get_total_irradiance(x[0], x[1], zenith, azimuth, 800, 650, 90)["poa_global"].sum()

    return f, np.array([10.0, 180.0])
