"""Volumes whose header and voxels lie in two files. The header stands for both."""

import os
import re
from importlib import import_module
from pathlib import PureWindowsPath

from bt_runtime.errors import ScanError
from bt_runtime.scans import formats, limits
from bt_runtime.scans.files import File

_DATA_ENDING = re.compile(r"\.(img|z?raw|dat|bin)(\.gz|\.bz2)?$", re.IGNORECASE)
_NIFTI_HEADER = re.compile(r"(.*)\.hdr(\.gz)?", re.IGNORECASE | re.DOTALL)
_HEADER_ENDINGS = (".hdr", ".mhd", ".nhdr", ".hdr.gz", ".HDR", ".MHD", ".NHDR")


def data_file(header: File, kind: str | None) -> File | None:
    """The file of voxels that a header points to; None if it holds them itself. Raises if that file is not there."""
    names = _data_names(header, kind)
    for name in names:
        path = PureWindowsPath(name)  # which takes either slash
        if path.anchor or os.pardir in path.parts:
            raise ScanError("the header points outside its folder; put its file of voxels beside it, under that name")
        if found := header.beside(path.as_posix()):
            return found
    if names:
        raise ScanError(f"its voxels are in {names[0][:200]!r}, which can't be opened; keep both in one folder or zip")
    return None


def header_of(file: File, kind: str | None) -> File | None:
    """The header of the same name that points to this file. Bare voxels can look like any `kind` of file."""
    stem, has_ending = _DATA_ENDING.subn("", file.name)
    if kind and not has_ending:
        return None
    for header in filter(None, (file.beside(stem + ending) for ending in _HEADER_ENDINGS)):
        try:
            with header.open()[0] as stream:
                found = data_file(header, formats.sniff(stream)[0])
        except Exception:  # the header reports its own damage
            continue
        if found and found.source == file.source:
            return header
    return None


def _data_names(header: File, kind: str | None) -> list[str]:
    """What the file of voxels may be called."""
    if kind == "nifti" and (found := _NIFTI_HEADER.fullmatch(header.name)):
        return [found[1] + ending for ending in (".img", ".img.gz", ".IMG", ".IMG.GZ")]
    if kind not in ("nrrd", "metaimage"):
        return []
    with header.open()[0] as stream:
        start = stream.read(limits.MAX_HEADER_BYTES)
    return list(import_module(f"{__package__}.{kind}").data_names(start))
