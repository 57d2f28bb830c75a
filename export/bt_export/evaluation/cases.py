"""The labelled cases of an evaluation: each image, series or volume, as the runtime answers it."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from bt_export.data.copies import near_copies
from bt_export.data.dataset import merged_entries, unreadable
from bt_export.data.groups import group_of
from bt_export.data.labels import Classes, allowed_among
from bt_export.data.listing import TEST_FOLD, Entry, list_entries
from bt_export.errors import DataError
from bt_export.recipes.tables import Labels
from bt_runtime import Classifier, Result
from bt_runtime.filters import filtered
from bt_runtime.fit import fit
from bt_runtime.model import ModelInfo
from bt_runtime.preprocess import Stack, cut

log = logging.getLogger(__name__)

_THUMBNAIL = 96


@dataclass(frozen=True)
class Case:
    entry: Entry
    group: str
    results: tuple[Result, ...]  # one from each model
    key: Result  # the image itself, or the slice that stands for a series
    key_index: int
    shape: tuple[int, ...]  # of that slice, as stored
    thumbnail: NDArray[np.uint8]

    def fitted(self, size: int) -> tuple[NDArray[np.uint8], tuple[float, ...] | None]:
        """With the lesion's box, in fractions of the picture."""
        stack = _stack(self.results[0])
        fitted = fit(stack.slices[self.key_index], size, stack.view.aspect)
        assert fitted
        if not self.entry.box:
            return fitted[0], None
        box = tuple(np.multiply(self.entry.box, self.shape[::-1] * 2))
        return fitted[0], fitted[1].fractions(stack.view.box_to_upright(box, self.shape))

    def model_input(self, info: ModelInfo) -> NDArray[np.uint8]:
        return filtered(self.fitted(info.input_size)[0], info.filters, info.input_height)


def choose_entries(sources: Sequence[Path], fold: str | None) -> tuple[list[Entry], str]:
    """The entries to score, and a name for them."""
    listed = [entry for source in sources for entry in list_entries(source)]
    entries = [entry for entry, _ in merged_entries(listed, Classes((e.label for e in listed), Labels()))]
    if fold is None:
        tested = [entry for entry in entries if entry.fold == TEST_FOLD]
        fold = (
            "all" if not tested else "test" if all(entry.path.is_dir() and entry.published for entry in tested) else "0"
        )
    if fold == "all":
        return entries, "all the data"
    if fold != "test" and not fold.isdecimal():
        raise DataError(f"the fold is {fold!r}; expected a number, `test` or `all`")
    name = "the publisher's test set" if fold == "test" else f"fold {fold}"
    chosen = [entry for entry in entries if (entry.published == fold if fold == "test" else entry.fold == int(fold))]
    if not chosen:
        raise DataError(f"nothing in the data belongs to {name}; give another --fold, or `all`")
    return chosen, name


def allowed_by(info: ModelInfo, entries: Sequence[Entry]) -> NDArray[np.bool_]:
    rules = Labels(**info.provenance.get("recipe", {}).get("labels", {}))
    by_label = {
        label: allowed_among(info.classes, info.background, label, rules) for label in {e.label for e in entries}
    }
    if unknown := sorted(label for label, allowed in by_label.items() if not any(allowed)):
        raise DataError(f"{info.name} has no class for the labels {unknown}; it knows {list(info.classes)}")
    return np.array([by_label[entry.label] for entry in entries])


def load_cases(entries: Sequence[Entry], classifiers: Sequence[Classifier]) -> tuple[list[Case], int]:
    """Also the count of inputs that no model sees, such as localisers. Cases without a group join their near-copies."""
    cases, faults, left_out = [], [], 0
    for entry in tqdm(entries, "classifying", disable=None, leave=False):
        for results in zip(*(one.predict_many(entry.path) for one in classifiers), strict=True):
            first = results[0]
            if first.has_error:
                faults.append(f"{first.source}: {first.reason}")
                continue
            slices = first.slices or (first,)
            shown = [index for index, one in enumerate(slices) if one.probabilities] or range(len(slices))
            at = (
                first.lesion.slice_index
                if first.lesion and first.lesion.slice_index is not None
                else shown[len(shown) // 2]
            )
            stack = None if first.scan is None or first.scan.refusal else _stack(first)
            if first.scan and stack and (fitted := fit(stack.slices[at], _THUMBNAIL, stack.view.aspect)):
                group = entry.group or group_of(first.scan, len(slices))
                cases.append(Case(entry, group, results, slices[at], at, stack.stored_shape, fitted[0]))
            else:
                left_out += 1
    if faults:
        raise unreadable(faults)
    if not cases:
        raise DataError("found no scans to evaluate")
    loose = [index for index, case in enumerate(cases) if not case.group]
    for index, cluster in zip(
        loose, near_copies(np.array([cases[i].thumbnail for i in loose])) if loose else (), strict=True
    ):
        cases[index] = replace(cases[index], group=f"\t{cluster}")
    return cases, left_out


def _stack(result: Result) -> Stack:
    assert result.scan
    return cut(result.scan.read())
