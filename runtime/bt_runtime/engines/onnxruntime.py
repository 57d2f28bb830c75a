"""onnxruntime on the CPU."""

import numpy as np
import onnxruntime
from numpy.typing import NDArray

from bt_runtime.engines.base import Outputs, Settings
from bt_runtime.errors import UnavailableError
from bt_runtime.model import INPUT, Model


class OnnxRuntime:
    fixed_batch: int | None = None

    def __init__(self, model: Model, settings: Settings) -> None:
        if (settings.device or "CPU").upper() != "CPU":
            raise UnavailableError(f"onnxruntime runs on the CPU only, not on {settings.device}")
        self.batch_size = settings.batch_size or (1 if model.info.is_heavy else 16)
        self.streams = settings.threads if settings.mode == "throughput" else 1
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = settings.threads // self.streams
        options.add_session_config_entry("session.force_spinning_stop", "1")  # no CPU use between calls
        options.log_severity_level = 4  # errors arrive as exceptions
        self._session = onnxruntime.InferenceSession(model.data, options, providers=["CPUExecutionProvider"])
        self._session.disable_fallback()
        self._names = [output.name for output in self._session.get_outputs()]
        self.description = f"onnxruntime {onnxruntime.__version__} on CPU"

    def run(self, images: NDArray[np.uint8]) -> Outputs:
        return dict(zip(self._names, self._session.run(self._names, {INPUT: images}), strict=True))


load = OnnxRuntime
