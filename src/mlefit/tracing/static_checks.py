"""Find programs that JAX runs without an error, but that are not the log-likelihood intended."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from .jax_compat import get_builtin_rule, iter_equations
from .primitives import COMPARISONS, COPIES, ELEMENTWISE, SIGNED_SUMS
from .program import Op, Program, Value
from .runtime_checks import list_indices
from .traversal import Dataflow, Rules, build_dispatcher, is_index_operand, propagate


def find_broadcast_column(program: Program) -> Value | None:
    """Return an (n, 1) array that is broadcast against an (n,) array into n by n, at any depth.

    A column that the user made on purpose, as in x[:, None] - x, is not reported.
    """

    def keeps_column(op: Op, index: int) -> bool:
        source, result = op.inputs[index], op.outputs[0]
        is_expanded = op.name == "broadcast_in_dim" and result.shape == source.shape[:1] * 2
        return _is_column(source) and (is_expanded or _is_column(result))

    dataflow = program.analyse(Dataflow)
    computed = [op.outputs[0] for op in dataflow.ops if op.name in ("dot_general", "slice")]
    columns = dataflow.find_dependents(filter(_is_column, program.inputs + computed), keeps_column)
    for op in dataflow.ops:
        if op.name in ELEMENTWISE or op.name == "custom_jvp_call":
            for column in filter(columns.__contains__, op.inputs):
                if any(_is_promoted_row(value, column.shape[0]) for value in op.inputs):
                    return column
    return None


def _is_column(value: Value) -> bool:
    return len(value.shape) == 2 and value.shape[0] > 1 and value.shape[1] == 1


def _is_promoted_row(value: Value, row_count: int) -> bool:
    """Return whether `value` is a vector of `row_count` elements, or a row broadcast from one."""
    if value.shape not in ((1, row_count), (row_count, row_count)) or value.op is None:
        return value.shape == (row_count,)
    if value.op.name == "broadcast_in_dim" and value.op.params["broadcast_dimensions"] == (1,):
        return True
    keeps_row = value.shape == (1, row_count) or value.op.name == "broadcast_in_dim"
    matrices = (operand for operand in value.op.inputs if len(operand.shape) == 2)
    return keeps_row and any(_is_promoted_row(matrix, row_count) for matrix in matrices)


def _get_literal(value: Value) -> float:
    """Return the scalar constant that `value` is a copy of, or else 0."""
    while value.op and value.op.name in ("broadcast_in_dim", "convert_element_type"):
        value = value.op.inputs[0]
    return 0.0 if value.literal is None else float(value.literal)


class RowSum(NamedTuple):
    """A sum over an array of `shape` that enters the total with constant factors."""

    shape: tuple[int, ...]
    factors: tuple[float, ...]

    @property
    def is_averaged(self) -> bool:
        """Whether it is divided by its length, and not multiplied by that again."""
        sizes = {self.shape[0], math.prod(self.shape)} - {0, 1}
        return any(self._count_factors(1 / size) > self._count_factors(size) for size in sizes)

    def _count_factors(self, expected: float) -> int:
        return sum(math.isclose(abs(factor), expected) for factor in self.factors)


def _list_constant_factors(op: Op) -> list[float]:
    """Return the constant that multiplies each input of `op`, up to its sign, or 0 for none."""
    if op.name == "mul":
        return list(map(_get_literal, reversed(op.inputs)))
    if op.name == "div" and (divisor := _get_literal(op.inputs[1])):
        return [1 / divisor]
    return [float(op.name in SIGNED_SUMS or op.name == "convert_element_type")] * len(op.inputs)


def list_row_sums(program: Program, data_indices: tuple[int, ...]) -> list[RowSum]:
    """Return the sums over rows of the data in which the scalar outputs are linear."""
    data = [program.inputs[index] for index in data_indices]
    dependents = program.analyse(Dataflow).find_dependents(data)
    row_counts = {value.shape[:1] for value in data}
    stack: list[tuple[Value, tuple]] = [(y, ()) for y in program.outputs if not y.shape]
    sums = []
    while stack:
        value, factors = stack.pop()
        if not ((op := value.op) and value.is_varying and value in dependents):
            continue
        dependents.remove(value)  # so that it is visited once
        if op.name == "reduce_sum" and op.inputs[0].shape[:1] in row_counts:
            sums.append(RowSum(op.inputs[0].shape, factors))
        else:
            pairs = zip(op.inputs, _list_constant_factors(op))
            stack += [(operand, (*factors, factor)) for operand, factor in pairs if factor]
    return sums


def returns_density(program: Program, data_indices: tuple[int, ...]) -> bool:
    """Return whether every term is a positive combination of exponentials, as a `pdf` is."""
    dependents = program.analyse(Dataflow).find_dependents(program.inputs[k] for k in data_indices)

    def is_coefficient(value: Value) -> bool:
        op = value.op
        factors = op.inputs if op and op.name in ("broadcast_in_dim", "div", "mul") else []
        is_negated = (op and op.name == "neg") or not all(map(is_coefficient, factors))
        return not (value in dependents or is_negated or _get_literal(value) < 0)

    def is_scaled(op: Op, is_density: list[bool]) -> bool:
        pairs = zip(is_density, op.inputs)
        return any(is_density) and all(flag or is_coefficient(value) for flag, value in pairs)

    def is_truncated(op: Op, is_density: list[bool]) -> bool:
        """Return whether it selects a density or a constant, such as 0 outside the support."""
        pairs = zip(is_density[1:], op.inputs[1:])
        return any(is_density) and all(flag or not value.is_varying for flag, value in pairs)

    rules: Rules[bool] = {
        **dict.fromkeys([*COPIES, "add", "reduce_prod", "reduce_sum"], lambda op, xs: all(xs)),
        **dict.fromkeys(["dot_general", "mul"], is_scaled),
        "div": lambda op, is_density: not is_density[1] and is_scaled(op, is_density),
        "exp": lambda op, _: op.is_varying and op.inputs[0] in dependents,
        "select_n": is_truncated,
    }
    is_density = propagate(program.ops, build_dispatcher(rules, lambda *_: False))
    terms = [output for output in program.outputs if output.is_varying and output in dependents]
    return bool(terms) and all(map(is_density.get, terms))


def overrides_derivatives(program: Program) -> bool:
    """Return whether JAX's derivatives may not be those of the function's values."""
    for equation in iter_equations(op.equation for op in program.ops if op.is_varying):
        is_custom = equation.primitive.name in ("custom_jvp_call", "custom_vjp_call")
        if is_custom and not get_builtin_rule(equation.params):
            return True
    stops = (op for op in program.analyse(Dataflow).ops if op.name == "stop_gradient")
    sources = (op.inputs[0].op for op in stops if op.is_varying)
    # A softmax stops the gradient of its maximum, which cancels.
    shifts = ("broadcast_in_dim", "max", "reduce_max", "select_n")
    return not all(op is not None and op.name in shifts for op in sources)


class TableLookup(NamedTuple):
    """An axis of `table`, of `size` elements, that an array of `index_shape` indexes."""

    table: Value
    size: int
    index_shape: tuple[int, ...]


class ColumnUsage(NamedTuple):
    lookups: list[TableLookup]  # whose index is the column's value itself
    comparisons: set[Op]  # of the column's value itself
    is_negated: bool  # as an integer, where `~` gives -1 or -2
    is_numeric: bool  # its value reaches the result other than as an index or a one-hot code


def _keeps_value(op: Op, index: int) -> bool:
    """Follow copies, logic, and the branch that JAX takes for an index that is not negative."""
    if op.name == "concatenate" and all(value.shape[-1] == 1 for value in op.inputs):
        return False  # the columns of a gather's indices, which `_iter_lookups` separates
    is_copy = op.name in COPIES or (op.name, index) in (("select_n", 1), ("gather", 0))
    is_integer = getattr(op.outputs[0].dtype, "kind", "") in "biu"
    return is_integer and (is_copy or op.name in ("and", "not", "or", "xor"))


def describe_usage(program: Program, input_index: int) -> ColumnUsage:
    """Return the uses of `program.inputs[input_index]`, a column of booleans or category codes."""
    dataflow, column = program.analyse(Dataflow), program.inputs[input_index]
    copies = dataflow.find_dependents([column], _keeps_value)
    integers = dataflow.find_dependents([column], lambda op, _: op.outputs[0].dtype == column.dtype)
    comparisons = {
        op for op in dataflow.ops if op.name in COMPARISONS and not copies.isdisjoint(op.inputs)
    }
    iotas = (op.outputs[0] for op in dataflow.ops if op.name == "iota")
    aranges = dataflow.find_dependents(iotas, lambda op, _: op.name in COPIES)

    def depends_on_coding(op: Op, index: int) -> bool:
        is_invariant = op in comparisons and all(v in copies or v in aranges for v in op.inputs)
        return not (is_invariant or is_index_operand(op, index))

    return ColumnUsage(
        [lookup for op in dataflow.ops for lookup in _iter_lookups(op, copies)],
        comparisons,
        any(op.name == "not" and op.outputs[0] in integers for op in dataflow.ops),
        not dataflow.find_dependents([column], depends_on_coding).isdisjoint(program.outputs),
    )


def _iter_lookups(op: Op, copies: set[Value]) -> Iterator[TableLookup]:
    """Yield the axes of its first input that `op` indexes with one of `copies`."""
    for index, column, size in list_indices(op):
        if column is not None and index.op and index.op.name == "concatenate":
            has_single_columns = len(index.op.inputs) == index.shape[-1]
            index = index.op.inputs[column] if has_single_columns else index
        if index in copies:
            yield TableLookup(op.inputs[0], size, index.shape[:-1])


def count_disjunctions(program: Program) -> int:
    """Return the number of logical ors, which is what JAX makes of a sum of booleans."""
    return sum(
        op.name == "or" or (op.name == "dot_general" and op.outputs[0].dtype == bool)
        for op in program.analyse(Dataflow).ops
    )
