"""The log-likelihood sees each column with the semantics of its source, or an error names it."""

import io

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from support import NORMAL_START, normal_loglik

import mlefit as ml

Y = np.array([9.0, 11, -1, 1, 4, 6])
REGIONS = ["west", "west", "east", "east", "north", "north"]
TABLE = pd.DataFrame({"y": Y, "region": pd.Categorical(REGIONS), "a": Y > 0, "b": Y > 5})


def fit_mean(select, data=TABLE, **options):
    """Return the estimate of the mean of `select(data)`."""
    return ml.fit(lambda mu, d: -((select(d) - mu) ** 2) / 2, 0, data, **options).params


def get_y(data):
    return data["y"]


def region_loglik(p, d):
    return -((d["y"] - p["mean"][d["region"]]) ** 2) / 2


@pytest.mark.parametrize(
    "select",
    [
        lambda d: d["y"][d["a"]],
        lambda d: d["y"][d["a"] & (d["y"] < 10)],
        lambda d: d["y"].at[d["a"]].set(0),
        lambda d: jax.checkpoint(lambda y, a: jnp.stack([y, y], 1)[a, 0])(d["y"], d["a"]),
    ],
)
def test_boolean_mask_is_rejected(select):
    with pytest.raises(ValueError, match="selected rows with the mask 'a'"):
        fit_mean(select)


def test_boolean_selects_one_of_two_parameters():
    fit = ml.fit(lambda m, d: -((d["y"] - m[d["b"]]) ** 2), np.zeros(2), TABLE)
    assert_allclose(fit.params, [4 / 3, 26 / 3])


@pytest.mark.parametrize(
    "compute_weight", [lambda d: jnp.where(~d["a"], 5, 1), lambda d: 1 + 4 * jnp.invert(d["a"])]
)
def test_sum_of_booleans_is_numeric_when_another_is_negated(compute_weight):
    data = TABLE.assign(c=Y > 10)
    assert fit_mean(lambda d: compute_weight(d) * (d["b"] + d["c"]), data) == pytest.approx(4 / 6)


def test_sum_of_negated_booleans_is_rejected():
    with pytest.raises(ValueError, match="applies ~ to 'a', 'b', and also adds"):
        fit_mean(lambda d: ~d["a"] + ~d["b"])


def test_categorical_compares_with_its_level():
    def select(d):
        return d["y"] * (d["region"] == "west") + 10 * (d["region"] != "east")

    assert fit_mean(select) == pytest.approx(60 / 6)
    assert jax.make_jaxpr(lambda x: x == "west")(1).eqns == []  # JAX is as it was


@pytest.mark.parametrize(
    ("select", "message"),
    [
        (lambda d: d["region"] == "West", "'region' is compared with 'West', but its levels are"),
        (jax.jit(lambda d: d["region"] == "west"), "column 'region' itself.*code, 2"),
    ],
)
def test_unresolvable_level_comparison_is_rejected(select, message):
    with pytest.raises(ValueError, match=message):
        fit_mean(select)


@pytest.mark.parametrize(
    "select",
    [
        lambda d: d["year"] == 2001,
        lambda d: 0.5 * d["year"],
        lambda d: jax.lax.map(lambda year: year > 1, d["year"]),
    ],
)
def test_numeric_levels_are_not_confused_with_codes(select):
    with pytest.raises(ValueError, match=r"'year' is a categorical with the numeric.*cat\.codes"):
        fit_mean(select, TABLE.assign(year=pd.Categorical([2001, 2002] * 3)))


def test_digits_as_text_compare_only_as_text():
    table = pd.DataFrame({"grade": pd.Categorical(list("1123"))})
    assert fit_mean(lambda d: d["grade"] == "1", table) == pytest.approx(0.5)
    with pytest.raises(ValueError, match="'grade' is a categorical with the numeric levels"):
        fit_mean(lambda d: d["grade"] == 1, table)


