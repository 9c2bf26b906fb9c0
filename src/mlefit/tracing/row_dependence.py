"""Decide from a program's operations alone which rows of the data a term can depend on."""

from .dependence import find_reads, list_operand_indices
from .indexing import Axis
from .primitives import COMPARISONS
from .program import Op, Program, Value, count_scan_operands, list_required_ops
from .traversal import Dataflow, is_index_operand

# For each array of rows, its index in `Program.inputs` and the axis that runs over the rows.
RowArrays = tuple[tuple[int, int], ...]

_LAG_PRIMITIVES = ("concatenate", "conv_general_dilated", "dynamic_slice", "pad", "slice", "split")


def list_terms(program: Program, term_count: int) -> list[Value]:
    return [output for output in program.outputs if output.shape[:1] == (term_count,)]


def find_row_arrays(program: Program, term_count: int, data_indices: tuple[int, ...]) -> RowArrays:
    """Return the inputs that the arrays of `term_count` terms read, and that have rows.

    These have an axis of that length. An input in `data_indices` also counts if it is longer, as
    under a lag or with one term for each person, unless it is only a table that is looked up.
    """
    dataflow, terms = program.analyse(Dataflow), list_terms(program, term_count)
    ancestors = dataflow.find_ancestors(terms)

    def is_not_table(op: Op, index: int) -> bool:
        return (op.name, index) != ("gather", 0) or op.inputs[0].op is not None

    non_tables = dataflow.find_ancestors(terms, is_not_table)
    arrays = []
    for index, value in enumerate(program.inputs):
        if value in ancestors and term_count in value.shape:
            arrays.append((index, value.shape.index(term_count)))
        elif value in non_tables and index in data_indices and value.shape[:1] > (term_count,):
            arrays.append((index, 0))
    return tuple(arrays)


def proves_independence(program: Program, term_count: int, arrays: RowArrays) -> bool:
    """Return whether each row of terms reads one row of `arrays`, which no other one reads."""
    terms = list_terms(program, term_count)
    axes = {program.inputs[index]: axis for index, axis in arrays}
    reads = find_reads(list_required_ops(terms, program.ops), list(axes))
    entries = [index[axes[array]] for term in terms for array, index in reads.get(term, {}).items()]
    offsets = {(e.start, e.step) if isinstance(e, Axis) and e.dim == 0 else None for e in entries}
    return None not in offsets and len(offsets) <= 1


def is_time_series(program: Program, term_count: int, arrays: RowArrays) -> bool:
    """Return whether rows interact only through lags, or through a recursion that runs forward.

    The terms are then conditional densities, whose scores are uncorrelated. A recursion may also
    read sums over all rows, as the initial variance of a GARCH model does.
    """
    dependents = program.analyse(Dataflow).find_dependents(program.inputs[k] for k, _ in arrays)

    def mixes_rows(op: Op) -> bool:
        return any(
            not (isinstance(entry, int) or (isinstance(entry, Axis) and entry.step > 0))
            for operand, index in list_operand_indices(op, op.outputs[0])
            for size, entry in zip(operand.shape, index)
            if operand in dependents and 2 * size >= term_count
        )

    ops = list_required_ops(list_terms(program, term_count), program.ops)
    mixing = [op for op in ops if op.inputs and not _is_rowwise_call(op) and mixes_rows(op)]
    others = [op for op in mixing if not _is_forward_recursion(op)]
    allowed = _LAG_PRIMITIVES + ("reduce_sum",) * (len(others) < len(mixing))
    return all(op.name in allowed for op in others)


def _is_forward_recursion(op: Op) -> bool:
    if op.name == "scan":
        return not op.params["reverse"] and count_scan_operands(op)[1] > 0
    return op.name == "while"


def _is_rowwise_call(op: Op) -> bool:
    """Return whether `op` is a function with a custom rule that does not mix the leading axis."""
    if op.name != "custom_jvp_call":
        return False
    reads = find_reads([op], [value for value in op.inputs if value.shape[:1] > (1,)])
    indices = (index for output in op.outputs for index in reads.get(output, {}).values())
    return all(isinstance(index[0], Axis) for index in indices)


def _list_row_aranges(dataflow: Dataflow, row_count: int) -> list[Value]:
    iotas = ((op.outputs[0], op.params["dimension"]) for op in dataflow.ops if op.name == "iota")
    return [value for value, axis in iotas if value.shape[axis] == row_count]


def reads_row_index(program: Program, constant_count: int, row_count: int) -> bool:
    """Return whether a row's index reaches the result, other than to permute or pair the rows.

    A closed-over array with a value for each row counts as such an index, as np.arange(len(y)) is.
    """
    dataflow = program.analyse(Dataflow)
    constants = [v for v in program.inputs[:constant_count] if v.shape[:1] == (row_count,)]
    roots = [*_list_row_aranges(dataflow, row_count), *constants]
    row_indices = dataflow.find_dependents(roots, lambda op, _: op.outputs[0].dtype != bool)

    def depends_on_numbering(op: Op, index: int) -> bool:
        is_pairing = op.name in COMPARISONS and row_indices.issuperset(op.inputs)
        is_permutation = is_index_operand(op, index) and row_count in op.inputs[0].shape
        return not (is_pairing or is_permutation or op.name == "sort")

    return not dataflow.find_dependents(roots, depends_on_numbering).isdisjoint(program.outputs)


def group_by_shared_rows(
    program: Program, input_indices: tuple[int, ...], row_count: int
) -> list[list[int]]:
    """Partition range(len(input_indices)) by which of those inputs are combined row by row."""
    dataflow = program.analyse(Dataflow)
    permutations = dataflow.find_dependents(_list_row_aranges(dataflow, row_count))

    def carries_rows(op: Op, index: int) -> bool:
        is_table = (op.name, index) == ("gather", 0) and op.inputs[1] not in permutations
        return not is_table and any(2 * size > row_count for size in op.inputs[index].shape)

    groups: list[tuple[list[int], set[Value]]] = []
    for k, index in enumerate(input_indices):
        indices, values = [k], dataflow.find_dependents([program.inputs[index]], carries_rows)
        for other in [group for group in groups if not values.isdisjoint(group[1])]:
            groups.remove(other)
            indices, values = other[0] + indices, other[1] | values
        groups.append((indices, values))
    return [indices for indices, _ in groups]
