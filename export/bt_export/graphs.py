"""Make the body's ONNX graph from torch, and join a body and a head into one."""

import logging
import warnings
from collections.abc import Sequence

import onnx
import torch
from onnx import compose
from torch import Tensor, nn

from bt_export.errors import ExportError
from bt_export.heads.lowering import IR_VERSION, OPSET
from bt_export.network import LesionNet
from bt_runtime.errors import first_line
from bt_runtime.model import BRAIN_SCORE, FEATURES, INPUT, TUMOUR_MAP

_MAX_BYTES = 2**31 - 2**24


class _LesionBody(nn.Module):
    def __init__(self, network: LesionNet, with_map: bool) -> None:
        super().__init__()
        self.network, self.with_map = network, with_map

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        features, logits, brain_logit, _ = self.network(images)
        # The map's shape, scaled so that its peak is the network's belief that there is a lesion at all.
        heat = (logits - logits.amax((1, 2), keepdim=True)).exp() * features[:, -2].sigmoid()[:, None, None]
        return (features, brain_logit.sigmoid(), heat)[: 2 + self.with_map]


def lesion_body(network: LesionNet, size: int, with_map: bool) -> onnx.ModelProto:
    return from_torch(
        _LesionBody(network, with_map), blank_images(size), (FEATURES, BRAIN_SCORE, TUMOUR_MAP)[: 2 + with_map]
    )


def blank_images(size: int) -> Tensor:
    return torch.zeros(2, size, size, dtype=torch.uint8)


def from_torch(module: nn.Module, example: Tensor, outputs: Sequence[str]) -> onnx.ModelProto:
    """With a dynamic batch. `example` is a batch of two or more."""
    for name in ("torch.onnx", "onnxscript", "onnx_ir"):
        logging.getLogger(name).setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the exporter's own deprecations
            program = torch.onnx.export(
                module.eval(),
                (example,),
                input_names=[INPUT],
                output_names=list(outputs),
                dynamic_shapes=({0: torch.export.Dim("batch")},),
                opset_version=OPSET,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise ExportError(f"torch can't export the backbone: {first_line(error.__cause__ or error)}") from error
    assert program is not None
    model: onnx.ModelProto = program.model_proto
    graph = model.graph
    for part in (model, graph, *graph.node, *graph.input, *graph.output, *graph.value_info, *graph.initializer):
        part.ClearField("metadata_props")  # stack traces, with the paths of this machine
    model.ir_version = IR_VERSION
    return model


def join(body: onnx.ModelProto, head: onnx.ModelProto) -> onnx.ModelProto:
    """One graph with the outputs of both."""
    if (size := body.ByteSize() + head.ByteSize()) > _MAX_BYTES:
        raise ExportError(f"the model would take {size / 2**30:.1f} GiB, past ONNX's 2; pool the features or use PCA")
    head = compose.add_prefix(head, "head/", rename_outputs=False)
    outputs = [output.name for output in (*body.graph.output, *head.graph.output)]
    graph = compose.merge_graphs(body.graph, head.graph, [(FEATURES, head.graph.input[0].name)], outputs=outputs)
    graph.name, graph.doc_string = "bt-edge", ""
    del graph.value_info[:]
    for value in (*graph.input, *graph.output):
        value.type.tensor_type.shape.dim[0].dim_param = "batch"
    if foreign := {f"{node.domain}.{node.op_type}" for node in graph.node if node.domain not in ("", "ai.onnx")}:
        raise ExportError(f"the graph has operators that are not standard: {', '.join(sorted(foreign))}")
    opsets = [onnx.helper.make_opsetid("", OPSET)]
    model = onnx.helper.make_model(graph, opset_imports=opsets, ir_version=IR_VERSION, producer_name="bt-edge")
    onnx.checker.check_model(model)
    return model
