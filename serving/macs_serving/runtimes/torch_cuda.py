"""A compiled PyTorch module as a program of the CUDA feeder."""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from macs_deploy.core.runner import PIXELS
from macs_serving.runtimes.cuda import Gpu, Stream
from macs_serving.runtimes.feeder import Feeder, Layout

Forward = Callable[[Tensor], dict[str, Tensor]]


def compiled(module: nn.Module, **options: Any) -> Forward:
    """One compilation serves every height and width."""
    forward = torch.compile(module, fullgraph=True, **options)

    def run(pixels: Tensor) -> dict[str, Tensor]:
        torch._dynamo.maybe_mark_dynamic(pixels, [2, 3])
        outputs: dict[str, Tensor] = forward(pixels)
        return outputs

    return run


def open_feeder(module: nn.Module, index: int, threads: int) -> Feeder:
    torch.backends.cudnn.allow_tf32 = False  # It would round the float32 head.
    torch.cuda.synchronize(index)  # The lanes' streams would not wait for the weights to arrive.
    return Feeder(Gpu(index), partial(_Program, compiled(module), index), threads)


class _Program:
    def __init__(self, forward: Forward, index: int, stream: Stream) -> None:
        self._forward, self._device = forward, torch.device("cuda", index)
        self._stream = torch.cuda.ExternalStream(stream.handle, self._device)
        self._known: dict[tuple[int, ...], dict[str, Layout]] = {}

    def reshape(self, shape: tuple[int, ...]) -> dict[str, Layout]:
        if shape not in self._known:
            with torch.cuda.stream(self._stream):
                outputs = self._forward(torch.zeros(shape, dtype=torch.uint8, device=self._device))
            self._known[shape] = {
                name: Layout(tuple(value.shape), np.dtype(str(value.dtype).removeprefix("torch.")))
                for name, value in outputs.items()
            }
        self._layouts = {PIXELS: Layout(shape, np.dtype(np.uint8))} | self._known[shape]
        return self._known[shape]

    def bind(self, addresses: dict[str, int]) -> None:
        self._tensors = {name: self._at(addresses[name], *v) for name, v in self._layouts.items()}

    def _at(self, address: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Tensor:
        interface = {"data": (address, False), "shape": shape, "typestr": dtype.str, "version": 2}
        memory = SimpleNamespace(__cuda_array_interface__=interface)
        return torch.as_tensor(memory, device=self._device)

    def enqueue(self) -> None:
        with torch.cuda.stream(self._stream):
            for name, value in self._forward(self._tensors[PIXELS]).items():
                self._tensors[name].copy_(value)

    def capture(self) -> Callable[[], None]:
        # PyTorch's own capture, because its allocator has to set the graph's memory aside.
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local"):
            self.enqueue()

        def launch() -> None:
            with torch.cuda.stream(self._stream):
                graph.replay()

        return launch
