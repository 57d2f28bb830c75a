"""Rewrites that change no result, into the forms for which engines have fast INT8 kernels."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

_Step = tuple[str, Any, dict[str, Any]]  # an operator, its second input if it has one, and its attributes

_CHANNELS_LAST, _CHANNELS_FIRST = [0, 2, 3, 1], [0, 3, 1, 2]
_DOUBLING = {"mode": b"nearest", "nearest_mode": b"floor", "coordinate_transformation_mode": b"asymmetric"}


def with_packed_stem(body: onnx.ModelProto, name: str) -> onnx.ModelProto:
    """Give a one-channel first convolution four: four pixels of a row if its stride is 2, or else four copies."""
    body, shapes = copy.deepcopy(body), _shapes(body)
    index, node = next((index, node) for index, node in enumerate(body.graph.node) if node.name == name)
    given, tensors = _attributes(node), {tensor.name: tensor for tensor in body.graph.initializer}
    shape = shapes.get(node.input[0], [])
    if shape[1:2] != [1] or not all(name in tensors for name in node.input[1:]):
        return body
    weights = numpy_helper.to_array(kernel := tensors[node.input[1]])
    settings = [given.get(key, default) for key, default in (("strides", []), ("pads", []), ("dilations", [1, 1]))]
    if settings == [[2, 2], [1] * 4, [1, 1]] and weights.shape[2:] == (3, 3) and all(shape[2:]) and shape[3] % 4 == 0:
        _make_two_pixels_at_once(body.graph, index, shape, shapes[node.output[0]])
    else:
        kernel.CopyFrom(numpy_helper.from_array(np.pad(weights, ((0, 0), (0, 3), (0, 0), (0, 0))), kernel.name))
        copies = helper.make_node("Concat", [node.input[0]] * 4, ["stem_blocks"], "stem_blocks", axis=1)
        node.input[0] = "stem_blocks"
        body.graph.node.insert(index, copies)
    del body.graph.value_info[:]
    return body


def _make_two_pixels_at_once(graph: onnx.GraphProto, index: int, before: list[int], after: list[int]) -> None:
    """The convolution at `index` takes four pixels of a row as its channels, and gives two pixels' channels.

    Engines keep INT8 with the channels last, where both are the same bytes as before. So nothing is moved.
    """
    node, tensors = graph.node[index], {tensor.name: tensor for tensor in graph.initializer}
    weights, *biases = (numpy_helper.to_array(tensors[name]) for name in node.input[1:])
    # Over the eight pixels of a block and of the one before it, the two kernels start at the fourth and the sixth.
    shifted = np.concatenate([np.pad(weights[:, 0], ((0, 0), (0, 0), (start, 5 - start))) for start in (3, 5)])
    packed = [shifted.reshape(-1, 3, 2, 4).transpose(_CHANNELS_FIRST), *(np.tile(bias, 2) for bias in biases)]
    for name, values in zip(node.input[1:], packed, strict=True):
        tensors[name].CopyFrom(numpy_helper.from_array(values, name))

    readers = [number for number, other in enumerate(graph.node) if node.output[0] in other.input]
    is_activated = len(readers) == 1 and graph.node[readers[0]].op_type in ("Relu", "Clip")
    last = readers[0] if is_activated else index  # an activation stays with its convolution, to be fused with it
    output, graph.node[last].output[0] = graph.node[last].output[0], "stem_pairs"
    unpacking = [
        ("Transpose", None, {"perm": _CHANNELS_LAST}),
        ("Reshape", [-1, *after[2:], after[1]], {}),
        ("Transpose", None, {"perm": _CHANNELS_FIRST}),
    ]
    packing = [("Reshape", [-1, before[2], before[3] // 4, 4], {}), ("Transpose", None, {"perm": _CHANNELS_FIRST})]
    source, inputs = node.input[0], ["stem_blocks", *node.input[1:]]
    node.CopyFrom(helper.make_node("Conv", inputs, node.output, node.name, pads=[1, 1, 1, 0], strides=[2, 1]))
    _insert(graph, last + 1, "stem_pairs", unpacking, output)
    _insert(graph, index, source, packing, "stem_blocks")


def with_gathered_doubling(body: onnx.ModelProto) -> onnx.ModelProto:
    """onnxruntime doubles a map's side byte by byte. A gather copies all the channels of a pixel at once."""
    body, shapes = copy.deepcopy(body), _shapes(body)
    for index, node in reversed(list(enumerate(body.graph.node))):
        if node.op_type != "Resize" or not _DOUBLING.items() <= _attributes(node).items():
            continue
        source, output = node.input[0], node.output[0]
        before, after = shapes.get(source, []), shapes.get(output, [])
        if len(before) == 4 and all(before[1:]) and after[1:] == [before[1], 2 * before[2], 2 * before[3]]:
            steps: list[_Step] = [
                ("Transpose", None, {"perm": _CHANNELS_LAST}),
                ("Gather", np.arange(before[3]).repeat(2), {"axis": 2}),
                ("Gather", np.arange(before[2]).repeat(2), {"axis": 1}),
                ("Transpose", None, {"perm": _CHANNELS_FIRST}),
            ]
            del body.graph.node[index]
            _insert(body.graph, index, source, steps, output)
    return _without_unused_tensors(body)


