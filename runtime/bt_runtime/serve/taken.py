"""Which of the watched folder's files have been taken. Each is known by its version: a hash of path, size and time."""

import sqlite3
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from bt_runtime.errors import BtError

# Only days on which the service looked count, so neither a pause nor a short outage makes it take old exams again.
FORGOTTEN_AFTER_DAYS = 30
_DAY_SECONDS = 86400
_SETUP = (
    "pragma journal_mode = wal",
    "pragma synchronous = normal",
    "create table if not exists taken (version primary key)",
    "create table if not exists damaged (version primary key)",
)


class Taken:
    """It remembers a file for as long as that lies in the folder, and a month more."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._database = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
        for statement in _SETUP:
            self._run(statement)
        if not self._run("select 1 from pragma_table_info('taken') where name = 'missing_days'"):  # as in format 1
            self._run("alter table taken add column missing_days default 0")

    def add(self, version: str, is_damaged: bool) -> None:
        if is_damaged:
            self._run("insert or ignore into damaged values (?)", (version,))
        self._run("insert or ignore into taken (version) values (?)", (version,))

    def note_if_taken(self, version: str) -> bool:
        """Whether it was taken. If so, it is noted as still there."""
        found = self._run("select missing_days from taken where version = ?", (version,))
        if found and found[0][0]:
            self._run("update taken set missing_days = 0 where version = ?", (version,))
        return bool(found)

    def is_damaged(self, version: str) -> bool:
        return bool(self._run("select 1 from damaged where version = ?", (version,)))

    def begin_day(self, now: float) -> bool:
        """Whether this is the day's first look. If so, every file has been missing for one more day, until noted."""
        today = int(now // _DAY_SECONDS)
        if self._run("pragma user_version") == [(today,)]:
            return False
        self._run(f"pragma user_version = {today}")
        self._run("update taken set missing_days = missing_days + 1")
        return True

    def forget_missing(self) -> None:
        """Call it only after a look at the whole folder."""
        self._run("delete from taken where missing_days > ?", (FORGOTTEN_AFTER_DAYS,))
        self._run("delete from damaged where version not in (select version from taken)")

    def _run(self, statement: str, values: Sequence[object] = ()) -> list[Any]:
        try:
            return self._database.execute(statement, values).fetchall()
        except (sqlite3.Error, UnicodeError) as error:
            raise BtError(
                f"can't use {self._path}: {error}. If it is damaged, delete it and restart; "
                "all that is in the watched folder is then taken again"
            ) from error
