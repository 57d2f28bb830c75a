"""Load data with masks: whole series, beside slices. A few slabs stand for each series, so one split serves both."""

import math
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np

from bt_export.data.dataset import NO_FOLD, Slices, canvas_side, slices_of
from bt_export.data.labels import Classes
from bt_export.data.listing import TEST_FOLD, Entry
from bt_export.data.series import LabelledSeries, load_series

_SLABS_A_SERIES = 3


def load_mixed(
    entries: list[tuple[Entry, list[bool]]], classes: Classes, size: int, cache: Path
) -> tuple[Slices, list[LabelledSeries]]:
    """The series of the test fold are not even read. Its pictures are, so that their copies can be left out."""
    tested = {entry.group for entry, _ in entries if entry.fold == TEST_FOLD} - {None}
    in_test = [(entry, allowed) for entry, allowed in entries if entry.fold == TEST_FOLD]
    usable = [(entry, allowed) for entry, allowed in entries if entry.fold != TEST_FOLD and entry.group not in tested]
    background = classes.names.index(classes.background) if classes.background else None
    series, others = load_series(usable, background, (size, canvas_side(size)), cache)
    others += [(e, allowed) for e, allowed in in_test if any(allowed) and not e.mask and not _is_nifti(e.path)]
    parts = [slices_of(others, classes, size)] if others else []
    parts += [_standing_for(one) for one in series if not one.is_recut]
    return Slices(*(np.concatenate([getattr(p, column.name) for p in parts]) for column in fields(Slices))), series


def series_in(slices: Slices, series: Sequence[LabelledSeries]) -> tuple[LabelledSeries, ...]:
    """Those that went into this part of a split."""
    sources = set(slices.sources[slices.from_series])
    return tuple(one for one in series if str(one.entry.path) in sources)


def _is_nifti(path: Path) -> bool:
    return path.name.lower().endswith((".nii", ".nii.gz"))


def _standing_for(series: LabelledSeries) -> Slices:
    """Slabs from across the lesion, or else the brain."""
    layout, entry = series.layout, series.entry
    wanted = np.array(layout.shows_lesion if series.has_lesion else layout.holds_brain) == 1
    candidates = np.flatnonzero(wanted if wanted.any() else layout.has_tissue)
    slabs = np.unique(candidates[((np.arange(_SLABS_A_SERIES) + 0.5) / _SLABS_A_SERIES * len(candidates)).astype(int)])
    images = series.stored.pixels("images")[slabs]

    def repeated(value: Any, kind: Any) -> Any:
        return np.array([value] * len(slabs), kind)

    return Slices(
        sources=repeated(str(entry.path), object),
        images=images,
        canvases=series.stored.pixels("canvases")[slabs],
        allowed=repeated(series.allowed, bool),
        boxes=repeated([math.nan] * 4, np.float32),
        holds_brain=np.array(layout.holds_brain, np.float32)[slabs],
        from_volume=repeated(True, bool),
        groups=repeated(series.group, object),
        folds=repeated(NO_FOLD if entry.fold is None else entry.fold, np.int64),
        published=repeated(entry.published, object),
        shapes=repeated(images.shape[1:], np.int64),
        sites=repeated(entry.site or "", object),
        sequences=repeated(entry.sequence or "", object),
        from_series=repeated(True, bool),
    )
