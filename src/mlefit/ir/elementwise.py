"""Lowering rules for elementwise primitives, and for functions with a custom JVP rule."""

import functools
import itertools
import math
from collections.abc import Callable

import numpy as np

from ..tracing.fingerprint import trace_rule
from ..tracing.gamma_differences import EXPANSIONS
from ..tracing.indexing import Index, UnsupportedOperationError, broadcast_index, get_row_shape
from ..tracing.jax_compat import LOGADDEXP_RULE, LOGSUMEXP_RULE, XLOGY_RULE, get_body
from ..tracing.jax_patterns import XLOG_OFFSET, XLOG_RULES
from ..tracing.primitives import COMPARISONS
from ..tracing.program import Op, Value, widen_dtype
from .context import MAX_DERIVATIVE_ORDER, LoweringContext
from .differentiate import collapse_derivatives
from .nodes import Graph, GraphTooLargeError, Node
from .opcodes import BOOL, FLOAT, Opcode

# The float primitives that the IR simplifies and differentiates itself.
FLOAT_RULES: dict[str, Callable[..., Node]] = {
    "add": Graph.add,
    "add_any": Graph.add,
    "mul": Graph.multiply,
    "abs": Graph.abs,
    "exp": Graph.exp,
    "sqrt": Graph.sqrt,
    "log": Graph.log,
    "log1p": Graph.log1p,
    "sub": lambda graph, a, b: a - b,
    "neg": lambda graph, x: -x,
    "square": lambda graph, x: x * x,
    "max": lambda graph, a, b: b if a.constant == -math.inf else graph.emit(Opcode.MAX, a, b),
    "min": lambda graph, a, b: -graph.emit(Opcode.MAX, -a, -b),
    "lgamma": lambda graph, x: graph.emit(Opcode.LGAMMA, x),
}
# These round differently, which work on the data alone must not: floor(y / 3) would change.
_VARYING_FLOAT_RULES: dict[str, Callable[..., Node]] = FLOAT_RULES | {
    "div": lambda graph, a, b: a * graph.reciprocal(b),
    "rsqrt": lambda graph, x: graph.reciprocal(graph.sqrt(x)),
    "integer_pow": Graph.integer_power,
    "pow": lambda graph, base, exponent: graph.power(base, graph.convert(exponent)),
    "polynomial": lambda graph, x, *terms: functools.reduce(lambda a, b: a * x + b, terms[::-1]),
}

# Folded on integer and boolean constants, so that a constant index selects its element directly.
_CONSTANT_FUNCTIONS: dict[Opcode, Callable[..., np.generic]] = {
    Opcode.ADD: np.add, Opcode.SUB: np.subtract, Opcode.MUL: np.multiply, Opcode.NEG: np.negative,
    Opcode.MAX: np.maximum, Opcode.MIN: np.minimum, Opcode.AND: np.bitwise_and,
    Opcode.OR: np.bitwise_or, Opcode.XOR: np.bitwise_xor, Opcode.NOT: np.invert,
}  # fmt: skip
# A larger shift of the row numbers could overflow an int32.
_MAX_IOTA_START = 1 << 10


def apply_binary(name: str, a: Node, b: Node, dtype: np.dtype) -> Node:
    """Return the arithmetic or logical primitive `name` of `a` and `b`, in `dtype`."""
    graph, dtype = a.graph, widen_dtype(dtype)
    if dtype == FLOAT:
        return FLOAT_RULES[name](graph, a, b)
    opcode, args = Opcode[name.upper()], [graph.convert(a, dtype), graph.convert(b, dtype)]
    return _fold_integers(opcode, args) or graph.emit(opcode, *args)


