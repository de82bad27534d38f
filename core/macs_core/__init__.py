"""What every stage stands on: volumes, their preparation, labels, models and runs.

Importing this switches off our libraries' usage reports, in this process only. It has to happen
before OpenVINO, NNCF, ONNX Runtime or Ray is imported, so each of our packages imports it first.
"""

import os
import sys

__version__ = "0.1.0"

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
# None makes the import fail, upon which OpenVINO and NNCF take their own silent stubs.
sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
