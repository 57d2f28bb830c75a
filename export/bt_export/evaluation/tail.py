"""The end of a model file's graph, from its last feature maps on, run again in torch so that it has gradients.

The converters from ONNX to torch don't run these files: onnx2torch lacks their opset, and onnx2pytorch fails on FP16,
INT8 and `mica`. Occlusion needs no gradients, but it is not the method of mica's paper, and takes twice as long.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from bt_export.errors import ExportError
from bt_export.graph.compose import STEP
from bt_export.graph.verify import session_for
from bt_runtime.model import INPUT

_AS_IN_TORCH = ("Abs", "Add", "Div", "Erf", "Exp", "Log", "MatMul", "Mul", "Neg", "Relu", "Sigmoid", "Sub")
_LAYOUTS = ("Reshape", "Flatten", "Squeeze", "Unsqueeze")
_UNCHANGED = ("Identity", "Cast", "QuantizeLinear", "DequantizeLinear")  # rounding has no gradient of its own


def _reduction(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda x, axes, keepdims=1, **_: function(x, tuple(axes.tolist()), bool(keepdims))


def _slice(x: Tensor, starts: Tensor, ends: Tensor, axes: Tensor, steps: Tensor | None = None) -> Tensor:
    cuts = [slice(None)] * x.ndim
    for index, axis in enumerate(axes.tolist()):
        cuts[axis] = slice(int(starts[index]), int(ends[index]), None if steps is None else int(steps[index]))
    return x[tuple(cuts)]


def _normalised(x: Tensor, scale: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, **given: Any) -> Tensor:
    return functional.batch_norm(x, mean, variance, scale, bias, eps=given.get("epsilon", 1e-5))


_OPERATORS: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(torch, name.lower()) for name in _AS_IN_TORCH},
    "Elu": functional.elu,
    "Softsign": functional.softsign,
    "LeakyRelu": lambda x, alpha=0.01: functional.leaky_relu(x, alpha),
    "PRelu": lambda x, slope: torch.where(x < 0, x * slope, x),
    "Gelu": lambda x, **_: functional.gelu(x),
    "Softmax": lambda x, axis=-1: x.softmax(axis),
    "Concat": lambda *parts, axis: torch.cat(parts, axis),
    "Transpose": lambda x, perm: x.permute(perm),
    "Slice": _slice,
    "Gemm": lambda x, w, b=0, transB=0, **_: x @ (w.T if transB else w) + b,
    "Conv": lambda x, w, b=None, group=1, **_: torch.conv2d(x, w, b, groups=group),  # of pooled values
    "BatchNormalization": _normalised,
    "ReduceMean": _reduction(torch.mean),
    "ReduceSum": _reduction(torch.sum),
    "ReduceMax": _reduction(torch.amax),
    **dict.fromkeys(("GlobalAveragePool", "AveragePool"), lambda x, **_: x.mean((2, 3), keepdim=True)),
    **dict.fromkeys(("GlobalMaxPool", "MaxPool"), lambda x, **_: x.amax((2, 3), keepdim=True)),
}


class Tail:
    """Every input of the tail that doesn't come from the feature maps is taken from onnxruntime as a constant."""

    def __init__(self, model: onnx.ModelProto, end: str) -> None:
        graph = onnx.shape_inference.infer_shapes(model).graph
        shapes = {
            v.name: [d.dim_value for d in v.type.tensor_type.shape.dim] for v in (*graph.value_info, *graph.output)
        }
        learned: dict[str, onnx.NodeProto] = {}  # what has passed through a convolution of the network
        for node in graph.node:
            is_learned = node.op_type == "Conv" or any(name in learned for name in node.input)
            if is_learned and node.op_type != "Shape" and not node.name.startswith(STEP):
                learned |= dict.fromkeys(node.output, node)
        self._end, self._grids, inside, waiting = end, list[str](), set[str](), [end]
        while waiting:
            if (name := waiting.pop()) in learned and name not in inside and name not in self._grids:
                node, shape = learned[name], shapes.get(name, [])
                if len(shape) == 4 and min(shape[2:]) > 1 and node.op_type not in (*_LAYOUTS, "Transpose", "Cast"):
                    self._grids.append(name)
                else:
                    inside.add(name)
                    waiting += node.input
        self._nodes = [node for node in graph.node if node.output[0] in inside]
        unknown = {node.op_type for node in self._nodes} - {*_OPERATORS, *_LAYOUTS, *_UNCHANGED}
        spans = (
            a.ints for n in self._nodes if n.op_type == "Conv" for a in n.attribute if a.name in ("pads", "strides")
        )
        if any(set(span) - {1} if len(span) == 2 else any(span) for span in spans):
            unknown.add("feature maps of one pixel")
        if unknown or not self._grids:
            raise ExportError(f"no gradient for {', '.join(sorted(unknown))}" if unknown else "it has no feature maps")
        self._constants = {t.name: torch.tensor(onnx.numpy_helper.to_array(t)) for t in graph.initializer}
        self._names = sorted(
            {n for node in self._nodes for n in (*node.input, *node.output) if n} - set(self._constants)
            | {*self._grids}
        )
        del graph.output[:]
        graph.output.extend(onnx.ValueInfoProto(name=name) for name in self._names)
        probe = onnx.helper.make_model(graph, opset_imports=model.opset_import, ir_version=model.ir_version)
        self._session = session_for(probe, fused=True)

    def __call__(self, images: NDArray[np.uint8]) -> tuple[list[Tensor], Tensor]:
        """The feature maps, and the end's values as a function of them."""
        found = dict(
            zip(self._names, map(torch.from_numpy, self._session.run(self._names, {INPUT: images})), strict=True)
        )
        values = self._constants | found | {name: found[name].float().requires_grad_() for name in self._grids}
        for node in self._nodes:
            inputs, exact = [values[name] for name in node.input if name], found[node.output[0]]
            inputs = [one.float() if one.is_floating_point() else one for one in inputs]
            if node.op_type in _OPERATORS:
                given = {one.name: onnx.helper.get_attribute_value(one) for one in node.attribute}
                inputs[0] = _OPERATORS[node.op_type](*inputs, **given)
            values[node.output[0]] = inputs[0].reshape(exact.shape)
        return [values[name] for name in self._grids], values[self._end]
