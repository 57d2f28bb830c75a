"""The answer for a study, from those for its series."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby

from bt_runtime.decision.results import ANY_TUMOUR, Result, StudyResult
from bt_runtime.reasons import SINGLE_SLICE, Reason, ReasonCode

# Some tumours show in one sequence alone, so a series with this probability of one keeps the others from clearing.
_SUSPECT = 0.3


def judge_studies(results: Iterable[Result]) -> Iterator[StudyResult]:
    """For the results of what `find_series` gives with `as_one`. A series of no known study is a study by itself."""
    for _, series in groupby(results, lambda result: (result.scan and result.scan.study) or object()):
        yield judge_study(list(series))


def judge_study(series: Sequence[Result]) -> StudyResult:
    """A series that shows a tumour is never outvoted. Clearing takes one that clears, and none that objects."""
    index = max(range(len(series)), key=lambda number: _weight(series[number]))
    leading = series[index]
    study = StudyResult(
        _common_source(series),
        leading.status,
        leading.label,
        leading.probabilities,
        leading.reason,
        study_uid=next((one.study_uid for one in series if one.study_uid), None),
        series=tuple(series),
        series_index=index,
        tumour_probability=leading.tumour_probability,
        reason_codes=leading.reason_codes,
    )
    if leading.is_tumour:
        return _with_tumour(study)
    return study.doubted(*_against_clearing(leading, series))


def _weight(one: Result) -> tuple[float, ...]:
    """The series with the most leads: a tumour, else an answer, else an error."""
    is_ok, is_series = one.status == "ok", one.slices is not None
    if one.is_tumour:
        return 3, is_ok, is_series, one.label != ANY_TUMOUR, one.tumour_probability or 0
    if one.label is not None:
        can_clear = ReasonCode.SEQUENCE_CANNOT_CLEAR not in one.reason_codes
        return 2, is_series, is_ok, can_clear, -len(one.reason_codes), one.confidence or 0
    return one.status == "error", len(one.slices or ())


def _with_tumour(study: StudyResult) -> StudyResult:
    """Says where its series disagree."""
    answered = [one for one in study.series if one.label is not None]
    notes = []
    if without := [one for one in answered if not one.is_tumour]:
        notes.append(f"its series disagree: {len(answered) - len(without)} of {len(answered)} show a tumour")
    types = sorted({str(one.label) for one in answered if one.is_tumour} - {ANY_TUMOUR})
    if len(types) > 1:
        study = replace(study, label=ANY_TUMOUR)
        notes.append(f"its series disagree on the type: {', '.join(types)}")
    if notes:
        study = replace(study, notes=tuple(notes), reason_codes=(*study.reason_codes, ReasonCode.SERIES_DISAGREE))
    # Only a whole series of the same sequence was sure to show the same tumour.
    if any(one.status == "ok" and one.slices and one.sequence == study.leading.sequence for one in without):
        return study.doubted(Reason(ReasonCode.SERIES_DISAGREE, "another series of the same sequence is clear"))
    return study


def _against_clearing(leading: Result, series: Sequence[Result]) -> Iterator[Reason]:
    others = [one for one in series if one is not leading]
    if leading.slices is None:
        yield SINGLE_SLICE
    if unread := [one for one in others if one.has_error or ReasonCode.INCOMPLETE in one.reason_codes]:
        yield Reason(ReasonCode.INCOMPLETE, f"the study is incomplete: not all of {unread[0].source} could be read")
    if suspect := [one for one in others if _is_suspect(one)]:
        yield Reason(ReasonCode.TUMOUR_EVIDENCE, f"{suspect[0].source} may show a tumour")
    if different := [one for one in others if one.label not in (None, leading.label)]:  # without a background class
        yield Reason(ReasonCode.SERIES_DISAGREE, f"{different[0].source} is labelled {different[0].label}")


def _is_suspect(one: Result) -> bool:
    return ReasonCode.TUMOUR_EVIDENCE in one.reason_codes or (one.tumour_probability or 0) >= _SUSPECT


def _common_source(series: Sequence[Result]) -> str:
    sources = {one.source for one in series}
    if len(sources) == 1:
        return sources.pop()
    return os.path.dirname(os.path.commonprefix([source + os.sep for source in sources])) or os.curdir  # noqa: RUF071
