"""The graph for a whole series: voxels and their geometry go in, and the answer and the main lesion come out."""

from collections.abc import Mapping

import numpy as np
import onnx

from bt_export.graph.firmware.answers import Answer, Seen, bit, reason, refused, slice_answer
from bt_export.graph.firmware.arrays import concatenate, either, flatnonzero, full, minimum, where
from bt_export.graph.firmware.lesions import MainLesion, main_lesion, no_lesion
from bt_export.graph.firmware.series import Judge
from bt_export.graph.firmware.slabs import Parts, Slabs, into_slabs, single_slices
from bt_export.graph.firmware.slicing import NO_FAULT, Stack, cut, place
from bt_export.graph.firmware.tracing import Signature, Tensor, branch, folded, inlined, loop, operator, traced
from bt_export.graph.firmware.voxels import VOXEL_INPUTS, Voxels
from bt_export.graph.firmware.window import blank_image, fit_slice
from bt_runtime import ReasonCode
from bt_runtime.engines import Outputs
from bt_runtime.model import FEATURES, INPUT, PROBABILITIES, ModelInfo
from bt_runtime.preprocess import slicing

INPUTS: Signature = {
    **{
        name: (dtype, [f"{dtype}_{side}" for side in ("slices", "rows", "columns")])
        for name, dtype in VOXEL_INPUTS.items()
    },
    "orientation": (np.float64, [6]),
    "pixel_spacing_mm": (np.float64, [2]),
    "positions_mm": (np.float64, ["slices", 3]),
    "is_incomplete": (bool, []),
}
_BATCH_SIZE = 8
_WHOLE_NUMBERS = ("status", "label", "reasons", "sequence", "fault", "lesion_count", "lesion_slice")
_FRACTIONS = ("tumour_probability", "lesion_probability", "lesion_volume_ml", "lesion_diameter_mm")


def series_graph(network: onnx.ModelProto, info: ModelInfo, example: Outputs) -> onnx.ModelProto:
    """`example` is what the slice part, `network`, gives for any batch."""

    def graph(inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        placed = place(inputs["orientation"], inputs["pixel_spacing_mm"], inputs["positions_mm"])
        stack = cut(Voxels(inputs), placed)
        is_sound = stack.fault.equals(NO_FAULT)
        refusal = where(is_sound, bit(ReasonCode.TOO_SMALL), bit(ReasonCode.UNREADABLE))
        features, *fields = branch(
            is_sound & (minimum(stack.rows, stack.columns) >= slicing.MIN_SIDE),
            lambda: _answered(network, info, example, stack, inputs["is_incomplete"]),
            lambda: (full(example[FEATURES].shape[1], np.nan), *refused(info, refusal), *no_lesion()),
        )
        answer, lesion = Answer(*fields[: len(Answer._fields)]), MainLesion(*fields[len(Answer._fields) :])
        return {"status": answer.status, "fault": stack.fault, FEATURES: features} | answer._asdict() | lesion._asdict()

    outputs: Signature = {
        **dict.fromkeys(_WHOLE_NUMBERS, (np.int64, ())),
        **dict.fromkeys(_FRACTIONS, (np.float32, ())),
        "lesion_centre_mm": (np.float32, [3]),
        PROBABILITIES: (np.float32, [len(info.classes)]),
        FEATURES: (np.float32, example[FEATURES].shape[1:]),
    }
    return traced(graph, INPUTS, outputs)


def _answered(
    network: onnx.ModelProto, info: ModelInfo, example: Outputs, stack: Stack, is_incomplete: Tensor
) -> tuple[Tensor, ...]:
    """The first part's features, for the self-test; and then the fields of the answer and of the lesion."""
    slabs = into_slabs(stack)
    parts = slabs.members if info.preparation == "series" else single_slices(stack)
    seen = _seen(network, info, example, *images_of(info, slabs))
    answer = _decided(info, slabs, parts, seen, is_incomplete)
    lesion = no_lesion()
    if info.has_mask:
        lesion = branch(answer.is_tumour, lambda: main_lesion(info, slabs, seen, answer.sequence), no_lesion)
    return seen.outputs[FEATURES][0], *answer, *lesion


def _decided(info: ModelInfo, slabs: Slabs, parts: Parts, seen: Seen, is_incomplete: Tensor) -> Answer:
    """As in the runtime, a lone slice gets the answer for that slice."""
    of_slice = slice_answer(info, seen).doubted(reason(ReasonCode.INCOMPLETE, is_incomplete))
    answer = either(slabs.stack.count > 1, Judge(info, slabs, parts, seen).answer(is_incomplete), of_slice)
    return either(seen.is_judged(info).any(), answer, refused(info, seen.why_none_is_judged()))


def images_of(info: ModelInfo, slabs: Slabs) -> tuple[Tensor, Tensor]:
    """The model's input for each part, and whether there is anything in it."""
    stack, size = slabs.stack, info.input_size

    def of_slices() -> tuple[Tensor, Tensor]:
        read = stack.reader()
        return loop(stack.count, lambda index: fit_slice(read(index, 1).transpose(), size, stack.view.aspect))

    def of_slabs() -> tuple[Tensor, Tensor]:
        paint, has_tissue = slabs.painter(size), slabs.has_tissue

        def image(slab: Tensor) -> Tensor:
            return branch(has_tissue[slab], lambda: paint(slab), lambda: blank_image(size))

        return loop(has_tissue.size, image), has_tissue

    return branch(stack.count > 1, of_slabs, of_slices) if info.preparation == "series" else of_slices()


def _seen(network: onnx.ModelProto, info: ModelInfo, example: Outputs, images: Tensor, is_shown: Tensor) -> Seen:
    """In batches, so that the network's memory doesn't grow with the series. A blank part gets a row of zeros."""
    shown, batch_size = flatnonzero(is_shown), 1 if info.is_heavy else _BATCH_SIZE

    def with_batch(number: Tensor, *tables: Tensor) -> list[Tensor]:
        batch = images[shown[number * batch_size : (number + 1) * batch_size]]
        outputs = inlined(network, {INPUT: batch.reshape(batch.shape[0], *info.input_shape)})
        return [concatenate(table, outputs[name]) for name, table in zip(example, tables, strict=True)]

    zeros = [operator("Expand", np.float32(0), [1, *values.shape[1:]]) for values in example.values()]
    tables = folded((shown.size + batch_size - 1) // batch_size, with_batch, zeros)
    rows = where(is_shown, is_shown.cumsum(), 0)
    return Seen({name: table[rows] for name, table in zip(example, tables, strict=True)}, is_shown)
