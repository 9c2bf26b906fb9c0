"""100,000 datasets in one call: do the 95% intervals cover the true rate 95% of the time?"""

import numpy as np
from jax.scipy import stats

import mlefit as ml

RATE = 2.0
samples = np.random.default_rng(0).exponential(1 / RATE, size=(100_000, 200))
fits = ml.fit_many(
    lambda p, y: stats.expon.logpdf(y, scale=1 / p["rate"]), {"rate": ml.positive(1)}, samples
)
coverage = np.mean(np.abs(fits.params["rate"] - RATE) < 1.96 * fits.se["rate"])
print(fits)
print(f"\ncoverage: {coverage:.2%}")
