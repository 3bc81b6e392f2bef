"""An HBV rainfall-runoff model, with branches, over 40 years of days."""

import numpy as np

from benchmarks.workloads.plain.foreign import enzyme


def data(days=14_610):
    rng, t = np.random.default_rng(0), np.arange(days)
    season = np.sin(2 * np.pi * t / 365.25)
    rain = rng.exponential(6, len(t)) * (rng.random(len(t)) < 0.4)
    forcing = np.stack(
        [rain, 6 + 12 * season + 3 * rng.normal(size=len(t)), 1.5 + 1.2 * season, rng.exponential(1.2, len(t))], 1
    )
    return np.array([0.3, 3.1, 250, 2.2, 0.7, 1.3, 12, 0.3, 0.1, 0.02]), forcing


def program(p, forcing):
    tt, cfmax, fc, beta, lp, perc, uzl, k0, k1, k2 = p
    snow, soil, upper, lower = 0.0, 100.0, 0.0, 10.0
    flow = np.zeros(len(forcing))
    for t in range(len(forcing)):
        rain, temp, pet = forcing[t, 0], forcing[t, 1], forcing[t, 2]
        if temp < tt:
            snow += rain
            water = 0.0
        else:
            melt = min(snow, cfmax * (temp - tt))
            snow -= melt
            water = rain + melt
        recharge = water * (soil / fc) ** beta
        soil += water - recharge
        if soil > lp * fc:
            soil -= pet
        else:
            soil -= pet * soil / (lp * fc)
        upper += recharge
        down = min(upper, perc)
        upper -= down
        lower += down
        quick = k0 * (upper - uzl) if upper > uzl else 0.0
        middle, base = k1 * upper, k2 * lower
        upper -= quick + middle
        lower -= base
        flow[t] = quick + middle + base
    return np.mean((flow - forcing[:, 3]) ** 2)


def _day(where, p, state, row):
    tt, cfmax, fc, beta, lp, perc, uzl, k0, k1, k2 = p
    snow, soil, upper, lower = state
    rain, temp, pet, seen = row
    melt = where(cfmax * (temp - tt) < snow, cfmax * (temp - tt), snow)
    snow, water = where(temp < tt, snow + rain, snow - melt), where(temp < tt, 0.0, rain + melt)
    recharge = water * (soil / fc) ** beta
    soil = soil + water - recharge
    soil = soil - where(soil > lp * fc, pet, pet * soil / (lp * fc))
    upper = upper + recharge
    down = where(perc < upper, perc, upper)
    upper, lower = upper - down, lower + down
    quick, middle, base = where(upper > uzl, k0 * (upper - uzl), 0.0), k1 * upper, k2 * lower
    return (snow, soil, upper - quick - middle, lower - base), (quick + middle + base - seen) ** 2


def for_jax(jax, jnp):
    def f(p, forcing):
        return jax.lax.scan(lambda s, row: _day(jnp.where, p, s, row), (0.0, 100.0, 0.0, 10.0), forcing)[1].mean()

    return f


SOURCE = """
double tt = p[0], cfmax = p[1], fc = p[2], beta = p[3], lp = p[4], perc = p[5], uzl = p[6];
double k0 = p[7], k1 = p[8], k2 = p[9], snow = 0, soil = 100, upper = 0, lower = 10;
FOR(t, 0, LEN(F)) {
  double rain = F[t][0], temp = F[t][1], pet = F[t][2], water = 0;
  if (temp < tt) snow += rain;
  else { double melt = cfmax * (temp - tt); if (snow <= melt) melt = snow; snow -= melt; water = rain + melt; }
  double recharge = water * pow(soil / fc, beta);
  soil += water - recharge;
  soil -= soil > lp * fc ? pet : pet * soil / (lp * fc);
  upper += recharge;
  double down = perc < upper ? perc : upper;
  upper -= down, lower += down;
  double quick = upper > uzl ? k0 * (upper - uzl) : 0, middle = k1 * upper, base = k2 * lower;
  double e = quick + middle + base - F[t][3];
  upper -= quick + middle, lower -= base, total += e * e;
}
total /= LEN(F);
"""


def for_enzyme(jax, _):
    return enzyme(jax, "p F", SOURCE)
