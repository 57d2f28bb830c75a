"""Test-time augmentation with fixed views."""

import cv2
import numpy as np
import torch
from torch import Tensor, nn

VIEWS = ((0, 1.0), (-7, 1.0), (7, 1.0), (-3, 1.125), (3, 1.25))  # degrees, and the gain in brightness
_SUBPIXELS = 32  # weights in powers of two keep every sum exact, so that all engines round alike


class Views(nn.Module):
    """From grey levels (batch, rows, columns) to (batch * views, rows, columns), each image's views together."""

    def __init__(self, shape: tuple[int, int]) -> None:
        super().__init__()
        self.shape = rows, columns = shape
        y, x = np.indices(shape).reshape(2, -1)
        places, weights = [], []
        for degrees, gain in VIEWS:
            to_source = cv2.getRotationMatrix2D(((columns - 1) / 2, (rows - 1) / 2), -degrees, 1)
            source = np.round(to_source @ (x, y, np.ones_like(x)) * _SUBPIXELS) / _SUBPIXELS
            corners = np.floor(source) + np.array([(0, 0), (0, 1), (1, 0), (1, 1)])[..., None]
            inside = corners.clip(0, [[columns - 1], [rows - 1]])
            places.append(inside[:, 1] * columns + inside[:, 0])
            weights.append(gain * ((1 - abs(corners - source)) * (inside == corners)).prod(axis=1))
        self.places = nn.Buffer(torch.tensor(np.hstack(places), dtype=torch.int32), persistent=False)
        self.weights = nn.Buffer(torch.tensor(np.hstack(weights)).float(), persistent=False)

    def forward(self, levels: Tensor) -> Tensor:
        corners = levels.flatten(1).index_select(1, self.places.flatten()).unflatten(1, (4, -1))
        mixed: Tensor = (corners * self.weights).sum(1)
        return (mixed + 0.5).floor().clamp(max=255).reshape(-1, *self.shape)
