"""20,000 simulated genes: negative binomial counts under one shared design."""

import jax.numpy as jnp
import numpy as np

import mlefit as ml

rng = np.random.default_rng(0)
treated = np.repeat([0.0, 1.0], 30)
effect = np.where(np.arange(20_000) < 1_000, 1.0, 0.0)
mean = np.exp(rng.uniform(3, 7, (20_000, 1)) + effect[:, None] * treated)
counts = rng.negative_binomial(4, 4 / (4 + mean))


def loglik(p, d):
    mean = jnp.exp(p["base"] + p["effect"] * d["treated"])
    return ml.stats.nbinom2.logpmf(d["count"], mean, p["dispersion"])


def compute_start(d):
    return {"base": jnp.log(d["count"].mean()), "effect": 0, "dispersion": ml.positive(1)}


fits = ml.fit_many(loglik, compute_start, {"treated": ml.shared(treated), "count": counts})
significant = fits.to_frame().query("parameter == 'effect' and p < 1e-6")["dataset"]
print(fits)
print(f"\n{len(significant):,} genes respond, {int(effect[significant].sum()):,} of them truly")
