"""`bt_runtime.decision.lesions` in tensor operators. Only the most likely lesion is measured in full."""

from typing import NamedTuple

import numpy as np

from bt_export.graph.firmware.answers import NONE, Seen
from bt_export.graph.firmware.arrays import (
    arange,
    clip,
    concatenate,
    diff,
    either,
    flatnonzero,
    full,
    largest,
    maximum,
    minimum,
    rounded,
    scattered,
    sqrt,
    where,
    whole,
)
from bt_export.graph.firmware.components import Strokes, strokes_of
from bt_export.graph.firmware.slabs import Slabs
from bt_export.graph.firmware.tracing import Tensor, branch, folded, loop, operator, tensor, vector
from bt_runtime.decision import lesions as host
from bt_runtime.model import CORE_MAP, EARLIER, LEAST_KEPT_SHARE, TUMOUR_MAP, ModelInfo

_POINTS_AT_ONCE = 128  # bounds the memory that the search for the longest distance takes


class MainLesion(NamedTuple):
    """Its size and its centre are NaN for a lone slice."""

    lesion_count: Tensor
    lesion_probability: Tensor
    lesion_volume_ml: Tensor
    lesion_diameter_mm: Tensor
    lesion_centre_mm: Tensor
    lesion_slice: Tensor  # of the caller's slices


def no_lesion() -> MainLesion:
    return MainLesion(tensor(0), tensor(np.nan), tensor(np.nan), tensor(np.nan), full(3, np.nan), tensor(NONE))


def main_lesion(info: ModelInfo, slabs: Slabs, seen: Seen, sequence: Tensor) -> MainLesion:
    """For a scan that was found to hold a tumour."""
    maps, level = _outline(info, slabs, seen, sequence)
    peaks = maps.max(1, 2)
    parts = flatnonzero(peaks >= minimum(level, peaks.max()))
    side = where(slabs.stack.count > 1, host.MEASURING_SIDE, maps.shape[2])
    fine = operator("Resize", maps[parts][None], None, None, vector(1, parts.size, side, side), mode="linear")[0]
    return branch(fine.max() >= level, lambda: _likeliest(strokes_of(fine, level, parts), slabs), no_lesion)


def _outline(info: ModelInfo, slabs: Slabs, seen: Seen, sequence: Tensor) -> tuple[Tensor, Tensor]:
    """The maps, and the level that the tumour reaches in them."""
    is_judged = seen.is_judged(info)
    maps = _blended(_unforgotten(seen, TUMOUR_MAP, info.mask_level), is_judged, slabs.step_mm)
    peak = maps.max().astype(np.float64)
    level = where(peak > host.CLEAR_PEAK * info.mask_level, info.mask_level, maximum(peak / 2, 1e-6))
    if CORE_MAP in seen.outputs and host.CONTRAST_SEQUENCE in info.sequences:
        cores = _blended(_unforgotten(seen, CORE_MAP, info.mask_level), is_judged, slabs.step_mm)
        is_core = sequence.equals(info.sequences.index(host.CONTRAST_SEQUENCE)) & (cores.max() >= host.SURE_CORE)
        maps, level = where(is_core, cores, maps), where(is_core, info.mask_level, level)
    return maps, level.astype(np.float32)


def _unforgotten(seen: Seen, name: str, level: float) -> Tensor:
    if EARLIER[name] not in seen.outputs:
        return seen.outputs[name]
    rounds = concatenate(seen.outputs[EARLIER[name]], seen.outputs[name][:, None], axis=1)

    def after(number: Tensor, chosen: Tensor) -> list[Tensor]:
        later, within = rounds[:, number + 1], chosen >= level
        kept, whole_count = ((within & (later >= level)).sum(), within.sum())
        return [where(kept.astype(np.float64) >= LEAST_KEPT_SHARE * whole_count.astype(np.float64), later, chosen)]

    return folded(rounds.shape[1] - 1, after, [rounds[:, 0]])[0]


def _blended(maps: Tensor, is_judged: Tensor, step_mm: Tensor) -> Tensor:
    kept = where(is_judged[:, None, None], maps, 0)
    weights = where(is_judged[1:] & is_judged[:-1], minimum(host.BLEND_MM / step_mm, host.MOST_BLEND), 0)
    flow = operator("Pad", diff(kept) * weights.astype(np.float32)[:, None, None], [1, 0, 0, 1, 0, 0])
    return kept + flow[1:] - flow[:-1]


