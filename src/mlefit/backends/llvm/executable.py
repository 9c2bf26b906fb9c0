"""A program's native functions for the host, bound to the arrays of a chunk and run."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, Future
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple, Protocol

import numpy as np

from ...jax_settings import count_cores
from ...options import FitOptions, StageTimer
from ...solvers.modified_cholesky import EliminationOrder
from ...tracing.traced_model import TracedModel
from ..codegen.binding import (
    KernelArray,
    ProgramCode,
    ScreenedSolution,
    SolverCall,
    StoredArray,
    describe_domains,
    flatten_words,
    get_address,
)
from ..codegen.memory import ArrayFormat, Header, Lanes, MemoryPlan
from ..codegen.objective import generate_evaluate, generate_prepare
from ..codegen.solver import generate_solver
from .jit import NativeFunction, get_entry_point, get_vector_width, start_compiling
from .threads import compile_sharing, run_parts, share_work

# Work is in operations of one evaluation. A thread needs this much to outweigh its barrier. With
# less in all of its requests, the longest call returns within a second, in time for Ctrl-C.
_MIN_WORK_PER_THREAD = 2e6
_SLICE_WORK = 2e5  # that a thread takes at a time
_CACHE_LINE_BYTES = 64


class Executable(ProgramCode):
    """The code of one program for the host."""

    def __init__(self, model: TracedModel, options: FitOptions) -> None:
        super().__init__(model, options)
        is_single = not options.is_batch and not self.plan.kernel.states
        splits_rows = self.plan.has_long_datasets or is_single
        width = get_vector_width() if options.is_batch or splits_rows else 1
        self.lanes = Lanes(width, splits_rows)
        with options.timer.measure("compile"):
            self._solver = start_compiling_solver(self.size, self.order, width, splits_rows)
            self._kernel = KernelCode(self.plan, self.size, self.lanes)

    def bind(
        self,
        model: TracedModel,
        inputs: Sequence[KernelArray],
        lengths: np.ndarray,
        timer: StageTimer,
    ) -> BoundExecutable:
        """Return the functions for the plan's `inputs`, which hold datasets of these `lengths`."""
        objective, work = self._kernel.bind(model, inputs, lengths, timer), self.plan.work
        # A streamed dataset has a thread for each block, and a batch one for each task.
        can_divide = self.lanes.splits_rows and len(lengths) == 1 and not model.total_row_count
        part_count = min(count_cores(), int(work / _MIN_WORK_PER_THREAD)) if can_divide else 1
        tile_size = 1 if self.lanes.splits_rows else self.lanes.width
        return BoundExecutable(
            self._solver.result(), objective, work, max(part_count, 1), tile_size
        )


