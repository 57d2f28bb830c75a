"""`bt_runtime.preprocess.slabs` in tensor operators. A slab is averaged anew for its image, so that none is kept."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from bt_export.graph.firmware.arrays import (
    arange,
    ceil,
    concatenate,
    diff,
    flatnonzero,
    full,
    minimum,
    scattered,
    where,
    whole,
)
from bt_export.graph.firmware.resampling import Crop, Squaring
from bt_export.graph.firmware.slicing import Stack
from bt_export.graph.firmware.tracing import Tensor, branch, loop
from bt_export.graph.firmware.window import Window, head_crop, measure_window, survey_places
from bt_runtime.preprocess import slabs as host
from bt_runtime.preprocess import window as host_window
from bt_runtime.scans import geometry


class Parts(NamedTuple):
    """Slabs or single slices. Those in a gap have no slices."""

    firsts: Tensor
    sizes: Tensor
    of_slice: Tensor  # for each of the stack's slices, its part

    @property
    def length(self) -> Tensor:
        return self.sizes.size


@dataclass(frozen=True)
class Slabs:
    stack: Stack
    members: Parts
    step_mm: Tensor
    points: Tensor
    window: Window
    tissue: Tensor
    has_tissue: Tensor
    crop: Crop  # meaningless if no slab has tissue

    @property
    def crop_mm(self) -> Tensor:
        return self.crop.width * self.stack.pixel_mm

    def painter(self, size: int) -> Callable[[Tensor], Tensor]:
        """Gives the model's input for a slab that has tissue."""
        read, squared = self.stack.reader(), Squaring(self.crop, self.stack.rows, self.stack.columns, size)
        return lambda slab: squared(self.window.to_bytes(read(self.members.firsts[slab], self.members.sizes[slab])))


def single_slices(stack: Stack) -> Parts:
    return Parts(arange(stack.count), full(stack.count, 1), arange(stack.count))


def into_slabs(stack: Stack) -> Slabs:
    thickness = whole(ceil(host.LEAST_SLAB_MM / stack.step_mm))
    members = _members(stack, thickness)
    is_present = members.sizes > 0
    firsts, sizes = members.firsts[is_present], members.sizes[is_present]
    survey = stack.reader(survey_places(stack.rows), survey_places(stack.columns))
    surveyed = loop(firsts.size, lambda slab: survey(firsts[slab], sizes[slab])).transpose(0, 2, 1)
    window = measure_window(surveyed)

    def with_gaps() -> Tensor:
        return where(is_present[:, None, None], surveyed[is_present.cumsum() - 1], window.black.astype(np.float32))

    points = branch(is_present.all(), lambda: surveyed, with_gaps)
    tissue = window.tissue(points)
    has_tissue = (tissue.sum(1, 2) >= host_window.MIN_TISSUE_POINTS) & (window.white > window.black)

    slab_mm, numbers = thickness * stack.step_mm, arange(members.length)
    depths_mm = (where(has_tissue, numbers, 0).max() - numbers) * slab_mm
    is_counted = has_tissue & (~stack.is_axial | (depths_mm < host.CROP_DEPTH_MM))
    summed = is_counted.astype(np.float32) @ tissue.reshape(members.length, -1)
    crop = head_crop(summed.reshape(host_window.SURVEY_SIDE, -1), stack.rows, stack.columns, stack.view.aspect)
    return Slabs(stack, members, slab_mm, points, window, tissue, has_tissue, crop)


def follows_gap(stack: Stack) -> Tensor:
    """For each slice, whether others are missing before it."""
    return concatenate([False], diff(stack.positions_mm) > geometry.GAP_STEPS * stack.step_mm)


def _members(stack: Stack, thickness: Tensor) -> Parts:
    slices, is_after_gap = arange(stack.count), follows_gap(stack)
    starts_run = is_after_gap | slices.equals(0)
    starts_slab = ((slices - flatnonzero(starts_run)[starts_run.cumsum() - 1]) % thickness).equals(0)
    missing = ceil((concatenate([0.0], diff(stack.positions_mm)) / stack.step_mm - 1) / thickness)
    empty_before = where(is_after_gap, whole(minimum(missing, host.MOST_MISSING_SLABS)), 0)
    of_slice = (whole(starts_slab) + empty_before).cumsum() - 1
    sizes = scattered(full(of_slice[-1] + 1, 0), of_slice, full(stack.count, 1), "add")
    return Parts(sizes.cumsum() - sizes, sizes, of_slice)
