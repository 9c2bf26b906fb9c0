"""Robust covariances and resampling need independent terms, and the model and data as fitted."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy import special
from numpy.testing import assert_allclose

import mlefit as ml

RNG = np.random.default_rng(0)
Y, X, PERSON = RNG.normal(5, 2, 24), RNG.normal(size=24), np.arange(24) // 3
DATA = {"y": Y, "x": X, "person": PERSON}


def fit_mean(get_response, data=DATA, **options):
    return ml.fit(lambda mu, d: -((get_response(d) - mu) ** 2) / 2, 0, data, **options)


def cox_loglik(beta, d):
    eta = beta * d["x"][jnp.argsort(-d["y"])]
    return eta - jax.lax.cumlogsumexp(eta)


def test_cox_terms_reject_robust_covariances():
    fit = ml.fit(cox_loglik, 0, DATA)
    for cov in ("sandwich", ml.cluster("person")):
        with pytest.raises(ValueError, match=r"needs independent terms.*depend on other rows"):
            fit.with_cov(cov)


@pytest.mark.parametrize("row", [0, 7, 23])
def test_dependence_on_any_single_row_is_detected(row):
    fit = fit_mean(lambda d: d["y"].at[12].add(d["y"][d["row"]]), DATA | {"row": np.array(row)})
    with pytest.raises(ValueError, match="depend on other rows"):
        fit.bootstrap(10)


def test_dependence_on_maximum_is_detected():
    with pytest.raises(ValueError, match="depend on other rows"):
        fit_mean(lambda d: d["y"] / d["y"].max(), cov="sandwich")


def test_dependence_within_clusters_needs_those_clusters():
    fit = fit_mean(lambda d: jax.ops.segment_sum(d["y"], d["person"], 8)[d["person"]])
    totals = Y.reshape(8, 3).sum(axis=1)
    assert fit.with_cov(ml.cluster("person")).se == pytest.approx(totals.std() / 8**0.5)
    for cov in ("sandwich", ml.cluster(np.arange(24) // 4)):
        with pytest.raises(ValueError, match="depend on other rows"):
            fit.with_cov(cov)


@pytest.mark.parametrize(
    "sum_by_person",
    [
        lambda d: jax.ops.segment_sum(d["y"], d["person"], 8),
        lambda d: d["y"].reshape(8, 3).sum(axis=1),
    ],
)
def test_one_term_for_each_person_is_independent(sum_by_person):
    expected = Y.reshape(8, 3).sum(axis=1).std() / 8**0.5
    assert fit_mean(sum_by_person, cov="sandwich").se == pytest.approx(expected)


def test_long_closed_over_grid_is_not_treated_as_rows():
    grid = np.linspace(0, 1, 48)
    fit = fit_mean(lambda d: special.logsumexp(d["y"][:, None] + grid, axis=1), cov="sandwich")
    assert fit.se == pytest.approx(Y.std() / 24**0.5)


def test_conditional_densities_of_time_series_allow_sandwich():
    def compute_innovations(d):
        return jax.lax.scan(lambda last, y: (y, y - last / 2), d["y"].mean(), d["y"])[1]

    innovations = Y - np.append(Y.mean(), Y[:-1]) / 2
    recursive = fit_mean(compute_innovations, cov="sandwich")
    assert recursive.se == pytest.approx(innovations.std() / 24**0.5)
    lagged = fit_mean(lambda d: d["y"][1:] - d["y"][:-1] / 2, cov="sandwich")
    assert lagged.se == pytest.approx(innovations[1:].std() / 23**0.5)


def test_invalid_dataset_gets_nan_without_affecting_others():
    def loglik(mu, d):
        return -((jax.ops.segment_sum(d["y"], d["person"], 8)[d["person"]] - mu) ** 2) / 2

    fits = ml.fit_many(loglik, 0, {"y": np.stack([Y] * 3), "person": ml.shared(PERSON)})
    ids = np.stack([np.arange(24) // 4, PERSON, np.where(PERSON == 2, np.nan, PERSON)])
    with pytest.warns(ml.FitWarning) as caught:
        se = fits.with_cov(ml.cluster(ids)).se
    assert_allclose(se, [np.nan, Y.reshape(8, 3).sum(axis=1).std() / 8**0.5, np.nan])
    assert len(caught) == 2


def test_inference_uses_closure_as_it_was_fitted():
    scale = 1.0
    fit = fit_mean(lambda d: scale * d["y"])
    scale = 1e-9
    assert fit.bootstrap(200).params.mean() == pytest.approx(Y.mean(), rel=0.02)
    expected = Y.reshape(8, 3).mean(axis=1).std() / 8**0.5
    assert fit.with_cov(ml.cluster("person")).se == pytest.approx(expected)


@pytest.mark.parametrize("row_count", [24, 100_000])
def test_array_sorted_in_place_raises(row_count):
    data = {"y": np.random.default_rng(0).normal(size=row_count)}
    fit = fit_mean(lambda d: d["y"], data)
    data["y"].sort()
    with pytest.raises(ValueError, match="not what was fitted"):
        fit.with_cov(ml.hac(3))


def test_loading_different_data_raises_in_small_units(tmp_path):
    fit_mean(lambda d: d["y"], DATA | {"y": 1e-4 * Y}).save(tmp_path / "fit")
    with pytest.raises(ValueError, match="not what was fitted"):
        ml.load(tmp_path / "fit", lambda mu, d: -((d["y"] - mu) ** 2) / 2, DATA | {"y": 1e-4 * X})
