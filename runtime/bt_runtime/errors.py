"""Errors whose message is meant for the user: what was found, what was expected, what to do."""

import shlex
import sys


class BtError(Exception):
    """Base of every error that bt-edge raises on purpose."""


class ModelError(BtError):
    """The model file is missing, damaged, foreign or too new."""


class EngineError(BtError):
    """The engine is not installed, or can't run the model."""


class UnavailableError(EngineError):
    """Nothing is broken, but this machine lacks the engine or its device, or the engine lacks the precision."""


class ScanError(BtError):
    """An input can't be read. `Classifier` turns this into a result with status `error`."""


def missing_extra(what: str, extra: str) -> str:
    """The message for an optional dependency that is not installed."""
    # This very interpreter has bt-edge, so its pip takes the name to mean that copy, and looks in no index for it.
    return f"{what} is not installed; run: {shlex.quote(sys.executable)} -m pip install 'bt-edge[{extra}]'"


def first_line(error: BaseException) -> str:
    """A library's error, cut to fit inside one of our lines. Lines that only lead up to the cause are passed over."""
    lines = str(error).strip().splitlines() or [type(error).__name__]
    return next((line for line in map(str.strip, lines) if line and not line.endswith(":")), lines[0])[:200]
