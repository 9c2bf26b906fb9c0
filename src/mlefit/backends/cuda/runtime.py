"""Send the chunks of one run to its GPUs, and solve on the host what a GPU cannot."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from concurrent.futures import CancelledError
from dataclasses import dataclass, field
from functools import cached_property, partial

import numpy as np

from ...caching import LruCache
from ...errors import BackendError
from ...options import FitOptions, StageTimer
from ...tracing.traced_model import TracedModel
from ..codegen.binding import KernelArray, ScreenedSolution, SolverCall
from ..llvm.backend import BoundCode
from ..llvm.executable import Executable
from .device import Device, list_devices
from .driver import CudaError
from .executable import BoundKernel, CudaExecutable, ResidentArray, get_resident_ordinal, load_array


@dataclass(eq=False)
class CudaRuntime:
    """Implements `GeneratedCode` for one run. It uploads each shared array once to each GPU."""

    model: TracedModel
    options: FitOptions
    devices: list[Device]
    chunk_size: int
    errors: list[str] = field(default_factory=list)  # after which "auto" continues on the host

    def __post_init__(self) -> None:
        self.executable = CudaExecutable.get_cached(self.model, self.options)
        self.load_arrays = self.executable.load_arrays
        self.checked_arrays = self.executable.checked_arrays
        self._turns = itertools.cycle(self.devices)
        self._shared: LruCache[ResidentArray] = LruCache(1 << 16)

    def bind(
        self,
        model: TracedModel,
        arrays: Sequence[KernelArray],
        lengths: np.ndarray,
        timer: StageTimer,
    ) -> BoundChunk:
        """Assign a chunk to the GPU that holds its data, or else to the next in turn."""
        ordinals, devices = {get_resident_ordinal(x.rows) for x in arrays}, list_devices()
        assert not isinstance(devices, str)
        device = next((x for x in devices if x.ordinal in ordinals), None) or next(self._turns)
        return BoundChunk(self, device, arrays, lengths)

    def load_array(self, device: Device, array: KernelArray) -> ResidentArray:
        if array.dataset_count is not None:
            return load_array(device, array)
        return self._shared.get_or_create((device, array.value), partial(load_array, device, array))


@dataclass(eq=False)
class BoundChunk:
    """Implements `BoundCode`. The first request uploads the chunk."""

    runtime: CudaRuntime
    device: Device
    arrays: Sequence[KernelArray]
    lengths: np.ndarray

    @cached_property
    def _on_device(self) -> BoundKernel:
        runtime, device = self.runtime, self.device
        arrays = [runtime.load_array(device, array) for array in self.arrays]
        arguments = device, arrays, self.lengths, runtime.options.timer
        return BoundKernel(runtime.executable, runtime.model, *arguments)

    @cached_property
    def _on_host(self) -> BoundCode:
        model, options = self.runtime.model, self.runtime.options
        executable = Executable.get_cached(model, options)
        return executable.bind(model, self.arrays, self.lengths, options.timer)

    def solve(self, call: SolverCall, stop: np.ndarray) -> ScreenedSolution:
        if stop[0]:
            raise CancelledError
        if not call.count:
            return call.unpack_outputs(np.empty(0))
        solution = None if self.runtime.errors else self._solve_on_device(call)
        return solution or self._on_host.solve(call, stop)

    def _solve_on_device(self, call: SolverCall) -> ScreenedSolution | None:
        try:
            with self.device.activate():
                return self._on_device.solve(call, self.runtime.chunk_size)
        except CudaError as error:
            if self.runtime.options.backend == "cuda":
                cause = f"failed on GPU {self.device.ordinal}: {error}"
                raise BackendError(f'backend="cuda" {cause}. Use "auto" or "llvm".') from error
            self.runtime.errors.append(str(error))
            return None
