"""A fallback solver for a narrow ridge that is not concave, such as that beside a barrier.

Newton's method decouples a coordinate whose pivot is negative, and bends its steps at bounds, so on
such a ridge it takes tiny steps. This one takes the magnitudes of the Hessian's eigenvalues, which
keeps the step on the ridge, and searches along a straight line.
"""

import numpy as np
from numpy.linalg import diagonal

from ..backends.protocol import Barrier
from ..solvers.newton import SolverOptions, Termination
from . import whitening
from .fit_batch import FitBatch
from .whitening import diagonalise, project_diagonal, zero_nonfinite

# Multiples of a length that follows the last successful one, up to one Newton step.
_LENGTHS = np.array([1.0, 3.0, 0.6, 0.2, 0.03])
_REFIT_OPTIONS = SolverOptions(tol=1e-14, max_steps=8, max_stalled_steps=8)
_MIN_EIGENVALUE, _MIN_LENGTH = 1e-14, 1e-8


def run_line_search(
    fits: FitBatch, tol: np.ndarray, max_steps: int, weights: np.ndarray, barrier: Barrier | None
) -> tuple[FitBatch, np.ndarray]:
    """Maximise until each decrement is below `tol`. Also return a root R of each covariance R R'.

    With the `barrier`, which has these `weights`, the search follows its edges, and derivatives are
    taken along the last root. That needs autodiff, but keeps an ill-conditioned Hessian's digits.
    """
    count, is_whitened = len(fits), barrier is not None
    i, part, lengths = np.arange(count), fits, np.ones(count)
    x, roots = fits.x.copy(), whitening.make_initial_basis(fits)
    step_counts, is_stationary = fits.solution.step_count.copy(), np.zeros(count, bool)
    is_fixed = fits.is_fixed
    for _ in range(max_steps):
        is_changed = (is_fixed[i] != part.is_fixed).any(axis=1) | (not is_whitened)
        roots[i[is_changed]] = whitening.make_initial_basis(part[is_changed])
        is_fixed[i] = part.is_fixed
        roots[i], gradient, is_definite = _refine_root(part, roots[i], is_whitened)
        decrement = (gradient**2).sum(axis=1)
        is_stationary[i] = is_definite & (decrement < tol[i])
        is_near = is_definite & (decrement < 1e3 * part.noise)
        is_running = ~is_stationary[i] & (lengths[i] > _MIN_LENGTH)
        i, part, gradient = i[is_running], part[is_running], gradient[is_running]
        if not len(i):
            break
        trials, step = lengths[i, None] * _LENGTHS, np.matvec(roots[i], gradient) * ~is_fixed[i]
        steps = trials[..., None] * step[:, None]
        points = part.x[:, None] + steps
        if barrier:
            bases = (
                whitening.make_initial_basis(part)
                * ~is_fixed[i, :, None]
                * np.sqrt(weights[i, None, None])
            )
            points = _follow_ridge(part, steps, bases, barrier)
        increases = part.compute_increases(points)
        increases[~np.isfinite(increases)] = -np.inf
        # Rounding error may hide the gain of a short step, but not its effect on the gradient.
        increases[:, 0] += part.noise * is_near[is_running]
        best = np.arange(len(i)), increases.argmax(axis=1)
        is_higher = increases[best] > 0
        x[i[is_higher]] = part.clip_to_box(points[best])[is_higher]
        lengths[i] = np.where(is_higher, np.minimum(2 * trials[best], 1.0), trials[:, -1] / 10)
        step_counts[i] += 1
        part = part.evaluate_at(x[i])
    roots *= ~is_fixed[..., None]
    termination = np.where(is_stationary, Termination.STATIONARY, Termination.STALLED)
    solution = fits.evaluate_at(x).solution._replace(
        covariance=roots @ roots.mT, step_count=step_counts, termination=termination
    )
    return fits.with_solution(solution), roots


def _refine_root(
    fits: FitBatch, basis: np.ndarray, is_whitened: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return a basis of unit curvature, the gradient in it, and whether each fit is concave."""
    solution, is_fixed = fits.solution, fits.is_fixed
    if is_whitened:
        local = whitening.evaluate_in_basis(fits, fits.x, basis, is_fixed)
        gradient, information = local.gradient, local.information
    else:
        directions = basis * ~is_fixed[..., None]
        gradient = np.matvec(directions.mT, solution.gradient)
        information = (
            project_diagonal(basis, is_fixed) - directions.mT @ solution.hessian @ directions
        )
    # This curvature keeps a step from passing the bound that it approaches.
    damping = zero_nonfinite(np.abs(solution.gradient / (fits.ascent_bound - fits.x))) * ~is_fixed
    information = information + project_diagonal(basis, damping)
    scale = np.where(diagonal(information) == 0, 1.0, np.abs(diagonal(information)) ** -0.5)
    values, vectors = diagonalise(information * scale[:, None] * scale[..., None])
    lengths = np.maximum(np.abs(values), _MIN_EIGENVALUE) ** -0.5
    root = zero_nonfinite(scale[..., None] * vectors * lengths[:, None])
    is_definite = values[:, 0] > 1e2 * _MIN_EIGENVALUE
    return zero_nonfinite(basis @ root), zero_nonfinite(np.matvec(root.mT, gradient)), is_definite


def _follow_ridge(
    fits: FitBatch, steps: np.ndarray, bases: np.ndarray, barrier: Barrier
) -> np.ndarray:
    """Bend `steps` along the edges, and refit all parameters but the one that each moves most."""
    trials, flat = fits.repeat_each(steps.shape[1]), steps.reshape(-1, steps.shape[2])
    x = barrier.bend_steps(trials.indices, trials.x, bases.repeat(steps.shape[1], axis=0), flat)
    x = trials.clip_to_box(np.where(np.isfinite(x).all(axis=1, keepdims=True), x, trials.x + flat))
    j = (np.abs(flat) / (np.abs(trials.x) + np.abs(flat))).argmax(axis=1)
    is_fixed = np.arange(x.shape[1]) == j[:, None]
    return trials.resume_from(x, is_fixed, _REFIT_OPTIONS).x.reshape(steps.shape)
