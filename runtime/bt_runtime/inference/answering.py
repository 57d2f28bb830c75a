"""One worker's job: read and prepare series, run their slices in batches, and give each series its result."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from bt_runtime.decision import Result
from bt_runtime.engines import Engine, Outputs
from bt_runtime.errors import ScanError
from bt_runtime.filters import filtered
from bt_runtime.inference.chunks import even_batches
from bt_runtime.inference.outcome import KeepMask, Seen, refused_result, result_of
from bt_runtime.model import ModelInfo, SeriesHead
from bt_runtime.preprocess import Crop, Prepared, prepare
from bt_runtime.preprocess.slicing import MIN_SIDE
from bt_runtime.reasons import ReasonCode
from bt_runtime.scans import Refusal, Series, Spread
from bt_runtime.scans.refusal import explained, unreadable
from bt_runtime.scans.volume import MOST_LABELS


class _Waiting(NamedTuple):
    """A lone slice, which shares a batch with others."""

    series: Series
    prepared: Prepared
    image: NDArray[np.uint8]
    crop: Crop


class Answerer(NamedTuple):
    info: ModelInfo
    engine: Engine
    head: SeriesHead | None
    batch_size: int
    masks: KeepMask | None
    spread: Spread  # shares the slices of one series with the threads that are idle

    def answer(self, chunk: Sequence[Series]) -> list[Result]:
        """A result for each series, in order.

        Lone slices take each step together: the network and the steps around it push each other out of the cache.
        """
        begun = [self._begin(series) for series in chunk]
        seen = iter(self._see_waiting([one for one in begun if isinstance(one, _Waiting)]))
        return [
            self._result(one.series, one.prepared, next(seen)) if isinstance(one, _Waiting) else one for one in begun
        ]

    def _begin(self, series: Series) -> Result | _Waiting:
        prepared = self._prepare(series)
        if isinstance(prepared, Refusal):
            return refused_result(series, prepared)
        if prepared.slabs:
            return self._result(series, prepared, self._see_parts(prepared))
        if (fitted := self._input(prepared, 0)) is None:
            return self._result(series, prepared, Seen({}, [None]))
        return _Waiting(series, _without_pixels(prepared), *fitted)

    def _see_waiting(self, waiting: Sequence[_Waiting]) -> list[Seen]:
        seen = []
        for start in range(0, len(waiting), self.batch_size):
            batch = waiting[start : start + self.batch_size]
            outputs = self.engine.run(np.array([one.image for one in batch]))
            for row, one in enumerate(batch):
                seen.append(Seen({name: values[row : row + 1] for name, values in outputs.items()}, [one.crop]))
        return seen

    def _prepare(self, series: Series) -> Prepared | Refusal:
        if series.refusal:
            return series.refusal
        try:
            prepared = prepare(series.read(self.spread), self.info)
        except (ScanError, MemoryError) as error:
            return unreadable(explained(error))
        rows, columns = prepared.stack.slices.shape[1:]
        if min(rows, columns) < MIN_SIDE:
            reason = f"{columns} x {rows} pixels is too small; the least is {MIN_SIDE} a side"
            return Refusal(ReasonCode.TOO_SMALL, reason)
        if prepared.slabs and prepared.volume.is_mask():
            reason = f"not an anatomical image: it has at most {MOST_LABELS} different values, as a mask has"
            return Refusal(ReasonCode.NOT_ANATOMICAL, reason)
        return prepared

    def _input(self, prepared: Prepared, part: int) -> tuple[NDArray[np.uint8], Crop] | None:
        if (found := prepared.image(part, self.info.input_size)) is None:
            return None
        return filtered(found[0], self.info.filters, self.info.input_height), found[1]

    def _see_parts(self, prepared: Prepared) -> Seen:
        count, shown = len(prepared.parts), prepared.shown_parts

        def see(parts: Iterable[int]) -> tuple[dict[int, Crop], Outputs]:
            fitted = {part: found for part in parts if (found := self._input(prepared, part))}
            outputs = self.engine.run(np.array([image for image, _ in fitted.values()])) if fitted else {}
            return {part: crop for part, (_, crop) in fitted.items()}, outputs

        crops: dict[int, Crop] = {}
        outputs: Outputs = {}
        for its_crops, its_outputs in self.spread(see, even_batches(shown, self.batch_size, self.engine.streams)):
            crops |= its_crops
            for name, values in its_outputs.items():
                if name not in outputs:
                    outputs[name] = np.zeros((count, *values.shape[1:]), np.float32)
                outputs[name][list(its_crops)] = values
        return Seen(outputs, [crops.get(part) for part in range(count)])

    def _result(self, series: Series, prepared: Prepared, seen: Seen) -> Result:
        return result_of(self.info, self.head, series, prepared, seen, self.masks)


def _without_pixels(prepared: Prepared) -> Prepared:
    """Only their shapes are needed from here on, and pictures would add up while they wait."""
    volume, stack, _, is_by_slab = prepared
    voxels, slices = (_no_pixels(values.shape) for values in (volume.voxels, stack.slices))
    return Prepared(volume._replace(voxels=voxels), stack._replace(slices=slices), None, is_by_slab)


@lru_cache(maxsize=16)
def _no_pixels(shape: tuple[int, ...]) -> NDArray[np.uint8]:
    return np.broadcast_to(np.uint8(0), shape)
