"""One contract, over engine x head x precision, through the call that users have for their own models."""

from functools import cache

import numpy as np
import onnx
import pytest
import torch
from onnx import numpy_helper
from sklearn.linear_model import LogisticRegression
from sklearn.naive_bayes import GaussianNB
from torch import nn

from bt_export.errors import DataError, ExportError
from bt_export.fuse import backbone_features, fitted_images, fuse
from bt_export.graph import selftest
from bt_export.graph.compose import from_torch
from bt_export.heads.families import HEADS
from bt_export.heads.fitting import fit_head, softmax_head
from bt_export.quantise.precision import PRECISIONS
from bt_runtime import Classifier
from bt_runtime.engines import ENGINES, tensorrt_plans
from bt_runtime.model import load_model
from tests.export.toys import CLASSES, toy

pytestmark = pytest.mark.filterwarnings("ignore:X does not have valid feature names")

LABELS = np.arange(150) % 3
SCANS = [toy(CLASSES[label], seed)[0] for seed, label in enumerate(LABELS)]
IMAGES = fitted_images(SCANS, 32)
TRAIN, CHECK = slice(0, 105), slice(105, 150)


@cache
def network():
    """Trained a little, so that its features tell the classes apart."""
    torch.manual_seed(0)
    layers = [
        (nn.Conv2d(a, b, 3, 2, 1), nn.BatchNorm2d(b), nn.ReLU()) for a, b in ((3, 8), (8, 16), (16, 16), (16, 16))
    ]
    backbone = nn.Sequential(*(layer for group in layers for layer in group), nn.AdaptiveAvgPool2d(1))
    whole = nn.Sequential(backbone, nn.Flatten(), nn.Linear(16, 3))
    optimiser, images = torch.optim.Adam(whole.parameters(), 0.01), torch.from_numpy(IMAGES)[:, None] / 255
    for _ in range(60):
        optimiser.zero_grad()
        nn.functional.cross_entropy(whole(images.expand(-1, 3, -1, -1)), torch.from_numpy(LABELS)).backward()
        optimiser.step()
    return whole.eval()


@cache
def backbone():
    return from_torch(network()[0], torch.zeros(2, 3, 32, 32), ["pooled"])


@cache
def features():
    return backbone_features(network()[0], IMAGES, channels=3)


@cache
def fitted(name):
    if name == "softmax":
        return softmax_head(network()[2].weight.detach().numpy(), network()[2].bias.detach().numpy())
    return fit_head(name, features()[TRAIN], LABELS[TRAIN], np.arange(105) // 6)


def fused(path, head, precision="fp32", source=None, **options):
    options = {"channels": 3, "precision": precision, "calibration_images": IMAGES[TRAIN], "classes": CLASSES} | options
    return fuse(source or backbone(), head, path, IMAGES[CHECK], LABELS[CHECK], **options)


@pytest.fixture(scope="module", params=[(h, p) for h in HEADS for p in PRECISIONS], ids="-".join)
def model(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("contract") / "m.onnx"
    fused(path, fitted(request.param[0]), request.param[1])
    return load_model(path), fitted(request.param[0])


@pytest.mark.parametrize("engine", ["onnxruntime", "openvino"])
def test_it_runs(model, engine):
    model, head = model
    classifier, expected = Classifier(model, engine), head.predict_proba(features()[CHECK])
    found = np.array([list(result.probabilities.values()) for result in classifier.predict_many(SCANS[CHECK])])
    assert found.sum(axis=1) == pytest.approx(1, abs=1e-4)
    ours, theirs = ((answers.argmax(axis=1) == LABELS[CHECK]).mean() for answers in (found, expected))
    assert theirs > 2 / 3, "the toy estimator must be well above chance for the comparison to mean anything"
    assert ours >= theirs
    own = classifier.run(IMAGES[CHECK])["features"]
    tolerance = {"fp32": 1e-5, "fp16": 2e-3}.get(model.info.precision, 0.05)
    assert np.linalg.norm(own - features()[CHECK]) < tolerance * np.linalg.norm(own)
    assert found == pytest.approx(head.predict_proba(own), abs=1e-4), "the head loses no precision"
    for count in (1, 3, 45):
        assert classifier.run(IMAGES[CHECK][:count])["probabilities"] == pytest.approx(found[:count], abs=1e-4)


def test_it_builds_for_tensorrt(model):
    trt, (model, _) = pytest.importorskip("tensorrt_rtx"), model
    if model.info.precision in ENGINES["tensorrt"].precisions:
        assert len(tensorrt_plans.build(trt, model, capability=None)) > 1000
    else:  # the table must not rule out more than TensorRT does
        with pytest.raises(Exception, match="TensorRT"):
            tensorrt_plans.build(trt, model, capability=None)


def test_a_torch_module_and_named_classes(tmp_path):
    names = np.array(["z", "a", "m"])[LABELS]
    head = LogisticRegression().fit(features()[TRAIN], names[TRAIN])
    fuse(network()[0], head, tmp_path / "m.onnx", IMAGES[CHECK], names[CHECK], channels=3, background="m")
    assert [result.label for result in Classifier(tmp_path / "m.onnx").predict_many(SCANS[:6])] == list(names[:6])


def test_refusals(tmp_path):
    with pytest.raises(ExportError, match="GaussianNB"):
        fused(tmp_path / "m.onnx", GaussianNB().fit(features(), LABELS))
    with pytest.raises(ExportError, match=r"\(batch, 1, 32, 32\)"):
        fused(tmp_path / "m.onnx", fitted("softmax"), channels=1)
    with pytest.raises(DataError, match="calibration_images"):
        fused(tmp_path / "m.onnx", fitted("softmax"), "int8", calibration_images=None)
    assert not list(tmp_path.iterdir())


def with_a_fragile_layer():
    """The last convolution gets one huge channel that nothing reads, which takes all of INT8's range."""
    model = onnx.ModelProto()
    model.CopyFrom(backbone())
    last = [node for node in model.graph.node if node.op_type == "Conv"][-1]
    bias = next(tensor for tensor in model.graph.initializer if tensor.name == last.input[2])
    bias.CopyFrom(
        numpy_helper.from_array(numpy_helper.to_array(bias) + np.eye(16, dtype=np.float32)[0] * 3e4, bias.name)
    )
    weight, offset = (values.detach().numpy().copy() for values in network()[2].parameters())
    weight[:, 0] = 0
    return model, softmax_head(weight, offset)


def test_the_gate_leaves_a_fragile_layer_in_float(tmp_path):
    model, head = with_a_fragile_layer()
    record = fused(tmp_path / "m.onnx", head, "int8", model).scores["precision_gate"]
    assert record["layers_in_float"] == ["backbone/Conv_6"]


def test_the_gate_refuses_what_it_cannot_mend(tmp_path):
    with pytest.raises(ExportError, match=r"int8 is refused, even with 2 layers in float: accuracy falls"):
        fused(tmp_path / "m.onnx", fitted("softmax"), "int8", calibration_images=IMAGES[:32] // 40)
    assert not list(tmp_path.iterdir())


def test_the_gate_counts_the_self_test(tmp_path, monkeypatch):
    monkeypatch.setitem(selftest._TOLERANCES, "int8", -1)
    with pytest.raises(ExportError, match=r"even with 2 layers in float: .* fails the model's self-test"):
        fused(tmp_path / "m.onnx", fitted("softmax"), "int8")
