"""`bt_runtime.preprocess.window` in tensor operators."""

from typing import NamedTuple

import numpy as np

from bt_export.graph.firmware.arrays import (
    arange,
    clip,
    concatenate,
    flatnonzero,
    full,
    largest,
    maximum,
    minimum,
    padded,
    rounded,
    scattered,
    whole,
)
from bt_export.graph.firmware.resampling import Crop, Squaring
from bt_export.graph.firmware.tracing import Tensor, Value, branch, operator
from bt_runtime.preprocess import window as host

_SPIKE_SIDE = 5
_SAMPLE_STEP = 37  # shares no factor with the survey's side, so the sample covers every column
# Sums each point with its two neighbours. At an edge, the point stands for the missing one.
_NEIGHBOURS = np.sum([np.eye(host.SURVEY_SIDE, k=shift, dtype=np.float32) for shift in (-1, 0, 1)], axis=0)
_NEIGHBOURS[[0, -1], [0, -1]] = 2


class Window(NamedTuple):
    black: Tensor
    white: Tensor

    def level(self, share: float) -> Tensor:
        """The value that lies this far from black to white."""
        return (self.black + share * (self.white - self.black)).astype(np.float32)

    def tissue(self, points: Tensor) -> Tensor:
        """1 where a survey, or a stack of them, shows tissue. Of nine flags, the median is the majority."""
        flags = (points > self.level(host.TISSUE_LEVEL)).astype(np.float32)
        return clip(_NEIGHBOURS @ flags @ _NEIGHBOURS.T - 4, 0, 1)

    def to_bytes(self, pixels: Tensor) -> Tensor:
        """Still of type float."""
        gain = (255 / (self.white - self.black)).astype(np.float32)
        return rounded(clip((pixels - self.black.astype(np.float32)) * gain + host.TIE_BREAK, 0, 255))


def fit_slice(pixels: Tensor, size: int, aspect: Value) -> tuple[Tensor, Tensor]:
    """The model's input for an upright slice, and whether there is anything in it."""
    rows, columns = pixels.shape[0], pixels.shape[1]
    points = pixels[survey_places(rows)][:, survey_places(columns)]
    window = measure_window(points)
    tissue = window.tissue(points)
    is_shown = (window.white > window.black) & (tissue.sum() >= host.MIN_TISSUE_POINTS)

    def fitted() -> Tensor:
        clean = _without_spikes(pixels, window.level(host.SPIKE_WINDOWS))
        squared = Squaring(head_crop(tissue, rows, columns, aspect), rows, columns, size)
        return squared(window.to_bytes(clean).transpose())

    return branch(is_shown, fitted, lambda: blank_image(size)), is_shown


def blank_image(size: int) -> Tensor:
    return operator("Expand", np.uint8(0), [size, size])


def survey_places(count: Tensor) -> Tensor:
    """Which of so many rows or columns the survey takes."""
    # It must round as OpenCV does, and onnxruntime would fuse `1 / x` with the product.
    step = operator("Reciprocal", host.SURVEY_SIDE / count)
    return minimum(whole(np.arange(host.SURVEY_SIDE) * step), count - 1)


def measure_window(points: Tensor) -> Window:
    values = points.reshape(-1)
    last = values.size - 1
    black = -_highest(-values, whole(last * host.BLACK_RANK) + 1)[-1]
    brightest = _highest(values, last - whole(last * host.WHITE_RANK) + 1)
    tissue_ranks = maximum(_count(values > Window(black, brightest[-1]).level(host.TISSUE_LEVEL)) - 1, 0)
    return Window(black, brightest[tissue_ranks - whole(tissue_ranks * host.WHITE_RANK)])


def head_crop(tissue: Tensor, rows: Tensor, columns: Tensor, aspect: Value) -> Crop:
    """`tissue` is how much there is at each point of the survey's grid."""
    (left, right), (top, bottom) = _edges(tissue.sum(0)), _edges(tissue.sum(1))
    width = host.MARGIN * maximum((right - left) * columns, (bottom - top) * rows * aspect)
    height = width / aspect
    return Crop(((left + right) * columns - width) / 2, ((top + bottom) * rows - height) / 2, width, height)


def _count(flags: Tensor) -> Tensor:
    """Floats are added far faster than whole numbers, and so few at a time exactly."""
    return whole(flags.astype(np.float32).reshape(-1, host.SURVEY_SIDE**2).sum(1)).sum()


def _highest(values: Tensor, count: Tensor) -> Tensor:
    """As `largest`, but a sample first gives a bound that rules out most of the values."""
    sample = values[::_SAMPLE_STEP]
    bound = largest(sample, 2 * count // _SAMPLE_STEP + 1)[-1]
    is_enough = _count(values >= bound) >= count
    candidates = branch(is_enough, lambda: concatenate(values[values > bound], full(count, bound)), lambda: values)
    return largest(candidates, count).astype(np.float64)


def _edges(areas: Tensor) -> tuple[Tensor, Tensor]:
    """Where, from 0 to 1, the running sum of `areas` reaches the box's two ranks."""
    areas = areas.astype(np.float64)
    ranks = host.BOX_RANKS[:, None] * areas.sum()
    edges = clip((ranks - areas.cumsum() + areas) / maximum(areas, 1e-9), 0, 1).sum(1) / host.SURVEY_SIDE
    return edges[0], edges[1]


def _without_spikes(pixels: Tensor, level: Tensor) -> Tensor:
    is_spike, columns = pixels > level, pixels.shape[1]

    def mended() -> Tensor:
        places, margin = flatnonzero(is_spike), _SPIKE_SIDE - 1
        offsets = (arange(_SPIKE_SIDE)[:, None] * (columns + margin) + arange(_SPIKE_SIDE)).reshape(-1)
        corners = places + places // columns * margin
        around = padded(pixels, margin // 2, "edge").reshape(-1)[corners[:, None] + offsets]
        medians = largest(around, _SPIKE_SIDE**2 // 2 + 1)[:, -1]
        return scattered(pixels.reshape(-1), places, medians).reshape(-1, columns)

    return branch(pixels.max() > level, mended, lambda: pixels)
