"""Cut a stream of series into the chunks that threads take."""

import math
from collections import deque
from collections.abc import Iterable, Iterator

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


def _weight(series: Series) -> float:
    """In picture files. An array holds its pixels while it waits."""
    if series.is_picture:
        return 1 if series.files else _ARRAY_WEIGHT
    return 1 if series.refusal or len(series.frames) == 1 else math.inf
