import datetime
import decimal
import pickle
import shutil
import zipfile
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from support import NORMAL_START, ROOT, ignore_fit_warnings, normal_loglik

import mlefit as ml
from mlefit.fitting import archive

Y = np.array([1.0, 2, 6, 2, 4, 12])
DAYS = pd.to_datetime(["2020-01-01", "2021-06-01"])


def column_loglik(p, d):
    return normal_loglik(p, d["y"])


def assert_same_result(actual, expected):
    pd.testing.assert_frame_equal(actual.to_frame(), expected.to_frame())
    assert type(actual) is type(expected)
    assert (str(actual), actual.levels) == (str(expected), expected.levels)
    np.testing.assert_array_equal(actual.cov, expected.cov)
    np.testing.assert_array_equal(actual.message, expected.message)


def save_and_load(result, directory, *arguments, **options):
    result.save(directory / "result")
    return ml.load(directory / "result", *arguments, **options)


@pytest.mark.parametrize(
    "keys",
    [
        ["a", "<b>"], [1.5, 2], [False, True], [b"a", b"b"], [(1, "a"), (2, "b")], DAYS,
        DAYS.tz_localize("Europe/Paris"), DAYS.to_period("M"), DAYS - DAYS[0],
        [datetime.date(2020, 1, 1), datetime.date(2021, 1, 1)],
        [decimal.Decimal("0.1"), decimal.Decimal(3)],
        pd.cut([1, 9], 2), pd.Categorical(["z", "a"], ["z", "a"], ordered=True),
        pd.array([1, 2], "Int64"),
    ],
    ids=lambda keys: str(keys[0]),
)  # fmt: skip
def test_keys_of_any_type_round_trip(keys, tmp_path):
    table = pd.DataFrame({"key": pd.Series(keys).repeat(3).array, "other": 7, "y": Y})
    for by in ("key", ["key", "other"]):
        fits = ml.fit_many(column_loglik, NORMAL_START, table, by=by)
        assert_same_result(save_and_load(fits, tmp_path), fits)


def test_load_restores_every_fit_option(tmp_path):
    def penalty(p):
        return p["mu"] ** 2 / 50

    data, ids = {"y": np.append(Y, np.nan)}, ["a", "b", "c", "a", "b", "c", None]
    options = {"missing": "drop", "counts": pd.Series([1, 2, 3, 1, 2, 3, 1]), "penalty": penalty}
    fit = ml.fit(column_loglik, NORMAL_START, data, cov=ml.cluster(ids), restarts=2, **options)
    assert_same_result(save_and_load(fit, tmp_path), fit)
    assert save_and_load(fit, tmp_path).maxima.equals(fit.maxima)
    restored = save_and_load(fit, tmp_path, column_loglik, data, penalty=penalty)
    assert_same_result(restored.with_cov("sandwich"), fit.with_cov("sandwich"))
    with ignore_fit_warnings():
        replicates = fit.bootstrap(50)
        assert_same_result(restored.bootstrap(50), replicates)
    loaded = save_and_load(replicates, tmp_path, column_loglik, data, penalty=penalty)
    assert loaded.confint(method="bca") == replicates.confint(method="bca")
    with pytest.raises(ValueError, match="had a penalty"):
        save_and_load(fit, tmp_path, column_loglik, data)


def test_one_fit_of_a_batch_loads_with_the_whole_batch_data(tmp_path):
    y = Y.reshape(2, 3)
    fit = ml.fit_many(normal_loglik, NORMAL_START, y)[1]
    loaded = save_and_load(fit, tmp_path, normal_loglik, y)
    assert loaded.confint(method="profile") == fit.confint(method="profile")
    with pytest.raises(ValueError, match="not what was fitted"):
        save_and_load(fit, tmp_path, normal_loglik, y[::-1])


class Line(NamedTuple):
    weights: object
    link: object

    def mean(self):
        return self.link(self.weights[0])


def test_custom_class_loads_as_named_tuple_unless_start_is_given(tmp_path):
    def loglik(p, y):
        return -((y - p.mean()) ** 2)

    start = Line(pd.Series([0.0], ["log"]), jnp.exp)
    fit = ml.fit(loglik, start, Y)
    loaded = save_and_load(fit, tmp_path)
    assert (loaded.names, loaded.params.weights) == (["weights[log]"], pytest.approx([np.log(4.5)]))
    restored = save_and_load(fit, tmp_path, loglik, Y, start=start)
    assert restored.derive(Line.mean).value == pytest.approx(4.5)


