"""Runtimes, the block pipeline, selection and reports."""

import macs_deploy  # noqa: F401  (silences telemetry before any module here loads a library)
