"""A progress bar for long runs on a terminal."""

import sys
from typing import IO, cast

from tqdm import tqdm
from tqdm.contrib import DummyTqdmFile

from bt_runtime.classifier import Tally


class BarTally(Tally):
    """Shows its count of files from the first second on."""

    def __init__(self) -> None:
        super().__init__()
        self._bar = tqdm(unit=" files", delay=1, leave=False)

    def __enter__(self) -> "BarTally":
        return self

    def __exit__(self, *_error: object) -> None:
        self._bar.clear()
        self._bar.close()

    def count(self, is_stray: bool) -> None:
        super().count(is_stray)
        self._bar.update()

    def beside(self, stream: IO[str]) -> IO[str]:
        """A stream whose lines don't run into the bar."""
        return cast(IO[str], DummyTqdmFile(stream)) if stream is sys.stdout and stream.isatty() else stream
