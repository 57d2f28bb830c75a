"""An exam's answer, from the images that the spool has now and the answers for those that it had before."""

import os
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from bt_runtime.classifier import Classifier
from bt_runtime.decision import Result, StudyResult, judge_study
from bt_runtime.inference.outcome import Kept
from bt_runtime.reasons import Reason, ReasonCode
from bt_runtime.scans import Series, Volume, find_series
from bt_runtime.serve.records import Record


class Mask(NamedTuple):
    series: Series
    voxels: NDArray[np.uint8]


class Answered(NamedTuple):
    study: StudyResult | None  # None if nothing is left of it
    series_images: dict[str, list[str]]  # for each series, all the sound images that it has ever had
    masks: list[Mask]  # of the series that show a tumour and whose images are here, if they were asked for


def answer_exam(
    classifier: Classifier,
    images: Sequence[Path],
    earlier: Record,
    moved: Collection[str],
    shortfalls: Collection[str],
    with_masks: bool,
) -> Answered:
    """`moved` are the images that now belong to another exam, and `shortfalls` say why some may never have come."""
    masks: list[Mask] = []

    def keep(series: Series, voxels: NDArray[np.uint8], _volume: Volume) -> Kept:
        if series.frames and voxels.any():
            masks.append(Mask(series, voxels))
        return Kept()

    fresh = list(classifier.predict_series(find_series(images, as_one=True), masks=keep if with_masks else None))
    present = {path.name for path in images}
    known = {series: set(names) - set(moved) for series, names in earlier.get("series_images", {}).items()}
    results = []
    for result in fresh:
        names = known.setdefault(_series_of(result), set())
        names |= _images_of(result)
        if gone := len(names - present):
            result = result.doubted(_incomplete(f"{gone} earlier files are gone"))
        results.append(result)

    # A later series must not make the exam's report forget what an earlier one showed.
    answered_again = set(map(_series_of, fresh))
    for result in map(Result.from_dict, earlier["results"]):
        names = _images_of(result)
        is_replaced = _series_of(result) in answered_again and (names <= present or not result.is_tumour)
        if not (is_replaced or names & set(moved)):
            results.append(result)

    study = judge_study(results).doubted(*map(_incomplete, sorted(set(shortfalls)))) if results else None
    return Answered(study, {series: sorted(names) for series, names in known.items() if names}, masks)


def _incomplete(cause: str) -> Reason:
    return Reason(ReasonCode.INCOMPLETE, f"the exam is incomplete: {cause}")


def _series_of(result: Result) -> str:
    return result.series_uid or os.path.basename(result.source)


def _images_of(result: Result) -> set[str]:
    sources = [*(one.source for one in result.slices or (result,) if one.status != "error"), *result.other_files]
    return {os.path.basename(source) for source in sources} - {"images"}  # a slice that was cut again names the folder
