"""A PyTorch module as a program for the CUDA `lanes`.

It is not compiled. The host is the limit already, and `torch.compile` starts slowly and, in
PyTorch 2.11, fails on this module when its height and width are free.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn

from macs_serving.inference.runtimes.cuda import Gpu, Stream
from macs_serving.inference.runtimes.lanes import Lanes, Layout, Layouts

Graphs = dict[int, dict[object, torch.cuda.CUDAGraph]]
"""By stream. Those of one stream never run together, and so share their memory."""


class _ConvRelu(nn.Module):
    """cuDNN adds the bias and clips as it writes, which saves two passes over the result."""

    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__()
        self.conv = conv

    def forward(self, x: Tensor) -> Tensor:
        c = self.conv
        assert not isinstance(c.padding, str)
        return torch.cudnn_convolution_relu(
            x, c.weight, c.bias, c.stride, c.padding, c.dilation, c.groups
        )


def fuse_relus(module: fx.GraphModule) -> None:
    layers = dict(module.named_modules())
    for node in list(module.graph.find_nodes(op="call_module")):
        layer, (user, *others) = layers[str(node.target)], node.users
        if (
            isinstance(layer, nn.Conv2d)
            and not others
            and isinstance(layers.get(user.target), nn.ReLU)
        ):
            module.set_submodule(str(node.target), _ConvRelu(layer))
            module.set_submodule(str(user.target), nn.Identity())


def open_lanes(module: fx.GraphModule, index: int, threads: int) -> Lanes:
    fuse_relus(module)
    torch.cuda.synchronize(index)  # The lanes' streams would not wait for the weights to arrive.
    graphs: Graphs = {}
    return Lanes(Gpu(index), partial(_Program, module, index, graphs), threads)


class _Program:
    def __init__(self, module: nn.Module, index: int, graphs: Graphs, stream: Stream) -> None:
        self._module, self._device, self._graphs = module, torch.device("cuda", index), graphs
        self._stream = torch.cuda.ExternalStream(stream.handle, self._device)
        self._known: dict[object, Layouts] = {}

    def _forward(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        # TF32 would round the float32 head.
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            return dict(self._module.forward(**{name: tensors[name] for name in self._inputs}))

    @contextmanager
    def _making_room(self) -> Iterator[None]:
        """If the memory runs out, smaller blocks come next and need what the graphs hold. No graph
        may be freed during a capture, so this must enclose the whole of one."""
        try:
            with torch.cuda.stream(self._stream):
                yield
        except torch.OutOfMemoryError:
            self._graphs.clear()
            raise

    def reshape(self, inputs: Layouts) -> Layouts:
        self._inputs, key = inputs, tuple(inputs.items())
        if key not in self._known:
            with self._making_room():
                blanks = {name: torch.tensor(np.zeros(*layout)) for name, layout in inputs.items()}
                outputs = self._forward({name: t.to(self._device) for name, t in blanks.items()})
            self._known[key] = {
                name: Layout(tuple(value.shape), np.dtype(str(value.dtype).removeprefix("torch.")))
                for name, value in outputs.items()
            }
        self._layouts = inputs | self._known[key]
        return self._known[key]

    def bind(self, addresses: dict[str, int]) -> None:
        self._tensors = {name: self._at(addresses[name], *v) for name, v in self._layouts.items()}

    def _at(self, address: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Tensor:
        interface = {"data": (address, False), "shape": shape, "typestr": dtype.str, "version": 2}
        memory = SimpleNamespace(__cuda_array_interface__=interface)
        return torch.as_tensor(memory, device=self._device)

    def enqueue(self) -> None:
        with self._making_room():
            self._compute()

    def _compute(self) -> None:
        for name, value in self._forward(self._tensors).items():
            self._tensors[name].copy_(value)

    def capture(self) -> Callable[[], None]:
        """Each graph is kept, since a section's blocks come round in the same few shapes."""
        key = *self._inputs.values(), *(t.data_ptr() for t in self._tensors.values())
        graphs = self._graphs.setdefault(self._stream.cuda_stream, {})
        if key not in graphs:
            torch.cuda.empty_cache()  # A graph cannot use what is cached, nor free it once begun.
            # PyTorch's own capture, because its allocator has to set the graph's memory aside.
            graph, pool = torch.cuda.CUDAGraph(), next((g.pool() for g in graphs.values()), None)
            with self._making_room():
                graph.capture_begin(pool, capture_error_mode="thread_local")
                try:
                    self._compute()
                finally:
                    graph.capture_end()
            graphs[key] = graph
        return partial(self._replay, graphs[key])

    def _replay(self, graph: torch.cuda.CUDAGraph) -> None:
        with torch.cuda.stream(self._stream):
            graph.replay()
