"""From probabilities to a label and a status. Whether there is a tumour is decided apart from its type."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from bt_runtime.decision.results import ANY_TUMOUR, MORE_LIKELY_THAN_NOT, Probabilities, Status
from bt_runtime.model import ModelInfo, SeriesThresholds
from bt_runtime.reasons import Reason, ReasonCode
from bt_runtime.scans import Refusal


class Answer(NamedTuple):
    """What is said of a slice, a series or a study."""

    status: Status
    label: str | None = None
    probabilities: Probabilities | None = None
    tumour_probability: float | None = None  # None too if the model has no background class
    reasons: tuple[Reason, ...] = ()

    @property
    def is_tumour(self) -> bool:
        """Whether the label is a tumour, of any type."""
        return (self.tumour_probability or 0) >= MORE_LIKELY_THAN_NOT

    def doubted(self, doubts: Sequence[Reason]) -> "Answer":
        """The same label, but `uncertain` if there are doubts."""
        return self._replace(status="uncertain", reasons=(*doubts, *self.reasons)) if doubts else self

    def as_fields(self) -> dict[str, Any]:
        """For a result."""
        return {
            "status": self.status,
            "label": self.label,
            "probabilities": self.probabilities,
            "tumour_probability": self.tumour_probability,
            "reason": "; ".join(reason.text for reason in self.reasons) or None,
            "reason_codes": tuple(dict.fromkeys(reason.code for reason in self.reasons)),
        }


def refused(refusal: Refusal) -> Answer:
    """For what has no probabilities."""
    return Answer(refusal.kind, reasons=(Reason(refusal.code, refusal.reason),))


BLANK = refused(Refusal(ReasonCode.BLANK, "the image is blank"))
NOT_FINITE = refused(Refusal(ReasonCode.MODEL_FAILURE, "the model gave no finite answer"))
_NOT_BRAIN = refused(Refusal(ReasonCode.NOT_BRAIN, "does not look like a brain MR slice"))
_LEAKING = Reason(ReasonCode.LEAKING_SPLIT, "the model's thresholds come from a split that leaks, so it is never sure")


def answer(
    info: ModelInfo, probabilities: Sequence[float], brain_score: float = 1.0, sequence: str | None = None
) -> Answer:
    """For one slice, from the model's outputs for it. Without its `sequence`, any type may be named."""
    if not math.isfinite(sum(probabilities) + brain_score):
        return NOT_FINITE
    if brain_score < info.thresholds.brain_score:
        return _NOT_BRAIN
    return decided(info, probabilities, slice_thresholds(info, sequence))


def slice_thresholds(info: ModelInfo, sequence: str | None = None) -> SeriesThresholds:
    """What a slice of this sequence must reach."""
    stored = info.thresholds
    for_type = stored.confidence if stored.type_confidence is None else stored.type_confidence
    has_types = sequence is None or sequence in info.typed_sequences
    return SeriesThresholds(stored.confidence, stored.background_confidence, for_type if has_types else None)


def decided(info: ModelInfo, probabilities: Sequence[float], needed: SeriesThresholds) -> Answer:
    """A background confidence of None counts as 0 here: whether a series can be cleared at all is asked apart."""
    return _by_thresholds(info, probabilities, needed).doubted([_LEAKING] if has_leaking_split(info) else [])


def has_leaking_split(info: ModelInfo) -> bool:
    """Whether its thresholds were set on copies of its training images, and so say nothing about a new scan."""
    return bool(info.provenance.get("split") == "publisher")


def _by_thresholds(info: ModelInfo, probabilities: Sequence[float], needed: SeriesThresholds) -> Answer:
    named = Probabilities(zip(info.classes, [round(value, 6) for value in probabilities], strict=True))
    likeliest = max((name for name in info.classes if name != info.background), key=named.__getitem__)
    if info.background is None:
        return _answer(likeliest, named, None, likeliest, named[likeliest], needed.confidence)

    tumour = round(1 - named[info.background], 6)
    if tumour < MORE_LIKELY_THAN_NOT:
        label = info.background
        return _answer(label, named, tumour, label, named[label], needed.background_confidence or 0)
    label = likeliest if named[likeliest] >= least_for_type(info, needed) else ANY_TUMOUR
    return _answer(label, named, tumour, "a tumour", tumour, needed.confidence)


def least_for_type(info: ModelInfo, needed: SeriesThresholds) -> float:
    """The probability from which a tumour is called by its type. A model with one type has nothing to confuse."""
    if len(info.classes) == 2:
        return 0
    return math.inf if needed.type_confidence is None else max(needed.type_confidence, MORE_LIKELY_THAN_NOT)


def _answer(label: str, named: Probabilities, tumour: float | None, claim: str, found: float, needed: float) -> Answer:
    if found >= needed:
        return Answer("ok", label, named, tumour)
    doubt = Reason(ReasonCode.LOW_CONFIDENCE, f"the probability of {claim} is {found:.3f}, below {needed:.3f}")
    return Answer("uncertain", label, named, tumour, (doubt,))
