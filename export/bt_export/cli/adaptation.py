"""The command that adapts a model to a site."""

import logging
import math
from argparse import Namespace
from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path

from tqdm.contrib.logging import logging_redirect_tqdm

from bt_export.adapt import site
from bt_export.adapt.adaptation import Adaptation, Wishes, meets
from bt_export.adapt.adaptation import adapt as run_adaptation
from bt_export.adapt.comparison import TITLES, Change, leading
from bt_export.adapt.graphs import generation
from bt_export.errors import AdaptError
from bt_export.evaluation import site_fingerprints
from bt_export.evaluation.measures import Record
from bt_export.evaluation.scores import UNITS
from bt_export.evaluation.tables import percent
from bt_runtime.model import load_model
from bt_runtime.support import aligned, check_writable, printable


def adapt(options: Namespace) -> None:
    """Print before and after, and end in an error if nothing was written."""
    model, output = load_model(options.model), options.output
    if options.folds < 2:
        raise AdaptError(f"--folds is {options.folds}; expected 2 or more")
    if output.suffix != ".onnx" or output.is_dir():
        raise AdaptError(f"{output} is no model file; give an --output that ends in .onnx")
    if output.exists() and output.samefile(Path(model.source)):
        raise AdaptError(f"{output} is the model to start from, and would be lost; give another --output")
    check_writable(output.parent)
    steps = 0 if options.keep_mask else options.steps
    wishes = Wishes(options.precision, options.sensitivity, options.folds, steps, options.name)
    with logging_redirect_tqdm([logging.getLogger("bt_export")]):
        found = run_adaptation(model, options.data, output, wishes)

    heads = [one for one in found.before if one.is_head]
    tumours = len({one.patient for one in heads if one.has_tumour})
    masked = len({one.patient for one in heads if site.has_mask(one)})
    print(f"{len(site.patients(heads))} patients, {tumours} with a tumour and {masked} with a mask.", end=" ")
    print(f"Cross-validated by patient in {found.folds} folds, with" if found.folds else "With", "95 % intervals.\n")
    for unit, changes in groupby(found.changes, lambda one: one.unit):
        print(aligned([[UNITS[unit], "before", "after", "change"], *map(_row, changes)]))
    for line in (*_what_changed(found), *found.notes, *_claims(found.changes), *_target(found, wishes.sensitivity)):
        print(printable(line))
    if generation(model.info) and not site_fingerprints.kept_for(model):
        print("This model was adapted before. If that was to some of these scans, both its figures flatter it.")
    if not found.written:
        kept = f", so {output} is as it was" if output.exists() else ""
        raise AdaptError(printable(f"nothing was gained, and nothing was written{kept}; keep using {options.model}"))
    print(printable(f"wrote {output} in {found.written.precision}; next: bt predict SCANS --model {output}"))


def _row(change: Change) -> list[str]:
    if change.is_count:
        sides = [f"{one['hits']} of {one['count']}, {percent(one)} %" for one in (change.before, change.after)]
        return [TITLES[change.key], *sides, _figure(change.difference, "+.1f", 100)]
    sides = [_figure(one, ".3f") for one in (change.before, change.after)]
    return [TITLES[change.key], *sides, _figure(change.difference, "+.3f")]


def _figure(figure: Record, style: str, scale: float = 1) -> str:
    return "{} ({} to {})".format(*(format(scale * value, style) for value in (figure["value"], *figure["bootstrap"])))


def _what_changed(found: Adaptation) -> Iterator[str]:
    choice = found.choice
    if choice.tuned_sequences:
        yield f"Tuned the mask for {', '.join(choice.tuned_sequences)}."
    if choice.calibrated_sequences:
        yield f"Refitted the calibration for {', '.join(choice.calibrated_sequences)}."
    if choice.decision.info:
        yield "Raised the thresholds for an `ok`."


def _claims(changes: Sequence[Change]) -> Iterator[str]:
    sure = [one for one in changes if one.is_sure]
    for one in sure:
        yield f"Surely {'better' if one.gain > 0 else 'worse'}: {one.title}."
    if any(one.gain and not one.is_sure for one in changes):
        yield f"There are too few cases to claim {'any other' if sure else 'any'} change: it could be chance."


def _target(found: Adaptation, sensitivity: float | None) -> Iterator[str]:
    if sensitivity is None:
        return
    is_met = meets(sensitivity, found.changes)
    for one in leading(found.changes, "found"):
        yield (
            f"The target sensitivity of {100 * sensitivity:g} % is {'met' if is_met else 'NOT met'}: "
            f"{one.after['hits']} of {one.after['count']} {UNITS[one.unit].lower()} with a tumour were found."
        )
        if is_met and one.after["bootstrap"][0] < sensitivity:
            needed = math.ceil(math.log(0.025) / math.log(sensitivity))
            yield f"That is too few to claim it, which takes at least {needed} patients without a miss."
    if not leading(found.changes, "free_notumor"):
        yield "The data has no case without a tumour, so the false alarms at this setting are unknown."
