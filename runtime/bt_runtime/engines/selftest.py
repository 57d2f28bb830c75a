"""Check an engine against the answers stored in the model, so that wrong arithmetic can't pass quietly."""

import base64

import cv2
import numpy as np
from numpy.typing import ArrayLike

from bt_runtime.engines.base import Engine
from bt_runtime.errors import EngineError
from bt_runtime.model import FEATURES, PROBABILITIES, SelfTest

_CLEAR_MARGIN = 0.5  # a smaller lead can be lost to rounding alone


def check(engine: Engine, test: SelfTest) -> None:
    """Raises if an answer is wrong. No batch is larger than usual, as an engine keeps the memory of its largest."""
    rows = list(range(len(test.features)))
    for start in range(0, len(rows), engine.batch_size):
        _check_batch(engine, test, rows[start : start + engine.batch_size])


def _check_batch(engine: Engine, test: SelfTest, rows: list[int]) -> float:
    """The largest relative error of the features, in one batch of these stored images. Raises if an answer is wrong."""
    packed = (np.frombuffer(base64.b64decode(test.images_png_base64[row]), np.uint8) for row in rows)
    outputs = engine.run(np.array([cv2.imdecode(png, cv2.IMREAD_GRAYSCALE) for png in packed], np.uint8))
    features, found = np.array(test.features)[rows], outputs[FEATURES][:, :: test.feature_step]
    errors = np.linalg.norm(found - features, axis=1) / (np.linalg.norm(features, axis=1) + 1e-9)
    error = float(errors.max())
    wrong = wrong_labels(outputs[PROBABILITIES], np.array(test.probabilities)[rows])
    if wrong or not error <= test.feature_tolerance:
        raise EngineError(
            f"{engine.description} fails the model's self-test at batch size {len(rows)}: {wrong} wrong labels, "
            f"features off by {error:.2%} where {test.feature_tolerance:.2%} is allowed; "
            "use another engine or an FP32 model on this device"
        )
    return error


def check_every_size(engine: Engine, test: SelfTest) -> float:
    """The self-test at each batch size that the engine takes. It gives the features' largest error, or raises."""
    # Twice at each size, and never with an image in its place of the call before, so that a stale answer is wrong.
    sizes = np.repeat(np.arange(engine.batch_size) + 1, 2)
    batches = ((np.arange(size) + call) % len(test.features) for call, size in enumerate(sizes))
    return max(_check_batch(engine, test, rows.tolist()) for rows in batches)


def wrong_labels(found: ArrayLike, expected: ArrayLike) -> int:
    """In how many rows of probabilities the likeliest class has changed, where it led by more than rounding."""
    ranked = np.sort(expected, axis=1)
    changed = np.argmax(found, axis=1) != np.argmax(expected, axis=1)
    return int((changed & (ranked[:, -1] - ranked[:, -2] > _CLEAR_MARGIN)).sum())
