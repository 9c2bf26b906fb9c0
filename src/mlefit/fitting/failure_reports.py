"""Raise for a single dataset that could not be fitted, where a batch would give it a status."""

from typing import NoReturn

import numpy as np

from ..data.columns import reject_missing_values
from ..errors import DataError, ParameterError, format_list, format_rows
from ..status import Status
from ..tracing.jax_errors import DifferentiationError, try_methods
from ..tracing.nonfinite_sources import find_nonfinite_derivatives, find_value_culprits
from .batching import DatasetBatch
from .state import FitState


def raise_for_status(batch: DatasetBatch, state: FitState) -> NoReturn:
    if state.status[0] == Status.INVALID_START:
        raise ParameterError(state.note[0] + _describe_nonfinite_start(batch))
    for k in batch.complete_columns:
        reject_missing_values(batch.datasets.columns[k])
    raise DataError(state.note[0])


def _describe_nonfinite_start(batch: DatasetBatch) -> str:
    """Return sentences on the rows that are not finite at the start, and on their causes."""
    model, (chunk, _) = batch.model, batch[:1].load_chunk()
    if not len(chunk):
        return ""
    dataset, layout = chunk.get_dataset(model, batch.read_shared_columns(), 0), model.layout
    modes = chunk.inputs[-1][0] if layout.latent_leaves else np.empty(0)
    arguments = model.split_variables(chunk.x[0], modes) + dataset.program_inputs
    program, arrays = model.program, model.program.evaluate(arguments)
    masks = [~np.isfinite(np.asarray(arrays[output])) for output in program.outputs]
    if failed := [output for output, mask in zip(program.outputs, masks) if mask.any()]:
        subject, is_culprit = "it", find_value_culprits(program, arguments, arrays, failed[0])
    else:
        subject = "its derivative"
        try:
            masks, is_culprit = try_methods(
                lambda find: find(program, arguments), [find_nonfinite_derivatives]
            )
        except DifferentiationError:
            return ""
    if (mask := next((mask for mask in masks if mask.any()), None)) is None:
        return ""
    rows = np.flatnonzero(mask.any(axis=tuple(range(1, mask.ndim)))).tolist() if mask.ndim else []
    text = f" At the start {subject} is not finite{f' in {format_rows(rows)}' if rows else ''}."
    indices = [k for k in model.read_columns if np.isinf(dataset.columns[k]).any()]
    if infinite := [repr(batch.datasets.columns[k].name) for k in indices]:
        text += f" Column {format_list(infinite)} holds infinite values."
    directions = np.eye(len(is_culprit))[None, is_culprit]
    culprits = np.flatnonzero(layout.mask_affected(chunk.x[:1], chunk.values[:1], directions)[0])
    starts = [f"{layout.names[j]} = {chunk.values[0, j]:.6g}" for j in culprits]
    return text + (f" The failing operation depends on {format_list(starts)}." if starts else "")
