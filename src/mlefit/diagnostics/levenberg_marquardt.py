"""A slow but robust fallback solver, for fits on which Newton's method made little progress.

It is Levenberg-Marquardt on a curvature model that is valid far from the maximum. Each step tries
three dampings, and corrects each trial for the valley's curvature, as geodesic acceleration does.
"""

import numpy as np
from numpy.linalg import diagonal

from .. import linalg
from . import whitening
from .fit_batch import FitBatch
from .whitening import LocalModel, make_positive, project_diagonal, zero_nonfinite

_DAMPING_FACTORS = np.array([0.2, 1.0, 5.0])
_MIN_INCREASE, _MAX_STALLED_STEPS = 1e-7, 8


def run_levenberg_marquardt(fits: FitBatch, is_relative: bool) -> FitBatch:
    """Maximise from the current points until the value stops increasing.

    If `is_relative`, damping is relative to each parameter's magnitude, which keeps one with little
    effect from moving to where it has none. Otherwise it is scaled by each one's largest curvature.
    """
    is_fixed, basis = fits.is_fixed, whitening.make_initial_basis(fits)
    damping = np.full(len(fits), 1.0 if is_relative else 100.0)
    max_curvature, stalled_steps = np.zeros_like(fits.start), np.zeros(len(fits), int)
    for _ in range(fits.max_steps):
        if not len(i := np.flatnonzero(stalled_steps < _MAX_STALLED_STEPS)):
            break
        old = fits[i]
        local = whitening.evaluate_in_basis(old, old.x, basis[i], is_fixed[i])
        model, exact = make_positive(local.curvature_model), make_positive(local.information)
        inverse = linalg.inv(basis[i])
        curvature = zero_nonfinite(diagonal(inverse.mT @ model @ inverse))
        max_curvature[i] = np.maximum(max_curvature[i], curvature)
        metric = _compute_relative_metric(old, curvature)
        if not is_relative:
            metric = np.where(max_curvature[i] > 0, max_curvature[i], metric)
        # Within a standard error of a maximum, the Hessian is the better model.
        is_near = (old.solution.is_definite & (old.solution.decrement < 1))[:, None, None]
        barrier = zero_nonfinite(np.abs(old.solution.gradient / (old.ascent_bound - old.x)))
        barrier = project_diagonal(local.basis, np.where(is_fixed[i], 1.0, barrier))
        weights = (damping[i, None] * _DAMPING_FACTORS)[..., None, None]
        penalties = weights * project_diagonal(local.basis, metric)[:, None]
        trials = _try_steps(old, local, np.where(is_near, exact, model) + barrier, penalties)
        new = old.keep_best(trials)
        best_factor = _DAMPING_FACTORS[trials.valid_value.reshape(len(i), -1).argmax(axis=1)]
        factor = np.where(new.value > old.value, best_factor, _DAMPING_FACTORS[-1] ** 2)
        damping[i] = np.clip(damping[i] * factor, 1e-30, 1e30)
        stalled_steps[i] = np.where(new.value - old.value > _MIN_INCREASE, 0, stalled_steps[i] + 1)
        basis[i] = whitening.refine_basis(local, model + exact, metric)
        solution = new.solution._replace(step_count=old.solution.step_count + 1)
        fits = fits.replace_solutions(i, solution)
    return fits.resume_from(fits.x)


def _compute_relative_metric(fits: FitBatch, curvature: np.ndarray) -> np.ndarray:
    scale = np.maximum(np.abs(fits.x), np.abs(fits.start))
    scale = np.where(scale > 0, scale, np.where(curvature > 0, curvature**-0.5, 1.0))
    return np.maximum((curvature * scale**2).max(axis=1, keepdims=True), 1e-30) / scale**2


def _try_steps(
    fits: FitBatch, local: LocalModel, model: np.ndarray, penalties: np.ndarray
) -> FitBatch:
    """For each damping matrix in `penalties`, return the better of its step and the correction."""
    trials, directions = fits.repeat_each(penalties.shape[1]), local.directions[:, None]
    root = whitening.compute_inverse_root(model[:, None] + penalties)

    def take_step(x: np.ndarray, z: np.ndarray) -> FitBatch:
        return trials.evaluate_at(trials.clip_to_box(x + (directions @ z).reshape(x.shape)))

    z = root @ (root.mT @ zero_nonfinite(local.gradient)[:, None, :, None])
    linear = take_step(trials.x, z)
    gradient = directions.mT @ zero_nonfinite(linear.solution.gradient).reshape(z.shape)
    return linear.keep_best(take_step(linear.x, root @ (root.mT @ (gradient - penalties @ z))))
