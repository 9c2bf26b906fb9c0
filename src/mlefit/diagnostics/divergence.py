"""Detect a log-likelihood whose supremum is at infinity, or is infinite.

Evidence of no finite maximum: the increases shrink, but the value keeps increasing along Newton's
direction and further steps reach no maximum; or a parameter has an effect on one side only.
Evidence of an unbounded one: a curvature or an estimate has diverged, and each decade of distance
changes the value by the same amount.
"""

import numpy as np
from numpy.linalg import diagonal

from ..linalg import make_diagonal
from ..solvers.newton import Solution, SolverOptions, Termination
from ..solvers.screen import MIN_FLOAT_SPACINGS, is_possibly_saturated, is_regular, is_stable
from ..status import Status
from .asymptotes import MAX_DECREMENT, compute_effects, detect_asymptote, has_one_flat_parameter
from .fit_batch import Diagnoses, FitBatch, take_rows
from .profile_limits import follow_profiles
from .whitening import find_null_parameters, zero_nonfinite

# Enough to reach any finite maximum that float64 can distinguish from one at infinity.
_EXTRA_STEPS = 30
_MIN_DECREMENT = 1e-10  # of a fit that has not reached its supremum
_MIN_VARIANCE_GROWTH = 0.5
_MIN_CHANGE = 1e-3
_MIN_BOUND_DISTANCE = 1e-4  # of a regular maximum, in standard errors
# A curvature or value, and an estimate, that has grown by these factors has diverged.
_MAX_GROWTH, _MAX_ESTIMATE_GROWTH = 1e14, 1e8
# In multiples of the estimate. The value must be lower after the first, and equal after the others.
_RAY_STEPS = np.array([-1.0, -0.1, 1.0, 3.0, 100.0])
_DECADES = np.array([1e2, 1e4, 1e6])
_EXACT_FIT_NOTE = "The model fits the data exactly, and the log-likelihood has no upper bound."


def detect_divergence(fits: FitBatch) -> Diagnoses:
    """Detect estimates that tend to a limit with a finite supremum, as under separation."""
    solution, is_unsettled = fits.solution, _is_unsettled(fits)
    is_near = (solution.decrement < MAX_DECREMENT) & is_unsettled
    diagnoses = Diagnoses(fits).run_test(detect_asymptote, is_near)
    diagnoses.run_test(_follow_escape, is_near)
    is_unfinished = (solution.termination == Termination.MAX_STEPS) & (solution.decrement < 1.0)
    return diagnoses.run_test(follow_profiles, is_unfinished & is_unsettled & ~is_near)


def _is_unsettled(fits: FitBatch) -> np.ndarray:
    """Return the fits that are not stable, or whose gradient may vanish only by rounding."""
    solution, distance = fits.solution, fits.box.compute_distances(fits.x, np)
    is_suspect = distance**2 < _MIN_BOUND_DISTANCE**2 * diagonal(solution.covariance)
    if not solution.gradient.all():
        is_suspect |= is_possibly_saturated(solution) & ~fits.is_on_bound.any(axis=1)[:, None]
    return ~is_stable(solution) | (is_suspect & ~solution.is_active).any(axis=1)


def _follow_escape(fits: FitBatch) -> Diagnoses:
    """Take more Newton steps, and follow a profile where those reach no supremum or maximum.

    They make little progress along a curved ridge, and none once terms cancel.
    """
    diagnoses = Diagnoses(fits).run_test(_follow_newton_direction, ~is_stable(fits.solution))
    solution = diagnoses.fits.solution
    is_pending = has_one_flat_parameter(fits) | (fits.solution.decrement > _MIN_DECREMENT)
    is_pending &= diagnoses.is_undecided | (solution.decrement > _MIN_DECREMENT)
    if len(i := np.flatnonzero(is_pending & _is_unsettled(diagnoses.fits))):
        followed = follow_profiles(fits[i])
        is_better = ~followed.is_undecided | (followed.fits.value > solution.value[i])
        diagnoses[i[is_better]] = followed[is_better]
    return diagnoses


