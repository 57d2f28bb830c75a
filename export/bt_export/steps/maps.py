"""Radiomic maps, each one more channel of about the range 0 to 1. They take whole grey levels from 0 to 255."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from skimage.draw import line
from skimage.filters import gabor_kernel
from torch import Tensor, nn
from torch.nn import functional

HOG_CELL, HOG_BINS, HOG_UNIT = 8, 9, 64
GABOR_FREQUENCIES, GABOR_ANGLES, GABOR_UNIT = (0.25, 0.4), tuple(math.pi * n / 4 for n in range(4)), 32
WAVELET_UNIT = 128


def _constant(values: object) -> Tensor:
    return nn.Buffer(torch.tensor(np.array(values), dtype=torch.float32), persistent=False)


class Hog(nn.Module):
    """scikit-image's picture of the histograms: in each cell, a line for each orientation, as bright as its bin."""

    def __init__(self) -> None:
        super().__init__()
        angles = np.arange(HOG_BINS)[:, None, None] * np.pi / HOG_BINS
        self.cos, self.sin = _constant(np.cos(angles)), _constant(np.sin(angles))
        lines, centre = np.zeros((HOG_BINS, HOG_CELL, HOG_CELL)), HOG_CELL // 2
        for index, picture in enumerate(lines):
            dr, dc = (f(np.pi * (index + 0.5) / HOG_BINS) * (centre - 1) for f in (np.sin, np.cos))
            picture[line(int(centre - dc), int(centre + dr), int(centre + dc), int(centre - dr))] = 1 / HOG_UNIT
        # The sums are over all angles from a bin's start on, so a line is drawn as its difference from the one before.
        self.lines = _constant(np.diff(lines, axis=0, prepend=0).reshape(HOG_BINS, -1).T[..., None, None])

    def forward(self, levels: Tensor) -> Tensor:
        dy = functional.pad(levels[:, :, 2:] - levels[:, :, :-2], (0, 0, 1, 1))
        dx = functional.pad(levels[..., 2:] - levels[..., :-2], (1, 1, 0, 0))
        magnitude = (dx * dx + dy * dy).sqrt()
        dx = dx * (dy * 512 + dx).sign()  # into the upper half plane
        reached = (dy.abs() * self.cos >= dx * self.sin).float() * magnitude
        down, across = (
            torch.eye(side // HOG_CELL).repeat_interleave(HOG_CELL, 0).to(dx) / HOG_CELL for side in dx.shape[2:]
        )
        cells = down.T @ (reached @ across)  # the cells' means, far faster than the engines' pooling
        return functional.pixel_shuffle(functional.conv2d(cells, self.lines), HOG_CELL)


class Lbp(nn.Module):
    """Eight points on a circle of radius 1. Whole-number weights keep ties the same on every engine."""

    def __init__(self) -> None:
        super().__init__()
        kernels = np.zeros((8, 1, 3, 3))
        for index, (kernel,) in enumerate(kernels):
            row, column = (1 + round(f(index * math.pi / 4)) for f in (lambda a: -math.sin(a), math.cos))
            kernel[row, 1] = kernel[1, column] = 70 * (index % 2)  # 169 to 70 is the bilinear ratio, to 1 in 30,000
            kernel[row, column], kernel[1, 1] = 169, 0
            kernel[1, 1] = -kernel.sum()
        self.kernels, self.bits = _constant(kernels), _constant(2.0 ** np.arange(8)[:, None, None] / 255)

    def forward(self, levels: Tensor) -> Tensor:
        return torch.where(functional.conv2d(levels, self.kernels, padding=1) > -0.5, self.bits, 0).sum(1, keepdim=True)


class Gabor(nn.Module):
    """The strongest response of a bank of two scales and four orientations."""

    def __init__(self) -> None:
        super().__init__()
        bank = [gabor_kernel(frequency, angle).real for frequency in GABOR_FREQUENCIES for angle in GABOR_ANGLES]
        side = max(map(len, bank))
        self.bank = _constant([np.pad(kernel, (side - len(kernel)) // 2)[None] / GABOR_UNIT for kernel in bank])

    def forward(self, levels: Tensor) -> Tensor:
        return functional.conv2d(levels, self.bank, padding=self.bank.shape[2] // 2).abs().amax(1, keepdim=True)


class Wavelet(nn.Module):
    """The magnitude of the three detail bands of one Haar level, at the image's size."""

    def __init__(self) -> None:
        super().__init__()
        bands = np.array([[1, 1, -1, -1], [1, -1, 1, -1], [1, -1, -1, 1]])
        self.bands = _constant(bands.reshape(3, 1, 2, 2) / (2 * WAVELET_UNIT))

    def forward(self, levels: Tensor) -> Tensor:
        details = functional.conv2d(levels, self.bands, stride=2)
        return functional.interpolate((details * details).sum(1, keepdim=True).sqrt(), scale_factor=2.0)


MAPS: dict[str, type[nn.Module]] = {"hog": Hog, "lbp": Lbp, "gabor": Gabor, "wavelet": Wavelet}


class WithMaps(nn.Module):
    """The image, then the named maps, as channels."""

    def __init__(self, names: Sequence[str]) -> None:
        super().__init__()
        self.maps = nn.ModuleList(MAPS[name]() for name in names)

    def forward(self, grey: Tensor) -> Tensor:
        levels = (grey * 255 + 0.501).floor()
        return torch.cat([grey, *(step(levels) for step in self.maps)], 1)
