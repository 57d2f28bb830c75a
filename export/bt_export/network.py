"""The network: any timm backbone, a lesion map, and features pooled where that map points."""

import math
from pathlib import Path
from typing import Any, NamedTuple

import timm
import torch
from torch import Tensor, nn
from torch.nn import functional

from bt_export.errors import RecipeError
from bt_export.recipe import Network
from bt_runtime.errors import first_line

MAP_STRIDE = 8
_GREY_UNIT = (
    64  # a power of two, and no offset: black is the convolutions' padding, and INT8 takes the bytes as they are
)


class Outputs(NamedTuple):
    features: Tensor  # what every head classifies
    map_logits: Tensor
    brain_logit: Tensor
    cells: Tensor  # (batch, width, side, side): the features of each place, before pooling


class Trunk(nn.Module):
    """The convolutions, which are all that INT8 changes. Gives the features at strides 16 and 32."""

    def __init__(self, backbone: Any, width: int) -> None:
        super().__init__()
        fine, coarse = backbone.feature_info.channels()
        self.backbone = backbone
        self.fine = _convolution(fine, width)
        self.coarse = _convolution(coarse, width)
        self.mix = nn.Sequential(_convolution(width, width, 3, groups=width), _convolution(width, width))

    def forward(self, grey: Tensor) -> tuple[Tensor, Tensor]:
        fine, coarse = self.backbone(grey)
        context = self.coarse(coarse)
        return self.mix(self.fine(fine) + functional.interpolate(context, scale_factor=2.0)), context


class LesionNet(nn.Module):
    """Whether there is a lesion depends on the map alone; its type on the features under the map's peak."""

    def __init__(self, settings: Network, classes: int, background: int | None, load_weights: bool) -> None:
        super().__init__()
        self.background = background
        self.trunk = Trunk(_backbone(settings, load_weights), settings.width)
        self.map = nn.Linear(settings.width, 4)  # four map cells for each feature cell
        self.dropout = nn.Dropout(settings.dropout)
        self.kind = nn.Linear(settings.width, classes - (background is not None))
        self.brain = nn.Linear(settings.width, 1)
        nn.init.constant_(self.map.bias, -2 * math.log(settings.size / MAP_STRIDE))  # even odds at the start

    def forward(self, images: Tensor) -> Outputs:
        """`images` are bytes of shape (batch, size, size)."""
        grid, context = self.trunk(images.float().unsqueeze(1) * (1 / _GREY_UNIT))
        with torch.autocast(images.device.type, enabled=False):
            side, grid = grid.shape[2], grid.float()
            cells = grid.permute(0, 2, 3, 1).flatten(1, 2)
            logits = self.map(cells)
            attention = logits.flatten(1).softmax(1).unflatten(1, (-1, 4)).sum(2)
            lesion = self.dropout((attention.unsqueeze(1) @ cells).squeeze(1))
            evidence, kind_total = (_log_sum_exp(values) for values in (logits.flatten(1), self.kind(lesion)))
            map_logits = logits.reshape(-1, side, side, 2, 2).transpose(2, 3).reshape(-1, 2 * side, 2 * side)
            brain_logit = self.brain(context.float().mean((2, 3))).squeeze(1)
        return Outputs(torch.cat([lesion, evidence, kind_total], 1), map_logits, brain_logit, grid)

    def linear_head(self) -> tuple[Tensor, Tensor]:
        """Weights and bias that turn features into class logits.

        The background's logit is 0, and a lesion class's is the map's evidence plus the log-probability of its kind.
        """
        weight = torch.cat([self.kind.weight, self.kind.weight.new_tensor([1, -1]).expand(len(self.kind.bias), 2)], 1)
        if self.background is None:
            return weight, self.kind.bias
        at = self.background
        weight, bias = (torch.cat([v[:at], torch.zeros_like(v[:1]), v[at:]]) for v in (weight, self.kind.bias))
        return weight, bias


def _log_sum_exp(values: Tensor) -> Tensor:
    """Spelled out, because engines differ in whether their ReduceLogSumExp overflows."""
    top = values.detach().amax(1, keepdim=True)
    return top + (values - top).exp().sum(1, keepdim=True).log()


def _convolution(inputs: int, outputs: int, kernel: int = 1, groups: int = 1) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, groups=groups, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))


def _backbone(settings: Network, load_weights: bool) -> Any:
    if not timm.is_model(settings.backbone):
        raise RecipeError(f"timm has no backbone {settings.backbone!r}")
    pretrained = load_weights and settings.weights != "random"
    options: dict[str, Any] = {"drop_path_rate": settings.drop_path} if settings.drop_path else {}
    if pretrained and settings.weights != "pretrained":
        options["pretrained_cfg_overlay"] = {"file": str(Path(settings.weights))}
    try:
        backbone: Any = timm.create_model(
            settings.backbone, pretrained=pretrained, in_chans=1, features_only=True, out_indices=(-2, -1), **options
        )
    except Exception as error:  # the hub's client and the weight formats raise many kinds
        raise RecipeError(
            f"can't build {settings.backbone} with the weights {settings.weights!r}: {first_line(error)}; "
            "to use a local file, pass --set network.weights=FILE"
        ) from error
    if backbone.feature_info.reduction() != [16, 32]:
        raise RecipeError(
            f"{settings.backbone} ends at strides {backbone.feature_info.reduction()}; expected 16 and 32"
        )
    return backbone
