"""The 100-year sea level from 65 simulated annual maxima, with its profile interval.

The profile likelihood is strongly asymmetric, so the upper Wald limit is too low.
"""

import matplotlib.pyplot as plt
import numpy as np

import mlefit as ml


def compute_level(p, years):
    return ml.stats.genextreme.ppf(1 - 1 / years, -p["shape"], p["location"], p["scale"])


def loglik(p, height):  # SciPy's `c` is minus the usual shape.
    return ml.stats.genextreme.logpdf(height, -p["shape"], p["location"], p["scale"])


annual_maxima = np.random.default_rng(4).gumbel(3.9, 0.2, 65)
fit = ml.fit(loglik, {"location": 4, "scale": ml.positive(1), "shape": 0}, annual_maxima)
level = fit.derive(lambda p: compute_level(p, 100))
print(f"100-year level: {level.value:.2f} m")
for method in ("wald", "profile"):
    print("{:8} {:.2f} to {:.2f}".format(method, *level.confint(method=method)))

figure, axes = plt.subplots(1, 3, figsize=(11, 3.3), layout="constrained")
ranks = np.arange(len(annual_maxima), 0, -1)
axes[0].plot((len(ranks) + 1) / ranks, np.sort(annual_maxima), ".", color="0.45", label="data")
ml.plot.band(fit, compute_level, np.geomspace(1.01, 300, 40), method="profile", ax=axes[0])
axes[0].set(xscale="log", xlabel="return period (years)", ylabel="sea level (m)")
ml.plot.profile(fit, "shape", ax=axes[1])
ml.plot.contour(fit, "scale", "shape", ax=axes[2])
figure.savefig("return_level.png", dpi=110)
