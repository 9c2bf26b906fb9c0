"""The XLA backend: the devices that run a model, and the sizes of its chunks and tasks."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import cached_property
from typing import ClassVar

import jax
import numpy as np

from ...ir.kernel import describe_path, find_kernel
from ...jax_settings import count_cores, get_host_devices, get_local_devices, is_cpu
from ...options import FitOptions
from ...tracing import latent_checks
from ...tracing.reference import start_compiling_reference
from ...tracing.traced_model import TracedModel
from ..chunk import Chunk
from ..protocol import Schedule
from .evaluator import XlaEvaluator
from .runtime import CHUNK_BYTES, ExecutionConfig, XlaRuntime

# A GPU takes seconds longer to compile, and launches dozens of kernels for the smallest step.
# It repays that with this many datasets in parallel, or with this much work in a step.
_MIN_GPU_DATASETS, _MIN_GPU_WORK = 512, 1e8
# On a kernel with a loop, such as GARCH, an H100 is as fast as this many cores.
_GPU_LOOP_CORE_COUNT = 4
# A CPU chunk costs a millisecond of Python, which its fits must outweigh. Each thread holds one.
_MAX_CHUNK_SIZE = 4096
# Autodiff is slow enough that a smaller chunk keeps Ctrl-C and the progress bar responsive.
_MAX_AUTODIFF_CHUNK_SIZE = 128
# Above this many cores chunks shrink by up to this factor, to bound their total memory.
_MANY_CORES, _MAX_SHRINK_FACTOR = 8, 4
_CPU_LANE_COUNT = 16
# Diagnosis and profiles evaluate one dataset at about this many points in a call.
_PROBE_COUNT = 32
# Work is in rows times parameters. The first takes a millisecond unoptimised. Up to the second,
# full optimisation adds a fifth to the compile time and gains a few percent.
_MAX_UNOPTIMISED_WORK, _MAX_LIGHTLY_OPTIMISED_WORK = 5000, 1e6
# The generated solver calls back up to this much work, and this many datasets and coordinates.
_MAX_CALLBACK_WORK, _MAX_CALLBACK_COUNT = 50_000, 8
_LATENT_WORK_FACTOR = 20  # of differentiating the Laplace approximation
# Every thread keeps a chunk on the GPU, and the running one has temporaries besides.
_GPU_MEMORY_FRACTION, _MAX_GPU_CHUNK_SIZE, _GPU_TEMPORARY_COUNT = 0.5, 1 << 15, 4
# A GPU needs many threads to load its chunks, and large chunks to outweigh its kernel launches.
_GPU_THREAD_COUNT, _GPU_CHUNK_BYTES = 16, (24 << 20, 96 << 20)
# A task takes about a second. Its irregular fits are diagnosed together, so longer is cheaper.
_MAX_CHUNKS_PER_TASK, _MAX_AUTODIFF_CHUNKS_PER_TASK = 16, 8
# The slowest fits of a vector are deferred. On a GPU that costs a chunk, so needs a long task.
_CPU_STRAGGLER_FRACTION, _GPU_STRAGGLER_FRACTION, _MIN_GPU_CHUNKS_TO_DEFER = 0.1, 0.02, 4


@dataclass(eq=False)
class XlaBackend:
    """Implements `Backend` for every model, on a CPU or on GPUs."""

    name: ClassVar[str] = "xla"
    checked_columns: ClassVar[tuple[int, ...]] = ()
    model: TracedModel
    options: FitOptions
    devices: list[jax.Device]
    config: ExecutionConfig
    shared: list[np.ndarray] = field(default_factory=list)
    runtimes: list[XlaRuntime] = field(default_factory=list)  # one for each device, once bound
    cpu_backend: XlaBackend | None = None
    _chunk_counter: Iterator[int] = field(default_factory=itertools.count)

    @staticmethod
    def explain_unsupported(model: TracedModel) -> None:
        return None

    @classmethod
    def create(
        cls, model: TracedModel, options: FitOptions, dataset_count: int, chunk_size: int = 0
    ) -> XlaBackend:
        devices = _choose_devices(model, dataset_count)[:dataset_count]
        if model.total_row_count:  # Its blocks are evaluated one at a time.
            return cls(model, options, devices, ExecutionConfig(1, 1, 1))
        config = _choose_config(model, dataset_count, options, devices[0], chunk_size)
        return cls(model, options, devices, config)

    def bind(self, model: TracedModel, shared: list[np.ndarray]) -> XlaBackend:
        runtimes = [XlaRuntime(model, shared, self.options, self.config, d) for d in self.devices]
        backend = XlaBackend(model, self.options, self.devices, self.config, shared, runtimes)
        needs_cpu = not (is_cpu(self.devices[0]) or self.options.restarts or model.total_row_count)
        if needs_cpu and is_cpu(cpu := _choose_devices(model, _PROBE_COUNT)[0]):
            config = _choose_config(model, self.config.chunk_size, self.options, cpu)
            backend.cpu_backend = XlaBackend(model, self.options, [cpu], config).bind(model, shared)
        return backend

    def load_chunk(self, chunk: Chunk) -> XlaEvaluator:
        return XlaEvaluator(self.runtimes[next(self._chunk_counter) % len(self.runtimes)], chunk)

    def cancel(self) -> None:
        for runtime in self.runtimes + (self.cpu_backend.runtimes if self.cpu_backend else []):
            runtime.cancelled.set()

    @property
    def path(self) -> str:
        model = self.model
        if model.allows_kernel and not model.layout.latent_leaves:
            return model.program.analyse(describe_path)
        reason = model.fallbacks.reason
        if (layout := model.layout).latent_leaves:
            description = latent_checks.describe_sparsity(layout, model.program, model.sparsity)
            return f"{description}, after {reason}" if reason else description
        return f"general, because of {reason or 'cov="none"'}"

    @property
    def has_kernel(self) -> bool:
        return not self.model.layout.latent_leaves and _has_kernel(self.model)

    @cached_property
    def schedule(self) -> Schedule:
        chunks = _MAX_CHUNKS_PER_TASK if _has_kernel(self.model) else _MAX_AUTODIFF_CHUNKS_PER_TASK
        sizes = self.config.chunk_size, self.config.lane_count, chunks
        if is_cpu(self.devices[0]):
            return Schedule(*sizes, None, _CPU_STRAGGLER_FRACTION, 0)
        thread_count, min_size = (
            _GPU_THREAD_COUNT * len(self.devices),
            _MIN_GPU_CHUNKS_TO_DEFER * sizes[1],
        )
        return Schedule(*sizes, thread_count, _GPU_STRAGGLER_FRACTION, min_size)

    def start_compiling_reference(self, model: TracedModel) -> Future:
        # It evaluates one dataset at a time, and so runs where a single fit would.
        device = _choose_devices(model, 1)[0]
        return model.program.analyse(start_compiling_reference, device, model.is_loaded)

    def use_device(self) -> AbstractContextManager:
        return jax.default_device(self.devices[0])


def _has_kernel(model: TracedModel) -> bool:
    return model.allows_kernel and model.program.analyse(find_kernel) is not None


def _estimate_step_work(model: TracedModel) -> int:
    size = model.layout.coordinate_count
    work = (model.program.largest_array_size + size**2) * (size + 2)
    return work * _LATENT_WORK_FACTOR if model.layout.latent_leaves else work


def _choose_devices(model: TracedModel, fit_count: int) -> list[jax.Device]:
    """Return the devices on which to run `fit_count` fits of `model`."""
    if model.program.has_callbacks:
        suits_gpu = False
    elif model.program.has_loops:  # Each iteration launches kernels of its own.
        suits_gpu = fit_count >= _MIN_GPU_DATASETS * count_cores()
        suits_gpu = suits_gpu and (count_cores() < _GPU_LOOP_CORE_COUNT or not _has_kernel(model))
    else:
        work = fit_count * _estimate_step_work(model)
        suits_gpu = fit_count >= _MIN_GPU_DATASETS or work >= _MIN_GPU_WORK
    return get_local_devices() if suits_gpu else get_host_devices()


def _estimate_solver_bytes(model: TracedModel) -> int:
    size = model.layout.coordinate_count
    return 16 * size**2 * model.hessian + 64 * (size + model.layout.latent_count)


def _estimate_temporary_bytes(model: TracedModel) -> int:
    if model.layout.latent_leaves:
        return latent_checks.estimate_latent_bytes(model.layout, model.program, model.sparsity)
    array_count = 8 if _has_kernel(model) else 8 * min(model.layout.coordinate_count, 32)
    return 8 * model.program.largest_array_size * array_count


def _floor_power_of_two(number: float) -> int:
    return 1 << max(int(number).bit_length() - 1, 0)


def _compute_max_chunk_size(model: TracedModel, dataset_count: int, device: jax.Device) -> int:
    fit_bytes = model.dataset_bytes + _estimate_solver_bytes(model)
    if is_cpu(device):
        budget = CHUNK_BYTES / min(max(count_cores() / _MANY_CORES, 1), _MAX_SHRINK_FACTOR)
        max_size = _MAX_CHUNK_SIZE if _has_kernel(model) else _MAX_AUTODIFF_CHUNK_SIZE
        return _floor_power_of_two(min(budget / fit_bytes, max_size))
    memory = device.memory_stats() or {}
    free_bytes = memory.get("bytes_limit", 4 << 30) - memory.get("bytes_in_use", 0)
    device_bytes = (_GPU_THREAD_COUNT + _GPU_TEMPORARY_COUNT) * fit_bytes
    device_bytes += _estimate_temporary_bytes(model)
    sent_bytes = model.dataset_bytes + 1
    thread_count = 1 if model.program.has_loops else _GPU_THREAD_COUNT
    budget = np.clip(2 * dataset_count * sent_bytes / thread_count, *_GPU_CHUNK_BYTES)
    limits = _GPU_MEMORY_FRACTION * free_bytes / device_bytes, budget / sent_bytes
    return _floor_power_of_two(min(*limits, _MAX_GPU_CHUNK_SIZE))


def _choose_config(
    model: TracedModel, dataset_count: int, options: FitOptions, device: jax.Device, size: int = 0
) -> ExecutionConfig:
    """Round the chunk `size` to few values, so that similar batches share a compilation."""
    program, max_size = model.program, _compute_max_chunk_size(model, dataset_count, device)
    if not is_cpu(device):  # which also computes its idle lanes
        rounded_count = 1 << (dataset_count - 1).bit_length()
    elif dataset_count == 1 and not options.is_batch:
        rounded_count = 1
    else:
        rounded_count = 8 ** math.ceil(math.log(max(dataset_count, 64), 8) - 1e-9)
    size = size or min(max_size, rounded_count)
    lane_count = request_count = max(size, min(max_size, _floor_power_of_two(2 * options.restarts)))
    if is_cpu(device):  # A loop over rows cannot be vectorised, so its datasets are.
        is_vectorised = program.has_loops and not (_has_kernel(model) or program.has_callbacks)
        lane_count = min(_CPU_LANE_COUNT, request_count) if is_vectorised else 1
    max_probe_count = _floor_power_of_two(CHUNK_BYTES / _estimate_solver_bytes(model) / 384)
    request_count = max(request_count, min(_PROBE_COUNT, max_probe_count))

    work = dataset_count * _estimate_step_work(model) * (1 + options.restarts)
    is_tiny = work <= _MAX_UNOPTIMISED_WORK and not (options.optax or program.has_loops)
    level = 0 if is_tiny else 1 if work <= _MAX_LIGHTLY_OPTIMISED_WORK else 2
    is_small = max(dataset_count, model.layout.coordinate_count) <= _MAX_CALLBACK_COUNT
    # Only the compiled solver carries latent modes, and survives a callback that raises.
    can_call_back = not (model.layout.latent_leaves or program.has_callbacks)
    uses_callback = is_small and work <= _MAX_CALLBACK_WORK and can_call_back
    return ExecutionConfig(size, request_count, lane_count, level, uses_callback)
