"""From a body and a fitted head to a checked model file: the steps that every export shares."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import onnx
from numpy.typing import NDArray

from bt_export.errors import ExportError
from bt_export.graph.compose import join
from bt_export.graph.selftest import self_tested
from bt_export.graph.verify import check_agreement, on_engines
from bt_export.heads.calibration import scores
from bt_export.heads.lowering import Head, lower
from bt_export.quantise.gate import Evidence, lower_precision
from bt_export.quantise.precision import PRECISIONS
from bt_runtime.model import FEATURES, PROBABILITIES, ModelInfo
from bt_runtime.support import atomic_write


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
    model = self_tested(graph, info)
    output.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(output) as stream:
        stream.write(model.data)
    return model.info
