"""Classify the uploads that are waiting in one call, which fills the engine's batches and all the cores."""

import asyncio
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, islice

from bt_runtime.decision.results import Result
from bt_runtime.scans import File, series_in_files
from bt_runtime.serve import metrics
from bt_runtime.serve.live import LiveModel

_Request = tuple[Sequence[File], "asyncio.Future[list[Result]]"]


class Batcher:
    """Nothing waits for a batch to fill: a batch is whatever arrived while the last one ran."""

    def __init__(self, model: LiveModel, most: int) -> None:
        self._model, self._most = model, most
        self._queue: asyncio.Queue[_Request] = asyncio.Queue()  # bounded by whoever admits the requests
        self._thread = ThreadPoolExecutor(1, "bt-batcher")

    async def classify(self, files: Sequence[File]) -> list[Result]:
        future: asyncio.Future[list[Result]] = asyncio.get_running_loop().create_future()
        self._queue.put_nowait((files, future))
        return await future

    async def run(self) -> None:
        while True:
            batch = [await self._queue.get()]
            batch += [self._queue.get_nowait() for _ in range(min(self._most - 1, self._queue.qsize()))]
            metrics.BATCHES.observe(len(batch))
            try:
                answers = await asyncio.wrap_future(self._thread.submit(self._together, [files for files, _ in batch]))
            except Exception as error:  # the engine failed; the next batch gets its own chance
                for _, future in batch:
                    if not future.done():
                        future.set_exception(error)
            else:
                for (_, future), results in zip(batch, answers, strict=True):
                    if not future.done():
                        future.set_result(results)

    def _together(self, requests: list[Sequence[File]]) -> list[list[Result]]:
        """Each request is assembled by itself, so two clients' slices never join into one series."""
        series = [list(series_in_files("upload", files)) for files in requests]
        results = self._model.current.classifier.predict_series(chain.from_iterable(series))
        return [list(islice(results, len(its_series))) for its_series in series]
