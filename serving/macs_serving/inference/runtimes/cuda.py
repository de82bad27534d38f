"""The few calls that we make to the CUDA driver, with its status codes as exceptions."""

import ctypes
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
from cuda.bindings import driver

from macs_core.errors import MacsError
from macs_core.types import Array
from macs_serving.inference.runtimes.pieces import TooLarge


def _checked(result: tuple[Any, ...]) -> Any:
    status, *values = result
    if status == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise TooLarge("The GPU is out of memory.")
    if status != driver.CUresult.CUDA_SUCCESS:
        raise MacsError(f"The CUDA driver reports {status.name}.")
    return values[0] if values else None


class Gpu:
    """Uses the primary context, as TensorRT and PyTorch do, so all three share addresses."""

    def __init__(self, index: int) -> None:
        _checked(driver.cuInit(0))
        device = _checked(driver.cuDeviceGet(index))
        self._context = _checked(driver.cuDevicePrimaryCtxRetain(device))
        name = _checked(driver.cuDeviceGetName(256, device)).split(b"\0")[0].decode()
        memory = _checked(driver.cuDeviceTotalMem(device))  # Tells the parts of a split GPU apart.
        self.model = f"{name}, {memory / 2**30:.0f} GiB"

    def use(self) -> None:
        """Each thread must call this before any other call."""
        _checked(driver.cuCtxSetCurrent(self._context))

    def release_with(self, owner: object, release: Callable[[Any], object], handle: Any) -> None:
        use, context = driver.cuCtxSetCurrent, self._context

        def run() -> None:
            use(context)
            release(handle)

        weakref.finalize(owner, run).atexit = False


class Buffer:
    """Device memory, which the driver aligns to 256 bytes, and a pinned twin on the host."""

    def __init__(self, gpu: Gpu, size: int) -> None:
        self.address = int(_checked(driver.cuMemAlloc(size)))
        gpu.release_with(self, driver.cuMemFree, self.address)
        self.host_address = int(_checked(driver.cuMemAllocHost(size)))
        gpu.release_with(self, driver.cuMemFreeHost, self.host_address)
        self.host: Array = np.asarray((ctypes.c_uint8 * size).from_address(self.host_address))


class Stream:
    """Work on one stream runs in order, and overlaps with that on the others."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        flags = driver.CUstream_flags.CU_STREAM_NON_BLOCKING.value
        self._stream = _checked(driver.cuStreamCreate(flags))
        gpu.release_with(self, driver.cuStreamDestroy, self._stream)
        self.handle = int(self._stream)

    def upload(self, buffer: Buffer, size: int) -> None:
        _checked(driver.cuMemcpyHtoDAsync(buffer.address, buffer.host_address, size, self._stream))

    def download(self, buffer: Buffer, size: int) -> None:
        _checked(driver.cuMemcpyDtoHAsync(buffer.host_address, buffer.address, size, self._stream))

    def wait(self) -> None:
        _checked(driver.cuStreamSynchronize(self._stream))

    def capture(self, enqueue: Callable[[], None]) -> Callable[[], None]:
        """Record what `enqueue` puts on this stream as a CUDA graph, and return its launcher."""
        mode = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        _checked(driver.cuStreamBeginCapture(self._stream, mode))
        try:
            enqueue()
        finally:
            graph = _checked(driver.cuStreamEndCapture(self._stream))
        executable = _checked(driver.cuGraphInstantiate(graph, 0))
        _checked(driver.cuGraphDestroy(graph))

        def launch() -> None:
            _checked(driver.cuGraphLaunch(executable, self._stream))

        self._gpu.release_with(launch, driver.cuGraphExecDestroy, executable)
        return launch
