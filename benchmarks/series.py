"""Time a DICOM series against a plain pydicom loop that feeds the same model slice by slice."""

import statistics
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from functools import partial
from pathlib import Path

import nibabel
import numpy as np
import pydicom
from pydicom import uid

from bt_runtime import Classifier
from bt_runtime.fit import fit
from bt_runtime.model import INPUT, load_model
from bt_runtime.phantom import head_phantom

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
            folder, volume = _write(Path(scratch), count)
            calls: dict[str, Callable[[], object]] = {
                "pydicom loop": partial(plain_loop, folder),
                "bt-edge, DICOM": partial(classifier.predict, folder),
                "bt-edge, NIfTI": partial(classifier.predict, volume),
            }
            rounds = [[_milliseconds(call) for call in calls.values()] for _ in range(_REPEATS)]
            for (name, call), times in zip(calls.items(), zip(*rounds, strict=True), strict=True):
                middle = statistics.median(times)
                print(f"| {count} | {name} | {middle:.0f} | {middle / count:.2f} | {_peak_mb(call):.1f} |")


def _write(scratch: Path, count: int) -> tuple[Path, Path]:
    """With about as many tags as a scanner writes."""
    slices = [head_phantom(seed, 256, lesion=seed < 2).astype(np.uint16) * 16 for seed in range(16)]
    dataset = pydicom.Dataset()
    dataset.SOPClassUID, dataset.Modality, dataset.ImageType = uid.MRImageStorage, "MR", ["ORIGINAL", "PRIMARY", "M"]
    dataset.StudyInstanceUID, dataset.SeriesInstanceUID = uid.generate_uid(), uid.generate_uid()
    dataset.ImageOrientationPatient, dataset.PixelSpacing, dataset.EchoTime = [1, 0, 0, 0, 1, 0], [1, 1], 3
    block = dataset.private_block(0x0019, "filler", create=True)
    for element in range(100):
        block.add_new(element, "LO", "some value")
    (folder := scratch / "series").mkdir()
    for index in range(count):
        dataset.set_pixel_data(slices[index % 16], "MONOCHROME2", 12)
        dataset.InstanceNumber, dataset.ImagePositionPatient = index + 1, [0, 0, index]
        dataset.save_as(folder / f"{index:04}.dcm", enforce_file_format=True)
    voxels = np.array([slices[index % 16] for index in range(count)]).T
    nibabel.save(nibabel.Nifti1Image(voxels, np.diag([-1, -1, 1, 1])), scratch / "volume.nii")
    return folder, scratch / "volume.nii"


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
