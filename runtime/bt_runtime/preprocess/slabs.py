"""Prepare a series as a whole: thin slices averaged into slabs, and one window and one crop for them all.

Training and inference both call this; changing it changes the model format. Each step is a mean, a rank or a
resampling, so a graph can hold them too.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from bt_runtime.preprocess.slicing import Stack
from bt_runtime.preprocess.window import (
    MIN_TISSUE_POINTS,
    SURVEY_SIDE,
    Crop,
    Window,
    for_opencv,
    head_crop,
    measure_window,
    squared,
    survey,
)
from bt_runtime.scans.geometry import GAP_STEPS, usual_step_mm

LEAST_SLAB_MM = 2.9  # no usual step divides it, so rounding can't change how many slices make a slab
CROP_DEPTH_MM = 121  # an axial series is cropped by this much of its top: lower down, shoulders would widen the crop
ASSUMED_STEP_MM, ASSUMED_CROP_MM = 5.0, 200.0  # what the model is told of a series that was not measured
MOST_MISSING_SLABS = 8  # stand for a gap of any length


@dataclass(frozen=True)
class Slabs:
    """The slabs of a stack, evenly spaced from its first slice on. Those in a gap are empty."""

    stack: Stack
    members: list[range]  # for each slab, the stack's slices in it
    step_mm: float
    pixels: list[NDArray[Any] | None]
    points: NDArray[np.float32]  # the survey of each slab
    window: Window
    tissue: NDArray[np.uint8]  # 1 for the points that are tissue
    crop: Crop | None  # None if the whole series is blank

    @cached_property
    def has_tissue(self) -> NDArray[np.bool_]:
        """For each slab, whether there is anything to show the model."""
        return _has_tissue(self.tissue)

    @property
    def crop_mm(self) -> float:
        """The side of the crop."""
        assert self.crop
        return self.crop.width * self.stack.pixel_mm if self.stack.pixel_mm else ASSUMED_CROP_MM

    def image(self, slab: int, size: int) -> NDArray[np.uint8]:
        """The model's input for a slab that has tissue."""
        pixels = self.pixels[slab]
        assert self.crop and pixels is not None
        return squared(self.window.to_bytes(pixels), self.crop, size)

    def marked_share(self, marks: NDArray[np.bool_], slab: int, size: int) -> NDArray[np.uint8]:
        """How much of each pixel of `image` is marked, from 0 to 255. `marks` has the shape of the stack's slices."""
        assert self.crop
        members = self.members[slab]
        share = marks[members.start : members.stop].mean(axis=0, dtype=np.float32)
        return squared(Window(0, 1).to_bytes(for_opencv(share)), self.crop, size)


def into_slabs(stack: Stack) -> Slabs:
    """Average the slices of a stack, and measure their window and their crop."""
    step_mm = usual_step_mm(stack.positions_mm) or ASSUMED_STEP_MM
    thickness = math.ceil(LEAST_SLAB_MM / step_mm)
    members = list(_members(stack, step_mm, thickness))
    slices = _one_after_another(stack.slices)
    pixels = [_mean(slices[one.start : one.stop]) if one else None for one in members]

    present = np.array([slab is not None for slab in pixels])
    points = np.empty((len(pixels), SURVEY_SIDE, SURVEY_SIDE), np.float32)
    for number, slab in enumerate(pixels):
        if slab is not None:
            points[number] = survey(slab)
    window = measure_window(points if present.all() else points[present])
    points[~present] = window.black
    tissue = np.array([window.tissue(slab) for slab in points])

    slab_mm = thickness * step_mm
    crop = _crop(stack, tissue, slab_mm) if window.white > window.black else None
    return Slabs(stack, members, slab_mm, pixels, points, window, tissue if crop else np.zeros_like(tissue), crop)


def _members(stack: Stack, step_mm: float, thickness: int) -> Iterator[range]:
    """No slab reaches across a gap."""
    steps_mm = np.diff(stack.positions_mm or ())
    after_gaps = (np.flatnonzero(steps_mm > GAP_STEPS * step_mm) + 1).tolist()
    for start, stop in zip([0, *after_gaps], [*after_gaps, len(stack.slices)], strict=True):
        if start:
            missing = math.ceil((steps_mm[start - 1] / step_mm - 1) / thickness)
            yield from [range(0)] * min(missing, MOST_MISSING_SLABS)
        for first in range(start, stop, thickness):
            yield range(first, min(first + thickness, stop))


def _one_after_another(slices: NDArray[Any]) -> NDArray[Any]:
    """A copy, if the slices are interleaved in memory: reading each alone would go through the whole volume."""
    between_slices, between_rows, between_columns = np.abs(slices.strides)
    if between_slices >= min(between_rows, between_columns):
        return slices
    copy = np.empty(slices.shape, slices.dtype)
    axis = 1 if between_rows > between_columns else 2
    for source, target in zip(np.moveaxis(slices, axis, 0), np.moveaxis(copy, axis, 0), strict=True):
        target[:] = source  # one section at a time, which fits the cache
    return copy


def _mean(slices: NDArray[Any]) -> NDArray[Any]:
    """Slice by slice, and as the pixels lie in memory: `mean` takes up to six times as long across a stored volume."""
    if len(slices) == 1:
        return for_opencv(slices[0])
    rows, columns = (slice(None, None, -1 if stride < 0 else 1) for stride in slices.strides[1:])
    first, *others = slices[:, rows, columns]
    total = first.astype(np.float32)
    for other in others:
        np.add(total, other, out=total, dtype=np.float32)
    total /= len(slices)
    return for_opencv(total[rows, columns])


def _has_tissue(tissue: NDArray[np.uint8]) -> NDArray[np.bool_]:
    return np.array([np.count_nonzero(slab) >= MIN_TISSUE_POINTS for slab in tissue])


def _crop(stack: Stack, tissue: NDArray[np.uint8], slab_mm: float) -> Crop | None:
    filled = np.flatnonzero(_has_tissue(tissue))
    if not filled.size:
        return None
    if stack.plane == "axial":
        filled = filled[(filled[-1] - filled) * slab_mm < CROP_DEPTH_MM]
    area = cv2.integral(tissue[filled].sum(axis=0, dtype=np.float32))
    return head_crop(area, stack.slices.shape[1:], stack.view.aspect)
