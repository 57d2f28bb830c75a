"""From a volume to the model's input: the cut, slabs, the window and the crop."""

from bt_runtime.preprocess.prepared import Prepared, prepare
from bt_runtime.preprocess.slabs import Slabs, into_slabs
from bt_runtime.preprocess.slicing import Stack, cut, slicing_axis
from bt_runtime.preprocess.window import Crop, Window

__all__ = [
    "Crop",
    "Prepared",
    "Slabs",
    "Stack",
    "Window",
    "cut",
    "into_slabs",
    "prepare",
    "slabs",
    "slicing",
    "slicing_axis",
    "window",
]
