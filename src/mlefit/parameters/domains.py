"""Each constraint as a transform from a box of coordinates onto its set of parameter values.

The boundary of every constraint is then a face of the box, so the solver handles only bounds.
"""

import itertools
from types import ModuleType

import jax
import numpy as np

from .. import linalg

type Array = np.ndarray | jax.Array
type Bounds = tuple[np.ndarray | float, np.ndarray | float]

_SUM_TOLERANCE = 5e-3  # admits weights that are typed to three digits, such as thirds
_SYMMETRY_TOLERANCE = 1e-6  # of a matrix that is scaled to a unit diagonal
_MIN_EIGENVALUE = 1e-14  # of that matrix


class Domain:
    """The set of values of one array of `shape`, whose parameters at `is_fixed` do not vary.

    Arrays have the flattened parameters (`values`) or the coordinates (`x`) on their last axis.
    This base class is the real numbers, where each parameter that is not fixed is a coordinate.
    """

    requirement = "finite"  # completes "The start must be"
    event_ndim = 0  # the number of trailing axes of a leaf that are constrained jointly
    coordinate_bounds: Bounds = -np.inf, np.inf

    def __init__(self, shape: tuple[int, ...], is_fixed: np.ndarray) -> None:
        self.shape, self.is_fixed = shape, is_fixed
        # For each coordinate, the index of the parameter that it primarily changes.
        self.primary_indices = np.flatnonzero(~is_fixed)

    def compute_parameter_bounds(self, values: np.ndarray) -> Bounds:
        """Return the range of each parameter, given those of `values` that are fixed."""
        return self.coordinate_bounds

    def contains(self, values: np.ndarray) -> np.ndarray:
        """Return a row of conditions for each dataset, all true if its `values` are in the set."""
        return np.ones((1, 1), bool)

    def to_coordinates(self, values: np.ndarray) -> np.ndarray:
        return values[..., ~self.is_fixed] if self.is_fixed.any() else values

    def to_parameters(self, x: Array, values: Array, xp: ModuleType) -> Array:
        """Return the parameters at `x`. Only the fixed ones are read from `values`.

        `xp` is JAX when fitting, and NumPy, with a complex `x`, for the complex-step Jacobian.
        """
        return self._insert_fixed(x, values, xp)

    def mask_on_bound(self, values: np.ndarray, is_on_bound: np.ndarray) -> np.ndarray:
        """Return a mask of the parameters on the boundary, given those whose coordinate is."""
        return is_on_bound

    def _insert_fixed(self, free: Array, values: Array, xp: ModuleType) -> Array:
        """Interleave the `free` parameters with the fixed ones of `values`."""
        if not self.is_fixed.any():
            return free
        parts, offset, free_offset = [], 0, 0
        for is_fixed, run in itertools.groupby(self.is_fixed):
            size = len(list(run))
            source, first = (values, offset) if is_fixed else (free, free_offset)
            parts.append(source[..., first : first + size])
            offset, free_offset = offset + size, free_offset + (0 if is_fixed else size)
        return xp.concatenate(parts, axis=-1)


class Positive(Domain):
    requirement = "above 0"
    coordinate_bounds = 0.0, np.inf

    def contains(self, values: np.ndarray) -> np.ndarray:
        return np.where(self.is_fixed, values >= 0, values > 0)


