"""Each diagnostic test and fallback solver on closed-form functions, with no model and no data."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from mlefit.backends.protocol import WhitenedDerivatives
from mlefit.diagnostics.boundary import detect_boundary
from mlefit.diagnostics.divergence import detect_divergence, detect_saturation, detect_unbounded
from mlefit.diagnostics.fit_batch import UNDECIDED, FitBatch, replace_rows, take_rows
from mlefit.diagnostics.identifiability import classify_stationary_point, confirm_maximum
from mlefit.diagnostics.levenberg_marquardt import run_levenberg_marquardt
from mlefit.diagnostics.nonsmooth import detect_nonsmooth
from mlefit.diagnostics.pipeline import diagnose_fits
from mlefit.diagnostics.restarts import run_restarts
from mlefit.diagnostics.start_sampling import sample_starts
from mlefit.solvers.bounds import Box
from mlefit.solvers.modified_cholesky import EliminationOrder
from mlefit.solvers.newton import Solution, maximise_from_host
from mlefit.solvers.objective import Derivatives
from mlefit.solvers.screen import is_regular
from mlefit.status import Status

# Every function has two parameters, so that the solver is compiled once.
ORDER = EliminationOrder((0, 1), range(0), True)
FIRST_POSITIVE = (0.0, -np.inf)


class FunctionEvaluator:
    """The part of `Evaluator` that the diagnostics use, for `function(a, b)` on every dataset."""

    is_nonlinear_regression = False

    def __init__(self, function):
        def differentiate(x, basis):
            def evaluate(z):
                return function(*(x + basis @ z))

            origin = jnp.zeros(2)
            return Derivatives(*jax.value_and_grad(evaluate)(origin), jax.hessian(evaluate)(origin))

        self._differentiate = jax.jit(differentiate)

    def solve(self, indices, x, box, options, sign=1.0):
        def evaluate(point):
            derivatives = self._differentiate(point, np.eye(2))
            return Derivatives._make(sign * np.asarray(part) for part in derivatives)

        def solve_one(start, lower, upper):
            return maximise_from_host(evaluate, start, Box(lower, upper), 100, options, ORDER)

        # The solution of a placeholder request gives an empty batch its shapes.
        requests = list(zip(x, *box)) or [np.ones((3, 2))]
        solutions = [solve_one(*request) for request in requests]
        return Solution._make(np.array(field)[: len(x)] for field in zip(*solutions))

    def compute_values(self, indices, x):
        return np.array([self._differentiate(point, np.eye(2)).value for point in x])

    def evaluate_in_basis(self, indices, x, basis):
        value, gradient, hessian = map(np.array, zip(*map(self._differentiate, x, basis)))
        return WhitenedDerivatives(value, gradient, hessian, -hessian)

    def find_overflows(self, indices, x):
        return np.zeros(len(x), bool)

    def with_forward_mode(self, has_value=True):
        return None


@pytest.fixture(autouse=True)
def _use_library_settings():
    with jax.enable_x64(True), np.errstate(all="ignore"):
        yield


def solve_function(function, start, lower=-np.inf, upper=np.inf, max_steps=500):
    """Return the fits of `function` after Newton's method, one for each row of `start`."""
    start = np.atleast_2d(start).astype(float)
    box = Box(np.full(start.shape, lower, float), np.full(start.shape, upper, float))
    evaluator, indices = FunctionEvaluator(function), np.arange(len(start))
    return FitBatch(evaluator, indices, start, box, None, 1e-10, max_steps).solve_from(start)


def assert_diagnosis(diagnoses, status, culprits=()):
    assert diagnoses.status.tolist() == [status]
    assert np.flatnonzero(diagnoses.culprit_directions[0].any(axis=0)).tolist() == list(culprits)


def parabola_loglik(a, b):
    return -((a - 1) ** 2) - (b - 2) ** 2


def separated_loglik(a, b):
    return -jnp.logaddexp(0.0, -a) - (b - 2) ** 2


def bimodal_loglik(a, b):
    return jnp.logaddexp(-((a + 4) ** 2), 1 - (a - 4) ** 2) - (b - 2) ** 2


def test_regular_maximum_passes_no_test_for_an_irregularity():
    fits = solve_function(parabola_loglik, [3, 3])
    for test in (detect_boundary, detect_divergence, detect_saturation, detect_unbounded):
        assert_diagnosis(test(fits), UNDECIDED)
    assert_diagnosis(detect_nonsmooth(fits), UNDECIDED)
    assert_diagnosis(confirm_maximum(fits), Status.CONVERGED)


