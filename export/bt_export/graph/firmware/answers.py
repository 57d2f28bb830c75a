"""`bt_runtime.decision.answers` in tensor operators. Statuses, labels and reasons are numbers here."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from bt_export.graph.firmware.arrays import full, is_finite, rounded, where, whole
from bt_export.graph.firmware.tracing import Tensor, Value, tensor
from bt_runtime import ReasonCode
from bt_runtime.decision import ANY_TUMOUR, MORE_LIKELY_THAN_NOT, has_leaking_split, least_for_type, slice_thresholds
from bt_runtime.model import BRAIN_SCORE, PROBABILITIES, SEQUENCE_PROBABILITIES, ModelInfo, SeriesThresholds

# The orders of these two are those of bt_edge.h, and of the files that users have.
STATUSES = ("ok", "uncertain", "rejected", "error")
REASONS = (
    ReasonCode.UNREADABLE,
    ReasonCode.MODEL_FAILURE,
    ReasonCode.TOO_SMALL,
    ReasonCode.BLANK,
    ReasonCode.NOT_BRAIN,
    ReasonCode.LOW_CONFIDENCE,
    ReasonCode.INCOMPLETE,
    ReasonCode.LITTLE_BRAIN,
    ReasonCode.SHORT_EXTENT,
    ReasonCode.CUT_OFF,
    ReasonCode.UNSEEN_STRETCH,
    ReasonCode.TUMOUR_EVIDENCE,
    ReasonCode.SEQUENCE_CANNOT_CLEAR,
    ReasonCode.NOT_FITTED_ON_SERIES,
    ReasonCode.LEAKING_SPLIT,
)
NONE = -1  # in place of an index
_DECIMALS = 6


class Answer(NamedTuple):
    label: Tensor  # an index of `labels`
    probabilities: Tensor
    tumour_probability: Tensor
    sequence: Tensor
    reasons: Tensor  # a bit for each of `REASONS`

    @property
    def status(self) -> Tensor:
        is_error = self.reasons.equals(bit(ReasonCode.UNREADABLE)) | self.reasons.equals(bit(ReasonCode.MODEL_FAILURE))
        unanswered = where(is_error, STATUSES.index("error"), STATUSES.index("rejected"))
        answered = where(self.reasons.equals(0), STATUSES.index("ok"), STATUSES.index("uncertain"))
        return where(self.label.equals(NONE), unanswered, answered)

    @property
    def is_tumour(self) -> Tensor:
        return self.tumour_probability >= MORE_LIKELY_THAN_NOT

    def doubted(self, reasons: Value) -> "Answer":
        """It must not have any of these reasons yet."""
        return self._replace(reasons=self.reasons + reasons)


class Seen(NamedTuple):
    """The model's outputs, with a row for each part."""

    outputs: Mapping[str, Tensor]
    is_shown: Tensor  # false for a blank part

    @property
    def brain_scores(self) -> Tensor:
        return self.outputs[BRAIN_SCORE].astype(np.float64) if BRAIN_SCORE in self.outputs else tensor(1.0)

    @property
    def is_sound(self) -> Tensor:
        return is_finite(self.outputs[PROBABILITIES].sum(1) + self.brain_scores)

    def is_judged(self, info: ModelInfo, margin: float = 1) -> Tensor:
        return self.is_shown & self.is_sound & (self.brain_scores >= raised(info.thresholds.brain_score, margin))

    def why_none_is_judged(self) -> Tensor:
        has_failed = (self.is_shown & ~self.is_sound).any()
        if_shown = where(has_failed, bit(ReasonCode.MODEL_FAILURE), bit(ReasonCode.NOT_BRAIN))
        return where(self.is_shown.any(), if_shown, bit(ReasonCode.BLANK))


def labels(info: ModelInfo) -> tuple[str, ...]:
    """The classes, and then `tumor` if it is not one of them."""
    return tuple(dict.fromkeys((*info.classes, ANY_TUMOUR))) if info.background else info.classes


def raised(probability: float, margin: float) -> float:
    """With its odds multiplied by the margin."""
    return probability * margin / (1 + probability * (margin - 1))


def bit(code: ReasonCode) -> int:
    return 1 << REASONS.index(code)


def reason(code: ReasonCode, applies: Tensor) -> Tensor:
    return whole(applies) * bit(code)


def refused(info: ModelInfo, reasons: Value) -> Answer:
    return Answer(tensor(NONE), full(len(info.classes), np.nan), tensor(np.nan), tensor(NONE), tensor(reasons))


def slice_answer(info: ModelInfo, seen: Seen) -> Answer:
    """For the first part. It means nothing unless that was judged."""
    sequence = seen.outputs[SEQUENCE_PROBABILITIES][0].argmax() if info.sequences else tensor(NONE)
    needed = [slice_thresholds(info, name) for name in info.sequences or [None]]
    return decided(info, seen.outputs[PROBABILITIES][0], sequence, needed)


def tumour_probabilities(info: ModelInfo, table: Tensor) -> Tensor:
    """For each row of probabilities."""
    assert info.background
    return rounded(1 - rounded(table[:, info.classes.index(info.background)].astype(np.float64), _DECIMALS), _DECIMALS)


def decided(
    info: ModelInfo, probabilities: Tensor, sequence: Tensor, by_sequence: Sequence[SeriesThresholds], margin: float = 1
) -> Answer:
    """Without sequences, `by_sequence` has one item. The background's threshold is `raised` by `margin`."""
    named = rounded(probabilities.astype(np.float64), _DECIMALS)
    likeliest = where(tensor([name != info.background for name in info.classes]), named, -1).argmax()
    for_tumour = tensor([one.confidence for one in by_sequence], np.float64)[sequence]
    leak = bit(ReasonCode.LEAKING_SPLIT) if has_leaking_split(info) else 0
    if info.background is None:
        doubt = reason(ReasonCode.LOW_CONFIDENCE, named[likeliest] < for_tumour) + leak
        return Answer(likeliest, named, tensor(np.nan), sequence, doubt)

    for_background = tensor([raised(one.background_confidence or 0, margin) for one in by_sequence])[sequence]
    for_type = tensor([least_for_type(info, one) for one in by_sequence], np.float64)[sequence]
    background, tumour = info.classes.index(info.background), tumour_probabilities(info, named[None])[0]
    is_tumour = tumour >= MORE_LIKELY_THAN_NOT
    if_tumour = where(named[likeliest] >= for_type, likeliest, labels(info).index(ANY_TUMOUR))
    is_doubted = where(is_tumour, tumour, named[background]) < where(is_tumour, for_tumour, for_background)
    doubt = reason(ReasonCode.LOW_CONFIDENCE, is_doubted) + leak
    return Answer(where(is_tumour, if_tumour, background), named, tumour, sequence, doubt)
