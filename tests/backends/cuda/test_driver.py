"""What the backend asks of the driver, and what it does if the driver or a GPU is unusable."""

import jax
import numpy as np
import pytest
from fake_cuda import Error, FakeDriver, use_driver
from numpy.testing import assert_allclose
from support import NORMAL_START, normal_loglik

import mlefit as ml
from mlefit.backends import selection
from mlefit.backends.cuda import backend, device
from mlefit.backends.cuda.buffers import BufferPool

Y = np.random.default_rng(0).normal(size=(300, 20))


@pytest.fixture
def slow_host(monkeypatch):
    """Make "auto" prefer a GPU for the small batches here."""
    monkeypatch.setattr(selection, "_CORE_SECONDS", 1.0)
    monkeypatch.setattr(selection, "is_cpu_chosen", lambda: False)


def fit_normal(backend_name, y=Y):
    fits = ml.fit_many(normal_loglik, NORMAL_START, y, backend=backend_name)
    assert_allclose(fits.params["sigma"], y.std(axis=1), rtol=1e-7)
    return fits


def make_failing_driver(name, error):
    driver = FakeDriver()
    driver.failures[name] = error
    return driver


class MissingLibrary:
    CUdevice_attribute = None

    def cuInit(self, flags):
        raise RuntimeError("Failed to dlopen libcuda.so.1")


UNUSABLE_DRIVERS = {
    "cuda-bindings, of the extra": lambda: None,
    "driver is missing or too old": MissingLibrary,
    "DRIVER_MISMATCH": lambda: make_failing_driver(
        "cuInit", Error.CUDA_ERROR_SYSTEM_DRIVER_MISMATCH
    ),
    "compute capability 7.5": lambda: FakeDriver(capability=(6, 1)),
    "one fit needs .* bytes, and 100 are free": lambda: FakeDriver(memory_bytes=100),
    "OUT_OF_MEMORY": lambda: make_failing_driver(
        "cuDevicePrimaryCtxRetain", Error.CUDA_ERROR_OUT_OF_MEMORY
    ),
}


@pytest.mark.parametrize("message", UNUSABLE_DRIVERS)
def test_unusable_gpu_is_error_only_if_named(message, slow_host):
    with use_driver(UNUSABLE_DRIVERS[message]()):
        assert fit_normal("auto").backend == "llvm"
        with pytest.raises(ml.errors.BackendError, match=f"no usable GPU: .*{message}"):
            fit_normal("cuda")


@pytest.mark.parametrize(
    "name", ["cuModuleLoadData", "cuMemAlloc", "cuMemHostAlloc", "cuLaunchKernel"]
)
def test_failure_during_run_is_error_only_if_named(name, slow_host):
    with use_driver(make_failing_driver(name, Error.CUDA_ERROR_OUT_OF_MEMORY)):
        cause = f"{name} failed with CUDA_ERROR_OUT_OF_MEMORY"
        assert fit_normal("auto").path == f"fast, on the CPU after {cause}"
        with pytest.raises(ml.errors.BackendError, match=f"failed on GPU 0: {cause}"):
            fit_normal("cuda")


def test_auto_leaves_driver_alone_for_small_batch():
    with use_driver(FakeDriver()) as driver:
        assert fit_normal("auto").backend == "llvm"
    assert not driver.call_counts


def test_auto_divides_long_datasets_among_warps(slow_host):
    with use_driver(FakeDriver()) as driver:
        assert fit_normal("auto", Y.reshape(3, -1)).backend == "cuda"
    assert all(launch.team_size == 32 for _, launch in driver.launches)


def test_auto_keeps_to_cpu_that_user_has_chosen(monkeypatch):
    monkeypatch.setattr(selection, "_CORE_SECONDS", 1.0)
    with use_driver(FakeDriver()) as driver, jax.default_device("cpu"):
        assert fit_normal("auto").backend == "llvm"
    assert not driver.call_counts


def test_auto_weighs_float64_rate_of_gpu(slow_host, monkeypatch):
    monkeypatch.setattr(selection, "_LANE_SECONDS", 8 / selection.count_cores())
    for ratio, expected in [(2, "cuda"), (64, "llvm")]:
        with use_driver(FakeDriver(float64_ratio=ratio)):
            assert fit_normal("auto").backend == expected


def test_every_gpu_gets_chunks_and_shared_column_once(monkeypatch):
    monkeypatch.setattr(backend, "_MAX_CHUNK_SIZE", 50)
    x = np.linspace(1, 2, 20, dtype=float)
    data = {"x": ml.shared(x), "y": (100 + 10 * Y).astype(np.uint8)}
    with use_driver(FakeDriver(device_count=3)) as driver:
        fits = ml.fit_many(lambda b, d: -((d["y"] - b * d["x"]) ** 2), 0, data, backend="cuda")
    assert_allclose(fits.params, data["y"] @ x / (x @ x), rtol=1e-9)
    assert sorted(ordinal for ordinal, _ in driver.launches) == [0, 0, 1, 1, 2, 2]
    assert driver.uploaded_bytes.count(x.nbytes) == 3
    assert driver.uploaded_bytes.count(data["y"][:50].nbytes) == 6


def test_chunks_shrink_to_free_memory():
    y = np.tile(Y, (30, 1))
    with use_driver(FakeDriver(memory_bytes=y.nbytes * 2)) as driver:
        assert fit_normal("cuda", y).path == "fast"
    assert sum(launch.request_count for _, launch in driver.launches) == len(y)


def test_warm_fit_allocates_and_compiles_nothing():
    with use_driver(FakeDriver()) as driver:
        fit_normal("cuda")
        driver.call_counts.clear()
        fit_normal("cuda")
    assert driver.call_counts["cuLaunchKernel"] == 1
    assert not driver.call_counts.keys() & {"cuMemAlloc", "cuMemHostAlloc", "cuModuleLoadData"}


def test_view_keeps_buffer_from_reuse():
    with use_driver(FakeDriver()):
        (gpu,) = device.list_devices()
        with gpu.activate():
            view = gpu.pinned_memory.acquire(100).view()[10:].view(np.int16)
            address = view.ctypes.data - 10
            other = gpu.pinned_memory.acquire(100)
            assert other.address != address
            del view
            assert gpu.pinned_memory.acquire(90).address == address


def test_pool_frees_idle_buffers_beyond_its_limit():
    addresses, freed = iter(range(10)), []
    pool = BufferPool(lambda size: next(addresses), freed.append, 3 << 20)
    for size in (1 << 20, 2 << 20, 4 << 20):
        pool.acquire(size)
    assert not freed
    pool.acquire(8 << 20)
    assert (sorted(freed), pool.idle_bytes) == ([0, 1, 2], 8 << 20)
