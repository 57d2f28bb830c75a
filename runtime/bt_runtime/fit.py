"""Fit one grey slice to a model's input by its own window and its own crop, as a lone picture is.

For firmware, `bt_export.steps.fit` puts the same steps into a graph, from the same constants.
"""

from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from bt_runtime.preprocess.window import (
    MIN_TISSUE_POINTS,
    SPIKE_WINDOWS,
    Crop,
    for_opencv,
    head_crop,
    measure_window,
    squared,
    survey,
)


def fit(pixels: NDArray[Any], size: int, aspect: float = 1.0) -> tuple[NDArray[np.uint8], Crop] | None:
    """The model's input for an upright slice whose pixels are `aspect` times as tall as wide; None if it is blank."""
    pixels = for_opencv(pixels)
    points = survey(pixels)
    window = measure_window(points)
    area = cv2.integral(window.tissue(points))
    if window.white <= window.black or area.item(-1, -1) < MIN_TISSUE_POINTS:
        return None
    crop = head_crop(area, pixels.shape, aspect)

    spike = window.black + SPIKE_WINDOWS * (window.white - window.black)
    if pixels.max() > spike:
        pixels = np.where(pixels > spike, cv2.medianBlur(pixels, 5), pixels)
    return squared(window.to_bytes(pixels), crop, size), crop
