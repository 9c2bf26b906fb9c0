import errno
import json
import shutil
import signal
import subprocess
import sys
import time

import jax
import numpy as np
import pytest
from support import NORMAL_START, ROOT, ignore_fit_warnings, normal_loglik

import mlefit as ml
from mlefit.fitting import archive, checkpoint

Y = np.random.default_rng(0).normal(size=(400, 8))
Y[3, 0] = np.nan


def fit_with_checkpoint(directory, loglik=normal_loglik, start=NORMAL_START, data=Y, **options):
    with ignore_fit_warnings():
        return ml.fit_many(loglik, start, data, checkpoint=directory, **options)


def assert_identical(fits, other):
    assert fits.to_frame().equals(other.to_frame())
    assert list(fits.message) == list(other.message)


def test_finished_tasks_are_not_repeated(tmp_path, monkeypatch):
    first = fit_with_checkpoint(tmp_path)
    monkeypatch.setattr("mlefit.fitting.pipeline.FitPipeline.run", None)
    assert_identical(fit_with_checkpoint(tmp_path), first)


def test_truncated_file_is_recomputed(tmp_path):
    first = fit_with_checkpoint(tmp_path)
    truncated = min(tmp_path.iterdir())
    truncated.write_bytes(truncated.read_bytes()[:-200])
    assert_identical(fit_with_checkpoint(tmp_path), first)


def test_a_full_disk_loses_nothing_that_was_written(tmp_path, monkeypatch):
    def fail_when_full(stream, savez=np.savez, **arrays):
        if list(tmp_path.glob("*.npz")):
            stream.write(b"PK")
            raise OSError(errno.ENOSPC, "No space left on device")
        savez(stream, **arrays)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(np, "savez", fail_when_full)
        fit_with_checkpoint(tmp_path)
    assert len(list(tmp_path.iterdir())) == 1
    assert_identical(fit_with_checkpoint(tmp_path), fit_with_checkpoint(None))


@pytest.mark.parametrize(
    ("change", "expected_name"),
    [
        ({"loglik": lambda p, y: 2 * normal_loglik(p, y)}, "model"),
        ({"data": np.where(np.arange(400)[:, None] == 399, 2 * Y, Y)}, "data"),
        ({"start": NORMAL_START | {"mu": 1}}, "start"),
        ({"tol": 1e-8}, "tol"),
        ({"missing": "keep"}, "missing"),
    ],
)
def test_different_run_is_rejected_by_name(tmp_path, change, expected_name):
    fit_with_checkpoint(tmp_path)
    with pytest.raises(ValueError, match=f"a run with different {expected_name}\\."):
        fit_with_checkpoint(tmp_path, **change)


def test_counts_and_weights_are_different_runs(tmp_path):
    factors = np.full(Y.shape, 3.0)
    fit_with_checkpoint(tmp_path, counts=factors)
    with pytest.raises(ValueError, match="a run with different counts or weights\\."):
        fit_with_checkpoint(tmp_path, weights=factors)


def test_file_with_wrong_shape_is_recomputed(tmp_path):
    first = fit_with_checkpoint(tmp_path)
    header, arrays = archive.read(path := min(tmp_path.iterdir()), checkpoint.FORMAT)
    archive.write(path, header, arrays | {"params": arrays["params"][1:]})
    assert_identical(fit_with_checkpoint(tmp_path), first)


def test_newer_format_is_rejected(tmp_path):
    np.savez(
        tmp_path / "0.mlefit.npz", header=np.frombuffer(json.dumps({"format": 4}).encode(), "u1")
    )
    with pytest.raises(ValueError, match=r"format 4.*Upgrade"):
        fit_with_checkpoint(tmp_path)


SLOW_RUN = """
import signal, sys, threading, time, numpy as np, mlefit as ml
from jax.scipy import stats
signal.signal(signal.SIGINT, signal.default_int_handler)
class Slow:
    y = np.random.default_rng(0).normal(size=(200_000, 8))
    shape, dtype = y.shape, y.dtype
    def __getitem__(self, index):
        time.sleep(0.05 * (threading.current_thread() is not threading.main_thread()))
        return self.y[index]
loglik = lambda p, y: stats.norm.logpdf(y, p["mu"], p["sigma"])
ml.fit_many(loglik, {"mu": 0, "sigma": ml.positive(1)}, Slow(), checkpoint=sys.argv[1])
"""


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGINT])
def test_resumes_after_being_stopped(tmp_path, signal_number):
    with subprocess.Popen(
        [sys.executable, "-c", SLOW_RUN, tmp_path], stderr=subprocess.DEVNULL
    ) as process:
        while process.poll() is None and not list(tmp_path.glob("*.npz")):
            time.sleep(0.01)
        process.send_signal(signal_number)
    assert process.returncode == -signal_number
    written = set(tmp_path.glob("*.npz"))
    y = np.random.default_rng(0).normal(size=(200_000, 8))
    resumed, uninterrupted = (
        fit_with_checkpoint(tmp_path, data=y),
        fit_with_checkpoint(None, data=y),
    )
    assert set() < written < set(tmp_path.glob("*.npz"))
    assert np.array_equal(resumed.cov, uninterrupted.cov)
    assert np.array_equal(resumed.params["sigma"], uninterrupted.params["sigma"])


STORED_DATA = np.array([[1.0, 2, 6], [2, 4, 12], [1, np.nan, 2]])


def copy_stored_checkpoint(number, directory, monkeypatch):
    """They were made under JAX 0.12.2. Another version traces the model differently."""
    source = ROOT / "tests" / "stored" / f"checkpoint-{number}"
    shutil.copytree(source, directory, dirs_exist_ok=True)
    if jax.__version__ != "0.12.2":
        header, _ = archive.read(next(directory.iterdir()), number)
        original, model = checkpoint.fingerprint_run, {"model": header["identity"]["model"]}
        monkeypatch.setattr(checkpoint, "fingerprint_run", lambda *args: original(*args) | model)
    monkeypatch.setattr("mlefit.fitting.pipeline.FitPipeline.run", None)


@pytest.mark.parametrize("number", [1, 2])
def test_a_stored_checkpoint_resumes(number, tmp_path, monkeypatch):
    copy_stored_checkpoint(number, tmp_path, monkeypatch)
    fits = fit_with_checkpoint(tmp_path, data=STORED_DATA)
    np.testing.assert_allclose(fits.se["mu"], STORED_DATA.std(axis=1) / 3**0.5)
    assert "missing value in row 1" in fits.message[2]


def test_format_1_is_rejected_where_its_results_show_different_run(tmp_path, monkeypatch):
    copy_stored_checkpoint(1, tmp_path, monkeypatch)
    with pytest.raises(ValueError, match="a run with different missing\\."):
        fit_with_checkpoint(tmp_path, data=STORED_DATA, missing="keep")
