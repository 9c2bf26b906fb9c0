import pickle
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax.scipy import special, stats
from support import NORMAL_START, make_design_matrix, normal_loglik

import mlefit as ml

RNG = np.random.default_rng(0)


def multinomial_loglik(p, counts):
    return special.xlogy(counts, p)


def build_quadratic(target):
    return lambda p: -((p - np.array(target)) ** 2) / 2


def test_simplex_has_the_multinomial_covariance():
    p = np.array([0.1, 0.2, 0.3, 0.4])
    fit = ml.fit(multinomial_loglik, ml.simplex(np.full(4, 0.25)), 100 * p)
    np.testing.assert_allclose(fit.params, p)
    np.testing.assert_allclose(fit.cov, (np.diag(p) - np.outer(p, p)) / 100, rtol=1e-6)
    assert fit.aic == pytest.approx(6 - 2 * fit.loglik)


@pytest.mark.parametrize("counts", [[0, 2, 3, 5], [5, 0, 0, 5], [2, 8, 0, 0]])
def test_simplex_on_its_boundary(counts):
    with pytest.warns(ml.FitWarning):
        fit = ml.fit(multinomial_loglik, ml.simplex(np.full(4, 0.25)), counts)
    p = np.array(counts) / 10
    assert (fit.status, fit.culprits) == ("boundary", tuple(np.array(fit.names)[p == 0]))
    np.testing.assert_allclose(fit.params, p, atol=1e-9)
    np.testing.assert_allclose(
        fit.se, np.where(p > 0, np.sqrt(p * (1 - p) / 10), np.nan), rtol=1e-6
    )


def test_each_row_of_a_matrix_is_a_simplex():
    fit = ml.fit(multinomial_loglik, ml.simplex(np.full((2, 2), 0.5)), np.array([[1, 3], [9, 1]]))
    np.testing.assert_allclose(fit.params, [[0.25, 0.75], [0.9, 0.1]])


def test_simplex_with_a_fixed_element():
    fit = ml.fit(multinomial_loglik, ml.fixed(ml.simplex([0.25, 0.5, 0.25]), [0, 1, 0]), [1, 7, 3])
    np.testing.assert_allclose(fit.params, [0.125, 0.5, 0.375])
    assert fit.se[1] == 0


@pytest.mark.parametrize("is_fixed", [[0, 0, 0, 0], [1, 0, 0, 0], [0, 0, 1, 0], [1, 0, 0, 1]])
def test_ordered_with_fixed_elements(is_fixed):
    target, start = np.array([-1.0, 0.5, 1.5, 5]), np.array([0.0, 1, 2, 3])
    fit = ml.fit(build_quadratic(target), ml.fixed(ml.ordered(start), is_fixed))
    np.testing.assert_allclose(fit.params, np.where(is_fixed, start, target))
    np.testing.assert_allclose(fit.cov, np.diag(1 - np.array(is_fixed)), atol=1e-6)


def test_ordered_pools_adjacent_violators():
    with pytest.warns(ml.FitWarning):
        fit = ml.fit(build_quadratic([0, 3, 1]), ml.ordered([0, 1, 2]))
    assert (fit.status, fit.culprits) == ("boundary", ("params[1]", "params[2]"))
    np.testing.assert_allclose(fit.params, [0, 2, 2], atol=1e-8)


def multivariate_normal_loglik(cov, y):
    return stats.multivariate_normal.logpdf(y, jnp.zeros(len(cov)), cov)


def test_positive_definite_has_the_wishart_standard_errors():
    y = RNG.normal(size=(200, 3)) @ RNG.normal(size=(3, 3))
    fit = ml.fit(
        lambda p, y: multivariate_normal_loglik(p["cov"], y),
        {"cov": ml.positive_definite(np.eye(3))},
        y,
    )
    cov = y.T @ y / 200
    np.testing.assert_allclose(fit.params["cov"], cov, rtol=1e-8)
    np.testing.assert_allclose(
        fit.se["cov"] ** 2, (cov**2 + np.outer(np.diag(cov), np.diag(cov))) / 200, rtol=1e-6
    )
    assert fit.names[1] == "cov[0,1]"


