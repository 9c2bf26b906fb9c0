"""The arrays that a backend receives, a chunk of datasets or one of them, and those it returns."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import jax
import numpy as np

from ..data.columns import cast_array
from ..data.segments import Rows
from ..jax_settings import preserve_float64
from ..solvers.bounds import Box
from ..solvers.newton import Solution, Termination
from ..tracing.traced_model import TracedModel

# Termination codes beyond the solver's: a runtime check failed, or a callback raised.
VIOLATION, RAISED = len(Termination), len(Termination) + 1


@jax.tree_util.register_dataclass
@dataclass
class Chunk:
    """Datasets with their starting values. Every array has a leading axis of datasets."""

    task_indices: np.ndarray  # in the results of the task
    x: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    values: np.ndarray  # of all parameters at the start, from which the fixed ones are read
    bounds: np.ndarray
    nobs: np.ndarray
    lengths: np.ndarray  # the row count without padding, or 0 if no dataset is padded
    to_verify: np.ndarray
    inputs: Sequence[Rows]  # the program's per-dataset inputs, in their stored dtypes

    def __len__(self) -> int:
        return len(self.task_indices)

    def __getitem__(self, index: slice | np.ndarray) -> Chunk:
        return jax.tree.map(lambda array: array[index], self)

    @property
    def box(self) -> Box:
        return Box(self.lower, self.upper)

    def get_dataset(self, model: TracedModel, shared: list[np.ndarray], k: int) -> DatasetInputs:
        """Return dataset `k`, together with the `shared` columns."""
        rows = {name: array[k] for (name, _), array in zip(model.dataset_input_types, self.inputs)}
        columns = dict(zip(model.shared_columns, shared))
        columns |= {column: np.asarray(rows[column]) for column in model.dataset_columns}
        values = np.asarray(rows["start"]) if model.constraints else self.values[k]
        return DatasetInputs(model, values, columns, int(self.lengths[k]))


def unpack_solution(outputs: list[np.ndarray]) -> Solution:
    """Restore the dtypes of a solution that was returned as floats. NaN means RAISED."""
    *floats, is_active, is_definite, is_concave, steps, termination = outputs
    if (has_raised := np.isnan(termination)).any():
        steps, termination = (
            np.where(has_raised, 0, steps),
            np.where(has_raised, RAISED, termination),
        )
    flags = is_active == 1, is_definite == 1, is_concave == 1
    return Solution._make([*floats, *flags, steps.astype(int), termination.astype(int)])


def concatenate_fits(fits: list[tuple[Chunk, Solution]]) -> tuple[Chunk, Solution]:
    return jax.tree.map(lambda *arrays: np.concatenate(arrays), *fits)


@dataclass(frozen=True)
class DatasetInputs:
    """The arguments of a traced function for one dataset."""

    model: TracedModel
    values: np.ndarray
    columns: dict[int, np.ndarray]  # those that are read, by index in `model.specs`
    length: int = 0

    @property
    def is_padded(self) -> bool:
        row_counts = (spec.shape[0] for spec in self.model.specs if spec.is_ragged)
        return self.model.padding is not None and self.length < next(row_counts)

    def remove_padding(self) -> DatasetInputs:
        """Return the dataset without padding rows, with the function traced for that length."""
        if not self.is_padded:
            return self
        specs, length = self.model.specs, self.length
        columns = {k: a[:length] if specs[k].is_ragged else a for k, a in self.columns.items()}
        return DatasetInputs(self.model.get_unpadded(length), self.values, columns, length)

    @cached_property
    def reference_inputs(self) -> list:
        """Every input of the original function, with None for a column that is not read."""
        columns = (
            cast_array(self.columns[k], spec.dtype) if k in self.columns else None
            for k, spec in enumerate(self.model.specs)
        )
        arrays = [*self.model.constants, self.values, *columns, np.asarray(self.length, np.int64)]
        return list(map(preserve_float64, arrays))

    @property
    def program_inputs(self) -> list:
        program, arrays = self.model.program, self.reference_inputs
        return [
            np.zeros(value.shape, value.dtype) if arrays[k] is None else arrays[k]
            for k, value in zip(program.input_indices, program.inputs)
        ]
