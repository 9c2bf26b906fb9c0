"""Doctor visits in the RAND Health Insurance Experiment (public domain, shipped by statsmodels)."""

import jax.numpy as jnp
import numpy as np
from jax.scipy import stats
from statsmodels.datasets import randhie

import mlefit as ml

people = randhie.load_pandas().data
people["coinsurance"] = np.expm1(people["lncoins"]).round().astype(int)


def loglik(p, d):
    mean = jnp.exp(p["intercept"] + p["diseases"] * d["disea"] + p["limited"] * d["physlm"])
    return stats.nbinom.logpmf(d["mdvis"], p["size"], p["size"] / (p["size"] + mean))


start = {"intercept": 0, "diseases": 0, "limited": 0, "size": ml.positive(1)}
fit = ml.fit(loglik, start, people)
print(fit, end="\n\n")

fits = ml.fit_many(loglik, start, people, by="coinsurance")
print(fits.to_frame().query("parameter == 'intercept'").round(3).to_string(index=False))
