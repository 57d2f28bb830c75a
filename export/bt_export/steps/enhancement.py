"""Steps from a grey image to a grey image."""

from collections.abc import Sequence

import numpy as np
import torch
from scipy.ndimage import gaussian_filter1d
from torch import Tensor, nn
from torch.nn import functional

_LEAST_SINGULAR_VALUE = 1e-4


class Amplify(nn.Module):
    """The mean over `sigmas` of `x + gain * (x - blur(x, sigma))`, clipped.

    A wide blur is `B x B'` for a matrix B of low rank, so all of them together are four thin matrix products.
    """

    def __init__(self, shape: tuple[int, int], sigmas: Sequence[float], gain: float) -> None:
        super().__init__()
        self.gain = gain
        (up, down), (right, left) = (_blur_factors(side, sigmas) for side in shape)
        blocks = [np.ones((len(rows), len(columns))) for rows, columns in zip(down, left, strict=True)]
        self.down, self.left = (nn.Buffer(torch.tensor(np.vstack(v)).float(), persistent=False) for v in (down, left))
        self.up, self.right = (nn.Buffer(torch.tensor(np.hstack(v)).float(), persistent=False) for v in (up, right))
        same_sigma = torch.block_diag(*map(torch.tensor, blocks)).float()
        self.mix = nn.Buffer(same_sigma * (gain / len(sigmas)), persistent=False)

    def forward(self, grey: Tensor) -> Tensor:
        blurred = self.up @ (self.down @ grey @ self.left.T * self.mix) @ self.right.T
        return (grey * (1 + self.gain) - blurred).clamp(0, 1)


def _blur_factors(side: int, sigmas: Sequence[float]) -> tuple[list[np.ndarray], list[np.ndarray]]:
    outer, inner = [], []
    for sigma in sigmas:
        u, values, v = np.linalg.svd(gaussian_filter1d(np.eye(side), sigma, axis=0, mode="mirror"))
        kept = values > _LEAST_SINGULAR_VALUE
        outer.append(u[:, kept] * values[kept])
        inner.append(v[kept])
    return outer, inner


class Gamma(nn.Module):
    def __init__(self, gamma: float) -> None:
        super().__init__()
        self.gamma = gamma

    def forward(self, grey: Tensor) -> Tensor:
        return grey**self.gamma


class MinMax(nn.Module):
    def forward(self, grey: Tensor) -> Tensor:
        low, high = grey.amin((2, 3), keepdim=True), grey.amax((2, 3), keepdim=True)
        return (grey - low) / (high - low).clamp(min=1e-6)


class Closing(nn.Module):
    """Morphological, with a 3 x 3 square."""

    def forward(self, grey: Tensor) -> Tensor:
        return -functional.max_pool2d(-functional.max_pool2d(grey, 3, 1, 1), 3, 1, 1)
