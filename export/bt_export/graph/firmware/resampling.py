"""`bt_runtime.preprocess.window.squared` in tensor operators. It rounds where OpenCV does.

Each step works on whole rows, which are copied far faster than single pixels.
"""

import math
from typing import NamedTuple

import numpy as np

from bt_export.graph.firmware.arrays import (
    arange,
    ceil,
    clip,
    concatenate,
    diff,
    floor,
    maximum,
    minimum,
    rounded,
    where,
    whole,
)
from bt_export.graph.firmware.tracing import Tensor, branch, operator

_MOST_STEP = 2  # pixels; with a longer step, interpolation alone would skip some
_BLACK_ROWS = 2  # on either side, so that both the value and its slope are zero beyond them


class Crop(NamedTuple):
    left: Tensor
    top: Tensor
    width: Tensor
    height: Tensor


class _Axis:
    """How the rows of a slice become `side` rows of its crop."""

    def __init__(self, count: Tensor, start: Tensor, step: Tensor, side: int, is_large: Tensor) -> None:
        kept = where(is_large, maximum(rounded(count / maximum(step, 1)), 1), count)
        self.scale, height = kept / count, count / kept
        edges = arange(whole(kept))[:, None] * height
        sources = whole(edges) + arange(whole(ceil(height)) + 1)
        shares = maximum(minimum(edges + height, sources + 1) - maximum(edges, sources), 0) / height
        self._sources, self._shares = minimum(sources, count - 1), shares.astype(np.float32)[:, None]

        start, step = start * self.scale, step * self.scale
        places = start + (step - 1) / 2 + step * arange(side)
        below = floor(places)
        self._below = clip(whole(below) + _BLACK_ROWS, 0, whole(kept) + _BLACK_ROWS)
        self._weights = concatenate(np.ones((side, 1)), (places - below)[:, None], axis=1).astype(np.float32)[:, None]
        self._side = side

    def shrunk(self, image: Tensor) -> Tensor:
        return operator("Squeeze", self._shares @ image[self._sources], [1])

    def interpolated(self, image: Tensor) -> Tensor:
        """A matrix product multiplies and adds without rounding in between, as OpenCV does."""
        framed = operator("Pad", image, [_BLACK_ROWS, 0, _BLACK_ROWS, 0])[:, None]
        with_slopes = concatenate(framed[:-1], diff(framed), axis=1)
        return (self._weights @ with_slopes[self._below]).reshape(self._side, -1)


class Squaring:
    """Cuts one crop out of any number of slices."""

    def __init__(self, crop: Crop, rows: Tensor, columns: Tensor, size: int) -> None:
        side = 2 * size
        self._size, self._is_large = size, maximum(crop.width, crop.height) / side > _MOST_STEP
        self._across = _Axis(columns, crop.left, crop.width / side, side, self._is_large)
        self._down = _Axis(rows, crop.top, crop.height / side, side, self._is_large)

    def __call__(self, grey: Tensor) -> Tensor:
        """The model's input, from an upright slice of grey levels that is given column by column."""
        small = branch(self._is_large, lambda: self._shrunk(grey), lambda: grey)
        return self._halved(rounded(self._down.interpolated(self._across.interpolated(small).transpose())))

    def _shrunk(self, grey: Tensor) -> Tensor:
        small = self._down.shrunk(self._across.shrunk(grey).transpose()).transpose()
        halves_go_up = self._across.scale.equals(0.5) & self._down.scale.equals(0.5)
        return rounded(small + where(halves_go_up, np.float32(0.125), 0))

    def _halved(self, large: Tensor) -> Tensor:
        """The mean of each four pixels. AveragePool takes several times as long."""
        size, pairs = self._size, math.gcd(self._size, 16)
        rows = np.ones((1, 2), np.float32) @ large.reshape(size, 2, 2 * size)
        means = rows.reshape(-1, 2 * pairs) @ np.repeat(np.eye(pairs, dtype=np.float32) / 4, 2, axis=0)
        return (means + 0.5).astype(np.uint8).reshape(size, size)
