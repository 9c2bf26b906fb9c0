"""Statuses and culprits, as `ml.fit` and `ml.fit_many` report them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy import special, stats
from scipy import optimize
from support import (
    NORMAL_START,
    ROOT,
    count_compilations,
    ignore_fit_warnings,
    load_module,
    logit_loglik,
    make_design_matrix,
    normal_loglik,
    poisson_loglik,
    simulate_logit_batch,
)

import mlefit as ml

RNG = np.random.default_rng(0)
T, COUNTS = np.arange(1.0, 9), [1, 0, 2, 3, 2, 5, 4, 8]
Z = RNG.normal(size=41)


def fit_with_status(status, culprits, *args, **options):
    """Return `ml.fit(*args, **options)`, which must warn and report `status` and `culprits`."""
    with pytest.warns(ml.FitWarning, match=status):
        fit = ml.fit(*args, **options)
    assert (fit.status, list(fit.culprits)) == (status, culprits)
    return fit


def regression_loglik(p, d):
    return stats.norm.logpdf(d["y"], d["X"] @ p["b"], p["s"])


def test_aliased_column_keeps_the_standard_error_of_the_intercept():
    fit = fit_with_status(
        "not_identified",
        ["params[1]", "params[2]"],
        poisson_loglik,
        np.zeros(3),
        {"X": make_design_matrix(T, 2 * T), "y": COUNTS},
    )
    assert fit.loglik == pytest.approx(-12.323, abs=5e-4)
    assert fit.se[0] == pytest.approx(
        ml.fit(poisson_loglik, np.zeros(2), {"X": make_design_matrix(T), "y": COUNTS}).se[0]
    )


def test_large_predictor_converges():
    fit = ml.fit(poisson_loglik, np.zeros(2), {"X": make_design_matrix(1e6 * T), "y": COUNTS})
    assert (fit.params[1], fit.se[1]) == pytest.approx((3.26e-7, 1.02e-7), abs=5e-10)


def test_quasi_separation_has_no_finite_maximum():
    data = {"X": make_design_matrix(np.array([-2, -1, 0, 0, 1, 2])), "y": [0, 0, 0, 1, 1, 1]}
    fit = fit_with_status("no_finite_maximum", ["params[1]"], logit_loglik, np.zeros(2), data)
    assert fit.se[0] == pytest.approx(2**0.5, rel=1e-4)
    fit_with_status("no_finite_maximum", ["params[1]"], logit_loglik, np.array([0, 60]), data)


def test_plateau_with_zero_gradient_has_no_finite_maximum():
    data = {"X": make_design_matrix(np.array([0, 0, 0, 1, 1])), "y": [0, 1, 0, 1, 1]}
    fit_with_status("no_finite_maximum", ["params[1]"], logit_loglik, np.array([0, 45]), data)


def test_mean_on_its_bound_is_reported_exactly():
    fit = fit_with_status(
        "boundary",
        ["params"],
        lambda mu, y: stats.norm.logpdf(y, mu),
        ml.bounded(1, lower=0),
        [-0.9, -0.2, -0.6, 0.1],
    )
    assert fit.params == 0


def test_probe_that_leaves_a_bound_is_not_a_maximum():
    # The slope in x[1] points at its bound until x[0] has been fitted.
    with pytest.warns(ml.FitWarning, match="unbounded"):
        ml.fit(lambda x: (9 - (x[0] - 3) ** 2) * x[1] ** 3, ml.bounded([10, 1e-13], 0))


def test_standard_deviation_reaches_and_leaves_zero():
    def loglik(p, y):
        return stats.norm.logpdf(y, p["mu"], jnp.sqrt(1 + p["sd"] ** 2))

    y = (Z - Z.mean()) / Z.std()
    fit = fit_with_status(
        "boundary", ["sd"], loglik, {"mu": 1, "sd": ml.bounded(1, lower=0)}, y / 2
    )
    assert fit.se["mu"] == pytest.approx(41**-0.5)
    assert ml.fit(loglik, {"mu": 1, "sd": ml.bounded(0, lower=0)}, 2 * y).params[
        "sd"
    ] == pytest.approx(3**0.5)


def test_regression_on_raw_timestamps_is_accurate():
    t = np.linspace(0, 60, 41)
    y = 0.05 * t + Z
    fit = ml.fit(
        regression_loglik,
        {"b": np.zeros(2), "s": ml.positive(1)},
        {"X": make_design_matrix(1.7e9 + t), "y": y},
    )
    (slope, _), residual_sum, *_ = np.polyfit(t, y, 1, full=True)
    assert (fit.params["b"][1], fit.se["b"][1]) == pytest.approx(
        (slope, np.sqrt(residual_sum[0] / 41 / (41 * t.var()))), rel=1e-4
    )


@pytest.mark.parametrize("reduce_terms", [lambda terms: terms, jnp.sum])
@pytest.mark.parametrize(
    ("combine", "start"),
    [(jnp.multiply, 1), (jnp.hypot, ml.positive(1)), (jnp.add, ml.positive(4))],
)
def test_confounded_parameters_are_not_identified(combine, start, reduce_terms):
    def loglik(p, y):
        return reduce_terms(stats.norm.logpdf(y, combine(p["a"], p["b"]), p["s"]))

    fit = fit_with_status(
        "not_identified", ["a", "b"], loglik, {"a": start, "b": start, "s": ml.positive(1)}, 3 + Z
    )
    assert fit.se["s"] == pytest.approx(Z.std() / 82**0.5, rel=1e-5)


def test_ridge_is_detected_with_dependent_rows():
    def loglik(p, y):
        _, level = jax.lax.scan(lambda level, y: (p["a"] * p["b"] * y, level), 0.0, y)
        return stats.norm.logpdf(y, level, p["s"])

    fit_with_status(
        "not_identified", ["a", "b"], loglik, {"a": 0.5, "b": 0.5, "s": ml.positive(1)}, Z.cumsum()
    )


def test_culprit_is_identified_among_hundreds_of_parameters():
    group = np.repeat(np.arange(300), 4)
    y = np.where(group == 17, 0, 1 + RNG.poisson(3, 1200))

    def loglik(a, d):
        return stats.poisson.logpmf(d["y"], jnp.exp(a[d["g"]]))

    fit = fit_with_status(
        "no_finite_maximum", ["params[17]"], loglik, np.zeros(300), {"y": y, "g": group}
    )
    np.testing.assert_allclose(fit.se[:17], y.reshape(-1, 4).sum(axis=1)[:17] ** -0.5, rtol=1e-5)
    fit_with_status(
        "not_identified",
        ["params[17]"],
        loglik,
        np.zeros(300),
        {"y": y + 1, "g": np.where(group == 17, 0, group)},
    )


@pytest.mark.parametrize(
    ("loglik", "start", "data", "culprits"),
    [
        (normal_loglik, NORMAL_START, [2.1, 2.1, 2.1], ["sigma"]),
        (
            lambda p, y: stats.norm.logpdf(y, p["mu"], jnp.exp(p["log_sd"])),
            {"mu": 0, "log_sd": 0},
            [2.1] * 3,
            ["log_sd"],
        ),
        (
            regression_loglik,
            {"b": np.zeros(2), "s": ml.positive(1)},
            {"X": make_design_matrix(T / 7), "y": 0.1 + T / 3},
            ["s"],
        ),
        (lambda p: 2 * p["a"] - p["b"] ** 2, {"a": 0, "b": 1}, None, ["a"]),
    ],
)
def test_unbounded_likelihood_has_no_covariance(loglik, start, data, culprits):
    assert np.isnan(fit_with_status("unbounded", culprits, loglik, start, data).cov).all()


def test_uniform_endpoints_are_nonsmooth():
    fit = fit_with_status(
        "nonsmooth",
        ["a", "b"],
        lambda p, y: stats.uniform.logpdf(y, p["a"], p["b"] - p["a"]),
        {"a": -9, "b": 9},
        Z,
    )
    assert (fit.params["a"], fit.params["b"]) == pytest.approx((Z.min(), Z.max()), abs=1e-9)


def test_least_absolute_deviations_matches_a_linear_programme():
    X = make_design_matrix(*RNG.normal(size=(2, 41)))
    y = X @ [1, 2, 3] + Z
    fit = fit_with_status(
        "nonsmooth",
        [f"params[{j}]" for j in range(3)],
        lambda b, d: -jnp.abs(d["y"] - d["X"] @ b),
        np.zeros(3),
        {"X": X, "y": y},
    )
    dual = optimize.linprog(-y, A_eq=X.T, b_eq=np.zeros(3), bounds=(-1, 1))
    assert fit.loglik == pytest.approx(dual.fun, abs=1e-7)


@pytest.mark.parametrize("loglik", [logit_loglik, poisson_loglik])
def test_negative_log_likelihood_is_detected(loglik):
    with pytest.warns(ml.FitWarning, match="looks like a negative log-likelihood"):
        assert not ml.fit(
            lambda b, d: -loglik(b, d),
            np.zeros(2),
            {"X": make_design_matrix(T), "y": np.array(COUNTS) % 2},
        ).converged


def test_recovers_from_a_nan_gradient_in_reverse_mode():
    def loglik(mu, y):
        level = jnp.sort(mu)[0] + jnp.cumsum(0 * y * mu[0])  # forces the autodiff fallback
        return jnp.where(y > 0, -((jnp.log(y) - level) ** 2), 0.0), -((mu[1:] - 9) ** 2)

    assert ml.fit(loglik, np.arange(8.0), [0, 1, np.exp(2)]).params[0] == pytest.approx(1)


def test_restarts_report_distinct_maxima():
    def loglik(x):
        return special.logsumexp(jnp.array([0.0, 1.0]) - (x - jnp.array([-4.0, 4.0])) ** 2)

    assert ml.fit(loglik, -3).params == pytest.approx(-4)
    fit = ml.fit(loglik, -3, restarts=20)
    np.testing.assert_allclose(fit.maxima[["loglik", "params"]], [[1, 4], [0, -4]], atol=1e-9)
    assert (fit.params, fit.maxima["starts"].sum()) == pytest.approx((4, 21))
    assert "2 distinct maxima" in fit.message
    fits = ml.fit_many(lambda x, sign: loglik(x * sign), -3, np.array([1, -1]), restarts=20)
    np.testing.assert_allclose(fits.params, [4, -4])


def test_separation_agrees_with_a_linear_programme():
    rng = np.random.default_rng(5)
    X = make_design_matrix(rng.normal(size=(600, 12)), rng.integers(0, 2, (600, 12)))
    X[:, :2, 2] = [0, 1]
    y = rng.random((600, 12)) < special.expit(X @ [0, 1.5, 1])
    with ignore_fit_warnings():
        fits = ml.fit_many(logit_loglik, np.zeros(3), {"X": X, "y": np.asarray(y)})
    signed = X * np.where(y, 1, -1)[..., None]
    separated = [
        optimize.linprog(-A.sum(axis=0), -A, np.zeros(12), bounds=(-1, 1)).fun < -1e-7
        for A in signed
    ]
    assert 100 < sum(separated) < 500
    np.testing.assert_array_equal(
        fits.status, np.where(separated, "no_finite_maximum", "converged")
    )


@pytest.mark.parametrize(
    "loglik", [logit_loglik, lambda b, d: stats.bernoulli.logpmf(d["y"], special.expit(d["X"] @ b))]
)
def test_complete_separation_is_not_mistaken_for_a_kink(loglik):
    X = make_design_matrix(*np.random.default_rng(7).normal(size=(3, 300, 25)))
    with ignore_fit_warnings():
        fits = ml.fit_many(loglik, np.zeros(4), {"X": X, "y": X.sum(axis=-1) > 0})
    assert set(fits.status) == {"no_finite_maximum"}


def test_one_separated_dataset_is_detected_among_ten_thousand():
    data = simulate_logit_batch(np.random.default_rng(6), 10_000, 80)
    data["y"][1234] = data["X"][1234, :, 1] > 0
    with pytest.warns(
        ml.FitWarning,
        match="1 of 10,000 fits reached a supremum.*: 1 no_finite_maximum.*dataset 1234",
    ):
        assert list(np.flatnonzero(~ml.fit_many(logit_loglik, np.zeros(2), data).converged)) == [
            1234
        ]


@pytest.mark.parametrize("family", load_module(ROOT / "benchmarks" / "families.py").FAMILIES)
def test_regular_fits_all_converge(family):
    assert ml.fit_many(*family(np.random.default_rng(7), 1000)).converged.all()


def test_regular_fit_compiles_one_program():
    before = count_compilations(with_references=False)
    ml.fit(normal_loglik, NORMAL_START, Z[:23], backend="xla")
    assert count_compilations(with_references=False) - before == 1


@pytest.mark.parametrize("args", [(lambda a: 3.0, 1), (lambda a, y: 0 * y + a - a, 1, Z)])
def test_constant_function_is_not_identified(args):
    fit_with_status("not_identified", ["params"], *args)


def test_quartic_maximum_is_not_a_kink_and_an_inflection_is_escaped():
    fit_with_status("not_converged", ["params"], lambda x: -(x**4), 1)
    assert ml.fit(lambda x: x**3 - x**4, 0).params == pytest.approx(0.75)


def test_shifted_exponential_stops_at_the_edge_of_its_support():
    y = 10 + np.abs(Z)
    fit = fit_with_status(
        "nonsmooth",
        ["loc"],
        lambda p, y: stats.expon.logpdf(y, p["loc"], p["s"]),
        {"loc": 9, "s": ml.positive(2)},
        y,
    )
    assert (fit.params["loc"], fit.params["s"]) == pytest.approx((y.min(), y.mean() - y.min()))


@pytest.mark.parametrize(
    ("start", "maximum"), [(ml.positive(1 - 1e-10), 0.5), (ml.bounded(1 + 1e-10, 0, 5), 1.5)]
)
def test_minimum_between_bounds_is_escaped(start, maximum):
    fit = ml.fit(lambda x: (x - 1) ** 2 - 2 * (x - 1) ** 4, start)
    assert fit.converged
    assert fit.params == pytest.approx(maximum)


@pytest.mark.parametrize("side", [1, -1], ids=["lower", "upper"])
@pytest.mark.parametrize("count", [1, 1e4])
def test_bound_far_from_zero_is_reached_exactly(rng, side, count):
    bounds = rng.choice([-1, 1], 300) * 10 ** rng.uniform(-3, 6, 300)
    y = rng.normal(size=(300, 200)) + (bounds - side * rng.uniform(0.5, 3, 300))[:, None]
    lower, upper = np.sort([bounds, np.full(300, side * np.inf)], axis=0)
    mu = ml.bounded(*map(ml.each, (bounds + side * rng.uniform(0.1, 2, 300), lower, upper)))
    with ignore_fit_warnings():
        fits = ml.fit_many(
            normal_loglik,
            {"mu": mu, "sigma": ml.positive(1)},
            y,
            counts=ml.shared(np.full(200, count)),
        )
    assert set(fits.status) == {"boundary"} and np.isnan(fits.se["mu"]).all()
    np.testing.assert_array_equal(fits.params["mu"], bounds)
    standard_deviation = np.sqrt(np.mean((y - bounds[:, None]) ** 2, axis=1))
    np.testing.assert_allclose(fits.params["sigma"], standard_deviation, 1e-8)
