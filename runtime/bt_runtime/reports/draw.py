"""Draw the tumour map on a slice. Results hold no pixels, so their series is read again."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from bt_runtime.decision import AnyResult, Lesion, Result
from bt_runtime.errors import ScanError
from bt_runtime.model import ModelInfo
from bt_runtime.preprocess import Crop, Stack, prepare
from bt_runtime.scans.volume import NO_ORIENTATION

_OUTLINE_GAP_SHARE = 1 / 128  # of the picture, between a lesion and its outline
_HEAT_BGR, _HEAT_OPACITY, _BOX_BGR = (0, 110, 255), 0.45, (255, 220, 0)


def score(result: AnyResult) -> float:
    """The probability of any lesion; for a model without a background class, that of the label."""
    return (result.confidence or 0.0) if result.tumour_probability is None else result.tumour_probability


class Drawn(NamedTuple):
    slice_index: int
    picture: NDArray[Any]  # BGR
    plane: str | None  # None if the scan doesn't say how it lies


def draw(
    result: Result, indices: Iterable[int], info: ModelInfo, size: int, is_outlined: bool = False
) -> Iterator[Drawn]:
    """For each of these slices that was classified: the head as the model saw it, upright, in `size` pixels.

    The map lies over the lesion, or with `is_outlined` only a line around it. Nothing if the files can't be read.
    """
    slices = result.slices or (result,)
    wanted = sorted(index for index in indices if slices[index].probabilities)
    if not (wanted and result.scan):
        return
    try:
        prepared = prepare(result.scan.read(), info)
    except ScanError:
        return
    part_of = {index: part for part, members in enumerate(prepared.parts) for index in members}
    plane = None if any(NO_ORIENTATION in note for note in result.notes) else prepared.stack.plane
    for index in wanted:
        if index in part_of and (shown := prepared.image(part_of[index], size)):
            one, picture = slices[index], cv2.cvtColor(shown[0], cv2.COLOR_GRAY2BGR)
            if not is_outlined:
                _add_heat(picture, one)
            if is_outlined and info.has_mask:
                _add_outline(picture, one, info.mask_level, result.is_tumour or one.is_tumour)
            elif one.lesion:
                _add_box(picture, one.lesion, shown[1], prepared.stack, _HEAT_BGR if is_outlined else _BOX_BGR)
            yield Drawn(index, picture, plane)


def _add_heat(picture: NDArray[Any], result: Result) -> None:
    size = len(picture)
    if result.tumour_map is not None and result.tumour_map.any():
        heat = cv2.resize(result.tumour_map, (size, size), interpolation=cv2.INTER_CUBIC)
        x, y, width, height = cv2.boundingRect(heat)
        lit = np.s_[y : y + height, x : x + width]
        opacity = heat[lit] * np.float32(_HEAT_OPACITY / 255)
        colour = cv2.merge([np.full_like(heat[lit], level) for level in _HEAT_BGR])
        picture[lit] = cv2.blendLinear(picture[lit], colour, 1 - opacity, opacity)


def _add_outline(picture: NDArray[Any], result: Result, level: float, is_wanted: bool) -> None:
    """Just outside the mask, so that it hides none of the lesion."""
    if is_wanted and result.tumour_map is not None:
        size, peak = len(picture), float(result.tumour_map.max())
        least = peak / 2 if result.is_tumour and peak <= 255 * level else 255 * level
        inside = (cv2.resize(result.tumour_map, (size, size)) > least).view(np.uint8)
        reach = 2 * round(_OUTLINE_GAP_SHARE * size) + 1
        grown = cv2.dilate(inside, cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (reach, reach)))
        contours, _ = cv2.findContours(grown, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
        cv2.drawContours(picture, contours, -1, _HEAT_BGR, max(1, size // 256), cv2.LINE_AA)


def _add_box(picture: NDArray[Any], lesion: Lesion, crop: Crop, stack: Stack, colour: tuple[int, ...]) -> None:
    box = stack.view.box_to_upright(lesion.box, stack.stored_shape)
    x0, y0, x1, y1 = (round(value * len(picture)) for value in crop.fractions(box))
    cv2.rectangle(picture, (x0, y0), (x1, y1), colour)
