"""Run tasks on a `concurrent.futures.Executor`, such as a Dask cluster's."""

import functools
import itertools
import uuid
from collections import Counter
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Executor, Future
from dataclasses import dataclass, replace
from typing import Any

import cloudpickle
import numpy as np

from ..backends import selection
from ..backends.protocol import Backend
from ..caching import LruCache
from ..errors import OptionError
from ..jax_settings import use_jax_settings
from .batching import DatasetBatch, ValidatedChunk
from .constrained_pipeline import ConstrainedPipeline
from .pipeline import FitPipeline
from .run_fingerprint import hash_model
from .scheduling import iter_completed
from .state import FitState

# Dask warns of a task above 10 MB.
_MAX_TASK_BYTES = 8 << 20
# In a worker: the backends of the latest batches, by token.
_backends: LruCache[Backend] = LruCache(16)

# The pickled model and options of a batch, and its shared columns.
type Setup = tuple[bytes, list[np.ndarray]]


@dataclass
class _TaskPayload:
    token: str
    chunks: list[ValidatedChunk]
    dataset_count: int

    def __dask_tokenize__(self) -> str:
        return uuid.uuid4().hex  # so that Dask does not hash the data


@use_jax_settings()
def _fit_on_worker(payload: _TaskPayload, setup: Setup | None) -> dict[str, np.ndarray] | None:
    """Return the result arrays, or None if this worker lacks the `setup` and was not sent it."""
    if setup is None:
        backend = _backends.entries.get(payload.token)
    else:
        backend = _backends.get_or_create(payload.token, lambda: _unpack_setup(setup))
    if backend is None:
        return None
    state = FitState.allocate(payload.dataset_count, backend.model.layout, backend.options)
    pipeline = ConstrainedPipeline if backend.options.constraints else FitPipeline
    return pipeline(backend, state).run(payload.chunks).arrays


def _pack_setup(batch: DatasetBatch) -> Setup:
    backend, model = batch.backend, batch.model
    options = replace(backend.options, factors={})  # which the chunks hold
    parts = model, hash_model(model), options, len(batch), backend.schedule.chunk_size
    return cloudpickle.dumps(parts), batch.read_shared_columns()


def _unpack_setup(setup: Setup) -> Backend:
    model, digest, options, dataset_count, chunk_size = cloudpickle.loads(setup[0])
    if hash_model(model) != digest:
        raise RuntimeError(
            "A worker's log-likelihood differs from this process's. It was imported from a module "
            "whose code or globals differ there, or the worker has another version of JAX. Pass "
            "such values in the data, and give the workers the same environment."
        )
    # A worker may have a GPU where the caller has none, or the reverse.
    return selection.select_backend(model, options, dataset_count, chunk_size).bind(model, setup[1])


def _get_dask_client(executor: Executor) -> Any:
    return executor if hasattr(executor, "get_executor") else getattr(executor, "_client", None)


def count_workers(executor: Executor) -> int:
    """Validate `executor`, and return how many tasks it runs at once."""
    if not hasattr(executor, "submit"):
        raise OptionError(f"`executor` must be a concurrent.futures.Executor, not {executor!r}.")
    context = getattr(executor, "_mp_context", None)
    if context is not None and context.get_start_method() == "fork":
        raise OptionError(
            "This executor forks, which deadlocks JAX. Create it with "
            'mp_context=multiprocessing.get_context("spawn").'
        )
    client = _get_dask_client(executor)
    count = sum(client.nthreads().values()) if client else getattr(executor, "_max_workers", None)
    return count or selection.count_workers()


def _balance_submissions(
    executor: Executor, get_thread_counts: Callable[[], dict[str, int]]
) -> Callable[..., Future]:
    """Return a `submit` that prefers the least busy worker. Dask prefers the one with the setup."""
    addresses: dict[Future, str] = {}

    def submit(function: Callable, *arguments: object) -> Future:
        for finished in [future for future in addresses if future.done()]:
            del addresses[finished]
        thread_counts, task_counts = get_thread_counts(), Counter(addresses.values())
        if not thread_counts:
            return executor.submit(function, *arguments)
        address = min(thread_counts, key=lambda key: task_counts[key] / thread_counts[key])
        future = executor.submit(function, *arguments, workers=[address], allow_other_workers=True)
        addresses[future] = address
        return future

    return submit


def run_on_executor(
    batches: Iterable[DatasetBatch], state: FitState, executor: Any, worker_count: int
) -> Generator[tuple[DatasetBatch, FitState]]:
    """Fit `batches` into `state`, and yield each task with its part of it as it completes.

    Each worker receives a batch's model and shared columns once, and compiles it once.
    """
    client = _get_dask_client(executor)
    executor = client.get_executor() if client is executor else executor
    is_unrestricted = client and executor._kwargs.keys().isdisjoint({"workers", "resources"})
    send = _balance_submissions(executor, client.nthreads) if is_unrestricted else executor.submit
    run_id, submission_counter = uuid.uuid4().hex, itertools.count()
    by_backend = {id(batch.backend): batch for batch in batches}

    @functools.cache
    def get_setup(backend_id: int) -> object:
        setup, key = _pack_setup(by_backend[backend_id]), f"mlefit-setup-{run_id}-{backend_id}"
        # Unlike scattered data, a task's result is recomputed if its workers die.
        return client.submit(functools.partial(tuple, setup), key=key) if client else setup

    def submit(task: DatasetBatch, with_setup: bool = False) -> Future:
        payload = _TaskPayload(f"{run_id}-{id(task.backend)}", list(task.load_chunks()), len(task))
        with_setup |= client is not None or next(submission_counter) < worker_count
        return send(_fit_on_worker, payload, get_setup(id(task.backend)) if with_setup else None)

    limits = worker_count, _MAX_TASK_BYTES
    tasks = (task for batch in by_backend.values() for task in batch.split_into_tasks(*limits))
    resubmit = functools.partial(submit, with_setup=True)
    for task, arrays in iter_completed(tasks, submit, 2 * worker_count, resubmit):
        state.write(task.result_indices, arrays)
        yield task, state.select(task.result_indices)