class Simplex(Domain):
    """Stick-breaking: each coordinate is its parameter's fraction of the remaining mass."""

    requirement = "non-negative, with a sum of 1"
    event_ndim = 1
    coordinate_bounds = 0.0, 1.0

    def __init__(self, shape: tuple[int, ...], is_fixed: np.ndarray) -> None:
        super().__init__(shape, is_fixed)
        self.primary_indices = self.primary_indices[:-1]

    def compute_parameter_bounds(self, values: np.ndarray) -> Bounds:
        return 0.0, 1 - (values * self.is_fixed).sum(axis=1, keepdims=True)

    def contains(self, values: np.ndarray) -> np.ndarray:
        return (values >= 0) & (np.abs(values.sum(axis=-1, keepdims=True) - 1) <= _SUM_TOLERANCE)

    def to_coordinates(self, values: np.ndarray) -> np.ndarray:
        free = values[..., ~self.is_fixed]
        remainder = np.cumsum(free[..., ::-1], axis=-1)[..., ::-1]
        return np.where(remainder > 0, free / remainder, 0.5)[..., :-1]

    def to_parameters(self, x: Array, values: Array, xp: ModuleType) -> Array:
        one = xp.ones((*x.shape[:-1], 1))
        remainder = xp.concatenate([one, xp.cumprod(1 - x, axis=-1)], -1) if x.shape[-1] else one
        free = xp.concatenate([x, one], axis=-1) * remainder
        if self.is_fixed.any():
            free = free * (1 - xp.where(self.is_fixed, values, 0.0).sum(axis=-1, keepdims=True))
        return self._insert_fixed(free, values, xp)

    def mask_on_bound(self, values: np.ndarray, is_on_bound: np.ndarray) -> np.ndarray:
        return ((values == 0) | (values == 1)) & ~self.is_fixed


class Ordered(Domain):
    """Successive differences. Between two fixed parameters, fractions of the remaining interval."""

    requirement = "increasing"
    event_ndim = 1

    def __init__(self, shape: tuple[int, ...], is_fixed: np.ndarray) -> None:
        super().__init__(shape, is_fixed)
        edges = np.flatnonzero(np.diff(np.concatenate([[True], is_fixed, [True]]))).tolist()
        self._free_runs = list(zip(edges[::2], edges[1::2]))
        lower, upper = np.zeros(is_fixed.size), np.full(is_fixed.size, np.inf)
        for first, end in self._free_runs:
            if first > 0 and end < is_fixed.size:
                upper[first:end] = 1.0
        if not is_fixed.any():
            lower[0] = -np.inf
        self.coordinate_bounds = lower[~is_fixed], upper[~is_fixed]

    def compute_parameter_bounds(self, values: np.ndarray) -> Bounds:
        lower, upper = np.full(values.shape, -np.inf), np.full(values.shape, np.inf)
        fixed_indices = np.flatnonzero(self.is_fixed).tolist()
        for j, k in zip(fixed_indices, reversed(fixed_indices)):  # so that the nearest is set last
            lower[:, j + 1 :], upper[:, :k] = values[:, j, None], values[:, k, None]
        return lower, upper

    def contains(self, values: np.ndarray) -> np.ndarray:
        return np.diff(values) > 0

    def to_coordinates(self, values: np.ndarray) -> np.ndarray:
        x = np.diff(values, prepend=0.0)
        for first, end in self._free_runs:
            if end < self.is_fixed.size and first == 0:
                x[..., :end] = np.diff(values[..., : end + 1])
            elif end < self.is_fixed.size:
                x[..., first:end] /= values[..., end : end + 1] - values[..., first - 1 : end - 1]
        return x[..., ~self.is_fixed]

    def to_parameters(self, x: Array, values: Array, xp: ModuleType) -> Array:
        parts, offset = [], 0
        for first, end in self._free_runs:
            steps, offset = x[..., offset : offset + end - first], offset + end - first
            lower = values[..., first - 1 : first] if first else 0.0
            if end == self.is_fixed.size:
                parts.append(lower + xp.cumsum(steps, axis=-1))
                continue
            upper = values[..., end : end + 1]
            if first == 0:
                parts.append(upper - xp.cumsum(steps[..., ::-1], axis=-1)[..., ::-1])
            else:
                parts.append(lower + (upper - lower) * (1 - xp.cumprod(1 - steps, axis=-1)))
        return self._insert_fixed(xp.concatenate(parts, axis=-1), values, xp)

    def mask_on_bound(self, values: np.ndarray, is_on_bound: np.ndarray) -> np.ndarray:
        is_tied = (np.diff(values, prepend=np.nan) == 0) | (np.diff(values, append=np.nan) == 0)
        return is_tied & ~self.is_fixed


