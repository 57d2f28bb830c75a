"""From a body and a fitted head to a checked model file: the steps that every export shares."""

import base64
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import onnx
from numpy.typing import NDArray

from bt_export.calibration import scores
from bt_export.errors import ExportError
from bt_export.gate import Evidence, lower_precision
from bt_export.graphs import join
from bt_export.heads.lowering import Head, lower
from bt_export.precision import PRECISIONS
from bt_export.verify import check_agreement, classifiers, on_engines, run_exactly, stamped
from bt_runtime.atomic import atomic_write
from bt_runtime.filters import filtered
from bt_runtime.fit import fit
from bt_runtime.model import FEATURES, PROBABILITIES, ModelInfo, SelfTest
from bt_runtime.phantom import head_phantom

# How far an engine's features may be from exact arithmetic. bfloat16 and saturated sums are well past these.
_TOLERANCES = {"fp32": 0.001, "fp16": 0.03, "int8": 0.1, "int8-symmetric": 0.15}
_SELF_TEST_IMAGES, _SELF_TEST_FEATURES = 4, 512


def checked_graph(
    body: onnx.ModelProto,
    head: Head,
    info: ModelInfo,
    evidence: Evidence,
    expected: dict[str, NDArray[Any]],
    refit: Callable[[onnx.ModelProto], Head] | None = None,
) -> tuple[onnx.ModelProto, dict[str, Any]]:
    """The graph in `info.precision`, and its scores. `expected` is the source backbone's validation outputs."""
    if info.precision not in PRECISIONS:
        raise ExportError(f"no precision {info.precision!r}; expected one of: {', '.join(PRECISIONS)}")
    width = expected[FEATURES].shape[1]
    graph = join(body, lower(head, width))
    found = on_engines(graph, info, evidence.validation)
    check_agreement(found, expected, head)
    reference = scores(found["onnxruntime"][PROBABILITIES], evidence.allowed, info.classes)
    if info.precision == "fp32":
        return graph, {"validation": reference}
    passed = lower_precision(body, head, info, evidence, reference, refit)
    record = {"validation": passed.record["engines"]["onnxruntime"], "precision_gate": passed.record}
    return join(passed.body, lower(passed.head, width)), record


def phantoms(info: ModelInfo, count: int) -> NDArray[np.uint8]:
    """Generated heads, as the graph's input."""
    fitted = (fit(head_phantom(seed, lesion=seed % 2 == 0), info.input_size) for seed in range(count))
    return np.array([filtered(one[0], info.filters, info.input_height) for one in fitted if one])


def write(graph: onnx.ModelProto, info: ModelInfo, output: Path) -> ModelInfo:
    """Add the self-test, pass it on every engine here, and only then write the file."""
    model = stamped(graph, replace(info, self_test=None if info.untrained else _self_test(graph, info)))
    classifiers(model)  # opening an engine runs the self-test
    output.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(output) as stream:
        stream.write(model.data)
    return model.info


def _self_test(graph: onnx.ModelProto, info: ModelInfo) -> SelfTest:
    # Generated, so that no training image travels in the model.
    images = phantoms(info, _SELF_TEST_IMAGES)
    exact = run_exactly(graph, images)
    packed = [base64.b64encode(cv2.imencode(".png", image)[1].tobytes()).decode() for image in images]
    step = exact[FEATURES].shape[1] // _SELF_TEST_FEATURES | 1  # odd, so as not to follow the rows of a flattened map
    features = exact[FEATURES][:, ::step].tolist()
    return SelfTest(packed, features, exact[PROBABILITIES].tolist(), _TOLERANCES[info.precision], step)
