"""The modified Cholesky factorisation of a block arrowhead matrix, in time linear in its groups.

The matrix is [[B, C'], [C, D]], where B has a small block for each group. With P'P = inv(B),
W = C P' and Q'Q = inv(D - W W'), the inverse is R'R for R = [[P, 0], [-Q W P, Q]].
A vector holds the first effect of every group, then the second, and so on, and then the dense part.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from .modified_cholesky import Factor, factorise_dense, get_diagonal
from .objective import Derivatives


class Arrowhead(NamedTuple):
    blocks: Array  # B, shaped (effects, effects, groups)
    cross: Array  # C, shaped (dense, effects, groups)
    corner: Array  # D, shaped (dense, dense)


def _block_matvec(blocks: Array, vectors: Array) -> Array:
    """Multiply each group's matrix by its vector, for `vectors` shaped (..., effects, groups)."""
    return (blocks * vectors[..., None, :, :]).sum(axis=-2)


def _flatten_groups(vectors: Array) -> Array:
    return jax.lax.collapse(vectors, vectors.ndim - 2)


def _join_diagonals(blocks: Array, corner: Array) -> Array:
    return jnp.concatenate([*(blocks[j, j] for j in range(len(blocks))), get_diagonal(corner)])


class InverseCholeskyFactor(NamedTuple):
    """The factor R, stored as P, W and Q."""

    blocks: Array
    cross: Array
    corner: Array

    def _split_vector(self, vector: Array) -> tuple[Array, Array]:
        grouped, dense = jnp.split(vector, [len(vector) - len(self.corner)])
        return grouped.reshape(self.blocks.shape[1:]), dense

    def matvec(self, vector: Array) -> Array:
        grouped, dense = self._split_vector(vector)
        grouped = _block_matvec(self.blocks, grouped).ravel()
        dense -= _flatten_groups(self.cross) @ grouped
        return jnp.concatenate([grouped, self.corner @ dense])

    def rmatvec(self, vector: Array) -> Array:
        grouped, dense = self._split_vector(vector)
        dense = dense @ self.corner
        grouped -= jnp.tensordot(dense, self.cross, 1)
        return jnp.concatenate([_block_matvec(self.blocks.swapaxes(0, 1), grouped).ravel(), dense])

    @property
    def pivots(self) -> Array:
        return _join_diagonals(self.blocks, self.corner)

    @property
    def variances(self) -> Array:
        """The diagonal of the inverse."""
        cross = _block_matvec(self.blocks.swapaxes(0, 1), jnp.tensordot(self.corner, self.cross, 1))
        grouped = (self.blocks**2).sum(axis=0) + (cross**2).sum(axis=0)
        return jnp.concatenate([grouped.ravel(), (self.corner**2).sum(axis=0)])

    def compute_inflation(self, matrix: Arrowhead) -> Array:
        """Return the largest factor by which factorising `matrix` magnified a rounding error."""
        return (self.pivots**2 * jnp.abs(_join_diagonals(matrix.blocks, matrix.corner))).max()

    def expand_log_determinant(self, matrix: Arrowhead) -> Array:
        """Return log det `matrix`, to second order in its difference from the factorised one.

        That is tr(E) - tr(E E) / 2 - 2 log det R, with E = R `matrix` R' - I. It is a polynomial in
        `matrix`, so no factorisation need be differentiated.
        """
        p, w, q = self.blocks, _flatten_groups(self.cross), self.corner
        blocks = _block_matvec(p, _block_matvec(p, matrix.blocks).swapaxes(0, 1))
        cross = _flatten_groups(_block_matvec(p, matrix.cross))
        residual = cross - _flatten_groups(_block_matvec(blocks, self.cross))
        corner = q @ (matrix.corner - cross @ w.T - w @ residual.T) @ q.T
        blocks, corner = blocks - jnp.eye(len(blocks))[..., None], corner - jnp.eye(len(corner))
        squares = (blocks**2).sum() + 2 * ((q @ residual) ** 2).sum() + (corner**2).sum()
        return _join_diagonals(blocks, corner).sum() - squares / 2 - 2 * jnp.log(self.pivots).sum()


class ArrowheadModel(NamedTuple):
    """The counterpart of `QuadraticModel` for an arrowhead Hessian, with no bounds."""

    root: InverseCholeskyFactor
    whitened_gradient: Array
    is_definite: Array

    @property
    def pivots(self) -> Array:
        return self.root.pivots

    def take_step(self, x: Array, length: Array, box: None) -> tuple[Array, Array]:
        return x + length * self.root.rmatvec(self.whitened_gradient), jnp.array(False)


def build_arrowhead_model(point: Derivatives[Arrowhead]) -> ArrowheadModel:
    """Factorise the negative Hessian of `point`."""

    def factorise(matrix: Array, diagonal: Array) -> Factor:
        if not len(matrix):
            return Factor(matrix, jnp.array(True))
        fallback = jnp.where(diagonal == 0.0, 1.0, jnp.abs(diagonal))
        return factorise_dense(matrix, diagonal, fallback, range(len(matrix)))

    blocks, cross, corner = jax.tree.map(jnp.negative, point.hessian)
    p, is_definite = jax.vmap(lambda block: factorise(block, get_diagonal(block)), -1, -1)(blocks)
    w = _block_matvec(p, cross)
    schur = factorise(corner - _flatten_groups(w) @ _flatten_groups(w).T, get_diagonal(corner))
    root = InverseCholeskyFactor(p, w, schur.root)
    return ArrowheadModel(root, root.matvec(point.gradient), is_definite.all() & schur.is_definite)
