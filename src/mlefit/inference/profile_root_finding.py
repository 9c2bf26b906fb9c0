"""Search along rays for a given likelihood root, which is sqrt(2 * drop in log-likelihood)."""

from enum import IntEnum
from typing import NamedTuple

import numpy as np

from ..diagnostics.fit_batch import take_rows
from .constrained_fit import ProfileSolver, Rays

# The likelihood root is nearly linear in the distance. Within this tolerance of the target, one
# more Newton step has an error of about the tolerance squared.
_TOLERANCE, _LINEAR_TOLERANCE = 3e-4, 0.03
_MAX_STEPS = 150
# A divergent fit may have stopped this far below its supremum.
MAX_INCREASE = 1e-2
_DISTANCE_TOLERANCE = 1e-8
_LARGE_DISTANCE, _MAX_DISTANCE = 1e3, 1e12
_LOG_MAX_FLOAT = 710


class EndpointStatus(IntEnum):
    FINITE = 0  # at the target, or at a bound of the domain or of the support
    UNBOUNDED = 1
    HIGHER_MAXIMUM = 2
    SOLVER_FAILED = 3


class Endpoints(NamedTuple):
    quantities: np.ndarray  # NaN unless FINITE or UNBOUNDED
    x: np.ndarray  # at the last trial
    drop: np.ndarray
    status: np.ndarray


class _Search(NamedTuple):
    """For each unfinished ray, a bracket of distances, and the next trial with its start."""

    ray_indices: np.ndarray
    trial: np.ndarray
    lower: np.ndarray  # the largest distance that is known to be below the target
    lower_x: np.ndarray
    lower_quantities: np.ndarray
    upper: np.ndarray  # the smallest distance that was above the target, or could not be solved
    has_failed: np.ndarray  # at `upper`, the solver failed although the start was feasible
    has_retried: np.ndarray
    base: np.ndarray  # the distance to start from
    base_x: np.ndarray
    tangent: np.ndarray
    root_derivative: np.ndarray  # at `base`


def find_endpoints(solver: ProfileSolver, rays: Rays, target: float) -> Endpoints:
    """Return where the likelihood root is `target` on each ray, by bracketed Newton steps."""
    count, x, is_divergent = len(rays.start), rays.start, rays.is_divergent
    zeros, is_false = np.zeros(count), np.zeros(count, bool)
    status = np.where(is_divergent, EndpointStatus.UNBOUNDED, EndpointStatus.FINITE)
    quantities = np.where(is_divergent[:, None], np.inf * rays.direction, rays.origin)
    quantities[np.isnan(rays.scale).any(axis=1)] = np.nan
    endpoints = Endpoints(quantities, x.copy(), zeros.copy(), status)
    search = _Search(
        np.arange(count), np.minimum(target, 0.9 * rays.max_distance), zeros, x, rays.origin,
        zeros + np.inf, is_false, is_false, zeros, x, rays.tangent, zeros + 1,
    )  # fmt: skip
    is_active = (rays.max_distance > 0) & (rays.scale > 0).all(axis=1) & ~is_divergent
    for _ in range(_MAX_STEPS):
        if not is_active.any():
            break
        if not is_active.all():
            search, rays = take_rows(search, is_active), take_rows(rays, is_active)
        search, is_active = _advance_search(solver, search, rays, target, endpoints)
    unfinished = search.ray_indices[is_active]
    quantities[unfinished], status[unfinished] = np.nan, EndpointStatus.SOLVER_FAILED
    return endpoints


