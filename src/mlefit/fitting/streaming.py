"""Fit one dataset a block of rows at a time, so that it need never be in memory whole."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import cast

import numpy as np

from ..backends import protocol
from ..backends.barrier import create_barrier
from ..backends.chunk import Chunk, unpack_solution
from ..backends.codegen.solver import MAX_COORDINATE_COUNT
from ..backends.llvm.callback import solve_with_callback
from ..backends.protocol import Barrier, ChunkEvaluator, GradientStatistics, WhitenedDerivatives
from ..backends.xla.runtime import get_elimination_order, get_objective
from ..data.columns import find_missing_rows, format_missing_error
from ..data.sources import RowBlocks
from ..diagnostics.convergence import get_initial_options
from ..diagnostics.verification import Candidate, Verifier
from ..diagnostics.violations import explain_violation
from ..errors import DataError
from ..solvers.bounds import Box
from ..solvers.newton import (
    MIN_TERM_COUNT,
    Solution,
    SolverOptions,
    list_solution_shapes,
    maximise_from_host,
)
from ..solvers.objective import Derivatives
from ..solvers.screen import is_regular
from ..status import CERTIFIED, Status
from . import rounding
from .batching import DatasetBatch
from .minibatches import run_minibatches
from .pipeline import FitPipeline
from .scheduling import run_in_threads
from .state import FitState

_MAX_BLOCKS_PER_TASK, _MIN_TASK_COUNT = 4, 32
# A start is refined on one block in this many, to this tolerance.
_SAMPLE_STRIDE, _SAMPLE_TOL = 16, 1e-2
_FIRST = np.zeros(1, int)


def fit_streamed(blocks: DatasetBatch, state: FitState, progress: bool | None) -> None:
    """Fit into `state` the one dataset whose blocks of rows are the datasets of `blocks`."""
    options = blocks.backend.options
    (nobs,) = _sum_over_blocks(blocks, lambda block: [_load_block(block).nobs])
    chunk = replace(_load_block(blocks[:1]), nobs=nobs, inputs=[])
    if not options.optax and len(blocks) >= _SAMPLE_STRIDE:
        chunk.x = _refine_start(blocks, chunk)
    evaluator = StreamingEvaluator(blocks, nobs[0], progress)
    pipeline = FitPipeline(blocks.backend, state, barrier_factory=evaluator.create_barrier)
    pipeline.fit_chunk(chunk, evaluator)
    if state.status[0] < Status.INVALID_DATA:
        for k in {0, len(blocks) - 1}:  # of which the last is padded
            _verify_block(blocks, k, state)


def _verify_block(blocks: DatasetBatch, k: int, state: FitState) -> None:
    """Verify block `k`'s part of the derivatives at the estimate, and check its rounding."""
    backend, model, x, block = blocks.backend, blocks.model, state.x, _load_block(blocks[k : k + 1])
    evaluator, is_maximum = backend.load_chunk(block), state.status[0] in CERTIFIED
    if model.hessian:
        _, value, gradient, hessian = (part[0] for part in evaluator.evaluate(_FIRST, x))
        diagonal = hessian.diagonal()
    else:
        statistics = evaluator.compute_gradient_statistics(_FIRST, x)
        _, value, gradient, diagonal = (part[0] for part in statistics)
        hessian, is_maximum = None, False
    box = Box(block.lower[0], block.upper[0])
    candidate = Candidate(x[0], box, value, gradient, hessian, diagonal, is_maximum)
    uses_differences = model.hessian and evaluator.hessian_method == "differences"
    if failure := Verifier(backend, block, 0, uses_differences).verify(candidate):
        FitPipeline(backend, state).record_failures(_FIRST, {0: failure})
    elif is_maximum and model.low_precision_inputs:
        perturbed = rounding.RoundingCheck(backend).load_perturbed(block).evaluate(_FIRST, x)[2]
        # The rounding errors of the blocks are independent.
        change = (perturbed - gradient) * len(blocks) ** 0.5
        change = model.layout.transform_gradients(x, state.params, change[None])
        if rounding.is_significant(change[0, 0], state.hessian_cov[0]):
            state.prepend_note([0], rounding.format_rounding_note(model))


