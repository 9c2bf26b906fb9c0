"""Rewrite a program so that its locally constant elements have no derivative.

The chain rule gives NaN for sqrt(0 / length) or cdf(inf / scale), as 0 times infinity, although
neither changes with the parameters. So each value is also computed at two *neighbours*, which are
points on either side of the parameters. Where an operation is singular, and its result is the same
at all three points, its derivatives are masked. A derivative that really is infinite stays so,
since a neighbour then differs. That needs no rule for the operations that produce the constant,
but triples the work on values, so it is applied only after a derivative has come out as NaN.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..linalg import get_generic_vector
from . import jax_compat
from .jax_compat import Jaxpr, JaxprEqn, ShapedArray, get_body, list_bodies
from .primitives import ELEMENTWISE
from .program import Op, Program, Value, count_scan_operands, inline_jaxpr

# The distance of a neighbour, relative to 1 + |x|. Its square must exceed the rounding error.
_NEIGHBOUR_STEP = 1e-7
# The partial derivatives of these are finite for any operands.
_PIECEWISE_LINEAR = frozenset(
    """abs add add_any ceil clamp convert_element_type copy floor max min neg round select_n sign
    stop_gradient sub univariate""".split()  # noqa: SIM905
)
# These have a finite value and an infinite derivative at 0 or at 1. The others need an infinity.
_SINGULAR = frozenset(["acos", "acosh", "asin", "atan2", "cbrt", "pow", "quantile", "sqrt"])
_CUSTOM_CALLS = ("custom_jvp_call", "custom_vjp_call")

# An array, followed by its values at both neighbours if it is a float that depends on parameters.
type _Samples = tuple[Array, ...]
_SAMPLE_COUNT = 3


def freeze(mask: Array, x: Array, is_operand: bool = False) -> Array:
    """Return `x`, with no derivative where `mask` holds, even if that derivative is NaN.

    Forward mode needs that of a result, and reverse mode that of an operand. The IR masks a
    derivative after it has multiplied all factors, and so ignores the masks of operands.
    """
    return freeze_p.bind(*jnp.broadcast_arrays(mask, x), is_operand=is_operand)


def _differentiate_freeze(primals: list[Array], tangents: list, is_operand: bool) -> tuple:
    mask, x = primals
    return freeze(mask, x, is_operand), jnp.where(mask, 0.0, tangents[1])


freeze_p = jax_compat.define_elementwise_primitive(
    "freeze", lambda mask, x, is_operand: x, _differentiate_freeze
)


def guard_program(program: Program, inlines_rules: bool = False) -> Program:
    """Return a program with the same arguments and values, and with guarded derivatives.

    No guard reaches into a custom rule. With `inlines_rules`, a function that has one of the
    user's is differentiated by its body.
    """
    program = _inline_custom_calls(program) if inlines_rules else program

    def evaluate(*arrays: Array) -> list[Array]:
        pairs = zip(program.arguments, arrays)
        samples = {value: _add_neighbours(x) if value.is_varying else (x,) for value, x in pairs}
        return [result[0] for result in _run_ops(program.ops, samples, program.outputs)]

    return program.replace_ops(jax.make_jaxpr(evaluate)(*(v.spec for v in program.arguments)))


def _inline_custom_calls(program: Program) -> Program:
    def inline_call(equation: JaxprEqn) -> JaxprEqn:
        if equation.primitive.name not in _CUSTOM_CALLS or jax_compat.has_library_rule(equation):
            return equation
        body = jax_compat.jaxpr_as_fun(get_body(equation.params))
        return jax_compat.replace_with_call(equation, body)

    def evaluate(*arrays: Array) -> list[Array]:
        samples = dict[Value, _Samples](zip(program.arguments, zip(arrays)))
        return [result[0] for result in _run_ops(program.ops, samples, program.outputs)]

    jaxpr = jax.make_jaxpr(evaluate)(*(value.spec for value in program.arguments))
    return program.replace_ops(jax_compat.map_equations(jaxpr, inline_call))


def _add_neighbours(x: Array) -> _Samples:
    """Return `x` and its neighbours. Neither changes a sign, since most bounds are at 0."""
    weights = abs(get_generic_vector(x.size)).reshape(x.shape) * math.sqrt(x.size)
    origin, step = freeze(jnp.array(True), x), _NEIGHBOUR_STEP * weights
    outer = origin + (origin + jnp.where(origin < 0.0, -1.0, 1.0)) * step
    return x, outer, origin - jnp.where(origin == 0.0, 1.0, origin) * step


def _run_ops(
    ops: Sequence[Op], samples: dict[Value, _Samples], outputs: Sequence[Value]
) -> list[_Samples]:
    """Return the samples of `outputs`, and add those of all other values to `samples`."""

    def read(value: Value) -> _Samples:
        return samples[value] if value.constant is None else (jnp.asarray(value.constant),)

    for op in ops:
        operands = list(map(read, op.inputs))
        is_varying = any(len(operand) > 1 for operand in operands)
        run = _CONTROL_FLOW_RULES.get(op.name, _run_leaf) if is_varying else _run_once
        with jax_compat.keep_call_site(op.equation):
            samples.update(zip(op.outputs, run(op, operands), strict=True))
    return list(map(read, outputs))


def _run_once(op: Op, operands: list[_Samples]) -> list[_Samples]:
    return [(result,) for result in op.bind(*(operand[0] for operand in operands))]


def _run_leaf(op: Op, operands: list[_Samples]) -> list[_Samples]:
    """Apply `op` at each point. Integers and booleans, and so branches, are those of the centre."""
    if not any(_is_float(value) for value in op.outputs):
        return _run_once(op, operands)
    points = [[x[k % len(x)] for x in operands] for k in range(_SAMPLE_COUNT)]
    results = list(zip(*(op.bind(*arrays) for arrays in points)))
    if op.name in _CUSTOM_CALLS:  # of which no element need correspond to one of an operand
        centres = op.bind(*(_freeze_if_singular(x, is_operand=True) for x in operands))
        results = [(centre, *y[1:]) for centre, y in zip(centres, results)]
        results = [(_freeze_if_singular(y), *y[1:]) for y in results]
    elif _is_nonlinear(op):
        (y,) = results
        is_singular = _is_singular if op.name in _SINGULAR else _is_nonfinite
        arrays = (x for x in (y[0], *points[0]) if _is_float(x))
        mask = _is_constant(y) & functools.reduce(jnp.logical_or, map(is_singular, arrays))
        (centre,) = op.bind(*(freeze(mask, x[0], True) if x[1:] else x[0] for x in operands))
        results = [(freeze(mask, centre), *y[1:])]
    return [y if _is_float(y[0]) else y[:1] for y in results]


def _is_float(array: Array | Value | ShapedArray) -> bool:
    return jax.dtypes.issubdtype(array.dtype, jnp.inexact)


def _is_nonlinear(op: Op) -> bool:
    """Return whether `op` is real and elementwise, with a partial derivative that is unbounded."""
    if op.name not in ELEMENTWISE or op.name in _PIECEWISE_LINEAR:
        return False
    literals = (value.literal for value in op.inputs if value.literal is not None)
    is_scaling = op.name == "mul" and any(map(math.isfinite, literals))
    return not is_scaling and all(value.dtype.kind != "c" for value in op.inputs + op.outputs)


def _is_nonfinite(x: Array) -> Array:
    return ~lax.is_finite(x)


def _is_singular(x: Array) -> Array:
    return _is_nonfinite(x) | (x == 0.0) | (jnp.abs(x) == 1.0)


def _is_constant(samples: _Samples) -> Array:
    """Return where the samples are equal. One neighbour may be NaN, from beyond a bound."""
    x, a, b = samples
    is_different = (a < x) | (a > x) | (b < x) | (b > x)
    return ((a == x) | (b == x) | (x != x)) & ~is_different


def _freeze_if_singular(samples: _Samples, is_operand: bool = False) -> Array:
    if len(samples) == 1 or not jax.dtypes.issubdtype((x := samples[0]).dtype, jnp.floating):
        return samples[0]
    return freeze(_is_constant(samples) & _is_singular(x), x, is_operand)


def _run_body(jaxpr: Jaxpr, arguments: Sequence[_Samples]) -> list[_Samples]:
    """Return the outputs of `jaxpr` in its dtypes, and with all samples of each float."""
    inputs = [Value(a.shape, a.dtype, len(x) > 1) for a, x in zip(jaxpr.in_avals, arguments)]
    ops: list[Op] = []
    outputs = inline_jaxpr(jaxpr, inputs, ops)
    return _conform(_run_ops(ops, dict(zip(inputs, arguments)), outputs), jaxpr.out_avals)


def _conform(arrays: Sequence[_Samples], types: Sequence[Value | ShapedArray]) -> list[_Samples]:
    """Give `arrays` a structure that only depends on `types`, as a carry or a branch must have."""
    return [
        tuple(x[k % len(x)].astype(t.dtype) for k in range(_SAMPLE_COUNT)) if _is_float(t) else x
        for x, t in zip(arrays, types)
    ]


def _run_scan(op: Op, operands: list[_Samples]) -> list[_Samples]:
    start, count = count_scan_operands(op)
    constants, initial, rows = operands[:start], operands[start:][:count], operands[start + count :]

    def advance(carry: list[_Samples], row: list[_Samples]) -> tuple[list, list]:
        results = _run_body(get_body(op.params), constants + carry + row)
        return results[:count], results[count:]

    options = {name: op.params[name] for name in ("length", "reverse")}
    return [*itertools.chain(*lax.scan(advance, _conform(initial, op.outputs), rows, **options))]


def _run_while(op: Op, operands: list[_Samples]) -> list[_Samples]:
    count = len(op.outputs)
    (test, test_operands), (step, step_operands) = list_bodies(op.name, op.params, operands)
    if test.out_avals[0].shape:  # `vmap` has given each element its own test.
        return _run_leaf(op, operands)
    return lax.while_loop(
        lambda carry: _run_body(test, test_operands[:-count] + carry)[0][0],
        lambda carry: _run_body(step, step_operands[:-count] + carry),
        _conform(operands[-count:], op.outputs),
    )


def _run_cond(op: Op, operands: list[_Samples]) -> list[_Samples]:
    if op.params.get("branches_platforms"):  # which only JAX's own functions have
        return _run_leaf(op, operands)
    branches = [functools.partial(_run_body, jaxpr) for jaxpr in op.params["branches"]]
    return lax.switch(operands[0][0], branches, operands[1:])


_CONTROL_FLOW_RULES: dict[str, Callable[[Op, list[_Samples]], list[_Samples]]] = {
    "cond": _run_cond,
    "remat2": lambda op, operands: _run_body(get_body(op.params), operands),
    "scan": _run_scan,
    "while": _run_while,
}
