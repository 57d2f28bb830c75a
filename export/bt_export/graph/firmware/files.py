"""Write a firmware file with its metadata and its self-test. Nothing is written unless it agrees with Python."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import onnx
import onnxruntime
from numpy.typing import NDArray
from onnx import helper

from bt_export.errors import ExportError
from bt_export.graph.firmware.answers import labels
from bt_export.graph.firmware.frame import FRAME, frame_graph
from bt_export.graph.firmware.inputs import as_raw_file, inputs_for
from bt_export.graph.firmware.slicing import FAULTS
from bt_export.graph.firmware.whole import series_graph
from bt_runtime import Classifier, __version__
from bt_runtime.engines import Outputs
from bt_runtime.fit import fit
from bt_runtime.model import FEATURES, PROBABILITIES, Model, ModelInfo, firmware, load_model
from bt_runtime.phantom import head_phantom, head_volume
from bt_runtime.scans import RAS_TO_LPS
from bt_runtime.support import atomic_write

_FORMAT = 1
_SIDES, _ASPECTS = (16, 2048), (0.05, 20)
_CHECKED_FRAMES = 4
_MOST_MEAN_ERROR = 0.05  # grey levels
_MOST_PROBABILITY_ERROR = 0.02
_TEST_SIDE = 128
_MOST_CLASSES = 64  # as in bt_edge.h


def export_for_series(name: str, output: Path) -> None:
    """One file for any matrix, type and orientation. A generated series for the C example is written beside it."""
    model, classifier, example = _opened(name, output)
    info = model.info
    graph = series_graph(onnx.load_from_string(model.data), info, example)
    session = _session(graph)

    voxels, affine = head_volume(size=_TEST_SIDE, step_mm=8, lesion_mm=40)
    expected = classifier.predict_volume(voxels, affine).probabilities or dict.fromkeys(info.classes, math.nan)
    inputs = inputs_for(voxels, RAS_TO_LPS @ affine)
    (found,) = session.run([PROBABILITIES], inputs)
    if not np.allclose(found, list(expected.values()), atol=_MOST_PROBABILITY_ERROR, equal_nan=True):
        raise ExportError("the graph doesn't answer for a generated series as the runtime does; nothing was written")

    frame = _frame(0, (_TEST_SIDE, _TEST_SIDE), "uint8")
    fitted = fit(frame, info.input_size)
    assert fitted
    metadata = {
        firmware.FIRMWARE_KEY: str(_FORMAT),
        "sequences": "\n".join(info.sequences),
        "faults": "\n".join(FAULTS),
        "self_test": _self_test(info, classifier.run(fitted[0][None])[FEATURES][0]),
        "self_test_slice": " ".join(map(str, [_TEST_SIDE, *frame.ravel()])),
    }
    _write(Path(f"{output}.raw"), as_raw_file(inputs))
    _write(output, _stamped(graph, model, metadata, {"firmware_format": _FORMAT, "sequences": info.sequences}))


def export_for_frames(name: str, shape: tuple[int, int], dtype: str, aspect: float, output: Path) -> None:
    """The frame of its self-test is written beside it."""
    if not (_SIDES[0] <= min(shape) and max(shape) <= _SIDES[1] and _ASPECTS[0] <= aspect <= _ASPECTS[1]):
        raise ExportError(
            "expected a matrix of {} to {} pixels a side, and an aspect from {} to {}".format(*_SIDES, *_ASPECTS)
        )
    model, _, example = _opened(name, output)
    info = model.info
    graph = frame_graph(onnx.load_from_string(model.data), info, example, shape, dtype, aspect)
    session = _session(graph)

    frames = [_frame(seed, shape, dtype) for seed in range(_CHECKED_FRAMES)]
    for frame in frames:
        found, expected = session.run(["fitted"], {FRAME: frame})[0], fit(frame, info.input_size, aspect)
        if not expected or not np.abs(found[0].astype(int) - expected[0]).mean() <= _MOST_MEAN_ERROR:
            raise ExportError("the graph doesn't fit a frame as the runtime does; nothing was written")

    metadata = {"self_test": _self_test(info, session.run([FEATURES], {FRAME: frames[0]})[0][0])}
    facts = {"matrix": "{}x{}".format(*shape), "dtype": dtype, "aspect": aspect}
    _write(Path(f"{output}.raw"), frames[0].tobytes())
    _write(output, _stamped(graph, model, metadata, facts))


def _opened(name: str, output: Path) -> tuple[Model, Classifier, Outputs]:
    """With an example of its slice part's outputs."""
    model = load_model(name)
    classifier = Classifier(model, "onnxruntime", threads=1)  # refuses an untrained or broken file
    info = model.info
    if info.filters or info.input_height:
        raise ExportError(f"{info.name} has steps before its graph that no graph can hold; it needs the Python runtime")
    if len(info.classes) > _MOST_CLASSES or not all(name.isprintable() for name in (*info.classes, *info.sequences)):
        raise ExportError(f"{info.name} has the classes {info.classes}; expected up to {_MOST_CLASSES} printable names")
    if Path(model.source).resolve() in (output.resolve(), Path(f"{output}.raw").resolve()):
        raise ExportError(f"{model.source} is the model, and would be lost; give another --output")
    return model, classifier, classifier.run(np.zeros((1, *info.input_shape), np.uint8))


def _session(graph: onnx.ModelProto) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return onnxruntime.InferenceSession(graph.SerializeToString(), options, providers=["CPUExecutionProvider"])


def _frame(seed: int, shape: tuple[int, int], dtype: str) -> NDArray[Any]:
    phantom = cv2.resize(head_phantom(seed, lesion=seed % 2 == 0), shape[::-1], interpolation=cv2.INTER_AREA)
    return np.asarray(phantom.astype(int) * (1 if dtype == "uint8" else 13), dtype)


def _self_test(info: ModelInfo, features: NDArray[np.float32]) -> str:
    """The tolerance, a step, and every step'th feature."""
    test = info.self_test
    step, tolerance = (test.feature_step, test.feature_tolerance) if test else (1, math.inf)
    return " ".join(map(str, [tolerance, step, *features[::step]]))


def _stamped(graph: onnx.ModelProto, model: Model, metadata: Mapping[str, str], facts: Mapping[str, Any]) -> bytes:
    info = model.info
    of_model = {"name": info.name, "precision": info.precision, "release": __version__}
    shared = {
        "classes": "\n".join(labels(info)),
        firmware.SOURCE_KEY: model.checksum,
        firmware.FACTS_KEY: json.dumps({**of_model, **facts}),
    }
    helper.set_model_props(graph, {**metadata, **shared, firmware.CRC_KEY: "0" * firmware.CRC_DIGITS})
    return firmware.sealed(graph.SerializeToString())


def _write(path: Path, data: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(path) as stream:
        stream.write(data)
