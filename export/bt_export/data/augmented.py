"""Enlarge a data set with fixed augmented copies before it is split, as the `vbm-cnn` paper does."""

from dataclasses import replace

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from bt_export.data.dataset import Slices
from bt_export.recipes.tables import Augmentation
from bt_export.training.augment import effects
from bt_export.training.augment.marks import even_marks
from bt_runtime.fit import fit

_MARGIN = 0.2  # of the crop, on each side, so that a turned or enlarged head is not cut


def with_copies(slices: Slices, settings: Augmentation, seed: int) -> Slices:
    """The slices, then `settings.copies` times as many copies, shared out so that the labels end up about as common.

    A copy has a source of its own, and its original's group and fold. So only a split by image parts the two.
    """
    if not settings.copies:
        return slices
    rng = np.random.default_rng((seed, 2))
    _, labels, counts = np.unique(slices.allowed, axis=0, return_inverse=True, return_counts=True)
    wanted = (1 + settings.copies) * len(slices) // len(counts)
    drawn = (
        np.resize(rng.permutation(np.flatnonzero(labels == label)), max(0, wanted - count))
        for label, count in enumerate(counts)
    )
    enlarged = slices[np.concatenate([np.arange(len(slices)), *drawn])]
    for row in range(len(slices), len(enlarged)):
        picture = _augmented(rng, enlarged.canvases[row], settings)
        for column in (enlarged.images, enlarged.canvases):
            if fitted := fit(picture, column.shape[1]):  # as if the copy were a file of its own
                column[row] = fitted[0]
        enlarged.sources[row] = f"{enlarged.sources[row]} (copy {row})"
    return replace(enlarged, boxes=np.full_like(enlarged.boxes, np.nan))


def _augmented(rng: Generator, canvas: NDArray[np.uint8], settings: Augmentation) -> NDArray[np.uint8]:
    padded = np.pad(canvas, round(_MARGIN * len(canvas))) / np.float32(255)
    moved, _ = effects.move(rng, padded, even_marks(1, 0), len(padded), settings)
    return effects.vary_scanner(rng, effects.vary_light(rng, moved, settings), settings.scanner_effects)
