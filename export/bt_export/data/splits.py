"""Split slices into training and validation sets by group, leaving out the test fold."""

import logging
from dataclasses import replace

import cv2
import numpy as np
from numpy.typing import NDArray
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from bt_export.data.dataset import NO_FOLD, Slices
from bt_export.data.listing import TEST_FOLD
from bt_export.errors import DataError

log = logging.getLogger(__name__)

_VALIDATION_SHARE = 0.125
_COPY_CORRELATION = 0.8
_BLOCK = 1024


def split(slices: Slices, classes: tuple[str, ...], validation_fold: int | None, seed: int) -> tuple[Slices, Slices]:
    """Training and validation slices. Validation is the given fold, or else an eighth of each label's groups."""
    if validation_fold == TEST_FOLD:
        raise DataError(f"fold {TEST_FOLD} is the test set; validate on another")
    slices = _with_groups(slices)
    _check_folds(slices)
    in_test = slices.folds == TEST_FOLD
    leaking = np.isin(slices.groups.astype(str), slices.groups[in_test].astype(str)) & ~in_test
    if leaking.any():
        log.warning("left out %d slices that share a group with the test set", leaking.sum())
    slices = slices[~in_test & ~leaking]
    if validation_fold is None:
        held = _draw_groups(slices, seed)
    else:
        held = slices.groups[slices.folds == validation_fold].tolist()
    in_validation = np.isin(slices.groups.astype(str), held)
    parts = slices[~in_validation], slices[in_validation]
    for name, part in zip(("training", "validation"), parts, strict=True):
        present = part.allowed[part.allowed.sum(axis=1) == 1].any(axis=0)
        if not present.all():
            raise DataError(
                f"the {name} set has no slice of {classes[int(present.argmin())]!r}; "
                "each class needs groups outside the test fold for both training and validation"
            )
    return parts


def _check_folds(slices: Slices) -> None:
    first: dict[str, int] = {}
    for group, fold in zip(slices.groups, slices.folds.tolist(), strict=True):
        if fold != NO_FOLD and first.setdefault(group, fold) != fold and not group.startswith("\t"):
            raise DataError(f"group {group} is in both fold {first[group]} and fold {fold}; give it one")


def _draw_groups(slices: Slices, seed: int) -> list[str]:
    """Draw within each kind of group, so that rare labels and whole heads are represented."""
    names, first, sizes = np.unique(slices.groups.astype(str), return_index=True, return_counts=True)
    kinds = np.column_stack([slices.allowed[first], slices.from_volume[first]])
    rng, held = np.random.default_rng(seed), []
    for kind in np.unique(kinds, axis=0):
        members = rng.permutation(np.flatnonzero((kinds == kind).all(axis=1)))
        before = np.cumsum(sizes[members]) - sizes[members]
        wanted = before < _VALIDATION_SHARE * sizes[members].sum()
        held += names[members[:-1][wanted[:-1]]].tolist()  # one group always stays for training
    return held


def _with_groups(slices: Slices) -> Slices:
    """Slices without a group are grouped with their near-copies, under names that no manifest can hold."""
    unknown = slices.groups == ""
    if not unknown.any():
        return slices
    groups = slices.groups.copy()
    groups[unknown] = [f"\t{cluster}" for cluster in near_copies(slices.images[unknown])]
    return replace(slices, groups=groups)


def near_copies(images: NDArray[np.uint8]) -> NDArray[np.int32]:
    """A cluster number for each image, by the correlation of fine detail, mirrored too."""
    small = np.stack([cv2.resize(image, (48, 48), interpolation=cv2.INTER_AREA) for image in images]).astype(np.float32)
    detail = np.stack([image - cv2.GaussianBlur(image, (0, 0), 1.5) for image in small])[:, 6:-6, 6:-6]
    detail /= np.linalg.norm(detail, axis=(1, 2), keepdims=True) + 1e-6
    plain, mirrored = detail.reshape(len(images), -1), detail[:, :, ::-1].reshape(len(images), -1)
    pairs = []
    for start in range(0, len(images), _BLOCK):
        block = plain[start : start + _BLOCK]
        likeness = np.maximum(block @ plain[start:].T, block @ mirrored[start:].T)
        pairs.append(np.argwhere(likeness > _COPY_CORRELATION) + start)
    rows, columns = np.concatenate(pairs).T
    graph = coo_array((np.ones(len(rows), bool), (rows, columns)), shape=(len(images),) * 2)
    return np.asarray(connected_components(graph, directed=False)[1])
