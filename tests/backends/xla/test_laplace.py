"""Latent variables against glmmTMB, closed forms, and a dense Laplace approximation in NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
import scipy.stats
from jax.scipy import stats
from scipy.optimize import brentq, minimize
from statsmodels.tools.numdiff import approx_fprime, approx_hess3
from support import flatten_leaves, ignore_fit_warnings, load_reference_case

import mlefit as ml

pytestmark = pytest.mark.slow

GROUP_COUNT, GROUP_SIZE = 12, 5
GROUP = np.arange(GROUP_COUNT).repeat(GROUP_SIZE)
START = {
    "mu": 0,
    "sigma": ml.positive(1),
    "sd": ml.positive(1),
    "u": ml.latent(np.zeros(GROUP_COUNT)),
}


def one_way_loglik(p, d):
    mean = p["mu"] + p["u"][d["group"]]
    return stats.norm.logpdf(d["y"], mean, p["sigma"]), stats.norm.logpdf(p["u"], 0, p["sd"])


def simulate_data(seed, sd):
    rng = np.random.default_rng(seed)
    return {
        "group": GROUP,
        "y": 3 + rng.normal(0, sd, GROUP_COUNT)[GROUP] + rng.normal(size=len(GROUP)),
    }


def solve_anova(y):
    """Return the maximum-likelihood mean, sigma and sd of a balanced design."""
    table = y.reshape(GROUP_COUNT, -1)
    within = table.var(axis=1, ddof=1).mean()
    between = table.mean(axis=1).var() - within / table.shape[1]
    return np.array([y.mean(), *np.sqrt((within, between) if between > 0 else (y.var(), 0))])


def compute_marginal_loglik(theta, d):
    is_same_group = d["group"][:, None] == d["group"]
    cov = theta[1] ** 2 * np.eye(len(is_same_group)) + theta[2] ** 2 * is_same_group
    return scipy.stats.multivariate_normal.logpdf(d["y"] - theta[0], cov=cov)


def get_estimates(fit):
    return fit.to_frame()["estimate"].to_numpy()


def assert_matches(fit, expected):
    frame = fit.to_frame()
    assert fit.converged
    np.testing.assert_allclose(frame["estimate"], list(expected["params"].values()), 1e-9)
    np.testing.assert_allclose(frame["se"], list(expected["se"].values()), 1e-7)
    assert fit.loglik == pytest.approx(expected["loglik"], abs=1e-8)
    assert fit.nobs == expected["nobs"]
    assert fit.aic == pytest.approx(2 * len(frame) - 2 * expected["loglik"])


def fit_cbpp(table, quadrature):
    def loglik(p, d):
        probability = jax.nn.sigmoid(p["const"] + d["X"] @ p["b"] + p["u"][d["herd"]])
        return {
            "herds": stats.norm.logpdf(p["u"], 0, p["sd"]),
            "rows": stats.binom.logpmf(d["incidence"], d["size"], probability),
        }

    herds = ml.latent(np.zeros(15), quadrature)
    data = {**table, "herd": table["herd"].astype("category"), "X": table.filter(like="period")}
    return ml.fit(loglik, {"const": 0, "u": herds, "b": np.zeros(3), "sd": ml.positive(1)}, data)


def test_cbpp_matches_glmmtmb():
    table, expected = load_reference_case("glmm_cbpp")
    assert_matches(fit_cbpp(table, 1), expected)


def test_cbpp_by_quadrature_matches_lme4():
    table, expected = load_reference_case("glmm_cbpp")
    frame, lme4 = fit_cbpp(table, 25).to_frame(), expected["quadrature_25"]
    np.testing.assert_allclose(frame["estimate"], list(lme4["params"].values()), 1e-6)
    np.testing.assert_allclose(frame["se"][:4], list(lme4["se"].values()), 1e-5)


def test_sleepstudy_matches_glmmtmb_and_a_perfect_correlation_is_a_boundary():
    def loglik(p, d):
        a, b = (p["b"] + p["u"][d["Subject"]]).T
        cov = jnp.outer(p["sd"], p["sd"]) * jnp.array([[1, p["corr"]], [p["corr"], 1]])
        return (
            stats.norm.logpdf(d["Reaction"], a + b * d["Days"], p["sigma"]),
            stats.multivariate_normal.logpdf(p["u"], jnp.zeros(2), cov),
        )

    table, expected = load_reference_case("lmm_sleepstudy")
    table["Subject"] = table["Subject"].astype("category")
    start = {"b": [0, 0], "sigma": ml.positive(1), "sd": ml.positive([1, 1])}
    start |= {"corr": ml.bounded(0, -1, 1), "u": ml.latent(np.zeros((18, 2)))}
    fit = ml.fit(loglik, start, table)
    assert_matches(fit, expected)
    assert fit.path == "latent u in 18 independent groups of 2"
    modes = list(expected["conditional_modes"].values())
    np.testing.assert_allclose(fit.params["u"], modes, atol=1e-4)

    # Each subject's line is a multiple of one line, and the residuals are orthogonal to lines.
    scale = np.linspace(-2, 2, 18)[table["Subject"].cat.codes]
    table["Reaction"] = scale * (3 + table["Days"]) + (table["Days"] - 4.5) ** 2
    with pytest.warns(ml.FitWarning, match="corr = 1"):
        assert ml.fit(loglik, start, table).status == "boundary"


def test_a_linear_model_is_exact_with_its_modes_predictions_and_profile():
    data = simulate_data(0, 1.5)
    fit, theta = ml.fit(one_way_loglik, START, data), solve_anova(data["y"])
    cov = np.linalg.inv(-approx_hess3(theta, compute_marginal_loglik, args=(data,)))
    assert fit.names == ["mu", "sigma", "sd"]
    np.testing.assert_allclose(get_estimates(fit), theta, 1e-9)
    np.testing.assert_allclose(fit.cov, cov, 1e-5, 1e-7)
    assert (fit.loglik, fit.nobs) == pytest.approx((compute_marginal_loglik(theta, data), 60))

    def compute_modes(theta):
        means = data["y"].reshape(GROUP_COUNT, GROUP_SIZE).mean(axis=1)
        return (means - theta[0]) / (1 + theta[1] ** 2 / GROUP_SIZE / theta[2] ** 2)

    conditional_cov = np.eye(GROUP_COUNT) / (GROUP_SIZE / theta[1] ** 2 + 1 / theta[2] ** 2)
    jacobian = approx_fprime(theta, compute_modes, centered=True)
    se = np.sqrt(np.diag(conditional_cov + jacobian @ cov @ jacobian.T))
    np.testing.assert_allclose([fit.params["u"], fit.se["u"]], [compute_modes(theta), se], 1e-5)
    np.testing.assert_allclose(fit.confint()[1]["u"], compute_modes(theta) + 1.959964 * se, 1e-4)

    jacobian[:, 0] += 1
    expected = (conditional_cov + jacobian @ cov @ jacobian.T)[np.ix_(GROUP, GROUP)]
    predicted = fit.derive(lambda p, d: p["mu"] + p["u"][d["group"]], data)
    np.testing.assert_allclose(predicted.value, theta[0] + compute_modes(theta)[GROUP])
    np.testing.assert_allclose(predicted.se**2, np.diag(expected), 1e-5)
    np.testing.assert_allclose(predicted.cov, expected, atol=1e-6)
    assert fit.derive(lambda p: p["mu"] + p["u"][0]).se ** 2 == pytest.approx(expected[0, 0], 1e-5)

    def compute_lr_excess(sd):
        best = minimize(
            lambda rest: -compute_marginal_loglik([*rest, sd], data), theta[:2], tol=1e-9
        )
        return 2 * (fit.loglik + best.fun) - scipy.stats.chi2.ppf(0.95, 1)

    endpoints = [side["sd"] for side in fit.confint(method="profile", which="sd")]
    assert endpoints == pytest.approx(
        [brentq(compute_lr_excess, 0.1, theta[2]), brentq(compute_lr_excess, theta[2], 9)], 1e-5
    )


@pytest.mark.parametrize("unit", [1, 1e-6, 1e6])
def test_a_variance_at_zero_is_a_boundary(unit):
    y = unit * simulate_data(3, 0)["y"]
    assert solve_anova(y)[2] == 0
    with pytest.warns(ml.FitWarning, match="sd = 0"):
        fit = ml.fit(one_way_loglik, START, {"group": GROUP, "y": y})
    assert (fit.status, fit.culprits) == ("boundary", ("sd",))
    np.testing.assert_allclose(get_estimates(fit), solve_anova(y), 1e-8)
    assert fit.se["mu"] == pytest.approx(y.std() / 60**0.5)
    assert fit.loglik == pytest.approx(scipy.stats.norm.logpdf(y, y.mean(), y.std()).sum())
    assert np.abs(fit.params["u"]).max() < 1e-6 * unit
    assert fit.confint(method="profile", which="sd")[0]["sd"] == 0


def test_the_logarithm_of_a_variance_at_zero_has_no_finite_maximum():
    def loglik(p, y):
        return one_way_loglik(p | {"sd": jnp.exp(p["sd"])}, {"y": y, "group": GROUP})

    y = np.random.default_rng(0).normal(size=(200, 60))
    with ignore_fit_warnings():
        fits = ml.fit_many(loglik, START | {"sd": 0}, y)
    expected = [
        ("no_finite_maximum", "converged")[int(solve_anova(dataset)[2] > 0)] for dataset in y
    ]
    assert fits.status.tolist() == expected


def test_likelihood_ratio_against_no_effects_and_files(tmp_path):
    def pooled_loglik(p, d):
        return stats.norm.logpdf(d["y"], p["mu"], p["sigma"])

    data = simulate_data(1, 0.6)
    full, null = (
        ml.fit(one_way_loglik, START, data),
        ml.fit(pooled_loglik, {"mu": 0, "sigma": ml.positive(1)}, data),
    )
    statistic = 2 * (compute_marginal_loglik(solve_anova(data["y"]), data) - null.loglik)
    test = ml.lr_test(null, full, boundary=1)
    assert (test.df, test.pvalue) == pytest.approx((1, scipy.stats.chi2.sf(statistic, 1) / 2))

    full.save(tmp_path / "fit")
    loaded = ml.load(tmp_path / "fit", one_way_loglik, data)
    assert str(loaded) == str(full)
    assert "Laplace approximation: u (12)" in str(loaded)
    np.testing.assert_array_equal(
        flatten_leaves([loaded.params, loaded.se]), flatten_leaves([full.params, full.se])
    )
    np.testing.assert_allclose(loaded.profile("mu", [2.5]), full.profile("mu", [2.5]))


def test_the_score_test_uses_the_marginal_derivatives():
    data = simulate_data(0, 1.5)
    null = ml.fit(one_way_loglik, START | {"mu": ml.fixed(2.8)}, data)
    gradient = approx_fprime(
        get_estimates(null), compute_marginal_loglik, args=(data,), centered=True
    )
    step = np.linalg.solve(
        -approx_hess3(get_estimates(null), compute_marginal_loglik, args=(data,)), gradient
    )
    assert ml.score_test(null).statistic == pytest.approx(gradient @ step, 1e-5)


def test_ragged_batches_with_counts_equal_their_closed_forms():
    parts = [pd.DataFrame(simulate_data(seed, 2)).assign(site=seed, count=2) for seed in range(3)]
    parts[1] = parts[1][np.arange(60) % GROUP_SIZE > 1]
    fits = ml.fit_many(one_way_loglik, START, pd.concat(parts), by="site", counts="count")
    assert fits.params["u"].shape == fits.se["u"].shape == (3, GROUP_COUNT)
    assert fits.nobs.tolist() == [120, 72, 120]
    for fit, part in zip(fits, parts):
        np.testing.assert_allclose(
            get_estimates(fit), solve_anova(part["y"].to_numpy().repeat(2)), 1e-8
        )


def test_an_optax_solver_reaches_the_same_maximum():
    data = simulate_data(0, 1.5)
    fit = ml.fit(one_way_loglik, START, data, solver=optax.adam(0.1), max_steps=300)
    np.testing.assert_allclose(get_estimates(fit), solve_anova(data["y"]), 1e-8)
    assert fit.newton_steps <= 3


def compute_dense_laplace(theta, y, designs):
    """Return the value, modes and information of a Poisson model with one sd for each design."""
    Z = np.hstack(designs)
    sd = np.repeat(theta[1:], [design.shape[1] for design in designs])
    u = np.zeros(len(sd))
    for _ in range(30):
        rate = np.exp(theta[0] + Z @ u)
        information = Z.T @ (rate[:, None] * Z) + np.diag(sd**-2.0)
        u += np.clip(np.linalg.solve(information, Z.T @ (y - rate) - u / sd**2), -0.5, 0.5)
    joint = scipy.stats.poisson.logpmf(y, rate).sum() + scipy.stats.norm.logpdf(u, 0, sd).sum()
    return joint - np.linalg.slogdet(information / (2 * np.pi))[1] / 2, u, information


def evaluate_nested_model(p, d):
    """Return the predictor and a centred prior: each class is normal about its school."""
    eta = p["mu"] + p["a"][d["a"]]
    return eta, stats.norm.logpdf(p["a"], p["b"][d["school"]], p["sd"][0])


def evaluate_crossed_model(p, d):
    return p["mu"] + (p["sd"][0] * p["a"])[d["a"]] + p["b"][d["b"]], stats.norm.logpdf(p["a"])


def evaluate_smooth_model(p, d):
    eta = p["mu"] + p["a"][d["a"]] + d["B"] @ p["b"]
    return eta, -(p["a"] @ p["a"]) / p["sd"][0] ** 2 / 2 - 24 * jnp.log(
        2.5066282746310002 * p["sd"][0]
    )


@pytest.mark.parametrize(
    "model", [evaluate_nested_model, evaluate_crossed_model, evaluate_smooth_model]
)
def test_nested_crossed_and_dense_effects_match_a_dense_laplace(model, rng):
    def loglik(p, d):
        eta, prior = model(p, d)
        return (
            stats.poisson.logpmf(d["y"], jnp.exp(eta)),
            prior,
            stats.norm.logpdf(p["b"], 0, p["sd"][1]),
        )

    a, school = rng.integers(24, size=200), np.arange(24) % 6
    b = school[a] if model is evaluate_nested_model else rng.integers(6, size=200)
    designs = [
        np.eye(24)[a],
        rng.normal(size=(200, 6)) / 2 if model is evaluate_smooth_model else np.eye(6)[b],
    ]
    y = rng.poisson(np.exp(1 + np.hstack(designs) @ rng.normal(0, 0.6, 30)))
    start = {"b": ml.latent(np.zeros(6)), "mu": 0, "sd": ml.positive([1, 1])}
    data = {"y": y, "a": a, "b": b, "school": school, "B": designs[1]}
    fit = ml.fit(loglik, start | {"a": ml.latent(np.zeros(24))}, data)
    assert fit.path == "latent a in 24 independent groups of 1, and b dense, of size 6"

    theta = get_estimates(fit)
    value, modes, information = compute_dense_laplace(theta, y, designs)
    assert (fit.loglik, fit.nobs) == pytest.approx((value, 200), abs=1e-8)
    gradient = approx_fprime(
        theta, lambda t: compute_dense_laplace(t, y, designs)[0], centered=True
    )
    assert np.abs(gradient).max() < 1e-6
    cov = np.linalg.inv(-approx_hess3(theta, lambda t: compute_dense_laplace(t, y, designs)[0]))
    np.testing.assert_allclose(fit.cov, cov, 1e-3, 1e-6)
    jacobian = approx_fprime(
        theta, lambda t: compute_dense_laplace(t, y, designs)[1], centered=True
    )
    se = np.sqrt(np.diag(np.linalg.inv(information) + jacobian @ cov @ jacobian.T))
    np.testing.assert_allclose([fit.params["b"], fit.se["b"]], [modes[24:], se[24:]], 1e-4)


def random_walk_loglik(p, y):
    steps = jnp.diff(p["u"], prepend=0.0)
    return stats.norm.logpdf(y, p["u"], p["sigma"]), stats.norm.logpdf(steps, 0, p["sd"])


def test_a_random_walk_is_dense_and_rejected_if_long(rng):
    start = {"sigma": ml.positive(1), "sd": ml.positive(1)}
    y, t = rng.normal(size=30).cumsum() + rng.normal(size=30), np.arange(1, 31)
    fit = ml.fit(random_walk_loglik, start | {"u": ml.latent(np.zeros(30))}, y)
    cov = fit.params["sigma"] ** 2 * np.eye(30) + fit.params["sd"] ** 2 * np.minimum.outer(t, t)
    assert fit.converged
    assert (fit.loglik, fit.nobs) == pytest.approx(
        (scipy.stats.multivariate_normal.logpdf(y, cov=cov), 30)
    )
    with pytest.raises(ValueError, match=r"at most 2,000.*u does not fall into independent groups"):
        ml.fit(random_walk_loglik, start | {"u": ml.latent(np.zeros(3000))}, np.zeros(3000))
    with pytest.raises(ValueError, match="one scalar for each independent group"):
        ml.fit(random_walk_loglik, start | {"u": ml.latent(np.zeros(30), quadrature=9)}, y)


def test_errors_name_what_latent_variables_do_not_support():
    data = simulate_data(0, 1.5)
    fit = ml.fit(one_way_loglik, START, data)
    invalid_calls = [
        ("scores", lambda: fit.scores),
        ("Resampling rows", lambda: fit.bootstrap(10)),
        ("sandwich", lambda: ml.fit(one_way_loglik, START, data, cov="sandwich")),
        ("cluster", lambda: fit.with_cov(ml.cluster("group"))),
        ("weights", lambda: ml.fit(one_way_loglik, START, data, weights=np.ones(60))),
        ("none", lambda: ml.fit(one_way_loglik, START, data, cov="none")),
        ("a test", lambda: fit.wald_test(lambda p: p["u"][0])),
        ("penalty", lambda: ml.fit(one_way_loglik, START, data, penalty=lambda p: p["u"] ** 2)),
        ("u is latent", lambda: fit.profile("u[0]")),
        ("fixed", lambda: ml.fit(one_way_loglik, START | {"u": ml.fixed(START["u"])}, data)),
        ("v is latent, but", lambda: ml.fit(one_way_loglik, START | {"v": ml.latent(0)}, data)),
        ("positive and latent", lambda: ml.latent(ml.positive(1))),
        ("Index 12", lambda: ml.fit(one_way_loglik, START, data | {"group": GROUP + 1})),
    ]
    for name, call in invalid_calls:
        with pytest.raises(ValueError, match=name):
            call()
