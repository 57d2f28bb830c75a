"""From the slabs of a series to the few numbers that its head decides by. Sizes are in millimetres."""

from collections.abc import Collection

import torch
from torch import Tensor, nn

BOXES_MM = (8.0, 18.0)  # a lesion must fill the first box to count at all, and the second to be sure
_FLOOR = 0.01  # nearer to 0 or 1, a peak says no more
_DOUBT = 0.25  # of an unproven type's probability is spread over all types
_TINY = 1e-9


class SeriesPooling(nn.Module):
    """Gives `features` for the head, and the class probabilities if it finds no lesion and if it finds one.

    A type outside `proven` can be the likeliest, but never likely enough to be named.
    """

    spread: Tensor
    clear: Tensor

    def __init__(self, classes: int, background: int, proven: Collection[int]) -> None:
        super().__init__()
        identity = torch.eye(classes)
        is_type = 1 - identity[background]
        doubt = torch.tensor([0 if index in proven else _DOUBT for index in range(classes)])[:, None]
        spread = (1 - doubt) * identity + doubt * is_type / is_type.sum()
        self.register_buffer("spread", is_type[:, None] * spread)
        self.register_buffer("clear", identity[background][None])

    def forward(self, tumour_map: Tensor, probabilities: Tensor, spacing_mm: Tensor) -> tuple[Tensor, Tensor]:
        """The features are the log-odds of the mask's highest mean in a box of each size."""
        peaks = torch.stack([_box_means(tumour_map, spacing_mm, side_mm).amax((0, 1, 2)) for side_mm in BOXES_MM])
        features = torch.log((peaks + _FLOOR) / (1 - peaks + _FLOOR))[None]
        votes = tumour_map.square().sum((1, 2))[None] @ probabilities  # slabs through the lesion's middle know best
        types = votes.clamp(min=_TINY) @ self.spread
        return features, torch.cat([self.clear, types / types.sum()])


def _box_means(mask: Tensor, spacing_mm: Tensor, side_mm: float) -> Tensor:
    across = _averaging(mask.shape[1], side_mm / spacing_mm[1])
    in_plane = across @ mask @ across.T
    return (_averaging(mask.shape[0], side_mm / spacing_mm[0]) @ in_plane.flatten(1)).reshape(mask.shape)


def _averaging(count: int, width: Tensor) -> Tensor:
    """A matrix that takes the mean over `width` cells, which need not be a whole number, nor lie inside the series."""
    places = torch.arange(count, dtype=torch.float32)
    overlap = (width / 2 + 0.5 - (places[:, None] - places[None]).abs()).clamp(0, 1)
    return overlap / overlap.sum(1, keepdim=True)
