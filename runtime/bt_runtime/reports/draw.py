"""Draw the tumour map on a slice. Results hold no pixels, so their series is read again."""

from collections.abc import Iterable, Iterator
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from bt_runtime.decision import AnyResult, Result
from bt_runtime.errors import ScanError
from bt_runtime.model import ModelInfo
from bt_runtime.preprocess import Crop, Stack, prepare

_KEY_SLICES = 3
_HEAT_BGR, _HEAT_OPACITY, _BOX_BGR = (0, 110, 255), 0.45, (255, 220, 0)


def score(result: AnyResult) -> float:
    """The probability of any lesion; for a model without a background class, that of the label."""
    return (result.confidence or 0.0) if result.tumour_probability is None else result.tumour_probability


def key_slices(result: Result) -> list[int]:
    """Which of an answered result's slices to show, the one with its lesion first, and one of each slab."""
    slices, first = result.slices or (result,), result.lesion.slice_index if result.lesion else None
    answered = [index for index, one in enumerate(slices) if one.probabilities]
    ranked = sorted(answered, key=lambda index: (index != first, -score(slices[index])))
    of_slabs = {id(slices[index].probabilities): index for index in reversed(ranked)}  # a slab's slices share theirs
    return [index for index in ranked if index in of_slabs.values()][:_KEY_SLICES]


def draw(result: Result, indices: Iterable[int], info: ModelInfo, size: int) -> Iterator[tuple[int, NDArray[Any]]]:
    """For each of these slices that was classified: the head as the model saw it, upright, in `size` pixels of BGR.

    Nothing if the files can no longer be read.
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
    for index in wanted:
        if index in part_of and (shown := prepared.image(part_of[index], size)):
            yield index, _with_map(*shown, slices[index], prepared.stack)


def _with_map(grey: NDArray[Any], crop: Crop, result: Result, stack: Stack) -> NDArray[Any]:
    picture, size = cv2.cvtColor(grey, cv2.COLOR_GRAY2BGR), len(grey)
    if result.tumour_map is not None and result.tumour_map.any():
        heat = cv2.resize(result.tumour_map, (size, size), interpolation=cv2.INTER_CUBIC)
        x, y, width, height = cv2.boundingRect(heat)
        lit = np.s_[y : y + height, x : x + width]
        opacity = heat[lit] * np.float32(_HEAT_OPACITY / 255)
        colour = cv2.merge([np.full_like(grey[lit], level) for level in _HEAT_BGR])
        picture[lit] = cv2.blendLinear(picture[lit], colour, 1 - opacity, opacity)
    if result.lesion:
        box = stack.view.box_to_upright(result.lesion.box, stack.stored_shape)
        x0, y0, x1, y1 = (round(value * size) for value in crop.fractions(box))
        cv2.rectangle(picture, (x0, y0), (x1, y1), _BOX_BGR)
    return picture
