"""The CUDA backend: the GPUs that run a model, and the sizes of its chunks."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from typing import ClassVar

import numpy as np

from ...errors import BackendError
from ...jax_settings import count_cores, get_host_devices, is_cpu
from ...options import FitOptions
from ...tracing.traced_model import TracedModel
from ..codegen.binding import describe_domains, get_plan
from ..codegen.builder import WORD_BYTES
from ..codegen.memory import Lanes
from ..codegen.solver import list_output_shapes
from ..llvm.backend import LlvmBackend
from ..protocol import Schedule
from . import kernel
from .device import Device, list_devices
from .driver import CudaError
from .executable import choose_team_size
from .runtime import CudaRuntime

# A chunk costs a millisecond of Python, which no other thread can overlap.
_CHUNK_BYTES, _MAX_CHUNK_SIZE = 64 << 20, 1 << 15
# A task costs a verification, so it has this many bytes unless the batch is smaller.
_MIN_TASK_BYTES, _MAX_CHUNKS_PER_TASK = 16 << 20, 16
# The threads of one GPU stage and screen its chunks, each with a stream of its own.
_MAX_THREADS_PER_DEVICE = 16
# The rest is left for JAX, and for the rounding of buffer sizes.
_MEMORY_FRACTION = 0.5


@dataclass(eq=False)
class CudaBackend(LlvmBackend):
    """Implements `Backend` on NVIDIA GPUs."""

    name: ClassVar[str] = "cuda"
    devices: list[Device] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)  # of the driver, in all runs

    @staticmethod
    def explain_unsupported(model: TracedModel) -> str | None:
        return LlvmBackend.explain_unsupported(model) or kernel.explain_unsupported(get_plan(model))

    @classmethod
    def create(
        cls, model: TracedModel, options: FitOptions, dataset_count: int, chunk_size: int = 0
    ) -> CudaBackend:
        """Raise `BackendError` if no GPU is usable."""
        fit_bytes = count_transferred_bytes(model)
        size = chunk_size or min(max(_CHUNK_BYTES // fit_bytes, 1), _MAX_CHUNK_SIZE)
        thread_count = min(count_cores(), _MAX_THREADS_PER_DEVICE, dataset_count)
        allowed, capacities = list_allowed_devices(), dict[Device, int]()
        candidates, reason = ([], allowed) if isinstance(allowed, str) else (allowed, "")
        for device in candidates:
            try:
                capacities[device] = _count_resident_datasets(model, device)
            except CudaError as error:
                reason = f"on GPU {device.ordinal}, {error}"
            if len(capacities) * size >= dataset_count:  # Each further GPU costs a context.
                break
        if not capacities:
            raise BackendError(f'backend="cuda" has no usable GPU: {reason}. Use "auto".')
        capacity = min(capacities.values())
        size = chunk_size or max(min(size, capacity // thread_count), 1)
        thread_count = max(min(_MAX_THREADS_PER_DEVICE, capacity // size), 1) * len(capacities)
        min_task_size = min(max(_MIN_TASK_BYTES // fit_bytes, 1), size)
        schedule = Schedule(
            size, min_task_size, _MAX_CHUNKS_PER_TASK, min(thread_count, count_cores()), 0, 0
        )
        return cls(model, options, dataset_count, schedule, devices=list(capacities))

    def bind(self, model: TracedModel, shared: list[np.ndarray]) -> CudaBackend:
        backend = replace(self, model=model, shared=shared, stop=np.zeros(1, np.int64))
        size = self.schedule.chunk_size
        backend.executable = CudaRuntime(model, self.options, self.devices, size, self.errors)  # type: ignore[assignment]
        if not (self.options.restarts or model.total_row_count):
            host = LlvmBackend.create(model, self.options, self.dataset_count)
            backend.cpu_backend = host.bind(model, shared)
        return backend

    def create_general_backend(self, chunk_size: int) -> LlvmBackend:
        """Return the same run on the host, for the methods that are not the solver."""
        return LlvmBackend.bind(self, self.model, self.shared)

    def cancel(self) -> None:
        super().cancel()
        if self.cpu_backend:
            self.cpu_backend.cancel()

    @property
    def path(self) -> str:
        return f"fast, on the CPU after {self.errors[0]}" if self.errors else "fast"


def list_allowed_devices() -> list[Device] | str:
    """Return all usable GPUs, or the one that is JAX's default device, or why there is none."""
    devices, chosen = list_devices(), get_host_devices()
    if isinstance(devices, str) or is_cpu(chosen[0]):
        return devices
    ordinals = {device.local_hardware_id for device in chosen if device.platform == "gpu"}
    return [x for x in devices if x.ordinal in ordinals] or f"JAX's default device is {chosen[0]}"


def count_transferred_bytes(model: TracedModel) -> int:
    """Return the bytes of one fit's data and solution, if the data is not stored narrower."""
    shapes = list_output_shapes(model.layout.coordinate_count)
    return model.dataset_bytes + WORD_BYTES * sum(map(math.prod, shapes))


def _count_resident_datasets(model: TracedModel, device: Device) -> int:
    """Return how many datasets `device` can fit at once. Raise `CudaError` if that is none."""
    plan = get_plan(model)
    team_size = choose_team_size(plan, device)
    scratch_bytes = (
        WORD_BYTES * team_size * describe_domains(plan, model, Lanes(team_size, True))[1]
    )
    fit_bytes = count_transferred_bytes(model) + scratch_bytes
    array_bytes = sum(WORD_BYTES * math.prod(value.shape) for value in plan.arrays)
    shared_bytes = max(array_bytes - model.dataset_bytes, 0)
    with device.activate():
        free_bytes = device.count_free_bytes()
    if (count := int(_MEMORY_FRACTION * free_bytes - shared_bytes) // fit_bytes) < 1:
        needed_bytes = (shared_bytes + fit_bytes) / _MEMORY_FRACTION
        raise CudaError(f"one fit needs {needed_bytes:,.0f} bytes, and {free_bytes:,} are free")
    return count
