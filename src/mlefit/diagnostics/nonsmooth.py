"""Detect a maximum at a kink or at the edge of the support, where Newton's method cannot converge.

Evidence: after BFGS, the value decreases far faster in some parameters than the Hessian predicts,
the others have a stable maximum with those fixed, no probe reaches a higher value, and no edge
depends on two parameters. Such an edge must be followed, which `edges.py` does where it can.
"""

import numpy as np
from numpy.linalg import diagonal

from ..linalg import make_diagonal
from ..solvers.screen import is_stable
from ..status import Status
from .divergence import detect_unbounded
from .fit_batch import VALUE_TOL, Diagnoses, FitBatch, take_rows
from .poles import detect_edge_poles
from .whitening import compute_metric, zero_nonfinite

_MAX_ROUNDS, _MAX_STALLED_STEPS, _RANDOM_DIRECTION_COUNT = 8, 5, 32
# Enough bisections to locate a kink or an edge to the last bit.
_MAX_TRIALS = 70
# Steps relative to a parameter's magnitude. The first that exceeds `_MIN_DECREASE` is tested.
_RELATIVE_STEPS, _MIN_DECREASE = 10.0 ** np.arange(-14, 2), 1e-4
# In multiples of the step at which a parameter is nonsmooth.
_JUMP_STEPS, _INWARD_STEP_RATIO = np.array([0.0, -2, 2, -20, 20]), 100.0
_MIN_JUMP = 1e-2
_ASCENT_STEPS = 2.0 ** np.arange(-2, 24)  # in multiples of the distance of the random probes
_OVERFLOW_NOTE = (
    "The search stopped where a value inside the log-likelihood overflows. Compute it on the log "
    "scale, as with gammaln in place of gamma."
)


def detect_nonsmooth(fits: FitBatch) -> Diagnoses:
    diagnoses, is_fixed = Diagnoses(fits), fits.is_fixed
    is_at_edge, i = np.zeros_like(is_fixed), np.arange(len(fits))
    for _ in range(_MAX_ROUNDS):
        old = _run_bfgs(diagnoses.fits[i], (is_fixed | is_at_edge)[i])
        is_kink, is_at_edge[i], steps, best = _find_kinks(old, is_fixed[i])
        profile = best.resume_from(best.x, is_kink).solution
        profile = profile._replace(is_active=profile.is_active & ~is_kink)
        new = best.keep_best(best.with_solution(profile), -1e3 * best.noise)
        has_moved, has_kink = new.value > old.value + VALUE_TOL, is_kink.any(axis=1)
        is_active = new.solution.is_active | is_kink
        is_maximum = is_stable(new.solution._replace(is_active=is_active)) & ~has_moved
        is_maximum &= _are_edges_separate(new, is_kink * steps)
        part = Diagnoses(new).set_status(is_maximum & has_kink, Status.NONSMOOTH, is_kink)
        # The density may be infinite at the edge that has now been reached.
        poles = detect_unbounded(new.evaluate_at(new.x)).run_test(detect_edge_poles)
        part[~poles.is_undecided] = poles[~poles.is_undecided]
        diagnoses[i] = part
        if not len(i := i[part.is_undecided & has_moved & has_kink]):
            break
    # An overflow looks like an edge, but the log-likelihood itself may keep increasing.
    i = np.flatnonzero(diagnoses.status == Status.NONSMOOTH)
    i = i[fits.evaluator.find_overflows(fits.indices[i], diagnoses.fits.x[i])]
    diagnoses.note[i] = _OVERFLOW_NOTE
    return diagnoses.set_status(i, Status.NOT_CONVERGED)


