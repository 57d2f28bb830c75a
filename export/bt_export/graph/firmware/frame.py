"""The graph for single upright frames of one matrix."""

from collections.abc import Mapping

import numpy as np
import onnx

from bt_export.graph.firmware.answers import STATUSES, Seen, refused, slice_answer
from bt_export.graph.firmware.arrays import either, minimum
from bt_export.graph.firmware.tracing import Signature, Tensor, inlined, traced
from bt_export.graph.firmware.window import fit_slice
from bt_runtime.engines import Outputs
from bt_runtime.model import INPUT, ModelInfo

FRAME = "frame"


def frame_graph(
    network: onnx.ModelProto, info: ModelInfo, example: Outputs, shape: tuple[int, int], dtype: str, aspect: float
) -> onnx.ModelProto:
    """`example` is what the slice part, `network`, gives for any batch."""

    def graph(inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        image, is_shown = fit_slice(inputs[FRAME].astype(np.float32), info.input_size, float(aspect))
        fitted = image.reshape(1, *info.input_shape)
        seen = Seen(inlined(network, {INPUT: fitted}), is_shown[None])
        answer = either(seen.is_judged(info)[0], slice_answer(info, seen), refused(info, seen.why_none_is_judged()))
        status = minimum(answer.status, STATUSES.index("rejected"))  # programs for frames know no other refusal
        return {"label": answer.label[None], "status": status[None], **seen.outputs, "fitted": fitted}

    outputs: Signature = {
        "label": (np.int64, [1]),
        "status": (np.int64, [1]),
        **{name: (np.float32, [1, *values.shape[1:]]) for name, values in example.items()},
        "fitted": (np.uint8, [1, *info.input_shape]),
    }
    return traced(graph, {FRAME: (dtype, shape)}, outputs)
