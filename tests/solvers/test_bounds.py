"""The transforms near bounds against their closed forms."""

import jax
import numpy as np
import pytest
import scipy.special
from support import UNOPTIMISED

from mlefit.solvers.bounds import Box, build_model, compute_initial_min_distances, keep_inside
from mlefit.solvers.modified_cholesky import EliminationOrder
from mlefit.solvers.objective import Derivatives

# No bound, a lower one, an upper one, and both.
BOX = Box(np.array([-np.inf, 1, -np.inf, 1]), np.array([np.inf, np.inf, 5, 5]))


@pytest.fixture(autouse=True)
def _use_float64():
    with jax.enable_x64(True), np.errstate(all="ignore"):
        yield


def compute_step(x, gradient, curvature, lower, upper, length):
    point = Derivatives(0.0, gradient[None], -curvature[None, None])
    box = Box(lower[None], upper[None])
    model = build_model(box, EliminationOrder((0,), range(0), True), x[None], point)
    (moved,), is_jump = model.take_step(x[None], length, box)
    return moved, is_jump, model.is_active[0], model.transform.rate[0]


compiled_step = jax.jit(compute_step, compiler_options=UNOPTIMISED)


def take_step(x, gradient, curvature, lower=0.0, upper=np.inf, length=1.0):
    """Return the new `x`, whether it jumped, whether it is active, and its transform's rate."""
    arguments = np.array([x, gradient, curvature, lower, upper, length], float)
    return [result.item() for result in compiled_step(*arguments)]


def test_unbounded_coordinate_takes_the_newton_step():
    assert take_step(2, 3, 4, lower=-np.inf) == [2.75, False, False, 0]


@pytest.mark.parametrize("gradient", [-3, -1e-5, 1e-5, 0.5])
@pytest.mark.parametrize("sign", [1, -1], ids=["lower", "upper"])
def test_bounded_coordinate_takes_the_newton_step_in_its_logarithm(gradient, sign):
    distance, curvature = 2, 4
    log_step = gradient * distance / (curvature * distance**2 - gradient * distance)
    bounds = sorted([0, sign * np.inf])
    x, is_jump, is_active, rate = take_step(sign * distance, sign * gradient, curvature, *bounds)
    assert (is_jump, is_active, rate) == (False, False, sign / distance)
    assert x == pytest.approx(sign * distance * np.exp(log_step), rel=1e-14)


def test_coordinate_that_is_pushed_off_its_bound_moves_linearly():
    assert take_step(1e-9, 3, 4) == [1e-9 + 0.75, False, False, 0]


def test_step_in_the_logarithm_is_limited():
    assert take_step(2, -3, 0, length=64)[0] == pytest.approx(2 * np.exp(-2))


def test_only_a_full_step_with_little_to_gain_jumps_toward_the_bound():
    x, is_jump, _, _ = take_step(0.01, -3, 0)
    assert is_jump and x == pytest.approx(0.01 * 1e-5, rel=1e-6)
    assert not take_step(0.01, -3, 0, length=0.9)[1] and not take_step(1, -3, 0)[1]


@pytest.mark.parametrize(
    ("x", "gradient", "lower", "upper", "expected"),
    [
        (1e-13, -3, 0, np.inf, True),
        (1e-13, 3, 0, np.inf, False),
        (1e-3, -3, 0, np.inf, False),
        (np.nextafter(1e9, 0), 3, 0, 1e9, True),
        (2, 3, 2, 2, True),
    ],
    ids=["reached", "leaving", "not reached", "adjacent float", "equal bounds"],
)
def test_active_set(x, gradient, lower, upper, expected):
    moved, _, is_active, _ = take_step(x, gradient, 4, lower, upper)
    assert is_active == (moved == x) == expected


@pytest.mark.parametrize("xp", [np, jax.numpy])
def test_a_move_stops_short_of_the_bound(xp):
    x = np.full(4, 3.0)
    np.testing.assert_allclose(keep_inside(x - 2, x, BOX, xp), [1, 1.02, 1, 1.02])
    np.testing.assert_allclose(keep_inside(x + 9, x, BOX, xp), [12, 12, 4.98, 4.98])
    adjacent = np.full(4, np.nextafter(1.0, 2))
    assert (np.asarray(keep_inside(adjacent - 1, adjacent, BOX, xp)) > BOX.lower).all()


@pytest.mark.parametrize("xp", [np, jax.numpy])
def test_unconstrain_is_the_logarithm_or_the_logit_and_constrain_inverts_it(xp):
    x = np.full(4, 1.5)
    u = BOX.unconstrain(x, xp=xp)
    np.testing.assert_allclose(u, [1.5, np.log(0.5), np.log(3.5), scipy.special.logit(1 / 8)])
    np.testing.assert_allclose(BOX.constrain(u, xp), x)


def test_margin_keeps_the_logit_finite_on_a_bound():
    assert BOX.unconstrain(np.ones(4), 1e-3, np)[3] == pytest.approx(scipy.special.logit(1e-3))


def test_distances_from_the_nearer_bound():
    x = np.full(4, 4.0)
    assert BOX.compute_distances(x, np).tolist() == [np.inf, 3, 1, 1]
    assert compute_initial_min_distances(x, BOX).tolist() == [0, 3 / 16, 1 / 16, 1 / 16]
