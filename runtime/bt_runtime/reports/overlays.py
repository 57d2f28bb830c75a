"""Save one picture for each classified slice."""

import os
import re
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cv2

from bt_runtime.decision.results import Result
from bt_runtime.errors import BtError
from bt_runtime.reports.draw import draw
from bt_runtime.scans.files import OVERLAY_ENDING
from bt_runtime.support import atomic_write, ordered_map

_SIZE = 512


def with_overlays(results: Iterable[Result], folder: Path, threads: int) -> Iterator[Result]:
    """Pass the results on, saving `NNNNN-NAME[-SLICE].overlay.jpg` for each, where NNNNN counts them from 1."""
    folder.mkdir(parents=True, exist_ok=True)
    # The folder is not searched for scans, and pictures of an earlier run would pass for this one's.
    if any(not name.startswith(".") for name in os.listdir(folder)):
        raise BtError(f"{folder} is not empty; give --overlays a new or empty folder")

    def saved() -> Iterator[Result]:
        with ThreadPoolExecutor(threads) as pool:
            yield from ordered_map(
                lambda one: pool.submit(_save, folder, one), enumerate(results, 1), ahead=4 * threads
            )

    return saved()


def _save(folder: Path, numbered: tuple[int, Result]) -> Result:
    number, result = numbered
    name = re.sub(r"[^\w.-]", "_", Path(result.source).name)[:40]
    for index, picture in draw(enumerate(result.slices or [result]), _SIZE):
        ending = f"-{index:04}" if result.slices else ""
        with atomic_write(folder / f"{number:05}-{name}{ending}{OVERLAY_ENDING}", durable=False) as stream:
            stream.write(cv2.imencode(".jpg", picture)[1].data)
    return result
