"""The step that gives a slice or a series a site's probability of a tumour, within limits that no data can lift.

A site's few cases can't vouch for the tumours and the mimics that it lacks. So whatever was fitted, nothing becomes
`ok` that wasn't, a sure tumour stays as it is, and the types keep their order.
"""

from typing import Any, NamedTuple

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import numpy_helper, parser

from bt_export.graph.verify import session_for
from bt_export.heads.lowering import IR_VERSION, OPSET
from bt_runtime.model import ModelInfo

_TINY = 1e-6  # results round their probabilities to this
_DOUBTFUL = 0.45  # too low for the label `tumor`, and too high for the series or its study to be cleared
_JUST_BELOW = 0.001

_GRAPH = """
recalibration (float[rows, classes] old, float[rows, classes] tuned, int64[rows, 1] sequence)
    => (float[rows, classes] new)
{
    old_types = Mul(old, is_type)
    old_tumour = MatMul(old, type_column)
    its_weight = Gather(tuned_weight, sequence)
    tuned_tumour = MatMul(tuned, type_column)
    if_read = Mul(tuned_tumour, its_weight)
    for_tumour = Max(old_tumour, if_read)

    rest = Sub(one, for_tumour)
    against = Abs(rest)
    above = Add(for_tumour, tiny)
    below = Add(against, tiny)
    odds = Div(above, below)
    logit = Log(odds)
    its_slope = Gather(slope, sequence)
    its_offset = Gather(offset, sequence)
    scaled = Mul(logit, its_slope)
    shifted = Add(scaled, its_offset)
    fitted = Sigmoid(shifted)

    its_sure = Gather(sure, sequence)
    was_unsure = Less(old_tumour, its_sure)
    lowered = Min(old_tumour, doubtful)
    least = Where(was_unsure, lowered, old_tumour)
    its_ceiling = Gather(ceiling, sequence)
    most = Max(old_tumour, its_ceiling)
    raised = Max(fitted, least)
    tumour = Min(raised, most)

    kept = Min(tumour, old_tumour)
    divisor = Max(old_tumour, tiny)
    kept_share = Div(kept, divisor)
    kept_types = Mul(old_types, kept_share)
    added = Sub(tumour, kept)
    added_types = Mul(added, evenly)
    types = Add(kept_types, added_types)
    clear = Sub(one, tumour)
    background = Mul(clear, is_background)
    new = Add(types, background)
}
"""


class Line(NamedTuple):
    """For one sequence: the new log-odds of a tumour, from the old ones.

    If it `reads_tuned`, those with the tuned mask count where they are higher. That mask may be blind to other tumours.
    """

    slope: float = 1.0
    offset: float = 0.0
    reads_tuned: bool = False


def log_odds(tumour_probability: float) -> float:
    """As the step computes them."""
    return float(np.log((tumour_probability + _TINY) / (1 - tumour_probability + _TINY)))


def recalibration(info: ModelInfo, lines: list[Line], confidence: list[float], sure: list[float]) -> onnx.ModelProto:
    """Each list goes by sequence. A tumour is `ok` from `confidence`, and is never lowered from `sure`."""
    is_background = np.array(info.classes) == info.background
    constants = {
        "slope": [line.slope for line in lines],
        "offset": [line.offset for line in lines],
        "tuned_weight": [line.reads_tuned for line in lines],
        "sure": sure,
        "ceiling": np.subtract(confidence, _JUST_BELOW),
        "is_background": is_background,
        "is_type": ~is_background,
        "type_column": ~is_background[:, None],
        "evenly": ~is_background / (len(info.classes) - 1),
        "doubtful": _DOUBTFUL,
        "tiny": _TINY,
        "one": 1,
    }
    model = parser.parse_model(f'<ir_version: {IR_VERSION}, opset_import: ["" : {OPSET}]>{_GRAPH}')
    for name, values in constants.items():
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(values, np.float32), name))
    return model


def recalibrated(
    step: onnx.ModelProto, old: NDArray[Any], tuned: NDArray[Any], sequences: NDArray[Any]
) -> NDArray[Any]:
    """What the step makes of rows of probabilities, each with the index of its sequence."""
    given = {"old": old.astype(np.float32), "tuned": tuned.astype(np.float32), "sequence": sequences[:, None]}
    return np.asarray(session_for(step, fused=True).run(None, given)[0])
