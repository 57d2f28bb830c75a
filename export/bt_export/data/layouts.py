"""Find the scans and masks in the folders of BraTS and of nnU-Net."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from bt_export.data.masks import read_alone
from bt_export.errors import DataError
from bt_runtime.errors import ScanError

# By how BraTS ends a file's name, or nnU-Net's data sets name a channel.
_SPELLINGS = {
    "t1": r"t1[wn]?",
    "t1c": r"t1w?[_ +-]?(c|ce|gd|post)|ce[_ -]?t1w?",
    "t2": r"t2w?",
    "flair": r"(t2w?[_ -]?)?flair|t2f",
}
_GRADES = ("hgg", "lgg")
_VISIT = re.compile(r"(?<=-\d{5})-\d{3}$")  # since 2023, BraTS-GLI-00008-001 is a later exam of BraTS-GLI-00008
_SWELLING = re.compile(r"edema|swelling|snfh", re.IGNORECASE)


class Scan(NamedTuple):
    """One sequence of an exam."""

    path: Path
    label: str
    patient: str
    exam: str
    sequence: str | None
    mask: Path | None
    swelling: tuple[int, ...] | None = None  # the mask's labels for it, unless they are BraTS's


def scans_in_layout(root: Path) -> list[Scan]:
    """Nothing if the folder has neither layout."""
    if (root / "imagesTr").is_dir():
        return list(_nnunet(root))
    scans = list(_brats(root))
    return scans if any(scan.mask for scan in scans) else []


def sequence_named(name: str) -> str | None:
    """The sequence that is spelt so, if any is."""
    return next((key for key, pattern in _SPELLINGS.items() if re.fullmatch(pattern, name, re.IGNORECASE)), None)


def _brats(root: Path, label: str = "tumor") -> Iterator[Scan]:
    """A folder for each exam, whose files start with its name. Grades and BraTS's own wrapping may lie above them."""
    for folder in sorted(path for path in root.iterdir() if path.is_dir()):
        name = folder.name
        if name.casefold() in _GRADES:
            yield from _brats(folder, name)
            continue
        pattern = re.compile(rf"{re.escape(name)}[_-](\w+)\.nii(\.gz)?", re.IGNORECASE)
        files = {found[1].casefold(): path for path in folder.glob("*.nii*") if (found := pattern.fullmatch(path.name))}
        for ending, path in sorted(files.items()):
            if sequence := sequence_named(ending):
                yield Scan(path, label, _VISIT.sub("", name), name, sequence, files.get("seg"))
        if not files and "brats" in name.casefold():
            yield from _brats(folder, label)


def _nnunet(root: Path) -> Iterator[Scan]:
    """Its training cases. One whose mask is empty has no tumour."""
    sequences, swelling = _described(root / "dataset.json")
    masks = {_stem(path): path for path in _visible(root / "labelsTr")}
    labels: dict[str, str] = {}
    for path in _visible(root / "imagesTr"):
        case, _, channel = _stem(path).rpartition("_")
        if not (re.fullmatch(r"\d{4}", channel) and case in masks):
            raise DataError(
                f"{path} has no mask; expected imagesTr/CASE_0000.nii.gz for each channel, and labelsTr/CASE.nii.gz"
            )
        if case not in labels:
            labels[case] = "tumor" if _marks_anything(masks[case]) else "notumor"
        mask = masks[case] if labels[case] == "tumor" else None
        yield Scan(path, labels[case], case, case, sequences.get(int(channel)), mask, swelling)


def _described(path: Path) -> tuple[dict[int, str | None], tuple[int, ...]]:
    """The sequence of each channel, and the labels of the swelling."""
    try:
        stored: dict[str, Any] = json.loads(path.read_bytes())
        is_first_version = "channel_names" not in stored
        channels = stored["modality" if is_first_version else "channel_names"]
        pairs = (
            [(name, int(n)) for n, name in stored["labels"].items()] if is_first_version else stored["labels"].items()
        )
        regions = {name: set(value) if isinstance(value, list) else {int(value)} for name, value in pairs}
        sequences = {int(number): sequence_named(name) for number, name in channels.items()}
    except (OSError, AttributeError, KeyError, TypeError, ValueError) as error:
        raise DataError(f"can't read {path}; expected nnU-Net's JSON, with `channel_names` and `labels`") from error
    if "ignore" in regions:
        raise DataError(f"{path} has an `ignore` label, but every label above 0 would count as tumour; remove it")
    swelling = {value for name, values in regions.items() if _SWELLING.search(name) for value in values}
    whole, core = (next((v for name, v in regions.items() if word in name.lower()), None) for word in ("whole", "core"))
    return sequences, tuple(sorted(whole - core if whole and core else swelling))


def _marks_anything(mask: Path) -> bool:
    try:
        return bool(read_alone(mask).voxels.any())
    except ScanError as error:
        raise DataError(f"the mask {mask} can't be read: {error}") from error


def _visible(folder: Path) -> list[Path]:
    return sorted(path for path in folder.glob("*") if not path.name.startswith("."))


def _stem(path: Path) -> str:
    return Path(path.name.removesuffix(".gz")).stem
