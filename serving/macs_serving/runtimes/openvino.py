"""OpenVINO on the CPU: the tuned path."""

import queue
import threading
from collections.abc import Sequence
from pathlib import Path

import openvino as ov

from macs_deploy.core.types import Array, Bytes

_first_call, _warm = threading.Lock(), threading.Event()


class Runner:
    """By default each caller has a stream of one thread, which suits a narrow network best."""

    def __init__(
        self, graph: Path, outputs: Sequence[str], threads: int, device: str, streams: int = 0
    ) -> None:
        self._core, self._outputs, self._streams = ov.Core(), list(outputs), streams or threads
        whole = self._core.read_model(graph.read_bytes())
        wanted = [whole.get_results()[whole.get_result_index(whole.output(n))] for n in outputs]
        self._model = ov.Model(wanted, whole.get_parameters())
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

    def expect(self, sizes: Sequence[tuple[int, int]]) -> None:
        """With a fixed shape, OpenVINO fuses the head into one pass, and is a fifth quicker."""

        def compile_for(shape: tuple[int, ...]) -> "queue.SimpleQueue[ov.InferRequest]":
            fixed = self._model.clone()
            fixed.reshape(list(shape))
            return self._compile(fixed)

        with self._expecting:
            shapes = [(1, 1, *size) for size in sizes]
            self._by_shape = {s: self._by_shape.get(s) or compile_for(s) for s in shapes}

    def _compile(self, model: ov.Model) -> "queue.SimpleQueue[ov.InferRequest]":
        compiled = self._core.compile_model(model, "CPU", self._settings)
        idle: queue.SimpleQueue[ov.InferRequest] = queue.SimpleQueue()
        for _ in range(self._streams):
            idle.put(compiled.create_infer_request())
        return idle

    def __call__(self, pixels: Bytes) -> dict[str, Array]:
        # The bindings set up their NumPy tables on first use, and deadlock if two threads do.
        with _first_call:
            if not _warm.is_set():
                outputs = self._infer(pixels)
                _warm.set()
                return outputs
        return self._infer(pixels)

    def _infer(self, pixels: Bytes) -> dict[str, Array]:
        idle = self._by_shape.get(pixels.shape, self._any_shape)
        request = idle.get()
        try:
            request.start_async([pixels], share_inputs=True)
            request.wait()
            return {name: request.get_tensor(name).data.copy() for name in self._outputs}
        finally:
            idle.put(request)
