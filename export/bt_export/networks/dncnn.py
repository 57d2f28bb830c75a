"""DnCNN, which predicts an image's noise, and a slim network that is distilled from it."""

from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional

from bt_export.errors import RecipeError
from bt_runtime.errors import first_line

SHAPES = {"full": (20, 64, 1), "slim": (7, 32, 2)}  # convolutions, channels, and the side of a block of pixels
_SHIPPED = Path(__file__).with_name("weights")


class Denoiser(nn.Module):
    def __init__(self, name: str) -> None:
        super().__init__()
        depth, width, self.block = SHAPES[name]
        layers: list[nn.Module] = [nn.Conv2d(self.block**2, width, 3, padding=1), nn.ReLU(inplace=True)]
        for _ in range(depth - 2):
            layers += [nn.Conv2d(width, width, 3, padding=1, bias=False), nn.BatchNorm2d(width), nn.ReLU(inplace=True)]
        last = nn.Conv2d(width, self.block**2, 3, padding=1)
        self.layers = nn.Sequential(*layers, last)
        with torch.no_grad():  # near the identity at the start: twenty plain layers learn slowly from noise
            for layer in layers[2::3]:
                assert isinstance(layer, nn.Conv2d)
                layer.weight.mul_(0.3).add_(0.3 * nn.init.dirac_(torch.empty_like(layer.weight)))
            for values in last.parameters():
                values.zero_()

    def noise(self, grey: Tensor) -> Tensor:
        if self.block == 1:
            return self.layers(grey).float() / 16  # type: ignore[no-any-return]
        blocks = functional.pixel_unshuffle(grey, self.block).contiguous(memory_format=torch.channels_last)
        return functional.pixel_shuffle(self.layers(blocks).float() / 16, self.block)

    def forward(self, grey: Tensor) -> Tensor:
        return (grey - self.noise(grey)).clamp(0, 1)


def load_denoiser(name_or_path: str) -> Denoiser:
    """A shipped one by name, or a file from `bt-export train-denoiser`."""
    path = _SHIPPED / f"dncnn-{name_or_path}.safetensors" if name_or_path in SHAPES else Path(name_or_path)
    try:
        weights = load_file(path)
        denoiser = Denoiser("full" if weights["layers.0.weight"].shape[1] == 1 else "slim")
        denoiser.load_state_dict(weights)
    except (OSError, SafetensorError, KeyError, RuntimeError) as error:
        raise RecipeError(
            f"can't load the denoiser {name_or_path!r}: {first_line(error)}; "
            "expected full, slim or a file from `bt-export train-denoiser`"
        ) from error
    return denoiser.eval()
