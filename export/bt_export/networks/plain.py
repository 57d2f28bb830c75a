"""The papers' kind of network: one or two backbones, pooling, dense layers and a linear layer."""

from functools import partial
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from bt_export.errors import RecipeError
from bt_export.networks.backbones import new_backbone
from bt_export.networks.base import Net, Outputs
from bt_export.networks.layers import ACTIVATIONS, POOLINGS, in_float
from bt_export.networks.taps import tapped
from bt_export.recipes.tables import Enhancement, Network
from bt_export.steps.maps import WithMaps

_IMAGENET_MEAN, _IMAGENET_DEVIATION = 0.449, 0.226  # of the three channels together


class PlainNet(Net):
    def __init__(
        self, settings: Network, classes: int, background: int | None, load_weights: bool, enhancement: Enhancement
    ) -> None:
        super().__init__(settings, background, enhancement)
        self.backbone = new_backbone(settings, "", 1, load_weights)
        self.maps, self.maps_backbone = WithMaps(settings.maps), None
        if settings.maps_backbone:
            self.maps_backbone = new_backbone(settings, "maps_", 1 + len(settings.maps), load_weights)
        self.freeze(self.backbone, settings.frozen_share)
        with torch.no_grad():
            self.eval()
            widths = (self._pooled(torch.zeros(1, 1, *settings.shape)).shape[1], *settings.dense)
        self.dense = nn.Sequential()
        for inputs, outputs in pairwise(widths):
            self.dense.extend([nn.Dropout(settings.dropout)] * bool(self.dense))
            self.dense.append(nn.Linear(inputs, outputs))
            self.dense.extend([nn.BatchNorm1d(outputs)] * settings.dense_batch_norm)
            self.dense.append(ACTIVATIONS[settings.activation](outputs))
        self.dropout, self.last = nn.Dropout(settings.dropout), nn.Linear(widths[-1], classes)
        self.train()

    def from_enhanced(self, levels: Tensor) -> Outputs:
        pooled = self._pooled(levels / 255)
        with in_float(levels):
            return Outputs(self.dropout(self.dense(pooled)))

    def linear_head(self) -> tuple[Tensor, Tensor]:
        return self.last.weight, self.last.bias

    def main_backbone(self) -> nn.Module:
        return self.backbone  # type: ignore[no-any-return]

    def _pooled(self, grey: Tensor) -> Tensor:
        streams = [(self.backbone, grey, self.settings.ends_at)]
        if self.maps_backbone:
            with in_float(grey):
                streams.append((self.maps_backbone, self.maps(grey), ""))
        pooled = []
        for backbone, values, ends_at in streams:
            if self.scale != 1:
                shape = [max(32, round(side * self.scale / 32) * 32) for side in self.settings.shape]
                values = functional.interpolate(values, shape, mode="bilinear", antialias=True)
            if self.settings.normalise:
                values = (values - _IMAGENET_MEAN) / _IMAGENET_DEVIATION
            forward = partial(backbone.forward_features, values)
            grid = tapped(backbone, ends_at, forward) if ends_at else forward()
            if grid.ndim != 4:
                raise RecipeError(f"the backbone ends in {grid.ndim} dimensions; expected a convolutional network")
            pooled.append(POOLINGS[self.settings.pooling](grid).float())
        return torch.cat(pooled, 1)
