"""List the labelled files in a manifest or a folder: of classes, or as BraTS or nnU-Net lay one out."""

import csv
import io
import re
from dataclasses import dataclass
from pathlib import Path

from bt_export.data.layouts import scans_in_layout
from bt_export.errors import DataError

TEST_FOLD = 0
Box = tuple[float, ...]  # x0, y0, x1, y1, as fractions of the stored image's width and height

_BOX_COLUMNS = ("x0", "y0", "x1", "y1")
_SERIES_COLUMNS = ("mask", "study", "site", "sequence")
_GUARD = re.compile(r"^'(?=[=+@-])")  # what keeps a spreadsheet from taking text for a formula
_TEST_FOLDERS = frozenset(("test", "testing"))
_SPLIT_FOLDERS = _TEST_FOLDERS | {"train", "training", "val", "valid", "validation"}


@dataclass(frozen=True)
class Entry:
    path: Path  # a file, or a folder of them
    label: str
    group: str | None = None
    fold: int | None = None
    box: Box | None = None
    published: str = ""  # the publisher's own split: "train", "test" or unknown
    mask: Path | None = None  # in the scan's geometry, and non-zero on the tumour
    study: str | None = None
    site: str | None = None
    sequence: str | None = None
    swelling: tuple[int, ...] | None = None  # the mask's labels for it, unless they are BraTS's


def list_entries(source: Path) -> list[Entry]:
    if not source.exists():
        raise DataError(f"{source} does not exist; expected a manifest or a folder of class folders")
    entries = (_laid_out(source) or _class_folders(source)) if source.is_dir() else _manifest(source)
    if not entries:
        raise DataError(f"{source} holds no labelled scans; expected a manifest's rows or one folder for each class")
    return entries


def _laid_out(root: Path) -> list[Entry]:
    return [
        Entry(
            one.path,
            one.label,
            one.patient,
            mask=one.mask,
            study=one.exam,
            sequence=one.sequence,
            swelling=one.swelling,
        )
        for one in scans_in_layout(root)
    ]


def _class_folders(root: Path, published: str = "") -> list[Entry]:
    entries = []
    for folder in sorted(root.iterdir()):
        name = folder.name.casefold()
        if not folder.is_dir() or name.startswith((".", "__")):
            continue
        if name in _SPLIT_FOLDERS:
            entries += _class_folders(folder, _published(name))
        else:
            fold = TEST_FOLD if published == "test" else None
            entries.append(Entry(folder, folder.name, fold=fold, published=published))
    return entries


def _published(name: str) -> str:
    return "test" if name in _TEST_FOLDERS else "train" if name in _SPLIT_FOLDERS else ""


def _manifest(path: Path) -> list[Entry]:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise DataError(f"{path} is not UTF-8 text; save it as CSV UTF-8") from error
    for delimiter in ",;\t|":
        rows = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        try:
            headers = ([cell.strip().casefold() for cell in row] for row in rows)
            header = next((names for names in headers if {"path", "label"} <= set(names)), None)
            if header:
                filled = (cells for row in rows if any(cells := [_GUARD.sub("", cell.strip()) for cell in row]))
                return [_entry(header, cells, path.parent) for cells in filled]
        except (ValueError, csv.Error) as error:
            raise DataError(f"{path}, line {rows.line_num}: {error}") from error
    raise DataError(f"{path} has no header row that names the columns 'path' and 'label'")


def _entry(header: list[str], cells: list[str], folder: Path) -> Entry:
    if any(cells[len(header) :]):
        raise ValueError(f"found {len(cells)} values under {len(header)} columns; quote those that hold the separator")
    row = dict.fromkeys(("path", "label", "group", "fold", "split", *_BOX_COLUMNS, *_SERIES_COLUMNS), "")
    row |= dict(zip(header, cells, strict=False))
    if not (row["path"] and row["label"]):
        raise ValueError("both the path and the label are needed")
    path = _existing(folder, row["path"])
    fold = _number(row, "fold") if row["fold"] else None
    if fold is not None and not (fold.is_integer() and fold >= 0):
        raise ValueError(f"the fold is {row['fold']!r}; expected a whole number from 0")
    box = tuple(_number(row, column) for column in _BOX_COLUMNS) if any(row[c] for c in _BOX_COLUMNS) else None
    if box and not (0 <= box[0] < box[2] <= 1 and 0 <= box[1] < box[3] <= 1):
        raise ValueError(f"the box is {box}; expected fractions from 0 to 1, with x0 < x1 and y0 < y1")
    group = re.sub(r"^(\d+)[.,]0$", r"\1", row["group"])  # pandas writes 7.0 for 7 in a column with blanks
    published = _published(row["split"].casefold())
    if row["split"] and not published:
        raise ValueError(
            f"the split is {row['split']!r}; expected none, or one of: {', '.join(sorted(_SPLIT_FOLDERS))}"
        )
    return Entry(
        path,
        row["label"],
        group or None,
        None if fold is None else int(fold),
        box,
        published,
        mask=_existing(folder, row["mask"]) if row["mask"] else None,
        study=row["study"] or None,
        site=row["site"] or None,
        sequence=row["sequence"].casefold() or None,
    )


def _existing(folder: Path, name: str) -> Path:
    path = folder / name.replace("\\", "/")
    if not path.exists():
        raise ValueError(f"{name} does not exist; paths are relative to the manifest's folder")
    return path


def _number(row: dict[str, str], column: str) -> float:
    try:
        return float(row[column].replace(",", "."))
    except ValueError:
        raise ValueError(f"{column} is {row[column]!r}; expected a number") from None
