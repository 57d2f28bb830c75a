"""Time whole processes on each kind of input, with one and with many; and the firmware path, call by call."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from bt_bench.generated import frame, write_series, write_volume
from bt_bench.samples import write_phantoms
from bt_bench.sensors import memory_mb
from bt_runtime import Classifier

_VOLUME_SLICES = 176
_PREDICT = [str(Path(sys.executable).with_name("bt")), "predict", "--profile", "none"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--slices", type=int, default=50_000)
    count = parser.parse_args().slices
    print("| Whole process | Slices | Seconds | Slices/s | Peak MB |\n|---|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        write_phantoms(scratch / "jpeg", 8)
        jpegs, volume = sorted(scratch.glob("jpeg/*")), write_volume(scratch / "a.nii", _VOLUME_SLICES)
        series, volumes = write_series(scratch / "series", _VOLUME_SLICES), count // _VOLUME_SLICES
        many, tenth = _linked(scratch / "many", jpegs, count), _linked(scratch / "tenth", jpegs, count // 10)
        _row('`python -c "import onnxruntime, cv2"`', 0, [sys.executable, "-c", "import onnxruntime, cv2"])
        for title, slices, arguments in (
            ("JPEG", 1, [jpegs[0]]),
            ("JPEG", count, [many]),
            ("JPEG, `--report`", 1, [jpegs[0], "--report", scratch / "a.html"]),
            ("JPEG, `--report`", count, [many, "--report", scratch / "a.html"]),
            ("JPEG, `--overlays`", count // 10, [tenth, "--overlays", scratch / "overlays"]),
            ("JPEG, `--resume`", count // 10, [tenth, "--resume", "--output", scratch / "a.jsonl"]),
            ("DICOM", _VOLUME_SLICES, [series]),
            ("DICOM", volumes * _VOLUME_SLICES, [series] * volumes),
            ("NIfTI", _VOLUME_SLICES, [volume]),
            ("NIfTI", volumes * _VOLUME_SLICES, [_linked(scratch / "volumes", [volume], volumes)]),
        ):
            _row(title, slices, [*_PREDICT, *map(str, arguments)])
    _arrays(count)


def _linked(folder: Path, files: list[Path], count: int) -> Path:
    folder.mkdir()
    for number in range(count):
        source = files[number % len(files)]
        os.link(source, folder / f"{number}{source.suffix}")
    return folder


def _row(title: str, slices: int, command: list[str]) -> None:
    """The median of several runs, if they are short."""
    runs: list[tuple[float, float]] = []
    while len(runs) < 9 and (not runs or runs[0][0] < 1):
        started = time.perf_counter()
        done = subprocess.run(["/usr/bin/time", "-f", "%M", *command], capture_output=True, text=True, check=True)
        runs.append((time.perf_counter() - started, int(done.stderr.split()[-1]) * 1024 / 1e6))
    seconds, peak_mb = map(statistics.median, zip(*runs, strict=True))
    rate = f"{slices / seconds:.0f}" if slices > 1 else ""
    print(f"| {title} | {slices or ''} | {seconds:.2f} | {rate} | {peak_mb:.0f} |", flush=True)


def _arrays(count: int) -> None:
    classifier, started = Classifier(), time.perf_counter()
    answered = sum(1 for _ in classifier.predict_many(frame(index % 16) for index in range(count)))
    rate = answered / (time.perf_counter() - started)
    print(f"\n`predict_many` takes {answered:,} arrays of 256 x 256 at {rate:.0f} a second.")
    classifier, resident, started = Classifier(backend="onnxruntime", threads=1), [], time.perf_counter()
    for call in range(1, 2 * count + 1):
        classifier.predict(frame(call % 16))
        if call in (count // 50, 2 * count):
            resident.append(f"{memory_mb('VmRSS')} MB after {call:,} calls")
    each_ms = 1000 * (time.perf_counter() - started) / (2 * count)
    print(f"`predict` on one thread takes {each_ms:.2f} ms a frame. Resident memory is {', and '.join(resident)}.")


if __name__ == "__main__":
    main()
