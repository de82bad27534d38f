"""Keeps a GPU busy, for TensorRT and PyTorch alike.

The pipeline's threads decode and normalise blocks, and each then borrows a lane: a stream with its
own pinned and device buffers. While one lane computes, another copies its pixels in or its cells
out. A lane that gets the same shape again replays it as a CUDA graph, in a single launch.
"""

import math
import queue
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

from macs_deploy.core.runner import PIXELS
from macs_deploy.core.types import Array, Bytes
from macs_serving.runtimes.cuda import Buffer, Gpu, Stream

LANES = 3

T = TypeVar("T")

_driver = ThreadPoolExecutor(1)
"""One thread gives every program its orders. Allocating may wait for the whole GPU, which would
void another thread's capture, and PyTorch plans each convolution anew for each thread."""


class Layout(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Program(Protocol):
    """A graph, as one lane runs it on its stream."""

    def reshape(self, shape: tuple[int, ...]) -> dict[str, Layout]:
        """Get ready for pixels of `shape`, and say what the outputs will be."""

    def bind(self, addresses: dict[str, int]) -> None:
        """Where on the device the pixels and each output lie."""

    def enqueue(self) -> None: ...

    def capture(self) -> Callable[[], None]:
        """`enqueue` as a CUDA graph, which is good until the next `reshape`."""


class _Lane:
    def __init__(self, gpu: Gpu, open_program: Callable[[Stream], Program]) -> None:
        self._gpu, self._stream = gpu, Stream(gpu)
        self._program = self._order(open_program, self._stream)
        self._buffers: dict[str, Buffer] = {}
        self._layouts: dict[str, Layout] = {}
        self._shape: tuple[int, ...] | None = None
        self._replay: Callable[[], None] | None = None

    def run(self, pixels: Bytes) -> dict[str, Array]:
        self._gpu.use()
        # Forgotten until this call succeeds, so that a failure leaves nothing half set up in use.
        known, self._shape = self._shape == pixels.shape, None
        try:
            if not known:
                self._order(self._reshape, pixels.shape)
            elif self._replay is None:
                self._replay = self._order(self._program.capture)
            self._host(PIXELS)[:] = pixels
            self._stream.upload(self._buffers[PIXELS], pixels.size)
            if self._replay:
                self._replay()
            else:
                self._order(self._program.enqueue)
            for name, layout in self._layouts.items():
                if name != PIXELS:
                    self._stream.download(self._buffers[name], layout.size)
        finally:
            self._stream.wait()
        self._shape = pixels.shape
        return {name: self._host(name).copy() for name in self._layouts if name != PIXELS}

    def _reshape(self, shape: tuple[int, ...]) -> None:
        self._replay = None
        self._layouts = {PIXELS: Layout(shape, np.dtype(np.uint8))} | self._program.reshape(shape)
        for name, layout in self._layouts.items():
            if name not in self._buffers or len(self._buffers[name].host) < layout.size:
                self._buffers.pop(name, None)
                self._buffers[name] = Buffer(self._gpu, layout.size)
        self._program.bind({name: buffer.address for name, buffer in self._buffers.items()})

    def _order(self, function: Callable[..., T], *arguments: Any) -> T:
        def call() -> T:
            self._gpu.use()
            return function(*arguments)

        return _driver.submit(call).result()

    def _host(self, name: str) -> Array:
        layout = self._layouts[name]
        return self._buffers[name].host[: layout.size].view(layout.dtype).reshape(layout.shape)


class Feeder:
    """A runner that any number of threads may share."""

    def __init__(self, gpu: Gpu, open_program: Callable[[Stream], Program], threads: int) -> None:
        gpu.use()
        self._idle: queue.LifoQueue[_Lane] = queue.LifoQueue()
        for _ in range(min(LANES, threads)):
            self._idle.put(_Lane(gpu, open_program))

    def __call__(self, pixels: Bytes) -> dict[str, Array]:
        lane = self._idle.get()
        try:
            return lane.run(pixels)
        finally:
            self._idle.put(lane)
