"""ONNX Runtime."""

import sys
from contextlib import redirect_stdout

import onnxruntime as ort

from macs_core.errors import MacsError, explained, require
from macs_core.types import Tensors
from macs_serving.inference.runtimes.catalogue import Request, gpu_index
from macs_serving.inference.runtimes.pieces import TooLarge
from macs_serving.inference.runtimes.subgraph import subgraph

ERRORS_ONLY = 3


class Runner:
    """Each call runs on its caller's thread."""

    def __init__(self, request: Request) -> None:
        ort.disable_telemetry_events()
        self._outputs, device = list(request.outputs), request.choice.device
        options = ort.SessionOptions()
        options.intra_op_num_threads = 1
        options.log_severity_level = ERRORS_ONLY
        provider, settings = "CPUExecutionProvider", {}
        if device != "cpu":
            provider = "CUDAExecutionProvider"
            settings = {"device_id": str(gpu_index(device)), "use_tf32": "0"}
            with redirect_stdout(sys.stderr):  # It prints its failures.
                ort.preload_dlls()
        graph, providers = subgraph(request.graph, request.outputs), [(provider, settings)]
        with explained(f"Cannot run {request.choice}"):
            self._session = ort.InferenceSession(graph, options, providers, enable_fallback=0)
        # Single nodes may still run on the CPU, as the shape arithmetic of an imported graph does.
        require(self._session.get_providers()[0] == provider, f"{provider} is not available.")

    def __call__(self, inputs: Tensors) -> Tensors:
        try:
            values = self._session.run(self._outputs, inputs)
        except Exception as error:  # Its errors have no common type.
            if "Failed to allocate memory" in str(error):
                raise TooLarge("ONNX Runtime is out of memory.") from error
            raise MacsError(f"ONNX Runtime failed: {error}") from error
        return dict(zip(self._outputs, values, strict=True))
