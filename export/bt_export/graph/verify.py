"""Run a graph as the runtime will, and compare it with the pipeline that it was made from."""

from typing import Any

import numpy as np
import onnx
import onnxruntime
from numpy.typing import NDArray

from bt_export.errors import ExportError
from bt_export.heads.lowering import Head
from bt_export.quantise.trial import check_survives
from bt_runtime import Classifier
from bt_runtime.engines import Outputs, installed
from bt_runtime.model import FEATURES, INPUT, PROBABILITIES, Model, ModelInfo, metadata_for, parse_model
from bt_runtime.support import usable_cores

_CPU_ENGINES = ("onnxruntime", "openvino")
_FEATURE_TOLERANCE = 1e-3
_PROBABILITY_TOLERANCE = 1e-3
_STEPPED_SHARE = 0.01  # of slices, where a tree's split or a neighbour's rank may fall the other way by rounding


def stamped(graph: onnx.ModelProto, info: ModelInfo) -> Model:
    """The model file's content, as the runtime reads it."""
    onnx.helper.set_model_props(graph, metadata_for(info, graph.graph.SerializeToString()))
    return parse_model(graph.SerializeToString(), info.name)


def classifiers(model: Model) -> dict[str, Classifier]:
    engines = [name for name in installed() if name in _CPU_ENGINES]
    if model.info.precision != "fp32":
        check_survives(model, engines)
    return {name: Classifier(model, name, allow_untrained=True) for name in engines}


def on_engines(graph: onnx.ModelProto, info: ModelInfo, images: NDArray[np.uint8]) -> dict[str, Outputs]:
    return {name: classifier.run(images) for name, classifier in classifiers(stamped(graph, info)).items()}


def session_for(graph: onnx.ModelProto, fused: bool = False) -> Any:
    """Without fusing, INT8 is worked out in floats, which no CPU saturates. With it, it is as the runtime has it."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = usable_cores()  # its default ignores affinity masks and quotas
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    if not fused:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(graph.SerializeToString(), options, providers=["CPUExecutionProvider"])


def run_exactly(graph: onnx.ModelProto, images: NDArray[np.uint8], fused: bool = False) -> Outputs:
    """All its outputs, from `session_for`."""
    session = session_for(graph, fused)
    parts = [session.run(None, {INPUT: images[start : start + 4]}) for start in range(0, len(images), 4)]
    return {out.name: np.concatenate(c) for out, c in zip(session.get_outputs(), zip(*parts, strict=True), strict=True)}


def check_agreement(found: dict[str, Outputs], expected: dict[str, NDArray[Any]], head: Head) -> None:
    """`expected` holds the source backbone's outputs.

    The head is checked on each engine's own features: among thousands of splits, some lie within their rounding.
    """
    for engine, outputs in found.items():
        for name, wanted in expected.items():
            error = np.abs(outputs[name] - wanted).max() / max(1, np.abs(wanted).max())
            if not error <= _FEATURE_TOLERANCE:
                raise ExportError(f"on {engine}, the graph's {name} are off by {error:.2g}; nothing was written")
        probabilities = head.predict_proba(outputs[FEATURES])
        off = ~(np.abs(outputs[PROBABILITIES] - probabilities).max(axis=1) <= _PROBABILITY_TOLERANCE)
        if off.sum() > _STEPPED_SHARE * len(off):
            raise ExportError(
                f"on {engine}, the graph's probabilities differ from the trained head's on {off.sum()} of "
                f"{len(off)} slices; nothing was written"
            )