@dataclass
class BoundExecutable:
    solver: NativeFunction
    objective: Objective
    work: int
    part_count: int = 1
    tile_size: int = 1  # in requests

    def solve(self, call: SolverCall, stop: np.ndarray) -> ScreenedSolution:
        """Run `call`. Raise `CancelledError` if the word `stop` is set."""
        outputs, is_long = call.create_outputs(), self.work * call.count >= _MIN_WORK_PER_THREAD
        slice_size = self.tile_size * max(int(_SLICE_WORK / self.tile_size / max(self.work, 1)), 1)

        def run_part(part_index: int = 0, combine: int = 0) -> None:
            # Each part of the rows solves every request.
            results = call.create_outputs() if part_index else outputs
            arguments, _memory = self.objective.create_arguments(
                Part(part_index, self.part_count, combine)
            )
            run_solver(call, self.solver, arguments, results, stop, slice_size)

        if self.part_count > 1:
            run_parts(run_part, self.part_count, stop)
        elif is_long:
            share_work(run_part, min(count_cores(), -(-call.count // slice_size)), stop)
        else:
            run_part()
        if stop[0]:
            raise CancelledError
        return call.unpack_outputs(outputs)


@lru_cache(maxsize=64)
def start_compiling_solver(
    size: int, order: EliminationOrder, width: int = 1, is_shared: bool = False
) -> Future[NativeFunction]:
    return start_compiling(generate_solver(size, order, width, is_shared), "solve")


def run_solver(
    call: SolverCall,
    solver: NativeFunction,
    objective: list[int],
    outputs: np.ndarray,
    stop: np.ndarray,
    slice_size: int = 1,
) -> None:
    """Solve requests until none is left, or `stop` is set. Other threads may do so too.

    `objective` has the solver's first four arguments.
    """
    arrays = [*map(get_address, (call.requests, outputs, call.settings, stop))]
    arguments = (
        solver.address,
        arrays[1] + 8 * call.output_size,
        call.count,
        slice_size,
        *objective,
        *arrays,
    )
    get_entry_point(len(arguments))(compile_sharing().address, *arguments)


class Part(NamedTuple):
    """The share of one thread in the rows of a dataset, as in `Header`."""

    number: int = 0
    total: int = 1
    combine: int = 0


class Objective(Protocol):
    def create_arguments(self, part: Part) -> tuple[list[int], object]:
        """Return the solver's first four arguments, and the memory that must outlive them."""


class ArrayReader:
    """A function of `plan` that reads arrays, and so is compiled for each tuple of formats."""

    def __init__(
        self, plan: MemoryPlan, lanes: Lanes, generate: Callable[..., str], name: str
    ) -> None:
        self.plan, self.lanes, self._generate, self._name = plan, lanes, generate, name
        self._functions: dict[tuple[ArrayFormat, ...], NativeFunction] = {}

    def bind(
        self, model: TracedModel, arrays: list[StoredArray], lengths: np.ndarray, timer: StageTimer
    ) -> BoundReader:
        """Return the function for `arrays`, which hold datasets of these `lengths`."""
        if (formats := tuple(array.format for array in arrays)) not in self._functions:
            with timer.measure("compile"):
                assembly = self._generate(self.plan, formats, self.lanes)
                self._functions[formats] = start_compiling(assembly, self._name).result()
        words, vector_count = describe_domains(self.plan, model, self.lanes)
        words += flatten_words(array.words for array in arrays)
        lengths, scratch_bytes = (
            np.ascontiguousarray(lengths, np.int64),
            8 * self.lanes.width * vector_count,
        )
        return BoundReader(self._functions[formats], arrays, lengths, words, scratch_bytes)


class BoundReader(NamedTuple):
    """It keeps alive the `arrays` that the context's `words` point to."""

    function: NativeFunction
    arrays: list[StoredArray]
    lengths: np.ndarray
    words: list[int]  # after the header
    scratch_bytes: int

    def create_context(self, part: Part) -> np.ndarray:
        return np.array([*Header(*part, get_address(self.lengths)), *self.words], np.int64)


class KernelCode:
    """The functions `prepare` and `evaluate` of `plan`, in `size` coordinates."""

    def __init__(self, plan: MemoryPlan, size: int, lanes: Lanes) -> None:
        self._evaluate: Future = start_compiling(generate_evaluate(plan, size, lanes), "evaluate")
        self._prepare = ArrayReader(plan, lanes, generate_prepare, "prepare")

    def bind(
        self,
        model: TracedModel,
        inputs: Sequence[KernelArray],
        lengths: np.ndarray,
        timer: StageTimer,
    ) -> KernelObjective:
        arrays = [StoredArray.describe(*array) for array in inputs]
        return KernelObjective(
            self._prepare.bind(model, arrays, lengths, timer), self._evaluate.result()
        )


@dataclass
class KernelObjective:
    prepare: BoundReader
    evaluate: NativeFunction

    def create_arguments(self, part: Part) -> tuple[list[int], object]:
        context = self.prepare.create_context(part)
        # A part touches only the pages of its own rows.
        scratch = np.empty(self.prepare.scratch_bytes + _CACHE_LINE_BYTES, np.uint8)
        aligned = -(-get_address(scratch) // _CACHE_LINE_BYTES) * _CACHE_LINE_BYTES
        functions = self.prepare.function.address, self.evaluate.address
        return [*functions, get_address(context), aligned], (context, scratch)
