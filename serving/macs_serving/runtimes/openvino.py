"""OpenVINO on the CPU: the tuned path."""

import queue
import threading
from collections.abc import Sequence
from pathlib import Path

import openvino as ov

from macs_deploy.core.types import Array, Bytes

_first_call, _warm = threading.Lock(), threading.Event()


class Runner:
    """One single-threaded stream per caller, which beats sharing each block among the cores."""

    def __init__(self, graph: Path, outputs: Sequence[str], threads: int, device: str) -> None:
        self._core, self._outputs, self._threads = ov.Core(), list(outputs), threads
        whole = self._core.read_model(graph.read_bytes())
        wanted = [whole.get_results()[whole.get_result_index(whole.output(n))] for n in outputs]
        self._model = ov.Model(wanted, whole.get_parameters())
        self._settings = {
            "NUM_STREAMS": threads,
            "INFERENCE_NUM_THREADS": threads,
            "ENABLE_HYPER_THREADING": True,
            "ENABLE_CPU_PINNING": False,  # Or jobs on one node would share its first cores.
            "INFERENCE_PRECISION_HINT": "f32",  # Or it is bfloat16, where the processor has that.
        }
        self._any_shape = self._compile(self._model)
        self._by_shape: dict[tuple[int, ...], queue.SimpleQueue[ov.InferRequest]] = {}

    def expect(self, size: tuple[int, int]) -> None:
        """With a fixed shape, OpenVINO fuses the head into one pass and reuses more memory."""
        if (shape := (1, 1, *size)) not in self._by_shape:
            fixed = self._model.clone()
            fixed.reshape(list(shape))
            self._by_shape = {shape: self._compile(fixed)}

    def _compile(self, model: ov.Model) -> "queue.SimpleQueue[ov.InferRequest]":
        compiled = self._core.compile_model(model, "CPU", self._settings)
        idle: queue.SimpleQueue[ov.InferRequest] = queue.SimpleQueue()
        for _ in range(self._threads):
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