def test_boundary_estimate_is_the_bound_itself():
    diagnoses = detect_boundary(solve_function(parabola_loglik, [3, 3], lower=(1.5, -np.inf)))
    assert_diagnosis(diagnoses, Status.BOUNDARY)
    assert diagnoses.is_bound_estimate.tolist() == [[True, False]]
    assert diagnoses.estimates.tolist() == [[1.5, pytest.approx(2)]]


def test_bound_on_a_ridge_is_not_identified():
    fits = solve_function(lambda a, b: -((a + b) ** 2), [1, 1], lower=FIRST_POSITIVE)
    # With `a` on its bound, `b` alone has a regular maximum.
    fits = fits.resume_from(np.array([[1e-30, 1.0]]), np.array([[True, False]]))
    fits = fits.with_solution(fits.solution._replace(gradient=np.array([[-1e-30, 0.0]])))
    assert_diagnosis(detect_boundary(fits), Status.NOT_IDENTIFIED, [0, 1])


def test_separation_has_no_finite_maximum():
    diagnoses = detect_divergence(solve_function(separated_loglik, [0, 0]))
    assert_diagnosis(diagnoses, Status.NO_FINITE_MAXIMUM, [0])
    assert diagnoses.estimates[0, 1] == pytest.approx(2)


def test_distant_maximum_is_not_separation():
    fits = solve_function(lambda a, b: separated_loglik(a, b) - 1e-9 * a, [0, 0])
    assert not is_regular(fits.solution, fits.box)
    diagnoses = detect_divergence(fits)
    assert_diagnosis(diagnoses, Status.CONVERGED)
    assert diagnoses.estimates[0, 0] == pytest.approx(np.log(1e9), rel=1e-3)


def test_saturated_parameter_has_no_finite_maximum():
    fits = solve_function(separated_loglik, [800, 0])
    assert_diagnosis(detect_saturation(fits), Status.NO_FINITE_MAXIMUM, [0])


def test_unused_parameter_is_not_saturated():
    fits = solve_function(lambda a, b: -((b - 2) ** 2), [800, 0])
    assert_diagnosis(detect_saturation(fits), UNDECIDED)
    assert_diagnosis(diagnose_fits(fits), Status.NOT_IDENTIFIED, [0])


@pytest.mark.parametrize(
    "function",
    [lambda a, b: -jnp.log(a) - b**2, lambda a, b: 2 * a - b**2],
    ids=["pole", "linear"],
)
def test_unbounded_function_is_detected(function):
    fits = solve_function(function, [1, 1], lower=FIRST_POSITIVE)
    assert_diagnosis(detect_unbounded(fits), Status.UNBOUNDED, [0])


@pytest.mark.parametrize("combine", [jnp.add, jnp.multiply], ids=["straight", "curved"])
def test_ridge_is_not_identified(combine):
    fits = solve_function(lambda a, b: -((combine(a, b) - 3) ** 2), [1, 1.5])
    assert_diagnosis(classify_stationary_point(fits), Status.NOT_IDENTIFIED, [0, 1])


def test_saddle_is_escaped():
    fits = solve_function(lambda a, b: a**2 - a**4 - b**2, [0, 0])
    assert fits.x.tolist() == [[0, 0]]
    assert classify_stationary_point(fits).fits.value == pytest.approx(0.25)
    diagnoses = diagnose_fits(fits)
    assert_diagnosis(diagnoses, Status.CONVERGED)
    np.testing.assert_allclose(np.abs(diagnoses.estimates), [[0.5**0.5, 0]], atol=1e-8)


def test_ill_conditioned_maximum_gets_an_accurate_covariance():
    scale = 1e-8  # The Hessian's condition number is 1e16, so it is singular in float64.
    fits = solve_function(lambda a, b: -((a + b) ** 2 + (scale * (a - b)) ** 2) / 2, [1, 2])
    assert not is_regular(fits.solution, fits.box)
    diagnoses = classify_stationary_point(fits)
    assert_diagnosis(diagnoses, Status.CONVERGED)
    expected = np.array([[[1, -1], [-1, 1]]]) / (2 * scale) ** 2
    np.testing.assert_allclose(diagnoses.fits.solution.covariance, expected, rtol=1e-6)


@pytest.mark.parametrize(
    "function",
    [lambda a: -jnp.abs(a - 1.3), lambda a: jnp.where(a >= 1.3, -a, -jnp.inf)],
    ids=["kink", "edge"],
)
def test_nonsmooth_maximum_is_located(function):
    fits = solve_function(lambda a, b: function(a) - (b - 2) ** 2, [3, 3])
    diagnoses = detect_nonsmooth(fits)
    assert_diagnosis(diagnoses, Status.NONSMOOTH, [0])
    np.testing.assert_allclose(diagnoses.estimates, [[1.3, 2]], rtol=1e-9)


