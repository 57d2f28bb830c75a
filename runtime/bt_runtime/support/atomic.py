"""Write a file so that its path holds either the old content or all of the new."""

import errno
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextmanager
def atomic_write(path: Path, mode: str = "wb", durable: bool = True, **options: Any) -> Iterator[IO[Any]]:
    """Like `open`, but the file takes its place only if the block ends without an error."""
    if path.exists() and not path.is_file():  # a device or pipe must be written to, never replaced
        with path.open(mode, **options) as stream:
            yield stream
        return
    target = path.resolve()  # a link stays a link
    draft = target.with_name(f".{target.name[:100]}.{os.urandom(4).hex()}.part")
    try:
        with draft.open(mode.replace("w", "x"), **options) as stream:
            if target.exists():
                shutil.copymode(target, draft)
            yield stream
            if durable:  # against a power cut too
                stream.flush()
                os.fsync(stream.fileno())
        draft.replace(target)
    except OSError as error:
        if error.filename == str(draft) or (error.filename is None and error.errno in _NO_ROOM):
            error.filename = str(path)
        raise
    finally:
        with suppress(OSError):  # on a read-only disk, this fails even for a file that isn't there
            draft.unlink()


def check_writable(folder: Path) -> None:
    """Make the folder, and raise now what writing in it would raise after a long job."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with tempfile.TemporaryFile(dir=folder) as probe:
            probe.write(b".")
    except OSError as error:
        error.filename = str(folder)
        raise
