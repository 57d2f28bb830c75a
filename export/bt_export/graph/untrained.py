"""Export a recipe with random weights, to profile hardware without data."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from bt_export.graph import finish
from bt_export.graph.body import Body
from bt_export.graph.compose import join
from bt_export.graph.export import described, parameter_counts
from bt_export.graph.selftest import phantoms
from bt_export.heads.fitting import fit_head, softmax_head, usable_heads
from bt_export.heads.lowering import Head, lower
from bt_export.networks import new_network
from bt_export.quantise.precision import convert
from bt_export.recipes.tables import SEQUENCES, Recipe
from bt_runtime.model import FEATURES, ModelInfo

_CLASSES, _BACKGROUND = ("glioma", "meningioma", "notumor", "pituitary"), 2
_IMAGES, _HEAD_ROWS = 8, 240


def export_untrained(recipe: Recipe, output: Path, heads: Sequence[str] = (), precision: str = "fp32") -> ModelInfo:
    """The file is marked, and has passed no gate. A classical head is fitted on made-up features."""
    name, rng = usable_heads(recipe, heads)[0], np.random.default_rng(0)
    info = replace(described(recipe, _CLASSES, _BACKGROUND, name, precision), untrained=True)
    images = phantoms(info, _IMAGES)
    torch.manual_seed(0)
    network = new_network(recipe.changed(settings=["network.frozen_share=0"]), len(_CLASSES), _BACKGROUND, False)
    settle(network, torch.from_numpy(images))
    body = Body(network, recipe.features, with_map=True, with_sequence=True)
    if body.with_sequence:
        info = replace(info, preparation="series", sequences=SEQUENCES)
    features = body.infer(images)[FEATURES]
    if name == "softmax":
        estimator = softmax_head(*(values.detach().numpy() for values in network.linear_head()))
    else:
        rows = np.arange(_HEAD_ROWS)
        noise = rng.standard_normal((_HEAD_ROWS, features.shape[1]), np.float32) * features.std(axis=0)
        estimator = fit_head(name, features[rows % _IMAGES] + noise, rows % len(_CLASSES), rows, recipe.head.pca)
    head = lower(Head(estimator, temperature=1.0, floor=1.0), features.shape[1])  # it is never sure of anything
    info.provenance.update(parameter_counts(body), training_slices=_HEAD_ROWS)
    return finish.write(join(convert(body.to_onnx(), precision, images), head), info, output)


@torch.no_grad()
def settle(network: torch.nn.Module, images: torch.Tensor) -> None:
    """Give the batch norms statistics, or activations fade to denormal numbers, which are slow."""
    for layer in network.train().modules():
        if isinstance(layer, torch.nn.BatchNorm2d) and layer.training:
            layer.momentum = 1.0
            assert layer.bias is not None
            layer.bias.fill_(1)  # nearer to linear: a random network of ReLUs blows rounding errors up
    network(images)
