"""The spool. Its files are the whole state of the service, so it can be killed at any moment.

    format               the layout's version; also the lock
    series/KEY/images/   what was received, each file named by the hash of its content
    results/KEY.json     the answers, and the images that they are for; written last, and never deleted
    outbox/KEY-*.dcm     results that the PACS has not taken yet
    failed/KEY-TIME/     a series that was set aside, with reason.txt

KEY is a hash too, so no name from outside becomes a path.
"""

import errno
import fcntl
import hashlib
import json
import os
import shutil
import threading
import time
from collections import Counter
from pathlib import Path
from typing import Any

from bt_runtime.errors import BtError
from bt_runtime.support import atomic_write

FORMAT_VERSION = 1
_RESERVE_BYTES = 64 * 2**20  # of the disk, so that results can be written when images no longer can


def digest(data: bytes | str) -> str:
    return hashlib.sha256(data.encode(errors="backslashreplace") if isinstance(data, str) else data).hexdigest()[:32]


class Spool:
    def __init__(self, root: Path, max_bytes: float) -> None:
        self.root, self._max_bytes = root.absolute(), max_bytes
        self._claim()
        self.series, self.results, self.outbox, self.failed = folders = [
            self.root / name for name in ("series", "results", "outbox", "failed")
        ]
        for folder in folders:
            folder.mkdir(exist_ok=True)
            for draft in folder.rglob(".*.part"):
                draft.unlink()
        _sync(self.root)
        self._lock, self._writing = threading.Lock(), Counter[str]()
        self._arrived = dict.fromkeys(os.listdir(self.series), time.monotonic())  # a sender may be about to resume
        self.used_bytes = _size(self.series)

    def _claim(self) -> None:
        self.root.mkdir(0o700, parents=True, exist_ok=True)
        marker = self.root / "format"
        if not marker.exists() and set(os.listdir(self.root)) - {"lost+found"}:
            raise BtError(f"{self.root} holds other files; give --spool a new or empty folder")
        self.root.chmod(0o700)
        self._marker = marker.open("a+")
        try:
            fcntl.flock(self._marker, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise BtError(f"another bt serve is using {self.root}") from None
        if not (version := marker.read_text().strip()):
            print(FORMAT_VERSION, file=self._marker, flush=True)
        elif version != str(FORMAT_VERSION):
            raise BtError(
                f"{self.root} has spool format {version}, but this release reads {FORMAT_VERSION}; upgrade bt-edge"
            )

    def close(self) -> None:
        self._marker.close()

    def has_room(self, size: int = 0) -> bool:
        return self.used_bytes + size <= self._max_bytes and shutil.disk_usage(self.root).free > size + _RESERVE_BYTES

    def store(self, series: str, data: bytes, origin: str | None = None) -> None:
        """Returns once `data` would survive a power cut. Raises OSError if there is no room."""
        key = digest(series)
        path = self.series / key / "images" / digest(data)
        with self._lock:
            if not self.has_room(len(data)):
                raise OSError(errno.ENOSPC, "the spool or its disk is full")
            if key not in self._arrived or not path.parent.is_dir():
                path.parent.mkdir(parents=True, exist_ok=True)
                _sync(self.series / key)
                _sync(self.series)
            self._arrived[key] = time.monotonic()
            self._writing[key] += 1
        added = 0
        try:
            if origin and not (self.series / key / "origin").exists():
                write(self.series / key / "origin", os.fsencode(origin))
            if path.exists():
                _sync(path.parent)
            else:
                write(path, data)
                added = len(data)
        finally:
            with self._lock:
                self._writing -= {key: 1}
                self._arrived[key], self.used_bytes = time.monotonic(), self.used_bytes + added

    def quiet(self, seconds: float) -> dict[str, float]:
        """The series that nothing has joined for this long, with the time of their last arrival."""
        with self._lock:
            latest = time.monotonic() - seconds
            return {key: at for key, at in self._arrived.items() if at <= latest and key not in self._writing}

    def images(self, key: str) -> list[Path]:
        return sorted((self.series / key / "images").glob("[!.]*"))

    def origin(self, key: str) -> str | None:
        """The file that a series from the watched folder began with."""
        path = self.series / key / "origin"
        return os.fsdecode(path.read_bytes()) if path.exists() else None

    def record(self, key: str) -> dict[str, Any]:
        path = self.results / f"{key}.json"
        return dict(json.loads(path.read_bytes())) if path.exists() else {"revision": 0, "images": [], "reports": []}

    def attempts(self, key: str) -> int:
        path = self.series / key / "attempts"
        return path.stat().st_size if path.exists() else 0

    def count_attempt(self, key: str) -> int:
        """On disk and in advance, so that a series that kills the process is counted too."""
        with (self.series / key / "attempts").open("ab", buffering=0) as stream:
            stream.write(b".")
            return stream.tell()

    def commit(self, key: str, record: dict[str, Any]) -> None:
        write(self.results / f"{key}.json", json.dumps(record).encode())
        self.forget_attempts(key)

    def forget_attempts(self, key: str) -> None:
        (self.series / key / "attempts").unlink(missing_ok=True)

    def images_set_aside(self, key: str) -> set[str]:
        return {path.name for path in self.failed.glob(f"{key}-*/{key}/images/*")}

    def waiting(self, key: str = "") -> list[Path]:
        return sorted(self.outbox.glob(f"{key}*.dcm"))

    def mark_sent(self, path: Path) -> None:
        if (record := self.results / f"{key_of(path)}.json").exists():
            record.touch()
        path.unlink(missing_ok=True)

    def delivered_at(self, key: str) -> float:
        return (self.results / f"{key}.json").stat().st_mtime

    def delete(self, key: str, arrived: float) -> None:
        """Unless something has arrived since."""
        with self._lock:
            if self._arrived.get(key) == arrived and key not in self._writing:
                self.used_bytes -= _size(self.series / key)
                shutil.rmtree(self.series / key)
                del self._arrived[key]

    def set_aside(self, key: str, reason: str) -> Path | None:
        """With its results, so that it counts as new if it comes again. None if a slice is arriving just now."""
        with self._lock:
            if key in self._writing:
                return None
            target = self.failed / f"{key}-{time.time_ns()}"
            target.mkdir()
            (target / "reason.txt").write_text(reason + "\n", errors="backslashreplace")
            if self._arrived.pop(key, None) is not None:
                self.used_bytes -= _size(self.series / key)
                self.forget_attempts(key)
                (self.series / key).rename(target / key)
            for path in (*self.waiting(key), *self.results.glob(f"{key}.json")):
                path.rename(target / path.name)
            return target


def key_of(result: Path) -> str:
    return result.name.partition("-")[0]


def write(path: Path, data: bytes) -> None:
    with atomic_write(path) as stream:
        stream.write(data)
    _sync(path.parent)


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _size(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.glob("**/images/*"))
