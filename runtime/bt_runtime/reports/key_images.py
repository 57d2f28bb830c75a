"""Choose and draw the few slices that show why an exam got its answer: each separate lesion, and no spot twice."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import cv2
from numpy.typing import NDArray

from bt_runtime.decision import AnyResult, MeasuredLesion, Result, StudyResult
from bt_runtime.model import ModelInfo
from bt_runtime.reasons import ReasonCode
from bt_runtime.reports.draw import draw, score

# By plane: the patient's side at the left and at the right of an upright slice.
SIDES = {"axial": ("R", "L"), "coronal": ("R", "L"), "sagittal": ("A", "P")}
_LEAST, _MOST = 3, 12  # for an exam
_APART_SHARE = 0.08  # of a series' slices, between two that show no lesion of their own


class KeyImage(NamedTuple):
    series: Result
    slice_index: int
    lesion: MeasuredLesion | None  # the one that it was chosen for
    picture: NDArray[Any]  # BGR

    @property
    def caption(self) -> str:
        """Its series, its slice from 1, and the size of its lesion."""
        words = [series_title(self.series)]
        if self.series.slices:
            cut = f"{self.series.cut.plane} " if self.series.cut else ""
            words.append(f"{cut}slice {self.slice_index + 1} of {len(self.series.slices)}")
        if self.lesion and self.lesion.volume_ml is not None:
            words.append(f"{self.lesion.volume_ml:.1f} ml, {self.lesion.diameter_mm:.0f} mm")
        return ", ".join(words)


def key_images(result: AnyResult, info: ModelInfo, size: int) -> list[KeyImage]:
    """The first shows what the answer comes from. Series whose files can't be read again have none."""
    leading = result.leading if isinstance(result, StudyResult) else result
    if leading.label is None:
        return []
    others = result.series if isinstance(result, StudyResult) else ()
    shown = [leading, *(one for one in others if one is not leading and _shows_tumour(one))]
    # Every series gets its likeliest lesion before any gets its second.
    wanted = [
        (place, number, *one) for number, series in enumerate(shown) for place, one in enumerate(_lesions(series))
    ]
    chosen: list[dict[int, MeasuredLesion | None]] = [{} for _ in shown]
    for _, number, index, lesion in sorted(wanted, key=lambda one: one[:2])[:_MOST]:
        chosen[number].setdefault(index, lesion)
    for index in _further(leading, list(chosen[0]), _LEAST - sum(map(len, chosen))):
        chosen[0][index] = None

    images = []
    for series, lesions in zip(shown, chosen, strict=True):
        drawn = {one.slice_index: one for one in draw(series, lesions, info, size, is_outlined=True)}
        for index in filter(drawn.__contains__, lesions):
            images.append(
                KeyImage(series, index, lesions[index], _with_sides(drawn[index].picture, drawn[index].plane))
            )
    return images


def series_title(series: Result) -> str:
    """By its number and its sequence. Its description is free text, which could name somebody."""
    number = series.scan.frames[0].series_number if series.scan and series.scan.frames else None
    name = ("Series" if series.slices else "Image") + (f" {number}" if number else "")
    return f"{name} ({series.sequence})" if series.sequence else name


def _shows_tumour(series: Result) -> bool:
    return series.is_tumour or ReasonCode.TUMOUR_EVIDENCE in series.reason_codes


def _lesions(series: Result) -> Iterator[tuple[int, MeasuredLesion | None]]:
    """A slice for each of the mask's lesions, and for each other run of slices that show a tumour."""
    slices = series.slices or (series,)
    taken = [lesion.slice_index or 0 for lesion in series.lesions or ()]
    yield from zip(taken, series.lesions or (), strict=True)
    if series.lesion and not taken:
        taken.append(series.lesion.slice_index or 0)
        yield taken[0], None
    runs = [[index for index, _ in run] for shows, run in groupby(enumerate(slices), lambda p: p[1].is_tumour) if shows]
    peaks = [max(run, key=lambda index: score(slices[index])) for run in runs if not set(run) & set(taken)]
    yield from ((index, None) for index in sorted(peaks, key=lambda index: -score(slices[index])))


def _further(series: Result, taken: Sequence[int], count: int) -> list[int]:
    """The next most suspect slices that lie apart from each other."""
    slices = series.slices or (series,)
    apart, found = max(1, _APART_SHARE * len(slices)), list(taken)
    for index in sorted(range(len(slices)), key=lambda n: (-score(slices[n]), abs(n - len(slices) / 2))):
        if slices[index].probabilities and all(abs(index - other) >= apart for other in found):
            found.append(index)
    return found[len(taken) :][: max(count, 0)]


def _with_sides(picture: NDArray[Any], plane: str | None) -> NDArray[Any]:
    size = len(picture)
    for letter, x in zip(SIDES.get(plane or "", ()), (0.015, 0.945), strict=False):
        place = round(x * size), round(0.52 * size)
        cv2.putText(picture, letter, place, cv2.FONT_HERSHEY_SIMPLEX, size / 560, (0, 255, 255), 1, cv2.LINE_AA)
    return picture
