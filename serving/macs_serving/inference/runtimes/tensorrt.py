"""TensorRT 11."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import tensorrt as trt

from macs_core.errors import require
from macs_core.models.graph import PIXELS
from macs_core.progress import log
from macs_core.types import Tensors
from macs_serving.inference.runtimes.catalogue import Request, gpu_index
from macs_serving.inference.runtimes.cuda import Gpu, Stream
from macs_serving.inference.runtimes.lanes import Lanes, Layout, Layouts
from macs_serving.inference.runtimes.pieces import TooLarge
from macs_serving.inference.runtimes.subgraph import subgraph
from macs_serving.inference.runtimes.tensorrt_build import cached_engine, logger, profiles


class _Program:
    def __init__(self, engine: Any, outputs: Sequence[str], stream: Stream) -> None:
        self._engine, self._outputs, self._stream = engine, outputs, stream
        self._context = engine.create_execution_context()
        if self._context is None:
            raise TooLarge("The GPU has too little memory for this TensorRT engine.")

    def reshape(self, inputs: Layouts) -> Layouts:
        for name, (shape, _) in inputs.items():
            require(
                self._context.set_input_shape(name, shape), f"TensorRT refuses the shape {shape}."
            )
        return {
            name: Layout(
                tuple(self._context.get_tensor_shape(name)),
                np.dtype(trt.nptype(self._engine.get_tensor_dtype(name))),
            )
            for name in self._outputs
        }

    def bind(self, addresses: dict[str, int]) -> None:
        for name, address in addresses.items():
            require(self._context.set_tensor_address(name, address), f"TensorRT has no {name}.")

    def enqueue(self) -> None:
        require(self._context.execute_async_v3(self._stream.handle), "TensorRT failed to run.")

    def capture(self) -> Callable[[], None]:
        return self._stream.capture(self.enqueue)


class Runner:
    """Takes the largest engine that the GPU's memory allows."""

    def __init__(self, request: Request) -> None:
        outputs, threads = request.outputs, request.threads
        gpu, wanted = Gpu(gpu_index(request.choice.device)), subgraph(request.graph, outputs)
        gpu.use()
        self._runtime = trt.Runtime(logger(trt))
        load, choices = self._runtime.deserialize_cuda_engine, profiles(request.model.manifest)
        for profile in choices:
            try:
                engine = cached_engine(trt, wanted, profile, gpu.model, load)
                self._lanes = Lanes(gpu, partial(_Program, engine, outputs), threads)
                self._largest = profile.largest
                return
            except TooLarge as error:
                if profile is choices[-1]:
                    raise
                log.info("%s Trying smaller blocks.", error)

    def __call__(self, inputs: Tensors) -> Tensors:
        pixels, (height, width) = inputs[PIXELS], self._largest
        if pixels.shape[2] > height or pixels.shape[3] > width:
            raise TooLarge(f"The TensorRT engine takes at most {height} × {width} px.")
        return self._lanes(inputs)
