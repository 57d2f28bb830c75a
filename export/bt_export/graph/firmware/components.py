"""The connected pieces of a stack of maps. They are joined stroke by stroke, as there are far fewer than pixels."""

from typing import NamedTuple

import numpy as np

from bt_export.graph.firmware.answers import NONE
from bt_export.graph.firmware.arrays import (
    arange,
    clip,
    concatenate,
    diff,
    flatnonzero,
    full,
    maximum,
    minimum,
    padded,
    scattered,
)
from bt_export.graph.firmware.tracing import Tensor, Value, until_stable


class Strokes(NamedTuple):
    """The unbroken stretches of the rows of a mask, in the order of their pixels."""

    part: Tensor
    y: Tensor
    first_x: Tensor
    length: Tensor
    piece: Tensor  # the first stroke that it touches within its part, directly or not, corners included
    lesion: Tensor  # the same, also through the overlaps of neighbouring parts
    # For each pixel of the mask:
    values: Tensor
    of_pixel: Tensor


def strokes_of(maps: Tensor, level: Tensor, parts: Tensor) -> Strokes:
    """Of square maps, some pixel of which reaches the level. `parts` has the rising number of each."""
    width = maps.shape[2] + 2
    area = width * width
    framed = padded(maps, 1).reshape(-1)
    inside = flatnonzero(framed >= level)
    is_start = concatenate([True], diff(inside) > 1)
    starts, of_pixel = inside[is_start], is_start.cumsum() - 1
    strokes, part = arange(starts.size), parts[starts // area]
    stroke_at = scattered(full(framed.size, np.int32(NONE)), inside, of_pixel.astype(np.int32))

    def links(*offsets: Value) -> tuple[Tensor, Tensor]:
        """Of two strokes that touch, one starts beside the other."""
        places = concatenate(*(starts + offset for offset in (0, *offsets)))
        own = concatenate(*[strokes] * (1 + len(offsets)))
        other = stroke_at[clip(places, 0, framed.size - 1)].astype(np.int64)
        touches = (other >= 0) & (abs(part[own] - part[other]) <= 1)
        return own[touches], other[touches]

    piece = _joined(strokes, *links(-width - 1, -width, width - 1, width))
    lesion = _joined(piece, *links(-area, area))
    length = diff(concatenate(flatnonzero(is_start), inside.shape))
    return Strokes(
        part, starts % area // width - 1, starts % width - 1, length, piece, lesion, framed[inside], of_pixel
    )


def _joined(owners: Tensor, own: Tensor, other: Tensor) -> Tensor:
    """Union-find, for all links at once: the later of two owners joins the earlier."""

    def merged(owners: Tensor) -> Tensor:
        first, second = owners[own], owners[other]
        hooked = scattered(owners, maximum(first, second), minimum(first, second), "min")
        return until_stable(hooked, lambda found: found[found])

    return until_stable(owners, merged)
