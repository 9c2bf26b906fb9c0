"""Bootstrap replicates of datasets, generated a chunk at a time from a seed."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from ..errors import ModelError, format_list
from ..jax_settings import preserve_float64
from ..trees import flatten_with_names
from .columns import FLOAT, Column, NonNumericColumn, cast_array
from .pytree import CLUSTER_ROLES
from .sources import Datasets, StackedDatasets

_MAX_SIMULATED_BYTES, _MAX_SIMULATED_COUNT = 4 << 20, 64  # in one compiled call


def extract_dataset(datasets: Datasets, index: int) -> Datasets:
    """Return the dataset at `index` with all columns shared, so that its replicates copy none."""
    pairs = zip(datasets.columns, datasets.read_dataset(index))
    columns = [replace(c, values=array, is_shared=True, labels=None) for c, array in pairs]
    return StackedDatasets(datasets.template, columns, (1,))


class BootstrapReplicates(Datasets):
    """`repeats` consecutive replicates of each dataset of `base` at `indices`.

    `streams` has the number of the random stream of each of those datasets.
    """

    def __init__(
        self, base: Datasets, indices: np.ndarray, streams: np.ndarray, repeats: int, seed: int
    ) -> None:
        columns = [column for column in base.columns if column.role not in CLUSTER_ROLES]
        super().__init__(base.template, columns, len(indices) * repeats)
        self._shapes = base._shapes[: len(columns)]
        self._base, self._base_indices, self._streams = base, indices, streams
        self._repeats, self._seed = repeats, seed
        self.ragged_columns = base.ragged_columns & set(range(len(columns)))
        self.lengths = None if base.lengths is None else base.lengths[indices].repeat(repeats)
        self._random_columns: list[int] = []

    @abstractmethod
    def _draw_columns(self, original: int, replicates: np.ndarray) -> list[np.ndarray]:
        """Return the unpadded `_random_columns` of these `replicates` of `indices[original]`."""

    def _take(self, columns: list[int], indices: np.ndarray, row_count: int) -> list[np.ndarray]:
        originals, replicates = np.divmod(indices, self._repeats)
        fixed = [k for k in columns if k not in self._random_columns]
        arrays = dict(zip(fixed, self._base.take(fixed, self._base_indices[originals], row_count)))
        if len(fixed) < len(columns):
            starts = np.flatnonzero(np.diff(originals, prepend=-1))
            drawn = map(self._draw_columns, originals[starts], np.split(replicates, starts[1:]))
            for k, parts in zip(self._random_columns, zip(*drawn)):
                if k in self.ragged_columns:
                    rows = np.arange(row_count)
                    parts = tuple(part[:, np.minimum(rows, part.shape[1] - 1)] for part in parts)
                arrays[k] = parts[0] if len(parts) == 1 else np.concatenate(parts)
        return [arrays[k] for k in columns]


class ResampledReplicates(BootstrapReplicates):
    """Rows or whole clusters drawn with replacement, expressed as counts of the unchanged rows."""

    def __init__(self, base: Datasets, row_count: int, *arguments: Any) -> None:
        super().__init__(base, *arguments)
        self._row_count, k = row_count, base.roles.get("counts", len(self.columns))
        self.columns[k : k + 1] = [Column("counts", np.empty(0), FLOAT, role="counts")]
        self._shapes[k : k + 1], self._random_columns = [(row_count,)], [k]
        self.ragged_columns |= {k} if self.ragged_columns else set()

    def _draw_columns(self, original: int, replicates: np.ndarray) -> list[np.ndarray]:
        base, index = self._base, self._base_indices[original]
        auxiliary = {r: np.ravel(base.read_dataset(index, [k])[0]) for r, k in base.roles.items()}
        counts, seed = auxiliary.get("counts"), [self._seed, int(self._streams[original])]
        if "cluster" in auxiliary:
            import pandas as pd

            counts = np.ones(len(auxiliary["cluster"])) if counts is None else counts
            ids, clusters = pd.factorize(np.where(counts > 0, auxiliary["cluster"], np.nan))
            return [_draw_counts(len(clusters), seed, replicates)[:, ids] * counts]
        if counts is None:
            row_count = self._row_count if base.lengths is None else base.lengths[index]
            return [_draw_counts(row_count, seed, replicates)]
        total, counts = int(counts.sum()), counts.astype(float)
        generators = (np.random.default_rng([*seed, number]) for number in replicates.tolist())
        return [np.array([rng.multinomial(total, counts / total) for rng in generators], float)]


def _draw_counts(size: int, seed: list[int], replicates: np.ndarray) -> np.ndarray:
    """Return how often each of `size` units is drawn. Replicate r starts at draw `r * size`."""
    counts = np.empty((len(replicates), size))
    for run in np.split(np.arange(len(replicates)), np.flatnonzero(np.diff(replicates) != 1) + 1):
        bits = np.random.PCG64(seed).advance(int(replicates[run[0]] * size))
        uniform = np.random.Generator(bits).random(out=counts[run[0] : run[-1] + 1])
        uniform *= size
        units = uniform.astype(int)
        units += size * np.arange(len(run))[:, None]
        uniform.ravel()[:] = np.bincount(units.ravel(), minlength=units.size)
    return counts


class SimulatedReplicates(BootstrapReplicates):
    """Datasets drawn by `simulate(key, params, data)`, with a row of `params` for each original."""

    def __init__(
        self, base: Datasets, simulate: Callable, params: np.ndarray, *arguments: Any
    ) -> None:
        super().__init__(base, *arguments)
        self._simulate, self._params = simulate, params
        if not (types := jax.eval_shape(self._simulate_columns, 0, 0, *self._read_inputs(0))):
            raise ModelError("`simulate` returned the data unchanged. Return the new data.")
        for k, new in types.items():
            old = self.columns[k]
            dtype = np.result_type(old.dtype, new.dtype)
            self.columns[k] = replace(old, values=np.empty(0, dtype), dtype=dtype, is_shared=False)
        self._random_columns = sorted(types)
        max_count = max(_MAX_SIMULATED_BYTES // sum(8 * new.size for new in types.values()), 1)
        self._block_size = min(max_count, _MAX_SIMULATED_COUNT, self._repeats)
        self._simulate_block = jax.jit(jax.vmap(self._simulate_columns, (None, 0, None, None)))

    def _read_inputs(self, original: int) -> tuple[np.ndarray, list[np.ndarray]]:
        pairs = zip(self._base.read_dataset(self._base_indices[original]), self._base.columns)
        return self._params[original], [preserve_float64(cast_array(a, c.dtype)) for a, c in pairs]

    def _simulate_columns(
        self, stream: ArrayLike, replicate: ArrayLike, params: jax.Array, arrays: list[jax.Array]
    ) -> dict[int, jax.Array]:
        """Return, by their indices, the columns that `simulate` replaces in one `replicate`."""
        key = jax.random.fold_in(jax.random.fold_in(jax.random.key(self._seed), stream), replicate)
        data = self._simulate(key, params, self.template.fill(arrays))
        indices = {c.name: k for k, c in enumerate(self._base.columns) if not c.role}
        changed = {}
        for name, new in zip(*flatten_with_names(data, "data")[:2]):
            if isinstance(new, NonNumericColumn) or not hasattr(new, "shape"):
                continue
            if name not in indices or new.shape != arrays[indices[name]].shape:
                expected = format_list([f"{name} {arrays[k].shape}" for name, k in indices.items()])
                raise ModelError(
                    f"`simulate` returned {name} {new.shape}, but the data has {expected}. "
                    'Return data of the same structure and shapes, such as {**data, "y": drawn}.'
                )
            if new is not arrays[indices[name]]:
                changed[indices[name]] = jnp.asarray(new)
        return changed

    def _draw_columns(self, original: int, replicates: np.ndarray) -> list[np.ndarray]:
        inputs, count = self._read_inputs(original), len(replicates)
        blocks = np.resize(replicates, (-(-count // self._block_size), self._block_size))
        parts = [self._simulate_block(self._streams[original], block, *inputs) for block in blocks]
        return [np.concatenate([part[k] for part in parts])[:count] for k in self._random_columns]
