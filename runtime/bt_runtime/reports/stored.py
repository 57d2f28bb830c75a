"""Which stored DICOM slice one of a result's slices refers to, also where the series was cut in another plane."""

from typing import NamedTuple

import numpy as np

from bt_runtime.decision import Result
from bt_runtime.scans import Frame


class Stored(NamedTuple):
    frame: Frame
    box: tuple[float, ...] | None  # of the lesion, in that frame's pixels
    plane: str | None  # of the result's slice


def stored_slice(result: Result, index: int) -> Stored:
    """If the slice was cut across the stored ones, then the one of those that runs through its lesion."""
    assert result.scan
    frames, slices = result.scan.frames, result.slices or (result,)
    shown = slices[index]
    lesion = result.lesion if result.lesion and result.lesion.slice_index in (None, index) else shown.lesion
    if result.cut is None:
        plane = frames[index].grid.plane
        return Stored(frames[index], lesion.box if lesion else None, plane.name if plane else None)
    if lesion is None or shown.frame is None:
        return Stored(frames[len(frames) // 2], None, result.cut.plane)

    # In such a slice, y runs across the stored slices, and x along their rows or their columns.
    x0, _, x1, _ = lesion.box
    frame = frames[int(np.clip(lesion.peak[1], 0, len(frames) - 1))]
    first = last = index
    while first > 0 and _shows(slices[first - 1], lesion.peak):
        first -= 1
    while last + 1 < len(slices) and _shows(slices[last + 1], lesion.peak):
        last += 1
    low, high = sorted((slices[first].frame or 0, slices[last].frame or 0))
    box = (x0, low, x1, high + 1) if result.cut.axis == 1 else (low, x0, high + 1, x1)
    return Stored(frame, box, result.cut.plane)


def _shows(one: Result, point: tuple[float, float]) -> bool:
    if one.lesion is None:
        return False
    x0, y0, x1, y1 = one.lesion.box
    return x0 <= point[0] <= x1 and y0 <= point[1] <= y1
