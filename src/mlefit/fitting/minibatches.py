"""Run Optax on minibatches, drawn from a few shuffled blocks of rows at a time."""

from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..backends.xla import autodiff
from ..data.columns import cast_array
from ..jax_settings import preserve_float64
from ..options import Solver
from ..solvers import first_order
from ..solvers.bounds import Box
from ..tracing.traced_model import TracedModel
from ..trees import PyTree
from .batching import DatasetBatch
from .scheduling import show_progress

# Rows are shuffled within a pool of this size, which mixes them even if they are stored sorted.
_POOL_BYTES = 64 << 20
_MAX_STEPS_PER_CALL = 256


def run_minibatches(
    blocks: DatasetBatch, start: np.ndarray, box: Box, progress: bool | None
) -> tuple[np.ndarray, int]:
    """Return the last point and the step count. Minibatches are too noisy for a stopping rule."""
    options, solver = blocks.backend.options, blocks.backend.options.optax
    assert options.batch_size and solver
    size = min(options.batch_size, blocks.model.total_row_count)
    model = blocks.model.with_row_count(size, None)
    stack_size = min(_MAX_STEPS_PER_CALL, max(1, _POOL_BYTES // model.dataset_bytes))
    solver_key = first_order.fingerprint_solver(solver, model.layout.coordinate_count)
    key = "minibatches", solver_key, model.is_per_dataset
    take_steps = model.program.compiled.get_or_create(
        key, lambda: _compile_steps(model, solver, size)
    )
    shared = jax.device_put(list(map(preserve_float64, model.closed_over + blocks.backend.shared)))
    (values,) = blocks[:1].load_chunk()[0].values
    state, step_count = first_order.create_iterate(solver, start, box), 0
    stacks = _iter_stacks(blocks, size, stack_size, np.random.default_rng(options.seed))
    with show_progress(progress, options.max_steps, 0, "steps") as advance:
        while step_count < options.max_steps:
            count = min(stack_size, options.max_steps - step_count)
            state = take_steps(state, box, (next(stacks), values, shared), count)
            step_count += count
            advance(count)
            if not np.isfinite(state[0]).all():
                break
    return np.asarray(first_order.extract_point(state, start, box)), step_count


def _compile_steps(model: TracedModel, solver: Solver, row_count: int) -> Callable:
    """Return a function that advances the solver. Step k reads minibatch k of each column."""

    def take_steps(state: PyTree, box: Box, arrays: tuple, step_count: Array) -> PyTree:
        columns, values, shared = arrays

        def bind_mean_term(k: Array) -> autodiff.Function:
            minibatch = [column[k] for column in columns]
            inputs = model.order_dataset_inputs(values, minibatch, jnp.asarray(row_count))
            total = autodiff.bind_total(model.program, model.merge_inputs(inputs, shared))
            total = (
                autodiff.with_forward_gradient(total) if model.program.is_forward_only else total
            )
            return lambda x: total(x) / model.term_count

        return first_order.take_steps(solver, bind_mean_term, state, box, step_count)

    return jax.jit(take_steps)


def _iter_stacks(
    blocks: DatasetBatch, size: int, stack_size: int, rng: np.random.Generator
) -> Iterator[list[np.ndarray]]:
    """Yield the columns shaped (stack_size, size, ...) indefinitely. An epoch repeats no row."""
    pending: list[list[np.ndarray]] = []
    row_count = stack_size * size
    for pool in _iter_pools(blocks, rng):
        pending.append(pool)
        if sum(len(part[0]) for part in pending) < row_count:
            continue
        columns = [np.concatenate(parts) for parts in zip(*pending)]
        end = len(columns[0]) - len(columns[0]) % row_count
        for k in range(0, end, row_count):
            yield [c[k : k + row_count].reshape(stack_size, size, *c.shape[1:]) for c in columns]
        pending = [[column[end:] for column in columns]]


def _iter_pools(blocks: DatasetBatch, rng: np.random.Generator) -> Iterator[list[np.ndarray]]:
    """Yield the shuffled rows of a few random blocks at a time, indefinitely."""
    model, columns = blocks.model, blocks.model.dataset_columns
    dtypes = [model.specs[k].dtype for k in columns]
    pool_count = min(-(-len(blocks) * model.dataset_bytes // _POOL_BYTES), len(blocks))
    while True:
        for indices in np.array_split(rng.permutation(blocks.source_indices), pool_count):
            parts = zip(*(blocks.datasets.read_dataset(k, columns) for k in indices))
            arrays = list(map(np.concatenate, parts))
            order = rng.permutation(len(arrays[0]))
            yield [cast_array(a.take(order, axis=0), dtype) for a, dtype in zip(arrays, dtypes)]
