"""The public class: a model on an engine."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import get_args

import cv2
import numpy as np
from numpy.typing import ArrayLike, NDArray

from bt_runtime.decision import Result, StudyResult, judge_studies, judge_study
from bt_runtime.engines import Engine, Mode, Outputs, Settings
from bt_runtime.errors import BtError, ModelError
from bt_runtime.inference.outcome import KeepMask
from bt_runtime.inference.workers import Workers
from bt_runtime.model import Model, ModelInfo, load_model
from bt_runtime.reasons import Reason, ReasonCode
from bt_runtime.scans import Input, Series, find_series, series_of_voxels
from bt_runtime.support import check_writable, default_threads

Folder = str | os.PathLike[str]


class Classifier:
    """Classifies pictures, series and studies. It may be called from several threads, and from a forked child.

    Unreadable input is a status, never an exception. Each `predict` method takes `masks`, a folder into which each
    scan's tumour mask is written as NIfTI, and for DICOM also as a Segmentation. Use `with`, or call `close`, to free
    the engine at a time of your choosing.

    Args:
        model: A shipped model's name or a file. The default is `edge`, in a precision that the engine runs.
        backend: "auto", or an engine, which is never swapped for another.
        threads: The default is the usable cores, up to eight.
        mode: "throughput" puts a slice on each core, and "latency" all cores on each slice.
        device: For OpenVINO "CPU", "GPU" or "NPU"; for TensorRT the GPU's number.
        cache_dir: Where compiled models are kept.
        batch_size: The most slices in the engine at once.
        allow_untrained: Open a model with random weights, to time it.

    Raises:
        ModelError: The model is missing, damaged or too new.
        EngineError: The engine is not installed, can't run the model, or fails its self-test.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | Model | None = None,
        backend: str = "auto",
        *,
        threads: int | None = None,
        mode: Mode = "throughput",
        device: str | None = None,
        cache_dir: Folder | None = None,
        batch_size: int | None = None,
        allow_untrained: bool = False,
    ) -> None:
        for name, count in (("threads", threads), ("batch_size", batch_size)):
            if count is not None and count < 1:
                raise ValueError(f"{name} is {count}; expected 1 or more")
        if mode not in get_args(Mode):
            raise ValueError(f"mode is {mode!r}; expected one of {get_args(Mode)}")
        loaded = model if isinstance(model, Model) else load_model(model, backend)
        if loaded.info.untrained and not allow_untrained:
            raise ModelError(f"{loaded.source} is untrained, so its answers mean nothing; it is only for bt-bench")
        self._model = loaded
        self.info: ModelInfo = loaded.info
        self.threads: int = threads or default_threads()
        cv2.setNumThreads(0)  # each core has a slice of its own, and OpenCV's threads would only fight ours
        settings = Settings(self.threads, mode, device, None if cache_dir is None else Path(cache_dir))
        self._new_workers = partial(Workers, loaded, settings=settings, batch_size=batch_size)
        self._open: Workers | None = self._new_workers(backend)
        self.backend: str = self._open.backend

    @property
    def engine(self) -> Engine:
        """The engine in use. Its `description` names the library, the version and the device."""
        return self._workers().engine

    def predict(self, scan: Input, *, masks: Folder | None = None) -> Result:
        """The result for a 2-D array, a file, or a folder or zip with one series. Raises `BtError` if it has more."""
        results: list[Result] = []
        has_picture = has_series = False
        for result in self.predict_many([scan], masks=masks):
            is_series = bool(result.slices and result.label)
            has_picture |= result.label is not None and result.series_uid is None
            if (is_series and has_series) or (results and has_picture):
                break
            has_series |= is_series
            results.append(result)
        else:
            if len(results) == 1:
                return results[0]
            if has_series:
                return _with_the_rest_noted(results)
        raise BtError(f"{scan} holds more than one image or series; use predict_study or predict_many")

    def predict_many(self, scans: Iterable[Input] | Input, *, masks: Folder | None = None) -> Iterator[Result]:
        """One result for each picture, series or volume among these paths and arrays, lazily and in their order."""
        return self.predict_series(find_series(_as_many(scans)), masks=masks)

    def predict_volume(self, voxels: ArrayLike, affine: ArrayLike, *, masks: Folder | None = None) -> Result:
        """The result for a series in memory.

        Args:
            voxels: A 3-D array of any real type, with its axes in any order.
            affine: 4 x 4, from voxel indices to millimetres toward the right, the front and the top, as nibabel has it.
        """
        (result,) = self.predict_series([series_of_voxels("<volume>", voxels, affine)], masks=masks)
        return result

    def predict_study(self, paths: Iterable[Input] | Input, *, masks: Folder | None = None) -> StudyResult:
        """One answer for the series of one exam. Raises `BtError` if their tags or names say that there are several."""
        series: list[Series] = []
        known = None
        for one in find_series(_as_many(paths), as_one=True):
            if known and one.study and one.study.excludes(known.study):
                raise BtError(f"{known.source} and {one.source} belong to different studies; use predict_studies")
            if one.study and not (known and known.study and known.study.name):
                known = one
            series.append(one)
        if not series:
            raise BtError("no paths were given; expected the files or folders of one exam")
        return judge_study(list(self.predict_series(series, masks=masks)))

    def predict_studies(self, paths: Iterable[Input] | Input, *, masks: Folder | None = None) -> Iterator[StudyResult]:
        """One answer for each study among these paths, told apart by DICOM tags or BIDS names."""
        series = find_series(_as_many(paths), as_one=True)
        return judge_studies(self.predict_series(series, masks=masks))

    def predict_series(self, series: Iterable[Series], *, masks: Folder | KeepMask | None = None) -> Iterator[Result]:
        """Exactly one result for each series that `bt_runtime.scans` has assembled, lazily and in their order.

        Here `masks` may also be a function that takes each mask. It is called from several threads.
        """
        if masks is not None:
            self.info.check_has_mask()
        if isinstance(masks, str | os.PathLike):
            from bt_runtime.reports.masks import write_mask  # nibabel is slow to load

            check_writable(Path(masks))
            masks = partial(write_mask, Path(masks), self._model)
        return self._workers().answer(series, masks)

    def run(self, images: NDArray[np.uint8]) -> Outputs:
        """The graph's raw outputs for slices that are already fitted: bytes of shape (batch, size, size)."""
        rows, columns = self.info.input_shape
        if images.dtype != np.uint8 or images.shape[1:] != (rows, columns) or not len(images):
            raise ValueError(
                f"found {images.dtype} of shape {images.shape}; expected uint8 of shape (N, {rows}, {columns})"
            )
        return self._workers().run(images)

    def close(self) -> None:
        """End the threads and free the engine. Any later call raises `BtError`."""
        workers, self._open = self._open, None
        if workers and workers.process == os.getpid():
            workers.close()

    def __enter__(self) -> "Classifier":
        return self

    def __exit__(self, *_error: object) -> None:
        self.close()

    def _workers(self) -> Workers:
        if (workers := self._open) is None:
            raise BtError("this Classifier is closed; make a new one")
        if workers.process != os.getpid():
            workers = self._open = self._new_workers(self.backend)
        return workers


def _as_many(scans: Iterable[Input] | Input) -> Iterable[Input]:
    """An array of over two axes is a batch of slices, unless the last could be colours."""
    if isinstance(scans, np.ndarray) and (scans.ndim < 3 or (scans.ndim == 3 and scans.shape[2] <= 4)):
        return [scans]
    return [scans] if isinstance(scans, str | os.PathLike) else scans


def _with_the_rest_noted(results: list[Result]) -> Result:
    """What came with the one series, such as a localiser, is no reason to withhold it."""
    (series,) = (result for result in results if result.slices and result.label)
    others = [result for result in results if result is not series]
    notes = (f"left out {one.source} ({one.reason or one.label})" for one in others)
    series = replace(series, notes=(*series.notes, *notes))
    if series.is_tumour or not any(one.is_tumour for one in others):
        return series
    return series.doubted(Reason(ReasonCode.TUMOUR_EVIDENCE, "a slice that was left out shows a tumour"))
