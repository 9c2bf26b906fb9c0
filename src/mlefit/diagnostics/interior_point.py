"""Follow the edges of the support to a maximum, by an interior-point method.

Newton's method maximises the log-likelihood plus a barrier at each edge, whose weight falls in
stages. With g the gradient of the log-likelihood alone and C the covariance with the barrier, the
step C g extrapolates a stage to a weight of 0, and its gain g' C g is the weight times the number
of active edges. C tends to the covariance projected on those edges.

Evidence of a maximum: two stages are strict local maxima, their extrapolations have the same value,
no variance grows between them, and the log-likelihood is not finite beyond the active edges.
Evidence of no finite maximum: the values converge while each stage moves further than the last.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.linalg import diagonal

from ..backends.protocol import Barrier
from ..solvers.newton import SolverOptions, Termination
from ..solvers.screen import is_regular, is_stable
from ..status import Status
from .fit_batch import VALUE_TOL, Diagnoses, FitBatch, take_rows
from .line_search import run_line_search
from .poles import detect_edge_poles, is_inside
from .whitening import compute_metric, diagonalise, zero_nonfinite

# Below a small weight the extrapolation is accurate, so the weight can fall faster.
_WEIGHT_FACTOR, _SMALL_WEIGHT_FACTOR, _SMALL_WEIGHT, _MIN_WEIGHT = 0.1, 0.03, 0.02, 1e-8
_MAX_NEWTON_STEPS, _MAX_LINE_SEARCHES, _MAX_CURVE_SEARCHES = 15, 20, 60
# For a stage's decrement: relative to its weight, the most that rounding excuses, and at least.
_RELATIVE_TOL, _MAX_RELATIVE_TOL, _MIN_TOL = 1e-6, 1e-2, 1e-12
# In weights. Below these, a barrier's gain and its value are not what stops a stage.
_MIN_BARRIER_GAIN, _MIN_BARRIER_VALUE = 0.25, 0.01
# Extrapolation is exact to first order, so the steps to the next stage and to the edge may be cut.
_STAGE_LENGTHS = np.array([1.0, 0.9, 0.7, 0.4, 0.0])
_EDGE_LENGTHS = 1 - np.array([0.0, 1e-8, 1e-6, 1e-4, 1e-3, 1e-2, 1e-1, 1.0])
# The estimate stays this far inside, so that it is feasible however its margins are rounded.
_FLOAT_MARGIN = 8 * np.finfo(float).eps
# From one stage to the next, a variance, a step or an estimate diverges if it grows by more than
# the first factor. A curvature that grows by the second is the barrier's.
_MAX_GROWTH, _MIN_CURVATURE_GROWTH = 2.0, 3.0
# A supremum at infinity is approached until a stage gains less than this, or the last one does.
_MAX_DIVERGENT_GAIN, _MAX_LAST_GAIN = 1e-3, 2e-2
_MAX_ROUNDING = 1e-3  # of the value, by which two extrapolations may differ
_ESCAPE_FACTOR = 100.0  # by which a parameter outgrows its start before it is tested as divergent
# In distances to the edge.
_CROSSING_LENGTHS = np.array([-30.0, -3.0, 3.0, 30.0])


class _History(NamedTuple):
    """What the next stage of each fit is compared with."""

    x: np.ndarray
    move: np.ndarray  # from the stage before it
    edge_value: np.ndarray  # NaN unless it was a maximum beside an edge
    curvatures: np.ndarray
    variances: np.ndarray
    has_escaped: np.ndarray  # to where a parameter can grow at no loss, in this stage or before


def run_interior_point(
    fits: FitBatch, barrier: Barrier, weights: np.ndarray, candidates: np.ndarray
) -> Diagnoses:
    """Run the stages from `weights` down, from the best of each fit's `candidates`.

    A fit that gets no status ends at its last finite point.
    """
    diagnoses, i, weights = Diagnoses(fits), np.arange(len(fits)), weights.copy()
    stage, unknown = replace(fits, indices=i, create_barrier=None), np.full(fits.x.shape, np.nan)
    history = _History(unknown, unknown, unknown[:, 0], unknown, unknown, unknown > 0)
    while len(i):
        stage, weight = replace(stage, evaluator=barrier.load_evaluator(weights)), weights[i]
        x = candidates[np.arange(len(i)), _find_highest(stage, candidates)]
        part, roots = _solve_stage(stage, fits[i], x, weight, barrier)
        stage = part.fits
        part.fits = plain = fits[i].with_solution(stage.solution).evaluate_at(stage.x)
        gradient = zero_nonfinite(np.matvec(roots.mT, plain.solution.gradient))
        step, is_maximum = np.matvec(roots, gradient), _is_stationary(stage)
        gain = (gradient**2).sum(axis=1)
        is_interior = is_maximum & (gain < _MIN_BARRIER_GAIN * weight)
        is_clear = plain.value - stage.value < _MIN_BARRIER_VALUE * weight
        part.run_test(_solve_without_barrier, is_interior | is_clear)

        is_on_edge = part.is_undecided & is_maximum & ~is_interior
        if (k := is_on_edge).any():
            part[k] = Diagnoses(_extrapolate(plain[k], stage[k], step[k], weight[k]))
        edge_value = np.where(is_on_edge, part.fits.value, np.nan)
        diagonals = np.abs(diagonal(stage.solution.hessian)), diagonal(stage.solution.covariance)
        old, has_escaped = history, _find_escapes(stage, roots)
        has_escaped |= old.has_escaped & (stage.x / old.x > 1 / _MAX_GROWTH)
        history = _History(stage.x, stage.x - old.x, edge_value, *diagonals, has_escaped)
        is_settled = part.is_undecided & _is_settled(history, old, part.fits, stage, gain, weight)
        if (k := is_settled).any():
            histories = take_rows(history, k), take_rows(old, k)
            part[k] = _classify_edge(part.fits[k], stage[k], weight[k], *histories)
        is_finite = np.isfinite(part.fits.valid_value)
        diagnoses[i[is_finite]] = part[is_finite]

        factor = np.where(weight < _SMALL_WEIGHT, _SMALL_WEIGHT_FACTOR, _WEIGHT_FACTOR)
        weights[i] *= factor
        k = part.is_undecided & is_finite & ~is_settled & (weights[i] > _MIN_WEIGHT)
        k &= ~((is_interior | is_clear) & (weight < _SMALL_WEIGHT))
        lengths = (1 - factor[:, None]) * _STAGE_LENGTHS
        candidates = stage.clip_points(stage.x[:, None] + lengths[..., None] * step[:, None])[k]
        i, stage, history = i[k], stage[k], take_rows(history, k)
    return diagnoses


def _is_stationary(fits: FitBatch) -> np.ndarray:
    return fits.solution.termination == Termination.STATIONARY


def _is_diverging(new: _History, old: _History) -> np.ndarray:
    return (new.move / old.move > _MAX_GROWTH) & (np.abs(new.x) > _MAX_GROWTH * np.abs(old.x))


def _find_escapes(stage: FitBatch, roots: np.ndarray) -> np.ndarray:
    """Return the parameters that have moved far out, and lose nothing by moving much further."""
    distance, variances = np.abs(stage.x), diagonal(stage.solution.covariance)
    has_escaped = distance > _ESCAPE_FACTOR * np.fmax(np.abs(stage.start), 1.0)
    has_escaped &= variances > distance**2
    i, j = np.nonzero(has_escaped)
    step = np.matvec(roots[i], roots[i, j]) * (2 * stage.x / variances)[i, j, None]
    increases = stage[i].compute_increases((stage.x[i] + step)[:, None])[:, 0]
    has_escaped[i, j] = increases > -VALUE_TOL
    return has_escaped


def _is_settled(
    new: _History,
    old: _History,
    fits: FitBatch,
    stage: FitBatch,
    gain: np.ndarray,
    weight: np.ndarray,
) -> np.ndarray:
    """Return whether a further stage could not increase the value, which `gain` predicts."""
    change = np.abs(new.edge_value - old.edge_value)
    rounding = fits.noise + np.fmin(4 * _compute_rounding(stage, weight) * gain, _MAX_ROUNDING)
    # Beside an infinite slope, as of a square root, the step is too long to extrapolate.
    is_converged = np.minimum(change, gain) < VALUE_TOL + rounding
    # Far along a ridge, a stage may run out of digits before it is stationary.
    increase = fits.value - old.edge_value
    is_last = np.isnan(new.edge_value) & (increase > 0) & (increase < _MAX_LAST_GAIN)
    is_diverging = _is_diverging(new, old).any(axis=1)
    return np.where(is_diverging, (change < _MAX_DIVERGENT_GAIN) | is_last, is_converged)


def _find_highest(fits: FitBatch, x: np.ndarray) -> np.ndarray:
    """Return the index of the highest finite point of each fit in `x`."""
    increases = fits.compute_increases(x)
    return np.where(np.isfinite(increases), increases, -np.inf).argmax(axis=1)


def _solve_stage(
    stage: FitBatch, plain: FitBatch, x: np.ndarray, weight: np.ndarray, barrier: Barrier
) -> tuple[Diagnoses, np.ndarray]:
    """Maximise from `x`, and detect poles. `plain` is `stage` without the barrier.

    Also return a root of each covariance, which keeps the digits of its smallest variance.
    """
    options = SolverOptions(_MIN_TOL, _MAX_NEWTON_STEPS, _MAX_NEWTON_STEPS)
    stage = stage.resume_from(x, options=options)
    scale = np.where(stage.solution.is_active, np.inf, np.sqrt(compute_metric(stage)))[..., None]
    values, vectors = diagonalise(stage.solution.covariance * scale * scale.mT)
    roots = vectors * np.sqrt(np.abs(values))[:, None] / scale
    diagnoses, k = Diagnoses(stage), ~is_stable(stage.solution)
    k &= diagnoses.run_test(detect_edge_poles, k).is_undecided
    for edges, max_steps in (None, _MAX_LINE_SEARCHES), (barrier, _MAX_CURVE_SEARCHES):
        if not k.any():
            break
        part = diagnoses.fits[k]
        tol = weight[k] * np.fmax(_RELATIVE_TOL, _compute_rounding(part, weight[k]) ** 2)
        tol = np.clip(tol, _MIN_TOL, _MAX_RELATIVE_TOL * weight[k])
        part, roots[k] = run_line_search(part, tol, max_steps, weight[k], edges)
        # Once a search has failed, a pole counts even if it is weaker than the barrier.
        is_failed, poles = ~_is_stationary(part), Diagnoses(plain[k].evaluate_at(part.x))
        is_failed &= poles.run_test(detect_edge_poles, is_failed).is_undecided
        # Far from any edge, a search along curves is not worth its compilation.
        is_failed &= poles.fits.value - part.value > _MIN_BARRIER_VALUE * weight[k]
        poles.fits = part
        diagnoses[k] = poles
        k[k] = is_failed
    return diagnoses, roots


def _solve_without_barrier(fits: FitBatch) -> Diagnoses:
    resumed = fits.resume_from(fits.x)
    return Diagnoses(resumed).set_status(is_regular(resumed.solution, fits.box), Status.CONVERGED)


def _compute_rounding(stage: FitBatch, weight: np.ndarray) -> np.ndarray:
    """Return a bound on the relative rounding error of the margins of the active edges."""
    inverse_distances = np.sqrt(np.abs(diagonal(stage.solution.hessian)) / weight[:, None])
    return _FLOAT_MARGIN * np.vecdot(np.abs(stage.x), inverse_distances)


def _extrapolate(fits: FitBatch, stage: FitBatch, step: np.ndarray, weight: np.ndarray) -> FitBatch:
    """Move `fits` along `step`, as far as their edges allow."""
    rounding = _compute_rounding(stage, weight)[:, None]
    lengths = np.maximum(_EDGE_LENGTHS - rounding, 0.0)
    best = _find_highest(fits, fits.x[:, None] + lengths[..., None] * step[:, None])
    length = np.maximum(np.take_along_axis(lengths, best[:, None], axis=1) - rounding, 0.0)
    return fits.evaluate_at(fits.clip_to_box(fits.x + length * step))


def _classify_edge(
    fits: FitBatch, stage: FitBatch, weight: np.ndarray, new: _History, old: _History
) -> Diagnoses:
    """Give a status to `fits`, which extrapolate `stage` and agree with the stage before it."""
    is_active = stage.solution.is_active
    is_at_edge = (new.curvatures > _MIN_CURVATURE_GROWTH * old.curvatures) & ~is_active
    is_growing, is_diverging = new.variances > _MAX_GROWTH * old.variances, _is_diverging(new, old)
    is_diverging |= new.has_escaped
    is_growing |= ~_is_stationary(stage)[:, None] & ~is_active
    # The gradient with the barrier shows which bound is active.
    gradient = np.where(is_active, stage.solution.gradient, fits.solution.gradient)
    solution = stage.solution._replace(x=fits.x, value=fits.value, hessian=fits.solution.hessian)
    fits = fits.with_solution(solution._replace(gradient=gradient))

    # A comparison that only selects a formula can pass for an edge, but has values beyond it.
    i, j = np.nonzero(is_at_edge)
    offsets = np.sqrt(weight[i] / new.curvatures[i, j])[:, None] * _CROSSING_LENGTHS
    x = stage[i].vary_parameter(j, stage.x[i, j, None] + offsets)
    is_beyond = ~np.isfinite(stage[i].compute_increases(x))
    rows, columns = np.nonzero(is_beyond & is_inside(fits[i].compute_increases(x)))
    crossed = fits[i[rows]]
    crossed = crossed.evaluate_at(crossed.clip_to_box(x[rows, columns]))
    is_maximum = is_at_edge.any(axis=1)
    is_maximum[i[rows]] = False

    diagnoses = Diagnoses(fits.keep_best(crossed, -np.inf, parents=i[rows]))
    # A pole can balance the barrier, and then has as much curvature as it.
    is_steep = is_at_edge & (diagonal(fits.solution.hessian) > 0.1 * new.curvatures)
    is_maximum &= diagnoses.run_test(detect_edge_poles, is_steep.any(axis=1)).is_undecided
    for status, is_culprit in (  # in increasing order of precedence
        (Status.NONSMOOTH, is_at_edge),
        (Status.NOT_IDENTIFIED, is_growing),
        (Status.NO_FINITE_MAXIMUM, is_diverging),
    ):
        is_selected = is_maximum & is_culprit.any(axis=1)
        diagnoses.set_status(is_selected, status, is_at_edge | is_growing | is_diverging)
    return diagnoses
