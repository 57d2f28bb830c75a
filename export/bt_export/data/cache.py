"""Prepared series on disk. Their pixels are memory-mapped when asked for, so they need not fit in memory."""

import hashlib
import json
import shutil
import zlib
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bt_runtime.support import atomic_write

_VERSION = 2  # rises when preparation changes what is stored
_INDEX, _CHECKSUM = "cuts.json", "checksum"


@dataclass(frozen=True)
class Layout:
    """What is known of a series in one plane, beside its pixels. The lists have a value for each slab."""

    group: str  # what the scan's own tags or name give
    plane: str | None
    is_recut: bool  # in another plane than the one that the runtime takes
    step_mm: float
    crop_mm: float
    has_tissue: list[bool]
    holds_brain: list[float]  # 1, 0, or NaN if unclear
    shows_lesion: list[float]  # the same
    below_top_mm: list[float]  # NaN unless the plane is axial
    omits_swelling: bool = False  # whether the marks are of the lesion's core alone


class Cut(NamedTuple):
    """A series in one plane, in memory."""

    layout: Layout
    images: NDArray[np.uint8]  # exactly what the runtime gives the model; black where a slab has no tissue
    canvases: NDArray[np.uint8]  # the same crop with more pixels, to augment from
    marks: NDArray[np.uint8] | None  # on the canvases: how much is surely lesion, and how much possibly


@dataclass(frozen=True)
class StoredCut:
    """A `Cut` in the cache."""

    layout: Layout
    digest: str
    stem: Path

    def pixels(self, name: str) -> NDArray[np.uint8]:
        """The cut's `images`, `canvases` or `marks`. Mapped anew each time, as each map holds a file open."""
        return np.asarray(np.load(f"{self.stem}-{name}.npy", mmap_mode="r"))


def cached(cache: Path, files: Iterable[Path], settings: Any, prepare: Callable[[], Iterable[Cut]]) -> list[StoredCut]:
    """The cuts that `prepare` makes. It is called again only if the `files`, `settings` or stored cuts change."""
    stamps = [(str(file.resolve()), file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    folder = cache / hashlib.sha256(repr((_VERSION, stamps, settings)).encode()).hexdigest()[:24]
    if not ((folder / _CHECKSUM).exists() and (folder / _CHECKSUM).read_bytes() == _checksum(folder)):
        shutil.rmtree(folder, ignore_errors=True)  # what a killed run or a power cut left
        folder.mkdir(parents=True)
        index = [_store(cut, folder / str(number)) for number, cut in enumerate(prepare())]
        (folder / _INDEX).write_text(json.dumps(index))
        with atomic_write(folder / _CHECKSUM, durable=False) as stream:
            stream.write(_checksum(folder))
    index = json.loads((folder / _INDEX).read_text())
    return [StoredCut(Layout(**one["layout"]), one["digest"], folder / str(n)) for n, one in enumerate(index)]


def _checksum(folder: Path) -> bytes:
    total = 0
    for path in sorted([*folder.glob("*.npy"), *folder.glob(_INDEX)]):
        total = zlib.crc32(path.read_bytes(), total)
    return b"%08x" % total


def _store(cut: Cut, stem: Path) -> dict[str, Any]:
    digest = hashlib.sha256(repr(replace(cut.layout, group="")).encode())  # a group may be a path, which can move
    for name, pixels in (("images", cut.images), ("canvases", cut.canvases), ("marks", cut.marks)):
        if pixels is not None:
            np.save(f"{stem}-{name}.npy", pixels)
            digest.update(np.ascontiguousarray(pixels).data)
    return {"layout": asdict(cut.layout), "digest": digest.hexdigest()}
