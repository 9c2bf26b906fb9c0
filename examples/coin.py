"""Estimate the probability of heads from the tosses HHTTH."""

from jax.scipy import stats

import mlefit as ml


def loglik(p, heads):
    return stats.bernoulli.logpmf(heads, p["heads"])


fit = ml.fit(loglik, {"heads": ml.bounded(0.5, 0, 1)}, [toss == "H" for toss in "HHTTH"])
print(fit)