def with_global_pools(body: onnx.ModelProto) -> onnx.ModelProto:
    """torch writes a map's mean as a reduction, which has no INT8 kernel."""
    body, shapes = copy.deepcopy(body), _shapes(body)
    for node in body.graph.node:
        before, after = (shapes.get(names[0], []) if names else [] for names in (node.input, node.output))
        if node.op_type == "ReduceMean" and len(before) == 4 and after == [*before[:2], 1, 1]:
            node.CopyFrom(helper.make_node("GlobalAveragePool", node.input[:1], node.output, node.name))
    return _without_unused_tensors(body)


def with_padded_means_as_convolutions(body: onnx.ModelProto) -> onnx.ModelProto:
    """In INT8, OpenVINO gets the border wrong if an average pool follows a padding, as it does in NASNet."""
    body, shapes = copy.deepcopy(body), _shapes(body)
    padded = {node.output[0] for node in body.graph.node if node.op_type == "Pad"}
    for node in body.graph.node:
        if node.op_type != "AveragePool" or node.input[0] not in padded:
            continue
        given, channels = _attributes(node), shapes[node.input[0]][1]
        if not (any(given.get("pads", ())) or given.get("ceil_mode")):
            kernel, name = given["kernel_shape"], f"{node.name}/weights"
            weights = np.full((channels, 1, *kernel), 1 / np.prod(kernel), np.float32)
            body.graph.initializer.append(numpy_helper.from_array(weights, name))
            settings = {"group": channels, "strides": given.get("strides", [1, 1])}
            node.CopyFrom(helper.make_node("Conv", [node.input[0], name], node.output, node.name, **settings))
    return body


def _insert(graph: onnx.GraphProto, index: int, source: str, steps: Sequence[_Step], output: str) -> None:
    """A chain of nodes from `source` to `output`."""
    for number, (operator, constant, attributes) in enumerate(steps):
        name, inputs = f"{output}/{number}", [source]
        if constant is not None:
            inputs.append(f"{name}/given")
            graph.initializer.append(numpy_helper.from_array(np.array(constant, np.int64), inputs[1]))
        source = name if number + 1 < len(steps) else output
        graph.node.insert(index + number, helper.make_node(operator, inputs, [source], name, **attributes))


def _attributes(node: onnx.NodeProto) -> dict[str, Any]:
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


def _without_unused_tensors(body: onnx.ModelProto) -> onnx.ModelProto:
    used = {name for node in body.graph.node for name in node.input}
    for tensor in [tensor for tensor in body.graph.initializer if tensor.name not in used]:
        body.graph.initializer.remove(tensor)
    return body


def _shapes(body: onnx.ModelProto) -> dict[str, list[int]]:
    known = onnx.shape_inference.infer_shapes(body).graph.value_info
    return {value.name: [dim.dim_value for dim in value.type.tensor_type.shape.dim] for value in known}
