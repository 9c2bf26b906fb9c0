"""`Backend` and `ChunkEvaluator` on generated code. The protocols document their methods."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, ClassVar, Protocol

import jax
import numpy as np

from ...data.segments import Rows
from ...data.sources import as_slice
from ...jax_settings import get_host_devices
from ...options import FitOptions, StageTimer
from ...solvers.bounds import Box
from ...solvers.newton import MIN_TERM_COUNT, Solution, SolverOptions
from ...solvers.screen import is_regular
from ...tracing.reference import start_compiling_reference
from ...tracing.traced_model import TracedModel
from ..chunk import VIOLATION, Chunk
from ..codegen.binding import KernelArray, ScreenedSolution, SolverCall, explain_unsupported
from ..protocol import Backend, ChunkEvaluator, QuadraticPenalty, Schedule
from ..xla.backend import XlaBackend
from ..xla.curvature import is_nonlinear_regression
from .executable import BoundExecutable, Executable
from .inference import PenalisedObjective, PenaltyCode, compute_scores

# A chunk costs milliseconds of Python, which its fits must outweigh. One that is read from a file
# is a copy, and each thread holds one. Native code uses all cores whatever the thread count.
_MAX_CHUNK_SIZE, _MAX_CHUNK_BYTES, _MAX_THREAD_COUNT = 1 << 14, 96 << 20, 6
# The irregular fits of a task are diagnosed together, so a longer task is cheaper.
_MAX_CHUNKS_PER_TASK = 4
_VERIFIED_COUNT = 4  # in each task, of which there are fewer than on other backends
_NO_STEPS = SolverOptions(1.0, 0, 1)


@dataclass(eq=False)
class LlvmBackend:
    """Implements `Backend` on a CPU, for models of few parameters that the IR expresses whole."""

    name: ClassVar[str] = "llvm"
    has_kernel: ClassVar[bool] = True
    model: TracedModel
    options: FitOptions
    dataset_count: int
    schedule: Schedule
    shared: list[np.ndarray] = field(default_factory=list)
    cpu_backend: LlvmBackend | None = None
    # Generated code reads this word at each step, and returns once it is not 0.
    stop: np.ndarray = field(default_factory=lambda: np.zeros(1, np.int64))
    _general_backends: dict[int, Backend] = field(default_factory=dict, init=False)

    @staticmethod
    def explain_unsupported(model: TracedModel) -> str | None:
        return explain_unsupported(model)

    @classmethod
    def create(
        cls, model: TracedModel, options: FitOptions, dataset_count: int, chunk_size: int = 0
    ) -> LlvmBackend:
        fit_bytes = model.dataset_bytes + 32 * model.layout.coordinate_count**2
        max_size = 1 << int(math.log2(max(min(_MAX_CHUNK_BYTES / fit_bytes, _MAX_CHUNK_SIZE), 1)))
        size = chunk_size or (max_size if options.is_batch else 1)
        thread_count = _MAX_THREAD_COUNT if options.is_batch else None
        schedule = Schedule(
            size,
            1,
            _MAX_CHUNKS_PER_TASK,
            thread_count,
            0,
            0,
            uses_all_cores=True,
            verified_count=_VERIFIED_COUNT,
        )
        return cls(model, options, dataset_count, schedule)

    def bind(self, model: TracedModel, shared: list[np.ndarray]) -> LlvmBackend:
        return LlvmBackend(model, self.options, self.dataset_count, self.schedule, shared)

    @cached_property
    def executable(self) -> Executable:
        return Executable.get_cached(self.model, self.options)

    def create_general_backend(self, chunk_size: int) -> Backend:
        """Return the same run on XLA, for the few methods of an evaluator that need autodiff."""
        with self.use_device():
            backend = XlaBackend.create(self.model, self.options, chunk_size, chunk_size)
            return backend.bind(self.model, self.shared)

    def _load_general(self, chunk: Chunk) -> ChunkEvaluator:
        # XLA compiles for each size, and pays for all of it in every call.
        size = min(
            8 ** math.ceil(math.log(max(len(chunk), 64), 8) - 1e-9), self.schedule.chunk_size
        )
        if size not in self._general_backends:
            self._general_backends.setdefault(size, self.create_general_backend(size))
        return self._general_backends[size].load_chunk(chunk)

    def load_chunk(self, chunk: Chunk) -> LlvmEvaluator:
        arguments = self.executable, self.model, self.shared, chunk, self.stop, self.options.timer
        return LlvmEvaluator(*arguments, partial(self._load_general, chunk))

    def cancel(self) -> None:
        self.stop[0] = 1
        for backend in list(self._general_backends.values()):
            backend.cancel()

    @property
    def path(self) -> str:
        return "fast"

    @property
    def checked_columns(self) -> list[int]:
        model, checked = self.model, self.executable.checked_arrays
        inputs = model.program.inputs
        return [k for k in model.dataset_columns if inputs[model.get_input_index(k)] in checked]

    def start_compiling_reference(self, model: TracedModel) -> Future:
        _ = self.executable  # JAX then traces while LLVM compiles, and does not hold it up.
        device = get_host_devices()[0]
        return model.program.analyse(start_compiling_reference, device, model.is_loaded)

    def use_device(self) -> AbstractContextManager:
        return jax.default_device(get_host_devices()[0])


class BoundCode(Protocol):
    def solve(self, call: SolverCall, stop: np.ndarray) -> ScreenedSolution: ...


class GeneratedCode(Protocol):
    """The code of one program, for the host or for a GPU."""

    def load_arrays(
        self, inputs: Sequence[Rows], count: int, timer: StageTimer
    ) -> tuple[list[KernelArray], list[np.ndarray]]: ...

    def bind(
        self,
        model: TracedModel,
        arrays: Sequence[KernelArray],
        lengths: np.ndarray,
        timer: StageTimer,
    ) -> BoundCode: ...


def _delegate(name: str) -> Callable[..., Any]:
    """Return a method that calls the one of that `name` on XLA's evaluator."""
    return lambda self, *arguments, **options: getattr(self._general, name)(*arguments, **options)


