"""Digests that tell whether two processes, or two runs, are doing the same fits."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterable

import numpy as np

from ..solvers import first_order
from ..solvers.newton import SolverOptions
from ..status import Status
from ..tracing.fingerprint import OPAQUE, digest_array
from ..tracing.runtime_checks import RuntimeChecks
from ..tracing.traced_model import TracedModel
from .batching import DatasetBatch
from .problem import FitProblem
from .state import FitState

# The parts of a fingerprint that checkpoint format 1 lacks, each as a function of a batch.
ADDED_IN_FORMAT_2: dict[str, Callable[[DatasetBatch], object]] = {
    "counts or weights": lambda batch: [spec.role for spec in batch.model.specs if spec.role],
    "missing": lambda batch: [k in batch.complete_columns for k in batch.model.read_columns],
    # Equal bytes are different numbers as int8 and as uint8.
    "data types": lambda batch: [
        sorted({array.dtype.str for array in batch.datasets.list_stored_arrays(k)})
        for k in batch.model.read_columns
    ],
    "index modes": lambda batch: len(batch.model.program.analyse(RuntimeChecks).sites),
}


def _hash_parts(parts: Iterable[object]) -> str:
    return hashlib.sha256(repr(list(parts)).encode()).hexdigest()


def hash_model(model: TracedModel) -> str:
    parts: list[object] = [model.program.key, model.layout.names]
    return _hash_parts([*parts, *map(digest_array, model.closed_over)])


def _sample_callbacks(batch: DatasetBatch) -> list[str]:
    """Return values and gradients at a few starts if the model has a callback, which is opaque."""
    if OPAQUE not in repr(batch.model.program.key):
        return []
    chunk, _ = next(batch[:8].load_chunks())
    if not len(chunk):
        return []
    evaluator = batch.open().backend.load_chunk(chunk)
    solution = evaluator.solve(np.arange(len(chunk)), chunk.x, chunk.box, SolverOptions(0, 0, 1))
    return [f"{number:.10g}" for number in (*solution.value, *solution.gradient.flat)]


def _hash_data_and_starts(problem: FitProblem) -> dict[str, str]:
    """Return digests that do not depend on how the datasets are divided into batches."""
    hashes: dict[tuple, hashlib._Hash] = defaultdict(hashlib.sha256)

    def add_array(key: tuple, array: np.ndarray) -> None:
        hashes[key].update(np.ascontiguousarray(array).data)

    batches_by_source = defaultdict(list)
    for batch in problem.batches:
        batches_by_source[batch.datasets].append(batch)
    for datasets, batches in batches_by_source.items():
        result_indices = np.full(datasets.count, -1)
        for batch in batches:
            result_indices[batch.source_indices] = batch.result_indices
        part, columns = result_indices.max(), batches[0].model.dataset_columns
        for k, array in enumerate(batches[0].read_shared_columns()):
            add_array(("data", part, "shared", k), array)
        for indices, arrays in datasets.iter_chunks(columns):
            lengths = 0 * indices if datasets.lengths is None else datasets.lengths[indices]
            add_array(("data", part, "lengths"), np.stack([result_indices[indices], lengths], 1))
            for k, array in zip(columns, arrays):
                if k in datasets.ragged_columns:
                    array = array[np.arange(array.shape[1]) < lengths[:, None]]
                add_array(("data", part, "own", k), array)
            if len(fitted := indices[result_indices[indices] >= 0]):
                starts = problem.starts.take(datasets, fitted, result_indices[fitted])
                for k, array in enumerate([starts.values, starts.bounds]):
                    shape = len(fitted), *array.shape[1:]
                    add_array(("start", part, k), np.broadcast_to(array, shape))
    digests: dict[str, list] = {"data": [problem.dataset_count], "start": [problem.dataset_count]}
    for key in sorted(hashes):
        digests[key[0]].append(hashes[key].hexdigest())
    return {name: _hash_parts(parts) for name, parts in digests.items()}


def fingerprint_run(problem: FitProblem) -> dict[str, str]:
    """Read all of the data once, and return digests under the names that messages use."""
    options, batches, size = problem.options, problem.batches, problem.layout.coordinate_count
    solver = options.optax and first_order.fingerprint_solver(options.optax, size)
    settings = ("restarts", "seed", "tol", "max_steps")
    return {
        "model": _hash_parts((hash_model(b.model), _sample_callbacks(b)) for b in batches),
        **_hash_data_and_starts(problem),
        "solver": _hash_parts([solver, options.hessian]),
        **{name: repr(float(getattr(options, name))) for name in settings},
        **{name: _hash_parts(map(get, batches)) for name, get in ADDED_IN_FORMAT_2.items()},
    }


def infer_differences(problem: FitProblem, indices: np.ndarray, stored: FitState) -> list[str]:
    """Return the parts of `ADDED_IN_FORMAT_2` in which results of format 1 show a difference."""
    stored_rows = np.full(problem.dataset_count, -1)
    stored_rows[indices] = np.arange(len(indices))
    differences = set()
    for batch in problem.batches:
        task = batch[stored_rows[batch.result_indices] >= 0]
        rows: np.ndarray = stored_rows[task.result_indices]
        is_fitted: np.ndarray = stored.status[rows] < Status.INVALID_DATA
        for chunk, failures in task.load_chunks():
            valid, mask = stored.select(rows[chunk.task_indices]), is_fitted[chunk.task_indices]
            if not np.allclose(valid.nobs[mask], chunk.nobs[mask], equal_nan=True):
                differences.add("counts or weights")
            had_missing = any("has a missing value" in (note or "") for note in valid.note)
            if had_missing or any(is_fitted[failure.task_indices].any() for failure in failures):
                differences.add("missing")
    return sorted(differences)