def _are_edges_separate(fits: FitBatch, steps: np.ndarray) -> np.ndarray:
    """Return whether no parameter that meets an edge within `steps` passes it if others move."""
    i, j = np.nonzero(steps)
    x = fits[i].vary_parameter(j, fits.x[i, j, None] + steps[i, j, None] * _JUMP_STEPS)

    def find_blocked_sides(x: np.ndarray) -> np.ndarray:
        increases = fits[i].compute_increases(x)
        near, far = np.split(increases[:, :1] - increases[:, 1:], 2, axis=1)
        # A finite jump, as at the edge of a mixture's component, barely grows with the step.
        return ~np.isfinite(near) | ((near > _MIN_JUMP) & (far < 3 * near))

    is_blocked, inward = find_blocked_sides(x), np.zeros_like(steps)
    inward[i, j] = _INWARD_STEP_RATIO * steps[i, j] * (is_blocked[:, 0] * 1 - is_blocked[:, 1])
    others = np.where(np.arange(fits.x.shape[1]) == j[:, None], 0.0, inward[i])
    is_passed = is_blocked & ~find_blocked_sides(x + others[:, None])
    # Between two edges that meet, the ascent direction is along no parameter.
    is_coupled = is_passed.any(axis=1) | is_blocked.all(axis=1)
    return ~np.isin(np.arange(len(fits)), i[is_coupled]) | ((steps > 0).sum(axis=1) < 2)


def _run_bfgs(fits: FitBatch, is_fixed: np.ndarray) -> FitBatch:
    """Run BFGS with a bisecting line search, which converges to kinks (Lewis and Overton, 2013)."""
    count, size = is_fixed.shape
    inverse = make_diagonal(np.where(is_fixed, 0.0, 1 / compute_metric(fits)))
    x, value, gradient = fits.x.copy(), fits.value.copy(), fits.solution.gradient.copy()
    best_x, best_value = x.copy(), value.copy()
    length, low, high = np.ones(count), np.zeros(count), np.full(count, np.inf)
    trial_count, stalled_steps = np.zeros((2, count), int)
    for _ in range(min(fits.max_steps, 200 * (size + 1))):
        direction = np.matvec(inverse, gradient)
        derivative = (direction * gradient).sum(axis=1)
        is_running = (trial_count < _MAX_TRIALS) & (stalled_steps < _MAX_STALLED_STEPS)
        if not len(i := np.flatnonzero(is_running & (derivative > 0))):
            break
        point = x[i] + length[i, None] * direction[i]
        is_outside = ((point < fits.box.lower[i]) | (point > fits.box.upper[i])).any(axis=1)
        trial = fits[i].evaluate_at(np.where(is_outside[:, None], x[i], point))
        # The weak Wolfe conditions: the increase is sufficient, and the step is not too short.
        is_increase = np.isfinite(trial.valid_value) & ~is_outside
        is_increase &= trial.value >= value[i] + 1e-4 * length[i] * derivative[i]
        is_short = (trial.solution.gradient * direction[i]).sum(axis=1) > 0.5 * derivative[i]
        is_best = is_increase & (trial.value >= best_value[i])
        best_x[i[is_best]], best_value[i[is_best]] = trial.x[is_best], trial.value[is_best]
        low[i] = np.where(is_increase & is_short, length[i], low[i])
        high[i] = np.where(is_increase, high[i], length[i])
        length[i] = np.where(np.isinf(high[i]), 4 * length[i], (low[i] + high[i]) / 2)
        trial_count[i] += 1

        i, new = i[is_increase & ~is_short], take_rows(trial.solution, is_increase & ~is_short)
        step, change = new.x - x[i], np.where(is_fixed[i], 0.0, gradient[i] - new.gradient)
        weighted = (step / (step * change).sum(axis=1, keepdims=True))[:, :, None]
        shear = np.eye(size) - weighted * change[:, None, :]
        inverse[i] = zero_nonfinite(shear @ inverse[i] @ shear.mT + weighted * step[:, None, :])
        is_stalled = new.value - value[i] < 1e-15 * (1 + np.abs(value[i]))
        stalled_steps[i] = np.where(is_stalled, stalled_steps[i] + 1, 0)
        x[i], value[i], gradient[i] = new.x, new.value, new.gradient
        length[i], low[i], high[i], trial_count[i] = 1.0, 0.0, np.inf, 0
    # Exactly on an edge, the rounding of any other parameter's step would cross it.
    interior = fits.evaluate_at(best_x + 1e-14 * (fits.start - best_x) * ~is_fixed)
    return fits.evaluate_at(best_x).keep_best(interior, -fits.noise)


