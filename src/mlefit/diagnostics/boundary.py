"""Detect a maximum on a declared bound.

Evidence: the value is the same much nearer to each active bound, and a step away from it lowers the
log-likelihood, even with the other parameters refitted. If that step leaves the value unchanged,
the fit is not identified.
"""

import numpy as np
from numpy.linalg import diagonal

from ..backends.protocol import MAX_PROBED_SIZE
from ..solvers.newton import SolverOptions
from ..solvers.screen import is_stable
from ..status import Status
from .fit_batch import VALUE_TOL, Diagnoses, FitBatch

# The decrease in value that a probe aims for, and its longest step, in distances to the start.
_DECREASE, _MAX_STEP_RATIO = 1e-2, 1e3
# Near a limiting model the curvature is rounding error, and suggests too short a step.
_STEP_GROWTH, _MAX_GROWTH_COUNT, _MIN_DECREASE = 30.0, 8, 1e-2 * _DECREASE
_MAX_PROBE_COUNT = 4  # for each fit, beyond MAX_PROBED_SIZE parameters
# Another parameter is coupled to the probed one if it moves by more standard errors than this.
_MIN_COUPLING = 1e-3
_NEAR_FRACTION, _HIDDEN_FRACTION = 1e-3, 1e-10  # of the distance from a bound


def detect_boundary(fits: FitBatch) -> Diagnoses:
    is_candidate = is_stable(fits.solution) & fits.is_on_bound.any(axis=1)
    return Diagnoses(fits).run_test(probe_bounds, is_candidate)


def _find_near_bounds(fits: FitBatch) -> tuple[np.ndarray, np.ndarray]:
    """Return the bound toward which each parameter has moved, and whether it is nearly there."""
    bound = fits.get_bound_along(fits.x - fits.start)
    return bound, np.abs(fits.x - bound) < _HIDDEN_FRACTION * np.abs(fits.start - bound)


def correct_hidden_boundaries(diagnoses: Diagnoses) -> Diagnoses:
    """Find maxima on a bound so near that rounding error decided the sign of the gradient."""
    is_candidate = np.isin(diagnoses.status, (Status.CONVERGED, Status.NOT_IDENTIFIED))
    if len(i := np.flatnonzero(is_candidate & _find_near_bounds(diagnoses.fits)[1].any(axis=1))):
        bounded = _probe_near_bounds(diagnoses.fits[i])
        is_on_bound = bounded.status == Status.BOUNDARY
        diagnoses[i[is_on_bound]] = bounded[is_on_bound]
    return diagnoses


def _probe_near_bounds(fits: FitBatch) -> Diagnoses:
    bound, is_near = _find_near_bounds(fits)
    fixed = fits.resume_from(fits.x, is_near)
    nearer = np.where(is_near, bound + _NEAR_FRACTION * (fixed.x - bound), fixed.x)
    is_flat = np.abs(fixed.compute_increases(nearer[:, None])[:, 0]) < VALUE_TOL
    gradient = np.where(is_near, np.sign(bound - fits.start), fixed.solution.gradient)
    fixed = fixed.with_solution(fixed.solution._replace(gradient=gradient))
    return Diagnoses(fixed).run_test(detect_boundary, is_flat)


def probe_bounds(fits: FitBatch) -> Diagnoses:
    """Test the active bounds of fits that have a maximum in their other parameters."""
    solution, is_on_bound, bound = fits.solution, fits.is_on_bound, fits.ascent_bound
    gradient, curvature = np.abs(solution.gradient), diagonal(solution.hessian)
    distance = np.abs(bound - fits.x)
    # At a pole on the bound, the solver stops one float away with the value still increasing.
    is_pole = (gradient * distance > _DECREASE) & (curvature * distance > 0.5 * gradient)
    is_maximum = is_on_bound.any(axis=1) & ~(is_on_bound & is_pole).any(axis=1)
    # Far out on a plateau, a gradient that is rounding error makes any bound look active.
    is_far = is_on_bound & (distance > _NEAR_FRACTION * np.abs(bound - fits.start))
    if len(i := np.flatnonzero(is_maximum & is_far.any(axis=1))):
        offset = _NEAR_FRACTION * (fits.start - bound)
        near = np.where(is_far, bound + offset, fits.x)[i, None]
        is_maximum[i] = fits[i].compute_increases(near)[:, 0] > -_DECREASE

    i, j = np.nonzero(is_on_bound & is_maximum[:, None])
    gradient, curvature = gradient[i, j], np.abs(curvature[i, j])
    step = 2 * _DECREASE / (gradient + np.sqrt(gradient**2 + 2 * _DECREASE * curvature))
    if len(j) > _MAX_PROBE_COUNT and fits.x.shape[1] > MAX_PROBED_SIZE:
        longest_first = np.lexsort((-step, i))
        kept = longest_first[np.arange(len(j)) - np.searchsorted(i, i) < _MAX_PROBE_COUNT]
        i, j, step = i[kept], j[kept], step[kept]
    probes = _leave_bound(fits[i], j, step)
    # A refit gains about half the decrement, so most probes need none.
    decrease = fits.value[i] - probes.value
    is_clear = probes.solution.is_definite & (probes.solution.decrement < decrease - _MIN_DECREASE)
    i, j, probes = i[~is_clear], j[~is_clear], probes[~is_clear]
    if not len(i):
        return Diagnoses(fits).set_status(is_maximum, Status.BOUNDARY)
    probes = probes.profile_parameter(probes.x, j)

    diagnoses = Diagnoses(fits.keep_best(probes, VALUE_TOL, parents=i))
    is_maximum &= diagnoses.fits.value == fits.value
    diagnoses.set_status(is_maximum, Status.BOUNDARY)
    is_flat = is_maximum[i] & (probes.value - fits.value[i] > -fits.noise[i])
    standard_errors = np.sqrt(diagonal(solution.covariance))
    is_coupled = np.abs(probes.x - fits.x[i]) > _MIN_COUPLING * standard_errors[i]
    is_culprit = np.zeros_like(is_on_bound)
    np.logical_or.at(is_culprit, i[is_flat], (is_coupled & ~solution.is_active[i])[is_flat])
    is_culprit[i[is_flat], j[is_flat]] = True
    return diagnoses.set_status(i[is_flat], Status.NOT_IDENTIFIED, is_culprit)


def _leave_bound(fits: FitBatch, j: np.ndarray, step: np.ndarray) -> FitBatch:
    """Move parameter `j` inward by `step`, or by more until the value changes, and fix it there."""
    rows, is_moved = np.arange(len(j)), np.arange(fits.x.shape[1]) == j[:, None]
    max_step = _MAX_STEP_RATIO * np.maximum(np.abs(fits.start - fits.ascent_bound), 1.0)
    max_step = np.minimum(max_step, (fits.box.upper - fits.box.lower) / 2)[rows, j]
    inward = np.where(fits.solution.gradient > 0, -1.0, 1.0) * is_moved

    def evaluate(part: FitBatch, i: np.ndarray | slice) -> FitBatch:
        x = part.x + inward[i] * np.minimum(step, max_step)[i, None]
        return part.resume_from(x, is_moved[i], SolverOptions(fits.tol, 0, 1))

    probes = evaluate(fits, slice(None))
    for _ in range(_MAX_GROWTH_COUNT):
        is_short = (np.abs(fits.value - probes.value) < _MIN_DECREASE) & (step < max_step)
        if not len(i := np.flatnonzero(is_short)):
            break
        step = np.where(is_short, _STEP_GROWTH * step, step)
        probes = probes.replace_solutions(i, evaluate(fits[i], i).solution)
    return probes
