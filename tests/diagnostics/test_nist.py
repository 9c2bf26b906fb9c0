"""NIST's nonlinear regressions, as plain Gaussian likelihoods with default settings."""

import json

import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy import stats
from support import get_reference_path, ignore_fit_warnings, make_design_matrix

import mlefit as ml

pytestmark = pytest.mark.slow

PROBLEMS = (
    "Bennett5", "BoxBOD", "Chwirut1", "Chwirut2", "DanWood", "ENSO", "Eckerle4", "Gauss1", "Gauss2",
    "Gauss3", "Hahn1", "Kirby2", "Lanczos1", "Lanczos2", "Lanczos3", "MGH09", "MGH10", "MGH17",
    "Misra1a", "Misra1b", "Misra1c", "Misra1d", "Nelson", "Rat42", "Rat43", "Roszman1", "Thurber",
)  # fmt: skip


@pytest.mark.parametrize("name", PROBLEMS)
def test_matches_six_certified_digits_from_both_starts(name):
    problem = json.loads(get_reference_path("nist", f"{name}.json").read_text())
    x, y = np.array(problem["x"]), np.array(problem["y"])
    data = {"x1": x[:, 0], "x2": x[:, 1], "y": np.log(y)} if x.ndim == 2 else {"x": x, "y": y}

    def compute_mean(b, d, xp):
        functions = {key: getattr(xp, key) for key in ("exp", "sin", "cos", "arctan", "pi")}
        return eval(problem["model"], functions | d | dict(zip(problem["param_names"], b)))

    def loglik(p, d):
        return stats.norm.logpdf(d["y"], compute_mean(p["b"], d, jnp), p["sigma"])

    for start in (problem["start1"], problem["start2"]):
        with ignore_fit_warnings():
            fit = ml.fit(
                loglik,
                {
                    "b": start,
                    "sigma": ml.positive(np.std(data["y"] - compute_mean(start, data, np))),
                },
                data,
            )
        np.testing.assert_allclose(fit.params["b"], problem["certified_values"], rtol=1e-6)
        # The residuals of Lanczos1 are at rounding level, so no maximum can be certified.
        assert "Rounding error" in fit.message if name == "Lanczos1" else fit.converged


def test_longley_matches_certified_values():
    problem = json.loads(get_reference_path("nist_linear", "Longley.json").read_text())
    data = {"X": make_design_matrix(*np.transpose(problem["x"])), "y": problem["y"]}
    fit = ml.fit(
        lambda p, d: stats.norm.logpdf(d["y"], d["X"] @ p["b"], p["s"]),
        {"b": np.zeros(7), "s": ml.positive(1)},
        data,
    )
    np.testing.assert_allclose(fit.params["b"], problem["certified_values"], rtol=1e-9)
    np.testing.assert_allclose(fit.se["b"] * np.sqrt(16 / 9), problem["certified_sd"], rtol=1e-6)
