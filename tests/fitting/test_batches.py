"""Each fit of a batch is the single fit of its dataset, however the batch is held."""

import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import scipy.stats
from jax.scipy import stats
from support import (
    NORMAL_START,
    assert_same_fit,
    count_compilations,
    ignore_fit_warnings,
    logit_loglik,
    make_design_matrix,
    normal_loglik,
    poisson_loglik,
    simulate_logit_batch,
)

import mlefit as ml
from mlefit.data.groups import find_groups
from mlefit.fitting.bucketing import choose_padded_lengths

RNG = np.random.default_rng(0)


def assert_moments(fits, datasets):
    np.testing.assert_allclose(
        np.ravel(fits.params["mu"]), [np.mean(y) for y in datasets], atol=1e-10
    )
    np.testing.assert_allclose(np.ravel(fits.params["sigma"]), [np.std(y) for y in datasets])
    np.testing.assert_array_equal(np.ravel(fits.nobs), [len(y) for y in datasets])


def test_batch_equals_single_fits_for_every_status():
    data = simulate_logit_batch(np.random.default_rng(1), 3000, 12, slope=2)
    with pytest.warns(
        ml.FitWarning, match=r"of 3,000 fits reached a supremum.*: \d+ no_finite_maximum"
    ) as warnings:
        fits = ml.fit_many(logit_loglik, np.zeros(2), data)
    assert len(warnings) == 1
    for k in range(0, 3000, 60):
        with ignore_fit_warnings():
            single = ml.fit(
                logit_loglik, np.zeros(2), {name: array[k] for name, array in data.items()}
            )
        assert (fits[k].status, fits[k].culprits) == (single.status, single.culprits)
        if single.converged:
            assert_same_fit(fits[k], single)


def smoothing_loglik(p, y):
    _, level = jax.lax.scan(lambda level, y: (level + 0.3 * (y - level), level), y[0], y)
    return stats.norm.logpdf(y, p["mu"] * level, p["sigma"])


def test_stragglers_among_lanes_are_finished():
    y = RNG.normal(size=(200, 25)) * 10.0 ** RNG.choice([0, 9], (200, 1), p=[0.95, 0.05])
    fits = ml.fit_many(smoothing_loglik, NORMAL_START, y)
    for k in np.argsort(fits.steps)[[0, 100, -2, -1]]:
        single = ml.fit(smoothing_loglik, NORMAL_START, y[k])
        assert_same_fit(fits[k], single)
        assert fits[k].steps == single.steps


def test_shared_data():
    X = make_design_matrix(RNG.normal(size=30))
    y = RNG.poisson(4, (20, 30))
    fits = ml.fit_many(poisson_loglik, np.zeros(2), {"X": ml.shared(X), "y": y})
    assert_same_fit(fits[7], ml.fit(poisson_loglik, np.zeros(2), {"X": X, "y": y[7]}))
    with pytest.raises(ValueError, match=r"X \(30, 2\), y \(20, 30\).*ml.shared"):
        ml.fit_many(poisson_loglik, np.zeros(2), {"X": X, "y": y})


def test_each_invalid_dataset_gets_its_status():
    def loglik(p, d):
        return stats.expon.logpdf(d["y"], scale=p[d["g"]])

    y, g, start = np.ones((6, 4)), np.tile([0, 1], (6, 2)), np.ones((6, 2))
    y[1, 2], y[2], y[3, 0], g[4, 0], start[5, 0] = np.nan, np.nan, -1, 2, -1
    with pytest.warns(
        ml.FitWarning, match="4 of 6 fits did not converge: 2 invalid_data, 2 invalid_start"
    ):
        fits = ml.fit_many(loglik, ml.positive(ml.each(start)), {"y": y, "g": g})
    assert list(fits.status) == [
        "converged",
        "invalid_data",
        "empty",
        "invalid_start",
        "invalid_data",
        "invalid_start",
    ]
    assert "'y' has a missing value in row 2" in fits[1].message
    assert np.isnan(fits.params[1:]).all()
    np.testing.assert_allclose(fits.params[0], 1)


def test_raising_callback_affects_only_its_dataset():
    def raise_if_large(y):
        if (np.asarray(y) > 100).any():
            raise RuntimeError("too stiff")
        return np.float32(0)

    def loglik(p, y):
        return normal_loglik(
            p, y + jax.pure_callback(raise_if_large, jax.ShapeDtypeStruct((), "f4"), y)
        )

    y = RNG.normal(size=(40, 5))
    y[4, 0] = 1000
    with pytest.warns(ml.FitWarning, match="1 raised.*too stiff"):
        fits = ml.fit_many(loglik, NORMAL_START, y)
    assert_moments(fits[fits.converged], np.delete(y, 4, axis=0))


