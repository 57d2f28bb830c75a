"""The files that a DICOMDIR lists."""

import os
from functools import cache
from typing import IO

from bt_runtime.errors import ScanError
from bt_runtime.scans.dicom_header import read_header


def listed_paths(path: str, stream: IO[bytes]) -> list[str]:
    """All lie under the DICOMDIR's own folder. Letter case is ignored, as discs are often mounted in lower case."""

    @cache
    def names_in(folder: str) -> dict[str, str]:
        return (
            {name.upper(): name for name in os.listdir(folder or os.curdir)}
            if os.path.isdir(folder or os.curdir)
            else {}
        )

    paths = []
    for record in read_header(stream).tags.items("DirectoryRecordSequence"):
        found, parts = os.path.dirname(path), record.values("ReferencedFileID")
        for part in parts:
            if part == os.pardir or os.path.basename(part) != part:
                raise ScanError("the DICOMDIR points outside its folder; give the folder itself")
            found = os.path.join(found, names_in(found).get(part.upper(), part))
        if parts:
            paths.append(found)
    if not paths:
        raise ScanError("the DICOMDIR lists no files; give the folder that it is in")
    return list(dict.fromkeys(paths))
