"""Check an engine against the answers stored in the model, so that wrong arithmetic can't pass quietly."""

import base64

import cv2
import numpy as np

from bt_runtime.engines.base import Engine
from bt_runtime.errors import EngineError
from bt_runtime.model import FEATURES, PROBABILITIES, SelfTest

_CLEAR_MARGIN = 0.5  # a smaller lead can be lost to rounding alone


def check(engine: Engine, test: SelfTest) -> float:
    """The largest relative error of the features. Raises if an answer is wrong."""
    packed = (np.frombuffer(base64.b64decode(text), np.uint8) for text in test.images_png_base64)
    outputs = engine.run(np.array([cv2.imdecode(png, cv2.IMREAD_GRAYSCALE) for png in packed], np.uint8))
    features, probabilities = np.array(test.features), np.array(test.probabilities)
    found = outputs[FEATURES][:, :: test.feature_step]
    errors = np.linalg.norm(found - features, axis=1) / (np.linalg.norm(features, axis=1) + 1e-9)
    error = float(errors.max())
    ranked = np.sort(probabilities, axis=1)
    changed = outputs[PROBABILITIES].argmax(axis=1) != probabilities.argmax(axis=1)
    wrong = int((changed & (ranked[:, -1] - ranked[:, -2] > _CLEAR_MARGIN)).sum())
    if wrong or not error <= test.feature_tolerance:
        raise EngineError(
            f"{engine.description} fails the model's self-test: {wrong} wrong labels, features off by {error:.2%} "
            f"where {test.feature_tolerance:.2%} is allowed; use another engine or an FP32 model on this device"
        )
    return error
