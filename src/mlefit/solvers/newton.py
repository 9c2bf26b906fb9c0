"""A trust-region Newton method with the exact Hessian, within a box and in any units.

With gradient g and Hessian H, the Newton step is inv(-H) g, and its decrement g' inv(-H) g is its
squared length in standard errors. The trial point is at min(1, radius / decrement) of that step,
so the trust radius is measured in log-likelihood, the one scale that every model has. Each step
costs one evaluation, since the derivatives at an accepted trial point are the next step's.
"""

from collections.abc import Callable, Sequence
from enum import IntEnum
from functools import cache, partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import Partial

from .arrowhead import Arrowhead, ArrowheadModel, InverseCholeskyFactor, build_arrowhead_model
from .bounds import MIN_GAIN, BoundTransform, Box, QuadraticModel, build_model, keep_inside
from .modified_cholesky import EliminationOrder, compute_inverse
from .objective import Derivatives, StatefulObjective

# Armijo's rule: a step must achieve this fraction of the gain that its slope predicts.
_ARMIJO_FRACTION = 1e-4
# Below this predicted gain, rounding may hide a real one, so the slopes decide on the step instead.
_SMALL_GAIN, _ROUNDING_TOL = 1e-2, 1e-14
_MAX_SLOPE_MULTIPLE, _MAX_JUMP_SLOPE_RATIO = 2.0, 100.0  # see `_test_step`
# A Newton step gains half its decrement on a parabola, and 1 - 1/e of it on an exponential slope.
# After a few steps of the second kind, each is twice as long as the last.
_EXPONENTIAL_GAIN, _STEPS_BEFORE_DOUBLING, _MAX_DOUBLINGS = 0.6, 2, 6
# A start at which each term is below -1 / this is far from the maximum, and gets a larger radius.
_FAR_START_FACTOR = 0.01
# A regular maximum's pivots converge. Where the likelihood flattens out, they drift at every step.
_MAX_CONVERGED_DRIFT, _MIN_STALLED_DRIFT = 0.02, 0.2
# A decrement below this that no longer falls is rounding error.
_NEGLIGIBLE_DECREMENT = 1e-7
# Where the likelihood flattens out, the gradient is rounding error soon after this.
_MIN_DRIFTING_DECREMENT = 1e-12
# The first step is sized for at least this many terms, since a total hides how many it has.
MIN_TERM_COUNT = 100


class Termination(IntEnum):
    RUNNING = 0
    STATIONARY = 1  # the decrement is small, and the Hessian is definite and has converged
    STALLED = 2
    MAX_STEPS = 3
    NONFINITE_START = 4  # the value or a derivative, at the start


class SolverOptions(NamedTuple):
    tol: float  # for the decrement
    max_steps: float
    max_stalled_steps: float  # consecutive steps near the maximum over which the pivots may drift
    initial_radius: float = 0.3  # the first trust radius, per term
    max_growth: float = 100.0  # the largest factor by which one step widens the radius
    value_tol: float = 0.0  # a decrement at which to stop as STALLED, if only the value matters


class Solution[Values: np.ndarray | Array](NamedTuple):
    x: Values
    value: Values
    gradient: Values
    hessian: Values
    covariance: Values  # with the active coordinates fixed
    decrement: Values
    objective_state: Values  # the state of the `StatefulObjective`
    is_active: Values  # for each coordinate, whether it is fixed or on a bound
    is_definite: Values  # whether -hessian is positive definite in the other coordinates
    is_concave: Values  # whether it was at every accepted point
    step_count: Values
    termination: Values  # a `Termination`


@cache
def list_solution_shapes(size: int, state_size: int = 0) -> Sequence[tuple[int, ...]]:
    """Return the shape of each field of a `Solution` in `size` coordinates."""
    vector, matrix = (size,), (size, size)
    return vector, (), vector, matrix, matrix, (), (state_size,), vector, (), (), (), ()


