"""Labelled examples, from slices and from the slabs of series, and how likely each slab is to be drawn."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from bt_export.data.dataset import Slices
from bt_export.data.series import LabelledSeries
from bt_export.recipes.tables import SEQUENCES
from bt_export.training.augment.effects import Image
from bt_export.training.augment.marks import box_marks, core_label, even_marks

# The shares of the slabs that an epoch draws. Clear slabs of patients keep a hospital from predicting the label.
_SHARES = {"lesion": 0.34, "beside": 0.04, "clear": 0.29, "healthy": 0.27, "rejected": 0.06}
_RECUT_WEIGHT = 0.35
_CONTRAST_WEIGHT = 2  # of clear slabs with contrast agent, which alone show what normally takes it up
_HARD_WEIGHT = 8  # a slab that was just taken for a lesion is drawn this much more often


class Example(NamedTuple):
    """One slice before augmentation."""

    canvas: Image
    marks: Image
    allowed: NDArray[np.bool_]  # every class, if it is unclear whether there is a lesion
    holds_brain: float
    sequence: str = ""  # one of `SEQUENCES`, or unknown
    below_top_mm: float = math.nan  # known for the axial slabs of a series
    is_from_volume: bool = False
    is_vouched: bool = True  # False for loose pictures, among which collections have some CT
    core: float = math.nan  # as `core_label` gives it


def slice_example(slices: Slices, row: int, background: int | None, typed_sequence: str) -> Example:
    """A slice with a type and a box is taken to be of `typed_sequence`, unless its manifest says otherwise."""
    canvas, allowed, box = slices.canvases[row] / np.float32(255), slices.allowed[row], slices.boxes[row]
    sequence = slices.sequences[row]
    if np.isnan(box[0]):
        marks = even_marks(len(canvas), background is None or not allowed[background])
    else:
        marks = box_marks(box, len(canvas))
        sequence = sequence or (typed_sequence if allowed.sum() == 1 else "")
    known = sequence if sequence in SEQUENCES else ""
    from_volume = bool(slices.from_volume[row])
    core = core_label(canvas, marks, known, omits_swelling=True)
    return Example(canvas, marks, allowed, slices.holds_brain[row], known, math.nan, from_volume, bool(known), core)


class SlabPool:
    """Every slab with tissue of the training series, by one number."""

    def __init__(self, series: Sequence[LabelledSeries], background: int | None) -> None:
        self._series, self._background = series, background
        self._slabs = [
            (n, slab) for n, one in enumerate(series) for slab in np.flatnonzero(one.layout.has_tissue).tolist()
        ]
        self._roles = np.array([_role(series[number], slab) for number, slab in self._slabs], str)
        self._weights = self._balanced()
        # If all volumes are of one type, teaching it would teach that a volume means that type.
        self._teaches_type = len({one.allowed.tobytes() for one in series if one.has_lesion}) > 1
        sequences = np.array([series[number].entry.sequence or "" for number, _ in self._slabs], str)
        self.donors = {name: np.flatnonzero((self._roles == "lesion") & (sequences == name)) for name in SEQUENCES}

    def __len__(self) -> int:
        return len(self._slabs)

    def draw(self, rng: Generator, count: int, false_alarms: NDArray[np.float32]) -> NDArray[np.int64]:
        """`false_alarms` has, for each slab, how likely a lesion seemed when it was last shown without one."""
        weights = self._weights * (1 + _HARD_WEIGHT * false_alarms)
        for role, share in _SHARES.items():
            if (rows := self._roles == role).any():
                weights[rows] *= share / weights[rows].sum()
        return np.asarray(rng.choice(len(self), count, p=weights / weights.sum()))

    def example(self, index: int) -> Example:
        """One slab, read from the cache."""
        number, slab = self._slabs[index]
        series, role = self._series[number], self._roles[index]
        canvas = series.stored.pixels("canvases")[slab] / np.float32(255)
        marks = even_marks(len(canvas), role == "rejected")
        allowed = np.arange(len(series.allowed)) == self._background
        if role in ("lesion", "beside"):
            marks = series.stored.pixels("marks")[slab] / np.float32(255)
        if role == "lesion":
            allowed = series.allowed if self._teaches_type else ~allowed
        elif role in ("beside", "rejected"):
            allowed = np.ones_like(allowed)
        sequence = series.entry.sequence if series.entry.sequence in SEQUENCES and series.is_head else ""
        layout = series.layout
        core = core_label(canvas, marks, sequence, layout.omits_swelling)
        holds_brain, below_top_mm = layout.holds_brain[slab], layout.below_top_mm[slab]
        return Example(canvas, marks, allowed, holds_brain, sequence, below_top_mm, is_from_volume=True, core=core)

    def _balanced(self) -> NDArray[np.float64]:
        """Within a role, each sequence of each site weighs as the root of its patients, so small sites count too."""
        strata: defaultdict[tuple[str, str | None, str | None], list[int]] = defaultdict(list)
        for index, (number, _) in enumerate(self._slabs):
            entry = self._series[number].entry
            strata[self._roles[index], entry.site, entry.sequence].append(index)
        weights = np.zeros(len(self))
        for (role, _, sequence), indices in strata.items():
            numbers = np.array([self._slabs[index][0] for index in indices])
            own = np.array([_RECUT_WEIGHT if self._series[number].is_recut else 1 for number in numbers])
            own = own / np.sqrt(np.bincount(numbers)[numbers])  # nor large lesions small ones
            patients = len({self._series[number].group for number in set(numbers.tolist())})
            weights[indices] = own / own.sum() * math.sqrt(patients)
            if (role, sequence) == ("clear", "t1c"):
                weights[indices] *= _CONTRAST_WEIGHT
        return weights


def _role(series: LabelledSeries, slab: int) -> str:
    if not series.is_head:
        return "rejected"
    shows_lesion = series.layout.shows_lesion[slab]
    if math.isnan(shows_lesion):
        return "beside"
    if shows_lesion:
        return "lesion"
    return "clear" if series.has_lesion else "healthy"
