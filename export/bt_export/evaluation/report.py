"""Score model files on labelled data, and put the report together."""

from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from itertools import combinations
from pathlib import Path

import numpy as np

from bt_export.data.fingerprints import with_fingerprints
from bt_export.data.listing import list_entries
from bt_export.evaluation import charts, scores, site_fingerprints
from bt_export.evaluation.cases import Case, load_cases
from bt_export.evaluation.files import write_report
from bt_export.evaluation.listed import Listed, choose_entries, find_listed
from bt_export.evaluation.measures import Record, Split
from bt_export.evaluation.outcomes import Entrant, Outcome, of_cases, truths_for
from bt_export.evaluation.sample import sampled
from bt_export.evaluation.statistics import Bootstrap, friedman, paired
from bt_runtime import Classifier
from bt_runtime.model import Model, load_model
from bt_runtime.support import check_writable


def evaluate(
    names: Sequence[str],
    data: Sequence[Path],
    fold: str | None,
    backend: str,
    quick: bool,
    output: Path,
    runs: Sequence[Path] = (),
) -> Record:
    """Writes the report's files into `output`, and returns what `report.json` holds."""
    as_trained = dict(zip(names, with_fingerprints(list(map(load_model, names)), runs), strict=True))
    models = {name: site_fingerprints.added_to(model) for name, model in as_trained.items()}
    entries, selection = choose_entries(data, fold)
    for model in models.values():  # an unknown label is an error, before the slow part
        truths_for(model.info, {entry.label for entry in entries})
    check_writable(output)
    with ExitStack() as stack:
        classifiers = [stack.enter_context(Classifier(model, backend)) for model in models.values()]
        listed, came_along = find_listed(entries)
        cases = load_cases(listed, classifiers)
        entrants = [
            Entrant(name, model, classifiers[number], of_cases(cases, number, model.info))
            for number, (name, model) in enumerate(models.items())
        ]
        by_source = _by_source(data)
        report: Record = {
            "overlap": {one.name: _overlap(one, as_trained[one.name]) for one in entrants},
            "data": {"sources": list(map(str, data)), "selection": selection} | _counted(cases, came_along),
            "models": {one.name: _model_record(one, by_source) for one in entrants},
            "comparison": _comparison(entrants),
        }
        pictures: Record = {"models": {one.name: _pictures(one) for one in entrants}}
        if not quick:
            from bt_export.evaluation.slow_parts import add_slow_parts

            add_slow_parts(report, pictures, entrants, cases)
    write_report(report, pictures, output)
    return report


def _overlap(entrant: Entrant, as_trained: Model) -> Record | None:
    """None if it can't be ruled out. A site's fingerprints alone can show overlap, but not its absence."""
    found = scores.overlap(entrant.model.info, entrant.outcomes)
    return found if found and (found["copies"] or as_trained.info.fingerprints) else None


def _by_source(data: Sequence[Path]) -> Split:
    """A file counts in every manifest that lists it."""
    paths = {str(source): {entry.path.resolve() for entry in list_entries(source)} for source in data}

    def sources_of(outcome: Outcome) -> list[str]:
        path = outcome.cases[0].entry.path.resolve()
        return [source for source, listed in paths.items() if path in listed]

    return sources_of


def _counted(cases: Sequence[Case], came_along: Sequence[Listed]) -> Record:
    return {
        "cases": len(cases),
        "groups": len({case.patient for case in cases}),
        "labels": dict(sorted(Counter(case.entry.label for case in cases).items())),
        "left_out": len(came_along),
        "left_out_sources": [f"{series.source}: {series.refusal.reason}" for _, series in came_along if series.refusal],
    }


def _model_record(entrant: Entrant, by_source: Split) -> Record:
    info = entrant.model.info
    facts = {
        "recipe": info.name,
        "head": info.head,
        "precision": info.precision,
        "adapted": "adapted" in info.provenance,
        "site_is_known": bool(site_fingerprints.kept_for(entrant.model)),
        "checksum": entrant.model.checksum,
        "engine": entrant.classifier.engine.description,
        "history": info.scores.get("history", []),
    }
    return facts | scores.model_scores(info, entrant.outcomes, by_source)


def _pictures(entrant: Entrant) -> Record:
    info = entrant.model.info
    kinds, history = scores.by_kind(entrant.outcomes), info.scores.get("history")
    worst = [sampled(one.cases, 0) for one in scores.worst_mistakes(entrant.outcomes)]
    return {
        "curves": {kind: charts.curves(scores.answers_of(info, members)) for kind, members in kinds.items()},
        "training": history and charts.training(history),
        "mistakes": [one and charts.picture(one.alone) for one in worst],
    }


def _comparison(entrants: Sequence[Entrant]) -> Record:
    """By the accuracy over all pictures and series of heads."""
    heads = {one.name: [outcome for outcome in one.outcomes if outcome.is_head] for one in entrants}
    right = {one.name: scores.answers_of(one.model.info, heads[one.name]).right for one in entrants}
    patients = np.array([outcome.patient for outcome in heads[entrants[0].name]], str)
    bootstrap = Bootstrap(patients)
    pairs = [{"first": a, "second": b} | paired(right[a], right[b], bootstrap) for a, b in combinations(right, 2)]
    index = np.unique(patients, return_inverse=True)[1]
    by_patient = np.column_stack([np.bincount(index, one) / np.bincount(index) for one in right.values()])
    return {"pairs": pairs, "friedman": friedman(list(right), by_patient)}
