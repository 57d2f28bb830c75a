"""An output of JSON lines that is written as the run goes, and that the next run carries on."""

import json
import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from bt_runtime.cohort.run import Unit
from bt_runtime.decision import AnyResult
from bt_runtime.errors import BtError
from bt_runtime.model import Model
from bt_runtime.reasons import ReasonCode
from bt_runtime.reports.tables import json_line
from bt_runtime.scans import Series
from bt_runtime.support import atomic_write


class _Line(NamedTuple):
    unit: int  # -1 if its files are not among this run's
    offset: int
    length: int


class Journal:
    """A unit is done if the output names all its files, and none as unreadable. Others are answered again."""

    def __init__(self, path: Path, units: Sequence[Unit], model: Model, by_study: bool) -> None:
        self._path, self._classes, self._by_study = path, list(model.info.classes), by_study
        if path.exists() and not path.is_file():
            raise BtError(f"{path} is not a regular file, so it can't be resumed")
        stamp = path.with_name(f".{path.name}.model")
        if path.exists() and stamp.exists() and stamp.read_text() != model.checksum:
            raise BtError(f"{path} holds the answers of another model; give another --output")
        owners: defaultdict[str, list[int]] = defaultdict(list)
        wanted = [{source for series in unit for source in _files_of(series)} for unit in units]
        for number, files in enumerate(wanted):
            for source in files:
                owners[source].append(number)
        self._lines: list[_Line] = []
        named: defaultdict[int, set[str]] = defaultdict(set)
        statuses: defaultdict[int, list[str]] = defaultdict(list)
        for offset, length, result in self._stored():
            sources, has_error = _named_in(result)
            first = next((source for source in sources if source in owners), sources[0])
            # A file that is given twice has two units, and each takes the first line that it lacks.
            holders = owners.get(first, [-1])
            number = next((one for one in holders if first not in named[one]), holders[-1])
            named[number].update(sources)
            statuses[number].append("error" if has_error else result["status"])
            self._lines.append(_Line(number, offset, length))
        self.done = {n for n, files in enumerate(wanted) if named[n] >= files and "error" not in statuses[n]}
        self.counts = Counter(status for number in self.done for status in statuses[number])
        self._rewrite([line for line in self._lines if line.unit < 0 or line.unit in self.done])
        with atomic_write(stamp, "w") as stream:
            stream.write(model.checksum)

    def extend(self, results: Iterable[tuple[int, Sequence[AnyResult]]]) -> Iterator[AnyResult]:
        """Append each unit's results, pass them on, and at the end put the lines in input order."""
        with self._path.open("ab") as stream:
            for number, its_results in results:
                data = "".join(map(json_line, its_results)).encode()
                self._lines.append(_Line(number, stream.tell(), len(data)))
                stream.write(data)
                stream.flush()
                yield from its_results
            os.fsync(stream.fileno())
        if self._lines != sorted(self._lines):
            self._rewrite(sorted(self._lines))

    def _stored(self) -> Iterator[tuple[int, int, dict[str, Any]]]:
        self._path.touch()
        with self._path.open("rb") as stream:
            offset = 0
            for number, line in enumerate(stream, 1):
                if not line.endswith(b"\n") and b'{"source": '.startswith(line[:11]):  # cut off as it was written
                    return
                try:
                    result = json.loads(line)
                    keys = {"source", "status", "series" if self._by_study else "slices"}
                    fits = keys <= set(result) and list(result["probabilities"] or self._classes) == self._classes
                except (ValueError, TypeError, KeyError):
                    fits = False
                if not fits:
                    raise BtError(
                        f"line {number} of {self._path} is not this model's JSON result for a "
                        f"{'study' if self._by_study else 'series'}; give another --output"
                    )
                yield offset, len(line), result
                offset += len(line)

    def _rewrite(self, lines: list[_Line]) -> None:
        self._lines = []
        with self._path.open("rb") as source, atomic_write(self._path) as stream:
            for line in lines:
                source.seek(line.offset)
                self._lines.append(line._replace(offset=stream.tell()))
                stream.write(source.read(line.length))


def _files_of(series: Series) -> list[str]:
    """A folder without scans has only its own name."""
    return [file.source for file in series.files] or [series.source]


def _named_in(result: dict[str, Any]) -> tuple[list[str], bool]:
    """The files that a stored result is for, and whether any could not be read or was missing."""
    sources, has_error = [], False
    for series in result.get("series", [result]):
        parts = series["slices"] or [series]
        sources += [*series.get("other_files", ()), *(part["source"] for part in parts)]
        has_error |= any(part["status"] == "error" for part in parts)
        has_error |= ReasonCode.INCOMPLETE in series.get("reason_codes", ())
    return sources, has_error
