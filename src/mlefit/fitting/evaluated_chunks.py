"""Return to fitted datasets a chunk at a time, and evaluate them at their estimates."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from ..backends.chunk import Chunk
from ..backends.protocol import HESSIAN_METHODS, MAX_OUTPUT_SIZE, ChunkEvaluator
from ..backends.selection import count_workers
from ..diagnostics.fit_batch import FitBatch, take_rows
from ..errors import DataError
from ..options import DEFAULT_MAX_STEPS
from ..parameters.constraint_functions import LagrangianTerms
from ..solvers.newton import SolverOptions, Termination
from ..tracing.traced_model import TracedModel
from .batching import MAX_TASK_BYTES, DatasetBatch
from .constraint_algebra import Linearisation, linearise_constraints
from .lagrangian import insert_terms
from .replay import CHANGED_INPUTS
from .scheduling import run_in_threads


class EvaluatedChunk(NamedTuple):
    """What inference receives: some datasets, their arrays, and their derivatives in `fits`."""

    batch: DatasetBatch
    chunk: Chunk
    evaluator: ChunkEvaluator
    fits: FitBatch

    @property
    def model(self) -> TracedModel:
        return self.batch.model

    @property
    def result_indices(self) -> np.ndarray:
        return self.batch.result_indices

    @property
    def is_real_term(self) -> np.ndarray:
        return self.model.mask_real_terms(self.chunk.lengths)

    def linearise_constraints(self) -> Linearisation:
        return linearise_constraints(self.model, self.chunk.x, self.chunk.values)

    def read_by_term(self, role: str) -> np.ndarray | None:
        """Return any counts, weights or cluster ids, shaped (datasets, terms)."""
        if role not in self.batch.datasets.roles:
            return None
        shape = len(self.batch), self.model.term_count
        return np.broadcast_to(self.batch.read_by_term(role), shape)


def map_evaluated_chunks[Result](
    function: Callable[[EvaluatedChunk], Result],
    batches: list[DatasetBatch],
    methods: np.ndarray,
    terms: LagrangianTerms | None,
) -> Iterator[tuple[np.ndarray, Result]]:
    """Yield the result indices of each chunk, in any order, with its value of `function`.

    The starts of `batches` are the estimates, and `methods` has the Hessian method of each result.
    With constraints, the derivatives are those of the augmented Lagrangian that has `terms`.
    """

    def run_task(task: DatasetBatch) -> list[tuple[np.ndarray, Result]]:
        output_size = max(task.model.term_count, 1) * (1 + task.model.layout.coordinate_count)
        parts = task.split(
            min(task.backend.schedule.chunk_size, MAX_OUTPUT_SIZE // output_size or 1)
        )
        return [(x.result_indices, function(_evaluate_chunk(x, methods, terms))) for x in parts]

    limits = 2 * count_workers(), MAX_TASK_BYTES
    tasks = [task for batch in batches for task in batch.open().split_into_tasks(*limits)]
    if len(tasks) == 1:
        yield from run_task(tasks[0])
    else:
        for _, results in run_in_threads(tasks, run_task):
            yield from results


def _evaluate_chunk(
    batch: DatasetBatch, methods: np.ndarray, terms: LagrangianTerms | None
) -> EvaluatedChunk:
    chunk, _ = batch.load_chunk()
    if len(chunk) < len(batch):
        raise DataError(CHANGED_INPUTS)
    if terms:
        chunk = insert_terms(batch.model, chunk, take_rows(terms, batch.result_indices))
    evaluator, indices = batch.backend.load_chunk(chunk), np.arange(len(chunk))
    if (methods[batch.result_indices] == HESSIAN_METHODS.index("differences")).any():
        evaluator = evaluator.with_differences()
    tol = batch.backend.options.tol
    arguments = indices, chunk.x, chunk.box, SolverOptions(tol, 0, 1)
    solution = evaluator.solve(*arguments)
    is_nonfinite = solution.termination == Termination.NONFINITE_START
    if is_nonfinite.any() and (forward := evaluator.with_forward_mode()):
        evaluator, solution = forward, forward.solve(*arguments)
    fits = FitBatch(evaluator, indices, chunk.x, chunk.box, solution, tol, DEFAULT_MAX_STEPS)
    return EvaluatedChunk(batch, chunk, evaluator, fits)
