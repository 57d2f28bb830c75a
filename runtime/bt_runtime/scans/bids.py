"""What a volume's name says of it, if it follows the Brain Imaging Data Structure."""

import re
from pathlib import PurePath

from bt_runtime.scans.series import Study

_NAME = re.compile(r"(sub-[^_.]+)(_ses-[^_.]+)?[_.]")


def study_of(source: str) -> Study | None:
    """Equal for the volumes of one subject's session. Every data set has a sub-01, so its folder counts too."""
    path = PurePath(source)
    if not (found := _NAME.match(path.name)):
        return None
    subject, folders = found[1], path.parent.parts
    data_set = folders[: folders.index(subject)] if subject in folders else folders
    sessions = [folder for folder in folders[len(data_set) :] if folder.startswith("ses-")]
    session = found[2][1:] if found[2] else "".join(sessions)
    return Study((*data_set, subject), session)
