"""Switch off the telemetry of onnxruntime and OpenVINO. Both read these settings once, as they load."""

import os
import sys


def silence_engines() -> None:
    """Call it before either is imported."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
    # Older OpenVINO ignores the variable, but every version uses a stub when this import fails.
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
