"""A file for programs without Python: a raw frame goes in, and the label and the status come out."""

import math
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import onnx
import onnxruntime
import torch
from numpy.typing import NDArray
from onnx import compose, helper, numpy_helper

from bt_export.errors import ExportError
from bt_export.graph.compose import from_torch
from bt_export.heads.lowering import IR_VERSION, OPSET
from bt_export.steps.fit import Fit
from bt_runtime import Classifier
from bt_runtime.decision import ANY_TUMOUR, MORE_LIKELY_THAN_NOT, least_for_type, slice_thresholds
from bt_runtime.fit import fit
from bt_runtime.model import BRAIN_SCORE, FEATURES, INPUT, PROBABILITIES, SEQUENCE_PROBABILITIES, ModelInfo, load_model
from bt_runtime.phantom import head_phantom
from bt_runtime.support import atomic_write

FRAME, LABEL, STATUS = "frame", "label", "status"
STATUSES = ("ok", "uncertain", "rejected")
_SIDES, _ASPECTS = (16, 2048), (0.05, 20)
_CHECKED_FRAMES = 4
_MOST_MEAN_ERROR = 0.05  # grey levels
_Step = tuple[str, list[str], str, dict[str, Any]]  # an operator, its inputs, its output and its attributes


def export_firmware(name: str, shape: tuple[int, int], dtype: str, aspect: float, output: Path) -> None:
    """Nothing is written unless the graph fits generated frames as the host does."""
    model = load_model(name)
    info = Classifier(model, "onnxruntime").info  # refuses an untrained or broken file
    if info.filters or info.input_height:
        raise ExportError(f"{info.name} has steps before its graph that no graph can hold; it needs the Python runtime")
    if not (_SIDES[0] <= min(shape) and max(shape) <= _SIDES[1] and _ASPECTS[0] <= aspect <= _ASPECTS[1]):
        raise ExportError(
            "expected a matrix of {} to {} pixels a side, and an aspect from {} to {}".format(*_SIDES, *_ASPECTS)
        )
    if output.resolve() == Path(model.source).resolve():
        raise ExportError(f"{output} is the model, and would be lost; give another --output")
    frames = [_frame(seed, shape, dtype) for seed in range(_CHECKED_FRAMES)]
    fitting = from_torch(
        Fit(shape, info.input_size, aspect), torch.from_numpy(frames[0]), ["fitted", "blank"], dynamic=False
    )
    graph = _joined(fitting, onnx.load_from_string(model.data), info)
    session = onnxruntime.InferenceSession(graph.SerializeToString(), providers=["CPUExecutionProvider"])
    for frame in frames:
        found, expected = session.run(["fitted"], {FRAME: frame})[0], fit(frame, info.input_size, aspect)
        if not expected or not np.abs(found[0].astype(int) - expected[0]).mean() <= _MOST_MEAN_ERROR:
            raise ExportError("the graph doesn't fit a frame as the runtime does; nothing was written")
    (features,) = session.run([FEATURES], {FRAME: frames[0]})
    test = info.self_test
    step, tolerance = (test.feature_step, test.feature_tolerance) if test else (1, math.inf)
    stored = " ".join(map(str, [tolerance, step, *features[0, ::step]]))
    helper.set_model_props(
        graph, {"classes": "\n".join(_labels(info)), "source_checksum": model.checksum, "self_test": stored}
    )
    output.parent.mkdir(parents=True, exist_ok=True)
    for path, data in ((Path(f"{output}.raw"), frames[0].tobytes()), (output, graph.SerializeToString())):
        with atomic_write(path) as stream:
            stream.write(data)


def _frame(seed: int, shape: tuple[int, int], dtype: str) -> NDArray[np.generic]:
    phantom = cv2.resize(head_phantom(seed, lesion=seed % 2 == 0), shape[::-1], interpolation=cv2.INTER_AREA)
    return np.asarray(phantom.astype(int) * (1 if dtype == "uint8" else 13), dtype)


def _labels(info: ModelInfo) -> tuple[str, ...]:
    """The classes, and then `tumor` if it is not one of them."""
    return tuple(dict.fromkeys((*info.classes, ANY_TUMOUR))) if info.background else info.classes


