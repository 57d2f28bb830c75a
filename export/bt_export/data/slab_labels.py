"""Prepare a volume as the runtime does, and say for each slab what it shows, from its mask and the head's shape."""

import math
from collections.abc import Iterator
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from bt_export.data.cache import Cut, Layout
from bt_export.data.masks import lesion_in
from bt_runtime.preprocess import Slabs, cut, into_slabs
from bt_runtime.scans import Volume

_RECUT_MM = 2.5  # thicker slices reformat to a smear
_WHOLE_HEAD_MM = 100
# A slab with less of a lesion may not show it, or show what looks like a plaque. A core is plainer.
_SLIVER_MM2, _CORE_SLIVER_MM2 = 180, 100
_NEAR_MM = 8  # masks are drawn slice by slice, so a lesion may show this far past its mask
_BRAIN_DEPTH_MM, _NECK_DEPTH_MM = 155, 185  # below the top of the head
_LEAST_AREA = {"axial": 0.15, "other": 0.35}  # of the largest slab's: a smaller one may be only scalp, ear or nose


def labelled_cuts(
    volume: Volume, mask: Volume | None, group: str, sequence: str, is_head: bool, sides: tuple[int, int]
) -> Iterator[Cut]:
    """The runtime's own cut first, and then the other planes of a head with thin slices.

    `sides` are those of an image and of a canvas.
    """
    own = cut(volume).axis
    others = [axis for axis in range(3) if axis != own and is_head and _can_recut(volume)]
    for axis in (own, *others):
        slabs = into_slabs(cut(volume, axis))
        if not slabs.has_tissue.any():
            continue
        marks, shows_lesion, omits_swelling = None, np.zeros(len(slabs.members)), False
        if mask is not None:
            labels = cut(mask, axis).slices
            whole, lesion = labels != 0, lesion_in(labels, sequence)
            omits_swelling = not np.array_equal(whole, lesion)
            marks, shows_lesion = _marks(slabs, whole, lesion if omits_swelling else None, sides[1])
        below_top_mm, holds_brain = _anatomy(slabs)
        holds_brain[shows_lesion == 1] = 1
        layout = Layout(
            group=group,
            plane=slabs.stack.plane,
            is_recut=axis != own,
            step_mm=float(slabs.step_mm),
            crop_mm=float(slabs.crop_mm),
            has_tissue=slabs.has_tissue.tolist(),
            holds_brain=(holds_brain if is_head else np.zeros_like(holds_brain)).tolist(),
            shows_lesion=shows_lesion.tolist(),
            below_top_mm=below_top_mm.tolist(),
            omits_swelling=omits_swelling,
        )
        yield Cut(layout, _images(slabs, sides[0]), _images(slabs, sides[1]), marks)


def _can_recut(volume: Volume) -> bool:
    if volume.affine is None or not volume.is_measured:
        return False
    spacing_mm = np.linalg.norm(volume.affine[:3, :3], axis=0)
    return bool(spacing_mm.max() <= _RECUT_MM and (spacing_mm * volume.voxels.shape).min() > _WHOLE_HEAD_MM)


def _images(slabs: Slabs, side: int) -> NDArray[np.uint8]:
    images = np.zeros((len(slabs.members), side, side), np.uint8)
    for slab in np.flatnonzero(slabs.has_tissue).tolist():
        images[slab] = slabs.image(slab, side)
    return images


def _shares(slabs: Slabs, marked: NDArray[np.bool_], side: int) -> NDArray[np.uint8]:
    shares = np.zeros((len(slabs.members), side, side), np.uint8)
    for slab in np.flatnonzero(slabs.has_tissue).tolist():
        shares[slab] = slabs.marked_share(marked, slab, side)
    return shares


def _marks(
    slabs: Slabs, marked: NDArray[np.bool_], core: NDArray[np.bool_] | None, side: int
) -> tuple[NDArray[np.uint8], NDArray[Any]]:
    """The marks of each slab, and whether it shows the lesion."""
    whole = _shares(slabs, marked, side)
    surely = whole if core is None else _shares(slabs, core, side)
    sliver_mm2 = _SLIVER_MM2 if core is None else _CORE_SLIVER_MM2
    area_mm2 = surely.sum(axis=(1, 2)) / 255 * (slabs.crop_mm / side) ** 2
    is_shown = area_mm2 >= min(sliver_mm2, max(area_mm2.max() / 2, 1))
    marks = np.stack([surely, surely], axis=-1)
    shows_lesion = is_shown.astype(float)

    reach = max(1, round(_NEAR_MM / slabs.step_mm))
    widening = np.ones((2 * math.ceil(side / 50) + 1,) * 2, np.uint8)
    for slab in np.flatnonzero(~is_shown).tolist():
        near = whole[max(0, slab - reach) : slab + reach + 1].max(axis=0)
        if near.any():
            marks[slab, ..., 0] = 0
            marks[slab, ..., 1] = 255 * cv2.dilate((near > 0).view(np.uint8), widening)
            shows_lesion[slab] = math.nan
    return marks, shows_lesion


def _anatomy(slabs: Slabs) -> tuple[NDArray[Any], NDArray[Any]]:
    """How far each slab lies below the top of the head, and whether it holds brain. Only the neck surely doesn't."""
    area = slabs.tissue.sum(axis=(1, 2))
    if slabs.stack.plane != "axial":
        return np.full(len(area), math.nan), np.where(area >= _LEAST_AREA["other"] * area.max(), 1, math.nan)
    is_large = area >= _LEAST_AREA["axial"] * area.max()
    below_top_mm = (np.flatnonzero(is_large)[-1] - np.arange(len(area))) * slabs.step_mm
    holds_brain = np.where(is_large & (below_top_mm < _BRAIN_DEPTH_MM), 1, math.nan)
    return below_top_mm, np.where(below_top_mm > _NECK_DEPTH_MM, 0, holds_brain)
