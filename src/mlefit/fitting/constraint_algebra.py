"""Linearise `constraints=` on the host, and project steps and covariances on them.

Every array has a leading axis of fits. No tolerance depends on the units of a constraint or of a
parameter.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.linalg import diagonal

from ..backends.protocol import MAX_OUTPUT_SIZE
from ..backends.xla import autodiff
from ..diagnostics.whitening import zero_nonfinite
from ..jax_settings import get_host_devices, preserve_float64
from ..tracing.program import Program
from ..tracing.traced_model import TracedModel

# A value within this fraction of the sum of its terms' magnitudes is rounding error.
ROUNDING_RATIO = 16 * np.finfo(float).eps
# A gradient is a combination of others if they cancel each of its elements to this fraction, which
# allows for coefficients in float32.
_DEPENDENCE_RATIO = 1e-6
# A variance is 0 below this fraction of what it would be without cancellation.
_MIN_VARIANCE_RATIO = 1e-14
# XLA compiles for each block size, so there are only two.
_SMALL_BLOCK_SIZE, _LARGE_BLOCK_SIZE = 8, 2048


class Linearisation(NamedTuple):
    values: np.ndarray  # (fits, constraints)
    jacobian: np.ndarray  # (fits, constraints, coordinates)
    parameter_jacobian: np.ndarray  # (fits, constraints, parameters)
    magnitudes: np.ndarray  # of the terms of each value, which bound its rounding error
    coefficient_errors: np.ndarray  # of each value, from constants that are not float64

    @property
    def rounding_errors(self) -> np.ndarray:
        return ROUNDING_RATIO * self.magnitudes

    def drop_rounding(self, values: np.ndarray, is_independent: np.ndarray | bool) -> np.ndarray:
        """Return `values` with 0 for rounding error. That of constants counts if dependent."""
        errors = self.rounding_errors + np.where(is_independent, 0.0, self.coefficient_errors)
        return np.where(np.abs(values) <= errors, 0.0, values)


def _differentiate_program(program: Program, params: Array, inputs: list[Array]) -> tuple:
    hoisted = program.hoist_invariants(inputs)

    def evaluate(params: Array) -> Array:
        return jnp.concatenate(program.evaluate_targets(hoisted, params, program.outputs))

    values, gradients = autodiff.compute_jacobian(evaluate, params, not program.is_reverse_only)
    return values, gradients.T


def _differentiate_in_blocks(model: TracedModel, params: np.ndarray) -> list[np.ndarray]:
    """Return the outputs of the data-free `model` at each row of `params`, and their Jacobian."""
    program, count = model.program, len(params)
    compiled = program.compiled.get_or_create(
        "constraints",
        lambda: jax.jit(jax.vmap(partial(_differentiate_program, program), (0, None))),
    )
    row_size = params.shape[1] * sum(output.shape[0] for output in program.outputs)
    size = _SMALL_BLOCK_SIZE if count <= 4 * _SMALL_BLOCK_SIZE else _LARGE_BLOCK_SIZE
    size = max(1, min(size, MAX_OUTPUT_SIZE // row_size))
    padded = np.resize(params, (-(-max(count, 1) // size), size, params.shape[1]))
    inputs = list(map(preserve_float64, model.closed_over))
    with jax.default_device(get_host_devices()[0]):
        blocks = [compiled(block, inputs) for block in padded]
    return [np.concatenate(arrays)[:count] for arrays in zip(*blocks)]


def linearise_constraints(
    model: TracedModel, x: np.ndarray, values: np.ndarray, params: np.ndarray | None = None
) -> Linearisation:
    """Evaluate the constraints at the coordinates `x`, or at the nearby `params` if given.

    `values` supplies the fixed parameters. A derivative that is not finite is taken as 0.
    """
    layout = model.layout
    params = layout.to_parameters(x, values) if params is None else params
    results, jacobian = _differentiate_in_blocks(model.constraint_model, params)
    jacobian = jacobian if np.isfinite(jacobian).all() else zero_nonfinite(jacobian)
    magnitudes = np.matvec(np.abs(jacobian), np.abs(params))
    dtype = model.constraint_model.coarsest_dtype
    errors = magnitudes * (0.0 if dtype is None else 8 * float(jnp.finfo(dtype).eps))
    if not (layout.transformed_blocks or layout.is_fixed.any()):
        return Linearisation(results, jacobian, jacobian, magnitudes, errors)
    jacobian[..., layout.is_fixed] = 0.0
    changes = layout.compute_jacobian(x, values).mT
    chained = jacobian @ changes
    # The gradient of a constraint that a domain implies, such as the sum of a simplex, is 0.
    chained[np.abs(chained) <= ROUNDING_RATIO * (np.abs(jacobian) @ np.abs(changes))] = 0.0
    return Linearisation(results, chained, jacobian, magnitudes, errors)


def _compute_variances(gradients: np.ndarray, cross_cov: np.ndarray, se: np.ndarray) -> np.ndarray:
    """Return the variance of the function with each of `gradients`, or 0 if it has cancelled."""
    variances, magnitudes = np.vecdot(gradients, cross_cov), np.vecdot(np.abs(gradients), se)
    return np.where(np.abs(variances) <= _MIN_VARIANCE_RATIO * magnitudes**2, 0.0, variances)


def _compute_se(cov: np.ndarray) -> np.ndarray:
    return np.sqrt(np.abs(cov if cov.ndim == 2 else diagonal(cov)))


class Projection(NamedTuple):
    """The gradients of some constraints, made orthonormal in the metric of a covariance.

    A constraint that is not selected, or that depends on earlier ones, has rows of zeros.
    """

    root: np.ndarray  # the inverse Cholesky factor of the covariance of the constraints
    gradients: np.ndarray  # `root` times the Jacobian
    directions: np.ndarray  # `gradients` times the covariance: steps of one standard error

    @staticmethod
    def create(cov: np.ndarray, jacobian: np.ndarray, is_selected: np.ndarray) -> "Projection":
        """Run the Gram-Schmidt process. `cov` is a matrix for each fit, or only its diagonal."""
        root = np.zeros((*is_selected.shape, is_selected.shape[1]))
        gradients, directions = np.zeros((2, *jacobian.shape))
        se, magnitudes = _compute_se(cov), np.zeros(jacobian[:, 0].shape)
        for count, j in enumerate(np.flatnonzero(is_selected.any(axis=0))):
            gradient, coefficients = jacobian[:, j], np.zeros((len(root), j))
            for _ in range(
                2 if count else 0
            ):  # The second pass removes the first's rounding error.
                components = np.matvec(directions[:, :j], gradient)
                gradient = gradient - np.vecmat(components, gradients[:, :j])
                coefficients += components
            direction = cov * gradient if cov.ndim == 2 else np.matvec(cov, gradient)
            variance = _compute_variances(gradient, direction, se)
            is_kept = is_selected[:, j] & (variance > 0)
            if count:
                length = np.sqrt(np.vecdot(coefficients, coefficients))
                errors = np.abs(jacobian[:, j]) + length[:, None] * magnitudes
                is_new = (np.abs(gradient) > _DEPENDENCE_RATIO * errors) & (se > 0)
                is_kept &= is_new.any(axis=1) | (variance > (_DEPENDENCE_RATIO * length) ** 2)
                is_kept &= variance > (1e3 * ROUNDING_RATIO * length) ** 2
            root[:, j, :j], root[:, j, j] = -np.vecmat(coefficients, root[:, :j, :j]), 1.0
            scale = np.where(is_kept, variance**-0.5, 0.0)[:, None]
            for array, row in ((root, root[:, j]), (gradients, gradient), (directions, direction)):
                array[:, j] = np.where(scale > 0, scale * row, 0.0)
            magnitudes += np.abs(gradients[:, j])
        return Projection(root, gradients, directions)

    @property
    def is_independent(self) -> np.ndarray:
        return diagonal(self.root) > 0

    def whiten(self, values: np.ndarray) -> np.ndarray:
        """Return `values` of the constraints as uncorrelated numbers of standard errors."""
        return np.matvec(self.root, np.where(self.is_independent, values, 0.0))

    def compute_step(self, changes: np.ndarray) -> np.ndarray:
        """Return the shortest step that adds `changes` to the constraints."""
        return np.vecmat(self.whiten(changes), self.directions)


def zero_constant_gradients(gradients: np.ndarray, cov: np.ndarray) -> np.ndarray:
    """Return `gradients` with zeros for the functions whose variance under `cov` has cancelled."""
    variances = _compute_variances(gradients, gradients @ cov, _compute_se(cov)[:, None])
    return np.where(variances[..., None] == 0, 0.0, gradients)


def project_cov(cov: np.ndarray, jacobian: np.ndarray, is_selected: np.ndarray) -> np.ndarray:
    """Return `cov` conditional on the selected constraints. What they determine has variance 0."""
    projection = Projection.create(cov, jacobian, is_selected)
    # As P C P', so that a variance of 0 has only the square of the rounding error in P.
    projector = np.eye(cov.shape[1]) - projection.directions.mT @ projection.gradients
    cross_cov, se = projector @ cov, _compute_se(cov)
    variances = _compute_variances(projector, cross_cov, se[:, None])
    is_determined = np.abs(variances) <= (1e4 * ROUNDING_RATIO * se) ** 2
    result = cross_cov @ projector.mT
    return np.where(is_determined[:, None] | is_determined[..., None], 0.0, result + result.mT) / 2
