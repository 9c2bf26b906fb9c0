"""Where the Hessian in the latent variables can be nonzero, from the indices that read them."""

import math

from .dependence import Reads, SymbolicIndex, find_reads
from .program import Program, Value
from .traversal import is_linear, propagate, search_values

# Each pair of a group's effects costs a pass over the rows.
_MAX_EFFECT_COUNT = 32


class LatentArray:
    """A latent array. Each element of a factor reads one group of it, an index along `axes`."""

    def __init__(self, value: Value, axes: tuple[int, ...]) -> None:
        self.value, self.axes, self.size = value, axes, math.prod(value.shape)
        self.group_shape = tuple(value.shape[axis] for axis in axes)
        self.group_count = math.prod(self.group_shape)
        effect_axes = [axis for axis in range(len(value.shape)) if axis not in axes]
        self.effect_count = math.prod(value.shape[axis] for axis in effect_axes)  # in each group
        # Of its axes in the solver's vector, which holds one effect for all groups at a time.
        self.axis_order = (*effect_axes, *axes)

    def get_group_index(self, reads: Reads) -> SymbolicIndex:
        """Return the index of the group that a factor with these `reads` depends on."""
        return tuple(reads[self.value][axis] for axis in self.axes)


class HessianSparsity:
    """The joint log density is linear in its *factors*, such as the terms and the prior.

    Some latent arrays share their groups, so that their Hessian is block diagonal. Crossed ones
    have other groups, and the rest have none. If `is_dense`, all are taken to have none.
    """

    def __init__(self, program: Program, is_dense: bool = False) -> None:
        self._program, self._reads = program, find_reads(program.ops, program.latent)
        reached = filter(self._reads.get, search_values(program.outputs, self._list_summands))
        self.factors = {v: self._reads[v] for v in reached if not self._list_summands(v)}
        arrays = sorted(map(self._group_array, program.latent), key=lambda array: -array.size)
        self.block_diagonal: list[LatentArray] = []
        self.crossed: list[LatentArray] = []
        self.ungrouped: list[LatentArray] = []
        for array in arrays:
            if is_dense or array.group_count == 1 or array.effect_count > _MAX_EFFECT_COUNT:
                self.ungrouped.append(array)
            elif all(self._have_same_groups(array, other) for other in self.block_diagonal):
                self.block_diagonal.append(array)
            else:
                self.crossed.append(array)
        self.arrays = self.block_diagonal + self.crossed + self.ungrouped
        self.size = sum(array.size for array in arrays)
        self.group_count = self.block_diagonal[0].group_count if self.block_diagonal else 1
        self.effect_count = sum(array.effect_count for array in self.block_diagonal)
        self.dense_size = self.size - self.group_count * self.effect_count
        self.unused = [array for array in self.arrays if not self._list_indices(array.value)]
        self.densities = self._find_densities()

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        """The shapes of the diagonal blocks, the dense rows beside them, and the dense corner."""
        grouped, dense_size = (self.effect_count, self.group_count), self.dense_size
        return [(self.effect_count, *grouped), (dense_size, *grouped), (dense_size, dense_size)]

    def _list_summands(self, value: Value) -> list[Value]:
        """Return the operands of `value` if it is a sum that hides which elements interact."""
        if not (value.op and any(None in index for index in self._reads.get(value, {}).values())):
            return []
        is_variable = [operand in self._reads for operand in value.op.inputs]
        return value.op.inputs if is_linear(value.op, is_variable) else []

    def _list_indices(self, value: Value) -> list[SymbolicIndex]:
        return [reads[value] for reads in self.factors.values() if value in reads]

    def _group_array(self, value: Value) -> LatentArray:
        """Group `value` by the axes along which every factor reads a single index."""
        indices, axes = self._list_indices(value), range(len(value.shape))
        return LatentArray(value, tuple(k for k in axes if all(i[k] is not None for i in indices)))

    def _have_same_groups(self, a: LatentArray, b: LatentArray) -> bool:
        joint = (reads for reads in self.factors.values() if reads.keys() >= {a.value, b.value})
        is_same_index = (a.get_group_index(reads) == b.get_group_index(reads) for reads in joint)
        return a.group_shape == b.group_shape and all(is_same_index)

    def _find_densities(self) -> set[Value]:
        """Return the outputs that are densities of latent variables, and so not observations."""
        program = self._program
        fixed_values = program.all_inputs[program.constant_count]
        data = {value for value in program.all_inputs if value.shape} - {fixed_values}
        arrays = [output for output in program.outputs if output.shape and output in self._reads]
        reads_data = propagate(program.ops, lambda _, flags: any(flags), ((v, True) for v in data))
        observed = list(filter(reads_data.get, arrays))
        # A prior may read data too, such as the school of each class. Its length identifies it.
        lengths = {size - lag for value in program.latent for size in value.shape for lag in (0, 1)}
        terms = [output for output in observed if output.shape[0] not in lengths] or observed[:1]
        return set(arrays) - set(terms)
