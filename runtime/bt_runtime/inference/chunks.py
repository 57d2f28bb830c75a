"""Cut work into the pieces that threads take: a stream of series into chunks, and slices into batches."""

import math
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise

from bt_runtime.scans import Series

_LEAST_CHUNK, _ARRAY_WEIGHT = 2, 4


def in_chunks(stream: Iterable[Series], size: int, workers: int) -> Iterator[list[Series]]:
    """Chunks of `size` pictures, and smaller ones at the end, where that would leave workers idle.

    A series of several slices is a chunk by itself.
    """
    waiting: deque[Series] = deque()
    weight = 0.0

    def take(most: float) -> list[Series]:
        chunk, taken = list[Series](), 0.0
        while waiting and (taken < most or (len(chunk) < _LEAST_CHUNK and taken < size)):
            chunk.append(waiting.popleft())
            taken += _weight(chunk[-1])
        return chunk

    for series in stream:
        waiting.append(series)
        weight += _weight(series)
        while weight > size * workers:
            yield take(size)
            weight = sum(map(_weight, waiting))
    yield from (take(min(size, weight / workers)) for _ in range(workers) if waiting)
    while waiting:
        yield take(size)


def even_batches(parts: Sequence[int], most: int, streams: int) -> list[Sequence[int]]:
    """Batches of at most `most` parts, as many and as large for each stream, so that none waits for another."""
    count = min(len(parts), streams * math.ceil(len(parts) / (most * streams)))
    ends = [len(parts) * number // count for number in range(1, count + 1)]
    return [parts[start:stop] for start, stop in pairwise([0, *ends])]


def is_one_slice(series: Series) -> bool:
    """As far as its headers tell."""
    return series.is_picture or len(series.frames) == 1


def _weight(series: Series) -> float:
    """In picture files. An array holds its pixels while it waits."""
    if series.is_picture and not series.files:
        return _ARRAY_WEIGHT
    return 1 if series.refusal or is_one_slice(series) else math.inf
