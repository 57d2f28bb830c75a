"""A small model with no trained weights, for tests of everything but the shipped weights.

A tumour is anything bright and thicker than the scalp. Its type depends on where it lies, so a slice that was turned
wrongly gets other probabilities. A dark brain is a "t1", which can't clear a study, and any other a "flair".
"""

import base64
import tempfile
from functools import cache
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper, parser

from bt_runtime.model import ModelInfo, SeriesPart, SeriesThresholds, Thresholds, metadata_for

CLASSES = ("glioma", "meningioma", "notumor", "pituitary")
_FOLDER = tempfile.TemporaryDirectory(prefix="bt-toy-")
_HEADER = '<ir_version: 9, opset_import: ["" : 20]>'

_SLICE_PART = """
toy (uint8[batch, 160, 160] images) => (
    float[batch, 4] probabilities, float[batch, 4] features, float[batch, 40, 40] tumour_map, float[batch] brain_score,
    float[batch, 2] sequence_probabilities
) <int64[1] axis_1 = {1}, int64[2] plane = {2, 3}, float white = {255}, float bright = {0.78}, float steep = {60},
   float one = {1}, float two = {2}, float cells = {4}, float tiny = {0.01}, float most = {0.98}, float dark = {0.12},
   float rough = {0.1}, float dim = {0.33}, float[2] sides = {-60, 60}>
{
    levels = Cast<to = 1>(images)
    scaled = Div(levels, white)
    grey = Unsqueeze(scaled, axis_1)

    # Opening removes what is thin, and leaves the rest at its size.
    negative = Neg(grey)
    negative_eroded = MaxPool<kernel_shape = [7, 7], pads = [3, 3, 3, 3]>(negative)
    eroded = Neg(negative_eroded)
    excess = Sub(eroded, bright)
    logits = Mul(excess, steep)
    core = Sigmoid(logits)
    opened = MaxPool<kernel_shape = [7, 7], pads = [3, 3, 3, 3]>(core)
    cell_map = AveragePool<kernel_shape = [4, 4], strides = [4, 4]>(opened)
    tumour_map = Squeeze(cell_map, axis_1)

    area = ReduceSum<keepdims = 0>(cell_map, plane)
    spare = Sub(area, cells)
    evidence = Mul(spare, two)
    belief = Sigmoid(evidence)
    limited = Mul(belief, most)
    tumour = Add(limited, tiny)
    clear = Sub(one, tumour)
    placed = Mul(cell_map, place)
    moment = ReduceSum<keepdims = 0>(placed, plane)
    divisor = Add(area, one)
    lean = Div(moment, divisor)
    leaning = Mul(lean, is_meningioma)
    type_logits = Add(leaning, type_bias)
    types = Softmax<axis = 1>(type_logits)
    typed = Mul(types, tumour)
    cleared = Mul(clear, is_background)
    probabilities = Add(typed, cleared)

    in_corners = Mul(grey, corners)
    corner_level = ReduceSum<keepdims = 0>(in_corners, plane)
    blurred = AveragePool<kernel_shape = [3, 3], pads = [1, 1, 1, 1]>(grey)
    detail = Sub(grey, blurred)
    detail_size = Abs(detail)
    in_middle = Mul(detail_size, middle)
    roughness = ReduceSum<keepdims = 0>(in_middle, plane)
    darkness = Sub(dark, corner_level)
    smoothness = Sub(rough, roughness)
    margin = Min(darkness, smoothness)
    brain_logit = Mul(margin, steep)
    brain = Sigmoid(brain_logit)
    brain_score = Squeeze(brain, axis_1)

    middle_grey = Mul(grey, middle)
    level = ReduceSum<keepdims = 0>(middle_grey, plane)
    lightness = Sub(level, dim)
    sequence_logits = Mul(lightness, sides)
    sequence_probabilities = Softmax<axis = 1>(sequence_logits)
    features = Concat<axis = 1>(area, lean, roughness, level)
}
"""
# A tumour is a mask of over a millilitre.
_SERIES_PART = """
toy_series (float[slabs, 40, 40] tumour_map, float[slabs, 4] probabilities, float[2] spacing_mm)
    => (float[1, 4] series_probabilities)
<int64[1] axis_0 = {0}, int64[1] axis_1 = {1}, float[2] powers = {1, 2}, float per_ml = {1000}, float one = {1},
 float steep = {5}>
{
    sides = Pow(spacing_mm, powers)
    cell_mm3 = ReduceProd<keepdims = 0>(sides)
    marked = Round(tumour_map)
    count = ReduceSum<keepdims = 0>(marked)
    mm3 = Mul(count, cell_mm3)
    ml = Div(mm3, per_ml)
    spare = Sub(ml, one)
    logit = Mul(spare, steep)
    tumour = Sigmoid(logit)
    sums = ReduceSum(probabilities, axis_0)
    is_type = Sub(one, is_background)
    votes = Mul(sums, is_type)
    total = ReduceSum(votes, axis_1)
    types = Div(votes, total)
    typed = Mul(types, tumour)
    clear = Sub(one, tumour)
    cleared = Mul(clear, is_background)
    series_probabilities = Add(typed, cleared)
}
"""


@cache
def toy_path(by_series=True, core_share=None):
    """The file of a model that was fitted on series and has a mask, or of one that goes slice by slice.

    With a `core_share`, it takes a "flair" for a "t1c", and that much of its mask's front part for the core.
    """
    is_background = np.array(CLASSES) == "notumor"
    y, x = np.indices((40, 40)) / 20 - 0.975
    corners, middle = np.zeros((2, 160, 160))
    corners[np.ix_(np.r_[:20, 140:160], np.r_[:20, 140:160])] = 1 / 40**2
    middle[52:108, 52:108] = 1 / 56**2
    graph = _parsed(
        _SLICE_PART,
        place=1.5 * x + y,
        is_meningioma=np.array(CLASSES) == "meningioma",
        type_bias=[0, 3.5, -100, 0],
        is_background=is_background,
        corners=corners,
        middle=middle,
    )
    facts, bright = {}, "flair" if core_share is None else "t1c"
    if core_share is not None:
        graph.graph.initializer.append(numpy_helper.from_array(np.float32(core_share * (y < -0.2)), "front"))
        graph.graph.node.append(onnx.helper.make_node("Mul", ["tumour_map", "front"], ["core_map"]))
        graph.graph.output.append(parser.parse_graph("g () => (float[batch, 40, 40] core_map) {}").output[0])
    if by_series:
        series = _parsed(_SERIES_PART, is_background=is_background).SerializeToString()
        thresholds = {"t1": SeriesThresholds(0.8, None, None), bright: SeriesThresholds(0.8, 0.9, 0.7)}
        facts = {
            "preparation": "series",
            "sequences": tuple(thresholds),
            "typed_sequences": (bright,),
            "series_part": SeriesPart(base64.b64encode(series).decode(), thresholds),
        }
    info = ModelInfo("toy", CLASSES, "notumor", 160, "softmax", "fp32", Thresholds(0.7, 0.9, 0.5), **facts)
    onnx.helper.set_model_props(graph, metadata_for(info, graph.graph.SerializeToString()))
    path = Path(_FOLDER.name, f"series{core_share or ''}.onnx" if by_series else "slices.onnx")
    path.write_bytes(graph.SerializeToString())
    return path


def _parsed(text, **constants):
    model = parser.parse_model(_HEADER + text)
    tensors = (numpy_helper.from_array(np.asarray(values, np.float32), name) for name, values in constants.items())
    model.graph.initializer.extend(tensors)
    onnx.checker.check_model(model, full_check=True)
    return model
