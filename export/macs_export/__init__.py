"""Writes model folders: fused ONNX graphs, their precisions and their checks."""

import macs_core  # noqa: F401  (switches off telemetry before any module here loads a library)
