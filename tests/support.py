"""Reference data, and models that several test files use."""

import contextlib
import importlib.util
import json
import os
import sys
import threading
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax.scipy import stats

import mlefit as ml

ROOT = Path(__file__).parent.parent
REFERENCE = Path(os.environ.get("MLEFIT_REFERENCE", ROOT.parent / "shared" / "reference"))
NORMAL_START = {"mu": 0, "sigma": ml.positive(1)}
# For a test of arithmetic, which runs once.
UNOPTIMISED = {"xla_backend_optimization_level": 0}


def get_reference_path(*parts):
    if not REFERENCE.is_dir():
        reason = f"no reference data at {REFERENCE}; set MLEFIT_REFERENCE to its directory"
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
    return REFERENCE.joinpath(*parts)


def load_reference_case(name):
    directory = get_reference_path("cases", name)
    return pd.read_csv(directory / "data.csv"), json.loads(
        (directory / "expected.json").read_text()
    )


def load_module(path):
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = sys.modules[path.stem] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def normal_loglik(p, y):
    return stats.norm.logpdf(y, p["mu"], p["sigma"])


def logit_loglik(beta, d):
    eta = d["X"] @ beta
    return d["y"] * eta - jnp.logaddexp(0.0, eta)


def poisson_loglik(beta, d):
    return stats.poisson.logpmf(d["y"], jnp.exp(d["X"] @ beta))


def make_design_matrix(*columns):
    return np.stack([np.ones_like(columns[0], float), *columns], axis=-1)


def simulate_logit_batch(rng, count, rows, slope=1.0):
    x = rng.normal(size=(count, rows))
    return {
        "X": make_design_matrix(x),
        "y": (rng.random(x.shape) < 1 / (1 + np.exp(-slope * x))) * 1.0,
    }


def flatten_leaves(tree):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)])


def assert_same_fit(fit, other, rtol=1e-6):
    assert (fit.status, fit.names) == (other.status, other.names)
    np.testing.assert_allclose(
        flatten_leaves(fit.params), flatten_leaves(other.params), rtol=rtol, atol=1e-9
    )
    np.testing.assert_allclose(flatten_leaves(fit.se), flatten_leaves(other.se), rtol=rtol)
    np.testing.assert_allclose([fit.loglik, fit.nobs], [other.loglik, other.nobs], rtol=1e-10)


@contextlib.contextmanager
def ignore_fit_warnings():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ml.FitWarning)
        yield


_compilations = []
jax.monitoring.register_event_duration_secs_listener(
    lambda event, seconds, **_: (
        _compilations.append(threading.current_thread().name)
        if event.endswith("backend_compile_duration")
        else None
    )
)


def count_compilations(with_references=True):
    """Return how many functions XLA has compiled, with or without those for verification."""
    return sum(with_references or "reference" not in thread for thread in _compilations)
