"""Put a series' result together from the model's outputs: its answer, its slices, its lesions and its mask."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bt_runtime.decision import Answer, Lesion, MeasuredLesion, Result, answer
from bt_runtime.decision.answers import BLANK, refused
from bt_runtime.decision.lesions import CONTRAST_SEQUENCE, Outline, blended, mask_voxels, measure, outline_of
from bt_runtime.decision.locate import locate
from bt_runtime.decision.results import Cut
from bt_runtime.decision.series import judge_series
from bt_runtime.engines import Outputs
from bt_runtime.model import (
    BRAIN_SCORE,
    CORE_MAP,
    PROBABILITIES,
    SEQUENCE_PROBABILITIES,
    TUMOUR_MAP,
    ModelInfo,
    SeriesHead,
)
from bt_runtime.model.earlier import unforgotten
from bt_runtime.preprocess import Crop, Prepared
from bt_runtime.reasons import Reason, ReasonCode
from bt_runtime.scans import Frame, Refusal, Series, Volume
from bt_runtime.scans.refusal import unreadable

Fields = dict[str, Any]  # of a result


class Seen(NamedTuple):
    """The model's outputs, with a row for each prepared part."""

    outputs: Outputs
    crops: list[Crop | None]  # None for a blank part, whose row is all zero


class Kept(NamedTuple):
    """What a result says of its mask."""

    path: str | None = None
    notes: tuple[str, ...] = ()


KeepMask = Callable[[Series, NDArray[np.uint8], Volume], Kept]  # the mask has the shape of the volume's voxels


def refused_result(series: Series, refusal: Refusal) -> Result:
    """For a series that the model doesn't see."""
    said = refused(refusal).as_fields()
    frames = (*series.frames, *series.broken)
    if len(frames) == 1:
        return _of_series(series, said | _of_frame(frames[0]))
    slices = [Result(**_of_frame(frame), **refused(frame.refusal or refusal).as_fields()) for frame in frames]
    return _of_series(series, said, slices)


def result_of(
    info: ModelInfo, head: SeriesHead | None, series: Series, prepared: Prepared, seen: Seen, masks: KeepMask | None
) -> Result:
    """For a series that the model saw. Its mask is handed to `masks`, if that is given."""
    answers = [_answer(info, seen, part) for part in range(len(seen.crops))]
    missing = [*series.missing, *_unread(series, prepared)]
    notes = prepared.volume.notes
    if prepared.slabs:
        found, sequence, key_part = judge_series(info, head, prepared, answers, seen.outputs, missing)
        fields: Fields = {"sequence": sequence}
        if series.frames and not prepared.is_cut_as_stored:
            fields["cut"] = Cut(str(prepared.stack.plane), prepared.stack.axis)
            notes += (f"its thin slices were cut again, into {prepared.stack.plane} ones",)
    else:
        doubts = [Reason(ReasonCode.INCOMPLETE, f"the series is incomplete: {one}") for one in missing]
        found, key_part = answers[0].doubted(doubts) if answers[0].label else answers[0], None
        sequence, fields = _sequence(info, seen, 0) if found.label else None, _of_slice(series, prepared, 0)
    if found.is_tumour:
        seen = seen._replace(outputs=unforgotten(seen.outputs, info.mask_level))
    outline = _outline(info, prepared, seen, answers, sequence) if found.is_tumour and info.has_mask else None
    if outline and outline.is_core:
        seen = _showing_cores(seen, outline.level)
    parts = [_of_part(info, prepared, seen, part, given) for part, given in enumerate(answers)]
    fields = (fields if prepared.slabs else parts[0] | fields) | found.as_fields()

    if found.label and info.has_mask:
        fields["lesions"] = measure(outline, prepared) if outline else ()
        if masks:
            kept = masks(series, mask_voxels(outline, prepared), prepared.volume)
            fields["mask"], notes = kept.path, notes + kept.notes
    if not (prepared.slabs or series.broken):
        return _of_series(series, fields, notes=notes)
    if key_part is not None and TUMOUR_MAP in seen.outputs:
        fields["lesion"] = _key_lesion(info, prepared, seen, key_part, fields.get("lesions"))
    slices = [
        Result(**_of_slice(series, prepared, index), **_or_unread(prepared, index, said))
        for said, members in zip(parts, prepared.parts, strict=True)
        for index in members
    ]
    # Files that can't be read come last, so that an index means the same among the slices and in the stack.
    slices += [
        Result(**_of_frame(frame), **refused(frame.refusal).as_fields()) for frame in series.broken if frame.refusal
    ]
    if not prepared.is_cut_as_stored:
        unread = prepared.volume.unread if series.frames else {}
        slices += [Result(**_of_frame(series.frames[n]), **_error(why)) for n, why in unread.items()]
    return _of_series(series, fields | {"source": series.source}, slices, notes)


