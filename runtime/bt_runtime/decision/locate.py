"""From the tumour map to a peak and a box in the source image."""

import cv2
import numpy as np
from numpy.typing import NDArray

from bt_runtime.decision.results import Lesion
from bt_runtime.preprocess import Crop, Stack

# Shares of the peak. Training shapes a map that is no mask to fall this far at the lesion's edge.
_MAP_EDGE, _MASK_EDGE = 0.2, 0.5
_TOP = 0.9


def locate(values: NDArray[np.float32], crop: Crop, stack: Stack, is_mask: bool) -> Lesion:
    """The map's strongest place, and the box of what is connected to it."""
    view, upright_shape, edge = stack.view, stack.slices.shape[1:], _MASK_EDGE if is_mask else _MAP_EDGE
    row, column = divmod(int(values.argmax()), values.shape[1])
    top = values.item(row, column)
    flags = 8 | cv2.FLOODFILL_FIXED_RANGE
    filled = values.copy()
    x, y, width, height = cv2.floodFill(filled, None, (column, row), (-1,), (top * (1 - edge),), (0,), flags)[3]
    if is_mask:  # it is flat on top, so take the cell of that top which is nearest to the middle
        rows, columns = np.nonzero((filled < 0) & (values >= _TOP * top))
        if rows.size:
            nearest = ((rows - rows.mean()) ** 2 + (columns - columns.mean()) ** 2).argmin()
            row, column = int(rows[nearest]), int(columns[nearest])

    def to_source(x: float, y: float) -> tuple[float, float]:
        x = min(max(crop.left + x * crop.width / values.shape[1], 0), upright_shape[1])
        y = min(max(crop.top + y * crop.height / values.shape[0], 0), upright_shape[0])
        x, y = view.to_stored(x, y, upright_shape)
        return round(x, 1), round(y, 1)

    (x0, y0), (x1, y1) = to_source(x, y), to_source(x + width, y + height)
    peak = to_source(_centre(values[row].tolist(), column), _centre(values[:, column].tolist(), row))
    return Lesion(peak, (min(x0, x1), min(y0, y1), max(x0, x1), max(y0, y1)))


def _centre(line: list[float], at: int) -> float:
    """The peak's place within its cell, from its two neighbours."""
    before, after = line[at - 1] if at else 0, line[at + 1] if at + 1 < len(line) else 0
    return at + 0.5 + (after - before) / (before + line[at] + after + 1e-12)
