"""Switches off our libraries' usage reports in this process, without touching any settings."""

import os
import sys


def silence_telemetry() -> None:
    """Must run before OpenVINO, NNCF or ONNX Runtime is imported."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    # None makes the import fail, upon which OpenVINO and NNCF take their own silent stubs.
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
