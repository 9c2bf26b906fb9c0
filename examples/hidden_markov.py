"""A two-state hidden Markov model. The forward algorithm is a `scan` with one term per step."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy import stats

import mlefit as ml

rng = np.random.default_rng(0)
states = np.cumsum(rng.random(1000) < 0.1) % 2
signal = rng.normal(2.0 * states, 0.8)


def loglik(p, y):
    def step(prior, density):
        joint = prior * density
        return joint / joint.sum() @ p["transition"], jnp.log(joint.sum())

    densities = stats.norm.pdf(y[:, None], p["mean"], p["sd"])
    return jax.lax.scan(step, jnp.full(2, 0.5), densities)[1]


start = {
    "transition": ml.simplex([[0.7, 0.3], [0.3, 0.7]]),
    "mean": ml.ordered([0, 1]),  # which also prevents label switching
    "sd": ml.positive(1),
}
fit = ml.fit(loglik, start, signal)
print(fit)
