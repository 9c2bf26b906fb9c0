"""Bootstrap replicates and intervals, against SciPy and closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats
from jax.scipy import stats
from support import (
    NORMAL_START,
    ignore_fit_warnings,
    logit_loglik,
    make_design_matrix,
    normal_loglik,
)

import mlefit as ml

RNG = np.random.default_rng(3)
Y = RNG.lognormal(size=30)


def mean_loglik(mu, y):
    return -((y - mu) ** 2) / 2


def simulate_normal(key, p, y):
    return p["mu"] + p["sigma"] * jax.random.normal(key, y.shape)


@pytest.mark.parametrize("method", ["percentile", "bca"])
def test_intervals_agree_with_scipy(method):
    replicates = ml.fit(mean_loglik, 0, Y).bootstrap(40_000)
    expected = scipy.stats.bootstrap((Y,), np.mean, n_resamples=40_000, method=method, rng=0)
    limits = replicates.confint(method=method)
    assert limits == pytest.approx(expected.confidence_interval, rel=0.015)
    assert replicates.params.std() == pytest.approx(Y.std() / 30**0.5, rel=0.015)
    log_limits = replicates.derive(jnp.log).confint(method=method)
    assert log_limits == pytest.approx(np.log(limits), rel=1e-4)
    assert "40,000 replicates, 0 failed" in str(replicates)


@pytest.mark.parametrize("simulate", [None, simulate_normal])
def test_replicate_depends_only_on_seed_and_index(simulate, monkeypatch):
    fit = ml.fit(normal_loglik, NORMAL_START, Y)
    expected = fit.bootstrap(300, 5, simulate).params["mu"]
    monkeypatch.setattr("mlefit.backends.xla.backend._MAX_CHUNK_SIZE", 16)
    np.testing.assert_allclose(fit.bootstrap(170, 5, simulate).params["mu"], expected[:170], 1e-12)
    assert not np.allclose(fit.bootstrap(170, 6, simulate).params["mu"], expected[:170])


def test_simulated_replicates_have_the_sampling_distribution():
    replicates = ml.fit(normal_loglik, NORMAL_START, Y).bootstrap(5000, simulate=simulate_normal)
    variances = replicates.params["sigma"] ** 2
    assert scipy.stats.kstest(30 * variances / Y.var(), "chi2", (29,)).pvalue > 0.01


def test_whole_clusters_are_resampled():
    ids = np.arange(30) % 10
    replicates = ml.fit(mean_loglik, 0, Y, cov=ml.cluster(ids)).bootstrap(20_000)
    means = Y.reshape(3, 10).mean(axis=0)
    assert replicates.params.std() == pytest.approx(means.std() / 10**0.5, rel=0.02)
    expected = scipy.stats.bootstrap((means,), np.mean, n_resamples=20_000, rng=0)
    assert replicates.confint(method="bca") == pytest.approx(expected.confidence_interval, rel=0.02)


def test_counts_are_resampled_as_observations():
    counts = np.arange(30) % 7
    replicates, y = ml.fit(mean_loglik, 0, Y, counts=counts).bootstrap(5000), Y.repeat(counts)
    assert (replicates.nobs == len(y)).all()
    assert replicates.params.std() == pytest.approx(y.std() / len(y) ** 0.5, rel=0.04)


@pytest.mark.parametrize("simulate", [None, simulate_normal])
def test_ragged_batch_equals_single_fits(simulate):
    datasets = [Y[:9], Y, Y[:0], Y[10:]]
    fits = ml.fit_many(normal_loglik, NORMAL_START, datasets)
    with ignore_fit_warnings():
        replicates = fits.bootstrap(200, simulate=simulate)
    assert (replicates.shape, replicates.failed.tolist()) == ((4, 200), [0, 0, 200, 0])
    single = fits[3].bootstrap(200, simulate=simulate)
    np.testing.assert_allclose(replicates.params["mu"][3], single.params["mu"], rtol=1e-9)
    expected_lower = single.confint(method="bca")[0]["mu"]
    assert replicates.confint(method="bca")[0]["mu"][3] == pytest.approx(expected_lower)
    assert replicates.get((3, 7)).nobs == 20


def test_intervals_have_nominal_coverage(rng):
    fits = ml.fit_many(mean_loglik, 0, rng.normal(size=(1000, 100)))
    lower, upper = fits.bootstrap(400).confint()
    assert ((lower < 0) & (upper > 0)).mean() == pytest.approx(0.945, abs=0.02)


def test_failed_replicates_are_counted():
    data = {"X": make_design_matrix(np.repeat([0.0, 1], 10)), "y": [0, 1] * 5 + [1] * 9 + [0]}
    with pytest.warns(ml.FitWarning, match="replicates failed.*no_finite_maximum"):
        replicates = ml.fit(logit_loglik, np.zeros(2), data).bootstrap(1000)
    assert replicates.failed / 1000 == pytest.approx(0.95**20 + 2 * 0.75**20, abs=0.05)
    assert np.abs(replicates.confint()).max() < 6


def test_closed_over_rows_are_resampled():
    replicates = ml.fit(lambda mu: mean_loglik(mu, Y), 0).bootstrap(3000)
    assert replicates.params.std() == pytest.approx(Y.std() / 30**0.5, rel=0.05)


@pytest.mark.parametrize(
    "loglik",
    [
        lambda b, y: stats.norm.logpdf(y[1:], b * y[:-1]),
        lambda b, y: stats.norm.logpdf(y, b * jnp.cumsum(y)),
        lambda b, y: stats.norm.logpdf(y, b * y.mean()),
        lambda b, y: (y > 1) * jax.nn.log_softmax(b * y),
    ],
)
def test_dependent_rows_raise(loglik):
    with pytest.raises(ValueError, match="depend on other rows"):
        ml.fit(loglik, 0, Y).bootstrap(10)


def test_rows_may_depend_on_rows_of_same_cluster():
    def cluster_total_loglik(b, d):
        return mean_loglik(b * jax.ops.segment_sum(d["y"], d["id"], 10)[d["id"]], d["y"])

    fit = ml.fit(cluster_total_loglik, 0, {"y": Y, "id": np.arange(30) % 10}, cov=ml.cluster("id"))
    np.testing.assert_allclose(fit.bootstrap(20).params, 1 / 3)


def test_invalid_arguments_raise_specific_errors():
    fit = ml.fit(normal_loglik, NORMAL_START, Y)
    for call, pattern in (
        (lambda: fit.with_cov(ml.hac(2)).bootstrap(10), "rows are dependent"),
        (lambda: fit.bootstrap(0), "above 0"),
        (lambda: fit.bootstrap(10, simulate=lambda key, p, y: y), "unchanged"),
        (lambda: fit.bootstrap(10, simulate=lambda key, p, y: y[1:]), "same structure and shapes"),
    ):
        with pytest.raises(ValueError, match=pattern):
            call()
