"""A site's series as the slabs that training draws from."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
from tqdm import tqdm

from bt_export.data.cache import Cut, cached
from bt_export.data.dataset import canvas_side
from bt_export.data.masks import read_mask
from bt_export.data.series import LabelledSeries
from bt_export.data.slab_labels import labelled_cuts
from bt_export.errors import AdaptError
from bt_export.evaluation.outcomes import Outcome


def labelled_series(outcomes: Sequence[Outcome], cache: Path) -> list[LabelledSeries]:
    """In the runtime's own plane. Each has its patient as its group, and the sequence that the model told."""
    series = []
    for number, one in enumerate(tqdm(outcomes, "preparing slabs", disable=None, leave=False)):
        entry = replace(one.cases[0].entry, group=one.patient, sequence=one.reply and one.reply.result.sequence)
        try:
            stored = cached(cache, [], number, partial(_own_cut, one))
        except OSError as error:
            raise AdaptError(
                f"can't keep the slabs in {cache.parent} ({error.strerror or 'it is full'}); "
                "free some room, or set TMPDIR to a folder on a larger disk"
            ) from error
        series += [LabelledSeries(entry, np.array(one.allowed), cut) for cut in stored]
    return series


def _own_cut(outcome: Outcome) -> Iterator[Cut]:
    listed, size = outcome.cases[0].listed, outcome.info.input_size
    entry, volume = listed.entry, listed.read()
    assert volume
    mask = volume._replace(voxels=read_mask(entry.mask, volume, entry.swelling)) if entry.mask else None
    return islice(labelled_cuts(volume, mask, "", entry.sequence or "", True, (size, canvas_side(size))), 1)
