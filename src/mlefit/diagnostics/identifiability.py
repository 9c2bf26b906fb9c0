"""Classify a stationary point as a maximum, however ill-conditioned, a saddle or a ridge.

Evidence of a maximum: along each whitened direction, values decrease as the Hessian predicts.
Evidence of a ridge: they do not, and a long step with the other parameters refitted changes
nothing. A saddle has a convex direction in which the value increases, and is refitted from there.
"""

import numpy as np
from numpy.linalg import diagonal

from .. import linalg
from ..backends.protocol import MAX_PROBED_SIZE
from ..linalg import make_diagonal
from ..solvers.screen import is_rounding_dominated, is_stable
from ..status import Status
from . import whitening
from .boundary import probe_bounds
from .fit_batch import VALUE_TOL, Diagnoses, FitBatch, replace_rows, take_rows
from .whitening import LocalModel, compute_metric, diagonalise, make_positive, zero_nonfinite

_REFINEMENT_COUNT, _MAX_STEPS = 2, 12
# Within a thousandth of a standard error. Rounding may allow an ill-conditioned fit no better.
_MAX_DECREMENT = 1e-6
_MIN_INCREASE = 1e-7
# In standard errors. A curved valley is quadratic only at the smaller of these, rounding is
# harmless only at the larger, and a kink or a ridge is quadratic at none.
_PROBE_LENGTHS = np.geomspace(1e-4, 1.0, 9)
_PROFILE_LENGTHS = np.geomspace(1e-3, 1e-2, 3)
_CURVATURE_RTOL = 0.2
_MIN_CURVATURE = 1e-15  # of a direction that is worth a profile, relative to the parameters' own
# With many parameters, only directions of less curvature than this, and a few more, are probed.
_MAX_WEAK_CURVATURE, _MIN_PROBE_COUNT = 1e-5, 8


