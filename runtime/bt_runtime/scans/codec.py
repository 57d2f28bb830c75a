"""Decode compressed DICOM pixels in helper processes.

GDCM aborts or spins on some damaged streams, and holds the interpreter lock while it works. In a process of its own it
can do none of that to the caller, and several run side by side. Helpers start on demand and end with their parent.
"""

import atexit
import contextlib
import os
import pickle
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bt_runtime.errors import ScanError

_idle: list["subprocess.Popen[bytes]"] = []


def decode(syntax: str, data: bytes, options: dict[str, Any], decoded_bytes: int) -> NDArray[Any]:
    """The pixels in encapsulated `data`. `options` are those of pydicom's decoders."""
    try:
        helper = _idle.pop()
    except IndexError:
        helper = _start()
    assert helper.stdin and helper.stdout
    try:
        pickle.dump((str(syntax), data, options, decoded_bytes), helper.stdin)
        helper.stdin.flush()
        answer = pickle.load(helper.stdout)
    except (OSError, EOFError, pickle.UnpicklingError) as error:
        _stop(helper)
        raise ScanError("the compressed pixels are damaged: the decoder gave up") from error
    _idle.append(helper)
    if isinstance(answer, str):
        raise ScanError(f"the compressed pixels can't be decoded ({answer}); export the series again")
    return np.asarray(answer)


def _start() -> "subprocess.Popen[bytes]":
    return subprocess.Popen(
        [sys.executable, Path(__file__).with_name("codec_helper.py")],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
        start_new_session=True,  # Ctrl-C is for the parent to handle
    )


def _stop(helper: "subprocess.Popen[bytes]") -> None:
    with contextlib.suppress(OSError), helper:
        helper.kill()


@atexit.register
def _stop_idle() -> None:
    while _idle:
        _stop(_idle.pop())


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_idle.clear)  # two processes can't share one pipe
