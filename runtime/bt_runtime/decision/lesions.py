"""From a series' tumour maps to its lesions in three dimensions, and to a mask in the scan's own geometry."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from bt_runtime.decision.results import MeasuredLesion
from bt_runtime.preprocess import Crop, Prepared
from bt_runtime.scans.geometry import usual_step_mm

MEASURING_SIDE = 160
CORE_ML = 0.5  # a lesion's probability is the mean of this much of its surest part, so specks rank low
CORE_CELLS = 4  # the same where the spacing is unknown
CLEAR_PEAK = 1.2  # times the level: maps that stay below this are outlined at half of their peak
BLEND_MM, MOST_BLEND = 1.1, 0.25  # each neighbouring slab weighs the first over their step, and at most the second
CONTRAST_SEQUENCE = "t1c"
SURE_CORE = 0.8  # with contrast agent, a core whose map reaches this is outlined in place of the whole abnormality


class Outline(NamedTuple):
    """The tumour is where the maps, interpolated, reach the level."""

    maps: NDArray[np.float32]  # one for each of the prepared parts, over the crop
    level: float
    crop: Crop
    is_core: bool = False  # whether the maps are of the part that takes up contrast agent


class _Piece(NamedTuple):
    """What one part shows of a lesion."""

    part: int
    inside: NDArray[np.bool_]
    values: NDArray[np.float32]


def outline_of(maps: NDArray[np.float32], cores: NDArray[np.float32] | None, level: float, crop: Crop) -> Outline:
    """For a scan that was found to hold a tumour. If its maps stay low, their strongest place still stands for it.

    `cores` are the maps of what takes up contrast agent, for a scan that has some.
    """
    if cores is not None and cores.max() >= SURE_CORE:
        return Outline(cores, level, crop, is_core=True)
    peak = float(maps.max())
    return Outline(maps, level if peak > CLEAR_PEAK * level else max(peak / 2, 1e-6), crop)


def blended(maps: NDArray[np.float32], is_judged: NDArray[np.bool_], step_mm: float) -> NDArray[np.float32]:
    """The network sees each slab alone, so its judged neighbours steady it. Slabs that were not judged become empty."""
    kept = np.where(is_judged[:, None, None], maps, np.float32(0))
    are_neighbours = (is_judged[1:] & is_judged[:-1])[:, None, None]
    flow = np.diff(kept, axis=0) * are_neighbours * np.float32(min(BLEND_MM / step_mm, MOST_BLEND))
    kept[:-1] += flow
    kept[1:] -= flow
    return kept


def measure(outline: Outline, prepared: Prepared) -> tuple[MeasuredLesion, ...]:
    """The most likely first."""
    is_measured = prepared.slabs is not None and prepared.stack.pixel_mm is not None
    side = MEASURING_SIDE if is_measured else outline.maps.shape[-1]
    lesions = [
        (_measured if is_measured else _unmeasured)(pieces, prepared, outline.crop)
        for pieces in _connected(outline, side)
    ]
    return tuple(sorted(lesions, key=lambda one: (-round(one.probability, 2), -(one.volume_ml or 0))))


def mask_voxels(outline: Outline | None, prepared: Prepared) -> NDArray[np.uint8]:
    """1 on the tumour, in the shape of the volume's voxels."""
    mask = np.zeros(prepared.stack.slices.shape, np.uint8)
    if outline:
        crop, side = outline.crop, outline.maps.shape[-1]
        step_x, step_y = crop.width / side, crop.height / side
        to_slice = np.array([[step_x, 0, crop.left + (step_x - 1) / 2], [0, step_y, crop.top + (step_y - 1) / 2]])
        for index, values in _slice_maps(outline.maps, prepared.parts):
            if values.max() >= outline.level:
                mask[index] = cv2.warpAffine(values, to_slice, mask.shape[:0:-1]) >= outline.level
    return prepared.stack.as_stored(mask)


def _slice_maps(maps: NDArray[np.float32], parts: list[range]) -> Iterator[tuple[int, NDArray[Any]]]:
    """A thin slice's map lies between those of its slab and of the nearer neighbour."""
    for part, members in enumerate(parts):
        for index in members:
            offset = (index - members.start + 0.5) / len(members) - 0.5
            other = part + (1 if offset > 0 else -1)
            weight = abs(offset) if 0 <= other < len(parts) and parts[other] else 0
            yield index, (1 - weight) * maps[part] + weight * maps[other] if weight else maps[part]


