"""Whether a program's intermediate values reach the limits of float64, in range or in digits."""

from collections.abc import Callable, Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .jax_compat import get_body
from .program import Environment, Op, Program, list_required_ops, restore_dtype
from .traversal import inline_body

_GROWING = ("cosh", "custom_jvp_call", "exp", "exp2", "expm1", "integer_pow", "pow", "sinh")
_SATURATING = (*_GROWING, "div", "mul", "reduce_prod", "square")
_ROUNDED = (
    *_SATURATING, "add", "dot_general", "gamma_function", "lgamma", "log", "log1p", "reduce_sum",
    "sub",
)  # fmt: skip
# Beyond this a derivative overflows, or the reciprocal of the value is flushed to 0.
_MAX_MAGNITUDE = 1e300
# Each trial moves every rounded result up or down by this fraction, which is a few ulps.
_TRIAL_COUNT, _PERTURBATION = 6, 2.0**-50


def is_near_overflow(program: Program, arguments: Sequence[Array]) -> Array:
    """Return whether an exponential or a power of the parameters is about to overflow."""
    arrays = program.evaluate(arguments)
    results = (op.outputs[0] for op in program.ops if op.is_varying and op.name in _GROWING)
    sizes = (jnp.abs(arrays[value].astype(float)) for value in results)
    return jnp.array([((x > _MAX_MAGNITUDE) & (x < jnp.inf)).any() for x in sizes], bool).any()


def leaves_float_range(program: Program, arguments: Sequence[Array]) -> bool:
    """Return whether an operation gives 0 or infinity from operands that are neither."""
    inputs = Environment(zip(program.arguments, map(jnp.asarray, arguments)))
    arrays = inputs.run(program.written_ops)

    def is_saturated(op: Op) -> bool:
        values = op.inputs + op.outputs[:1]
        *operands, result = (jnp.isfinite(arrays[v]) & (arrays[v] != 0) for v in values)
        if op.name in ("custom_jvp_call", "reduce_prod"):  # whose operands have other shapes
            operands = [jnp.array([mask.all() for mask in operands]).all()]
        is_number = ~jnp.isnan(arrays[op.outputs[0]])
        return bool((operands[0] & operands[-1] & ~result & is_number).any())

    return any(is_saturated(op) for op in program.written_ops if op.name in _SATURATING)


def _run_scan(op: Op, operands: Sequence[Array], apply: Callable[..., list[Array]]) -> list[Array]:
    """Return the results of the scan `op`, with `apply` for each operation of its body."""
    body = inline_body(op, get_body(op.params), op.inputs)
    arrays = list(map(restore_dtype, operands, op.inputs))
    start, end = body.carry.start, body.carry.stop

    def advance(carry: list[Array], row: list[Array]) -> tuple[list[Array], list[Array]]:
        known = Environment(zip(body.inputs, arrays[:start] + carry + row)).run(body.ops, apply)
        results = [restore_dtype(known[value], value) for value in body.outputs]
        return results[: end - start], results[end - start :]

    options = {name: op.params[name] for name in ("length", "reverse")}
    carry, rows = lax.scan(advance, arrays[start:end], arrays[end:], **options)
    return carry + rows


def _estimate_rounding_error(program: Program, arguments: Sequence[Array]) -> Array:
    """Return the largest change of the total when its intermediate results are rounded differently.

    This is Monte Carlo arithmetic. It shows an error that no change of the parameters does, such
    as that of log(1 - 1e-14).
    """
    rng, ops = np.random.default_rng(0), list_required_ops(program.outputs, program.written_ops)

    def apply_perturbed(trial: Array, op: Op, *operands: Array) -> list[Array]:
        """Leave trial 0 unperturbed. The signs differ by element, since equal ones can cancel."""
        if op.is_varying and op.name == "scan":
            return _run_scan(op, operands, partial(apply_perturbed, trial))
        result, *others = op.apply(*operands)
        if op.is_varying and op.name in _ROUNDED and result.dtype == float:
            phases = jnp.arange(1.0, 1 + result.size).reshape(result.shape) ** 2 * rng.random()
            is_up = (trial * (phases + rng.random())) % 1.0 < 0.5
            result *= 1 + jnp.minimum(trial, 1.0) * jnp.where(is_up, _PERTURBATION, -_PERTURBATION)
        return [result, *others]

    def compute_total(trial: Array) -> Array:
        inputs = Environment(zip(program.arguments, arguments))
        arrays = inputs.run(ops, partial(apply_perturbed, trial))
        return sum((arrays[output].sum(dtype=float) for output in program.outputs), jnp.zeros(()))

    totals = lax.map(compute_total, jnp.arange(1.0 + _TRIAL_COUNT))
    is_finite = jnp.isfinite(totals)
    error = jnp.where(is_finite.all(), jnp.abs(totals - totals[0]).max(), jnp.inf)
    return jnp.where(is_finite.any(), error, 0.0)


def measure_rounding_error(program: Program, arguments: Sequence[Array]) -> float:
    """Return the rounding error of the total at `arguments`, or infinity if it has no digit."""
    estimate = partial(_estimate_rounding_error, program)
    jit = partial(jax.jit, estimate, compiler_options={"xla_backend_optimization_level": 0})
    return float(program.compiled.get_or_create("rounding", jit)(arguments))
