"""What in a data set would flatter a model: copies, conflicting labels, leaks, and labels that the size gives away."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from sklearn.model_selection import GroupKFold, cross_val_predict
from sklearn.tree import DecisionTreeClassifier
from tqdm import tqdm

from bt_export.data.copies import COPY, Pairs, joined, similar_pairs
from bt_export.data.dataset import NO_FOLD, unreadable
from bt_export.data.labels import Classes
from bt_export.errors import DataError
from bt_export.evaluation.listed import REJECTED, Listed, all_entries, find_listed
from bt_export.evaluation.manifest import files_on_disk, rows_for, write_manifest
from bt_export.evaluation.slices import large_slices, on_its_own
from bt_export.recipes.tables import Labels
from bt_runtime.errors import ScanError
from bt_runtime.preprocess import cut, into_slabs
from bt_runtime.support import check_writable

_SIDE = 72
_FOLDS = 5
_EXAMPLES = 5
FINDINGS = {
    "exact": "slices with an exact copy",
    "near": "slices with a near copy",
    "mirrored": "slices with a mirrored copy",
    "conflicting": "slices whose copy has another label",
    "leaking_split": "slices of the publisher's test set with a copy in its training set",
    "leaking_folds": "slices with a copy in another fold",
}


class _Slices(NamedTuple):
    """A row for each slice that is searched for copies."""

    images: NDArray[np.uint8]
    owners: NDArray[np.int64]  # the number of its series
    shapes: NDArray[np.int64]  # as stored


class _Told(NamedTuple):
    """A row for each series."""

    patients: NDArray[np.str_]  # "" if unknown
    labels: NDArray[np.str_]
    allowed: NDArray[np.bool_]  # which classes the label allows; the last column stands for `rejected`
    folds: NDArray[np.int64]
    published: NDArray[np.str_]


def audit(sources: Sequence[Path], output: Path) -> dict[str, Any]:
    """Writes the grouped manifest, and returns the findings."""
    if output.exists():
        raise DataError(f"{output} exists, and would be lost; give another --output")
    check_writable(output.parent)
    entries, classes = all_entries(sources)
    listed, came_along = find_listed(entries)
    slices, patients = _read(listed)
    told = _told(listed, patients, classes)
    clusters, partners = _copies(slices, told)
    groups, archives = _joined_by_file(listed, clusters)
    folds = _folds(told, groups, np.bincount(slices.owners, minlength=len(listed)).clip(1))

    # Groups are numbers, never the patient ids that they may have come from.
    grouped = [
        one._replace(entry=replace(one.entry, label=label, group=str(group), fold=int(folds[group])))
        for one, label, group in zip(listed, told.labels.tolist(), groups, strict=True)
    ]
    rows = rows_for(grouped)
    write_manifest(output, rows.entries)

    owners = slices.owners
    is_test, is_head = told.published[owners] == "test", told.labels[owners] != REJECTED
    in_training_group = np.isin(groups, groups[told.published == "train"])[owners]
    report: dict[str, Any] = {
        "slices": len(owners),
        "series": len(listed),
        "groups": int(groups.max()) + 1,
        "test_slices": int(is_test.sum()),
        "test_slices_in_training_groups": int((in_training_group & is_test).sum()),
        "left_out": [one.series.source for one in came_along],
        "listed_file_by_file": rows.scattered,
        "archives_of_several_groups": archives,
    }
    for kind, partner in partners.items():
        found = np.flatnonzero(partner >= 0)
        examples = [[listed[owners[row]].series.source for row in (one, partner[one])] for one in found[:_EXAMPLES]]
        report[kind] = {"count": len(found), "examples": examples}
    return report | _from_size(slices.shapes[is_head], told.labels[owners[is_head]], groups[owners[is_head]])


def _read(listed: Sequence[Listed]) -> tuple[_Slices, list[str]]:
    """The slices, and the patient of each series."""
    pixels = bytearray()  # it grows in place, where a list would be copied at the end
    owners, shapes, patients, faults = [], [], [], []
    for number, one in enumerate(tqdm(listed, "reading", disable=None, leave=False)):
        try:
            volume = one.read()
        except ScanError as error:
            faults.append(str(error))
            continue
        if volume is None:
            patients.append(one.patient(len(one.series.frames)))
            continue
        stack = cut(volume)
        patients.append(one.patient(len(stack.slices)))
        for index in large_slices(into_slabs(stack)) if len(stack.slices) > 1 else [0]:
            if square := on_its_own(stack, index, _SIDE):
                pixels += square.grey.data
                owners.append(number)
                shapes.append(stack.stored_shape)
    if faults:
        raise unreadable(faults)
    if not owners:
        raise DataError("every scan in the data is blank, or is not MR of a head by its tags")
    images = np.frombuffer(pixels, np.uint8).reshape(-1, _SIDE, _SIDE)
    return _Slices(images, np.array(owners), np.array(shapes)), patients


def _told(listed: Sequence[Listed], patients: Sequence[str], classes: Classes) -> _Told:
    labels, allowed = [], []
    for one in listed:
        among = classes.allowed(one.entry.label)
        allowed.append([*among, not one.is_head])
        if not one.is_head:
            labels.append(REJECTED)
        else:
            labels.append(classes.names[among.index(True)] if sum(among) == 1 else Labels().any_lesion)
    folds = [NO_FOLD if one.entry.fold is None else one.entry.fold for one in listed]
    published = [one.entry.published for one in listed]
    return _Told(*map(np.array, (patients, labels, allowed, folds, published)))


def _copies(slices: _Slices, told: _Told) -> tuple[NDArray[Any], dict[str, NDArray[Any]]]:
    """A cluster for each series; and for each finding and slice, the other slice concerned, or -1."""
    is_loose = told.patients == ""
    known = np.unique(told.patients, return_inverse=True)[1]
    clusters: NDArray[Any] = np.unique(np.where(is_loose, -1 - np.arange(len(known)), known), return_inverse=True)[1]
    is_series = ~is_loose & (np.bincount(slices.owners, minlength=len(known)) > 1)
    partners = {kind: np.full(len(slices.owners), -1) for kind in FINDINGS}
    for pairs in similar_pairs(slices.images):
        first, second = slices.owners[pairs.first], slices.owners[pairs.second]
        is_copy = (pairs.likeness >= COPY) & (first != second)
        linked = is_copy | is_loose[first] | is_loose[second]
        clusters = joined(clusters, first[linked], second[linked])
        copies = Pairs(*(column[is_copy] for column in pairs))
        exact = _are_exact(copies, slices)
        # Two series of one head are alike without being copies.
        is_alike = ~exact & ~((known[first] == known[second]) & is_series[first] & is_series[second])[is_copy]
        kinds = {"exact": exact, "near": is_alike & ~copies.mirrored, "mirrored": is_alike & copies.mirrored}
        for one, other in ((copies.first, copies.second), (copies.second, copies.first)):
            for kind, rows in (kinds | _clashes(told, slices.owners[one], slices.owners[other])).items():
                partners[kind][one[rows]] = other[rows]
    return clusters, partners


def _are_exact(pairs: Pairs, slices: _Slices) -> NDArray[np.bool_]:
    exact = (pairs.likeness > 0.9999) & (slices.shapes[pairs.first] == slices.shapes[pairs.second]).all(axis=1)
    candidates = zip(pairs.first[exact], pairs.second[exact], strict=True)
    exact[exact] = [np.array_equal(slices.images[one], slices.images[other]) for one, other in candidates]
    return np.asarray(exact)


def _clashes(told: _Told, one: NDArray[Any], other: NDArray[Any]) -> dict[str, NDArray[np.bool_]]:
    """For pairs of series that hold copies."""
    folds = told.folds[one], told.folds[other]
    return {
        "conflicting": ~(told.allowed[one] & told.allowed[other]).any(axis=1),
        "leaking_split": (told.published[one] == "test") & (told.published[other] == "train"),
        "leaking_folds": (folds[0] != folds[1]) & (np.minimum(*folds) != NO_FOLD),
    }


def _joined_by_file(listed: Sequence[Listed], clusters: NDArray[Any]) -> tuple[NDArray[Any], list[str]]:
    """An archive is one row, so its series share a group. Also gives the archives that joined groups."""
    first_in: dict[str, int] = {}
    links = {
        (first_in.setdefault(path, number), number): path
        for number, one in enumerate(listed)
        for path in files_on_disk(one.series)
    }
    archives = sorted({path for (first, number), path in links.items() if clusters[first] != clusters[number]})
    return np.unique(joined(clusters, *np.array(list(links)).T), return_inverse=True)[1], archives


def _from_size(shapes: NDArray[Any], labels: NDArray[Any], groups: NDArray[Any]) -> dict[str, Any]:
    """A tree's accuracy from rows and columns alone, on groups that it has not seen."""
    if not len(labels):
        return {"accuracy_from_size": None, "accuracy_of_commonest_label": None}
    commonest = float(np.unique(labels, return_counts=True)[1].max() / len(labels))
    accuracy = None
    if len(set(groups)) >= _FOLDS:
        tree = DecisionTreeClassifier(min_samples_leaf=5, random_state=0)
        accuracy = float(
            (cross_val_predict(tree, shapes, labels, groups=groups, cv=GroupKFold(_FOLDS)) == labels).mean()
        )
    return {"accuracy_from_size": accuracy, "accuracy_of_commonest_label": commonest}


def _folds(told: _Told, groups: NDArray[Any], slice_counts: NDArray[Any]) -> NDArray[Any]:
    """For each group: its lowest given fold, if all series have one; else the fold with least of its label."""
    folds = np.full(groups.max() + 1, np.iinfo(int).max)
    if (told.folds != NO_FOLD).all():
        np.minimum.at(folds, groups, told.folds)
        return folds
    sizes, first = np.bincount(groups, slice_counts), np.unique(groups, return_index=True)[1]
    filled = {label: np.zeros(_FOLDS) for label in set(told.labels)}
    for group in np.argsort(-sizes, kind="stable"):  # from fold 4 down, so that the largest groups train
        counts = filled[told.labels[first[group]]]
        folds[group] = _FOLDS - 1 - counts[::-1].argmin()
        counts[folds[group]] += sizes[group]
    return folds
