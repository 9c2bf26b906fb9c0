"""Typed scalar expressions for the arithmetic of one row, simplified as they are built."""

from __future__ import annotations

import math
import operator
from collections.abc import Container, Hashable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .opcodes import BOOL, FLOAT, PARAMETER_READS, REDUCTIONS, Opcode

# Beyond this, compiling the kernel would take longer than the general path saves.
_MAX_NODE_COUNT = 30_000
_MAX_UNROLLED_POWER = 16
# A constant above this, or below its reciprocal, is extreme: its powers soon leave float64's range.
_EXTREME_MAGNITUDE = 1e30


class GraphTooLargeError(Exception):
    """The IR could express a program, but only at a size that is not worth compiling."""


@dataclass(eq=False, repr=False)
class Node:
    """One operation. The Python operators build float64 arithmetic."""

    graph: Graph
    number: int  # greater than those of `args`
    opcode: Opcode
    args: tuple[Node, ...]
    dtype: np.dtype
    immediates: tuple[int, ...]  # see `Opcode`
    constant: float | None  # of a CONSTANT
    summand: Node | None  # of a TOTAL
    domain: int  # numbers the set of rows over which the value changes, or is 0 for none
    is_varying: bool  # depends on the parameters
    is_active: bool  # has a derivative in the parameters
    is_nonnegative: bool
    has_extreme_factor: bool  # is an extreme constant, or a product that has one as a factor
    reads_tangent: bool

    @property
    def is_rowwise(self) -> bool:
        return self.domain > 0

    def __add__(self, other: Node | float) -> Node:
        return self.graph.add(self.graph.convert(self), self.graph.convert(other))

    def __sub__(self, other: Node | float) -> Node:
        return self + other * -1.0

    def __mul__(self, other: Node | float) -> Node:
        return self.graph.multiply(self.graph.convert(self), self.graph.convert(other))

    def __neg__(self) -> Node:
        return self * -1.0


class LoopState(NamedTuple):
    """The definition of a STATE node: its value in the first row, and in the next row."""

    initial: Node
    update: Node


# The first and second derivatives that are not 0, by their PARAMETER nodes in order of `number`.
type Jet = dict[tuple[Node, ...], Node]


def list_ancestors(targets: Iterable[Node], excluded: Container[Node] = ()) -> list[Node]:
    """Return `targets` and their operands in topological order, stopping at `excluded`."""
    pending = [node for node in targets if node not in excluded]
    visited = set(pending)
    while pending:
        for arg in pending.pop().args:
            if arg not in visited and arg not in excluded:
                visited.add(arg)
                pending.append(arg)
    return sorted(visited, key=lambda node: node.number)


