"""The model, data and options of one call, planned as batches of datasets."""

from __future__ import annotations

import math
import zlib
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from ..backends.selection import select_backend
from ..data.columns import reject_missing_values, resolve_missing_policies
from ..data.input_formats import DataSource, read_datasets
from ..data.sources import Datasets
from ..errors import DataError, InferenceError, check_memory, format_list
from ..options import FitOptions, RefitRequired
from ..parameters.layout import ParameterLayout
from ..tracing import latent_checks
from ..tracing.traced_model import RecordedLoglik, TracedModel
from ..tracing.validation import ADJACENT_ROWS_WARNING, build_validated_model, reject_ambiguous_drop
from ..trees import PyTree
from .batching import DatasetBatch
from .bucketing import split_into_buckets
from .replay import CHANGED_INPUTS, recover_loglik
from .starts import Starts
from .streaming_plan import plan_blocks

# More distinct lengths than this, each compiled separately, cause a warning.
_MAX_QUIET_COMPILATIONS = 12
# Of a dataset while it is fitted: as staged, and as the compiled function rearranges it.
_COPY_COUNT = 2
# Verifying a second length traces the function again, which a bucket of this many rows outweighs.
_MIN_ROWS_FOR_SECOND_LENGTH = 5_000_000
# From this size on, streaming is also faster: it uses every core, and copies no whole column.
_MIN_STREAMED_BYTES = 64 << 20
# A larger array is hashed by a sample, which detects a sort or a shuffle. The log-likelihood at
# the estimate detects any other change that matters.
_MAX_HASHED_SIZE, _SAMPLE_SIZE = 1 << 16, 1021


