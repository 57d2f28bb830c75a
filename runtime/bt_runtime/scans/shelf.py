"""Hold what was found under a folder until all of it has been seen, in little memory however much there is."""

import os
import pickle
import tempfile
from collections.abc import Hashable, Iterator
from typing import IO, Generic, TypeVar

T = TypeVar("T")

_IN_MEMORY = 4096  # items; about as many slices as a few exams have


class Shelf(Generic[T]):
    """Items by key. If `may_spill`, all but the latest wait in a temporary file that has no name."""

    def __init__(self, may_spill: bool) -> None:
        self._may_spill = may_spill
        self._offsets: dict[Hashable, list[int]] = {}  # for every key, in the order of their first items
        self._latest: dict[Hashable, list[T]] = {}
        self._count = 0
        self._file: IO[bytes] | None = None

    def __bool__(self) -> bool:
        return bool(self._offsets)

    def add(self, key: Hashable, item: T) -> None:
        self._offsets.setdefault(key, [])
        self._latest.setdefault(key, []).append(item)
        self._count += 1

    def make_room(self) -> None:
        """Call it between two files, so that the frames of one are stored together."""
        if not self._may_spill or self._count < _IN_MEMORY:
            return
        self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115 - `close` does
        for key, items in self._latest.items():
            self._offsets[key].append(self._file.seek(0, os.SEEK_END))
            pickle.dump(items, self._file)
        self._latest, self._count = {}, 0

    def keys(self) -> list[Hashable]:
        return list(self._offsets)

    def take(self, key: Hashable) -> Iterator[T]:
        for offset in self._offsets.pop(key):
            assert self._file
            self._file.seek(offset)
            yield from pickle.load(self._file)
        yield from self._latest.pop(key, ())

    def close(self) -> None:
        if self._file:
            self._file.close()