def test_numeric_levels_in_a_matrix_are_rejected():
    with pytest.raises(ValueError, match=r"'X\.year' is a categorical with numeric levels"):
        fit_mean(lambda d: d["X"][:, 0], {"X": pd.DataFrame({"year": pd.Categorical([3, 4])})})


def test_numeric_levels_may_index_and_be_one_hot():
    def loglik(m, d):
        return -((d["y"] - (m[d["year"]] + jax.nn.one_hot(d["year"], 2) @ m) / 2) ** 2)

    fit = ml.fit(loglik, np.zeros(2), TABLE.assign(year=pd.Categorical([2001, 2002] * 3)))
    assert_allclose(fit.params, [4, 6])


def test_labelled_start_is_looked_up_by_label():
    start = {"mean": pd.Series(0.0, ["west", "north", "east"])}
    fit = ml.fit(region_loglik, start, TABLE)
    assert_allclose(fit.to_frame().loc[["mean[west]", "mean[east]"], "estimate"], [10, 0], 0, 1e-9)
    predicted = fit.derive(lambda p, d: p["mean"][d["region"]], {"region": ["north", "west"]})
    assert_allclose(predicted.value, [5, 10])
    fits = ml.fit_many(region_loglik, start, [TABLE, TABLE.assign(y=2 * Y)])
    assert_allclose(fits.params["mean"][1], [20, 10, 0], 0, 1e-9)


@pytest.mark.parametrize(
    ("start", "region"),
    [
        ({"mean": pd.Series(0.0, ["west", "north", "east"]), "other": np.zeros(3)}, TABLE.region),
        ({"mean": pd.Series(0.0, ["east", "west", "south"])}, TABLE.region),
        ({"mean": pd.Series(0.0, [2, 0, 1])}, [2, 2, 0, 0, 1, 1]),
    ],
)
def test_labels_in_an_ambiguous_order_are_rejected(start, region):
    with pytest.raises(
        ValueError, match=r"mean is labelled .* but 'region' looks it up by position"
    ):
        ml.fit(region_loglik, start, TABLE.assign(region=region))


def test_categoricals_with_different_codes_may_not_index_one_array():
    games = pd.DataFrame({"home": list("abc"), "away": list("bcb")}, dtype="category")
    with pytest.raises(ValueError, match="'home' and 'away' index the same array"):
        ml.fit(lambda s, d: -((s[d["home"]] - s[d["away"]]) ** 2), np.zeros(3), games)


def test_duplicate_names_are_rejected():
    with pytest.raises(ValueError, match="the label 'west' twice"):
        ml.fit(region_loglik, {"mean": pd.Series(0.0, ["east", "west", "west"])}, TABLE)
    table = pytest.importorskip("pyarrow").table([Y, Y], names=["y", "y"])
    with pytest.raises(ValueError, match="two columns named 'y'"):
        fit_mean(get_y, table)


def test_unsigned_integers_beyond_int64_keep_their_sign():
    y = np.full(6, 2**63 + 4096, np.uint64)
    assert fit_mean(lambda d: d["y"] / 1e18, {"y": y}) == pytest.approx(2**63 / 1e18)


class PackedVariable:
    """A mock of a netCDF variable with a scale factor, whose slices are masked floats."""

    dtype, shape = np.dtype(np.int16), (7,)

    def __getitem__(self, index):
        return np.ma.masked_equal([*Y / 4, -999], -999)[index]


def test_lazy_arrays_are_unpacked_and_masked():
    assert fit_mean(get_y, {"y": PackedVariable()}, missing="drop") == pytest.approx(1.25)
    array = pytest.importorskip("dask.array")
    y = array.ma.masked_equal(array.from_array(np.array([*Y, -999], int), 3), -999)
    assert fit_mean(get_y, {"y": y}, missing="drop") == pytest.approx(5)
    with pytest.raises(ValueError, match=r"'y'.*compute_chunk_sizes"):
        fit_mean(get_y, {"y": y[y > 0]})


