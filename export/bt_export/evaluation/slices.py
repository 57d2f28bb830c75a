"""The slices that stand for a series: in the search for copies, in pictures, and in the report's slow parts."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from bt_export.data.listing import Box
from bt_runtime.filters import filtered
from bt_runtime.fit import fit
from bt_runtime.model import ModelInfo
from bt_runtime.preprocess import Crop, Slabs, Stack, prepare
from bt_runtime.scans import Volume

THUMBNAIL_SIDE, PICTURE_SIDE = 96, 192
_LEAST_AREA = 0.6  # of the largest slab's


class Square(NamedTuple):
    """A slice in its window and crop."""

    grey: NDArray[np.uint8]
    box: Box | None  # the labelled one, in fractions of the square

    def model_input(self, info: ModelInfo) -> NDArray[np.uint8]:
        """For a square that `as_model_sees` gave."""
        return filtered(self.grey, info.filters, info.input_height)


def large_slices(slabs: Slabs) -> list[int]:
    """Those through the bulk of the head. Near its ends little is left but a ring, and two people's slices match."""
    areas = slabs.tissue.sum(axis=(1, 2))
    return [index for slab in np.flatnonzero(areas >= _LEAST_AREA * areas.max()) for index in slabs.members[slab]]


def thumbnails(volume: Volume, info: ModelInfo) -> NDArray[np.uint8]:
    """Of the large slices, prepared as this model's training data was."""
    prepared = prepare(volume, info)
    large = set(large_slices(prepared.slabs)) if prepared.slabs else {0}
    parts = [part for part, members in enumerate(prepared.parts) if large.intersection(members)]
    return np.array([found[0] for part in parts if (found := prepared.image(part, THUMBNAIL_SIDE))])


def on_its_own(stack: Stack, index: int, side: int, box: Box | None = None) -> Square | None:
    """One slice, as if it were a lone picture. None if it is blank."""
    return _square(fit(stack.slices[index], side, stack.view.aspect), stack, box)


def as_model_sees(volume: Volume, index: int, info: ModelInfo, box: Box | None = None) -> Square | None:
    """The slice or slab that holds this slice, before the model's filters. None if it is blank."""
    prepared = prepare(volume, info)
    part = next(part for part, members in enumerate(prepared.parts) if index in members)
    return _square(prepared.image(part, info.input_size), prepared.stack, box)


def _square(fitted: tuple[NDArray[np.uint8], Crop] | None, stack: Stack, box: Box | None) -> Square | None:
    if fitted is None:
        return None
    grey, crop = fitted
    if box is None:
        return Square(grey, None)
    in_pixels = tuple(np.multiply(box, stack.stored_shape[::-1] * 2))
    return Square(grey, crop.fractions(stack.view.box_to_upright(in_pixels, stack.stored_shape)))
