"""Keeps a GPU busy, for TensorRT and PyTorch alike.

A job's threads decode and normalise blocks, and each then borrows a lane: a stream with its
own pinned and device buffers. While one lane computes, another copies its pixels in or its results
out. A lane that gets the same shape again replays it as a CUDA graph, in a single launch.
"""

import math
import queue
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

from macs_core.types import Array, Tensors
from macs_serving.inference.runtimes.cuda import Buffer, Gpu, Stream

LANES = 3
"""One each for copying in, computing and copying out."""

T = TypeVar("T")

_driver = ThreadPoolExecutor(1)
"""All programs are set up and captured on this one thread. An allocation on any other could spoil
a capture that is under way, and PyTorch would plan each convolution anew for each thread."""


class Layout(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


Layouts = dict[str, Layout]


class Program(Protocol):
    """A graph, as one lane runs it on its stream."""

    def reshape(self, inputs: Layouts) -> Layouts:
        """Get ready for such inputs, and say what the outputs will be."""

    def bind(self, addresses: dict[str, int]) -> None:
        """Where on the device each input and output lies."""

    def enqueue(self) -> None: ...

    def capture(self) -> Callable[[], None]:
        """`enqueue` as a CUDA graph, which is good until the next `reshape`."""


class _Lane:
    def __init__(self, gpu: Gpu, open_program: Callable[[Stream], Program]) -> None:
        self._gpu, self._stream = gpu, Stream(gpu)
        self._program = self._order(open_program, self._stream)
        self._buffers: dict[str, Buffer] = {}
        self._inputs: Layouts | None = None
        self._outputs: Layouts = {}
        self._replay: Callable[[], None] | None = None

    def run(self, inputs: Tensors) -> Tensors:
        self._gpu.use()
        layouts = {name: Layout(values.shape, values.dtype) for name, values in inputs.items()}
        # Forgotten until this call succeeds, so that a failure leaves nothing half set up in use.
        known, self._inputs = self._inputs == layouts, None
        try:
            if not known:
                self._order(self._reshape, layouts)
            elif self._replay is None:
                self._replay = self._order(self._program.capture)
            for name, layout in layouts.items():
                self._host(name, layout)[:] = inputs[name]
                self._stream.upload(self._buffers[name], layout.size)
            if self._replay:
                self._replay()
            else:
                self._order(self._program.enqueue)
            for name, layout in self._outputs.items():
                self._stream.download(self._buffers[name], layout.size)
        finally:
            self._stream.wait()
        self._inputs = layouts
        return {name: self._host(name, layout).copy() for name, layout in self._outputs.items()}

    def _reshape(self, inputs: Layouts) -> None:
        self._replay = None
        self._outputs = self._program.reshape(inputs)
        for name, layout in (inputs | self._outputs).items():
            if name not in self._buffers or len(self._buffers[name].host) < layout.size:
                self._buffers.pop(name, None)
                self._buffers[name] = Buffer(self._gpu, layout.size)
        self._program.bind({name: buffer.address for name, buffer in self._buffers.items()})

    def _order(self, function: Callable[..., T], *arguments: Any) -> T:
        def call() -> T:
            self._gpu.use()
            return function(*arguments)

        return _driver.submit(call).result()

    def _host(self, name: str, layout: Layout) -> Array:
        return self._buffers[name].host[: layout.size].view(layout.dtype).reshape(layout.shape)


class Lanes:
    """A runner that any number of threads may share."""

    def __init__(self, gpu: Gpu, open_program: Callable[[Stream], Program], threads: int) -> None:
        gpu.use()
        self._idle: queue.LifoQueue[_Lane] = queue.LifoQueue()
        for _ in range(min(LANES, threads)):
            self._idle.put(_Lane(gpu, open_program))

    def __call__(self, inputs: Tensors) -> Tensors:
        lane = self._idle.get()
        try:
            return lane.run(inputs)
        finally:
            self._idle.put(lane)
