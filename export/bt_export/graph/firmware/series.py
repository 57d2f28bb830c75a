"""`bt_runtime.decision.series` in tensor operators."""

import base64

import numpy as np
import onnx

from bt_export.graph.firmware.answers import (
    NONE,
    Answer,
    Seen,
    bit,
    decided,
    raised,
    reason,
    refused,
    tumour_probabilities,
)
from bt_export.graph.firmware.arrays import either, is_finite, maximum, where
from bt_export.graph.firmware.coverage import why_not_whole
from bt_export.graph.firmware.runs import Run, strongest_run
from bt_export.graph.firmware.slabs import Parts, Slabs, follows_gap
from bt_export.graph.firmware.tracing import Tensor, branch, inlined, operator, tensor, vector
from bt_runtime import ReasonCode
from bt_runtime.decision import series as host
from bt_runtime.model import (
    PROBABILITIES,
    SEQUENCE_PROBABILITIES,
    SERIES_PROBABILITIES,
    SPACING,
    TUMOUR_MAP,
    ModelInfo,
    SeriesRule,
)

# The graph's arithmetic can differ from the runtime's by a grey level in a few pixels, which INT8 magnifies. So that
# this doesn't clear a series that the runtime doubts, the odds must be on the safe side of each threshold by a factor.
_FLOAT_MARGIN, _INT8_MARGIN = 1.005, 1.1


class Judge:
    """Answers for a series. The answer means nothing unless it has several slices, and the model judged some."""

    def __init__(self, info: ModelInfo, slabs: Slabs, parts: Parts, seen: Seen) -> None:
        self._info, self._slabs, self._parts, self._seen = info, slabs, parts, seen
        self._is_judged = _never_empty(seen.is_judged(info))
        self._margin = _INT8_MARGIN if info.precision.startswith("int8") else _FLOAT_MARGIN
        self._needed = [host.series_thresholds(info, name) for name in info.sequences or [None]]

    def answer(self, is_incomplete: Tensor) -> Answer:
        info = self._info
        probabilities = self._by_head() if info.series_part and info.sequences else self._by_rule()
        sequence = self._sequence_shares().argmax() if info.sequences else tensor(NONE)
        found = decided(info, probabilities, sequence, self._needed, self._margin)
        if info.background is not None:
            found = found.doubted(branch(~found.is_tumour, self._against_clearing, lambda: 0))

        brain_share = self._is_judged.sum() / self._seen.is_shown.sum()
        found = found.doubted(reason(ReasonCode.INCOMPLETE, is_incomplete | follows_gap(self._slabs.stack).any()))
        found = found.doubted(reason(ReasonCode.LITTLE_BRAIN, brain_share < host.SURE_BRAIN_SHARE))
        if not info.series_part:
            found = found.doubted(bit(ReasonCode.NOT_FITTED_ON_SERIES))
        found = either(is_finite(probabilities).all(), found, refused(info, bit(ReasonCode.MODEL_FAILURE)))
        if not info.series_part:
            return found
        return either(brain_share >= host.LEAST_BRAIN_SHARE, found, refused(info, bit(ReasonCode.NOT_BRAIN)))

    def _sequence_shares(self) -> Tensor:
        return self._seen.outputs[SEQUENCE_PROBABILITIES][self._is_judged].sum(0) / self._is_judged.sum()

    def _by_head(self) -> Tensor:
        assert self._info.series_part
        graph = onnx.load_from_string(base64.b64decode(self._info.series_part.graph_base64))
        cell_mm = self._slabs.crop_mm / self._seen.outputs[TUMOUR_MAP].shape[-1]
        given = {SPACING: vector(self._slabs.step_mm, cell_mm).astype(np.float32)}
        for name in sorted({one.name for one in graph.graph.input} - {SPACING}):
            given[name] = _judged_rows(self._seen.outputs[name], self._is_judged)
        return inlined(graph, given)[SERIES_PROBABILITIES][0]

    def _by_rule(self) -> Tensor:
        info, table = self._info, self._seen.outputs[PROBABILITIES][self._is_judged].astype(np.float64)
        if info.background is None:
            return table.sum(0) / self._is_judged.sum()
        is_background = tensor([name == info.background for name in info.classes])
        run = self._strongest_run(self._is_judged, info.series_rule)
        votes = where(is_background, 0, table[run.members].sum(0))
        return where(is_background, 1 - run.strength, votes * (run.strength / maximum(votes.sum(), 1e-12)))

    def _tumour(self, is_counted: Tensor) -> Tensor:
        table = self._seen.outputs[PROBABILITIES]
        return where(self._seen.is_sound, tumour_probabilities(self._info, table), 0)[is_counted]

    def _strongest_run(self, is_counted: Tensor, rule: SeriesRule) -> Run:
        stack, parts = self._slabs.stack, self._parts
        positions_mm = stack.positions_mm[parts.firsts[is_counted]]
        return strongest_run(self._tumour(is_counted), positions_mm, stack.step_mm * parts.sizes[0], rule)

    def _against_clearing(self) -> Tensor:
        info, seen, margin = self._info, self._seen, self._margin
        may_be_brain = _never_empty(seen.is_judged(info, 1 / margin))
        has_evidence = self._tumour(may_be_brain).max() >= raised(host.least_for_evidence(info), 1 / margin)
        has_evidence |= self._strongest_run(may_be_brain, host.ANY_TWO).strength >= raised(host.STRONG_RUN, 1 / margin)
        reasons = reason(ReasonCode.TUMOUR_EVIDENCE, has_evidence)
        reasons += why_not_whole(self._slabs, seen.is_judged(info, margin)[self._parts.of_slice])
        if info.sequences:
            shares, cannot_clear = self._sequence_shares(), [one.background_confidence is None for one in self._needed]
            may_be_it = shares >= shares.max() / margin
            reasons += reason(ReasonCode.SEQUENCE_CANNOT_CLEAR, (may_be_it & cannot_clear).any())
        return reasons


def _never_empty(flags: Tensor) -> Tensor:
    """All are set if none is, so that what is computed of them can't fail."""
    return flags | ~flags.any()


def _judged_rows(values: Tensor, is_judged: Tensor) -> Tensor:
    """With zeros in the other rows."""
    return operator("Reshape", where(is_judged[:, None], values.reshape(is_judged.size, -1), 0), values.shape)
