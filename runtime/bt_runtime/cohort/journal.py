"""An output of JSON lines that is written as the run goes, and that the next run carries on.

Two hidden files lie beside it. NAME.model holds the model's checksum. NAME.seals holds a hash for each unit, of its
lines and of the files that they were made from, by which a file that has changed since is noticed.
"""

import hashlib
import os
import pickle
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import IO, NamedTuple

from bt_runtime.cohort.lines import Line, StoredLines
from bt_runtime.cohort.run import Unit
from bt_runtime.decision import AnyResult
from bt_runtime.errors import BtError
from bt_runtime.model import Model
from bt_runtime.reports.tables import json_line
from bt_runtime.support import atomic_write

_NO_UNIT = -1
_IN_MEMORY_BYTES = 2**22  # of the units that wait; more go to a file without a name


class _Span(NamedTuple):
    """Some bytes of the output."""

    unit: int  # `_NO_UNIT` if its files are not among this run's
    offset: int
    length: int


class Journal:
    """A unit is done if the output answers all its files as they are now, and none as unreadable or incomplete."""

    def __init__(self, path: Path, model: Model, by_study: bool, masks: Path | None) -> None:
        self._path, self._model, self._by_study, self._masks = path, model, by_study, masks
        self._model_path, self._seals_path = (path.with_name(f".{path.name}.{name}") for name in ("model", "seals"))
        if path.exists() and not path.is_file():
            raise BtError(f"{path} is not a regular file, so it can't be resumed")
        if path.exists() and self._model_path.exists() and self._model_path.read_bytes() != model.checksum.encode():
            raise BtError(f"{path} holds the answers of another model; give another --output")
        self.counts = Counter[str]()  # the statuses of what is done
        self._spans: list[_Span] = []
        self._states: dict[int, bytes] = {}  # for the units that are being answered

    def left_of(self, units: Iterable[Unit]) -> Iterator[tuple[int, Unit]]:
        """Those that are not done, with their numbers. When it returns, the output has lost their earlier lines."""
        self._path.touch()
        waiting = tempfile.SpooledTemporaryFile(_IN_MEMORY_BYTES, dir=str(self._path.parent))  # noqa: SIM115 - `_loaded` closes it
        with closing(StoredLines(self._path, self._model.info.classes, self._by_study)) as stored:
            earlier_seals = set(self._seals_path.read_bytes().split()) if self._seals_path.exists() else None
            seals = []
            for number, unit in enumerate(units):
                state = self._state_of(unit)
                lines = stored.take(_files_of(unit), 1 if self._by_study else len(unit))
                seal = _seal(state, b"".join(line.data for line in lines))
                if self._is_answer(lines, unit) and (earlier_seals is None or seal in earlier_seals):
                    self._spans += [_Span(number, line.offset, len(line.data)) for line in lines]
                    self.counts.update(line.status for line in lines)
                    seals.append(seal)
                else:
                    pickle.dump((number, unit, state), waiting)
            others = [_Span(_NO_UNIT, offset, length) for offset, length in stored.unasked()]
        self._rewrite(others + self._spans)
        with atomic_write(self._model_path, "w") as stream:
            stream.write(self._model.checksum)
        # The other lines may be some later run's own again.
        with atomic_write(self._seals_path) as stream:
            stream.writelines(seal + b"\n" for seal in {*seals, *(earlier_seals or () if others else ())})
        return self._loaded(waiting)

    def extend(self, results: Iterable[tuple[int, Sequence[AnyResult]]]) -> Iterator[AnyResult]:
        """Append each unit's results, pass them on, and at the end put the lines in input order."""
        with self._path.open("ab") as stream, self._seals_path.open("ab") as seals:
            for number, its_results in results:
                data = "".join(map(json_line, its_results)).encode()
                seals.write(_seal(self._states.pop(number), data) + b"\n")
                seals.flush()
                self._spans.append(_Span(number, stream.tell(), len(data)))
                stream.write(data)
                stream.flush()
                yield from its_results
            os.fsync(seals.fileno())
            os.fsync(stream.fileno())
        if self._spans != sorted(self._spans):
            self._rewrite(sorted(self._spans))

    def _is_answer(self, lines: Sequence[Line], unit: Unit) -> bool:
        named = {source for line in lines for source in line.sources}
        is_whole = len(lines) == (1 if self._by_study else len(unit)) and named >= _files_of(unit)
        return is_whole and not any(line.has_error for line in lines)

    def _state_of(self, unit: Unit) -> bytes:
        """Stands for its files as they are now, and for where its masks go."""
        versions = [(source, _version(source)) for source in sorted(_files_of(unit))]
        return hashlib.sha256(ascii((versions, self._masks and str(self._masks))).encode()).digest()

    def _loaded(self, waiting: IO[bytes]) -> Iterator[tuple[int, Unit]]:
        with waiting:
            end = waiting.tell()
            waiting.seek(0)
            while waiting.tell() < end:
                number, unit, state = pickle.load(waiting)
                self._states[number] = state
                yield number, unit

    def _rewrite(self, spans: list[_Span]) -> None:
        self._spans = []
        with self._path.open("rb") as source, atomic_write(self._path) as stream:
            for span in spans:
                source.seek(span.offset)
                self._spans.append(span._replace(offset=stream.tell()))
                stream.write(source.read(span.length))


def _files_of(unit: Unit) -> set[str]:
    """A folder without scans has only its own name."""
    return {source for series in unit for source in [file.source for file in series.files] or [series.source]}


def _version(source: str) -> tuple[int, int] | None:
    """Its size and time; for a member of a zip, those of the zip."""
    try:
        status = os.stat(source)
    except NotADirectoryError:
        return _version(os.path.dirname(source))
    except (OSError, ValueError):
        return None
    return status.st_size, status.st_mtime_ns


def _seal(state: bytes, lines: bytes) -> bytes:
    return hashlib.sha256(state + lines).hexdigest()[:24].encode()
