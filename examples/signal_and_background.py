"""An extended unbinned fit: a Gaussian peak of known mass on an exponential background."""

import jax.numpy as jnp
import numpy as np
from jax.scipy import stats

import mlefit as ml

LOW, HIGH, PEAK, WIDTH = 100.0, 160.0, 125.0, 2.0

rng = np.random.default_rng(0)
masses = np.append(LOW + rng.exponential(30, rng.poisson(2000)), rng.normal(PEAK, WIDTH, 70))
masses = masses[masses < HIGH]


def loglik(p, mass):
    peak = stats.norm.pdf(mass, PEAK, WIDTH)
    continuum = stats.expon.pdf(mass, LOW, p["decay"]) / stats.expon.cdf(HIGH, LOW, p["decay"])
    # The scalar is the Poisson term for the number of events.
    return jnp.log(p["signal"] * peak + p["background"] * continuum), -p["signal"] - p["background"]


start = {"signal": ml.positive(10), "background": ml.positive(1000), "decay": ml.positive(20)}
fit = ml.fit(loglik, start, masses)
print(fit)
lower, upper = fit.confint(0.6827, "profile")
print(f"\nsignal: {lower['signal']:.1f} to {upper['signal']:.1f} events at one sigma")

# A signal yield of 0 is on a bound, so the p-value is from a mixture of chi-squares.
test = ml.lr_test(ml.fit(loglik, start | {"signal": ml.fixed(0)}, masses), fit)
significance = test.statistic**0.5
print(f"significance: {significance:.2f} sigma, p = {test.pvalue:.2g}")
