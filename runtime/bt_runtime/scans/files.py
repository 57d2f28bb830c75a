"""Find the files under the paths that the user gave, each once, in a fixed order, without reading them."""

import io
import os
import stat
import zipfile
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import IO, Any

from bt_runtime.errors import ScanError, first_line
from bt_runtime.scans import limits

# Of our own pictures and masks, which would pass for scans in a later run.
OVERLAY_ENDING, MASK_ENDING, SEGMENTATION_ENDING = ".overlay.jpg", ".bt-mask.nii.gz", ".bt-mask.dcm"
_BUFFER_BYTES = 8192  # holds most headers


@dataclass(frozen=True, slots=True)
class File:
    """A file on disk, in an archive or in an upload. But for an upload, it pickles, and opens in any process."""

    source: str
    open: Callable[[], tuple[IO[bytes], int]]  # the stream and its size in bytes
    named: bool  # given outright, so it can't be a stray
    open_source: Callable[[str], tuple[IO[bytes], int]] | None = None  # opens another on the same disk or in the zip

    def beside(self, name: str) -> "File | None":
        """The file of that name in this one's folder, if it is there and can be opened."""
        if self.open_source is None:
            return None
        source = self.source.removesuffix(self.name) + name
        try:
            self.open_source(source)[0].close()
        except (OSError, KeyError, ScanError):
            return None
        return File(source, partial(self.open_source, source), self.named, self.open_source)

    @property
    def name(self) -> str:
        """Without its folders."""
        return os.path.basename(self.source)

    @property
    def folder(self) -> str:
        """As the source has it."""
        return os.path.dirname(self.source)


def find_files(path: str, ignore: Collection[Path] = ()) -> Iterator[File]:
    """Whatever can't be listed is yielded too, as a file that fails to open."""
    if os.path.isdir(path):
        yield from _walk(path, Path(path).resolve(), {folder.resolve() for folder in ignore})
    elif os.path.basename(path).upper() == "DICOMDIR":
        yield from _listed(path)
    else:
        yield from _file_or_archive(path, named=True)


def is_archive(path: str) -> bool:
    """By its name."""
    return path.lower().endswith(".zip")


def _walk(folder: str, root: Path, passed: set[Path], outside: bool = False) -> Iterator[File]:
    """`passed` holds what to pass over. Only what lies outside `root` joins it, so it stays small."""
    try:
        entries = sorted(os.scandir(folder), key=lambda entry: entry.name)  # which know their kind without a call
    except OSError as error:
        yield _failing(folder, error)
        return
    for entry in entries:
        if entry.name.endswith((OVERLAY_ENDING, MASK_ENDING, SEGMENTATION_ENDING)):
            continue
        path, is_link = entry.path, entry.is_symlink()
        if outside or is_link:
            target = Path(os.path.realpath(path))
            reached_anyway = target.is_relative_to(root) or root.is_relative_to(target)  # the latter is a loop
            if (reached_anyway and os.path.exists(target)) or target in passed:
                continue
            passed.add(target)
        if not (os.path.isdir(path) if is_link else entry.is_dir()):
            yield from _file_or_archive(path, named=False)
        elif outside or is_link or Path(path).resolve() not in passed:
            yield from _walk(path, root, passed, outside or is_link)


def _listed(path: str) -> Iterator[File]:
    from bt_runtime.scans.dicomdir import listed_paths

    try:
        stream, size = _open_file(path)
        with stream:
            limits.check_bytes("the file", size)
            paths = listed_paths(path, stream)
    except Exception as error:  # pydicom raises many kinds on damaged input
        yield _failing(path, error)
    else:
        yield from (File(listed, partial(_open_file, _anchored(listed)), named=True) for listed in paths)


def _file_or_archive(path: str, named: bool) -> Iterator[File]:
    if not is_archive(path) or Path(path).name.startswith("._"):
        open_source = _open_file if os.path.isabs(path) else _opener_in(os.getcwd())
        yield File(path, partial(open_source, path), named, open_source)
        return
    anchored = _anchored(path)
    yield from _archive(path, partial(_zip_file, anchored), partial(_open_stored_member, anchored))


