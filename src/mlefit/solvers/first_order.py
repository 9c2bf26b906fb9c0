"""Run any Optax transformation on one dataset, to bring it near enough for Newton to certify.

The solver minimises the mean negative term, so that a learning rate suits any sample size. It
works on a vector u, which holds the logarithm or the logit of each bounded coordinate.
"""

from collections.abc import Callable, Hashable
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from ..errors import OptionError
from ..tracing.fingerprint import compute_closed_fingerprint
from .bounds import Box

if TYPE_CHECKING:
    import optax

type Solver = optax.GradientTransformation
type Iterate = tuple[Array, optax.OptState]  # u, and the state of the solver
type Function = Callable[[Array], Array]

# The solver stops once its best value has gained less than this over this many steps.
_MIN_GAIN, _MAX_STALLED_STEPS = 1e-10, 100
# A start on a bound would be infinitely far away in u.
_BOUND_MARGIN = 1e-3


class _State(NamedTuple):
    iterate: Iterate
    update: Array  # the latest that was not 0
    best_u: Array
    best_loss: Array
    last_gain_step: Array  # the step at which `best_loss` last improved noticeably
    step_count: Array
    is_done: Array


def _take_step(solver: Solver, loss: Function, iterate: Iterate) -> tuple[Iterate, Array, Array]:
    """Return the next iterate, and the value and the gradient of `loss` at this one."""
    import optax

    u, state = iterate
    value, gradient = jax.value_and_grad(loss)(u)
    update = partial(optax.with_extra_args_support(solver).update, gradient, state, u)
    try:
        updates, state = update(value=value, grad=gradient, value_fn=loss)
    except (TypeError, ValueError) as error:
        # Optax has no way to ask which arguments a transformation needs, or rejects.
        if "obj_fn" not in str(error) and "unexpected keyword argument" not in str(error):
            raise
        updates, state = update(obj_fn=loss) if "obj_fn" in str(error) else update()
    return (u + updates, state), value, gradient


def fingerprint_solver(solver: Solver, size: int) -> Hashable:
    """Return a cache key. Two calls of `optax.adam(0.1)` give unequal objects, but equal jaxprs."""
    take_step = partial(_take_step, solver, lambda u: jnp.sum(u * u))
    trace = jax.make_jaxpr(lambda u: take_step((u, solver.init(u))))
    try:
        traced = trace(jax.ShapeDtypeStruct((size,), float))
    except Exception as error:
        raise OptionError(
            "This Optax `solver` cannot take a step on mlefit's parameters, which are one flat "
            "vector: masks by leaf and wrappers of the parameters do not apply. It raised "
            f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
        ) from error
    return compute_closed_fingerprint(traced)


def create_iterate(solver: Solver, start: ArrayLike, box: Box) -> Iterate:
    u = box.unconstrain(jnp.asarray(start), _BOUND_MARGIN)
    return u, solver.init(u)


def extract_point(iterate: Iterate, start: ArrayLike, box: Box) -> Array:
    """Return the coordinates of `iterate`, or those of `start` where they are not inside `box`."""
    x = box.constrain(iterate[0])
    return jnp.where((x > box.lower) & (x < box.upper), x, start)


def run_solver(
    solver: Solver, total: Function, term_count: int, start: Array, box: Box, max_steps: Array
) -> tuple[Array, Array]:
    """Maximise `total`, a sum of `term_count` terms. Return the best point and the step count."""
    take_step = partial(_take_step, solver, lambda u: -total(box.constrain(u)) / term_count)

    def step(state: _State) -> _State:
        (old_u, _), update, best_u, best_loss, last_gain_step, step_count, _ = state
        iterate, loss, gradient = take_step(state.iterate)
        u, is_better = iterate[0], (loss < best_loss) & jnp.isfinite(loss + gradient.sum())
        has_gained = is_better & ((best_loss - loss) * term_count > _MIN_GAIN)
        last_gain_step = jnp.where(has_gained, step_count, last_gain_step)
        # A line search that can gain nothing more would try twenty lengths at each step.
        # An update of 0 may only mean that the solver is accumulating gradients.
        update = jnp.where(jnp.any(u != old_u), u - old_u, update)
        is_flat = jnp.all(jnp.abs(gradient * update) * term_count < _MIN_GAIN**2)
        is_done = (step_count - last_gain_step >= _MAX_STALLED_STEPS) | ~jnp.isfinite(u.sum())
        is_done |= (loss == best_loss) & is_flat & (last_gain_step > 0)
        best = jnp.where(is_better, old_u, best_u), jnp.where(is_better, loss, best_loss)
        return _State(iterate, update, *best, last_gain_step, step_count + 1, is_done)

    iterate, zero = create_iterate(solver, start, box), jnp.zeros((), int)
    u = iterate[0]
    state = _State(iterate, jnp.ones_like(u), u, jnp.array(jnp.inf), zero, zero, jnp.array(False))
    state = lax.while_loop(lambda s: ~s.is_done & (s.step_count < max_steps), step, state)
    return extract_point((state.best_u, None), start, box), state.step_count


def take_steps(
    solver: Solver, mean_term: Callable[[Array], Function], iterate: Iterate, box: Box, count: Array
) -> Iterate:
    """Take `count` steps, the k-th on `mean_term(k)`. Skip any whose gradient is not finite."""

    def step(k: Array, iterate: Iterate) -> Iterate:
        new, _, gradient = _take_step(solver, lambda u: -mean_term(k)(box.constrain(u)), iterate)
        return jax.tree.map(partial(jnp.where, jnp.isfinite(gradient.sum())), new, iterate)

    return lax.fori_loop(0, count, step, iterate)
