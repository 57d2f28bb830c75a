"""`bt_runtime.decision.runs` in tensor operators."""

from typing import NamedTuple

import numpy as np

from bt_export.graph.firmware.arrays import (
    ceil,
    concatenate,
    diff,
    flatnonzero,
    largest,
    maximum,
    minimum,
    rounded,
    where,
    whole,
)
from bt_export.graph.firmware.tracing import Tensor, loop
from bt_runtime.decision import MORE_LIKELY_THAN_NOT, runs
from bt_runtime.model import SeriesRule


class Run(NamedTuple):
    strength: Tensor
    members: Tensor


def strongest_run(tumour: Tensor, positions_mm: Tensor, step_mm: Tensor, rule: SeriesRule) -> Run:
    needed = maximum(rule.min_slices, whole(ceil(rounded(rule.min_extent_mm / step_mm, 2))))
    longest_mm = maximum(runs.MOST_APART_MM, where(needed > 2, (needed - 0.5) * step_mm, 0))
    reach_mm = minimum((2 * needed - 1.5) * step_mm, longest_mm)

    def within(first: Tensor, behind_mm: Tensor | float) -> Tensor:
        return (positions_mm >= positions_mm[first] - behind_mm) & (positions_mm <= positions_mm[first] + reach_mm)

    def strength_from(first: Tensor) -> Tensor:
        ahead, near = tumour[within(first, 0)], tumour[within(first, reach_mm)]
        agreed = largest(ahead, minimum(needed, ahead.size))[-1]
        return where(ahead.size >= needed, agreed, where(near.size < needed, near.min(), 0))

    strengths = loop(tumour.size, strength_from)
    first = strengths.argmax()
    key = where(within(first, 0), tumour, -np.inf).argmax()

    shown = flatnonzero(tumour >= minimum(strengths[first], MORE_LIKELY_THAN_NOT))
    lesions = concatenate([True], diff(positions_mm[shown]) > reach_mm).cumsum()
    return Run(strengths[first], shown[lesions.equals(lesions[(shown < key).sum()])])
