"""Find the multipliers at which the maximum of an augmented Lagrangian satisfies its constraints.

Each iteration maximises it, and then takes a Newton step in the multipliers, for which the solver's
covariance is the only curvature needed. A quadratic log-likelihood with linear constraints takes
one such step. Where that step is unreliable, the first-order update of the method of multipliers
replaces it, and the weights increase until that converges.
"""

from typing import NamedTuple

import numpy as np
from numpy.linalg import diagonal

from ..diagnostics.fit_batch import replace_rows, take_rows
from ..linalg import get_generic_vector
from ..parameters.constraint_functions import LagrangianTerms
from ..solvers.bounds import Box, keep_inside
from ..solvers.newton import Solution, Termination
from .constraint_algebra import Linearisation, Projection
from .lagrangian import (
    Iterate,
    Lagrangian,
    compute_residuals,
    substitute_variances,
    update_first_order,
)

_MAX_STIFFNESS, _MAX_ITERATION_COUNT, _MAX_FAILURE_COUNT = 1e14, 150, 8
# Constraints are infeasible if their weights grow by the first factor with no effect, and the
# linearised constraints are not within the second number of squared standard errors.
_MAX_STAGNATION, _MAX_REACHABLE_DISTANCE = 1e8, 1e6
# The stiffness grows by the first factor unless an iteration reduces the violation by the second.
_STIFFNESS_GROWTH, _MIN_PROGRESS = 10.0, 0.1
# With nonlinear constraints, a Newton step in the multipliers may be this many first-order steps.
_MAX_STEP_RATIO = 30.0
# The solver's covariance and gradient are those of a maximum if its decrement is below this.
_MAX_DECREMENT = 1e-3
# The curvature is evaluated again after more solver steps than this, if it changed by this factor.
_MAX_LOCAL_STEPS, _MAX_CURVATURE_RATIO = 3, 3.0
# From a saddle, in standard errors.
_JUMP_LENGTH = 0.1


class _History(NamedTuple):
    """What the last iterations showed."""

    residuals: np.ndarray
    violation: np.ndarray
    stagnation: np.ndarray  # the factor by which the weights have grown with no effect
    failure_count: np.ndarray  # of consecutive solves that found no maximum
    has_jumped: np.ndarray  # off a saddle
    min_stiffness: np.ndarray


class _Update(NamedTuple):
    multipliers: np.ndarray
    step: np.ndarray  # in the coordinates, as the new multipliers predict
    is_newton: np.ndarray
    residuals: np.ndarray
    distance: np.ndarray  # from the constraints, in squared standard errors
    is_reachable: np.ndarray  # whether a moderate step satisfies the linearised constraints


def find_multipliers(
    lagrangian: Lagrangian, requests: np.ndarray, iterate: Iterate, max_steps: int
) -> Iterate:
    """Iterate until each of `requests` has converged, is infeasible, or defeats the solver."""
    linear, pending = lagrangian.linearise(requests, iterate.x), np.arange(len(requests))
    result, ones = iterate, np.ones(len(requests))
    history = _History(
        np.full(linear.values.shape, np.inf), ones, ones, 0 * ones, ones == 0, iterate.stiffness
    )
    for _ in range(_MAX_ITERATION_COUNT):
        iterate, linear, history = _advance(lagrangian, requests[pending], iterate, linear, history)
        result = replace_rows(result, pending, iterate)
        is_pending = ~iterate.is_converged & ~iterate.is_infeasible
        is_pending &= (iterate.stiffness <= _MAX_STIFFNESS) & (iterate.step_count < max_steps)
        is_pending &= history.failure_count < _MAX_FAILURE_COUNT
        if not len(pending := pending[is_pending]):
            break
        iterate, linear = take_rows(iterate, is_pending), take_rows(linear, is_pending)
        history = take_rows(history, is_pending)
    return result


