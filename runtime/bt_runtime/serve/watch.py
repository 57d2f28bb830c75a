"""Copy the scans that appear under a folder into the spool. The folder is polled, as shares send no events."""

import io
import logging
import os
import sqlite3
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from bt_runtime.errors import BtError, ScanError
from bt_runtime.scans import RAS_TO_LPS, Volume, bids, limits, pairs
from bt_runtime.scans.dicom_header import read_header
from bt_runtime.scans.dicom_kinds import protocol
from bt_runtime.scans.dicom_tags import Tags
from bt_runtime.scans.files import File, find_files
from bt_runtime.scans.formats import DICOM, PICTURES, read_whole, sniff, why_not_read
from bt_runtime.scans.refusal import explained
from bt_runtime.serve import metrics
from bt_runtime.serve.reports import is_ours
from bt_runtime.serve.spool import Spool, digest

log = logging.getLogger(__name__)


class Watcher:
    """Nothing in the folder is changed. Names stay out of the log, since exports are often named for the patient."""

    def __init__(self, folder: Path, spool: Spool, quiet_seconds: float) -> None:
        self._folder, self._spool, self._quiet_seconds = folder, spool, quiet_seconds
        try:
            self._taken = sqlite3.connect(spool.root / "watched.db", isolation_level=None, check_same_thread=False)
            self._taken.executescript(
                "pragma journal_mode = wal; pragma synchronous = normal;"
                "create table if not exists taken (version primary key)"
            )
        except sqlite3.Error as error:
            raise BtError(f"can't use {spool.root / 'watched.db'}: {error}") from error
        self._first_seen: dict[str, float] = {}  # for each version of a file that is not taken yet

    def step(self) -> Iterator[None]:
        """One look at the folder. Yields after each new file, so that the service can stop in between."""
        earlier, self._first_seen, now = self._first_seen, {}, time.monotonic()
        for path in self._files():
            try:
                version = _version(path)
                if self._taken.execute("select 1 from taken where version = ?", (version,)).fetchone():
                    continue
                self._first_seen[version] = earlier.get(version, now)
                if version in earlier and now - earlier[version] >= self._quiet_seconds:
                    for file in find_files(path):
                        metrics.INSTANCES.labels(self._take(file)).inc()
                    self._taken.execute("insert or ignore into taken values (?)", (version,))
            except OSError as error:
                metrics.INSTANCES.labels("postponed").inc()
                log.warning("a file in the watched folder waits: %s", error.strerror)
            yield

    def _files(self) -> Iterator[str]:
        for folder, folders, names in os.walk(self._folder):
            folders[:] = sorted(
                n for n in folders if n[0] != "." and Path(folder, n).resolve() != self._spool.root.resolve()
            )
            yield from (os.path.join(folder, n) for n in sorted(names) if n[0] != "." and n.upper() != "DICOMDIR")

    def _take(self, file: File) -> str:
        try:
            stream, size = file.open()
            with stream:
                kind, head = sniff(stream)
                limits.check_bytes("the file", size if kind else 0)
                data = stream.read() if kind else b""
            if header := pairs.header_of(file, kind):  # which may have come first, and found no voxels yet
                return self._take(header)
            if kind and (detached := pairs.data_file(file, kind)):
                data = _as_one_file(read_whole(file, kind, detached))
        except OSError as error:
            if error.errno:
                raise
            return self._refuse(file, explained(error))  # gzip raises these for damage
        except Exception as error:  # too large, or damaged
            return self._refuse(file, explained(error))
        if kind is None:
            reason = why_not_read(replace(file, named=False), head)
            return self._refuse(file, reason) if reason else "stray"
        series = ""
        if kind == DICOM:
            try:
                tags = read_header(io.BytesIO(data)).tags
            except Exception as error:  # parsers raise every kind on damaged input
                return self._refuse(file, repr(error))
            if is_ours(tags):
                return "ours"
            series = tags.text("SeriesInstanceUID") or _without_uid(file, tags)
        elif kind not in PICTURES and (refusal := bids.why_not_anatomical(file.name)):
            return self._refuse(file, refusal.reason)  # now, as the spool keeps no names
        self._spool.store(series or f"{file.source} {digest(data)}", data, file.source)
        return "stored"

    def _refuse(self, file: File, reason: str) -> str:
        folder = self._spool.set_aside(digest(file.source), f"{file.source}: {reason}")
        log.error("a file in the watched folder is not classified; see %s", folder)
        return "unreadable"


def _version(path: str) -> str:
    status = os.stat(path)
    return digest(f"{path} {status.st_size} {status.st_mtime_ns}")


def _without_uid(file: File, tags: Tags) -> str:
    """What stands for a blank series UID. Slices that only wait together are still told apart when they are read."""
    return "\n".join((file.folder, tags.text("StudyInstanceUID"), *protocol(tags)))


def _as_one_file(volume: Volume) -> bytes:
    """A pair as NIfTI, since the spool keeps no names by which its two files could find each other."""
    import nibabel  # slow to load

    assert volume.affine is not None
    if not volume.is_measured:
        raise ScanError("its header gives no spacing in three axes; save it with one, or as a single file")
    return bytes(nibabel.Nifti1Image(volume.voxels, RAS_TO_LPS @ volume.affine, dtype=volume.voxels.dtype).to_bytes())
