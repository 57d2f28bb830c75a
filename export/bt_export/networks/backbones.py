"""Backbones by name: those in the table here, and all of timm's. Each has `forward_features`."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import timm
import torchvision
from timm.models import adapt_input_conv, load_state_dict
from torch import Tensor, nn

from bt_export.errors import RecipeError
from bt_export.networks.layers import ACTIVATIONS
from bt_export.networks.mica import Mica
from bt_export.networks.nasnet import NasNetMobile
from bt_export.recipes.tables import Network
from bt_runtime.errors import first_line


class _Stack(nn.Module):
    def __init__(self, features: nn.Module) -> None:
        super().__init__()
        self.features = features

    def forward_features(self, values: Tensor) -> Any:
        return self.features(values)


def _vbm(settings: Network) -> nn.Module:
    layers: list[nn.Module] = []
    for inputs, outputs in ((1, 8), (8, 16), (16, 32)):
        layers += [nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs)]
        layers += [ACTIVATIONS[settings.activation](outputs), nn.MaxPool2d(2)]
    return _Stack(nn.Sequential(*layers[:-1]))


_OURS: dict[str, Callable[[Network], nn.Module]] = {
    "mica": lambda settings: Mica(settings.without),
    "vbm": _vbm,
    "nasnet_mobile": lambda _: NasNetMobile(),
    "squeezenet1_1": lambda _: _Stack(torchvision.models.squeezenet1_1().features),
}
_PUBLISHED = {"squeezenet1_1": torchvision.models.SqueezeNet1_1_Weights.DEFAULT}


def new_backbone(settings: Network, key: str, channels: int, load_weights: bool, **options: Any) -> Any:
    """`key` is "" for the main backbone, or the prefix of the other one's keys. `options` are timm's."""
    name, weights = getattr(settings, f"{key}backbone"), getattr(settings, f"{key}weights")
    if not (timm.is_model(name) or (name in _OURS and not options)):
        others = (
            f"; {name} needs network.kind = 'plain'" if name in _OURS else f", and it is none of: {', '.join(_OURS)}"
        )
        raise RecipeError(f"timm has no backbone {name!r}{others}")
    try:
        given = weights if load_weights else "random"
        return (
            _ours(settings, name, given, channels) if name in _OURS else _timm(settings, name, given, channels, options)
        )
    except Exception as error:  # the hub's client and the weight formats raise many kinds
        raise RecipeError(
            f"can't build {name} with the weights {weights!r}: {first_line(error)}; "
            f"to use a local file, pass --set network.{key}weights=FILE"
        ) from error


def _timm(settings: Network, name: str, weights: str, channels: int, options: dict[str, Any]) -> nn.Module:
    if settings.drop_path:
        options["drop_path_rate"] = settings.drop_path
    if weights not in ("random", "pretrained"):
        options["pretrained_cfg_overlay"] = {"file": str(Path(weights))}
    if "features_only" not in options:
        options["num_classes"] = 0
    return timm.create_model(name, pretrained=weights != "random", in_chans=channels, **options)


def _ours(settings: Network, name: str, weights: str, channels: int) -> nn.Module:
    backbone = _OURS[name](settings)
    if weights != "random":
        if weights == "pretrained" and name not in _PUBLISHED:
            raise ValueError("none are published")
        state = _PUBLISHED[name].get_state_dict() if weights == "pretrained" else load_state_dict(weights)
        backbone.load_state_dict({key: state[key] for key in backbone.state_dict()})
    first = next(layer for layer in backbone.modules() if isinstance(layer, nn.Conv2d))
    if first.in_channels == 3 and not isinstance(backbone, Mica):
        first.weight, first.in_channels = nn.Parameter(adapt_input_conv(channels, first.weight.detach())), channels
    elif channels != 1:
        raise ValueError("it takes one channel")
    return backbone
