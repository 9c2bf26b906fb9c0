"""A program's kernels, and their binding to the arrays of one chunk on one GPU."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from ...caching import LruCache
from ...data.device_rows import DeviceRows
from ...data.sources import as_slice
from ...options import FitOptions, StageTimer
from ...tracing.traced_model import TracedModel
from ..codegen.binding import (
    KernelArray,
    ProgramCode,
    ScreenedSolution,
    SolverCall,
    StoredArray,
    describe_domains,
    flatten_words,
)
from ..codegen.builder import ELEMENT_TYPES, WORD_BYTES
from ..codegen.memory import ArrayFormat, ArrayWords, Lanes, MemoryPlan
from .device import Device, LoadedKernel
from .kernel import Launch, count_sums, generate_assemblies
from .ptx import BLOCK_SIZE, WARP_SIZE, compile_ptx

# Two blocks fit on a multiprocessor, however many registers they use.
_RESIDENT_BLOCK_COUNT = 2


def choose_team_size(plan: MemoryPlan, device: Device) -> int:
    """Return the threads for each dataset: 1, or a power of two of warps, up to the whole GPU."""
    if not plan.has_long_datasets:
        return 1
    size = min(plan.max_part_count, _count_resident_threads(device))
    return max(1 << size.bit_length() - 1, WARP_SIZE)


def _count_resident_threads(device: Device) -> int:
    return _RESIDENT_BLOCK_COUNT * BLOCK_SIZE * device.multiprocessor_count


class CudaExecutable(ProgramCode):
    """The code of one program for GPUs."""

    def __init__(self, model: TracedModel, options: FitOptions) -> None:
        super().__init__(model, options)
        self._kernels: LruCache[LoadedKernel] = LruCache(64)

    def load_kernel(
        self, device: Device, formats: tuple[ArrayFormat, ...], splits_rows: bool, timer: StageTimer
    ) -> LoadedKernel:
        def load() -> LoadedKernel:
            with timer.measure("compile"):
                arguments = self.plan, self.size, self.order, formats, splits_rows
                return LoadedKernel(device, compile_ptx(*generate_assemblies(*arguments)))

        return self._kernels.get_or_create((device, formats, splits_rows), load)


class ResidentArray(NamedTuple):
    """An array on a GPU, with the `owner` of its memory."""

    format: ArrayFormat
    words: ArrayWords[int]
    owner: object


def get_ordinal(array: jax.Array) -> int:
    return next(iter(array.devices())).local_hardware_id


def get_resident_ordinal(rows: object) -> int | None:
    """Return the ordinal of the GPU on which a kernel can read `rows` in place, if there is one."""
    if not isinstance(rows, DeviceRows) or rows.dtype not in ELEMENT_TYPES:
        return None
    is_consecutive = isinstance(as_slice(rows.indices), slice)
    return get_ordinal(rows.source) if is_consecutive else None


def load_array(device: Device, array: KernelArray) -> ResidentArray:
    """Return `array` in its stored dtype on the active `device`, where it may be already."""
    rows, value, dataset_count = array
    strides = [math.prod(value.shape[k:]) for k in range(len(value.shape) + 1)]
    owner: object
    if isinstance(rows, DeviceRows) and get_resident_ordinal(rows) == device.ordinal:
        assert rows.shape == (dataset_count, *value.shape)
        dtype, owner = rows.dtype, rows.source
        offset = int(rows.indices[0]) * strides[0] * dtype.itemsize
        address = rows.source.unsafe_buffer_pointer() + offset
    else:
        (host,) = StoredArray.describe(np.asarray(rows), value, dataset_count).buffers
        dtype, owner = host.dtype, (buffer := device.upload(host))
        address = buffer.address
    dataset_stride, *strides = (stride * dtype.itemsize for stride in strides)
    words = ArrayWords(address, 0 if dataset_count is None else dataset_stride, 0, 0, strides)
    return ResidentArray(ArrayFormat(dtype), words, owner)


class BoundKernel:
    """The kernel for `arrays` on the active `device`, which hold datasets of these `lengths`."""

    def __init__(
        self,
        executable: CudaExecutable,
        model: TracedModel,
        device: Device,
        arrays: Sequence[ResidentArray],
        lengths: np.ndarray,
        timer: StageTimer,
    ) -> None:
        self._device, self._arrays, self._lengths = device, arrays, lengths
        self._team_size = choose_team_size(executable.plan, device)
        self._sum_count = count_sums(executable.plan)
        self._words, self._vector_count = describe_domains(
            executable.plan, model, Lanes(self._team_size, True)
        )
        self._words += flatten_words(array.words for array in arrays)
        formats = tuple(array.format for array in arrays)
        self._kernel = executable.load_kernel(device, formats, self._team_size > 1, timer)

    def solve(self, call: SolverCall, max_team_count: int) -> ScreenedSolution | None:
        """Run `call`, and return views of pinned memory, or None if it needs the C library."""
        device, team_size, team_count = (
            self._device,
            self._team_size,
            min(call.count, max_team_count),
        )
        # A team waits for all its warps, so one that spans blocks needs them all resident.
        if is_cooperative := team_size > BLOCK_SIZE:
            team_count = min(team_count, _count_resident_threads(device) // team_size)
        warp_count = -(-team_count * team_size // WARP_SIZE)
        # In words, and in the order in which they are stored. The first four are uploaded, and
        # `needs_host` and `outputs` are downloaded.
        sizes = {
            "requests": call.requests.size,
            "lengths": len(self._lengths),
            "arrivals": team_count * (team_size > WARP_SIZE),
            "needs_host": 1,
            "outputs": call.output_size,
            "partial_sums": warp_count * self._sum_count * (team_size > WARP_SIZE),
        }
        starts = dict(zip(sizes, np.cumsum([0, *sizes.values()]).tolist()))
        pinned = device.pinned_memory.acquire(WORD_BYTES * starts["partial_sums"]).view()
        words, numbers = pinned.view(np.int64), pinned.view(np.float64)
        numbers[: starts["lengths"]] = call.requests
        words[starts["lengths"] : starts["arrivals"]] = self._lengths
        words[starts["arrivals"] : starts["outputs"]] = 0
        buffer = device.memory.acquire(WORD_BYTES * sum(sizes.values()))
        scratch = device.memory.acquire(WORD_BYTES * WARP_SIZE * warp_count * self._vector_count)
        addresses = {name: buffer.address + WORD_BYTES * start for name, start in starts.items()}
        launch = Launch(
            **addresses,
            scratch=scratch.address,
            request_count=call.count,
            team_count=team_count,
            team_size=team_size,
            vector_count=self._vector_count,
        )
        device.start_upload(buffer.address, words[: starts["outputs"]])
        parameters = [*launch, *call.settings.view(np.int64), *self._words]
        self._kernel.launch(team_count * team_size, parameters, is_cooperative)
        device.start_download(words[starts["needs_host"] :], launch.needs_host)
        device.synchronize()
        if words[starts["needs_host"]]:
            return None
        return call.unpack_outputs(numbers[starts["outputs"] :])
