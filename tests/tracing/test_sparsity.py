"""The sparsity that is inferred from the indices, and the Hessian that follows, against JAX's."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy import stats

from mlefit.backends.xla.laplace.joint import JointDensity
from mlefit.tracing.sparsity import HessianSparsity
from mlefit.tracing.trace import trace_program

RNG = np.random.default_rng(0)
G, H, X = RNG.integers(7, size=20), RNG.integers(4, size=20), RNG.normal(size=(20, 2))

# The shapes of the latent arrays, the function, and (group count, effect count, dense size).
CASES = {
    "two columns": ([(7, 2)], lambda u: jnp.exp(u[G, 0] + u[G, 1] * X[:, 0]), (7, 2, 0)),
    "transposed": ([(2, 7)], lambda u: jnp.exp(u[0][G] * u[1, G]), (7, 2, 0)),
    "einsum": ([(7, 2)], lambda u: jnp.sin(jnp.einsum("nk,nk->n", X, (u @ X[:2])[G])), (7, 2, 0)),
    "two arrays": ([(7,), (7,)], lambda a, b: jnp.exp(a[G] + b[G] * X[:, 0]), (7, 2, 0)),
    "stacked": (
        [(7,), (7,)],
        lambda a, b: stats.multivariate_normal.logpdf(jnp.stack([a, b], 1), X[0], X.T @ X),
        (7, 2, 0),
    ),
    "same size, other index": ([(7,), (7,)], lambda a, b: jnp.exp(a[G] + b[H]), (7, 1, 7)),
    "crossed slopes": ([(7, 2), (4, 2)], lambda a, b: jnp.sin((a[G] * b[H]).sum(1)), (7, 2, 8)),
    "three factors": (
        [(7,), (4,), (2,)],
        lambda a, b, c: jnp.exp(a[G] + b[H] + X @ c) + jnp.sin(b[G % 4] * a[G]).sum(),
        (7, 1, 6),
    ),
    "interaction": ([(7, 4)], lambda u: jnp.exp(u[G, H]), (28, 1, 0)),
    "through a parent": ([(7,), (4,)], lambda a, b: jnp.exp((a + b[H[:7]])[G]), (7, 1, 4)),
    "vmap": ([(7,)], lambda u: jax.vmap(lambda g, x: jnp.exp(u[g] * x[0]))(G, X), (7, 1, 0)),
    "take": ([(7,)], lambda u: jnp.logaddexp(jnp.take(u, G), u[jnp.asarray(G)] ** 2), (7, 1, 0)),
    "weighted total": ([(7,)], lambda u: X[:, 0] @ jnp.exp(u[G]) - (u**2).mean() / 2, (7, 1, 0)),
    "one part of a split": ([(7,)], lambda u: jnp.split(jnp.exp(u[G]), 2)[1].sum(), (7, 1, 0)),
    "pairs": ([(7,)], lambda u: jnp.exp(u[G] - u[H]), (1, 0, 7)),
    "centred": ([(7,)], lambda u: jnp.exp((u - u.mean())[G]), (1, 0, 7)),
    "reversed": ([(7,)], lambda u: jnp.exp(u * u[::-1]), (1, 0, 7)),
    "a function of a sum": ([(7,)], lambda u: jnp.log(jnp.exp(u[G]).sum()), (1, 0, 7)),
}


@pytest.mark.parametrize("name", CASES)
def test_sparsity_and_hessian(name):
    shapes, function, expected = CASES[name]
    with jax.enable_x64(True):
        arguments = [np.zeros(1), *map(np.zeros, shapes), np.zeros(1)]
        program, constants = trace_program(
            lambda x, *rest: [function(*rest[:-1])], arguments, (False,), None, (1,) * len(shapes)
        )
        sparsity = HessianSparsity(program)
        assert (sparsity.group_count, sparsity.effect_count, sparsity.dense_size) == expected

        @jax.jit
        def compute_hessians(u, inputs):
            joint, x = JointDensity(program, sparsity, inputs), jnp.zeros(1)
            return joint.compute_hessian(x, u), jax.hessian(joint.compute_total, 1)(x, u)

        u = np.random.default_rng(1).normal(size=sparsity.size) / 2
        inputs = [constants[k].copy() for k in program.input_indices]
        (blocks, cross, corner), dense_hessian = compute_hessians(u, inputs)
    block_size = sparsity.size - sparsity.dense_size
    diagonal_blocks = np.einsum("abg,gh->agbh", blocks, np.eye(sparsity.group_count)).reshape(
        block_size, block_size
    )
    cross = np.reshape(cross, (sparsity.dense_size, block_size))
    np.testing.assert_allclose(
        np.block([[diagonal_blocks, cross.T], [cross, np.asarray(corner)]]),
        dense_hessian,
        1e-10,
        1e-12,
    )