class Graph:
    """A builder of nodes that eliminates common subexpressions and simplifies arithmetic."""

    def __init__(self) -> None:
        self._nodes: dict[Hashable, Node] = {}
        self.zero, self.one = self.lift(0.0), self.lift(1.0)
        self.true = self.lift(True, BOOL)
        self.states: dict[Node, LoopState] = {}
        self.jets: dict[Node, Jet] = {}  # see `state_derivatives.py`
        self.state_count = 0

    def emit(
        self,
        opcode: Opcode,
        *args: Node,
        immediates: tuple[int, ...] = (),
        dtype: np.dtype = FLOAT,
        domain: int = 0,
        constant: float | None = None,
        summand: Node | None = None,
        is_active: bool | None = None,
        is_nonnegative: bool = False,
    ) -> Node:
        """Return the node `opcode(*args)`, without simplifying it.

        `dtype` applies if the opcode has none, and `domain` if there are no `args`. By default
        the node is active if an operand is.
        """
        assert opcode.arity in (len(args), None), opcode
        if isinstance(opcode.result_dtype, np.dtype):
            dtype = opcode.result_dtype
        elif opcode.result_dtype == "operand":
            dtype = args[-1].dtype
        if args:
            domain = 0 if opcode in REDUCTIONS else max(arg.domain for arg in args)
        key = (opcode, args, dtype, immediates, constant, summand, domain)
        if key not in self._nodes:
            if len(self._nodes) > _MAX_NODE_COUNT:
                raise GraphTooLargeError(f"more than {_MAX_NODE_COUNT:,} operations in a row")
            if is_active is None:
                is_active = opcode in PARAMETER_READS or any(arg.is_active for arg in args)
            is_source = opcode in PARAMETER_READS or opcode in (Opcode.RECURRENCE, Opcode.STATE)
            traits = is_source or any(arg.is_varying for arg in args), is_active, is_nonnegative
            is_extreme = not 1 / _EXTREME_MAGNITUDE < abs(constant or 1) < _EXTREME_MAGNITUDE
            is_extreme |= opcode is Opcode.MUL and any(arg.has_extreme_factor for arg in args)
            reads_tangent = opcode is Opcode.TANGENT or any(arg.reads_tangent for arg in args)
            self._nodes[key] = Node(
                self, len(self._nodes), *key, *traits, is_extreme, reads_tangent
            )
        return self._nodes[key]

    def lift(self, value: Node | float, dtype: np.dtype | None = None) -> Node:
        """Return `value` as a node. By default an integer has the narrowest dtype that fits."""
        if isinstance(value, Node):
            return value
        dtype = dtype or (FLOAT if isinstance(value, float) else np.min_scalar_type(value))
        return self.emit(Opcode.CONSTANT, dtype=dtype, constant=value, is_nonnegative=value >= 0)

    def convert(self, value: Node | float, dtype: np.dtype = FLOAT) -> Node:
        if (x := self.lift(value)).dtype == dtype:
            return x
        if x.constant is not None:
            return self.lift(np.array(x.constant).astype(dtype).item(), dtype)
        return self.emit(Opcode.CONVERT, x, dtype=dtype, is_active=False)

    def count_rows(self, domain: int) -> Node:
        return self.emit(Opcode.ROW_COUNT, immediates=(domain,), is_nonnegative=True)

    def count_positions(self, immediates: tuple[int, ...], dtype: np.dtype, domain: int) -> Node:
        """Return an IOTA, which must be negative in no row."""
        return self.emit(
            Opcode.IOTA, immediates=immediates, dtype=dtype, domain=domain, is_nonnegative=True
        )

    def create_state(self, dtype: np.dtype, domain: int) -> Node:
        """Return a new STATE, which the caller must define in `states`."""
        number, self.state_count = self.state_count, self.state_count + 1
        return self.emit(
            Opcode.STATE, immediates=(number,), dtype=dtype, domain=domain, is_active=dtype == FLOAT
        )

    def _promote(self, a: Node | float, b: Node | float) -> tuple[Node, Node]:
        dtype = np.promote_types(self.lift(a).dtype, self.lift(b).dtype)
        return self.convert(a, dtype), self.convert(b, dtype)

    def compare(self, opcode: Opcode, a: Node, b: Node | float) -> Node:
        a, b = self._promote(a, b)
        if a.constant is not None and b.constant is not None:
            return self.lift(getattr(operator, opcode.name.lower())(a.constant, b.constant), BOOL)
        return self.emit(opcode, a, b, is_active=False)

    def conjoin(self, a: Node, b: Node) -> Node:
        for condition, other in (a, b), (b, a):
            if condition.constant is not None:
                return other if condition.constant else condition
        return self.emit(Opcode.AND, a, b)

    def select(self, condition: Node, if_true: Node | float, if_false: Node | float) -> Node:
        a, b = self._promote(if_true, if_false)
        if condition.constant is not None or a is b:
            return a if condition.constant else b
        is_nonnegative = a.is_nonnegative and b.is_nonnegative
        return self.emit(Opcode.SELECT, condition, a, b, is_nonnegative=is_nonnegative)

    def select_case(self, number: Node, cases: list[Node]) -> Node:
        """Return `cases[number]`, with `number` clamped to their range."""
        result = cases[0]
        for k, case in enumerate(cases[1:], 1):
            is_chosen = self.compare(Opcode.GE if k == len(cases) - 1 else Opcode.EQ, number, k)
            result = self.select(is_chosen, case, result)
        return result

    def stop_gradient(self, x: Node) -> Node:
        if not x.is_active:
            return x
        return self.emit(Opcode.STOP_GRADIENT, x, is_active=False, is_nonnegative=x.is_nonnegative)

    def differentiate_as(self, value: Node, model: Node, is_nonnegative: bool = False) -> Node:
        """Return a node with the value of `value` and the derivatives of `model`."""
        args = self.stop_gradient(value), model, self.one
        return self.emit(Opcode.CUSTOM_RULE, *args, is_nonnegative=is_nonnegative)

    def add(self, a: Node, b: Node) -> Node:
        if a.constant is not None and b.constant is not None:
            return self.lift(a.constant + b.constant)
        if self.zero in (a, b):
            return a if b is self.zero else b
        if self.one in (a, b) and (complement := _complement_fraction(a if b is self.one else b)):
            return complement
        is_nonnegative = a.is_nonnegative and b.is_nonnegative
        return self.emit(Opcode.ADD, *_sort_operands(a, b), is_nonnegative=is_nonnegative)

    def multiply(self, a: Node, b: Node) -> Node:
        if a.constant is not None and b.constant is not None:
            return self.lift(a.constant * b.constant)
        if self.zero in (a, b):
            return self.zero
        if self.one in (a, b):
            return a if b is self.one else b
        if a is b and a.opcode is Opcode.SQRT and a.is_varying:  # a density squares sqrt(variance)
            square = self.select(self.compare(Opcode.LT, a.args[0], 0.0), math.nan, a.args[0])
            return self.differentiate_as(square, a.args[0], is_nonnegative=True)
        is_nonnegative = a is b or (a.is_nonnegative and b.is_nonnegative)
        return self.emit(Opcode.MUL, *_sort_operands(a, b), is_nonnegative=is_nonnegative)

    def reciprocal(self, x: Node) -> Node:
        if x.constant:
            return self.lift(1.0 / x.constant)
        return self.emit(Opcode.RECIPROCAL, x, is_nonnegative=x.is_nonnegative)

    def exp(self, x: Node) -> Node:
        return self.emit(Opcode.EXP, x, is_nonnegative=True)

    def sqrt(self, x: Node) -> Node:
        return self.emit(Opcode.SQRT, x, is_nonnegative=True)

    def abs(self, x: Node) -> Node:
        signed, positive = self._split_sign(x)
        if signed is self.one:
            return x
        return self.emit(Opcode.ABS, signed, is_nonnegative=True) * positive

    def logaddexp(self, a: Node, b: Node) -> Node:
        """Replace JAX's rule, which takes a second exponential and loses digits in the tails."""
        difference = a - b
        if self.zero not in (a, b):  # that of two equal infinities would be NaN
            difference = self.select(self.compare(Opcode.EQ, a, b), self.zero, difference)
        tail = self.exp(-self.abs(difference))
        value = self.stop_gradient(self.emit(Opcode.MAX, a, b) + self.emit(Opcode.LOG1P, tail))
        return self.emit(Opcode.LOGADDEXP, value, a, b, tail)

    def log(self, x: Node, offset: Node | float = 0.0) -> Node:
        """Return log(x), split by factor where that moves work out of the loop over rows.

        `offset` is added to each rowwise factor whose logarithm remains.
        """
        if x is self.one:
            return self.zero
        # As log(a) - log(a + b), the logarithm of a fraction would lose its digits for a >> b.
        match _match_fraction(x):
            case (a, b) if a.is_varying and not a.is_rowwise:
                return -self.log1p(b * self.reciprocal(a))
            case (a, b) if a.is_nonnegative and b.is_nonnegative:
                if b.is_varying and not b.is_rowwise:
                    return self.log(a, offset) - self.log(b) - self.log1p(a * self.reciprocal(b))
        match x.opcode if x.is_varying else None:
            case Opcode.EXP:
                return x.args[0]
            case Opcode.SQRT:
                return self.log(x.args[0], offset) * 0.5
            case Opcode.RECIPROCAL:
                return -self.log(x.args[0], offset)
            case Opcode.MUL if _has_nonnegative_factor(x) and _count_rowwise_logs(x) <= 1:
                return self.log(x.args[0], offset) + self.log(x.args[1], offset)
        return self.emit(Opcode.LOG, x + offset if x.is_rowwise else x)

    def log1p(self, x: Node, offset: Node | float = 0.0) -> Node:
        if complement := _complement_fraction(x):
            return self.log(complement, offset)
        value = self.emit(Opcode.LOG1P, x + offset)
        if not (x.is_rowwise and x.is_active and _has_free_logarithm(x)):
            return value
        # As a function of log(x) it takes fewer sums, and no derivative leaves float64's range.
        inverse = self.reciprocal(x + 1.0)
        value, first, second = map(self.stop_gradient, (value, x * inverse, x * inverse * inverse))
        return self.emit(Opcode.TAYLOR, value, self.log(x), first, second)

    def integer_power(self, x: Node, exponent: int) -> Node:
        if exponent < 0:
            return self.integer_power(self.reciprocal(x), -exponent)
        if exponent == 0:
            return self.one
        half = self.integer_power(x, exponent // 2)
        return half * half * x if exponent % 2 else half * half

    def power(self, base: Node, exponent: Node) -> Node:
        literal = exponent.constant
        if literal is not None and abs(literal) <= _MAX_UNROLLED_POWER and literal % 1 == 0:
            return self.integer_power(base, int(literal))
        if literal == 0.5:
            return self.sqrt(base)
        signed, positive = self._split_sign(base)
        if not positive.is_varying or signed.is_varying:
            signed, positive = base, self.one
        is_zero, log_abs = self.compare(Opcode.EQ, signed, 0.0), self.log(self.abs(signed))
        power = self.emit(Opcode.SIGNED_POWER, signed, log_abs + self.log(positive), exponent)
        # The derivatives are those of exp(exponent * log(base)), with a finite logarithm of 0.
        finite_log = self.select(is_zero, self.zero, log_abs) + self.log(positive)
        args = (at_zero := self.stop_gradient(power)), exponent * finite_log
        result = self.emit(Opcode.SCALED_EXP, *args, is_nonnegative=base.is_nonnegative)
        if not signed.is_active:
            return result
        for degree in (1, 2):
            is_degree = self.compare(Opcode.EQ, exponent, degree)
            at_zero = self.select(is_degree, self.integer_power(base, degree), at_zero)
        return self.select(is_zero, at_zero, result)

    def _split_sign(self, x: Node) -> tuple[Node, Node]:
        """Return two factors of `x`: one of unknown sign, and a varying one that is positive."""
        if x.is_nonnegative and x.is_varying:
            return self.one, x
        if x.opcode is not Opcode.MUL or not x.is_varying:
            return x, self.one
        (a, positive_a), (b, positive_b) = map(self._split_sign, x.args)
        return a * b, positive_a * positive_b


def _sort_operands(a: Node, b: Node) -> tuple[Node, Node]:
    return (a, b) if a.number <= b.number else (b, a)


def list_factor_pairs(x: Node) -> list[tuple[Node, ...]]:
    """Return the factors of `x` in both orders, if it is a product that varies."""
    return [x.args, x.args[::-1]] if x.opcode is Opcode.MUL and x.is_varying else []


def _match_fraction(x: Node) -> tuple[Node, Node] | None:
    """Return a and b if `x` is a / (a + b), as the probability of a negative binomial is."""
    for part, inverse in list_factor_pairs(x):
        total = inverse.args[0] if inverse.opcode is Opcode.RECIPROCAL else None
        if total and total.opcode is Opcode.ADD and part in total.args:
            return part, total.args[total.args[0] is part]
    return None


def _complement_fraction(x: Node) -> Node | None:
    """Return 1 + x as b / (a + b), without the cancellation, if `x` is -a / (a + b)."""
    for sign, fraction in list_factor_pairs(x):
        if sign.constant == -1 and (parts := _match_fraction(fraction)):
            return parts[1] * x.graph.reciprocal(parts[0] + parts[1])
    return None


def _has_free_logarithm(x: Node) -> bool:
    """Return whether `x` is positive, and its logarithm takes no work in a row."""
    if x.opcode is Opcode.MUL:
        return all(map(_has_free_logarithm, x.args))
    is_scalar_divisor = x.opcode is Opcode.RECIPROCAL and x.is_nonnegative and not x.is_rowwise
    return is_scalar_divisor or x.opcode is Opcode.EXP


def _has_nonnegative_factor(x: Node) -> bool:
    return x.opcode is Opcode.MUL and any(arg.is_nonnegative for arg in x.args)


def _count_rowwise_logs(x: Node) -> int:
    """Return the number of logarithms per row and step, if log(x) were fully expanded."""
    if not (x.is_varying and x.is_rowwise) or x.opcode is Opcode.EXP:
        return 0
    is_split = _has_nonnegative_factor(x) or x.opcode in (Opcode.SQRT, Opcode.RECIPROCAL)
    return sum(map(_count_rowwise_logs, set(x.args))) if is_split else 1
