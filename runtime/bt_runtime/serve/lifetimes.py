"""Delete what the spool has kept long enough."""

import time
from collections.abc import Iterator
from contextlib import suppress

from bt_runtime.serve import disk
from bt_runtime.serve.catalogue import Exam
from bt_runtime.serve.config import DEFAULT_KEEP_DAYS, Config
from bt_runtime.serve.outbox import is_picture
from bt_runtime.serve.spool import Spool

_HOUR, _DAY = 3600, 86400
_ABANDONED_SECONDS = 600  # an association is aborted long before it has been silent for this long
_MAY_GO = "(is_seen or delivery = 'delivered' or not has_answer)"


def tidy(spool: Spool, config: Config) -> Iterator[None]:
    """Yields after each exam. What format 1 stored has no lifetime until the operator sets one."""
    now = spool.clock()
    for exam in spool.catalogue.where("has_images and settled_at <= ?", now - config.keep_hours * _HOUR):
        with spool.lock:
            if _is_unchanged(spool, exam):
                spool.delete_images(exam.key)
        yield
    end = now - _DAY * (DEFAULT_KEEP_DAYS if config.keep_days is None else config.keep_days)
    condition = f"arrived_at <= ? and (? or not is_legacy) and (not is_bare or {_MAY_GO})"
    for exam in spool.catalogue.where(condition, end, config.keep_days is not None):
        with spool.lock:
            if _is_unchanged(spool, exam):
                _end_lifetime(spool, exam)
        yield
    spool.catalogue.forget_shortfalls(end)
    spool.catalogue.keep_reserve()
    for path in spool.incoming.iterdir():
        with suppress(FileNotFoundError):
            if path.stat().st_mtime < time.time() - _ABANDONED_SECONDS:
                path.unlink()


def _is_unchanged(spool: Spool, exam: Exam) -> bool:
    return spool.is_still(exam.key) and spool.catalogue.get(exam.key) == exam


def _end_lifetime(spool: Spool, exam: Exam) -> None:
    """An answer that nobody has had stays, without any image."""
    key = exam.key
    if spool.catalogue.where(f"key = ? and {_MAY_GO}", key):
        spool.delete(key)
        return
    for name in filter(is_picture, spool.outbox.names_of(key)):
        spool.outbox.remove(name)
    for path in (spool.results / key).glob("*.jpg"):
        path.unlink()
    if exam.failed:
        for path in (spool.failed / exam.failed).iterdir():
            if path.is_dir() or (path.suffix == ".dcm" and is_picture(path.name)):
                disk.remove(path)
    spool.delete_images(key)
    spool.catalogue.update(key, is_bare=True)
