"""The default kind of network: a lesion mask at a quarter of the input's side, from which the answer follows."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from bt_export.networks.base import Lesions, Outputs
from bt_export.networks.layers import convolution, in_float, log_sum_exp
from bt_export.networks.lesion import GREY_UNIT, LesionNet
from bt_export.recipes.tables import SEQUENCES, Enhancement, Network

MASK_STRIDE = 4
_DECODER_WIDTH = 48
_PRIOR_LOGIT = -5.0
_SHARPNESS = 2.0  # with 1, a wide and faint area would weigh as much as a small and plain lesion
_EVIDENCE_OFFSET = 1.0


def evidence_of(logits: Tensor) -> Tensor:
    """The log-odds of a lesion, from the logits of a mask's cells, of shape (batch, cells): a soft maximum."""
    return log_sum_exp(logits * _SHARPNESS) / _SHARPNESS - _EVIDENCE_OFFSET


class MaskNet(LesionNet):
    """The lesion kind with a decoder. It maps each cell's probability of lesion and of core, and tells the sequence."""

    strides = (8, 16, 32)

    def __init__(
        self, settings: Network, classes: int, background: int | None, load_weights: bool, enhancement: Enhancement
    ) -> None:
        super().__init__(settings, classes, background, load_weights, enhancement)
        width = settings.width
        self.opposite = convolution(width, width)  # what each place tells the other hemisphere
        self.compare = nn.Sequential(convolution(width, width, 3, groups=width), convolution(width, width))
        self.detail = convolution(self.trunk.backbone.feature_info.channels()[0], _DECODER_WIDTH)
        self.narrow = convolution(width, _DECODER_WIDTH)
        self.decode = convolution(_DECODER_WIDTH, _DECODER_WIDTH, 3)
        self.map = nn.Linear(_DECODER_WIDTH, 4)  # four cells of the mask for each of the decoder's
        self.core = nn.Linear(_DECODER_WIDTH, 4)
        self.sequence = nn.Linear(2 * width, len(SEQUENCES))
        self.brain = nn.Linear(2 * width, 1)
        for layer in (self.map, self.core):
            nn.init.constant_(layer.bias, _PRIOR_LOGIT)

    def from_enhanced(self, levels: Tensor) -> Outputs:
        """The features are those under the mask, the evidence of a lesion, and what normalises its kinds."""
        detail, fine, coarse = self._stages(levels * (1 / GREY_UNIT))
        grid, context = self.trunk.merged(fine, coarse)
        grid = self.compare(grid + self.opposite(grid).flip(3))
        decoded = self.decode(self.detail(detail) + functional.interpolate(self.narrow(grid), scale_factor=2.0))
        with in_float(levels):
            side, grid = grid.shape[2], grid.float()
            cells, places = (values.permute(0, 2, 3, 1).flatten(1, 2) for values in (grid, decoded.float()))
            logits = self.map(places)
            weights = logits.detach().flatten(1).softmax(1)  # the type's loss must not bend the mask
            attention = weights.reshape(-1, side, 2, side, 8).sum((2, 4)).flatten(1)
            lesion = self.dropout((attention.unsqueeze(1) @ cells).squeeze(1))
            features = torch.cat([lesion, evidence_of(logits.flatten(1)), log_sum_exp(self.kind(lesion))], 1)
            mask, core = (_unfolded(values, 2 * side) for values in (logits, self.core(places)))
            whole = torch.cat([context.float().mean((2, 3)), cells.mean(1)], 1)
            return Outputs(features, Lesions(mask, self.brain(whole).squeeze(1), grid, self.sequence(whole), core))

    def _stages(self, grey: Tensor) -> list[Tensor]:
        """The backbone's features. It may see a magnified image, but they come on the grids of the true size."""
        if self.settings.magnification == 1:
            return list(self.trunk.backbone(grey))
        side, coarsest = grey.shape[2], self.strides[-1]
        stages = self.trunk.backbone(_resized(grey, round(side * self.settings.magnification / coarsest) * coarsest))
        return [_resized(stage, side // stride) for stage, stride in zip(stages, self.strides, strict=True)]

    def tumour_map(self, outputs: Outputs) -> Tensor:
        """Each cell's probability of being lesion."""
        assert outputs.lesions
        return outputs.lesions.map_logits.sigmoid()


def _resized(values: Tensor, side: int) -> Tensor:
    return functional.interpolate(values, side, mode="bilinear")


def _unfolded(logits: Tensor, side: int) -> Tensor:
    """From four values for each place of a grid, to a map of twice its `side`."""
    return logits.reshape(-1, side, side, 2, 2).transpose(2, 3).reshape(-1, 2 * side, 2 * side)
