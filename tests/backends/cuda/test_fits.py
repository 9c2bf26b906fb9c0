"""Fits on a GPU against closed forms. Without a GPU, the fake driver runs the same assembly."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fake_cuda import use_any_gpu
from jax.scipy import stats
from numpy.testing import assert_allclose
from support import NORMAL_START, ignore_fit_warnings, normal_loglik

import mlefit as ml
from mlefit.backends.codegen.binding import get_plan
from mlefit.backends.cuda import backend, device, executable


@pytest.fixture(autouse=True)
def gpu():
    with use_any_gpu():
        yield


def fit_normal(data, **options):
    return ml.fit_many(normal_loglik, NORMAL_START, data, backend="cuda", **options)


def assert_normal_estimates(fits, datasets):
    means, sds, counts = (np.array([f(y) for y in datasets]) for f in (np.mean, np.std, len))
    assert fits.backend == "cuda" and fits.path == "fast"
    assert_allclose(fits.params["mu"], means, atol=1e-7)
    assert_allclose(fits.params["sigma"], sds, rtol=1e-7)
    assert_allclose(fits.se["mu"], sds / counts**0.5, rtol=1e-5)


def test_chunks_and_pieces_of_strided_array(rng, monkeypatch):
    monkeypatch.setattr(backend, "_MAX_CHUNK_SIZE", 150)
    y = rng.normal(size=(40, 400)).T[::-1, ::2]
    for piece_bytes in (64, 1000):  # less than one dataset, and several
        monkeypatch.setattr(device, "_PIECE_BYTES", piece_bytes)
        assert_normal_estimates(fit_normal(y), y)


@pytest.mark.parametrize("dtype", ["u2", ">f8"])
def test_stored_dtype(rng, dtype):
    y = rng.integers(0, 20, (50, 20))
    assert_normal_estimates(fit_normal(y.astype(dtype)), y)


def test_groups_of_long_table(rng):
    keys, y = rng.integers(0, 30, 400), rng.normal(size=400)
    table = {"key": keys, "y": y}
    fits = ml.fit_many(
        lambda p, d: normal_loglik(p, d["y"]), NORMAL_START, table, by="key", backend="cuda"
    )
    assert_normal_estimates(fits, [y[keys == k] for k in range(30)])


def test_irregular_fits_are_diagnosed(rng):
    y = rng.normal(size=(50, 20))
    y[3], y[4, 7] = 1.0, np.nan
    with ignore_fit_warnings():
        fits = fit_normal(y)
    assert list(fits.status[2:6]) == ["converged", "unbounded", "invalid_data", "converged"]
    assert_allclose(fits.params["sigma"][5:], y[5:].std(axis=1), rtol=1e-7)


def test_more_requests_than_threads(rng):
    y = rng.normal(size=(3, 20))
    assert_normal_estimates(fit_normal(y, restarts=5), y)


@pytest.mark.parametrize(
    ("shape", "team_size"), [((5, 1031), 32), ((3, 2100), 64), ((2, 8200), 256)]
)
def test_team_of_warps_divides_rows(rng, shape, team_size):
    y = rng.exponential(2.0, shape)
    fits = ml.fit_many(lambda b, y: b - jnp.exp(b) * y, -0.69, y, backend="cuda")
    fitted = fits._state.problem.batches[0].backend
    plan = get_plan(fitted.model)
    assert executable.choose_team_size(plan, fitted.devices[0]) == team_size
    assert_allclose(fits.params, -np.log(y.mean(axis=1)), rtol=1e-8)
    assert_allclose(fits.se, shape[1] ** -0.5, rtol=1e-6)


def test_team_sums_at_each_step_over_ragged_rows(rng):
    def loglik(mean, y):  # no sum of which is of the data alone
        return -jnp.exp(y - mean) - mean

    datasets = [rng.normal(size=rows) for rows in (2049, 2100, 2300)]
    fits = ml.fit_many(loglik, 0.5, datasets, backend="cuda")
    assert_allclose(fits.params, [np.log(np.exp(y).mean()) for y in datasets], rtol=1e-8)


def test_recursion(rng):
    def loglik(p, y):
        _, means = jax.lax.scan(lambda last, now: (p[0] * now, last), 0.0, y)
        return stats.norm.logpdf(y, means, jnp.exp(p[1]))

    y = rng.normal(size=(8, 1100))
    slopes = ml.fit_many(loglik, np.zeros(2), y, backend="cuda").params[:, 0]
    assert_allclose(slopes, (y[:, 1:] * y[:, :-1]).sum(1) / (y[:, :-1] ** 2).sum(1), 1e-7)


@pytest.mark.parametrize("origin", [0.0, 1e9])
def test_sine_of_any_magnitude(rng, origin):
    t, y = origin + rng.normal(size=(2, 6, 20))
    data = {"t": t, "y": y - origin}
    fits = ml.fit_many(lambda a, d: -((d["y"] - a * jnp.sin(d["t"])) ** 2), 0, data, backend="cuda")
    assert_allclose(fits.params, (data["y"] * np.sin(t)).sum(1) / (np.sin(t) ** 2).sum(1), 1e-8)


def test_density_that_tests_for_integers_by_a_remainder(rng):
    y = rng.negative_binomial(3, 0.4, (6, 30)).astype(float)
    fits = ml.fit_many(
        lambda p, y: stats.nbinom.logpmf(y, 3.0, p), ml.bounded(0.5, 0, 1), y,
        backend="cuda",
    )  # fmt: skip
    assert_allclose(fits.params, 3 / (3 + y.mean(axis=1)), 1e-8)


@pytest.mark.parametrize(("function", "name"), [(jnp.arctan, "atan"), (lambda x: x % 7.0, "rem")])
def test_function_of_c_library_is_declined(function, name):
    with pytest.raises(ml.errors.BackendError, match=f"it has `{name}`, which .* C library"):
        ml.fit(lambda b, y: -((y - function(b)) ** 2), 0.5, np.ones(9), backend="cuda")
