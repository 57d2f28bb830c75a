"""Rewrites that change no result, into the forms for which engines have fast INT8 kernels."""

import copy

import numpy as np
import onnx
from onnx import helper, numpy_helper


def with_packed_stem(body: onnx.ModelProto, name: str) -> onnx.ModelProto:
    """Give a one-channel first convolution four: each 2 x 2 block of pixels if its stride is 2, or else four copies."""
    body = copy.deepcopy(body)
    index, node = next((index, node) for index, node in enumerate(body.graph.node) if node.name == name)
    given = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
    tensor = next((tensor for tensor in body.graph.initializer if tensor.name == node.input[1]), None)
    shape = _shapes(body).get(node.input[0], [])
    if tensor is None or shape[1:2] != [1]:
        return body
    weights = numpy_helper.to_array(tensor)
    settings = [given.get(key, default) for key, default in (("strides", []), ("pads", []), ("dilations", [1, 1]))]
    if (
        settings == [[2, 2], [1] * 4, [1, 1]]
        and weights.shape[2:] == (3, 3)
        and all(n and n % 2 == 0 for n in shape[2:])
    ):
        padded = np.pad(weights[:, 0], ((0, 0), (1, 0), (1, 0)))
        weights = padded.reshape(-1, 2, 2, 2, 2).transpose(0, 2, 4, 1, 3).reshape(-1, 4, 2, 2)
        packing = helper.make_node("SpaceToDepth", [node.input[0]], ["stem_blocks"], "stem_blocks", blocksize=2)
        node.CopyFrom(helper.make_node("Conv", node.input, node.output, node.name, pads=[1, 1, 0, 0]))
    else:
        weights = np.pad(weights, ((0, 0), (0, 3), (0, 0), (0, 0)))
        packing = helper.make_node("Concat", [node.input[0]] * 4, ["stem_blocks"], "stem_blocks", axis=1)
    node.input[0] = "stem_blocks"
    tensor.CopyFrom(numpy_helper.from_array(weights, tensor.name))
    body.graph.node.insert(index, packing)
    del body.graph.value_info[:]
    return body


def with_global_pools(body: onnx.ModelProto) -> onnx.ModelProto:
    """torch writes a map's mean as a reduction, which has no INT8 kernel."""
    body, shapes = copy.deepcopy(body), _shapes(body)
    for node in body.graph.node:
        before, after = (shapes.get(names[0], []) if names else [] for names in (node.input, node.output))
        if node.op_type == "ReduceMean" and len(before) == 4 and after == [*before[:2], 1, 1]:
            node.CopyFrom(helper.make_node("GlobalAveragePool", node.input[:1], node.output, node.name))
    used = {name for node in body.graph.node for name in node.input}
    for tensor in [tensor for tensor in body.graph.initializer if tensor.name not in used]:
        body.graph.initializer.remove(tensor)
    return body


def _shapes(body: onnx.ModelProto) -> dict[str, list[int]]:
    known = onnx.shape_inference.infer_shapes(body).graph.value_info
    return {value.name: [dim.dim_value for dim in value.type.tensor_type.shape.dim] for value in known}
