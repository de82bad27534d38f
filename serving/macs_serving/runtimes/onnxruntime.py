"""ONNX Runtime."""

import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path

import onnxruntime as ort

from macs_deploy.core.errors import require
from macs_deploy.core.runner import PIXELS
from macs_deploy.core.types import Array, Bytes
from macs_serving.runtimes.catalogue import gpu_index
from macs_serving.runtimes.pieces import TooLarge
from macs_serving.runtimes.subgraph import subgraph

ERRORS_ONLY = 3


class Runner:
    """Each call runs on its caller's thread."""

    def __init__(
        self, graph: Path, outputs: Sequence[str], threads: int, device: str = "cpu"
    ) -> None:
        ort.disable_telemetry_events()
        self._outputs = list(outputs)
        options = ort.SessionOptions()
        options.intra_op_num_threads = 1
        options.log_severity_level = ERRORS_ONLY
        provider, settings = "CPUExecutionProvider", {}
        if device != "cpu":
            provider = "CUDAExecutionProvider"
            settings = {"device_id": str(gpu_index(device)), "use_tf32": "0"}
            options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
            with redirect_stdout(sys.stderr):  # It prints its failures.
                ort.preload_dlls()
        self._session = ort.InferenceSession(
            subgraph(graph, outputs), options, [(provider, settings)], enable_fallback=0
        )
        require(self._session.get_providers()[0] == provider, f"{provider} is not available.")

    def __call__(self, pixels: Bytes) -> dict[str, Array]:
        try:
            values = self._session.run(self._outputs, {PIXELS: pixels})
        except Exception as error:
            if "Failed to allocate memory" in str(error):  # It has no type of its own.
                raise TooLarge("ONNX Runtime is out of memory.") from error
            raise
        return dict(zip(self._outputs, values, strict=True))
