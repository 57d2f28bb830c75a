"""Make a model's self-test: generated images, and what exact arithmetic answers to them."""

import base64
from dataclasses import replace

import cv2
import numpy as np
import onnx
from numpy.typing import NDArray

from bt_export.graph.verify import classifiers, run_exactly, stamped
from bt_runtime.filters import filtered
from bt_runtime.fit import fit
from bt_runtime.model import FEATURES, PROBABILITIES, Model, ModelInfo, SelfTest
from bt_runtime.phantom import head_phantom

# How far an engine's features may be from exact arithmetic. bfloat16 and saturated sums are well past these.
_TOLERANCES = {"fp32": 0.001, "fp16": 0.03, "int8": 0.1, "int8-symmetric": 0.15}
_SELF_TEST_IMAGES, _SELF_TEST_FEATURES = 4, 512


def self_tested(graph: onnx.ModelProto, info: ModelInfo) -> Model:
    """With its self-test. Raises `EngineError` unless every engine here passes it."""
    model = stamped(graph, replace(info, self_test=None if info.untrained else _self_test(graph, info)))
    classifiers(model)  # opening an engine runs the self-test
    return model


def phantoms(info: ModelInfo, count: int, all_with_lesion: bool = False) -> NDArray[np.uint8]:
    """Generated heads, as the graph's input. Every other one has a lesion, or all."""
    heads = (head_phantom(seed, lesion=all_with_lesion or seed % 2 == 0) for seed in range(count))
    fitted = (fit(head, info.input_size) for head in heads)
    return np.array([filtered(one[0], info.filters, info.input_height) for one in fitted if one])


def _self_test(graph: onnx.ModelProto, info: ModelInfo) -> SelfTest:
    # Generated, so that no training image travels in the model.
    # The mask kind pools its features under the mask. Where that is empty, rounding alone decides where they come from.
    is_masked = info.provenance.get("recipe", {}).get("network", {}).get("kind") == "mask"
    images = phantoms(info, _SELF_TEST_IMAGES, all_with_lesion=is_masked)
    exact = run_exactly(graph, images)
    packed = [base64.b64encode(cv2.imencode(".png", image)[1].tobytes()).decode() for image in images]
    step = exact[FEATURES].shape[1] // _SELF_TEST_FEATURES | 1  # odd, so as not to follow the rows of a flattened map
    features = exact[FEATURES][:, ::step].tolist()
    return SelfTest(packed, features, exact[PROBABILITIES].tolist(), _TOLERANCES[info.precision], step)
