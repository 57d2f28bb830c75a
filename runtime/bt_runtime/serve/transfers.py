"""What each association is sending, so that an exam of which something was lost on the way is never cleared."""

import os
from contextlib import ExitStack

from bt_runtime.serve.disk import digest
from bt_runtime.serve.intake import Arrival
from bt_runtime.serve.spool import Spool


class Callers:
    """What the associations know of each other."""

    def __init__(self) -> None:
        self.live_tokens: set[str] = set()
        self.latest_exams: dict[str, str] = {}  # by the caller's host


class Transfer:
    """One association's. Until it moves on or is released, the series that it is sending counts as cut off."""

    def __init__(self, spool: Spool, callers: Callers, host: str) -> None:
        self._spool, self._callers, self._host = spool, callers, host
        self._token, self._hold = os.urandom(8).hex(), ExitStack()
        self._current: tuple[str, str] | None = None  # the exam and the series
        self._has_lost_instance = False
        callers.live_tokens.add(self._token)

    def store(self, arrival: Arrival, instance_uid: str) -> None:
        """Raises OSError if there is no room."""
        if self._current != (arrival.exam, arrival.series):
            self._end_series(is_whole=True)
            self._begin_series(arrival)
        self._spool.store(arrival)
        for key in self._spool.catalogue.exams_with_shortfall(cause := _until_sent(instance_uid)):
            self._spool.remove_shortfall(key, cause)

    def lose(self, instance_uid: str) -> None:
        """An instance whose exam can't be told. It is taken for one of the exam that its caller was just sending."""
        self._has_lost_instance = True
        key = self._callers.latest_exams.get(self._host)
        if key and self._current is None and not self._spool.is_still(key):
            self._spool.add_shortfall(key, _until_sent(instance_uid), "an image that may be one of its own was lost")

    def end(self, is_whole: bool) -> None:
        self._callers.live_tokens.discard(self._token)
        self._end_series(is_whole)

    def _begin_series(self, arrival: Arrival) -> None:
        self._hold.enter_context(self._spool.holding(arrival.exam))
        self._current = arrival.exam, arrival.series
        self._callers.latest_exams[self._host] = arrival.exam
        catalogue = self._spool.catalogue
        self._spool.add_shortfall(arrival.exam, self._cause, "the transfer of a series was cut off")
        for cause in catalogue.shortfalls(arrival.exam):  # this one takes over from any that was cut off
            series, _, token = cause.rpartition(" ")
            if series == f"transfer {arrival.series}" and token not in self._callers.live_tokens:
                catalogue.remove_shortfall(arrival.exam, cause)

    def _end_series(self, is_whole: bool) -> None:
        with self._hold:
            if self._current and is_whole and not self._has_lost_instance:
                self._spool.catalogue.remove_shortfall(self._current[0], self._cause)
            if self._current:
                self._current, self._has_lost_instance = None, False

    @property
    def _cause(self) -> str:
        assert self._current
        return f"transfer {self._current[1]} {self._token}"


def _until_sent(instance_uid: str) -> str:
    """The cause of a shortfall that ends when this instance comes."""
    return f"lost {digest(instance_uid)}"
