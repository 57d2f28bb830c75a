"""A run's batches. Each depends on the seed and its number alone, so a resumed run repeats an unbroken one."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.random import Generator
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import Dataset

from bt_export.data.dataset import Slices
from bt_export.recipes.tables import Augmentation, Recipe
from bt_export.training.augment import contrast, effects, lesions
from bt_export.training.augment.outliers import outlier
from bt_runtime.filters import filtered

_OUTLIER = -1
_NO_BOX = np.full(4, np.nan)
_NONE = Augmentation()


class Batch(NamedTuple):
    images: Tensor
    allowed: Tensor  # every class, for an outlier
    boxes: Tensor
    holds_brain: Tensor


class Batches(Dataset[Batch]):
    def __init__(self, slices: Slices, recipe: Recipe, background: int | None, seed: int) -> None:
        self._slices, self._recipe, self._background, self._seed = slices, recipe, background, seed
        self._donors = np.flatnonzero(~np.isnan(slices.boxes[:, 0]) & (background is not None))
        # Whole heads hold far more slices than they are worth, so an epoch takes a fresh draw of them.
        is_background = slices.allowed[:, background] if background is not None else np.zeros(len(slices), bool)
        self._pool, self._always = (np.flatnonzero((slices.from_volume & is_background) == v) for v in (True, False))
        is_untyped = slices.allowed[self._always].sum(axis=1) > 1
        self._always = np.repeat(self._always, np.where(is_untyped, recipe.schedule.untyped_repeats, 1))
        self._drawn = min(len(self._pool), math.ceil(recipe.schedule.volume_slices * len(self._always)))
        self._outliers = math.ceil(recipe.schedule.outliers * len(self._always))
        self.per_epoch = max(1, (len(self._always) + self._drawn + self._outliers) // recipe.schedule.batch_size)

    def __len__(self) -> int:
        return self.per_epoch * self._recipe.schedule.epochs

    def __getitem__(self, step: int) -> Batch:
        epoch, number = divmod(step, self.per_epoch)
        rng = np.random.default_rng((self._seed, 0, epoch))
        drawn = rng.choice(self._pool, self._drawn, replace=False)
        order = rng.permutation(np.concatenate([self._always, drawn, np.full(self._outliers, _OUTLIER)]))
        rng, size = np.random.default_rng((self._seed, 1, step)), self._recipe.schedule.batch_size
        examples = [self._example(rng, row) for row in order[number * size : (number + 1) * size]]
        images, allowed, boxes, holds_brain = (torch.from_numpy(np.stack(c)) for c in zip(*examples, strict=True))
        return Batch(images, allowed, boxes.float(), holds_brain.float())

    def _example(self, rng: Generator, row: int) -> tuple[Any, ...]:
        settings, size = self._recipe.augmentation, self._recipe.network.size
        if row != _OUTLIER and settings == _NONE:
            slices = self._slices
            return slices.images[row], slices.allowed[row], slices.boxes[row], slices.holds_brain[row]
        if row == _OUTLIER:
            image = outlier(rng, self._canvas(int(rng.integers(len(self._slices)))), size)
            allowed, box, holds_brain = np.ones_like(self._slices.allowed[0]), _NO_BOX, 0.0
        else:
            canvas, allowed, box = self._edited(rng, row)
            if rng.random() < settings.bend:
                canvas, box = effects.bend(rng, canvas, box)
            image, box = effects.move(rng, canvas, box, size, settings)
            holds_brain = self._slices.holds_brain[row]
        grey = effects.vary_scanner(rng, effects.vary_light(rng, image, settings), settings.scanner_effects)
        return filtered(grey, self._recipe.enhancement.filters, self._recipe.network.height), allowed, box, holds_brain

    def _edited(self, rng: Generator, row: int) -> tuple[effects.Image, NDArray[np.bool_], effects.Box]:
        canvas, allowed, box = self._canvas(row), self._slices.allowed[row], self._slices.boxes[row]
        if self._background is None or not len(self._donors):
            return canvas, allowed, box
        settings, is_control = self._recipe.augmentation, rng.random() < 0.4
        healthy = np.arange(len(allowed)) == self._background
        if allowed[self._background]:
            if rng.random() < settings.restyle * (1 if self._slices.from_volume[row] else 0.5):
                canvas = contrast.restyle(rng, canvas)
            if self._slices.holds_brain[row] == 1 and rng.random() < settings.paste_lesion / 0.6:
                donor = rng.choice(self._donors)
                if pasted := lesions.paste(rng, canvas, self._canvas(donor), self._slices.boxes[donor], is_control):
                    return (pasted[0], allowed, box) if is_control else (pasted[0], ~healthy, pasted[1])
        elif not np.isnan(box[0]) and rng.random() < settings.paint_out / 0.6:
            painted = lesions.paint_out(rng, canvas, box, is_control)
            if painted is not None:
                return (painted, allowed, box) if is_control else (painted, healthy, _NO_BOX)
        return canvas, allowed, box

    def _canvas(self, row: int) -> effects.Image:
        return np.asarray(self._slices.canvases[row] / np.float32(255))
