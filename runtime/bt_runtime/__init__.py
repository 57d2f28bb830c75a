"""Classify brain MRI with one ONNX graph. A research aid, not a medical device."""

from importlib import import_module
from typing import TYPE_CHECKING

from bt_runtime.errors import BtError, EngineError, ModelError
from bt_runtime.reasons import ReasonCode
from bt_runtime.support import silence_engines

__version__ = "0.2.0"
__all__ = [
    "BtError",
    "Classifier",
    "EngineError",
    "Lesion",
    "MeasuredLesion",
    "ModelError",
    "ReasonCode",
    "Result",
    "Status",
    "StudyResult",
]

silence_engines()  # in time, because engines are imported only when one is opened

if TYPE_CHECKING:
    from bt_runtime.classifier import Classifier
    from bt_runtime.decision import Lesion, MeasuredLesion, Result, Status, StudyResult
else:

    def __getattr__(name: str) -> object:
        """On first use, so that a command is ready for Ctrl-C before numpy and OpenCV load."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module("bt_runtime.classifier" if name == "Classifier" else "bt_runtime.decision"), name)
