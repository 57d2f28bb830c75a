"""`bt_runtime.decision.coverage` in tensor operators."""

from typing import NamedTuple

import numpy as np

from bt_export.graph.firmware.answers import bit, reason
from bt_export.graph.firmware.arrays import (
    arange,
    clip,
    concatenate,
    full,
    highest,
    maximum,
    minimum,
    rounded,
    scattered,
    sqrt,
    where,
    whole,
)
from bt_export.graph.firmware.slabs import Slabs
from bt_export.graph.firmware.tracing import Tensor, branch, vector
from bt_runtime import ReasonCode
from bt_runtime.decision import coverage as host
from bt_runtime.preprocess import window


class _Head(NamedTuple):
    """The survey, with its first axis running down from the top of the head."""

    points: Tensor
    tissue: Tensor
    spacing_mm: Tensor


def why_not_whole(slabs: Slabs, is_judged: Tensor) -> Tensor:
    """The reasons' bits. `is_judged` says for each of the stack's slices if the model answered."""
    stack = slabs.stack
    lowest_mm = where(is_judged, stack.positions_mm, np.inf).min()
    extent_mm = where(is_judged, stack.positions_mm, -np.inf).max() - lowest_mm + stack.step_mm
    is_short = (extent_mm < host.LEAST_EXTENT_MM) | ~slabs.has_tissue.any()
    if_long = where(stack.step_mm > host.MOST_STEP_MM, bit(ReasonCode.UNSEEN_STRETCH), _by_shape(slabs, is_judged))
    return where(is_short, bit(ReasonCode.SHORT_EXTENT), if_long)


def _by_shape(slabs: Slabs, is_judged: Tensor) -> Tensor:
    head = _upright_head(slabs)
    areas = head.tissue.sum(1, 2).astype(np.float64)
    top = (areas > host.EDGE * areas.max()).argmax()
    heights = _heights(head, top, host.LOWEST_BRAIN_MM)
    is_unseen, is_cut = _has_unjudged(head, top, slabs, is_judged), []
    for axis in range(3):
        shares = _shares(head, axis, heights)
        is_unseen |= _has_break(head, axis, heights, shares)
        is_cut.append(_has_cut_end(head, axis, shares))
    return reason(ReasonCode.UNSEEN_STRETCH, is_unseen) + reason(ReasonCode.CUT_OFF, vector(*is_cut).any())


def _upright_head(slabs: Slabs) -> _Head:
    stack = slabs.stack
    sides = stack.rows * stack.view.aspect, stack.columns
    row_mm, column_mm = (stack.pixel_mm * side / window.SURVEY_SIDE for side in sides)
    points = clip(slabs.points, slabs.window.black, slabs.window.level(host.DARKEST_BRAIN))
    downward, swapped = arange(slabs.members.length)[::-1], (1, 0, 2)
    return branch(
        stack.is_axial,
        lambda: _Head(points[downward], slabs.tissue[downward], vector(slabs.step_mm, row_mm, column_mm)),
        lambda: (
            points.transpose(*swapped),
            slabs.tissue.transpose(*swapped),
            vector(row_mm, slabs.step_mm, column_mm),
        ),
    )


def _sections(head: _Head, axis: int, length_mm: float) -> Tensor:
    return whole(rounded(length_mm / head.spacing_mm[axis]))


def _heights(head: _Head, top: Tensor, depth_mm: float) -> slice:
    return slice(top, top + maximum(_sections(head, 0, depth_mm), 1))


def _shares(head: _Head, axis: int, heights: slice) -> Tensor:
    areas = head.tissue[heights].sum(*(other for other in range(3) if other != axis)).astype(np.float64)
    if axis == 0:
        areas = concatenate(full(heights.start, 0.0), areas)
    return areas / highest(areas, 1)


def _inner(shares: Tensor, least: float) -> slice:
    reaches = shares >= least
    return slice(reaches.argmax(), where(reaches, arange(shares.size) + 1, 0).max())


def _has_cut_end(head: _Head, axis: int, shares: Tensor) -> Tensor:
    shares, near = shares[_inner(shares, host.EDGE)], maximum(1, _sections(head, axis, host.END_MM))
    first, last = highest(shares[:near]), highest(shares[-near:])
    if axis:
        return maximum(first, last) > host.MOST_AT_END
    reach_mm = host.CAP_MM * minimum(first, host.MOST_AT_END) + shares.size * head.spacing_mm[0]
    return (first > host.MOST_AT_END) | ((last > host.MOST_AT_NARROW_BOTTOM) & (reach_mm < host.SKULL_BASE_MM))


def _has_break(head: _Head, axis: int, heights: slice, shares: Tensor) -> Tensor:
    brain, skin = _inner(shares, host.SURELY_BRAIN), _inner(shares, host.EDGE)
    skull = _sections(head, axis, host.SKULL_MM)
    start, stop = maximum(brain.start, skin.start + skull), minimum(brain.stop, skin.stop - (skull if axis else 0))

    def has_unlike_neighbours() -> Tensor:
        others = (other for other in range(3) if other != axis)
        points = head.points[heights].transpose(axis, *others) if axis else head.points
        values = points[start:stop][:, :, ::2].reshape(stop - start, -1).astype(np.float64)
        values -= (values.sum(1) / values.shape[1])[:, None]
        lengths, products = sqrt((values * values).sum(1)), (values[1:] * values[:-1]).sum(1)
        return (products <= host.LEAST_CORRELATION * lengths[1:] * lengths[:-1]).any()

    return branch(stop - start >= 2, has_unlike_neighbours, lambda: True)


def _has_unjudged(head: _Head, top: Tensor, slabs: Slabs, is_judged: Tensor) -> Tensor:
    members, heights = slabs.members, _heights(head, top, host.SKULL_BASE_MM)
    is_declined = 2 * scattered(full(members.length, 0), members.of_slice, whole(is_judged), "add") <= members.sizes
    is_declined, shares = branch(
        slabs.stack.is_axial,
        lambda: (is_declined[::-1], _shares(head, 0, heights)),
        lambda: (is_declined, _shares(head, 1, heights)),
    )
    return is_declined[_inner(shares, host.SURELY_BRAIN)].any()
