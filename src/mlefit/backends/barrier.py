"""A model plus a barrier at the edges of its support, as another model that any backend can fit.

An edge with margin c adds `-weight * log(1 + (1 - c / reach)**3 * size / c)`. Near the edge that is
the logarithmic barrier. Beyond `reach` it is 0, so that it cannot drive a parameter to infinity.
"""

import itertools
import operator
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..data.columns import FLOAT, ColumnSpec
from ..tracing.curved_edges import bend_step
from ..tracing.program import Environment, Op, Program
from ..tracing.support_edges import expose_margins, list_margins, locate_edges
from ..tracing.traced_model import RecordedLoglik, TracedModel
from ..trees import PyTree, TreeTemplate
from .chunk import Chunk
from .llvm.backend import LlvmBackend
from .protocol import Backend, Barrier, Evaluator
from .xla.backend import XlaBackend

# Margins are evaluated for this many requests in a call, or for as many as have this many elements.
_MAX_TILE_SIZE, _MAX_TILE_ELEMENTS = 64, 1 << 18


@dataclass(frozen=True)
class _BarrierLoglik(RecordedLoglik):
    """Its last columns are the inputs of `program`, the weight, and those of `locate_edges`."""

    program: Program
    margin_indices: tuple[int, ...]

    def replay(self, model: TracedModel, variables: list, values: Array, columns: list) -> list:
        program, exposed = self.program, self.program.analyse(expose_margins)
        margins = exposed.analyse(list_margins)
        columns = columns[-(len(program.inputs) + 1 + 3 * len(self.margin_indices)) :]
        weight, *edges = columns[len(program.inputs) :]
        arrays = Environment(zip(program.arguments, variables + columns))
        arrays = arrays.run(program.ops, Op.bind).run(exposed.ops, Op.bind)
        outputs = [arrays[output] for output in program.outputs]
        for k, (signs, size, reach) in zip(self.margin_indices, itertools.batched(edges, 3)):
            distance = signs * jnp.where(signs == 0, 0.0, margins[k].evaluate(arrays)) + (
                signs == 0
            )
            cutoff = jnp.maximum(1 - distance / reach, 0.0) ** 3
            term = -weight * jnp.abs(signs) * jnp.log1p(cutoff * size / distance)
            outputs.append(jnp.where(distance > 0, term, -jnp.inf))
        return outputs


def create_barrier(
    backend: Backend, chunk: Chunk, indices: np.ndarray, x: np.ndarray, neighbours: np.ndarray
) -> Barrier | None:
    """Implement `BarrierFactory` for the datasets of `chunk`."""
    model, program = backend.model, backend.model.program
    if program.latent or program.has_callbacks:
        return None
    if not program.analyse(expose_margins).analyse(list_margins):
        return None
    chunk, shared = chunk[indices], model.closed_over + backend.shared
    pairs = zip(chunk.inputs, model.dataset_input_types)
    per_dataset = [np.asarray(array, dtype) for array, (_, dtype) in pairs]
    inputs = model.merge_inputs(per_dataset, shared)
    exposed, map_requests = program.analyse(expose_margins), partial(_map_requests, backend, inputs)
    locate = partial(locate_edges, exposed)
    edges = map_requests("edges", locate, np.arange(len(x)), len(x), [], x, neighbours)
    with backend.use_device():
        margin_indices = tuple(k for k, (signs, *_) in enumerate(edges) if signs.any())
        if not margin_indices:
            return None
        barrier = _build_model(model, margin_indices)
        derived = _select_backend(backend, barrier, len(x))
    edge_columns = [array for k in margin_indices for array in edges[k]]
    offset = len(model.specs)
    derived = derived.bind(barrier, [inputs[k - offset] for k in barrier.shared_columns])

    def load_evaluator(weights: np.ndarray) -> Evaluator:
        columns = [*inputs, weights, *edge_columns]
        arrays = [columns[k - offset] for k in barrier.dataset_columns]
        return derived.load_chunk(replace(chunk, inputs=arrays))

    def bend_steps(requests: np.ndarray, *arrays: np.ndarray) -> np.ndarray:
        margins = [exposed.analyse(list_margins)[k] for k in margin_indices]
        name, selected = ("bend", margin_indices), [edges[k] for k in margin_indices]
        bend = partial(bend_step, exposed, margins)
        return map_requests(name, bend, requests, len(x), [selected], *arrays)

    edge_counts = [np.count_nonzero(signs.reshape(len(x), -1), axis=1) for signs, *_ in edges]
    return Barrier(load_evaluator, bend_steps, np.fmax(chunk.nobs, np.max(edge_counts, axis=0)))


