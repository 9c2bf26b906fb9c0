"""The map between the user's pytree of parameters and the solver's vector of coordinates."""

from __future__ import annotations

import itertools
import math
import numbers
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np

from .. import linalg
from ..errors import ParameterError, format_list
from ..trees import PyTree, TreeTemplate, is_list_of_numbers, split_flat
from .constraints import ParameterSpec, as_spec, flatten_start
from .domains import DOMAINS, Array, Domain

_COMPLEX_STEP = 1e-100
# A sum below this fraction of the sum of its terms' magnitudes counts as cancelled.
_CANCELLATION_RATIO = 1e-2


@dataclass(frozen=True)
class LeafSpec:
    """The static description of a numeric leaf. Saved files store its fields in this order."""

    name: str
    shape: tuple[int, ...]
    labels: tuple[tuple[str, ...], ...]  # for each axis, if the start was a pandas object
    domain: str
    is_fixed: tuple[bool, ...]  # flattened
    quadrature_points: int = 0  # 0 unless it is latent

    def list_names(self) -> list[str]:
        """Return the name of each element, such as "beta[0]" or "cov[x,y]"."""
        indices = itertools.product(*(self.labels or (map(str, range(n)) for n in self.shape)))
        return [f"{self.name}[{','.join(index)}]" if index else self.name for index in indices]


@dataclass(frozen=True)
class Block:
    """The parameters of one `Domain`: a leaf, or one of the simplexes or matrices in a leaf."""

    leaf_index: int
    event_index: int  # among the blocks of its leaf
    domain: Domain
    parameters: slice
    coordinates: slice


