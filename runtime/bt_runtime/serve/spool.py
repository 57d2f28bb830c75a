"""The spool. It is the whole state of the service, and the service can be killed at any moment.

    format               the layout's version; also the lock
    catalogue.db         each exam's state; catalogue.reserve holds room for it
    watched.db           which of the watched folder's files were taken
    incoming/            instances as they arrive
    series/KEY/images/   what was received of an exam
    results/KEY.json     its answers, and the images that they are for; writing it commits a revision
    results/KEY/         its key images, and the patient and study tags of its reports
    outbox/KEY-*         results that their destination has not taken yet
    failed/KEY-TIME/     what was set aside of it, with reason.txt

KEY and the images' names are hashes, so no name from outside becomes a path.
"""

import errno
import json
import os
import shutil
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from bt_runtime.serve import disk, summary
from bt_runtime.serve.catalogue import Catalogue
from bt_runtime.serve.intake import Arrival
from bt_runtime.serve.outbox import Outbox, is_rejection, key_of, revision_of
from bt_runtime.serve.records import Record, blank_record, parse_record

_RESERVE_BYTES = 64 * 2**20  # of the disk, so that results can be written when images no longer can


class Spool:
    """Exams by key. Hold `lock` to make several steps one."""

    def __init__(
        self, root: Path, max_bytes: float, counts_legacy: bool = False, clock: Callable[[], float] = time.time
    ) -> None:
        self.root, self.clock, self.lock = root.absolute(), clock, threading.RLock()
        self._max_bytes, self._counts_legacy = max_bytes, counts_legacy
        self._marker = disk.claim(self.root)
        disk.remove(self.root / "incoming")
        self.incoming, self.series, self.results, outbox, self.failed = folders = [
            self.root / name for name in ("incoming", "series", "results", "outbox", "failed")
        ]
        for folder in folders:
            disk.make_folder(folder)
            for draft in folder.rglob(".*.part"):
                draft.unlink()
        self.catalogue, self.outbox = Catalogue(self.root / "catalogue.db"), Outbox(outbox)
        self._holds = Counter[str]()
        self._arrived: dict[str, float] = {}  # for each exam that is due: its last change
        self.used_bytes = self.catalogue.total("size_bytes", "? or not is_legacy", counts_legacy)
        for exam in self.catalogue.where("is_due or delivery = 'waiting'"):
            self._publish(exam.key)
            if exam.is_due:
                self.retry(exam.key)  # a kill may have cut short setting it aside, or bringing it back
                self._arrived[exam.key] = time.monotonic()  # a sender may be about to resume

    def close(self) -> None:
        self.catalogue.close()
        self._marker.close()

    # Receiving

    def has_room(self, size: int = 0) -> bool:
        """If there is none, images whose results have gone out make way, the oldest first."""
        with self.lock:
            while self.used_bytes + size > self._max_bytes or shutil.disk_usage(self.root).free < size + _RESERVE_BYTES:
                spare = self.catalogue.where("has_images and settled_at and not is_due order by settled_at limit 1")
                if not spare:
                    return False
                self.delete_images(spare[0].key)
            return True

    def store(self, arrival: Arrival) -> None:
        """Returns once the file would survive a power cut. Raises OSError if there is no room."""
        key, cause = arrival.exam, _until_stored(arrival.name)
        stream, size = arrival.file.open()
        with stream, self.holding(key):
            try:
                if not self.has_room(size):
                    raise OSError(errno.ENOSPC, "the spool or its disk is full")
                self._write(arrival, stream, size)
            except OSError:
                self.add_shortfall(key, cause, "the spool could not take some of its images")
                raise
            self.catalogue.remove_shortfall(key, cause)

    def file_again(self, arrival: Arrival) -> None:
        """Store a file that is in the spool already. That takes no more room, and ends no shortfall."""
        stream, size = arrival.file.open()
        with stream, self.holding(arrival.exam):
            self._write(arrival, stream, size)

    def _write(self, arrival: Arrival, stream: IO[bytes], size: int) -> None:
        key, folder = arrival.exam, self.series / arrival.exam / "images"
        with self.lock:
            self.catalogue.add(key, self.clock())
            self.touch(key)
            disk.make_folder(folder)
        if arrival.origin and not (folder.parent / "origin").exists():
            disk.write(folder.parent / "origin", os.fsencode(arrival.origin))
        replaced_bytes = disk.size_bytes(folder / arrival.name)
        disk.write(folder / arrival.name, stream)
        with self.lock:
            if arrival.damaged_name:
                disk.remove(folder / arrival.damaged_name)
            # The latest copy of an instance says whose it is.
            if (earlier := self.catalogue.owner(arrival.name)) not in (key, None):
                self.touch(earlier)
                disk.remove(self.series / earlier / "images" / arrival.name)
            self.catalogue.claim(key, arrival.name)
            exam = self.catalogue.get(key)
            assert exam
            size_bytes = exam.size_bytes + size - replaced_bytes
            self.catalogue.update(key, arrived_at=self.clock(), has_images=True, is_bare=False, size_bytes=size_bytes)
            self.used_bytes += size - replaced_bytes

    @contextmanager
    def holding(self, key: str) -> Iterator[None]:
        """Meanwhile the exam is not answered and loses no files. Its quiet time starts afterwards."""
        with self.lock:
            self._holds[key] += 1
        try:
            yield
        finally:
            with self.lock:
                self._holds -= {key: 1}
                if key in self._arrived:
                    self._arrived[key] = time.monotonic()

    def touch(self, key: str) -> None:
        """The exam is to be answered again, once it has gone quiet, and with whatever was set aside of it."""
        with self.lock:
            if key not in self._arrived:
                self.retry(key)
            self._mark_due(key)

    def _mark_due(self, key: str) -> None:
        if key not in self._arrived:
            self.catalogue.update(key, durable=True, is_due=True)
        self._arrived[key] = time.monotonic()

    def add_shortfall(self, key: str, cause: str, reason: str) -> None:
        """Until the cause is removed, the exam's answer is `uncertain`."""
        with self.lock:
            self.catalogue.add_shortfall(key, cause, reason, self.clock())
            if self.catalogue.get(key):
                self.touch(key)

    def doubt_until_stored(self, key: str, name: str, reason: str) -> None:
        """The exam's next answers are `uncertain`, until this instance has come again."""
        self.catalogue.add_shortfall(key, _until_stored(name), reason, self.clock())

    def remove_shortfall(self, key: str, cause: str) -> None:
        """The exam is answered again without it."""
        with self.lock:
            if self.catalogue.get(key):
                self.touch(key)
            self.catalogue.remove_shortfall(key, cause)

    # Answering

    def quiet(self, seconds: float) -> dict[str, float]:
        """The exams that are due and have not changed for this long, each with the time of its last change."""
        with self.lock:
            latest = time.monotonic() - seconds
            return {key: at for key, at in self._arrived.items() if at <= latest and key not in self._holds}

    def is_still(self, key: str, changed: float | None = None) -> bool:
        """Whether nothing has happened to the exam since that change; for None, since it was answered."""
        return self._arrived.get(key) == changed and key not in self._holds

    def images(self, key: str) -> list[Path]:
        return sorted((self.series / key / "images").glob("[!.]*"))

    def origin(self, key: str) -> str | None:
        """The file that an exam from the watched folder began with."""
        path = self.series / key / "origin"
        return os.fsdecode(path.read_bytes()) if path.exists() else None

    def record(self, key: str) -> Record:
        """Raises ValueError if it is damaged."""
        path = self.results / f"{key}.json"
        return parse_record(path.read_bytes()) if path.exists() else blank_record()

    def attempts(self, key: str) -> int:
        return disk.size_bytes(self.series / key / "attempts")

    def count_attempt(self, key: str) -> int:
        """On disk and in advance, so that an exam that kills the process is counted too."""
        (self.series / key).mkdir(exist_ok=True)
        with (self.series / key / "attempts").open("ab", buffering=0) as stream:
            stream.write(b".")
            return stream.tell()

    def forget_attempts(self, key: str) -> None:
        disk.remove(self.series / key / "attempts")

    def commit(self, key: str, changed: float, record: Record, files: Mapping[Path, bytes]) -> bool:
        """Store a revision with the files that go with it, unless the exam has changed since."""
        for path, data in files.items():
            disk.make_folder(path.parent)
            disk.write(path, data)
        with self.lock:
            if not self.is_still(key, changed):
                for path in files:
                    path.unlink()
                return False
            disk.write(self.results / f"{key}.json", json.dumps(record).encode())
            for path in files:
                if path.parent == self.outbox.folder:
                    self.outbox.add(path.name)
            self.finish(key, changed)
            return True

    def finish(self, key: str, changed: float) -> None:
        """The exam's record is up to date."""
        with self.lock:
            if self.is_still(key, changed):
                self.forget_attempts(key)
                self._publish(key)
                self.catalogue.update(key, is_due=False)
                del self._arrived[key]
                if not self.images(key):
                    self.delete_images(key)
                    if not (self.results / f"{key}.json").exists():  # they went to another exam, unanswered
                        self.delete(key)

    def _publish(self, key: str) -> None:
        """Bring the outbox and the catalogue in line with the record. After a kill, this is simply done again."""
        exam = self.catalogue.get(key)
        assert exam
        try:
            record = self.record(key)
        except ValueError:  # the worker will make it anew
            return
        if not exam.is_legacy:
            has_nothing_to_withdraw = record.get("is_withdrawn") and not exam.was_offered
            for name in self.outbox.names_of(key):
                has_nothing_to_reject = is_rejection(name) and not exam.was_offered
                if revision_of(name) != record["revision"] or has_nothing_to_withdraw or has_nothing_to_reject:
                    self.outbox.remove(name)
            for path in set((self.results / key).glob("*")) - {self.results / key / n for n in summary.files(record)}:
                path.unlink()
            if record["revision"] != exam.revision:
                delivery = "waiting" if record["is_sent"] and not has_nothing_to_withdraw else "none"
                self.catalogue.update(key, delivery=delivery, is_seen=False, **summary.columns(record))
        self._settle(key)

    # Delivering

    def offer(self, name: str) -> bool:
        """Call it before a result is sent. False if that result is no longer wanted."""
        with self.lock:
            if name not in self.outbox.names_of(key := key_of(name)):
                return False
            if (exam := self.catalogue.get(key)) and not exam.was_offered:
                self.catalogue.update(key, durable=True, was_offered=True)
            return True

    def mark_sent(self, name: str) -> None:
        with self.lock:
            self.outbox.remove(name)
            if not self.outbox.names_of(key_of(name)):
                self._settle(key_of(name))

    def mark_refused(self, name: str, reason: str) -> None:
        """The result is set aside, and the exam's other results go on."""
        with self.lock:
            if name in self.outbox.names_of(key := key_of(name)):
                (self.outbox.folder / name).rename(self._failed_folder(key, reason) / name)
                self.catalogue.update(key, delivery="refused")
                self.mark_sent(name)

    def _settle(self, key: str) -> None:
        if (exam := self.catalogue.get(key)) is None:
            return
        if self.outbox.names_of(key):
            self.catalogue.update(key, settled_at=None)
        else:
            delivery = "delivered" if exam.delivery == "waiting" else exam.delivery
            self.catalogue.update(key, delivery=delivery, settled_at=self.clock())
        self.recount(key)

    # Setting aside and deleting

    def set_aside(self, key: str, reason: str, changed: float | None = None) -> Path | None:
        """With its images, which come back when the exam is retried or sent again. None if it has changed since."""
        with self.lock:
            if not self.is_still(key, changed):
                return None
            self.catalogue.add(key, self.clock())
            folder = self._failed_folder(key, reason)
            self.forget_attempts(key)
            if (self.series / key).exists():
                (self.series / key).rename(folder / key)
            self._arrived.pop(key, None)
            self.catalogue.update(key, is_due=False, has_images=False)
            self.recount(key)
            return folder

    def _failed_folder(self, key: str, reason: str) -> Path:
        exam = self.catalogue.get(key)
        folder = self.failed / (exam.failed if exam and exam.failed else f"{key}-{time.time_ns()}")
        self.catalogue.update(key, failed=folder.name, is_seen=False)
        folder.mkdir(exist_ok=True)
        (folder / "reason.txt").write_text(reason + "\n", "utf-8", "backslashreplace")
        return folder

    def retry(self, key: str) -> None:
        """Put back what was set aside of the exam, if anything."""
        with self.lock:
            if not ((exam := self.catalogue.get(key)) and exam.failed):
                return
            folder = self.failed / exam.failed
            for path in sorted(folder.glob(f"{key}-*")):
                self.catalogue.update(key, delivery="waiting", settled_at=None)
                path.rename(self.outbox.folder / path.name)
                self.outbox.add(path.name)
            if (folder / key).exists():
                self._mark_due(key)
                self.catalogue.update(key, has_images=True)
                (folder / key).rename(self.series / key)
            disk.remove(folder)
            self.catalogue.update(key, failed=None)

    def delete_images(self, key: str) -> None:
        with self.lock:
            disk.remove(self.series / key)
            self.catalogue.update(key, has_images=False)
            self.recount(key)

    def delete(self, key: str) -> None:
        """All that there is of the exam."""
        with self.lock:
            for name in self.outbox.names_of(key):
                self.outbox.remove(name)
            for path in self._paths(key):
                disk.remove(path)
            self.recount(key)
            self.catalogue.delete(key)

    def recount(self, key: str) -> None:
        """Measure what the exam holds now."""
        with self.lock:
            if exam := self.catalogue.get(key):
                size_bytes = sum(map(disk.size_bytes, self._paths(key)))
                self.catalogue.update(key, size_bytes=size_bytes)
                if self._counts_legacy or not exam.is_legacy:
                    self.used_bytes += size_bytes - exam.size_bytes

    def _paths(self, key: str) -> list[Path]:
        exam = self.catalogue.get(key)
        failed = [self.failed / exam.failed] if exam and exam.failed else []
        waiting = [self.outbox.folder / name for name in self.outbox.names_of(key)]
        return [self.series / key, self.results / key, self.results / f"{key}.json", *failed, *waiting]


def _until_stored(name: str) -> str:
    """The cause of a shortfall that ends when this instance is stored."""
    return f"refused {name}"
