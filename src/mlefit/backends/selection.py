"""Choose the backend that runs a model."""

from contextlib import suppress

from ..errors import BackendError
from ..jax_settings import count_cores, get_host_devices, get_local_devices, is_cpu, is_cpu_chosen
from ..options import FitOptions
from ..tracing.traced_model import TracedModel
from .codegen.binding import get_plan
from .cuda.backend import CudaBackend, count_transferred_bytes, list_allowed_devices
from .llvm.backend import LlvmBackend
from .protocol import Backend
from .xla.backend import XlaBackend

BACKENDS: dict[str, type[Backend]] = {
    kind.name: kind for kind in (CudaBackend, LlvmBackend, XlaBackend)
}
# Seconds for each operation of the kernel, over all steps of a typical fit: on one core, and on
# one float64 lane of a GPU.
_CORE_SECONDS, _LANE_SECONDS = 2e-9, 5e-8
# What a call on a GPU costs beyond one on the host, and what each byte on the bus costs.
_CALL_SECONDS, _BYTE_SECONDS = 5e-3, 1 / 10e9
# `_CORE_SECONDS` and `_BYTE_SECONDS` are fitted to one H100 with 16 host cores, and the other two
# are estimates, so a GPU must be faster by this factor.
_MIN_SPEEDUP = 1.5


def select_backend(
    model: TracedModel, options: FitOptions, dataset_count: int, chunk_size: int = 0
) -> Backend:
    """Create the backend that `options` names, or for "auto" the fastest that supports `model`."""
    arguments = model, options, dataset_count, chunk_size
    if (name := options.backend) != "auto":
        if reason := BACKENDS[name].explain_unsupported(model):
            raise BackendError(f'backend="{name}" cannot run this model: {reason}. Use "auto".')
        return BACKENDS[name].create(*arguments)
    if LlvmBackend.explain_unsupported(model):
        return XlaBackend.create(*arguments)
    is_accelerator_chosen = not is_cpu(get_host_devices()[0])
    prefers_gpu = not model.total_row_count and (  # Each step would send all blocks again.
        is_accelerator_chosen or (not is_cpu_chosen() and _is_gpu_faster(model, dataset_count))
    )
    if prefers_gpu and not CudaBackend.explain_unsupported(model):
        with suppress(BackendError):  # No GPU is usable.
            return CudaBackend.create(*arguments)
    return (XlaBackend if is_accelerator_chosen else LlvmBackend).create(*arguments)


def _is_gpu_faster(model: TracedModel, dataset_count: int) -> bool:
    """Compare warm calls. Load the driver only if a GPU could be faster, given the transfers."""
    plan = get_plan(model)
    work, thread_count = dataset_count * plan.work, dataset_count * plan.max_part_count
    host_seconds = work * _CORE_SECONDS / min(count_cores(), thread_count)
    budget = host_seconds / _MIN_SPEEDUP - _CALL_SECONDS
    if budget < 0 or budget < dataset_count * count_transferred_bytes(model) * _BYTE_SECONDS:
        return False
    if isinstance(devices := list_allowed_devices(), str):
        return False
    lane_count = sum(device.float64_lane_count for device in devices)
    return work * _LANE_SECONDS / min(lane_count, thread_count) < budget


def count_workers() -> int:
    """Return how many tasks can run at once in this process."""
    return max(count_cores(), len(get_local_devices()))