def _connected(outline: Outline, side: int) -> list[list[_Piece]]:
    """Pieces belong together if they overlap in neighbouring parts."""
    pieces: list[_Piece] = []
    owners: list[int] = []
    below: dict[int, tuple[NDArray[Any], int]] = {}  # by part: its labels, and the number of its first piece
    for part in np.flatnonzero(outline.maps.max(axis=(1, 2)) >= outline.level).tolist():
        values = cv2.resize(outline.maps[part], (side, side))
        count, labels = cv2.connectedComponents((values >= outline.level).view(np.uint8))
        below[part] = labels, len(pieces)
        for label in range(1, count):
            inside, number = labels == label, len(pieces)
            pieces.append(_Piece(part, inside, values[inside]))
            owners.append(number)
            if part - 1 in below:
                earlier, first = below[part - 1]
                touched = {owners[first + other - 1] for other in np.bincount(earlier[inside]).nonzero()[0] if other}
                owners = [number if owner in touched else owner for owner in owners]
    lesions: defaultdict[int, list[_Piece]] = defaultdict(list)
    for owner, piece in zip(owners, pieces, strict=True):
        lesions[owner].append(piece)
    return list(lesions.values())


def _unmeasured(pieces: list[_Piece], prepared: Prepared, _crop: Crop) -> MeasuredLesion:
    slice_index = _key_slice(pieces, prepared) if prepared.slabs else None
    return MeasuredLesion(_probability(pieces, CORE_CELLS), None, None, None, slice_index)


def _measured(pieces: list[_Piece], prepared: Prepared, crop: Crop) -> MeasuredLesion:
    assert prepared.slabs
    parts, step_mm = prepared.parts, usual_step_mm(prepared.stack.positions_mm) or 0
    pixel_mm = prepared.slabs.crop_mm / MEASURING_SIDE
    slice_pixel_ml = pixel_mm**2 * step_mm / 1000
    volumes_ml, centres, corners = [], [], []
    for piece in pieces:
        members, inside = parts[piece.part], piece.inside.view(np.uint8)
        middle, moments = (members.start + members.stop - 1) / 2, cv2.moments(inside)
        volumes_ml.append(len(piece.values) * len(members) * slice_pixel_ml)
        centres.append((moments["m10"] / moments["m00"], moments["m01"] / moments["m00"], middle))
        (edge,), _ = cv2.findContours(inside, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
        corners += [(x, y, middle) for x, y in cv2.convexHull(edge)[:, 0].tolist()]
    centres_mm, corners_mm = np.split(_in_patient(np.array(centres + corners), prepared, crop), [len(centres)])
    # The corners are the centres of pixels, which reach half a pixel further.
    diameter_mm = _longest_distance(corners_mm) + pixel_mm
    return MeasuredLesion(
        probability=_probability(pieces, round(CORE_ML / (slice_pixel_ml * len(parts[0])))),
        volume_ml=round(sum(volumes_ml), 3),
        diameter_mm=round(diameter_mm, 1),
        centre_mm=tuple(np.average(centres_mm, axis=0, weights=volumes_ml).round(1).tolist()),
        slice_index=_key_slice(pieces, prepared),
    )


def _longest_distance(points: NDArray[Any]) -> float:
    """Only points far from the middle can be its ends, so the others are not compared."""
    points = points - points.mean(axis=0)
    radii = np.linalg.norm(points, axis=1)
    at_least = np.linalg.norm(points - points[radii.argmax()], axis=1).max()
    ends = points[radii + radii.max() >= 0.999 * at_least]  # with room for rounding
    squares = (ends**2).sum(axis=1)
    return float(np.sqrt((squares[:, None] + squares - 2 * ends @ ends.T).max().clip(0)))


def _in_patient(points: NDArray[Any], prepared: Prepared, crop: Crop) -> NDArray[Any]:
    """Points (x, y, slice), with x and y on the measuring grid, in millimetres of the patient frame."""
    volume, stack = prepared.volume, prepared.stack
    assert volume.affine is not None
    x, y = ((points[:, :2] + 0.5) / MEASURING_SIDE * (crop.width, crop.height) + (crop.left, crop.top)).T
    voxels = np.column_stack(stack.voxel(points[:, 2], x, y))
    if (places := volume.places()) is not None:
        voxels[:, 2] = np.interp(voxels[:, 2], np.arange(len(places)), places)
    return np.asarray(voxels @ volume.affine[:3, :3].T + volume.affine[:3, 3])


def _probability(pieces: list[_Piece], count: int) -> float:
    values = np.sort(np.concatenate([piece.values for piece in pieces]))
    return round(float(values[-max(count, 1) :].mean()), 4)


def _key_slice(pieces: list[_Piece], prepared: Prepared) -> int:
    members = prepared.parts[max(pieces, key=lambda piece: piece.values.sum()).part]
    return members[len(members) // 2]
