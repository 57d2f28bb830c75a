"""Send the outbox's files to a destination, and keep trying while it is away."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Literal, NamedTuple, Protocol

from bt_runtime.serve import metrics
from bt_runtime.serve.outbox import LONGEST_WAIT_SECONDS, Attempts, key_of
from bt_runtime.serve.spool import Spool

log = logging.getLogger(__name__)

MAX_REFUSALS = 5
_FILES_A_CALL = 64
_ALARM_SECONDS = 3600


class Outcome(NamedTuple):
    # `unreachable` and `full` are the destination's troubles. `aborted` and `refused` may be this one file's.
    kind: Literal["sent", "unreachable", "full", "aborted", "refused"]
    detail: str = ""


class Unreachable(Exception):
    """No call could be made. The message says why."""


class Destination(Protocol):
    name: str
    ending: str  # of its files in the outbox

    def call(self) -> AbstractContextManager[Callable[[Path], Outcome]]:
        """Gives a way to send files. Raises `Unreachable`."""
        ...


class Sender:
    """A destination that is away or full is tried for ever. A file that it keeps refusing is set aside."""

    def __init__(self, destination: Destination, spool: Spool) -> None:
        self._destination, self._spool = destination, spool
        self._wait_seconds = self._not_before = 0.0
        self._failing_since: float | None = None
        self.trouble: str | None = None  # why the destination takes nothing just now

    @property
    def is_alarming(self) -> bool:
        """Whether it has taken nothing for longer than a restart takes."""
        return self._failing_since is not None and time.monotonic() - self._failing_since > _ALARM_SECONDS

    def step(self) -> Iterator[None]:
        """Send all that is due, or until the destination fails. Yields after each call."""
        while time.monotonic() >= self._not_before:
            if not (due := self._spool.outbox.due(self._destination.ending, _FILES_A_CALL)):
                return
            try:
                self._send_all(due)
            except Unreachable as error:
                metrics.SENDS.labels("unreachable").inc()
                self._back_off(str(error))
            yield

    def _send_all(self, due: list[tuple[str, Attempts]]) -> None:
        count = 0
        with self._destination.call() as send:
            for name, attempts in due:
                if not self._spool.offer(name):
                    continue
                try:
                    outcome = send(self._spool.outbox.folder / name)
                except FileNotFoundError:  # a later revision has just replaced it
                    self._spool.mark_sent(name)
                    continue
                metrics.SENDS.labels(outcome.kind).inc()
                if outcome.kind == "sent":
                    self._spool.mark_sent(name)
                    self._wait_seconds, self._failing_since, self.trouble = 0, None, None
                    count += 1
                    continue
                self._count_failure(name, attempts, outcome)
                if outcome.kind != "refused":  # the call is over
                    break
        if count:
            log.info("sent %d files to %s", count, self._destination.name)

    def _count_failure(self, name: str, attempts: Attempts, outcome: Outcome) -> None:
        attempts.postpone()  # even if it is not this file's fault: the next call starts with another
        if outcome.kind in ("unreachable", "full"):
            self._back_off(outcome.detail)
            return
        reason = f"{self._destination.name} {outcome.kind} {name}: {outcome.detail}"
        log.warning("%s", reason)
        attempts.refusals += outcome.kind == "refused"
        if outcome.kind == "aborted":
            self.trouble, self._failing_since = reason, self._failing_since or time.monotonic()
        if attempts.refusals >= MAX_REFUSALS:
            self._spool.mark_refused(name, reason)
            log.error("a result of exam %s was set aside", key_of(name))

    def _back_off(self, cause: str) -> None:
        self._wait_seconds = min(LONGEST_WAIT_SECONDS, max(1, 2 * self._wait_seconds))
        self._not_before = time.monotonic() + self._wait_seconds
        self.trouble = f"{self._destination.name} takes nothing ({cause})"
        self._failing_since = self._failing_since or time.monotonic()
        log.warning("%s; trying again in %.0f s", self.trouble, self._wait_seconds)