class State[Model: (QuadraticModel, ArrowheadModel)](NamedTuple):
    x: Array
    point: Derivatives
    objective_state: Array
    model: Model
    radius: Array  # the largest gain for which the model is trusted
    streak: Array  # consecutive full steps that undershot or, if negative, rejected trials
    stall_count: Array
    is_concave: Array
    step_count: Array  # -1 at first: a step of length zero evaluates the start
    termination: Array


class _Trial(NamedTuple):
    x: Array
    is_jump: Array  # toward a bound
    length: Array  # in Newton steps
    is_full: Array  # whether the radius allows the whole Newton step


def _compute_decrement(model: QuadraticModel | ArrowheadModel) -> Array:
    return (model.whitened_gradient * model.whitened_gradient).sum()


def _test_step(
    value: Array, gain: Array, predicted: Array, old_slope: Array, slope: Array, is_jump: Array
) -> tuple[Array, Array]:
    """Return whether to accept a step to `value`, and whether its `gain` is rounding error.

    The gain of a small step is its slope at some point, so one far beyond the slopes at both ends
    is rounding error, whatever has cancelled. So is a much steeper slope after a jump to a bound.
    """
    tolerance, is_small = _ROUNDING_TOL * jnp.abs(value), predicted < _SMALL_GAIN
    is_sufficient = gain >= _ARMIJO_FRACTION * predicted - tolerance
    max_gain = _MAX_SLOPE_MULTIPLE * jnp.maximum(jnp.abs(old_slope), jnp.abs(slope)) + tolerance
    is_rounding = (jnp.abs(gain) > max_gain) & (is_jump | (is_small & (predicted > _ROUNDING_TOL)))
    is_steeper = jnp.abs(slope) > _MAX_JUMP_SLOPE_RATIO * jnp.abs(old_slope)
    is_rounding |= is_jump & is_sufficient & is_steeper
    is_flatter = (jnp.abs(slope) <= 0.5 * old_slope) & (jnp.abs(gain) < _SMALL_GAIN)
    return (is_sufficient & ~is_rounding) | (is_small & is_flatter & ~is_jump), is_rounding


