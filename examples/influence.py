"""Differentiate through a fit: each row's influence, and a ridge penalty tuned by its gradient."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import mlefit as ml

rng = np.random.default_rng(0)
X = rng.normal(size=(400, 10))
y = 1.0 * (rng.logistic(size=400) < X @ rng.normal(0, 0.4, 10))
train, validation = {"X": X[:100], "y": y[:100]}, {"X": X[100:], "y": y[100:]}


def loglik(beta, d):
    eta = d["X"] @ beta
    return d["y"] * eta - jnp.logaddexp(0, eta)


def estimate_coefficients(weights):
    return ml.estimator(lambda beta, d: weights * loglik(beta, d), np.zeros(10))(train).params


def compute_validation_loss(log_strength):
    def compute_penalty(beta):
        return jnp.exp(log_strength) * beta**2

    beta = ml.estimator(loglik, np.zeros(10), penalty=compute_penalty)(train).params
    return -loglik(beta, validation).mean()


with jax.enable_x64(True):
    influence = np.asarray(jax.jacrev(estimate_coefficients)(np.ones(100)))
    compute_gradient = jax.jit(jax.grad(compute_validation_loss))
    adam, log_strength = optax.adam(0.1), jnp.zeros(())
    state = adam.init(log_strength)
    for _ in range(200):
        step, state = adam.update(compute_gradient(log_strength), state)
        log_strength += step
    strength = float(jnp.exp(log_strength))

row = np.abs(influence[0]).argmax()
print(f"Leaving out row {row} would move the first coefficient by about {-influence[0, row]:.3f}.")
print(f"The best ridge strength is {strength:.2f}.")
