"""Errors whose message is meant for the user: what was found, what was expected, what to do."""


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
    return f"{what} is not installed; in the project's folder, run: pip install '.[{extra}]'"


def first_line(error: BaseException) -> str:
    """A library's error, cut to fit inside one of our lines."""
    lines = str(error).strip().splitlines()
    return lines[0][:200] if lines else type(error).__name__
