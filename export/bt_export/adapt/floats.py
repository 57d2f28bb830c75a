"""Get a model's slice graph in FP32, whatever its precision, so that it can be lowered anew."""

import copy
from typing import Any

import numpy as np
import onnx
import onnx_ir
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper
from onnx_ir.passes import common

import bt_models
from bt_export.adapt.graphs import rename
from bt_export.graph.compose import standard_model
from bt_runtime.model import Model, load_model

_FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16)


def shipped_in_fp32(model: Model) -> Model | None:
    """The same network without its rounding, if it is a shipped one."""
    shipped = [load_model(name) for name in bt_models.shipped()]
    if model.checksum not in {one.checksum for one in shipped}:
        return None
    same_run = (one for one in shipped if one.info.provenance == model.info.provenance)
    return next((one for one in same_run if one.info.precision == "fp32"), None)


def in_floats(model: onnx.ModelProto) -> onnx.ModelProto:
    """The weights keep their rounding, which can't be undone. The activations lose theirs."""
    graph = copy.deepcopy(model.graph)
    stored = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    makers = {name: node.op_type for node in graph.node for name in node.output}
    typed = onnx.shape_inference.infer_shapes(model).graph.value_info
    floats = {value.name for value in typed if value.type.tensor_type.elem_type in _FLOATS}
    floats |= {tensor.name for tensor in graph.initializer if tensor.data_type in _FLOATS}
    for tensor in graph.initializer:
        if tensor.data_type == TensorProto.FLOAT16:
            tensor.CopyFrom(numpy_helper.from_array(stored[tensor.name].astype(np.float32), tensor.name))
    new_names = {}
    for node in list(graph.node):
        given = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
        if node.op_type == "DequantizeLinear" and node.input[0] in stored:
            values = _dequantised(given.get("axis", 1), *(stored[name] for name in node.input))
            graph.initializer.append(numpy_helper.from_array(values, node.output[0]))
            graph.node.remove(node)
        elif node.op_type == "QuantizeLinear":
            # With unsigned levels from 0 up, the quantiser has let their clipping stand for the ReLU.
            zero = stored[node.input[2]]
            is_relu = zero.dtype == np.uint8 and not zero and makers[node.input[0]] in ("Conv", "Add")
            name = new_names[node.output[0]] = f"{node.input[0]}_clipped"  # the quantiser will want the old one again
            node.CopyFrom(helper.make_node("Relu" if is_relu else "Identity", node.input[:1], node.output, name))
        elif node.op_type == "DequantizeLinear" or (given.get("to") in _FLOATS and node.input[0] in floats):
            node.CopyFrom(helper.make_node("Identity", node.input[:1], node.output, node.name))
    rename(graph, new_names)
    tidy = onnx_ir.from_proto(standard_model(graph, graph.name))
    common.IdentityEliminationPass()(tidy)
    common.RemoveUnusedNodesPass()(tidy)
    return onnx_ir.to_proto(tidy)


def _dequantised(axis: int, levels: NDArray[Any], scale: NDArray[Any], zero: Any = 0) -> NDArray[np.float32]:
    shape = [-1 if index == axis % max(levels.ndim, 1) and scale.size > 1 else 1 for index in range(levels.ndim)]
    return np.asarray((levels.astype(np.float64) - np.reshape(zero, shape)) * scale.reshape(shape), np.float32)
