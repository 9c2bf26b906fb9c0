"""If each turn ends a dialogue with probability p, lengths are geometric with mean 1 / p."""

import numpy as np
from jax.scipy import stats

import mlefit as ml

lengths = np.random.default_rng(0).geometric(0.12, size=50_000)
fit = ml.fit(
    lambda p, turns: stats.geom.logpmf(turns, p["end"]), {"end": ml.bounded(0.5, 0, 1)}, lengths
)
print(fit)
print(f"1 / mean = {1 / lengths.mean():.5f}")
