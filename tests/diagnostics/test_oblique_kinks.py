"""Maxima on kinks that lie along no parameter."""

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize

import mlefit as ml

pytestmark = pytest.mark.filterwarnings("ignore::mlefit.FitWarning")


@pytest.mark.parametrize("targets", [(1.5, 1.5), (1.0, 2.0), (0.3, 0.9, 0.6)])
def test_start_on_kink_of_fused_penalty_reaches_common_mean(targets):
    def loglik(x, y):
        return -5 * jnp.abs(jnp.diff(x)).sum() - ((x - y) ** 2).sum()

    fit = ml.fit(loglik, np.zeros(len(targets)), np.array(targets))
    assert fit.status == "nonsmooth"
    assert_allclose(fit.params, np.mean(targets), atol=1e-3)


def test_median_regression_reaches_linear_programme():
    rng = np.random.default_rng(0)
    X = np.dstack([np.ones((40, 15)), rng.normal(size=(40, 15, 2))])
    y = X @ [0.0, 1.0, -1.0] + rng.normal(size=(40, 15))
    fits = ml.fit_many(lambda b, d: -jnp.abs(d["y"] - d["X"] @ b), np.zeros(3), {"X": X, "y": y})
    # The dual problem maximises y'w subject to X'w = 0 and |w| <= 1.
    expected = np.array(
        [optimize.linprog(-b, A_eq=a.T, b_eq=np.zeros(3), bounds=(-1, 1)).fun for a, b in zip(X, y)]
    )
    assert (fits.status == "nonsmooth").all()
    assert_allclose(fits.loglik, expected, atol=1e-5)
