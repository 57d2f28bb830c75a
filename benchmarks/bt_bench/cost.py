"""A model's arithmetic and memory, from one traced run of its graph as written; and this machine's arithmetic."""

import json
import math
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

from bt_bench.case import Case, Record
from bt_runtime.model import INPUT, load_model, stored_tensors
from bt_runtime.support import usable_cores

_BYTES = {"fp32": 4, "fp16": 2, "int8": 1, "int8-symmetric": 1}
_NO_WORK = ("QuantizeLinear", "DequantizeLinear", "Cast", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity")
_MATRIX_SIDE = 2048


def cost(case: Case) -> Record:
    """For one slice. FLOPs are those of convolutions and matrix products, two for each multiply-add."""
    model = load_model(case.model)
    with tempfile.TemporaryDirectory() as folder:
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.enable_profiling, options.profile_file_prefix, options.log_severity_level = True, f"{folder}/trace", 4
        options.add_session_config_entry("session.disable_prepacking", "1")  # or the weights' shapes go unrecorded
        session = onnxruntime.InferenceSession(model.data, options, providers=["CPUExecutionProvider"])
        session.run(None, {INPUT: np.zeros((1, *model.info.input_shape), np.uint8)})
        events = json.loads(Path(session.end_profiling()).read_bytes())
    ran = (event["args"] for event in events if event["name"].endswith("_kernel_time"))
    nodes = [node for node in ran if node["op_name"] not in _NO_WORK]
    sizes = [math.prod(_shape(node, "output")) * _BYTES[model.info.precision] for node in nodes]
    tensors = stored_tensors(model)
    network, head = ([one for one in tensors if one.name.startswith("head/") == wanted] for wanted in (False, True))
    return {
        "parameters": model.info.provenance.get("parameters") or sum(one.numbers for one in network),
        "MFLOPs": round(sum(map(_flops, nodes)) / 1e6, 1),
        "weights MB": round(sum(one.size_bytes for one in network) / 1e6, 2),
        "head MB": round(sum(one.size_bytes for one in head) / 1e6, 2),
        "largest activation MB": round(max(sizes) / 1e6, 2),
        "all activations MB": round(sum(sizes) / 1e6, 2),
    }


def peak(case: Case) -> Record:
    """The best of several large FP32 matrix products on all cores; by onnxruntime, as numpy's can be half as fast."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = usable_cores()  # its default ignores affinity masks and quotas
    session = onnxruntime.InferenceSession(_product_graph(), options, providers=["CPUExecutionProvider"])
    matrix, times = np.random.default_rng(0).random((_MATRIX_SIDE, _MATRIX_SIDE), np.float32), list[float]()
    while len(times) < 3 or sum(times) < case.seconds / 4:
        started = time.perf_counter()
        session.run(None, {"a": matrix})
        times.append(time.perf_counter() - started)
    return {"gflops": 2 * _MATRIX_SIDE**3 / min(times) / 1e9}


def _product_graph() -> bytes:
    """`b = a @ a` as ONNX, spelled out because the lean install has no onnx package."""

    def field(number: int, *parts: bytes) -> bytes:
        return bytes([number << 3 | 2, sum(map(len, parts))]) + b"".join(parts)

    floats = field(2, field(1, b"\x08\x01"))
    node = field(1, field(1, b"a") * 2, field(2, b"b"), field(4, b"MatMul"))
    graph = field(7, node, field(2, b"peak"), field(11, field(1, b"a"), floats), field(12, field(1, b"b"), floats))
    return b"\x08\x09" + graph + field(8, b"\x10\x14")  # IR version 9, opset 20


def _flops(node: dict[str, Any]) -> int:
    if node["op_name"] == "Conv":
        return 2 * math.prod(_shape(node, "output")) * math.prod(_shape(node, "input", 1)[1:])
    if node["op_name"] in ("MatMul", "Gemm"):
        return 2 * math.prod(_shape(node, "output")) * _shape(node, "input")[-1]
    return 0


def _shape(node: dict[str, Any], side: str, index: int = 0) -> list[int]:
    return list(next(iter(node[f"{side}_type_shape"][index].values())))
