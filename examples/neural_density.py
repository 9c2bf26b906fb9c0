"""A conditional density from an Equinox network, by minibatches and with no Hessian."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.scipy import stats

import mlefit as ml


def simulate_data(row_count, seed):
    rng = np.random.default_rng(seed)
    x = rng.uniform(-3, 3, row_count)
    return {"x": x, "y": rng.normal(np.sin(2 * x), 0.1 + 0.05 * x**2)}


def loglik(network, d):
    mean, log_sd = jax.vmap(network)(d["x"]).T
    return stats.norm.logpdf(d["y"], mean, jnp.exp(log_sd))


network = eqx.nn.MLP(
    "scalar", 2, width_size=24, depth=2, activation=jnp.tanh, key=jax.random.key(0)
)
fit = ml.fit(
    loglik,
    network,
    simulate_data(10_000, seed=0),
    solver=optax.adam(optax.cosine_decay_schedule(0.01, 6000)),
    batch_size=1024,
    max_steps=6000,
    cov="none",
    tol=0.99,  # each gradient component within its sampling noise
)
new = simulate_data(20_000, seed=1)
held_out = fit.derive(loglik, new).value.mean()
print(f"{fit.status}: {len(fit.names):,} parameters, and {held_out:.3f} a row on new data")
