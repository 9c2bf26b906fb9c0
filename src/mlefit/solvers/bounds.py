"""Bounds on the coordinates, and the quadratic model of the log-likelihood within them.

A step d moves a bounded coordinate by expm1(rate * d) / rate, where 1 / rate is its signed distance
from a bound. That is a straight line in the logarithm of the distance. So no trial leaves the box,
and a scale can cross many orders of magnitude, while derivatives, convergence tests and standard
errors all stay in the coordinate's own units. The transform adds -gradient * rate to the curvature.
"""

from types import ModuleType
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .modified_cholesky import EliminationOrder, factorise, get_diagonal, matvec
from .objective import Derivatives

# A bound is active once moving the rest of the way would gain less than this.
MIN_GAIN = 1e-11
# The distance from a bound changes by a factor of at most exp(this) in an ordinary step.
_MAX_LOG_STEP = 2.0
# Where the maximum seems to be on a bound and this little is left to gain, jump toward it.
_MAX_JUMP_GAIN = 0.05
# The Newton step in the logarithm is -1 toward a maximum on the bound, or -1/2 with no slope there.
# These limits surround and separate the two.
_JUMP_LOG_STEPS = -1.5, -0.75, -0.45
# Near a limiting model, rounding error grows as the gain shrinks. So a jump leaves this much to
# gain, and a fraction within these limits, of which the lower keeps its result verifiable.
_GAIN_AFTER_JUMP, _JUMP_FRACTIONS = 0.5 * MIN_GAIN, (1e-5, 0.01)
# The fraction of the curvature that the transform may remove, and of what it adds that must remain.
_CURVATURE_FRACTION = 0.7
# A marginal likelihood approaches a bound by at most this factor at a time: nearer may be noise.
MAX_APPROACH_FACTOR = 16.0
_EPS = float(np.finfo(float).eps)


class Box[Values: np.ndarray | Array](NamedTuple):
    """The bounds of each coordinate. Equal bounds fix it."""

    lower: Values
    upper: Values

    def compute_distances(self, x: Values, xp: ModuleType = jnp) -> Values:
        """Return the distance of each coordinate of `x` from its nearer bound."""
        return xp.minimum(x - self.lower, self.upper - x)

    def unconstrain(self, x: Values, margin: float = 0.0, xp: ModuleType = jnp) -> Values:
        """Return the log of `x` at one bound, or its logit between two, `margin` away from them."""
        lower, upper, has_lower, has_upper = *self, *map(xp.isfinite, self)
        ratio = xp.clip(xp.nan_to_num((x - lower) / (upper - lower)), margin, 1 - margin)
        log = xp.where(has_lower, xp.log(x - lower), xp.where(has_upper, xp.log(upper - x), x))
        return xp.where(has_lower & has_upper, xp.log(ratio / (1 - ratio)), log)

    def constrain(self, u: Values, xp: ModuleType = jnp) -> Values:
        """Invert `unconstrain`."""
        has_lower, has_upper = map(xp.isfinite, self)
        lower, upper = xp.where(has_lower, self.lower, 0.0), xp.where(has_upper, self.upper, 0.0)
        distance = xp.exp(xp.where(has_lower ^ has_upper, u, 0.0))
        one_sided = xp.where(has_lower, lower + distance, xp.where(has_upper, upper - distance, u))
        ratio = lax.logistic(u) if xp is jnp else 1 / (1 + xp.exp(-u))
        return xp.where(has_lower & has_upper, lower + (upper - lower) * ratio, one_sided)


def compute_initial_min_distances(x: np.ndarray, box: Box) -> np.ndarray:
    """Return how near to each bound the marginal likelihood may go at first, from the start `x`."""
    return np.nan_to_num(box.compute_distances(x, np) / MAX_APPROACH_FACTOR, posinf=0.0)


def keep_inside[A: (np.ndarray, Array)](trial: A, x: A, box: Box, xp: ModuleType = jnp) -> A:
    """Stop the move from `x` to `trial` short of any bound, where derivatives may be NaN."""
    for bound, crosses in ((box.lower, trial <= box.lower), (box.upper, trial >= box.upper)):
        if xp is jnp or crosses.any():
            # 1% of a distance of a few floats would round to 0, and the move would never end.
            distance = xp.abs(x - bound)
            offset = xp.sign(x - bound) * xp.clip(_EPS * xp.abs(bound), 0.01 * distance, distance)
            nearer = bound + offset
            trial = xp.where(crosses, xp.where(xp.abs(nearer - bound) > 0.0, nearer, x), trial)
    return trial


class BoundTransform(NamedTuple):
    rate: Array  # 0 where the coordinate is unbounded or active
    gain: Array  # that the slope predicts on the way to the bound, or infinity


