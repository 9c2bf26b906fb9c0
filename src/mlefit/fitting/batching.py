"""Group datasets that share a compiled model, and load them as validated chunks."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ..backends.chunk import Chunk
from ..backends.protocol import Backend
from ..data.columns import cast_array, find_missing_rows, format_missing_error, has_missing_values
from ..data.pytree import FACTOR_ROLES, broadcast_to_terms
from ..data.segments import Rows
from ..data.sources import Datasets
from ..solvers.bounds import Box, compute_initial_min_distances
from ..status import Status
from ..tracing.traced_model import TracedModel
from .starts import Starts, repeat_rows

MAX_TASK_BYTES = 256 << 20


class ValidationFailure(NamedTuple):
    """Datasets that cannot be fitted, with one note for all or one for each."""

    task_indices: np.ndarray
    status: Status
    note: str | list[str] | None


type ValidatedChunk = tuple[Chunk, list[ValidationFailure]]


@dataclass(eq=False)
class DatasetBatch:
    """Datasets that share a backend. A *task*, the unit of scheduling, is a slice of a batch."""

    backend: Backend
    datasets: Datasets
    starts: Starts
    source_indices: np.ndarray  # in `datasets`
    result_indices: np.ndarray  # in the results, and in `starts`
    row_count: int  # to pad to, or 0 if all datasets have one shape
    complete_columns: list[int]  # in which a missing value is an error
    # Of padded datasets, those to verify: the function is compiled once more for each length.
    verified_lengths: tuple[int, ...] = ()

    def __len__(self) -> int:
        return len(self.source_indices)

    def __getitem__(self, index: slice | np.ndarray) -> DatasetBatch:
        sources, results = self.source_indices[index], self.result_indices[index]
        return replace(self, source_indices=sources, result_indices=results)

    @property
    def model(self) -> TracedModel:
        return self.backend.model

    @property
    def lengths(self) -> np.ndarray:
        lengths = self.datasets.lengths
        return np.zeros(len(self), np.int64) if lengths is None else lengths[self.source_indices]

    def read_shared_columns(self) -> list[np.ndarray]:
        model, columns = self.model, self.datasets.columns
        shared = model.shared_columns
        return [cast_array(np.asarray(columns[k].values), model.specs[k].dtype) for k in shared]

    def open(self) -> DatasetBatch:
        """Return the batch with its backend bound to the shared columns, for one run."""
        return replace(self, backend=self.backend.bind(self.model, self.read_shared_columns()))

    def split(self, size: int) -> Iterator[DatasetBatch]:
        return (self[start : start + size] for start in range(0, len(self), size))

    def split_into_tasks(self, worker_count: int, max_bytes: int) -> Iterator[DatasetBatch]:
        """Yield slices of at most about `max_bytes`, which divide evenly among the workers."""
        model, layout, columns = self.model, self.model.layout, self.datasets.columns
        dataset_bytes = 8 * (3 * layout.coordinate_count + layout.parameter_count + 2)
        for k in model.dataset_columns:
            dataset_bytes += math.prod(model.specs[k].shape) * columns[k].values.dtype.itemsize
        schedule = self.backend.schedule
        max_size = min(
            schedule.max_chunks_per_task * schedule.chunk_size, max_bytes // dataset_bytes
        )
        task_count = worker_count * math.ceil(len(self) / (worker_count * max(max_size, 1)))
        return self.split(
            schedule.lane_count * math.ceil(len(self) / task_count / schedule.lane_count)
        )

    def read_by_term(self, role: str, stored: Rows | None = None) -> np.ndarray:
        """Return the counts, weights or cluster ids, shaped (datasets or 1, terms).

        `stored` is that column, if it has been read already.
        """
        datasets, k = self.datasets, self.datasets.roles[role]
        if datasets.is_shared(k):
            stored = np.asarray(datasets.columns[k].values)[None]
        elif stored is None:
            (stored,) = datasets.take([k], self.source_indices, self.row_count)
        flat, shapes = np.asarray(stored).reshape(len(stored), -1), self.model.term_shapes
        if [stored.shape[1:]] == shapes:
            return flat
        indices = np.arange(flat.shape[1]).reshape(stored.shape[1:])
        return flat[:, np.concatenate(broadcast_to_terms(indices, shapes, role, np), axis=None)]

    def load_chunks(self, defers_check: bool = False) -> Iterator[ValidatedChunk]:
        size = self.backend.schedule.chunk_size
        for start in range(0, len(self), size):
            yield self[start : start + size].load_chunk(start, defers_check)

    def load_chunk(self, offset: int = 0, defers_check: bool = False) -> ValidatedChunk:
        """Return the valid datasets as one chunk, whose `task_indices` count from `offset`.

        If `defers_check`, the caller must pass those that have no value to `check_missing`.
        """
        model, datasets, count, lengths = self.model, self.datasets, len(self), self.lengths
        layout, columns, indices = model.layout, model.dataset_columns, offset + np.arange(count)
        arrays = datasets.take_views(columns, self.source_indices, self.row_count)
        stored, size = dict(zip(columns, arrays)), layout.parameter_count
        starts = self.starts.take(datasets, self.source_indices, self.result_indices)
        x, lower, upper, values, bounds = (repeat_rows(array, count) for array in starts[:5])
        roles = {role: k for role, k in datasets.roles.items() if role in FACTOR_ROLES}
        factors = {role: self.read_by_term(role, stored.get(k)) for role, k in roles.items()}
        if "counts" in factors:
            nobs = (factors["counts"] * model.mask_real_terms(lengths)).sum(axis=1)
        else:
            nobs = model.count_real_terms(lengths)
        # A column that converts without loss stays narrow until the backend stages it.
        dtypes = (model.specs[k].dtype for k in columns)
        arrays = [
            a if np.can_cast(a.dtype, t) else cast_array(np.asarray(a), t)
            for a, t in zip(arrays, dtypes)
        ]
        values, latent_state = values[:, :size], values[:, size:]
        padded = np.pad(values, [(0, 0), (0, n)]) if (n := model.value_count - size) else values
        inputs = model.order_dataset_inputs(padded, arrays, lengths)
        if layout.latent_leaves:
            if latent_state.shape[1] == layout.latent_count:  # Estimates also have the distances.
                distances = compute_initial_min_distances(x, Box(lower, upper))
                latent_state = np.hstack([latent_state, distances])
            inputs.append(np.hstack([latent_state, lower, upper]))
        to_verify = np.ones(count, bool)
        chunk = Chunk(indices, x, lower, upper, values, bounds, nobs, lengths, to_verify, inputs)

        failures = self._check_factors(factors, indices)
        deferred = self.backend.checked_columns if defers_check else ()
        unchecked = {k: array for k, array in stored.items() if k not in deferred}
        if failures or starts.errors or self._select_incomplete(unchecked):
            failures += self._check_missing(stored, indices)
        is_valid = np.ones(count, bool)
        for failure in failures:
            is_valid[failure.task_indices - offset] = False
        if errors := {k: text for k, text in starts.errors.items() if is_valid[k]}:
            notes = list(errors.values())
            failures.append(ValidationFailure(indices[list(errors)], Status.INVALID_START, notes))
            is_valid[list(errors)] = False
        chunk = chunk[is_valid] if failures else chunk
        if self.verified_lengths and len(chunk):
            # The nearest length replaces one whose datasets are all invalid.
            present = [n for n in self.verified_lengths if n in lengths]
            nearest = [chunk.lengths[np.abs(chunk.lengths - n).argmin()] for n in present]
            chunk.to_verify = np.isin(chunk.lengths, nearest)
        return chunk, failures

    def _check_factors(
        self, factors: dict[str, np.ndarray], indices: np.ndarray
    ) -> list[ValidationFailure]:
        failures = []
        for role, values in factors.items():
            low, high = values.min(axis=1), values.max(axis=1)
            is_all_zero = (high == 0) & (not self.model.total_row_count)  # as one block may be
            is_invalid = np.broadcast_to((low < 0) | is_all_zero | np.isinf(high), len(indices))
            if is_invalid.any():
                note = f"`{role}` must be finite, none below 0, and not all 0."
                failures.append(ValidationFailure(indices[is_invalid], Status.INVALID_DATA, note))
        return failures

    def check_missing(self, indices: np.ndarray) -> list[ValidationFailure]:
        """Return the failures of those datasets at `indices` that have a missing value."""
        part, columns = self[indices], self.model.dataset_columns
        arrays = self.datasets.take(columns, part.source_indices, self.row_count)
        return part._check_missing(dict(zip(columns, arrays)), indices)

    def _select_incomplete(self, stored: Mapping[int, Rows]) -> dict[int, np.ndarray]:
        candidates = (k for k in self.complete_columns if k in stored)
        arrays = {k: np.asarray(stored[k]) for k in candidates if self.datasets.may_have_missing(k)}
        return {k: array for k, array in arrays.items() if has_missing_values(array)}

    def _check_missing(
        self, stored: Mapping[int, Rows], indices: np.ndarray
    ) -> list[ValidationFailure]:
        incomplete = self._select_incomplete(stored)
        if not (masks := {k: find_missing_rows(array, 2) for k, array in incomplete.items()}):
            return []
        is_empty = np.any(
            [m.all(axis=1) & (len(stored[k].shape) > 1) for k, m in masks.items()], axis=0
        )
        failures, is_reported = [ValidationFailure(indices[is_empty], Status.EMPTY, None)], is_empty
        lengths = self.lengths
        for k, mask in masks.items():
            invalid = np.flatnonzero(mask.any(axis=1) & ~is_reported)
            is_reported = is_reported | mask.any(axis=1)
            rows = (np.flatnonzero(mask[i, : lengths[i] or None]).tolist() for i in invalid)
            notes = [format_missing_error(self.datasets.columns[k], row, False) for row in rows]
            failures.append(ValidationFailure(indices[invalid], Status.INVALID_DATA, notes))
        return failures
