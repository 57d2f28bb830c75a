"""The counts that say how a model does on studies, patients, series and pictures, in all and part by part."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from bt_export.evaluation.outcomes import Outcome, Verdict
from bt_export.evaluation.statistics import Bootstrap

Record = dict[str, Any]
Test = Callable[[Outcome], bool]
Split = Callable[[Outcome], Iterable[str]]  # the parts that an outcome counts in

_SIZES_ML = {"under 5 ml": 5, "5 to 20 ml": 20, "20 to 50 ml": 50, "50 ml or more": np.inf}


class Measure(NamedTuple):
    """How many of some outcomes have a property."""

    title: str
    column: str  # a short title, if it is shown part by part too
    among: Test
    counts: Test


def _has_tumour(one: Outcome) -> bool:
    return one.has_tumour


def _is_tumour_free(one: Outcome) -> bool:
    return one.is_tumour_free


def _is_cleared(one: Outcome) -> bool:
    return one.is_cleared


def _is_ok_tumour(one: Outcome) -> bool:
    return one.is_ok and one.result.is_tumour


def _is_tumour_free_with_flair(one: Outcome) -> bool:
    return one.is_tumour_free and any(case.is_series and case.entry.sequence == "flair" for case in one.cases)


def _has_typed_tumour(one: Outcome) -> bool:
    return one.has_tumour and one.has_one_class and len(one.info.classes) > 2


def _best_class_is_right(one: Outcome) -> bool:
    probabilities = one.result.probabilities
    return probabilities is not None and max(probabilities, key=probabilities.__getitem__) in one.true_classes


def _has_match(one: Outcome) -> bool:
    return bool(one.reply and one.reply.match)


def _has_match_on_flair_or_t1c(one: Outcome) -> bool:
    return _has_match(one) and one.cases[0].entry.sequence in ("flair", "t1c")


def _touches(one: Outcome) -> bool:
    return bool(one.reply and one.reply.match and one.reply.match.touches)


def _has_box(one: Outcome) -> bool:
    return bool(one.reply and one.reply.peak_in_box is not None)


def _peak_is_in_box(one: Outcome) -> bool:
    return bool(one.reply and one.reply.peak_in_box)


def _has_known_sequence(one: Outcome) -> bool:
    return one.reply is not None and one.cases[0].entry.sequence in one.info.sequences


def _sequence_is_right(one: Outcome) -> bool:
    return one.reply is not None and one.reply.result.sequence == one.cases[0].entry.sequence


MEASURES = {
    "best_class": Measure(
        "the likeliest class is right", "best class", lambda one: one.has_one_class, _best_class_is_right
    ),
    "found": Measure("with a tumour: labelled as one", "found", _has_tumour, lambda one: one.result.is_tumour),
    "found_ok": Measure("with a tumour: labelled as one, and ok", "found ok", _has_tumour, _is_ok_tumour),
    "tumours_cleared": Measure("with a tumour: ok + notumor", "tumour cleared", _has_tumour, _is_cleared),
    "right_ok_type": Measure(
        "with a tumour of known type: ok, with that type",
        "right ok type",
        _has_typed_tumour,
        lambda one: one.has_ok_type and one.verdict == Verdict.RIGHT,
    ),
    "free_notumor": Measure(
        "tumour-free: labelled notumor", "free notumor", _is_tumour_free, lambda one: one.said_no_tumour
    ),
    "free_cleared": Measure("tumour-free: ok + notumor", "free cleared", _is_tumour_free, _is_cleared),
    "free_ok_tumour": Measure("tumour-free: an ok tumour", "free ok tumour", _is_tumour_free, _is_ok_tumour),
    "flair_cleared": Measure("tumour-free, with a FLAIR: ok + notumor", "", _is_tumour_free_with_flair, _is_cleared),
    "wrong_ok_type": Measure(
        "with an ok type: it is the wrong one",
        "wrong ok type",
        lambda one: one.has_ok_type and one.has_one_class,
        lambda one: one.verdict != Verdict.RIGHT,
    ),
    "touches": Measure("the likeliest lesion touches the mask", "touches", _has_match, _touches),
    "touches_flair_t1c": Measure("the same, on FLAIR and contrast T1", "", _has_match_on_flair_or_t1c, _touches),
    "peak_in_box": Measure("with a box: the peak is inside it", "", _has_box, _peak_is_in_box),
    "found_peak_in_box": Measure(
        "with a box, and found: the peak is inside it",
        "",
        lambda one: _has_box(one) and one.result.is_tumour,
        _peak_is_in_box,
    ),
    "sequence": Measure("the sequence is right", "sequence", _has_known_sequence, _sequence_is_right),
    "rejected": Measure("rejected", "", lambda one: True, lambda one: one.result.label is None),
    "answered_ok": Measure("answered ok", "ok", lambda one: not one.is_head, lambda one: one.is_ok),
}
TITLES = {key: one.title for key, one in MEASURES.items()}
TITLES |= {"flagged_slices": "tumour-free: slices labelled as a tumour", "dice": "median Dice"}
COLUMNS = {key: one.column for key, one in MEASURES.items() if one.column} | {"dice": "median Dice"}


def by_site(one: Outcome) -> set[str]:
    """The sites that its rows name."""
    return {case.entry.site for case in one.cases if case.entry.site}


def by_sequence(one: Outcome) -> set[str]:
    """The sequences that its rows name."""
    return {case.entry.sequence for case in one.cases if case.entry.sequence}


def by_site_and_sequence(one: Outcome) -> set[str]:
    """Both, for one case."""
    return {f"{site} {sequence}" for site in by_site(one) for sequence in by_sequence(one)}


def by_size(one: Outcome) -> list[str]:
    """The band of its labelled tumour's volume."""
    volume_ml = one.tumour_ml
    return [name for name, limit in _SIZES_ML.items() if volume_ml and volume_ml < limit][:1]


def scored(outcomes: Sequence[Outcome], splits: Mapping[str, Split], without: Sequence[str] = ()) -> Record | None:
    """The measures for all of them, and for the parts of each split. None if there are no outcomes."""
    if not outcomes:
        return None
    record: Record = {"count": len(outcomes), "all": _measured(outcomes, without), "by": {}}
    for name, split in splits.items():
        parts: defaultdict[str, list[Outcome]] = defaultdict(list)
        for one in outcomes:
            for part in split(one):
                parts[part].append(one)
        order = [part for part in _SIZES_ML if part in parts] if split is by_size else sorted(parts)
        record["by"][name] = {part: _measured(parts[part], without) for part in order}
    return record


def _measured(outcomes: Sequence[Outcome], without: Sequence[str]) -> Record:
    """A measure that applies to none of them is left out."""
    bootstrap = Bootstrap(np.array([one.patient for one in outcomes]))
    record: Record = {}
    for key, measure in MEASURES.items():
        among = np.array([measure.among(one) for one in outcomes])
        if among.any() and key not in without:
            record[key] = bootstrap.share(np.array([measure.counts(one) for one in outcomes]), among)

    free = [(one.patient, one.reply) for one in outcomes if one.reply and one.is_tumour_free]
    patients = [patient for patient, reply in free for _ in range(reply.answered_slices)]
    if patients:
        flags = [number < reply.flagged_slices for _, reply in free for number in range(reply.answered_slices)]
        record["flagged_slices"] = Bootstrap(np.array(patients)).share(np.array(flags))
    if dice := [one.reply.match.dice for one in outcomes if one.reply and one.reply.match]:
        low, median, high = np.percentile(dice, (25, 50, 75)).tolist()
        record["dice"] = {"median": median, "quartiles": [low, high], "count": len(dice)}
    return record
