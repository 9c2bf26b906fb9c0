"""The modified Cholesky factorisation against NumPy, by rows, by panels and by blocks."""

import jax
import numpy as np
import pytest
from support import UNOPTIMISED

from mlefit.solvers.modified_cholesky import EliminationOrder, compute_inverse, factorise

# These sizes are unrolled, in a loop, and by LAPACK or by panels.
SIZES = [3, 9, 70]
BLOCK_ORDER = EliminationOrder(tuple(range(70)), range(2, 67), False)


def factorise_and_invert(matrix, fallback, order):
    root, is_definite = factorise(matrix, fallback, order)
    return root, compute_inverse(root, order), is_definite


compiled = jax.jit(factorise_and_invert, compiler_options=UNOPTIMISED)


def invert(matrix, order=None):
    """Return the factor, the modified inverse, and whether `matrix` is positive definite."""
    order = order or EliminationOrder(tuple(range(len(matrix))), range(0), False)
    with jax.enable_x64(True):
        return jax.device_get(compiled(matrix.copy(), np.abs(np.diag(matrix)), order))


def make_definite(rng, size):
    design = rng.normal(size=(3 * size, size))
    return design.T @ design / len(design)


@pytest.mark.parametrize("size", SIZES)
def test_definite_matrix_gives_the_inverse_cholesky_factor(size, rng):
    matrix = make_definite(rng, size)
    root, inverse, is_definite = invert(matrix)
    assert is_definite
    np.testing.assert_allclose(root, np.linalg.inv(np.linalg.cholesky(matrix)), atol=1e-12)
    np.testing.assert_allclose(inverse, np.linalg.inv(matrix), atol=1e-12)


@pytest.mark.parametrize("size", SIZES)
def test_negative_pivot_is_decoupled_and_takes_the_fallback(size, rng):
    matrix = make_definite(rng, size)
    matrix[-1, -1] = -4.0
    _, inverse, is_definite = invert(matrix)
    assert not is_definite
    np.testing.assert_allclose(inverse[:-1, :-1], np.linalg.inv(matrix[:-1, :-1]), atol=1e-12)
    np.testing.assert_array_equal(inverse[-1], np.eye(size)[-1] / 4)


@pytest.mark.parametrize("size", SIZES)
def test_indefinite_matrix_gives_an_ascent_direction(size, rng):
    matrix = make_definite(rng, size) - np.diag(3.0 * (np.arange(size) % 3 == 1))
    _, inverse, is_definite = invert(matrix)
    assert not is_definite and np.linalg.eigvalsh(inverse).min() > 0


@pytest.mark.parametrize("size", SIZES)
def test_repeated_column_is_fixed(size, rng):
    matrix, columns = make_definite(rng, size - 1), [*range(size - 1), 0]
    _, inverse, is_definite = invert(matrix[np.ix_(columns, columns)])
    assert not is_definite
    np.testing.assert_allclose(inverse, np.pad(np.linalg.inv(matrix), (0, 1)), atol=1e-11)


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("shift", [0.0, 3.0], ids=["definite", "indefinite"])
def test_result_does_not_depend_on_units(size, shift, rng):
    matrix = make_definite(rng, size) - np.diag(shift * (np.arange(size) == 1))
    units = 10.0 ** rng.uniform(-60, 60, size)
    _, expected, is_definite = invert(matrix)
    _, inverse, is_scaled_definite = invert(matrix * np.outer(units, units))
    assert is_scaled_definite == is_definite == (shift == 0)
    np.testing.assert_allclose(inverse * np.outer(units, units), expected, atol=1e-10)


def test_elimination_order_decides_which_repeated_column_is_fixed():
    singular = np.array([[1.0, 2, 0], [2, 4, 0], [0, 0, 1]])
    np.testing.assert_array_equal(invert(singular)[1], np.diag([1, 0, 1]))
    _, inverse, _ = invert(singular, EliminationOrder((2, 1, 0), range(0), False))
    np.testing.assert_array_equal(inverse, np.diag([0, 0.25, 1]))


@pytest.mark.parametrize("is_diagonal", [True, False])
def test_block_goes_first_only_if_it_is_diagonal(is_diagonal, rng):
    matrix = make_definite(rng, 70) + 3 * np.eye(70)
    if is_diagonal:
        matrix[2:67, 2:67] *= np.eye(65)
    root, inverse, is_definite = invert(matrix, BLOCK_ORDER)
    assert is_definite and (np.count_nonzero(root[2:67]) == 65) == is_diagonal
    np.testing.assert_allclose(inverse, np.linalg.inv(matrix), atol=1e-13)


def test_negative_pivot_in_the_diagonal_block_is_decoupled(rng):
    matrix = make_definite(rng, 70) + 3 * np.eye(70)
    matrix[2:67, 2:67] *= np.eye(65)
    matrix[5, 5] = -4.0
    _, inverse, is_definite = invert(matrix, BLOCK_ORDER)
    matrix[5] = matrix[:, 5] = 4 * np.eye(70)[5]
    assert not is_definite
    np.testing.assert_allclose(inverse, np.linalg.inv(matrix), atol=1e-13)
