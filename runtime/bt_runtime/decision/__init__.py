"""From the model's outputs to answers: for a slice, a series and a study, with their lesions."""

from bt_runtime.decision import coverage, lesions, runs, series
from bt_runtime.decision.answers import Answer, answer, has_leaking_split, least_for_type, slice_thresholds
from bt_runtime.decision.results import (
    ANY_TUMOUR,
    MORE_LIKELY_THAN_NOT,
    AnyResult,
    Lesion,
    MeasuredLesion,
    Result,
    Status,
    StudyResult,
)
from bt_runtime.decision.study import judge_studies, judge_study

__all__ = [
    "ANY_TUMOUR",
    "MORE_LIKELY_THAN_NOT",
    "Answer",
    "AnyResult",
    "Lesion",
    "MeasuredLesion",
    "Result",
    "Status",
    "StudyResult",
    "answer",
    "coverage",
    "has_leaking_split",
    "judge_studies",
    "judge_study",
    "least_for_type",
    "lesions",
    "runs",
    "series",
    "slice_thresholds",
]
