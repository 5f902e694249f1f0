"""Leaving a GPU clean between jobs, whichever framework the job used."""

import ctypes
import gc
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple


class _Allocator(NamedTuple):
    allocated: Callable[[], int]
    held: Callable[[], int]
    drop_caches: Callable[[], object] = lambda: None
    free_pool: Callable[[], object] = lambda: None
    free_pinned: Callable[[], object] = lambda: None


class DeviceHygiene:
    """Imports no framework and creates no context, so it costs a job without CUDA nothing."""

    def __init__(self, device: int = 0) -> None:
        """Only a rank of a gang sees more than one device."""
        self._device = device
        # Loading the driver does not start it: until a framework does, every call just fails.
        self._driver: Any = None
        with suppress(OSError):
            self._driver = ctypes.CDLL("libcuda.so.1")

    def synchronize(self) -> str | None:
        """Wait for all of this process's device work. If it broke the context, name the error.

        CuPy, PyTorch and JAX all use the primary context, so one wait covers all their streams.
        """
        if not self._active():
            return None
        if jax := _jax_client():
            # JAX may hold work back on the host. A job's own errors were the job's to collect.
            for array in jax.live_arrays():
                with suppress(Exception):
                    array.block_until_ready()
        driver, context = self._driver, ctypes.c_void_p()
        status = driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), self._device)
        if not status:
            # The job may have run in another thread, where the context is current instead.
            status = driver.cuCtxPushCurrent_v2(context)
            if not status:
                status = driver.cuCtxSynchronize()
                driver.cuCtxPopCurrent_v2(ctypes.byref(context))
            driver.cuDevicePrimaryCtxRelease_v2(self._device)
        return self._error(status)

    def make_current(self) -> str | None:
        """Have every framework start on this device, in this thread. Names the error, if any.

        This alone creates a context: the CUDA runtime takes its device from the current one.
        """
        driver, context = self._driver, ctypes.c_void_p()
        if driver is None:
            return "there is no CUDA driver"
        return self._error(
            driver.cuInit(0)
            or driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), self._device)
            or driver.cuCtxSetCurrent(context)
        )

    def _error(self, status: int) -> str | None:
        if not status:
            return None
        name = ctypes.c_char_p()
        self._driver.cuGetErrorName(status, ctypes.byref(name))
        return name.value.decode() if name.value else f"CUDA error {status}"

    def release(self, expected: int = 0, spare: int = 0, keep_pinned: bool = False) -> int:
        """Return pooled memory to the driver, and count the bytes that frameworks still hold.

        JAX cannot give its pool back, so all of that counts. `expected` bytes are meant to stay.
        A pool keeps up to `spare` free bytes, since asking the driver again takes milliseconds.
        """
        allocators = self._allocators()
        # Freeing fails in a broken context; what stays held then shows in the count.
        for allocator in allocators:
            if allocator.allocated():
                with suppress(Exception):
                    allocator.drop_caches()
        # A collection takes tens of milliseconds once PyTorch is imported.
        if sum(allocator.allocated() for allocator in allocators) > expected:
            gc.collect()
        for allocator in allocators:
            with suppress(Exception):
                if not keep_pinned:
                    allocator.free_pinned()
                if allocator.held() - allocator.allocated() > spare:
                    allocator.free_pool()
        return sum(allocator.held() for allocator in allocators)

    def allocated(self) -> int:
        """Bytes in live arrays, and in library workspaces until `release` drops those."""
        return sum(allocator.allocated() for allocator in self._allocators())

    def _active(self) -> bool:
        if self._driver is None:
            return False
        flags, active = ctypes.c_uint(), ctypes.c_int()
        self._driver.cuDevicePrimaryCtxGetState(
            self._device, ctypes.byref(flags), ctypes.byref(active)
        )
        return bool(active.value)

    def _allocators(self) -> list[_Allocator]:
        # Without a context nothing is allocated, and asking a framework might create one.
        return [*_cupy(), *_torch(), *_jax()] if self._active() else []


def _cupy() -> Iterator[_Allocator]:
    cupy: Any = sys.modules.get("cupy")
    if not hasattr(cupy, "get_default_memory_pool"):  # Absent, or another thread is importing it.
        return
    pool = cupy.get_default_memory_pool()

    def drop_plans() -> None:
        if "cupy.cuda.cufft" in sys.modules:
            cupy.fft.config.get_plan_cache().clear()

    pinned = cupy.get_default_pinned_memory_pool()
    yield _Allocator(
        pool.used_bytes, pool.total_bytes, drop_plans, pool.free_all_blocks, pinned.free_all_blocks
    )


def _torch() -> Iterator[_Allocator]:
    cuda: Any = sys.modules.get("torch.cuda")
    if not hasattr(cuda, "memory_reserved") or not cuda.is_initialized():
        return

    def drop_workspaces() -> None:
        # Every matrix product leaves one allocated, and no public call frees it.
        sys.modules["torch"]._C._cuda_clearCublasWorkspaces()

    yield _Allocator(cuda.memory_allocated, cuda.memory_reserved, drop_workspaces, cuda.empty_cache)


def _jax() -> Iterator[_Allocator]:
    client = _jax_client()
    if client is None:
        return

    def statistic(name: str) -> int:
        return int((client.local_devices()[0].memory_stats() or {}).get(name, 0))

    def allocated() -> int:
        return statistic("bytes_in_use") or sum(array.nbytes for array in client.live_arrays())

    yield _Allocator(allocated, lambda: statistic("pool_bytes") or allocated())


def _jax_client() -> Any:
    # JAX's public calls would start its backend, which takes most of the GPU.
    return getattr(sys.modules.get("jax._src.xla_bridge"), "_backends", {}).get("cuda")
