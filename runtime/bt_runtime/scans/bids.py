"""What a volume's name says of it, if it follows the Brain Imaging Data Structure."""

import re
from pathlib import PurePath

from bt_runtime.reasons import ReasonCode
from bt_runtime.scans import descriptions as kinds
from bt_runtime.scans.refusal import Refusal
from bt_runtime.scans.series import Study

_NAME = re.compile(r"(sub-[^_.]+)(_ses-[^_.]+)?[_.]")
_ENDING = re.compile(r"(\.(nii|hdr|nrrd|nhdr|mh[ad]|mg[hz]))?(\.gz)?$", re.IGNORECASE)
_MASK = re.compile(r"\b(D?SEG|PROBSEG|SEGMENTATION|A(PARC A)?SEG|(BRAIN)?MASK|LABELS?)$")
_PARTS = {"phase": kinds.PHASE, "imag": "the imaginary part of an image"}
_LEAST_LETTERS = 3  # of a suffix outside BIDS, where two may be initials
# By the last word of a name, in upper case.
_SUFFIXES = {
    kinds.DIFFUSION: r"DWI|DTI|(EXP)?ADC|(COL)?FA|TRACE",
    kinds.FUNCTIONAL: r"BOLD|SBREF|BOLDREF",
    kinds.PERFUSION: r"ASL|M0SCAN|CB[FV]",
    kinds.FIELD_MAP: r"FIELDMAP|PHASEDIFF|PHASE[12]|MAGNITUDE[12]|EPI|[TR]B1[A-Z]+",
    kinds.PHASE: r"PHASE|PH",
    kinds.MAP: r"([TR][12](STAR|RHO)?|PD|MTR|MTV|MWF|CHI|[SM]0)MAP|MTSAT",
    kinds.PROJECTION: r"MIP|MINIP",
    kinds.LOCALISER: r"LOCALI[SZ]ER|SCOUT",
}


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


def why_not_anatomical(name: str) -> Refusal | None:
    """By the suffix of a volume's name. In a name that is not BIDS, it counts only if nothing there names anatomy."""
    stem = _ENDING.sub("", name, count=1)
    kind = "a mask" if _MASK.search(kinds.spaced(stem)) else _kind_of(stem)
    if kind is None:
        return None
    return Refusal(ReasonCode.NOT_ANATOMICAL, f"not an anatomical image: its name says that it is {kind}")


def _kind_of(stem: str) -> str | None:
    others, _, suffix = kinds.spaced(stem).rpartition(" ")
    is_bids = bool(_NAME.match(stem))
    if is_bids and (part := re.search(r"_part-(phase|imag)_", stem)):
        return _PARTS[part[1]]
    if not is_bids and (kinds.names_anatomy(others) or len(suffix) < _LEAST_LETTERS):
        return None
    return next((kind for kind, pattern in _SUFFIXES.items() if re.fullmatch(pattern, suffix)), None)
