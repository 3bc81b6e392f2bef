"""Calibrate a model of runoff, written in ordinary pandas, against three years of daily records with gaps.

The records are simulated from known parameters, so the fit can be checked.
"""

import numpy as np
import pandas as pd

import flatgrad as fg

TRUTH = pd.Series({"threshold": 2.0, "evaporation": 0.15, "recession": 0.2})


def discharge(p, weather):
    """Rain above a threshold, less what evaporates, fills a store that drains in proportion to its level."""
    warmth = weather["temperature"].rolling(7, min_periods=1).mean().clip(lower=0)
    recharge = (weather["rain"] - p["threshold"] - p["evaporation"] * warmth).clip(lower=0)
    level, flow = 0.0, np.zeros(len(weather))
    for day in range(len(weather)):
        level += recharge.iloc[day]
        flow[day] = p["recession"] * level
        level -= flow[day]
    return pd.Series(flow, weather.index)


def loss(p, records):
    """Each month counts alike, however many of its readings are missing."""
    error = discharge(p, records) - records["gauge"]
    return (error**2).resample("MS").mean().mean()


rng = np.random.default_rng(0)
days = pd.date_range("2021-01-01", "2023-12-31")
records = pd.DataFrame(
    {
        "rain": rng.exponential(9, len(days)) * (rng.random(len(days)) < 0.4),
        "temperature": 9 - 11 * np.cos(2 * np.pi * days.day_of_year / 365) + rng.normal(0, 3, len(days)),
    },
    days,
)
records["gauge"] = (discharge(TRUTH, records) + rng.normal(0, 0.1, len(days))).mask(rng.random(len(days)) < 0.2)

start = {"threshold": 0.5, "evaporation": 0.05, "recession": 0.5}
fit = fg.minimize(lambda p: loss(p, records), start)
print(pd.DataFrame({"fitted": fit.params, "true": TRUTH}).round(3))
