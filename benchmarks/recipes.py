"""Train, export and score the published methods, and print the table of docs/recipes.md.

Arguments that it doesn't know go to `bt-export train` and `cross-validate`, such as `--set schedule.bfloat16=true`.
"""

import argparse
import csv
import json
import random
import sys
from collections.abc import Iterator, Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any, NamedTuple

from bt_export.cli.main import main as bt_export


class File(NamedTuple):
    """One row of the table."""

    name: str
    arguments: str = ""  # of `bt-export export`
    published: str = ""  # its paper's accuracy


class Trial(NamedTuple):
    """One way to train, and the files that are exported from it."""

    training: str  # arguments of `bt-export train` or `cross-validate`
    manifest: str
    files: Sequence[File]
    slices: int | None = None  # train and test on a random part of the manifest, of the paper's size
    cross_validates: bool = False
    on_groups: str = ""  # more arguments for the split by group

    def arguments(self, split: str) -> list[str]:
        return [*self.training.split(), *self.on_groups.split() * (split == "groups")]


_LATE_TAP = "--option efficientnet-273 --option svm --set features.pooling=mean"
TRIALS = {
    "mica": Trial(
        "mica --option short",
        "nickparvar",
        [
            File("knn", published="96.58"),
            File("knn-fp16", "--precision fp16"),
            File("knn-int8", "--precision int8"),
            File("softmax", "--option softmax", "93.67"),
            File("svm", "--option svm", "96.23"),
            File("forest", "--option forest", "93.24"),
        ],
        on_groups="--epochs 4",
    ),
    "gamma-glcm": Trial(
        "gamma-glcm --option slim --option short",
        "nickparvar",
        [File("tap-115", published="99.05"), File("tap-273", _LATE_TAP)],
        slices=2100,
    ),
    "gamma-glcm-trained-tap": Trial(
        "gamma-glcm --option slim --option trained-tap", "nickparvar", [File("tap-115")], slices=2100
    ),
    "xcepfusion": Trial("xcepfusion --option stand-in", "br35h", [File("logistic", published="99.00")]),
    "xcepfusion-relu": Trial(
        "xcepfusion --option stand-in --set network.backbone=mobilenetv4_conv_small.e2400_r224_in1k",
        "br35h",
        [File("logistic"), File("logistic-int8", "--precision int8")],
    ),
    "squeezed-eff": Trial(
        "squeezed-eff --option stand-in --option short",
        "nickparvar",
        [File("softmax", published="98.93"), File("views", "--option tta", "99.08")],
    ),
    "vbm-cnn": Trial(
        "vbm-cnn --option augment-first --option wide --folds 10",
        "navoneel",
        [File("softmax", published="98")],
        cross_validates=True,
        on_groups="--folds 3",
    ),
}
_SPLITS = {"publisher": "test", "groups": "0"}  # and what each is scored on
_REFUSED = "refused"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("data", type=Path, help="the folder with the manifests")
    parser.add_argument("output", type=Path, help="runs resume from here, and finished scores are kept")
    parser.add_argument("--trials", nargs="+", choices=TRIALS, default=list(TRIALS))
    options, passed_on = parser.parse_known_args()
    options.output.mkdir(parents=True, exist_ok=True)
    print("| Trial | File | The paper | Ours, split by image (leaks) | Ours, unseen groups | MB |")
    print("|---|---|--:|--:|--:|--:|")
    for name in options.trials:
        trial = TRIALS[name]
        scored = _cross_validated if trial.cross_validates else _held_out
        whole = options.data.absolute() / f"{trial.manifest}.csv"
        for file, cells in zip(trial.files, scored(trial, whole, options.output / name, passed_on), strict=True):
            print(f"| {' | '.join([name, file.name, file.published, *cells])} |", flush=True)


def _held_out(trial: Trial, whole: Path, stem: Path, passed_on: Sequence[str]) -> Iterator[list[str]]:
    """A publisher's training set holds most of fold 0, so it takes a second run to score unseen groups."""
    drawn = random_split(whole, trial.slices, stem.with_suffix(".csv"))
    runs = {split: stem if drawn else Path(f"{stem}-{split}") for split in _SPLITS}
    manifests = {"publisher": drawn or whole, "groups": whole}
    for split in ["publisher"] if drawn else _SPLITS:
        where = "--data", manifests[split], "--split", split, "--output", runs[split]
        _run("train", *trial.arguments(split), *passed_on, *where)
    for file in trial.files:
        models = {split: run / f"{file.name}.onnx" for split, run in runs.items()}
        cells = [_scored(models[split], file, manifests[split], fold) for split, fold in _SPLITS.items()]
        yield [*cells, next((_megabytes(one.stat().st_size) for one in models.values() if one.exists()), "")]


def _scored(model: Path, file: File, manifest: Path, fold: str) -> str:
    report = model.with_name(f"{file.name}-{fold}") / "report.json"
    if not model.exists() and not _succeeds("export", model.parent, *file.arguments.split(), "--output", model):
        return _REFUSED
    if not report.exists():
        _run("evaluate", model, "--data", manifest, "--fold", fold, "--quick", "--output", report.parent)
    found = json.loads(report.read_text())
    (scores,), (overlap,) = found["models"].values(), found["overlap"].values()
    # A split by image keeps the copies of fold 0 that lie in other folds, so their groups are not unseen.
    is_partly_seen = fold == _SPLITS["groups"] and overlap["copies"]
    return _percent(overlap["accuracy_of_the_rest"] if is_partly_seen else scores["accuracy"])


def _cross_validated(trial: Trial, whole: Path, stem: Path, passed_on: Sequence[str]) -> Iterator[list[str]]:
    found = []
    for split in _SPLITS:
        results = Path(f"{stem}-{split}", "results.json")
        if not results.exists():
            where = "--data", whole, "--split", split, "--output", results.parent
            _run("cross-validate", *trial.arguments(split), *passed_on, *where)
        found += json.loads(results.read_text())["variants"].values()
    yield [*(_percent(one["accuracy"]) for one in found), _megabytes(found[0]["size_bytes"])]


def random_split(whole: Path, count: int | None, target: Path) -> Path | None:
    """A manifest without fold 0, in which a random fifth of the images is the test set, as in the papers.

    None if the publisher's own split of the whole set serves.
    """
    with whole.open() as stream:
        rows = [row for row in csv.DictReader(stream) if row["fold"] != "0"]
    if count is None and all(row["split"] for row in rows):
        return None
    drawn = random.Random(0).sample(rows, count or len(rows))
    with target.open("w", newline="") as stream:
        writer = csv.DictWriter(stream, list(rows[0]))
        writer.writeheader()
        for place, row in enumerate(drawn):
            writer.writerow(row | {"path": whole.parent / row["path"], "split": "train" if place % 5 else "test"})
    return target


def _percent(share: dict[str, Any]) -> str:
    low, high = share["bootstrap"]
    return f"{100 * share['value']:.1f} ({100 * low:.1f} to {100 * high:.1f})"


def _megabytes(size: int) -> str:
    return f"{size / 1e6:.1f}"


def _succeeds(*arguments: object) -> bool:
    with redirect_stdout(sys.stderr):
        return bt_export([str(one) for one in arguments]) == 0


def _run(*arguments: object) -> None:
    if not _succeeds(*arguments):
        sys.exit(f"bt-export {arguments[0]} failed")


if __name__ == "__main__":
    main()
