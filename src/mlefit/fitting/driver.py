"""Fit all datasets of a problem, on threads or an executor, with checkpoints and progress."""

import contextlib
import math
from collections.abc import Iterator
from concurrent.futures import Executor

import numpy as np

from ..backends.selection import count_workers
from ..data.sources import as_slice
from ..status import Status
from . import executors
from .batching import MAX_TASK_BYTES, DatasetBatch
from .checkpoint import Checkpoint
from .constrained_pipeline import ConstrainedPipeline
from .pipeline import FitPipeline
from .problem import FitProblem
from .scheduling import run_in_threads, show_progress
from .state import FitState

# A killed process loses its running tasks, so with a checkpoint they are this many times smaller.
_CHECKPOINT_DIVISOR = 4


def fit_datasets(
    problem: FitProblem,
    executor: Executor | None,
    checkpoint: Checkpoint | None,
    progress: bool | None,
) -> FitState:
    options, layout = problem.options, problem.layout
    worker_count = count_workers() if executor is None else executors.count_workers(executor)
    state = FitState.allocate(problem.dataset_count, layout, options)
    is_done = np.ones(len(state), bool)
    for batch in problem.batches:
        is_done[as_slice(batch.result_indices)] = False
    state.mark_unfitted(np.flatnonzero(is_done), Status.EMPTY, None)
    for indices, stored in checkpoint.read_finished(problem) if checkpoint else ():
        state.write(indices, stored.arrays)
        is_done[indices] = True

    def fit_task(task: DatasetBatch) -> FitState:
        # Each thread writes its results in place where it can, since page faults are slow.
        index = as_slice(task.result_indices)
        is_view = isinstance(index, slice)
        part = state.select(index) if is_view else FitState.allocate(len(task), layout, options)
        pipeline = ConstrainedPipeline if options.constraints else FitPipeline
        pipeline(task.backend, part, task.check_missing).run(task.load_chunks(defers_check=True))
        if not is_view:
            state.write(task.result_indices, part.arrays)
        return part

    def split_batch(batch: DatasetBatch) -> Iterator[DatasetBatch]:
        if checkpoint:
            divisor = _CHECKPOINT_DIVISOR
            return batch.split_into_tasks(worker_count * divisor, MAX_TASK_BYTES // divisor)
        schedule = batch.backend.schedule
        task_count = min(worker_count, schedule.max_thread_count or worker_count)
        if schedule.uses_all_cores:  # More tasks would only add verifications, which hold the GIL.
            task_count = min(task_count, math.ceil(len(batch) / schedule.chunk_size))
        return batch.split_into_tasks(task_count, MAX_TASK_BYTES)

    # Short datasets, which need the most diagnosis, come first.
    remaining = (x[~is_done[x.result_indices]] if checkpoint else x for x in problem.batches)
    batches = filter(len, remaining)
    if executor is None:
        completed = run_in_threads((t for b in batches for t in split_batch(b.open())), fit_task)
    else:
        completed = executors.run_on_executor(batches, state, executor, worker_count)
    with (
        contextlib.closing(completed),
        show_progress(progress, len(state), int(is_done.sum()), "fits") as advance,
    ):
        for task, part in completed:
            if checkpoint:
                checkpoint.save(task.result_indices, part)
            advance(len(task))
    return state
