"""The training side of bt-edge: from labelled scans to one ONNX file."""

import os

import bt_runtime  # noqa: F401 - silences the engines before anything here loads one

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
