"""Maximise a function that has a kink in each of many coordinates, and is smooth between them.

Template fits interpolate differently on either side of 0 in each nuisance parameter, and a lasso
penalty has the same shape. Newton's method stops at the first kink. Here each step maximises the
quadratic model within the current orthant, and a coordinate on its kink takes the side on which
the value increases.

Evidence: in every orthant tested, the value decreases along each coordinate that is on a kink, and
the others have a stable maximum with those fixed.
"""

import numpy as np
from numpy.linalg import diagonal

from .. import linalg
from ..linalg import make_diagonal
from ..solvers.screen import is_regular, is_stable
from ..status import Status
from .fit_batch import VALUE_TOL, Diagnoses, FitBatch
from .whitening import compute_metric, make_positive, zero_nonfinite

# Distances from a kink, in conditional standard errors: within which the solver must have stopped,
# within which a coordinate counts as on it, and at which a one-sided derivative is taken.
_MAX_DISTANCE, _MAX_PINNED_DISTANCE, _OFFSET = 0.03, 1e-7, 1e-12
_MAX_SCALE = 10.0
# A change of slope or of curvature below this, in those units, is rounding error.
_MIN_JUMP = 1e-6
_MAX_STEPS, _MAX_HALVINGS, _MIN_GAIN = 200, 12, 1e-11
_ORTHANT_COUNT, _DISPLACEMENT = 8, 1e-5
# In standard errors. A maximum further from its kink than this is rarely the lower of the two.
_MAX_CROSSING_DISTANCE, _MAX_SWEEPS = 1.0, 3


class _Orthants:
    """For each coordinate, the nearest of -1, 0 and 1, which is where it may have a kink."""

    def __init__(self, fits: FitBatch) -> None:
        self.positions = np.clip(np.round(fits.x), -1, 1) + 0.0  # which is never -0
        self.scale = compute_metric(fits) ** -0.5
        self.offsets = np.maximum(
            _OFFSET * np.minimum(self.scale, 1.0), 4 * np.spacing(np.abs(self.positions))
        )
        self.is_inside = (fits.box.lower < self.positions) & (self.positions < fits.box.upper)
        self.sides = np.where(fits.x < self.positions, -1.0, 1.0)
        distances = np.where(self.is_inside, np.abs(fits.x - self.positions), np.inf)
        # On a plateau the standard error is huge, and says nothing about what is near.
        self.is_near = distances < _MAX_DISTANCE * np.minimum(self.scale, _MAX_SCALE)
        self.is_pinned = distances <= _MAX_PINNED_DISTANCE * np.minimum(self.scale, 1.0)
        self.is_pinned |= distances <= 2 * self.offsets

    def move_to_kinks(
        self, x: np.ndarray, where: np.ndarray, sides: np.ndarray | float
    ) -> np.ndarray:
        return np.where(where, self.positions + sides * self.offsets, x)


def follow_kinks(fits: FitBatch) -> Diagnoses:
    """Finish each fit that has stopped at a kink in some coordinate."""
    has_kink = _find_jumps(fits, _Orthants(fits).is_near).any(axis=1)
    diagnoses = Diagnoses(fits).run_test(
        lambda part: _certify_maximum(_cross_convex_kinks(_maximise(part))), has_kink
    )
    # A displacement may have crossed an edge of the support.
    is_lower = diagnoses.is_undecided & ~(diagnoses.fits.value > fits.value - VALUE_TOL)
    diagnoses[is_lower] = Diagnoses(fits[is_lower])
    return diagnoses


def is_on_kink(fits: FitBatch) -> np.ndarray:
    """Return whether each fit has a coordinate on a kink, although it may be stationary."""
    return _find_jumps(fits, _Orthants(fits).is_pinned).any(axis=1)


def activate_kinks(diagnoses: Diagnoses) -> FitBatch:
    """Return the fits with their kinks as active bounds, which verification does not cross."""
    fits, is_culprit = diagnoses.fits, diagnoses.culprit_directions.any(axis=1)
    is_kink = is_culprit & (diagnoses.status == Status.NONSMOOTH)[:, None]
    is_active = fits.solution.is_active | (is_kink & _Orthants(fits).is_pinned)
    return fits.with_solution(fits.solution._replace(is_active=is_active))