def _advance_search(
    solver: ProfileSolver, old: _Search, rays: Rays, target: float, out: Endpoints
) -> tuple[_Search, np.ndarray]:
    """Solve one trial. Return the new search and which rays continue; write the others to `out`."""
    se = np.clip(1 / old.root_derivative, 1e-5, np.maximum(old.trial, 1))
    step = (old.trial - old.base)[:, None] * old.tangent
    point = solver.solve(rays, old.trial, old.base_x, step, se)
    is_solved, root = ~np.isnan(point.drop), np.sqrt(2 * np.maximum(point.drop, 0))
    distance, max_distance = np.where(is_solved, point.distance, old.trial), rays.max_distance
    derivative = np.where((root > 0) & (point.drop_derivative > 0), point.drop_derivative / root, 0)
    newton = distance + (target - root) / derivative
    # In a large sample the root is nearly the distance, and a second-order correction suffices.
    is_linear = np.maximum(np.abs(root - distance), np.abs(derivative - 1)) < _LINEAR_TOLERANCE
    correction = (derivative - root / distance) / distance * (newton - distance) ** 2
    newton -= np.where(is_linear, correction, 0)

    # Update the bracket.
    is_below = root < target
    has_advanced = is_below & (distance >= old.lower)
    lower = np.where(has_advanced, distance, old.lower)
    lower_x = np.where(has_advanced[:, None], point.next_start, old.lower_x)
    lower_quantities = np.where(has_advanced[:, None], point.quantities, old.lower_quantities)
    is_upper_stale = np.maximum(distance, old.trial) >= old.upper
    upper = np.where(is_below, np.where(is_upper_stale, np.inf, old.upper), distance)
    has_failed = np.where(is_below, old.has_failed, ~is_solved & point.is_feasible)

    # Test for termination.
    remaining, atol = max_distance - distance, _DISTANCE_TOLERANCE * np.maximum(lower, 1)
    is_converged = np.abs(root - target) < np.where(is_linear, _LINEAR_TOLERANCE, _TOLERANCE)
    is_converged &= (derivative > 0) & (newton < max_distance)
    drop_rate = np.abs(point.drop_derivative)
    is_at_bound = (remaining < 1e-6 * max_distance) & (remaining * drop_rate < 1e-7)
    is_at_bound = is_below & (is_at_bound | (remaining < 1e-15 * max_distance))
    # If the penalty no longer moves a derived value, the trial is outside that value's range.
    is_stalled = (np.abs(distance - old.lower) < 10 * atol) & (old.trial - distance > 20 * atol)
    is_out_of_range = is_stalled & is_below & (solver.function is not None)
    is_collapsed = upper - lower < atol * np.minimum(1, max_distance - lower)
    max_drop = point.drop + _LOG_MAX_FLOAT * drop_rate * distance
    is_saturated = (distance > _LARGE_DISTANCE) & (2 * max_drop < target**2) & np.isinf(upper)
    is_unbounded = is_below & np.isinf(max_distance) & (is_saturated | (distance > _MAX_DISTANCE))
    conditions = [point.drop < -MAX_INCREASE, is_converged, is_unbounded, is_collapsed & has_failed]
    is_finished = np.any([*conditions, is_at_bound, is_out_of_range, is_collapsed], axis=0)

    statuses = EndpointStatus
    choices = [statuses.HIGHER_MAXIMUM, statuses.FINITE, statuses.UNBOUNDED, statuses.SOLVER_FAILED]
    status = np.select(conditions, choices, statuses.FINITE)
    last_step = np.where(is_at_bound | is_unbounded, remaining, 0.0)
    last_step = np.where(is_converged, newton - distance, last_step)
    quantities = np.where(is_converged[:, None], point.quantities, lower_quantities)
    quantities += np.where(rays.direction == 0, 0.0, last_step[:, None] * rays.direction)
    quantities[status >= statuses.HIGHER_MAXIMUM] = np.nan
    for array, values in zip(out, (quantities, point.x, point.drop, status)):
        array[old.ray_indices[is_finished]] = values[is_finished]
    if is_finished.all():
        return old, ~is_finished

    # Choose the next trial. Toward a bound, each leaves a smaller fraction of the remainder.
    max_trial = max_distance - remaining * np.clip(remaining / max_distance, 1e-4, 0.1)
    growth = np.where(distance < _LARGE_DISTANCE, 4, 30)
    max_trial = np.fmin(np.maximum(distance, 1) * growth, max_trial)
    trial = np.where(is_below, np.minimum(newton, max_trial), newton)
    # The solver may have failed at `upper`, or found a lower maximum, only for a distant start.
    should_retry = is_below & (trial >= upper) & ~old.has_retried
    trial = np.where((trial > lower) & (trial < upper), trial, (lower + upper) / 2)
    trial = np.where(should_retry, upper, np.where(np.isfinite(trial), trial, max_trial))
    is_new_base = has_advanced | (np.abs(root - target) < target / 4)
    secant = (point.next_start - old.base_x) / (distance - old.base)[:, None]
    return _Search(
        old.ray_indices, trial, lower, lower_x, lower_quantities, upper, has_failed,
        has_retried=np.where(is_below, should_retry, old.has_retried),
        base=np.where(is_new_base, distance, lower),
        base_x=np.where(is_new_base[:, None], point.next_start, lower_x),
        tangent=np.where(is_new_base[:, None] & np.isfinite(secant), secant, old.tangent),
        root_derivative=np.where(is_new_base, derivative, old.root_derivative),
    ), ~is_finished  # fmt: skip


def trace_profile(
    solver: ProfileSolver, rays: Rays, distances: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the coordinates and the drop at increasing `distances` (rays, points), except NaN."""
    base, base_x, tangent = np.zeros(len(distances)), rays.start, rays.tangent
    x, drops = np.empty((*distances.shape, base_x.shape[1])), np.empty(distances.shape)
    se = np.ones(len(distances))
    for j, distance in enumerate(distances.T):
        is_skipped = np.isnan(distance) | (distance > rays.max_distance)
        # Derivatives may be NaN on the bound itself.
        trial = np.where(is_skipped, base, np.minimum(distance, rays.max_distance * (1 - 1e-12)))
        point = solver.solve(rays, trial, base_x, (trial - base)[:, None] * tangent, se)
        # Refine the solution or, where the tangent gave a bad start, retry without it.
        start = np.where(np.isnan(point.drop)[:, None], base_x, point.x)
        point = solver.solve(rays, trial, start, 0 * tangent, se)
        is_valid = ~np.isnan(point.drop) & ~is_skipped & (np.abs(point.distance - trial) < 1e-3)
        x[:, j], drops[:, j] = point.x, np.where(is_valid, point.drop, np.nan)
        secant = (point.next_start - base_x) / (trial - base)[:, None]
        tangent = np.where(is_valid[:, None] & np.isfinite(secant), secant, tangent)
        base = np.where(is_valid, trial, base)
        base_x = np.where(is_valid[:, None], point.next_start, base_x)
    return x, drops
