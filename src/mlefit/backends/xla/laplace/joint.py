"""The joint log density of one dataset, and its Hessian in the latent variables."""

from collections.abc import Iterable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ....solvers.arrowhead import Arrowhead
from ....solvers.objective import Derivatives
from ....tracing.dependence import evaluate_entry
from ....tracing.program import Environment, Program, Value
from ....tracing.sparsity import HessianSparsity, LatentArray
from ....trees import split_flat
from ..autodiff import map_in_batches


class JointDensity:
    """Functions of the coordinates x and of the latent vector u, in the order of an `Arrowhead`.

    An *effect* is a slice of u with one element for each group. An element of an additive factor
    reads one element of an effect, so its second derivative along two whole effects belongs to one
    cell of the Hessian.
    """

    def __init__(
        self, program: Program, sparsity: HessianSparsity, inputs: Sequence[Array]
    ) -> None:
        self._program, self._sparsity = program, sparsity
        self._hoisted = program.hoist_invariants(inputs)
        grouped, self._factors = sparsity.block_diagonal + sparsity.crossed, list(sparsity.factors)
        effects = [array for array in grouped for _ in range(array.effect_count)]
        self._offsets = np.cumsum([0, *(array.group_count for array in effects)])
        # For each factor, the group that each element reads of each effect that the factor reads.
        self._groups: list[dict[int, Array]] = []
        for factor, reads in sparsity.factors.items():
            groups = {a: self._find_groups(factor, a) for a in grouped if a.value in reads}
            self._groups.append({k: groups[a] for k, a in enumerate(effects) if a in groups})
        self._pairs = sorted({(a, b) for g in self._groups for a in g for b in g if b <= a})
        self._cells = list(map(self._find_cells, self._groups))

    def _find_groups(self, factor: Value, array: LatentArray) -> Array:
        """Return the group of `array` that each element of `factor` reads."""
        entries = array.get_group_index(self._sparsity.factors[factor])
        indices = [evaluate_entry(entry, factor.shape, self._hoisted) for entry in entries]
        return jnp.ravel_multi_index(indices, array.group_shape, mode="clip").ravel()

    def _find_cells(self, groups: dict[int, Array]) -> tuple[np.ndarray, Array]:
        """Return a factor's pairs of effects, and their indices in the blocks, then dense rows."""
        effect_count, group_count = self._sparsity.effect_count, self._sparsity.group_count

        def find_cell(a: int, b: int) -> Array:
            if a < effect_count:
                return (a * effect_count + b) * group_count + groups[a]
            row = groups[a] + (self._offsets[a] - effect_count * group_count)
            start = effect_count**2 * group_count + row * self._sparsity.size
            return start + self._offsets[b] + groups[b]

        pair_indices = np.flatnonzero([a in groups and b in groups for a, b in self._pairs])
        cells = [find_cell(*self._pairs[k]) for k in pair_indices]
        return pair_indices, jnp.concatenate([jnp.zeros(0, int), *cells])

    def _compute_values(
        self, x: Array, u: Array, targets: list[Value], given: Iterable[tuple[Value, Array]] = ()
    ) -> list[Array]:
        arrays = self._hoisted | unpack_latent(self._sparsity, u) | dict(given)
        return self._program.evaluate_targets(Environment(arrays), x, targets)

    def compute_total(self, x: Array, u: Array, factors: Sequence[Array] = ()) -> Array:
        """Return the log density, with the additive factors replaced by `factors` if given."""
        outputs = self._compute_values(x, u, self._program.outputs, zip(self._factors, factors))
        return sum(map(jnp.sum, outputs), jnp.zeros(()))

    def _compute_contributions(self, x: Array, u: Array) -> list[Array]:
        """Return each factor, flattened and multiplied by its weights in the total."""
        factors = self._compute_values(x, u, self._factors)
        weights = jax.grad(self.compute_total, 2)(x, u, jax.lax.stop_gradient(factors))
        # An element that is masked out may not be finite.
        return [
            (weight * jnp.where((weight == 0.0) & ~jnp.isfinite(factor), 0.0, factor)).ravel()
            for weight, factor in zip(weights, factors)
        ]

    def sum_by_group(self, x: Array, u: Array) -> Array:
        """Return the part of the total that depends on each group, if there is only one effect."""
        totals = jnp.zeros(self._sparsity.group_count)
        for groups, contributions in zip(self._groups, self._compute_contributions(x, u)):
            totals = totals.at[groups[0]].add(contributions)
        return totals

    def compute_hessian(self, x: Array, u: Array) -> Arrowhead:
        sparsity, grouped_size = self._sparsity, self._offsets[-1]
        block_shape, cross_shape, _ = sparsity.shapes
        block_size, indices = sparsity.size - sparsity.dense_size, jnp.arange(sparsity.size)
        row_shape = (grouped_size - block_size, sparsity.size)
        cells = jnp.zeros(np.prod(block_shape) + np.prod(row_shape))

        def differentiate_pair(spans: Array) -> list[Array]:
            def differentiate(u: Array) -> list[Array]:
                return jax.jvp(lambda u: self._compute_contributions(x, u), (u,), (v,))[1]

            v, w = (jnp.where((indices >= a) & (indices < b), 1.0, 0.0) for a, b in spans)
            return jax.jvp(differentiate, (u,), (w,))[1]

        if self._pairs:
            spans = self._offsets[np.array(self._pairs)[..., None] + [0, 1]]
            for seconds, (pairs, index) in zip(jax.vmap(differentiate_pair)(spans), self._cells):
                cells = cells.at[index].add(seconds[pairs].ravel(), mode="promise_in_bounds")
        blocks, rows = split_flat(cells, [block_shape, row_shape])
        if sparsity.ungrouped:
            _, jvp = jax.linearize(lambda u: jax.grad(self.compute_total, 1)(x, u), u)
            dense_rows = map_in_batches(lambda j: jvp(1.0 * (indices == j)), indices[grouped_size:])
            rows = jnp.vstack([rows, dense_rows])
        cross, corner = jnp.split(rows, [block_size], axis=1)
        return Arrowhead(_symmetrise(blocks), cross.reshape(cross_shape), _symmetrise(corner))

    def differentiate(self, x: Array, u: Array) -> Derivatives[Arrowhead]:
        value, gradient = jax.value_and_grad(self.compute_total, 1)(x, u)
        return Derivatives(value, gradient, self.compute_hessian(x, u))


def unpack_latent(sparsity: HessianSparsity, u: Array) -> dict[Value, Array]:
    """Return the latent arrays that the solver's vector `u` holds."""
    # The transpose of a split is one concatenation, whereas each slice would need a padded copy.
    parts = jnp.split(u, np.cumsum([array.size for array in sparsity.arrays])[:-1])
    latent = {}
    for array, part in zip(sparsity.arrays, parts):
        shape = [array.value.shape[axis] for axis in array.axis_order]
        latent[array.value] = part.reshape(shape).transpose(np.argsort(array.axis_order))
    return latent


def _symmetrise(matrix: Array) -> Array:
    """Mirror the lower triangle of the first two axes of `matrix`."""
    row, column = (jax.lax.broadcasted_iota(int, matrix.shape, axis) for axis in (0, 1))
    half = matrix * (jnp.sign(row - column) + 1) / 2
    return half + half.swapaxes(0, 1)
