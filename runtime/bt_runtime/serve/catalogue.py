"""The spool's index in SQLite: each exam's state, which exam owns each instance, and what an exam is known to lack."""

import json
import logging
import os
import shutil
import sqlite3
import threading
from collections.abc import Collection, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

from bt_runtime.errors import BtError

log = logging.getLogger(__name__)

_RESERVE_BYTES = 2**20
_SCHEMA = """
pragma journal_mode = wal;
pragma synchronous = normal;
pragma secure_delete = on;
pragma foreign_keys = on;
create table if not exists exams (
    id integer primary key, key text unique not null, arrived_at real not null,
    is_due default 0, is_legacy default 0, has_images default 0, is_bare default 0, size_bytes default 0, failed,
    revision default 0, has_answer default 0, delivery default 'none', was_offered default 0, settled_at,
    is_seen default 0, urgency default 0, search default '', summary default '{}'
);
create index if not exists by_urgency on exams (is_seen, urgency desc, arrived_at);
create index if not exists by_age on exams (arrived_at);
create index if not exists with_images on exams (settled_at) where has_images;
create index if not exists set_aside on exams (failed) where failed is not null;
create table if not exists instances (name integer primary key, exam integer references exams on delete cascade);
create index if not exists by_exam on instances (exam);
create table if not exists shortfalls (key text, cause text, reason text, noted_at real, primary key (key, cause));
"""
_COLUMNS = "select tables.name, columns.name from sqlite_master tables, pragma_table_info(tables.name) columns"


class Exam(NamedTuple):
    """A row of the catalogue."""

    id: int
    key: str
    arrived_at: float
    is_due: bool  # something has changed since it was answered
    is_legacy: bool  # format 1 stored it
    has_images: bool
    is_bare: bool  # its lifetime is over, and only its answer was kept
    size_bytes: int
    failed: str | None  # its folder among those that were set aside
    revision: int
    has_answer: bool
    delivery: str  # none, waiting, delivered or refused
    was_offered: bool  # a destination may have something of it
    settled_at: float | None  # since when nothing has waited to be sent
    is_seen: bool
    urgency: float
    search: str
    summary: str  # JSON, for the worklist


