"""Maxima and poles on the edges of the support, against closed forms, SciPy and mpmath."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy import special, stats
from numpy.testing import assert_allclose
from scipy import optimize
from scipy import stats as scipy_stats
from support import ROOT, load_module

import mlefit as ml

pytestmark = pytest.mark.filterwarnings("ignore::mlefit.FitWarning")
slow = pytest.mark.slow

SWEEPS = load_module(ROOT / "benchmarks" / "edges.py")
UNIFORM = np.array([2.0, 3, 5, 6])
START = {"loc": 0, "scale": ml.positive(10)}


def is_inside(p, y):
    return (y >= p["loc"]) & (y <= p["loc"] + p["scale"])


def uniform_loglik(p, y, outside=-jnp.inf):
    return jnp.where(is_inside(p, y), -jnp.log(p["scale"]), outside)


def assert_uniform_maximum(fit, y, atol=1e-8):
    assert (fit.status, fit.culprits) == ("nonsmooth", ("loc", "scale"))
    errors = fit.params["loc"] - y.min(), fit.params["scale"] - np.ptp(y)
    assert_allclose(errors, 0, atol=atol * np.ptp(y))
    assert is_inside(fit.params, y).all()


@pytest.mark.parametrize(
    "loglik",
    [
        uniform_loglik,
        pytest.param(lambda p, y: jnp.log(is_inside(p, y) / p["scale"]).sum(), marks=slow),
        pytest.param(lambda p, y: uniform_loglik(p, y, -1e10), marks=slow),
        pytest.param(jax.checkpoint(uniform_loglik), marks=slow),
        pytest.param(
            lambda p, y: jnp.where(is_inside(p, y).all(), -4 * jnp.log(p["scale"]), jnp.nan),
            marks=slow,
        ),
    ],
    ids=["where", "indicator", "penalty", "checkpoint", "total"],
)
def test_uniform_reaches_its_closed_form(loglik):
    assert_uniform_maximum(ml.fit(loglik, START, UNIFORM), UNIFORM)


@pytest.mark.parametrize(
    ("offset", "unit"), [(0, 1e-12), (-1e6, 1e5), pytest.param(1e8, 1, marks=slow)]
)
def test_uniform_is_fitted_in_any_units_from_an_infeasible_start(offset, unit):
    y = offset + unit * UNIFORM
    assert_uniform_maximum(ml.fit(uniform_loglik, START, y), y, atol=1e-5)


def test_uniform_of_jax_runs_in_generated_code():
    fit = ml.fit(lambda p, y: stats.uniform.logpdf(y, **p), START, UNIFORM, backend="llvm")
    assert_uniform_maximum(fit, UNIFORM)


def test_start_on_both_edges_is_confirmed():
    fit = ml.fit(uniform_loglik, {"loc": 2, "scale": ml.positive(4)}, UNIFORM)
    assert_uniform_maximum(fit, UNIFORM)


@slow
def test_streamed_uniform_reaches_its_closed_form(monkeypatch, rng):
    monkeypatch.setattr("mlefit.fitting.problem._MIN_STREAMED_BYTES", 0)
    monkeypatch.setattr("mlefit.fitting.streaming_plan._BLOCK_BYTES", 8 * 200)
    y = rng.uniform(2, 6, 900)
    fit = ml.fit(uniform_loglik, START, y)
    assert fit._state.problem.batches[0].model.total_row_count == len(y)
    assert_uniform_maximum(fit, y)


@slow
def test_edge_inside_a_loop_is_not_reported_short_of_its_maximum():
    fit = ml.fit(lambda p, y: jax.lax.map(lambda row: uniform_loglik(p, row), y), START, UNIFORM)
    assert fit.status == "not_converged" or fit.loglik == pytest.approx(-4 * np.log(4))


@slow
@pytest.mark.parametrize("backend", ["llvm", "xla"])
def test_ragged_batch_of_paretos_has_the_standard_error_of_its_shape(backend, rng):
    datasets = [3 + 3 * rng.pareto(2, count) for count in rng.integers(20, 30, 12)]
    start = {"b": ml.positive(1), "scale": ml.positive(1)}
    fits = ml.fit_many(lambda p, y: stats.pareto.logpdf(y, **p), start, datasets, backend=backend)
    shapes = np.array([1 / np.log(y / y.min()).mean() for y in datasets])
    assert set(fits.status) == {"nonsmooth"} and np.isnan(fits.se["scale"]).all()
    assert_allclose(fits.params["scale"], [y.min() for y in datasets], rtol=1e-8)
    assert_allclose(fits.params["b"], shapes, rtol=1e-6)
    assert_allclose(fits.se["b"], shapes / np.sqrt(list(map(len, datasets))), rtol=1e-4)


def test_frontier_regression_matches_a_linear_programme(rng):
    X = np.column_stack([np.ones(100), rng.normal(size=(100, 2))])
    y = X @ [1, 2, 3] + rng.exponential(size=100)
    expected = optimize.linprog(-X.sum(axis=0), X, y, bounds=(None, None)).x
    scale = np.mean(y - X @ expected)

    def loglik(p, d):
        return stats.expon.logpdf(d["y"], d["X"] @ p["b"], p["scale"])

    for start in np.zeros(3), expected - [1e-15, 0, 0]:
        fit = ml.fit(loglik, {"b": start, "scale": ml.positive(1)}, {"X": X, "y": y})
        assert (fit.status, fit.culprits) == ("nonsmooth", ("b[0]", "b[1]", "b[2]"))
        assert_allclose(fit.params["b"], expected, atol=1e-8)
        assert_allclose([fit.params["scale"], fit.se["scale"]], [scale, scale / 10], rtol=1e-4)


@slow
def test_comparison_that_only_selects_a_formula_is_not_an_edge():
    def loglik(p, y):
        shape, z = p["shape"], (y - p["loc"]) / p["scale"]
        terms = -jnp.log(p["scale"]) - (1 + 1 / shape) * jnp.log1p(shape * z)
        return jnp.where((z >= 0) & ((shape >= 0) | (z < -1 / shape)), terms, -jnp.inf)

    y = scipy_stats.genpareto.rvs(-0.3, 5, 2, 100, random_state=1)
    fit = ml.fit(loglik, {"shape": 0.3, "loc": 0, "scale": ml.positive(1)}, y)
    assert (fit.status, fit.culprits) == ("nonsmooth", ("loc",))
    expected = scipy_stats.genpareto.fit(y, floc=y.min())
    assert_allclose([fit.params[name] for name in ("shape", "loc", "scale")], expected, rtol=1e-3)


@slow
@pytest.mark.parametrize("is_scaled", [True, False])
def test_pareto_has_no_finite_maximum_at_its_exponential_limit(is_scaled):
    def loglik(p, y):
        z = (y - p[1]) / p[2]
        terms = jnp.log(p[0] / p[2]) - (p[0] + 1) * jnp.log(z)
        return jnp.where(z >= 1 if is_scaled else y >= p[1] + p[2], terms, -jnp.inf)

    y = 5 + np.linspace(0, 1, 30) ** 2
    fit = ml.fit(loglik, [ml.positive(2), 0.0, ml.positive(1)], y)
    assert fit.status == "no_finite_maximum"
    assert fit.loglik == pytest.approx(-30 * (1 + np.log(y.mean() - y.min())), abs=1e-3)


@slow
def test_truncated_normal_follows_two_curved_edges():
    def loglik(p, y):
        z, mass = (y - p[2]) / p[3], special.ndtr(-p[0]) - special.ndtr(-p[1])
        terms = stats.norm.logpdf(z) - jnp.log(p[3] * mass)
        return jnp.where((z < p[0]) | (z > p[1]), -jnp.inf, terms)

    def compute_loss(p):
        limits = (np.array([y.min(), y.max()]) - p[0]) / p[1] + [-1e-12, 1e-12]
        return -scipy_stats.truncnorm.logpdf(y, *limits, *p).sum()

    y = 3 + 2 * scipy_stats.truncnorm.rvs(-1.1, 2.7, size=100, random_state=0)
    expected = optimize.minimize(compute_loss, [3, 2], method="Nelder-Mead", tol=1e-9)
    for upper in 3.0, 30.0:  # of which the second has no effect on the log-likelihood
        fit = ml.fit(loglik, [-1.0, upper, 0.0, ml.positive(1)], y)
        assert (fit.status, fit.loglik) == ("nonsmooth", pytest.approx(-expected.fun, abs=1e-6))


def test_flat_interval_between_two_kinks_is_not_an_edge(rng):
    y = rng.laplace(6, 2, (8, 30))
    y[0] = np.tile([0, 1, 2, 4, 7, 8], 5)  # whose interval contains the start
    fits = ml.fit_many(lambda p, y: stats.laplace.logpdf(y, *p), [3.0, ml.positive(1)], y)
    assert set(fits.status) == {"nonsmooth"}
    assert_allclose(fits.params[1], np.abs(y - np.median(y, axis=1, keepdims=True)).mean(axis=1))


def test_pole_of_a_negative_log_likelihood_gets_the_note_on_its_sign():
    fit = ml.fit(lambda p, y: -y * jnp.log(p) - (1 - y) * jnp.log1p(-p), 0.5, [0.0, 1, 1, 1])
    assert fit.status == "unbounded" and "negative log-likelihood" in fit.message


def test_weibull_has_a_pole_below_shape_one_and_an_edge_at_it(rng):
    y = 10 + 2 * rng.weibull(0.7, 40)
    fit = ml.fit(SWEEPS.compute_weibull_terms, [ml.positive(2), 0.0, ml.positive(1)], y)
    assert (fit.status, fit.culprits) == ("unbounded", ("params[1]",))
    fit = ml.fit(SWEEPS.compute_weibull_terms, [ml.bounded(2, lower=1), 0.0, ml.positive(1)], y)
    assert (fit.status, fit.culprits) == ("nonsmooth", ("params[0]", "params[1]"))
    assert_allclose(fit.params, [1, y.min(), y.mean() - y.min()], rtol=1e-6)


@slow
def test_gev_with_shape_below_minus_one_is_unbounded():
    y = scipy_stats.genextreme.rvs(1.5, size=(2000, 50), random_state=1)[400:700]
    fits = ml.fit_many(SWEEPS.compute_gev_terms, [0.1, 0.0, ml.positive(2)], y)
    assert set(fits.status) == {"unbounded"} and (fits.params[0] < -1).all()


@slow
def test_regular_maximum_beside_a_pole_is_reached_from_shape_one():
    y = np.arange(0.6, 12, 0.4)
    counts = np.round(5e4 * np.diff(scipy_stats.weibull_min.cdf(np.r_[y - 0.2, 12], 1.6, 0.4, 2.2)))
    expected = optimize.minimize(
        lambda p: -counts @ scipy_stats.weibull_min.logpdf(y, *p),
        [1.6, 0.4, 2.2],
        method="Nelder-Mead",
        tol=1e-8,
    )
    start = [ml.positive(1), 0.55, ml.positive(1)]
    fit = ml.fit(SWEEPS.compute_weibull_terms, start, y, counts=counts)
    assert fit.status == "converged"
    assert_allclose(fit.params, expected.x, rtol=1e-4)


@slow
@pytest.mark.parametrize("name", SWEEPS.EXTREMES)
def test_small_samples_of_extremes_have_no_false_maximum(name):
    statuses, is_wrong = zip(*SWEEPS.check_extremes(name, 12, 60))
    assert not any(is_wrong)
    assert {"converged", "unbounded"} <= set(statuses)
    assert statuses.count("not_converged") <= 1


@slow
def test_weibulls_from_shape_one_reach_the_regular_maxima_of_scipy(rng):
    y = 10 + 2 * rng.weibull(2.5, (10, 60))
    fits = ml.fit_many(SWEEPS.compute_weibull_terms, [ml.positive(1), 9.0, ml.positive(1)], y)
    with np.errstate(all="ignore"):
        expected = [scipy_stats.weibull_min.fit(row, 2.5, loc=10, scale=2) for row in y]
    assert fits.converged.all()
    assert_allclose(np.transpose(fits.params), expected, rtol=1e-3)


@slow
@pytest.mark.filterwarnings("ignore::RuntimeWarning:scipy")
@pytest.mark.parametrize("name", ["beta", "expon", "gamma", "pareto"])
def test_maximum_is_no_lower_than_that_of_scipy(name):
    statuses, is_wrong = zip(
        *SWEEPS.check_distribution(name, dict(SWEEPS.DISTRIBUTIONS)[name], 40, 2)
    )
    assert not any(is_wrong) and "not_converged" not in statuses
