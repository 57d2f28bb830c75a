"""Whether a series shows the whole brain, all of it judged. Only such a series can be cleared.

The head's shape is taken from the survey of the slabs, so the answer is the same for any model and any format.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bt_runtime.preprocess import Slabs
from bt_runtime.preprocess.window import SURVEY_SIDE
from bt_runtime.reasons import Reason, ReasonCode
from bt_runtime.scans.geometry import usual_step_mm

LEAST_EXTENT_MM = 98
MOST_STEP_MM = 8.3
# Below the top of the head: down to where a series must reach, and where the lowest brain can be.
SKULL_BASE_MM, LOWEST_BRAIN_MM = 126, 150
CAP_MM = 45  # times the share of its widest section that a head's top slice has: about what is missing above it
# Shares of the head's widest section in the same plane:
MOST_AT_END, MOST_AT_NARROW_BOTTOM = 0.5, 0.3  # half is reached about 20 mm under the skin
SURELY_BRAIN, EDGE = 0.45, 0.02
END_MM = 4  # an end is as wide as its widest section this near to it, since a cut can fall within a slab
SKULL_MM = 16  # this near to the skin, scalp and bone make neighbouring sections differ
DARKEST_BRAIN = 0.25  # of the window. Sections are compared up to this level, or bright fat would decide
LEAST_CORRELATION = 0.4  # of neighbouring sections; noise and blanks have none


class _Head(NamedTuple):
    """The survey, with its first axis running down from the top of the head."""

    points: NDArray[np.float32]
    tissue: NDArray[np.uint8]
    areas: NDArray[Any]  # of the tissue at each height
    spacing_mm: tuple[float, ...]
    ends: tuple[tuple[str, str], ...]  # what each axis starts and stops at
    slab_axis: int


def why_not_whole(slabs: Slabs, is_judged: NDArray[np.bool_]) -> list[Reason]:
    """Nothing if the whole brain was seen. `is_judged` says for each of the stack's slices if the model answered."""
    stack = slabs.stack
    step_mm = usual_step_mm(stack.positions_mm)
    if not (stack.positions_mm and stack.pixel_mm and step_mm):
        return [Reason(ReasonCode.UNKNOWN_EXTENT, "its spacing is unknown, so it may not show the whole brain")]
    extent_mm = np.ptp(np.array(stack.positions_mm)[is_judged]) + step_mm
    if extent_mm < LEAST_EXTENT_MM or slabs.crop is None:
        return [Reason(ReasonCode.SHORT_EXTENT, f"it shows {extent_mm:.0f} mm of brain; clearing needs about 100")]
    if step_mm > MOST_STEP_MM:
        return [Reason(ReasonCode.UNSEEN_STRETCH, f"its slices are {step_mm:.3g} mm apart, enough to hide a tumour")]

    head = _upright_head(slabs)
    reasons = []
    if any(_has_break(head, axis) for axis in range(3)) or _has_unjudged(head, slabs, is_judged):
        reasons.append(Reason(ReasonCode.UNSEEN_STRETCH, "a stretch inside the head is blank or could not be judged"))
    if ends := list(_cut_ends(head)):
        reasons.append(Reason(ReasonCode.CUT_OFF, f"it ends inside the brain, at the {' and the '.join(ends)}"))
    return reasons


def _upright_head(slabs: Slabs) -> _Head:
    stack = slabs.stack
    assert stack.pixel_mm
    rows, columns = stack.slices.shape[1:]
    row_mm, column_mm = (stack.pixel_mm * side / SURVEY_SIDE for side in (rows * stack.view.aspect, columns))
    height, depth, width = ("top", "bottom"), ("front", "back"), ("right", "left")
    black, white = slabs.window
    points = slabs.points.clip(black, black + DARKEST_BRAIN * (white - black))
    if stack.plane == "axial":
        spacing_mm, tissue = (slabs.step_mm, row_mm, column_mm), slabs.tissue[::-1]
        return _Head(points[::-1], tissue, _areas(tissue, 0), spacing_mm, (height, depth, width), 0)
    ends = (height, depth, width) if stack.plane == "coronal" else (height, width, depth)
    points, tissue = points.swapaxes(0, 1), slabs.tissue.swapaxes(0, 1)
    return _Head(points, tissue, _areas(tissue, 0), (row_mm, slabs.step_mm, column_mm), ends, 1)


