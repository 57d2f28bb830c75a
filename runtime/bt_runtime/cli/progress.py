"""Count the files and the results of a run, with a progress bar for long ones on a terminal."""

import sys
from collections.abc import Iterable, Iterator
from typing import IO, Any, cast

from bt_runtime.decision import AnyResult
from bt_runtime.reports.tables import Counts


class Progress:
    """The bar shows from the first second on."""

    def __init__(self) -> None:
        self.counts = Counts()
        self._strays = 0
        self._bar: Any = None
        if sys.stderr.isatty():
            from tqdm import tqdm

            self._bar = tqdm(unit=" files", delay=1, leave=False, miniters=0)

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *_error: object) -> None:
        if self._bar is not None:
            self._bar.clear()
            self._bar.close()

    def count_file(self, is_stray: bool) -> None:
        self._strays += is_stray
        if self._bar is not None:
            self._bar.update()

    def counted(self, results: Iterable[AnyResult]) -> Iterator[AnyResult]:
        for result in results:
            self.counts.add(result)
            if self._bar is not None:
                self._bar.set_postfix_str(f"{self.counts.statuses.total()} results", refresh=False)
                self._bar.update(0)
            yield result

    def beside(self, stream: IO[str]) -> IO[str]:
        """A stream whose lines don't run into the bar."""
        if self._bar is None or stream is not sys.stdout or not stream.isatty():
            return stream
        from tqdm.contrib import DummyTqdmFile

        return cast(IO[str], DummyTqdmFile(stream))

    def summary(self) -> str:
        return str(self.counts) + (f"; skipped {self._strays} files that are not scans" if self._strays else "")
