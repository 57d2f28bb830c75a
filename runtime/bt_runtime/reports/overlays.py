"""Save one picture for each classified slice."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cv2

from bt_runtime.decision import AnyResult, Result, StudyResult
from bt_runtime.errors import BtError
from bt_runtime.model import ModelInfo
from bt_runtime.reports.draw import draw
from bt_runtime.scans.files import OVERLAY_ENDING
from bt_runtime.support import atomic_write, ordered_map

_SIZE = 512


def with_overlays(results: Iterable[AnyResult], info: ModelInfo, folder: Path, threads: int) -> Iterator[AnyResult]:
    """Pass the results on, saving `NNNNN-NAME[-SLICE].overlay.jpg` for each, where NNNNN counts the series from 1."""
    folder.mkdir(parents=True, exist_ok=True)
    # The folder is not searched for scans, and pictures of an earlier run would pass for this one's.
    if any(not name.startswith(".") for name in os.listdir(folder)):
        raise BtError(f"{folder} is not empty; give --overlays a new or empty folder")

    def saved() -> Iterator[AnyResult]:
        with ThreadPoolExecutor(threads) as pool:
            yield from ordered_map(
                lambda one: pool.submit(_save, folder, info, one), _numbered(results), ahead=4 * threads
            )

    return saved()


def _numbered(results: Iterable[AnyResult]) -> Iterator[tuple[int, AnyResult]]:
    """With the number of each one's first series."""
    number = 1
    for result in results:
        yield number, result
        number += len(_series_of(result))


def _series_of(result: AnyResult) -> Sequence[Result]:
    return result.series if isinstance(result, StudyResult) else [result]


def _save(folder: Path, info: ModelInfo, numbered: tuple[int, AnyResult]) -> AnyResult:
    first, result = numbered
    for number, series in enumerate(_series_of(result), first):
        name = re.sub(r"[^\w.-]", "_", Path(series.source).name)[:40]
        for index, picture, _ in draw(series, range(len(series.slices or [series])), info, _SIZE):
            ending = f"-{index:04}" if series.slices else ""
            with atomic_write(folder / f"{number:05}-{name}{ending}{OVERLAY_ENDING}", durable=False) as stream:
                stream.write(cv2.imencode(".jpg", picture)[1].data)
    return result