def _labelling(info: ModelInfo) -> tuple[dict[str, NDArray[Any]], list[_Step]]:
    """The constants and the steps that give `best`, the label, and whether it is `doubted`."""
    needed = slice_thresholds(info)
    constants = {
        "classes_axis": np.array([1]),
        "is_type": np.array([name != info.background for name in info.classes], np.float32),
        "for_tumour": np.array([needed.confidence], np.float32),
    }
    steps: list[_Step] = [
        ("Mul", [PROBABILITIES, "is_type"], "of_types", {}),
        ("ArgMax", ["of_types"], "best_type" if info.background else "best", {"axis": 1, "keepdims": 0}),
        ("ReduceMax", ["of_types", "classes_axis"], "of_type", {"keepdims": 0}),
    ]
    if info.background is None:
        return constants, [*steps, ("Less", ["of_type", "for_tumour"], "doubted", {})]

    by_sequence = [least_for_type(info, slice_thresholds(info, name)) for name in info.sequences or [None]]
    constants |= {
        "for_types": np.array(by_sequence, np.float32),
        "for_background": np.array([needed.background_confidence], np.float32),
        "even_odds": np.array([MORE_LIKELY_THAN_NOT], np.float32),
        "background": np.array([info.classes.index(info.background)]),
        "any_tumour": np.array([_labels(info).index(ANY_TUMOUR)]),
        "certainty": np.array([1], np.float32),
    }
    if info.sequences:
        steps.append(("ArgMax", [SEQUENCE_PROBABILITIES], "sequence", {"axis": 1, "keepdims": 0}))
    else:
        constants["sequence"] = np.array([0])
    return constants, [
        *steps,
        ("ReduceSum", ["of_types", "classes_axis"], "of_tumour", {"keepdims": 0}),
        ("Sub", ["certainty", "of_tumour"], "of_background", {}),
        ("GreaterOrEqual", ["of_tumour", "even_odds"], "is_tumour", {}),
        ("Gather", ["for_types", "sequence"], "for_type", {}),
        ("GreaterOrEqual", ["of_type", "for_type"], "has_type", {}),
        ("Where", ["has_type", "best_type", "any_tumour"], "if_tumour", {}),
        ("Where", ["is_tumour", "if_tumour", "background"], "best", {}),
        ("Where", ["is_tumour", "of_tumour", "of_background"], "of_claim", {}),
        ("Where", ["is_tumour", "for_tumour", "for_background"], "for_claim", {}),
        ("Less", ["of_claim", "for_claim"], "doubted", {}),
    ]


def _joined(fitting: onnx.ModelProto, model: onnx.ModelProto, info: ModelInfo) -> onnx.ModelProto:
    """With `bt_runtime.decision.answer` at the end. The label of a rejected frame is -1."""
    first, second = compose.add_prefix_graph(fitting.graph, "fit/", rename_outputs=False), model.graph
    given = onnx.ValueInfoProto(name=FRAME, type=first.input[0].type)
    has_score = any(output.name == BRAIN_SCORE for output in second.output)
    constants, steps = _labelling(info)
    constants |= {
        "least_score": np.array([info.thresholds.brain_score if has_score else 0], np.float32),
        "no_label": np.array([-1]),
        "is_rejected": np.array([STATUSES.index("rejected")]),
    }
    steps += [
        ("Cast", ["doubted"], "if_answered", {"to": onnx.TensorProto.INT64}),
        ("GreaterOrEqual", [BRAIN_SCORE if has_score else "of_type", "least_score"], "is_brain", {}),  # not if NaN
        ("Not", ["blank"], "has_content", {}),
        ("And", ["is_brain", "has_content"], "answered", {}),
        ("Where", ["answered", "best", "no_label"], LABEL, {}),
        ("Where", ["answered", "if_answered", "is_rejected"], STATUS, {}),
    ]
    nodes = [
        helper.make_node("Identity", [FRAME], [first.input[0].name]),
        *first.node,
        helper.make_node("Identity", ["fitted"], [INPUT]),
        *second.node,
        *(helper.make_node(kind, inputs, [output], **more) for kind, inputs, output, more in steps),
    ]
    answers = [helper.make_tensor_value_info(name, onnx.TensorProto.INT64, [1]) for name in (LABEL, STATUS)]
    stored = [
        *first.initializer,
        *second.initializer,
        *(numpy_helper.from_array(v, name) for name, v in constants.items()),
    ]
    graph = helper.make_graph(nodes, "bt-edge firmware", [given], [*answers, *second.output, first.output[0]], stored)
    joined = helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=IR_VERSION)
    onnx.checker.check_model(joined)
    return joined
