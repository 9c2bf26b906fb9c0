"""The convergence screen, on solutions that are constructed directly."""

from types import SimpleNamespace

import numpy as np
import pytest

from mlefit.diagnostics.convergence import get_initial_options
from mlefit.solvers.bounds import Box
from mlefit.solvers.newton import Solution, Termination
from mlefit.solvers.screen import (
    is_possibly_saturated,
    is_regular,
    is_rounding_dominated,
    is_stable,
)

UNBOUNDED = Box(np.full((1, 2), -np.inf), np.full((1, 2), np.inf))


def make_solution(
    x=(1.0, 2.0),
    gradient=(1e-9, 1e-9),
    curvature=(4.0, 4.0),
    variance=(0.25, 0.25),
    is_active=(False, False),
    termination=Termination.STATIONARY,
):
    """Return a batch of one solution, which by default is regular."""
    derivatives = 0.0, gradient, -np.diag(curvature)
    fields = x, *derivatives, np.diag(variance), 0.0, [], is_active, True, True, 5, termination
    return Solution._make(np.array([field]) for field in fields)


def test_stationary_solution_is_regular():
    assert is_regular(make_solution(), UNBOUNDED).tolist() == [True]


@pytest.mark.parametrize("termination", sorted(set(Termination) - {Termination.STATIONARY}))
def test_other_terminations_fail_the_screen(termination):
    solution = make_solution(termination=termination)
    assert not is_stable(solution) and not is_regular(solution, UNBOUNDED)


@pytest.mark.parametrize(
    ("inflation", "expected"),
    [(0.8, True), (0.95, False), (1e8, False), (1e10, True), (np.nan, True)],
)
def test_variance_inflation_must_be_in_range(inflation, expected):
    solution = make_solution(variance=(0.25, 0.25 * inflation))
    assert is_rounding_dominated(solution).tolist() == [[False, expected]]
    assert is_regular(solution, UNBOUNDED).tolist() == [not expected]


@pytest.mark.parametrize(("estimate", "expected"), [(1e11, False), (1e14, True)])
def test_standard_error_must_span_many_floats(estimate, expected):
    assert is_rounding_dominated(make_solution(x=(estimate, 2.0))).tolist() == [[expected, False]]


@pytest.mark.parametrize(
    ("estimate", "gradient", "expected"),
    [(0.01, 0.0, True), (0.01, 1e-300, False), (1.0, 0.0, False)],
)
def test_saturation_needs_a_zero_gradient_and_a_small_z_score(estimate, gradient, expected):
    solution = make_solution(x=(estimate, 2.0), gradient=(gradient, 0.0))
    assert is_possibly_saturated(solution).tolist() == [[expected, False]]
    assert is_regular(solution, UNBOUNDED).tolist() == [not expected]


@pytest.mark.parametrize(("upper", "expected"), [(np.inf, False), (1.0, True)])
def test_active_bound_fails_the_screen_unless_the_bounds_are_equal(upper, expected):
    solution = make_solution(variance=(0.0, 0.25), is_active=(True, False))
    box = Box(np.array([[1.0, -np.inf]]), np.array([[upper, np.inf]]))
    assert is_stable(solution)
    assert is_regular(solution, box).tolist() == [expected]


def test_fits_of_a_batch_are_screened_independently():
    variances = [(0.25, 0.25), (0.25, 1e12), (0.25, 0.25), (1e12, 1e12)]
    solutions = [make_solution(variance=variance) for variance in variances]
    batch = Solution._make(map(np.concatenate, zip(*solutions)))
    assert is_regular(batch, UNBOUNDED).tolist() == [True, False, True, False]


@pytest.mark.parametrize(
    ("is_regression", "max_steps", "expected"), [(False, 500, 60), (True, 500, 40), (True, 3, 3)]
)
def test_initial_step_count_is_capped(is_regression, max_steps, expected):
    evaluator = SimpleNamespace(is_nonlinear_regression=is_regression)
    assert get_initial_options(evaluator, 1e-8, max_steps).max_steps == expected