def test_mapping_is_read_as_a_dict(tmp_path):
    np.savez(tmp_path / "data.npz", y=[*Y, np.nan])
    with np.load(tmp_path / "data.npz") as data:
        assert fit_mean(get_y, data, missing="drop") == pytest.approx(5)


def test_misaligned_xarray_dimensions_are_rejected():
    x = pytest.importorskip("xarray").DataArray(np.eye(2), {"lat": [0, 1], "lon": [5, 6]})
    for y, message in ((x.T, "dimensions"), (x[::-1], "coordinates along the dimension 'lat'")):
        with pytest.raises(ValueError, match=message):
            fit_mean(lambda d: d["x"] * d["y"], {"x": x, "y": y})


def test_unread_columns_may_have_any_type():
    pa, pl = pytest.importorskip("pyarrow"), pytest.importorskip("polars")
    tables = [
        pl.DataFrame({"y": Y, "id": pl.Series(range(6), dtype=pl.Int128), "pair": [{"a": 1}] * 6}),
        pa.table({"y": Y, "time": pa.array(range(6), pa.time64("ns")), "list": [[1], []] * 3}),
    ]
    assert [fit_mean(get_y, table) for table in tables] == pytest.approx([5, 5])


@pytest.mark.parametrize("zone", ["Asia/Tokyo", "dateutil/Europe/London", "dateutil/UTC"])
def test_keys_keep_their_time_zone(zone, tmp_path):
    days = pd.date_range("2020-06-01", periods=2, tz=zone)
    table = pd.DataFrame({"day": days.repeat(3), "y": Y})
    if zone == "Asia/Tokyo":
        table = pytest.importorskip("polars").from_pandas(table)
    ml.fit_many(lambda mu, d: -((d["y"] - mu) ** 2), 0, table, by="day").save(tmp_path / "fits")
    keys = ml.load(tmp_path / "fits").keys
    assert list(map(str, keys)) == list(map(str, days))


@pytest.mark.parametrize("keys", [[0, 0, 1, 1, 1, 1], [1, 0, 1, 1, 0, 1]], ids=["sorted", "mixed"])
def test_groups_are_fitted_when_only_shared_columns_are_read(keys):
    data = {"k": keys, "y": Y, "target": ml.shared(np.array([1.0, 3]))}
    fits = ml.fit_many(lambda mu, d: -((d["target"] - mu) ** 2), 0, data, by="k")
    assert list(fits.keys) == [0, 1]
    assert_allclose(fits.params, [2, 2])


def test_keys_may_be_big_endian_or_on_disk():
    key = np.repeat([1000, 7], 3)
    for column in (key.astype(">i4"), pytest.importorskip("zarr").array(key)):
        fits = ml.fit_many(lambda mu, d: -((d["y"] - mu) ** 2), 0, {"k": column, "y": Y}, by="k")
        assert_allclose(fits.params, [11 / 3, 19 / 3])


@pytest.mark.parametrize(
    ("text", "message"),
    [("x;y\n1;1\n2;2,5\n", "Row 1 has '2,5'"), ("x; y\n1; 1\n", "the name is ' y', with a space")],
)
def test_malformed_csv_cell_or_header_is_quoted(text, message):
    with pytest.raises(ValueError, match=message):
        fit_mean(get_y, pd.read_csv(io.StringIO(text), sep=";"))


def test_text_in_a_list_is_quoted():
    with pytest.raises(ValueError, match=r"'y' holds text.*Row 1 has 'n/a'"):
        fit_mean(get_y, {"y": [1, "n/a", 3]})


INCOMPLETE_Y = np.where(np.arange(6) == 2, np.nan, Y)


@pytest.mark.parametrize(
    ("select", "message"),
    [
        (lambda d: d["y"] - jnp.arange(d["y"].shape[0]), "renumber the rows"),
        (lambda d: d["y"] - np.arange(len(d["y"])), "renumber the rows"),
        (lambda d: d["y"] - d["z"].sum(), "rows of 'y' are also those of 'z'"),
        (lambda d: d["y"] - d["z"][d["g"]], "are also those of"),
    ],
)
def test_ambiguous_drop_is_rejected(select, message):
    with pytest.raises(ValueError, match=message):
        fit_mean(select, {"y": INCOMPLETE_Y, "z": Y, "g": np.zeros(6, int)}, missing="drop")


