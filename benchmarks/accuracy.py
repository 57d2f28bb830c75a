"""Print the model card's figures: a model's answers through `bt predict` on one fold of the public data."""

import argparse
import csv
import json
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from PIL import Image
from skimage import data as pictures

from bt_export.evaluation.metrics import Answers, overall
from bt_export.evaluation.statistics import Bootstrap
from bt_runtime import Classifier
from bt_runtime.decision import Answer
from bt_runtime.model import load_model
from bt_runtime.scans import nifti

Row = dict[str, Any]

_HEALTHY = "notumor"
# Training sees only generated outliers, so all of these are of kinds that it has not seen.
_NOT_MR = (
    "astronaut brick camera cell checkerboard chelsea clock coffee coins colorwheel grass gravel horse "
    "hubble_deep_field immunohistochemistry logo microaneurysms moon page retina rocket text"
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with the manifests")
    parser.add_argument("--model", default="edge")
    parser.add_argument("--backend", default="onnxruntime")
    parser.add_argument("--fold", default="0", help="fold 0 also takes the test-only series")
    options = parser.parse_args()
    print("| Measure | Figure | 95 % interval | Slices | Groups |\n|---|--:|--:|--:|--:|")
    for line in _lines(options):
        print(f"| {line} |", flush=True)


def _lines(options: argparse.Namespace) -> Iterator[str]:
    nick, br35h, heads = (_answers(options, name) for name in ("nickparvar", "br35h", "heads"))
    ok = [row for row in nick if row["status"] == "ok"]
    yield _share("Nickparvar: four-class accuracy", nick, [row["label"] == row["truth"] for row in nick])
    for name in sorted({row["truth"] for row in nick}):
        rows = [row for row in nick if row["truth"] == name]
        yield _share(f"Nickparvar: recall of {name}", rows, [row["label"] == name for row in rows])
    yield _share("Nickparvar: slices answered `ok`", nick, [row["status"] == "ok" for row in nick])
    yield _share("Nickparvar: accuracy of the `ok` answers", ok, [row["label"] == row["truth"] for row in ok])
    answered = [row for row in nick if row["label"]]
    yield _line("Nickparvar: expected calibration error, 15 bins", answered, _calibration_error(options, answered))
    for title, rows in (("Nickparvar", nick), ("Br35H", br35h)):
        tumours = [row for row in rows if row["truth"] != _HEALTHY]
        yield _share(f"{title}: tumours found", tumours, list(map(_flagged, tumours)))
        missed = [(row["status"], row["label"]) == ("ok", _HEALTHY) for row in tumours]
        yield _share(f"{title}: tumours answered `ok` + `notumor`", tumours, missed)
    title = "Nickparvar: slices whose probabilities move over 0.02 when five pixels are made very bright"
    yield _share(title, answered, _moved_by_spikes(options, answered))
    boxed = list({row["source"]: row for row in nick + br35h if row["x0"]}.values())
    yield _share(
        "Boxed tumours: peak inside the box, a miss counting as outside", boxed, list(map(_peak_inside, boxed))
    )
    found = list(filter(_flagged, boxed))
    yield _share("Boxed tumours that were found: peak inside the box", found, list(map(_peak_inside, found)))

    slices = [one | {"group": head["group"]} for head in heads for one in head["slices"] if one["label"]]
    yield _share("Tumour-free heads: brain slices flagged", slices, list(map(_flagged, slices)))
    slices = list(_in_other_planes(options, heads))
    yield _share(
        "The same heads, cut in the other two planes: brain slices flagged", slices, list(map(_flagged, slices))
    )
    flagged, uncertain = sum(map(_flagged, heads)), sum(row["status"] == "uncertain" for row in heads)
    yield f"Tumour-free heads: series flagged | {flagged} of {len(heads)}; {uncertain} `uncertain` | | |"
    counts = Counter(row["status"] for row in _not_mr(options))
    yield f"Pictures that are not MR: `ok` | {counts['ok']} of {counts.total()}; {counts['rejected']} `rejected` | | |"
    for name in ("schwannoma", "healthy") if options.fold == "0" else ():
        (row,) = _predict(options, [options.data / "dicom" / name])
        marks = "".join("T" if _flagged(one) else "." if one["label"] else "-" for one in row["slices"])
        peak = f"; peak at {row['lesion']['peak']}" if row["lesion"] else ""
        yield f"Series `{name}` | `{row['status']}`, {row['label']}; slices `{marks}`{peak} | | {len(marks)} | 1"


def _predict(options: argparse.Namespace, paths: Sequence[Path]) -> list[Row]:
    command = [str(Path(sys.executable).with_name("bt")), "predict", "--format", "jsonl", *map(str, paths)]
    done = subprocess.run(
        [*command, "--model", options.model, "--backend", options.backend, "--profile", "none"],
        capture_output=True,
        check=True,
    )
    return list(map(json.loads, done.stdout.splitlines()))


def _answers(options: argparse.Namespace, name: str) -> list[Row]:
    with (options.data / f"{name}.csv").open() as stream:
        rows = [row for row in csv.DictReader(stream) if row["fold"] == options.fold]
    answers = _predict(options, [options.data / row["path"] for row in rows])
    return [row | {"truth": row["label"]} | answer for row, answer in zip(rows, answers, strict=True)]


def _in_other_planes(options: argparse.Namespace, heads: list[Row]) -> Iterator[Row]:
    classifier = Classifier(options.model, options.backend)
    for head in heads:
        volume = nifti.load(head["source"], Path(head["source"]).read_bytes())
        if np.ptp(volume.spacing_mm) < 0.1:  # thick slices reformat to a smear
            for axis in {0, 1, 2} - {volume.slicing_axis()}:
                arrays = (
                    one.view.upright(one.content) for one in volume.slices(axis) if isinstance(one.content, np.ndarray)
                )
                yield from (
                    one.to_dict() | {"group": head["group"]} for one in classifier.predict_many(arrays) if one.label
                )


def _moved_by_spikes(options: argparse.Namespace, rows: list[Row]) -> list[bool]:
    classifier, rng, moved = Classifier(options.model, options.backend), np.random.default_rng(0), []
    for row in rows:
        pixels = np.asarray(cv2.imread(row["source"], cv2.IMREAD_GRAYSCALE), np.uint16) * 16
        pixels.flat[rng.integers(pixels.size, size=5)] = 65535
        found = classifier.predict(pixels).probabilities or {}
        moved.append(any(abs(found.get(name, 0) - value) > 0.02 for name, value in row["probabilities"].items()))
    return moved


def _not_mr(options: argparse.Namespace) -> list[Row]:
    """Each picture whole, and its four quarters."""
    with tempfile.TemporaryDirectory() as folder:
        for name in _NOT_MR.split():
            whole = getattr(pictures, name)()
            whole = whole * np.uint8(255) if whole.dtype == bool else whole
            quarters = [part for half in np.array_split(whole, 2) for part in np.array_split(half, 2, axis=1)]
            for number, part in enumerate([whole, *quarters]):
                cv2.imwrite(f"{folder}/{name}-{number}.png", part)
        return _predict(options, [Path(folder)])


def _flagged(row: Row) -> bool:
    return row["label"] not in (None, _HEALTHY)


def _peak_inside(row: Row) -> bool:
    if not row["lesion"]:
        return False
    with Image.open(row["source"]) as image:
        x, y = np.divide(row["lesion"]["peak"], image.size)
    return bool(float(row["x0"]) <= x <= float(row["x1"]) and float(row["y0"]) <= y <= float(row["y1"]))


def _calibration_error(options: argparse.Namespace, rows: list[Row]) -> dict[str, Any]:
    info = load_model(options.model).info
    said = [Answer(row["status"], row["label"], row["probabilities"], None) for row in rows]
    answers = Answers.of(info, said, np.array([[name == row["truth"] for name in info.classes] for row in rows]))
    return dict(overall(answers, _bootstrap(rows))["calibration_error"])


def _share(title: str, rows: list[Row], values: list[bool]) -> str:
    return _line(title, rows, _bootstrap(rows).share(np.array(values)))


def _bootstrap(rows: list[Row]) -> Bootstrap:
    return Bootstrap(np.array([row["group"] for row in rows]))


def _line(title: str, rows: list[Row], figure: dict[str, Any]) -> str:
    value, low, high = (100 * one for one in (figure["value"], *figure["bootstrap"]))
    return f"{title} | {value:.1f} % | {low:.1f} to {high:.1f} | {len(rows)} | {len({row['group'] for row in rows})}"


if __name__ == "__main__":
    main()
