"""A run's batches. Each follows from the seed, its number and the last checkpoint, so resuming changes none."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import cv2
import numpy as np
import torch
from numpy.random import Generator
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import Dataset

from bt_export.data.dataset import Slices
from bt_export.data.series import LabelledSeries
from bt_export.networks.mask import MASK_STRIDE
from bt_export.recipes.tables import SEQUENCES, Augmentation, Recipe
from bt_export.training.augment import effects
from bt_export.training.augment.marks import box_of, even_marks
from bt_export.training.augment.outliers import coarse_scan, limb, outlier
from bt_export.training.edits import BRIGHT_PLAQUES, Editor
from bt_export.training.examples import Example, SlabPool, slice_example
from bt_export.training.schedule import image_scale
from bt_runtime.filters import filtered

UNKNOWN = -1
_OUTLIER = -1
_NONE = Augmentation()
_SIZE_STEP = 32
_RARE_REPEATS = 4  # of tumour-free slices in the sequences that few tumour-free series have
_OUTLIER_KINDS = (outlier, outlier, coarse_scan, limb)  # where there are series; otherwise only the first


class Batch(NamedTuple):
    """The examples of one step."""

    images: Tensor
    allowed: Tensor  # every class, for an outlier
    boxes: Tensor
    marks: Tensor  # (batch, side, side, 2), at the mask's stride
    cores: Tensor  # see `Example.core`
    holds_brain: Tensor
    is_vouched: Tensor
    sequences: Tensor  # an index into `SEQUENCES`, or UNKNOWN
    clear_slabs: Tensor  # for a slab that is shown without a lesion, its number; or UNKNOWN


class Batches(Dataset[Batch]):
    """Examples are numbered: the slices first, and then the slabs."""

    def __init__(
        self, slices: Slices, series: Sequence[LabelledSeries], recipe: Recipe, background: int | None, seed: int
    ) -> None:
        self._slices, self._recipe, self._background, self._seed = slices, recipe, background, seed
        self._slabs = SlabPool(series, background)
        self._typed_sequence = recipe.labels.typed_sequence if series else ""
        self.false_alarms = np.zeros(len(self._slabs), np.float32)
        self._order: tuple[int, NDArray[np.int64]] | None = None

        boxed = np.flatnonzero(~np.isnan(slices.boxes[:, 0]))
        donors = {name: rows + len(slices) for name, rows in self._slabs.donors.items()}
        self._editor = Editor(recipe.augmentation, background, self._example, boxed, donors)

        # Whole heads hold far more slices than they are worth, so each pass takes a fresh draw of them.
        schedule = recipe.schedule
        is_background = slices.allowed[:, background] if background is not None else np.zeros(len(slices), bool)
        is_pooled = slices.from_volume & is_background
        self._pool = np.flatnonzero(is_pooled & ~slices.from_series)
        always = np.flatnonzero(~is_pooled & ~slices.from_series)
        repeats = np.where(slices.allowed.sum(axis=1) > 1, schedule.untyped_repeats, 1)
        if series:
            repeats[is_background & np.isin(slices.sequences, BRIGHT_PLAQUES)] = _RARE_REPEATS
        self._always = np.repeat(always, repeats[always])
        self._drawn = min(len(self._pool), math.ceil(schedule.volume_slices * len(self._always)))
        self._drawn_slabs = schedule.slabs_per_series * sum(not one.is_recut for one in series)
        self._outliers = math.ceil(schedule.outliers * (len(self._always) + self._drawn_slabs))
        count = len(self._always) + self._drawn + self._drawn_slabs + self._outliers
        self._per_pass = max(1, count // schedule.batch_size)
        self.per_epoch = self._per_pass * schedule.passes

    def __len__(self) -> int:
        return self.per_epoch * self._recipe.schedule.epochs

    def __getitem__(self, step: int) -> Batch:
        which_pass, number = divmod(step, self._per_pass)
        rng, count = np.random.default_rng((self._seed, 1, step)), self._recipe.schedule.batch_size
        rows = self._pass_order(which_pass)[number * count : (number + 1) * count]
        examples = [self._augmented(rng, row, self._size(step)) for row in rows.tolist()]
        return Batch(*(torch.from_numpy(np.stack(column)) for column in zip(*examples, strict=True)))

    def renew_false_alarms(self, clear_slabs: NDArray[np.int64], probabilities: NDArray[np.float32]) -> None:
        """After an epoch, from each example's `Batch.clear_slabs` and how likely a lesion seemed in it."""
        is_clear = clear_slabs != UNKNOWN
        self.false_alarms[clear_slabs[is_clear]] = probabilities[is_clear]

    def _pass_order(self, which_pass: int) -> NDArray[np.int64]:
        if self._order is None or self._order[0] != which_pass:
            rng = np.random.default_rng((self._seed, 0, which_pass))
            rows = [self._always, rng.choice(self._pool, self._drawn, replace=False), np.full(self._outliers, _OUTLIER)]
            if self._drawn_slabs:
                rows.append(len(self._slices) + self._slabs.draw(rng, self._drawn_slabs, self.false_alarms))
            self._order = which_pass, rng.permutation(np.concatenate(rows))
        return self._order[1]

    def _size(self, step: int) -> int:
        """The mask kind starts on smaller images. The plain kind shrinks them itself, after its image steps."""
        network = self._recipe.network
        if network.kind != "mask":
            return network.size
        scale = image_scale(self._recipe.schedule, (step + 0.5) / len(self))
        return max(1, round(network.size * scale / _SIZE_STEP)) * _SIZE_STEP

    def _example(self, row: int) -> Example:
        if row >= len(self._slices):
            return self._slabs.example(row - len(self._slices))
        return slice_example(self._slices, row, self._background, self._typed_sequence)

    def _augmented(self, rng: Generator, row: int, size: int) -> tuple[Any, ...]:
        """One row of a `Batch`."""
        settings = _NONE if self._recipe.augmentation.copies else self._recipe.augmentation
        if row == _OUTLIER:
            example = self._outlier(rng, size)
            image, marks = example.canvas, example.marks
        else:
            example = self._editor.edited(rng, self._example(row))
            image, marks = effects.move(rng, example.canvas, example.marks, size, settings)
            if rng.random() < settings.bend:
                image, marks = effects.bend(rng, image, marks)
        if settings == _NONE and 0 <= row < len(self._slices) and size == self._recipe.network.size:
            grey = self._slices.images[row]
        else:
            grey = effects.vary_scanner(rng, effects.vary_light(rng, image, settings), settings.scanner_effects)
            grey = filtered(grey, self._recipe.enhancement.filters, self._recipe.network.height)
        is_clear_slab = row >= len(self._slices) and not example.marks.any()
        return (
            grey,
            example.allowed,
            box_of(marks).astype(np.float32),
            cv2.resize(marks, (size // MASK_STRIDE,) * 2, interpolation=cv2.INTER_AREA),
            np.float32(example.core if example.marks.any() else 0),
            np.float32(example.holds_brain),
            example.is_vouched or example.is_from_volume,
            SEQUENCES.index(example.sequence) if example.sequence else UNKNOWN,
            row - len(self._slices) if is_clear_slab else UNKNOWN,
        )

    def _outlier(self, rng: Generator, size: int) -> Example:
        scan = self._slices.canvases[rng.integers(len(self._slices))] / np.float32(255)
        make = _OUTLIER_KINDS[rng.integers(len(_OUTLIER_KINDS))] if self._drawn_slabs else outlier
        return Example(make(rng, scan, size), even_marks(size, 1), np.ones_like(self._slices.allowed[0]), 0.0)
