"""The spool's dealings with its disk: names, writes that survive a power cut, and the lock."""

import fcntl
import hashlib
import os
import shutil
from pathlib import Path
from typing import IO

from bt_runtime.errors import BtError
from bt_runtime.support import atomic_write

FORMAT_VERSION = 2
_READ_VERSIONS = ("", "1", "2")  # a new spool has none


def digest(data: bytes | str) -> str:
    """A name that holds nothing from outside."""
    return hashlib.sha256(data.encode(errors="backslashreplace") if isinstance(data, str) else data).hexdigest()[:32]


def claim(root: Path) -> IO[str]:
    """Lock a new or an earlier spool for as long as the returned file is open, and mark it as of today's format."""
    root.mkdir(0o700, parents=True, exist_ok=True)
    path = root / "format"
    if not path.exists() and set(os.listdir(root)) - {"lost+found"}:
        raise BtError(f"{root} holds other files; give --spool a new or empty folder")
    root.chmod(0o700)
    path.touch()
    marker = path.open("r+", encoding="ascii", errors="replace")
    try:
        fcntl.flock(marker, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        marker.close()
        raise BtError(f"another bt serve is using {root}") from None
    if (version := marker.read().strip()) not in _READ_VERSIONS:
        marker.close()
        if not version.isdecimal():
            raise BtError(f"{path} is damaged; expected the spool's format, so write {FORMAT_VERSION} into it")
        raise BtError(f"{root} has spool format {version}, but this release reads up to {FORMAT_VERSION}; upgrade it")
    marker.seek(0)
    print(FORMAT_VERSION, file=marker, flush=True)
    os.fsync(marker.fileno())
    return marker


def write(path: Path, content: bytes | IO[bytes]) -> None:
    """Returns once the file would survive a power cut."""
    with atomic_write(path) as stream:
        if isinstance(content, bytes):
            stream.write(content)
        else:
            shutil.copyfileobj(content, stream)
    sync(path.parent)


def make_folder(folder: Path) -> None:
    """With its parents, durably."""
    if not folder.is_dir():
        make_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        sync(folder.parent)


def remove(path: Path) -> None:
    """A file or a folder, if it is there."""
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def size_bytes(path: Path) -> int:
    """Of a file or all under a folder; 0 for what isn't there."""
    try:
        return sum(map(size_bytes, path.iterdir())) if path.is_dir() else path.stat().st_size
    except FileNotFoundError:
        return 0
