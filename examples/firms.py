"""Grunfeld's eleven firms, each with its own intercept and slope, which are correlated."""

import jax.numpy as jnp
import numpy as np
import statsmodels.api as sm
from jax.scipy import stats

import mlefit as ml

firms = sm.datasets.grunfeld.load_pandas().data.assign(
    firm=lambda t: t["firm"].astype("category"),
    log_investment=lambda t: np.log(t["invest"]),
    decade=lambda t: (t["year"] - 1945) / 10,
)


def loglik(p, d):
    intercept, slope = (p["mean"] + p["firm"][d["firm"]]).T
    return (
        stats.norm.logpdf(d["log_investment"], intercept + slope * d["decade"], p["sigma"]),
        stats.multivariate_normal.logpdf(p["firm"], jnp.zeros(2), p["cov"]),
    )


start = {
    "mean": [0, 0],
    "sigma": ml.positive(1),
    "cov": ml.positive_definite(np.eye(2)),
    "firm": ml.latent(np.zeros((11, 2))),
}
fit = ml.fit(loglik, start, firms)
print(fit, end="\n\n")
for name, (_, mode), (_, se) in zip(fit.levels["firm"], fit.params["firm"], fit.se["firm"]):
    print(f"{name:18} grows {mode:+.2f} +- {se:.2f} a decade faster than the mean")
