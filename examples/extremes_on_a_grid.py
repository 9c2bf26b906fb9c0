"""Simulated annual maxima on a latitude-by-longitude grid, with ocean cells and missing years."""

import numpy as np

import mlefit as ml

rng = np.random.default_rng(0)
location = 20 + 15 * np.cos(np.radians(np.linspace(-60, 60, 30)))[:, None] + np.zeros(60)
maxima = location[..., None] + 2 * (rng.exponential(size=(30, 60, 120)) ** -0.1 - 1) / 0.1
ocean = rng.random((30, 60)) < 0.3
maxima[ocean] = np.nan
maxima[rng.random(maxima.shape) < 0.05] = np.nan


def loglik(p, y):  # SciPy's `c` is minus the usual shape.
    return ml.stats.genextreme.logpdf(y, -p["shape"], p["location"], p["scale"])


def compute_start(y):
    return {"location": y.mean(), "scale": ml.positive(y.std()), "shape": 0}


fits = ml.fit_many(loglik, compute_start, maxima, batch_dims=2, missing="drop")
print(fits)
print(f"\nfits.params['location'] is a map of shape {fits.params['location'].shape}")
