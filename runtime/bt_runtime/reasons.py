"""Why an answer is not `ok`: a stable code for programs, and a sentence for people."""

from enum import Enum
from typing import NamedTuple


class ReasonCode(str, Enum):
    """Each is also its value as a string, as in JSON."""

    # With the status `error`
    UNREADABLE = "unreadable"
    NO_SCANS = "no_scans"
    MODEL_FAILURE = "model_failure"
    # With `rejected`
    NOT_MR = "not_mr"
    NOT_HEAD = "not_head"
    NOT_ANATOMICAL = "not_anatomical"
    TOO_SMALL = "too_small"
    BLANK = "blank"
    NOT_BRAIN = "not_brain"
    # With `uncertain`
    LOW_CONFIDENCE = "low_confidence"
    INCOMPLETE = "incomplete"
    LITTLE_BRAIN = "little_brain"
    UNKNOWN_EXTENT = "unknown_extent"
    SHORT_EXTENT = "short_extent"
    CUT_OFF = "cut_off"
    UNSEEN_STRETCH = "unseen_stretch"
    TUMOUR_EVIDENCE = "tumour_evidence"
    SEQUENCE_CANNOT_CLEAR = "sequence_cannot_clear"
    NOT_FITTED_ON_SERIES = "not_fitted_on_series"
    SINGLE_SLICE = "single_slice"
    LEAKING_SPLIT = "leaking_split"
    # For a study, with `ok` too
    SERIES_DISAGREE = "series_disagree"

    def __str__(self) -> str:
        return str(self.value)

    @property
    def is_error(self) -> bool:
        """Whether something could not be read or computed."""
        return self in (ReasonCode.UNREADABLE, ReasonCode.NO_SCANS, ReasonCode.MODEL_FAILURE)


class Reason(NamedTuple):
    """One cause of a status."""

    code: ReasonCode
    text: str


SINGLE_SLICE = Reason(ReasonCode.SINGLE_SLICE, "a single slice can't rule out a tumour")