def _create_unbounded_box(x: np.ndarray) -> Box:
    return Box(np.full_like(x, -np.inf), np.full_like(x, np.inf))


class LlvmEvaluator:
    """Runs Newton's method in generated code. What needs autodiff goes to `load_general()`."""

    hessian_method = "symbolic"
    compute_gradient_statistics = _delegate("compute_gradient_statistics")
    compute_latent_posterior = _delegate("compute_latent_posterior")
    evaluate_in_basis = _delegate("evaluate_in_basis")
    find_overflows = _delegate("find_overflows")
    run_optax = _delegate("run_optax")
    with_differences = _delegate("with_differences")

    def __init__(
        self,
        executable: GeneratedCode,
        model: TracedModel,
        shared: list[np.ndarray],
        chunk: Chunk,
        stop: np.ndarray,
        timer: StageTimer,
        load_general: Callable[[], ChunkEvaluator],
    ) -> None:
        self._executable, self._model, self._chunk, self._timer = executable, model, chunk, timer
        self._shared, self._stop, self._load_general = (
            model.closed_over + shared,
            stop,
            load_general,
        )
        inputs = model.merge_inputs(chunk.inputs, self._shared)
        arrays, self._flags = executable.load_arrays(inputs, len(chunk), timer)
        self._bound = executable.bind(model, arrays, chunk.lengths, timer)
        self._term_counts = np.fmax(chunk.nobs, MIN_TERM_COUNT)
        self._screened: ScreenedSolution | None = None  # from the last call of `solve`
        self.errors: dict[int, str] = {}
        self.is_nonlinear_regression = model.program.analyse(is_nonlinear_regression)

    @cached_property
    def _general(self) -> ChunkEvaluator:
        return self._load_general()

    def solve(
        self,
        indices: np.ndarray,
        x: np.ndarray,
        box: Box,
        options: SolverOptions,
        sign: float = 1.0,
        straggler_fraction: float = 0.0,
    ) -> Solution:
        call = SolverCall(indices, x, box, self._term_counts, options, sign)
        solution, is_accepted = self._screened = self._bound.solve(call, self._stop)
        if self._flags:
            has_error, has_fill = (flag[indices] for flag in self._flags)
            is_invalid = has_error | (has_fill & ~np.isfinite(solution.value))
            solution.termination[is_invalid], is_accepted[is_invalid] = VIOLATION, False
        return solution

    def screen(self, solution: Solution, box: Box) -> np.ndarray:
        if self._screened and self._screened.solution is solution:
            return self._screened.is_regular
        return is_regular(solution, box)

    def evaluate(self, indices: np.ndarray, x: np.ndarray) -> list[np.ndarray]:
        point = self.solve(indices, x, _create_unbounded_box(x), _NO_STEPS)
        return [point.termination == VIOLATION, point.value, point.gradient, point.hessian]

    def compute_values(self, indices: np.ndarray, x: np.ndarray) -> np.ndarray:
        return self.evaluate(indices, x)[1]

    def with_forward_mode(self, has_value: bool = True) -> ChunkEvaluator | None:
        # XLA may have no kernel for a loop, and then starts in forward mode.
        general = self._general.with_forward_mode(has_value)
        return general or (self._general if has_value else None)

    def compute_scores(self, indices: np.ndarray, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        model, chunk = self._model, self._chunk[as_slice(indices)]
        if isinstance(self._executable, Executable) and len(indices):
            arguments = (
                model.merge_inputs(chunk.inputs, self._shared),
                chunk.lengths,
                x,
                self._timer,
            )
            if (result := compute_scores(model, self._executable.lanes, *arguments)) is not None:
                return result[:, 0], result[:, 1:].mT
        return self._general.compute_scores(indices, x)

    def solve_penalised(
        self,
        indices: np.ndarray,
        x: np.ndarray,
        box: Box,
        options: SolverOptions,
        penalty: QuadraticPenalty,
    ) -> tuple[Solution, np.ndarray]:
        bound, code = self._bound, None
        if isinstance(self._executable, Executable) and len(indices):
            lanes = self._executable.lanes
            key = "penalty", penalty.quantities.key, penalty.target.shape[1:], lanes
            create = partial(PenaltyCode.create, penalty, x.shape[1], lanes)
            code = self._model.program.compiled.get_or_create(key, create)
        if not (code and isinstance(bound, BoundExecutable)):
            return self._general.solve_penalised(indices, x, box, options, penalty)
        requests, term_counts = np.arange(len(indices)), self._term_counts[indices]
        datasets = np.arange(len(self._chunk), dtype=np.int64)[indices]
        zeros = np.zeros(penalty.weight.shape)
        term = code.bind(penalty, zeros, self._timer)
        total = PenalisedObjective(code.sum_functions, bound.objective, term, datasets)
        call = SolverCall(requests, x, box, term_counts, options, 1.0)
        solution = replace(bound, objective=total).solve(call, self._stop).solution

        unbounded = _create_unbounded_box(x)
        call = SolverCall(requests, solution.x, unbounded, term_counts, _NO_STEPS, 1.0)
        readers = (
            code.bind(penalty._replace(weight=zeros, target=zeros), zeros + unit, self._timer)
            for unit in np.eye(penalty.weight.shape[1])
        )
        points = (
            replace(bound, objective=x, part_count=1).solve(call, self._stop) for x in readers
        )
        return solution, np.column_stack([point.solution.value for point in points])
