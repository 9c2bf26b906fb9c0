"""Simulated batches with a regular maximum. Each function returns (loglik, start, data)."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy import special, stats

import mlefit as ml


def _simulate_predictors(rng, dataset_count, row_count, column_count, scale=0.5):
    X = rng.normal(size=(dataset_count, row_count, column_count))
    X[..., 0] = 1
    return X, np.einsum(
        "bnp,bp->bn", X, rng.normal(scale=scale, size=(dataset_count, column_count))
    )


def make_linear(rng, dataset_count):
    hours = rng.uniform(0, 20, (dataset_count, 40))
    grade = (
        50 + 2 * hours + rng.normal(size=hours.shape) * 10 ** rng.uniform(-2, 2, (dataset_count, 1))
    )

    def loglik(p, d):
        return stats.norm.logpdf(d["grade"], p["a"] + p["b"] * d["hours"], p["sigma"])

    return loglik, {"sigma": ml.positive(1), "a": 0, "b": 0}, {"hours": hours, "grade": grade}


def make_probit(rng, dataset_count):
    X, eta = _simulate_predictors(rng, dataset_count, 150, 3)

    def loglik(beta, d):
        return stats.norm.logcdf((2 * d["y"] - 1) * (d["X"] @ beta))

    return loglik, np.zeros(3), {"X": X, "y": eta + rng.normal(size=eta.shape) > 0}


def make_poisson(rng, dataset_count):
    X, eta = _simulate_predictors(rng, dataset_count, 60, 3)

    def loglik(beta, d):
        return stats.poisson.logpmf(d["y"], jnp.exp(jnp.sum(d["X"] * beta, axis=1)))

    return (
        loglik,
        np.zeros(3),
        {"X": X, "y": rng.poisson(np.exp(eta + rng.uniform(1, 8, (dataset_count, 1))))},
    )


def make_gamma(rng, dataset_count):
    y = rng.gamma(
        rng.uniform(0.3, 20, (dataset_count, 1)),
        10 ** rng.uniform(-2, 2, (dataset_count, 1)),
        (dataset_count, 50),
    )
    return lambda p, y: stats.gamma.logpdf(y, p[0], scale=p[1]), ml.positive([1, 1]), y


def make_beta(rng, dataset_count):
    y = rng.beta(*rng.uniform(0.7, 20, (2, dataset_count, 1)), (dataset_count, 50))
    return lambda p, y: stats.beta.logpdf(y, p[0], p[1]), ml.positive([1, 1]), y


def make_extreme_value(rng, dataset_count):
    shape = rng.uniform(-0.2, 0.3, (dataset_count, 1))
    y = 30 + 5 * (rng.exponential(size=(dataset_count, 100)) ** -shape - 1) / shape

    def loglik(p, y):
        t = 1 + p["shape"] * (y - p["loc"]) / p["scale"]
        return -jnp.log(p["scale"]) - (1 + 1 / p["shape"]) * jnp.log(t) - t ** (-1 / p["shape"])

    return loglik, lambda y: {"loc": y.mean(), "scale": ml.positive(y.std()), "shape": 0.05}, y


def make_cauchy_regression(rng, dataset_count):
    X, eta = _simulate_predictors(rng, dataset_count, 100, 3, scale=2)

    def loglik(p, d):
        return stats.cauchy.logpdf(d["y"], d["X"] @ p["beta"], jnp.exp(p["log_scale"]))

    return (
        loglik,
        {"beta": np.zeros(3), "log_scale": 0},
        {"X": X, "y": eta + rng.standard_cauchy(eta.shape)},
    )


def make_ordered_logit(rng, dataset_count):
    x = rng.normal(size=(dataset_count, 150))
    y = np.digitize(x + rng.logistic(size=x.shape), [-1.5, 0, 1])

    def loglik(p, d):
        cuts = jnp.concatenate([jnp.array([-jnp.inf]), p["cuts"], jnp.array([jnp.inf])])
        lower_cdf, upper_cdf = (jax.nn.sigmoid(cuts[d["y"] + k] - p["b"] * d["x"]) for k in (0, 1))
        return jnp.log(upper_cdf - lower_cdf)

    return loglik, {"cuts": ml.ordered([-1, 0, 1]), "b": 0}, {"x": x, "y": y}


def make_mixture(rng, dataset_count):
    y = rng.normal(np.where(rng.random((dataset_count, 200)) < 0.4, 55, 80), 6)

    def loglik(p, y):
        return special.logsumexp(stats.norm.logpdf(y[:, None], p["mu"], p["sd"]), b=p["w"], axis=1)

    return loglik, {"w": ml.simplex([0.5, 0.5]), "mu": [50, 90], "sd": ml.positive([10, 10])}, y


def make_decay(rng, dataset_count):
    t = np.linspace(0, 10, 60)
    y = (
        rng.uniform(5, 50, (dataset_count, 1))
        * np.exp(-t * rng.uniform(0.3, 1.5, (dataset_count, 1)))
        + 2
    )

    def loglik(p, y):
        return stats.norm.logpdf(y, p["a"] * jnp.exp(-t * p["rate"]) + p["floor"], p["sd"]).sum()

    start = {"a": 10, "rate": ml.positive(1), "floor": 0, "sd": ml.positive(1)}
    return loglik, start, y + 0.3 * rng.normal(size=y.shape)


FAMILIES = [
    make_linear,
    make_probit,
    make_poisson,
    make_gamma,
    make_beta,
    make_extreme_value,
    make_cauchy_regression,
    make_ordered_logit,
    make_mixture,
    make_decay,
]
