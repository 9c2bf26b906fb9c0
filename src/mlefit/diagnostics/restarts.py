"""Implement `restarts=`: fit from random starts in one batch, and keep the best maximum."""

from dataclasses import replace

import numpy as np
from numpy.linalg import diagonal

from ..solvers.screen import is_regular
from ..status import AT_SUPREMUM, MAXIMA, Status
from .fit_batch import VALUE_TOL, Diagnoses, FitBatch
from .pipeline import diagnose_fits
from .start_sampling import sample_starts
from .whitening import zero_nonfinite

_SPREADS = np.array([1.0, 0.5, 2.0, 0.25])
# Equal maxima are within this many standard errors in each parameter, and this much in value.
_MAX_DISTANCE, _MAX_DIFFERENCE = 0.05, 1e-3
_ATTAINED = (*MAXIMA, Status.NOT_IDENTIFIED)
_LOCAL_NOTE = "Some restarts reached a higher value but no maximum, so this maximum is not global."


def run_restarts(fits: FitBatch, restarts: int, seed: int) -> tuple[Diagnoses, np.ndarray]:
    """Return the best diagnosis of each fit, and the table of its distinct maxima."""
    count, original = len(fits), diagnose_fits(fits)
    is_attained = np.isin(original.status, _ATTAINED)
    estimates = np.where(is_attained[:, None], original.estimates, fits.start)
    standard_errors = np.sqrt(zero_nonfinite(diagonal(original.fits.solution.covariance)))
    standard_errors *= (original.status == Status.CONVERGED)[:, None]
    starts = sample_restarts(fits, estimates, standard_errors, restarts, seed)
    trials = replace(fits.repeat_each(restarts), start=starts).solve_from(starts)

    # Only a fit that could be the best is worth the cost of a diagnosis.
    is_converged = is_regular(trials.solution, trials.box)
    best_value = np.where(is_converged, trials.value, -np.inf).reshape(count, -1).max(axis=1)
    best_value = np.maximum(best_value, np.where(is_attained, original.fits.value, -np.inf))
    restarted = Diagnoses(trials).set_status(is_converged, Status.CONVERGED)
    restarted.run_test(diagnose_fits, trials.valid_value > best_value.repeat(restarts) + VALUE_TOL)

    runs = original[np.arange(count).repeat(restarts + 1)]
    indices = np.arange(len(runs.status)).reshape(count, -1)
    runs[indices[:, 1:].ravel()] = restarted
    statuses, values = runs.status[indices], runs.fits.valid_value[indices]
    best_runs, is_local = select_best_runs(statuses, values)
    best = runs[indices[:, 0] + best_runs]
    best.note[is_local] = _LOCAL_NOTE
    variances = diagonal(runs.fits.solution.covariance) * ~runs.culprit_directions.any(axis=1)
    return best, tabulate_maxima(statuses, values, runs.estimates[indices], variances[indices])


def sample_restarts(
    fits: FitBatch, estimates: np.ndarray, standard_errors: np.ndarray, restarts: int, seed: int
) -> np.ndarray:
    """Return `restarts` adjacent starts for each fit, on the scale of its first result."""
    scale = np.max([np.abs(fits.start), np.abs(estimates), 5 * standard_errors], axis=0)
    draws = np.random.default_rng(seed).normal(size=(restarts, scale.shape[1]))
    return sample_starts(fits, scale, draws * np.resize(_SPREADS, restarts)[:, None])


def select_best_runs(statuses: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each fit's best run, and whether that is a maximum below the value of another run."""
    suprema = np.where(np.isin(statuses, AT_SUPREMUM), values, -np.inf)
    best = (suprema >= suprema.max(axis=1, keepdims=True) - VALUE_TOL).argmax(axis=1)
    index = np.arange(len(best)), best
    is_local = values.max(axis=1) > values[index] + _MAX_DIFFERENCE
    return best, is_local & np.isin(statuses[index], _ATTAINED)


def tabulate_maxima(
    statuses: np.ndarray, values: np.ndarray, x: np.ndarray, variances: np.ndarray
) -> np.ndarray:
    """Return rows (value, start count, *x), best first. The arrays have axes (fits, runs, ...)."""
    values = np.where(np.isin(statuses, _ATTAINED), values, -np.inf)
    radius = np.where(variances > 0, _MAX_DISTANCE * np.sqrt(variances), np.inf)
    maxima = np.full((*values.shape, 2 + x.shape[2]), np.nan)
    for rank in range(values.shape[1]):
        if not len(i := np.flatnonzero(np.isfinite(values).any(axis=1))):
            break
        k = values[i].argmax(axis=1)
        is_same = ~(np.abs(x[i] - x[i, k, None]) > radius[i, k, None]).any(axis=2)
        is_same &= values[i, k, None] - values[i] < _MAX_DIFFERENCE
        maxima[i, rank] = np.column_stack([values[i, k], is_same.sum(axis=1), x[i, k]])
        values[i] = np.where(is_same, -np.inf, values[i])
    return maxima