def _refine_start(blocks: DatasetBatch, chunk: Chunk) -> np.ndarray:
    """Return the maximum of a sample of blocks, from which few passes over all are needed."""
    sample = StreamingEvaluator(blocks[::_SAMPLE_STRIDE], chunk.nobs[0] / _SAMPLE_STRIDE)
    options = get_initial_options(sample, _SAMPLE_TOL, blocks.backend.options.max_steps)
    solution = sample.solve(_FIRST, chunk.x, chunk.box, options)
    # In sorted data a sample can mislead, or lie outside the support of the other rows.
    points = np.vstack([chunk.x, solution.x])
    before, after = StreamingEvaluator(blocks, 0).compute_values(_FIRST.repeat(2), points)
    return solution.x if is_regular(solution, chunk.box)[0] and after > before else chunk.x


def _load_block(block: DatasetBatch) -> Chunk:
    """Return the one dataset of `block`. Raise if it is invalid, with the rows of the whole."""
    chunk, failures = block.load_chunk()
    if len(chunk):
        return chunk
    blocks, (index,) = block.datasets, block.source_indices
    assert isinstance(blocks, RowBlocks)
    for k in set(block.complete_columns) & blocks.ragged_columns - set(blocks.dropping_columns):
        if len(rows := np.flatnonzero(find_missing_rows(blocks.read_block(k, index)))):
            rows += index * blocks.size
            raise DataError(format_missing_error(blocks.columns[k], rows.tolist()))
    raise DataError(failures[0].note)