PADDED = {
    "plain": normal_loglik,
    "total": lambda p, y: normal_loglik(p, y).sum(),
    "trend": lambda p, y: normal_loglik(p, y - jnp.arange(y.shape[0]) / 10),
    "lagged": lambda p, y: stats.norm.logpdf(y[1:], p["mu"] * y[:-1], p["sigma"]),
    "scan": smoothing_loglik,
    "row index": lambda p, y: jnp.stack([normal_loglik(p, y), normal_loglik(p, -y)], 1)[
        jnp.arange(y.shape[0]), (y > 1) * 1
    ],
}
EXACT = {
    "mean": lambda p, y: normal_loglik(p, y - jnp.mean(y) / 2),
    "len": lambda p, y: normal_loglik(p, y / len(y)),
    "last": lambda p, y: normal_loglik(p, y - y[-1] * jnp.arange(y.shape[0])),
    "reversed": lambda p, y: normal_loglik(p, y * jnp.cumsum(y[::-1])),
    "last carry": lambda p, y: normal_loglik(
        p, y + jax.lax.scan(lambda c, y: (c + y, y), 0.0, y)[0]
    ),
}


@pytest.mark.parametrize("name", PADDED | EXACT)
def test_ragged_equals_single_fits(name):
    loglik, datasets = (PADDED | EXACT)[name], [RNG.normal(1, size=rows) for rows in (9, 13, 9)]
    initial_count = count_compilations(with_references=False)
    fits = ml.fit_many(loglik, NORMAL_START, datasets)
    assert name in EXACT or count_compilations(with_references=False) - initial_count <= 1
    assert_same_fit(fits[2], ml.fit(loglik, NORMAL_START, datasets[2]))


def test_two_hundred_lengths_need_few_compilations():
    datasets = [RNG.gamma(3, 2, rows) for rows in range(5, 205)]
    initial_count = count_compilations()
    fits = ml.fit_many(
        lambda p, y: stats.gamma.logpdf(y, p[0], scale=p[1]), ml.positive([1, 1]), datasets
    )
    assert count_compilations() - initial_count <= 3
    expected = [scipy.stats.gamma.fit(y, floc=0)[::2] for y in datasets]
    np.testing.assert_allclose(fits.params, expected, rtol=1e-7)


def test_buckets_are_few_and_add_little_padding():
    lengths = RNG.integers(1, 100_000, 200_000)
    rows = choose_padded_lengths(lengths)
    assert (rows >= lengths).all()
    assert len(set(rows)) <= 10
    assert rows.sum() < 1.3 * lengths.sum()


TABLE = pd.DataFrame(
    {
        "site": RNG.choice(["b", "a", "c"], 90),
        "day": pd.to_datetime(RNG.choice(["2021-05-01", "2020-01-01"], 90)),
        "y": RNG.normal(size=90),
    }
)


def column_loglik(p, d):
    return normal_loglik(p, d["y"])


@pytest.mark.parametrize(
    "convert",
    [
        lambda t: t,
        lambda t: t.sort_values(["site", "day"], ascending=False),
        lambda frame: pytest.importorskip("polars").from_pandas(frame),
        pa.table,
        lambda t: t.astype({"site": "category"}),
    ],
)
@pytest.mark.parametrize("by", ["site", "day", ["site", "day"]])
def test_groups_of_a_long_table(convert, by):
    fits, groups = (
        ml.fit_many(column_loglik, NORMAL_START, convert(TABLE), by=by),
        dict(iter(TABLE.groupby(by)["y"])),
    )
    assert list(fits.keys) == list(groups)
    assert_moments(fits, [y.to_numpy() for y in groups.values()])
    assert_same_fit(fits.get(list(groups)[1]), fits[1])


def test_rows_keep_their_order_within_a_group():
    fits = ml.fit_many(lambda p, d: smoothing_loglik(p, d["y"]), NORMAL_START, TABLE, by="site")
    assert_same_fit(
        fits.get("b"), ml.fit(smoothing_loglik, NORMAL_START, TABLE["y"][TABLE["site"] == "b"])
    )


