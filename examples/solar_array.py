"""Calibrate pvlib's model of a solar array against a DataFrame of hourly records with gaps. pvlib runs as installed.

The records are simulated from known parameters, so the fit can be checked.
"""

import numpy as np
import pandas as pd
import pvlib

import flatgrad as fg

TRUTH = {"tilt": 32.0, "azimuth": 205.0, "kilowatts": 5.4, "percent_per_kelvin": -0.38}


def power(p, weather):
    """From sunlight to the inverter's output, in kilowatts."""
    on_panel = pvlib.irradiance.get_total_irradiance(
        p["tilt"], p["azimuth"], weather["zenith"], weather["azimuth"], weather["dni"], weather["ghi"], weather["dhi"]
    )["poa_global"]
    cell = pvlib.temperature.faiman(on_panel, weather["temperature"], weather["wind"])
    direct_current = pvlib.pvsystem.pvwatts_dc(on_panel, cell, p["kilowatts"], p["percent_per_kelvin"] / 100)
    return pvlib.inverter.pvwatts(direct_current, 6.0)


def loss(p, records):
    """Each month counts alike, however many of its readings are missing."""
    error = power(p, records) - records["meter"]
    return (error**2).resample("MS").mean().mean()


rng = np.random.default_rng(0)
site = pvlib.location.Location(45.0, 8.0, altitude=200)
hours = pd.date_range("2023-01-01", "2023-12-31 23:00", freq="h", tz="UTC")
sun = site.get_solarposition(hours)
records = site.get_clearsky(hours, model="simplified_solis").assign(
    zenith=sun["apparent_zenith"],
    azimuth=sun["azimuth"],
    temperature=13 - 11 * np.cos(2 * np.pi * hours.day_of_year / 365) + rng.normal(0, 4, len(hours)),
    wind=rng.gamma(2, 1.5, len(hours)),
)
records = records[records["zenith"] < 85].copy()
records["meter"] = (power(TRUTH, records) + rng.normal(0, 0.05, len(records))).mask(rng.random(len(records)) < 0.2)

start = {"tilt": 20.0, "azimuth": 180.0, "kilowatts": 5.0, "percent_per_kelvin": -0.2}
fit = fg.minimize(lambda p: loss(p, records), start)
print(pd.DataFrame({"fitted": fit.params, "true": TRUTH}).round(2))
