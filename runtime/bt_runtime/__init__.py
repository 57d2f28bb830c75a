"""Classify brain MRI with one ONNX graph. A research aid, not a medical device."""

from bt_runtime.classifier import Classifier
from bt_runtime.errors import BtError, EngineError, ModelError
from bt_runtime.privacy import silence_engines
from bt_runtime.results import Lesion, Result, Status

__version__ = "0.1.0"
__all__ = ["BtError", "Classifier", "EngineError", "Lesion", "ModelError", "Result", "Status"]

silence_engines()  # in time, because engines are imported only when one is opened
