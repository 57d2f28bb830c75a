"""Run the models over the labelled series. Each is read once for them all, and none of its voxels is kept."""

import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import compress, groupby
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from bt_export.data.copies import have_fingerprint, near_copies
from bt_export.data.dataset import unreadable
from bt_export.data.listing import Box, Entry
from bt_export.evaluation import masks
from bt_export.evaluation.listed import Listed
from bt_export.evaluation.slices import THUMBNAIL_SIDE, on_its_own, thumbnails
from bt_runtime import Classifier, Result
from bt_runtime.errors import ScanError
from bt_runtime.model import ModelInfo
from bt_runtime.preprocess import Stack, cut
from bt_runtime.scans import Series, Volume

_PICTURES_AT_ONCE = 32


class Reply(NamedTuple):
    """What one model said of a case."""

    result: Result  # without maps, and with only one of its slices
    is_copy: bool  # of something that the model was trained on
    match: masks.Match | None  # None unless both the case and the model have a mask
    peak_in_box: bool | None  # None unless it is a picture with a box
    answered_slices: int
    flagged_slices: int


@dataclass(frozen=True)
class Case:
    """A picture, series or volume, and a reply from each model."""

    listed: Listed
    patient: str
    is_series: bool
    replies: tuple[Reply, ...]
    tumour_ml: float | None = None
    key_index: int = 0  # the slice that stands for a series
    thumbnail: NDArray[np.uint8] | None = None  # of that slice, unless it is blank or was never read

    @property
    def entry(self) -> Entry:
        """Its row."""
        return self.listed.entry


class _Read(NamedTuple):
    listed: Listed
    volume: Volume | None
    labelled: masks.Labelled | None

    @property
    def series(self) -> Series:
        """It gives the models the voxels that are already here."""
        volume = self.volume
        return self.listed.series if volume is None else replace(self.listed.series, reader=lambda: volume)

    @property
    def target(self) -> masks.Marks | None:
        return self.labelled.target if self.labelled and self.labelled.target.any() else None


def load_cases(listed: Sequence[Listed], classifiers: Sequence[Classifier]) -> list[Case]:
    """Raises `DataError`, which names every scan that can't be read and every mask that doesn't fit."""
    cases: list[Case] = []
    faults: list[str] = []
    with tqdm(desc="classifying", total=len(listed), disable=None, leave=False) as bar:
        for batch in _batches(listed):
            read = []
            for one in batch:
                try:
                    read.append(_read(one))
                except ScanError as error:
                    faults.append(str(error))
            if not faults:  # after one, the rest are only checked
                cases += _answered(read, classifiers)
                faults += _errors(cases[-len(read) :])
            bar.update(len(batch))
    if faults:
        raise unreadable(faults)
    return _with_patients(cases)


def _batches(listed: Sequence[Listed]) -> Iterator[list[Listed]]:
    for is_picture, run in groupby(listed, lambda one: one.series.is_picture):
        alike, size = list(run), _PICTURES_AT_ONCE if is_picture else 1
        yield from (alike[start : start + size] for start in range(0, len(alike), size))


def _read(listed: Listed) -> _Read:
    volume, entry = listed.read(), listed.entry
    if volume is None or entry.mask is None:
        return _Read(listed, volume, None)
    try:
        return _Read(listed, volume, masks.read_labelled(entry.mask, volume, entry.sequence, entry.swelling))
    except ScanError as error:
        raise ScanError(f"{entry.mask}, the mask of {listed.series.source}: {error}") from error


def _errors(cases: Sequence[Case]) -> list[str]:
    results = [reply.result for case in cases for reply in case.replies]
    return list(dict.fromkeys(f"{one.source}: {one.reason}" for one in results if one.status == "error"))


