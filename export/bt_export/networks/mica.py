"""The compact backbone of the `mica` method."""

from collections.abc import Collection
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from bt_export.networks.layers import in_float

_WIDTHS = (32, 32, 64, 128, 256)


class _Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, without: Collection[str]) -> None:
        super().__init__()
        reach = 1 if "dilation" in without else 2
        self.depthwise = nn.Conv2d(inputs, inputs, 3, padding=reach, dilation=reach, groups=inputs)
        self.main = nn.Sequential(nn.Conv2d(inputs, outputs, 1), nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))
        units = max(4, outputs // 16)
        gate = nn.Sequential(nn.Linear(outputs, units), nn.ReLU(), nn.Linear(units, outputs), nn.Sigmoid())
        self.gate = None if "attention" in without else gate
        self.skip = None if "residual" in without else nn.Conv2d(inputs, outputs, 1)

    def forward(self, values: Tensor) -> Tensor:
        main: Tensor = self.main(self._depthwise(values))
        if self.gate:
            main = main * self.gate(functional.adaptive_avg_pool2d(main, 1).flatten(1))[:, :, None, None]
        return main + self.skip(values) if self.skip else main

    def _depthwise(self, values: Tensor) -> Tensor:
        """The gradient of a dilated convolution is slow on a CPU. It is a plain one on each of four subgrids."""
        layer, (batch, channels, rows, columns) = self.depthwise, values.shape
        if not self.training or layer.dilation == (1, 1) or layer.bias is None or rows % 2 or columns % 2:
            return layer(values)  # type: ignore[no-any-return]
        with in_float(values):
            split = values.permute(0, 2, 3, 1).reshape(batch, rows // 2, 2, columns // 2, 2, channels).transpose(2, 3)
            grids = split.flatten(3).float().permute(0, 3, 1, 2)
            done = torch.conv2d(grids, layer.weight.repeat(4, 1, 1, 1), layer.bias.repeat(4), 1, 1, 1, 4 * channels)
        woven: Tensor = done.to(values.dtype).permute(0, 2, 3, 1).unflatten(3, (2, 2, channels)).transpose(2, 3)
        return woven.reshape(batch, rows, columns, channels).permute(0, 3, 1, 2)


class Mica(nn.Module):
    def __init__(self, without: Collection[str] = ()) -> None:
        super().__init__()
        self.stem = nn.Conv2d(3, _WIDTHS[0], 3, padding=1)
        blocks = [layer for pair in pairwise(_WIDTHS) for layer in (_Block(*pair, without), nn.MaxPool2d(2))]
        self.layers = nn.Sequential(nn.BatchNorm2d(_WIDTHS[0]), nn.ReLU(inplace=True), *blocks[:-1])
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d | nn.Linear) and layer.bias is not None:
                nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
                nn.init.zeros_(layer.bias)

    def forward_features(self, grey: Tensor) -> Tensor:
        """The paper's three input channels are equal, so one channel meets the sum of their weights."""
        first = functional.conv2d(grey, self.stem.weight.sum(1, keepdim=True), self.stem.bias, padding=1)
        if (
            not torch.compiler.is_exporting()
        ):  # one input channel leaves the layout open, and the other one is far slower
            first = first.contiguous(memory_format=torch.channels_last)
        return self.layers(first)  # type: ignore[no-any-return]
