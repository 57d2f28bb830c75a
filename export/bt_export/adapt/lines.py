"""Fit each sequence's calibration to a site's labels, and move the cut to a target sensitivity."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize

from bt_export.adapt.recalibration import Line

LEAST_PATIENTS = 3  # with a tumour, and without, in a sequence
_SLOPE_SPREAD, _OFFSET_SPREAD = 0.5, 1.5  # of the prior around no change; the slope's is of its logarithm
_MOST_BLIND_SHIFT = 2.2  # where no false alarm could show: a probability under 0.1 never becomes a tumour
_MARGIN = 0.05


class Example(NamedTuple):
    """A picture or a series."""

    patient: str
    exam: Hashable
    sequence: int  # as the model tells it
    has_tumour: bool
    old_logit: float
    tuned_logit: float

    def logit(self, line: Line) -> float:
        """Its new log-odds of a tumour."""
        return (
            line.slope * (max(self.tuned_logit, self.old_logit) if line.reads_tuned else self.old_logit) + line.offset
        )


def with_both_sides(examples: Sequence[Example], least: int = LEAST_PATIENTS) -> set[int]:
    """The sequences that have enough patients with a tumour, and enough without."""
    counts = Counter(key[:2] for key in {(one.sequence, one.has_tumour, one.patient) for one in examples})
    return {sequence for sequence, _ in counts if min(counts[sequence, True], counts[sequence, False]) >= least}


def fit_line(examples: Sequence[Example], reads_tuned: bool) -> Line:
    """A logistic regression in which patients weigh alike, and both sides too, since a site's mix is an accident."""
    logits = np.array([one.logit(Line(reads_tuned=reads_tuned)) for one in examples])
    has_tumour = np.array([one.has_tumour for one in examples])
    counts = Counter((one.patient, one.has_tumour) for one in examples)
    weights = np.array([1 / counts[one.patient, one.has_tumour] for one in examples])
    totals = np.array([weights[~has_tumour].sum(), weights[has_tumour].sum()])
    weights *= 2 / (1 / totals).sum() / totals[has_tumour.astype(int)]

    def loss(values: NDArray[Any]) -> float:
        margins = np.where(has_tumour, 1, -1) * (np.exp(values[0]) * logits + values[1])
        return float(weights @ np.logaddexp(0, -margins) + ((values / (_SLOPE_SPREAD, _OFFSET_SPREAD)) ** 2).sum() / 2)

    log_slope, offset = minimize(loss, np.zeros(2)).x
    slope = math.exp(log_slope)

    # Trading one kind of mistake for the other is for the site to choose, so the cut keeps clear of what was right.
    was_right = np.array([(one.old_logit >= 0) == one.has_tumour for one in examples])
    lowest_tumour = logits[was_right & has_tumour].min(initial=np.inf)
    highest_free = logits[was_right & ~has_tumour].max(initial=-np.inf)
    cut = max(-offset / slope, highest_free / 2, highest_free + _MARGIN)
    cut = min(cut, lowest_tumour / 2, lowest_tumour - _MARGIN)
    return Line(slope, float(-slope * cut), reads_tuned)


def for_sensitivity(
    lines: Sequence[Line], examples: Sequence[Example], target: float, seen: Collection[int]
) -> list[Line]:
    """Shifted so that a new exam with a tumour is found with this probability, and no further than helps.

    Only sequences with tumours move. In those that are not `seen` from both sides, the cut can only fall, and not far.
    """
    highest: defaultdict[tuple[bool, Hashable], float] = defaultdict(lambda: -math.inf)
    for one in examples:
        key = one.has_tumour, one.exam
        highest[key] = max(highest[key], one.logit(lines[one.sequence]))
    tumours = sorted(logit for (has_tumour, _), logit in highest.items() if has_tumour)
    if not tumours:
        return list(lines)
    # A new exam is as likely to fall into any of the gaps between the known ones, and there is one more gap than exams.
    rank = math.floor(round((1 - target) * (len(tumours) + 1), 6))
    cut = tumours[rank - 1] - _MARGIN if rank else tumours[0] - 10 * _MARGIN
    false_alarms = [logit for (has_tumour, _), logit in highest.items() if not has_tumour and 0 <= logit < cut]
    if cut > 0:
        cut = (max(false_alarms) + cut) / 2 if false_alarms else 0

    moved = list(lines)
    for sequence in {one.sequence for one in examples if one.has_tumour}:
        shift = -cut if sequence in seen else min(max(-cut, 0), _MOST_BLIND_SHIFT)
        moved[sequence] = lines[sequence]._replace(offset=lines[sequence].offset + shift)
    return moved
