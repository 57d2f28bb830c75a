"""All the scores of one model, and its list of cases, as `report.json` holds them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from bt_export.evaluation import measures, metrics
from bt_export.evaluation.measures import Record, Split, scored
from bt_export.evaluation.metrics import Answers
from bt_export.evaluation.outcomes import Outcome, Verdict, of_patients, of_studies, worst_first
from bt_export.evaluation.statistics import Bootstrap
from bt_runtime.model import ModelInfo

UNITS = {
    "studies": "Studies",
    "patients": "Patients",
    "series": "Series",
    "pictures": "Single pictures",
    "not_head_mr": "Not MR of a head",
}
_MISTAKES = 12


def answers_of(info: ModelInfo, heads: Sequence[Outcome]) -> Answers:
    """For the figures by class."""
    allowed = np.array([one.allowed for one in heads], bool).reshape(-1, len(info.classes))
    return Answers.of(info, [one.result for one in heads], allowed)


def by_kind(outcomes: Sequence[Outcome]) -> dict[str, list[Outcome]]:
    """The series and the pictures of heads, where there are any."""
    heads = [one for one in outcomes if one.is_head]
    kinds = {
        "series": [one for one in heads if one.cases[0].is_series],
        "pictures": [one for one in heads if not one.cases[0].is_series],
    }
    return {kind: members for kind, members in kinds.items() if members}


def worst_mistakes(outcomes: Sequence[Outcome]) -> list[Outcome]:
    """Those that the page shows a picture of."""
    return [one for one in worst_first(outcomes) if one.verdict != Verdict.RIGHT][:_MISTAKES]


def model_scores(info: ModelInfo, outcomes: Sequence[Outcome], by_source: Split) -> Record:
    """The figures by class at the top cover pictures and series together. Each has its own under its name."""
    heads, kinds = [one for one in outcomes if one.is_head], by_kind(outcomes)
    studies = of_studies(outcomes)
    of_exams: dict[str, Split] = {"site": measures.by_site, "size": measures.by_size}
    of_series = of_exams | {"sequence": measures.by_sequence, "site and sequence": measures.by_site_and_sequence}
    of_pictures: dict[str, Split] = {"source": by_source, "site": measures.by_site}
    units: Record = {
        "studies": scored(studies, of_exams, without=["best_class"]),
        "patients": scored(of_patients(studies), of_exams, without=["best_class"]),
        "series": scored(kinds.get("series", []), of_series, without=["best_class", "flair_cleared"]),
        "pictures": scored(kinds.get("pictures", []), of_pictures, without=_about_the_map(heads)),
        "not_head_mr": scored([one for one in outcomes if not one.is_head], {"site": measures.by_site}),
    }
    together = _by_class(info, heads)
    for kind, members in kinds.items():
        units[kind] |= together if len(kinds) == 1 else _by_class(info, members)
    lists = {
        "worst_mistakes": [_line(one) for one in worst_mistakes(outcomes)],
        "every_study": [_line(one) for one in worst_first(studies)],
        "every_case": [_line(one) for one in worst_first(outcomes)],
    }
    return together | units | lists


def overlap(info: ModelInfo, outcomes: Sequence[Outcome]) -> Record | None:
    """Which cases the model was trained on. None if neither its file nor its run says."""
    if not info.fingerprints:
        return None
    heads = [one for one in outcomes if one.is_head]
    copies = [one for one in heads if one.reply and one.reply.is_copy]
    patients = np.array([one.patient for one in heads], str)
    touched = np.isin(patients, [one.patient for one in copies])
    return {
        "copies": len(copies),
        "in_their_groups": int(touched.sum()),
        "accuracy_of_the_rest": Bootstrap(patients).share(answers_of(info, heads).right, ~touched),
        "examples": [one.result.source for one in copies[:5]],
    }


def _about_the_map(outcomes: Sequence[Outcome]) -> list[str]:
    """The measures to leave out for a model that never points anywhere."""
    points = any(one.reply and one.reply.result.lesion for one in outcomes)
    return [] if points else ["peak_in_box", "found_peak_in_box"]


def _by_class(info: ModelInfo, heads: Sequence[Outcome]) -> Record:
    answers, bootstrap = answers_of(info, heads), Bootstrap(np.array([one.patient for one in heads], str))
    return metrics.overall(answers, bootstrap) | metrics.by_class(answers, bootstrap)


def _line(one: Outcome) -> dict[str, Any]:
    """It names no patient, as a group may have come from a patient id."""
    result, match = one.result, one.reply.match if one.reply else None
    kind = "study" if one.reply is None else "series" if one.cases[0].is_series else "picture"
    return {
        "verdict": one.verdict.value,
        "kind": kind,
        "source": result.source if one.reply else ", ".join(dict.fromkeys(c.listed.series.source for c in one.cases)),
        "truth": one.truth,
        "status": result.status,
        "label": result.label,
        "confidence": result.confidence,
        "tumour_probability": result.tumour_probability,
        "study": one.cases[0].entry.study,
        "site": ", ".join(sorted(measures.by_site(one))) or None,
        "sequence": ", ".join(sorted(measures.by_sequence(one))) or None,
        "answered_sequence": one.reply.result.sequence if one.reply else None,
        "tumour_ml": one.tumour_ml and round(one.tumour_ml, 2),
        "dice": round(match.dice, 4) if match else None,
        "touches": match.touches if match else None,
        "reason": result.reason,
    }
