"""Time series from their files to the answer, in turns with a pipeline built by hand on SimpleITK, and with MONAI."""

import argparse
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any

import cv2
import nibabel
import numpy as np
import SimpleITK
from numpy.typing import NDArray

from bt_bench import sensors
from bt_bench.case import Record, Report
from bt_bench.generated import write_dicom, write_volume
from bt_bench.tables import FORMATS
from bt_bench.turns import Ratio, rates_in_turns
from bt_runtime import BtError, Classifier
from bt_runtime.cli import positive, run_command
from bt_runtime.model import INPUT, PROBABILITIES, Model, load_model
from bt_runtime.support import default_threads

Pipeline = Callable[[Path], object]

_GENERATED_SLICES = {"thin": 176, "thick": 32}
_BATCH = 16  # past this, the peers only lose the cache
_WHITE_PERCENTILE = 99.5


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("series", nargs="*", type=Path, help="NIfTI files, or folders of one DICOM series; default: generated ones")
    add("--model", help="ours; default: the default model")
    add("--peer-model", default="edge-fp32", help="the FP32 model of the SimpleITK peer; default: edge-fp32")
    add("--monai", action="store_true", help="time MONAI too; needs monai and the export extra")
    add("--repeats", type=positive, default=7, help="default: 7")
    add("--turn-seconds", type=float, default=0.2, help="the least time of each in a repeat; default: 0.2")
    add("--format", choices=FORMATS, default="markdown")
    parser.set_defaults(run=_run)
    return run_command(parser, None)


def _run(options: argparse.Namespace) -> int:
    ours = Classifier(options.model, "onnxruntime")
    rivals: dict[str, Pipeline] = {"SimpleITK": HandBuilt(load_model(options.peer_model))}
    if options.monai:
        rivals["MONAI"] = _monai(load_model(options.model))
    rivals["one thread"] = Classifier(options.model, "onnxruntime", threads=1).predict
    with tempfile.TemporaryDirectory() as scratch:
        rows = [_timed(path, ours, rivals, options) for path in _scans(options.series, Path(scratch))]
    summary: list[Record] = []
    for name in rivals:
        ratios = [row[f"against {name}"] for row in rows]
        summary.append({"against": name, "geometric mean": geometric_mean(ratios), "worst": min(ratios)})
    report = Report(sensors.machine() | {"the peer's model": Path(options.peer_model).name})
    report.tables = {f"Medians of {options.repeats} repeats, and times as fast": rows, "Over all series": summary}
    FORMATS[options.format](report, sys.stdout)
    return 0


def _scans(given: list[Path], scratch: Path) -> Iterator[Path]:
    """Each NIfTI file is followed by a copy as DICOM, in 12 bits."""
    paths = given or [write_volume(scratch / f"{name}.nii.gz", count) for name, count in _GENERATED_SLICES.items()]
    for number, path in enumerate(paths):
        yield path
        if not path.is_dir():
            image: Any = nibabel.load(path)
            voxels = np.asarray(image.dataobj, np.float32).clip(0)
            voxels = (voxels * (4095 / voxels.max())).astype(np.uint16)
            yield write_dicom(scratch / str(number) / path.name.partition(".")[0], voxels, image.affine)


def _timed(path: Path, ours: Classifier, rivals: dict[str, Pipeline], options: argparse.Namespace) -> Record:
    result = ours.predict(path)
    if result.label is None:  # refusing is quick, and would flatter the figure
        raise BtError(f"{path} gets no answer ({result.reason}); expected a series of a head")

    def once(pipeline: Pipeline) -> int:
        pipeline(path)
        return 1

    for rival in rivals.values():
        once(rival)
    calls = [partial(once, pipeline) for pipeline in (ours.predict, *rivals.values())]
    our_rates, *their_rates = rates_in_turns(calls, options.repeats, options.turn_seconds)
    row: Record = {
        "series": path.name.partition(".nii")[0],
        "format": "DICOM" if path.is_dir() else path.name[path.name.find(".nii") :],
        "slices": len(result.slices or ()),
        "ms": 1000 / median(our_rates),
    }
    for name, rates in zip(rivals, their_rates, strict=True):
        ratio = Ratio.of(our_rates, rates)
        row |= {f"{name}, ms": 1000 / median(rates), f"against {name}": ratio.median, f"{name}, spread": ratio.spread}
    return row


class HandBuilt:
    """SimpleITK reads, OpenCV resizes, and every axial slice runs on plain onnxruntime. It doesn't crop or abstain."""

    def __init__(self, model: Model) -> None:
        import onnxruntime  # only now, after bt_runtime has switched its telemetry off

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = default_threads()  # its default ignores affinity masks and quotas
        self._session = onnxruntime.InferenceSession(model.data, options, providers=["CPUExecutionProvider"])
        self._size = model.info.input_shape[::-1]

    def __call__(self, path: Path) -> NDArray[np.float32]:
        """For each class, its highest probability in any slice."""
        slices = axial_slices(path)
        scale = 255 / max(float(np.percentile(slices[::4, ::4, ::4], _WHITE_PERCENTILE)), 1e-6)
        images = np.array([cv2.convertScaleAbs(cv2.resize(one, self._size), alpha=scale) for one in slices])
        batches = (images[start : start + _BATCH] for start in range(0, len(images), _BATCH))
        probabilities = np.concatenate([self._session.run([PROBABILITIES], {INPUT: batch})[0] for batch in batches])
        return np.asarray(probabilities.max(axis=0))


def axial_slices(path: Path) -> NDArray[Any]:
    """Upright, from the bottom up. numpy turns them, as SimpleITK's `DICOMOrient` would cost the peer a copy."""
    sitk: Any = SimpleITK
    image = sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(path)) if path.is_dir() else str(path))
    toward = sitk.DICOMOrientImageFilter.GetOrientationFromDirectionCosines(image.GetDirection())[::-1]
    voxels: NDArray[Any] = sitk.GetArrayFromImage(image)
    voxels = np.flip(voxels, tuple(axis for axis, side in enumerate(toward) if side in "IAR"))
    return voxels.transpose([max(map(toward.find, sides)) for sides in ("SI", "PA", "LR")])


def _monai(model: Model) -> Pipeline:
    """MONAI's readers and transforms, and the model's network in PyTorch, with random weights and no head."""
    import torch
    from monai import transforms

    from bt_bench.peers.build import Stock
    from bt_export.recipes.tables import Recipe

    torch.set_num_threads(default_threads())
    network: Any = Stock(Recipe.model_validate(model.info.provenance["recipe"]), len(model.info.classes)).eval()
    network = network.to(memory_format=torch.channels_last)
    prepare = transforms.Compose(
        [
            transforms.LoadImage(image_only=True, ensure_channel_first=True),
            transforms.Orientation("LPS"),
            transforms.Resize((*model.info.input_shape[::-1], -1), mode="trilinear"),
            transforms.ScaleIntensityRangePercentiles(0, _WHITE_PERCENTILE, 0, 1, clip=True),
        ]
    )

    @torch.inference_mode()
    def answer(path: Path) -> object:
        slices = prepare(path).as_tensor().permute(3, 0, 2, 1)
        return torch.cat([network(batch.contiguous()) for batch in slices.split(_BATCH)]).amax(dim=0)

    return answer


if __name__ == "__main__":
    sys.exit(main())
