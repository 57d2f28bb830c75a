"""Score model files on labelled data, and write `report.json` and `report.html`."""

import json
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from itertools import combinations
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from joblib.externals.loky import get_reusable_executor
from numpy.typing import NDArray

from bt_export.data.copies import have_fingerprint
from bt_export.errors import ExportError
from bt_export.evaluation import charts, metrics
from bt_export.evaluation.cases import Case, allowed_by, choose_entries, load_cases
from bt_export.evaluation.metrics import Answers
from bt_export.evaluation.robustness import robustness
from bt_export.evaluation.statistics import Bootstrap, friedman, paired
from bt_runtime import Classifier, Result
from bt_runtime.engines import Outputs
from bt_runtime.model import FEATURES, Model, load_model
from bt_runtime.support import atomic_write, check_writable, printable

Record = dict[str, Any]

# How many cases the slow parts take, drawn at random.
_FOR_ROBUSTNESS, _FOR_EMBEDDINGS, _FOR_BOXES, _FOR_FIDELITY = 250, 500, 100, 16
_MISTAKES, _EXAMPLES = 12, 6
_PICTURE_SIDE = 192


def evaluate(
    names: Sequence[str], data: Sequence[Path], fold: str | None, backend: str, quick: bool, output: Path
) -> Record:
    with ExitStack() as stack:
        return _evaluate(stack, names, data, fold, backend, quick, output)


def _evaluate(
    stack: ExitStack,
    names: Sequence[str],
    data: Sequence[Path],
    fold: str | None,
    backend: str,
    quick: bool,
    output: Path,
) -> Record:
    models = {name: load_model(name) for name in names}
    classifiers = [Classifier(model, backend) for model in models.values()]
    entries, selection = choose_entries(data, fold)
    for classifier in classifiers:  # an unknown label is an error, before the slow part
        allowed_by(classifier.info, entries)
    check_writable(output)
    cases, left_out = load_cases(entries, classifiers)
    groups = np.array([case.group for case in cases])
    bootstrap, order = Bootstrap(groups), np.random.default_rng(0).permutation(len(cases))

    sample = [cases[row] for row in order[:_FOR_EMBEDDINGS]]
    outputs = (
        [] if quick else [one.run(np.array([case.model_input(one.info) for case in sample])) for one in classifiers]
    )
    # UMAP compiles for half a minute and then takes one core, so it runs beside the rest.
    helper = get_reusable_executor(1, initializer=charts.prepare_helper)
    stack.callback(helper.shutdown, kill_workers=True)
    embeddings = [
        helper.submit(charts.embeddings, charts.reduced(one[FEATURES]), [c.entry.label for c in sample])
        for one in outputs
        if len(sample) >= charts.LEAST_TO_EMBED
    ]
    records, pictures, answers = {}, {}, {}
    for index, ((name, model), classifier) in enumerate(zip(models.items(), classifiers, strict=True)):
        results = [case.results[index] for case in cases]
        found = answers[name] = Answers.of(model.info, results, allowed_by(model.info, [case.entry for case in cases]))
        records[name] = _described(model, classifier) | _scores(found, cases, results, bootstrap)
        worst = [row for row in np.lexsort((-found.confidence, found.right))[:_MISTAKES] if not found.right[row]]
        records[name]["worst_mistakes"] = [_case(cases[row], results[row]) for row in worst]
        pictures[name] = {
            "curves": charts.curves(found),
            "training": records[name]["history"] and charts.training(records[name]["history"]),
            "mistakes": [charts.picture(*cases[row].fitted(_PICTURE_SIDE)) for row in worst],
        }
        if not quick:
            records[name]["explanation"], pictures[name]["explanations"] = _explained(
                model, outputs[index], found, cases, order
            )

    labels = Counter(case.entry.label for case in cases)
    facts = {"sources": list(map(str, data)), "selection": selection, "cases": len(cases), "groups": len(set(groups))}
    report: Record = {
        "overlap": {name: _overlap(one, cases, groups) for name, one in answers.items()},
        "data": facts | {"labels": dict(sorted(labels.items())), "left_out": left_out},
        "models": records,
        "comparison": _comparison(answers, groups, bootstrap),
    }
    shared = {}
    if not quick:
        from bt_export.evaluation.fidelity import fidelity

        rows = order[:_FOR_ROBUSTNESS]
        tables = robustness([cases[row] for row in rows], classifiers, [one.allowed[rows] for one in answers.values()])
        report["robustness"] = dict(zip(models, tables, strict=True))
        infos = {name: model.info for name, model in models.items()}
        report["fidelity"] = fidelity([cases[row] for row in order[:_FOR_FIDELITY]], infos)
        shared["robustness"] = charts.robustness(report["robustness"])
    for name, embedding in zip(models, embeddings, strict=False):
        pictures[name]["embeddings"] = embedding.result()
    _write(report, pictures, shared, output)
    return report