def _find_jumps(fits: FitBatch, where: np.ndarray) -> np.ndarray:
    """Return the coordinates in `where` whose slope or curvature jumps, while the value does not.

    Only the curvature does where the model fits the data exactly, as it does its own expectation.
    """
    has_jump = np.zeros_like(where)
    if not len(i := np.flatnonzero(where.any(axis=1))):
        return has_jump
    orthants = _Orthants(part := fits[i])
    points = (orthants.move_to_kinks(part.x, where[i], side) for side in (1.0, -1.0))
    right, left = (part.evaluate_at(x).solution for x in points)
    slope_jumps = np.abs(right.gradient - left.gradient) * orthants.scale
    is_concave = (diagonal(right.hessian) < 0) & (diagonal(left.hessian) < 0)
    scale = np.where(is_concave, -diagonal(right.hessian), np.inf) ** -0.5
    # The jump of an element between two probed coordinates could be that of either.
    is_unambiguous = ~where[i, None, :] | np.eye(where.shape[1], dtype=bool)
    changes = np.abs(right.hessian - left.hessian) * is_unambiguous * scale[:, None, :]
    is_continuous = np.abs(right.value - left.value)[:, None] < VALUE_TOL
    has_jump[i] = is_continuous & (np.maximum(slope_jumps, changes.max(axis=2) * scale) > _MIN_JUMP)
    return has_jump & where


def _maximise(fits: FitBatch) -> FitBatch:
    i = np.arange(len(fits))
    for _ in range(min(_MAX_STEPS, fits.max_steps)):
        orthants = _Orthants(old := fits[i])
        # A coordinate that its own side pushes onto the kink tries the other side.
        is_blocked = orthants.is_pinned & (orthants.sides * old.solution.gradient <= 0)
        orthants.sides[is_blocked] *= -1
        current = old.evaluate_at(orthants.move_to_kinks(old.x, orthants.is_pinned, orthants.sides))
        step, gain = _compute_step(current, orthants)
        is_running = (gain > _MIN_GAIN) & (current.valid_value > old.value - VALUE_TOL)
        new, has_moved = _search_line(current[is_running], step[is_running], gain[is_running])
        i, solution = i[is_running][has_moved], new[has_moved].solution
        fits = fits.replace_solutions(i, solution._replace(step_count=solution.step_count + 1))
        if not len(i):
            break
    return fits


def _cross_convex_kinks(fits: FitBatch) -> FitBatch:
    """Move to any higher maximum across a nearby kink. A convex one has one on either side."""
    for _ in range(_MAX_SWEEPS):
        old_value = fits.value
        for j in range(fits.x.shape[1]):
            fits = _cross_kink(fits, j)
        if not (fits.value > old_value).any():
            break
    return fits


def _cross_kink(fits: FitBatch, j: int) -> FitBatch:
    orthants, column = _Orthants(fits), fits.solution.covariance[:, j]
    distance = (orthants.move_to_kinks(fits.x, orthants.is_inside, -orthants.sides) - fits.x)[:, j]
    is_free = orthants.is_inside[:, j] & ~orthants.is_pinned[:, j]
    i = np.flatnonzero(is_free & (distance**2 < _MAX_CROSSING_DISTANCE**2 * column[:, j]))
    if not len(i):
        return fits
    step = np.where(orthants.is_pinned, 0.0, column * (distance / column[:, j])[:, None])
    trials = fits[i].evaluate_at(fits.clip_to_box(fits.x + step)[i])
    is_ascending = trials.solution.gradient[:, j] * distance[i] > 0
    i, trials = i[is_ascending], trials[is_ascending]
    is_promising = trials.valid_value + _compute_step(trials, _Orthants(trials))[1] > fits.value[i]
    return fits.keep_best(_maximise(trials[is_promising]), VALUE_TOL, parents=i[is_promising])


