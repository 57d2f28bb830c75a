"""The lesion kind of network: any timm backbone, a coarse map, and features pooled where that map points."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from bt_export.errors import RecipeError
from bt_export.networks.backbones import new_backbone
from bt_export.networks.base import Lesions, Net, Outputs
from bt_export.networks.layers import convolution, in_float, log_sum_exp
from bt_export.recipes.tables import Enhancement, Network

MAP_STRIDE = 8
# A power of two, and no offset: black is the convolutions' padding, and INT8 takes the bytes as they are.
GREY_UNIT = 64


class Trunk(nn.Module):
    """The convolutions, which are all that INT8 changes. Gives the features at strides 16 and 32."""

    def __init__(self, backbone: Any, width: int) -> None:
        super().__init__()
        fine, coarse = backbone.feature_info.channels()[-2:]
        self.backbone = backbone
        self.fine = convolution(fine, width)
        self.coarse = convolution(coarse, width)
        self.mix = nn.Sequential(convolution(width, width, 3, groups=width), convolution(width, width))

    def forward(self, grey: Tensor) -> tuple[Tensor, Tensor]:
        return self.merged(*self.backbone(grey))

    def merged(self, fine: Tensor, coarse: Tensor) -> tuple[Tensor, Tensor]:
        """From the backbone's last two stages."""
        context = self.coarse(coarse)
        return self.mix(self.fine(fine) + functional.interpolate(context, scale_factor=2.0)), context


class LesionNet(Net):
    """Whether there is a lesion depends on the map alone; its type on the features under the map's peak."""

    strides: tuple[int, ...] = (16, 32)  # of the backbone's stages that it takes

    def __init__(
        self, settings: Network, classes: int, background: int | None, load_weights: bool, enhancement: Enhancement
    ) -> None:
        super().__init__(settings, background, enhancement)
        stages = tuple(range(-len(self.strides), 0))
        backbone = new_backbone(settings, "", 1, load_weights, features_only=True, out_indices=stages)
        if (strides := backbone.feature_info.reduction()) != list(self.strides):
            raise RecipeError(f"{settings.backbone} ends at strides {strides}; expected {list(self.strides)}")
        self.freeze(backbone, settings.frozen_share)
        self.trunk = Trunk(backbone, settings.width)
        self.map = nn.Linear(settings.width, 4)  # four map cells for each feature cell
        self.dropout = nn.Dropout(settings.dropout)
        self.kind = nn.Linear(settings.width, classes - (background is not None))
        self.brain = nn.Linear(settings.width, 1)
        nn.init.constant_(self.map.bias, -2 * math.log(settings.size / MAP_STRIDE))  # even odds at the start

    def from_enhanced(self, levels: Tensor) -> Outputs:
        grid, context = self.trunk(levels * (1 / GREY_UNIT))
        with in_float(levels):
            side, grid = grid.shape[2], grid.float()
            cells = grid.permute(0, 2, 3, 1).flatten(1, 2)
            logits = self.map(cells)
            attention = logits.flatten(1).softmax(1).unflatten(1, (-1, 4)).sum(2)
            lesion = self.dropout((attention.unsqueeze(1) @ cells).squeeze(1))
            evidence, kind_total = (log_sum_exp(values) for values in (logits.flatten(1), self.kind(lesion)))
            map_logits = logits.reshape(-1, side, side, 2, 2).transpose(2, 3).reshape(-1, 2 * side, 2 * side)
            brain_logit = self.brain(context.float().mean((2, 3))).squeeze(1)
        return Outputs(torch.cat([lesion, evidence, kind_total], 1), Lesions(map_logits, brain_logit, grid))

    def tumour_map(self, outputs: Outputs) -> Tensor:
        """The map's shape, scaled so that its peak is the network's belief that there is a lesion at all."""
        assert outputs.lesions
        logits = outputs.lesions.map_logits
        return (logits - logits.amax((1, 2), keepdim=True)).exp() * outputs.features[:, -2].sigmoid()[:, None, None]

    def main_backbone(self) -> nn.Module:
        return self.trunk.backbone  # type: ignore[no-any-return]

    def linear_head(self) -> tuple[Tensor, Tensor]:
        """The background's logit is 0. A lesion class's is the map's evidence plus the log-probability of its kind."""
        weight = torch.cat([self.kind.weight, self.kind.weight.new_tensor([1, -1]).expand(len(self.kind.bias), 2)], 1)
        if self.background is None:
            return weight, self.kind.bias
        at = self.background
        weight, bias = (torch.cat([v[:at], torch.zeros_like(v[:1]), v[at:]]) for v in (weight, self.kind.bias))
        return weight, bias
