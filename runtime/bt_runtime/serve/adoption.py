"""Take in what the catalogue doesn't know: a spool of format 1, and folders that were moved back into `series/`."""

import logging
import os
from pathlib import Path

from bt_runtime.scans import File, find_files
from bt_runtime.scans.formats import DICOM, sniff
from bt_runtime.serve import disk, summary
from bt_runtime.serve.intake import Arrival, dicom_arrival, other_arrival
from bt_runtime.serve.outbox import key_of
from bt_runtime.serve.spool import Spool

log = logging.getLogger(__name__)

_BEING_FILED = ".refiling"


def adopt(spool: Spool) -> None:
    """Call it once, before anything else uses the spool. If it is cut off, the next start finishes it."""
    if not spool.catalogue.is_filled:
        for path in sorted(spool.results.glob("*.json")):
            _adopt_record(spool, path)
        for folder in sorted(spool.failed.iterdir()):
            _adopt_failure(spool, folder)
        spool.catalogue.mark_filled()
    for folder in sorted(spool.series.iterdir()):
        exam = spool.catalogue.get(folder.name)
        if not (exam and (exam.has_images or exam.is_due)):
            _file_again(spool, folder)


def retry(spool: Spool, key: str) -> None:
    """Try again what was set aside. In format 1 that was one series, which is filed under its exam now."""
    exam = spool.catalogue.get(key)
    if not (exam and exam.failed):
        return
    folder = spool.failed / exam.failed / key_of(exam.failed)
    if exam.is_legacy and folder.is_dir():
        _file_again(spool, folder)
        spool.delete(key)
    else:
        spool.retry(key)


def _adopt_record(spool: Spool, path: Path) -> None:
    key, answered_at = path.stem, path.stat().st_mtime
    spool.catalogue.add(key, answered_at)
    spool.catalogue.update(key, is_legacy=True)
    try:
        record = spool.record(key)
        columns = summary.columns(record)
    except (KeyError, TypeError, ValueError):
        log.error("results/%s is damaged, and stays as it is", path.name)
        return
    is_waiting = bool(spool.outbox.names_of(key))
    names = {image.name for image in spool.images(key)}
    spool.catalogue.update(
        key,
        has_images=bool(names) and names <= set(record["images"]),  # or they are filed again, to be answered
        delivery="waiting" if is_waiting else "delivered" if record["reports"] else "none",
        settled_at=None if is_waiting else answered_at,
        **columns,
    )
    spool.recount(key)


def _adopt_failure(spool: Spool, folder: Path) -> None:
    """It held a whole series with its results, so it is an exam of its own."""
    spool.catalogue.add(folder.name, folder.stat().st_mtime)
    has_answer = any(folder.glob("*.json"))
    spool.catalogue.update(folder.name, is_legacy=True, failed=folder.name, has_answer=has_answer)
    spool.recount(folder.name)


def _file_again(spool: Spool, folder: Path) -> None:
    """The folder stays until all its images are safe in their exams."""
    if not folder.name.endswith(_BEING_FILED):  # its own exam may be about to get this name
        folder = folder.rename(spool.series / f"{folder.name}-{os.urandom(4).hex()}{_BEING_FILED}")
    origin = os.fsdecode((folder / "origin").read_bytes()) if (folder / "origin").exists() else None
    for path in sorted((folder / "images").glob("[!.]*"), key=lambda path: path.stat().st_mtime):
        (file,) = find_files(str(path))
        spool.store(_arrival(file, folder, origin), may_exceed=True)
    disk.remove(folder)
    spool.recount(key_of(folder.name))


def _arrival(file: File, folder: Path, origin: str | None) -> Arrival:
    with file.open()[0] as stream:
        kind, _ = sniff(stream)
    if kind not in (DICOM, None):
        return other_arrival(file, origin or file.source)
    try:
        arrival = dicom_arrival(file, origin)
    except Exception:  # it stays with the others of its folder that can't be filed, and the worker will say why
        arrival = None
    return arrival or Arrival(file, disk.digest(folder.name), disk.digest(file.source), origin=origin)
