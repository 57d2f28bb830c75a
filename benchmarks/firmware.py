"""Compare the C library with the Python runtime on the real series of a fold: answers, CPU time and memory.

python benchmarks/firmware.py SERIES.csv devices/c/classify [FOLD]
"""

import csv
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from itertools import cycle, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bt_export.graph.firmware import as_raw_file, export_for_series, inputs_for
from bt_runtime import Classifier, Result
from bt_runtime.phantom import head_volume
from bt_runtime.scans import RAS_TO_LPS, Volume, find_series

_MODELS = ("edge-fp32", "edge")
_FILE = "firmware.onnx"
_LONG_RUN = 1000
_MATRICES = ((256, 5), (512, 5), (256, 1), (512, 0.5), (1024, 5))  # pixels a side, and millimetres between slices


class Line(NamedTuple):
    """What the example prints for a file."""

    status: str
    label: str | None
    probabilities: list[float]
    reasons: set[str]
    fields: dict[str, str]

    @classmethod
    def parse(cls, text: str) -> "Line":
        words = text.rstrip("\n").split("\t")
        status, *answer = (word for word in words if "=" not in word)
        pairs = [word.split("=") for word in words if "=" in word]
        reasons = {value for key, value in pairs if key == "reason"}
        return cls(status, answer[0] if answer else None, [float(one) for one in answer[1:]], reasons, dict(pairs))

    def agrees(self, result: Result) -> bool:
        return (self.status, self.label, self.reasons) == (result.status, result.label, set(result.reason_codes))

    def clears_beyond(self, result: Result) -> bool:
        return (self.status, self.label) == ("ok", "notumor") != (result.status, result.label)


class Compared(NamedTuple):
    paths: list[Path]
    lines: list[Line]
    results: list[Result]
    c_s: float
    python_s: float


def volumes(manifest: Path, fold: str) -> Iterator[Volume]:
    """Those that have a geometry, and that their tags don't reject."""
    with manifest.open(newline="") as stream:
        paths = [manifest.parent / row["path"] for row in csv.DictReader(stream) if row["fold"] == fold]
    for path in paths:
        for series in find_series([path]):
            if not (series.refusal or series.is_picture) and (volume := series.read()).is_measured:
                yield volume


def compare(model: str, program: Path, manifest: Path, fold: str, folder: Path) -> Compared:
    """The firmware file is left in the folder. Neither time includes opening the model."""
    export_for_series(model, folder / _FILE)
    classifier, paths, results, python_s = Classifier(model, "onnxruntime", threads=1), [], [], 0.0
    for number, volume in enumerate(volumes(manifest, fold)):
        assert volume.affine is not None
        paths.append(folder / f"{number}.raw")
        paths[-1].write_bytes(as_raw_file(inputs_for(volume.voxels, volume.affine)))
        started = time.process_time()
        results.append(classifier.predict_volume(volume.voxels, RAS_TO_LPS @ volume.affine))
        python_s += time.process_time() - started
    text, c_s = _timed([program, folder / _FILE, *paths])
    opening_s = _timed([program, folder / _FILE])[1]
    return Compared(paths, [Line.parse(line) for line in text.splitlines()], results, c_s - opening_s, python_s)


def main(manifest: str, program: str, fold: str = "1") -> None:
    for model in _MODELS:
        with tempfile.TemporaryDirectory() as scratch:
            found = compare(model, Path(program), Path(manifest), fold, Path(scratch))
            pairs, count = list(zip(found.lines, found.results, strict=True)), len(found.paths)
            probability, volume_ml = np.max([_gaps(*pair) for pair in pairs], axis=0)
            command = [program, Path(scratch, _FILE)]
            print(f"{model}: {count} series of fold {fold}")
            print(f"  same status, label and reasons: {sum(line.agrees(result) for line, result in pairs)}")
            print(f"  cleared by C alone: {sum(line.clears_beyond(result) for line, result in pairs)}")
            print(f"  largest differences: {probability:.2g} in a probability, {volume_ml:.2g} ml in a main lesion")
            print(f"  CPU ms a series: C {1000 * found.c_s / count:.1f}, Python {1000 * found.python_s / count:.1f}")
            print(f"  CPU s to open: {_timed(command)[1]:.2f}")
            if model == _MODELS[-1]:
                peaks_mb = _peaks_mb(command, list(islice(cycle(found.paths), _LONG_RUN)))
                print(
                    "  peak MB after",
                    {n: peaks_mb[n - 1] for n in range(_LONG_RUN // 5, _LONG_RUN + 1, _LONG_RUN // 5)},
                )
                _print_by_matrix(command, Path(scratch, "generated.raw"))


def _gaps(line: Line, result: Result) -> tuple[float, float]:
    if not (line.label and result.probabilities):
        return 0, 0
    volume_ml = (result.lesions and result.lesions[0].volume_ml) or 0
    probability = np.abs(np.subtract(line.probabilities, list(result.probabilities.values()))).max()
    return probability, abs(float(line.fields.get("volume_ml", 0)) - volume_ml)


def _timed(command: Sequence[Any]) -> tuple[str, float]:
    before = os.times()
    text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    after = os.times()
    return text, after.children_user + after.children_system - before.children_user - before.children_system


def _peaks_mb(command: Sequence[Any], paths: Sequence[Path]) -> list[float]:
    """The process's highest resident memory so far, after each series. Some more keep it alive to be measured."""
    peaks_mb = []
    with subprocess.Popen(
        [*command, *paths, *[paths[-1]] * 5], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    ) as process:
        assert process.stdout
        for _ in islice(process.stdout, len(paths)):
            status = Path(f"/proc/{process.pid}/status").read_text()
            peaks_mb.append(round(int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6, 1))
        process.kill()
    return peaks_mb


def _print_by_matrix(command: Sequence[Any], path: Path) -> None:
    for size, step_mm in _MATRICES:
        voxels, affine = head_volume(0, size, step_mm, lesion_mm=40)
        path.write_bytes(as_raw_file(inputs_for(voxels.astype(np.uint16), RAS_TO_LPS @ affine)))
        own_mb = _peaks_mb(command, [path])[0] - path.stat().st_size / 1e6
        print(f"  {voxels.shape}: peak MB without the voxels {own_mb:.0f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