class ParameterLayout:
    """The structure of a start, and the transform between its parameters and the coordinates.

    A *parameter* is an element of the user's pytree, fixed or not. A *coordinate* is an element
    of the solver's vector `x`, whose only constraints are bounds: a simplex of 3 parameters has 2
    coordinates, and a fixed parameter has none. A *latent* variable is neither.

    In the methods, arrays have a leading axis of datasets. `values` is a flat vector of the
    parameters, followed by any latent variables, and supplies the fixed parameters. `bounds` has
    shape (datasets, 2, len(bounded_indices)), and holds the arguments of `ml.bounded`.
    """

    def __init__(self, template: TreeTemplate, all_leaves: list[LeafSpec]) -> None:
        self.template, self.all_leaves = template, all_leaves  # in the order of the pytree
        self.parameter_leaves = leaves = [x for x in all_leaves if not x.quadrature_points]
        self.latent_leaves = [x for x in all_leaves if x.quadrature_points]
        self.latent_count = sum(math.prod(leaf.shape) for leaf in self.latent_leaves)
        self.blocks: list[Block] = []
        self.parameter_count = self.free_parameter_count = 0
        for index, leaf in enumerate(leaves):
            self._add_blocks(index, leaf)
        if not self.blocks:
            raise ParameterError(
                f"`start` holds no numbers{' but latent ones' * bool(self.latent_leaves)}. Give a "
                "starting value for each parameter."
            )
        # If every parameter is fixed, the solver gets one coordinate with both bounds at 0.
        self.coordinate_count = max(self.free_parameter_count, 1)
        self.is_fixed = np.concatenate([block.domain.is_fixed for block in self.blocks])
        is_bounded = [leaf.domain == "bounded" for leaf in leaves for _ in leaf.is_fixed]
        self.bounded_indices = np.flatnonzero(is_bounded)
        # For each coordinate, the index of the parameter that it primarily changes.
        self.primary_indices = np.concatenate(
            [block.parameters.start + block.domain.primary_indices for block in self.blocks]
        )
        # Only a joint constraint has coordinates that differ from its parameters.
        self.transformed_blocks = [block for block in self.blocks if block.domain.event_ndim]
        self._is_identity = not (self.is_fixed.any() or self.transformed_blocks)

    @staticmethod
    def from_start(start: PyTree, batch_dims: int = 1) -> ParameterLayout:
        """Return the layout of `start`, whose `ml.each` leaves have `batch_dims` batch axes."""
        names, items, structure = flatten_start(start)
        leaves = [_describe_leaf(name, item, batch_dims) for name, item in zip(names, items)]
        template = TreeTemplate(structure, [None if leaf else x for leaf, x in zip(leaves, items)])
        return ParameterLayout(template, list(filter(None, leaves)))

    def with_all_free(self, domain: str | None = None) -> ParameterLayout:
        """Return the layout with no fixed parameter, and with `domain`, if given, for all."""
        leaves = [
            replace(leaf, is_fixed=(False,) * len(leaf.is_fixed), domain=domain or leaf.domain)
            for leaf in self.all_leaves
        ]
        return ParameterLayout(self.template, leaves)

    def _add_blocks(self, leaf_index: int, leaf: LeafSpec) -> None:
        shape = leaf.shape[-DOMAINS[leaf.domain].event_ndim :]  # the whole leaf if that is 0
        masks = np.array(leaf.is_fixed, bool).reshape(-1, math.prod(shape) or 1)
        for event_index, is_fixed in enumerate(masks):
            domain, offset = DOMAINS[leaf.domain](shape, is_fixed), self.free_parameter_count
            parameters = slice(self.parameter_count, self.parameter_count + is_fixed.size)
            coordinates = slice(offset, offset + len(domain.primary_indices))
            self.blocks.append(Block(leaf_index, event_index, domain, parameters, coordinates))
            self.parameter_count, self.free_parameter_count = parameters.stop, coordinates.stop

    @cached_property
    def names(self) -> list[str]:
        return [name for leaf in self.parameter_leaves for name in leaf.list_names()]

    def find_indices(self, names: str | list[str] | None) -> np.ndarray:
        """Return the sorted indices of the named parameters or leaves, or all for None."""
        indices, leaves = np.arange(self.parameter_count), self.parameter_leaves
        if names is None:
            return indices
        by_leaf = split_flat(indices, [leaf.shape for leaf in leaves])
        by_name = {leaf.name: array.ravel() for leaf, array in zip(leaves, by_leaf)}
        by_name |= dict(zip(self.names, indices[:, None]))
        names = [names] if isinstance(names, str) else list(names)
        for leaf in self.latent_leaves:
            if leaf.name in (str(name).partition("[")[0] for name in names):
                raise ParameterError(f"{leaf.name} is latent. Only .params and .se include it.")
        if unknown := [name for name in names if name not in by_name]:
            listed = format_list(self.names, 20)
            raise ParameterError(f"No parameter is named {unknown[0]!r}. The names are {listed}.")
        return np.unique(np.concatenate([indices[:0], *(by_name[name] for name in names)]))

    @cached_property
    def coordinate_indices(self) -> np.ndarray:
        """For each parameter, the index of the coordinate that equals it, or -1."""
        indices = np.full(self.parameter_count, -1)
        indices[self.primary_indices] = np.arange(self.free_parameter_count)
        for block in self.transformed_blocks:
            indices[block.parameters] = -1
        return indices

    @cached_property
    def has_bounds(self) -> bool:
        return any(leaf.domain != "real" for leaf in self.parameter_leaves)

    @cached_property
    def largest_block(self) -> range:
        """The coordinates of the largest block, which may be an effect for each of many groups."""
        return max((range(self.coordinate_count)[x.coordinates] for x in self.blocks), key=len)

    @cached_property
    def domain_bounds(self) -> np.ndarray:
        """The lower and the upper bounds of the coordinates, without those of `ml.bounded`."""
        lower, upper = bounds = np.zeros((2, self.coordinate_count))
        for block in self.blocks:
            lower[block.coordinates], upper[block.coordinates] = block.domain.coordinate_bounds
        return bounds

    @cached_property
    def is_nonnegative(self) -> tuple[bool, ...]:
        """For each coordinate, whether its domain has a lower bound of at least 0."""
        return tuple(((self.domain_bounds[0] >= 0) & bool(self.free_parameter_count)).tolist())

    def compute_coordinate_bounds(self, bounds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the lower and the upper bounds of the coordinates of each dataset."""
        box: np.ndarray = self.domain_bounds[:, None].repeat(len(bounds), axis=1)
        if len(self.bounded_indices):
            indices: np.ndarray = self.coordinate_indices[self.bounded_indices]
            box[..., indices[indices >= 0]] = bounds.swapaxes(0, 1)[..., indices >= 0]
        return box[0], box[1]

    def compute_parameter_bounds(self, values: np.ndarray, bounds: np.ndarray) -> np.ndarray:
        """Return the range of each parameter, with shape (2, datasets, parameters)."""
        lower, upper = result = np.empty((2, *values.shape))
        for block in self.blocks:
            span = block.parameters
            lower[:, span], upper[:, span] = block.domain.compute_parameter_bounds(values[:, span])
        result[..., self.bounded_indices] = bounds.swapaxes(0, 1)
        return result

    def list_specs(self, start: PyTree) -> list[ParameterSpec]:
        """Return the numeric leaves of a `start` that has this layout, the latent ones last."""
        pairs = zip(flatten_start(start)[1], self.template.static_leaves, strict=True)
        specs = (as_spec(item) for item, static in pairs if static is None)
        return sorted(specs, key=lambda spec: spec.quadrature_points > 0)

    def _fill_template(self, arrays: Iterable[Array], latent: Iterable[Array]) -> PyTree:
        sources = {False: iter(arrays), True: iter(latent)}
        return self.template.fill(next(sources[x.quadrature_points > 0]) for x in self.all_leaves)

    def build_traced_tree(
        self, x: jax.Array, values: jax.Array, latent: Iterable[jax.Array]
    ) -> PyTree:
        """Return the pytree that the log-likelihood receives, for one dataset."""
        parts_by_leaf: list[list[Array]] = [[] for _ in self.parameter_leaves]
        for block in self.blocks:
            parts_by_leaf[block.leaf_index].append(_transform_block(block, x, values, jnp))
        arrays = (
            (parts[0] if len(parts) == 1 else jnp.concatenate([x[:0], *parts])).reshape(leaf.shape)
            for parts, leaf in zip(parts_by_leaf, self.parameter_leaves)
        )
        return self._fill_template(arrays, latent)

    def unflatten[A: (np.ndarray, jax.Array)](self, values: A) -> PyTree:
        """Return the last axis of `values` as a pytree with the structure of the start."""
        shapes = [leaf.shape for leaf in self.parameter_leaves + self.latent_leaves]
        arrays = [array[()] for array in split_flat(values, shapes)]
        return self._fill_template(arrays, arrays[len(self.parameter_leaves) :])

    def to_parameters[A: Array](self, x: A, values: Array, xp: ModuleType = np) -> A:
        """Return the flat vector of the parameters at the coordinates `x`."""
        if self._is_identity:
            return x
        return xp.concatenate([_transform_block(block, x, values, xp) for block in self.blocks], -1)

    def scatter_to_parameters(self, array: np.ndarray) -> np.ndarray:
        """Move each coordinate's entry of `array` to its primary parameter. The others get 0."""
        result: np.ndarray = np.zeros((*array.shape[:-1], self.parameter_count), array.dtype)
        result[..., self.primary_indices] = array[..., : self.free_parameter_count]
        return result

    def apply_jacobian(self, x: np.ndarray, values: np.ndarray, vectors: np.ndarray) -> np.ndarray:
        """Map tangent `vectors` at `x`, shaped (datasets, k, coordinates), to the parameters."""
        if self._is_identity:
            return vectors
        result = self.scatter_to_parameters(vectors)
        for block in self.transformed_blocks:
            if size := len(block.domain.primary_indices):
                points = x[:, None, block.coordinates] + 1j * _COMPLEX_STEP * np.eye(size)
                fixed = np.repeat(values[:, None, block.parameters], size, axis=1)
                changes = block.domain.to_parameters(points, fixed, np).imag
                products = vectors[..., block.coordinates] @ changes
                result[..., block.parameters] = products / _COMPLEX_STEP
        return result

    def compute_jacobian(self, x: np.ndarray, values: np.ndarray) -> np.ndarray:
        """Return the derivatives of the parameters, shaped (datasets, coordinates, parameters)."""
        size = self.coordinate_count
        return self.apply_jacobian(x, values, np.broadcast_to(np.eye(size), (*x.shape, size)))

    def transform_gradients(
        self, x: np.ndarray, values: np.ndarray, gradients: np.ndarray
    ) -> np.ndarray:
        """Map `gradients`, shaped (datasets, k, coordinates), to ones tangent to the domains."""
        if self._is_identity:
            return gradients
        result, jacobian = self.scatter_to_parameters(gradients), self.compute_jacobian(x, values)
        for block in self.transformed_blocks:
            inverse = linalg.pinv(jacobian[:, block.coordinates, block.parameters])
            result[..., block.parameters] = gradients[..., block.coordinates] @ inverse.mT
        return result

    def transform_cov(self, x: np.ndarray, values: np.ndarray, cov: np.ndarray) -> np.ndarray:
        """Map the covariance of the coordinates to that of the parameters (the delta method)."""
        if self._is_identity:  # whose transpose would be slow to copy
            return cov
        return self.apply_jacobian(x, values, self.apply_jacobian(x, values, cov).mT)

    def mask_affected(self, x: np.ndarray, values: np.ndarray, vectors: np.ndarray) -> np.ndarray:
        """Return a mask of the parameters that change along any of the tangent `vectors`."""
        changes = np.abs(self.apply_jacobian(x, values, vectors))
        if not self.transformed_blocks:
            return (changes > 0).any(axis=1)
        magnitudes = np.abs(vectors) @ np.abs(self.compute_jacobian(x, values))
        return (changes > _CANCELLATION_RATIO * magnitudes).any(axis=1)

    def mask_on_bound(self, values: np.ndarray, is_on_bound: np.ndarray) -> np.ndarray:
        """Return a mask of the parameters on the boundary, given that of the coordinates."""
        mask = self.scatter_to_parameters(is_on_bound)
        for block in self.transformed_blocks:
            span = block.parameters
            mask[:, span] = block.domain.mask_on_bound(values[:, span], mask[:, span])
        return mask


def _transform_block(block: Block, x: Array, values: Array, xp: ModuleType) -> Array:
    """Return the parameters of `block` at `x`. `values` is sliced only if the block reads it."""
    domain = block.domain
    values = _slice_last_axis(values, block.parameters) if domain.is_fixed.any() else values
    if domain.is_fixed.all():
        return values
    return domain.to_parameters(_slice_last_axis(x, block.coordinates), values, xp)


def _slice_last_axis(array: Array, span: slice) -> Array:
    if isinstance(array, np.ndarray) or array.ndim > 1:
        return array[..., span]
    # JAX's indexing is slow to trace, and every fit traces.
    is_whole = span == slice(0, len(array))
    return array if is_whole else jax.lax.slice(array, [span.start], [span.stop])


def _describe_leaf(name: str, item: PyTree, batch_dims: int) -> LeafSpec | None:
    """Validate a leaf of a start and return its description, or None if it is static."""
    if not _is_numeric(name, item):
        return None
    spec = as_spec(item)
    batch_ndim, event_ndim = batch_dims * spec.is_per_dataset, DOMAINS[spec.domain].event_ndim
    shape = np.shape(spec.value)[batch_ndim:]
    if len(shape) < event_ndim or (event_ndim == 2 and shape[-1] != shape[-2]):
        kind = "vector" if event_ndim == 1 else "square matrix"
        raise ParameterError(f"ml.{spec.domain} needs a {kind}, but {name} has shape {shape}.")
    mask_shape, is_fixed = spec.fixed_mask
    if mask_shape:
        mask = np.array(is_fixed, bool).reshape(mask_shape)
        is_fixed = tuple(broadcast_to_leaf(mask, shape, f"`where` for {name}").ravel().tolist())
    else:
        is_fixed *= math.prod(shape)
    labels = tuple(tuple(map(str, axis)) for axis in getattr(spec.value, "axes", [])[batch_ndim:])
    for axis in labels:
        if repeated := [label for label, count in Counter(axis).items() if count > 1]:
            raise ParameterError(f"{name} has the label {repeated[0]!r} twice. Rename one.")
    if spec.quadrature_points and (any(is_fixed) or not is_fixed):
        raise ParameterError(f"{name} is latent, and so can be neither fixed nor empty.")
    return LeafSpec(name, shape, labels, spec.domain, is_fixed, spec.quadrature_points)


def _is_numeric(name: str, item: PyTree) -> bool:
    """Return whether a leaf of a start holds real numbers, and raise if it is invalid."""
    value = item.value if isinstance(item, ParameterSpec) else item
    is_array = is_list_of_numbers(value) or hasattr(value, "__array__")
    if not (is_array or isinstance(value, numbers.Number)):
        if isinstance(item, ParameterSpec) and not callable(value):
            raise ParameterError(f"The start of {name} is {value!r}, which is not a number.")
        return False
    dtype = (value if isinstance(value, jax.Array) else np.asarray(value)).dtype
    if not isinstance(dtype, np.dtype):
        return False  # a random key
    if dtype.kind == "c":
        raise ParameterError(f"{name} is complex. Fit its real and imaginary parts as parameters.")
    return dtype.kind not in "bUS"


def broadcast_to_leaf(
    array: np.ndarray, shape: tuple[int, ...], subject: str, batch_ndim: int = 0
) -> np.ndarray:
    """Broadcast `array` to `shape`, or raise an error about `subject` without the batch axes."""
    try:
        return array if array.shape == shape else np.broadcast_to(array, shape)
    except ValueError:
        raise ParameterError(
            f"{subject} has shape {array.shape[batch_ndim:]}, which does not broadcast to the "
            f"parameter's {shape[batch_ndim:]}. Give one value, or one for each element."
        ) from None
