"""The peer: EfficientNet-B0 at 224 px in FP32, on plain onnxruntime, with OpenCV decoding."""

from pathlib import Path
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from bt_runtime.errors import BtError, missing_extra

NAME, _SIZE = "efficientnet_b0", 224


def export_peer(path: Path) -> None:
    """With random weights, which take as long as trained ones and need no download."""
    try:
        import timm
        import torch

        from bt_export.graphs import from_torch
    except ImportError as error:
        raise BtError(missing_extra(f"{error.name}, which builds the peer,", "export")) from error
    network = timm.create_model(NAME, num_classes=4)
    example = torch.rand(2, 3, _SIZE, _SIZE)
    torch.optim.swa_utils.update_bn([example], network)  # or activations fade to denormal numbers, which are slow
    path.write_bytes(from_torch(torch.nn.Sequential(network, torch.nn.Softmax(1)), example, ["p"]).SerializeToString())


class Peer:
    def __init__(self, model: str, threads: int | None) -> None:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads or 0
        self._session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
        self._input = self._session.get_inputs()[0].name
        cv2.setNumThreads(0)  # its threads would fight onnxruntime's, and slow the peer down

    def predict(self, files: list[str]) -> NDArray[Any]:
        images: list[Any] = [cv2.imread(file) for file in files]
        batch = cv2.dnn.blobFromImages(images, 1 / 58, (_SIZE, _SIZE), (124, 116, 104), swapRB=True)
        return np.asarray(self._session.run(None, {self._input: batch})[0].argmax(axis=1))
