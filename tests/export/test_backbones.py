"""Every precision, for backbones of other kinds than the default's."""

from functools import cache

import numpy as np
import pytest
import torch

from bt_export.fuse import fitted_images
from bt_export.graph.body import Body
from bt_export.graph.compose import join
from bt_export.graph.verify import on_engines, stamped
from bt_export.heads.fitting import softmax_head
from bt_export.heads.lowering import Head, lower
from bt_export.networks import LesionNet
from bt_export.quantise import precision
from bt_export.recipes.tables import Enhancement, Features, Network
from bt_runtime.engines import ENGINES, tensorrt_plans
from bt_runtime.model import ModelInfo
from tests.export.toys import CLASSES, toy

IMAGES = fitted_images([toy(CLASSES[seed % 3], seed)[0] for seed in range(48)], 64)


@cache
def built(backbone):
    torch.manual_seed(0)
    network = LesionNet(Network(backbone=backbone, size=64, width=16), 3, 2, False, Enhancement())
    torch.optim.swa_utils.update_bn([torch.from_numpy(IMAGES)], network)
    with torch.no_grad():
        head = softmax_head(*(values.numpy() for values in network.eval().linear_head()))
        body = Body(network, Features(), True)
        return body.to_onnx(), lower(Head(head), 18), body.infer(IMAGES)["features"]


# SiLU with squeeze-and-excitation; ReLU with max pooling; GELU with layer normalisation.
@pytest.mark.parametrize("backbone", ["test_efficientnet", "test_resnet", "test_convnext"])
@pytest.mark.parametrize("name", precision.PRECISIONS)
def test_it_runs_and_builds(backbone, name):
    body, head, expected = built(backbone)
    graph = join(precision.convert(body, name, IMAGES), head)
    info = ModelInfo(backbone, CLASSES, "notumor", 64, "softmax", name)
    for outputs in on_engines(graph, info, IMAGES).values():
        error = np.linalg.norm(outputs["features"] - expected) / np.linalg.norm(expected)
        assert error < {"fp32": 1e-4, "fp16": 0.01}.get(name, 0.15)
    if name in ENGINES["tensorrt"].precisions:
        assert tensorrt_plans.build(pytest.importorskip("tensorrt_rtx"), stamped(graph, info), capability=None)
