"""Files for programs without Python, whose graph holds the preparation, the model and the decisions.

`files` writes the graph of `whole` or of `frame`. `tracing` and `arrays` turn NumPy-like code into ONNX. Most other
modules repeat a part of the runtime, which they name, and take their constants from there.
"""

from bt_export.graph.firmware.files import export_for_frames, export_for_series
from bt_export.graph.firmware.inputs import as_raw_file, inputs_for

__all__ = ["as_raw_file", "export_for_frames", "export_for_series", "inputs_for"]
