"""The `bt-export` command's arguments. The commands themselves are imported late: a lean install lacks their needs."""

import argparse
import logging
import sys
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

from bt_runtime.cli import add_command, new_parser, positive, run_command
from bt_runtime.engines import ENGINES
from bt_runtime.errors import BtError, missing_extra

_PRECISIONS = ("fp32", "fp16", "int8", "int8-symmetric")


def main(arguments: Sequence[str] | None = None) -> int:
    description = "Train a recipe, export it as one ONNX file, adapt that to a site, and evaluate it."
    parser = new_parser("bt-export", description, "bt-export train edge --data scans/")
    commands = parser.add_subparsers(metavar="COMMAND")
    _add_training(commands)
    _add_adaptation(commands)
    _add_evaluation(commands)
    return run_command(parser, arguments)


def _add_training(commands: Any) -> None:
    add = partial(_add, commands, "bt_export.cli.training")
    recipes = add("recipes", "List the built-in recipes, or one recipe's options.", "mica")
    recipes.add_argument("recipe", nargs="?", metavar="RECIPE")

    train = add("train", "Train, or resume training.", "edge --data scans/ --output runs/mine")
    _add_plan(train)
    train.add_argument("--output", type=Path, metavar="FOLDER", help="default: runs/RECIPE")
    train.add_argument("--validation-fold", type=positive, metavar="N", help="default: an eighth of the groups")
    unseen = "keep these sites of the manifests out of training, and validate on them too"
    train.add_argument("--validation-site", nargs="+", action="extend", default=[], metavar="SITE", help=unseen)
    train.add_argument("--teacher", type=Path, metavar="RUN", help="a finished run of a larger network, to distil")
    train.add_argument("--start-from", metavar="WEIGHTS", help="`edge`, or a file from `export --weights`")

    export = add("export", "Fuse a finished run into one file.", "runs/mine --precision int8 --output mine.onnx")
    export.add_argument("source", metavar="RUN", help="the folder that train wrote; with --untrained, a recipe")
    export.add_argument("--output", type=Path, metavar="FILE", help="default: RUN/model.onnx")
    export.add_argument(
        "--head",
        default="",
        help="such as softmax, knn, svm or forest; of several with commas between, or of `all`, the best on the "
        "validation set is taken; default: the recipe's",
    )
    export.add_argument("--precision", choices=_PRECISIONS, default="fp32")
    export.add_argument("--name", help="what reports call the trained model; default: its recipe's name")
    export.add_argument("--weights", type=Path, metavar="FILE", help="also write the weights, for `train --start-from`")
    public = "put the training slices' fingerprints into the file; whoever has a slice can then tell that it was used"
    export.add_argument("--fingerprints", action="store_true", help=public)
    export.add_argument("--untrained", action="store_true", help="random weights, to profile hardware without data")
    _add_changes(export)

    description = "Make a file for the C library, which takes a scanner's raw series and gives the whole answer."
    firmware = add("firmware", description, "edge --output firmware.onnx")
    firmware.add_argument("model", metavar="MODEL", help="a file or a shipped model")
    firmware.add_argument("--output", type=Path, required=True, metavar="FILE", help="a test scan goes to FILE.raw")
    frames = firmware.add_argument_group("for single upright frames of one matrix, in place of series")
    frames.add_argument("--matrix", type=_matrix, metavar="ROWSxCOLUMNS")
    frames.add_argument("--dtype", choices=("uint8", "uint16", "int16", "float32"), help="default: uint16")
    frames.add_argument("--aspect", type=float, help="a pixel's height over its width; default: 1")

    denoiser = add("train-denoiser", "Train DnCNN and its slim student.", "--data scans/ --output runs/denoiser")
    _add_data(denoiser)
    denoiser.add_argument("--output", type=Path, required=True, metavar="FOLDER")
    denoiser.add_argument("--steps", type=positive, default=50_000, metavar="N", help="default: 50,000")
    denoiser.add_argument("--bfloat16", action="store_true", help="mixed precision")
    denoiser.add_argument("--device", choices=("auto", "cpu", "cuda"), default="auto")

    slices = add("slices", "Cut volumes with masks and grades into labelled slices.", "BraTS2020/ --output slices/")
    slices.add_argument("folder", type=Path, metavar="FOLDER", help="holds PATIENT_seg.nii.gz and PATIENT_t2.nii.gz")
    slices.add_argument("--output", type=Path, required=True, metavar="FOLDER")
    slices.add_argument("--sequences", default="t2,flair", metavar="NAME,NAME", help="default: t2,flair")
    slices.add_argument("--grades", type=Path, metavar="CSV", help="default: name_mapping.csv, or HGG and LGG folders")
    slices.add_argument("--step", type=positive, default=3, metavar="N", help="take every Nth slice; default: 3")