class QuadraticModel(NamedTuple):
    root: Array  # its rows are conjugate directions, each one standard error long
    whitened_gradient: Array  # along those directions
    transform: BoundTransform | None  # None if no coordinate has a bound
    is_active: Array
    is_definite: Array

    @property
    def step(self) -> Array:
        return matvec(self.root.T, self.whitened_gradient)

    @property
    def pivots(self) -> Array:
        return get_diagonal(self.root)

    def take_step(self, x: Array, length: Array, box: Box) -> tuple[Array, Array]:
        """Return `x` after `length` Newton steps, and whether it jumps toward a bound."""
        step = length * self.step
        if self.transform is None:
            return x + step, jnp.array(False)
        rate, gain = self.transform
        step /= jnp.maximum(1.0, jnp.abs(rate * step).max() / _MAX_LOG_STEP)
        log_step = rate * step
        lowest, middle, highest = _JUMP_LOG_STEPS
        is_jump = (length == 1.0) & (gain < _MAX_JUMP_GAIN)
        is_jump &= (log_step > lowest) & (log_step < highest)
        fraction = jnp.clip(_GAIN_AFTER_JUMP / gain, *_JUMP_FRACTIONS)
        fraction = jnp.where(log_step < middle, fraction, jnp.sqrt(fraction))
        factor = jnp.where(is_jump, fraction, jnp.exp(log_step))
        # Below 1e-4, two terms of expm1's series are more accurate than exp(log_step) - 1.
        series, exact = step * (1.0 + log_step / 2), (factor - 1.0) / rate
        trial = x + jnp.where(jnp.abs(log_step) < 1e-4, series, exact)
        return keep_inside(trial, x, box), is_jump.any()


def build_model(box: Box, order: EliminationOrder, x: Array, point: Derivatives) -> QuadraticModel:
    """Factorise the transformed Hessian of `point` at `x`, with the active coordinates fixed."""
    gradient, curvature = point.gradient, -get_diagonal(point.hessian)
    is_active, transform, is_convex = box.lower == box.upper, None, jnp.array(False)
    if order.has_bounds:
        is_active, transform = _find_active_set(x, gradient, curvature, box)
        added = jnp.where(is_active, 0.0, -gradient * transform.rate)
        curvature += added
        is_convex = ((curvature < -jnp.abs(added)) & ~is_active).any()
        # A scale that is far too large is nearly linear in its logarithm, and would overshoot.
        clamped = jnp.maximum(_CURVATURE_FRACTION * added, jnp.abs(curvature))
        curvature = jnp.where(added > 0.0, clamped, curvature)
    gradient, curvature = jnp.where(is_active, 0.0, gradient), jnp.where(is_active, 1.0, curvature)

    coupled = jnp.where(is_active[:, None] | is_active[None, :], 0.0, -point.hessian)
    matrix = jnp.where(jnp.eye(len(x), dtype=bool), curvature[:, None], coupled)
    # With no curvature at all, only the coordinate's magnitude suggests a scale.
    guess = jnp.where(gradient != 0.0, jnp.abs(gradient / jnp.where(x == 0.0, 1.0, x)), 1.0)
    fallback = jnp.where(curvature == 0.0, guess, jnp.abs(curvature))
    root, is_definite = factorise(matrix, fallback, order)
    is_definite &= ~is_convex
    return QuadraticModel(root, matvec(root, gradient), transform, is_active, is_definite)


def _find_active_set(
    x: Array, gradient: Array, curvature: Array, box: Box
) -> tuple[Array, BoundTransform]:
    """Return which coordinates of `x` are fixed or on a bound, and the transform of the others."""
    is_rising, slope = gradient > 0.0, jnp.abs(gradient)
    ahead = jnp.where(is_rising, box.upper - x, x - box.lower)
    behind = jnp.where(is_rising, x - box.lower, box.upper - x)
    is_binding = slope > 0.25 * jnp.abs(curvature) * ahead
    is_reached = (slope * ahead < MIN_GAIN) | (ahead <= 4 * _EPS * jnp.abs(x))
    is_active = (box.lower == box.upper) | (is_binding & is_reached)
    # The logarithm at the bound ahead adds curvature. That at the bound behind removes some, so it
    # is used only where enough remains: otherwise a coordinate could not leave its bound.
    uses_behind = (behind < ahead) & (slope < _CURVATURE_FRACTION * curvature * behind)
    rate = jnp.where(is_rising == uses_behind, 1.0, -1.0) / jnp.where(uses_behind, behind, ahead)
    gain = jnp.where(uses_behind, jnp.inf, slope * ahead)
    return is_active, BoundTransform(jnp.where(is_active, 0.0, rate), gain)
