"""The plotted values, and the escaping of parameter names in figures and in a browser."""

import os
import re
import shutil
import subprocess

import numpy as np
import optax
import pytest
from matplotlib.figure import Figure
from support import NORMAL_START, ignore_fit_warnings, normal_loglik

import mlefit as ml

Y = np.random.default_rng(0).normal(3, 2, 20)


@pytest.fixture
def ax():
    ax = Figure().add_subplot()
    yield ax
    ax.figure.draw_without_rendering()


@pytest.fixture(scope="module")
def fit():
    return ml.fit(normal_loglik, NORMAL_START, Y)


def test_profile(fit, ax):
    assert ml.plot.profile(fit, "mu", ax=ax) is ax
    mu, drop = ax.lines[0].get_data()
    np.testing.assert_allclose(drop, 10 * np.log1p((mu - Y.mean()) ** 2 / Y.var()), atol=1e-6)


def test_contour(fit, ax):
    ml.plot.contour(fit, "mu", "sigma", ax=ax)
    inner, outer = (patch.get_path() for patch in ax.patches)
    assert inner.contains_point((Y.mean(), Y.std()))
    assert outer.contains_points(inner.vertices).all()


def test_estimates_escapes_mathtext_in_names(ax):
    name = r"$\cost$"
    ml.plot.estimates(ml.fit(lambda p: -((p[name] - 1) ** 2) / 2, {name: 0}), ax=ax)
    np.testing.assert_allclose(ax.collections[0].get_segments()[0][:, 0], [-0.96, 2.96], atol=1e-3)


def test_band(fit, ax):
    ml.plot.band(fit, lambda p, d: p["mu"] * d["x"], {"x": [2, 1], "y": [5, 4]}, "x", "y", ax=ax)
    np.testing.assert_allclose(ax.lines[1].get_ydata(), [Y.mean(), 2 * Y.mean()])
    upper_limit = ax.collections[0].get_paths()[0].vertices[:, 1].max()
    assert upper_limit == pytest.approx(2 * (Y.mean() + 1.959964 * Y.std() / 20**0.5))


@pytest.mark.parametrize("solver", ["newton", optax.adam(0.1)])
def test_convergence(solver, ax):
    fit = ml.fit(normal_loglik, NORMAL_START, Y, solver=solver)
    steps, drops = ml.plot.convergence(fit, ax=ax).lines[0].get_data()
    assert drops[0] == pytest.approx(Y @ Y / 2 - 10 - 20 * np.log(Y.std()))
    assert (steps[-1], np.nanmin(drops) < 1e-9) == (fit.steps, True)


def test_overview(ax):
    y = np.vstack([Y.reshape(5, 4), np.full(4, np.nan)])
    ml.plot.overview(ml.fit_many(normal_loglik, NORMAL_START, y), ax=ax)
    assert sum(bar.get_height() for bar in ax.patches) == 5
    assert ax.get_title() == "5 converged, 1 empty"
    grid = ml.fit_many(normal_loglik, NORMAL_START, y.reshape(2, 3, 4), batch_dims=2)
    ml.plot.overview(grid, "sigma", ax)
    np.testing.assert_allclose(ax.images[0].get_array().filled(np.nan), y.std(1).reshape(2, 3))


@pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not installed")
def test_browser_renders_names_as_text(tmp_path):
    name = "</th><img src=x onerror=\"document.title='ran'\">&amp;"
    with ignore_fit_warnings():
        fit = ml.fit(lambda p, y: -((y - p[name]) ** 2), {name: 1}, Y)
    results = [fit, fit.bootstrap(20), fit.bootstrap(20)[:], fit.derive(lambda p: p)]
    probe_script = (
        "document.title += [...document.querySelectorAll('td:first-of-type')]"
        ".map(cell => cell.previousSibling.textContent.length)"
    )
    page = tmp_path / "page.html"
    page.write_text(
        "".join(result._repr_html_() for result in results) + f"<script>{probe_script}</script>"
    )
    flags = (
        "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
        "--disable-component-update --disable-sync --dump-dom"
    )
    flags += " --no-sandbox" * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = ["chromium", *flags.split(), f"--user-data-dir={tmp_path / 'profile'}", page.as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=60, check=True).stdout
    assert re.search("<title>(.*)</title>", dom)[1] == ",".join([str(len(name))] * 4)
    assert "<img" not in dom
