"""Rewrite a one-channel, stride-2 first convolution over four channels, for which engines have fast INT8 kernels."""

import copy

import numpy as np
import onnx
from onnx import helper, numpy_helper


def with_packed_stem(body: onnx.ModelProto, name: str) -> onnx.ModelProto:
    """Each 2 x 2 block of pixels becomes four channels, and the 3 x 3 kernel a 2 x 2 one. The result is the same."""
    body = copy.deepcopy(body)
    index, node = next((index, node) for index, node in enumerate(body.graph.node) if node.name == name)
    given = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
    tensor = next((tensor for tensor in body.graph.initializer if tensor.name == node.input[1]), None)
    known = onnx.shape_inference.infer_shapes(body).graph.value_info
    shape = next(
        ([dim.dim_value for dim in v.type.tensor_type.shape.dim] for v in known if v.name == node.input[0]), []
    )
    settings = [given.get(name, default) for name, default in (("strides", []), ("pads", []), ("dilations", [1, 1]))]
    fits = settings == [[2, 2], [1] * 4, [1, 1]] and shape[1:2] == [1] and all(n and n % 2 == 0 for n in shape[2:])
    if tensor is None or tensor.dims[1:] != [1, 3, 3] or not fits:
        return body

    padded = np.pad(numpy_helper.to_array(tensor)[:, 0], ((0, 0), (1, 0), (1, 0)))
    packed = padded.reshape(-1, 2, 2, 2, 2).transpose(0, 2, 4, 1, 3).reshape(-1, 4, 2, 2)
    tensor.CopyFrom(numpy_helper.from_array(packed, tensor.name))
    blocks = helper.make_node("SpaceToDepth", [node.input[0]], ["stem_blocks"], "stem_blocks", blocksize=2)
    node.CopyFrom(helper.make_node("Conv", ["stem_blocks", *node.input[1:]], node.output, node.name, pads=[1, 1, 0, 0]))
    body.graph.node.insert(index, blocks)
    del body.graph.value_info[:]
    return body
