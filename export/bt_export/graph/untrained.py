"""Export a recipe with random weights, to profile hardware without data."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
import torch
from numpy.typing import NDArray
from sklearn.datasets import make_classification

from bt_export.graph import finish
from bt_export.graph.body import Body
from bt_export.graph.compose import check_size, join
from bt_export.graph.export import described, parameter_counts
from bt_export.graph.selftest import phantoms
from bt_export.heads.fitting import fit_head, softmax_head, stored_bytes, usable_heads
from bt_export.heads.lowering import Head, lower
from bt_export.networks import new_network
from bt_export.quantise.precision import convert
from bt_export.recipes.tables import SEQUENCES, Recipe
from bt_runtime.model import FEATURES, ModelInfo

_CLASSES, _BACKGROUND = ("glioma", "meningioma", "notumor", "pituitary"), 2
_IMAGES = 8
_TRAINING_SLICES = 5618  # four fifths of Nickparvar's set
_LINEAR_HEAD_ROWS = 240  # its size is the same for any number
_FACTORS = 24  # the directions in which made-up features vary


class Untrained(NamedTuple):
    """A recipe's graph with random weights, in FP32."""

    body: onnx.ModelProto
    head: onnx.ModelProto
    info: ModelInfo
    calibration: NDArray[np.uint8]

    def write(self, output: Path, precision: str) -> ModelInfo:
        graph = join(convert(self.body, precision, self.calibration), self.head)
        return finish.write(graph, replace(self.info, precision=precision), output)


def export_untrained(recipe: Recipe, output: Path, heads: Sequence[str] = (), precision: str = "fp32") -> ModelInfo:
    """The file is marked, and has passed no gate. A classical head has the size that real training gives it."""
    return untrained(recipe, heads).write(output, precision)


def untrained(recipe: Recipe, heads: Sequence[str] = ()) -> Untrained:
    """Most of an export's time goes here, and the result serves every precision."""
    name = usable_heads(recipe, heads)[0]
    info = replace(described(recipe, _CLASSES, _BACKGROUND, name, "fp32"), untrained=True)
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
        estimator = made_up_head(name, features, recipe.head.pca)
    head = lower(Head(estimator, temperature=1.0, floor=1.0), features.shape[1])  # it is never sure of anything
    info.provenance.update(parameter_counts(body), training_slices=_TRAINING_SLICES)
    return Untrained(body.to_onnx(), head, info, images)


def made_up_head(name: str, examples: NDArray[Any], pca: int = 0) -> Any:
    """A head that is fitted on as many rows as a real one, with the level and the scale of these features.

    The classes overlap about as much as trained features do, which sets the depth of trees and the support vectors.
    """
    rows, width = _LINEAR_HEAD_ROWS if name == "logistic" and not pca else _TRAINING_SLICES, examples.shape[1]
    check_size(stored_bytes(name, rows, width, pca))
    factors, labels = make_classification(
        rows, _FACTORS, n_informative=_FACTORS, n_redundant=0, n_classes=len(_CLASSES), class_sep=2, random_state=0
    )
    mixing = np.random.default_rng(0).standard_normal((_FACTORS, width), np.float32) * examples.std(axis=0)
    features = (factors / np.linalg.norm(factors.std(axis=0))).astype(np.float32) @ mixing
    features += examples.mean(axis=0)
    return fit_head(name, features, labels, np.arange(rows), pca, search=False)


@torch.no_grad()
def settle(network: torch.nn.Module, images: torch.Tensor) -> None:
    """Give the batch norms statistics, or activations fade to denormal numbers, which are slow."""
    for layer in network.train().modules():
        if isinstance(layer, torch.nn.BatchNorm2d) and layer.training:
            layer.momentum = 1.0
            assert layer.bias is not None
            layer.bias.fill_(1)  # nearer to linear: a random network of ReLUs blows rounding errors up
    network(images)
