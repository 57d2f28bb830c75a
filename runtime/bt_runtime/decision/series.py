"""The answer for a series, from those for its slabs or slices. It never clears what was not seen."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bt_runtime.decision.answers import BLANK, NOT_FINITE, Answer, decided, refused, slice_thresholds
from bt_runtime.decision.coverage import why_not_whole
from bt_runtime.decision.runs import strongest_run
from bt_runtime.engines import Outputs
from bt_runtime.model import (
    PROBABILITIES,
    SEQUENCE_PROBABILITIES,
    TUMOUR_MAP,
    ModelInfo,
    SeriesHead,
    SeriesRule,
    SeriesThresholds,
)
from bt_runtime.preprocess import Prepared
from bt_runtime.preprocess.slabs import ASSUMED_STEP_MM
from bt_runtime.reasons import Reason, ReasonCode
from bt_runtime.scans import Refusal
from bt_runtime.scans.geometry import GAP_STEPS, usual_step_mm

LEAST_BRAIN_SHARE, SURE_BRAIN_SHARE = 0.2, 0.4  # of the parts that are not blank
# Evidence that no series decision may clear: a run of slices, or one alone, with this probability of a tumour.
STRONG_RUN, _STRONG_SLICE = 0.75, 0.95
ANY_TWO = SeriesRule(min_slices=2, min_extent_mm=0)
_NOT_FITTED = Reason(ReasonCode.NOT_FITTED_ON_SERIES, "this model's decision was never fitted on whole series")
_SEQUENCE_NAMES = {"t1": "a plain T1", "t1c": "a T1 with contrast", "t2": "a T2", "flair": "a FLAIR"}


class Verdict(NamedTuple):
    answer: Answer
    sequence: str | None = None
    key_part: int | None = None  # the one that shows the tumour best


class _Judged(NamedTuple):
    """The parts that the model answered for."""

    parts: NDArray[np.intp]
    tumour: NDArray[Any]  # each one's probability of any tumour
    positions_mm: NDArray[Any]
    step_mm: float


def judge_series(
    info: ModelInfo,
    head: SeriesHead | None,
    prepared: Prepared,
    answers: Sequence[Answer],
    outputs: Outputs,
    missing: Sequence[str] = (),
) -> Verdict:
    """`answers` and `outputs` have a row for each of the prepared parts. `missing` is what the series lacks."""
    seen = [one for one in answers if one is not BLANK]
    judged = _judged(prepared, answers)
    if not judged.parts.size:
        return Verdict(next((one for one in seen if one.status == "error"), seen[len(seen) // 2] if seen else BLANK))
    doubts = [Reason(ReasonCode.INCOMPLETE, f"the series is incomplete: {one}") for one in (*missing, *_gaps(prepared))]
    brain_share = len(judged.parts) / len(seen)
    little_brain = f"only {brain_share:.0%} of it looks like brain MR"
    if head and brain_share < LEAST_BRAIN_SHARE:
        return Verdict(refused(Refusal(ReasonCode.NOT_BRAIN, little_brain)))
    if brain_share < SURE_BRAIN_SHARE:
        doubts.append(Reason(ReasonCode.LITTLE_BRAIN, little_brain))

    sequence = None
    if info.sequences:
        sequence = info.sequences[outputs[SEQUENCE_PROBABILITIES][judged.parts].mean(axis=0).argmax()]
    if head and info.series_part and sequence:
        probabilities, key_part = _by_head(head, prepared, judged, outputs), None
    else:
        probabilities, key_part = _by_rule(info, judged, outputs[PROBABILITIES][judged.parts])
    if not np.isfinite(probabilities).all():
        return Verdict(NOT_FINITE)

    needed = series_thresholds(info, sequence)
    found = decided(info, probabilities, needed)
    if found.label == info.background:
        doubts += _against_clearing(info, prepared, judged)
        if needed.background_confidence is None:
            doubts.append(_cannot_clear(info, str(sequence)))
    if head is None:
        doubts.append(_NOT_FITTED)
    if key_part is None:
        key_part = int(judged.parts[judged.tumour.argmax()])
    return Verdict(found.doubted(doubts), sequence, key_part if found.is_tumour else None)


def series_thresholds(info: ModelInfo, sequence: str | None) -> SeriesThresholds:
    """What a series of this sequence must reach."""
    if info.series_part and sequence:
        return info.series_part.thresholds[sequence]
    # A slice needs extra confidence to be cleared. A series doesn't, as a lesion has several chances to show.
    of_slice = slice_thresholds(info, sequence)
    return SeriesThresholds(of_slice.confidence, of_slice.confidence, of_slice.type_confidence)


def least_for_evidence(info: ModelInfo) -> float:
    """The probability of a tumour from which one slice alone keeps its series from being cleared."""
    return _STRONG_SLICE if info.series_part else min(max(info.thresholds.confidence, 0.5), _STRONG_SLICE)


def _judged(prepared: Prepared, answers: Sequence[Answer]) -> _Judged:
    parts = np.flatnonzero([one.probabilities is not None for one in answers])
    stack, members = prepared.stack, prepared.parts
    positions_mm = stack.positions_mm or [ASSUMED_STEP_MM * index for index in range(len(stack.slices))]
    step_mm = (usual_step_mm(positions_mm) or ASSUMED_STEP_MM) * len(members[0])
    tumour = np.array([answers[part].tumour_probability or 0 for part in parts.tolist()])
    return _Judged(parts, tumour, np.array([positions_mm[members[part].start] for part in parts]), step_mm)


def _by_head(head: SeriesHead, prepared: Prepared, judged: _Judged, outputs: Outputs) -> list[float]:
    assert prepared.slabs
    kept = {name: np.zeros_like(values) for name, values in outputs.items()}
    for name, values in outputs.items():
        kept[name][judged.parts] = values[judged.parts]
    return head(kept, (prepared.slabs.step_mm, prepared.slabs.crop_mm / outputs[TUMOUR_MAP].shape[-1]))


def _by_rule(info: ModelInfo, judged: _Judged, table: NDArray[Any]) -> tuple[list[float], int | None]:
    """The series' probabilities, and its key part."""
    if info.background is None:
        return table.mean(axis=0).tolist(), None
    background = info.classes.index(info.background)
    run = strongest_run(judged.tumour, judged.positions_mm, judged.step_mm, info.series_rule)
    votes = table[run.members].sum(axis=0, dtype=float)
    votes[background] = 0
    probabilities = votes * (run.strength / max(votes.sum(), 1e-12))
    probabilities[background] = 1 - run.strength
    return probabilities.tolist(), int(judged.parts[run.members[judged.tumour[run.members].argmax()]])


