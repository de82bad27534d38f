"""ONNX Runtime."""

from collections.abc import Sequence
from pathlib import Path

import onnx
import onnxruntime as ort

from macs_deploy.core.errors import require
from macs_deploy.core.runner import PIXELS
from macs_deploy.core.types import Array, Bytes

ERRORS_ONLY = 3


class Runner:
    """Each call runs on its caller's thread."""

    def __init__(
        self, graph: Path, outputs: Sequence[str], threads: int, device: str = "cpu"
    ) -> None:
        ort.disable_telemetry_events()
        self._outputs = list(outputs)
        # A session computes all of its graph's outputs, whichever are fetched.
        whole = onnx.shape_inference.infer_shapes(onnx.load_from_string(graph.read_bytes()))
        wanted = onnx.utils.Extractor(whole).extract_model([PIXELS], self._outputs)
        options = ort.SessionOptions()
        options.intra_op_num_threads = 1
        options.log_severity_level = ERRORS_ONLY
        provider, settings = "CPUExecutionProvider", {}
        if device != "cpu":
            provider = "CUDAExecutionProvider"
            settings = {"device_id": device.partition(":")[2] or "0", "use_tf32": "0"}
        self._session = ort.InferenceSession(
            wanted.SerializeToString(), options, [(provider, settings)], enable_fallback=0
        )
        require(self._session.get_providers()[0] == provider, f"{provider} is not available.")

    def __call__(self, pixels: Bytes) -> dict[str, Array]:
        values = self._session.run(self._outputs, {PIXELS: pixels})
        return dict(zip(self._outputs, values, strict=True))
