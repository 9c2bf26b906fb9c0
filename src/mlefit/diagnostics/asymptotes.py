"""Detect in one jump that a single parameter tends to infinity, as a size does at a Poisson limit.

Evidence: the log-likelihood is its supremum less an exponential in that parameter, or in the
logarithm of its distance from a bound. Where that model leaves nothing to gain, the other
parameters have a regular maximum, and the value, the slope and the curvature are as it predicts.
"""

import numpy as np
from numpy.linalg import diagonal

from ..solvers.screen import is_rounding_dominated, is_stable
from ..status import Status
from .fit_batch import Diagnoses, FitBatch, take_rows

MAX_DECREMENT = 1e-2  # of a fit that is near its supremum
_MAX_SQUARED_CORRELATION = 0.5
_MAX_FLAT_EFFECT = 1.0
# What a jump aims to leave of the gain, and the most that it may leave.
_TARGET_GAIN, _MAX_GAIN = 1e-10, 1e-8
# The range of the gain and of the decay length, relative to the model's.
_MIN_RATIO, _MAX_RATIO = 0.5, 3.0
_MIN_DECAY_LENGTHS, _MAX_JUMP_COUNT, _BEYOND_MULTIPLE = 5.0, 3, 3.0


def is_at_maximum(fits: FitBatch) -> np.ndarray:
    """Return whether the free parameters have a maximum, even if rounding stalled the solver."""
    solution = fits.solution
    is_unstable = (is_rounding_dominated(solution) & ~solution.is_active).any(axis=1)
    is_stationary = np.isfinite(fits.valid_value) & (solution.decrement < _TARGET_GAIN)
    return is_stationary & solution.is_definite & ~is_unstable


def get_scales(fits: FitBatch) -> np.ndarray:
    """Return the distance of each parameter from its bound, or else its magnitude."""
    distance = fits.box.compute_distances(fits.x, np)
    magnitude = np.maximum(np.abs(fits.x), np.abs(fits.x - fits.start))
    return np.where(np.isinf(distance), magnitude, distance)


def compute_effects(fits: FitBatch, scale: np.ndarray) -> np.ndarray:
    """Return by how much the derivatives let the value change if a parameter moves by `scale`."""
    gradient, curvature = np.abs(fits.solution.gradient), np.abs(diagonal(fits.solution.hessian))
    return gradient * scale + curvature * scale**2


def has_one_flat_parameter(fits: FitBatch, max_effect: float = _MAX_FLAT_EFFECT) -> np.ndarray:
    """Return whether exactly one parameter has moved to where it has almost no effect."""
    is_flat = compute_effects(fits, get_scales(fits)) < max_effect
    return (is_flat & ~fits.solution.is_active & (fits.x != fits.start)).sum(axis=1) == 1


def _find_lone_parameter(fits: FitBatch) -> tuple[np.ndarray, np.ndarray]:
    """Return the parameter with the most to gain, and whether no flat one is correlated with it."""
    solution, i = fits.solution, np.arange(len(fits))
    variances = diagonal(solution.covariance)
    j = (solution.gradient**2 * variances).argmax(axis=1)
    limits = _MAX_SQUARED_CORRELATION * variances * variances[i, j, None]
    is_tied = solution.covariance[i, j] ** 2 > limits
    is_tied &= compute_effects(fits, get_scales(fits)) < _MAX_FLAT_EFFECT
    is_tied[i, j] = False
    return j, solution.is_definite & ~is_tied.any(axis=1)


