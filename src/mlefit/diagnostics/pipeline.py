"""The order of the tests and the fallback solvers: the cheap and common ones first."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.linalg import diagonal

from ..solvers.newton import Termination
from ..solvers.screen import is_regular, is_stable
from ..status import CERTIFIED, Status
from .asymptotes import MAX_DECREMENT, detect_asymptote, has_one_flat_parameter
from .boundary import correct_hidden_boundaries, detect_boundary
from .coordinate_kinks import follow_kinks
from .divergence import (
    detect_divergence,
    detect_joint_saturation,
    detect_saturation,
    detect_unbounded,
    is_unresolved,
)
from .edges import follow_edges, is_blocked
from .fit_batch import VALUE_TOL, Diagnoses, FitBatch
from .identifiability import classify_stationary_point, confirm_maximum, detect_aliasing
from .levenberg_marquardt import run_levenberg_marquardt
from .nonsmooth import detect_nonsmooth
from .start_sampling import find_feasible_start
from .whitening import compute_metric, zero_nonfinite

INVALID_START_NOTE = (
    "The log-likelihood, or a derivative of it, is not finite at the start or at any point tried "
    "near it. Check the data against the support of the model, and choose a start within it."
)
_WRONG_SIGN_NOTE = (
    "The function looks like a negative log-likelihood: it has a regular minimum, and mlefit "
    "maximises. Change its sign."
)
_ROUNDING_NOTE = (
    "Rounding error in the log-likelihood hides its shape here, as it does when residuals are "
    "tiny beside the data or large terms cancel. Centre the data, or rewrite those terms."
)
_MAX_ROUNDING_ERROR = 1e-4
_MIN_RETRY_INCREASE, _MAX_RETRY_STEPS = 0.1, 40
# A test may move a fit to a better point, such as off a saddle, and the tests then begin again.
_MAX_ROUNDS = 4
# The derivative of a pole, in the logarithm of its width, counts the rows that cause it.
_MAX_OUTLIER_COUNT = 5
# The last fallback solvers take thousands of steps, each cubic in the parameter count.
_MAX_FALLBACK_SIZE = 500
_SMOOTH_TESTS = (
    detect_divergence, detect_boundary, confirm_maximum, detect_saturation,
    detect_joint_saturation, detect_unbounded, detect_aliasing, classify_stationary_point,
)  # fmt: skip


def diagnose_fits(fits: FitBatch) -> Diagnoses:
    """Return a status for each fit, at the best point that can be reached."""
    solution = fits.solution
    diagnoses = Diagnoses(fits).set_status(is_regular(solution, fits.box), Status.CONVERGED)
    if fits.max_steps == fits.options.max_steps:
        diagnoses.run_test(_mark_not_converged, solution.termination == Termination.MAX_STEPS)
    is_invalid = solution.termination == Termination.NONFINITE_START
    for is_in_group in (np.isfinite(fits.value), ~np.isfinite(fits.value)):
        diagnoses.run_test(_recover_start, is_invalid & is_in_group)
    diagnoses.run_test(confirm_maximum, is_stable(solution))
    # A regression can land on a plateau that has a maximum behind it, and is retried first.
    if not fits.evaluator.is_nonlinear_regression:
        diagnoses.run_test(_diagnose_asymptotes, ~is_stable(solution))
    diagnoses.run_test(follow_kinks, ~is_stable(solution))
    diagnoses.run_test(_diagnose_edges, ~is_stable(solution)).run_test(_run_fallback_solvers)
    return correct_hidden_boundaries(diagnoses)


def _diagnose_asymptotes(fits: FitBatch) -> Diagnoses:
    diagnoses, solution = detect_asymptote(fits).run_test(detect_joint_saturation), fits.solution
    is_retried = ~diagnoses.is_undecided & ~solution.is_concave
    _retry_fits(diagnoses, is_retried, _solve_with_small_trust_radius)
    # A long step may have gone so far out that nothing is left to show the asymptote.
    is_beyond = ~solution.is_definite | has_one_flat_parameter(fits, VALUE_TOL)
    return diagnoses.run_test(_approach_asymptote, is_beyond & (solution.decrement < MAX_DECREMENT))


def _approach_asymptote(fits: FitBatch) -> Diagnoses:
    near = detect_asymptote(_solve_with_small_trust_radius(fits.evaluate_at(fits.start)))
    is_higher = is_regular(near.fits.solution, fits.box) & (
        near.fits.value > fits.value + VALUE_TOL
    )
    near.set_status(near.is_undecided & is_higher, Status.CONVERGED)
    diagnoses, is_kept = Diagnoses(fits), near.fits.value > fits.value - VALUE_TOL
    diagnoses[is_kept & ~near.is_undecided] = near[is_kept & ~near.is_undecided]
    return diagnoses


def _diagnose_edges(fits: FitBatch) -> Diagnoses:
    diagnoses = Diagnoses(fits).run_test(follow_edges, is_blocked(fits))
    _retry_fits(diagnoses, diagnoses.status == Status.UNBOUNDED, _solve_with_small_trust_radius)
    if len(i := np.flatnonzero(diagnoses.status == Status.UNBOUNDED)):
        diagnoses.note[i[_has_regular_minimum(diagnoses[i])]] = _WRONG_SIGN_NOTE
    return diagnoses


def _recover_start(fits: FitBatch) -> Diagnoses:
    """Refit from a start that is not finite, with forward-mode derivatives or from nearby."""
    if evaluator := fits.evaluator.with_forward_mode(bool(np.isfinite(fits.value).all())):
        return diagnose_fits(replace(fits, evaluator=evaluator).solve_from(fits.start))
    start = find_feasible_start(fits)
    diagnoses = Diagnoses(replace(fits, start=start).solve_from(start))
    is_invalid = diagnoses.fits.solution.termination >= Termination.NONFINITE_START
    diagnoses.note[is_invalid] = INVALID_START_NOTE
    return diagnoses.set_status(is_invalid, Status.INVALID_START).run_test(diagnose_fits)


def _resume_fits(fits: FitBatch) -> Diagnoses:
    return Diagnoses(fits.resume_from(fits.x))


def _run_smooth_tests(fits: FitBatch) -> Diagnoses:
    """Run each test but that for kinks, and repeat on the undecided fits that have improved."""
    diagnoses, is_pending = Diagnoses(fits), np.ones(len(fits), bool)
    for _ in range(_MAX_ROUNDS):
        old_value = diagnoses.fits.value
        for test in _SMOOTH_TESTS:
            diagnoses.run_test(test, is_pending)
        is_pending = diagnoses.is_undecided & (diagnoses.fits.value > old_value + VALUE_TOL)
        if not is_pending.any():
            break
        diagnoses.run_test(_resume_fits, is_pending)
    return diagnoses


def _run_fallback_solvers(fits: FitBatch) -> Diagnoses:
    """Try one solver after another, until one ends at a maximum no lower than the best so far."""
    diagnoses, is_regression = Diagnoses(fits), fits.evaluator.is_nonlinear_regression
    is_small = fits.x.shape[1] <= _MAX_FALLBACK_SIZE
    # A long step can land on a plateau that has a maximum behind it.
    if is_regression and is_small:
        diagnoses.run_test(detect_boundary)
        solve = partial(run_levenberg_marquardt, is_relative=True)
        _retry_fits(diagnoses, diagnoses.is_undecided, solve)
    # A maximum thirty orders of magnitude away looks, at first, like none at all.
    for _ in range(_MAX_ROUNDS):
        solution = diagnoses.fits.solution
        is_unfinished = solution.termination == Termination.MAX_STEPS
        diagnoses.run_test(_resume_fits, is_unfinished & ~is_unresolved(solution).any(axis=1))
    diagnoses.run_test(_diagnose_edges, diagnoses.fits.value > fits.value + VALUE_TOL)
    tested_value = diagnoses.fits.value
    solution = diagnoses.run_test(_run_smooth_tests).fits.solution
    has_many_rows = (np.abs(solution.gradient * solution.x) > _MAX_OUTLIER_COUNT).any(axis=1)
    is_final = (diagnoses.status == Status.UNBOUNDED) & has_many_rows
    is_final |= (diagnoses.status == Status.CONVERGED) | fits.solution.is_concave
    _retry_fits(diagnoses, ~is_final, _solve_with_small_trust_radius)
    is_negated = _has_regular_minimum(diagnoses)
    diagnoses.run_test(_diagnose_edges, ~is_negated & (diagnoses.fits.value != tested_value))
    if is_small:
        diagnoses.run_test(detect_nonsmooth, ~is_negated)
        for is_relative in (False,) if is_regression else (True, False):
            solve = partial(run_levenberg_marquardt, is_relative=is_relative)
            _retry_fits(diagnoses, diagnoses.is_undecided & ~is_negated, solve)
        diagnoses.run_test(_run_smooth_tests, ~is_negated)
    # On a plateau a step can overflow, and leave no estimate at all.
    is_lost = diagnoses.is_undecided & np.isnan(diagnoses.fits.value)
    diagnoses[is_lost] = Diagnoses(fits[is_lost])
    diagnoses.run_test(_mark_not_converged)
    diagnoses.note[is_negated] = _WRONG_SIGN_NOTE
    return diagnoses


def _solve_with_small_trust_radius(fits: FitBatch) -> FitBatch:
    options = fits.options._replace(max_steps=_MAX_RETRY_STEPS, initial_radius=0.01, max_growth=2.0)
    return fits.resume_from(fits.x, options=options)


def _retry_fits(
    diagnoses: Diagnoses, where: np.ndarray, solve: Callable[[FitBatch], FitBatch]
) -> None:
    """Run `solve` from the start of the fits in `where`, and keep each result that is better."""
    if not len(i := np.flatnonzero(where)):
        return
    old = diagnoses[i]
    fits = solve(old.fits.evaluate_at(old.fits.start))
    increase = fits.value - old.fits.value
    # The value at a pole means nothing, and a regular maximum on the way to it is the answer.
    is_pole = old.status == Status.UNBOUNDED
    # Next to a bound, rounding error in the gradient can pass for a regular maximum.
    min_increase = np.where(old.status == Status.BOUNDARY, VALUE_TOL, -VALUE_TOL)
    is_preferred = is_regular(fits.solution, fits.box) & (is_pole | (increase > min_increase))
    is_higher = ~is_pole & (increase > _MIN_RETRY_INCREASE)
    # An ill-conditioned maximum fails the screen, and may be only slightly above an unfinished fit.
    is_closer = old.is_undecided & (increase > VALUE_TOL)
    new = Diagnoses(fits).run_test(_run_smooth_tests, is_preferred | is_higher | is_closer)
    is_kept = np.isin(new.status, CERTIFIED) | (is_higher & (old.is_undecided | ~new.is_undecided))
    diagnoses[i[is_kept]] = new[is_kept]


def _has_regular_minimum(diagnoses: Diagnoses) -> np.ndarray:
    """Return the fits with no interior maximum whose negation passes the convergence screen."""
    solution, status = diagnoses.fits.solution, diagnoses.status
    is_corner = (status == Status.BOUNDARY) & solution.is_active.all(axis=1)
    # A concave pole is an exact fit. The poles of a negative log-likelihood are convex.
    is_exact = (is_unresolved(solution) & (diagonal(solution.hessian) < 0)).any(axis=1)
    has_minimum = diagnoses.is_undecided | ((status == Status.UNBOUNDED) & ~is_exact) | is_corner
    fits = diagnoses.fits[has_minimum]
    options = fits.options._replace(max_steps=_MAX_RETRY_STEPS)
    minimum = fits.evaluator.solve(fits.indices, fits.start, fits.box, options, -1.0)
    has_minimum[has_minimum] = is_regular(minimum, fits.box)
    return has_minimum


def _mark_not_converged(fits: FitBatch) -> Diagnoses:
    """Name the parameters with the largest decrements as culprits, and note any rounding error."""
    diagnoses, is_free = Diagnoses(fits), ~fits.solution.is_active
    decrements = zero_nonfinite(fits.solution.gradient**2 / compute_metric(fits)) * is_free
    is_culprit = (decrements >= 0.1 * decrements.max(axis=1, keepdims=True)) & is_free
    neighbours = fits.x[:, None] * (1 + np.finfo(float).eps * np.arange(-4, 5)[:, None])
    rounding_errors = zero_nonfinite(np.abs(np.diff(fits.compute_increases(neighbours), 2)))
    diagnoses.note[rounding_errors.max(axis=1) > _MAX_ROUNDING_ERROR] = _ROUNDING_NOTE
    return diagnoses.set_status(slice(None), Status.NOT_CONVERGED, is_culprit)
