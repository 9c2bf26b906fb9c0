"""Bases in which the Hessian is near the identity, so that none of it is lost to rounding.

Forming a Hessian squares the condition number of the design. Differentiating along a basis that
the last, inexact Hessian suggests, and repeating that, recovers the digits.
"""

from typing import NamedTuple

import numpy as np
from numpy.linalg import diagonal

from .. import linalg
from ..linalg import make_diagonal
from .fit_batch import FitBatch

# An eigenvalue this far below the largest is rounding error, until the basis is refined again.
_MIN_EIGENVALUE = 1e-14
# A relative curvature below this is rounding error alone, so no direction is stretched further.
_MIN_CURVATURE = 1e-24
_MAX_NULL_EIGENVALUE = 1e-11
# A parameter is part of a unit direction if its component, in its natural scale, exceeds this.
MIN_COMPONENT = 1e-5


class LocalModel(NamedTuple):
    """The quadratic model of the log-likelihood at a point, along the columns of `basis`."""

    basis: np.ndarray
    is_fixed: np.ndarray
    directions: np.ndarray  # `basis`, with zero rows for the fixed parameters
    value: np.ndarray
    gradient: np.ndarray
    information: np.ndarray  # in which the fixed parameters are a block of the identity
    curvature_model: np.ndarray


def evaluate_in_basis(
    fits: FitBatch, x: np.ndarray, basis: np.ndarray, is_fixed: np.ndarray
) -> LocalModel:
    directions = np.where(is_fixed[:, :, None], 0.0, basis)
    value, gradient, hessian, model = fits.evaluator.evaluate_in_basis(fits.indices, x, directions)
    information = (basis - directions).mT @ (basis - directions) - hessian
    return LocalModel(basis, is_fixed, directions, value, gradient, information, model)


def zero_nonfinite(array: np.ndarray) -> np.ndarray:
    return np.nan_to_num(array, nan=0.0, posinf=0.0, neginf=0.0)


def diagonalise(matrices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the eigenvalues and eigenvectors, with non-finite elements taken as 0."""
    return linalg.eigh(zero_nonfinite(matrices))


def make_positive(matrices: np.ndarray) -> np.ndarray:
    """Replace the eigenvalues of `matrices`, scaled to a unit diagonal, by their magnitudes."""
    scale = np.sqrt(np.abs(diagonal(matrices)))
    scale = np.where(scale > 0, scale, 1.0)
    outer = scale[..., :, None] * scale[..., None, :]
    values, vectors = diagonalise(matrices / outer)
    return (vectors * np.abs(values)[..., None, :]) @ vectors.mT * outer


def compute_inverse_root(matrices: np.ndarray) -> np.ndarray:
    """Return R such that R' M R = I, for each positive semi-definite M, in any units."""
    scale = 1 / np.sqrt(np.where(diagonal(matrices) > 0, diagonal(matrices), 1.0))[..., None]
    values, vectors = diagonalise(matrices * scale * scale.mT)
    return scale * vectors / np.sqrt(np.maximum(values, _MIN_EIGENVALUE))[..., None, :]


def compute_metric(fits: FitBatch) -> np.ndarray:
    """Return the inverse squared distance that changes the value, for each parameter alone."""
    metric = zero_nonfinite(np.abs(diagonal(fits.solution.hessian)))
    metric = np.where(metric > 0, metric, zero_nonfinite(fits.solution.gradient**2))
    return np.where(metric > 0, metric, 1 / np.where(fits.x == 0, 1.0, fits.x**2))


def project_diagonal(basis: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the diagonal matrix of `weights`, expressed in `basis`."""
    return basis.mT @ (weights[..., None] * basis)


def make_initial_basis(fits: FitBatch) -> np.ndarray:
    return make_diagonal(np.where(fits.is_fixed, 1.0, compute_metric(fits) ** -0.5))


def refine_basis(local: LocalModel, curvature: np.ndarray, metric: np.ndarray) -> np.ndarray:
    """Return a basis in which `curvature`, given in `local.basis`, is the identity."""
    floor = project_diagonal(local.basis, np.where(local.is_fixed, 0.0, _MIN_CURVATURE * metric))
    return zero_nonfinite(local.basis @ compute_inverse_root(curvature + floor))


def find_null_parameters(fits: FitBatch, where: np.ndarray) -> np.ndarray:
    """Return the parameters that are part of a null vector of the Hessian, for fits in `where`."""
    is_null, part = np.zeros_like(fits.solution.is_active), fits[where]
    is_active, hessian = part.solution.is_active, part.solution.hessian
    scale = np.where(is_active, 0.0, compute_metric(part) ** -0.5)[..., None]
    values, vectors = diagonalise(hessian * scale * scale.mT - make_diagonal(is_active))
    is_singular = np.abs(values) < _MAX_NULL_EIGENVALUE
    is_null[where] = ((np.abs(vectors) > MIN_COMPONENT) & is_singular[:, None, :]).any(axis=2)
    return is_null
