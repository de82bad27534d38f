"""Runs any ONNX graph on the CPU, with OpenVINO. Every installation has this."""

import queue
import threading
from collections.abc import Sequence
from pathlib import Path

import openvino as ov
from openvino import opset13 as ops

from macs_core.errors import explained
from macs_core.models.graph import PIXELS, SCALING
from macs_core.types import Tensors, Triple

_first_call, _warm = threading.Lock(), threading.Event()


class CpuRunner:
    """`streams` calls run at once, and share `threads`. By default each call has one thread.

    If it is `scaled`, it takes the `SCALING` inputs too.
    """

    def __init__(
        self,
        graph: Path,
        outputs: Sequence[str],
        threads: int,
        streams: int = 0,
        scaled: bool = False,
    ) -> None:
        self._core, self._outputs, self._streams = ov.Core(), list(outputs), streams or threads
        with explained(f"openvino cannot read {graph.name}"):
            whole = self._core.read_model(graph.read_bytes())
        wanted = [whole.get_results()[whole.get_result_index(whole.output(n))] for n in outputs]
        (pixels,) = whole.get_parameters()
        self._model = ov.Model(wanted, [pixels, *(_scale(pixels) if scaled else [])])
        self._settings = {
            "NUM_STREAMS": self._streams,
            "INFERENCE_NUM_THREADS": threads,
            "ENABLE_HYPER_THREADING": True,
            "ENABLE_CPU_PINNING": False,  # Or jobs on one node would share its first cores.
            "INFERENCE_PRECISION_HINT": "f32",  # Or it is bfloat16, where the processor has that.
        }
        self._any_shape = self._compile(self._model)
        self._by_shape: dict[tuple[int, ...], queue.SimpleQueue[ov.InferRequest]] = {}
        self._expecting = threading.Lock()

    def expect(self, sizes: Sequence[Triple]) -> None:
        """With a fixed shape, OpenVINO fuses the head into one pass, and is a fifth quicker."""

        def compile_for(shape: tuple[int, ...]) -> "queue.SimpleQueue[ov.InferRequest]":
            fixed = self._model.clone()
            each = {port.any_name: [shape[0], 1, 1, 1] for port in fixed.inputs}
            fixed.reshape(each | {PIXELS: list(shape)})
            return self._compile(fixed)

        with self._expecting:
            shapes = [(count, 1, height, width) for count, height, width in sizes]
            self._by_shape = {s: self._by_shape.get(s) or compile_for(s) for s in shapes}

    def _compile(self, model: ov.Model) -> "queue.SimpleQueue[ov.InferRequest]":
        with explained("openvino cannot run the graph"):
            compiled = self._core.compile_model(model, "CPU", self._settings)
        idle: queue.SimpleQueue[ov.InferRequest] = queue.SimpleQueue()
        for _ in range(self._streams):
            idle.put(compiled.create_infer_request())
        return idle

    def __call__(self, inputs: Tensors) -> Tensors:
        # The bindings set up their NumPy tables on first use, and deadlock if two threads do.
        with _first_call:
            if not _warm.is_set():
                outputs = self._infer(inputs)
                _warm.set()
                return outputs
        return self._infer(inputs)

    def _infer(self, inputs: Tensors) -> Tensors:
        idle = self._by_shape.get(inputs[PIXELS].shape, self._any_shape)
        request = idle.get()
        try:
            request.start_async(inputs, share_inputs=True)
            request.wait()
            return {name: request.get_tensor(name).data.copy() for name in self._outputs}
        finally:
            idle.put(request)


def _scale(pixels: ov.Node) -> list[ov.Node]:
    """Puts the `SCALING` between the pixels and whatever reads them. Returns its two inputs."""
    readers = pixels.output(0).get_target_inputs()
    gain, offset = inputs = [ops.parameter([-1, 1, 1, 1], ov.Type.f32) for _ in SCALING]
    for parameter, name in zip(inputs, SCALING, strict=True):
        parameter.output(0).get_tensor().set_names({name})
    grey = ops.floor(ops.clamp(ops.convert(pixels, ov.Type.f32) * gain + offset, 0, 255))
    for reader in readers:
        reader.replace_source_output(grey.output(0))
    return inputs
