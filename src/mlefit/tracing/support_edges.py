"""Find the inequalities that delimit a program's support, where its total is finite.

A comparison, or the argument of a logarithm, a root or a power, is a candidate. Its *margin* is the
distance from equality, or from the end of the function's domain. An element of it is an *edge* if
the total would not be finite with the comparison negated, or with the argument out of its domain.
That is tested by evaluation, so it holds for `where`, `select`, `log(pdf)` and any masks alike.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .jax_compat import XLOG1PY_RULE, XLOGY_RULE, get_body
from .primitives import COPIES
from .program import Environment, Op, Program, Value, inline_jaxpr

_SELECTING = COPIES | {"select_n"}
_CALLS = frozenset(["custom_jvp_call", "custom_vjp_call", "remat2"])
_ORDERINGS = frozenset(["ge", "gt", "le", "lt"])
# By primitive or derivative rule: the index of an operand, and the lower end of its domain.
_DOMAINS = {
    "log": (0, 0.0), "log1p": (0, -1.0), "pow": (0, 0.0), "rsqrt": (0, 0.0), "sqrt": (0, 0.0),
    XLOGY_RULE: (1, 0.0), XLOG1PY_RULE: (1, -1.0),
}  # fmt: skip
_ROOTS = frozenset(["pow", "sqrt"])  # which are finite at the end of their domain
_NONNEGATIVE = frozenset(["abs", "cosh", "exp", "logistic", "sqrt", "square"])
# A constant below this stands for -inf, as in `where(y > loc, terms, -1e10)`.
_MAX_PENALTY = -1e4
_FINITE, _MINUS_INFINITY, _NAN = range(3)


class Margin(NamedTuple):
    """`left - right`, which changes its sign where `op` changes its result or leaves its domain."""

    op: Op
    left: Value
    right: Value | float

    @property
    def shape(self) -> tuple[int, ...]:
        return np.broadcast_shapes(self.left.shape, getattr(self.right, "shape", ()))

    def evaluate(self, arrays: Environment) -> Array:
        return arrays[self.left] - (
            arrays[self.right] if isinstance(self.right, Value) else self.right
        )


def expose_margins(program: Program) -> Program:
    """Return `program` without row-wise calls and `stop_gradient`, which hide margins."""

    def is_opaque(op: Op) -> bool:
        is_call = op.name in _CALLS and not op.rule and any(value.shape for value in op.outputs)
        return op.is_varying and (is_call or op.name == "stop_gradient")

    def apply_exposed(op: Op, *operands: Array) -> list[Array]:
        if not is_opaque(op):
            return op.bind(*operands)
        if op.name == "stop_gradient":
            return list(operands)
        ops, inputs = list[Op](), [replace(value, op=None, constant=None) for value in op.inputs]
        outputs = inline_jaxpr(get_body(op.params), inputs, ops)
        arrays = Environment(zip(inputs, operands)).run(ops, apply_exposed)
        return [arrays[value] for value in outputs]

    def evaluate(*arguments: Array) -> list[Array]:
        arrays = Environment(zip(program.arguments, arguments)).run(program.ops, apply_exposed)
        return [arrays[value] for value in program.outputs]

    if not any(map(is_opaque, program.ops)):
        return program
    return program.replace_ops(jax.make_jaxpr(evaluate)(*(v.spec for v in program.arguments)))


def list_margins(program: Program) -> list[Margin]:
    """Return the candidates that depend on the parameters, outside any loop, branch or call."""
    margins = []
    for op in program.ops:
        if op.name in _ORDERINGS and op.is_varying and op.inputs[0].dtype.kind == "f":
            margins.append(Margin(op, *op.inputs))
        elif domain := _DOMAINS.get(op.rule or op.name):
            operand = op.inputs[domain[0]]
            is_safe = operand.op is not None and operand.op.name in _NONNEGATIVE
            # The logarithm of a scalar, such as a scale, is infinite at 0 and needs no barrier.
            if operand.is_varying and not is_safe and (operand.shape or op.name in _ROOTS):
                margins.append(Margin(op, operand, domain[1]))
    return margins


def locate_edges(
    program: Program, inputs: Sequence[Array], x: Array, neighbour: Array
) -> list[tuple[Array, Array, Array]]:
    """Return the signs, the spacing and the reach of each margin, at `x` inside the support.

    The signs make the edges positive, and are 0 for the other elements. The reach is a distance
    that covers the nearer edges. A single margin may be almost 0, so its change at `neighbour`, a
    generic point near `x`, adds to its size.
    """
    margins = program.analyse(list_margins)
    arrays, moved = (program.evaluate([point, *inputs]) for point in (x, neighbour))
    results = []
    for margin, is_edge in zip(margins, _test_margins(program, margins, [x, *inputs])):
        distance = margin.evaluate(arrays)
        is_edge &= jnp.isfinite(distance)
        sizes = jnp.abs(distance)
        if distance.size == 1:
            sizes += jnp.nan_to_num(jnp.abs(margin.evaluate(moved) - distance), posinf=0.0)
        count = jnp.maximum(is_edge.sum(), 1)
        mean = jnp.maximum(jnp.where(is_edge, sizes, 0.0).sum() / count, np.finfo(float).tiny)
        signs = jnp.where(is_edge, jnp.sign(distance), 0.0)
        results.append((signs, mean / count, mean * jnp.maximum(0.5, 4 / count)))
    return results


def _test_margins(program: Program, margins: list[Margin], arguments: list[Array]) -> list[Array]:
    """Return for each margin a mask of the elements beyond which the total is not finite."""
    indices = {margin.op: k for k, margin in enumerate(margins)}
    summands = [op.inputs[0] for op in program.ops if op.name == "reduce_sum" and op.is_varying]
    terms = [value for value in program.outputs + summands if value.dtype.kind == "f"]
    # NaN then means an untaken branch that was evaluated out of its domain, which is no edge.
    constants = {
        value: jnp.full((), -jnp.inf, value.dtype)
        for op in program.ops
        for value in op.inputs
        if value.literal is not None and value.dtype.kind == "f"
        if op.name in _SELECTING and not value.literal > _MAX_PENALTY
    }

    def apply_crossed(crossed_index: Array, op: Op, *operands: Array) -> list[Array]:
        if (k := indices.get(op)) is None:
            return op.apply(*operands)
        if op.name in _ORDERINGS:
            return [op.apply(*operands)[0] ^ (crossed_index == k)]
        j, end = _DOMAINS[op.rule or op.name]
        outside = jnp.where(crossed_index == k, end - 1.0, operands[j])
        return op.apply(*operands[:j], outside, *operands[j + 1 :])

    def evaluate_crossed(crossed_index: Array) -> tuple[Array, list[Array]]:
        known = Environment([*zip(program.arguments, arguments), *constants.items()])
        arrays = known.run(program.ops, partial(apply_crossed, crossed_index))
        total = sum((arrays[output].sum(dtype=float) for output in program.outputs), jnp.zeros(()))
        return _classify(total), [_classify(arrays[value]) for value in terms]

    # The last evaluation crosses nothing.
    totals, crossed_terms = lax.map(evaluate_crossed, jnp.arange(len(margins) + 1))
    masks = []
    for k, margin in enumerate(margins):
        invalid = _MINUS_INFINITY if margin.op.name in _ORDERINGS else _NAN
        is_changed = is_edge = jnp.zeros(margin.shape, bool)
        for array in (array for array in crossed_terms if array.shape[1:] == margin.shape):
            is_changed |= array[k] != array[-1]
            is_edge |= (array[-1] == _FINITE) & (array[k] == invalid)
        # A condition such as `all(y > loc)` changes the total, and no term.
        is_edge = jnp.where(is_changed.any(), is_edge, totals[k] == invalid)
        masks.append(is_edge & (totals[k] != _FINITE))
    return masks


def _classify(array: Array) -> Array:
    """Return one byte for each element: `_FINITE`, `_MINUS_INFINITY` or else `_NAN`."""
    invalid = jnp.where(jnp.isneginf(array), _MINUS_INFINITY, _NAN)
    return jnp.where(jnp.isfinite(array), _FINITE, invalid).astype(np.int8)
