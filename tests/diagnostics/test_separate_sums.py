"""A negative binomial whose log-gammas are summed separately reaches its Poisson limit."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.special import gammaln
from numpy.testing import assert_allclose
from scipy import stats

import mlefit as ml


@pytest.mark.filterwarnings("ignore::mlefit.FitWarning")
@pytest.mark.parametrize(
    ("to_size", "start", "expected"),
    [(jnp.exp, 0.0, "no_finite_maximum"), (jnp.reciprocal, ml.positive(1), "boundary")],
)
def test_underdispersed_counts_reach_poisson_limit(to_size, start, expected):
    def loglik(p, y):
        mean, size = p["mean"], to_size(p["shape"])
        logs = size * jnp.log(size / (size + mean)) + y * jnp.log(mean / (size + mean))
        return gammaln(y + size).sum() - len(y) * gammaln(size) + (logs - gammaln(y + 1)).sum()

    y = np.random.default_rng(0).poisson(100, (300, 12))
    y = y[y.var(axis=1) < y.mean(axis=1)]
    fits = ml.fit_many(loglik, {"mean": ml.positive(1), "shape": start}, y)
    assert set(fits.status) == {expected}
    poisson = stats.poisson.logpmf(y, y.mean(axis=1, keepdims=True))
    assert_allclose(fits.loglik, poisson.sum(axis=1), atol=1e-6)
