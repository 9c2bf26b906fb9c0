"""Split one long dataset into blocks of rows, if its log-likelihood is a sum over rows."""

import math
from dataclasses import replace

import numpy as np

from ..backends.selection import select_backend
from ..data.columns import reject_missing_values
from ..data.sources import Datasets, RowBlocks
from ..errors import OptionError, ParameterError
from ..options import FitOptions
from ..tracing.traced_model import TracedModel
from .batching import DatasetBatch
from .starts import Starts, ValidatedStarts

_BLOCK_BYTES = 8 << 20
# Each block costs a Hessian and its factorisation, which its rows must outweigh.
_ROWS_PER_COORDINATE = 64


def plan_blocks(
    model: TracedModel,
    dataset: Datasets,
    starts: Starts,
    options: FitOptions,
    dropping_columns: list[int],
    complete_columns: list[int],
) -> tuple[DatasetBatch, int] | None:
    """Return the blocks as a batch, and the number of dropped rows. None means not to stream."""
    row_count = next((shape[0] for shape in model.term_shapes), 0)
    block_size, padding = _choose_block_size(model, row_count, options), None
    if block_size and (options.batch_size or 4 * block_size < row_count):
        blocks = RowBlocks(dataset, row_count, min(block_size, row_count))
        blocks = blocks.drop_missing_rows(dropping_columns) if dropping_columns else blocks
        model = replace(model.with_columns_of(blocks), total_row_count=int(blocks.lengths.sum()))
        if padding := model.prove_padding():
            model = model.with_row_count(blocks.size, padding)
    if not (padding and padding.is_additive and _has_one_term_per_row(model)):
        if options.batch_size:
            raise OptionError(
                "`batch_size` needs a log-likelihood that returns one term for each row of the "
                "data, and computes it from that row alone: no sum or mean over rows, no lags, no "
                "len() of them, and no array of rows from outside `data`."
            )
        return None
    for k in set(complete_columns) - blocks.ragged_columns:
        reject_missing_values(dataset.columns[k])
    if dropping_columns and starts.reads_data:
        dataset = dataset.drop_missing_rows(dropping_columns)
    start = starts.take(dataset, np.zeros(1, int), np.zeros(1, int))
    if start.errors:
        raise ParameterError(start.errors[0])
    indices = np.flatnonzero(blocks.lengths)
    backend = select_backend(model, options, max(len(indices), 1))
    known = ValidatedStarts(starts.layout, start, repeat_count=blocks.count)
    batch = DatasetBatch(backend, blocks, known, indices, indices, blocks.size, complete_columns)
    return batch, row_count - model.total_row_count


def _choose_block_size(model: TracedModel, row_count: int, options: FitOptions) -> int:
    """Return the rows in a block, or 0 if no column has `row_count` rows."""
    shapes = [model.specs[k].shape for k in model.read_columns]
    if not (width := sum(math.prod(shape[1:]) for shape in shapes if shape[:1] == (row_count,))):
        return 0
    if not select_backend(model, options, 1).has_kernel:
        # Autodiff stores its intermediate arrays, which may be wider than the data.
        shapes = [value.shape for op in model.program.ops for value in op.outputs]
        width = max([width, *(math.prod(s) // row_count for s in shapes if row_count in s)])
    min_size = _ROWS_PER_COORDINATE * model.layout.coordinate_count if options.hessian else 1
    return max(_BLOCK_BYTES // (8 * width), min_size, options.batch_size or 1)


def _has_one_term_per_row(model: TracedModel) -> bool:
    assert model.padding
    outputs = zip(model.program.outputs, model.padding.outputs)
    return all(axes == ((0, 0),) or not output.shape for output, axes in outputs)
