"""The likelihood-ratio, Wald and score tests, against statsmodels and their nominal size."""

import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats
import statsmodels.api as sm
from jax.scipy import stats
from support import (
    NORMAL_START,
    ignore_fit_warnings,
    logit_loglik,
    make_design_matrix,
    normal_loglik,
    poisson_loglik,
    simulate_logit_batch,
)

import mlefit as ml

RNG = np.random.default_rng(2)
X = make_design_matrix(*RNG.normal(size=(2, 80)))
Y = RNG.poisson(np.exp(X @ [0.5, 0.1, 0.1]))
DATA, NO_SLOPES = {"X": X, "y": Y}, ml.fixed(np.zeros(3), where=[False, True, True])


def test_lr_wald_and_score_tests_agree_with_statsmodels():
    null, full = ml.fit(poisson_loglik, NO_SLOPES, DATA), ml.fit(poisson_loglik, np.zeros(3), DATA)
    small, large = (
        sm.GLM(Y, columns, sm.families.Poisson()).fit(tol=1e-13) for columns in (X[:, :1], X)
    )
    wald = large.wald_test(np.eye(3)[1:], scalar=True).statistic
    for test, statistic in (
        (ml.lr_test(null, full), 2 * (large.llf - small.llf)),
        (full.wald_test(lambda b: b[1:]), wald),
        (full.wald_test(lambda b: [b[1], b[2], 1e9 * (b[1] - b[2])]), wald),
        (ml.score_test(null), small.score_test(X[:, 1:])[0].item()),
    ):
        expected = (statistic, 2, scipy.stats.chi2.sf(statistic, 2))
        assert (test.statistic, test.df, test.pvalue) == pytest.approx(expected, rel=1e-6)
    table = ml.compare({"null": null, "full": full})
    np.testing.assert_allclose(table[["aic", "bic"]], [[p.aic, p.bic_llf] for p in (small, large)])


def test_batch_rejects_at_nominal_rate(rng):
    data = simulate_logit_batch(rng, 5000, 200, slope=0)
    null = ml.fit_many(logit_loglik, ml.fixed(np.zeros(2), where=[False, True]), data)
    full = ml.fit_many(logit_loglik, np.zeros(2), data)
    for test in (ml.lr_test(null, full), ml.score_test(null), full.wald_test(lambda b: b[1])):
        assert (test.pvalue < 0.05).mean() == pytest.approx(0.05, abs=0.01)
    assert ml.lr_test(null[3], full[3]).statistic == ml.lr_test(null, full).statistic[3]
    assert len(ml.compare([null, full])) == 10_000


def test_only_robust_tests_keep_nominal_size_under_clustering(rng):
    ids = np.repeat(np.arange(300), 3)
    x, cluster_effect = rng.normal(size=(2, 3000, 300))[..., ids]
    data = {"X": make_design_matrix(x), "y": rng.poisson(np.exp(0.7 * cluster_effect))}
    null = ml.fit_many(poisson_loglik, ml.fixed(np.zeros(2), where=[False, True]), data)
    full = ml.fit_many(poisson_loglik, np.zeros(2), data, cov=ml.cluster(ids, adjust=True))
    assert (ml.score_test(null).pvalue < 0.05).mean() > 0.2
    for test in (ml.score_test(null.with_cov(ml.cluster(ids))), full.wald_test(lambda b: b[1])):
        assert (test.pvalue < 0.05).mean() == pytest.approx(0.05, abs=0.015)


def test_null_on_bound_uses_chi_square_mixture(rng):
    def mean_loglik(mu, y):
        return stats.norm.logpdf(y, mu)

    y = rng.normal(size=(500, 4))
    with ignore_fit_warnings():
        null, full = (
            ml.fit_many(mean_loglik, s, y) for s in (ml.fixed(ml.positive(0)), ml.positive(1))
        )
    z = 2 * y.mean(axis=1)
    for test in (ml.lr_test(null, full), ml.score_test(null)):
        np.testing.assert_allclose(test.pvalue, np.where(z > 0, scipy.stats.norm.sf(z), 1), 1e-5)
    with pytest.warns(ml.FitWarning, match="on a limit"):
        full[int(z.argmax())].wald_test(lambda mu: mu)


def test_null_without_constrained_parameter_warns(rng):
    y = rng.normal(0, 2, 30)
    null = ml.fit(lambda p, y: stats.norm.logpdf(y, p["mu"]), {"mu": 0}, y)
    full = ml.fit(
        lambda p, y: stats.norm.logpdf(y, p["mu"], jnp.sqrt(1 + p["extra"])),
        {"mu": 0, "extra": ml.positive(1)},
        y,
    )
    with pytest.warns(ml.FitWarning, match="no extra.*boundary=1"):
        unadjusted = ml.lr_test(null, full)
    assert ml.lr_test(null, full, boundary=1).pvalue == pytest.approx(unadjusted.pvalue / 2)


def test_different_rows_raise(rng):
    y = rng.normal(size=20)
    null = ml.fit(normal_loglik, NORMAL_START | {"mu": ml.fixed(0)}, y)
    test = ml.lr_test(null, ml.fit(normal_loglik, NORMAL_START, y[::-1]))
    assert test.statistic == pytest.approx(20 * np.log(np.mean(y**2) / y.var()))
    for other, pattern in (
        (y[1:], "20 observations against 19"),
        (y / 2, "values of 'data' differ"),
    ):
        full = ml.fit(normal_loglik, NORMAL_START, other)
        with pytest.raises(ValueError, match=pattern):
            ml.lr_test(null, full)
        with pytest.raises(ValueError, match=pattern):
            ml.compare([null, full])


def test_different_dropped_rows_raise_despite_equal_counts():
    def fit_without_row(start, row):
        data = {"X": np.where(np.arange(80)[:, None] == row, np.nan, X), "y": Y}
        return ml.fit(poisson_loglik, start, data, missing="drop")

    null, full = fit_without_row(NO_SLOPES, Y.argmin()), fit_without_row(np.zeros(3), Y.argmax())
    with pytest.raises(ValueError, match="different rows"):
        ml.lr_test(null, full)


def test_invalid_hypotheses_raise_specific_errors():
    null, full = ml.fit(poisson_loglik, NO_SLOPES, DATA), ml.fit(poisson_loglik, np.zeros(3), DATA)
    non_nested = ml.fit(poisson_loglik, ml.fixed([0, 0, 5], where=[False, False, True]), DATA)
    with ignore_fit_warnings():
        unconverged = ml.fit(poisson_loglik, np.zeros(3), DATA, max_steps=1)
    for call, pattern in (
        (lambda: ml.lr_test(full, null), "smaller first"),
        (lambda: ml.lr_test(null, non_nested), "not nested"),
        (lambda: ml.lr_test(null, unconverged), "at a maximum"),
        (lambda: ml.score_test(full), "Nothing is ml.fixed"),
        (lambda: null.wald_test(lambda b: b[1] - 1), "only fixed"),
        (lambda: full.with_cov(ml.cluster(np.arange(80) % 2)).wald_test(lambda b: b), "clusters"),
    ):
        with pytest.raises(ValueError, match=pattern):
            call()
