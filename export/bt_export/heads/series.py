"""Fit the series head and its thresholds, on series that the network did not train on."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from sklearn.linear_model import LogisticRegression

from bt_export.heads.lowering import Head
from bt_export.recipes.tables import Series
from bt_runtime.model import SeriesThresholds

_LEAST_CONFIDENCE = 0.8  # however well a few dozen series go
_LEAST_TYPE_CONFIDENCE = 0.9  # above all that `SeriesPooling` leaves an unproven type
_MOST_CONFIDENCE = 0.99
_MARGIN = 0.5  # of the way from the worst mistake to certainty
_WRONG_TYPES = 0.02  # of those that are named
_REGULARISATION = 0.3  # scikit-learn's C: the few series are often separable


class Scored(NamedTuple):
    """A validation series, and the head's answer."""

    group: str
    sequence: str  # as the model tells it
    allowed: NDArray[np.bool_]
    probabilities: NDArray[Any]


def fit_series_head(features: NDArray[Any], has_lesion: NDArray[np.bool_], sequences: Sequence[str]) -> Head:
    """A logistic regression. Each sequence weighs as the root of its count, on either side, and both sides alike."""
    _, strata, counts = np.unique(
        np.column_stack([has_lesion, sequences]), axis=0, return_inverse=True, return_counts=True
    )
    weights = 1 / np.sqrt(counts[strata.ravel()])
    for side in (has_lesion, ~has_lesion):
        weights[side] *= len(weights) / 2 / weights[side].sum()
    return Head(LogisticRegression(C=_REGULARISATION).fit(features, has_lesion, weights))


def series_thresholds(scored: Sequence[Scored], background: int, aims: Series, is_typed: bool) -> SeriesThresholds:
    """For the series of one sequence. It can clear only if it found the lesions of enough patients."""
    with_lesion = [one for one in scored if not one.allowed[background]]
    clear = np.array([one.probabilities[background] for one in scored if one.allowed[background]])
    missed = np.array([one.probabilities[background] for one in with_lesion])
    confidence = min(beyond(1 - clear), _MOST_CONFIDENCE)

    background_confidence = beyond(missed)
    patients = len({one.group for one in with_lesion})
    is_sensitive = patients >= aims.least_patients and (missed < 0.5).mean() >= aims.found_lesions
    may_clear = all(one.sequence in aims.may_clear for one in scored)
    can_clear = may_clear and is_sensitive and (clear >= background_confidence).any()
    type_confidence = _type_confidence(with_lesion) if is_typed else None
    return SeriesThresholds(confidence, background_confidence if can_clear else None, type_confidence)


def beyond(mistakes: NDArray[Any]) -> float:
    """A confidence that none of these probabilities of the wrong answer comes near."""
    worst = float(mistakes.max(initial=0))
    return round(max(_LEAST_CONFIDENCE, worst + _MARGIN * (1 - worst)), 3)


def _type_confidence(scored: Sequence[Scored]) -> float | None:
    best = np.array([one.probabilities.max() for one in scored])
    is_wrong = np.array([not one.allowed[one.probabilities.argmax()] for one in scored], bool)
    for level in np.arange(_LEAST_TYPE_CONFIDENCE, _MOST_CONFIDENCE, 0.01):
        if (named := best >= level).any() and is_wrong[named].mean() <= _WRONG_TYPES:
            return round(float(level), 3)
    return None
