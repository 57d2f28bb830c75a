"""Backbones by name: those in the table here, and all of timm's. Each has `forward_features`."""

from collections.abc import Callable
from pathlib import Path
from statistics import fmean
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

NO_FILE = ("random", "pretrained")
_LEAST_TAKEN = 0.9  # timm splits or joins a few as it loads them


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


def _vbm_wide(settings: Network) -> nn.Module:
    """Large pools forgive a shifted edge. They come before the norms, which then have far fewer values to work on."""
    layers: list[nn.Module] = []
    for inputs, outputs, pool in ((1, 8, 4), (8, 32, 8), (32, 256, None)):
        layers += [nn.Conv2d(inputs, outputs, 5, padding=2), nn.MaxPool2d(pool) if pool else nn.Identity()]
        layers += [nn.BatchNorm2d(outputs), ACTIVATIONS[settings.activation](outputs)]
    return _Stack(nn.Sequential(*layers))


_OURS: dict[str, Callable[[Network], nn.Module]] = {
    "mica": lambda settings: Mica(settings.without),
    "vbm": _vbm,
    "vbm_wide": _vbm_wide,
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
    given = weights if load_weights else "random"
    expected = f"expected {name}'s state dict in network.{key}weights=FILE, as .safetensors or from torch.save"
    stored = None if given in NO_FILE else _read(given, expected)
    try:
        backbone = (
            _ours(settings, name, given, channels) if name in _OURS else _timm(settings, name, given, channels, options)
        )
    except Exception as error:  # the hub's client and the weight formats raise many kinds
        advice = f"to use a local file, pass --set network.{key}weights=FILE" if stored is None else expected
        raise RecipeError(f"can't build {name} with the weights {weights!r}: {first_line(error)}; {advice}") from error
    if stored is not None and _share_taken(backbone, stored) < _LEAST_TAKEN:
        raise RecipeError(f"{weights} holds the weights of another network; {expected}")
    return backbone


def _read(path: str, expected: str) -> dict[str, Any]:
    if not Path(path).is_file():
        raise RecipeError(f"found no file of weights {path!r}; {expected}")
    try:
        return dict(load_state_dict(path))
    except Exception as error:  # torch tries any other file as a pickle, and its advice is to run that
        raise RecipeError(f"{path} is damaged, or is another kind of file; {expected}") from error


def _share_taken(backbone: nn.Module, stored: dict[str, Any]) -> float:
    """Of its kernels. timm leaves those that a file lacks random, and renames others, so they are known by value."""
    peaks = {one.float().max().item() for one in stored.values() if isinstance(one, Tensor) and one.ndim > 1}
    kernels = [one for one in backbone.parameters() if one.ndim > 1][1:]  # the first is adapted to our channels
    return fmean(one.max().item() in peaks for one in kernels)


def _timm(settings: Network, name: str, weights: str, channels: int, options: dict[str, Any]) -> nn.Module:
    if settings.drop_path:
        options["drop_path_rate"] = settings.drop_path
    if weights not in NO_FILE:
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
        if lacking := backbone.load_state_dict(state, strict=False).missing_keys:
            raise ValueError(f"they lack {lacking[0]}")
    first = next(layer for layer in backbone.modules() if isinstance(layer, nn.Conv2d))
    if first.in_channels == 3 and not isinstance(backbone, Mica):
        first.weight, first.in_channels = nn.Parameter(adapt_input_conv(channels, first.weight.detach())), channels
    elif channels != 1:
        raise ValueError("it takes one channel")
    return backbone
