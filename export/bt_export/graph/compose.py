"""Make the body's ONNX graph from torch, and join a body and a head into one."""

import copy
import io
import logging
import warnings
from collections.abc import Sequence
from contextlib import redirect_stdout
from typing import Any

import onnx
import torch
from onnx import compose
from torch import Tensor, nn

from bt_export.errors import ExportError
from bt_export.heads.lowering import IR_VERSION, OPSET
from bt_runtime.errors import first_line
from bt_runtime.model import FEATURES, INPUT

_MAX_BYTES = 2**31 - 2**24
STEP = "step/"  # starts the name of each node that an image step made


def blank_images(shape: tuple[int, int]) -> Tensor:
    return torch.zeros(2, *shape, dtype=torch.uint8)


def from_torch(module: nn.Module, example: Tensor, outputs: Sequence[str], dynamic: bool = True) -> onnx.ModelProto:
    """For a dynamic batch, `example` is one of two or more."""
    return traced(module, {INPUT: example}, outputs, ({0: torch.export.Dim("batch")},) if dynamic else None)


def traced(
    module: nn.Module, inputs: dict[str, Tensor], outputs: Sequence[str], dynamic_shapes: Any
) -> onnx.ModelProto:
    """A module's graph, for examples of its inputs by name."""
    for name in ("torch.onnx", "onnxscript", "onnx_ir"):
        logging.getLogger(name).setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(), redirect_stdout(io.StringIO()):  # older onnxscript prints its progress
            warnings.simplefilter("ignore")  # the exporter's own deprecations
            program = torch.onnx.export(
                module.eval(),
                tuple(inputs.values()),
                input_names=list(inputs),
                output_names=list(outputs),
                dynamic_shapes=dynamic_shapes,
                opset_version=OPSET,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise ExportError(f"torch can't export the backbone: {first_line(error.__cause__ or error)}") from error
    assert program is not None
    model: onnx.ModelProto = program.model_proto
    graph = model.graph
    for node in graph.node:
        if any(one.key.endswith("class_hierarchy") and "bt_export.steps." in one.value for one in node.metadata_props):
            node.name = STEP + node.name
    for part in (model, graph, *graph.node, *graph.input, *graph.output, *graph.value_info, *graph.initializer):
        part.ClearField("metadata_props")  # stack traces, with the paths of this machine
    model.ir_version = IR_VERSION
    return model


def check_size(size: int) -> None:
    if size > _MAX_BYTES:
        raise ExportError(
            f"the model would take {size / 2**30:.1f} GiB, past ONNX's 2; "
            "pool the features (features.pooling, network.pooling) or use PCA (head.pca)"
        )


def join(body: onnx.ModelProto, head: onnx.ModelProto) -> onnx.ModelProto:
    """One graph with the outputs of both."""
    if not head.graph.node:
        return standard_model(copy.deepcopy(body.graph), "bt-edge")
    check_size(body.ByteSize() + head.ByteSize())
    head = compose.add_prefix(head, "head/", rename_outputs=False)
    outputs = [output.name for output in (*body.graph.output, *head.graph.output)]
    graph = compose.merge_graphs(body.graph, head.graph, [(FEATURES, head.graph.input[0].name)], outputs=outputs)
    for value in (*graph.input, *graph.output):
        value.type.tensor_type.shape.dim[0].dim_param = "batch"
    return standard_model(graph, "bt-edge")


def standard_model(graph: onnx.GraphProto, name: str) -> onnx.ModelProto:
    """A checked model of the graph. Raises `ExportError` unless all its operators are standard."""
    graph.name, graph.doc_string = name, ""
    del graph.value_info[:]
    if foreign := {f"{node.domain}.{node.op_type}" for node in graph.node if node.domain not in ("", "ai.onnx")}:
        raise ExportError(f"the graph has operators that are not standard: {', '.join(sorted(foreign))}")
    opsets = [onnx.helper.make_opsetid("", OPSET)]
    model = onnx.helper.make_model(graph, opset_imports=opsets, ir_version=IR_VERSION, producer_name="bt-edge")
    onnx.checker.check_model(model)
    return model
