"""Fits of published datasets from rough starts, compared with established implementations.

Each `make_<case>` function returns (loglik, start, data) for the reference case of that name.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax.scipy import special, stats
from support import load_reference_case, logit_loglik, poisson_loglik

import mlefit as ml


def make_regression_data(table, response, *extra_columns):
    X = table.drop(columns=[response, *extra_columns])
    X.insert(0, "const", 1.0)
    return {"X": X, "y": table[response], **{name: table[name] for name in extra_columns}}


def make_zero_start(data):
    return pd.Series(0.0, data["X"].columns)


def make_logit_spector(table):
    data = make_regression_data(table, "grade")
    return logit_loglik, make_zero_start(data), data


def make_poisson_cluster_epil(table):
    data = make_regression_data(table, "y", "subject")
    return poisson_loglik, make_zero_start(data), data


def make_poisson_hac_seatbelts(table):
    data = make_regression_data(table, "killed", "t")
    return poisson_loglik, make_zero_start(data), data


def make_probit_spector(table):
    def loglik(p, d):
        eta = p["const"] + p["gpa"] * d["gpa"] + p["tuce"] * d["tuce"] + p["psi"] * d["psi"]
        return stats.norm.logcdf((2 * d["grade"] - 1) * eta)

    return loglik, dict.fromkeys(["const", "gpa", "tuce", "psi"], 0), table


def make_negbin_quine(table):
    def loglik(p, d):
        size = 1 / p["alpha"]
        return stats.nbinom.logpmf(d["y"], size, size / (size + jnp.exp(d["X"] @ p["beta"])))

    data = make_regression_data(table, "Days")
    return loglik, {"beta": make_zero_start(data), "alpha": ml.positive(1)}, data


def make_zip_biochemists(table):
    def loglik(p, d):
        zero = jax.nn.sigmoid(d["X"] @ p["zero"])
        count = jnp.log1p(-zero) + poisson_loglik(p["count"], d)
        return jnp.where(d["y"] == 0, jnp.logaddexp(jnp.log(zero), count), count)

    data = make_regression_data(table, "art")
    return loglik, {"count": make_zero_start(data), "zero": make_zero_start(data)}, data


def make_ordered_logit_housing(table):
    def loglik(p, d):
        cuts = jnp.concatenate([jnp.array([-jnp.inf]), p["cuts"], jnp.array([jnp.inf])])
        eta = d["X"] @ p["beta"]
        probability = jax.nn.sigmoid(cuts[d["y"]] - eta) - jax.nn.sigmoid(cuts[d["y"] - 1] - eta)
        return jnp.log(probability)

    data = make_regression_data(table, "Sat", "Freq")
    del data["X"]["const"]
    return loglik, {"cuts": ml.ordered([-1, 1]), "beta": make_zero_start(data)}, data


def make_mnlogit_anes96(table):
    def loglik(beta, d):
        eta = jnp.concatenate([jnp.zeros((len(d["y"]), 1)), d["X"] @ beta.T], axis=1)
        return jax.nn.log_softmax(eta)[jnp.arange(len(eta)), d["y"]]

    return loglik, np.zeros((6, 6)), make_regression_data(table, "PID")


def make_tobit_affairs(table):
    def loglik(p, d):
        eta, scale = d["X"] @ p["beta"], jnp.exp(p["log_scale"])
        log_density = stats.norm.logpdf(d["y"], eta, scale)
        return jnp.where(d["y"] > 0, log_density, stats.norm.logcdf(-eta / scale))

    data = make_regression_data(table, "affairs")
    return loglik, {"beta": make_zero_start(data), "log_scale": 0}, data


def make_weibull_aft_lung(table):
    def loglik(p, d):
        z = (jnp.log(d["y"]) - d["X"] @ p["beta"]) / jnp.exp(p["log_scale"])
        return d["event"] * (z - p["log_scale"] - jnp.log(d["y"])) - jnp.exp(z)

    data = make_regression_data(table, "time", "event")
    return loglik, {"beta": make_zero_start(data), "log_scale": 0}, data


def make_gamma_precip(table):
    def loglik(p, d):
        return stats.gamma.logpdf(d["precip"], p["shape"], scale=1 / p["rate"])

    return loglik, {"shape": ml.positive(1), "rate": ml.positive(1)}, table


def make_gev_portpirie(table):
    def loglik(p, d):
        t = 1 + p["shape"] * (d["sea_level"] - p["loc"]) / p["scale"]
        return -jnp.log(p["scale"]) - (1 + 1 / p["shape"]) * jnp.log(t) - t ** (-1 / p["shape"])

    return loglik, {"loc": 4, "scale": ml.positive(1), "shape": 0.1}, table


def make_mixture_faithful(table):
    def loglik(p, d):
        log_densities = stats.norm.logpdf(d["waiting"][:, None], p["mu"], p["sigma"])
        return special.logsumexp(log_densities + jnp.log(jnp.array([p["w"], 1 - p["w"]])), axis=1)

    return loglik, {"w": ml.bounded(0.5, 0, 1), "mu": [50, 80], "sigma": ml.positive([5, 5])}, table


def make_garch_dem2gbp(table):
    def loglik(p, d):
        def update_state(previous, square):
            variance = p["omega"] + p["alpha"] * previous[0] + p["beta"] * previous[1]
            return (square, variance), variance

        squares = (d["ret"] - p["mu"]) ** 2
        _, variances = jax.lax.scan(update_state, (squares.mean(), squares.mean()), squares)
        return stats.norm.logpdf(d["ret"], p["mu"], jnp.sqrt(variances))

    return (
        loglik,
        {
            "mu": 0,
            "omega": ml.positive(0.1),
            "alpha": ml.bounded(0.1, 0, 1),
            "beta": ml.bounded(0.5, 0, 1),
        },
        table,
    )


def make_local_level_nile(table):
    def loglik(p, d):
        def update_state(state, y):
            level, variance = state
            total = variance + p["var_obs"]
            gain = variance / total
            state = level + gain * (y - level), variance * (1 - gain) + p["var_level"]
            return state, stats.norm.logpdf(y, level, jnp.sqrt(total))

        y = d["volume"].astype(float)
        _, terms = jax.lax.scan(update_state, (y[0], p["var_obs"] + p["var_level"]), y[1:])
        return jnp.concatenate([jnp.array([-np.log(2 * np.pi) / 2]), terms])

    return loglik, {"var_obs": ml.positive(1000), "var_level": ml.positive(1000)}, table


CASES = [
    make_logit_spector,
    make_probit_spector,
    make_poisson_cluster_epil,
    make_poisson_hac_seatbelts,
    make_negbin_quine,
    make_zip_biochemists,
    make_ordered_logit_housing,
    make_mnlogit_anes96,
    make_tobit_affairs,
    make_weibull_aft_lung,
    make_gamma_precip,
    make_gev_portpirie,
    make_mixture_faithful,
    make_garch_dem2gbp,
    make_local_level_nile,
]
ROBUST_COVARIANCES = {
    "se_hc0": "sandwich",
    "se_opg": "opg",
    "se_cluster": ml.cluster("subject"),
    "se_cluster_adjusted": ml.cluster("subject", adjust=True),
    "se_hac_lag4": ml.hac(4),
    "se_hac_lag12": ml.hac(12),
}


@pytest.mark.parametrize("make_case", CASES)
def test_fit_matches_reference_to_trusted_digits(make_case):
    table, expected = load_reference_case(make_case.__name__.removeprefix("make_"))
    fit = ml.fit(*make_case(table), counts="Freq" if "Freq" in table else None)
    digits, frame = expected["trusted_digits"], fit.to_frame()
    assert fit.converged
    for column, key in (("estimate", "params"), ("se", "se")):
        expected_values = list(expected[key].values())
        np.testing.assert_allclose(frame[column], expected_values, rtol=10.0 ** (1 - digits[key]))
    assert fit.loglik == pytest.approx(
        expected["loglik"], abs=10.0 ** (1 - digits["loglik_decimals"])
    )
    assert fit.nobs == expected["nobs"]
    for key in digits.keys() & ROBUST_COVARIANCES.keys():
        standard_errors = fit.with_cov(ROBUST_COVARIANCES[key]).to_frame()["se"]
        expected_values = list(expected[key].values())
        np.testing.assert_allclose(
            standard_errors, expected_values, rtol=10.0 ** (1 - digits[key]), err_msg=key
        )
    if "se_cluster_statsmodels" in digits:
        factor = ((fit.nobs - 1) / (fit.nobs - len(fit.names))) ** 0.5
        standard_errors = factor * fit.with_cov(ROBUST_COVARIANCES["se_cluster_adjusted"]).se
        np.testing.assert_allclose(
            standard_errors, list(expected["se_cluster_statsmodels"].values()), 1e-7
        )
    if "profile_ci_95" in digits:
        limits = [
            list(s.values()) if isinstance(s, dict) else s for s in fit.confint(method="profile")
        ]
        expected_values = list(expected["profile_ci_95"].values())
        rtol = 10.0 ** (1 - digits["profile_ci_95"])
        np.testing.assert_allclose(np.transpose(limits), expected_values, rtol)


def test_port_pirie_return_level_matches_published_value():
    table, expected = load_reference_case("gev_portpirie")
    level = ml.fit(*make_gev_portpirie(table)).derive(
        lambda p: p["loc"] + p["scale"] / p["shape"] * ((-np.log(0.99)) ** -p["shape"] - 1)
    )
    assert (level.value, level.se) == pytest.approx(
        list(expected["return_level_100"].values()), 1e-4
    )
    assert level.confint() == pytest.approx((4.38, 5.00), abs=0.005)
    assert level.confint(method="profile") == pytest.approx((4.49, 5.26), abs=0.005)