@pytest.mark.parametrize("dtype", [int, str, "category", "Int64"])
def test_a_table_that_is_sorted_in_parts(monkeypatch, dtype):
    monkeypatch.setattr("mlefit.data.groups._PACK_BLOCK_SIZE", 70)
    monkeypatch.setattr("mlefit.data.groups._MAX_SORT_SIZE", 100)
    table = pd.DataFrame(np.random.default_rng(0).integers(0, 7, (1001, 2)), columns=["a", "b"])
    table = table.astype(dtype)
    groups = find_groups(dict(table.items()))
    expected = table.groupby(["a", "b"], observed=True).indices
    assert list(groups.keys) == sorted(expected)
    for key, first, length in zip(groups.keys, groups.first_rows, groups.lengths):
        assert list(groups.order[first : first + length]) == list(expected[key])


def test_a_missing_key_is_never_dropped():
    with pytest.raises(ValueError, match="key 'site' is missing in rows 3"):
        ml.fit_many(
            column_loglik,
            NORMAL_START,
            TABLE.assign(site=TABLE["site"].mask(TABLE.index == 3)),
            by="site",
        )


def test_drop_in_a_table_and_in_a_list():
    table = TABLE.assign(y=TABLE["y"].mask((TABLE["site"] == "b") | (TABLE.index % 7 == 0)))
    groups = [group for _, group in table.groupby("site")]
    for data, options in ((table, {"by": "site"}), (groups, {})):
        fits = ml.fit_many(column_loglik, NORMAL_START, data, missing="drop", **options)
        assert list(fits.status) == ["converged", "empty", "converged"]
        assert list(fits.dropped) == [group["y"].isna().sum() for group in groups]
        assert_moments(fits[::2], [group["y"].dropna().to_numpy() for group in groups[::2]])


def test_a_list_may_differ_in_numbers_column_order_and_second_lengths():
    datasets = [
        {"y": [1, 2], "z": [1.0], "shift": 1},
        {"z": [1, 2, 3], "shift": 2.5, "y": [1, 2, 6]},
    ]
    fits = ml.fit_many(lambda mu, d: -((d["y"] + d["shift"] + d["z"].sum() - mu) ** 2), 0, datasets)
    np.testing.assert_allclose(fits.params, [3.5, 11.5])


def test_grid_with_missing_values_and_shared_covariate():
    t, y = np.arange(20.0), RNG.normal(size=(3, 4, 20))
    y[RNG.random(y.shape) < 0.1], y[1, 2] = np.nan, np.nan
    data = {"t": ml.shared(t), "y": np.ma.masked_invalid(y)}
    fits = ml.fit_many(
        lambda b, d: -((d["y"] - b[0] - b[1] * d["t"]) ** 2),
        np.zeros(2),
        data,
        batch_dims=2,
        missing="drop",
    )
    assert (fits.params.shape, fits.status[1, 2], fits.converged.sum()) == ((3, 4, 2), "empty", 11)
    is_present = ~np.isnan(y[2, 1])
    np.testing.assert_allclose(
        fits[2, 1].params[::-1], np.polyfit(t[is_present], y[2, 1, is_present], 1)
    )


def test_arrays_on_disk(tmp_path):
    y = RNG.normal(size=(50, 60, 8))
    np.save(tmp_path / "y.npy", y.reshape(-1, 8))
    assert_moments(
        ml.fit_many(normal_loglik, NORMAL_START, np.load(tmp_path / "y.npy", mmap_mode="r")),
        y.reshape(-1, 8),
    )


def test_hdf5(tmp_path):
    y = RNG.normal(size=(50, 60, 8))
    with pytest.importorskip("h5py").File(tmp_path / "y.h5", "w") as file:
        stored = file.create_dataset("y", data=y)
        assert_moments(
            ml.fit_many(normal_loglik, NORMAL_START, stored, batch_dims=2), y.reshape(-1, 8)
        )


def test_every_local_device_is_used():
    script = """
import numpy as np, mlefit as ml
from mlefit.tracing.trace import _programs
y = np.random.default_rng(0).normal(size=(600, 5))
fits = ml.fit_many(lambda mu, y: -(y - mu) ** 2, 0, y, backend="xla")
assert np.allclose(fits.params, y.mean(axis=1))
(program,) = _programs.entries.values()
assert len({key[-1] for key in program.compiled.entries}) == 3
"""
    subprocess.run(
        [sys.executable, "-c", script],
        check=True,
        env=os.environ | {"JAX_NUM_CPU_DEVICES": "3", "JAX_PLATFORMS": "cpu"},
    )


def test_progress_is_silent_unless_interactive_or_requested(capsys):
    y = RNG.normal(size=(20, 8))
    ml.fit_many(normal_loglik, NORMAL_START, y)
    assert capsys.readouterr().err == ""
    ml.fit_many(normal_loglik, NORMAL_START, y, progress=True)
    assert "100%" in capsys.readouterr().err