def _against_clearing(info: ModelInfo, prepared: Prepared, judged: _Judged) -> Iterator[Reason]:
    members = prepared.parts
    strong = np.flatnonzero(judged.tumour >= least_for_evidence(info))
    if not strong.size and judged.tumour.max() >= STRONG_RUN:
        run = strongest_run(judged.tumour, judged.positions_mm, judged.step_mm, ANY_TWO)
        strong = run.members if run.strength >= STRONG_RUN else strong
    if strong.size:
        slices = [members[part].start for part in judged.parts[strong[:8]]]
        yield Reason(ReasonCode.TUMOUR_EVIDENCE, f"slices {slices} (from 0) show a tumour, though the whole does not")

    assert prepared.slabs
    is_judged = np.zeros(len(prepared.stack.slices), bool)
    is_judged[[index for part in judged.parts for index in members[part]]] = True
    yield from why_not_whole(prepared.slabs, is_judged)


def _cannot_clear(info: ModelInfo, sequence: str) -> Reason:
    assert info.series_part
    able = [name for name, one in info.series_part.thresholds.items() if one.background_confidence is not None]
    text = f"{_SEQUENCE_NAMES.get(sequence, sequence)} alone can't rule out a tumour"
    if able:
        text += f", which takes {' or '.join(_SEQUENCE_NAMES.get(name, name) for name in able)}"
    return Reason(ReasonCode.SEQUENCE_CANNOT_CLEAR, text)


def _gaps(prepared: Prepared) -> Iterator[str]:
    positions_mm = prepared.stack.positions_mm or ()
    if (usual_mm := usual_step_mm(positions_mm)) and (widest_mm := np.diff(positions_mm).max()) > GAP_STEPS * usual_mm:
        yield f"it has a gap of {widest_mm:.3g} mm, where its slices are {usual_mm:.3g} mm apart"
