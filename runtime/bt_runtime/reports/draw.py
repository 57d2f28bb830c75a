"""Draw the tumour map on a slice. Results hold no pixels, so the slices are read again."""

from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from bt_runtime.decision.results import Result
from bt_runtime.fit import fit
from bt_runtime.model import ModelInfo
from bt_runtime.preprocess import Crop
from bt_runtime.scans.files import find_again
from bt_runtime.scans.reader import read_file
from bt_runtime.scans.slices import Refusal, Slice

_KEY_SLICES = 3
_HEAT_BGR, _HEAT_OPACITY, _BOX_BGR = (0, 110, 255), 0.45, (255, 220, 0)


def score(result: Result, info: ModelInfo) -> float:
    """The probability of any lesion; for a model without a background class, that of the label."""
    if result.probabilities and info.background:
        return 1 - result.probabilities[info.background]
    return result.confidence or 0.0


def key_slices(result: Result, info: ModelInfo) -> list[int]:
    """Which of an answered result's slices to show, the one with its lesion first."""
    slices, first = result.slices or (result,), result.lesion.slice_index if result.lesion else None
    answered = [index for index, one in enumerate(slices) if one.probabilities]
    return sorted(answered, key=lambda index: (index != first, -score(slices[index], info)))[:_KEY_SLICES]


def draw(slices: Iterable[tuple[int, Result]], size: int) -> Iterator[tuple[int, NDArray[Any]]]:
    """For each numbered slice that was classified: the head as the model saw it, upright, in `size` pixels of BGR."""
    answered = sorted(((n, one) for n, one in slices if one.probabilities), key=lambda pair: pair[1].source)
    for source, pairs in groupby(answered, key=lambda pair: pair[1].source):
        wanted = {one.frame: (number, one) for number, one in pairs}
        for found in read_file(find_again(source)):
            if found.frame in wanted and not isinstance(found.content, Refusal):
                number, result = wanted[found.frame]
                upright = found.view.upright(found.content)
                if head := fit(upright, size, found.view.aspect):
                    yield number, _with_map(head[0], head[1], result, found, found.content.shape)


def _with_map(grey: NDArray[Any], crop: Crop, result: Result, found: Slice, shape: tuple[int, ...]) -> NDArray[Any]:
    picture, size = cv2.cvtColor(grey, cv2.COLOR_GRAY2BGR), len(grey)
    if result.tumour_map is not None and result.tumour_map.any():
        heat = cv2.resize(result.tumour_map, (size, size), interpolation=cv2.INTER_CUBIC)
        x, y, width, height = cv2.boundingRect(heat)
        lit = np.s_[y : y + height, x : x + width]
        opacity = heat[lit] * np.float32(_HEAT_OPACITY / 255)
        colour = cv2.merge([np.full_like(grey[lit], level) for level in _HEAT_BGR])
        picture[lit] = cv2.blendLinear(picture[lit], colour, 1 - opacity, opacity)
    if result.lesion:
        box = found.view.box_to_upright(result.lesion.box, shape)
        x0, y0, x1, y1 = (round(value * size) for value in crop.fractions(box))
        cv2.rectangle(picture, (x0, y0), (x1, y1), _BOX_BGR)
    return picture
