"""Fused ONNX graphs, their precisions and their checks."""

import macs_deploy  # noqa: F401  (silences telemetry before any module here loads a library)