def _sum_over_blocks(
    blocks: DatasetBatch, function: Callable[[DatasetBatch], Sequence]
) -> Sequence[np.ndarray]:
    """Sum the arrays that `function` returns for each block, on all cores but in a fixed order."""
    tasks = blocks.split(min(_MAX_BLOCKS_PER_TASK, 1 + len(blocks) // _MIN_TASK_COUNT))
    completed = run_in_threads(tasks, lambda task: _sum_arrays(map(function, task.split(1))))
    sums = {task.source_indices[0]: arrays for task, arrays in completed}
    return _sum_arrays(sums[start] for start in sorted(sums))


def _sum_arrays(parts: Iterable[Sequence]) -> Sequence[np.ndarray]:
    return functools.reduce(lambda a, b: list(map(np.add, a, b)), parts)


@dataclass
class StreamingEvaluator:
    """An `Evaluator` of the whole dataset, whose every result is a sum over `blocks`."""

    blocks: DatasetBatch
    nobs: float
    progress: bool | None = None
    is_forward_mode: bool = False
    hessian_method: str = "none"
    errors: dict[int, str] = field(default_factory=dict)
    # The arguments of `create_barrier`, and the weight, of a barrier that each block adds.
    barrier: tuple[np.ndarray, np.ndarray, np.ndarray] | None = None
    screen = staticmethod(is_regular)

    def __post_init__(self) -> None:
        self.is_nonlinear_regression = get_objective(self.blocks.model).is_nonlinear_regression

    def _load_evaluator(self, chunk: Chunk) -> ChunkEvaluator:
        backend, settings = self.blocks.backend, self.barrier
        if settings and (barrier := create_barrier(backend, chunk, _FIRST, *settings[:2])):
            return cast(ChunkEvaluator, barrier.load_evaluator(settings[2]))
        evaluator = backend.load_chunk(chunk)
        return (evaluator.with_forward_mode() if self.is_forward_mode else None) or evaluator

    def create_barrier(
        self, indices: np.ndarray, x: np.ndarray, neighbours: np.ndarray
    ) -> Barrier | None:
        """Implement `BarrierFactory` for one fit. Each pass locates the edges again."""
        block = _load_block(self.blocks[:1])
        first = create_barrier(self.blocks.backend, block, indices, x, neighbours)
        if first is None or len(indices) > 1:
            return None
        return first._replace(
            load_evaluator=lambda weights: replace(self, barrier=(x, neighbours, weights)),
            bend_steps=lambda requests, points, bases, steps: points + steps,
        )

    def _sum(self, evaluate: Callable[[ChunkEvaluator], Sequence], x: np.ndarray) -> Sequence:
        """Sum the arrays of `evaluate` over the blocks. Its first output flags a failed check."""

        def evaluate_block(block: DatasetBatch) -> Sequence:
            is_invalid, *arrays = evaluate(self._load_evaluator(chunk := _load_block(block)))
            if np.any(is_invalid):
                dataset = chunk.get_dataset(block.model, block.backend.shared, 0)
                first_row = block.source_indices[0] * block.row_count
                raise DataError(explain_violation(dataset, [x[np.argmax(is_invalid)]], first_row))
            return arrays

        return _sum_over_blocks(self.blocks, evaluate_block)

    def solve(
        self,
        indices: np.ndarray,
        x: np.ndarray,
        box: Box,
        options: SolverOptions,
        sign: float = 1.0,
        straggler_fraction: float = 0.0,
    ) -> Solution:
        def differentiate(x: np.ndarray) -> Derivatives:
            def evaluate(evaluator: ChunkEvaluator) -> list[np.ndarray]:
                outputs = evaluator.evaluate(_FIRST, x[None])
                self.hessian_method = evaluator.hessian_method
                return [output[0] for output in outputs]

            return Derivatives(*(sign * part for part in self._sum(evaluate, x[None])))

        model, size = self.blocks.model, x.shape[1]
        maximise = solve_with_callback if size <= MAX_COORDINATE_COUNT else maximise_from_host
        settings = max(self.nobs, MIN_TERM_COUNT), options, get_elimination_order(model)
        with self.blocks.backend.use_device():
            solutions = [
                maximise(differentiate, start, Box(lower, upper), *settings)
                for start, lower, upper in zip(x, *box)
            ]
        if not solutions:
            return unpack_solution([np.empty((0, *shape)) for shape in list_solution_shapes(size)])
        return Solution(*map(np.stack, zip(*solutions)))

    def compute_values(self, indices: np.ndarray, x: np.ndarray) -> np.ndarray:
        return self._sum(lambda block: (False, block.compute_values(indices, x)), x)[0]

    def find_overflows(self, indices: np.ndarray, x: np.ndarray) -> np.ndarray:
        return self._sum(lambda block: (False, block.find_overflows(indices, x)), x)[0]

    def evaluate_in_basis(
        self, indices: np.ndarray, x: np.ndarray, basis: np.ndarray
    ) -> WhitenedDerivatives:
        sums = self._sum(lambda block: (False, *block.evaluate_in_basis(indices, x, basis)), x)
        return WhitenedDerivatives(*sums)

    def compute_gradient_statistics(
        self, indices: np.ndarray, x: np.ndarray, draw_count: int = protocol.SIGN_DRAW_COUNT
    ) -> GradientStatistics:
        count = -(-draw_count // len(self.blocks))
        sums = self._sum(lambda block: block.compute_gradient_statistics(indices, x, count), x)
        return GradientStatistics(np.zeros(1, bool), *sums)

    def run_optax(
        self, indices: np.ndarray, x: np.ndarray, box: Box, max_steps: int
    ) -> tuple[np.ndarray, np.ndarray]:
        with self.blocks.backend.use_device():
            box = Box(box.lower[0], box.upper[0])
            last, step_count = run_minibatches(self.blocks, x[0], box, self.progress)
        return last[None], np.array([step_count])

    def with_forward_mode(self, has_value: bool = True) -> StreamingEvaluator | None:
        first = self._load_evaluator(_load_block(self.blocks[:1]))
        return replace(self, is_forward_mode=True) if first.with_forward_mode(has_value) else None
