"""Train, export and score the published methods on their short schedules, for the table in docs/recipes.md."""

import argparse
import csv
import json
import random
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple


class Trial(NamedTuple):
    manifest: str
    training: str  # arguments of `bt-export train`, after the recipe
    exports: dict[str, str]  # a name for each file, and its arguments of `bt-export export`
    slices: int | None = None  # a random part of the manifest, of the paper's size
    on_groups: str = ""  # more arguments of `bt-export train`, for the split by group


_HEADS = {name: f"--head {name}" for name in ("knn", "softmax", "svm", "forest")}
_LATE_TAP = "--option efficientnet-273 --option svm --set features.pooling=mean"
TRIALS = {
    "mica": Trial("nickparvar", "--option short", _HEADS, on_groups="--epochs 4"),
    "gamma-glcm": Trial("nickparvar", "--option short --option slim", {"stack": "", "tap-273": _LATE_TAP}, 2100),
    "xcepfusion": Trial("br35h", "--option stand-in", {"logistic": ""}),
    "squeezed-eff": Trial("nickparvar", "--option short --option stand-in", {"softmax": "", "tta": "--option tta"}),
    "vbm-cnn": Trial("navoneel", "--option short", {"softmax": ""}),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with the manifests")
    parser.add_argument("output", type=Path, help="runs resume from here")
    parser.add_argument("--recipes", nargs="+", choices=TRIALS, default=list(TRIALS))
    parser.add_argument("--splits", nargs="+", choices=("publisher", "groups"), default=["publisher", "groups"])
    parser.add_argument("--exports", nargs="+", help="default: all")
    options, passed_on = parser.parse_known_args()
    options.output.mkdir(parents=True, exist_ok=True)
    for recipe in options.recipes:
        trial = TRIALS[recipe]
        manifest = _manifest(options.data.absolute(), trial, options.output / f"{recipe}.csv")
        for split in options.splits:
            run = options.output / f"{recipe}-{split}"
            settings = [*trial.training.split(), *trial.on_groups.split() * (split == "groups"), *passed_on]
            _run("train", recipe, *settings, "--data", manifest, "--split", split, "--output", run)
            for name, arguments in trial.exports.items():
                if name in (options.exports or trial.exports):
                    model, fold = run / f"{name}.onnx", "test" if split == "publisher" else "0"
                    _run("export", run, *arguments.split(), "--output", model)
                    _run("evaluate", model, "--data", manifest, "--fold", fold, "--quick", "--output", run / name)
                    (found,) = json.loads((run / name / "report.json").read_text())["models"].values()
                    value, (low, high), count = (found["accuracy"][key] for key in ("value", "bootstrap", "count"))
                    size = f"{model.stat().st_size / 1e6:.1f} MB"
                    print(
                        f"{recipe}, {name}, {split}: {value:.1%} ({low:.1%} to {high:.1%}) of {count}; {size}",
                        flush=True,
                    )


def _manifest(data: Path, trial: Trial, target: Path) -> Path:
    """Where the publisher has no split, a random fifth of the images is the test set, as in the papers."""
    with (data / f"{trial.manifest}.csv").open() as stream:
        rows = list(csv.DictReader(stream))
    drawn = random.Random(0).sample(range(len(rows)), trial.slices or len(rows))
    for place, index in enumerate(drawn):
        if trial.slices or not rows[index]["split"]:
            rows[index]["split"] = "train" if place % 5 else "test"
    with target.open("w", newline="") as stream:
        writer = csv.DictWriter(stream, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows[index] | {"path": data / rows[index]["path"]} for index in sorted(drawn))
    return target


def _run(*arguments: object) -> None:
    subprocess.run([Path(sys.executable).with_name("bt-export"), *map(str, arguments)], stdout=sys.stderr, check=True)


if __name__ == "__main__":
    main()
