"""Bend a step that is parallel to a curved edge of the support, and would cross it or leave it."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from .program import Environment, Op, Program
from .support_edges import Margin

_CORRECTION_COUNT = 6
# A direction in which the squared relative change of the margins is below this is not a normal.
_DAMPING = 0.03


def bend_step(
    program: Program,
    margins: Sequence[Margin],
    inputs: Sequence[Array],
    edges: Sequence[Sequence[Array]],
    x: Array,
    basis: Array,
    step: Array,
) -> Array:
    """Return a point near `x + step` whose nearest margins are what their tangents at `x` predict.

    `edges` are from `locate_edges`. Along `basis`, a margin changes by at most about its own size.
    """

    def compute_margins(x: Array) -> Array:
        arrays = Environment(zip(program.arguments, [x, *inputs])).run(program.ops, Op.bind)
        pairs = zip(margins, edges)
        parts = (jnp.where(signs == 0, 1.0, signs * m.evaluate(arrays)) for m, (signs, *_) in pairs)
        return jnp.concatenate([part.ravel() for part in parts])

    initial, jvp = jax.linearize(compute_margins, x)
    spacings = jnp.concatenate([jnp.full(signs.size, spacing) for signs, spacing, _ in edges])
    weights = spacings / (spacings + initial) / initial
    # Corrections along the normals at the point, and not at `x`, would undo the step.
    target, normals = initial + jvp(step), weights**2 * jax.vmap(jvp)(basis.T)

    def correct_point(_: Array, point: Array) -> Array:
        values, jvp = jax.linearize(compute_margins, point)
        matrix = normals @ jax.vmap(jvp)(basis.T).T + _DAMPING * jnp.eye(len(x))
        return point - basis @ jnp.linalg.solve(matrix, normals @ (values - target))

    return lax.fori_loop(0, _CORRECTION_COUNT, correct_point, x + step)