class _Solver(NamedTuple):
    """The iteration, for either kind of model. It is a pytree, so its methods can be jitted."""

    build_model: Callable[[Array, Derivatives], QuadraticModel | ArrowheadModel]
    box: Box | None
    term_count: float | Array
    options: SolverOptions

    def run(self, objective: StatefulObjective, state: State, should_continue: Callable) -> State:
        def step(state: State) -> State:
            trial = self.propose_trial(state)
            trial = trial._replace(x=lax.optimization_barrier(trial.x))
            point, objective_state = objective.evaluate(trial.x, state.objective_state)
            return self.update_state(state, trial, lax.optimization_barrier(point), objective_state)

        running = Termination.RUNNING
        return lax.while_loop(lambda s: should_continue(s.termination == running), step, state)

    def propose_trial(self, state: State) -> _Trial:
        doublings = jnp.clip(state.streak - _STEPS_BEFORE_DOUBLING, 0, _MAX_DOUBLINGS)
        decrement = _compute_decrement(state.model)
        is_full = decrement <= state.radius
        length = jnp.where(is_full, (1 << doublings).astype(float), state.radius / decrement)
        x, is_jump = state.model.take_step(state.x, length, self.box)
        return _Trial(x, is_jump, length, is_full)

    def update_state(
        self, state: State, trial: _Trial, point: Derivatives, objective_state: Array
    ) -> State:
        """Accept or reject `trial`, whose derivatives are `point`, and adapt the trust radius."""
        x, is_jump, length, is_full = trial
        options, radius, is_first = self.options, state.radius, state.step_count < 0
        old_decrement = _compute_decrement(state.model)
        is_finite = jnp.isfinite(sum(map(jnp.sum, jax.tree.leaves(point[1:])), point.value))
        gain, predicted = point.value - state.point.value, length * old_decrement
        old_slope, slope = ((p.gradient * (x - state.x)).sum() for p in (state.point, point))
        is_accepted, is_rounding = _test_step(
            point.value, gain, predicted, old_slope, slope, is_jump
        )
        is_accepted &= is_finite
        select = partial(jnp.where, is_accepted | is_first)
        x, point, objective_state = jax.tree.map(select, (x, point, objective_state), state[:3])
        model = self.build_model(x, point)

        # The radius moves to the peak of a parabola through this step, or lower if failures repeat.
        is_short = is_full & (gain > _EXPONENTIAL_GAIN * old_decrement) & (predicted > 1.0)
        streak = jnp.where(is_short, jnp.maximum(state.streak, 0) + 1, 0)
        streak = jnp.where(is_accepted, streak, jnp.minimum(state.streak, 0) - 1)
        peak = jnp.where(is_finite, 0.5 * predicted / (predicted - gain), 0.0)
        reduced = predicted * jnp.clip(peak, jnp.where(streak < -2, 0.01, 0.1), 0.5)
        slope_ratio = jnp.where(old_slope > 0.0, slope / old_slope, 0.0)
        growth = jnp.clip(1.0 / jnp.maximum(1.0 - slope_ratio, 0.0), 1.0, options.max_growth)
        widened = jnp.where(is_full, radius, radius * growth)
        radius = jnp.where(is_accepted, widened, jnp.where(length > 1.0, radius, reduced))
        first_scale = jnp.maximum(self.term_count, _FAR_START_FACTOR * jnp.abs(point.value))
        radius = jnp.where(is_first, radius * first_scale, radius)

        # Count the steps over which the pivots drift while little is left to gain. A step of length
        # zero shows nothing, so a gradient that rounds to 0 cannot reset the count.
        pivots, decrement = model.pivots, _compute_decrement(model)
        drift = (jnp.abs(pivots - state.model.pivots) / jnp.where(pivots > 0.0, pivots, 1.0)).max()
        is_drifting = drift > _MIN_STALLED_DRIFT
        is_flattening = is_drifting & (decrement < jnp.minimum(_SMALL_GAIN, 1.5 * old_decrement))
        is_informative = is_accepted & (is_drifting | (is_full & (old_decrement > MIN_GAIN)))
        stall_count = jnp.where(is_flattening & ~is_jump, state.stall_count + 1, 0)
        stall_count = jnp.where(is_informative, stall_count, state.stall_count)
        has_stalled = stall_count >= options.max_stalled_steps
        resolution = jnp.minimum(_ROUNDING_TOL * jnp.abs(point.value), _MIN_DRIFTING_DECREMENT)
        has_stalled |= (stall_count > 2) & (decrement < resolution)
        has_stalled |= is_rounding & is_finite & (is_jump | (stall_count > 1))

        is_small, step_count = decrement < options.tol, state.step_count + 1
        is_noise = (decrement < _NEGLIGIBLE_DECREMENT) & (decrement >= 0.9 * old_decrement)
        has_converged = is_accepted & (drift < _MAX_CONVERGED_DRIFT) & (is_small | is_noise)
        is_stuck = (~is_accepted & ~(predicted > _ROUNDING_TOL)) | (~model.is_definite & is_small)
        is_stuck |= decrement < options.value_tol
        termination: Array | int = Termination.RUNNING
        for condition, reason in (  # in increasing order of precedence
            (step_count >= options.max_steps, Termination.MAX_STEPS),
            (has_converged | is_stuck | has_stalled, Termination.STALLED),
            (has_converged & model.is_definite & (stall_count <= 1), Termination.STATIONARY),
            (is_first & ~is_finite, Termination.NONFINITE_START),
        ):
            termination = jnp.where(condition, reason, termination)
        progress = streak, stall_count, state.is_concave & model.is_definite, step_count
        return State._make([x, point, objective_state, model, radius, *progress, termination])


