"""Take in what the catalogue doesn't know: a spool of format 1, one that lost it, and folders that were moved back."""

import logging
import os
from contextlib import suppress
from pathlib import Path

from bt_runtime.decision import Result, StudyResult
from bt_runtime.reasons import Reason, ReasonCode
from bt_runtime.scans import File, find_files
from bt_runtime.scans.formats import DICOM, sniff
from bt_runtime.serve import disk, summary
from bt_runtime.serve.intake import Arrival, dicom_arrival, other_arrival
from bt_runtime.serve.outbox import key_of
from bt_runtime.serve.records import is_format_1
from bt_runtime.serve.spool import Spool

log = logging.getLogger(__name__)

_BEING_FILED = ".refiling"
_FORGOTTEN = "the spool's catalogue was lost, so it is not known whether all its images came; send it again"
_EARLIER_TUMOUR = Reason(
    ReasonCode.TUMOUR_EVIDENCE,
    "an earlier release reported a tumour in another series of this study; send the whole exam again",
)


def adopt(spool: Spool) -> None:
    """Call it once, before anything else uses the spool. If it is cut off, the next start finishes it."""
    if not spool.catalogue.is_filled:
        for path in sorted(spool.results.glob("*.json"), key=os.path.getmtime):  # the latest owns a moved image
            _adopt_record(spool, path)
        for folder in sorted(spool.failed.iterdir()):
            _adopt_failure(spool, folder)
        for folder in sorted(spool.series.iterdir()):
            _doubt_if_unanswered(spool, folder)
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


def beside_format_1(spool: Spool, study: StudyResult) -> StudyResult:
    """Format 1 kept no patient, so its answers can't join an exam. But a tumour in them keeps it from being cleared."""
    if study.is_tumour or not study.study_uid:
        return study
    own_series = {one.series_uid for one in study.series}
    for exam in spool.catalogue.where("is_legacy and instr(search, ?)", summary.searchable(study.study_uid)):
        with suppress(ValueError):
            for one in map(Result.from_dict, spool.record(exam.key)["results"]):
                if one.is_tumour and one.study_uid == study.study_uid and one.series_uid not in own_series:
                    return study.doubted(_EARLIER_TUMOUR)
    return study


def _adopt_record(spool: Spool, path: Path) -> None:
    key, answered_at = path.stem, path.stat().st_mtime
    spool.catalogue.add(key, answered_at)
    try:
        record = spool.record(key)
    except ValueError:
        log.error("results/%s is damaged, and stays as it is", path.name)
        spool.catalogue.update(key, is_legacy=True)
        return
    is_waiting = bool(spool.outbox.names_of(key))
    names = {image.name for image in spool.images(key)}
    spool.catalogue.update(
        key,
        is_legacy=is_format_1(record),
        was_offered=bool(record["reports"]),
        has_images=bool(names) and names <= set(record["images"]),  # or they are filed again, to be answered
        delivery="waiting" if is_waiting else "delivered" if record["reports"] else "none",
        settled_at=None if is_waiting else answered_at,
        **summary.columns(record),
    )
    for its_names in record.get("series_images", {}).values():
        for name in its_names:
            spool.catalogue.claim(key, name)
        if ReasonCode.INCOMPLETE in record["study"].get("reason_codes", ()):
            spool.doubt_until_stored(key, its_names[0], _FORGOTTEN)
    spool.recount(key)


def _doubt_if_unanswered(spool: Spool, folder: Path) -> None:
    """Only the catalogue knew whether a transfer was cut off. Format 1 never knew, and names its folders otherwise."""
    exam = spool.catalogue.get(folder.name)
    if not (exam and exam.has_images) and (images := spool.images(folder.name)):
        (file,) = find_files(str(images[0]))
        if (arrival := _arrival(file, folder, None)).exam == folder.name:
            spool.doubt_until_stored(arrival.exam, arrival.name, _FORGOTTEN)


def _adopt_failure(spool: Spool, folder: Path) -> None:
    """In format 1, it held a whole series with its results, so it is an exam of its own."""
    if (exam := spool.catalogue.get(key_of(folder.name))) and not exam.is_legacy:
        spool.catalogue.update(exam.key, failed=folder.name)
        spool.recount(exam.key)
        return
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
        spool.file_again(_arrival(file, folder, origin))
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
