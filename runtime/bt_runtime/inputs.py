"""Turn what the caller gave into a stream of jobs, each of which reads one file or array."""

import math
import os
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bt_runtime.errors import ScanError
from bt_runtime.scans.files import File, find_files, is_archive, named_files
from bt_runtime.scans.reader import read_file
from bt_runtime.scans.slices import Refusal, Slice, grey_slice

Input = str | os.PathLike[str] | NDArray[Any]
NO_SCANS = "found no image, DICOM or NIfTI file in it"
_LEAST_CHUNK, _ARRAY_WEIGHT = 2, 4


class Scope(NamedTuple):
    """Slices join into a series only within a scope: a folder, an archive, or files named in a row from a folder."""

    number: int
    container: str | None  # the folder or archive, as given


class Job(NamedTuple):
    scope: Scope
    read: Callable[[], Iterable[Slice]] | None  # None only opens the scope, which may turn out to be empty
    file: File | None = None

    @property
    def weight(self) -> float:
        """In files. An array holds its pixels while it waits, and a volume is a chunk by itself."""
        if self.file is None:
            return _ARRAY_WEIGHT if self.read else 0
        return math.inf if self.file.source.lower().endswith((".nii", ".nii.gz")) else 1


def jobs(inputs: Iterable[Input | File], ignore: Collection[Path] = ()) -> Iterator[Job]:
    scope, folder = Scope(-1, None), None
    for number, given in enumerate(inputs):
        if isinstance(given, np.ndarray):
            # Copied, because the caller may refill its frame buffer before a worker gets to it.
            yield Job(Scope(number, None), partial(_read_array, f"<array {number}>", np.array(given)))
            folder = None
            continue
        if isinstance(given, File):
            yield Job(Scope(number, None), partial(read_file, given), given)
            folder = None
            continue
        if not isinstance(given, str | os.PathLike):
            raise TypeError(f"expected a path or a numpy array, not {type(given).__name__}")
        path = os.fspath(given)
        if (is_folder := os.path.isdir(path)) or is_archive(path):
            scope, folder = Scope(number, path), None
            yield Job(scope, None)
        elif os.path.dirname(path) != folder:
            scope, folder = Scope(number, None), os.path.dirname(path)
        for file in find_files(path, ignore) if is_folder else named_files(path):
            yield Job(scope, partial(read_file, file), file)


def in_chunks(stream: Iterator[Job], size: int, workers: int) -> Iterator[list[Job]]:
    """Chunks that weigh `size`, and smaller ones at the end, where that would leave workers idle."""
    waiting: deque[Job] = deque()
    weight = 0.0

    def take(most: float) -> list[Job]:
        chunk, taken = list[Job](), 0.0
        while waiting and (taken < most or (len(chunk) < _LEAST_CHUNK and taken < size)):
            chunk.append(waiting.popleft())
            taken += chunk[-1].weight
        return chunk

    for job in stream:
        waiting.append(job)
        weight += job.weight
        while weight > size * workers:
            yield take(size)
            weight = sum(one.weight for one in waiting)
    yield from (take(min(size, weight / workers)) for _ in range(workers) if waiting)
    while waiting:
        yield take(size)


def _read_array(source: str, pixels: NDArray[Any]) -> list[Slice]:
    try:
        return [grey_slice(source, pixels)]
    except ScanError as error:
        return [Slice(source, Refusal("error", str(error)))]
