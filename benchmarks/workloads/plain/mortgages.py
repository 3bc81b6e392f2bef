"""The value of 2,000 mortgages that prepay and default, each followed for up to 360 months."""

import math

import numpy as np

from benchmarks.workloads.plain.foreign import enzyme


def data(loans=2000):
    rng, months = np.random.default_rng(0), np.arange(360)
    curve, prices = 0.05 + 0.015 * np.sin(months / 25), np.exp(0.001 * months - 0.15 * np.sin(months / 30))
    amount = rng.uniform(1, 5, loans)
    pool = amount, rng.uniform(0.03, 0.08, loans), amount / rng.uniform(0.6, 0.97, loans), rng.choice([180, 360], loans)
    return (np.array([0.004, 0.04, 60.0, 0.02]), curve), prices, *pool


def program(params, prices, amount, coupon, house, term):
    (turnover, refinancing, steepness, hazard), curve = params
    discount, total = np.exp(-np.cumsum(curve) / 12), 0.0
    for loan in range(len(amount)):
        balance, rate, alive = amount[loan], coupon[loan] / 12, 1.0
        payment = balance * rate / (1 - (1 + rate) ** -term[loan])
        for t in range(term[loan]):
            incentive, prepaid = coupon[loan] - curve[t], turnover
            if incentive > 0:
                prepaid += refinancing * (1 - math.exp(-steepness * incentive))
            if t < 30:
                prepaid *= (t + 1) / 30
            balance = balance * (1 + rate) - payment
            worth = house[loan] * prices[t]
            if balance > 0.8 * worth:
                defaulted = hazard * (balance / worth - 0.8)
                total += discount[t] * alive * defaulted * 0.7 * worth
                alive *= 1 - defaulted
            total += discount[t] * alive * (payment + prepaid * balance)
            alive *= 1 - prepaid
            if alive < 0.02:
                total += discount[t] * alive * balance
                break
    return total


def for_jax(jax, jnp):
    def f(params, prices, amount, coupon, house, term):  # all loans at once; one that has ended has no survivors
        (turnover, refinancing, steepness, hazard), curve = params
        rate = coupon / 12
        payment = amount * rate / (1 - (1 + rate) ** -term)

        def month(carry, inputs):
            (balance, alive), (t, market, price) = carry, inputs
            prepaid = turnover + refinancing * (1 - jnp.exp(-steepness * jnp.maximum(coupon - market, 0)))
            prepaid = prepaid * jnp.minimum((t + 1) / 30, 1)
            balance, worth, alive = balance * (1 + rate) - payment, house * price, jnp.where(t < term, alive, 0)
            defaulted = hazard * jnp.maximum(balance / worth - 0.8, 0)
            cash = alive * (defaulted * 0.7 * worth + (1 - defaulted) * (payment + prepaid * balance))
            alive = alive * (1 - defaulted) * (1 - prepaid)
            called = jnp.where(alive < 0.02, alive, 0)
            return (balance, alive - called), jnp.sum(cash + called * balance)

        months = jnp.arange(len(curve)), curve, prices
        cash = jax.lax.scan(jax.checkpoint(month), (amount, jnp.ones_like(amount)), months)[1]
        return jnp.exp(-jnp.cumsum(curve) / 12) @ cash

    return f


SOURCE = """
double turnover = p[0], refinancing = p[1], steepness = p[2], hazard = p[3], discount[LEN(curve)], sum = 0;
FOR(t, 0, LEN(curve)) sum += curve[t], discount[t] = exp(-sum / 12);
FOR(loan, 0, LEN(amount)) {
  int months = term[loan];
  double balance = amount[loan], rate = coupon[loan] / 12, alive = 1;
  double payment = balance * rate / (1 - pow(1 + rate, -term[loan]));
  FOR(t, 0, months) {
    double incentive = coupon[loan] - curve[t], prepaid = turnover, worth = house[loan] * prices[t];
    if (incentive > 0) prepaid += refinancing * (1 - exp(-steepness * incentive));
    if (t < 30) prepaid *= (t + 1) / 30.;
    balance = balance * (1 + rate) - payment;
    if (balance > 0.8 * worth) {
      double defaulted = hazard * (balance / worth - 0.8);
      total += discount[t] * alive * defaulted * 0.7 * worth, alive *= 1 - defaulted;
    }
    total += discount[t] * alive * (payment + prepaid * balance), alive *= 1 - prepaid;
    if (alive < 0.02) { total += discount[t] * alive * balance; break; }
  }
}
"""


def for_enzyme(jax, _):
    return enzyme(jax, "p curve prices amount coupon house term", SOURCE)
