"""Follow the profile of a parameter to a bound or to infinity, by values alone.

This finds limits at which the derivatives fail: along a curved ridge, at third order, or where
terms cancel. Evidence: over steps that double or halve the parameter, or are equal if it is a
logarithm, the profile increases by ever smaller amounts. That continues until nothing is left to
gain, or until little is and rounding error hides the next increase.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.linalg import diagonal

from ..solvers.screen import is_regular
from ..status import Status
from .asymptotes import get_scales, is_at_maximum, release_culprits
from .fit_batch import VALUE_TOL, Diagnoses, FitBatch, replace_rows, take_rows
from .whitening import zero_nonfinite

_MAX_STEP_COUNT, _NEWTON_STEP_COUNT = 50, 6
# The solver may have gone on into rounding error, so later attempts begin nearer to its start.
_ORIGIN_FRACTIONS = 1.0, 0.5, 0.1
_LIMITS = Status.BOUNDARY, Status.NO_FINITE_MAXIMUM
# An increase, or the step of a parameter that converges, is below this fraction of the last one.
_MAX_RATIO = 0.85
_MAX_GROWTH = 4.0  # of an increase, beyond which it is rounding error
# The increases must begin to shrink within so many steps, and then do so this many times in a row.
_MAX_INITIAL_STEP_COUNT, _MIN_SHRINK_COUNT = 8, 3
_MAX_GAIN = 1e-2  # that may be left at a limit
_MIN_MOVE = 1e-3  # of a parameter that diverges, in standard errors
_NOISE_FACTOR, _NOISE_SPACING, _NOISE_ORDER = 4.0, 1e-4, 4
_LAST_FRACTION = 1e-6  # of the distance from a bound


class _Path(NamedTuple):
    """The last steps along each profile."""

    move: np.ndarray  # of every parameter
    previous_move: np.ndarray
    increase: np.ndarray
    ratio: np.ndarray  # of the increase to the one before
    shrink_count: np.ndarray

    @property
    def gain(self) -> np.ndarray:
        """The sum of all further increases."""
        return self.increase * self.ratio / (1 - self.ratio)


def follow_profiles(fits: FitBatch) -> Diagnoses:
    """Detect a limit ahead of each fit, or else move it to any maximum that its profile passes."""
    diagnoses, rows = Diagnoses(fits), np.arange(len(fits))
    has_moved = np.zeros(len(fits), bool)
    for j in _select_parameters(fits):
        is_unbounded = np.isinf(fits.box).all(axis=0)[rows, j]
        for fraction, is_logarithm in itertools.product(_ORIGIN_FRACTIONS, (True, False)):
            is_pending = ~has_moved & ~fits.is_fixed[rows, j] & (is_unbounded | (not is_logarithm))
            if not len(i := np.flatnonzero(is_pending)):
                continue
            old = fits[i]
            origin = old.profile_parameter(_step_back(old, j[i], fraction), j[i])
            new = _follow_profile(origin, j[i], is_logarithm)
            if not len(k := np.flatnonzero((new.fits.x != origin.x).any(axis=1))):
                continue
            # A limit may stop short of the last point, but a maximum must be as high.
            margin = np.where(np.isin(new.status[k], _LIMITS), _MAX_GAIN, VALUE_TOL)
            margin += _measure_noise(old[k])
            k = k[new.fits.value[k] > old.value[k] - margin]
            diagnoses[i[k]], has_moved[i[k]] = new[k], True
    return diagnoses


def _select_parameters(fits: FitBatch) -> Iterator[np.ndarray]:
    """Yield the parameter with the longest relative Newton step, then that which moved most."""
    step = np.matvec(fits.solution.covariance, fits.solution.gradient) / get_scales(fits)
    move = fits.box.unconstrain(fits.x, xp=np) - fits.box.unconstrain(fits.start, xp=np)
    is_excluded = fits.is_fixed
    for size in (step, move)[: fits.x.shape[1]]:
        yield (j := np.where(is_excluded, -1.0, zero_nonfinite(np.abs(size))).argmax(axis=1))
        is_excluded[np.arange(len(j)), j] = True


def _step_back(fits: FitBatch, j: np.ndarray, fraction: float) -> np.ndarray:
    """Return the best of a few points at which parameter `j` has gone `fraction` of its way."""
    if fraction == 1:
        return fits.x
    rows, (first, last) = (
        np.arange(len(j)),
        fits.box.unconstrain(np.stack([fits.start, fits.x]), xp=np),
    )
    middle = fits.box.constrain(first + fraction * (last - first), np)
    ratio = ((middle - fits.start) / (fits.x - fits.start))[rows, j, None]
    x = np.stack([fits.x, middle, fits.start + ratio * (fits.x - fits.start), fits.start], axis=1)
    x = np.where((fits.box.lower == fits.box.upper)[:, None], fits.x[:, None], x)
    x[rows, :, j] = middle[rows, j, None]
    return x[rows, fits.compute_increases(x).argmax(axis=1)]


def _measure_noise(fits: FitBatch) -> np.ndarray:
    """Return a bound on the rounding error of the value, from its roughness near the estimate."""
    step = _NOISE_SPACING * np.fmin(
        get_scales(fits), np.abs(diagonal(fits.solution.hessian)) ** -0.5
    )
    points = fits.x[:, None] - np.arange(2 * _NOISE_ORDER)[:, None] * step[:, None]
    increases = fits.compute_increases(points)
    roughness = zero_nonfinite(np.abs(np.diff(increases, _NOISE_ORDER))).max(axis=1)
    return fits.noise + _NOISE_FACTOR * roughness


def _follow_profile(fits: FitBatch, j: np.ndarray, is_logarithm: bool) -> Diagnoses:
    """Move the fixed parameter `j` uphill, and return the fits that find nothing unchanged."""
    rows, diagnoses = np.arange(len(j)), Diagnoses(fits)
    ahead = (fits.ascent_bound - fits.x)[rows, j]
    growth = np.where(np.isfinite(ahead), 0.5, 1.0 if is_logarithm else 2.0)
    length = np.log(2) if is_logarithm else get_scales(fits)[rows, j]
    step = np.where(np.isfinite(ahead), ahead / 2, np.sign(ahead) * length)
    move = _compute_tangent(fits, j) * (step / growth)[:, None]
    slope = fits.solution.gradient[rows, j] * step  # stands in for the increase before the first
    path = _Path(move, np.zeros_like(move), slope, 0 * slope, np.full(len(j), -1))
    is_limit, has_turned = np.zeros((2, len(fits)), bool)
    i = np.flatnonzero(is_at_maximum(fits) & (step != 0))
    for step_count in range(_MAX_STEP_COUNT):
        if not len(i):
            break
        old, last = fits[i], take_rows(path, i)
        new = old.profile_parameter(_predict_point(old, last, j[i], growth[i]), j[i])
        increase = new.value - old.value
        ratio = increase / last.increase
        is_solved, is_shrinking = is_at_maximum(new), (ratio > 0) & (ratio < _MAX_RATIO)
        has_evidence = (last.shrink_count >= _MIN_SHRINK_COUNT) & (last.gain < _MAX_GAIN)
        is_early = ~has_evidence & (step_count < _MAX_INITIAL_STEP_COUNT) & (ratio < _MAX_GROWTH)
        is_advanced = is_solved & (increase > 0) & (is_shrinking | is_early)
        is_reached = is_advanced & has_evidence & (increase < old.noise)
        is_limit[i[is_reached]] = True
        # The pattern has ended. Unless float64 is the cause, the profile turns or steepens.
        k = np.flatnonzero(~is_advanced)
        noise = _measure_noise(new[k])
        is_noise = np.abs(increase - zero_nonfinite(last.increase * last.ratio))[k] < noise
        is_limit[i[k]] = has_evidence[k] & (is_noise | ~is_solved[k])
        has_turned[i[k]] = is_solved[k] & (increase[k] < -noise)

        shrink_count = np.where(is_shrinking, last.shrink_count + 1, 0)
        advanced = _Path(new.x - old.x, last.move, increase, ratio, shrink_count)
        path = replace_rows(path, i[is_advanced], take_rows(advanced, is_advanced))
        fits = fits.replace_solutions(i[is_advanced], take_rows(new.solution, is_advanced))
        i = i[is_advanced & ~is_reached]

    if len(i := np.flatnonzero(has_turned & (fits.value > diagnoses.fits.value + VALUE_TOL))):
        peak = _maximise_profile(fits[i], j[i])
        is_maximum = is_regular(peak.solution, peak.box)
        diagnoses[i] = Diagnoses(peak).set_status(is_maximum, Status.CONVERGED)
    if len(i := np.flatnonzero(is_limit)):
        diagnoses[i] = _classify_limit(fits[i], take_rows(path, i), j[i])
    return diagnoses


def _maximise_profile(fits: FitBatch, j: np.ndarray) -> FitBatch:
    """Take Newton steps along the profile of `j`, each of which returns to a narrow ridge."""
    for _ in range(_NEWTON_STEP_COUNT):
        step, rows = _compute_tangent(fits, j), np.arange(len(j))
        curvature = np.abs(np.vecdot(fits.solution.hessian[rows, j], step))
        max_step = get_scales(fits)[rows, j] / 3
        length = np.clip(np.vecdot(fits.solution.gradient, step) / curvature, -max_step, max_step)
        x = fits.x + zero_nonfinite(length[:, None] * step)
        fits = fits.keep_best(fits.profile_parameter(x, j), -fits.noise)
    return fits.resume_from(fits.x)


def _compute_tangent(fits: FitBatch, j: np.ndarray) -> np.ndarray:
    """Return the derivatives of the estimates in the fixed parameter `j`."""
    rows = np.arange(len(j))
    tangent = np.matvec(fits.solution.covariance, fits.solution.hessian[rows, j])
    tangent[rows, j] = 1.0
    return zero_nonfinite(tangent)


def _predict_point(fits: FitBatch, path: _Path, j: np.ndarray, growth: np.ndarray) -> np.ndarray:
    """Return the best of several extrapolations, in which the move of `j` is `growth` times longer.

    The moves of every parameter form a geometric series, whether it converges or diverges.
    """
    ratios = zero_nonfinite(path.move / path.previous_move)
    factors = np.stack(np.broadcast_arrays(ratios, growth[:, None], 1.0, 0.0), axis=1)
    factors[np.arange(len(j)), :, j] = growth[:, None]
    x = fits.x[:, None] + factors * path.move[:, None]
    return x[np.arange(len(j)), fits.compute_increases(x).argmax(axis=1)]


def _classify_limit(fits: FitBatch, path: _Path, j: np.ndarray) -> Diagnoses:
    """Blame the parameters that move with `j`, and tell a bound from infinity."""
    points = fits.x, fits.x - path.move, fits.x - path.move - path.previous_move
    last, previous = np.abs(np.diff([fits.box.unconstrain(x, xp=np) for x in points], axis=0))
    min_move = _MIN_MOVE * np.sqrt(diagonal(fits.solution.covariance))
    is_culprit = (last > _MAX_RATIO * previous) & (np.abs(path.move) > min_move)
    is_culprit &= ~fits.solution.is_active
    is_culprit[np.arange(len(j)), j] = True
    bound = fits.get_bound_along(path.move)
    is_bounded = (np.isfinite(bound) | ~is_culprit).all(axis=1)

    # The other estimates may converge more slowly than the value does.
    i = np.flatnonzero(is_bounded)
    x = np.where(is_culprit, bound + _LAST_FRACTION * (fits.x - bound), fits.x)[i]
    near = fits[i].resume_from(fits[i].clip_to_box(x), is_culprit[i])
    error = np.abs(near.value - fits.value[i] - path.gain[i])
    is_kept = is_at_maximum(near) & (error < VALUE_TOL / 10)
    solution = replace_rows(fits.solution, i[is_kept], take_rows(near.solution, is_kept))
    # The sign of the gradient says which bound is active, and rounding may have changed it.
    is_on_bound = is_culprit & is_bounded[:, None]
    inward = np.copysign(np.fmax(np.abs(solution.gradient), np.finfo(float).tiny), path.move)
    gradient = np.where(is_on_bound, inward, solution.gradient)
    solution = solution._replace(gradient=gradient, is_active=solution.is_active | is_on_bound)
    diagnoses = Diagnoses(fits.with_solution(solution)).set_status(is_bounded, Status.BOUNDARY)
    return release_culprits(diagnoses.set_status(~is_bounded, Status.NO_FINITE_MAXIMUM, is_culprit))