def _follow_newton_direction(fits: FitBatch) -> Diagnoses:
    """Test whether the value increases toward an asymptote along each fit's Newton step."""
    old, decrement = fits.solution, fits.solution.decrement
    step = np.matvec(old.covariance, old.gradient)
    resumed = fits.resume_from(old.x, options=SolverOptions(fits.tol, _EXTRA_STEPS, _EXTRA_STEPS))
    new, is_maximum = resumed.solution, _is_maximum_along(resumed, step)
    near = fits.evaluate_at(fits.clip_to_box(old.x + 2 * step)).solution
    near_increase, increase = near.value - old.value, new.value - old.value
    far_increase = fits.compute_increases((old.x + 8 * step)[:, None])[:, 0]
    # At a regular maximum, two steps add nothing to the value and eight subtract 24 decrements.
    is_monotone = (near_increase > 0.3 * decrement) & (near_increase > fits.noise)
    is_monotone &= far_increase > near_increase - 0.1 * decrement
    is_monotone &= far_increase < 2.5 * near_increase
    # Further out, rounding error in the value may look like an increase, or even like a maximum.
    is_credible = new.is_definite & (increase < 1.5 * np.maximum(far_increase, decrement))

    # Newton's first direction may not be the final one, so extrapolate the resumed path too.
    beyond = new.x[:, None] + np.array([[1.0], [3.0]]) * (new.x - old.x)[:, None]
    is_asymptote = new.is_definite & (new.decrement < 1e-6 * decrement)
    is_asymptote &= (increase / decrement > 0.3) & (increase / decrement < 10)
    is_asymptote &= resumed.compute_increases(beyond).min(axis=1) > -1e-3 * decrement
    is_credible |= is_asymptote

    growth = np.where(is_credible[:, None, None], new.covariance, near.covariance) - old.covariance
    is_growing = diagonal(growth) > _MIN_VARIANCE_GROWTH * diagonal(old.covariance)
    is_growing &= ~old.is_active
    is_divergent = (is_monotone | is_asymptote) & ~is_maximum
    is_divergent &= (is_growing & np.isinf(fits.get_bound_along(step))).any(axis=1)
    directions = growth * (is_growing[:, :, None] & is_growing[:, None, :])
    directions += make_diagonal(find_null_parameters(fits, where=is_divergent & ~old.is_definite))
    is_accepted = is_credible | ~is_divergent
    diagnoses = Diagnoses(fits.replace_solutions(is_accepted, take_rows(new, is_accepted)))
    diagnoses.set_status(is_maximum & is_regular(new, fits.box), Status.CONVERGED)
    return diagnoses.set_status(is_divergent, Status.NO_FINITE_MAXIMUM, directions)


def _is_maximum_along(fits: FitBatch, step: np.ndarray) -> np.ndarray:
    """Test the Hessian along `step` against gradients, which resolve more than values do."""
    is_maximum, lengths = ~_is_unsettled(fits), np.array([-0.1, -0.01, 0.01, 0.1])
    probes = fits[is_maximum].repeat_each(len(lengths))
    moves = (lengths[:, None] * step[is_maximum, None]).reshape(probes.x.shape)
    moves *= ~probes.solution.is_active
    moved = probes.evaluate_at(probes.clip_to_box(probes.x + moves))
    actual = ((moved.solution.gradient - probes.solution.gradient) * moves).sum(axis=1)
    predicted = (np.matvec(probes.solution.hessian, moves) * moves).sum(axis=1)
    is_maximum[is_maximum] = (np.abs(actual / predicted - 1) < 0.3).reshape(-1, len(lengths)).all(1)
    return is_maximum & ~is_possibly_saturated(fits.solution).any(axis=1)


def detect_saturation(fits: FitBatch) -> Diagnoses:
    """Detect a parameter that has no effect at its estimate or beyond, but has one further in."""
    solution, x = fits.solution, fits.x
    scale = np.maximum(np.abs(x), np.abs(x - fits.start))
    is_flat = (compute_effects(fits, scale) < fits.noise[:, None]) & ~solution.is_active & (x != 0)
    is_flat &= (solution.decrement < MAX_DECREMENT)[:, None]
    i, j = np.nonzero(is_flat)
    probes, values = fits[i], np.stack([x + 3 * np.sign(x) * scale, fits.start, 0 * x], axis=-1)
    increases = probes.compute_increases(probes.vary_parameter(j, values[i, j]))
    is_saturated = is_flat & np.isinf(fits.get_bound_along(x))
    is_saturated[i, j] &= np.abs(increases[:, 0]) < probes.noise
    is_saturated[i, j] &= increases.min(axis=1) < -_MIN_CHANGE
    is_saturated[i[increases.max(axis=1) > _MIN_CHANGE]] = False
    is_divergent = is_saturated.any(axis=1)
    is_culprit = is_saturated | find_null_parameters(fits, where=is_divergent)
    return Diagnoses(fits).set_status(is_divergent, Status.NO_FINITE_MAXIMUM, is_culprit)


def detect_joint_saturation(fits: FitBatch) -> Diagnoses:
    """Detect a value that has reached its supremum on the ray through the estimate.

    That is complete separation, once the solver has passed the point where rounding hides the gain.
    """
    is_free = ~fits.is_fixed
    is_flat = compute_effects(fits, np.abs(fits.x)) < MAX_DECREMENT
    is_saturated = ((is_flat & np.isinf(fits.get_bound_along(fits.x))) | ~is_free).all(axis=1)
    probes, ray = fits[is_saturated], (fits.x * is_free)[is_saturated, None]
    increases = probes.compute_increases(probes.x[:, None] + _RAY_STEPS[:, None] * ray)
    is_constant = (np.abs(increases[:, 1:]) < probes.noise[:, None]).all(axis=1)
    is_saturated[is_saturated] = is_constant & (increases[:, 0] < -_MIN_CHANGE)
    # Where single parameters suffice, they alone are the culprits.
    diagnoses = Diagnoses(fits).run_test(detect_saturation, is_saturated)
    is_saturated &= diagnoses.is_undecided
    return diagnoses.set_status(is_saturated, Status.NO_FINITE_MAXIMUM, is_free)


