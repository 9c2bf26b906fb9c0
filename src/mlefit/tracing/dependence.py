"""Which elements of some source arrays each element of a value can depend on, for any data."""

import contextlib
from collections.abc import Hashable
from dataclasses import dataclass, field

import jax.numpy as jnp
from jax import Array, lax

from . import indexing
from .fingerprint import digest_array
from .indexing import Axis, UnsupportedOperationError
from .primitives import CUMULATIVE, ELEMENTWISE, REDUCTIONS, SHAPE_OPERATIONS
from .program import Environment, Op, Value
from .traversal import Rules, build_dispatcher, propagate, propagate_call


@dataclass(frozen=True)
class Lookup:
    """An index that the data give: the element of `array` at `index`, below `size`."""

    expression: Hashable  # equal wherever the same indices are computed again
    size: int
    array: Value = field(compare=False)
    index: tuple = field(compare=False)


# An index along one axis. None stands for any, or several.
type Entry = int | Axis | Lookup | None
type SymbolicIndex = tuple[Entry, ...]
# For each source array that a value depends on, the index into it.
type Reads = dict[Value, SymbolicIndex]
type _OperandIndices = list[tuple[Value, tuple]]


def find_reads(ops: list[Op], sources: list[Value]) -> dict[Value, Reads]:
    """Return the elements of `sources` that each value of `ops` reads, if it reads any."""
    return propagate(ops, _infer_reads, ((v, {v: _create_identity_index(v)}) for v in sources))


def evaluate_entry(entry: Entry, shape: tuple[int, ...], arrays: Environment) -> Array:
    """Return the integer that `entry` stands for, for each element of an array of `shape`."""
    if isinstance(entry, Lookup):
        index = tuple(evaluate_entry(inner, shape, arrays) for inner in entry.index)
        indices = jnp.clip(arrays[entry.array][index].astype(int), 0, entry.size - 1)
        return jnp.broadcast_to(indices, shape)
    if isinstance(entry, Axis):
        return entry.start + entry.step * lax.broadcasted_iota(int, shape, entry.dim)
    assert entry is not None
    return jnp.full(shape, entry)


def _create_identity_index(value: Value) -> tuple:
    return tuple(Axis(value.shape, dim) if size > 1 else 0 for dim, size in enumerate(value.shape))


def _create_lookup(array: Value, index: tuple, size: int) -> Lookup | None:
    return None if None in index else Lookup(_describe_element(array, index), size, array, index)


def _infer_reads(op: Op, operand_reads: list[Reads | None]) -> list[Reads | None]:
    if not any(operand_reads):
        return []
    if op.name == "custom_jvp_call":
        return propagate_call(op, _infer_reads, operand_reads)
    reads_by_operand = dict(zip(op.inputs, operand_reads))
    results: list[Reads] = [{} for _ in op.outputs]
    for output, reads in zip(op.outputs, results):
        for operand, operand_index in list_operand_indices(op, output):
            for source, index in (reads_by_operand[operand] or {}).items():
                composed = tuple(_substitute_index(entry, operand_index) for entry in index)
                pairs = zip(composed, reads.get(source, composed))
                reads[source] = tuple(a if a == b else None for a, b in pairs)
    return [reads or None for reads in results]


def _substitute_index(entry: Entry, index: SymbolicIndex) -> Entry:
    """Return `entry`, which describes all elements of an array, for its element at `index`."""
    if isinstance(entry, Lookup):
        inner_index = tuple(_substitute_index(inner, index) for inner in entry.index)
        return _create_lookup(entry.array, inner_index, entry.size)
    if not isinstance(entry, Axis):
        return entry
    if isinstance(outer := index[entry.dim], int | Axis):
        return indexing.shift_entry(outer, entry.start, entry.step)
    return outer if (entry.start, entry.step) == (0, 1) else None


def list_operand_indices(op: Op, output: Value) -> _OperandIndices:
    """Return the elements of the inputs of `op` that one element of `output` is computed from."""
    index = _create_identity_index(output)
    if op.name in ELEMENTWISE:
        return [(value, indexing.broadcast_index(index, value)) for value in op.inputs]
    if op.name in SHAPE_OPERATIONS - {"concatenate", "stack"}:
        with contextlib.suppress(UnsupportedOperationError):
            return [indexing.find_source_element(op, output, index)]
    return build_dispatcher(_INDEX_RULES, _read_all_elements)(op, index)