def _answer(info: ModelInfo, seen: Seen, part: int) -> Answer:
    if seen.crops[part] is None:
        return BLANK
    brain_score = seen.outputs[BRAIN_SCORE].item(part) if BRAIN_SCORE in seen.outputs else 1
    return answer(info, seen.outputs[PROBABILITIES][part].tolist(), brain_score, _sequence(info, seen, part))


def _sequence(info: ModelInfo, seen: Seen, part: int) -> str | None:
    return info.sequences[seen.outputs[SEQUENCE_PROBABILITIES][part].argmax()] if info.sequences else None


def _of_part(info: ModelInfo, prepared: Prepared, seen: Seen, part: int, given: Answer) -> Fields:
    fields = given.as_fields()
    if given.label is None:
        return fields
    fields["sequence"] = _sequence(info, seen, part)
    if TUMOUR_MAP in seen.outputs:
        fields["tumour_map"] = (seen.outputs[TUMOUR_MAP][part] * 255).astype(np.uint8)
        if given.label != info.background:
            fields["lesion"] = _located(info, prepared, seen, part)
    return fields


def _located(info: ModelInfo, prepared: Prepared, seen: Seen, part: int) -> Lesion:
    crop = seen.crops[part]
    assert crop
    return locate(seen.outputs[TUMOUR_MAP][part], crop, prepared.stack, info.has_mask)


def _key_lesion(
    info: ModelInfo, prepared: Prepared, seen: Seen, part: int, lesions: Sequence[MeasuredLesion] | None
) -> Lesion:
    parts = prepared.parts
    if lesions:
        part = next(number for number, members in enumerate(parts) if lesions[0].slice_index in members)
    return replace(_located(info, prepared, seen, part), slice_index=parts[part][len(parts[part]) // 2])


def _outline(
    info: ModelInfo, prepared: Prepared, seen: Seen, answers: Sequence[Answer], sequence: str | None
) -> Outline:
    is_judged = np.array([one.label is not None for one in answers])

    def steadied(name: str) -> NDArray[np.float32]:
        return blended(seen.outputs[name], is_judged, prepared.slabs.step_mm) if prepared.slabs else seen.outputs[name]

    cores = steadied(CORE_MAP) if sequence == CONTRAST_SEQUENCE and CORE_MAP in seen.outputs else None
    return outline_of(steadied(TUMOUR_MAP), cores, info.mask_level, next(filter(None, seen.crops)))


def _showing_cores(seen: Seen, level: float) -> Seen:
    """So that pictures and boxes show what was measured. A part without any of the core keeps its map."""
    cores = seen.outputs[CORE_MAP]
    maps = np.where(cores.max(axis=(1, 2), keepdims=True) >= level, cores, seen.outputs[TUMOUR_MAP])
    return seen._replace(outputs=seen.outputs | {TUMOUR_MAP: maps})


def _unread(series: Series, prepared: Prepared) -> list[str]:
    sources = {series.frames[index].file.source for index in prepared.volume.unread}
    return [f"the pixels of {len(sources)} of its files could not be read, such as {min(sources)}"] if sources else []


def _or_unread(prepared: Prepared, index: int, said: Fields) -> Fields:
    reason = prepared.volume.unread.get(prepared.stack.frame(index)) if prepared.is_cut_as_stored else None
    return said if reason is None else _error(reason)


def _error(reason: str) -> Fields:
    return refused(unreadable(reason)).as_fields()


def _of_slice(series: Series, prepared: Prepared, index: int) -> Fields:
    """Where one of the stack's slices comes from."""
    stack = prepared.stack
    if series.frames and prepared.is_cut_as_stored:
        return _of_frame(series.frames[stack.frame(index)])
    return {
        "source": series.source,
        "study_uid": series.study_uid,
        "series_uid": series.series_uid,
        "frame": None if prepared.volume.affine is None and not prepared.slabs else stack.frame(index),
        "position_mm": round(stack.positions_mm[index], 2) if stack.positions_mm else None,
    }


def _of_frame(frame: Frame) -> Fields:
    return {
        "source": frame.file.source,
        "study_uid": frame.identity.study_uid,
        "series_uid": frame.identity.series_uid,
        "instance_uid": frame.instance_uid,
        "frame": frame.in_file,
        "position_mm": None if frame.position_mm is None else round(frame.position_mm, 2),
    }


def _of_series(series: Series, fields: Fields, slices: Iterable[Result] = (), notes: tuple[str, ...] = ()) -> Result:
    fields = {"source": series.source, "study_uid": series.study_uid, "series_uid": series.series_uid} | fields
    fields["slices"] = tuple(slices) or None
    named = {one.source for one in fields["slices"]} if fields["slices"] else {fields["source"]}
    other_files = tuple(file.source for file in series.files if file.source not in named)
    return Result(**fields, notes=series.notes + notes, other_files=other_files, scan=series if series.files else None)
