"""The commands that judge data and models. Each imports what it alone needs, as torch is slow to load."""

import json
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

from bt_export.cli.training import plan_from
from bt_runtime.errors import BtError
from bt_runtime.support import aligned, printable

_NOTICES = {
    "left_out": "{count} series that their tags keep from any model were left out, such as {example}.",
    "listed_file_by_file": (
        "{count} series share a folder with other groups, such as {example}, and so have a row for each file. "
        "Give each patient a folder, so that training takes them whole."
    ),
    "archives_of_several_groups": (
        "{count} archives hold several patients, who now share a group, such as {example}. "
        "Unpack them to keep those apart."
    ),
}


def evaluate(options: Namespace) -> None:
    """Write the report, and print its counts."""
    from bt_export.evaluation import report, site_fingerprints, tables

    found = report.evaluate(
        options.models, options.data, options.fold, options.backend, options.quick, options.output, options.runs
    )
    data, models = found["data"], found["models"]
    for name, overlap in found["overlap"].items():
        if overlap and overlap["copies"]:
            print(
                printable(f"OVERLAP: {overlap['copies']} of {data['cases']} cases are in the training data of {name}")
            )
    for name, model in models.items():
        if model["adapted"] and not model["site_is_known"]:
            beside = site_fingerprints.path_beside(Path(name))
            print(printable(f"the scans that {name} was adapted to would flatter it; to notice them, keep {beside}"))
        if not found["overlap"][name]:
            print(printable(f"{name} doesn't record which scans trained it; to check for overlap, give --run FOLDER"))
    print(f"{data['selection']}: {data['cases']} cases in {data['groups']} groups")
    if data["left_out"]:
        print(printable(f"left out {data['left_out']} series by their tags, such as {data['left_out_sources'][0]}"))
    keys = ("accuracy", "ok_share", "ok_accuracy")
    rows = [[name, *(tables.percent(model[key]) for key in keys)] for name, model in models.items()]
    print(aligned([["model", "accuracy %", "answered ok %", "accuracy of those %"], *rows]))
    for name, model in models.items():
        for table in tables.breakdowns(model):
            title = table.header[0] if len(models) == 1 else f"{name}: {table.header[0]}"
            print(aligned([[title, *table.header[1:]], *table.rows]))
    for table in tables.headlines(models):  # last, so that they stay on the screen
        print(aligned([table.header, *table.rows]))
    print(printable(f"wrote {options.output / 'report.html'}, report.json and cases.csv"))


def audit(options: Namespace) -> None:
    """Write the grouped manifest, and print the findings."""
    from bt_export.evaluation.audit import FINDINGS
    from bt_export.evaluation.audit import audit as run_audit

    output = options.output or Path("grouped.csv")
    found = run_audit(options.data, output)
    if options.format == "json":
        print(json.dumps(found, indent=2))
        return
    print(f"{found['slices']:7} slices of {found['series']} pictures and series, in {found['groups']} groups")
    for kind, title in FINDINGS.items():
        print(f"{found[kind]['count']:7} {title}")
        for pair in found[kind]["examples"][:1]:
            print(printable(f"          such as {' and '.join(pair)}"))
    if found["test_slices"]:
        shared = found["test_slices_in_training_groups"]
        print(f"{shared:7} of its {found['test_slices']} test slices share a group with its training set")
    if found["accuracy_from_size"] is not None:
        sized, commonest = found["accuracy_from_size"], found["accuracy_of_commonest_label"]
        print(f"The image's size alone gives {sized:.1%} accuracy; the commonest label gives {commonest:.1%}.")
    for kind, notice in _NOTICES.items():
        if found[kind]:
            print(printable(notice.format(count=len(found[kind]), example=found[kind][0])))
    print(printable(f"wrote {output}, in which no group spans two folds; give it to --data"))


def cross_validate(options: Namespace) -> None:
    """Score a recipe on each fold in turn."""
    _compare(options, (), every_fold=True)


def ablate(options: Namespace) -> None:
    """Set a recipe beside its options."""
    named = [name for name in plan_from(options).recipe.options if name not in ("short", *options.option)]
    _compare(options, options.vary or named, options.all_folds)


def _compare(options: Namespace, variants: Sequence[str], every_fold: bool) -> None:
    from bt_export.evaluation.folds import compare
    from bt_export.evaluation.tables import percent

    if options.folds < 2:
        raise BtError(f"--folds is {options.folds}; expected 2 or more")
    plan = plan_from(options)
    folder = options.output or Path("runs", f"{plan.recipe.name}-folds")
    found = compare(plan, variants, options.folds, range(options.folds if every_fold else 1), folder, options.device)
    table = [["variant", "accuracy %", "by fold", "macro F1", "against the first", "McNemar p", "MB"]]
    for name, row in found["variants"].items():
        if "error" not in row:
            by_fold = " ".join(f"{100 * value:.1f}" for value in row["by_fold"])
            against = [percent(row["difference"]), f"{row['mcnemar']['p']:.3g}"] if "mcnemar" in row else ["-", "-"]
            size = f"{row['size_bytes'] / 1e6:.1f}"
            table.append([name, percent(row["accuracy"]), by_fold, f"{100 * row['macro_f1']:.1f}", *against, size])
    print(aligned(table), end="")
    if found["leaking"]:
        print("LEAKING: the folds are by image, so copies of the scored images were trained on; these figures flatter")
    for name, row in found["variants"].items():
        if "error" in row:
            print(printable(f"{name} could not run: {row['error']}"))
    if test := found["friedman"]:
        apart = "; ".join(f"{pair['first']} and {pair['second']}" for pair in test["pairs"] if pair["p"] < 0.05)
        print(
            printable(
                f"Friedman: chi-square {test['chi_square']:.2f}, p = {test['p']:.3g}. Apart: {apart or 'no pair'}"
            )
        )
    print(printable(f"wrote {folder / 'results.json'}"))