def _described(model: Model, classifier: Classifier) -> Record:
    info = model.info
    facts = {"recipe": info.name, "head": info.head, "precision": info.precision, "checksum": model.checksum}
    return facts | {"engine": classifier.engine.description, "history": info.scores.get("history", [])}


def _scores(answers: Answers, cases: Sequence[Case], results: Sequence[Result], bootstrap: Bootstrap) -> Record:
    found = metrics.overall(answers, bootstrap) | metrics.by_class(answers, bootstrap)
    if any(result.lesion for result in results):
        boxed = np.array(
            [bool(case.entry.box) and not result.slices for case, result in zip(cases, results, strict=True)]
        )
        found["map_peak_in_box"] = bootstrap.share(np.array(list(map(_peak_in_box, cases, results))), boxed)
    return found


def _peak_in_box(case: Case, result: Result) -> bool:
    if not (result.lesion and case.entry.box):
        return False
    peak = np.divide(result.lesion.peak, case.shape[::-1])
    return bool(((case.entry.box[:2] <= peak) & (peak <= case.entry.box[2:])).all())


def _case(case: Case, result: Result) -> Record:
    said = {"status": result.status, "label": result.label, "confidence": result.confidence}
    return {"source": result.source, "truth": case.entry.label} | said


def _overlap(answers: Answers, cases: Sequence[Case], groups: NDArray[Any]) -> Record | None:
    """None if the file doesn't say what it was trained on."""
    if not answers.info.fingerprints:
        return None
    copies = have_fingerprint(np.array([case.thumbnail for case in cases]), answers.info.fingerprints)
    touched = np.isin(groups, groups[copies])
    return {
        "copies": int(copies.sum()),
        "in_their_groups": int(touched.sum()),
        "accuracy_of_the_rest": Bootstrap(groups).share(answers.right, ~touched),
        "examples": [cases[row].key.source for row in np.flatnonzero(copies)[:5]],
    }


def _comparison(answers: dict[str, Answers], groups: NDArray[Any], bootstrap: Bootstrap) -> Record:
    pairs = [
        {"first": a, "second": b} | paired(answers[a].right, answers[b].right, bootstrap)
        for a, b in combinations(answers, 2)
    ]
    index = np.unique(groups, return_inverse=True)[1]
    by_group = np.column_stack([np.bincount(index, one.right) / np.bincount(index) for one in answers.values()])
    return {"pairs": pairs, "friedman": friedman(list(answers), by_group)}


def _explained(
    model: Model, outputs: Outputs, answers: Answers, cases: Sequence[Case], order: NDArray[Any]
) -> tuple[Record, list[tuple[str, str]]]:
    """The explanations' scores, and some of them as pictures with their classes."""
    from bt_export.evaluation import explain

    try:
        explainer = explain.Explainer(model, outputs)
    except ExportError as error:
        return {"missing": str(error)}, []
    labels = np.where(answers.allowed, answers.probabilities + 1, 0).argmax(axis=1)  # the true class
    boxed = [row for row in order if cases[row].entry.box][:_FOR_BOXES]
    record = explain.against_boxes(explainer, [cases[row] for row in boxed], labels[boxed].tolist()) if boxed else {}
    examples = []
    for row in (boxed or order)[:_EXAMPLES]:
        heat = explainer.heat(cases[row].model_input(model.info), labels[row])
        grey, box = cases[row].fitted(explain.SIDE)
        examples.append((charts.picture(grey, box, heat), model.info.classes[labels[row]]))
    return record | {"exact": explainer.is_exact}, examples


def _write(report: Record, pictures: Record, shared: Record, output: Path) -> None:
    templates = jinja2.Environment(loader=jinja2.PackageLoader(__package__, ""), autoescape=True, trim_blocks=True)
    templates.filters["text"] = printable
    page = templates.get_template("report.html").render(report, pictures=pictures, shared=shared)
    for name, text in (("report.json", json.dumps(report, indent=1, allow_nan=False)), ("report.html", page)):
        with atomic_write(output / name, "w", encoding="utf-8", errors="backslashreplace") as stream:
            stream.write(text)
