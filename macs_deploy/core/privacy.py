"""Switches off our libraries' usage reports in this process, without touching any settings."""

import os
import sys


def silence_telemetry() -> None:
    """Must run before OpenVINO, NNCF, ONNX Runtime or Ray is imported."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    # None makes the import fail, upon which OpenVINO and NNCF take their own silent stubs.
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