@pytest.mark.parametrize("is_relative", [True, False])
def test_levenberg_marquardt_follows_a_curved_valley(is_relative):
    fits = solve_function(
        lambda a, b: -((1 - a) ** 2) - 100 * (b - a**2) ** 2, [[-1.2, 1], [3, -2]]
    )
    fits = fits.evaluate_at(fits.start)
    # The closing run of Newton's method is disabled, so that it cannot do the work.
    solve = fits.evaluator.solve
    fits.evaluator.solve = lambda i, x, box, options: solve(
        i, x, box, options._replace(max_steps=0)
    )
    np.testing.assert_allclose(run_levenberg_marquardt(fits, is_relative).x, 1, rtol=1e-6)


def test_negated_function_gets_a_note():
    diagnoses = diagnose_fits(solve_function(lambda a, b: -parabola_loglik(a, b), [3, 3]))
    assert diagnoses.status[0] == Status.UNBOUNDED
    assert "negative log-likelihood" in diagnoses.note[0]


def test_exhausted_step_budget_names_the_unconverged_parameter():
    fits = solve_function(lambda a, b: -jnp.cosh(a) - b**2, [5, 0], max_steps=1)
    assert_diagnosis(diagnose_fits(fits), Status.NOT_CONVERGED, [0])


def test_fits_of_a_batch_are_diagnosed_independently():
    def function(a, b):
        return jnp.log(a - 1) - a - (b - 2) ** 2

    # The second start is just outside the support, and the third has no support within its box.
    starts, upper = [[3, 0], [0.9, 0], [-1, 0]], [[np.inf] * 2, [np.inf] * 2, [0, np.inf]]
    diagnoses = diagnose_fits(solve_function(function, starts, upper=upper))
    assert diagnoses.status.tolist() == [Status.CONVERGED, Status.CONVERGED, Status.INVALID_START]
    np.testing.assert_allclose(diagnoses.estimates[:2], 2)
    assert "not finite at the start" in diagnoses.note[2]


def test_restarts_keep_the_best_maximum_and_count_the_starts():
    fits = solve_function(bimodal_loglik, [[-3, 1], [3, 1]])
    np.testing.assert_allclose(fits.x[:, 0], [-4, 4])
    diagnoses, maxima = run_restarts(fits, 20, 0)
    np.testing.assert_allclose(diagnoses.estimates, [[4, 2], [4, 2]])
    for table in maxima:
        np.testing.assert_allclose(table[:2, [0, 2, 3]], [[1, 4, 2], [0, -4, 2]], atol=1e-9)
        assert table[:2, 1].sum() == 21 and np.isnan(table[2:]).all()


@pytest.mark.parametrize(("lower", "upper"), [(0, np.inf), (-np.inf, 2), (0, 2), (-np.inf, np.inf)])
def test_sampled_starts_respect_bounds_and_fixed_parameters(lower, upper, rng):
    fits = solve_function(parabola_loglik, [1, 5], (lower, 5), (upper, 5))
    starts = sample_starts(fits, np.zeros((1, 2)), 3 * rng.normal(size=(50, 2)))
    assert ((lower < starts[:, 0]) & (starts[:, 0] < upper)).all()
    assert len(set(starts[:, 0])) == 50 and set(starts[:, 1]) == {5}


def test_keep_best_ignores_failed_and_marginal_trials():
    fits = solve_function(lambda a, b: parabola_loglik(a, b) + 0 * jnp.log(a), [[3, 2], [3, 2]])
    fits = fits.evaluate_at(fits.start)
    trials = fits.repeat_each(2).evaluate_at(np.array([[2, 2], [1.5, 2], [-0.1, 2], [2.99, 2]]))
    assert fits.keep_best(trials, margin=0.1).x[:, 0].tolist() == [1.5, 3]


def test_rows_are_taken_and_replaced_without_modifying_the_input():
    box = Box(np.arange(3.0), np.arange(3.0) + 10)
    result = replace_rows(box, np.array([0]), take_rows(box, np.array([False, False, True])))
    assert (result.lower.tolist(), result.upper.tolist()) == ([2, 1, 2], [12, 11, 12])
    assert box.lower.tolist() == [0, 1, 2]


@pytest.mark.parametrize(("index", "shape"), [(0, (50_000,)), (np.zeros(3, int), (3, 50_000))])
def test_one_large_row_is_taken_as_a_view(index, shape):
    array = np.zeros((1, 50_000))
    rows = take_rows(Box(array, array), index).lower
    assert rows.shape == shape and np.shares_memory(rows, array)
