"""Where the lesion is in an example. Marks are two layers: how much of a pixel is surely lesion, and possibly."""

import math

import cv2
import numpy as np

from bt_export.training.augment.effects import Box, Image, tissue_level

NO_BOX = np.full(4, np.nan)
_SURELY, _POSSIBLY = 0.85, 1.2  # the sizes of two ellipses, in boxes
_ENHANCING = 1.3  # this many times brighter than the brain
_CORE_SHARE, _VESSELS_SHARE = 0.08, 0.03  # of a lesion: more than the first is a core, and less than the second none


def even_marks(side: int, possibly: float) -> Image:
    """With 0, there is no lesion anywhere; with 1, there may be one anywhere."""
    marks = np.zeros((side, side, 2), np.float32)
    marks[..., 1] = possibly
    return marks


def box_marks(box: Box, side: int) -> Image:
    """A box says little about the outline: an ellipse inside it is lesion, and a ring around that may be."""
    centre, size = (box[:2] + box[2:]) / 2 * side - 0.5, (box[2:] - box[:2]) * side
    layers = [np.zeros((side, side), np.uint8) for _ in range(2)]
    for layer, axes in zip(layers, (size * _SURELY, size * _POSSIBLY + side / 80), strict=True):
        cv2.ellipse(layer, (centre.tolist(), axes.tolist(), 0), (1,), -1)
    return cv2.merge(layers).astype(np.float32)


def box_of(marks: Image) -> Box:
    """The box around what is surely lesion, widened as `box_marks` narrows it."""
    x, y, width, height = cv2.boundingRect((marks[..., 0] > 0.5).view(np.uint8))
    if not width:
        return NO_BOX
    centre, half = np.array([x + width / 2, y + height / 2]), np.array([width, height]) / 2 / _SURELY
    return np.asarray(np.concatenate([centre - half, centre + half]) / len(marks))


def core_label(image: Image, marks: Image, sequence: str, omits_swelling: bool) -> float:
    """1 if the marks are of a core that takes up contrast agent, 0 if nothing in them does, and NaN if unclear."""
    if sequence == "t1":
        return 0
    surely, possibly = marks[::2, ::2, 0] > 0.5, marks[::2, ::2, 1] > 0.5
    inside = image[::2, ::2][surely if surely.any() else possibly]
    if sequence != "t1c" or not inside.size or possibly.all():
        return math.nan
    share = (inside > _ENHANCING * tissue_level(image)).mean()
    if omits_swelling and surely.any():
        return 1 if share > _CORE_SHARE else math.nan
    return 0 if share < _VESSELS_SHARE else math.nan
