"""From probabilities to answers: one rule for a slice and one for a series, with the model's own settings."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from statistics import median
from typing import NamedTuple

import numpy as np

from bt_runtime.decision.results import Probabilities, Result, Status
from bt_runtime.model import ModelInfo, Thresholds

_MIN_BRAIN_SHARE = 0.2
_GAP = 1.75  # times the usual step


class Answer(NamedTuple):
    status: Status
    label: str | None
    probabilities: Probabilities | None
    reason: str | None


def answer(info: ModelInfo, probabilities: Sequence[float], brain_score: float = 1.0) -> Answer:
    if not math.isfinite(sum(probabilities) + brain_score):
        return Answer("error", None, None, "the model gave no finite answer")
    if brain_score < info.thresholds.brain_score:
        return Answer("rejected", None, None, "does not look like a brain MR slice")
    best = max(probabilities)
    label = info.classes[probabilities.index(best)]
    named = Probabilities(zip(info.classes, [round(value, 6) for value in probabilities], strict=True))
    if best < (needed := needed_confidence(info, label)):
        return Answer("uncertain", label, named, f"the probability of {label} is {best:.3f}, below {needed:.3f}")
    return Answer("ok", label, named, None)


def needed_confidence(info: ModelInfo, label: str) -> float:
    return info.thresholds.background_confidence if label == info.background else info.thresholds.confidence


def judge_series(info: ModelInfo, source: str, slices: Sequence[Result], faults: Sequence[str]) -> Result:
    """`slices` are in spatial order. `faults` say what is missing from them."""
    answered = [index for index, one in enumerate(slices) if one.probabilities]
    if not answered:
        worst = next((one for one in slices if one.status == "error"), slices[len(slices) // 2])
        return Result(source, worst.status, reason=worst.reason, slices=tuple(slices))
    table = np.array([list((slices[index].probabilities or {}).values()) for index in answered])
    steps_mm = _steps_mm(slices)
    doubts = [f"the series is incomplete: {fault}" for fault in (*faults, *_gaps(steps_mm))]
    if len(answered) < _MIN_BRAIN_SHARE * len(slices):
        doubts.append(f"only {len(answered)} of {len(slices)} slices look like brain MR")

    lesion = None
    if info.background is None:
        found = answer(info, table.mean(axis=0).tolist())
    else:
        rule = info.series_rule
        by_extent = math.ceil(round(rule.min_extent_mm / median(steps_mm), 2)) if steps_mm else 0
        length = min(len(answered), max(rule.min_slices, by_extent))
        probabilities, key = _strongest_run(table, info.classes.index(info.background), length)
        # A slice needs extra confidence to be cleared. A series doesn't, as a lesion has several chances to show.
        found = answer(replace(info, thresholds=Thresholds(*[info.thresholds.confidence] * 2)), probabilities)
        if found.label != info.background:
            lesion = (own := slices[answered[key]].lesion) and replace(own, slice_index=answered[key])
        elif strays := [i for i in answered if _shows_lesion(info, slices[i])]:
            doubts.append(f"slices {strays[:8]} (from 0) show a lesion, but not {length} in a row")
    reason = "; ".join(filter(None, (*doubts, found.reason))) or None
    status: Status = "uncertain" if reason else "ok"
    return Result(source, status, found.label, found.probabilities, reason, lesion=lesion, slices=tuple(slices))


def _shows_lesion(info: ModelInfo, one: Result) -> bool:
    """Whatever its kind."""
    assert one.probabilities and info.background
    return one.label != info.background and 1 - one.probabilities[info.background] >= info.thresholds.confidence


def _strongest_run(table: np.ndarray, background: int, length: int) -> tuple[list[float], int]:
    """The series' probabilities and its key slice. A run of slices is as strong as its weakest one."""
    lesion = 1 - table[:, background]
    runs = np.lib.stride_tricks.sliding_window_view(lesion, length).min(axis=1)
    start = stop = int(runs.argmax())
    strength = float(runs[start])
    while start > 0 and lesion[start - 1] >= min(strength, 0.5):  # the whole lesion votes on its kind
        start -= 1
    while stop < len(lesion) and lesion[stop] >= min(strength, 0.5):
        stop += 1
    kinds = table[start:stop].sum(axis=0)
    kinds[background] = 0
    probabilities = kinds * (strength / max(kinds.sum(), 1e-12))
    probabilities[background] = 1 - strength
    return probabilities.tolist(), start + int(lesion[start:stop].argmax())


def _steps_mm(slices: Sequence[Result]) -> list[float]:
    positions = [one.position_mm for one in slices if one.position_mm is not None]
    return [after - before for before, after in pairwise(positions) if after > before]


def _gaps(steps_mm: Sequence[float]) -> list[str]:
    usual = sorted(steps_mm)[(len(steps_mm) - 1) // 2] if steps_mm else 0
    if usual and max(steps_mm) > _GAP * usual:
        return [f"it has a gap of {max(steps_mm):.3g} mm, where its slices are {usual:.3g} mm apart"]
    return []
