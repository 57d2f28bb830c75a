"""Ten statistics of the grey-level co-occurrence matrix, for each pixel and its right-hand neighbour."""

import torch
from torch import Tensor, nn

LEVELS = 8
STATISTICS = (
    "contrast",
    "dissimilarity",
    "homogeneity",
    "inverse difference moment",
    "normalised inverse difference moment",
    "correlation",
    "energy",
    "entropy",
    "difference variance",
    "maximum probability",
)


class Glcm(nn.Module):
    """Gives (batch, 10), in the order of `STATISTICS`."""

    def __init__(self) -> None:
        super().__init__()
        levels = torch.arange(LEVELS).float()
        self.levels = nn.Buffer(levels[:, None], persistent=False)
        self.i, self.j = (
            nn.Buffer(v.flatten(), persistent=False) for v in torch.meshgrid(levels, levels, indexing="ij")
        )
        d = (self.i - self.j).abs()
        weights = [d**2, d, 1 / (1 + d), 1 / (1 + d**2), 1 / (1 + (d / LEVELS) ** 2)]
        self.weights = nn.Buffer(torch.stack(weights, 1), persistent=False)

    def forward(self, grey: Tensor) -> Tensor:
        level = (grey * LEVELS).floor().clamp(0, LEVELS - 1)
        left, right = ((part.flatten(2) == self.levels).float() for part in (level[..., :-1], level[..., 1:]))
        p = (left @ right.transpose(1, 2)).flatten(1) / left.shape[2]
        sums = p @ self.weights
        i, j = (index - (p * index).sum(1, keepdim=True) for index in (self.i, self.j))
        correlation = (p * i * j).sum(1) / ((p * i * i).sum(1) * (p * j * j).sum(1) + 1e-12).sqrt()
        entropy = -(p * p.clamp(min=1e-12).log()).sum(1)
        others = [correlation, (p * p).sum(1), entropy, sums[:, 0] - sums[:, 1] ** 2, p.amax(1)]
        return torch.cat([sums, torch.stack(others, 1)], 1)
