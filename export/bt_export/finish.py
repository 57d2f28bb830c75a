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
from bt_runtime.engines import selftest
from bt_runtime.fit import fit
from bt_runtime.model import FEATURES, PROBABILITIES, ModelInfo, SelfTest
from bt_runtime.phantom import head_phantom

# How far an engine's features may be from exact arithmetic. bfloat16 and saturated sums are well past these.
_TOLERANCES = {"fp32": 0.001, "fp16": 0.03, "int8": 0.1, "int8-symmetric": 0.15}
_SELF_TEST_IMAGES = 4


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


def write(graph: onnx.ModelProto, info: ModelInfo, output: Path) -> ModelInfo:
    """Add the self-test, pass it on every engine here, and only then write the file."""
    # Generated, so that no training image travels in the model.
    fitted = (fit(head_phantom(seed, lesion=seed % 2 == 0), info.input_size) for seed in range(_SELF_TEST_IMAGES))
    images = np.array([one[0] for one in fitted if one])
    exact = run_exactly(graph, images)
    packed = [base64.b64encode(cv2.imencode(".png", image)[1].tobytes()).decode() for image in images]
    test = SelfTest(packed, exact[FEATURES].tolist(), exact[PROBABILITIES].tolist(), _TOLERANCES[info.precision])
    model = stamped(graph, replace(info, self_test=test))
    for classifier in classifiers(model).values():
        selftest.check(classifier.engine, test)
    output.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(output) as stream:
        stream.write(model.data)
    return model.info
