"""Intervals against roots of profiles that are known in closed form."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.stats
import statsmodels.api as sm
from jax.scipy import stats
from scipy.optimize import brentq, minimize_scalar
from support import (
    NORMAL_START,
    ignore_fit_warnings,
    logit_loglik,
    make_design_matrix,
    normal_loglik,
    poisson_loglik,
)

import mlefit as ml

RNG = np.random.default_rng(1)
Y = RNG.normal(3, 2, 12)
CRITICAL_DROP = scipy.stats.chi2.ppf(0.95, 1) / 2


def find_profile_limits(compute_profile, lower, estimate, upper):
    def compute_excess_drop(t):
        return compute_profile(estimate) - compute_profile(t) - CRITICAL_DROP

    return [
        brentq(compute_excess_drop, lower, estimate, xtol=1e-15),
        brentq(compute_excess_drop, estimate, upper, xtol=1e-15),
    ]


def compute_normal_limits(y):
    n, half_width = y.shape[-1], y.std(axis=-1) * np.sqrt(np.expm1(2 * CRITICAL_DROP / y.shape[-1]))
    ratios = find_profile_limits(lambda r: -n * np.log(r) - n / 2 / r**2, 1e-3, 1, 1e3)
    mu_limits = y.mean(axis=-1) + np.multiply.outer([-1, 1], half_width)
    return mu_limits, np.multiply.outer(ratios, y.std(axis=-1))


@pytest.mark.parametrize("unit", [1e-8, 1, 1e8])
def test_gaussian_profile_limits_are_correct_in_any_unit(unit):
    lower, upper = ml.fit(normal_loglik, NORMAL_START, Y * unit).confint(method="profile")
    for name, expected in zip(("mu", "sigma"), compute_normal_limits(Y * unit)):
        np.testing.assert_allclose([lower[name], upper[name]], expected, rtol=1e-6)


def test_batch_profile_limits_are_correct_and_have_nominal_coverage(rng):
    y = rng.normal(size=(4000, 40))
    y[7] = np.nan
    fits = ml.fit_many(normal_loglik, NORMAL_START, y)
    lower, upper = fits.confint(method="profile")
    for name, expected in zip(("mu", "sigma"), compute_normal_limits(y)):
        np.testing.assert_allclose([lower[name], upper[name]], expected, atol=1e-6)
    assert ((lower["sigma"] < 1) & (upper["sigma"] > 1)).mean() == pytest.approx(0.945, abs=0.012)
    lower, upper = fits[[9, 3, 9]].confint(method="profile", which="mu")
    expected = compute_normal_limits(y[[9, 3, 9]])[0]
    np.testing.assert_allclose([lower["mu"], upper["mu"]], expected, atol=1e-6)
    assert np.isnan(lower["sigma"]).all()


def test_wald_limits_stay_in_the_domain():
    fit = ml.fit(lambda p, y: stats.bernoulli.logpmf(y, p), ml.bounded(0.5, 0, 1), [1] * 9 + [0])
    assert fit.confint() == pytest.approx((0.9 - 1.959964 * 0.009**0.5, 1))
    assert fit.to_frame()["upper"].item() == 1


@pytest.mark.parametrize("method", ["wald", "profile"])
def test_interval_is_one_sided_on_bound(method):
    with ignore_fit_warnings():
        fit = ml.fit(lambda p, y: stats.bernoulli.logpmf(y, p), ml.bounded(0.5, 0, 1), [0] * 10)
    expected_upper = -np.expm1(-CRITICAL_DROP / 10)
    assert fit.confint(method=method) == (0, pytest.approx(expected_upper, rel=1e-6))


def test_interval_ends_at_domain_bound():
    fit = ml.fit(lambda mu, y: stats.norm.logpdf(y, mu), ml.positive(1), [0.5])
    assert fit.confint(method="profile") == (0, pytest.approx(0.5 + (2 * CRITICAL_DROP) ** 0.5))


def test_interval_ends_at_support_bound():
    def uniform_loglik(upper, y):
        return jnp.where(y <= upper, -jnp.log(upper), -jnp.inf)

    with ignore_fit_warnings():
        fit = ml.fit(uniform_loglik, ml.positive(9), [1, 2, 4])
    expected = 4, 4 * np.exp(CRITICAL_DROP / 3)
    assert fit.confint(method="profile") == pytest.approx(expected, rel=1e-6)


def test_separation_has_one_finite_limit():
    data = {"X": make_design_matrix(np.repeat([0.0, 1], 5)), "y": [0, 0, 0, 1, 1, 1, 1, 1, 1, 1]}
    with ignore_fit_warnings():
        fit = ml.fit(logit_loglik, np.zeros(2), data)
    with pytest.warns(ml.FitWarning, match=r"params\[1\].*infinite"):
        lower, upper = fit.confint(method="profile")

    def compute_profile(b):
        return -minimize_scalar(
            lambda a: 5 * np.logaddexp(0, a) - 2 * a + 5 * np.logaddexp(0, -a - b)
        ).fun

    expected = brentq(lambda b: compute_profile(50) - compute_profile(b) - CRITICAL_DROP, -5, 20)
    assert (lower[1], upper[1]) == (pytest.approx(expected, abs=1e-5), np.inf)


def test_profile_with_asymptote_has_infinite_limit():
    y = np.array([1, 7, 3, 2, 6, 4, 0, 5])

    def nbinom_loglik(p, y):
        return stats.nbinom.logpmf(y, p["size"], p["size"] / (p["size"] + p["mean"]))

    fit = ml.fit(nbinom_loglik, {"mean": ml.positive(1), "size": ml.positive(1)}, y)
    with pytest.warns(ml.FitWarning, match="size.*infinite"):
        lower, upper = fit.confint(method="profile")
    size = lower["size"]
    drop = fit.loglik - scipy.stats.nbinom.logpmf(y, size, size / (size + y.mean())).sum()
    assert (drop, upper["size"]) == (pytest.approx(CRITICAL_DROP, abs=1e-5), np.inf)


def test_profiling_reports_a_better_maximum():
    fit = ml.fit(lambda m, y: stats.cauchy.logpdf(y, m), -2.0, [-2.1, -1.9, 2.0, 2.1, 2.2])
    assert fit.params < 0
    with pytest.warns(ml.FitWarning, match="better maximum"):
        assert np.isnan(fit.confint(method="profile")).all()


def test_elements_of_a_simplex_have_binomial_profiles():
    counts = np.array([1, 6, 13, 0])
    with ignore_fit_warnings():
        fit = ml.fit(lambda p: jax.scipy.special.xlogy(counts, p), ml.simplex(np.ones(4) / 4))
    expected = [
        find_profile_limits(
            lambda p, k=k: scipy.stats.binom.logpmf(k, 20, p), 1e-9, k / 20, 1 - 1e-9
        )
        for k in counts[:3]
    ]
    limits = np.transpose(fit.confint(method="profile"))
    np.testing.assert_allclose(limits, [*expected, [0, -np.expm1(-CRITICAL_DROP / 20)]], rtol=1e-5)


def test_derived_profiles_are_invariant():
    fit, (mu, sigma) = ml.fit(normal_loglik, NORMAL_START, Y), compute_normal_limits(Y)
    derived = fit.derive(lambda p: {"v": p["sigma"] ** -6, "e": jnp.exp(4 * p["mu"])})
    lower, upper = derived.confint(method="profile")
    np.testing.assert_allclose([upper["v"], lower["v"]], sigma**-6, rtol=1e-5)
    np.testing.assert_allclose([lower["e"], upper["e"]], np.exp(4 * mu), rtol=1e-5)
    assert derived.names == ["v", "e"]


def test_derived_interval_ends_at_bound_of_range():
    fit = ml.fit(lambda mu, y: stats.norm.logpdf(y, mu), 0, [0.5])
    limits = fit.derive(lambda mu: mu**2).confint(method="profile")
    assert limits == pytest.approx((0, (0.5 + (2 * CRITICAL_DROP) ** 0.5) ** 2), abs=1e-6)


@pytest.mark.parametrize(("start", "y"), [(0.0, [-1, 1]), (ml.positive(1), [-1, 0.5])])
def test_derived_profile_handles_zero_or_infinite_gradient(start, y):
    with ignore_fit_warnings():
        fit = ml.fit(lambda mu, y: stats.norm.logpdf(y, mu), start, y)
    upper = np.mean(y) + (np.mean(y) ** 2 + CRITICAL_DROP) ** 0.5
    limits = fit.derive(jnp.square).confint(method="profile")
    assert limits == pytest.approx((0, upper**2), abs=1e-5)
    if fit.status == "boundary":
        limits = fit.derive(jnp.sqrt).confint(method="profile")
        assert limits == pytest.approx((0, upper**0.5), abs=1e-4)


def test_gaussian_curve_and_contour_match_closed_form():
    fit = ml.fit(normal_loglik, NORMAL_START, Y)
    curve = fit.profile("mu")
    np.testing.assert_allclose(curve["sigma"] ** 2, Y.var() + (curve["mu"] - Y.mean()) ** 2, 1e-6)
    np.testing.assert_allclose(curve["drop"], 12 * np.log(curve["sigma"] / Y.std()), atol=1e-6)
    np.testing.assert_allclose(curve["drop"].iloc[[0, -1]], 4.5, rtol=1e-5)
    mu, sigma = fit.contour("mu", "sigma", 0.9).to_numpy().T
    logliks = scipy.stats.norm.logpdf(Y[:, None], mu, sigma).sum(axis=0)
    np.testing.assert_allclose(fit.loglik - logliks, scipy.stats.chi2.ppf(0.9, 2) / 2, rtol=1e-5)
    assert np.isnan(fit.profile("sigma", [-1, 2])["loglik"]).tolist() == [True, False]


def test_simplex_curve_and_contour_match_closed_form():
    counts = np.array([4, 6, 10])
    fit = ml.fit(lambda p: counts * jnp.log(p), ml.simplex(np.ones(3) / 3))
    p = np.array([0.7, 0.2, 0.4])
    expected = scipy.stats.binom.logpmf(6, 20, 0.3) - scipy.stats.binom.logpmf(6, 20, p)
    np.testing.assert_allclose(fit.profile("params[1]", p)["drop"], expected, rtol=1e-6)
    a, c = fit.contour("params[0]", "params[2]").to_numpy().T
    drop = fit.loglik - counts @ np.log([a, 1 - a - c, c])
    np.testing.assert_allclose(drop, -np.log(0.05), rtol=1e-4)


def test_prediction_standard_errors_agree_with_statsmodels(rng):
    X = make_design_matrix(rng.normal(size=50))
    new_X = make_design_matrix(np.linspace(-2, 2, 200_000))
    y = rng.poisson(np.exp(X @ [1, 0.5]))
    fit = ml.fit(poisson_loglik, np.zeros(2), {"X": X, "y": y})
    expected = sm.GLM(y, X, sm.families.Poisson()).fit(tol=1e-13).get_prediction(new_X)
    rate = fit.derive(lambda b, X: jnp.exp(X @ b), new_X)
    np.testing.assert_allclose(rate.value, expected.predicted_mean, 1e-6)
    np.testing.assert_allclose(rate.se, expected.se_mean, 1e-6)
    with pytest.raises(MemoryError, match=r"Use \.se"):
        _ = rate.cov
    subset = fit.derive(lambda b, X: X @ b, X[:3])
    np.testing.assert_allclose(subset.cov, X[:3] @ fit.cov @ X[:3].T)


def test_new_data_uses_category_codes_of_fit():
    def predict_mean(m, d):
        return m[d["kind"]]

    table = pd.DataFrame({"kind": pd.Categorical(["a", "b", "c"]), "y": [1, 2, 4]})
    fit = ml.fit(lambda m, d: stats.norm.logpdf(d["y"], predict_mean(m, d)), np.zeros(3), table)
    for levels in (["c", "b"], pd.Categorical(["c", "b"]), [2, 1]):
        np.testing.assert_allclose(fit.derive(predict_mean, {"kind": levels}).value, [4, 2])
    for levels, pattern in ((["z"], "'z', a level"), ([3], "out of range")):
        with pytest.raises(ValueError, match=pattern):
            fit.derive(predict_mean, {"kind": levels})


def test_function_of_parameter_on_bound_has_no_standard_error():
    with ignore_fit_warnings():
        fit = ml.fit(normal_loglik, NORMAL_START | {"mu": ml.bounded(-1, upper=0)}, Y)
    se = fit.derive(lambda p: jnp.array([p["mu"] + p["sigma"], 2 * p["sigma"]])).se
    np.testing.assert_allclose(se, [np.nan, 2 * (np.mean(Y**2) / 24) ** 0.5], rtol=1e-6)


def test_invalid_arguments_raise_specific_errors():
    fit = ml.fit(normal_loglik, NORMAL_START, Y)
    for call, pattern in (
        (lambda: fit.confint(95), "between 0 and 1"),
        (lambda: fit.confint(method="minos"), "'wald' or 'profile'"),
        (lambda: fit.confint(which="sd"), "names are mu, sigma"),
        (lambda: fit.derive(lambda p: np.log(p["mu"])), "The function called NumPy"),
    ):
        with pytest.raises(ValueError, match=pattern):
            call()
    with pytest.warns(ml.FitWarning, match="no use of the sandwich"):
        fit.with_cov("sandwich").confint(method="profile")


def test_derive_on_empty_selection_gives_empty_arrays():
    fits = ml.fit_many(lambda mean, y: -((y - mean) ** 2), 0, np.arange(12.0).reshape(3, 4))
    derived = fits[:0].derive(lambda mean: mean**2)
    assert (derived.se.shape, derived.cov.shape) == ((0,), (0, 1, 1))