def _find_kinks(
    fits: FitBatch, is_fixed: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray, FitBatch]:
    """Return the nonsmooth parameters, those at an edge, the steps tested, and the best points."""
    i, j = np.nonzero(~is_fixed)
    probes, rows = fits[i], np.arange(len(j))
    scale = np.maximum(np.abs(fits.x), np.abs(fits.x - fits.start))
    steps = np.where(scale > 0, scale, 1.0)[i, j, None] * _RELATIVE_STEPS
    x = probes.vary_parameter(j, fits.x[i, j, None] + np.hstack([steps, -steps]))
    increases = probes.compute_increases(x)
    decrease = -increases.reshape(len(j), 2, len(_RELATIVE_STEPS)).sum(axis=1)
    k = np.minimum((decrease > _MIN_DECREASE).argmax(axis=1), len(_RELATIVE_STEPS) - 3)
    curvature = np.abs(diagonal(fits.solution.hessian))[i, j, None]
    is_excess = decrease > np.maximum(10 * curvature * steps**2, _MIN_DECREASE)
    # A flat maximum such as -x**4 also exceeds its Hessian, but then keeps getting steeper.
    first, second, third = (decrease[rows, k + offset] for offset in range(3))
    is_higher_order = np.isfinite(third) & (third > 300 * second)
    is_kink, is_at_edge = np.zeros((2, *is_fixed.shape), bool)
    is_kink[i, j] = is_excess[rows, k] & is_excess[rows, k + 1] & ~is_higher_order
    # A wide flat top, as between the middle rows of a Laplace sample, has a kink at either end.
    longest = increases[:, [len(_RELATIVE_STEPS) - 1, -1]]
    is_flat = (curvature[:, 0] == 0) & (np.abs(first) < probes.noise)
    is_kink[i, j] |= is_flat & (longest < -_MIN_DECREASE).all(axis=1)
    is_at_edge[i, j] = is_kink[i, j] & np.isinf(first) & (k < 4)
    probes = probes.evaluate_at(probes.clip_to_box(x[rows, increases.argmax(axis=1)]))
    best = fits.keep_best(probes, VALUE_TOL, parents=i)

    # Where several parameters are nonsmooth, the ascent direction may lie along none of them.
    radius, gradient = np.zeros_like(fits.x), fits.solution.gradient
    radius[i, j] = steps[rows, k]
    tested_steps = radius.copy()
    radius[is_at_edge] = zero_nonfinite(10 * _MIN_DECREASE / np.abs(gradient[is_at_edge]))
    draws = np.random.default_rng(0).normal(size=(_RANDOM_DIRECTION_COUNT, fits.x.shape[1]))
    i = np.flatnonzero(is_kink.sum(axis=1) > 1).repeat(len(draws))
    x = fits[i].clip_to_box(fits.x[i] + np.resize(draws, radius[i].shape) * radius[i])
    samples = fits[i].evaluate_at(x)
    best = best.keep_best(samples, VALUE_TOL, parents=i)
    if len(i := i[:: len(draws)]):
        probes = _follow_sampled_gradients(fits[i], samples, radius[i])
        best = best.keep_best(probes, VALUE_TOL, parents=i)
    return is_kink, is_at_edge, tested_steps, best


def _follow_sampled_gradients(fits: FitBatch, samples: FitBatch, radius: np.ndarray) -> FitBatch:
    """Return the best point along the shortest convex combination of the gradients of `samples`.

    That is the ascent direction along a kink, in whose narrow cone no random probe may fall (Burke,
    Lewis and Overton, 2005). Each fit has equally many consecutive samples, within about `radius`.
    """
    from scipy.optimize import nnls

    gradients = samples.solution.gradient.reshape(len(fits), -1, fits.x.shape[1]) * radius[:, None]
    is_valid = np.isfinite(samples.valid_value).reshape(len(fits), -1)
    directions = np.zeros_like(radius)
    for k in np.flatnonzero(is_valid.any(axis=1)):
        columns = gradients[k, is_valid[k]].T
        columns = zero_nonfinite(columns / np.abs(columns).max())
        target = np.r_[np.zeros(len(columns)), 1.0]
        weights = nnls(np.vstack([columns, np.ones(columns.shape[1])]), target)[0]
        directions[k] = columns @ weights
    directions = zero_nonfinite(directions / np.abs(directions).max(axis=1, keepdims=True)) * radius
    x = fits.clip_points(fits.x[:, None] + _ASCENT_STEPS[:, None] * directions[:, None])
    return fits.evaluate_at(x[np.arange(len(fits)), fits.compute_increases(x).argmax(axis=1)])