def _anchored(path: str) -> str:
    """The working folder may change before the file is read, and a cluster's workers have their own."""
    return path if os.path.isabs(path) else os.path.join(os.getcwd(), path)


@lru_cache(maxsize=1)
def _opener_in(working_folder: str) -> Callable[[str], tuple[IO[bytes], int]]:
    return partial(_open_file_in, working_folder)


def _open_file_in(working_folder: str, path: str) -> tuple[IO[bytes], int]:
    return _open_file(os.path.join(working_folder, path))


def files_in_stream(source: str, stream: IO[bytes]) -> Iterator[File]:
    """An upload: one file, or the members of a zip. The stream stays the caller's to close."""
    size = stream.seek(0, os.SEEK_END)
    stream.seek(0)
    if stream.read(4) in (b"PK\3\4", b"PK\5\6"):
        opened = cache(partial(zipfile.ZipFile, stream))
        yield from _archive(source, lambda: (opened(), size), lambda member: _open_member(opened(), member))
    else:
        yield File(source, partial(_copy, stream, size), named=True)


def _copy(stream: IO[bytes], size: int) -> tuple[IO[bytes], int]:
    limits.check_bytes("the file", size)
    stream.seek(0)
    return io.BytesIO(stream.read()), size


def _zip_file(path: str) -> tuple[zipfile.ZipFile, int]:
    status = _regular_file(path)
    return _kept_open(path, status.st_ctime_ns, os.getpid()), status.st_size


@lru_cache(maxsize=16)
def _kept_open(path: str, _changed_ns: int, _process: int) -> zipfile.ZipFile:
    """Listing an archive for each of its members would be quadratic. A forked child can't share the open file."""
    return zipfile.ZipFile(path)


def _open_stored_member(path: str, member: zipfile.ZipInfo) -> tuple[IO[bytes], int]:
    return _open_member(_zip_file(path)[0], member)


def _archive(
    path: str,
    open_zip: Callable[[], tuple[zipfile.ZipFile, int]],
    open_member: Callable[[zipfile.ZipInfo], tuple[IO[bytes], int]],
) -> Iterator[File]:
    try:
        archive, size = open_zip()
        members = sorted((member for member in archive.infolist() if not member.is_dir()), key=lambda m: m.filename)
        if len(members) > limits.MAX_ARCHIVE_FILES:
            raise ScanError(f"the archive holds {len(members):,} files, over the limit of {limits.MAX_ARCHIVE_FILES:,}")
        unpacked = sum(member.file_size for member in members)
        limits.check_bytes("the archive", unpacked, limits.MAX_ARCHIVE_BYTES)
        limits.check_packing(unpacked, size)
    except (OSError, ScanError) as error:
        yield _failing(path, error)
    except Exception as error:  # zipfile raises many kinds on damaged input
        yield _failing(path, ScanError(f"damaged zip archive: {first_line(error)}"))
    else:
        open_source = partial(_open_by_source, path, open_zip)
        for member in members:
            yield File(f"{path}/{member.filename}", partial(open_member, member), False, open_source)


def _open_by_source(
    path: str, open_zip: Callable[[], tuple[zipfile.ZipFile, int]], source: str
) -> tuple[IO[bytes], int]:
    archive, _ = open_zip()
    return _open_member(archive, archive.getinfo(source.removeprefix(f"{path}/")))


def _open_file(path: str) -> tuple[IO[bytes], int]:
    size = _regular_file(path).st_size
    return open(path, "rb", buffering=_BUFFER_BYTES), size


def _regular_file(path: str) -> os.stat_result:
    status = os.stat(path)
    if not stat.S_ISREG(status.st_mode):  # opening a pipe would wait for ever
        raise ScanError("not a regular file")
    return status


def _open_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> tuple[IO[bytes], int]:
    if member.flag_bits & 1:
        raise ScanError("the archive is encrypted; unpack it first")
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):  # the others inflate without bound
        raise ScanError("the archive is packed with a method other than deflate; unpack it first")
    unbuffered: Any = archive.open(member)
    return io.BufferedReader(unbuffered, _BUFFER_BYTES), member.file_size


def _failing(source: str, error: Exception) -> File:
    return File(source, partial(_raise, error), named=True)


def _raise(error: Exception) -> tuple[IO[bytes], int]:
    raise error