def _compute_step(fits: FitBatch, orthants: _Orthants) -> tuple[np.ndarray, np.ndarray]:
    """Return a step within the orthant and the box, and the gain that its slope predicts.

    It follows Newton's step to the first limit, fixes that coordinate, and continues.
    """
    x, gradient, rows = fits.x, zero_nonfinite(fits.solution.gradient), np.arange(len(fits))
    sides, is_pinned = orthants.sides, orthants.is_pinned
    kinks = np.where(is_pinned, x, orthants.move_to_kinks(x, orthants.is_inside, sides))
    lower, upper = (
        np.where(orthants.is_inside & (sides == side), kinks, fits.clip_to_box(bound)) - x
        for side, bound in zip((1, -1), np.nan_to_num(fits.box))
    )
    is_free = ~fits.is_fixed & ~(is_pinned & (sides * gradient <= 0))
    is_coupled = is_free[:, :, None] & is_free[:, None, :]
    # The ridge bounds the step along a flat direction.
    information = make_positive(np.where(is_coupled, -fits.solution.hessian, 0.0))
    information += make_diagonal(np.where(is_free, 1e-10, 1.0) * orthants.scale**-2)
    inverse = zero_nonfinite(linalg.inv(information)) * is_coupled
    step, remainder = np.zeros_like(x), np.matvec(inverse, gradient)
    for _ in range(x.shape[1] + 1):
        limits = np.where(remainder > 0, upper, lower)
        fractions = np.where(is_free & (remainder != 0), (limits - step) / remainder, np.inf)
        j = fractions.argmin(axis=1)
        fraction = np.clip(fractions[rows, j], 0.0, 1.0)[:, None]
        step, remainder = step + fraction * remainder, (1 - fraction) * remainder
        if not len(k := np.flatnonzero(fraction[:, 0] < 1)):
            break
        column = inverse[k, :, j[k]]
        weights = zero_nonfinite(column / diagonal(inverse)[k, j[k], None])
        remainder[k] -= weights * remainder[k, j[k], None]
        inverse[k] -= weights[:, :, None] * column[:, None, :]
        step[k, j[k]], is_free[k, j[k]] = limits[k, j[k]], False
        remainder *= is_free
    return step, (step * gradient).sum(axis=1)


def _search_line(fits: FitBatch, step: np.ndarray, gain: np.ndarray) -> tuple[FitBatch, np.ndarray]:
    """Halve each step until it meets Armijo's rule. Return the new points, and which have one."""
    is_pending = np.ones(len(fits), bool)
    for length in 0.5 ** np.arange(_MAX_HALVINGS):
        if not len(i := np.flatnonzero(is_pending)):
            break
        old = fits[i]
        trial = old.evaluate_at(old.x + length * step[i])
        rounding = old.noise * (length == 1)  # which may hide the gain of a last full step
        is_accepted = trial.valid_value > old.value + 1e-4 * length * gain[i] - rounding
        fits = fits.replace_solutions(i[is_accepted], trial[is_accepted].solution)
        is_pending[i[is_accepted]] = False
    return fits, ~is_pending


def _certify_maximum(fits: FitBatch) -> Diagnoses:
    for _ in range(2):  # The solver's last steps may end on further kinks, where the slope is 0.
        orthants = _Orthants(fits)
        is_kink = _find_jumps(fits, orthants.is_pinned)
        # Exactly on a kink, a derivative may be NaN.
        exact = fits.evaluate_at(np.where(is_kink, orthants.positions, fits.x))
        start = fits.keep_best(exact, -VALUE_TOL)
        # From the maximum itself, rounding error may reject the step that would confirm it.
        displacement = np.where(is_kink | fits.is_fixed, 0.0, _DISPLACEMENT * orthants.scale)
        solution = start.resume_from(start.clip_to_box(start.x + displacement), is_kink).solution
        fits = fits.with_solution(solution._replace(is_active=solution.is_active & ~is_kink))
    is_maximum = is_stable(solution) & is_kink.any(axis=1)
    # Unequal offsets also expose a kink that involves several coordinates, as |a - b| does.
    rng = np.random.default_rng(0)
    for _ in range(_ORTHANT_COUNT // 2):
        draws = rng.choice([-1, 1], fits.x.shape[1]) * rng.uniform(1, 10, fits.x.shape[1])
        for sides in draws, -draws:
            i = np.flatnonzero(is_maximum)
            probe = fits[i].evaluate_at(orthants.move_to_kinks(fits.x, is_kink, sides)[i]).solution
            slopes = np.where(is_kink[i], probe.gradient * np.sign(sides) * orthants.scale[i], 0.0)
            # Where the slope does not decide, the curvature must.
            is_flat = ~fits.is_fixed[i] & (slopes > -_MIN_JUMP)
            is_coupled = is_flat[:, :, None] & is_flat[:, None, :]
            root = linalg.cholesky(np.where(is_coupled, -probe.hessian, make_diagonal(~is_flat)))
            is_maximum[i] = ((slopes < _MIN_JUMP) & (diagonal(root) > 0)).all(axis=1)
    diagnoses = Diagnoses(fits).set_status(is_maximum, Status.NONSMOOTH, is_kink)
    diagnoses.set_status(is_regular(solution, fits.box) & ~is_kink.any(axis=1), Status.CONVERGED)
    # Any other fit must not keep a solution that is stationary only with its kinks fixed.
    return diagnoses.run_test(lambda x: Diagnoses(x.resume_from(x.x)), is_kink.any(axis=1))
