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

    def __init__(
        self, graph: Path, outputs: Sequence[str], threads: int, device: str = "cpu"
    ) -> None:
        core = ov.Core()
        whole = core.read_model(graph.read_bytes())
        self._outputs = list(outputs)
        wanted = [whole.get_results()[whole.get_result_index(whole.output(n))] for n in outputs]
        settings = {
            "NUM_STREAMS": threads,
            "INFERENCE_NUM_THREADS": threads,
            "ENABLE_HYPER_THREADING": True,
            "ENABLE_CPU_PINNING": False,  # Or jobs on one node would share its first cores.
            "INFERENCE_PRECISION_HINT": "f32",  # Or it is bfloat16, where the processor has that.
        }
        compiled = core.compile_model(ov.Model(wanted, whole.get_parameters()), "CPU", settings)
        self._idle: queue.SimpleQueue[ov.InferRequest] = queue.SimpleQueue()
        for _ in range(threads):
            self._idle.put(compiled.create_infer_request())

    def __call__(self, pixels: Bytes) -> dict[str, Array]:
        # The bindings set up their NumPy tables on first use, and deadlock if two threads do.
        with _first_call:
            if not _warm.is_set():
                outputs = self._infer(pixels)
                _warm.set()
                return outputs
        return self._infer(pixels)

    def _infer(self, pixels: Bytes) -> dict[str, Array]:
        request = self._idle.get()
        try:
            request.start_async([pixels])
            request.wait()
            return {name: request.get_tensor(name).data.copy() for name in self._outputs}
        finally:
            self._idle.put(request)
