"""The results that wait to be sent, as files named KEY-REVISION-..., with a queue that never lists the folder again."""

import threading
import time
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

DICOM, WEBHOOK = ".dcm", ".json"  # by its ending, each file is for one destination
REJECTION = "rejection"
LONGEST_WAIT_SECONDS = 300


@dataclass(slots=True)
class Attempts:
    """Since the service started."""

    failures: int = 0
    refusals: int = 0
    not_before: float = 0.0

    def postpone(self) -> None:
        """Longer each time, so that a file which keeps failing doesn't hold up the others."""
        self.not_before = time.monotonic() + min(2.0 ** min(self.failures, 10), LONGEST_WAIT_SECONDS)
        self.failures += 1


class Outbox:
    def __init__(self, folder: Path) -> None:
        self.folder, self._lock = folder, threading.Lock()
        self._queues: dict[str, dict[str, Attempts]] = {DICOM: {}, WEBHOOK: {}}
        self._by_exam: dict[str, set[str]] = {}
        for path in sorted(folder.glob("[!.]*"), key=lambda path: (path.stat().st_mtime, path.name)):
            if path.suffix in self._queues:
                self.add(path.name)

    def __len__(self) -> int:
        return sum(map(len, self._queues.values()))

    def add(self, name: str) -> None:
        """Queue a file that is in the folder."""
        with self._lock:
            self._queues[Path(name).suffix].setdefault(name, Attempts())
            self._by_exam.setdefault(key_of(name), set()).add(name)

    def remove(self, name: str) -> None:
        """From the queue, and from the folder."""
        (self.folder / name).unlink(missing_ok=True)
        with self._lock:
            self._queues[Path(name).suffix].pop(name, None)
            names = self._by_exam.get(key_of(name), set())
            names.discard(name)
            if not names:
                self._by_exam.pop(key_of(name), None)

    def names_of(self, key: str) -> list[str]:
        with self._lock:
            return sorted(self._by_exam.get(key, ()))

    def due(self, ending: str, most: int) -> list[tuple[str, Attempts]]:
        """The oldest files for one destination whose turn it is."""
        with self._lock:
            now = time.monotonic()
            return list(islice((one for one in self._queues[ending].items() if one[1].not_before <= now), most))


def name_for(key: str, revision: int, part: int | str, ending: str) -> str:
    """Part 0 is the report, and the numbers after it are pictures, masks among them. There may be a `REJECTION` too."""
    return f"{key}-{revision:04}-{part}{ending}"


def key_of(name: str) -> str:
    return name.partition("-")[0]


def revision_of(name: str) -> int:
    return int(name.split("-")[1])


def is_picture(name: str) -> bool:
    return not (Path(name).stem.endswith("-0") or is_rejection(name))


def is_rejection(name: str) -> bool:
    return name.endswith(REJECTION + DICOM)
