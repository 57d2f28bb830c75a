"""One worker's job: read and prepare series, run their slices in batches, and give each series its result."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from bt_runtime.decision import Result
from bt_runtime.engines import Engine, Outputs
from bt_runtime.errors import ScanError
from bt_runtime.filters import filtered
from bt_runtime.inference.outcome import KeepMask, Seen, refused_result, result_of
from bt_runtime.model import ModelInfo, SeriesHead
from bt_runtime.preprocess import Crop, Prepared, prepare
from bt_runtime.preprocess.slicing import MIN_SIDE
from bt_runtime.reasons import ReasonCode
from bt_runtime.scans import Refusal, Series, Spread
from bt_runtime.scans.refusal import explained, unreadable

_NO_PIXELS = np.zeros((), np.uint8)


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

    def answer(self, chunk: Sequence[Series], spread: Spread = map) -> list[Result]:
        """A result for each series, in order. With threads, `spread` puts the slices of one series on all of them."""
        results: list[Result] = []
        for start in range(0, len(chunk), self.batch_size):
            begun = [self._begin(series, spread) for series in chunk[start : start + self.batch_size]]
            results += self._finish(begun)
        return results

    def _begin(self, series: Series, spread: Spread) -> Result | _Waiting:
        prepared = self._prepare(series, spread)
        if isinstance(prepared, Refusal):
            return refused_result(series, prepared)
        if prepared.slabs:
            return self._result(series, prepared, self._see_parts(prepared, spread))
        if (fitted := self._input(prepared, 0)) is None:
            return self._result(series, prepared, Seen({}, [None]))
        return _Waiting(series, _without_pixels(prepared), *fitted)

    def _finish(self, begun: list[Result | _Waiting]) -> Iterator[Result]:
        images = [one.image for one in begun if isinstance(one, _Waiting)]
        outputs = self.engine.run(np.array(images)) if images else {}
        rows = iter(range(len(images)))
        for one in begun:
            if isinstance(one, _Waiting):
                row = next(rows)
                own = {name: values[row : row + 1] for name, values in outputs.items()}
                yield self._result(one.series, one.prepared, Seen(own, [one.crop]))
            else:
                yield one

    def _prepare(self, series: Series, spread: Spread) -> Prepared | Refusal:
        if series.refusal:
            return series.refusal
        try:
            prepared = prepare(series.read(spread), self.info)
        except (ScanError, MemoryError) as error:
            return unreadable(explained(error))
        rows, columns = prepared.stack.slices.shape[1:]
        if min(rows, columns) < MIN_SIDE:
            reason = f"{columns} x {rows} pixels is too small; the least is {MIN_SIDE} a side"
            return Refusal(ReasonCode.TOO_SMALL, reason)
        return prepared

    def _input(self, prepared: Prepared, part: int) -> tuple[NDArray[np.uint8], Crop] | None:
        if (found := prepared.image(part, self.info.input_size)) is None:
            return None
        return filtered(found[0], self.info.filters, self.info.input_height), found[1]

    def _see_parts(self, prepared: Prepared, spread: Spread) -> Seen:
        count = len(prepared.parts)

        def see(parts: Iterable[int]) -> tuple[dict[int, Crop], Outputs]:
            fitted = {part: found for part in parts if (found := self._input(prepared, part))}
            outputs = self.engine.run(np.array([image for image, _ in fitted.values()])) if fitted else {}
            return {part: crop for part, (_, crop) in fitted.items()}, outputs

        size = min(self.batch_size, -(-count // self.engine.streams))
        crops: dict[int, Crop] = {}
        outputs: Outputs = {}
        for its_crops, its_outputs in spread(see, (range(count)[at : at + size] for at in range(0, count, size))):
            crops |= its_crops
            for name, values in its_outputs.items():
                if name not in outputs:
                    outputs[name] = np.zeros((count, *values.shape[1:]), np.float32)
                outputs[name][list(its_crops)] = values
        return Seen(outputs, [crops.get(part) for part in range(count)])

    def _result(self, series: Series, prepared: Prepared, seen: Seen) -> Result:
        return result_of(self.info, self.head, series, prepared, seen, self.masks)


def _without_pixels(prepared: Prepared) -> Prepared:
    """Large pictures would add up while they wait."""
    volume, stack, _, is_by_slab = prepared
    if stack.slices.nbytes < 2**20:
        return prepared
    voxels, slices = (np.broadcast_to(_NO_PIXELS, values.shape) for values in (volume.voxels, stack.slices))
    return Prepared(volume._replace(voxels=voxels), stack._replace(slices=slices), None, is_by_slab)