def _areas(tissue: NDArray[np.uint8], axis: int) -> NDArray[Any]:
    """Of each section across an axis. Whole rows are added first, and in 16 bits, which is several times as fast."""
    first, second = (other for other in range(3) if other != axis)
    return np.asarray(tissue.sum(axis=first, dtype=np.uint16).sum(axis=second - 1))


def _heights(head: _Head, depth_mm: float) -> slice:
    """The sections from the top of the head to this far below it."""
    top = int(np.argmax(head.areas > EDGE * head.areas.max()))
    return slice(top, top + round(depth_mm / head.spacing_mm[0]))


def _shares(head: _Head, axis: int, depth_mm: float = LOWEST_BRAIN_MM) -> NDArray[Any]:
    """Each section's area across an axis, as a share of the widest. The neck and the shoulders are left out."""
    heights = _heights(head, depth_mm)
    if axis == 0:
        areas = np.concatenate([np.zeros(heights.start), head.areas[heights]])
    else:
        areas = _areas(head.tissue[heights], axis)
    return np.asarray(areas / max(areas.max(), 1))


def _inner(shares: NDArray[Any], least: float) -> slice:
    """From the first section with this share to the last."""
    reached = np.flatnonzero(shares >= least)
    return slice(reached[0], reached[-1] + 1) if reached.size else slice(0, 0)


def _cut_ends(head: _Head) -> Iterator[str]:
    for axis, (first_end, last_end) in enumerate(head.ends):
        shares = _shares(head, axis)
        shares = shares[_inner(shares, EDGE)]
        near = max(1, round(END_MM / head.spacing_mm[axis]))
        first, last = shares[:near].max(initial=0), shares[-near:].max(initial=0)
        if first > MOST_AT_END:
            yield first_end
        if axis:
            is_cut = last > MOST_AT_END
        else:  # a head doesn't narrow at the bottom, unless its skull was stripped
            reach_mm = CAP_MM * min(first, MOST_AT_END) + len(shares) * head.spacing_mm[0]
            is_cut = last > MOST_AT_NARROW_BOTTOM and reach_mm < SKULL_BASE_MM
        if is_cut:
            yield last_end


def _has_break(head: _Head, axis: int) -> bool:
    """Whether any two neighbouring sections through the brain have nothing in common."""
    points = head.points if axis == 0 else head.points[_heights(head, LOWEST_BRAIN_MM)]
    shares = _shares(head, axis)
    brain, whole, skull = _inner(shares, SURELY_BRAIN), _inner(shares, EDGE), round(SKULL_MM / head.spacing_mm[axis])
    start, stop = max(brain.start, whole.start + skull), min(brain.stop, whole.stop - (skull if axis else 0))
    sections = np.moveaxis(points, axis, 0)[start : max(start, stop), :, ::2]
    if len(sections) < 2:
        return True
    values = sections.reshape(len(sections), -1).astype(np.float64)
    values -= values.mean(axis=1, keepdims=True)
    lengths = np.sqrt(np.einsum("ij,ij->i", values, values))
    products = np.einsum("ij,ij->i", values[1:], values[:-1])
    return bool((products <= LEAST_CORRELATION * lengths[1:] * lengths[:-1]).any())


def _has_unjudged(head: _Head, slabs: Slabs, is_judged: NDArray[np.bool_]) -> bool:
    """Whether the model declined most of any slab that surely holds brain."""
    members = slabs.members[::-1] if head.slab_axis == 0 else slabs.members
    inner = members[_inner(_shares(head, head.slab_axis, SKULL_BASE_MM), SURELY_BRAIN)]
    return any(2 * is_judged[slab.start : slab.stop].sum() <= len(slab) for slab in inner)
