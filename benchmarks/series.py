"""Time a DICOM series against a plain pydicom loop that feeds the same model slice by slice."""

import statistics
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from functools import partial
from pathlib import Path

import pydicom

from bt_runtime import Classifier
from bt_runtime.fit import fit
from bt_runtime.model import INPUT, load_model
from generated import write_series, write_volume

_SLICES, _REPEATS = 176, 7


def main() -> None:
    import onnxruntime  # only now, after bt_runtime has switched its telemetry off

    model, classifier = load_model(), Classifier()
    session = onnxruntime.InferenceSession(model.data, providers=["CPUExecutionProvider"])

    def plain_loop(folder: Path) -> None:
        datasets = sorted(map(pydicom.dcmread, folder.iterdir()), key=lambda one: float(one.ImagePositionPatient[2]))
        for dataset in datasets:
            if fitted := fit(dataset.pixel_array, model.info.input_size):
                session.run(None, {INPUT: fitted[0][None]})

    print("| Slices of 256 x 256 | Reader | ms | ms a slice | Peak MB in Python |\n|--:|---|--:|--:|--:|")
    for count in (_SLICES, 10 * _SLICES):
        with tempfile.TemporaryDirectory() as scratch:
            folder, volume = write_series(Path(scratch, "series"), count), write_volume(Path(scratch, "a.nii"), count)
            calls: dict[str, Callable[[], object]] = {
                "pydicom loop": partial(plain_loop, folder),
                "bt-edge, DICOM": partial(classifier.predict, folder),
                "bt-edge, NIfTI": partial(classifier.predict, volume),
            }
            rounds = [[_milliseconds(call) for call in calls.values()] for _ in range(_REPEATS)]
            for (name, call), times in zip(calls.items(), zip(*rounds, strict=True), strict=True):
                middle = statistics.median(times)
                print(f"| {count} | {name} | {middle:.0f} | {middle / count:.2f} | {_peak_mb(call):.1f} |")


def _milliseconds(call: Callable[[], object]) -> float:
    time.sleep(0.3)  # a plain onnxruntime session's threads spin for a while
    started = time.perf_counter()
    call()
    return 1000 * (time.perf_counter() - started)


def _peak_mb(call: Callable[[], object]) -> float:
    tracemalloc.start()
    call()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1e6


if __name__ == "__main__":
    main()
