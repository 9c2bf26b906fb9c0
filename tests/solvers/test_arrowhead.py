"""The arrowhead factorisation against NumPy on the same matrix written out densely."""

import functools

import jax
import numpy as np
import pytest
from support import UNOPTIMISED

from mlefit.solvers.arrowhead import Arrowhead, build_arrowhead_model
from mlefit.solvers.newton import SolverOptions, Termination, maximise_arrowhead
from mlefit.solvers.objective import Derivatives, StatefulObjective

GROUP_COUNT = 4
jit = functools.partial(jax.jit, compiler_options=UNOPTIMISED)


@pytest.fixture(autouse=True)
def _use_float64():
    with jax.enable_x64(True):
        yield


def make_matrix(rng, effect_count, dense_size):
    """Return a positive definite matrix as an `Arrowhead`, and as a dense array."""
    size = effect_count * GROUP_COUNT
    noise = rng.normal(size=(size + dense_size,) * 2)
    dense = noise + noise.T + 15 * np.eye(len(noise))
    dense[:size, :size] *= np.tile(np.eye(GROUP_COUNT), (effect_count, effect_count))
    shape = effect_count, GROUP_COUNT
    blocks = np.einsum("agbg->abg", dense[:size, :size].reshape(shape * 2))
    cross = dense[size:, :size].reshape(dense_size, *shape)
    return Arrowhead(blocks, cross, dense[size:, size:]), dense


def build_model(matrix, gradient):
    return build_arrowhead_model(Derivatives(0.0, gradient, Arrowhead(*(-a for a in matrix))))


@pytest.mark.parametrize(("effect_count", "dense_size"), [(1, 0), (2, 3), (0, 3)])
def test_factor_agrees_with_numpy(effect_count, dense_size, rng):
    @jit
    def compute(matrix, gradient):
        root, whitened, is_definite = build_model(matrix, gradient)
        scalars = root.expand_log_determinant(matrix), root.compute_inflation(matrix), is_definite
        return whitened, root.rmatvec(whitened), root.variances, root.pivots, *scalars

    matrix, dense = make_matrix(rng, effect_count, dense_size)
    gradient, root = rng.normal(size=len(dense)), np.linalg.inv(np.linalg.cholesky(dense))
    expected = [
        root @ gradient,
        np.linalg.solve(dense, gradient),
        np.diag(np.linalg.inv(dense)),
        np.diag(root),
        np.linalg.slogdet(dense).logabsdet,
        (np.diag(root) ** 2 * np.diag(dense)).max(),
        True,
    ]
    for actual, value in zip(compute(matrix, gradient), expected, strict=True):
        np.testing.assert_allclose(actual, value, 1e-12)


def test_log_determinant_is_exact_to_second_order(rng):
    (matrix, dense), (change, dense_change) = make_matrix(rng, 2, 3), make_matrix(rng, 2, 3)

    def expand(t):
        changed = Arrowhead(*(a + t * b for a, b in zip(matrix, change)))
        return build_model(matrix, np.zeros(len(dense))).root.expand_log_determinant(changed)

    first, second = jit(jax.value_and_grad(jax.grad(expand)))(0.0)
    ratio = np.linalg.solve(dense, dense_change)
    np.testing.assert_allclose([first, second], [np.trace(ratio), -np.trace(ratio @ ratio)], 1e-12)


def test_negative_pivot_in_any_part_is_reported(rng):
    (matrix, dense), build = make_matrix(rng, 2, 3), jit(build_model)
    gradient = rng.normal(size=len(dense))
    for changed in matrix._replace(blocks=-matrix.blocks), matrix._replace(corner=-matrix.corner):
        model = build(changed, gradient)
        assert not model.is_definite and (np.asarray(model.pivots) > 0).all()


def test_one_newton_step_reaches_the_maximum_of_a_quadratic(rng):
    matrix, dense = make_matrix(rng, 2, 3)
    linear, hessian = rng.normal(size=len(dense)), Arrowhead(*(-a for a in matrix))
    objective = StatefulObjective.from_function(
        lambda x: Derivatives(x @ (linear - dense @ x / 2), linear - dense @ x, hessian)
    )
    zeros, options = Arrowhead(*map(np.zeros_like, matrix)), SolverOptions(1e-14, 9, 9)
    state = jit(lambda x: maximise_arrowhead(objective, x, zeros, 100, options))(0 * linear)
    assert (state.termination, state.step_count) == (Termination.STATIONARY, 1)
    np.testing.assert_allclose(state.x, np.linalg.solve(dense, linear), 1e-12)
