"""Fit a Gaussian distribution to three measurements."""

from jax.scipy import stats

import mlefit as ml


def loglik(p, y):
    return stats.norm.logpdf(y, p["mean"], p["sd"])


fit = ml.fit(loglik, {"mean": 0, "sd": ml.positive(1)}, [9, 9.5, 11])
print(fit)
