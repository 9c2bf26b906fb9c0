"""Maxima at limits of the parameter space, against the closed forms of the limiting models."""

import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats
from jax import lax
from jax.scipy import special, stats
from support import NORMAL_START, ROOT, load_module, normal_loglik

import mlefit as ml
from mlefit.backends.llvm.backend import LlvmEvaluator

pytestmark = pytest.mark.filterwarnings("ignore::mlefit.FitWarning")
COUNTS = np.random.default_rng(0).negative_binomial(20, 0.75, (40, 12))
# The start of a parameter, the size as a function of it, and the status at an infinite size.
SIZES = {
    "size": (ml.positive(5), lambda x: x, "no_finite_maximum"),
    "log size": (1.0, jnp.exp, "no_finite_maximum"),
    "dispersion": (ml.positive(0.1), lambda x: 1 / x, "boundary"),
    "root of dispersion": (ml.positive(0.3), lambda x: x**-2, "boundary"),
}


def compute_counts(y, size, mean):
    return stats.nbinom.logpmf(y, size, size / (size + mean))


def compute_cancelling_counts(y, size, mean):
    """Hide the cancelling terms from every rewrite."""
    ratio = jnp.abs(size / (size + mean))
    first = jnp.maximum(special.gammaln(y + size), -1.0) - special.gammaln(y + 1)
    return first - special.gammaln(size) + size * jnp.log(ratio) + y * jnp.log(mean / (size + mean))


def fit_counts(compute_terms, name, y, **options):
    start, compute_size, _ = SIZES[name]

    def loglik(p, y):
        return compute_terms(y, compute_size(p["shape"]), p["mean"])

    return ml.fit_many(loglik, {"shape": start, "mean": ml.positive(y.mean())}, y, **options)


def check_poisson_limit(fits, name, y, tolerance):
    """The size is infinite exactly if the variance is at most the mean."""
    mean = y.mean(axis=1)
    is_limit = y.var(axis=1) <= mean
    assert 5 < is_limit.sum() < len(y) - 5
    np.testing.assert_array_equal(fits.status, np.where(is_limit, SIZES[name][2], "converged"))
    assert {fits.culprits[k] for k in np.flatnonzero(is_limit)} == {("shape",)}
    expected = scipy.stats.poisson.logpmf(y, mean[:, None]).sum(axis=1)
    np.testing.assert_allclose(fits.loglik[is_limit], expected[is_limit], 0, tolerance)
    np.testing.assert_allclose(fits.params["mean"], mean, 1e-6)
    expected = np.sqrt(mean / y.shape[1])
    np.testing.assert_allclose(fits.se["mean"][is_limit], expected[is_limit], 1e-4)


@pytest.mark.parametrize(
    ("name", "backend"),
    [
        ("size", "llvm"),
        ("dispersion", "llvm"),
        pytest.param("root of dispersion", "llvm", marks=pytest.mark.slow),
        pytest.param("log size", "xla", marks=pytest.mark.slow),
        pytest.param("dispersion", "xla", marks=pytest.mark.slow),
    ],
)
def test_negative_binomial_reaches_its_poisson_limit(name, backend):
    check_poisson_limit(
        fit_counts(compute_counts, name, COUNTS, backend=backend), name, COUNTS, 1e-8
    )


@pytest.mark.parametrize("name", ["size", "dispersion"])
def test_limit_takes_few_evaluations(name, monkeypatch):
    counts, solve = [], LlvmEvaluator.solve

    def count_evaluations(*arguments, **options):
        solution = solve(*arguments, **options)
        counts.append((solution.step_count + 1).sum())
        return solution

    monkeypatch.setattr(LlvmEvaluator, "solve", count_evaluations)
    fits = fit_counts(compute_counts, name, COUNTS, backend="llvm")
    assert sum(counts[1:]) < 10 * (~fits.converged).sum()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["size", "dispersion"])
def test_limit_is_detected_in_spite_of_rounding_error(name):
    check_poisson_limit(fit_counts(compute_cancelling_counts, name, COUNTS), name, COUNTS, 3e-5)


