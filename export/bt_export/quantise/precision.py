"""Lower the precision of a body's convolutions. What follows the last of them, pooling and the head, stays in FP32."""

import copy
import logging
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir
from numpy.typing import NDArray
from onnx_ir.passes.common import RemoveUnusedNodesPass
from onnxruntime import quantization
from onnxruntime.transformers.float16 import convert_float_to_float16

from bt_export.graph.compose import STEP
from bt_export.quantise.equalise import equalised, with_rounded_weights
from bt_export.quantise.rewrites import (
    with_gathered_doubling,
    with_global_pools,
    with_packed_stem,
    with_padded_means_as_convolutions,
)
from bt_runtime.model import INPUT

PRECISIONS = ("fp32", "fp16", "int8", "int8-symmetric")

_ACTIVATIONS = ("Relu", "Clip")
_INT8_OPERATORS = ("Conv", "Add", "Resize", "MaxPool", "Concat", *_ACTIVATIONS)
_FP16_OPERATORS = (*_INT8_OPERATORS, "Mul", "Sigmoid", "HardSigmoid", "HardSwish")
_GATING = ("Mul", "GlobalAveragePool")  # in INT8 only straight after a ReLU: around SiLU they cost accuracy
_CALIBRATION_BATCH = 16  # an activation's range is the mean of its ranges in batches of this size
_TUNING_IMAGES = 128


def convolutions(body: onnx.ModelProto) -> list[str]:
    """Those of the networks, not of the image steps."""
    return [node.name for node in body.graph.node if node.op_type == "Conv" and not node.name.startswith(STEP)]


def convert(
    body: onnx.ModelProto, precision: str, images: NDArray[np.uint8], in_float: Collection[str] = ()
) -> onnx.ModelProto:
    """`images` calibrate INT8. The convolutions named in `in_float` are left as they are."""
    if precision == "fp32":
        return body
    if precision == "fp16":
        lowered = _trunk(body, _FP16_OPERATORS, in_float)
        kept = [node.name for node in body.graph.node if node.name not in lowered]
        with _quietly():
            half = convert_float_to_float16(copy.deepcopy(body), 1e-7, 65504, keep_io_types=True, node_block_list=kept)
        return _without_round_trips(half)
    symmetric = precision == "int8-symmetric"
    body = with_global_pools(body)
    layers, sample = set(convolutions(body)) - set(in_float), images[:_TUNING_IMAGES]
    body = with_rounded_weights(equalised(body, sample), layers, sample)
    body = with_padded_means_as_convolutions(body)
    if not symmetric:  # the symmetric form is for TensorRT, which has its own layouts
        body = with_gathered_doubling(body)
        if (stem := convolutions(body)[0]) in layers:
            body = with_packed_stem(body, stem)
    with tempfile.TemporaryDirectory() as folder, _quietly():
        source, target = Path(folder, "float.onnx"), Path(folder, "int8.onnx")
        onnx.save(body, source)
        quantization.quantize_static(
            source,
            target,
            _Images(images),
            nodes_to_quantize=_trunk(body, _INT8_OPERATORS, in_float),
            op_types_to_quantize=[*_INT8_OPERATORS, *_GATING],
            per_channel=True,
            reduce_range=True,  # 7-bit weights: with 8, sums of two products overflow on a CPU without VNNI
            activation_type=quantization.QuantType.QInt8 if symmetric else quantization.QuantType.QUInt8,
            extra_options={"ActivationSymmetric": symmetric, "QuantizeBias": not symmetric, "CalibMovingAverage": True},
        )
        return onnx.load(target)


def _trunk(body: onnx.ModelProto, operators: Collection[str], in_float: Collection[str]) -> list[str]:
    """The convolutions, their activations, and those of `operators` that lie between two convolutions."""
    nodes = [node for node in body.graph.node if not node.name.startswith(STEP)]
    after: set[str] = set()
    for node in nodes:
        if node.op_type == "Conv" or after.intersection(node.input):
            after.update(node.output)
    before: set[str] = set()
    for node in reversed(nodes):
        if node.op_type == "Conv" or before.intersection(node.output):
            before.update(node.input)
    made_by = {node.output[0]: node for node in nodes if node.op_type == "Conv"}
    activated = {node.output[0] for node in nodes if node.op_type in _ACTIVATIONS}
    normalised = {node.input[0] for node in nodes if node.op_type == "BatchNormalization"}

    def is_lowered(node: onnx.NodeProto) -> bool:
        # As in a DenseNet. The norm is in float, so INT8 gains nothing here, and OpenVINO crashes on compiling it.
        if node.op_type == "Concat" and node.output[0] in normalised and operators is _INT8_OPERATORS:
            return False
        owner = made_by.get(node.input[0], node) if node.op_type in _ACTIVATIONS else node
        if owner.op_type == "Conv":
            return owner.name not in in_float
        is_gating = node.op_type in _GATING and node.input[0] in activated and operators is _INT8_OPERATORS
        return (node.op_type in operators or is_gating) and node.output[0] in after & before

    return [node.name for node in nodes if is_lowered(node)]


def _without_round_trips(model: onnx.ModelProto) -> onnx.ModelProto:
    """The converter wraps every node that it leaves in casts, which would round the FP32 parts to FP16 after all."""
    graph = (converted := onnx_ir.from_proto(model)).graph
    graph.sort()
    for node in graph:
        if node.op_type == "Cast" and node.attributes["to"].value == onnx.TensorProto.FLOAT:
            narrowing = (half := node.inputs[0]) and half.producer()
            if (
                narrowing
                and narrowing.op_type == "Cast"
                and narrowing.attributes["to"].value == onnx.TensorProto.FLOAT16
            ):
                node.replace_input_with(0, narrowing.inputs[0])
    RemoveUnusedNodesPass()(converted)
    return onnx_ir.to_proto(converted)


class _Images(quantization.CalibrationDataReader):  # type: ignore[misc]
    def __init__(self, images: NDArray[np.uint8]) -> None:
        size = min(_CALIBRATION_BATCH, len(images))
        self._batches = ({INPUT: images[start : start + size]} for start in range(0, len(images) - size + 1, size))

    def get_next(self) -> dict[str, Any] | None:
        return next(self._batches, None)


@contextmanager
def _quietly() -> Iterator[None]:
    """onnxruntime's tools give advice through the root logger, and warn of ranges that they don't use.

    NASNet has one: it pads with minus infinity before it pools.
    """
    logging.disable(logging.WARNING)
    try:
        with np.errstate(invalid="ignore"):
            yield
    finally:
        logging.disable(logging.NOTSET)
