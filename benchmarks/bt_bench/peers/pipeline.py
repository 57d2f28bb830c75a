"""The stock pipeline: OpenCV decodes, libraries preprocess one channel, an engine runs, scikit-learn answers."""

import json
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import pywt
import sklearn
from numpy.typing import NDArray
from skimage import feature
from skimage.filters import gabor_kernel
from threadpoolctl import threadpool_limits

from bt_bench.case import Case
from bt_runtime.errors import BtError
from bt_runtime.filters import filtered
from bt_runtime.support import usable_cores

Image = NDArray[Any]
Run = Callable[[Image], Any]

_GABOR = [gabor_kernel(frequency, np.pi * n / 4).real.astype(np.float32) for frequency in (0.25, 0.4) for n in range(4)]
_STEPS: dict[str, Callable[[Image, dict[str, Any]], Image]] = {
    "amplify": lambda x, given: np.clip(
        x + given["gain"] * (x - np.mean([cv2.GaussianBlur(x, (0, 0), s) for s in given["sigmas"]], axis=0)), 0, 1
    ),
    "gamma": lambda x, given: cv2.pow(x, given["gamma"]),
    "denoise": lambda x, _: x,  # with the networks
    "min-max": lambda x, _: cv2.normalize(x, np.empty_like(x), 0, 1, cv2.NORM_MINMAX),
    "closing": lambda x, _: cv2.morphologyEx(x, cv2.MORPH_CLOSE, np.ones((3, 3), np.uint8)),
}
_MAPS: dict[str, Run] = {
    "hog": lambda x: feature.hog(x, cells_per_block=(1, 1), visualize=True)[1],
    "lbp": lambda x: feature.local_binary_pattern((x * 255).astype(np.uint8), 8, 1) / 255,
    "gabor": lambda x: np.abs([cv2.filter2D(x, -1, kernel) for kernel in _GABOR]).max(axis=0),
    "wavelet": lambda x: np.linalg.norm(pywt.dwt2(x, "haar")[1], axis=0).repeat(2, 0).repeat(2, 1),
}


class Pipeline:
    def __init__(self, case: Case) -> None:
        folder = Path(case.model)
        self._recipe = recipe = json.loads((folder / "recipe.json").read_text())
        self._head = pickle.loads((folder / "head.pickle").read_bytes())
        self._size = recipe["network"]["size"], recipe["network"]["height"] or recipe["network"]["size"]
        shape = [case.batch_size, 1 + len(recipe["network"]["maps"]), *self._size[::-1]]
        # Idle threads of OpenCV and of the head's libraries would spin against the engine's, and slow the peer down.
        cv2.setNumThreads(0)
        threadpool_limits(1)
        sklearn.set_config(assume_finite=True)
        threads = case.threads or usable_cores()  # the engines' own defaults ignore affinity masks and quotas
        self._run, self.engine = _ENGINES[case.backend](folder, shape, threads), f"{case.backend}, plain"

    def predict(self, files: list[str]) -> int:
        batch = np.array(list(map(self._preprocessed, files)), np.float32)
        features = self._run(batch)
        if self._recipe["features"]["texture"]:
            features = np.hstack([features, np.array([_texture(image[0]) for image in batch], np.float32)])
        return len(self._head.predict_proba(features))

    def _preprocessed(self, file: str) -> list[Image]:
        enhancement = self._recipe["enhancement"]
        if (pixels := cv2.imread(file, cv2.IMREAD_GRAYSCALE)) is None:
            raise BtError("the stock pipeline reads only JPEG, PNG, TIFF and BMP")
        image = filtered(cv2.resize(pixels, self._size), enhancement["filters"], None) * np.float32(1 / 255)
        for name in enhancement["steps"]:
            image = _STEPS[name](image, enhancement)
        return [image, *(_MAPS[name](image) for name in self._recipe["network"]["maps"])]


def _texture(image: Image) -> list[float]:
    matrix = feature.graycomatrix(np.minimum(image * 8, 7).astype(np.uint8), [1], [0], 8, normed=True)
    names = (
        "contrast",
        "dissimilarity",
        "homogeneity",
        "ASM",
        "energy",
        "correlation",
        "mean",
        "variance",
        "std",
        "entropy",
    )
    return [feature.graycoprops(matrix, name).item() for name in names]


def _onnxruntime(folder: Path, _shape: list[Any], threads: int) -> Run:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(folder / "network.onnx", options, providers=["CPUExecutionProvider"])
    name = session.get_inputs()[0].name
    return lambda batch: session.run(None, {name: batch})[0]


def _openvino(folder: Path, shape: list[Any], threads: int) -> Run:
    import openvino

    graph = (core := openvino.Core()).read_model(folder / "network.onnx")
    graph.reshape(shape)
    compiled = core.compile_model(graph, "CPU", {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": threads})
    return lambda batch: compiled(batch)[0]


def _torch(folder: Path, _shape: list[Any], threads: int) -> Run:
    import torch

    network = torch.load(folder / "network.pt", weights_only=False).to(memory_format=torch.channels_last)
    torch.set_num_threads(threads)
    return torch.inference_mode()(lambda batch: network(torch.from_numpy(batch)).numpy())


_ENGINES = {"onnxruntime": _onnxruntime, "openvino": _openvino, "torch": _torch}
