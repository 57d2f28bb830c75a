"""A series as one model sees it: slab by slab, or slice by slice."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from bt_runtime.model import ModelInfo
from bt_runtime.preprocess.slabs import Slabs, into_slabs
from bt_runtime.preprocess.slicing import Stack, cut
from bt_runtime.preprocess.window import Crop, fit_slice
from bt_runtime.scans.volume import Volume


class Prepared(NamedTuple):
    """The model answers for each of its parts, which are slabs or single slices."""

    volume: Volume
    stack: Stack
    slabs: Slabs | None  # None for a lone slice
    is_by_slab: bool

    @property
    def parts(self) -> list[range]:
        """For each, the stack's slices in it."""
        if self.slabs and self.is_by_slab:
            return self.slabs.members
        return [range(index, index + 1) for index in range(len(self.stack.slices))]

    @property
    def shown_parts(self) -> list[int]:
        """Those that are not known to be blank."""
        if self.slabs and self.is_by_slab:
            return np.flatnonzero(self.slabs.has_tissue).tolist()
        return list(range(len(self.stack.slices)))

    @property
    def is_cut_as_stored(self) -> bool:
        """Whether the stack's slices are those of the DICOM files, and not cut across them."""
        return self.stack.axis == 2

    def image(self, part: int, size: int) -> tuple[NDArray[np.uint8], Crop] | None:
        """A square of bytes, and what it shows of the upright slice. None if the part is blank."""
        if not (self.slabs and self.is_by_slab):
            return fit_slice(self.stack.slices[part], size, self.stack.view.aspect)
        if not (self.slabs.crop and self.slabs.has_tissue[part]):
            return None
        return self.slabs.image(part, size), self.slabs.crop


def prepare(volume: Volume, info: ModelInfo) -> Prepared:
    """Slabs are measured for any model, since they also show how much of the head is there."""
    stack = cut(volume)
    if len(stack.slices) == 1:
        return Prepared(volume, stack, None, is_by_slab=False)
    return Prepared(volume, stack, into_slabs(stack), info.preparation == "series")