def _read_all_elements(op: Op, _: tuple) -> _OperandIndices:
    return [(value, (None,) * len(value.shape)) for value in op.inputs]


def _read_along_axis(op: Op, index: tuple) -> _OperandIndices:
    axis = op.params["dimension" if op.name == "concatenate" else "axis"]
    entries = () if op.name == "stack" else (None,)  # The inputs of a stack lack the axis.
    return [(value, index[:axis] + entries + index[axis + 1 :]) for value in op.inputs]


def _read_reduction(op: Op, index: tuple) -> _OperandIndices:
    axes = tuple(op.params["axes"])
    return [(op.inputs[0], indexing.insert_entries(index, axes, (None,) * len(axes)))]


def _read_matrix(op: Op, index: tuple) -> _OperandIndices:
    """Return the whole matrix, and for a triangular solve one whole right-hand side."""
    *batch, row, column = index
    right_side = (*batch, None, column) if op.params.get("left_side") else (*batch, row, None)
    return list(zip(op.inputs, [(*batch, None, None), right_side]))


def _read_product(op: Op, index: tuple) -> _OperandIndices:
    contracted = (None,) * len(op.params["dimension_numbers"][0][0])
    return [(op.inputs[k], indexing.get_factor_index(op, k, index, contracted)) for k in (0, 1)]


def _read_gather(op: Op, index: tuple) -> _OperandIndices:
    table, starts = op.inputs
    if starts.is_varying:
        return _read_all_elements(op, index)
    batch, window = indexing.split_gather_index(op, index)
    table_index = list(window)
    for column, axis in enumerate(op.params["dimension_numbers"].start_index_map):
        window_size, size = op.params["slice_sizes"][axis], table.shape[axis]
        if window_size == 1 < size:
            start = starts, (*batch, column), size
            table_index[axis] = _match_arange(*start) or _create_lookup(*start)
        elif window_size < size:  # A window of the whole axis can only start at 0.
            table_index[axis] = None
    return [(table, tuple(table_index)), (starts, (*batch, None))]


_INDEX_RULES: Rules[_OperandIndices] = {
    **dict.fromkeys(REDUCTIONS | {"argmax", "argmin"}, _read_reduction),
    **dict.fromkeys(CUMULATIVE | {"concatenate", "stack"}, _read_along_axis),
    **dict.fromkeys(["cholesky", "triangular_solve"], _read_matrix),
    "dot_general": _read_product,
    "gather": _read_gather,
}


def _is_wide_integer(value: Value) -> bool:
    return value.dtype.kind == "i" and value.dtype.itemsize >= 4


def _match_arange(value: Value, index: tuple, size: int) -> Axis | None:
    """Return the axis that `value[index]` counts along, if it is an `arange` below `size`."""
    with contextlib.suppress(UnsupportedOperationError):
        while (op := value.op) and _is_wide_integer(value):
            if op.name == "iota":
                axis = index[op.params["dimension"]]
                is_in_range = isinstance(axis, Axis) and max(axis.start, axis.last) < size
                return axis if is_in_range else None
            if op.name == "convert_element_type":
                value = op.inputs[0]
            elif op.name == "select_n" and _is_negativity_test(*op.inputs[:2]):
                value = op.inputs[1]
            else:
                value, index = indexing.find_source_element(op, value, index)
    return None


def _is_negativity_test(condition: Value, operand: Value) -> bool:
    op = condition.op
    return bool(op and op.name == "lt" and op.inputs[0] is operand and op.inputs[1].literal == 0)


def _describe_element(value: Value, index: tuple) -> Hashable:
    """Return the element at `index` of `value`, which is data, as a hashable expression."""
    if not (op := value.op):
        return value if value.constant is None else digest_array(value.constant), index
    is_conversion = op.name == "convert_element_type"
    if is_conversion and op.inputs[0].dtype.kind == "i" and _is_wide_integer(value):
        return _describe_element(op.inputs[0], index)
    if op.name in ELEMENTWISE:
        operands = (_describe_element(v, indexing.broadcast_index(index, v)) for v in op.inputs)
        return op.name, str(op.params), *operands
    if op.name in SHAPE_OPERATIONS and not any(isinstance(entry, Lookup) for entry in index):
        with contextlib.suppress(UnsupportedOperationError):
            return _describe_element(*indexing.find_source_element(op, value, index))
    return value, index