@dataclass(eq=False)
class FitProblem:
    """Construction traces and validates the function, and fills in the fields after `can_stream`.

    A result keeps its problem, so that inference can return to each dataset.
    """

    loglik: Callable | RecordedLoglik
    data: PyTree  # as the user gave it
    source: DataSource  # the datasets that were read from it, or bootstrap replicates
    starts: Starts
    options: FitOptions
    cluster_ids: tuple = ()  # as the user gave them, if `source` has them as columns
    is_bootstrap: bool = False
    can_stream: bool = False
    batches: list[DatasetBatch] = field(init=False, default_factory=list)
    dropped: np.ndarray = field(init=False)  # the number of rows, for each dataset
    levels: dict[str, list] = field(init=False, default_factory=dict)
    warnings: list[str] = field(init=False, default_factory=list)
    unpadded_model: TracedModel | None = field(init=False, default=None)  # of the longest dataset
    checksums: dict[Hashable, int] = field(init=False)  # of the arrays as they were fitted

    def __post_init__(self) -> None:
        self.layout, self.dataset_count = self.starts.layout, math.prod(self.source.shape)
        check_result_memory(self.dataset_count, self.layout, self.options)
        self.dropped = np.zeros(self.dataset_count, np.int64)
        for datasets, result_indices in self.source.parts:
            if datasets.lengths is None or datasets.lengths.any():
                self._add_batches(datasets, result_indices)
        self.checksums = self.compute_checksums()

    @property
    def is_streamed(self) -> bool:
        return any(batch.model.total_row_count for batch in self.batches)

    @property
    def in_memory(self) -> FitProblem:
        """This problem with each dataset loaded whole, as inference needs."""
        return self._unstreamed if self.is_streamed else self

    @cached_property
    def _unstreamed(self) -> FitProblem:
        problem = replace(self, can_stream=False)
        problem.checksums = self.checksums
        return problem

    def _add_batches(self, datasets: Datasets, result_indices: np.ndarray) -> None:
        model, original, policies = self._trace_model(datasets)
        dropping = [k for k in model.read_columns if policies[k] == "drop"]
        complete = [k for k in model.read_columns if policies[k] != "keep"]
        if self._should_stream(original) and (
            blocks := plan_blocks(model, original, self.starts, self.options, dropping, complete)
        ):
            self.dropped[0] = blocks[1]
            self.batches += [blocks[0]] if blocks[0] else []
            return
        check_memory(
            _COPY_COUNT * model.dataset_bytes,
            "One dataset, held whole,",
            "ml.fit reads it in blocks if each term depends on its own row alone, and cov is "
            '"hessian", with no constraints. With an Optax solver, pass batch_size.',
        )
        datasets = original.drop_missing_rows(dropping) if dropping else original
        for k in filter(datasets.is_shared, complete):
            reject_missing_values(datasets.columns[k])

        def add_batch(model: TracedModel, part: slice | np.ndarray, row_count: int) -> None:
            indices = np.arange(datasets.count)[part]
            with self.options.timer.measure("trace"):
                backend = select_backend(model, self.options, len(indices))
            arguments = indices, result_indices[part], row_count, complete
            self.batches.append(batch := DatasetBatch(backend, datasets, self.starts, *arguments))
            if model.padding:  # whose datasets are sorted by length
                is_large = len(indices) * row_count >= _MIN_ROWS_FOR_SECOND_LENGTH
                lengths = batch.lengths[[0, len(indices) // 2 * is_large]]
                batch.verified_lengths = tuple(lengths.tolist())

        if (lengths := datasets.lengths) is None:
            add_batch(model, slice(None), 0)
            return
        ragged_model = model.with_columns_of(datasets)
        is_ragged = np.count_nonzero(np.bincount(lengths)[1:]) > 1
        with self.options.timer.measure("trace"):
            needs_proof = is_ragged or datasets.dropped_counts is not None
            padding = ragged_model.prove_padding() if needs_proof else None
        if datasets.dropped_counts is not None:
            self.dropped[result_indices] = datasets.dropped_counts
            if datasets.dropped_counts[lengths > 0].any():
                reject_ambiguous_drop(model, original, datasets, padding)
                if not (padding and padding.is_independent):
                    self.warnings.append(ADJACENT_ROWS_WARNING)
        is_padded = np.zeros(len(lengths), bool)
        if padding and is_ragged and not self.options.fallbacks.unpadded:
            is_padded = lengths >= padding.min_row_count
        if (count := len(np.unique(lengths[~is_padded]))) > _MAX_QUIET_COMPILATIONS:
            self.warnings.append(
                f"The datasets have {count:,} different lengths, and each is compiled by itself, "
                "at about a second each. Padding would avoid that, but might change this "
                "log-likelihood: it reads the number of rows or the last row, or mixes rows, as "
                "mean(y) does. Compute such values beforehand and pass them in the data."
            )
        for indices, row_count in split_into_buckets(lengths, is_padded):
            bucket_padding = padding if is_padded[indices[0]] else None
            add_batch(ragged_model.with_row_count(row_count, bucket_padding), indices, row_count)

    def _trace_model(self, datasets: Datasets) -> tuple[TracedModel, Datasets, list[str]]:
        """Return the model, the datasets as it reads them, and each column's `missing` policy."""
        loglik, options, layout = self.loglik, self.options, self.layout
        policies = resolve_missing_policies(options.missing, datasets.columns)
        kept_columns = [k for k, policy in enumerate(policies) if policy == "keep"]
        datasets = datasets.allow_missing_values(kept_columns)
        datasets = datasets.with_float_columns(options.fallbacks.float_columns)
        _reject_empty(datasets)
        row_count = 0 if datasets.lengths is None else int(datasets.lengths.max())
        with options.timer.measure("trace"):
            model, datasets = build_validated_model(loglik, options, layout, datasets, row_count)
            model.check_output_shapes()
        if layout.latent_leaves:
            latent_checks.check_sparsity(layout, model.program)
            check_memory(
                latent_checks.estimate_latent_bytes(layout, model.program, model.sparsity),
                f"Integrating out {layout.latent_count:,} latent variables",
                "Only their largest set of independent groups is cheap. Use fewer of the others.",
            )
        columns = (datasets.columns[k] for k in model.read_columns)
        self.levels |= {c.name: c.levels for c in columns if c.levels is not None}
        self.unpadded_model = model
        return model, datasets, policies

    def _should_stream(self, datasets: Datasets) -> bool:
        if not self.can_stream or self.layout.latent_leaves or self.options.constraints:
            return False
        options, size = self.options, sum(math.prod(column.shape) for column in datasets.columns)
        is_allowed = not (options.optax or options.fallbacks.unpadded)
        return bool(options.batch_size) or (is_allowed and 8 * size > _MIN_STREAMED_BYTES)

    def compute_checksums(self) -> dict[Hashable, int]:
        """Return a checksum of each array in memory that the log-likelihood reads."""
        checksums: dict[Hashable, int] = {}
        for datasets, model in {batch.datasets: batch.model for batch in self.batches}.items():
            arrays: list[tuple[Hashable, object]] = list(enumerate(model.closed_over))
            for k in model.read_columns:
                arrays += [(datasets.columns[k].name, a) for a in datasets.list_stored_arrays(k)]
            for name, array in arrays:
                if isinstance(array, np.ndarray):
                    is_small, step = array.size <= _MAX_HASHED_SIZE, array.size // _SAMPLE_SIZE | 1
                    sample = np.ascontiguousarray(array) if is_small else array.flat[::step]
                    checksums[name] = zlib.crc32(sample.view(np.uint8), checksums.get(name, 0))
        return checksums

    def recover_loglik(self) -> Callable | RecordedLoglik:
        """Return the function as it was fitted, for a problem that traces it again."""
        return recover_loglik(self.loglik, [batch.model for batch in self.in_memory.batches])

    def replan(self, starts: Starts, cluster_ids: tuple) -> FitProblem:
        """Return the problem with the layout of other `starts`, or with other `cluster_ids`."""
        if self.is_bootstrap:
            raise InferenceError(
                "This is not offered for bootstrap replicates. Use the original fit."
            )
        source = read_datasets(self.data, self.options, cluster_ids)
        loglik = self.recover_loglik()
        problem = FitProblem(loglik, self.data, source, starts, self.options, cluster_ids)
        problem.checksums = self.checksums
        return problem

    @cached_property
    def locations(self) -> np.ndarray:
        """For each dataset, the index of its batch and its source index; -1 if it is empty."""
        locations = np.full((2, self.dataset_count), -1)
        for k, batch in enumerate(self.batches):
            locations[0, batch.result_indices] = k
            locations[1, batch.result_indices] = batch.source_indices
        return locations

    def select_batches(
        self, dataset_indices: np.ndarray, result_indices: np.ndarray, starts: Starts
    ) -> list[DatasetBatch]:
        """Return the datasets at `dataset_indices`, renumbered as `result_indices` of `starts`."""
        batch_indices, source_indices = self.locations[:, dataset_indices]
        current = self.compute_checksums()
        is_changed = any(current.get(name, old) != old for name, old in self.checksums.items())
        if is_changed or (batch_indices < 0).any():
            raise DataError(CHANGED_INPUTS)
        batches = []
        for k in np.unique(batch_indices):
            sources, results = (
                source_indices[batch_indices == k],
                result_indices[batch_indices == k],
            )
            batch = replace(self.batches[k], starts=starts)
            batches.append(replace(batch, source_indices=sources, result_indices=results))
        return batches


def check_result_memory(fit_count: int, layout: ParameterLayout, options: FitOptions) -> None:
    """Raise unless the results, and the solver's sixteen copies of a Hessian, fit in memory."""
    size, width = layout.parameter_count, layout.parameter_count * options.hessian
    solver_bytes = 128 * width**2
    fit_bytes = 8 * (size + 2) * (width + 3 + options.restarts) + 16 * layout.latent_count
    check_memory(
        solver_bytes + fit_count * fit_bytes,
        f"The covariance matrices of {fit_count:,} fit{'s' * (fit_count > 1)} "
        f"of {size:,} parameters",
        'Pass cov="none", which forms no Hessian, or fit groups apart with fit_many.'
        if solver_bytes > fit_count * fit_bytes
        else "Fit the datasets in several calls, and keep what you need of each.",
    )


def _reject_empty(datasets: Datasets) -> None:
    shapes = {column.name: datasets.get_shape(k, 1) for k, column in enumerate(datasets.columns)}
    row_counts = [shape[0] for shape in shapes.values() if shape]
    has_content = shapes or datasets.template.static_leaves or datasets.template.fill([]) is None
    if (row_counts and not any(row_counts)) or not has_content:
        description = format_list([f"{name} {shape}" for name, shape in shapes.items()])
        raise DataError(
            f"The data is empty ({description or 'no columns'}). Check how its rows were selected."
        )


def run_with_fallbacks[Result](
    run_attempt: Callable[[FitOptions], Result], options: FitOptions
) -> Result:
    """Call `run_attempt`, with more fallbacks in its options after each `RefitRequired`."""
    while True:
        try:
            return run_attempt(options)
        except RefitRequired as request:
            if (merged := options.fallbacks.merge(request.fallbacks)) == options.fallbacks:
                raise AssertionError(f"{merged} was requested twice.") from request
            options = replace(options, fallbacks=merged)
