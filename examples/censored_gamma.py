"""Gamma lifetimes, a third of them censored. mlefit supplies the derivatives that JAX lacks."""

import jax.numpy as jnp
import numpy as np
from jax.scipy import stats

import mlefit as ml

lifetimes = np.random.default_rng(0).gamma(3, 2, 400)
study = {"time": np.minimum(lifetimes, 7), "failed": lifetimes < 7}


def loglik(p, d):
    args = {"x": d["time"], "a": p["shape"], "scale": p["scale"]}
    return jnp.where(d["failed"], stats.gamma.logpdf(**args), stats.gamma.logsf(**args))


fit = ml.fit(loglik, ml.positive({"shape": 1, "scale": 1}), study)
print(fit)
