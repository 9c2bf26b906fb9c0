"""The maximum as a JAX function of a model's inputs, differentiated implicitly."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from ...ir.kernel import find_kernel
from ...jax_settings import use_jax_settings
from ...linalg import get_generic_vector
from ...options import FitOptions
from ...solvers.bounds import Box
from ...solvers.newton import MIN_TERM_COUNT, Solution, SolverOptions, Termination, maximise
from ...tracing.jax_errors import try_methods
from ...tracing.program import Program
from ...tracing.reference import Reference
from ...tracing.traced_model import TracedModel
from . import autodiff
from .objective import DirectObjective, has_violation
from .runtime import get_elimination_order

# No fallback solver follows, so a stalled fit continues for longer than in `fit`.
_MAX_STALLED_STEPS = 12
# The step of verification in standard errors, and the relative error allowed in the decrease.
_PROBE_STEP, _PROBE_TOLERANCE = 0.03, 0.1
_VALUE_TOLERANCE, _ROUNDING_FACTOR = 1e-4, 1e3

# For a solution, which coordinates have an unreliable standard error.
type Screen = Callable[[Solution], Array]


class Maximum(NamedTuple):
    x: Array
    value: Array
    covariance: Array
    is_on_bound: Array
    is_certified: Array


def find_maximum(
    model: TracedModel, options: FitOptions, screen: Screen, x: Array, box: Box, inputs: list[Array]
) -> Maximum:
    """Maximise `model` from `x`, differentiably in `box` and `inputs`."""
    solver_options = SolverOptions(options.tol, options.max_steps, _MAX_STALLED_STEPS)
    return model.program.compiled.get_or_create(
        ("estimator", solver_options, get_elimination_order(model)),
        lambda: jax.jit(_build_solver(model, solver_options, screen)),
    )(x, box, inputs)


def _choose_autodiff_method(model: TracedModel) -> autodiff.Method:
    if model.overrides_derivatives:  # No fit could be repeated if a custom rule proved wrong.
        return autodiff.finite_differences
    program = model.program
    x, *inputs = (jax.ShapeDtypeStruct(value.shape, value.dtype) for value in program.arguments)

    def check_method(method: autodiff.Method) -> autodiff.Method:
        jax.eval_shape(lambda x, inputs: method(autodiff.bind_total(program, inputs), x), x, inputs)
        return method

    return try_methods(check_method, autodiff.list_methods(program.coordinate_count))


def _contradicts_reference(
    program: Program, solution: Solution, box: Box, inputs: list[Array]
) -> Array:
    """Verify a fit inside the user's program, where there is one step to try and no fallback."""
    reference, x, cov = program.analyse(Reference), solution.x, solution.covariance
    given = dict(zip(program.input_indices, inputs))
    all_inputs = [given.get(k) for k in range(len(program.all_inputs))]
    scaled = jnp.where(solution.is_active, 0.0, get_generic_vector(len(x)) * jnp.diag(cov) ** -0.5)
    max_step = box.compute_distances(x)
    direction = cov @ scaled / jnp.sqrt(scaled @ cov @ scaled)
    step = _PROBE_STEP * jnp.clip(direction, -max_step, max_step)
    signs = jnp.array([0.0, 1.0, -1.0])
    totals, sizes = lax.map(lambda t: reference.compute_totals(x + t * step, all_inputs), signs).T
    linear, quadratic = solution.gradient @ step, step @ solution.hessian @ step / 2
    errors = totals - (solution.value + signs * linear + signs**2 * quadratic)
    rounding = _ROUNDING_FACTOR * reference.precision * sizes[0]
    limit = _PROBE_TOLERANCE * jnp.abs(quadratic) + rounding + _VALUE_TOLERANCE * (1 - signs**2)
    return ((jnp.abs(errors - errors[0] * signs**2) > limit) & jnp.isfinite(totals)).any()


