"""The marginal likelihood near a variance of 0, where rounding would swamp its derivatives.

There the latent density and the log determinant both diverge, and only their difference matters.
So it is evaluated where some digits remain, and extrapolated toward the bound to second order.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from ....solvers.bounds import MAX_APPROACH_FACTOR, Box
from ....solvers.modified_cholesky import get_diagonal
from ....solvers.objective import Derivatives

# The fraction of the joint density's gradient that must survive cancellation in the marginal's: the
# first, plus the second for each unit by which the factorisation inflates rounding errors.
_MIN_FRACTION, _FRACTION_PER_INFLATION = 1e-11, 1e-12
# As multiples of that: the range that is accepted, and what is rounding error alone.
_RATIO_BAND, _NOISE_RATIO = 4.0, 1e-2
_MAX_RETREAT_FACTOR, _MAX_ATTEMPTS = 1e3, 24
# In the logarithm of its variance, each collapsing latent variable adds 1/2 to the slope.
_DIVERGING_SLOPE = 0.25

# From x and starting modes: the derivatives, the modes, the joint gradient and the inflation.
type ExactEvaluation = Callable[[Array, Array], tuple[Derivatives, Array, Array, Array]]


class _Attempt(NamedTuple):
    anchor: Array  # where `point` was evaluated
    point: Derivatives
    modes: Array
    min_distances: Array
    attempt_count: Array
    is_done: Array


def move_from_bounds(x: Array, min_distances: Array, box: Box) -> Array:
    """Return the point nearest to `x` that is at least `min_distances` from the bounds."""
    is_lower = x - box.lower <= box.upper - x
    moved = jnp.where(is_lower, box.lower + min_distances, box.upper - min_distances)
    return jnp.where(box.compute_distances(x) < min_distances, moved, x)


def evaluate_near_bounds(
    evaluate: ExactEvaluation, x: Array, modes: Array, min_distances: Array, box: Box
) -> tuple[Derivatives, Array, Array]:
    """Return the derivatives at `x`, and the `modes` and `min_distances` for the next call."""
    distances = box.compute_distances(x)
    is_unbounded = jnp.isinf(distances)

    def refine(last: _Attempt) -> _Attempt:
        anchor = move_from_bounds(x, last.min_distances, box)
        used = jnp.maximum(distances, last.min_distances)
        (value, gradient, hessian), modes, joint_gradient, inflation = evaluate(anchor, last.modes)
        # The ratio of what survives cancellation to what must. It is infinite if nothing cancels.
        scale = jnp.where(is_unbounded, 1.0, used)
        joint_slope = jnp.abs(joint_gradient) * scale
        slope = (jnp.abs(gradient) + jnp.abs(get_diagonal(hessian)) * scale) * scale
        ratio = slope / joint_slope / (_MIN_FRACTION + _FRACTION_PER_INFLATION * inflation)
        ratio = jnp.where((joint_slope > _DIVERGING_SLOPE) & ~jnp.isnan(ratio), ratio, jnp.inf)
        factors = jnp.clip(ratio**-0.5, 1 / MAX_APPROACH_FACTOR, _MAX_RETREAT_FACTOR)
        factors = jnp.where((ratio > 1 / _RATIO_BAND) & (ratio < _RATIO_BAND), 1.0, factors)
        min_distances = jnp.minimum(used * factors, (box.upper - box.lower) / 2)
        min_distances = jnp.where(jnp.isfinite(min_distances), min_distances, 0.0)
        modes = jnp.where(jnp.isfinite(value), modes, last.modes)
        is_done = (jnp.maximum(distances, min_distances) == used).all()
        # The logarithm of a variance has no bound to keep away from. It reaches a plateau instead.
        is_noise = is_unbounded & (ratio < _NOISE_RATIO)
        hessian = jnp.where(is_noise[:, None] | is_noise, 0.0, hessian)
        point = Derivatives(value, jnp.where(is_noise, 0.0, gradient), hessian)
        return _Attempt(anchor, point, modes, min_distances, last.attempt_count + 1, is_done)

    zeros = Derivatives(jnp.zeros(()), jnp.zeros_like(x), jnp.zeros(2 * x.shape))
    first = _Attempt(x, zeros, modes, min_distances, jnp.zeros((), int), jnp.array(False))
    last = lax.while_loop(lambda a: ~a.is_done & (a.attempt_count < _MAX_ATTEMPTS), refine, first)
    bound = jnp.where(x - box.lower <= box.upper - x, box.lower, box.upper)
    offset = jnp.where(last.anchor == x, jnp.inf, last.anchor - bound)
    return _extrapolate(last.point, x - last.anchor, offset), last.modes, last.min_distances


def _extrapolate(point: Derivatives, move: Array, offset: Array) -> Derivatives:
    """Extrapolate by `move` in a variance, which for a standard deviation is `offset` squared."""
    value, gradient, hessian = point
    is_even = jnp.abs(get_diagonal(hessian) * offset - gradient) < 0.5 * jnp.abs(gradient)
    rate = jnp.where(is_even, 1.0 / offset, 0.0)
    step, jacobian = move + rate * move**2 / 2, 1.0 + rate * move
    hessian = hessian - jnp.diag(gradient * rate)
    new_gradient = gradient + hessian @ step
    value += (gradient + new_gradient) @ step / 2
    hessian = hessian * jnp.outer(jacobian, jacobian) + jnp.diag(new_gradient * rate)
    return Derivatives(value, new_gradient * jacobian, hessian)
