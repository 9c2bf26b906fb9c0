"""The autodiff fallback: JAX's derivatives of whatever the user wrote."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ...solvers.objective import Derivatives
from ...tracing.program import Program
from ..protocol import HESSIAN_METHODS

# Up to this many coordinates, forward mode over each pair of them is faster than keeping a tape.
_MAX_PAIRED_SIZE = 6
# Forward mode tolerates a NaN in an untaken branch, but takes a pass for each pair of coordinates.
MAX_FORWARD_SIZE = 40
# Hessian columns are computed this many at a time, so that memory does not grow with their number.
_BATCH_SIZE = 32
# A finite difference in standard errors. A shorter one would amplify an ODE solver's noise.
_TARGET_STEP = 3e-3
_FIRST_RELATIVE_STEP, _MAX_STEP_GROWTH, _MAX_STEP_ATTEMPTS = 1e-4, 1e4, 5

Function = Callable[[Array], Array]
Method = Callable[[Function, Array], Derivatives]


def bind_outputs(program: Program, inputs: Sequence[Array]) -> Callable[[Array], list[Array]]:
    """Return the outputs as a function of the coordinates. Work on `inputs` alone is done once."""
    hoisted = program.hoist_invariants(inputs)
    return lambda x: program.evaluate_targets(hoisted, x, program.outputs)


def bind_total(program: Program, inputs: Sequence[Array]) -> Function:
    compute_outputs = bind_outputs(program, inputs)
    return lambda x: sum(map(jnp.sum, compute_outputs(x)), jnp.zeros(()))


def bind_terms(program: Program, inputs: Sequence[Array]) -> Function:
    """Return a function that concatenates all outputs but the scalars."""
    compute_outputs = bind_outputs(program, inputs)
    return lambda x: jnp.concatenate([part.ravel() for part in compute_outputs(x) if part.shape])


def map_in_batches[Result](function: Callable[..., Result], items: Array | tuple) -> Result:
    """Map `function` over the first axis of `items`, with memory for `_BATCH_SIZE` at a time."""
    if len(jax.tree.leaves(items)[0]) <= _BATCH_SIZE:
        return jax.vmap(function)(items)
    return lax.map(function, items, batch_size=_BATCH_SIZE)


def compute_jacobian(function: Function, x: Array, is_forward: bool = True) -> tuple[Array, Array]:
    """Return `function(x)` and its transposed Jacobian, in one pass for each element of `x`."""
    basis = jnp.eye(len(x))
    if is_forward:
        return function(x), map_in_batches(lambda v: jax.jvp(function, (x,), (v,))[1], basis)
    # A `custom_vjp` allows only reverse mode, whose transpose is forward mode.
    value, vjp = jax.vjp(function, x)
    _, jvp = jax.vjp(lambda u: vjp(u)[0], jnp.zeros_like(value))
    return value, map_in_batches(lambda v: jvp(v)[0], basis)


def compute_gradient_statistics(
    program: Program, inputs: Sequence[Array], x: Array, draw_count: Array, is_reverse: bool
) -> tuple[Array, Array, Array]:
    """Return the value, the gradient, and the sums of squared scores, estimated by random signs."""
    function = bind_outputs(program, inputs)
    values, vjp = jax.vjp(function if is_reverse else with_forward_gradient(function), x)

    def add_square(draw: Array, squares: Array) -> Array:
        pairs = zip(jax.random.split(jax.random.key(draw), len(values)), values)
        signs = [jax.random.rademacher(key, v.shape, float) * bool(v.shape) for key, v in pairs]
        return squares + vjp(signs)[0] ** 2

    squares = lax.fori_loop(0, draw_count, add_square, jnp.zeros_like(x))
    (gradient,) = vjp(list(map(jnp.ones_like, values)))
    return sum(map(jnp.sum, values), jnp.zeros(())), gradient, squares / draw_count


def with_forward_gradient(function: Callable) -> Callable:
    """Return `function` in a form that `jax.grad` accepts even if it contains a `while_loop`."""
    wrapped = jax.custom_jvp(function)
    wrapped.defjvps(lambda dx, _, x: jax.tree.map(lambda J: J @ dx, jax.jacfwd(function)(x)))
    return wrapped


def forward_over_forward(function: Function, x: Array) -> Derivatives:
    """Differentiate twice in the only order that allows `while_loop` or an untaken NaN branch."""
    rows, columns = np.tril_indices(len(x))

    def differentiate_pair(pair: tuple[Array, Array]) -> tuple[Array, Array, Array]:
        u, v = (jnp.where(jnp.arange(len(x)) == k, 1.0, 0.0) for k in pair)
        primals, tangents = jax.jvp(lambda x: jax.jvp(function, (x,), (u,)), (x,), (v,))
        return *primals, tangents[1]

    values, firsts, seconds = map_in_batches(differentiate_pair, (rows, columns))
    index = np.zeros((len(x), len(x)), int)
    index[rows, columns] = index[columns, rows] = np.arange(len(rows))
    return Derivatives(values[0], firsts[np.diag(index)], seconds[index])


def forward_over_reverse(function: Function, x: Array) -> Derivatives:
    (value, gradient), jvp = jax.linearize(jax.value_and_grad(function), x)
    hessian = map_in_batches(lambda v: jvp(v)[1], jnp.eye(len(x)))
    return Derivatives(value, gradient, (hessian + hessian.T) / 2)


def reverse_over_reverse(function: Function, x: Array) -> Derivatives:
    """Differentiate twice in the only order that some `custom_vjp` rules allow."""
    (value, gradient), vjp = jax.vjp(jax.value_and_grad(function), x)
    hessian = map_in_batches(lambda v: vjp((jnp.zeros(()), v))[0], jnp.eye(len(x)))
    return Derivatives(value, gradient, (hessian + hessian.T) / 2)


def finite_differences(function: Function, x: Array) -> Derivatives:
    """Difference the exact gradient, for a `function` with no second derivative or a wrong one.

    Each step is chosen from the curvature that the one before showed, so units do not matter.
    """
    (value, gradient), grad = jax.value_and_grad(function)(x), jax.grad(function)

    def compute_column(j: Array) -> Array:
        def refine(state: tuple) -> tuple:
            _, step, attempt_count, _ = state
            moves = (x[j] + jnp.stack([step, -step])) - x[j]
            quotients = lax.map(lambda move: (grad(x.at[j].add(move)) - gradient) / move, moves)
            # One side may lie beyond a bound.
            is_valid = jnp.isfinite(quotients).all(axis=1, keepdims=True)
            column = jnp.where(is_valid, quotients, 0.0).sum(axis=0) / is_valid.sum()
            new = jnp.minimum(_TARGET_STEP / jnp.sqrt(jnp.abs(column[j])), _MAX_STEP_GROWTH * step)
            new = jnp.where(is_valid.any(), new, step / _MAX_STEP_GROWTH)
            return column, new, attempt_count + 1, (new < 10 * step) & (new > step / 3)

        step = _FIRST_RELATIVE_STEP * jnp.where(x[j] == 0, 1.0, jnp.abs(x[j]))
        state = jnp.zeros_like(x), step, 0, False
        return lax.while_loop(lambda s: ~s[3] & (s[2] < _MAX_STEP_ATTEMPTS), refine, state)[0]

    hessian = lax.map(compute_column, jnp.arange(len(x)))
    return Derivatives(value, gradient, (hessian + hessian.T) / 2)


def list_methods(size: int) -> list[Method]:
    """Return the methods for a Hessian in `size` coordinates, best first."""
    forward = (forward_over_forward, forward_over_reverse)[:: -1 if size > _MAX_PAIRED_SIZE else 1]
    return [*forward, reverse_over_reverse, finite_differences]


# The method None is the kernel.
METHOD_NAMES = dict[object, str](zip([None, *list_methods(1)], HESSIAN_METHODS[1:], strict=True))