def test_fixed_diagonal_makes_a_correlation_matrix():
    y = RNG.normal(size=(200, 2)) @ [[1, 0.6], [0, 0.8]]
    y /= np.sqrt((y**2).mean(axis=0))
    fit = ml.fit(
        multivariate_normal_loglik, ml.fixed(ml.positive_definite(np.eye(2)), np.eye(2)), y
    )
    np.testing.assert_allclose(fit.params, y.T @ y / 200, rtol=1e-8)


def test_bounds_are_reached_exactly_and_may_be_arrays():
    with pytest.warns(ml.FitWarning, match=r"params\[0\] = 1, params\[2\] = -2"):
        fit = ml.fit(
            build_quadratic([5, 0.5, -9]), ml.bounded([0, 0, 0], lower=[-1, 0, -2], upper=1)
        )
    assert (fit.params[0], fit.params[2]) == (1, -2)
    np.testing.assert_allclose([fit.params[1], *fit.se], [0.5, np.nan, 1, np.nan], rtol=1e-6)


def test_a_start_on_a_bound_can_leave_it():
    assert ml.fit(
        lambda rate: stats.poisson.logpmf(4, rate), ml.bounded(0, lower=0)
    ).params == pytest.approx(4)


def test_with_everything_fixed_the_likelihood_is_evaluated():
    fit = ml.fit(normal_loglik, ml.fixed(NORMAL_START), [0.0, 0.0])
    assert fit.converged
    assert (fit.loglik, fit.aic, fit.se["mu"]) == pytest.approx(
        (-np.log(2 * np.pi), 2 * np.log(2 * np.pi), 0)
    )


class Line(NamedTuple):
    beta: pd.Series
    link: str


def test_structure_order_and_labels_are_kept():
    x = RNG.normal(size=50)
    data = {"X": make_design_matrix(x), "y": 1 + 2 * x + RNG.normal(size=50)}
    start = {"sigma": ml.positive(1), "mean": Line(pd.Series(0, ["const", "lnpop"]), "identity")}
    fit = ml.fit(
        lambda p, d: stats.norm.logpdf(d["y"], d["X"] @ p["mean"].beta, p["sigma"]), start, data
    )
    assert fit.names == ["sigma", "mean.beta[const]", "mean.beta[lnpop]"]
    assert (list(fit.params), fit.params["mean"].link) == (["sigma", "mean"], "identity")
    np.testing.assert_allclose(fit.params["mean"].beta, np.linalg.lstsq(data["X"], data["y"])[0])
    assert str(pickle.loads(pickle.dumps(fit))) == str(fit)


@pytest.mark.parametrize("median", [np.median, jnp.median])
def test_start_may_be_a_function_of_each_dataset(median):
    y = np.array([[-100.0, -101, -102], [50, 51, 52]])
    fits = ml.fit_many(lambda mu, y: -jnp.log1p((y - mu) ** 2), lambda y: median(y), y, max_steps=1)
    np.testing.assert_allclose(fits.params, [-101, 51])


def test_each_nests_with_fixed_values_and_constraints():
    y = np.array([[1.0, 3], [1, 3]])
    fits = ml.fit_many(
        normal_loglik, {"mu": ml.fixed(ml.each([2, 0])), "sigma": ml.positive(ml.each([3, 4]))}, y
    )
    np.testing.assert_allclose(fits.params["sigma"], [1, 5**0.5])


@pytest.mark.parametrize(
    ("start", "message"),
    [
        ({"sd": ml.positive(0)}, "sd must be above 0, but is 0"),
        ({"p": ml.bounded(2, 0, 1)}, r"p must be within its bounds \(0. to 1.\)"),
        ({"w": ml.simplex([0.5, 0.6])}, "w must be non-negative, with a sum of 1"),
        ({"c": ml.ordered([1, 0])}, "c must be increasing"),
        (
            {"m": ml.positive_definite([[1, 2], [2, 1]])},
            "m must be symmetric and positive definite",
        ),
        ({"m": ml.positive_definite([1, 2])}, "needs a square matrix"),
        ({"a": np.nan}, "a must be finite"),
        ({"b": ml.fixed([1, 2, 3], [True, False])}, "`where` for b has shape"),
        ({"a": ml.each([1, 2])}, "is for ml.fit_many"),
        ({}, "holds no numbers"),
    ],
)
def test_invalid_start_error_names_the_parameter(start, message):
    with pytest.raises(ValueError, match=message):
        ml.fit(lambda p: 0.0, start)
