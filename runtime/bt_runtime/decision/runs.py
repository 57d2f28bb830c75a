"""How strongly neighbouring slices agree on a tumour. Neighbours are near in millimetres, not in the list."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bt_runtime.model import SeriesRule

MOST_APART_MM = 15.2


class Run(NamedTuple):
    strength: float  # the probability that enough neighbouring slices reach
    members: NDArray[np.intp]  # the slices of the lesion


def strongest_run(tumour: NDArray[Any], positions_mm: NDArray[Any], step_mm: float, rule: SeriesRule) -> Run:
    """From the slices' tumour probabilities. A slice is outvoted only by slices that are there, and near it."""
    needed = max(rule.min_slices, math.ceil(round(rule.min_extent_mm / step_mm, 2)))
    # A lesion may skip every other slice. A rule that asks for a longer run gets that length.
    reach_mm = min((2 * needed - 1.5) * step_mm, max(MOST_APART_MM, (needed - 0.5) * step_mm * (needed > 2)))
    starts = np.searchsorted(positions_mm, positions_mm - reach_mm)
    stops = np.searchsorted(positions_mm, positions_mm + reach_mm, "right")
    strengths = np.zeros(len(tumour))
    for first, stop in enumerate(stops):
        if stop - first >= needed:
            strengths[first] = np.sort(tumour[first:stop])[-needed]
        elif stop - starts[first] < needed:
            strengths[first] = tumour[starts[first] : stop].min()
    first = int(strengths.argmax())
    key = first + int(tumour[first : stops[first]].argmax())

    # The whole lesion votes on its type.
    shown = np.flatnonzero(tumour >= min(strengths[first], 0.5))
    lesions = np.cumsum(np.diff(positions_mm[shown], prepend=-np.inf) > reach_mm)
    return Run(float(strengths[first]), shown[lesions == lesions[np.searchsorted(shown, key)]])