@pytest.mark.slow
def test_limit_is_detected_inside_a_scan():
    def compute_in_loop(y, size, mean):
        return lax.scan(lambda mean, y: (mean, compute_counts(y, size, mean)), mean, y)[1]

    fits = fit_counts(compute_in_loop, "dispersion", COUNTS)
    check_poisson_limit(fits, "dispersion", COUNTS, 1e-8)
    is_limit = COUNTS.var(axis=1) < COUNTS.mean(axis=1)  # so that a fit on the limit is verified
    assert set(fit_counts(compute_in_loop, "dispersion", COUNTS[is_limit]).status) == {"boundary"}


@pytest.mark.slow
def test_large_counts_reach_the_poisson_limit(rng):
    y = rng.poisson(rng.gamma(3e4, 1 / 3, (40, 12)))
    check_poisson_limit(fit_counts(compute_counts, "dispersion", y), "dispersion", y, 1e-7)


@pytest.mark.slow
def test_weibull_tends_to_gumbel_along_a_ridge():
    def loglik(p, y):
        z = (y - p["loc"]) / p["scale"]
        return jnp.log(p["shape"] / p["scale"]) + (p["shape"] - 1) * jnp.log(z) - z ** p["shape"]

    y = np.random.default_rng(2).beta(9, 1.2, 100)
    fit = ml.fit(loglik, {"shape": ml.positive(2), "loc": -1, "scale": ml.positive(2)}, y)
    assert (fit.status, fit.culprits) == ("no_finite_maximum", ("shape", "loc", "scale"))
    supremum = scipy.stats.gumbel_l.logpdf(y, *scipy.stats.gumbel_l.fit(y)).sum()
    assert fit.loglik == pytest.approx(supremum, abs=2e-3)


@pytest.mark.slow
def test_lognormal_has_a_finite_maximum_exactly_if_the_skew_is_positive(rng):
    def loglik(p, y):
        log = jnp.log(y - p["loc"])
        return stats.norm.logpdf(log, p["mu"], p["sigma"]) - log

    y = rng.normal(size=(20, 40))
    fits = ml.fit_many(loglik, {"mu": 1.5, "loc": -6, "sigma": ml.positive(0.5)}, y)
    is_skewed = scipy.stats.skew(y, axis=1) > 0
    np.testing.assert_array_equal(
        fits.status, np.where(is_skewed, "converged", "no_finite_maximum")
    )


@pytest.mark.slow
def test_frontier_with_positive_skew_is_on_its_boundary(rng):
    """The profile is cubic in `sigma_u`, and the fit is that of a normal model."""

    def loglik(p, y):
        residual, scale = y - p["level"], jnp.hypot(p["sigma_u"], p["sigma_v"])
        z = -residual * p["sigma_u"] / (p["sigma_v"] * scale)
        return jnp.log(2) + stats.norm.logpdf(residual, 0, scale) + stats.norm.logcdf(z)

    y = 1 + rng.normal(size=(10, 200)) + 2 * rng.exponential(size=(10, 200))
    fits = ml.fit_many(
        loglik, {"level": 0, "sigma_u": ml.positive(1), "sigma_v": ml.positive(1)}, y
    )
    assert set(zip(fits.status, fits.culprits)) == {("boundary", ("sigma_u",))}
    np.testing.assert_allclose(fits.params["level"], y.mean(axis=1), 1e-6)
    np.testing.assert_allclose(fits.se["level"], y.std(axis=1) / np.sqrt(200), 1e-5)


def test_units_change_nothing(rng):
    y = rng.normal(5, 2, 60)
    fit = ml.fit(normal_loglik, NORMAL_START, y * 1e-60)
    assert fit.status == "converged"
    actual = fit.params["mu"], fit.params["sigma"], fit.se["mu"]
    np.testing.assert_allclose(
        actual, np.array([y.mean(), y.std(), y.std() / 60**0.5]) * 1e-60, 1e-6
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "parametrisation"),
    [("beta-binomial", "log size"), ("t", "size"), ("zero-inflated", "dispersion")],
)
def test_no_maximum_is_contradicted_by_mpmath_or_scipy(family, parametrisation, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    limits = load_module(ROOT / "benchmarks" / "limits.py")
    fits, wrong = limits.check_family(family, parametrisation, 40)
    assert not wrong
    assert set(fits.status) in ({"converged", "boundary"}, {"converged", "no_finite_maximum"})
