"""Emit the instructions for one arithmetic node of a kernel."""

from collections.abc import Callable

from ...ir.nodes import Node
from ...ir.opcodes import BOOL, REDUCTIONS, Opcode
from ...special import elementary, gamma
from ...tracing.program import SUBSTITUTES
from .arithmetic import PRIMITIVE_NAMES, ArithmeticBuilder
from .builder import INTEGER, Operand
from .scalarize import emit_special_function

SPECIAL_FUNCTIONS: dict[Opcode, Callable] = {
    **{Opcode[name.upper()]: function for name, function in SUBSTITUTES.items()},
    **{Opcode[name.upper()]: function for name, function in gamma.EXCESS_FUNCTIONS.items()},
    Opcode.COS: elementary.cos,
    Opcode.EXP: elementary.exp,
    Opcode.EXPM1: elementary.expm1,
    Opcode.LOGISTIC: elementary.logistic,
    Opcode.SIGNED_POWER: elementary.power,
    Opcode.SIN: elementary.sin,
    Opcode.TANH: elementary.tanh,
    Opcode.TRIGAMMA: gamma.trigamma,
}
# What generated code can express. Any other work on the data alone is left to JAX.
OPCODES = frozenset({
    *SPECIAL_FUNCTIONS, *(x for x in Opcode if x.name.lower() in PRIMITIVE_NAMES),
    *REDUCTIONS - {Opcode.CONTRACT}, Opcode.BITCAST, Opcode.COLUMN, Opcode.CONSTANT, Opcode.CONVERT,
    Opcode.INTEGER_POW, Opcode.IOTA, Opcode.MASK, Opcode.MASKED, Opcode.PARAMETER, Opcode.ROUND,
    Opcode.ROW_COUNT, Opcode.SELECT, Opcode.STATE,
})  # fmt: skip


def store_node(builder: ArithmeticBuilder, value: Operand, pointer: Operand) -> None:
    """Store the value of a node. A boolean becomes a word of equal bits, which is a mask."""
    is_boolean = value.dtype == BOOL
    builder.store(
        builder.select(value, builder.lift(-1, INTEGER), 0) if is_boolean else value, pointer
    )


def load_node(builder: ArithmeticBuilder, node: Node, pointer: Operand) -> Operand:
    if node.dtype == BOOL or node.opcode is Opcode.MASK:
        return builder.apply("lt", builder.load(pointer, INTEGER), 0)
    return builder.load(pointer, node.dtype)


def emit_node(builder: ArithmeticBuilder, node: Node, *args: Operand) -> Operand:
    """Return the value of `node`, which reads no input and is not a reduction, from its `args`."""
    match node.opcode:
        case Opcode.CONSTANT:
            return builder.lift(node.constant, node.dtype)
        case Opcode.SELECT:
            return builder.select(*args)
        case Opcode.MASK:  # A vector of booleans is a mask already.
            return args[0]
        case Opcode.MASKED:
            return builder.select(args[1], args[0], 0.0)
        case Opcode.CONVERT:
            return builder.convert(args[0], node.dtype)
        case Opcode.BITCAST:
            return builder.bitcast(args[0], node.dtype)
        case Opcode.INTEGER_POW:
            return builder.raise_to_power(args[0], *node.immediates)
        case Opcode.ROUND:
            name = "llvm.roundeven" if node.immediates[0] else "llvm.round"
            return builder.call(name, node.dtype, *args)
        case Opcode.LGAMMA if node.is_rowwise and not node.is_varying:
            return emit_special_function(builder, gamma.look_up_lgamma, *args)
        case opcode if opcode in SPECIAL_FUNCTIONS:
            return emit_special_function(builder, SPECIAL_FUNCTIONS[opcode], *args)
    return builder.apply(node.opcode.name.lower(), *args)
