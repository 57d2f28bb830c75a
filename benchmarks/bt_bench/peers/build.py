"""Build a model's stock form: the same networks in FP32 with random weights, no image steps, a scikit-learn head."""

import json
import pickle
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from bt_bench.peers import REFERENCE
from bt_export.graph.body import Body
from bt_export.graph.compose import from_torch
from bt_export.graph.untrained import settle
from bt_export.heads.families import FAMILIES
from bt_export.heads.fitting import fit_head
from bt_export.networks import new_network
from bt_export.recipes.tables import Recipe
from bt_runtime.model import ModelInfo

_MOST_FITTED_ROWS = 240  # for heads whose time doesn't grow with their rows


class Stock(nn.Module):
    """Takes what the libraries have made: the image and any maps, as channels. The denoiser is a network, and stays."""

    def __init__(self, recipe: Recipe, classes: int) -> None:
        super().__init__()
        steps = "denoise" * ("denoise" in recipe.enhancement.steps)
        bare = recipe.changed(
            settings=[f"enhancement.steps={steps}", "features.texture=false", "network.frozen_share=0"]
        )
        network = new_network(bare, classes, None, load_weights=False)
        settle(network, torch.randint(256, (2, *recipe.network.shape)))
        self.body, self.maps = Body(network, bare.features, with_map=False), _Given()
        if recipe.network.maps and not recipe.features.views:
            network.maps = self.maps

    def forward(self, channels: Tensor) -> Tensor:
        self.maps.given.append(channels)
        features: Tensor = self.body(channels[:, 0] * 255)[0]
        self.maps.given.clear()
        return features


class _Given(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.given: list[Tensor] = []

    def forward(self, _grey: Tensor) -> Tensor:
        return self.given[-1]


def prepare(info: ModelInfo | None, folder: Path) -> None:
    """For None, EfficientNet-B0 at 224 px. The files are only for this run's own child processes."""
    reference = {
        "name": REFERENCE,
        "network": {"kind": "plain", "backbone": REFERENCE, "size": 224},
        "schedule": {"epochs": 1},
    }
    recipe = Recipe.model_validate(info.provenance["recipe"] if info else reference)
    classes, head = (len(info.classes), info.head) if info else (4, "softmax")
    network = Stock(recipe, classes).eval()
    example = torch.rand(2, 1 + len(recipe.network.maps), *recipe.network.shape)
    folder.mkdir()
    (folder / "network.onnx").write_bytes(from_torch(network, example, ["features"]).SerializeToString())
    torch.save(network, folder / "network.pt")
    (folder / "recipe.json").write_text(json.dumps(recipe.model_dump()))

    is_lookup = info is not None and head in ("knn", "svm")
    rows = np.arange(
        info.provenance.get("training_slices", _MOST_FITTED_ROWS) if info and is_lookup else _MOST_FITTED_ROWS
    )
    width = network(example).shape[1] + 10 * recipe.features.texture
    features = np.random.default_rng(0).standard_normal((len(rows), width), np.float32) + (rows % classes)[
        :, None
    ].astype(np.float32)
    if head in ("softmax", "logistic", "knn"):
        estimator = FAMILIES["knn" if head == "knn" else "logistic"].build()[-1].fit(features, rows % classes)
    else:
        estimator = fit_head(head, features, rows % classes, rows, recipe.head.pca)
    (folder / "head.pickle").write_bytes(pickle.dumps(estimator))
