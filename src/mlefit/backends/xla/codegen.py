"""Emit JAX operations for the nodes of a kernel, with one loop for the sums over each domain."""

import math
import operator
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from typing import cast

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ...ir.context import Bindings
from ...ir.nodes import Node, list_ancestors
from ...ir.opcodes import FLOAT, REDUCTIONS, Opcode
from ...jax_settings import is_tracing_for_cpu
from ...special import elementary, gamma
from ...tracing.incomplete_gamma_beta import incomplete_p, quantile_p
from ...tracing.indexing import Axis, get_row_shape
from ...tracing.program import SUBSTITUTES, Environment, Value, widen_array
from .recurrences import Jet, get_derivative
from .sums import contract_block, sum_columns

# Longer datasets are summed block by block, which keeps temporaries in cache and rounding small.
_BLOCK_ROWS, _MATRIX_BLOCK_ROWS = 4096, 512
# In operations. Some versions of XLA repeat scalars so freely that compiling takes minutes.
_SPECIAL_FUNCTION_COST, _MAX_REPEATED_ROW_COST, _MAX_REPEATED_SCALAR_COST = 30, 8, 4

# A constant, and arithmetic on constants and row counts, is a Python or NumPy scalar.
NodeValues = dict[Node, Array]

_SPECIAL_FUNCTIONS: dict[Opcode, Callable[..., Array]] = {
    **{Opcode[name.upper()]: function for name, function in SUBSTITUTES.items()},
    **{Opcode[name.upper()]: function for name, function in gamma.EXCESS_FUNCTIONS.items()},
    Opcode.EXP: elementary.exp,
    Opcode.TRIGAMMA: gamma.trigamma,
    Opcode.SIGNED_POWER: elementary.power,
}
# Each takes the operands of a node, then its immediates. Any other opcode is named as in `lax`.
_FUNCTIONS: dict[Opcode, Callable[..., Array]] = {
    Opcode.ADD: operator.add,
    Opcode.MUL: operator.mul,
    Opcode.RECIPROCAL: lambda x: jnp.divide(1.0, x),
    Opcode.AND: lax.bitwise_and,
    Opcode.OR: lax.bitwise_or,
    Opcode.XOR: lax.bitwise_xor,
    Opcode.NOT: lax.bitwise_not,
    Opcode.SELECT: jnp.where,
    Opcode.SELECT_N: lambda *args: lax.select_n(*jnp.broadcast_arrays(*args)),
    Opcode.CLAMP: lambda *args: lax.clamp(*jnp.broadcast_arrays(*args)),
    Opcode.POLYNOMIAL: lambda x, *coefficients: lax.polynomial(x, coefficients),
    Opcode.MASK: lambda condition: -jnp.asarray(condition, jnp.int8),
    Opcode.MASKED: lambda x, mask: (x.astype(float).view(jnp.int64) & mask).view(jnp.float64),
}