def is_unresolved(solution: Solution) -> np.ndarray:
    """Return the parameters in which the peak is only a few floats wide."""
    resolution = MIN_FLOAT_SPACINGS * np.finfo(float).eps * solution.x
    return np.abs(diagonal(solution.hessian)) * resolution**2 > 1


def detect_unbounded(fits: FitBatch) -> Diagnoses:
    """Detect a value that kept increasing until float64 ran out of precision or range."""
    solution, initial = fits.solution, fits.evaluate_at(fits.start).solution
    curvature, initial_curvature = (np.abs(diagonal(s.hessian)) for s in (solution, initial))
    is_free = fits.box.lower < fits.box.upper
    has_grown = (curvature > _MAX_GROWTH * initial_curvature) & (initial_curvature != 0)
    is_sharp = is_free & (has_grown | is_unresolved(solution))
    is_interior = (solution.decrement < MAX_DECREMENT) & solution.is_definite
    is_interior &= ~fits.is_on_bound.any(axis=1)
    is_tested = is_free & (is_sharp.any(axis=1) & ~is_interior)[:, None]
    is_pole = _find_poles(fits, np.where(is_sharp, curvature**-0.5, 0.0), is_tested)

    growth = np.abs(fits.x) / np.where(fits.start == 0, 1.0, np.abs(fits.start))
    is_large = is_free & (growth > _MAX_ESTIMATE_GROWTH)
    is_small = (growth < 1 / _MAX_ESTIMATE_GROWTH) & (np.abs(solution.gradient * fits.x) > 0.1)
    is_extreme = is_large | (is_free & is_small)
    has_huge_value = fits.value - initial.value > _MAX_GROWTH * (1 + np.abs(initial.value))
    is_unbounded = is_large.any(axis=1) & ~has_huge_value
    is_unbounded[is_unbounded] = _is_profile_logarithmic(fits[is_unbounded], growth[is_unbounded])
    is_unbounded |= has_huge_value

    is_culprit = np.where(is_extreme.any(axis=1, keepdims=True), is_extreme, is_free)
    diagnoses = Diagnoses(fits).set_status(is_unbounded, Status.UNBOUNDED, is_culprit)
    has_pole = is_pole.any(axis=1) & ~has_huge_value
    diagnoses.set_status(has_pole, Status.UNBOUNDED, is_pole)
    # With more coefficients than rows the fit is exact too, but the redundancy is the cause.
    is_null = find_null_parameters(fits, where=has_pole) & (curvature > 0) & ~is_pole
    is_redundant = is_null.sum(axis=1) > 1
    diagnoses.note[is_redundant] = _EXACT_FIT_NOTE
    return diagnoses.set_status(is_redundant, Status.NOT_IDENTIFIED, is_free)


def _is_linear_decrease(values: np.ndarray) -> np.ndarray:
    """Return whether the three values in each row decrease by clear and nearly equal amounts."""
    first, second = -np.diff(values).T
    return (first > 0.1) & (np.abs(second - first) < 0.3 * first)


def _find_poles(fits: FitBatch, width: np.ndarray, is_tested: np.ndarray) -> np.ndarray:
    """Return where the value is linear in the log of the distance, in units of a peak's `width`.

    A parameter of zero `width` may be a log scale, and so is tested for linearity in itself.
    """

    def test_linearity(where: np.ndarray, unit: np.ndarray, multiples: np.ndarray) -> np.ndarray:
        i, j = np.nonzero(where)
        probes, is_linear = fits[i], np.zeros_like(where)
        x = probes.vary_parameter(j, fits.x[i, j, None] + unit[i, j, None] * multiples)
        is_linear[i, j] = _is_linear_decrease(probes.compute_increases(x))
        return is_linear

    is_pole = test_linearity(is_tested & (width != 0), zero_nonfinite(width), _DECADES)
    is_pole |= test_linearity(is_tested & (width != 0) & ~is_pole, zero_nonfinite(width), -_DECADES)
    # A parameter that has a width, and is itself linear, is at an edge of the support.
    is_remaining = is_tested & (width == 0) & ~is_pole.any(axis=1, keepdims=True)
    return is_pole | test_linearity(is_remaining, fits.start - fits.x, np.array([0.1, 0.2, 0.3]))


def _is_profile_logarithmic(fits: FitBatch, growth: np.ndarray) -> np.ndarray:
    """Return whether the profile of the parameter of largest `growth` is linear in its log."""
    probes, growth = fits.repeat_each(3), growth.repeat(3, axis=0)
    factor = np.tile(10 * _DECADES, len(fits))[:, None]
    factor = np.select([growth > _DECADES[-1], growth < 1 / _DECADES[-1]], [1 / factor, factor], 1)
    profile = probes.profile_parameter(probes.x * factor, growth.argmax(axis=1))
    return _is_linear_decrease(profile.value.reshape(-1, 3))