class PositiveDefinite(Domain):
    """L D L', whose coordinates are D on the diagonal and the unit triangular L below it."""

    requirement = "symmetric and positive definite"
    event_ndim = 2

    def __init__(self, shape: tuple[int, ...], is_fixed: np.ndarray) -> None:
        super().__init__(shape, (is_fixed.reshape(shape) | is_fixed.reshape(shape).T).ravel())
        self.primary_indices = np.flatnonzero(np.tri(shape[0], dtype=bool).ravel() & ~self.is_fixed)
        self._lower = np.where(np.eye(shape[0]).ravel(), 0.0, -np.inf)
        self.coordinate_bounds = self._lower[self.primary_indices], np.inf

    def compute_parameter_bounds(self, values: np.ndarray) -> Bounds:
        return self._lower, np.inf

    def contains(self, values: np.ndarray) -> np.ndarray:
        matrix = np.nan_to_num(values, posinf=0, neginf=0).reshape(-1, *self.shape)
        scale = np.sqrt(np.abs(np.einsum("bii->bi", matrix))) + np.finfo(float).tiny ** 0.25
        scaled = matrix / scale[:, :, None] / scale[:, None, :]
        is_symmetric = (np.abs(scaled - scaled.mT) < _SYMMETRY_TOLERANCE).all(axis=(1, 2))
        return is_symmetric[:, None] & (linalg.eigvalsh(scaled)[:, :1] > _MIN_EIGENVALUE)

    def to_coordinates(self, values: np.ndarray) -> np.ndarray:
        eye = np.eye(self.shape[0])
        matrix = np.where(self.contains(values)[..., None], values.reshape(-1, *self.shape), eye)
        factor = np.linalg.cholesky(matrix)
        scale = np.einsum("bii->bi", factor)[:, None, :]
        packed = np.where(eye, scale**2, factor / scale).reshape(len(values), -1)
        return packed[:, self.primary_indices]

    def to_parameters(self, x: Array, values: Array, xp: ModuleType) -> Array:
        size, batch_shape = self.shape[0], x.shape[:-1]
        eye, one_hot = np.eye(size), np.eye(size * size)[self.primary_indices]
        packed = (x[..., :, None] * one_hot).sum(axis=-2).reshape(*batch_shape, size, size)
        pivots, factor = (packed * eye).sum(axis=-1), packed * (1 - eye) + eye
        # A fixed parameter determines its entry of L or D, which is 0 until then.
        for i, j in np.argwhere(np.tril(self.is_fixed.reshape(self.shape))):
            explained = (factor[..., i, :j] * factor[..., j, :j] * pivots[..., :j]).sum(axis=-1)
            residual = values[..., i * size + j] - explained
            if i == j:
                pivot = xp.where(xp.real(residual) > 0, residual, xp.nan)
                pivots = pivots + eye[i] * pivot[..., None]
            else:
                entry = residual / pivots[..., j]
                factor = factor + np.outer(eye[i], eye[j]) * entry[..., None, None]
        products = factor[..., :, None, :] * factor[..., None, :, :] * pivots[..., None, None, :]
        matrix = products.sum(axis=-1).reshape(*batch_shape, size * size)
        return xp.where(self.is_fixed, values, matrix) if self.is_fixed.any() else matrix

    def mask_on_bound(self, values: np.ndarray, is_on_bound: np.ndarray) -> np.ndarray:
        is_zero_pivot = is_on_bound[..., :: self.shape[0] + 1]
        mask = is_zero_pivot[..., :, None] | is_zero_pivot[..., None, :]
        return mask.reshape(values.shape) & ~self.is_fixed


DOMAINS: dict[str, type[Domain]] = {
    "real": Domain,
    "bounded": Domain,
    "latent": Domain,
    "positive": Positive,
    "simplex": Simplex,
    "ordered": Ordered,
    "positive_definite": PositiveDefinite,
}