def _create_state[Model: (QuadraticModel, ArrowheadModel)](
    x: Array, objective_state: Array, hessian: Array | Arrowhead, model: Model, radius: float
) -> State[Model]:
    point = Derivatives(jnp.full((), -jnp.inf, float), model.whitened_gradient, hessian)
    zero = jnp.zeros((), int)
    progress = zero, zero, model.is_definite, zero - 1, zero + Termination.RUNNING
    return State(x, point, objective_state, model, jnp.asarray(radius, float), *progress)


def _create_dense_state(
    x: Array, objective_state: Array, options: SolverOptions, order: EliminationOrder
) -> State[QuadraticModel]:
    vector, matrix, mask = jnp.zeros_like(x), jnp.zeros((len(x), len(x))), jnp.zeros(len(x), bool)
    transform = BoundTransform(vector, vector) if order.has_bounds else None
    model = QuadraticModel(matrix, vector, transform, mask, jnp.array(True))
    return _create_state(x, objective_state, matrix, model, options.initial_radius)


def _build_solution(
    state: State[QuadraticModel], box: Box, options: SolverOptions, order: EliminationOrder
) -> Solution:
    model, decrement = state.model, _compute_decrement(state.model)
    # The last step is too short to need checking, and doubles the number of correct digits.
    is_stationary = state.termination == Termination.STATIONARY
    is_near = is_stationary | (model.is_definite & (decrement < options.value_tol))
    x = keep_inside(state.x + jnp.where(is_near, model.step, 0.0), state.x, box)
    covariance = compute_inverse(jnp.where(model.is_active[None, :], 0.0, model.root), order)
    arrays = x, *state.point, covariance, decrement, state.objective_state, model.is_active
    return Solution(*arrays, model.is_definite, state.is_concave, *state[-2:])


def maximise(
    objective: StatefulObjective,
    start: Array,
    box: Box,
    term_count: float | Array,
    options: SolverOptions,
    order: EliminationOrder,
    should_continue: Callable[[Array], Array] = lambda is_running: is_running,
) -> Solution:
    """Maximise `objective`, a sum of `term_count` terms, from `start` within `box`."""
    solver = _Solver(Partial(build_model, box, order), box, term_count, options)
    state = _create_dense_state(start, objective.initial_state, options, order)
    return _build_solution(solver.run(objective, state, should_continue), box, options, order)


def maximise_arrowhead(
    objective: StatefulObjective, x: Array, zeros: Arrowhead, size: int, options: SolverOptions
) -> State[ArrowheadModel]:
    """Maximise a sum of `size` terms from `x`, with no bounds and a Hessian shaped like `zeros`."""
    solver = _Solver(lambda _, point: build_arrowhead_model(point), None, size, options)
    model = ArrowheadModel(InverseCholeskyFactor(*zeros), jnp.zeros_like(x), jnp.array(True))
    state = _create_state(x, objective.initial_state, zeros, model, options.initial_radius)
    return solver.run(objective, state, lambda is_running: is_running)


def maximise_from_host(
    evaluate: Callable[[np.ndarray], Derivatives],
    start: np.ndarray,
    box: Box,
    term_count: float,
    options: SolverOptions,
    order: EliminationOrder,
) -> Solution:
    """Run `maximise` in a Python loop, for an `evaluate` outside JAX, such as a sum over files."""
    options = SolverOptions(*map(float, options))
    solver = _Solver(Partial(build_model, box, order), box, float(term_count), options)
    state = jax.jit(_create_dense_state)(start, np.zeros(0), options, order)
    while state.termination == Termination.RUNNING:
        trial = jax.jit(_Solver.propose_trial)(solver, state)
        point = evaluate(np.asarray(trial.x))
        state = jax.jit(_Solver.update_state)(solver, state, trial, point, state.objective_state)
    return jax.device_get(jax.jit(_build_solution)(state, box, options, order))
