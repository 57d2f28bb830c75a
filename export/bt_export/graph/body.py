"""The graph's part that comes from torch: from bytes to features, the brain score, the map and the sequence."""

from typing import Any

import numpy as np
import onnx
import torch
from numpy.typing import NDArray
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler
from torch import Tensor, nn
from tqdm import trange

from bt_export.errors import RecipeError
from bt_export.graph.compose import blank_images, from_torch
from bt_export.networks.base import Net, Outputs
from bt_export.networks.layers import POOLINGS
from bt_export.networks.taps import tapped
from bt_export.recipes.tables import Features
from bt_export.steps.texture import Glcm
from bt_export.steps.views import VIEWS, Views
from bt_export.training.memory import kept_memory
from bt_runtime.model import BRAIN_SCORE, CORE_MAP, FEATURES, SEQUENCE_PROBABILITIES, TUMOUR_MAP

_BRAIN_FEATURES = 2048  # more than this are averaged in runs, for the brain score
_BATCH = 2  # more would leave the cache


class Body(nn.Module):
    def __init__(self, network: Net, settings: Features, with_map: bool, with_sequence: bool = False) -> None:
        super().__init__()
        self.network, self.settings = network, settings
        self.views = Views(network.settings.shape) if settings.views else None
        self.texture = Glcm() if settings.texture else None
        self.brain: nn.Linear | None = None
        self.has_own_brain_score = network.settings.kind != "plain" and not settings.tap
        self.with_map = with_map and self.has_own_brain_score
        self.with_sequence = with_sequence and self.with_map and network.settings.kind == "mask"
        self.eval()

    @property
    def names(self) -> list[str]:
        return [
            FEATURES,
            *[BRAIN_SCORE] * (self.has_own_brain_score or bool(self.brain)),
            *[TUMOUR_MAP] * self.with_map,
            *[SEQUENCE_PROBABILITIES, CORE_MAP] * self.with_sequence,
        ]

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        levels = self.network.enhanced(self.views(images.float()) if self.views else images)
        own = Outputs(self._tap(levels)) if self.settings.tap else self.network.from_enhanced(levels)
        features = torch.cat([own.features, self.texture(levels / 255)], 1) if self.texture else own.features
        outputs = [self._over_views(features)]
        if own.lesions:
            heat = self._unmoved(self.network.tumour_map(own))
            outputs += [self._over_views(own.lesions.brain_logit).sigmoid(), *[heat] * self.with_map]
            if self.with_sequence and own.lesions.sequence_logits is not None and own.lesions.core_logits is not None:
                outputs.append(self._over_views(own.lesions.sequence_logits).softmax(1))
                outputs.append(self._unmoved(own.lesions.core_logits).sigmoid())
        elif self.brain:
            outputs.append(self.brain(_shortened(outputs[0])).sigmoid().squeeze(1))
        return tuple(outputs)

    @kept_memory()
    @torch.no_grad()
    def infer(self, images: NDArray[np.uint8]) -> dict[str, NDArray[Any]]:
        found: dict[str, NDArray[Any]] = {}  # filled in place: small pieces among the large ones would pin the heap
        for start in trange(0, len(images), _BATCH, desc="features", disable=None, leave=False, delay=2):
            for name, values in zip(self.names, self(torch.from_numpy(images[start : start + _BATCH])), strict=True):
                if not start:
                    found[name] = np.empty((len(images), *values.shape[1:]), np.float32)
                found[name][start : start + _BATCH] = values.numpy()
        return found

    def fit_brain_score(self, brains: NDArray[np.uint8], outliers: NDArray[np.uint8]) -> None:
        """For a network that was not taught to reject: a logistic regression on its features."""
        features = np.concatenate([self.infer(images)[FEATURES] for images in (brains, outliers)])
        features = _shortened(torch.from_numpy(features)).double().numpy()
        mean, spread = features.mean(axis=0), StandardScaler().fit(features).scale_
        spread = np.maximum(spread, 0.01 * np.median(spread))  # or rounding in an idle feature would decide
        fitted = LogisticRegression(C=0.3, max_iter=1000).fit(
            (features - mean) / spread, np.arange(len(features)) < len(brains)
        )
        self.brain, weight = nn.Linear(len(mean), 1), fitted.coef_ / spread
        self.brain.load_state_dict(
            {"weight": torch.tensor(weight), "bias": torch.tensor(fitted.intercept_ - weight @ mean)}
        )

    def to_onnx(self) -> onnx.ModelProto:
        return from_torch(self, blank_images(self.network.settings.shape), self.names)

    def _over_views(self, values: Tensor) -> Tensor:
        return values.unflatten(0, (-1, len(VIEWS))).mean(1) if self.views else values

    def _unmoved(self, maps: Tensor) -> Tensor:
        return maps.unflatten(0, (-1, len(VIEWS)))[:, 0] if self.views else maps

    def _tap(self, levels: Tensor) -> Tensor:
        values = tapped(self.network.main_backbone(), self.settings.tap, lambda: self.network.from_enhanced(levels))
        if self.settings.channels:
            values = values[:, slice(*self.settings.channels)]
        if not values.shape[1]:
            raise RecipeError(f"features.channels {list(self.settings.channels)} leaves none of the tap's channels")
        return POOLINGS[self.settings.pooling](values) if values.ndim == 4 else values.flatten(1)


def _shortened(features: Tensor) -> Tensor:
    run = -(-features.shape[1] // _BRAIN_FEATURES)
    return features[:, : features.shape[1] // run * run].unflatten(1, (-1, run)).mean(2) if run > 1 else features
