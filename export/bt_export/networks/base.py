"""What the trainer and the exporter expect of a network."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor, nn
from torch.nn import functional

from bt_export.networks.dncnn import load_denoiser
from bt_export.networks.layers import in_float
from bt_export.recipes.tables import Enhancement, Network
from bt_export.steps.enhancement import Amplify, Closing, Gamma, MinMax

_STEPS: dict[str, Callable[[Enhancement, Network], nn.Module]] = {
    "amplify": lambda settings, network: Amplify(network.shape, settings.sigmas, settings.gain),
    "gamma": lambda settings, _: Gamma(settings.gamma),
    "denoise": lambda settings, _: load_denoiser(settings.denoiser),
    "min-max": lambda *_: MinMax(),
    "closing": lambda *_: Closing(),
}


def enhancement_steps(enhancement: Enhancement, network: Network) -> nn.Sequential:
    return nn.Sequential(*(_STEPS[name](enhancement, network) for name in enhancement.steps))


class Lesions(NamedTuple):
    map_logits: Tensor
    brain_logit: Tensor
    cells: Tensor  # (batch, width, side, side): the features of each place, before pooling
    sequence_logits: Tensor | None = None  # only the mask kind has them
    core_logits: Tensor | None = None  # the same: a map of the lesion's part that takes up contrast agent


class Outputs(NamedTuple):
    features: Tensor  # what the network's own last layer classifies
    lesions: Lesions | None = None


class Net(nn.Module):
    """Takes grey levels from 0 to 255, of shape (batch, rows, columns)."""

    def __init__(self, settings: Network, background: int | None, enhancement: Enhancement) -> None:
        super().__init__()
        self.settings, self.background = settings, background
        self.enhancement = enhancement_steps(enhancement, settings)
        self.scale = 1.0  # the trainer lowers it for progressive resizing
        self._frozen: list[nn.Module] = []
        self.freeze(self.enhancement, 1)

    def forward(self, images: Tensor) -> Outputs:
        return self.from_enhanced(self.enhanced(images))

    def enhanced(self, images: Tensor) -> Tensor:
        """Still in grey levels, with a channel axis."""
        levels = images.float().unsqueeze(1)
        with in_float(images):
            return self.enhancement(levels / 255) * 255 if len(self.enhancement) else levels

    def from_enhanced(self, levels: Tensor) -> Outputs:
        raise NotImplementedError

    def linear_head(self) -> tuple[Tensor, Tensor]:
        """Weights and bias that turn features into class logits."""
        raise NotImplementedError

    def logits(self, outputs: Outputs) -> Tensor:
        """Of the classes, by the network's own last layer."""
        return functional.linear(outputs.features, *self.linear_head())

    def tumour_map(self, outputs: Outputs) -> Tensor:
        """Of a network that gives `lesions`: where it sees one, from 0 to 1."""
        raise NotImplementedError

    def main_backbone(self) -> nn.Module:
        """The module whose layers a tap names."""
        raise NotImplementedError

    def freeze(self, part: nn.Module, share: float) -> None:
        """The first `share` of its layers keep their weights and their statistics."""
        layers = [layer for layer in part.modules() if list(layer.parameters(recurse=False))]
        self._frozen += [layer.requires_grad_(False).eval() for layer in layers[: round(share * len(layers))]]

    def train(self, mode: bool = True) -> "Net":
        super().train(mode)
        for layer in self._frozen:
            layer.eval()
        return self
