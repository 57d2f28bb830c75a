"""The `bt-export` command."""

import argparse
import logging
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from bt_runtime.command import add_command, new_parser, positive, run_command
from bt_runtime.errors import BtError, missing_extra


def main(arguments: Sequence[str] | None = None) -> int:
    parser = new_parser(
        "bt-export", "Train a recipe and export it as one ONNX file.", "bt-export train edge --data scans/"
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    add_command(commands, "recipes", "List the built-in recipes.", "bt-export recipes", partial(_with_extra, _recipes))

    example = "bt-export train edge --data scans/ --output runs/mine"
    train = add_command(commands, "train", "Train, or resume training.", example, partial(_with_extra, _train))
    train.add_argument("recipe", metavar="RECIPE", help="a built-in recipe or a TOML file")
    train.add_argument(
        "--data",
        nargs="+",
        action="extend",
        type=Path,
        required=True,
        metavar="PATH",
        help="class folders or manifests",
    )
    train.add_argument("--output", type=Path, metavar="FOLDER", help="default: runs/RECIPE")
    train.add_argument("--epochs", type=positive, metavar="N", help="short for --set schedule.epochs=N")
    train.add_argument("--set", action="append", default=[], metavar="TABLE.KEY=VALUE", help="change the recipe")
    train.add_argument("--validation-fold", type=positive, metavar="N", help="default: an eighth of the groups")
    train.add_argument("--teacher", type=Path, metavar="RUN", help="a finished run of a larger network, to distil")
    train.add_argument("--seed", type=int, default=0)
    train.add_argument("--device", choices=("auto", "cpu", "cuda"), default="auto")

    example = "bt-export export runs/mine --head knn --precision int8 --output mine.onnx"
    export = add_command(
        commands, "export", "Fuse a finished run into one file.", example, partial(_with_extra, _export)
    )
    export.add_argument("folder", type=Path, metavar="RUN", help="the folder that train wrote")
    export.add_argument("--output", type=Path, metavar="FILE", help="default: RUN/model.onnx")
    export.add_argument(
        "--head",
        default="softmax",
        help="softmax (the default), logistic, knn, svm, linear-svm, tree, forest, xgboost, lightgbm or stack; "
        "of several with commas between, or of `all`, the best on the validation set is taken",
    )
    export.add_argument("--precision", choices=("fp32", "fp16", "int8", "int8-symmetric"), default="fp32")
    return run_command(parser, arguments)


def _with_extra(command: Callable[[argparse.Namespace], None], options: argparse.Namespace) -> int:
    """The commands import what they need themselves, so that a lean install can still say what it lacks."""
    log = logging.getLogger("bt_export")
    log.handlers, log.propagate = [logging.StreamHandler(sys.stderr)], False
    log.setLevel(logging.INFO)
    logging.getLogger("timm").setLevel(logging.ERROR)  # it lists the classifier's weights, which we drop
    try:
        command(options)
    except ModuleNotFoundError as error:
        raise BtError(missing_extra(str(error.name), "export")) from error
    return 0


def _recipes(_options: argparse.Namespace) -> None:
    from bt_export.recipe import built_in, load_recipe

    for name in built_in():
        print(f"{name}  {load_recipe(name).description}")


def _train(options: argparse.Namespace) -> None:
    from bt_export.recipe import load_recipe
    from bt_export.run import Plan, Run
    from bt_export.training.trainer import train

    if options.seed < 0:
        raise BtError(f"the seed is {options.seed}; expected 0 or more")
    recipe = load_recipe(options.recipe, options.set + [f"schedule.epochs={options.epochs}"] * bool(options.epochs))
    data = tuple(path.absolute() for path in options.data)
    teacher = options.teacher and options.teacher.absolute()
    folder = options.output or Path("runs", recipe.name)
    plan = Plan(recipe=recipe, data=data, validation_fold=options.validation_fold, seed=options.seed, teacher=teacher)
    train(Run.start(folder, plan), options.device)
    print(f"trained; next: bt-export export {folder}")


def _export(options: argparse.Namespace) -> None:
    from bt_export.export import export
    from bt_export.heads.families import HEADS
    from bt_export.run import Run

    output = options.output or options.folder / "model.onnx"
    heads = HEADS if options.head == "all" else options.head.split(",")
    info = export(Run.open(options.folder), output, heads, options.precision)
    accuracy = info.scores["validation"]["accuracy"]
    print(f"wrote {output}: {info.head} head, {info.precision}, validation accuracy {accuracy:.1%}")