def _probe_direction(fits: FitBatch, direction: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return points along ±`direction`, which is a standard error long, and their increases."""
    lengths = np.concatenate([_PROBE_LENGTHS, -_PROBE_LENGTHS])
    x = fits.x[:, None] + lengths[:, None] * direction[:, None]
    return x, fits.compute_increases(x)


def _is_quadratic(fits: FitBatch, direction: np.ndarray, decrement: np.ndarray) -> np.ndarray:
    """Return whether the curvature along `direction` is 1 at two consecutive probe lengths."""
    return _has_unit_curvature(_probe_direction(fits, direction)[1], _PROBE_LENGTHS, decrement)


def _has_unit_curvature(
    increases: np.ndarray, lengths: np.ndarray, decrement: np.ndarray
) -> np.ndarray:
    decrease = -increases.reshape(-1, 2, len(lengths)).sum(axis=1)
    is_match = np.abs(decrease / lengths**2 - 1) < _CURVATURE_RTOL
    # Any smooth function is quadratic over less than the distance that is left to its maximum.
    is_match &= 30 * decrement[:, None] < lengths**2
    return (is_match[:, 1:] & is_match[:, :-1]).any(axis=1)


def _has_quadratic_profile(fits: FitBatch, local: LocalModel) -> np.ndarray:
    """Return whether the profile along the weakest direction has the curvature of `local`.

    Unlike a straight probe, it follows a valley that curves sharply.
    """
    direction = local.directions[..., 0]
    j = np.abs(direction * np.sqrt(compute_metric(fits))).argmax(axis=1)
    lengths = np.concatenate([_PROFILE_LENGTHS, -_PROFILE_LENGTHS])
    x = fits.x[:, None] + lengths[:, None] * direction[:, None]
    count = len(lengths)
    probes = fits.repeat_each(count).profile_parameter(x.reshape(-1, x.shape[2]), j.repeat(count))
    increases = probes.value.reshape(-1, count) - fits.value[:, None]
    return _has_unit_curvature(increases, _PROFILE_LENGTHS, local.gradient[:, 0] ** 2)


def confirm_maximum(fits: FitBatch) -> Diagnoses:
    """Accept a stable interior fit whose least precise parameters have quadratic profiles."""
    # A parameter is active on a bound, and also in a profile that has improved on its fit.
    solution, is_free = fits.solution, fits.box.lower < fits.box.upper
    is_maximum = is_stable(solution) & ~(solution.is_active & is_free).any(axis=1)
    standard_errors = np.sqrt(diagonal(solution.covariance))
    z_scores = np.where(solution.is_active, np.inf, np.abs(fits.x) / standard_errors)
    is_probed = ~solution.is_active & (z_scores.argsort(axis=1).argsort(axis=1) < _MIN_PROBE_COUNT)
    i, j = np.nonzero(is_maximum[:, None] & is_probed)
    direction = solution.covariance[i, j] / standard_errors[i, j, None]
    is_maximum[i[~_is_quadratic(fits[i], direction, solution.decrement[i])]] = False
    return Diagnoses(fits).set_status(is_maximum, Status.CONVERGED)


def detect_aliasing(fits: FitBatch) -> Diagnoses:
    """Beyond MAX_PROBED_SIZE parameters, read flat directions from the solver's factorisation."""
    solution, size = fits.solution, fits.x.shape[1]
    if size <= MAX_PROBED_SIZE:
        return Diagnoses(fits)
    covariance, hessian = solution.covariance, solution.hessian
    is_aliased = (diagonal(covariance) == 0) & ~solution.is_active
    is_unused = (diagonal(hessian) == 0) & ~solution.is_active
    directions = make_diagonal(is_aliased | is_unused)
    for i, j in np.argwhere(is_aliased):
        directions[i, j] += covariance[i] @ hessian[i, j]
    is_inflated = is_rounding_dominated(solution) & (diagonal(covariance) > 0) & ~is_unused
    directions[is_inflated] = covariance[is_inflated]
    # The rest is concave if the covariance inverts the Hessian wherever that is not flat.
    scale = np.where(solution.is_active, 0.0, compute_metric(fits) ** -0.5)[..., None]
    product = hessian @ (scale * np.random.default_rng(0).normal(size=(size, 1)))
    residual = np.abs(scale * (product + hessian @ (covariance @ product))).max(axis=(1, 2))
    is_suspect = (residual < 1e-2) & (solution.decrement < _MAX_DECREMENT)
    is_suspect &= (is_aliased | is_unused | is_inflated).any(axis=1)
    directions = directions[is_suspect]
    return Diagnoses(fits).run_test(lambda part: _detect_ridge(part, directions), is_suspect)


def classify_stationary_point(fits: FitBatch) -> Diagnoses:
    """Converge in a whitened basis, recompute the covariance there, and test each direction."""
    is_fixed = fits.is_fixed
    fits, local, lengths = _solve_whitened(fits)
    is_regular = _test_directions(fits, local, lengths)
    is_irregular = (lengths > 0) & ~is_regular

    is_pair = is_regular[:, :, None] & is_regular[:, None, :]
    values, vectors = diagonalise(np.where(is_pair, local.information, np.eye(lengths.shape[1])))
    root = is_regular[..., None] * vectors / np.sqrt(np.abs(values))[:, None, :]
    decrement = (np.matvec(root.mT, local.gradient) ** 2).sum(axis=1)
    covariance = (local.directions @ root) @ (local.directions @ root).mT
    solution = fits.solution._replace(covariance=covariance, decrement=decrement)
    fits = fits.with_solution(solution._replace(is_active=is_fixed))
    is_stationary = (decrement < max(_MAX_DECREMENT, fits.tol)) & (values[:, 0] > 0.5)
    is_stationary &= np.isfinite(local.information).all(axis=(1, 2))

    diagnoses = Diagnoses(_escape_saddles(fits, local))
    is_stationary &= diagnoses.fits.value == fits.value
    is_maximum = is_stationary & ~is_irregular.any(axis=1)
    diagnoses.set_status(is_maximum & ~fits.is_on_bound.any(axis=1), Status.CONVERGED)
    diagnoses.run_test(probe_bounds, is_maximum)
    is_ridge = is_stationary & ~is_maximum
    directions = (local.directions.mT * is_irregular[..., None])[is_ridge]
    return diagnoses.run_test(lambda part: _detect_ridge(part, directions), is_ridge)


def _test_directions(fits: FitBatch, local: LocalModel, lengths: np.ndarray) -> np.ndarray:
    """Return whether the log-likelihood is concave and quadratic along each direction."""
    is_quadratic = (np.abs(diagonal(local.information) - 1) < _CURVATURE_RTOL) & (lengths > 0)
    is_weak = lengths**-2.0 < _MAX_WEAK_CURVATURE
    is_probed = is_quadratic & (is_weak | (np.arange(lengths.shape[1]) < _MIN_PROBE_COUNT))
    if fits.evaluator.is_nonlinear_regression:
        # A valley may curve too sharply for any probe, but on a ridge Gauss-Newton is singular.
        is_probed &= np.abs(diagonal(local.curvature_model) - 1) > _CURVATURE_RTOL
    i, j = np.nonzero(is_probed)
    direction, decrement = local.directions.mT[i, j], local.gradient[i, j] ** 2
    is_quadratic[i, j] = _is_quadratic(fits[i], direction, decrement)
    is_valley = is_probed[:, 0] & ~is_quadratic[:, 0] & (lengths[:, 0] ** -2.0 > _MIN_CURVATURE)
    if len(i := np.flatnonzero(is_valley)):
        is_quadratic[i, 0] = _has_quadratic_profile(fits[i], take_rows(local, i))
    return is_quadratic


def _escape_saddles(fits: FitBatch, local: LocalModel) -> FitBatch:
    """Refit from the best point along the most convex direction, if the value increases there."""
    values, vectors = diagonalise(local.information)
    i = np.flatnonzero(values[:, 0] < -0.5)
    x, increases = _probe_direction(fits[i], np.matvec(local.directions, vectors[..., 0])[i])
    is_saddle = increases.max(axis=1) > _MIN_INCREASE + fits.noise[i]
    i, x = i[is_saddle], x[is_saddle, increases[is_saddle].argmax(axis=1)]
    return fits.keep_best(fits[i].resume_from(fits[i].clip_to_box(x)), parents=i)


def _solve_whitened(fits: FitBatch) -> tuple[FitBatch, LocalModel, np.ndarray]:
    """Run Newton's method in a whitened basis, and sort that basis from the least curvature.

    Also return each direction's length in the parameters' natural scales, or 0 if it is fixed.
    """
    metric, x, is_fixed = compute_metric(fits), fits.x.copy(), fits.is_fixed
    local = whitening.evaluate_in_basis(fits, x, whitening.make_initial_basis(fits), is_fixed)
    i = np.arange(len(fits))
    for step in range(_MAX_STEPS):
        part, old, is_refining = fits[i], take_rows(local, i), step < _REFINEMENT_COUNT
        values, vectors = diagonalise(old.information)
        gradient = np.matvec(vectors.mT, zero_nonfinite(old.gradient))
        z = np.where((values > 0.5) & (not is_refining), gradient / values, 0.0)
        trial = part.clip_to_box(x[i] + np.matvec(old.directions, np.matvec(vectors, z)))
        basis = whitening.refine_basis(old, make_positive(old.information), metric[i])
        new = whitening.evaluate_in_basis(part, trial, basis, is_fixed[i])
        is_closer = (new.gradient**2).sum(axis=1) < 0.5 * (old.gradient**2).sum(axis=1)
        is_accepted = is_refining | (new.value > old.value + part.noise)
        is_accepted |= is_closer & (new.value > old.value - 1e3 * part.noise)
        x[i[is_accepted]] = trial[is_accepted]
        local = replace_rows(local, i[is_accepted], take_rows(new, is_accepted))
        i = i[is_accepted & (is_refining | ((z * gradient).sum(axis=1) > fits.tol))]
        if not len(i):
            break
    basis = whitening.refine_basis(local, make_positive(local.information), metric)
    scaled = np.sqrt(metric)[..., None] * np.where(is_fixed[:, :, None], 0.0, basis)
    _, lengths, rotation = linalg.svd(zero_nonfinite(scaled))
    lengths[np.arange(x.shape[1]) >= (~is_fixed).sum(axis=1, keepdims=True)] = 0.0
    local = whitening.evaluate_in_basis(fits, x, basis @ rotation.mT, is_fixed)
    return fits.evaluate_at(x), local, lengths


def _detect_ridge(fits: FitBatch, directions: np.ndarray) -> Diagnoses:
    """Profile along a random combination of the rows of `directions`, and test for no change."""
    scale = compute_metric(fits) ** -0.5
    units = directions / scale[:, None, :]
    units = zero_nonfinite(units / np.linalg.norm(units, axis=2, keepdims=True))
    units *= np.abs(units) > whitening.MIN_COMPONENT
    direction = np.asarray(np.random.default_rng(0).uniform(0.5, 1.0, units.shape[1])) @ units
    j = np.abs(direction).argmax(axis=1)
    length = np.maximum(1.0, 0.05 * np.take_along_axis(np.abs(fits.x / scale), j[:, None], axis=1))
    step = zero_nonfinite(scale * direction / np.abs(direction).max(axis=1, keepdims=True) * length)
    x = fits.x[:, None] + np.array([0.7, -0.7, 0.01, -0.01])[:, None] * step[:, None]
    probes = fits.repeat_each(4).profile_parameter(x.reshape(-1, x.shape[2]), j.repeat(4))
    increases = probes.value.reshape(-1, 4) - fits.value[:, None]
    is_equal = np.abs(increases) < (10 * fits.noise + fits.solution.decrement)[:, None]
    # The short steps count only if both long ones leave the support.
    is_outside = ~np.isfinite(increases[:, :2]).any(axis=1)
    is_flat = is_equal[:, :2].any(axis=1) | (is_outside & is_equal[:, 2:].all(axis=1))

    diagnoses = Diagnoses(fits.keep_best(probes, 1e2 * fits.noise + VALUE_TOL))
    is_flat &= diagnoses.fits.value == fits.value
    return diagnoses.set_status(is_flat, Status.NOT_IDENTIFIED, units * scale[:, None, :])