def _fold_integers(opcode: Opcode, args: list[Node]) -> Node | None:
    """Return `opcode(*args)` if it is an integer or boolean constant, or a shifted IOTA."""
    graph, dtype = args[0].graph, args[0].dtype
    if dtype == FLOAT or opcode not in _CONSTANT_FUNCTIONS:
        return None
    if all(arg.constant is not None for arg in args):
        arrays = (np.array([arg.constant], dtype) for arg in args)  # which wrap without a warning
        return graph.lift(_CONSTANT_FUNCTIONS[opcode](*arrays).item(), dtype)
    orders = {Opcode.ADD: [args, args[::-1]], Opcode.SUB: [args]}.get(opcode, [])
    for iota, shift in orders if dtype.itemsize >= 4 else ():
        if iota.opcode is Opcode.IOTA and shift.constant is not None:
            dim, start, step = iota.immediates
            start += int(shift.constant) * (1 if opcode is Opcode.ADD else -1)
            if step > 0 and 0 <= start <= _MAX_IOTA_START:
                return graph.count_positions((dim, start, step), dtype, iota.domain)
    return None


def _read_operands(context: LoweringContext, op: Op, index: Index) -> list[Node]:
    if any(value.dtype.kind == "c" for value in op.inputs):
        raise UnsupportedOperationError("complex numbers")
    return [context.read(value, broadcast_index(index, value)) for value in op.inputs]


def lower_elementwise(context: LoweringContext, op: Op, output: Value, index: Index) -> Node:
    graph, args, params = context.graph, _read_operands(context, op, index), op.params
    dtype, is_varying = widen_dtype(output.dtype), any(arg.is_varying for arg in args)
    match op.name:
        case "copy":
            return args[0]
        case "freeze":
            mask, x = args
            return x if params["is_operand"] else graph.select(mask, graph.stop_gradient(x), x)
        case "univariate":
            return collapse_derivatives(*args)
        case "stop_gradient":
            return graph.stop_gradient(args[0])
        case "convert_element_type":
            # An integer that does not fit fails the runtime checks.
            is_exact = args[0].dtype.kind == dtype.kind == "i" and dtype.itemsize >= 4
            is_elided = is_exact and args[0].constant is None
            return args[0] if is_elided else graph.convert(args[0], dtype)
        case "lt" if args[0].opcode is Opcode.IOTA and args[1].constant == 0:
            return graph.lift(
                False, BOOL
            )  # so that X[arange(n), y] is known to stay within its row
        case "select_n" if args[0].dtype == BOOL:
            return graph.select(args[0], args[2], args[1])
        case "select_n" if args[0].constant is not None or any(x.is_active for x in args):
            return graph.select_case(args[0], args[1:])
        case name if name in COMPARISONS:
            return graph.compare(Opcode[name.upper()], *args)
    # The parameter of `integer_pow`, of `round`, or of an incomplete gamma or beta function.
    immediates = (*(int(params[key]) for key in ("y", "rounding_method") if key in params),)
    immediates += params.get("orders", ())
    rules = _VARYING_FLOAT_RULES if is_varying else FLOAT_RULES
    if args[0].dtype == dtype == FLOAT and op.name in rules:
        return rules[op.name](graph, *args, *immediates)
    opcode = Opcode.__members__.get((name := params.get("function", op.name)).upper())
    dtypes = (widen_dtype(params.get("out_dtype") or value.dtype) for value in op.inputs)
    if name in EXPANSIONS:
        node = context.read_expansion(op, output, index, EXPANSIONS[name])
    elif opcode is None or opcode not in context.opcodes:
        raise UnsupportedOperationError(f"`{name}`")
    elif folded := _fold_integers(opcode, args := list(map(graph.convert, args, dtypes))):
        return folded
    else:
        node = graph.emit(opcode, *args, immediates=immediates, is_active=False)
    is_active = dtype == FLOAT and any(arg.is_active for arg in args)
    return _attach_jvp(context, op, output, index, node) if is_active else node


def lower_bitcast(context: LoweringContext, op: Op, output: Value, index: Index) -> Node | None:
    graph, (source,) = context.graph, op.inputs
    if source.shape != output.shape:
        return None
    x = graph.convert(context.read(source, index), source.dtype)  # which may be float32
    bits = graph.emit(Opcode.BITCAST, x, dtype=output.dtype, is_active=False)
    return graph.convert(bits, widen_dtype(output.dtype))


