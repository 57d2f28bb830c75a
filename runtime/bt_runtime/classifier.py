"""The public class: a model on an engine."""

import os
from collections.abc import Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, groupby, islice
from pathlib import Path
from typing import get_args

import cv2
import numpy as np
from numpy.typing import NDArray

from bt_runtime.classify import Run, classify
from bt_runtime.decision.results import Result
from bt_runtime.engines import choose_engine
from bt_runtime.engines.base import Mode, Outputs, Settings
from bt_runtime.errors import BtError, ModelError
from bt_runtime.inputs import NO_SCANS, Input, Job, Scope, in_chunks, jobs
from bt_runtime.model import Model, ModelInfo, load_model
from bt_runtime.scans.slices import Slice
from bt_runtime.series import Classified, Gatherer
from bt_runtime.support import ordered_map, usable_cores

# Files are read in Python, which feeds no more threads than this; further ones only cost memory.
_MAX_DEFAULT_THREADS = 8
_BATCHES_A_CHUNK = 4  # what a thread takes at a time: each hand-over costs the others the interpreter lock


@dataclass
class Tally:
    """Counts that `predict_many` keeps up to date."""

    files: int = 0
    strays: int = 0

    def count(self, is_stray: bool) -> None:
        self.files += 1
        self.strays += is_stray


class Classifier:
    """Classifies images, series and volumes. One instance may be called from several threads.

    `model` is a shipped model's name or a file. `backend` is "auto" or an engine, which is never swapped for another.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | Model | None = None,
        backend: str = "auto",
        *,
        threads: int | None = None,
        mode: Mode = "throughput",
        device: str | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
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
        self.info: ModelInfo = loaded.info
        self.threads: int = threads or min(usable_cores(), _MAX_DEFAULT_THREADS)
        cv2.setNumThreads(0)  # each core has a slice of its own, and OpenCV's threads would only fight ours
        settings = Settings(self.threads, mode, device, None if cache_dir is None else Path(cache_dir))
        self.backend, self.engine = choose_engine(backend, loaded, settings)
        most = self.engine.batch_size
        self._batch_size = min(most, -(-batch_size // self.engine.streams)) if batch_size else most  # of one call
        self._pool, self._pool_owner = ThreadPoolExecutor(self.threads, "bt-edge"), os.getpid()

    def predict(self, scan: Input) -> Result:
        """The result for an array, a file, or a folder or zip of one series. Unreadable input is a status."""
        results: list[Result] = []
        has_image = has_series = False
        for result in self.predict_many([scan]):
            is_series = bool(result.slices and result.label)
            has_image |= result.label is not None and result.series_uid is None
            if (is_series and has_series) or (results and has_image):
                break
            has_series |= is_series
            results.append(result)
        else:
            if len(results) == 1:
                return results[0]
            if has_series:  # what came with it, such as a localiser, is no reason to withhold the series
                (series,) = (result for result in results if result.slices and result.label)
                left_out = (
                    f"left out {one.source} ({one.reason or one.label})" for one in results if one is not series
                )
                return replace(series, notes=(*series.notes, *left_out))
        raise BtError(f"{scan} holds more than one image or series; use predict_many")

    def predict_many(
        self, scans: Iterable[Input] | Input, tally: Tally | None = None, ignore: Collection[Path] = ()
    ) -> Iterator[Result]:
        """One result for each image, series or volume, in input order. Folders in `ignore` are not searched."""
        if isinstance(scans, str | os.PathLike) or (isinstance(scans, np.ndarray) and _is_one_image(scans)):
            scans = [scans]
        return (result for _, result in self.predict_jobs(jobs(scans, ignore), tally))

    def predict_jobs(self, stream: Iterator[Job], tally: Tally | None = None) -> Iterator[tuple[Scope, Result]]:
        """For callers that set the scopes themselves."""
        chunks = in_chunks(stream, _BATCHES_A_CHUNK * self._batch_size, self.threads)
        first = list(islice(chunks, 2))
        done: Iterable[list[tuple[Scope, Classified | None]]]
        if (
            len(first) < 2 or self.threads == 1
        ):  # read here; if it is a volume, `run` spreads its slices over the threads
            done = map(partial(self._work, self.run, 2 * self.engine.streams * self._batch_size), chain(first, chunks))
        else:
            work = partial(self._work, self.engine.run, self._batch_size)
            done = ordered_map(partial(self._workers().submit, work), chain(first, chunks), ahead=4 * self.threads)
        for scope, pairs in groupby(chain.from_iterable(done), key=lambda pair: pair[0]):
            for result in self._gather(scope, (one for _, one in pairs if one), tally or Tally()):
                yield scope, result

    def run(self, images: NDArray[np.uint8]) -> Outputs:
        """The graph's raw outputs for slices that are already fitted: bytes of shape (batch, size, size)."""
        rows, columns = self.info.input_shape
        if images.dtype != np.uint8 or images.shape[1:] != (rows, columns) or not len(images):
            raise ValueError(
                f"found {images.dtype} of shape {images.shape}; expected uint8 of shape (N, {rows}, {columns})"
            )
        step = min(self._batch_size, -(-len(images) // self.engine.streams))
        pieces = [np.ascontiguousarray(images[start : start + step]) for start in range(0, len(images), step)]
        if len(pieces) == 1:
            return self.engine.run(pieces[0])
        parts = list((self._workers().map if self.threads > 1 else map)(self.engine.run, pieces))
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}

    def _workers(self) -> ThreadPoolExecutor:
        if self._pool_owner != os.getpid():  # threads don't survive a fork
            self._pool, self._pool_owner = ThreadPoolExecutor(self.threads, "bt-edge"), os.getpid()
        return self._pool

    def _work(self, run: Run, batch_size: int, chunk: list[Job]) -> list[tuple[Scope, Classified | None]]:
        scopes = []

        def slices() -> Iterator[Slice]:
            for job in chunk:
                for found in job.read() if job.read else ():
                    scopes.append(job.scope)
                    yield found

        answers = list(classify(slices(), run, batch_size, self.info))
        opened = [(job.scope, None) for job in chunk if job.read is None]
        return sorted([*opened, *zip(scopes, answers, strict=True)], key=lambda pair: pair[0].number)

    def _gather(self, scope: Scope, slices: Iterable[Classified], tally: Tally) -> Iterator[Result]:
        gatherer, found_scan = Gatherer(self.info), False
        for one in slices:
            is_stray = one.refusal is not None and one.refusal.kind == "stray"
            if not one.result.frame:
                tally.count(is_stray)
            if not is_stray:
                found_scan = True
                yield from gatherer.add(one)
        yield from gatherer.finish()
        if scope.container is not None and not found_scan:
            yield Result(scope.container, "error", reason=NO_SCANS)


def _is_one_image(array: np.ndarray) -> bool:
    """Otherwise it is a batch of them."""
    return array.ndim < 3 or (array.ndim == 3 and array.shape[2] <= 4)
