"""Inference under `constraints=`, against least squares and the same model reparametrised."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy import stats
from numpy.testing import assert_allclose
from scipy.stats import chi2
from support import NORMAL_START, flatten_leaves, normal_loglik

import mlefit as ml
from mlefit.errors import InferenceError

pytestmark = pytest.mark.filterwarnings("ignore:.*boundary:mlefit.FitWarning")

_rng = np.random.default_rng(0)
X = _rng.normal(size=(60, 4))
DATA = {"X": X, "y": X @ [1, 1.2, 3, 4] + _rng.normal(size=60)}
# The restrictions are beta[0] == beta[1] and beta[3] == 4.
BASIS, OFFSET = np.array([[1.0, 0], [1, 0], [0, 1], [0, 0]]), np.array([0, 0, 0, 4.0])
REDUCED_X, REDUCED_Y = X @ BASIS, DATA["y"] - X @ OFFSET
INVERSE = np.linalg.inv(REDUCED_X.T @ REDUCED_X)
REDUCED_BETA = INVERSE @ REDUCED_X.T @ REDUCED_Y
BETA, RESIDUALS = BASIS @ REDUCED_BETA + OFFSET, REDUCED_Y - REDUCED_X @ REDUCED_BETA
COV = BASIS @ INVERSE @ BASIS.T
QUANTILE = chi2.ppf(0.95, 1)


def loglik(beta, d):
    return stats.norm.logpdf(d["y"], d["X"] @ beta)


@pytest.fixture(scope="module")
def fit():
    constraints = [ml.equality(lambda beta: [beta[0] - beta[1], beta[3] - 4])]
    return ml.fit(loglik, np.zeros(4), DATA, constraints=constraints)


def test_robust_covariances(fit):
    scores = REDUCED_X * RESIDUALS[:, None]
    sums = scores.reshape(15, 4, 2).sum(axis=1)
    for cov_type, expected in (
        ("opg", np.linalg.inv(scores.T @ scores)),
        ("sandwich", INVERSE @ scores.T @ scores @ INVERSE),
        (ml.cluster(np.arange(60) // 4), INVERSE @ sums.T @ sums @ INVERSE),
    ):
        assert_allclose(fit.with_cov(cov_type).cov, BASIS @ expected @ BASIS.T, rtol=1e-7)
    assert_allclose(fit.scores, X * RESIDUALS[:, None], rtol=1e-7)


def test_likelihood_ratio_and_score_tests_count_the_equalities(fit):
    full = ml.fit(loglik, np.zeros(4), DATA)
    statistic = RESIDUALS @ RESIDUALS - np.linalg.lstsq(X, DATA["y"])[1][0]
    for test in (ml.lr_test(fit, full), ml.score_test(fit)):
        assert (test.statistic, test.df) == (pytest.approx(statistic), 2)
        assert test.pvalue == pytest.approx(chi2.sf(statistic, 2))
    assert ml.compare([fit, full])["parameters"].tolist() == [2, 4]


def test_score_test_of_fixed_parameters_keeps_the_constraints():
    start = ml.fixed(OFFSET, where=OFFSET > 0)
    null = ml.fit(loglik, start, DATA, constraints=[ml.equality(lambda beta: beta[0] - beta[1])])
    full_rss = np.linalg.lstsq(np.column_stack([REDUCED_X, X[:, 3]]), DATA["y"])[1][0]
    test = ml.score_test(null)
    assert (test.statistic, test.df) == (pytest.approx(RESIDUALS @ RESIDUALS - full_rss), 1)


def test_wald_test_and_derived_values_skip_what_the_constraints_imply(fit):
    test = fit.wald_test(lambda beta: [beta[:2] - 1, beta[0] - beta[1], beta[3] - 4])
    assert (test.statistic, test.df) == (pytest.approx((BETA[0] - 1) ** 2 / COV[0, 0]), 1)
    with pytest.raises(InferenceError, match="active constraints"):
        fit.wald_test(lambda beta: beta[0] - beta[1])
    derived = fit.derive(lambda beta: jnp.array([beta[0] - beta[1], beta[0] + beta[1]]))
    assert derived.se.tolist() == [0, pytest.approx(2 * COV[0, 0] ** 0.5)]


def test_profiles_keep_the_equalities(fit):
    half_width = (QUANTILE * np.diag(COV)) ** 0.5
    assert_allclose(fit.confint(method="profile"), [BETA - half_width, BETA + half_width], 1e-6)
    curve = fit.profile("params[0]", [0.9, 1.3])
    assert_allclose(curve["drop"], (curve["params[0]"] - BETA[0]) ** 2 / COV[0, 0] / 2, 1e-6)
    assert_allclose(curve["params[1]"], [0.9, 1.3], 1e-6)
    offsets = fit.contour("params[0]", "params[2]", points=6).to_numpy() - BETA[[0, 2]]
    assert_allclose(np.vecdot(offsets @ np.linalg.inv(INVERSE), offsets), chi2.ppf(0.95, 2), 1e-5)


@pytest.mark.parametrize("offset", [0.0, 0.5])
def test_profile_on_a_circle(offset):
    y, circle = np.array([5, offset]), [ml.equality(lambda v: v @ v - 1)]
    fit = ml.fit(lambda v, y: stats.norm.logpdf(y, v), [1, 0.1], y, constraints=circle)
    centre, width = np.arctan2(offset, 5), np.arccos(1 - QUANTILE / 2 / np.hypot(*y))
    expected = [np.cos(centre + width), np.sin(centre - width)], [1, np.sin(centre + width)]
    assert_allclose(fit.confint(method="profile"), expected, rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["llvm", "xla"])
def test_profiles_of_a_batch_leave_and_reach_inequalities(rng, backend):
    def means_loglik(mu, y):
        return stats.norm.logpdf(y, mu)

    y, constraints = np.arange(3) + rng.normal(size=(20, 3)), [ml.inequality(jnp.diff)]
    fits = ml.fit_many(means_loglik, np.zeros(3), y, constraints=constraints, backend=backend)
    ordered = ml.fit_many(means_loglik, ml.ordered([0, 1, 2]), y)
    assert_allclose(fits.confint(method="profile"), ordered.confint(method="profile"), atol=1e-4)


def test_null_on_an_inequality_gives_a_mixture(rng):
    y = rng.normal(1.3, 1, 30)

    def fit_normal(*constraints, **start):
        return ml.fit(normal_loglik, NORMAL_START | start, y, constraints=constraints)

    null, statistic = (
        fit_normal(ml.equality(lambda p: p["mu"] - 1)),
        30 * np.log1p((y.mean() - 1) ** 2 / y.var()),
    )
    full = fit_normal(ml.inequality(lambda p: p["mu"] - 1))
    for pair in (
        (null, full),
        (fit_normal(mu=ml.fixed(1)), full),
        (null, fit_normal(mu=ml.bounded(2, 1))),
    ):
        assert ml.lr_test(*pair).pvalue == pytest.approx(chi2.sf(statistic, 1) / 2)
    assert not ml.lr_test(null, fit_normal(ml.inequality(lambda p: p["mu"]))).is_mixture
    with pytest.raises(InferenceError, match="inequality removes no degree of freedom"):
        ml.lr_test(full, fit_normal())


@pytest.mark.slow
def test_bootstrap_matches_the_reparametrised_model(fit):
    reduced = ml.fit(loglik, np.zeros(2), {"X": REDUCED_X, "y": REDUCED_Y})
    replicates, expected = fit.bootstrap(200), reduced.bootstrap(200)
    assert_allclose(replicates.params, expected.params @ BASIS.T + OFFSET, rtol=1e-9)
    limits = np.array(expected.confint(method="bca")) @ BASIS.T + OFFSET
    assert_allclose(flatten_leaves(replicates.confint(method="bca")), limits.ravel(), rtol=1e-7)


def test_matrices_in_constraints_are_not_compared_as_data():
    def fit_restricted(matrix):
        constraints = [ml.equality(lambda mu: matrix @ mu)]
        return ml.fit(lambda mu: mu[0] - mu @ mu / 2, np.zeros(3), constraints=constraints)

    contrasts = np.diff(np.eye(3), axis=0)
    test = ml.lr_test(fit_restricted(contrasts), fit_restricted(contrasts[:1]))
    assert (test.statistic, test.df) == (pytest.approx(1 / 2 - 1 / 3), 1)