def _build_solver(model: TracedModel, options: SolverOptions, screen: Screen) -> Callable:
    # The cached solver must not refer to `model`, whose constants may be the user's tracers.
    program, order = model.program, get_elimination_order(model)
    term_count, method = max(model.term_count, MIN_TERM_COUNT), _choose_autodiff_method(model)
    uses_kernel = program.analyse(find_kernel) and not model.overrides_derivatives
    differentiate = jax.jacfwd if method is autodiff.forward_over_forward else jax.grad

    @jax.custom_jvp
    def solve(start: Array, box: Box, inputs: list[Array]) -> tuple:
        direct = program.analyse(DirectObjective)
        objective = direct.bind_objective(inputs, None if uses_kernel else method)
        result = maximise(objective, start, box, term_count, options, order)
        is_on_bound, is_upper = result.is_active & (box.lower < box.upper), result.gradient > 0
        is_invalid = (screen(result) & ~result.is_active).any()
        is_invalid |= has_violation(program, inputs, [result.x], result.value)
        is_invalid |= _contradicts_reference(program, result, box, inputs)
        is_certified = (result.termination == Termination.STATIONARY) & ~is_invalid
        x = jnp.where(is_on_bound, jnp.where(is_upper, box.upper, box.lower), result.x)
        x = jnp.where(result.termination == Termination.NONFINITE_START, jnp.nan, x)
        # The solver stops just inside a bound, where the derivatives are finite.
        flags = result.is_active, is_upper, is_on_bound, is_certified
        return (x, result.x, result.value, result.covariance), flags

    @partial(solve.defjvp, symbolic_zeros=True)
    @use_jax_settings()
    def solve_jvp(primals: tuple, tangents: tuple) -> tuple:
        (_, interior, _, covariance), flags = result = solve(*primals)
        (is_active, is_upper, _, is_certified), inputs = flags, primals[2]
        varying = [k for k, t in enumerate(tangents[2]) if not isinstance(t, SymbolicZero)]
        arrays, array_tangents = [inputs[k] for k in varying], [tangents[2][k] for k in varying]

        def bind_total(arrays: list[Array]) -> autodiff.Function:
            merged = dict(enumerate(inputs)) | dict(zip(varying, arrays))
            return autodiff.bind_total(program, list(merged.values()))

        lower, upper = (
            jnp.zeros_like(interior) if isinstance(t, SymbolicZero) else t for t in tangents[1]
        )
        bound_tangent = jnp.where(is_active, jnp.where(is_upper, upper, lower), 0.0)
        value_tangent, gradient_tangent = _compute_tangents(
            lambda x, arrays: (bind_total(arrays)(x), differentiate(bind_total(arrays))(x)),
            (interior, arrays),
            (bound_tangent, array_tangents),
            program.is_reverse_only,
        )
        dx = (bound_tangent + covariance @ gradient_tangent) * jnp.where(is_certified, 1.0, jnp.nan)
        if method is autodiff.finite_differences:  # which has no third derivative
            hessian_tangent = jnp.nan * dx.sum() * covariance
        else:
            hessian_tangent = jax.jvp(
                lambda x, arrays: method(bind_total(arrays), x).hessian,
                (interior, arrays),
                (dx, array_tangents),
            )[1]
        zeros = tuple(jnp.zeros(flag.shape, jax.dtypes.float0) for flag in flags)
        return result, ((dx, dx, value_tangent, covariance @ hessian_tangent @ covariance), zeros)

    def solve_and_pack(start: Array, box: Box, inputs: list[Array]) -> Maximum:
        (x, _, value, covariance), (_, _, is_on_bound, is_certified) = solve(start, box, inputs)
        return Maximum(x, value, covariance, is_on_bound, is_certified)

    return solve_and_pack


def _compute_tangents(
    function: Callable, primals: tuple, tangents: tuple, is_reverse: bool
) -> tuple:
    """Return the tangents of `jax.jvp`. A `custom_vjp` needs the transpose of reverse mode."""
    if not is_reverse:
        return jax.jvp(function, primals, tangents)[1]
    outputs, pull_back = jax.vjp(function, *primals)
    return jax.linear_transpose(pull_back, outputs)(tangents)[0]
