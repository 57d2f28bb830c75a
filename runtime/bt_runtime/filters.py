"""Steps that a model may ask for between the fit and its graph: Canny, which no graph can hold, and those before it.

Training imports them from here. Changing one changes the model format.
"""

from collections.abc import Callable, Sequence
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

Grey = NDArray[Any]  # bytes

_MEDIAN_WINDOWS = (5, 3)
_CANNY_SHARES = (0.05, 0.15)  # of the largest gradient


def adaptive_median(image: Grey) -> Grey:
    """A pixel is replaced only if it is its window's extreme. The window grows while its median is an extreme too."""
    medians = [cv2.medianBlur(image, side) for side in _MEDIAN_WINDOWS]
    result = medians[0].copy()
    for side, median in zip(_MEDIAN_WINDOWS, medians, strict=True):  # the smallest window that decides comes last
        window = np.ones((side, side), np.uint8)
        low, high = cv2.erode(image, window), cv2.dilate(image, window)
        chosen = cv2.copyTo(image, ((low < image) & (image < high)).view(np.uint8), median.copy())
        cv2.copyTo(chosen, ((low < median) & (median < high)).view(np.uint8), result)
    return result


def canny(image: Grey) -> Grey:
    """Edges, with thresholds that follow the strongest gradient."""
    dx, dy = cv2.spatialGradient(cv2.GaussianBlur(image, (0, 0), 2**0.5), borderType=cv2.BORDER_REPLICATE)
    largest = float(cv2.magnitude(dx.astype(np.float32), dy.astype(np.float32)).max())
    return cv2.Canny(dx, dy, _CANNY_SHARES[0] * largest, _CANNY_SHARES[1] * largest, L2gradient=True)


def smooth(image: Grey) -> Grey:
    """A Gaussian blur of one pixel."""
    return cv2.GaussianBlur(image, (0, 0), 1)


def sharpen(image: Grey) -> Grey:
    """An unsharp mask."""
    return cv2.addWeighted(image, 1.8, smooth(image), -0.8, 0)


FILTERS: dict[str, Callable[[Grey], Grey]] = {
    "median": adaptive_median,
    "smooth": smooth,
    "sharpen": sharpen,
    "canny": canny,
}


def filtered(square: Grey, names: Sequence[str], height: int | None) -> Grey:
    """The graph's input for a fitted slice."""
    image = cv2.resize(square, (len(square), height), interpolation=cv2.INTER_AREA) if height else square
    for name in names:
        image = FILTERS[name](image)
    return image
