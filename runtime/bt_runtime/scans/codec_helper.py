"""The process that `codec` starts. It runs as a script, to start without loading the rest of the package."""

import faulthandler
import os
import pickle
import sys
from typing import Any

from pydicom.encaps import generate_frames
from pydicom.pixels.decoders.base import get_decoder
from pydicom.uid import UID, RLELossless

_BASE_BYTES = 256 * 2**20
_BASE_SECONDS = 5
_SLOWEST_BYTES_PER_SECOND = 250_000


def _decode(syntax: str, data: bytes, options: dict[str, Any]) -> Any:
    decoder: Any = get_decoder(UID(syntax))
    if syntax != RLELossless:
        # JPEG decoders fill in what is missing instead of failing, so look for the end marker.
        for frame in generate_frames(data, number_of_frames=options["number_of_frames"]):
            if b"\xff\xd9" not in frame[-16:] and not frame.rstrip(b"\0").endswith(b"\xff\xd9"):
                return "a frame is cut short"
    return decoder.as_array(data, allow_excess_frames=False, **options)[0]


def _limit_memory(decoded_bytes: int) -> None:
    """The stream has a header of its own, which may claim more than the tags did."""
    if sys.platform == "linux":
        import resource

        hard = resource.getrlimit(resource.RLIMIT_DATA)[1]
        wanted = _BASE_BYTES + 12 * decoded_bytes
        resource.setrlimit(resource.RLIMIT_DATA, (wanted if hard < 0 else min(wanted, hard), hard))
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a core file would hold the pixels


def main() -> None:
    """Answer requests until the parent ends."""
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # native decoders print
    while True:
        _limit_memory(2**30)
        try:
            syntax, data, options, decoded_bytes = pickle.load(sys.stdin.buffer)
        except EOFError:
            return
        _limit_memory(max(decoded_bytes, len(data)))
        faulthandler.dump_traceback_later(_BASE_SECONDS + decoded_bytes / _SLOWEST_BYTES_PER_SECOND, exit=True)
        try:
            answer = _decode(syntax, data, options)
        except Exception as error:
            answer = str(error).strip().rpartition("\n")[2].strip()[:200] or type(error).__name__  # the last cause
        faulthandler.cancel_dump_traceback_later()
        pickle.dump(answer, answers)
        answers.flush()
        del data, answer


if __name__ == "__main__":
    main()