class CodeGenerator:
    """Evaluates nodes on a program's `arrays`, parameter slots, and recurrences' `jets`."""

    def __init__(
        self, bindings: Bindings, arrays: Environment, parameters: Array, jets: dict[Value, Jet]
    ) -> None:
        self._arrays, self._parameters, self._jets = arrays, parameters, jets
        self._columns, self._row_shapes = list(bindings.columns), [(), *bindings.domains]
        self._stored: set[Node] = set()

    def evaluate(self, targets: list[Node], known: NodeValues) -> NodeValues:
        """Return the values of `targets`, given the `known` values of some of their ancestors."""
        values, nodes = dict(known), list_ancestors(targets, known)
        # A GPU repeats arithmetic faster than it stores and reads the result.
        self._stored = _select_stored_nodes(nodes) if is_tracing_for_cpu() else set()
        for (_, domain), reductions in sorted(_group_reductions(nodes).items()):
            body = list_ancestors((arg for node in reductions for arg in node.args), values)
            self._emit_nodes((x for x in body if not (x.is_rowwise and x.args)), values)
            values.update(zip(reductions, self._emit_loop(reductions, domain, values)))
        self._emit_nodes(targets, values)
        return {node: values[node] for node in targets}

    def _emit_nodes(self, targets: Iterable[Node], values: NodeValues) -> None:
        """Add `targets` and their ancestors to `values`."""
        for node in list_ancestors(targets, values):
            value = self._emit_node(node, *(values[arg] for arg in node.args))
            is_stored = node in self._stored and isinstance(value, Array)
            values[node] = cast(Array, lax.optimization_barrier(value) if is_stored else value)

    def _emit_loop(self, reductions: list[Node], domain: int, known: NodeValues) -> list[Array]:
        """Return the values of `reductions`, from one pass over the rows of `domain`."""
        operands = [arg for node in reductions for arg in node.args]
        read = {arg for node in reductions + list_ancestors(operands, known) for arg in node.args}
        columns = [node for node in known if node.is_rowwise and node in read]
        designs = {arg.opcode for node in reductions for arg in node.args[1:]}
        max_size = _MATRIX_BLOCK_ROWS if designs == {Opcode.MATRIX} else _BLOCK_ROWS
        row_count = math.prod(self._row_shapes[domain])
        size = math.ceil(row_count / (block_count := math.ceil(row_count / max_size)))

        def reduce_block(values: NodeValues, is_repeated: Array | None = None) -> list[Array]:
            self._emit_nodes(operands, values)
            rows = {x: jnp.broadcast_to(values[x.args[0]], size).astype(float) for x in reductions}
            if is_repeated is not None:
                rows = {node: jnp.where(is_repeated, 0.0, row) for node, row in rows.items()}
            sums = [node for node in reductions if node.opcode is Opcode.SUM]
            results = dict(zip(sums, sum_columns([rows[node] for node in sums])))
            for node, row in rows.items():
                if node.opcode is Opcode.SUM_LOG1P:
                    results[node] = elementary.log1p(row).sum()
                elif node.opcode is Opcode.CONTRACT:
                    results[node] = contract_block(node, row, [values[x] for x in node.args[1:]])
            return [results[node] for node in reductions]

        def add_block(number: Array, totals: list[Array]) -> list[Array]:
            start = jnp.minimum(number * size, row_count - size)  # The last two blocks overlap.
            sliced = {node: lax.dynamic_slice_in_dim(known[node], start, size) for node in columns}
            parts = reduce_block(known | sliced, start + jnp.arange(size) < number * size)
            return [total + part for total, part in zip(totals, parts)]

        if block_count == 1:
            return reduce_block(dict(known))
        zeros = [jnp.zeros(node.immediates[1:]) for node in reductions]
        return lax.fori_loop(0, block_count, add_block, zeros)

    def _emit_node(self, node: Node, *args: Array) -> Array | np.generic | float:
        opcode, immediates = node.opcode, node.immediates
        match opcode:
            case Opcode.CONSTANT if node.constant is not None:
                return node.constant if node.dtype == FLOAT else node.dtype.type(node.constant)
            case Opcode.ROW_COUNT:
                return float(math.prod(self._row_shapes[immediates[0]]))
            case Opcode.PARAMETER:
                return self._parameters[immediates[0]]
            case Opcode.DOT:
                return args[0] @ take_elements(self._parameters, immediates)
            case Opcode.LOOKUP:
                return take_elements(self._parameters, immediates)[args[0]]
            case Opcode.COLUMN | Opcode.MATRIX:
                element = self._columns[immediates[0]]
                return _extract_column(self._arrays[element.value], element.index)
            case Opcode.RECURRENCE:
                element = self._columns[immediates[0]]
                array = get_derivative(self._jets[element.value], element.derivative)
                return _extract_column(array, element.index)
            case Opcode.IOTA:
                axis = Axis(self._row_shapes[node.domain], *immediates)
                positions = jnp.arange(max(axis.start, axis.last) + 1, dtype=node.dtype)
                return _extract_column(positions, (axis,))
            case Opcode.CONVERT:
                return lax.convert_element_type(args[0], node.dtype)
            case Opcode.BITCAST:
                return lax.bitcast_convert_type(args[0], node.dtype)
            case Opcode.IGAMMA | Opcode.IGAMMAC | Opcode.REGULARIZED_INCOMPLETE_BETA:
                params = {"function": opcode.name.lower(), "orders": immediates or (0,) * len(args)}
                return incomplete_p.bind(*jnp.broadcast_arrays(*args), **params)
            case Opcode.GAMMAINCINV | Opcode.GAMMAINCCINV | Opcode.BETAINCINV:
                return quantile_p.bind(*jnp.broadcast_arrays(*args), function=opcode.name.lower())
        if opcode in _SPECIAL_FUNCTIONS:
            return _SPECIAL_FUNCTIONS[opcode](*(jnp.asarray(arg, float) for arg in args))
        return (_FUNCTIONS.get(opcode) or getattr(lax, opcode.name.lower()))(*args, *immediates)