def test_results_pickle_without_their_function():
    fit = ml.fit(lambda p, y: normal_loglik(p, y), NORMAL_START, Y, cov="sandwich")
    unpickled = pickle.loads(pickle.dumps(fit))
    assert_same_result(unpickled, fit)
    assert unpickled.confint() == fit.confint()
    with pytest.raises(ValueError, match=r"ml.load\(path, loglik, data\)"):
        unpickled.with_cov("opg")
    test, derived = fit.wald_test(lambda p: p["mu"]), fit.derive(lambda p: p["mu"])
    for result in (fit.bootstrap(9), test, derived):
        assert str(pickle.loads(pickle.dumps(result))) == str(result)


def test_damaged_and_newer_files_raise(tmp_path):
    path = tmp_path / "result"
    ml.fit(normal_loglik, NORMAL_START, Y).save(path)
    content = path.read_bytes()
    overwritten = content[:300] + bytes(50) + content[350:]
    for damaged in (b"", content[:-100], overwritten, pickle.dumps(1)):
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match="truncated or damaged"):
            ml.load(path)
    archive.write(path, {"format": 4}, {})
    with pytest.raises(ValueError, match=r"format 4.*Upgrade"):
        ml.load(path)


def test_corruption_raises_only_the_damaged_file_error(tmp_path, rng):
    path = tmp_path / "result"
    (fit := ml.fit(normal_loglik, NORMAL_START, Y)).save(path)
    content, (header, arrays) = path.read_bytes(), archive.read(path, 3)
    for offset in rng.integers(len(content), size=150).tolist():
        path.write_bytes(content[:offset] + bytes([content[offset] ^ 0xFF]) + content[offset + 1 :])
        try:
            assert_same_result(ml.load(path), fit)  # a zip reader ignores some bytes
        except ValueError as error:
            assert "damaged" in str(error)
    archive.write(path, header, dict(list(arrays.items())[1:]))
    with pytest.raises(ValueError, match="damaged"):
        ml.load(path)
    path.write_bytes(content)
    with zipfile.ZipFile(path, "a") as stored, stored.open("array99.npy", "w") as member:
        array_header = {"descr": "<f8", "fortran_order": False, "shape": (10**15,)}
        np.lib.format.write_array_header_1_0(member, array_header)
    with pytest.raises(ValueError, match="damaged"):
        ml.load(path)


def test_failed_save_preserves_the_existing_file(tmp_path, monkeypatch):
    fit = ml.fit(normal_loglik, NORMAL_START, Y)
    fit.save(tmp_path / "result")
    with monkeypatch.context() as patch, pytest.raises(TypeError):
        patch.setattr(np, "savez", lambda stream: None)
        fit.save(tmp_path / "result")
    assert [path.name for path in tmp_path.iterdir()] == ["result"]
    assert_same_result(ml.load(tmp_path / "result"), fit)


@pytest.mark.parametrize(("version", "backend"), [(1, "xla"), (2, "llvm")])
def test_stored_file_loads(version, backend):
    table = {"y": Y, "site": ["a"] * 3 + ["b"] * 3}
    fits = ml.load(ROOT / "tests" / "stored" / f"fits-{version}.mlefit", column_loglik, table)
    y = Y.reshape(2, 3)
    assert (list(fits.keys), fits.cov_type, list(fits.nobs)) == (["a", "b"], "sandwich", [3, 3])
    np.testing.assert_allclose([fits.params["mu"], fits.se["mu"]], [y.mean(1), y.std(1) / 3**0.5])
    np.testing.assert_allclose(fits.with_cov("hessian").se["sigma"], y.std(1) / 6**0.5)
    assert fits.confint()[0]["mu"].tolist() == pytest.approx([1, 1.1109], abs=1e-4)
    assert fits.backend == backend


@pytest.mark.parametrize("backend", ["llvm", "xla"])
def test_loaded_results_report_their_backend(backend, tmp_path):
    fit = ml.fit(normal_loglik, NORMAL_START, Y, backend=backend)
    fits = ml.fit_many(normal_loglik, NORMAL_START, Y.reshape(2, 3), backend=backend)
    for result in (fit, fits, fit.bootstrap(9)):
        assert save_and_load(result, tmp_path).backend == backend
    assert save_and_load(fit, tmp_path, normal_loglik, Y).backend == backend


@pytest.mark.parametrize("version", [1, 2])
def test_stored_checkpoint_resumes_on_another_backend(version, tmp_path):
    source = ROOT / "tests" / "stored" / f"checkpoint-{version}"
    if jax.__version__ != "0.12.2":
        pytest.skip("the stored checkpoints hash the model as JAX 0.12.2 traces it")
    shutil.copytree(source, tmp_path, dirs_exist_ok=True)
    data = np.array([[1.0, 2, 6], [2, 4, 12], [1, np.nan, 2]])
    with ignore_fit_warnings():
        fits = ml.fit_many(normal_loglik, NORMAL_START, data, checkpoint=tmp_path)
    assert fits.backend == "llvm" and fits.params["mu"][:2] == pytest.approx([3, 6])
