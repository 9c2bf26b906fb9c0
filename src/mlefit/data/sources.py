"""Datasets of one structure, read a chunk at a time, with a subclass for each input format."""

from __future__ import annotations

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, Self

import jax
import numpy as np

from ..caching import LruCache
from ..errors import DataError
from ..jax_settings import preserve_float64
from ..trees import PyTree, TreeTemplate
from .columns import (
    FLOAT,
    Column,
    DeviceArray,
    StoredArray,
    cast_array,
    find_missing_rows,
    has_missing_values,
)
from .device_rows import DeviceRows
from .groups import Groups
from .segments import Rows, Segments

_MAX_SCAN_SIZE = 1 << 21  # elements that a pass over all the data reads at a time


def as_slice(indices: np.ndarray) -> slice | np.ndarray:
    """Return consecutive `indices` as a slice, with which NumPy copies several times as fast."""
    has_span = len(indices) and indices[-1] - indices[0] == len(indices) - 1
    is_consecutive = has_span and (len(indices) == 1 or (indices[:-1] < indices[1:]).all())
    return slice(indices[0], indices[-1] + 1) if is_consecutive else indices


class Datasets(ABC):
    """`count` datasets with the same `columns`. Methods identify a column by its index, `k`."""

    lengths: np.ndarray | None = None  # of each dataset; None if all have one shape
    ragged_columns: frozenset[int] = frozenset()  # which have `lengths` rows
    dropped_counts: np.ndarray | None = None  # of rows, in each dataset
    has_shifted_rows = False  # whether any row was kept after one that was dropped

    def __init__(self, template: TreeTemplate, columns: list[Column], count: int) -> None:
        self.template, self.columns, self.count = template, columns, count
        # Of each column in one dataset. The first axis of a ragged column is ignored.
        self._shapes = [column.shape for column in columns]

    @abstractmethod
    def _take(self, columns: list[int], indices: np.ndarray, row_count: int) -> list[np.ndarray]:
        """Implement `take`, for at least one column."""

    def drop_missing_rows(self, columns: list[int]) -> Datasets:
        """Return the datasets without the rows in which any of `columns` has a missing value."""
        return self  # for subclasses that are derived from complete rows

    @property
    def roles(self) -> dict[str, int]:
        """The index of each auxiliary column."""
        return {column.role: k for k, column in enumerate(self.columns) if column.role}

    def is_shared(self, k: int) -> bool:
        return self.columns[k].is_shared and k not in self.ragged_columns

    def get_shape(self, k: int, row_count: int) -> tuple[int, ...]:
        """Return the shape of column `k` in one dataset that is padded to `row_count` rows."""
        return (row_count, *self._shapes[k][1:]) if k in self.ragged_columns else self._shapes[k]

    def take(self, columns: list[int], indices: np.ndarray, row_count: int) -> list[np.ndarray]:
        """Stack unshared `columns` of the datasets at `indices`, padded with their last rows."""
        return self._take(columns, indices, row_count) if columns else []

    def take_views(self, columns: list[int], indices: np.ndarray, row_count: int) -> Sequence[Rows]:
        """Like `take`, but leave as `Segments` or `DeviceRows` what it would copy."""
        return self.take(columns, indices, row_count)

    def may_have_missing(self, k: int) -> bool:
        """Return False if column `k` is known to have no missing value."""
        return True

    def _replace_columns(self, indices: Sequence[int], **changes: Any) -> Self:
        """Return a copy in which the columns at `indices` have the fields `changes`."""
        result = copy.copy(self)
        result.columns = [
            replace(c, **changes) if k in indices else c for k, c in enumerate(self.columns)
        ]
        return result

    def allow_missing_values(self, columns: list[int]) -> Self:
        """Make float64 those `columns` that may hold NaN, so that it reaches the log-likelihood."""
        floats = [k for k in columns if self.columns[k].values.dtype.kind == "f"]
        return self._replace_columns(floats, dtype=FLOAT)

    def with_float_columns(self, names: tuple[str, ...]) -> Self:
        indices = [k for k, column in enumerate(self.columns) if column.name in names]
        return self._replace_columns(indices, dtype=FLOAT)

    def recode_column(self, k: int, levels: list) -> Self:
        """Return the datasets with the categorical column `k` coded by the order of `levels`."""
        codes = _convert_codes(self.columns[k].values, self.columns[k].levels, levels)
        return self._replace_columns([k], values=codes, levels=levels)

    def list_stored_arrays(self, k: int) -> list[StoredArray]:
        """Return the arrays that hold column `k`, without copying them."""
        return [self.columns[k].values]

    def _get_max_length(self, indices: np.ndarray) -> int:
        return 0 if self.lengths is None else int(self.lengths[indices].max())

    def _read_columns(self, columns: Sequence[int], indices: np.ndarray) -> list[np.ndarray]:
        """Like `take`, padded to the longest dataset. Shared `columns` get no dataset axis."""
        unshared = [k for k in columns if not self.is_shared(k)]
        taken = dict(zip(unshared, self.take(unshared, indices, self._get_max_length(indices))))
        return [taken[k] if k in taken else np.asarray(self.columns[k].values) for k in columns]

    def read_dataset(self, index: int, columns: list[int] | None = None) -> list[np.ndarray]:
        """Return `columns` (by default all) of one dataset, unpadded and in their stored dtypes."""
        selected = range(len(self.columns)) if columns is None else columns
        arrays = self._read_columns(selected, np.array([index]))
        return [array if self.is_shared(k) else array[0] for k, array in zip(selected, arrays)]

    def _read_converted(self, indices: np.ndarray) -> list[np.ndarray]:
        """Read all columns in their dtypes, but as floats where integers have missing values."""
        arrays = self._read_columns(range(len(self.columns)), indices)
        return [
            cast_array(a, FLOAT if c.dtype.kind in "ib" and has_missing_values(a) else c.dtype)
            for a, c in zip(arrays, self.columns)
        ]

    def iter_pytrees(self, indices: np.ndarray) -> Iterator[PyTree]:
        """Yield each dataset at `indices` as a pytree of NumPy arrays."""
        arrays = self._read_converted(indices)
        for i, index in enumerate(indices):
            length = None if self.lengths is None else self.lengths[index]
            leaves = [a if self.is_shared(k) else a[i] for k, a in enumerate(arrays)]
            for k in self.ragged_columns:
                leaves[k] = leaves[k][:length]
            yield self.template.fill(leaves)

    def map_vectorised(self, function: Callable[[PyTree], PyTree], indices: np.ndarray) -> PyTree:
        """Apply `function` by `jax.vmap` to the datasets at `indices`, which have one shape."""
        axes = [None if self.is_shared(k) else 0 for k in range(len(self.columns))]
        arrays = map(preserve_float64, self._read_converted(indices))
        return jax.vmap(lambda *leaves: function(self.template.fill(leaves)), axes)(*arrays)

    def iter_chunks(self, columns: list[int]) -> Iterator[tuple[np.ndarray, list[np.ndarray]]]:
        """Yield the indices and the `columns` of all datasets, in chunks of a bounded size."""
        row_count = self._get_max_length(np.arange(self.count))
        dataset_size = sum(math.prod(self.get_shape(k, row_count)) for k in columns)
        chunk_size = max(1, _MAX_SCAN_SIZE // max(dataset_size, 1))
        for start in range(0, self.count, chunk_size):
            indices = np.arange(start, min(start + chunk_size, self.count))
            yield indices, self.take(columns, indices, max(self._get_max_length(indices), 1))


def _convert_codes(values: StoredArray, old_levels: list | None, levels: list) -> np.ndarray:
    codes, mapping = np.asarray(values), np.array([levels.index(x) for x in old_levels or ()])
    converted = mapping[np.nan_to_num(codes).astype(int)]
    return np.where(np.isnan(codes), np.nan, converted) if has_missing_values(codes) else converted


def _find_complete_rows(arrays: list[np.ndarray]) -> np.ndarray | None:
    """Return a mask of the rows without a missing value in any of `arrays`, or None if all are."""
    masks = [find_missing_rows(array) for array in arrays if has_missing_values(array)]
    return ~np.any(masks, axis=0) if masks else None


def _get_common_length(shapes: dict[str, tuple[int, ...]]) -> int:
    """Return the row count of the columns with missing values, whose `shapes` must agree on it."""
    lengths = {name: shape[0] if shape else 0 for name, shape in shapes.items()}
    if len(set(lengths.values())) > 1 or 0 in lengths.values():
        described = ", ".join(f"{name!r} ({count or 'no'} rows)" for name, count in lengths.items())
        raise DataError(
            f'missing="drop" cannot tell which rows belong together in {described}. Drop the '
            "missing values before fitting."
        )
    return max(lengths.values())


def _has_kept_after_dropped(is_dropped: np.ndarray) -> bool:
    return bool((is_dropped[..., :-1] & ~is_dropped[..., 1:]).any())


class StackedDatasets(Datasets):
    """Arrays, which may be on disk, whose leading axes of this `shape` index the datasets."""

    def __init__(self, template: TreeTemplate, columns: list[Column], shape: tuple) -> None:
        super().__init__(template, columns, math.prod(shape))
        self._batch_shape = shape
        self._shapes = [c.shape if c.is_shared else c.shape[len(shape) :] for c in columns]

    def _take(self, columns: list[int], indices: np.ndarray, row_count: int) -> list[np.ndarray]:
        return [_take_flat(self.columns[k].values, self._batch_shape, indices) for k in columns]

    def take_views(self, columns: list[int], indices: np.ndarray, row_count: int) -> Sequence[Rows]:
        return [
            DeviceRows(values.source, len(self._batch_shape), indices)
            if isinstance(values, DeviceArray)
            else _take_flat(values, self._batch_shape, indices)
            for values in (self.columns[k].values for k in columns)
        ]

    def may_have_missing(self, k: int) -> bool:
        values = self.columns[k].values
        return not isinstance(values, DeviceArray) or values.has_missing_values

    def drop_missing_rows(self, columns: list[int]) -> Datasets:
        unshared = [k for k in columns if not self.is_shared(k)]
        shared = {k: np.asarray(self.columns[k].values) for k in columns if k not in unshared}
        incomplete = {k for k, array in shared.items() if has_missing_values(array)}
        for _, arrays in self.iter_chunks(unshared):
            incomplete |= {k for k, array in zip(unshared, arrays) if has_missing_values(array)}
        return _CompactedDatasets(self, sorted(incomplete)) if incomplete else self


def _take_flat(values: StoredArray, shape: tuple[int, ...], indices: np.ndarray) -> np.ndarray:
    """Index the leading axes `shape` of `values` by flat `indices`; a lazy array by slices only."""
    if not shape:
        return np.asarray(values)[None]
    if isinstance(values, DeviceArray):
        return np.asarray(DeviceRows(values.source, len(shape), indices))
    if len(shape) == 1 and isinstance(rows := as_slice(indices), slice):
        return np.asarray(values[(slice(int(rows.start), int(rows.stop)),)])
    is_break = (np.diff(indices) != 1) | (indices[1:] % shape[-1] == 0)
    if isinstance(values, np.ndarray) and is_break.any():
        return np.asarray(values[np.unravel_index(indices, shape)])
    parts = []
    for run in np.split(indices, np.flatnonzero(is_break) + 1):
        *outer, start = map(int, np.unravel_index(run[0], shape))
        index: tuple[int | slice, ...] = (*outer, slice(start, start + len(run)))
        parts.append(values[index])
    return np.asarray(parts[0]) if len(parts) == 1 else np.concatenate(parts)


class _CompactedDatasets(Datasets):
    """The datasets of `base`, without the rows that are missing in the `incomplete` columns."""

    lengths: np.ndarray

    def __init__(self, base: StackedDatasets, incomplete: list[int]) -> None:
        super().__init__(base.template, base.columns, base.count)
        self._base, self._incomplete = base, incomplete
        self._shapes = shapes = base._shapes
        self._length = _get_common_length({self.columns[k].name: shapes[k] for k in incomplete})
        self.ragged_columns = frozenset(k for k, s in enumerate(shapes) if s[:1] == (self._length,))
        unshared, counts = [k for k in incomplete if not base.is_shared(k)], []
        for indices, arrays in base.iter_chunks(unshared):
            is_dropped = self._find_dropped_rows(dict(zip(unshared, arrays)), len(indices))
            self.has_shifted_rows |= _has_kept_after_dropped(is_dropped)
            counts.append(is_dropped.sum(axis=1))
        self.dropped_counts = np.concatenate(counts)
        self.lengths = self._length - self.dropped_counts

    def _find_dropped_rows(self, unshared: dict[int, np.ndarray], count: int) -> np.ndarray:
        is_dropped = np.zeros((count, self._length), bool)
        for k in self._incomplete:
            array = unshared[k] if k in unshared else np.asarray(self.columns[k].values)[None]
            is_dropped |= find_missing_rows(array, 2)
        return is_dropped

    def _take(self, columns: list[int], indices: np.ndarray, row_count: int) -> list[np.ndarray]:
        unshared = [k for k in {*columns, *self._incomplete} if not self.columns[k].is_shared]
        arrays = dict(zip(unshared, self._base.take(unshared, indices, 0)))
        order = np.argsort(self._find_dropped_rows(arrays, len(indices)), axis=1, kind="stable")
        last_rows = np.maximum(self.lengths[indices] - 1, 0)[:, None]
        datasets = np.arange(len(indices))[:, None]
        rows = order[datasets, np.minimum(np.arange(row_count), last_rows)]
        for k in self.ragged_columns.intersection(columns):
            values = self.columns[k].values
            arrays[k] = arrays[k][datasets, rows] if k in arrays else np.asarray(values)[rows]
        return [arrays[k] for k in columns]


class GroupedDatasets(Datasets):
    """Segments of consecutive rows of a long table, after it is sorted by any `order`."""

    lengths: np.ndarray

    def __init__(self, template: TreeTemplate, columns: list[Column], groups: Groups) -> None:
        columns = [replace(column, values=np.asarray(column.values)) for column in columns]
        super().__init__(template, columns, len(groups.lengths))
        self.ragged_columns = frozenset(k for k, c in enumerate(columns) if not c.is_shared)
        self._groups, self.lengths = groups, groups.lengths
        self._has_missing: LruCache[bool] = LruCache(len(columns))

    def _take(self, columns: list[int], indices: np.ndarray, row_count: int) -> list[np.ndarray]:
        return list(map(np.asarray, self.take_views(columns, indices, row_count)))

    def take_views(self, columns: list[int], indices: np.ndarray, row_count: int) -> Sequence[Rows]:
        _, starts, lengths, order = self._groups
        segments = starts[indices], lengths[indices], order, row_count
        return [Segments(np.asarray(self.columns[k].values), *segments) for k in columns]

    def may_have_missing(self, k: int) -> bool:
        """Scan the long column once, which is faster than gathering its segments."""
        values = np.asarray(self.columns[k].values)
        return self._has_missing.get_or_create(id(values), lambda: has_missing_values(values))

    def drop_missing_rows(self, columns: list[int]) -> Datasets:
        arrays = [np.asarray(self.columns[k].values) for k in columns if k in self.ragged_columns]
        if (is_complete := _find_complete_rows(arrays)) is None:
            return self
        keys, old_starts, old_lengths, order = self._groups
        is_complete = is_complete if order is None else is_complete[order]
        order = np.flatnonzero(is_complete) if order is None else order[is_complete]
        kept_before = np.concatenate([[0], np.cumsum(is_complete)])
        starts = kept_before[old_starts]
        lengths = kept_before[old_starts + old_lengths] - starts
        result = GroupedDatasets(self.template, self.columns, Groups(keys, starts, lengths, order))
        result.dropped_counts = old_lengths - lengths
        result.has_shifted_rows = bool((kept_before[old_starts + lengths] - starts < lengths).any())
        return result


class ListedDatasets(Datasets):
    """Datasets in separate arrays: `arrays[k][i]` is column k of dataset i."""

    def __init__(self, template: TreeTemplate, columns: list[Column], arrays: list[list]) -> None:
        super().__init__(template, columns, len(arrays[0]))
        self._arrays, self._shapes = arrays, [column[0].shape for column in arrays]
        leading = [[next(iter(array.shape), -1) for array in column] for column in arrays]
        if varying := [sizes for sizes in leading if min(sizes) != max(sizes)]:
            self.lengths = np.array(varying[0])
            self.ragged_columns = frozenset(k for k, n in enumerate(leading) if n == varying[0])

    def recode_column(self, k: int, levels: list) -> Self:
        result = super().recode_column(k, levels)
        codes = [_convert_codes(array, self.columns[k].levels, levels) for array in self._arrays[k]]
        result._arrays = [*self._arrays[:k], codes, *self._arrays[k + 1 :]]
        return result

    def list_stored_arrays(self, k: int) -> list[StoredArray]:
        return self._arrays[k]

    def _take(self, columns: list[int], indices: np.ndarray, row_count: int) -> list[np.ndarray]:
        def stack_column(k: int) -> np.ndarray:
            parts = [np.asarray(self._arrays[k][index]) for index in indices]
            if self.lengths is None or k not in self.ragged_columns:
                return np.stack(parts)
            lengths, joined = self.lengths[indices], np.concatenate(parts)
            return np.asarray(
                Segments(joined, np.cumsum(lengths) - lengths, lengths, None, row_count)
            )

        return [stack_column(k) for k in columns]

    def drop_missing_rows(self, columns: list[int]) -> Datasets:
        arrays, counts = [list(column) for column in self._arrays], np.zeros(self.count, int)
        names, shortened, is_shifted = [column.name for column in self.columns], set(), False
        for i, dataset in enumerate(zip(*self._arrays)):
            if incomplete := [k for k in columns if has_missing_values(np.asarray(dataset[k]))]:
                length = _get_common_length({names[k]: dataset[k].shape for k in incomplete})
                masks = [find_missing_rows(np.asarray(dataset[k])) for k in incomplete]
                is_dropped = np.any(masks, axis=0)
                counts[i] = is_dropped.sum()
                is_shifted |= _has_kept_after_dropped(is_dropped)
                matching = (k for k, array in enumerate(dataset) if array.shape[:1] == (length,))
                for k in self.ragged_columns or matching:
                    arrays[k][i] = np.asarray(dataset[k])[~is_dropped]
                    shortened.add(k)
        if not counts.any():
            return self
        result = ListedDatasets(self.template, self.columns, arrays)
        result.dropped_counts, result.has_shifted_rows = counts, is_shifted
        if result.lengths is None:  # All lengths are equal, but less than the traced row count.
            result.ragged_columns = frozenset(shortened)
            result.lengths = np.full(self.count, len(arrays[min(shortened)][0]))
        return result._replace_columns(list(result.ragged_columns), is_shared=False)


class RowBlocks(Datasets):
    """A long `dataset` as blocks of `size` rows. Columns without `row_count` rows are shared."""

    lengths: np.ndarray

    def __init__(self, dataset: Datasets, row_count: int, size: int) -> None:
        columns = [
            replace(c, is_shared=c.shape[:1] != (row_count,), labels=None) for c in dataset.columns
        ]
        super().__init__(dataset.template, columns, -(-row_count // size))
        self.ragged_columns = frozenset(k for k, c in enumerate(columns) if not c.is_shared)
        self.lengths, self.size = np.minimum(size, row_count - size * np.arange(self.count)), size
        self.dropping_columns: list[int] = []  # in which a missing value drops its row

    def read_block(self, k: int, block: int) -> np.ndarray:
        """Return one `block` of column `k`, without padding and with any incomplete rows."""
        return np.asarray(self.columns[k].values[block * self.size : (block + 1) * self.size])

    def _find_kept_rows(self, block: int) -> np.ndarray:
        arrays = [self.read_block(k, block) for k in self.dropping_columns]
        is_complete, length = _find_complete_rows(arrays), self.lengths[block]
        return np.arange(length) if is_complete is None else np.flatnonzero(is_complete)

    def _take(self, columns: list[int], indices: np.ndarray, row_count: int) -> list[np.ndarray]:
        (block,) = indices.tolist()
        arrays, length = [self.read_block(k, block) for k in columns], self.lengths[block]
        if length < max(row_count, len(arrays[0])):
            rows = self._find_kept_rows(block)[np.minimum(np.arange(row_count), length - 1)]
            arrays = [array[rows] for array in arrays]
        return [array[None] for array in arrays]

    def drop_missing_rows(self, columns: list[int]) -> RowBlocks:
        result = copy.copy(self)
        result.dropping_columns = [k for k in columns if k in self.ragged_columns]
        result.lengths = np.array([len(result._find_kept_rows(i)) for i in range(self.count)])
        result.dropped_counts = self.lengths - result.lengths
        return result
