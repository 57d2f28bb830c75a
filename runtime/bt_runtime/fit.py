"""Fit a grey slice to the model's input: window it, find the head, and scale that to a square of bytes.

Every step depends on ranks and proportions alone, so bit depth, rescaling and empty margins don't change the result.
Training and inference both call this; changing it changes the model format. For firmware, `bt_export.steps.fit` puts
the same steps into a graph, from the constants and the `survey` here.
"""

from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

SURVEY_SIDE = 96  # the window and the head's box are measured on a grid of this many points a side
BLACK_RANK = 0.01
WHITE_RANK = 0.995  # among the head's pixels
TISSUE_LEVEL = 0.12  # of the way from black to white
BOX_RANKS = np.array([0.004, 0.996])  # of the tissue's area: lettering and specks don't stretch the box
MIN_TISSUE_POINTS = 16
MARGIN = 1.1
SPIKE_WINDOWS = 2.0  # a pixel this many windows above black is a spike, unless its neighbours agree
TIE_BREAK = 1e-4  # levels that fall on a half round the same way whatever the scale
_EDGES = np.arange(SURVEY_SIDE + 1) / SURVEY_SIDE
_OPENCV_TYPES = frozenset(map(np.dtype, (np.uint8, np.uint16, np.int16, np.float32)))


@dataclass(frozen=True, slots=True)
class Crop:
    """The part of the upright slice that the model sees, in pixels. It may reach past the slice's edges."""

    left: float
    top: float
    width: float
    height: float

    def fractions(self, box: tuple[float, ...]) -> tuple[float, ...]:
        """A box (x0, y0, x1, y1) in the upright slice's pixels, as fractions of the crop."""
        starts, sides = (self.left, self.top) * 2, (self.width, self.height) * 2
        return tuple((value - start) / side for value, start, side in zip(box, starts, sides, strict=True))


def fit(pixels: NDArray[Any], size: int, aspect: float = 1.0) -> tuple[NDArray[np.uint8], Crop] | None:
    """The model's input for an upright slice whose pixels are `aspect` times as tall as wide; None if it is blank."""
    if (found := windowed(pixels, aspect)) is None:
        return None
    # Interpolating at twice the size and then averaging is nearly an area filter, at a fraction of its cost.
    large = cut_out(*found, 2 * size)
    return np.asarray(cv2.resize(large, (size, size), interpolation=cv2.INTER_AREA), np.uint8), found[1]


def windowed(pixels: NDArray[Any], aspect: float) -> tuple[NDArray[Any], Crop] | None:
    """The whole slice in bytes, and where its head is."""
    pixels = np.ascontiguousarray(pixels, pixels.dtype if pixels.dtype in _OPENCV_TYPES else np.float32)
    points = survey(pixels)
    black, white = _window(points)
    tissue = points > black + TISSUE_LEVEL * (white - black)
    area = cv2.integral(cv2.medianBlur(tissue.view(np.uint8), 3))  # the median removes frames drawn round the image
    if white <= black or area.item(-1, -1) < MIN_TISSUE_POINTS:
        return None
    crop = _head_crop(area, pixels.shape, aspect)

    spike = black + SPIKE_WINDOWS * (white - black)
    if pixels.max() > spike:
        pixels = np.where(pixels > spike, cv2.medianBlur(pixels, 5), pixels)
    if pixels.dtype != np.uint8 and black:  # exactly, before any rounding: an offset must not change one byte
        pixels, black, white = np.subtract(pixels, np.float32(black), dtype=np.float32), 0, white - black
    gain = 255 / (white - black)
    return cv2.addWeighted(pixels, gain, pixels, 0, TIE_BREAK - black * gain, dtype=cv2.CV_8U), crop


def survey(pixels: NDArray[Any]) -> NDArray[np.float32]:
    return cv2.resize(pixels, (SURVEY_SIDE, SURVEY_SIDE), interpolation=cv2.INTER_NEAREST).astype(np.float32)


def _window(points: NDArray[np.float32]) -> tuple[float, float]:
    ranked = np.sort(points, axis=None)
    last = ranked.size - 1
    black, bright = ranked.item(int(last * BLACK_RANK)), ranked.item(int(last * WHITE_RANK))
    first_tissue = min(int(ranked.searchsorted(np.float32(black + TISSUE_LEVEL * (bright - black)), "right")), last)
    return black, ranked.item(first_tissue + int((last - first_tissue) * WHITE_RANK))


def _head_crop(area: NDArray[Any], shape: tuple[int, ...], aspect: float) -> Crop:
    ranks = BOX_RANKS * area.item(-1, -1)
    left, right = np.interp(ranks, area[-1], _EDGES).tolist()
    top, bottom = np.interp(ranks, area[:, -1], _EDGES).tolist()
    rows, columns = shape
    width = MARGIN * max((right - left) * columns, (bottom - top) * rows * aspect)
    height = width / aspect
    return Crop(((left + right) * columns - width) / 2, ((top + bottom) * rows - height) / 2, width, height)


def cut_out(grey: NDArray[Any], crop: Crop, side: int) -> NDArray[Any]:
    step_x, step_y, left, top = crop.width / side, crop.height / side, crop.left, crop.top
    if max(step_x, step_y) > 2:  # interpolation alone would skip pixels
        rows, columns = grey.shape
        shrunk = (max(1, round(columns / max(step_x, 1))), max(1, round(rows / max(step_y, 1))))
        grey = cv2.resize(grey, shrunk, interpolation=cv2.INTER_AREA)
        scale_x, scale_y = shrunk[0] / columns, shrunk[1] / rows
        step_x, step_y, left, top = step_x * scale_x, step_y * scale_y, left * scale_x, top * scale_y
    to_source = np.array([[step_x, 0, left + (step_x - 1) / 2], [0, step_y, top + (step_y - 1) / 2]])
    return cv2.warpAffine(grey, to_source, (side, side), flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP)
