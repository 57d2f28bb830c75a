"""From a model file and a site's scans to a model file that is no worse for that site, or to none."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import onnx
from tqdm import tqdm

import bt_models
from bt_export.adapt import site
from bt_export.adapt.choice import Choice, CrossValidation
from bt_export.adapt.comparison import Change, compare, leading
from bt_export.adapt.decision import Decision
from bt_export.adapt.graphs import ADAPTED, generation
from bt_export.adapt.precision import converted
from bt_export.errors import AdaptError
from bt_export.evaluation import site_fingerprints
from bt_export.evaluation.outcomes import Outcome
from bt_export.graph import finish
from bt_runtime.model import Model, ModelInfo, load_model

LEAST_PATIENTS = 5
_BAR = "{desc}: step {n_fmt} of {total_fmt} |{bar}| {elapsed}"


@dataclass(frozen=True)
class Wishes:
    """What the site asks for."""

    precision: str | None = None  # None keeps the model's
    sensitivity: float | None = None
    folds: int = 5
    steps: int = 400  # of tuning the mask; 0 leaves it as it is
    name: str | None = None


class Adaptation(NamedTuple):
    """What came of it."""

    before: list[Outcome]
    choice: Choice
    changes: list[Change]
    folds: int  # 0 if there were too few patients to cross-validate
    notes: list[str]
    written: ModelInfo | None


def adapt(model: Model, data: Sequence[Path], output: Path, wishes: Wishes) -> Adaptation:
    """It writes `output` only if the model gains, or if it got the precision or the target that was asked for."""
    if wishes.sensitivity is not None and model.info.background is None:
        raise AdaptError(f"{model.info.name} has no class that means no tumour, so it has no sensitivity to set")
    is_converted = wishes.precision not in (None, model.info.precision)
    with tqdm(desc="classifying", total=4 + is_converted, initial=1, bar_format=_BAR, disable=None, leave=False) as bar:

        def begin(step: str) -> None:
            bar.set_description_str(step, refresh=False)
            bar.update()
            bar.refresh()

        outcomes = before = site.first_answers(model, data)
        obstacle = _obstacle(model.info, before)
        if obstacle and (wishes.sensitivity is not None or not is_converted):
            raise AdaptError(obstacle)
        if wishes.sensitivity is not None and not any(one.has_tumour for one in before):
            raise AdaptError("found no tumour in the data; a target sensitivity is set on cases with one")
        start = model
        if wishes.precision and is_converted:
            begin(f"converting to {wishes.precision}")
            start, outcomes = converted(model, wishes.precision, before)

        if obstacle:
            bar.update(2)
            choice, folds = Choice(start, outcomes, [], Decision(), []), 0
            notes = [f"Nothing was refitted: {obstacle}."]
        else:
            folds = min(wishes.folds, len(site.patients(before)))
            trial = CrossValidation(start, outcomes, folds)
            begin("tuning")
            if wishes.steps:
                trial.tune_mask(wishes.steps)
            begin("refitting")
            choice, notes = trial.choose(wishes.sensitivity), trial.notes
        adaptation = Adaptation(before, choice, compare(before, choice.outcomes), folds, notes, None)
        if choice.is_unchanged and not is_converted and not meets(wishes.sensitivity, adaptation.changes):
            return adaptation
        begin("checking")
        info = _described(model, adaptation, wishes, wishes.name or output.stem)
        known = site_fingerprints.joined(site_fingerprints.kept_for(model), site.fingerprints_of(before))
        written = finish.write(onnx.load_from_string(choice.model.data), info, output)
        site_fingerprints.keep(load_model(output), known)
        return adaptation._replace(written=written)


def meets(sensitivity: float | None, changes: Sequence[Change]) -> bool:
    """Whether there is a target, and the studies and pictures reach it."""
    return sensitivity is not None and all(one.after["value"] >= sensitivity for one in leading(changes, "found"))


def _obstacle(info: ModelInfo, outcomes: Sequence[Outcome]) -> str:
    """Why nothing but the precision can change, if that is so."""
    if info.background is None:
        return f"{info.name} has no class that means no tumour, so only its --precision can change"
    if (count := len(site.patients(outcomes))) < LEAST_PATIENTS:
        return (
            f"found {count} patients, and cross-validation needs {LEAST_PATIENTS}; "
            "if there are more, tell them apart with a manifest's `group` column"
        )
    return ""


def _described(original: Model, adaptation: Adaptation, wishes: Wishes, name: str) -> ModelInfo:
    """With counts, but nothing that names or could confirm a scan."""
    info, choice = adaptation.choice.model.info, adaptation.choice
    earlier = original.info.provenance.get(ADAPTED, {})
    target = wishes.sensitivity
    if choice.decision == Decision() and not meets(target, adaptation.changes):  # the cut is where it was
        target = earlier.get("target_sensitivity")
    record = {
        "times": generation(original.info) + 1,
        "from": original.info.name,
        "from_checksum": original.checksum,
        "patients": len(site.patients(adaptation.before)),
        "tuned_mask": choice.tuned_sequences,
        "calibrated": choice.calibrated_sequences,
        "target_sensitivity": target,
    }
    figures: dict[str, dict[str, Any]] = {}
    for one in adaptation.changes:
        values = {"before": round(one.before["value"], 4), "after": round(one.after["value"], 4)}
        figures.setdefault(one.unit, {})[one.key] = values | {"patients": one.patients}
    is_public = any(info.fingerprints == load_model(shipped).info.fingerprints for shipped in bt_models.shipped())
    return replace(
        info,
        name=name,
        format_version=ModelInfo.format_version,
        provenance=info.provenance | {ADAPTED: record},
        scores=info.scores | {ADAPTED: figures},
        fingerprints=info.fingerprints if is_public else "",
    )
