"""Measure a window and a crop around the head, and apply them.

Every step depends on ranks and proportions alone, so bit depth, rescaling and empty margins don't change the result.
Changing one changes the model format. For firmware, `bt_export.graph.firmware` repeats them in a graph, from the
constants here.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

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


class Window(NamedTuple):
    """The values that become 0 and 255."""

    black: float
    white: float

    def tissue(self, points: NDArray[np.float32]) -> NDArray[np.uint8]:
        """1 where the survey of a slice shows tissue. The median removes frames drawn round the image."""
        is_bright = points > self.black + TISSUE_LEVEL * (self.white - self.black)
        return np.asarray(cv2.medianBlur(is_bright.view(np.uint8), 3), np.uint8)

    def to_bytes(self, pixels: NDArray[Any]) -> NDArray[Any]:
        """A slice in this window."""
        black, white = self
        if pixels.dtype != np.uint8 and black:  # exactly, before any rounding: an offset must not change one byte
            pixels, black, white = np.subtract(pixels, np.float32(black), dtype=np.float32), 0, white - black
        gain = 255 / (white - black)
        return cv2.addWeighted(pixels, gain, pixels, 0, TIE_BREAK - black * gain, dtype=cv2.CV_8U)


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


def fit_slice(pixels: NDArray[Any], size: int, aspect: float = 1.0) -> tuple[NDArray[np.uint8], Crop] | None:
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


def for_opencv(pixels: NDArray[Any]) -> NDArray[Any]:
    """Contiguous, and of a type that OpenCV takes."""
    return np.ascontiguousarray(pixels, pixels.dtype if pixels.dtype in _OPENCV_TYPES else np.float32)


def survey(pixels: NDArray[Any]) -> NDArray[np.float32]:
    """The slice's values on the grid that everything is measured on."""
    return cv2.resize(pixels, (SURVEY_SIDE, SURVEY_SIDE), interpolation=cv2.INTER_NEAREST).astype(np.float32)


def measure_window(points: NDArray[np.float32]) -> Window:
    """From the survey of one slice or of many."""
    ranked = np.sort(points, axis=None)
    last = ranked.size - 1
    black, bright = ranked.item(int(last * BLACK_RANK)), ranked.item(int(last * WHITE_RANK))
    first_tissue = min(int(ranked.searchsorted(np.float32(black + TISSUE_LEVEL * (bright - black)), "right")), last)
    return Window(black, ranked.item(first_tissue + int((last - first_tissue) * WHITE_RANK)))


def head_crop(area: NDArray[Any], shape: tuple[int, ...], aspect: float) -> Crop:
    """A square around the tissue. `area` is the integral image of the tissue on the survey's grid."""
    ranks = BOX_RANKS * area.item(-1, -1)
    left, right = np.interp(ranks, area[-1], _EDGES).tolist()
    top, bottom = np.interp(ranks, area[:, -1], _EDGES).tolist()
    rows, columns = shape
    width = MARGIN * max((right - left) * columns, (bottom - top) * rows * aspect)
    height = width / aspect
    return Crop(((left + right) * columns - width) / 2, ((top + bottom) * rows - height) / 2, width, height)


def cut_out(grey: NDArray[Any], crop: Crop, side: int) -> NDArray[Any]:
    """The crop in `side` pixels a side, by interpolation."""
    step_x, step_y, left, top = crop.width / side, crop.height / side, crop.left, crop.top
    if max(step_x, step_y) > 2:  # interpolation alone would skip pixels
        rows, columns = grey.shape
        shrunk = (max(1, round(columns / max(step_x, 1))), max(1, round(rows / max(step_y, 1))))
        grey = cv2.resize(grey, shrunk, interpolation=cv2.INTER_AREA)
        scale_x, scale_y = shrunk[0] / columns, shrunk[1] / rows
        step_x, step_y, left, top = step_x * scale_x, step_y * scale_y, left * scale_x, top * scale_y
    to_source = np.array([[step_x, 0, left + (step_x - 1) / 2], [0, step_y, top + (step_y - 1) / 2]])
    return cv2.warpAffine(grey, to_source, (side, side), flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP)


def squared(grey: NDArray[Any], crop: Crop, size: int) -> NDArray[np.uint8]:
    """The crop of a slice of bytes, as the model gets it."""
    # Interpolating at twice the size and then averaging is nearly an area filter, at a fraction of its cost.
    large = cut_out(grey, crop, 2 * size)
    return np.asarray(cv2.resize(large, (size, size), interpolation=cv2.INTER_AREA), np.uint8)