def _select_stored_nodes(nodes: list[Node]) -> set[Node]:
    """Return those of `nodes` to compute once, where XLA would repeat them for each user."""
    user_counts = Counter(arg for node in nodes for arg in set(node.args))
    read_by_rows = {arg for node in nodes if node.is_rowwise for arg in node.args}
    costs: dict[Node, int] = {}  # of computing a node again
    stored = set()
    for node in nodes:
        if node.opcode in REDUCTIONS | {Opcode.EXP, Opcode.RECIPROCAL, Opcode.SQRT}:
            continue  # XLA never repeats these.
        cost = _SPECIAL_FUNCTION_COST if node.opcode in _SPECIAL_FUNCTIONS else int(bool(node.args))
        cost += sum(costs.get(arg, 0) for arg in set(node.args))
        if node.is_rowwise:
            is_stored = cost * (user_counts[node] - 1) >= _MAX_REPEATED_ROW_COST
        else:
            is_shared = user_counts[node] > 1 and cost >= _MAX_REPEATED_SCALAR_COST
            is_stored = is_shared or (cost > 0 and node in read_by_rows)
        if is_stored:
            stored.add(node)
        else:
            costs[node] = cost
    return stored


def _group_reductions(nodes: list[Node]) -> dict[tuple[int, int], list[Node]]:
    """Group the reductions in `nodes` by the depth to which they nest others, and by domain."""
    depths: dict[Node, int] = {}
    groups = defaultdict(list)
    for node in nodes:
        depths[node] = max((depths.get(arg, 0) for arg in node.args), default=0)
        if node.opcode in REDUCTIONS:
            depths[node] += 1
            groups[depths[node], node.immediates[0]].append(node)
    return groups


def take_elements(vector: Array, indices: tuple[int, ...]) -> Array:
    """Return `vector[indices]`, as a slice if possible, which spares XLA a gather."""
    start, stop = indices[0], indices[0] + len(indices)
    is_contiguous = indices == tuple(range(start, stop))
    return vector[start:stop] if is_contiguous else vector[jnp.array(indices)]


def _extract_column(array: Array, index: tuple[int | Axis | None, ...]) -> Array:
    """Return the element `index` of `array` for every row. None in `index` adds a last axis."""
    keys: list[int | slice] = []
    for entry in index:
        if isinstance(entry, Axis):
            stop = entry.last + entry.step
            keys.append(slice(entry.start, stop if stop >= 0 else None, entry.step))
        else:
            keys.append(slice(None) if entry is None else entry)
    selected = widen_array(array[tuple(keys)])
    if not (row_shape := get_row_shape(index)):
        return selected
    width = (array.shape[index.index(None)],) if None in index else ()
    dims = [len(row_shape) if e is None else e.dim for e in index if not isinstance(e, int)]
    ordered = selected.transpose(sorted(range(len(dims)), key=dims.__getitem__))
    return lax.broadcast_in_dim(ordered, row_shape + width, sorted(dims)).reshape(-1, *width)
