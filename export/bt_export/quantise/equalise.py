"""Prepare a float graph's convolutions to lose less in INT8."""

import copy
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
import torch
from numpy.typing import NDArray
from onnx import numpy_helper

from bt_export.graph.verify import run_exactly
from bt_runtime.engines import Outputs

_MAX_GAIN = 64
_BATCH = 16
_WEIGHT_LEVELS = 64  # each side of zero, in 7 bits
_SCALE_FREE = ("Relu", "Resize", "MaxPool")  # scaling a channel before these is scaling it after them


@dataclass
class _Channels:
    """Tensors whose channels can be scaled only together, such as those along a residual path."""

    makers: list[onnx.NodeProto] = field(default_factory=list)
    users: list[onnx.NodeProto] = field(default_factory=list)
    is_closed: bool = True  # nothing else reads or feeds them


class _Weights:
    def __init__(self, body: onnx.ModelProto) -> None:
        uses = Counter(name for node in body.graph.node for name in node.input)
        self._tensors = {tensor.name: tensor for tensor in body.graph.initializer if uses[tensor.name] == 1}

    def owned_by(self, node: onnx.NodeProto) -> bool:
        return node.op_type == "Conv" and all(name in self._tensors for name in node.input[1:])

    def __getitem__(self, name: str) -> NDArray[Any]:
        return numpy_helper.to_array(self._tensors[name])

    def __setitem__(self, name: str, values: NDArray[Any]) -> None:
        self._tensors[name].CopyFrom(numpy_helper.from_array(values.astype(np.float32), name))

    def scale(self, name: str, factors: NDArray[Any], axis: int) -> None:
        self[name] = np.moveaxis(np.moveaxis(self[name], axis, -1) * factors, -1, axis)


def equalised(body: onnx.ModelProto, images: NDArray[np.uint8]) -> onnx.ModelProto:
    """Even out the channels' ranges between convolutions, which changes no result in float.

    An activation has one INT8 scale for all its channels, so a few wide channels leave the others almost no levels.
    """
    body = copy.deepcopy(body)
    weights = _Weights(body)
    groups = _groups(body, weights)
    names = {user.input[0] for group in groups for user in group.users}
    peaks = [{n: np.abs(v).max(axis=(0, 2, 3)) for n, v in batch.items()} for batch in _probe(body, names, images)]
    for group in groups:
        ranges = np.max([peak[user.input[0]] for peak in peaks for user in group.users], axis=0)
        gains = ((ranges.max() + 1e-9) / (ranges + 1e-9)).clip(1, _MAX_GAIN)
        depthwise = [weights[user.input[1]].shape[1] == 1 for user in group.users]
        if not all(depthwise):  # a dense layer's weights share a scale across these channels too, so meet halfway
            gains = np.sqrt(gains)
        for name in (name for maker in group.makers for name in maker.input[1:]):
            weights.scale(name, gains, 0)
        for user, is_depthwise in zip(group.users, depthwise, strict=True):
            weights.scale(user.input[1], 1 / gains, 0 if is_depthwise else 1)
    return body


def with_rounded_weights(body: onnx.ModelProto, layers: Collection[str], images: NDArray[np.uint8]) -> onnx.ModelProto:
    """Round the layers' weights as INT8 will, and move their biases to cancel the mean error."""
    body = copy.deepcopy(body)
    weights = _Weights(body)
    nodes = [node for node in body.graph.node if node.name in layers and weights.owned_by(node) and len(node.input) > 2]
    means: Outputs = {}
    for batch in _probe(body, {node.input[0] for node in nodes}, images):
        means = {name: means.get(name, 0) + values.sum(axis=0) / len(images) for name, values in batch.items()}
    for node in nodes:
        exact, given = weights[node.input[1]], {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}
        step = np.abs(exact).max(axis=(1, 2, 3), keepdims=True) / _WEIGHT_LEVELS + 1e-20
        weights[node.input[1]] = rounded = np.round(exact / step) * step
        settings = (
            given.get("strides", 1),
            given.get("pads", [0, 0])[:2],
            given.get("dilations", 1),
            given.get("group", 1),
        )
        error = torch.conv2d(torch.tensor(means[node.input[0]]), torch.tensor(rounded - exact), None, *settings)
        weights[node.input[2]] = weights[node.input[2]] - error.mean((1, 2)).numpy()
    return body


def _probe(body: onnx.ModelProto, tensors: Collection[str], images: NDArray[np.uint8]) -> Iterator[Outputs]:
    if tensors:
        probe = copy.deepcopy(body)
        del probe.graph.output[:]
        probe.graph.output.extend(onnx.ValueInfoProto(name=name) for name in tensors)
        yield from (run_exactly(probe, images[start : start + _BATCH]) for start in range(0, len(images), _BATCH))


def _groups(body: onnx.ModelProto, weights: _Weights) -> list[_Channels]:
    of: dict[str, _Channels] = {}
    for node in body.graph.node:
        known = [of[name] for name in node.input if name in of]
        if weights.owned_by(node):
            for group in known:
                channels, (outputs, inputs, *_) = len(weights[group.makers[0].input[1]]), weights[node.input[1]].shape
                group.is_closed &= channels > 1 and (inputs == channels or (inputs == 1 and outputs == channels))
                group.users.append(node)
            of[node.output[0]] = _Channels([node])
        elif node.op_type in _SCALE_FREE and node.input[0] in of:
            of[node.output[0]] = known[0]
        elif (
            node.op_type == "Add" and len(known) == 2 and len({len(weights[g.makers[0].input[1]]) for g in known}) == 1
        ):
            first, second = known
            if first is not second:
                first.makers, first.users = first.makers + second.makers, first.users + second.users
                first.is_closed &= second.is_closed
                of = {name: first if group is second else group for name, group in of.items()}
            of[node.output[0]] = first
        else:
            for group in known:
                group.is_closed = False
    exposed = {id(of.get(output.name)) for output in body.graph.output}
    return list({id(g): g for g in of.values() if g.is_closed and g.users and id(g) not in exposed}.values())
