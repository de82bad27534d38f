"""Jobs over whole volumes: the block engine, inference, scoring and their outputs."""

import macs_core  # noqa: F401  (switches off telemetry before any module here loads a library)
