"""Networks, and every way in which they are trained."""

import macs_core  # noqa: F401  (switches off telemetry before any module here loads a library)
