"""`bt_runtime.fit` in tensor operators, for frames of one size. It rounds where the host does."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from bt_runtime.preprocess import window as host

_MOST_SPIKES = 2 * (1 - host.WHITE_RANK)  # of the pixels: a spike lies above white, and twice that share is ample


class Fit(nn.Module):
    """From a frame (rows, columns) to the model's input (1, size, size), and whether the frame is blank."""

    def __init__(self, shape: tuple[int, int], size: int, aspect: float) -> None:
        super().__init__()
        self.shape, self.size, self.aspect = shape, size, aspect
        places = host.survey(np.arange(np.prod(shape), dtype=np.float32).reshape(shape))
        self.places = nn.Buffer(torch.tensor(places).long().flatten(), persistent=False)

    def forward(self, frame: Tensor) -> tuple[Tensor, Tensor]:
        pixels, (rows, columns) = frame.float(), self.shape
        points = pixels.flatten().index_select(0, self.places)
        black, white = _window(points)
        tissue = (points > black + host.TISSUE_LEVEL * (white - black)).float().reshape(1, 1, host.SURVEY_SIDE, -1)
        area = (functional.avg_pool2d(functional.pad(tissue, (1, 1, 1, 1), "replicate"), 3, 1) > 0.5).float()[0, 0]
        is_blank = (white <= black) | (area.sum() < host.MIN_TISSUE_POINTS)
        (left, right), (top, bottom) = (_edges(area.sum(axis)) for axis in (0, 1))
        width = (host.MARGIN * torch.maximum((right - left) * columns, (bottom - top) * rows * self.aspect)).clamp(
            min=1
        )

        clean = self._without_spikes(pixels, black + host.SPIKE_WINDOWS * (white - black))
        gain = 255 / (white - black).double().clamp(min=1e-30)
        grey = ((clean - black) * gain.float() + host.TIE_BREAK).round().clamp(0, 255)

        side = 2 * self.size
        steps = [width / self.aspect / side, width / side]
        starts = [((top + bottom) * rows - width / self.aspect) / 2, ((left + right) * columns - width) / 2]
        if host.MARGIN * max(columns, rows * self.aspect) / min(self.aspect, 1) > 2 * side:  # it may need shrinking
            is_large = torch.maximum(*steps) > 2
            scales = [
                torch.where(is_large, (n / step.clamp(min=1)).round() / n, 1)
                for n, step in zip(self.shape, steps, strict=True)
            ]
            grey = (_area_weights(rows, scales[0]) @ grey @ _area_weights(columns, scales[1]).T).round()
            steps, starts = ([one * scale for one, scale in zip(both, scales, strict=True)] for both in (steps, starts))
        for step, start in zip(steps, starts, strict=True):
            grey = _interpolated(grey, start + (step - 1) / 2 + step * torch.arange(side)).T
        return (functional.avg_pool2d(grey.round()[None], 2) + 0.5).floor().to(torch.uint8), is_blank

    def _without_spikes(self, pixels: Tensor, level: Tensor) -> Tensor:
        """A graph's shapes are fixed, so the median is worked out for a fixed count of the brightest pixels."""
        rows, columns = self.shape
        values, places = pixels.flatten().topk(int(_MOST_SPIKES * rows * columns) + 1)
        padded = functional.pad(pixels[None], (2, 2, 2, 2), "replicate").flatten()
        offsets = (torch.arange(5)[:, None] * (columns + 4) + torch.arange(5)).flatten()
        windows = padded.index_select(0, ((places + places // columns * 4)[:, None] + offsets).flatten())
        medians = windows.reshape(-1, 25).topk(13).values[:, -1]
        return pixels.flatten().scatter(0, places, torch.where(values > level, medians, values)).reshape(rows, columns)


def _window(points: Tensor) -> tuple[Tensor, Tensor]:
    ranked, last = points.sort().values, len(points) - 1
    black, bright = ranked[int(last * host.BLACK_RANK)], ranked[int(last * host.WHITE_RANK)]
    level = (black.double() + host.TISSUE_LEVEL * (bright - black).double()).float()
    first_tissue = (ranked <= level).long().sum().clamp(max=last)
    place = first_tissue + ((last - first_tissue).double() * host.WHITE_RANK).long()
    return black, ranked.index_select(0, place[None])[0]


def _edges(areas: Tensor) -> Tensor:
    """Where, from 0 to 1, the running sum of `areas` reaches the box's two ranks."""
    ranks = torch.tensor(host.BOX_RANKS.tolist())[:, None] * areas.sum()
    return ((ranks - areas.cumsum(0) + areas) / areas.clamp(min=1e-6)).clamp(0, 1).mean(1)


def _area_weights(count: int, scale: Tensor) -> Tensor:
    """A matrix that shrinks by `scale`, with rows of zeros after the last."""
    target, source = torch.arange(count).float()[:, None], torch.arange(count).float()
    return (torch.minimum(target + 1, (source + 1) * scale) - torch.maximum(target, source * scale)).clamp(min=0)


def _interpolated(image: Tensor, places: Tensor) -> Tensor:
    """Rows at these places, with black beyond the edges."""
    padded, below = functional.pad(image, (0, 0, 1, 1)), places.floor()
    first, second = (padded.index_select(0, (below.long() + n).clamp(0, len(padded) - 1)) for n in (1, 2))
    return first + (places - below)[:, None] * (second - first)