def _advance(
    lagrangian: Lagrangian,
    requests: np.ndarray,
    old: Iterate,
    before: Linearisation,
    history: _History,
) -> tuple[Iterate, Linearisation, _History]:
    """Take one iteration from `old`, at which the constraints are `before`."""
    weights, tol = lagrangian.compute_weights(old, before), lagrangian.options.tol
    terms = lagrangian.create_terms(old.multipliers, weights)
    solution = lagrangian.solve(requests, old, terms, lagrangian.options)
    box = take_rows(lagrangian.chunk.box, lagrangian.indices[requests])
    linear = lagrangian.linearise(requests, _move_to_active_bounds(solution, box))
    is_linear = (linear.jacobian == before.jacobian).all(axis=(1, 2))
    update = _update_multipliers(solution, linear, terms, is_linear)
    is_finite = solution.termination < Termination.NONFINITE_START
    # The decrement omits a direction that has a slope and no curvature.
    slopes = np.vecdot(solution.gradient**2, old.variances * ~solution.is_active)
    decrement = np.where(solution.is_definite, solution.decrement, solution.decrement + slopes)
    is_solved = is_finite & (decrement < max(_MAX_DECREMENT, tol))
    # A Newton step squares the distance.
    max_distance = np.where(update.is_newton, max(0.1 * tol**0.5, tol), tol)
    is_converged = is_solved & (update.distance <= max_distance)

    residuals, violation = update.residuals, np.vecdot(weights, update.residuals**2)
    is_slow = violation > _MIN_PROGRESS * np.vecdot(weights, history.residuals**2)
    is_slow &= is_solved & ~is_converged
    is_stagnant = np.vecdot(weights, (residuals - history.residuals) ** 2) < 1e-4 * violation
    is_stagnant &= ~update.is_reachable & ~is_converged & (is_solved | (violation > 1))
    growth = np.minimum(violation / history.violation, _MAX_STAGNATION**0.4)
    stagnation = np.where(is_stagnant, history.stagnation * growth, 1.0)

    # By symmetry, the solver may stay on a saddle, or where a constraint has no gradient.
    is_convex = ((diagonal(solution.hessian) > 0) & ~solution.is_active).any(axis=1)
    is_saddle = ~solution.is_definite & (is_slow | (is_solved & is_convex & ~history.has_jumped))
    jump = np.sqrt(substitute_variances(old.variances, old.x)) * get_generic_vector(old.x.shape[1])
    step = np.where(is_solved[:, None], update.step, 0.0)
    step = np.where(is_saddle[:, None], _JUMP_LENGTH * jump * ~solution.is_active, step)
    new = old._replace(
        x=keep_inside(solution.x + step, solution.x, box, np),
        objective_state=solution.objective_state,
        multipliers=np.where(
            (is_solved & ~is_saddle)[:, None], update.multipliers, old.multipliers
        ),
        stiffness=old.stiffness * np.where(is_slow, _STIFFNESS_GROWTH, 1.0),
        step_count=old.step_count + solution.step_count,
        is_converged=is_converged & ~is_saddle,
        is_regular=is_converged & solution.is_definite,
        has_stalled=old.has_stalled
        | (is_solved & (solution.termination != Termination.STATIONARY)),
        is_solved=is_solved,
        is_infeasible=stagnation > _MAX_STAGNATION,
    )
    new = _update_scales(lagrangian, requests, new, solution, linear, terms)

    failure_count = np.where(is_solved, 0.0, history.failure_count + np.where(is_stagnant, 0.5, 1))
    is_blocked = np.zeros(len(requests), bool)
    if solution.is_active.any():
        has_freedom = np.matvec(linear.jacobian != 0, ~solution.is_active)
        is_blocked = ((residuals != 0) & ~has_freedom).any(axis=1)
    if (is_suspect := ~is_solved | is_blocked).any():
        # An objective that diverges from the constraints, or into the bounds, needs larger weights.
        # One whose curvature has fallen on the way from a far start needs its new, smaller ones.
        local_violation = np.vecdot(lagrangian.compute_weights(new, linear), residuals**2)
        limit = np.fmax(np.vecdot(weights, compute_residuals(before, terms) ** 2), 1.0) * 1.01
        is_rejected = ~is_finite | (is_suspect & ~(np.minimum(violation, local_violation) <= limit))
        failure_count[~is_rejected & (local_violation < 0.1 * violation)] = 0
        failure_count[~is_finite] = _MAX_FAILURE_COUNT
        # A solver that creeps along a curved constraint needs smaller weights again.
        is_creeping = ~is_solved & ~is_stagnant & (violation < 1)
        relaxed = np.maximum(new.stiffness / _STIFFNESS_GROWTH, history.min_stiffness)
        new = new._replace(stiffness=np.where(is_creeping, relaxed, new.stiffness))
        stiffness = np.where(is_finite, _STIFFNESS_GROWTH, 1.0) * old.stiffness
        restored = old._replace(stiffness=stiffness, step_count=new.step_count)
        new = replace_rows(new, is_rejected, take_rows(restored, is_rejected))
        linear = replace_rows(linear, is_rejected, take_rows(before, is_rejected))
        residuals = np.where(is_rejected[:, None], np.inf, residuals)
    has_jumped = history.has_jumped | is_saddle
    return (
        new,
        linear,
        _History(
            residuals, violation, stagnation, failure_count, has_jumped, history.min_stiffness
        ),
    )