class Catalogue:
    """Every change survives a kill. Those that are `durable` survive a power cut too."""

    def __init__(self, path: Path) -> None:
        self._path, self._reserve, self._lock = path, path.with_suffix(".reserve"), threading.RLock()
        self._unsaved: dict[tuple[str, str], tuple[str, float]] = {}  # shortfalls, for as long as the disk is full
        try:
            if path.exists() and _is_damaged(path):
                log.error("%s is damaged, and is made anew from the spool's files", path.name)
                for ending in ("-wal", "-shm", ""):
                    Path(f"{path}{ending}").unlink(missing_ok=True)
            self._database = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
            self._database.executescript(_SCHEMA)
        except sqlite3.Error as error:
            raise BtError(f"can't use {path}: {error}") from error
        self.keep_reserve()

    def keep_reserve(self) -> None:
        """Hold a little of the disk. If another program fills it, that is given up, to note what was lost."""
        if not self._reserve.exists() and shutil.disk_usage(self._path.parent).free > 4 * _RESERVE_BYTES:
            self._reserve.write_bytes(os.urandom(_RESERVE_BYTES))  # which no file system can compress

    def close(self) -> None:
        self._database.close()

    def get(self, key: str) -> Exam | None:
        return next(iter(self.where("key = ?", key)), None)

    def where(self, condition: str, *values: object) -> list[Exam]:
        """`condition` is our own SQL, and may end in an order and a limit."""
        return [Exam(*row) for row in self._run(f"select * from exams where {condition}", values)]

    def total(self, expression: str, condition: str, *values: object) -> int:
        """The sum of an expression over the exams that meet the condition."""
        return int(self._run(f"select total({expression}) from exams where {condition}", values)[0][0])

    def add(self, key: str, now: float) -> None:
        """Unless it is there."""
        self._run("insert or ignore into exams (key, arrived_at) values (?, ?)", (key, now))

    def update(self, key: str, durable: bool = False, **columns: object) -> None:
        changes = ", ".join(f"{name} = ?" for name in columns)
        self._run(f"update exams set {changes} where key = ?", (*columns.values(), key), durable)

    def delete(self, key: str) -> None:
        self._run("delete from shortfalls where key = ?", (key,))
        self._run("delete from exams where key = ?", (key,))

    def owner(self, name: str) -> str | None:
        """The exam that this instance last arrived in."""
        found = self._run("select key from instances join exams on exam = id where name = ?", (_number(name),))
        return str(found[0][0]) if found else None

    def claim(self, key: str, name: str) -> None:
        self._run("insert or replace into instances select ?, id from exams where key = ?", (_number(name), key))

    def moved_from(self, key: str, names: Collection[str]) -> set[str]:
        """Those of the instances that have since arrived in another exam."""
        return {name for name in names if self.owner(name) not in (key, None)}

    def shortfalls(self, key: str) -> dict[str, str]:
        """Why the exam may be incomplete, by cause."""
        self._save_shortfalls()
        return dict(self._run("select cause, reason from shortfalls where key = ?", (key,)))

    def exams_with_shortfall(self, cause: str) -> list[str]:
        self._save_shortfalls()
        return [key for (key,) in self._run("select key from shortfalls where cause = ?", (cause,))]

    def add_shortfall(self, key: str, cause: str, reason: str, now: float) -> None:
        """If the disk can't take it at all, this raises, and it is saved before any is next read."""
        with self._lock:
            self._unsaved[key, cause] = reason, now
            try:
                self._save_shortfalls()
            except OSError:
                self._reserve.unlink(missing_ok=True)
                self._save_shortfalls()

    def _save_shortfalls(self) -> None:
        with self._lock:
            for names, values in list(self._unsaved.items()):
                self._run("insert or replace into shortfalls values (?, ?, ?, ?)", (*names, *values), durable=True)
                del self._unsaved[names]

    def remove_shortfall(self, key: str, cause: str) -> None:
        self._save_shortfalls()
        self._run("delete from shortfalls where key = ? and cause = ?", (key, cause))

    def forget_shortfalls(self, before: float) -> None:
        """Those of exams of which nothing was ever stored."""
        self._run("delete from shortfalls where noted_at < ? and key not in (select key from exams)", (before,))

    @property
    def is_filled(self) -> bool:
        """Whether it knows all that was in the spool when it was made."""
        return bool(self._run("pragma user_version")[0][0])

    def mark_filled(self) -> None:
        self._run("pragma user_version = 1", durable=True)

    def _run(self, statement: str, values: Sequence[object] = (), durable: bool = False) -> list[Any]:
        with self._lock:
            try:
                if durable:
                    self._database.execute("pragma synchronous = full")
                try:
                    return self._database.execute(statement, values).fetchall()
                finally:
                    if durable:
                        self._database.execute("pragma synchronous = normal")
            except sqlite3.DatabaseError as error:  # a full or failing disk, which callers handle as any other
                raise OSError(None, f"the catalogue: {error}", str(self._path)) from error


def _is_damaged(path: Path) -> bool:
    """A full or failing disk is no damage, and raises."""
    with closing(sqlite3.connect(path)) as database, closing(sqlite3.connect(":memory:")) as fresh:
        fresh.executescript(_SCHEMA)
        database.text_factory = fresh.text_factory = bytes
        try:
            if database.execute("pragma integrity_check").fetchall() != [(b"ok",)]:
                return True
            if set(database.execute(_COLUMNS)) != set(fresh.execute(_COLUMNS)):
                return True
            for *texts, summary in database.execute("select key, failed, delivery, search, summary from exams"):
                b"".join(filter(None, texts)).decode()
                json.loads(summary)
        except sqlite3.OperationalError as error:
            if "unsupported file format" not in str(error):
                raise
            return True
        except (sqlite3.DatabaseError, TypeError, ValueError):
            return True
    return False


def _number(name: str) -> int:
    """Names are hashes, and 60 of their bits are enough to tell them apart."""
    return int(name[:15], 16)
