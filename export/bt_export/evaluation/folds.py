"""Cross-validate a recipe, and variants of it, by group unless its plan says otherwise. The test fold takes no part."""

import json
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from sklearn.metrics import f1_score

from bt_export.data.dataset import Slices
from bt_export.errors import ExportError, RecipeError
from bt_export.evaluation.metrics import Answers
from bt_export.evaluation.statistics import Bootstrap, friedman, paired
from bt_export.graph.export import export
from bt_export.training.run import Plan, Run
from bt_export.training.trainer import train
from bt_runtime import Classifier, Result
from bt_runtime.decision import Answer, answer
from bt_runtime.model import BRAIN_SCORE, PROBABILITIES
from bt_runtime.scans import find_series
from bt_runtime.support import atomic_write

log = logging.getLogger(__name__)


class _Fold(NamedTuple):
    answers: Answers
    groups: NDArray[Any]
    sources: NDArray[Any]
    size_bytes: int


def compare(
    plan: Plan, options: Sequence[str], folds: int, held: Sequence[int], folder: Path, device: str
) -> dict[str, Any]:
    """The recipe itself comes first. Variants that differ only in export share their training."""
    recipes = {plan.recipe.name: plan.recipe} | {name: plan.recipe.changed([name]) for name in options}
    done: dict[str, list[_Fold]] = {}
    rows: dict[str, dict[str, Any]] = {}
    for number, (name, recipe) in enumerate(recipes.items()):
        trainer = next(index for index, other in enumerate(recipes.values()) if other.trains_like(recipe))
        try:
            for index in held:
                log.info("%s, fold %d of %d", name, index + 1, folds)
                changed = plan.model_copy(update={"recipe": recipe, "held_out": (folds, index)})
                run = Run.start(folder / f"variant{trainer}-fold{index + 1}", changed)
                done.setdefault(name, []).append(_scored(run, run.folder / f"variant{number}.onnx", device))
            rows[name] = _row(done[name], done[plan.recipe.name])
        except (RecipeError, ExportError) as error:
            if not number:
                raise
            rows[name] = {"error": str(error)}
    scored = {name: row["by_fold"] for name, row in rows.items() if "by_fold" in row}
    report = {"folds": folds, "variants": rows, "friedman": friedman(list(scored), np.array(list(scored.values())).T)}
    report["leaking"] = plan.split == "publisher"
    with atomic_write(folder / "results.json", "w") as stream:
        json.dump(report, stream, indent=1)
    return report


def _scored(run: Run, output: Path, device: str) -> _Fold:
    run.check_weights()
    data = run.load_data()
    train(run, device, data)
    info = export(run, output, data=data)
    assert data.held_out is not None
    with Classifier(output) as classifier:
        cases: list[tuple[int, Answer | Result]] = list(_slices_answered(classifier, data.held_out))
        cases += series_answered(classifier, data.held_out)
    rows = [row for row, _ in cases]
    held = data.held_out[np.array(rows)]
    answers = Answers.of(info, [given for _, given in cases], held.allowed)
    return _Fold(answers, held.groups.astype(str), held.sources, output.stat().st_size)


def _slices_answered(classifier: Classifier, held: Slices) -> Iterator[tuple[int, Answer]]:
    """Each with its row."""
    rows = np.flatnonzero(held.scored() & ~held.from_series)
    if len(rows):
        outputs = classifier.run(held.images[rows])
        for row, probabilities, brain_score in zip(rows, outputs[PROBABILITIES], outputs[BRAIN_SCORE], strict=True):
            yield int(row), answer(classifier.info, probabilities.tolist(), float(brain_score))


def series_answered(classifier: Classifier, held: Slices) -> Iterator[tuple[int, Result]]:
    """What is learnt as a whole series is scored as one, with the row of a slab that stands for it."""
    rows = {held.sources[row]: int(row) for row in np.flatnonzero(held.from_series & held.allowed.any(axis=1))}
    for source, row in rows.items():
        for result in classifier.predict_series(one for one in find_series([source]) if not one.refusal):
            yield row, result


def _row(folds: list[_Fold], base: list[_Fold]) -> dict[str, Any]:
    right, reference = (np.concatenate([fold.answers.right for fold in one]) for one in (folds, base))
    truth, said = (
        np.concatenate([getattr(f.answers, key)[f.answers.typed] for f in folds]) for key in ("allowed", "said")
    )
    bootstrap = Bootstrap(np.concatenate([fold.groups for fold in folds]))
    row = {
        "accuracy": bootstrap.share(right),
        "by_fold": [float(fold.answers.right.mean()) for fold in folds],
        "macro_f1": float(f1_score(truth, said, average="macro", zero_division=0)),
        "size_bytes": folds[0].size_bytes,
    }
    # Groups that come from image matching can shift with the input's size, and the folds with them.
    same_cases = all(np.array_equal(a.sources, b.sources) for a, b in zip(folds, base, strict=True))
    return row | (paired(reference, right, bootstrap) if folds is not base and same_cases else {})
