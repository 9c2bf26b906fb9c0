"""Derivatives along any basis, with a model of the curvature that holds far from the maximum."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array

from ...tracing.program import Environment, Op, Program, Value, list_required_ops
from ...tracing.traversal import is_linear
from .autodiff import Method, forward_over_forward, forward_over_reverse

_MAX_SCORE_COUNT = 1 << 25


def _find_residuals(program: Program) -> list[Value]:
    """Return the last differences of data and model, such as y - mean, that enter a loss."""
    nonlinear: set[Value] = set()  # these pass through a nonlinear function on the way to an output
    upstream: set[Value] = set()  # a residual is computed from these
    residuals: list[Value] = []
    for op in reversed(program.ops):
        varying = [value for value in op.inputs if value.is_varying]
        reads_data = any(not value.is_varying and value.shape for value in op.inputs)
        enters_loss = not nonlinear.isdisjoint(op.outputs)
        if not upstream.isdisjoint(op.outputs):
            upstream.update(varying)
        elif op.name in ("add", "sub") and varying and reads_data and enters_loss:
            residuals += op.outputs
            upstream.update(varying)
        if enters_loss or not _is_piecewise_linear(op):
            nonlinear.update(varying)
    return residuals


def _is_piecewise_linear(op: Op) -> bool:
    """Return whether `op` is piecewise linear in the inputs that vary with parameters and rows."""
    is_variable = [value.is_varying and bool(value.shape) for value in op.inputs]
    is_piecewise = op.name in ("select_n", "convert_element_type", "gather")
    return is_piecewise or not any(is_variable) or is_linear(op, is_variable)


def is_nonlinear_regression(program: Program) -> bool:
    ops = list_required_ops(_find_residuals(program), program.ops)
    return any(op.is_varying and not _is_piecewise_linear(op) for op in ops)


def evaluate_in_basis(
    program: Program, inputs: Sequence[Array], method: Method, x: Array, basis: Array
) -> tuple[Array, ...]:
    """Return the value, gradient and Hessian along the columns of `basis`, and a model of -Hessian.

    That is the Gauss-Newton matrix if there are residuals, and else the scores' outer product.
    Neither has the second derivative of the mean, which misleads far from the maximum.
    """
    hoisted, origin = program.hoist_invariants(inputs), jnp.zeros_like(x)
    residuals = _find_residuals(program)

    def compute_values(targets: list[Value], z: Array, given: Sequence[Array] = ()) -> list[Array]:
        environment = Environment({**hoisted, **dict(zip(residuals, given))})
        return program.evaluate_targets(environment, x + (basis * z).sum(axis=1), targets)

    def compute_terms(z: Array, given: Sequence[Array] = ()) -> Array:
        return jnp.concatenate([part.ravel() for part in compute_values(program.outputs, z, given)])

    def compute_linearised_total(z: Array) -> Array:
        primals, tangents = jax.jvp(lambda z: compute_values(residuals, z), (origin,), (z,))
        linearised = list(map(jnp.add, primals, tangents))
        return compute_terms(origin, linearised).sum() + compute_terms(z, primals).sum()

    exact = method(lambda z: compute_terms(z).sum(), origin)
    allows_forward = method in (forward_over_forward, forward_over_reverse)
    if allows_forward and residuals:
        return *exact, -method(compute_linearised_total, origin).hessian
    term_count = sum(math.prod(output.shape) for output in program.outputs)
    if not allows_forward or not 2 * len(x) <= term_count <= _MAX_SCORE_COUNT / len(x):
        return *exact, -exact.hessian
    scores = jax.jacfwd(compute_terms)(origin)
    return *exact, scores.T @ scores
