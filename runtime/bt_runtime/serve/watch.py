"""Copy the scans that appear under a folder into the spool. The folder is polled, as shares send no events."""

import io
import logging
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from bt_runtime.errors import BtError, ScanError
from bt_runtime.scans import RAS_TO_LPS, File, Volume, bids, files_in_stream, find_files, pairs
from bt_runtime.scans.formats import DICOM, PICTURES, may_be_dicom, read_whole, sniff, why_not_read
from bt_runtime.scans.limits import check_bytes
from bt_runtime.scans.refusal import explained
from bt_runtime.serve import metrics
from bt_runtime.serve.disk import digest
from bt_runtime.serve.intake import Arrival, dicom_arrival, other_arrival
from bt_runtime.serve.spool import Spool
from bt_runtime.serve.taken import Taken

log = logging.getLogger(__name__)

_UNFINISHED = "files beside it in the watched folder are empty, damaged or still being written"


class _Waiting(NamedTuple):
    """A file that has not been taken yet."""

    version: str
    since: float
    has_changed: bool  # it had another version before


class Watcher:
    """Nothing in the folder is changed. Names stay out of the log, since exports are often named for the patient."""

    def __init__(self, folder: Path, spool: Spool, quiet_seconds: float) -> None:
        self._folder, self._spool, self._quiet_seconds = folder, spool, quiet_seconds
        self._mount = _mount_of(folder)
        self._taken = Taken(spool.root / "watched.db")
        self._waiting: dict[str, _Waiting] = {}  # by path
        self._troubles: set[str] = set()

    def step(self) -> Iterator[None]:
        """One pass. It ends in `BtError` if some of the folder could not be read."""
        if not self._folder.is_dir() or _mount_of(self._folder) != self._mount:
            raise BtError("the watched folder is gone")
        earlier, self._waiting, self._troubles = self._waiting, {}, set()
        is_new_day = self._taken.begin_day(self._spool.clock())
        for folder, paths in self._folders():
            yield from self._look_at(folder, paths, earlier)
        if self._troubles:
            raise BtError(f"some of the watched folder can't be taken: {', '.join(sorted(self._troubles))}")
        if is_new_day:
            self._taken.forget_missing()

    def _folders(self) -> Iterator[tuple[str, list[str]]]:
        """Links are followed, and each folder is visited once."""
        visited = {os.path.realpath(self._spool.root), os.path.realpath(self._folder)}
        for folder, folders, names in os.walk(self._folder, onerror=self._note, followlinks=True):
            targets = {os.path.realpath(os.path.join(folder, n)): n for n in sorted(folders)[::-1] if n[0] != "."}
            new = {target for target in targets.keys() - visited if not self._folder.resolve().is_relative_to(target)}
            folders[:], visited = sorted(targets[target] for target in new), visited | new
            yield folder, [os.path.join(folder, n) for n in sorted(names) if n[0] != "." and n.upper() != "DICOMDIR"]

    def _note(self, error: OSError) -> None:
        if not isinstance(error, FileNotFoundError) or os.path.islink(error.filename or ""):  # else it was just moved
            self._troubles.add(error.strerror or type(error).__name__)

    def _look_at(self, folder: str, paths: list[str], earlier: dict[str, _Waiting]) -> Iterator[None]:
        """The DICOM exams that get files from this folder are incomplete for as long as any file there is."""
        cause, exams, is_unfinished = f"folder {digest(folder)}", set[str](), False
        with ExitStack() as holds:
            for path in paths:
                try:
                    is_finished, filed = self._visit(path, earlier.get(path))
                except OSError as error:
                    metrics.INSTANCES.labels("postponed").inc()
                    self._note(error)
                    is_finished, filed = not os.path.lexists(path), set()
                is_unfinished |= not is_finished
                for key in filed - exams:
                    exams.add(key)
                    holds.enter_context(self._spool.holding(key))
                    self._spool.add_shortfall(key, cause, _UNFINISHED)  # already, in case of a kill
                yield
            for key in () if is_unfinished else self._spool.catalogue.exams_with_shortfall(cause):
                self._spool.remove_shortfall(key, cause)

    def _visit(self, path: str, waited: _Waiting | None) -> tuple[bool, set[str]]:
        """Whether the file is no cause for doubt, and the DICOM exams that it was filed under just now."""
        status, now = os.stat(path), time.monotonic()
        version = digest(f"{path} {status.st_size} {status.st_mtime_ns}")
        if self._taken.note_if_taken(version):
            return not self._taken.is_damaged(version), set()
        if waited is None or waited.version != version:
            waited = _Waiting(version, now, has_changed=waited is not None)
        elif now - waited.since >= self._quiet_seconds:
            return self._take_all(path, version)
        self._waiting[path] = waited
        return not (waited.has_changed or status.st_size == 0), set()

    def _take_all(self, path: str, version: str) -> tuple[bool, set[str]]:
        is_sound, exams = True, set()
        for file in find_files(path):
            failure = digest(f"unreadable {file.source}")
            try:
                arrival = self._arrival(file)
            except Exception as error:  # too large, or damaged
                if isinstance(error, OSError) and error.errno:  # gzip raises those without for damage
                    raise
                is_sound &= not may_be_dicom(file)
                folder = self._spool.set_aside(failure, f"{file.source}: {explained(error)}")
                log.error("a file in the watched folder is not classified; see %s", folder)
                metrics.INSTANCES.labels("unreadable").inc()
                continue
            if arrival:
                self._spool.store(arrival)
                exams |= {arrival.exam} if arrival.is_dicom else set()
            if self._spool.catalogue.get(failure):  # it was half written before
                self._spool.delete(failure)
            metrics.INSTANCES.labels("stored" if arrival else "passed over").inc()
        self._taken.add(version, is_damaged=not is_sound)
        return is_sound, exams

    def _arrival(self, file: File) -> Arrival | None:
        stream, size = file.open()
        with stream:
            kind, head = sniff(stream)
        if header := pairs.header_of(file, kind):  # which may have come first, and found no voxels yet
            return self._arrival(header)
        if kind is None:
            if reason := why_not_read(replace(file, named=False), head):
                raise ScanError(reason)
            return None
        if kind == DICOM:
            return dicom_arrival(file, file.source)
        check_bytes("the file", size)
        if kind not in PICTURES and (refusal := bids.why_not_anatomical(file.name)):
            raise ScanError(refusal.reason)  # now, as the spool keeps no names
        if detached := pairs.data_file(file, kind):
            (joined,) = files_in_stream(file.source, io.BytesIO(_as_one_file(read_whole(file, kind, detached))))
            return other_arrival(joined, file.source)
        return other_arrival(file, file.source)


def _mount_of(folder: Path) -> Path:
    """A share that is no longer mounted leaves an empty folder behind."""
    real = folder.resolve()
    return next(one for one in (real, *real.parents) if os.path.ismount(one))


def _as_one_file(volume: Volume) -> bytes:
    """A pair as NIfTI, since the spool keeps no names by which its two files could find each other."""
    import nibabel  # slow to load

    assert volume.affine is not None
    if not volume.is_measured:
        raise ScanError("its header gives no spacing in three axes; save it with one, or as a single file")
    return bytes(nibabel.Nifti1Image(volume.voxels, RAS_TO_LPS @ volume.affine, dtype=volume.voxels.dtype).to_bytes())
