"""Fuse the user's own backbone and fitted scikit-learn head into one model file."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from numpy.typing import NDArray
from onnx import compose, helper, numpy_helper, version_converter
from torch import Tensor, nn

from bt_export.errors import DataError, ExportError
from bt_export.graph import finish
from bt_export.graph.compose import blank_images, from_torch
from bt_export.graph.verify import run_exactly
from bt_export.heads.lowering import IR_VERSION, OPSET, Head, lower
from bt_export.quantise.gate import Evidence
from bt_runtime.errors import ScanError, first_line
from bt_runtime.fit import fit
from bt_runtime.model import FEATURES, INPUT, ModelInfo
from bt_runtime.preprocess import cut
from bt_runtime.scans import Input, find_series

Backbone = nn.Module | onnx.ModelProto | str | os.PathLike[str]


def fitted_images(scans: Iterable[Input], size: int) -> NDArray[np.uint8]:
    """What the runtime will give the graph for each slice of these files or arrays: shape (slices, size, size).

    The slices of a series or a volume come in spatial order.
    """
    images = []
    for series in find_series(scans):
        try:
            stack = cut(volume := series.read())
        except ScanError as error:
            raise DataError(f"{series.source}: {error}") from error
        if series.missing or volume.unread:
            raise DataError(f"{series.source}: some of its slices can't be read")
        for pixels in stack.slices:
            if (fitted := fit(pixels, size, stack.view.aspect)) is None:
                raise DataError(f"{series.source}: the image is blank")
            images.append(fitted[0])
    return np.array(images, np.uint8).reshape(-1, size, size)


def backbone_features(backbone: Backbone, images: NDArray[np.uint8], channels: int = 1) -> NDArray[np.float32]:
    """The features to fit a head on. The backbone gets floats from 0 to 1, of shape (batch, channels, size, size)."""
    if isinstance(backbone, nn.Module):
        with torch.no_grad():
            body = _TorchBody(backbone, channels).eval()
            return torch.cat([body(batch) for batch in torch.from_numpy(images).split(32)]).numpy()
    return run_exactly(_body(backbone, images.shape[1], channels), images)[FEATURES]


def fuse(
    backbone: Backbone,
    head: Any,
    output: str | os.PathLike[str],
    images: NDArray[np.uint8],
    labels: Sequence[Any],
    *,
    channels: int = 1,
    precision: str = "fp32",
    calibration_images: NDArray[np.uint8] | None = None,
    classes: Sequence[str] | None = None,
    background: str | None = None,
) -> ModelInfo:
    """Write one file, after checking it on validation `images` (from `fitted_images`) and their `labels`.

    INT8 needs `calibration_images` from the training set. `classes` name the head's `classes_`, in their order.
    """
    if images.dtype != np.uint8 or images.ndim != 3 or not 0 < len(images) == len(labels):
        raise DataError("expected images from fitted_images, and one label for each")
    if precision.startswith("int8") and calibration_images is None:
        raise DataError(f"{precision} needs calibration_images from the training set")
    features = backbone_features(backbone, images, channels)
    lower(Head(head), features.shape[1])  # a head that can't be lowered is refused before the slow steps
    names = tuple(map(str, head.classes_ if classes is None else classes))
    if len(set(names)) != len(head.classes_) or background not in (None, *names):
        raise DataError(f"expected {len(head.classes_)} different classes, the background among them; found {names}")
    allowed = np.asarray(labels)[:, None] == np.asarray(head.classes_)
    if not allowed.any(axis=1).all():
        raise DataError(f"some labels are not among the head's classes, {list(head.classes_)}")
    info = ModelInfo(Path(output).stem, names, background, images.shape[1], type(head).__name__, precision)
    evidence = Evidence(images if calibration_images is None else calibration_images, images, allowed)
    body = _body(backbone, images.shape[1], channels)
    graph, scores = finish.checked_graph(body, Head(head), info, evidence, {FEATURES: features})
    return finish.write(graph, replace(info, scores=scores), Path(output))


class _TorchBody(nn.Module):
    def __init__(self, backbone: nn.Module, channels: int) -> None:
        super().__init__()
        self.backbone, self.channels = backbone, channels

    def forward(self, images: Tensor) -> Tensor:
        grey = images.float().unsqueeze(1) / 255
        features: Tensor = self.backbone(torch.cat([grey] * self.channels, 1))
        return features.flatten(1)


def _body(backbone: Backbone, size: int, channels: int) -> onnx.ModelProto:
    if isinstance(backbone, nn.Module):
        return from_torch(_TorchBody(backbone, channels), blank_images((size, size)), [FEATURES])
    try:
        model = backbone if isinstance(backbone, onnx.ModelProto) else onnx.load(backbone)
        return _wrapped(version_converter.convert_version(model, OPSET), size, channels)
    except Exception as error:  # onnx and onnxruntime raise many kinds
        raise ExportError(
            f"can't use the ONNX backbone: {first_line(error)}; expected one float input of shape "
            f"(batch, {channels}, {size}, {size}) with a dynamic batch, at an opset that converts to {OPSET}"
        ) from error


def _wrapped(model: onnx.ModelProto, size: int, channels: int) -> onnx.ModelProto:
    """From bytes, through the backbone, to its first output flattened."""
    for index, node in enumerate(model.graph.node):
        node.name = f"{node.op_type}_{index}"  # layers are picked by name
    inner = compose.add_prefix_graph(model.graph, "backbone/")
    (given,) = {value.name for value in inner.input} - {tensor.name for tensor in inner.initializer}
    nodes = [
        helper.make_node("Cast", [INPUT], ["floats"], "floats", to=onnx.TensorProto.FLOAT),
        helper.make_node("Unsqueeze", ["floats", "channel_axis"], ["planes"], "planes"),
        helper.make_node("Div", ["planes", "white"], ["grey"], "grey"),
        helper.make_node("Concat", ["grey"] * channels, [given], "channels", axis=1),
        *inner.node,
        helper.make_node("Flatten", [inner.output[0].name], [FEATURES], FEATURES),
    ]
    constants = [
        numpy_helper.from_array(np.array([1]), "channel_axis"),
        numpy_helper.from_array(np.array(255, np.float32), "white"),
    ]
    images = helper.make_tensor_value_info(INPUT, onnx.TensorProto.UINT8, ["batch", size, size])
    features = helper.make_tensor_value_info(FEATURES, onnx.TensorProto.FLOAT, ["batch", None])
    graph = helper.make_graph(nodes, "body", [images], [features], [*constants, *inner.initializer])
    body = helper.make_model(graph, opset_imports=model.opset_import, ir_version=IR_VERSION)
    rows, width = run_exactly(body, np.zeros((3, size, size), np.uint8))[FEATURES].shape
    if rows != 3:
        raise ValueError(f"it gave {rows} rows for 3 images")
    body.graph.output[0].type.tensor_type.shape.dim[1].dim_value = width
    return body
