"""The names that the docstring examples assume, and a seeded generator for the tests."""

import gc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy import stats

import mlefit as ml

# Most of the suite is tracing and compiling, which these settings make 10% faster.
gc.set_threshold(100_000)
jax.config.update("jax_traceback_in_locations_limit", 0)


@pytest.fixture(autouse=True)
def _add_doctest_names(doctest_namespace, tmp_path):
    doctest_namespace.update(ml=ml, np=np, jax=jax, jnp=jnp, stats=stats, directory=tmp_path)


@pytest.fixture(autouse=True)
def _fail_on_mismatch(request, monkeypatch):
    """A fallback gives the right answer, and so would hide a fault from every other assertion."""
    if not request.node.get_closest_marker("expects_mismatch"):
        monkeypatch.setattr(
            "mlefit.diagnostics.verification.Verifier._request_fallback",
            lambda _, mismatch: pytest.fail(f"Verification found {mismatch}."),
        )


@pytest.fixture
def rng():
    return np.random.default_rng(0)