def _map_requests(
    backend: Backend,
    inputs: list[np.ndarray],
    name: Hashable,
    function: Callable,
    indices: np.ndarray,
    dataset_count: int,
    per_dataset: list[PyTree],
    *per_request: np.ndarray,
) -> PyTree:
    """Return `function(inputs, *per_dataset, *per_request)` for the datasets at `indices`.

    It runs on tiles of one size, so that it is compiled once.
    """
    program, is_per_dataset = backend.model.program, backend.model.is_per_dataset
    max_size = min(max(_MAX_TILE_ELEMENTS // program.largest_array_size, 1), _MAX_TILE_SIZE)
    tile_size = max_size if backend.options.is_batch or dataset_count > 1 else 1

    def apply(inputs: list[Array], others: list[PyTree]) -> PyTree:
        return function([a.astype(v.dtype) for a, v in zip(inputs, program.inputs)], *others)

    def compile_tile() -> Callable:
        axes = [0 if flag else None for flag in is_per_dataset], 0
        options = {"xla_backend_optimization_level": int(tile_size > 1)}
        return jax.jit(jax.vmap(apply, axes), compiler_options=options)

    run = program.compiled.get_or_create((name, is_per_dataset, tile_size), compile_tile)
    tiles = []
    for start in range(0, len(indices), tile_size):
        requests = np.arange(start, start + tile_size).clip(max=len(indices) - 1)
        take = operator.itemgetter(indices[requests])
        arrays = [take(array) if flag else array for array, flag in zip(inputs, is_per_dataset)]
        others = [*jax.tree.map(take, per_dataset), *(array[requests] for array in per_request)]
        with backend.use_device():
            tiles.append(jax.device_get(run(arrays, others)))
    return jax.tree.map(lambda *parts: np.concatenate(parts)[: len(indices)], *tiles)


def _build_model(model: TracedModel, margin_indices: tuple[int, ...]) -> TracedModel:
    program, margins = model.program, model.program.analyse(expose_margins).analyse(list_margins)
    describe = partial(ColumnSpec, "", is_ragged=False, role=None, levels=None, coarsest_dtype=None)
    pairs = zip(program.inputs, model.is_per_dataset)
    # XLA stages a column in a buffer named by its index, and those of `model` are in use.
    specs = [describe((), FLOAT, True)] * len(model.specs)
    specs += [describe(value.shape, value.dtype, not flag) for value, flag in pairs]
    shapes = [(), *(shape for k in margin_indices for shape in (margins[k].shape, (), ()))]
    specs += [describe(shape, FLOAT, False) for shape in shapes]
    template = TreeTemplate(jax.tree.structure([0] * len(specs)), [None] * len(specs))
    loglik, layout = _BarrierLoglik(program, margin_indices), model.layout
    key = "barrier", margin_indices, model.is_per_dataset, model.fallbacks, tuple(layout.all_leaves)
    return program.compiled.get_or_create(
        key,
        lambda: TracedModel(loglik, None, layout, template, tuple(specs), True, model.fallbacks),
    )


def _select_backend(backend: Backend, model: TracedModel, dataset_count: int) -> Backend:
    """Return a backend like `backend`, but never `cuda`, for one chunk of `dataset_count`."""
    size = max(backend.schedule.chunk_size, 1 << (dataset_count - 1).bit_length())
    options = replace(backend.options, missing="keep", restarts=0, is_batch=size > 1)
    needs_xla = backend.name == "xla" or LlvmBackend.explain_unsupported(model)
    return (XlaBackend if needs_xla else LlvmBackend).create(model, options, dataset_count, size)