def _add_adaptation(commands: Any) -> None:
    description = "Fit a model file to a site's scans, or give it another precision."
    adapt = _add(commands, "bt_export.cli.adaptation", "adapt", description, "edge --data site.csv --output site.onnx")
    adapt.add_argument("model", metavar="MODEL", help="a file or a shipped model")
    _add_data(adapt)
    adapt.add_argument("--output", type=Path, required=True, metavar="FILE", help="written only if it is no worse")
    adapt.add_argument("--precision", choices=_PRECISIONS, help="default: the model's")
    target = "the share of exams with a tumour to find, such as 0.95; default: lose none and add no false alarm"
    adapt.add_argument("--sensitivity", type=_share, metavar="SHARE", help=target)
    adapt.add_argument("--folds", type=positive, default=5, metavar="K", help="of cross-validation; default: 5")
    adapt.add_argument("--steps", type=positive, default=400, metavar="N", help="of tuning the mask; default: 400")
    adapt.add_argument("--keep-mask", action="store_true", help="don't tune the mask, though the data has masks")
    adapt.add_argument("--name", help="what reports call the model; default: its file's name")


def _add_evaluation(commands: Any) -> None:
    add = partial(_add, commands, "bt_export.cli.evaluation")
    description = "Score model files by study, series and picture, into report.html, report.json and cases.csv."
    evaluate = add("evaluate", description, "mine.onnx edge --data scans/ --output evaluation")
    evaluate.add_argument("models", nargs="+", metavar="MODEL", help="files or shipped models")
    _add_data(evaluate)
    evaluate.add_argument("--output", type=Path, required=True, metavar="FOLDER")
    which = "a fold's number, `test` for the publisher's test set, or `all`; default: fold 0 if there is one, or all"
    evaluate.add_argument("--fold", metavar="N", help=which)
    runs = "the folders that the models were exported from, to notice scans that trained them; default: a model's own"
    evaluate.add_argument(
        "--run", dest="runs", nargs="+", action="extend", type=Path, default=[], metavar="FOLDER", help=runs
    )
    evaluate.add_argument("--backend", choices=("auto", *ENGINES), default="auto")
    evaluate.add_argument("--quick", action="store_true", help="leave out robustness, embeddings and explanations")

    audit = add("audit", "Find copies, conflicting labels and leaks.", "--data scans/ --output grouped.csv")
    _add_data(audit)
    audit.add_argument("--output", type=Path, metavar="FILE", help="the grouped manifest; default: grouped.csv")
    audit.add_argument("--format", choices=("table", "json"), default="table")

    folds = add("cross-validate", "Cross-validate a recipe by group.", "mica --option short --data scans/ --folds 5")
    ablate = add("ablate", "Compare a recipe with its options.", "mica --data scans/ --vary no-dilation svm")
    ablate.add_argument("--vary", nargs="+", action="extend", metavar="OPTION", help="default: all but `short`")
    ablate.add_argument("--all-folds", action="store_true", help="default: only the first is held out")
    for command in (folds, ablate):
        _add_plan(command)
        command.add_argument("--folds", type=positive, default=5, metavar="K", help="default: 5")
        command.add_argument("--output", type=Path, metavar="FOLDER", help="default: runs/RECIPE-folds")


def _add(commands: Any, module: str, name: str, description: str, example: str) -> argparse.ArgumentParser:
    run = partial(_run, module, name.replace("-", "_"))
    return add_command(commands, name, description, f"bt-export {name} {example}", run)


def _add_data(parser: argparse.ArgumentParser) -> None:
    explained = "manifests, class folders, or the folders of BraTS or nnU-Net"
    parser.add_argument("--data", nargs="+", action="extend", type=Path, required=True, metavar="PATH", help=explained)


def _add_changes(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--option", action="append", default=[], metavar="NAME", help="one of the recipe's options")
    parser.add_argument("--set", action="append", default=[], metavar="TABLE.KEY=VALUE", help="change the recipe")


def _add_plan(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("recipe", metavar="RECIPE", help="a built-in recipe or a TOML file")
    _add_data(parser)
    _add_changes(parser)
    parser.add_argument("--epochs", type=positive, metavar="N", help="short for --set schedule.epochs=N")
    leaks = "`publisher` ignores groups, as the papers do; it leaks, and is only for comparing with them"
    parser.add_argument("--split", choices=("groups", "publisher"), default="groups", help=leaks)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", choices=("auto", "cpu", "cuda"), default="auto")


def _matrix(text: str) -> tuple[int, int]:
    rows, _, columns = text.lower().partition("x")
    return positive(rows), positive(columns)


def _share(text: str) -> float:
    with suppress(ValueError):
        if 0.5 <= float(text) < 1:
            return float(text)
    raise argparse.ArgumentTypeError(f"found {text!r}; expected a share from 0.5 to below 1, such as 0.95")


def _run(module: str, function: str, options: argparse.Namespace) -> int:
    log = logging.getLogger("bt_export")
    log.handlers, log.propagate = [logging.StreamHandler(sys.stderr)], False
    log.setLevel(logging.INFO)
    logging.getLogger("timm").setLevel(logging.ERROR)  # it lists the classifier's weights, which we drop
    try:
        getattr(import_module(module), function)(options)
    except ModuleNotFoundError as error:
        raise BtError(missing_extra(str(error.name), "export")) from error
    return 0
