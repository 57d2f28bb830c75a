"""One worker's job: fit slices as they are read, run them in batches, and answer for each."""

import threading
import zlib
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bt_runtime.decide import Answer, answer
from bt_runtime.decision.locate import locate
from bt_runtime.decision.results import Lesion, Result
from bt_runtime.engines.base import Outputs
from bt_runtime.filters import filtered
from bt_runtime.fit import fit
from bt_runtime.model import BRAIN_SCORE, PROBABILITIES, TUMOUR_MAP, ModelInfo
from bt_runtime.preprocess import Crop
from bt_runtime.scans.slices import Place, Refusal, Slice
from bt_runtime.series import Classified

Run = Callable[[NDArray[np.uint8]], Outputs]

# Two threads that parse DICOM at once spend their time handing the interpreter lock back and forth. Taking turns, one
# parses while the other runs the model, which is a third faster. It is only a courtesy, so nobody waits long for it.
_TURN = threading.Lock()
_LONGEST_WAIT_SECONDS = 0.05
_BLANK = Answer("rejected", None, None, "the image is blank")
_NOWHERE = Place("")
_NO_PIXELS: NDArray[Any] = np.empty((0, 0))


class _Fitted(NamedTuple):
    found: Slice
    upright_shape: tuple[int, ...]
    image: NDArray[np.uint8]
    crop: Crop


def classify(slices: Iterable[Slice], run: Run, batch_size: int, info: ModelInfo) -> Iterator[Classified]:
    """One answer for each slice, in order."""
    remaining = iter(slices)
    for first in remaining:
        has_turn = first.holds_interpreter and _TURN.acquire(timeout=_LONGEST_WAIT_SECONDS)
        try:
            batch = chain([first], islice(remaining, batch_size - 1))
            waiting = [_fit(found, info) for found in batch]
        finally:
            if has_turn:
                _TURN.release()
        yield from _answers(waiting, run, info)


def _fit(found: Slice, info: ModelInfo) -> _Fitted | Classified:
    if isinstance(found.content, Refusal):
        refusal = found.content
        refused = Answer("rejected" if refusal.kind == "rejected" else "error", None, None, refusal.reason)
        return Classified(_result(found, refused), found.place, refusal)
    upright = found.view.upright(found.content)
    if (fitted := fit(upright, info.input_size, found.view.aspect)) is None:
        return Classified(_result(found, _BLANK), found.place)
    image = filtered(fitted[0], info.filters, info.input_height)
    return _Fitted(found._replace(content=_NO_PIXELS), upright.shape, image, fitted[1])  # large images would add up


def _answers(waiting: list[_Fitted | Classified], run: Run, info: ModelInfo) -> Iterator[Classified]:
    images = [item.image for item in waiting if isinstance(item, _Fitted)]
    outputs = run(np.array(images)) if images else {}
    maps, brain_scores = outputs.get(TUMOUR_MAP), outputs.get(BRAIN_SCORE)
    rows = iter(range(len(images)))
    for item in waiting:
        if isinstance(item, Classified):
            yield item
            continue
        row, found = next(rows), item.found
        given = answer(
            info, outputs[PROBABILITIES][row].tolist(), 1 if brain_scores is None else brain_scores.item(row)
        )
        lesion = tumour_map = None
        if maps is not None and given.label is not None:
            tumour_map = (maps[row] * 255).astype(np.uint8)
            if given.label != info.background:
                lesion = locate(maps[row], item.crop, found.view, item.upright_shape)
        digest = zlib.crc32(item.image.data) if found.place else 0
        yield Classified(_result(found, given, lesion, tumour_map), found.place, None, digest)


def _result(
    found: Slice, given: Answer, lesion: Lesion | None = None, tumour_map: NDArray[np.uint8] | None = None
) -> Result:
    place = found.place or _NOWHERE
    return Result(
        found.source,
        *given,
        notes=found.notes,
        lesion=lesion,
        study_uid=place.study_uid,
        series_uid=place.series_uid,
        instance_uid=place.instance_uid,
        frame=found.frame,
        position_mm=None if place.position_mm is None else round(place.position_mm, 2),
        tumour_map=tumour_map,
    )
