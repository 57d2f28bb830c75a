"""Why an input gets no answer from the model."""

from typing import Literal, NamedTuple

from bt_runtime.errors import ScanError, first_line
from bt_runtime.reasons import ReasonCode


class Refusal(NamedTuple):
    """The input can't be read, or is not an anatomical MR image of the head."""

    code: ReasonCode
    reason: str
    covers_series: bool = False  # found in one slice, it holds for all of that slice's series

    @property
    def kind(self) -> Literal["error", "rejected"]:
        """The status of its result."""
        return "error" if self.code.is_error else "rejected"


def unreadable(reason: str) -> Refusal:
    return Refusal(ReasonCode.UNREADABLE, reason)


def explained(error: Exception) -> str:
    """What to tell the user of any failure to read. Parsers raise every kind of error on damaged input."""
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    if isinstance(error, MemoryError):
        return "there is not enough memory to read it"
    return str(error) if isinstance(error, ScanError) else f"the file is damaged: {first_line(error)}"
