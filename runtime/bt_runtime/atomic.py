"""Write a file so that its path holds either the old content or all of the new."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any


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
        if error.filename == str(draft):
            error.filename = str(path)
        raise
    finally:
        draft.unlink(missing_ok=True)
