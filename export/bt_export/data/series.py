"""The entries that are learnt as whole series: volumes with masks, heads without a lesion, and what is no head MR."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import BinaryIO, cast

import numpy as np
from numpy.typing import NDArray
from pydicom.pixels.utils import pixel_array
from tqdm import tqdm

from bt_export.data.cache import Cut, Layout, StoredCut, cached
from bt_export.data.dataset import unreadable
from bt_export.data.groups import group_of
from bt_export.data.listing import Entry
from bt_export.data.masks import read_mask
from bt_export.data.slab_labels import labelled_cuts
from bt_export.errors import DataError
from bt_runtime.errors import ScanError, first_line
from bt_runtime.fit import fit
from bt_runtime.preprocess import cut
from bt_runtime.scans import Series, Volume, find_series

_PICTURES = (".jpg", ".jpeg", ".png", ".bmp")


@dataclass(frozen=True)
class LabelledSeries:
    """One series in one plane."""

    entry: Entry
    allowed: NDArray[np.bool_]  # which classes the label allows; none, for what is to be rejected
    stored: StoredCut

    @property
    def is_recut(self) -> bool:
        """Whether it is in another plane than the one that the runtime takes."""
        return self.layout.is_recut

    @property
    def layout(self) -> Layout:
        """Its geometry, and what each slab shows."""
        return self.stored.layout

    @property
    def group(self) -> str:
        """The patient, as far as the manifest or the scan says."""
        return self.entry.group or self.entry.study or self.layout.group

    @property
    def is_head(self) -> bool:
        """Whether it is MR of a head."""
        return bool(self.allowed.any())

    @property
    def has_lesion(self) -> bool:
        """Whether any slab shows one."""
        return 1 in self.layout.shows_lesion


def load_series(
    entries: Sequence[tuple[Entry, list[bool]]], background: int | None, sides: tuple[int, int], cache: Path
) -> tuple[list[LabelledSeries], list[tuple[Entry, list[bool]]]]:
    """The series among the entries, and the other entries, which are learnt slice by slice."""
    series, others = [], []
    for entry, allowed in tqdm(entries, "preparing series", disable=None, leave=False):
        is_head, is_clear = any(allowed), background is not None and allowed[background]
        is_picture = entry.path.suffix.lower() in _PICTURES
        stored = []
        if entry.mask or not is_head or (is_clear and not is_picture):
            files = [file for path in (entry.path, entry.mask) if path for file in _files(path)]
            settings = entry.sequence, entry.swelling, is_head, sides
            stored = cached(cache, files, settings, partial(_cuts, entry, is_head, sides))
        found = [LabelledSeries(entry, np.array(allowed), one) for one in stored]
        if entry.mask and any(one.has_lesion for one in found) == is_clear:
            state = "marks a lesion" if is_clear else "is empty"
            raise DataError(f"{entry.path} is labelled {entry.label!r}, but its mask {state}; mend one of the two")
        series += found
        if is_head and not found:
            others.append((entry, allowed))
    return series, others


def _files(path: Path) -> list[Path]:
    return sorted(file for file in path.rglob("*") if file.is_file()) if path.is_dir() else [path]


def _cuts(entry: Entry, is_head: bool, sides: tuple[int, int]) -> Iterator[Cut]:
    """Nothing for a head without a mask if it has lone slices: those are learnt as pictures are."""
    if is_head and not entry.mask and any(min(volume.voxels.shape) == 1 for volume, _ in _volumes(entry.path)):
        return
    for number, (volume, group) in enumerate(_volumes(entry.path, despite_tags=not is_head)):
        if entry.mask and number:
            raise DataError(f"{entry.path} holds several series; with a mask, give each a row of its own")
        if entry.mask or min(volume.voxels.shape) > 1:
            mask = _mask(entry, volume) if entry.mask else None
            yield from labelled_cuts(volume, mask, group, entry.sequence or "", is_head, sides)
        else:
            yield from _rejected_picture(volume, group, sides)


def _rejected_picture(volume: Volume, group: str, sides: tuple[int, int]) -> Iterator[Cut]:
    stack = cut(volume)
    image, canvas = (fit(stack.slices[0], side, stack.view.aspect) for side in sides)
    if image and canvas:
        layout = Layout(group, stack.plane, False, math.nan, math.nan, [True], [0.0], [0.0], [math.nan])
        yield Cut(layout, image[0][None], canvas[0][None], None)


def _mask(entry: Entry, volume: Volume) -> Volume:
    assert entry.mask
    try:
        return volume._replace(voxels=read_mask(entry.mask, volume, entry.swelling))
    except ScanError as error:
        raise unreadable([f"{entry.mask}, the mask of {entry.path}: {error}"]) from error


def _volumes(path: Path, despite_tags: bool = False) -> Iterator[tuple[Volume, str]]:
    """Each with its group. What the runtime rejects by its tags is left out, unless it is wanted `despite_tags`."""
    for series in find_series([path]):
        is_rejected = series.refusal and series.refusal.kind == "rejected"
        if is_rejected and not (despite_tags and series.frames):
            continue
        try:
            volume = _pixels_alone(series) if is_rejected else series.read()
        except ScanError as error:
            raise unreadable([f"{series.source}: {error}"]) from error
        yield volume, group_of(series, volume.voxels.shape[2]) or series.source


def _pixels_alone(series: Series) -> Volume:
    """The runtime decodes no DICOM that its tags rule out, but the network must learn to reject it without them."""
    pages = []
    for frame in series.frames:
        with frame.file.open()[0] as stream:
            try:
                pages.append(pixel_array(cast(BinaryIO, stream), index=frame.in_file))
            except Exception as error:  # pydicom raises many kinds
                raise ScanError(first_line(error)) from error
    return Volume(np.stack([page if page.ndim == 2 else page.mean(axis=2) for page in pages]).T)
