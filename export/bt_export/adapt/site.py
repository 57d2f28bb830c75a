"""A site's labelled scans: whose they are, how they split into folds, and what a model answers for them."""

import logging
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import compress
from pathlib import Path

import numpy as np

from bt_export.data.copies import fingerprints
from bt_export.data.dataset import unreadable
from bt_export.data.fingerprints import with_fingerprints
from bt_export.data.layouts import sequence_named
from bt_export.data.listing import TEST_FOLD
from bt_export.errors import DataError
from bt_export.evaluation import site_fingerprints
from bt_export.evaluation.cases import load_cases
from bt_export.evaluation.listed import Listed, all_entries, find_listed
from bt_export.evaluation.outcomes import Outcome, of_cases, truths_for
from bt_export.evaluation.slices import thumbnails
from bt_runtime import Classifier
from bt_runtime.model import Model
from bt_runtime.support import printable

log = logging.getLogger(__name__)

_MOST_VOLUMES_AN_EXAM = 8


def first_answers(model: Model, data: Sequence[Path]) -> list[Outcome]:
    """One for each picture and series outside the test fold. Raises `DataError`, naming every file that is at fault."""
    entries = all_entries(data)[0]
    tested = {entry.group for entry in entries if entry.fold == TEST_FOLD} - {None}
    usable = [entry for entry in entries if entry.fold != TEST_FOLD and entry.group not in tested]
    if not usable:
        raise DataError(f"all the data is in the test set, fold {TEST_FOLD}; give other scans to adapt to")
    if len(usable) < len(entries):
        log.warning("left out the test set: %d of %d rows or class folders", len(entries) - len(usable), len(entries))
    truths_for(model.info, {entry.label for entry in usable})  # an unknown label is an error, before the slow part
    listed, came_along = find_listed(usable)
    if came_along:
        example = printable(came_along[0].series.source)
        log.info("left out %d inputs by their tags or names, such as %s", len(came_along), example)
    knowing = site_fingerprints.added_to(with_fingerprints([model], runs=())[0])
    with Classifier(knowing, "onnxruntime") as classifier:
        outcomes = of_cases(load_cases(with_exams(listed), [classifier]), 0, model.info)
    if model.info.has_mask and (faults := list(_contradictions(outcomes))):
        raise unreadable(faults, "labels disagree with their masks; mend one or the other")
    if copies := sum(bool(one.reply and one.reply.is_copy) for one in outcomes):
        log.warning("%d of these scans trained or adapted the model, so both its figures here flatter it", copies)
    return outcomes


def answers(model: Model, known: Sequence[Outcome]) -> list[Outcome]:
    """Another model's, through the runtime, for the same cases."""
    unchecked = replace(model, info=replace(model.info, fingerprints=""))
    with Classifier(unchecked, "onnxruntime") as classifier:
        found = load_cases([one.cases[0].listed for one in known], [classifier])
    cases = [replace(one.cases[0], replies=new.replies) for one, new in zip(known, found, strict=True)]
    return of_cases(cases, 0, model.info)


def fingerprints_of(outcomes: Sequence[Outcome]) -> str:
    """By which `evaluate` knows these scans. One slab stands for each series."""
    images = []
    for one in outcomes:
        if one.is_head and (volume := one.cases[0].listed.read()):
            its_images = thumbnails(volume, one.info)
            images += [its_images[len(its_images) // 2]] if len(its_images) else []
    return fingerprints(np.array(images)) if images else ""


def patients(outcomes: Sequence[Outcome]) -> set[str]:
    """Those of the heads."""
    return {one.patient for one in outcomes if one.is_head}


def has_mask(outcome: Outcome) -> bool:
    """Whether it has a labelled mask that marks something, and the model draws masks."""
    return bool(outcome.reply and outcome.reply.match)


def folds_of(outcomes: Sequence[Outcome], count: int) -> list[int]:
    """A fold for each case, by its patient. Those with masks, with tumours and without are each dealt out evenly."""
    kinds: defaultdict[str, tuple[bool, ...]] = defaultdict(tuple)
    for one in outcomes:
        kinds[one.patient] = max(kinds[one.patient], (has_mask(one), one.has_tumour, one.is_head))
    names = list(kinds)
    shuffled = [names[index] for index in np.random.default_rng(0).permutation(len(names))]
    dealt = {name: place % count for place, name in enumerate(sorted(shuffled, key=kinds.__getitem__))}
    return [dealt[one.patient] for one in outcomes]


def with_exams(listed: Sequence[Listed]) -> list[Listed]:
    """Volumes that neither a row nor a BIDS name assigns get their exam, and patient, from their paths.

    Otherwise each sequence would count as a patient, and cross-validation would test on people whom it had seen.
    """
    is_loose = [
        not (one.series.frames or one.series.is_picture or one.series.study or one.entry.study) for one in listed
    ]
    labels: defaultdict[str, list[str]] = defaultdict(list)
    for one in compress(listed, is_loose):
        labels[_folder_of(one)].append(one.entry.label)

    def assigned(one: Listed) -> Listed:
        folder, path = _folder_of(one), Path(one.series.source)
        is_exam = len(labels[folder]) <= _MOST_VOLUMES_AN_EXAM and len(set(labels[folder])) == 1
        is_class = Path(folder).name == one.entry.label
        exam = folder if is_exam and not is_class else f"{folder}/{_without_sequences(path.name)}"
        return one._replace(entry=replace(one.entry, study=exam))

    return [assigned(one) if loose else one for one, loose in zip(listed, is_loose, strict=True)]


def _folder_of(listed: Listed) -> str:
    """Above any folder that is only named for a sequence."""
    folder = Path(listed.series.source).absolute().parent
    return str(folder.parent if sequence_named(folder.name) else folder)


def _without_sequences(name: str) -> str:
    return " ".join(word for word in re.split(r"[_. -]", name) if not sequence_named(word))


def _contradictions(outcomes: Sequence[Outcome]) -> Iterator[str]:
    for one in outcomes:
        entry, series = one.cases[0].listed
        if entry.mask and one.is_head and not series.refusal and has_mask(one) != one.has_tumour:
            state = "marks a lesion" if has_mask(one) else "is empty"
            yield f"{series.source} is labelled {entry.label!r}, but {entry.mask} {state}"
