"""What in a data set would flatter a model: copies, conflicting labels, leaks, and labels that the size gives away."""

import csv
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.model_selection import GroupKFold, cross_val_predict
from sklearn.tree import DecisionTreeClassifier

from bt_export.data.copies import COPY, joined, similar_pairs
from bt_export.data.dataset import NO_FOLD, Slices, load_slices
from bt_export.data.listing import list_entries
from bt_export.errors import DataError
from bt_export.recipes.tables import Labels
from bt_runtime.support import atomic_write, check_writable, csv_cell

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


def audit(sources: Sequence[Path], output: Path) -> dict[str, Any]:
    if output.exists():
        raise DataError(f"{output} exists, and would be lost; give another --output")
    check_writable(output.parent)
    slices, classes = load_slices(sources, Labels(), _SIDE)
    slices = slices[slices.holds_brain == 1]
    files, given = (np.unique(column.astype(str), return_inverse=True)[1] for column in (slices.sources, slices.groups))
    is_loose, is_test = slices.groups == "", slices.published == "test"
    clusters: NDArray[Any] = np.unique(np.where(is_loose, -1 - np.arange(len(slices)), given), return_inverse=True)[1]
    partners = {kind: np.full(len(slices), -1) for kind in FINDINGS}
    for first, second, likeness, mirrored in similar_pairs(slices.images):
        is_copy = (likeness >= COPY) & (files[first] != files[second])
        linked = is_copy | is_loose[first] | is_loose[second]
        clusters = joined(clusters, first[linked], second[linked])
        first, second, likeness, mirrored = (column[is_copy] for column in (first, second, likeness, mirrored))
        exact = (likeness > 0.9999) & (slices.shapes[first] == slices.shapes[second]).all(axis=1)
        exact[exact] = [
            np.array_equal(*slices.canvases[[a, b]]) for a, b in zip(first[exact], second[exact], strict=True)
        ]
        for one, other in ((first, second), (second, first)):
            folds = slices.folds[one], slices.folds[other]
            found = {
                "exact": exact,
                "near": ~exact & ~mirrored,
                "mirrored": ~exact & mirrored,
                "conflicting": ~(slices.allowed[one] & slices.allowed[other]).any(axis=1),
                "leaking_split": is_test[one] & (slices.published[other] == "train"),
                "leaking_folds": (folds[0] != folds[1]) & (np.minimum(*folds) != NO_FOLD),
            }
            for kind, rows in found.items():
                partners[kind][one[rows]] = other[rows]

    groups = np.unique(clusters, return_inverse=True)[1]
    labels = np.where(
        slices.allowed.sum(axis=1) > 1, Labels().any_lesion, np.array(classes.names)[slices.allowed.argmax(axis=1)]
    )
    _write_manifest(output, sources, slices, labels, groups)
    report: dict[str, Any] = {"slices": len(slices), "groups": int(groups.max()) + 1, "test_slices": int(is_test.sum())}
    for kind, partner in partners.items():
        rows = np.flatnonzero(partner >= 0)
        report[kind] = {
            "count": len(rows),
            "examples": [slices.sources[[r, partner[r]]].tolist() for r in rows[:_EXAMPLES]],
        }
    shared = np.isin(groups, groups[slices.published == "train"]) & is_test
    return report | {"test_slices_in_training_groups": int(shared.sum())} | _from_size(slices.shapes, labels, groups)


def _from_size(shapes: NDArray[Any], labels: NDArray[Any], groups: NDArray[Any]) -> dict[str, Any]:
    """A tree's accuracy from rows and columns alone, on groups that it has not seen."""
    commonest = float(np.unique(labels, return_counts=True)[1].max() / len(labels))
    accuracy = None
    if groups.max() + 1 >= _FOLDS:
        tree = DecisionTreeClassifier(min_samples_leaf=5, random_state=0)
        accuracy = float(
            (cross_val_predict(tree, shapes, labels, groups=groups, cv=GroupKFold(_FOLDS)) == labels).mean()
        )
    return {"accuracy_from_size": accuracy, "accuracy_of_commonest_label": commonest}


def _folds(slices: Slices, labels: NDArray[Any], groups: NDArray[Any]) -> NDArray[Any]:
    """For each group: its lowest given fold, if all slices have one; else the fold with least of its label."""
    folds = np.full(groups.max() + 1, np.iinfo(int).max)
    if (slices.folds != NO_FOLD).all():
        np.minimum.at(folds, groups, slices.folds)
        return folds
    sizes, first = np.bincount(groups), np.unique(groups, return_index=True)[1]
    filled = {label: np.zeros(_FOLDS) for label in set(labels)}
    for group in np.argsort(-sizes, kind="stable"):  # from fold 4 down, so that the largest groups train
        counts = filled[labels[first[group]]]
        folds[group] = _FOLDS - 1 - counts[::-1].argmin()
        counts[folds[group]] += sizes[group]
    return folds


def _write_manifest(
    output: Path, sources: Sequence[Path], slices: Slices, labels: NDArray[Any], groups: NDArray[Any]
) -> None:
    """One row for each file. Groups are numbers, never the patient ids that they may have come from."""
    boxes = {str(entry.path): entry.box for source in sources for entry in list_entries(source) if entry.box}
    folds, rows = _folds(slices, labels, groups), {}
    for source, label, group, published in zip(slices.sources, labels.tolist(), groups, slices.published, strict=True):
        file = source if os.path.exists(source) else re.split(r"(?i)(?<=\.zip)/", source)[0]
        path = os.path.relpath(os.path.abspath(file), output.resolve().parent)
        rows[file] = (csv_cell(path), csv_cell(label), group, folds[group], published, *boxes.get(source, [""] * 4))
    with atomic_write(output, "w", encoding="utf-8", errors="surrogateescape", newline="") as stream:
        csv.writer(stream).writerows(
            [("path", "label", "group", "fold", "split", "x0", "y0", "x1", "y1"), *rows.values()]
        )