@pytest.mark.parametrize("missing_rows", [[[0], [4, 5]], [[0], [5]], [[2]]])
def test_drop_in_a_list_may_leave_equal_lengths(missing_rows):
    x = np.arange(6.0)  # one array in all datasets, from which each drops its own rows
    data = [{"x": x, "y": np.where(np.isin(x, rows), np.nan, Y)} for rows in missing_rows]
    fits = ml.fit_many(lambda mu, d: -((d["y"] - d["x"] - mu) ** 2), 0, data, missing="drop")
    assert_allclose(fits.params, [np.nanmean(dataset["y"] - x) for dataset in data])
    assert list(fits.dropped) == list(map(len, missing_rows))


def test_drop_in_a_list_may_equalise_different_lengths():
    data = [{"y": INCOMPLETE_Y}, {"y": Y[:5]}]
    fits = ml.fit_many(lambda mu, d: -((d["y"] - mu) ** 2), 0, data, missing="drop")
    assert_allclose(fits.params, [np.nanmean(INCOMPLETE_Y), Y[:5].mean()])
    assert list(fits.dropped) == [1, 0]


def test_trailing_missing_values_keep_row_indices():
    data = {"y": np.append(Y, np.nan)}
    mean = fit_mean(lambda d: d["y"] - jnp.arange(d["y"].shape[0]), data, missing="drop")
    assert mean == pytest.approx(2.5)


@pytest.mark.parametrize(
    "start",
    [
        lambda y: {"mu": ml.fixed(0, where=bool(y.mean() < 50)), "sigma": ml.positive(1)},
        lambda y: NORMAL_START | {"link": "log" if y.mean() < 50 else "identity"},
        lambda y: {"mu": 0, "sigma": ml.positive(1) if y.mean() < 50 else 1},
    ],
)
def test_start_that_differs_in_layout_is_rejected(start):
    with pytest.raises(ValueError, match="differs between datasets in more than its numbers"):
        ml.fit_many(normal_loglik, start, np.stack([Y, Y + 100]))


def test_float32_rounding_is_detected_in_any_dataset(rng):
    data = rng.normal(size=(60, 50))
    data[37] = 1e7 + 0.5 * data[37]
    with pytest.warns(ml.FitWarning, match="stored as float32"):
        fits = ml.fit_many(
            normal_loglik, lambda y: NORMAL_START | {"mu": y.mean()}, data.astype("f4")
        )
    assert ["float32" in message for message in fits.message] == list(np.arange(60) == 37)


def test_float32_rounding_is_detected_in_a_scalar_and_without_a_hessian(rng):
    seconds, epoch = rng.normal(1.7e9, 100, 50), jnp.float32(1.7e9 + 50)
    with pytest.warns(ml.FitWarning, match="stored as float32"):
        fit_mean(lambda d: d["y"] - epoch, {"y": seconds})
    with pytest.warns(ml.FitWarning, match="stored as float32"):
        fit_mean(lambda d: d["y"] - 1.7e9, {"y": seconds.astype("f4")}, cov="none")


@pytest.mark.parametrize("location", ["jit", "matrix"])
def test_float32_rounding_is_detected_inside_jit_and_tables(location):
    seconds = (1.7e9 + np.linspace(0, 1000, 60)).astype(np.float32)
    data = {"y": np.linspace(0, 1000, 60), "X": pd.DataFrame({"t": seconds, "one": 1.0})}
    get_time = jax.jit(lambda d: 0 * d["y"] + seconds if location == "jit" else d["X"][:, 0])
    with pytest.warns(ml.FitWarning, match="stored as float32"):
        ml.fit(lambda b, d: -((d["y"] - b * (get_time(d) - 1.7e9)) ** 2), 0, data)
