"""Turn Ctrl-C and SIGTERM into an exception that unwinds a command, so that its drafts are removed."""

import _thread
import signal
import sys
import threading
import time

_AGAIN_SECONDS = 0.2


def stop_at_once() -> None:
    """For when there is nothing to clean up: Ctrl-C ends the process where it stands, without a traceback."""
    for number in _heeded():
        signal.signal(number, signal.SIG_DFL)


def _heeded() -> list[signal.Signals]:
    """A shell's background job ignores Ctrl-C, and should go on doing so."""
    return [number for number in (signal.SIGINT, signal.SIGTERM) if signal.getsignal(number) != signal.SIG_IGN]


class Stop:
    """Native libraries swallow an exception that is raised inside them, or wrap it. So it is raised until it lands."""

    def __init__(self) -> None:
        self.number = 0  # of the signal, once there has been one
        self._has_landed = False

    def __enter__(self) -> None:
        for number in _heeded():
            signal.signal(number, self._handle)

    def __exit__(self, *_error: object) -> None:
        self._has_landed = True
        stop_at_once()

    def _handle(self, number: int, _frame: object) -> None:
        if not self.number:
            self.number = number
            threading.Thread(target=self._insist, daemon=True).start()
        elif sys.exc_info()[0]:  # cleaning up must not be cut short
            return
        raise KeyboardInterrupt

    def _insist(self) -> None:
        while not self._has_landed:
            time.sleep(_AGAIN_SECONDS)
            _thread.interrupt_main(signal.Signals(self.number))