def lower_custom_jvp(context: LoweringContext, op: Op, output: Value, index: Index) -> Node:
    """Lower the call with its rule, or with a better one for a few of JAX's functions.

    Their rules repeat exponentials, or hide the logarithm that would cancel one.
    """
    graph, order = context.graph, context.get_derivative_order(op)
    if op.rule == LOGADDEXP_RULE:
        return graph.logaddexp(*_read_operands(context, op, index))
    if (op, "value") not in context.inlined_outputs:
        order = order if op.rule == LOGSUMEXP_RULE else 0
        outputs = context.inline_jaxpr(get_body(op.params), op.inputs, order)
        context.inlined_outputs[op, "value"] = outputs
    node = context.read(context.inlined_outputs[op, "value"][op.outputs.index(output)], index)
    if op.rule in XLOG_RULES:
        x, y = _read_operands(context, op, index)
        offset: Node | float = 0.0
        if not x.is_varying and (y.is_rowwise or not x.is_rowwise):
            offset = graph.select(graph.compare(Opcode.EQ, x, 0.0), XLOG_OFFSET, 0.0)
        log = graph.log(y, offset) if op.rule == XLOGY_RULE else graph.log1p(y, offset)
        return graph.differentiate_as(node, x * log)
    if op.rule == LOGSUMEXP_RULE:
        sizes = [math.prod(value.shape) for value in op.inputs + op.outputs]
        is_pair = sizes == [2 * sizes[-1], sizes[-1]]
        if not (is_pair and get_row_shape(index)) or order < MAX_DERIVATIVE_ORDER:
            return node
        # `logaddexp` takes one exponential. The rule names its operands, whatever a `vmap` did.
        return graph.logaddexp(*_attach_jvp(context, op, output, index, node).args[1::2])
    if node.dtype != FLOAT:
        return node
    return _attach_jvp(context, op, output, index, graph.stop_gradient(node))


def _attach_jvp(context: LoweringContext, op: Op, output: Value, index: Index, node: Node) -> Node:
    """Return `node` with the partial derivatives that the JVP rule of `op` gives `output`."""
    if (order := context.get_derivative_order(op)) == 0:
        return node
    if (op, "jvp") not in context.inlined_outputs:
        is_differentiated = [value.is_varying and value.dtype.kind == "f" for value in op.inputs]
        primals = list(itertools.compress(op.inputs, is_differentiated))
        tangents = [Value(primal.shape, primal.dtype, is_varying=True) for primal in primals]
        context.primals.update(zip(tangents, primals))
        try:
            rule = trace_rule(op, op.inputs, is_differentiated)
        except (TypeError, ValueError, NotImplementedError) as error:
            raise GraphTooLargeError(f"`{op.name}`, which JAX cannot differentiate") from error
        outputs = context.inline_jaxpr(rule, [*op.inputs, *tangents], order - 1)
        context.inlined_outputs[op, "jvp"] = outputs
    tangent = context.read(context.inlined_outputs[op, "jvp"][op.outputs.index(output)], index)
    args = [node]
    for leaf, partial in _extract_coefficients(tangent).items():
        args += [context.read(*context.tangent_leaves[leaf]), partial]
    return context.graph.emit(Opcode.CUSTOM_RULE, *args)


def _extract_coefficients(tangent: Node) -> dict[Node, Node]:
    """Return the coefficient of each TANGENT leaf in `tangent`, which is linear in them."""
    graph = tangent.graph

    @functools.cache
    def extract_form(node: Node) -> dict[Node, Node]:
        form, args = {node: graph.one} if node.opcode is Opcode.TANGENT else {}, node.args
        parts = [extract_form(arg) if arg.reads_tangent else {} for arg in args]
        for leaf in dict.fromkeys(itertools.chain(*parts)):
            match node.opcode, [part.get(leaf, graph.zero) for part in parts]:
                case Opcode.ADD, [a, b]:
                    form[leaf] = a + b
                case Opcode.MUL, [a, b]:
                    form[leaf] = a * args[1] + b * args[0]
                case Opcode.SELECT, [_, a, b]:
                    form[leaf] = graph.select(args[0], a, b)
                case _:
                    raise UnsupportedOperationError("a custom derivative that mixes rows")
        return form

    return extract_form(tangent)
