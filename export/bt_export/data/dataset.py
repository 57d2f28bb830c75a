"""Read every listed scan through the runtime's reader, and hold the fitted slices in memory."""

import hashlib
import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from bt_export.data.labels import Classes
from bt_export.data.listing import Box, Entry, list_entries
from bt_export.data.reading import LeftOut, Slice, read_each_file, read_slices
from bt_export.errors import DataError
from bt_export.recipes.tables import Labels
from bt_runtime.fit import fit
from bt_runtime.support import printable

log = logging.getLogger(__name__)

NO_FOLD = -1
_NO_BOX = (math.nan,) * 4


@dataclass(frozen=True)
class Slices:
    """Columns of equal length."""

    sources: NDArray[np.object_]
    images: NDArray[np.uint8]  # exactly what the runtime gives the model
    canvases: NDArray[np.uint8]  # the same crop with more pixels, to augment from
    allowed: NDArray[np.bool_]  # which classes the label allows
    boxes: NDArray[np.float32]  # in fractions of the crop; NaN if unknown
    holds_brain: NDArray[np.float32]  # 1, 0, or NaN if unclear
    from_volume: NDArray[np.bool_]
    groups: NDArray[np.object_]  # "" if unknown
    folds: NDArray[np.int64]
    published: NDArray[np.object_]  # the publisher's split
    shapes: NDArray[np.int64]  # as stored
    sites: NDArray[np.object_]  # "" if unknown
    sequences: NDArray[np.object_]  # the same
    from_series: NDArray[np.bool_]  # a slab that stands for a whole series, which is stored apart

    @classmethod
    def empty(cls, classes: int) -> "Slices":
        """For data that is all whole series."""
        shapes = {"allowed": (0, classes), "boxes": (0, 4)}
        return cls(*(np.zeros(shapes.get(column.name, 0), bool) for column in fields(cls)))

    def __len__(self) -> int:
        return len(self.sources)

    def __getitem__(self, rows: NDArray[Any]) -> "Slices":
        return Slices(*(getattr(self, column.name)[rows] for column in fields(self)))

    def scored(self) -> NDArray[np.bool_]:
        """The slices to score and calibrate on: not the many easy ones of whole heads, unless a class has no others."""
        needed = ~self.allowed[~self.from_volume].any(axis=0)
        return np.asarray(~self.from_volume | self.allowed[:, needed].any(axis=1))

    def digest(self) -> str:
        """Changes when anything that training sees does."""
        digest = hashlib.sha256()
        for column in (self.images, self.allowed, self.boxes, self.holds_brain):
            digest.update(np.ascontiguousarray(column).data)
        return digest.hexdigest()


def load_slices(sources: Sequence[Path], rules: Labels, size: int, assemble: bool = True) -> tuple[Slices, Classes]:
    """Every slice of the data, each with its entry's label."""
    entries, classes = labelled_entries(sources, rules)
    return slices_of([(entry, allowed) for entry, allowed in entries if any(allowed)], classes, size, assemble), classes


def labelled_entries(sources: Sequence[Path], rules: Labels) -> tuple[list[tuple[Entry, list[bool]]], Classes]:
    """Each entry once, with the classes that it allows: none, if it is labelled as rejected."""
    entries = [entry for source in sources for entry in list_entries(source)]
    classes = Classes((entry.label for entry in entries), rules)
    if len(classes.names) < 2:
        raise DataError(f"found only the classes {list(classes.names)}; expected at least two")
    return merged_entries(entries, classes), classes


def slices_of(entries: list[tuple[Entry, list[bool]]], classes: Classes, size: int, assemble: bool = True) -> Slices:
    """Every slice of these entries."""
    rows, images, canvases = [], bytearray(), bytearray()  # they grow in place, where a list would be copied at the end
    left_out: list[LeftOut] = []
    with tqdm(desc="reading", unit=" slices", disable=None, leave=False) as bar:
        for entry, allowed in entries:
            is_background = allowed == [name == classes.background for name in classes.names]
            for found in (read_slices if assemble else read_each_file)(entry.path, is_background):
                bar.update()
                if isinstance(found, LeftOut):
                    left_out.append(found)
                elif (row := _row(found, entry, allowed, size)) is not None:
                    images += row[1].data
                    canvases += row[2].data
                    rows.append((row[0], *row[3:]))
                elif not found.from_volume:
                    left_out.append(LeftOut(False, f"{found.source}: blank"))
    if faults := [one.message for one in left_out if one.is_error]:
        raise unreadable(faults)
    if left_out:
        log.warning("left out %d inputs that are not brain MR slices, such as %s", len(left_out), left_out[0].message)
    if not rows:
        raise DataError("found no scans in the data")
    types = (object, bool, np.float32, np.float32, bool, object, np.int64, object, np.int64, object, object, bool)
    names, *others = (np.array(c, t) for c, t in zip(zip(*rows, strict=True), types, strict=True))
    fitted, larger = (
        np.frombuffer(data, np.uint8).reshape(len(rows), side, side)
        for data, side in zip((images, canvases), _sides(size), strict=True)
    )
    return Slices(names, fitted, larger, *others)


def canvas_side(size: int) -> int:
    """Augmentation resamples an image, so it starts from more pixels than the model takes."""
    return size * 5 // 4


def _sides(size: int) -> tuple[int, int]:
    """Of an image and of its canvas."""
    return size, canvas_side(size)


def unreadable(faults: Sequence[str], what: str = "files can't be read; mend or remove them") -> DataError:
    return DataError("\n  ".join([f"{len(faults)} {what}:", *map(printable, faults[:20])]))


def merged_entries(entries: list[Entry], classes: Classes) -> list[tuple[Entry, list[bool]]]:
    """A file may stand in several manifests: it counts once, with all that they know of it."""
    merged: dict[Path, tuple[Entry, list[bool]]] = {}
    for entry in entries:
        allowed, path = classes.allowed(entry.label), entry.path.resolve()
        if path in merged:
            first, first_allowed = merged[path]
            allowed = [a and b for a, b in zip(allowed, first_allowed, strict=True)]
            if not any(allowed) and entry.label != first.label:
                raise DataError(f"{entry.path} is labelled both {first.label!r} and {entry.label!r}")
            if len({first.fold, entry.fold} - {None}) > 1:
                raise DataError(f"{entry.path} is in both fold {first.fold} and fold {entry.fold}")
            known = {name: value for name, value in vars(first).items() if value not in (None, "")}
            entry = replace(entry, **known)
        merged[path] = entry, allowed
    return list(merged.values())


def _row(found: Slice, entry: Entry, allowed: list[bool], size: int) -> tuple[Any, ...] | None:
    view, shape = found.stack.view, found.stack.stored_shape
    image, canvas = (fit(found.upright, side, view.aspect) for side in _sides(size))
    if image is None or canvas is None:
        return None
    box: Box = _NO_BOX
    if entry.box:
        in_pixels = tuple(np.multiply(entry.box, shape[::-1] * 2))
        box = image[1].fractions(view.box_to_upright(in_pixels, shape))
    fold = NO_FOLD if entry.fold is None else entry.fold
    known = (found.from_volume, entry.group or found.group, fold, entry.published, shape)
    of_series = (entry.site or "", entry.sequence or "", False)
    return found.source, image[0], canvas[0], allowed, box, found.holds_brain, *known, *of_series
