"""Find the lines of an earlier output by the files that they name, in little memory however many there are."""

import hashlib
import json
import sqlite3
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from bt_runtime.errors import BtError
from bt_runtime.reasons import ReasonCode


class Line(NamedTuple):
    """One stored result."""

    offset: int
    data: bytes
    status: str
    sources: list[str]
    has_error: bool  # some file could not be read, or was missing


class StoredLines:
    """Raises `BtError` if a line is no result of this kind, as the file may then be something else."""

    def __init__(self, path: Path, classes: Sequence[str], by_study: bool) -> None:
        self._path, self._classes, self._by_study = path, list(classes), by_study
        self._stream = path.open("rb")
        self._unasked: dict[int, int] = {}  # the length of each such line, by its offset
        self._taken: set[int] = set()
        self._index = sqlite3.connect("")  # it spills into a temporary file that has no name
        try:
            self._index.execute("create table names (hash, offset, primary key (hash, offset)) without rowid")
            self._index.executemany("insert or ignore into names values (?, ?)", self._names())
        except sqlite3.Error as error:
            self.close()
            raise BtError(f"can't index {path} in the temporary folder: {error}; free some room there") from error
        except BaseException:
            self.close()
            raise

    def take(self, sources: Collection[str], most: int) -> list[Line]:
        """The first lines that name any of these files. A file that is given twice gets other lines the second time."""
        query = "select offset from names where hash = ?"
        offsets = {offset for source in sources for (offset,) in self._index.execute(query, (_hashed(source),))}
        for offset in offsets:
            self._unasked.pop(offset, None)
        lines = []
        for offset in sorted(offsets - self._taken)[:most]:
            self._taken.add(offset)
            self._stream.seek(offset)
            lines.append(self._parsed(offset, self._stream.readline()))
        return lines

    def unasked(self) -> list[tuple[int, int]]:
        """The offset and the length of each line that names none of the files that `take` was given."""
        return list(self._unasked.items())

    def close(self) -> None:
        self._index.close()
        self._stream.close()

    def _names(self) -> Iterator[tuple[bytes, int]]:
        offset = 0
        for number, data in enumerate(self._stream, 1):
            if not data.endswith(b"\n") and b'{"source": '.startswith(data[:11]):  # cut off as it was written
                return
            try:
                hashes = [_hashed(source) for source in self._parsed(offset, data).sources]
            except (AttributeError, KeyError, TypeError, ValueError):
                raise BtError(
                    f"line {number} of {self._path} is not this model's JSON result for a "
                    f"{'study' if self._by_study else 'series'}; delete that line, or give another --output"
                ) from None
            yield from ((one, offset) for one in hashes)
            self._unasked[offset] = len(data)
            offset += len(data)

    def _parsed(self, offset: int, data: bytes) -> Line:
        result: dict[str, Any] = json.loads(data)
        if list(result["probabilities"] or self._classes) != self._classes:
            raise ValueError("other classes")
        sources, has_error = [], False
        for series in result["series"] if self._by_study else [result]:
            parts = series["slices"] or [series]
            sources += [*series.get("other_files", ()), *(part["source"] for part in parts)]
            has_error |= any(part["status"] == "error" for part in parts)
            has_error |= ReasonCode.INCOMPLETE in series.get("reason_codes", ())
        return Line(offset, data, result["status"], sources, has_error)


def _hashed(source: str) -> bytes:
    return hashlib.blake2b(source.encode(errors="backslashreplace"), digest_size=12).digest()
