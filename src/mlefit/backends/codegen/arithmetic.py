"""JAX's elementwise primitives as LLVM instructions, with XLA's results at every edge.

Contraction to fused multiply-adds is the only fast-math flag, so NaN and infinity propagate.
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from ...ir.opcodes import BOOL, FLOAT
from .builder import FunctionBuilder, Operand

# For each primitive: its NumPy function, which folds constants, and its instruction or intrinsic
# for floats, for signed integers, and for unsigned ones and booleans.
_INSTRUCTIONS: dict[str, tuple[Callable, str, str, str]] = {
    "add": (np.add, "fadd contract", "add", "add"),
    "sub": (np.subtract, "fsub contract", "sub", "sub"),
    "mul": (np.multiply, "fmul contract", "mul", "mul"),
    "and": (np.bitwise_and, "", "and", "and"),
    "or": (np.bitwise_or, "", "or", "or"),
    "xor": (np.bitwise_xor, "", "xor", "xor"),
    "eq": (np.equal, "fcmp oeq", "icmp eq", "icmp eq"),
    "ne": (np.not_equal, "fcmp une", "icmp ne", "icmp ne"),
    "lt": (np.less, "fcmp olt", "icmp slt", "icmp ult"),
    "le": (np.less_equal, "fcmp ole", "icmp sle", "icmp ule"),
    "gt": (np.greater, "fcmp ogt", "icmp sgt", "icmp ugt"),
    "ge": (np.greater_equal, "fcmp oge", "icmp sge", "icmp uge"),
    "div": (np.divide, "fdiv", "", ""),
    "rem": (np.fmod, "frem", "", ""),
    "neg": (np.negative, "fneg", "", ""),
    "max": (np.maximum, "", "llvm.smax", "llvm.umax"),
    "min": (np.minimum, "", "llvm.smin", "llvm.umin"),
    "abs": (np.abs, "llvm.fabs", "", ""),
    "sqrt": (np.sqrt, "llvm.sqrt", "", ""),
    "floor": (np.floor, "llvm.floor", "", ""),
    "ceil": (np.ceil, "llvm.ceil", "", ""),
}
# The C library computes these, a lane at a time.
LIBRARY_FUNCTIONS = frozenset({
    "acos", "acosh", "asin", "asinh", "atan", "atan2", "atanh", "cbrt", "cos", "cosh", "exp2",
    "log2", "pow", "sin", "sinh", "tan",
})  # fmt: skip
# For each primitive, the constant operand that leaves the other unchanged, and one that is the
# result. As in the IR, a product with a literal 0 is 0, which keeps a triangular matrix triangular.
_IDENTITIES = {"add": (0, None), "mul": (1, 0)}
_BOOLEAN_IDENTITIES = {"and": (True, False), "or": (False, True)}


class ArithmeticBuilder(FunctionBuilder):
    """Adds arithmetic, for the primitives in `PRIMITIVE_NAMES`, and folds its constants."""

    def apply(self, name: str, *arguments: Operand | float) -> Operand:
        """Return the primitive `name` of `arguments`. A number takes the dtype of the others."""
        dtype = next(x.dtype for x in arguments if isinstance(x, Operand))
        operands = [x if isinstance(x, Operand) else self.lift(x, dtype) for x in arguments]
        if name in LIBRARY_FUNCTIONS:
            return self._call_library(name, [self.convert(x, FLOAT) for x in operands])
        fold, *instructions = _INSTRUCTIONS.get(name, (None, "", "", ""))
        if not (instruction := instructions["fi".find(dtype.kind)]):
            return _EXPANSIONS[name](self, *operands)
        if fold and all(x.constant is not None for x in operands):
            with np.errstate(all="ignore"):
                result = fold(*(x.constant for x in operands))
            return self.lift(result, result.dtype)
        if identities := (_BOOLEAN_IDENTITIES if dtype == BOOL else _IDENTITIES).get(name):
            for x, other in (operands, operands[::-1]):
                if x.constant is not None and x.constant in identities:
                    return other if x.constant == identities[0] else x
        if name == "rem" and operands[1].constant == 1:  # as in a test for integers
            fraction = self.apply("sub", operands[0], self.call("llvm.trunc", dtype, operands[0]))
            return self.call("llvm.copysign", dtype, fraction, operands[0])
        if instruction.startswith("llvm."):
            return self.call(instruction, dtype, *operands)
        names = ", ".join(x.name for x in operands)
        result_dtype = BOOL if "cmp" in instruction else dtype
        return self.emit(f"{instruction} {operands[0].type} {names}", result_dtype)

    def _call_library(self, name: str, operands: list[Operand]) -> Operand:
        lanes = ([self.get_lane(x, lane) for x in operands] for lane in range(self.width))
        return self.join_lanes([self.call(name, "double", *lane) for lane in lanes], FLOAT)

    def select(self, condition: Operand, if_true: Operand, if_false: Operand | float) -> Operand:
        if not isinstance(if_false, Operand):
            if_false = self.lift(if_false, if_true.dtype)
        if condition.constant is not None or if_true.name == if_false.name:
            return if_true if condition.constant else if_false
        return self.emit(f"select {condition}, {if_true}, {if_false}", if_true.dtype)

    def convert(self, x: Operand, dtype: np.dtype) -> Operand:
        """Return `x` as `dtype`. A float saturates, and NaN becomes 0, as in XLA."""
        source, sign = x.dtype, "s" if "i" in (x.dtype.kind, dtype.kind) else "u"
        if source == dtype:
            return x
        if dtype == BOOL:
            return self.apply("ne", x, 0)
        if source.kind == "f" and dtype.kind != "f":
            return self.call(f"llvm.fpto{sign}i.sat", dtype, x)
        if x.constant is not None:
            return self.lift(x.constant, dtype)
        if source == BOOL:
            return self.select(x, self.lift(1, dtype), 0)
        is_wider = dtype.itemsize > source.itemsize
        if dtype.kind == "f":
            resize = "fpext" if is_wider else "fptrunc"
            instruction = resize if source.kind == "f" else f"{sign}itofp"
        elif is_wider:
            instruction = "sext" if source.kind == "i" else "zext"
        else:
            instruction = "trunc" if dtype.itemsize < source.itemsize else "bitcast"
        return self.emit(f"{instruction} {x} to {self.get_type(dtype)}", dtype)

    def bitcast(self, x: Operand, dtype: np.dtype) -> Operand:
        return self.emit(f"bitcast {x} to {self.get_type(dtype)}", dtype)

    def raise_to_power(self, x: Operand, exponent: int) -> Operand:
        if exponent <= 0:
            one = self.lift(1, x.dtype)
            return self.apply("div", one, self.raise_to_power(x, -exponent)) if exponent else one
        square = self.apply("square", self.raise_to_power(x, exponent // 2))
        return self.apply("mul", square, x) if exponent % 2 else square


def _select_extreme(comparison: str, builder: ArithmeticBuilder, a: Operand, b: Operand) -> Operand:
    """Return the maximum or minimum of two floats, in one instruction if either is a constant."""
    a, b = (a, b) if b.constant is None else (b, a)
    extreme = builder.select(builder.apply(comparison, a, b), a, b)  # which is b if either is NaN
    return builder.select(builder.apply("ne", a, a), a, extreme)


def _divide_integers(name: str, builder: ArithmeticBuilder, a: Operand, b: Operand) -> Operand:
    """Return the quotient or the remainder, where the instruction alone would trap on 0 or -1."""
    is_signed, is_zero = a.dtype.kind == "i", builder.apply("eq", b, 0)
    is_unsafe = builder.apply("or", is_zero, builder.apply("eq", b, -is_signed))
    divisor = builder.select(is_unsafe, builder.lift(1, b.dtype), b)
    result = builder.emit(f"{'s' if is_signed else 'u'}{name} {a}, {divisor.name}", a.dtype)
    if name == "rem":
        return builder.select(is_zero, a, result)
    result = builder.select(is_unsafe, builder.apply("neg", a), result)
    return builder.select(is_zero, builder.lift(-1, a.dtype), result)


def _shift_bits(
    instruction: str, builder: ArithmeticBuilder, x: Operand, count: Operand
) -> Operand:
    """Shift `x`, where LLVM leaves the result undefined unless `count` is below the bit width."""
    bit_count = 8 * x.dtype.itemsize
    is_valid = builder.apply("eq", builder.apply("and", count, -bit_count), 0)
    count = builder.select(is_valid, count, bit_count - 1)
    shifted = builder.emit(f"{instruction} {x}, {count.name}", x.dtype)
    return shifted if instruction == "ashr" else builder.select(is_valid, shifted, 0)


def _select_case(builder: ArithmeticBuilder, which: Operand, *cases: Operand) -> Operand:
    if which.dtype == BOOL:
        return builder.select(which, cases[-1], cases[0])
    result = cases[0]
    for k, case in enumerate(cases[1:], 1):
        result = builder.select(builder.apply("ge", which, k), case, result)
    return result


def _compute_sign(builder: ArithmeticBuilder, x: Operand) -> Operand:
    nonpositive = builder.select(builder.apply("lt", x, 0), builder.lift(-1, x.dtype), x)
    return builder.select(builder.apply("gt", x, 0), builder.lift(1, x.dtype), nonpositive)


# The primitives that have no instruction for some dtype, in terms of those that do.
_EXPANSIONS: dict[str, Callable[..., Operand]] = {
    "abs": lambda b, x: b.select(b.apply("lt", x, 0), b.apply("neg", x), x),
    "clamp": lambda b, low, x, high: b.apply("min", b.apply("max", x, low), high),
    "div": partial(_divide_integers, "div"),
    "is_finite": lambda b, x: b.apply("lt", b.apply("abs", x), np.inf),
    "max": partial(_select_extreme, "gt"),
    "min": partial(_select_extreme, "lt"),
    "neg": lambda b, x: b.apply("sub", 0, x),
    "not": lambda b, x: b.apply("xor", x, -1),
    "one_minus_square": lambda b, x: b.apply("mul", b.apply("sub", 1, x), b.apply("add", 1, x)),
    "reciprocal": lambda b, x: b.apply("div", 1, x),
    "rem": partial(_divide_integers, "rem"),
    "rsqrt": lambda b, x: b.apply("div", 1, b.apply("sqrt", x)),
    "select_n": _select_case,
    "shift_left": partial(_shift_bits, "shl"),
    "shift_right_arithmetic": partial(_shift_bits, "ashr"),
    "shift_right_logical": partial(_shift_bits, "lshr"),
    "sign": _compute_sign,
    "square": lambda b, x: b.apply("mul", x, x),
}
PRIMITIVE_NAMES = frozenset({*_INSTRUCTIONS, *LIBRARY_FUNCTIONS, *_EXPANSIONS})
