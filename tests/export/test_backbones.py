"""Every precision, for backbones of other kinds than the default's."""

import os
from functools import cache

import numpy as np
import openvino
import pytest
import torch
from timm.layers import AvgPool2dSame
from timm.models.densenet import DenseNet
from torch import nn

from bt_export.errors import ExportError
from bt_export.fuse import fitted_images
from bt_export.graph.body import Body
from bt_export.graph.compose import from_torch, join
from bt_export.graph.untrained import export_untrained
from bt_export.graph.verify import on_engines, run_exactly, stamped
from bt_export.heads.fitting import softmax_head
from bt_export.heads.lowering import Head, lower
from bt_export.networks import LesionNet, backbones
from bt_export.quantise import precision, trial
from bt_export.quantise.rewrites import with_padded_means_as_convolutions
from bt_export.recipes.tables import Enhancement, Features, Network, load_recipe
from bt_runtime import Classifier
from bt_runtime.engines import ENGINES, tensorrt_plans
from bt_runtime.model import ModelInfo
from tests.export.toys import CLASSES, toy
from tests.helpers import put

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


def test_a_densenet_runs_in_int8(monkeypatch, tmp_path):
    monkeypatch.setitem(backbones._OURS, "small", lambda _: DenseNet(8, (3, 3), num_classes=0))
    recipe = load_recipe("xcepfusion", ["network.backbone=small", "network.size=64"])
    export_untrained(recipe, tmp_path / "m.onnx", precision="int8")
    ours, theirs = (
        Classifier(tmp_path / "m.onnx", name, allow_untrained=True).run(IMAGES)["features"]
        for name in ("onnxruntime", "openvino")
    )
    assert np.linalg.norm(ours - theirs) < 0.05 * np.linalg.norm(ours)


def test_openvino_is_right_in_int8_on_a_padded_average_pool():
    torch.manual_seed(0)
    layers = nn.Conv2d(1, 8, 3, 8), AvgPool2dSame(3, 2), nn.Conv2d(8, 8, 1), nn.Flatten()
    network = nn.Sequential(nn.Unflatten(1, (1, 64)), *layers)
    network.register_forward_pre_hook(lambda _, given: given[0] / 255 - 0.5)
    body = from_torch(network, torch.from_numpy(IMAGES[:2]), ["features"])
    expected = run_exactly(body, IMAGES)["features"]
    assert run_exactly(with_padded_means_as_convolutions(body), IMAGES)["features"] == pytest.approx(expected, abs=1e-5)
    lowered = openvino.Core().read_model(precision.convert(body, "int8", IMAGES).SerializeToString())
    found = openvino.compile_model(lowered, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})(IMAGES)["features"]
    assert np.linalg.norm(found - expected) < 0.02 * np.linalg.norm(expected)


def test_an_engine_that_crashes_is_an_error(monkeypatch, tmp_path):
    put(tmp_path / "openvino.py", b"import os, signal; os.kill(os.getpid(), signal.SIGSEGV)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setattr(trial, "_survived", set())
    body, head, _ = built("test_resnet")
    info = ModelInfo("mine", CLASSES, "notumor", 64, "softmax", "int8")
    with pytest.raises(ExportError, match=r"openvino crashed \(Segmentation fault\) on mine in int8"):
        on_engines(join(precision.convert(body, "int8", IMAGES), head), info, IMAGES)