def _fit_exponential(fits: FitBatch, j: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the gain left in parameter `j`, its decay length and its distance from a bound.

    The length is in the logarithm of that distance, which is NaN if there is no bound.
    """
    solution, i = fits.solution, np.arange(len(fits))
    x, slope, curvature = solution.x[i, j], solution.gradient[i, j], -solution.hessian[i, j, j]
    behind = np.where(slope > 0, fits.box.lower[i, j], fits.box.upper[i, j])
    distance = np.where(np.isfinite(behind), x - behind, np.nan)
    curvature = np.where(np.isfinite(behind), (curvature * distance - slope) * distance, curvature)
    slope = np.where(np.isfinite(behind), slope * distance, slope)
    return slope**2 / curvature, slope / curvature, distance


def detect_asymptote(fits: FitBatch) -> Diagnoses:
    j, is_lone = _find_lone_parameter(fits)
    is_lone &= np.isinf(fits.ascent_bound[np.arange(len(j)), j])
    is_lone &= (fits.solution.decrement < MAX_DECREMENT) & ~is_stable(fits.solution)
    return Diagnoses(fits).run_test(lambda part: _jump(part, j[is_lone], _MAX_JUMP_COUNT), is_lone)


def _jump(fits: FitBatch, j: np.ndarray, jump_count: int) -> Diagnoses:
    i, is_culprit = np.arange(len(j)), np.arange(fits.x.shape[1]) == j[:, None]
    gain, length, distance = _fit_exponential(fits, j)

    def advance(step: np.ndarray) -> np.ndarray:
        return fits.x[i, j] + np.where(np.isnan(distance), step, distance * np.expm1(step))

    step = length * np.fmax(np.log(gain / _TARGET_GAIN), _MIN_DECAY_LENGTHS)
    x = fits.x + np.matvec(fits.solution.covariance, fits.solution.gradient)
    x[i, j] = advance(step)
    far = fits.profile_parameter(x, j)
    far_gain, far_length, _ = _fit_exponential(far, j)
    ratios = np.array([far_length / length, (far.value - fits.value + far_gain) / gain])
    is_exponential = (ratios > _MIN_RATIO).all(axis=0)
    is_exponential &= is_at_maximum(far) & (far_gain > 0) & (far_gain < gain)
    is_exponential &= far.solution.gradient[i, j] * fits.solution.gradient[i, j] > 0
    # Another parameter that diverged too would move by many standard errors, or lose its curvature.
    curvature, old_curvature = (-diagonal(part.solution.hessian) for part in (far, fits))
    is_settled = ((far.x - fits.x) ** 2 * curvature < 1) & (_MAX_RATIO * curvature > old_curvature)
    is_exponential &= (is_settled | far.solution.is_active).all(axis=1)
    is_reached = is_exponential & (far_gain < _MAX_GAIN) & (ratios < _MAX_RATIO).all(axis=0)
    # A term too small to show in the slope may still turn the log-likelihood further out.
    beyond = far.x.copy()
    beyond[i, j] = advance(_BEYOND_MULTIPLE * step)
    is_reached &= far.compute_increases(beyond[:, None])[:, 0] > -far.noise

    diagnoses = Diagnoses(fits.replace_solutions(is_reached, take_rows(far.solution, is_reached)))
    diagnoses.set_status(is_reached, Status.NO_FINITE_MAXIMUM, is_culprit)
    if jump_count > 1 and (k := np.flatnonzero(is_exponential & (far_gain >= _MAX_GAIN))).size:
        again = _jump(far[k], j[k], jump_count - 1)
        diagnoses[k[~again.is_undecided]] = again[~again.is_undecided]
    return release_culprits(diagnoses)


def release_culprits(diagnoses: Diagnoses) -> Diagnoses:
    """Mark the culprits that a profile has fixed as free, with their conditional variances."""
    solution = diagnoses.fits.solution
    i, j = np.nonzero(solution.is_active & (diagonal(diagnoses.culprit_directions) != 0))
    is_active, covariance = solution.is_active.copy(), solution.covariance.copy()
    is_active[i, j], covariance[i, j, j] = False, 1 / np.abs(solution.hessian[i, j, j])
    solution = solution._replace(is_active=is_active, covariance=covariance)
    diagnoses.fits = diagnoses.fits.with_solution(solution)
    return diagnoses