def _update_scales(
    lagrangian: Lagrangian,
    requests: np.ndarray,
    iterate: Iterate,
    solution: Solution,
    linear: Linearisation,
    terms: LagrangianTerms,
) -> Iterate:
    """Return `iterate` with the variances that apply at `solution`."""
    bound_variances = iterate.x + np.nan
    if solution.is_active.any():  # There the slope limits a move, and not only the curvature.
        sizes = np.fmax(np.abs(lagrangian.get_starts(requests)), np.abs(iterate.x))
        limits = np.minimum(substitute_variances(iterate.variances, sizes), solution.gradient**-2.0)
        bound_variances = np.where(solution.is_active, limits, np.nan)
    iterate = iterate._replace(bound_variances=bound_variances)
    penalised = np.vecmat(terms.weights * (linear.values < terms.caps), linear.jacobian**2)
    ratios = np.abs(diagonal(solution.hessian) + penalised) * iterate.variances
    is_stale = ~((ratios > 1 / _MAX_CURVATURE_RATIO) & (ratios < _MAX_CURVATURE_RATIO)).all(axis=1)
    if not (is_stale := is_stale & (solution.step_count > _MAX_LOCAL_STEPS)).any():
        return iterate
    updated = lagrangian.update_variances(requests[is_stale], take_rows(iterate, is_stale))
    return replace_rows(iterate, is_stale, updated)


def _move_to_active_bounds(solution: Solution, box: Box) -> np.ndarray:
    """Return the estimates. The solver stops just inside a bound, which is no violation."""
    x = solution.x
    if not solution.is_active.any():
        return x
    bounds = np.where(x - box.lower < box.upper - x, box.lower, box.upper)
    return np.where(solution.is_active & np.isfinite(bounds), bounds, x)


def _update_multipliers(
    solution: Solution, linear: Linearisation, terms: LagrangianTerms, is_linear: np.ndarray
) -> _Update:
    """Take a Newton step in the multipliers where that is reliable, and else a first-order one."""
    weights, is_active = terms.weights, linear.values < terms.caps
    projection = Projection.create(solution.covariance, linear.jacobian, is_active)
    is_independent = projection.is_independent
    residuals = compute_residuals(linear, terms, is_independent)
    whitened = projection.whiten(-residuals)
    step, change = np.vecmat(whitened, projection.directions), np.vecmat(whitened, projection.root)
    newton = np.where(is_active, terms.multipliers + change, 0.0)
    violation, distance = np.vecdot(weights, residuals**2), np.vecdot(whitened, whitened)
    # The step ignores dependent constraints, and those that have just become inactive.
    remainder = residuals + np.where(is_active, np.matvec(linear.jacobian, step), 0.0)
    remainder = linear.drop_rounding(remainder, is_independent)
    is_consistent = solution.is_definite & (np.vecdot(weights, remainder**2) <= 1e-4 * violation)
    is_short = np.vecdot(change, change / weights) <= _MAX_STEP_RATIO**2 * violation
    is_newton = is_consistent & (is_linear | is_short)
    is_newton &= ~(np.isfinite(terms.caps) & (newton < 0)).any(axis=1)
    return _Update(
        np.where(is_newton[:, None], newton, update_first_order(linear, terms)),
        np.where(is_newton[:, None], step, 0.0), is_newton, residuals,
        np.fmax(violation, distance * solution.is_definite),
        is_consistent & (distance < _MAX_REACHABLE_DISTANCE),
    )  # fmt: skip
