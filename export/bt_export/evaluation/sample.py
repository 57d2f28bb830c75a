"""Read some cases a second time, and keep only the slice that stands for each."""

from collections.abc import Sequence
from typing import NamedTuple

from bt_export.evaluation.cases import Case
from bt_export.evaluation.slices import Square, as_model_sees, on_its_own
from bt_runtime.model import ModelInfo
from bt_runtime.preprocess import cut

SIDE = 256


class Sampled(NamedTuple):
    """The key slice of a case."""

    row: int  # among the cases
    case: Case
    alone: Square  # as a lone picture of `SIDE` pixels
    seen: tuple[Square, ...]  # by each model


def sampled(cases: Sequence[Case], row: int, infos: Sequence[ModelInfo] = ()) -> Sampled | None:
    """None if that slice is blank, or its tags keep it from the models."""
    case = cases[row]
    if case.thumbnail is None or (volume := case.listed.read()) is None:
        return None
    alone = on_its_own(cut(volume), case.key_index, SIDE, case.entry.box)
    seen = [as_model_sees(volume, case.key_index, info, case.entry.box) for info in infos]
    if alone is None or not all(seen):
        return None
    return Sampled(row, case, alone, tuple(filter(None, seen)))
