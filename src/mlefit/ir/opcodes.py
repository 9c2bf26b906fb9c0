"""The operations of the IR, each with its arity and the dtype of its result."""
# ruff: noqa: PIE796 (`Opcode.__new__` gives each member a distinct value)

from enum import Enum
from typing import Literal

import numpy as np

FLOAT, BOOL = np.dtype(np.float64), np.dtype(bool)


class Opcode(Enum):
    """An operation on the scalars of one row.

    Each name on a line is a distinct member with that line's signature. `arity` is None for a
    variadic opcode. `result_dtype` is a dtype, "operand" for that of the last operand, or
    "declared" if the node states it. There is no implicit conversion: the operands of arithmetic
    have one dtype. Square brackets in a comment list the node's `immediates`.
    """

    def __new__(cls, *signature: object) -> "Opcode":
        member = object.__new__(cls)
        member._value_ = len(cls.__members__)
        return member

    def __init__(self, arity: int | None, result_dtype: np.dtype | Literal["operand", "declared"]):
        self.arity, self.result_dtype = arity, result_dtype

    CONSTANT = 0, "declared"
    PARAMETER = 0, FLOAT  # [slot]
    LOOKUP = 1, FLOAT  # [parameter slots]: the one that the operand, which is in range, selects
    DOT = 1, FLOAT  # [parameter slots]: their inner product with a row of a MATRIX
    COLUMN = MATRIX = RECURRENCE = 0, "declared"  # [slot]
    ROW_COUNT = 0, FLOAT  # [domain]
    IOTA = 0, "declared"  # [dim, start, step]: start + step * (position along `dim` of the domain)

    STATE = 0, "declared"  # [number]: the value that a loop carries into this row

    FINAL = 1, "operand"  # [domain]: the value of a STATE after the last row
    SUM = SUM_LOG1P = 1, FLOAT  # [domain]: the sum of x, or of log1p(x) for x from 0 to 1
    # [domain, *shape]: X' w or X' diag(w) Z from (w, X[, Z]). An integer operand in place of a
    # MATRIX stands for its matrix of indicators.
    CONTRACT = None, FLOAT

    SELECT = 3, "operand"  # (condition, if true, if false)
    MASK = 1, np.dtype(np.int8)  # all bits set if the operand is true
    MASKED = 2, FLOAT  # (x, MASK): x or 0
    CONVERT = BITCAST = 1, "declared"
    RECIPROCAL = TRIGAMMA = 1, FLOAT
    LGAMMA_EXCESS = DIGAMMA_EXCESS = TRIGAMMA_EXCESS = 5, FLOAT  # see `special/gamma.py`
    SIGNED_POWER = 3, FLOAT  # (number with the sign of the base, log(abs(base)), exponent)
    IGAMMA = IGAMMAC = 2, FLOAT  # [order of the derivative in each operand]
    REGULARIZED_INCOMPLETE_BETA = 3, FLOAT  # likewise
    GAMMAINCINV = GAMMAINCCINV = 2, FLOAT
    BETAINCINV = 3, FLOAT

    # These have the semantics of the JAX primitive of the same name.
    EQ = NE = LT = LE = GT = GE = 2, BOOL
    IS_FINITE = 1, BOOL
    ABS = NEG = NOT = SIGN = SQUARE = 1, "operand"
    INTEGER_POW = 1, "operand"  # [exponent]
    ADD = SUB = MUL = DIV = REM = MAX = MIN = AND = OR = XOR = 2, "operand"
    SHIFT_LEFT = SHIFT_RIGHT_ARITHMETIC = SHIFT_RIGHT_LOGICAL = 2, "operand"
    CLAMP = 3, "operand"
    SELECT_N = POLYNOMIAL = None, "operand"
    ROUND = 1, FLOAT  # [1 to round ties to even, 0 to round them away from zero]
    FLOOR = CEIL = SQRT = RSQRT = CBRT = ONE_MINUS_SQUARE = 1, FLOAT
    EXP = EXP2 = EXPM1 = LOG = LOG2 = LOG1P = LOGISTIC = 1, FLOAT
    SIN = COS = TAN = SINPI = COSPI = ASIN = ACOS = ATAN = 1, FLOAT
    SINH = COSH = TANH = ASINH = ACOSH = ATANH = 1, FLOAT
    LGAMMA = DIGAMMA = ERF = ERFC = ERF_INV = BESSEL_I0E = BESSEL_I1E = 1, FLOAT
    ATAN2 = POLYGAMMA = ZETA = IGAMMA_GRAD_A = 2, FLOAT
    POW = 2, FLOAT  # the exponent may be an integer

    # No kernel holds the rest. A wrapper has the value of its first operand, and the other
    # operands define its derivatives.
    STOP_GRADIENT = 1, FLOAT
    TOTAL = 1, FLOAT  # [domain]: the derivatives of the sum of `Node.summand`
    CUSTOM_RULE = None, FLOAT  # (value, x, partial derivative in x, ...)
    SCALED_EXP = 2, FLOAT  # (value, x), for a constant multiple of exp(x)
    QUOTIENT = 3, FLOAT  # (value, a, b), for a / b where b has the value 1
    TAYLOR = 4, FLOAT  # (value, x, first derivative, second derivative)
    LOGADDEXP = 4, FLOAT  # (value, a, b, exp(-abs(a - b)))
    TANGENT = 0, FLOAT  # [number]: a tangent input of a JVP rule
    SMALL_LOG1P = 1, FLOAT  # a term of a SUM_LOG1P


REDUCTIONS = frozenset({Opcode.FINAL, Opcode.SUM, Opcode.SUM_LOG1P, Opcode.CONTRACT})
# What XLA compiles. It leaves loops to JAX, as a RECURRENCE.
XLA_OPCODES = frozenset(Opcode) - {Opcode.STATE, Opcode.FINAL}
# These read many parameters. Their adjoints are weights for each row, which CONTRACT sums.
VECTOR_READS = frozenset({Opcode.DOT, Opcode.LOOKUP})
PARAMETER_READS = VECTOR_READS | {Opcode.PARAMETER}
WRAPPERS = frozenset({
    Opcode.STOP_GRADIENT, Opcode.TOTAL, Opcode.CUSTOM_RULE, Opcode.SCALED_EXP, Opcode.QUOTIENT,
    Opcode.TAYLOR, Opcode.LOGADDEXP,
})  # fmt: skip
