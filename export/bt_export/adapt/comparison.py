"""Two models' answers for the same cases: what changed, how surely, and whether the second is worse."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from bt_export.evaluation.measures import MEASURES, Record
from bt_export.evaluation.outcomes import Outcome, of_studies
from bt_export.evaluation.scores import UNITS, by_kind
from bt_export.evaluation.statistics import Bootstrap

LEAST_PATIENTS_FOR_A_CLAIM = 10
DICE, BRIER = "dice", "brier"
TITLES = {key: one.title for key, one in MEASURES.items()}
TITLES |= {DICE: "mean Dice of the mask", BRIER: "Brier score (lower is better)"}

_TRADED = ("found", "free_notumor")
_RIGHT_AND_OK = ("found_ok", "free_cleared")
_WRONG_AND_OK = ("tumours_cleared", "free_ok_tumour", "wrong_ok_type", "answered_ok")
_SHOWN = ("found", "found_ok", "tumours_cleared", "free_notumor", "free_cleared", "free_ok_tumour")
_NOISE = 0.005  # in a mean Dice or a Brier score
_OK_PRICE = 5  # right answers may turn `uncertain` for each wrong one that does
_ROUNDING_SHARE, _ROUNDING_NOISE = 0.01, 0.01  # what another precision may cost


class Change(NamedTuple):
    """One measure of one unit, before and after."""

    unit: str
    key: str
    before: Record
    after: Record
    difference: Record
    patients: int

    @property
    def title(self) -> str:
        """With its unit."""
        return f"{UNITS[self.unit].lower()}, {TITLES[self.key]}"

    @property
    def is_count(self) -> bool:
        """Otherwise it is a mean."""
        return "hits" in self.before

    @property
    def gain(self) -> float:
        """In cases for a count. Above 0 is better."""
        field = "hits" if self.is_count else "value"
        rise: float = self.after[field] - self.before[field]
        return -rise if self.key in (*_WRONG_AND_OK, BRIER) else rise

    @property
    def is_gain(self) -> bool:
        """Whether it is better at all."""
        return self.gain > _NOISE

    @property
    def is_sure(self) -> bool:
        """Whether there are enough cases to claim that it changed."""
        low, high = self.difference["bootstrap"]
        return abs(self.gain) > _NOISE and self.patients >= LEAST_PATIENTS_FOR_A_CLAIM and not low <= 0 <= high


def compare(before: Sequence[Outcome], after: Sequence[Outcome]) -> list[Change]:
    """Every measure that applies to some of the cases."""
    first, second = _by_unit(before), _by_unit(after)
    return [change for unit in first if first[unit] for change in _changes(unit, first[unit], second[unit])]


def losses(changes: Sequence[Change], sensitivity: float | None = None) -> list[str]:
    """Where the second model is worse. A target sensitivity buys tumours with false alarms, or the other way."""
    found, has_bought = [], any(one.is_gain for one in changes if one.key in _TRADED)
    for one in changes:
        allowed = 0.0 if one.is_count else _NOISE
        if one.key in _RIGHT_AND_OK:
            spared = sum(other.gain for other in changes if other.unit == one.unit and other.key in _WRONG_AND_OK)
            allowed = _OK_PRICE * max(spared, 0)
        if sensitivity is not None and has_bought:
            allowed = max(allowed, _price_of(sensitivity, one))
        if -one.gain > allowed:
            found.append(_described(one))
    return found


def rounding_losses(changes: Sequence[Change]) -> list[str]:
    """The same for another precision, which may tip a case on the border, but never a study's tumour or wrong `ok`."""
    found = []
    for one in changes:
        allowed = max(1, _ROUNDING_SHARE * one.before["count"]) if one.is_count else _ROUNDING_NOISE
        if one.unit == "studies" and one.key in ("found", *_WRONG_AND_OK):
            allowed = 0
        if -one.gain > allowed:
            found.append(_described(one))
    return found


def leading(changes: Sequence[Change], key: str) -> list[Change]:
    """This measure for studies and for pictures, which a target sensitivity is about."""
    return [one for one in changes if one.key == key and one.unit in ("studies", "pictures")]


def _price_of(sensitivity: float, change: Change) -> float:
    """How much of this measure the target may cost."""
    if change.key == "found":  # a study is found by any of its series, so they have no target of their own
        spare = change.before["hits"] - math.ceil(round(sensitivity * change.before["count"], 6))
        return math.inf if change.unit == "series" else float(spare)
    if change.key == "free_notumor":  # a model that calls most heads a tumour serves no target
        return float(change.before["hits"] / 2)
    return math.inf if change.key in ("free_cleared", BRIER, DICE) else 0


def _described(change: Change) -> str:
    if change.is_count:
        return f"{change.title}: {change.before['hits']} would become {change.after['hits']}"
    return f"{change.title}: {change.before['value']:.3f} would become {change.after['value']:.3f}"


def _by_unit(outcomes: Sequence[Outcome]) -> dict[str, list[Outcome]]:
    others = [one for one in outcomes if not one.is_head]
    return {"studies": of_studies(outcomes), **by_kind(outcomes), "not_head_mr": others}


def _changes(unit: str, before: Sequence[Outcome], after: Sequence[Outcome]) -> Iterator[Change]:
    bootstrap = Bootstrap(np.array([one.patient for one in before]))
    for key in (*_SHOWN, "wrong_ok_type", "answered_ok"):
        measure = MEASURES[key]
        among = np.array([[measure.among(one) for one in side] for side in (before, after)])
        hits = among & [[measure.counts(one) for one in side] for side in (before, after)]
        if (either := among[0] | among[1]).any():
            first, second = (bootstrap.share(side, either) for side in hits)
            difference = bootstrap.mean(hits[1].astype(int) - hits[0], either, least=-1).estimate()
            yield Change(unit, key, first, second, difference, bootstrap.groups(either))
    for key, value_of in ((DICE, dice_of), (BRIER, _squared_error)) if unit != "studies" else ():
        values = np.array([[value_of(one) for one in side] for side in (before, after)])
        if (known := ~np.isnan(values).any(axis=0)).any():
            old, new = np.nan_to_num(values)
            first, second, difference = (bootstrap.mean(side, known).percentiles() for side in (old, new, new - old))
            yield Change(unit, key, first, second, difference, bootstrap.groups(known))


def dice_of(outcome: Outcome) -> float:
    """NaN without a labelled mask. A tumour that was missed has 0."""
    return outcome.reply.match.dice if outcome.reply and outcome.reply.match else math.nan


def _squared_error(outcome: Outcome) -> float:
    probability = outcome.result.tumour_probability
    return math.nan if probability is None or not outcome.is_head else (probability - outcome.has_tumour) ** 2