def _answered(batch: Sequence[_Read], classifiers: Sequence[Classifier]) -> list[Case]:
    has_target = any(one.target is not None for one in batch)
    with tempfile.TemporaryDirectory(prefix="bt-masks-") as folder:
        by_model = []
        for classifier in classifiers:
            wanted = folder if has_target and classifier.info.has_mask else None
            results = list(classifier.predict_series([one.series for one in batch], masks=wanted))
            by_model.append(_replies(batch, results, classifier.info))
    return [_case(one, replies) for one, replies in zip(batch, zip(*by_model, strict=True), strict=True)]


def _replies(batch: Sequence[_Read], results: Sequence[Result], info: ModelInfo) -> list[Reply]:
    replies = []
    for one, result, is_copy in zip(batch, results, _are_copies(batch, results, info), strict=True):
        match = peak_in_box = None
        if one.volume and one.target is not None and info.has_mask:
            match = masks.match(result, one.target, one.volume)
        if one.volume and one.listed.entry.box and not result.slices and result.status != "error":
            peak_in_box = _peak_in_box(result, one.listed.entry.box, cut(one.volume))
        answered = [part for part in result.slices or () if part.label]
        flagged = sum(part.is_tumour for part in answered)
        replies.append(Reply(result, is_copy, match, peak_in_box, len(answered), flagged))
    return replies


def _are_copies(batch: Sequence[_Read], results: Sequence[Result], info: ModelInfo) -> list[bool]:
    """A batch is either one series or some pictures."""
    images, owners = [], []
    for number, (one, result) in enumerate(zip(batch, results, strict=True)):
        if info.fingerprints and one.volume and one.listed.is_head and result.status != "error":
            own = thumbnails(one.volume, info)
            images += list(own)
            owners += [number] * len(own)
    if not images:
        return [False] * len(batch)
    is_series = all(result.slices for result in results)
    copied = set(compress(owners, have_fingerprint(np.array(images), info.fingerprints, is_series)))
    return [number in copied for number in range(len(batch))]


def _peak_in_box(result: Result, box: Box, stack: Stack) -> bool:
    if not result.lesion:
        return False
    peak = np.divide(result.lesion.peak, stack.stored_shape[::-1])
    return bool(((box[:2] <= peak) & (peak <= box[2:])).all())


def _case(read: _Read, replies: Sequence[Reply]) -> Case:
    first = replies[0].result
    count = len(first.slices or (first,))
    light = tuple(reply._replace(result=_without_pixels(reply.result)) for reply in replies)
    case = Case(read.listed, read.listed.patient(count), count > 1, light)
    if read.volume is None or first.status == "error":
        return case
    index = _key_index(read, first)
    square = on_its_own(cut(read.volume), index, THUMBNAIL_SIDE)
    tumour_ml = read.labelled.volume_ml if read.labelled else None
    return replace(case, tumour_ml=tumour_ml or None, key_index=index, thumbnail=square.grey if square else None)


def _key_index(read: _Read, result: Result) -> int:
    """Where most of the labelled tumour is; else where the first model points; else the middle of the brain."""
    if read.volume and read.target is not None:
        return int(masks.upright(read.target, read.volume).sum(axis=(1, 2)).argmax())
    if result.lesion and result.lesion.slice_index is not None:
        return result.lesion.slice_index
    slices = result.slices or (result,)
    answered = [index for index, one in enumerate(slices) if one.label] or range(len(slices))
    return answered[len(answered) // 2]


def _without_pixels(result: Result) -> Result:
    """One slice stays, by which `judge_study` tells a series from a picture."""
    slices = result.slices and (_without_pixels(result.slices[0]),)
    return replace(result, slices=slices, tumour_map=None, scan=None, mask=None)


def _with_patients(cases: list[Case]) -> list[Case]:
    """Pictures of nobody known join their near-copies, under names that no manifest can hold."""
    loose = {row: case.thumbnail for row, case in enumerate(cases) if not case.patient and case.thumbnail is not None}
    clusters = near_copies(np.array(list(loose.values()))).tolist() if loose else []
    names = {row: f"\t{cluster}" for row, cluster in zip(loose, clusters, strict=True)}
    return [replace(one, patient=one.patient or names.get(row, f"\t\t{row}")) for row, one in enumerate(cases)]
