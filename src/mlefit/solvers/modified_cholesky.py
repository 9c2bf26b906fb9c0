"""A modified inverse Cholesky factorisation, which gives an ascent direction for any matrix.

For a positive definite A, it finds a triangular R with R'R = inv(A), one row at a time. With the
rows so far, c = R A[j], the pivot is A[j, j] - c'c, and row j is (e_j - R'c) / sqrt(pivot).
A coordinate with a negative pivot is decoupled from those before it, and takes a fallback
curvature. For a regression far from its optimum, that is Fisher scoring. A coordinate with a pivot
of zero gets a row of zeros, which fixes it. Neither rule depends on units.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax, tree_util

# Up to this size the factorisation is compiled inline, since LAPACK's threads would cost more.
_MAX_INLINE_SIZE, _MAX_UNROLLED_SIZE = 64, 6
# A pivot this far below its diagonal element is rounding error: its column repeats earlier ones.
_ALIAS_TOL = 1e-13
# From this size on, it pays to check at each step whether a block is diagonal.
_MIN_BLOCK_SIZE = 64
_PANEL_SIZE = 64


@tree_util.register_static
class EliminationOrder(NamedTuple):
    sequence: Sequence[int]
    block: range  # coordinates that go first if their block of the matrix is diagonal
    has_bounds: bool  # other than equal ones, which fix a coordinate

    def partition(self) -> tuple[slice, np.ndarray]:
        """Return the index of `block`, and that of the other coordinates in order."""
        others = np.array([j for j in self.sequence if j not in self.block], int)
        return slice(self.block.start, self.block.stop), others


class Factor(NamedTuple):
    root: Array  # R, for which R'R is the inverse of the matrix or of its modification
    is_definite: Array  # whether the matrix needed no modification


def matvec(matrix: Array, vector: Array) -> Array:
    """Return `matrix @ vector`, in a form that XLA fuses with its neighbours."""
    return (matrix * vector[None, :]).sum(axis=1)


def get_diagonal(matrix: Array) -> Array:
    """Return `jnp.diag(matrix)`, without its gather."""
    return lax.slice(matrix.reshape(-1), (0,), (matrix.size,), (len(matrix) + 1,))


def compute_inverse(root: Array, order: EliminationOrder) -> Array:
    """Return `root.T @ root`, by blocks if the rows of `order.block` are diagonal."""
    if len(root) <= _MAX_INLINE_SIZE:
        return (root[:, :, None] * root[:, None, :]).sum(axis=0)
    if len(order.block) < _MIN_BLOCK_SIZE:
        return root.T @ root
    block, others = order.partition()
    rows = root[others]
    return lax.cond(
        _is_diagonal(root, block, slice(None)),
        lambda: _add_diagonal(rows.T @ rows, block, get_diagonal(root)[block] ** 2),
        lambda: root.T @ root,
    )


def factorise(matrix: Array, fallback: Array, order: EliminationOrder) -> Factor:
    """Factorise `matrix` in `order`. `fallback` has the curvatures that replace negative pivots."""
    arguments = matrix, get_diagonal(matrix), fallback
    dense = partial(factorise_dense, *arguments, order.sequence)
    if len(order.block) < _MIN_BLOCK_SIZE:
        return dense()
    block, _ = order.partition()
    is_arrowhead = _is_diagonal(matrix, block, block)
    return lax.cond(is_arrowhead, partial(_factorise_block_first, *arguments, order), dense)


def _is_diagonal(matrix: Array, rows: slice, columns: slice) -> Array:
    is_off_diagonal = jnp.arange(len(matrix))[columns] != jnp.arange(rows.start, rows.stop)[:, None]
    return ~(is_off_diagonal & (matrix[rows, columns] != 0.0)).any()


def _add_diagonal(matrix: Array, block: slice, values: Array) -> Array:
    diagonal = jnp.zeros(len(matrix)).at[block].set(values)
    return matrix + jnp.where(jnp.eye(len(matrix), dtype=bool), diagonal, 0.0)


def _factorise_block_first(
    matrix: Array, diagonal: Array, fallback: Array, order: EliminationOrder
) -> Factor:
    """Eliminate a diagonal block, such as that of group effects, at a cost linear in its size."""
    block, others = order.partition()
    is_positive = diagonal[block] > 0.0
    scales = 1.0 / jnp.sqrt(jnp.where(is_positive, diagonal[block], fallback[block]))
    root, is_definite = jnp.zeros_like(matrix), is_positive.all()
    if len(others):
        rows = matrix[others]
        cross = jnp.where(is_positive, rows[:, block] * scales, 0.0)
        schur = rows[:, others] - cross @ cross.T
        inner = factorise_dense(schur, diagonal[others], fallback[others], range(len(others)))
        rows = jnp.zeros_like(rows).at[:, others].set(inner.root)
        root = root.at[others].set(rows.at[:, block].set(-(inner.root @ cross) * scales))
        is_definite &= inner.is_definite
    return Factor(_add_diagonal(root, block, scales), is_definite)


def factorise_dense(
    matrix: Array, diagonal: Array, fallback: Array, sequence: Sequence[int]
) -> Factor:
    """Factorise `matrix`, comparing each pivot with `diagonal` from before any elimination."""
    if len(matrix) <= _MAX_INLINE_SIZE:
        return _factorise_rows(matrix, diagonal, fallback, sequence)
    lower = jnp.linalg.cholesky(matrix)
    solve = partial(lax.linalg.triangular_solve, lower, left_side=True, lower=True)
    return lax.cond(
        jnp.all(jnp.diag(lower) ** 2 > _ALIAS_TOL * diagonal),
        lambda: Factor(solve(jnp.eye(len(matrix))), jnp.array(True)),
        lambda: _factorise_panels(matrix, diagonal, fallback, np.array(sequence)),
    )


def _factorise_panels(matrix: Array, diagonal: Array, fallback: Array, order: np.ndarray) -> Factor:
    """Factorise a large `matrix` a panel of rows at a time, mostly by matrix products."""
    padding = -len(order) % _PANEL_SIZE
    pad = partial(jnp.pad, pad_width=(0, padding))
    diagonal, fallback = (pad(v[order], constant_values=1.0) for v in (diagonal, fallback))
    matrix = pad(matrix[order][:, order])
    matrix = _add_diagonal(matrix, slice(len(order), len(matrix)), jnp.ones(padding))

    def add_panel(factor: Factor, start: Array) -> tuple[Factor, None]:
        take = partial(lax.dynamic_slice_in_dim, start_index=start, slice_size=_PANEL_SIZE)
        cross = factor.root @ take(matrix, axis=1)
        schur = take(take(matrix, axis=1)) - cross.T @ cross
        inner = _factorise_rows(schur, take(diagonal), take(fallback), range(_PANEL_SIZE))
        # A coordinate whose pivot is already negative is decoupled from the earlier panels too.
        rows = -(inner.root * (jnp.diag(schur) > 0.0)[:, None]) @ cross.T @ factor.root
        rows = lax.dynamic_update_slice_in_dim(rows, inner.root, start, 1)
        root = lax.dynamic_update_slice_in_dim(factor.root, rows, start, 0)
        return Factor(root, factor.is_definite & inner.is_definite), None

    initial = Factor(jnp.zeros_like(matrix), jnp.array(True))
    starts = _PANEL_SIZE * jnp.arange(len(matrix) // _PANEL_SIZE)
    (root, is_definite), _ = lax.scan(add_panel, initial, starts)
    inverse_order = np.argsort(order)
    return Factor(root[inverse_order][:, inverse_order], is_definite)


def _factorise_rows(
    matrix: Array, diagonal: Array, fallback: Array, order: Sequence[int]
) -> Factor:
    """Factorise a small `matrix` one row at a time, as the module's docstring describes."""
    indices = jnp.arange(len(matrix))
    take = partial(lax.dynamic_index_in_dim, keepdims=False, allow_negative_indices=False)

    def add_row(factor: Factor, j: Array) -> tuple[Factor, None]:
        root, column = factor.root, take(matrix, j)
        entry, scale, modified = (take(vector, j) for vector in (column, diagonal, fallback))
        cross = matvec(root, column)
        pivot = entry - (cross * cross).sum()
        is_positive, is_aliased = pivot > _ALIAS_TOL * scale, jnp.abs(pivot) < _ALIAS_TOL * scale
        row = jnp.where(indices == j, 1.0, jnp.where(is_positive, -matvec(root.T, cross), 0.0))
        row *= jnp.where(is_aliased, 0.0, 1.0 / jnp.sqrt(jnp.where(is_positive, pivot, modified)))
        root = lax.dynamic_update_index_in_dim(root, row, j, 0, allow_negative_indices=False)
        return Factor(root, factor.is_definite & is_positive), None

    initial = Factor(jnp.zeros_like(matrix), jnp.array(True))
    return lax.scan(add_row, initial, jnp.array(order), unroll=len(matrix) <= _MAX_UNROLLED_SIZE)[0]