def _likeliest(strokes: Strokes, slabs: Slabs) -> MainLesion:
    stack, sizes = slabs.stack, slabs.members.sizes
    pixel_mm = slabs.crop_mm / host.MEASURING_SIDE
    slice_pixel_ml = where(stack.count > 1, pixel_mm * pixel_mm * stack.step_mm / 1000, 0)
    core = where(stack.count > 1, whole(rounded(host.CORE_ML / (slice_pixel_ml * sizes[0]))), host.CORE_CELLS)
    voxels, lesion_of_pixel = strokes.length * sizes[strokes.part], strokes.lesion[strokes.of_pixel]
    lesions = flatnonzero(strokes.lesion.equals(arange(strokes.lesion.size)))

    def probability_of(number: Tensor) -> Tensor:
        values = strokes.values[lesion_of_pixel.equals(lesions[number])]
        surest = largest(values, clip(core, 1, values.size)).astype(np.float64)
        return rounded(surest.sum() / surest.size, 4)

    probabilities = loop(lesions.size, probability_of)
    volumes_ml = rounded(scattered(full(voxels.size, 0), strokes.lesion, voxels, "add")[lesions] * slice_pixel_ml, 3)
    ranks = rounded(probabilities, 2)
    best = where(ranks.equals(ranks.max()), volumes_ml, -1).argmax()
    unmeasured = no_lesion()._replace(lesion_count=lesions.size, lesion_probability=probabilities[best])

    is_its = strokes.lesion.equals(lesions[best])
    weights = voxels[is_its] / voxels[is_its].sum()
    middles = _voxels(strokes, is_its, (strokes.length - 1) / 2, slabs)
    centre_mm = weights @ stack.in_patient(middles)
    ends = concatenate(_voxels(strokes, is_its, tensor(0), slabs), _voxels(strokes, is_its, strokes.length - 1, slabs))
    measured = unmeasured._replace(
        lesion_volume_ml=volumes_ml[best],
        lesion_diameter_mm=rounded(_longest_distance(stack.in_patient(ends) - centre_mm) + pixel_mm, 1),
        lesion_centre_mm=rounded(centre_mm, 1),
    )
    key_slice = stack.given_slice(_key_slice(strokes, is_its, slabs), weights @ middles)
    return either(stack.count > 1, measured, unmeasured)._replace(lesion_slice=key_slice)


def _voxels(strokes: Strokes, chosen: Tensor, along: Tensor, slabs: Slabs) -> Tensor:
    """The volume's indices for a point of each chosen stroke, so many pixels from its start."""
    crop, part = slabs.crop, strokes.part[chosen]
    x = ((strokes.first_x + along)[chosen] + 0.5) / host.MEASURING_SIDE * crop.width + crop.left
    y = (strokes.y[chosen] + 0.5) / host.MEASURING_SIDE * crop.height + crop.top
    return slabs.stack.voxel(slabs.members.firsts[part] + (slabs.members.sizes[part] - 1) / 2, x, y)


def _longest_distance(points: Tensor) -> Tensor:
    """Between any two rows. A squared distance is the product of (p, |p|², 1) and (-2q, 1, |q|²)."""
    points = points.astype(np.float32)
    squares, ones = (points * points).sum(1)[:, None], full(points.shape[0], np.float32(1))[:, None]
    these = concatenate(points, squares, ones, axis=1)
    those = concatenate(-2 * points, ones, squares, axis=1).transpose()

    def longest_from(number: Tensor) -> Tensor:
        return (these[number * _POINTS_AT_ONCE : (number + 1) * _POINTS_AT_ONCE] @ those).max()

    longest = loop((points.shape[0] - 1) // _POINTS_AT_ONCE + 1, longest_from).max()
    return sqrt(maximum(longest, 0).astype(np.float64))


def _key_slice(strokes: Strokes, chosen: Tensor, slabs: Slabs) -> Tensor:
    """The middle of the slab that holds the lesion's strongest piece."""
    sums = scattered(full(chosen.size, 0.0), strokes.piece[strokes.of_pixel], strokes.values.astype(np.float64), "add")
    part = strokes.part[where(chosen, sums, -1).argmax()]
    return slabs.members.firsts[part] + slabs.members.sizes[part] // 2
